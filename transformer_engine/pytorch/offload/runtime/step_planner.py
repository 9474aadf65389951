"""Has each step planned, and carries out the plan for all of a device's models."""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._torch import fsdp_shards
from ..params import host_room
from ..params.offloader import ParamOffloader
from ..params.optimizers import OptimizerState
from ..params.transfer_queue import TransferQueue
from ..plan.placement import ByKind, Placement, leaving, place, prefetched_bytes, spread
from ..plan.step import forward_need, plan_step
from ..plan.step_records import StepPlan
from ..platform.threads import exclusive
from ..policy.fitting import Fitting
from ..policy.inventory import Inventory
from ..policy.memory import MemoryModel
from .arrivals import has_other_ranks
from .lender import Lender
from .passes import carry_out
from .step_inputs import Models, StepInputs, knowledge, unmade_state

_ROOM_TO_START = 0.1  # of the memory: the first batch has to get as far as the first layer
_WORTH_MOVING = 1.05  # times as much RAM as before, as when another program has ended
_DOUBT = 64  # how many times too low a guess from the weights' shapes is taken to be, at worst


class StepPlanner:
    """Owns the placement that is in force on one device."""

    def __init__(
        self, memory: MemoryModel, queue: TransferQueue, optimizers: OptimizerState
    ) -> None:
        self._memory, self._queue, self._optimizers = memory, queue, optimizers
        self.lender = Lender(memory)
        self._inputs = StepInputs(memory, queue, optimizers, self.lender)
        self._placement = Placement()
        self._lacking = 0.0  # the bytes that it was to free
        self._on_disk = ByKind()  # the part of those for which it had no RAM
        self._in_ram = 0.0  # the rest

    def plan_arrival(self, model: Fitting, is_on_the_host: bool) -> None:
        """Places a model before any batch is known. A trainer may yet freeze some of it."""
        self.lender.recall()
        models = self._inputs.models_with(model, is_on_the_host)
        memory, sizes = self._inputs.estimate(models), self._inputs.offloadable(models)
        if is_on_the_host and self._queue.device.shares_host_memory:  # it is in that memory already
            own = host_room.HostWeights(model.offloader.tensors).nbytes
            memory = memory._replace(other=memory.other - own)
        has_ranks = has_other_ranks() and not fsdp_shards.shards_in(model.offloader.model.module)
        if has_ranks:
            # DDP is about to make its buckets, or FSDP its shards, perhaps from copies in float32.
            memory = memory._replace(other=memory.other + memory.weights + memory.gradients)
        for_weights = memory.available + memory.gradients + memory.optimizer_state
        weights = sum(sizes.frozen) + sum(sizes.trained) + sizes.idle
        start = _ROOM_TO_START * max(0, for_weights + weights)
        lacking = start - memory.available
        if start > for_weights and has_ranks:
            lacking = math.inf  # DDP compares the ranks' strides, and so their placeholders
        placement = place(sizes, max(lacking, self._lacking))[0]
        resources, moving = model.offloader.resources, _offloaded_weights(models, placement)
        host_room.check(resources, moving, limit=model.limit)
        away = leaving(sizes, placement)
        in_ram = away.within(host_room.ram_for(resources, moving)) if any(away) else away
        self._place(models, placement, away, away.less(in_ram))
        self._optimizers.allow_new_state(memory.available + memory.optimizer_state)

    def before_forward(self, offloader: ParamOffloader) -> None:
        """Prepares for what a model does ahead of its first layer."""
        self.lender.before_forward(offloader)
        if offloader.prefetcher.outside:
            self._make_way(offloader.sizes.outside)

    def plan_pass(
        self, model: Fitting, arguments: Any, least_saved: Callable[[], int] | None
    ) -> None:
        """Plans before the first layer. ``least_saved`` is None unless the pass trains."""
        models = self._inputs.models_with(model)
        memory, limits = self._inputs.estimate(models), self._inputs.limits(model, models)
        trains = least_saved is not None
        may_borrow = model.may_offload_state and not trains and all(m.is_idle for m in models)
        self.lender.begin_pass(model.offloader if may_borrow else None, arguments, memory.other)
        profile = self._inputs.profile(model, models, memory, trains)
        if model.layers.would_learn_from_fakes(model.input.nbytes):
            peak, saved = _DOUBT * profile.layer_peak, _DOUBT * profile.saved
            best = plan_step(memory, profile._replace(layer_peak=0, saved=0), limits)
            worst = plan_step(memory, profile._replace(layer_peak=peak, saved=saved), limits)
            if best.decisions != worst.decisions:
                model.layers.run_fake_pass(model.input.nbytes, arguments)
                profile = self._inputs.profile(model, models, memory, trains)
                limits = self._inputs.limits(model, models)
        plan = model.plan_for(memory, profile, limits)
        model.adopt(memory, profile, plan, knowledge(models))
        if not model.may_offload_state:
            return
        lacking, unmade = max(plan.lacking, limits.least_offloaded), unmade_state(models)
        if all(each.is_idle for each in models) or (model.is_idle and lacking > self._lacking):
            if least_saved is not None and not model.has_had_backward:
                _check_job(models, plan, least_saved())
            self._place(models, plan.placement, plan.off_the_device, plan.on_disk)
            self._lacking = lacking
        self._optimizers.allow_new_state(plan.spare + unmade)
        model.record_placed()
        model.offloader.resources.gradient_bytes = (
            self._inputs.gradients_in_the_pool(model) * trains
        )
        if not trains:
            layers = model.offloader.prefetcher.offloaded
            streamed = [model.offloader.prefetcher.offloaded_bytes(index) for index in layers]
            self._make_way(forward_need(plan, profile) + prefetched_bytes(streamed))
        self.lender.lend(profile)

    def stream_frozen_weights(
        self, offloader: ParamOffloader, spare: float, is_first: bool = False
    ) -> None:
        """Offloads them but for ``spare`` bytes, for a model whose budget moves no other state."""
        offloader.look()
        nbytes, resources = sum(offloader.sizes.frozen) - spare, offloader.resources
        if is_first:
            host_room.check(resources, [*itertools.chain(*offloader.found.frozen)])
        if not offloader.is_placed(placement := Placement(spread(offloader.sizes.frozen, nbytes))):
            resources.stores.host_buffers.reserve(nbytes)
            offloader.offload(placement)
            offloader.bring_back()
            self._queue.share_ram(self._queue.ram.limits)
            resources.stores.host_buffers.trim()

    def never_needed_bytes(self, offloader: ParamOffloader) -> int:
        """Returns the memory that no step has needed so far, and that an optimizer will not."""
        census = Inventory(offloader, self._optimizers).census()
        peak = self._queue.device.usage().peak
        return max(
            0, self._memory.usable() - peak - census.whole.gradients - census.whole.optimizer
        )

    @exclusive
    def release(self, offloader: ParamOffloader) -> None:
        """Moves all of a model to the device if it fits there, and otherwise to the host."""
        self.lender.recall()
        offloader.prefetcher.finish()
        offloader.look()
        tensors = offloader.tensors
        handles = offloader.handles() + self._optimizers.handles_for(tensors)
        if not (handles or offloader.is_active):
            return self._optimizers.release(tensors, False)
        if self._queue.would_fit(handles) and not offloader.moved_away:
            with contextlib.suppress(torch.OutOfMemoryError):
                offloader.offload(Placement())
                offloader.bring_back()
                return self._optimizers.release(tensors, False)
        offloader.move_to_the_host()
        self._optimizers.release(tensors, True)

    def start_afresh(self) -> None:
        """Forgets the placement, once no model is left."""
        self._placement, self._lacking, self._on_disk = Placement(), 0, ByKind()
        self._queue.ram.limits = {}
        self._optimizers.offload(math.inf)

    # Carrying it out

    def _make_way(self, nbytes: float) -> None:
        """Evicts what the passes that await their backward have saved, until so much is free."""
        models: list[Any] = self._optimizers.models.alive()
        for model in models:
            if waiting := model.live.waiting():
                resident = model.offloader.resources.ledger.resident
                carry_out(waiting[-1].evict_down_to(resident + self._memory.available() - nbytes))

    @exclusive
    def _place(self, models: Models, placement: Placement, away: ByKind, on_disk: ByKind) -> None:
        """Offloads first, to make room for what comes back. A pass in flight keeps its weights."""
        parts = {m.offloader: part for m, part in _parts(models, placement) if m.is_idle}
        parts = {each: part for each, part in parts.items() if not each.is_placed(part)}
        limits = {
            kind: nbytes - spilled
            for kind, nbytes, spilled in zip(ByKind._fields, away, on_disk)
            if spilled
        }
        # RAM is handed out when there is more of it, and not when a shorter batch needs less.
        in_ram = away.less(on_disk)
        lacks_ram = any(new > old for new, old in zip(on_disk, self._on_disk))
        has_more = any(self._on_disk) and sum(in_ram) > _WORTH_MOVING * self._in_ram
        if not (parts or lacks_ram or has_more) and placement == self._placement:
            return self._queue.share_ram(self._queue.ram.limits)
        if placement != Placement():
            self._queue.device.synchronize()  # any stream may be using what is about to be freed
        buffers = next(iter(models)).offloader.resources.stores.host_buffers
        nbytes = sum(in_ram._replace(gradients=0, saved=0))  # which use the pool
        # State comes late, when saved tensors could have all the RAM, so its part is reserved. That
        # takes only what is spare, and is repeated after each move that may have freed more.
        buffers.reserve(nbytes)
        self._queue.ram.limits = limits
        self._optimizers.offload(placement.kept_state)
        for offloader, part in parts.items():
            offloader.offload(part)
        for offloader in parts:
            offloader.bring_back()
        self._optimizers.bring_back()
        buffers.trim()
        buffers.reserve(nbytes)
        self._queue.share_ram(limits)
        buffers.reserve(nbytes)
        self._placement, self._on_disk, self._in_ram = placement, on_disk, sum(in_ram)


