"""Gathers the figures for ``plan_step``, and carries out its plan for all of a device's models."""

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
from ..params.sliced_steps import MOMENTS
from ..params.transfer_queue import TransferQueue
from ..params.weights import nbytes_of
from ..plan.placement import (
    ByKind,
    OffloadableBytes,
    Placement,
    leaving,
    place,
    prefetched_bytes,
    spread,
)
from ..plan.step import (
    MemoryEstimate,
    StepLimits,
    StepPlan,
    StepProfile,
    early_gradients,
    forward_need,
    plan_step,
)
from ..platform.settings import SMALLEST_MOVED
from ..platform.threads import exclusive
from ..policy.fitting import Fitting
from ..policy.inventory import Census, Inventory
from ..policy.memory import MemoryModel
from ..profiling.layer_memory import Evidence
from ..tensors.ledger import Kind
from .arrivals import has_other_ranks
from .lender import Lender
from .passes import carry_out

_ROOM_TO_START = 0.1  # of the memory: the first batch has to get as far as the first layer
_DOUBT = 64  # how many times too low a guess from the weights' shapes is taken to be, at worst
_Models = dict[Fitting, Census]


class StepPlanner:
    """Owns the placement that is in force on one device."""

    def __init__(
        self, memory: MemoryModel, queue: TransferQueue, optimizers: OptimizerState
    ) -> None:
        self._memory, self._queue, self._optimizers = memory, queue, optimizers
        self.lender = Lender(memory)
        self._placement = Placement()
        self._lacking = 0.0  # the bytes that it was to free
        self._on_disk = ByKind()  # the part of those for which it had no RAM

    def plan_arrival(self, model: Fitting, is_on_the_host: bool) -> None:
        """Places a model before any batch is known. A trainer may yet freeze some of it."""
        self.lender.recall()
        models = self._models_with(model, is_on_the_host)
        memory, sizes = self._estimate(models), self._offloadable(models)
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
        resources, moving = model.offloader.resources, _leaving(models, placement)[0]
        host_room.check(resources, moving)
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
        models = self._models_with(model)
        memory, limits = self._estimate(models), self._limits(model, models)
        trains = least_saved is not None
        may_borrow = model.may_offload_state and not trains and all(m.is_idle for m in models)
        self.lender.begin_pass(model.offloader if may_borrow else None, arguments, memory.other)
        profile = self._profile(model, models, memory, trains)
        if model.layers.would_learn_from_fakes(model.input.nbytes):
            peak, saved = _DOUBT * profile.layer_peak, _DOUBT * profile.saved
            best = plan_step(memory, profile._replace(layer_peak=0, saved=0), limits)
            worst = plan_step(memory, profile._replace(layer_peak=peak, saved=saved), limits)
            if best.decisions != worst.decisions:
                model.layers.run_fake_pass(model.input.nbytes, arguments)
                profile = self._profile(model, models, memory, trains)
                limits = self._limits(model, models)
        plan = plan_step(memory, profile, limits)
        model.adopt(memory, profile, plan, _knowledge(models))
        if not model.may_offload_state:
            return
        lacking, unmade = max(plan.lacking, limits.least_offloaded), _unmade_state(models)
        if all(each.is_idle for each in models) or (model.is_idle and lacking > self._lacking):
            if least_saved is not None and not model.has_had_backward:
                _check_job(models, plan, least_saved())
            self._place(models, plan.placement, plan.off_the_device, plan.on_disk)
            self._lacking = lacking
        self._optimizers.allow_new_state(plan.spare + unmade)
        model.record_placed()
        model.offloader.resources.gradient_bytes = self._gradients_in_the_pool(model) * trains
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

    # The planner's inputs

    def _models_with(self, model: Fitting, is_arriving: bool = False) -> _Models:
        """Returns the models that are planned together with this one, each with a fresh census."""
        models: list[Any] = self._optimizers.models.alive() if model.may_offload_state else [model]
        for each in models:
            each.offloader.look()
        present = [each for each in models if each is model or not each.offloader.moved_away]
        return {each: each.inventory.census(is_arriving and each is model) for each in present}

    def _estimate(self, models: _Models) -> MemoryEstimate:
        saved = sum(each.offloader.resources.ledger.resident for each in models)
        memory = self._memory.estimate(list(models.values()), saved)
        unmeasured = [each.offloader.model.module for each in models if not each.has_had_backward]
        return memory._replace(other=memory.other + sum(map(fsdp_shards.buffer_bytes, unmeasured)))

    def _offloadable(self, models: _Models) -> OffloadableBytes:
        sizes = {each: each.offloadable(len(models) > 1) for each in models}
        expecting = sum(sizes[each].stepped for each in models if each.inventory.expects_state)
        return OffloadableBytes(
            frozen=[nbytes for each in sizes.values() for nbytes in each.frozen],
            trained=[nbytes for each in sizes.values() for nbytes in each.trained],
            gradients=[nbytes for each in sizes.values() for nbytes in each.gradients],
            state=self._optimizers.nbytes() + min(MOMENTS * expecting, _unmade_state(models)),
            stepped=sum(each.stepped for each in sizes.values()),
            forward_only=[nbytes for each in sizes.values() for nbytes in each.forward_only],
            outside=sum(each.outside for each in sizes.values()),
            outside_gradients=sum(each.outside_gradients for each in sizes.values()),
            idle_outside=sum(each.idle_outside for each in sizes.values()),
        )

    def _profile(
        self, model: Fitting, models: _Models, memory: MemoryEstimate, trains: bool
    ) -> StepProfile:
        source, peak, saved, loss = model.figures(memory.other * self._queue.device.is_accelerator)
        others = [m for m in models if m is not model and not m.inventory.is_forward_only]
        saved += sum(each.figures().saved for each in others)
        is_small = model.input.nbytes < SMALLEST_MOVED and source is not Evidence.SHAPES
        return StepProfile(
            offloadable=self._offloadable(models),
            input_bytes=model.input.nbytes,
            layer_peak=peak,
            saved=saved,
            loss=loss or 0,
            largest_weight=max(census.largest_trained for census in models.values()),
            too_small=saved * is_small,
            optimizer_operands=self._optimizers.operand_bytes,
            source=source.value,
            trains=trains,
            idle_in_use=_idle_in_use(model, models),
            cache=self.lender.cache_bytes,
            layers=len(model.offloader.model.layers),
            least_loss=model.loss_room.at(model.input.nbytes, model.input.logits),
            least_saved=min(saved, sum(map(_least_saved, [model, *others]))),
            spilled=model.pace.spilled,
            flops=2 * model.input.tokens * model.layers.matrix_elements,
            passes=model.pace.passes,
            # The CPU's times vary too much, and it has no link to hide.
            speeds=model.pace.speeds(model.input.nbytes)
            if self._queue.device.is_accelerator
            else None,
        )

    def _limits(self, model: Fitting, models: _Models) -> StepLimits:
        known = _knowledge(models)
        lacked = [m.lacked[0] for m in models if m is not model or m.lacked[1] == known]
        ram = model.offloader.resources.stores.ram_bytes if model.may_offload_state else math.inf
        return StepLimits(model.may_offload_state, model.may_tile, ram, max(lacked, default=0))

    def _gradients_in_the_pool(self, model: Fitting) -> int:
        """Returns the part of the pool that the pass's saved tensors must leave to gradients."""
        pool, total = model.offloader.resources.stores.pool, model.plan.off_the_device.gradients
        if pool is None or not total:
            return 0
        present = sum(h.nbytes for h in self._queue.handles() if h.kind is Kind.STREAMED_GRADIENT)
        if model.live.in_flight > 1:
            return int(max(present, total))
        early = early_gradients(model.plan, model.profile, pool.room - present)
        return int(present + early * max(0, total - present))

    # Carrying it out

    def _make_way(self, nbytes: float) -> None:
        """Evicts what the passes that await their backward have saved, until so much is free."""
        models: list[Any] = self._optimizers.models.alive()
        for model in models:
            if waiting := model.live.waiting():
                resident = model.offloader.resources.ledger.resident
                carry_out(waiting[-1].evict_down_to(resident + self._memory.available() - nbytes))

    @exclusive
    def _place(self, models: _Models, placement: Placement, away: ByKind, on_disk: ByKind) -> None:
        """Offloads first, to make room for what comes back. A pass in flight keeps its weights."""
        parts = {m.offloader: part for m, part in _parts(models, placement) if m.is_idle}
        parts = {each: part for each, part in parts.items() if not each.is_placed(part)}
        limits = {
            kind: nbytes - spilled
            for kind, nbytes, spilled in zip(ByKind._fields, away, on_disk)
            if spilled
        }
        # RAM is not handed out for a shorter batch, only to be taken back for the next.
        lacks_ram = any(new > old for new, old in zip(on_disk, self._on_disk))
        if not (parts or lacks_ram) and placement == self._placement:
            return self._queue.share_ram(self._queue.ram.limits)
        if placement != Placement():
            self._queue.device.synchronize()  # any stream may be using what is about to be freed
        buffers = next(iter(models)).offloader.resources.stores.host_buffers
        nbytes = sum(away.less(on_disk)._replace(gradients=0, saved=0))  # which use the pool
        buffers.reserve(nbytes)  # state comes late, when saved tensors could have all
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
        self._placement, self._on_disk = placement, on_disk


def _least_saved(model: Fitting) -> float:
    layers = len(model.offloader.model.layers)
    return model.pace.least_saved(model.input.nbytes, layers) * max(1, model.live.in_flight)


def _knowledge(models: _Models) -> object:
    """Returns a value that changes when earlier batches' needs may have been overestimated."""
    known = [((model.layers.revision, model.pace.passes), model.inventory) for model in models]
    return [(at, each.is_trained, each.is_forward_only, each.expects_state) for at, each in known]


def _idle_in_use(model: Fitting, models: _Models) -> int:
    """Returns the weights of forward-only models that this one's pass may hold, if all can leave.

    Those are its own on their way, or else another's head, which lazy logits keep.
    """
    own = model.offloadable(len(models) > 1)
    if own.idle:
        return prefetched_bytes(own.forward_only) + own.idle_outside
    others = [m.offloader for m in models if m is not model and m.inventory.is_forward_only]
    return max((nbytes_of(weight) for each in others for weight in each.outside), default=0)


def _unmade_state(models: _Models) -> int:
    return sum(census.unmade_state for census in models.values())


def _parts(models: _Models, placement: Placement) -> list[tuple[Fitting, Placement]]:
    counts = [len(each.offloader.model.layers) for each in models]
    starts = itertools.accumulate(counts, initial=0)
    return [
        (each, placement.of_layers(start, count, each.inventory.is_forward_only))
        for each, start, count in zip(models, starts, counts)
    ]


def _leaving(models: _Models, placement: Placement) -> tuple[list[Tensor], float]:
    """Returns the weights that the placement offloads, and the bytes of all the rest."""
    weights, others = list[Tensor](), placement.state
    for model, part in _parts(models, placement):
        chosen, with_gradients = model.offloader.chosen(part)
        weights += itertools.chain(*chosen.values(), model.offloader.outside * part.outside)
        with_gradients[-1] = model.offloader.trained_outside * part.outside
        others += sum(map(nbytes_of, itertools.chain(*with_gradients.values())))
    return weights, others


def _check_job(models: _Models, plan: StepPlan, saved: int) -> None:
    """Raises unless RAM and the disk can hold the placement and the least that is saved."""

    def unsure_state() -> int:
        sure = sum(each.inventory.adam_state_bytes() for each in models)
        return int(min(plan.placement.state, max(0, _unmade_state(models) - sure)))

    weights, others = _leaving(models, plan.placement)
    others += max(0, saved - max(0, plan.available))
    host_room.check(list(models)[-1].offloader.resources, weights, others, unsure_state)