def _parts(models: Models, placement: Placement) -> list[tuple[Fitting, Placement]]:
    counts = [len(each.offloader.model.layers) for each in models]
    starts = itertools.accumulate(counts, initial=0)
    return [
        (each, placement.of_layers(start, count, each.inventory.is_forward_only))
        for each, start, count in zip(models, starts, counts)
    ]


def _offloaded_weights(models: Models, placement: Placement) -> list[Tensor]:
    weights = list[Tensor]()
    for model, part in _parts(models, placement):
        by_layer, _ = model.offloader.chosen(part)
        weights += itertools.chain(*by_layer.values(), model.offloader.outside * part.outside)
    return weights


def _check_job(models: Models, plan: StepPlan, saved: int) -> None:
    """Raises unless RAM and the disk can hold the placement and the least that is saved."""

    def unsure_state() -> int:
        sure = sum(each.inventory.adam_state_bytes() for each in models)
        return int(min(plan.placement.state, max(0, unmade_state(models) - sure)))

    weights, away = _offloaded_weights(models, plan.placement), plan.off_the_device
    others = away.state + away.gradients + max(0, saved - max(0, plan.available))
    resources, limit = list(models)[-1].offloader.resources, min(each.limit for each in models)
    host_room.check(resources, weights, others, unsure_state, limit)
