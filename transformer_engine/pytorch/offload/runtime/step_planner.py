"""Gathers the figures for ``plan_step``, and carries out its plan for all of a device's models."""

import contextlib
import itertools
import math
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..params import host_room
from ..params.offloader import ParamOffloader
from ..params.optimizers import MOMENTS, OptimizerState
from ..params.transfer_queue import TransferQueue
from ..params.weights import nbytes_of
from ..plan import step
from ..plan.placement import OffloadableBytes, Placement, place, spread
from ..plan.step import MemoryEstimate, StepLimits, StepPlan, StepProfile, plan_step
from ..platform.notices import log
from ..platform.threads import exclusive
from ..platform.views import tensors_of
from ..policy.fitting import FirstInput, Fitting
from ..policy.inventory import Census, Inventory
from ..policy.memory import MemoryModel

_ROOM_TO_START = 0.1  # of the memory: the first batch has to get as far as the first layer
_DOUBT = 64  # how many times too low a guess from the weights' shapes is taken to be, at worst


class StepPlanner:
    """Owns the placement that is in force on one device, and the last plan that it logged."""

    def __init__(
        self, memory: MemoryModel, queue: TransferQueue, optimizers: OptimizerState
    ) -> None:
        self._memory, self._queue, self._optimizers = memory, queue, optimizers
        self._placement = Placement()
        self._lacking = 0.0  # the bytes that it was to free
        self._logged: dict[int, object] = {}

    def plan_arrival(self, model: Fitting, is_on_the_host: bool) -> None:
        """Places a model before any batch is known. A trainer may yet freeze some of it."""
        models = self._models_with(model)
        censuses = [each.inventory.census(is_on_the_host and each is model) for each in models]
        memory = self._estimate(models, censuses)
        if is_on_the_host and self._queue.device.shares_host_memory:  # it is in that memory already
            own = host_room.HostWeights(tensors_of(model.offloader.model.module)).nbytes
            memory = memory._replace(other=memory.other - own)
        sizes = self._offloadable(models, censuses)
        for_weights = memory.available + memory.gradients + memory.optimizer_state
        start = _ROOM_TO_START * max(0, for_weights + sum(sizes.frozen) + sum(sizes.trained))
        lacking = start - memory.available
        if start > for_weights and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            lacking = math.inf  # DDP compares the ranks' strides, and so their placeholders
        placement = place(sizes, max(lacking, self._lacking))[0]
        host_room.check(model.offloader.resources, self._leaving(models, placement)[0])
        self._place(models, placement)
        self._optimizers.allow_new_state(memory.available + memory.optimizer_state)

    def plan_pass(
        self,
        model: Fitting,
        batch: FirstInput,
        hidden: Tensor | None,
        arguments: Any,
        least_saved: Any,
    ) -> None:
        """Plans before a first layer. ``least_saved`` is None once the job is known to fit."""
        model.input, models = batch, self._models_with(model)
        censuses = [each.inventory.census() for each in models]
        memory, profile, limits = self._inputs(model, models, censuses)
        if hidden is not None and model.layers.would_learn_from_fakes(batch.nbytes):
            lowest = profile._replace(layer_peak=batch.nbytes, saved=0)
            highest = profile._replace(
                layer_peak=_DOUBT * profile.layer_peak, saved=_DOUBT * profile.saved
            )
            if plan_step(memory, lowest, limits)[1:4] != plan_step(memory, highest, limits)[1:4]:
                model.layers.run_fake_pass(hidden, arguments)
                memory, profile, limits = self._inputs(model, models, censuses)
        plan = plan_step(memory, profile, limits)
        model.adopt(plan, profile, self._knowledge(models))
        self._log(model, memory, profile, plan)
        if not model.may_offload_state:
            return
        lacking, idle = max(plan.lacking, limits.least_offloaded), [m for m in models if m.is_idle]
        if len(idle) == len(models) or (model in idle and lacking > self._lacking):
            if least_saved is not None:
                self._check_job(models, censuses, plan, least_saved())
            self._place(models, plan.placement)
            self._lacking = lacking
        self._optimizers.allow_new_state(plan.spare + sum(each.unmade_state for each in censuses))
        model.record_placed(self._optimizers.nbytes(only_offloaded=True))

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
        self._placement, self._lacking = Placement(), 0
        self._optimizers.offload(math.inf)

    # The planner's inputs

    def _models_with(self, model: Fitting) -> list[Fitting]:
        """Returns the models that are planned together with this one, after a fresh look."""
        models: list[Any] = self._optimizers.models.alive() if model.may_offload_state else [model]
        for each in models:
            each.offloader.look()
        return [each for each in models if each is model or not each.offloader.moved_away]

    def _estimate(self, models: Sequence[Fitting], censuses: Sequence[Census]) -> MemoryEstimate:
        saved = sum(each.offloader.resources.ledger.resident for each in models)
        return self._memory.estimate(censuses, saved)

    def _offloadable(
        self, models: Sequence[Fitting], censuses: Sequence[Census]
    ) -> OffloadableBytes:
        sizes = [each.offloadable() for each in models]
        frozen, trained, gradients, _, stepped = zip(*sizes)
        expecting = [each for each, model in zip(sizes, models) if model.inventory.expects_state]
        unmade = min(
            MOMENTS * sum(s.stepped for s in expecting), sum(c.unmade_state for c in censuses)
        )
        state = self._optimizers.nbytes() + unmade
        by_layer = ([*itertools.chain(*kind)] for kind in (frozen, trained, gradients))
        return OffloadableBytes(*by_layer, state=state, stepped=sum(stepped))  # type: ignore[misc,arg-type]

    def _knowledge(self, models: Sequence[Fitting]) -> object:
        """Returns a value that changes when earlier batches' needs may have been overestimated."""
        return [(each.layers.revision, each.inventory.expectations) for each in models]

    def _inputs(
        self, model: Fitting, models: Sequence[Fitting], censuses: Sequence[Census]
    ) -> tuple[MemoryEstimate, StepProfile, StepLimits]:
        memory = self._estimate(models, censuses)
        _, peak, saved, loss = model.figures(memory.other * self._queue.device.is_accelerator)
        others = [each for each in models if each is not model]
        profile = StepProfile(
            self._offloadable(models, censuses),
            model.input.nbytes,
            peak,
            saved + sum(each.figures().saved for each in others if each.inventory.is_trained),
            loss or 0,
            max(census.largest_trained for census in censuses),
            self._optimizers.operand_bytes,
        )
        lacked = [each.lacked[0] for each in others]
        lacked.append(model.lacked[0] if model.lacked[1] == self._knowledge(models) else 0)
        ram = model.offloader.resources.stores.ram_bytes if model.may_offload_state else 0
        return (
            memory,
            profile,
            StepLimits(model.may_offload_state, model.may_tile, ram, max(lacked)),
        )

    def _log(
        self, model: Fitting, memory: MemoryEstimate, profile: StepProfile, plan: StepPlan
    ) -> None:
        source = model.figures().source.value
        if self._logged.get(id(model)) != (news := (source, *plan[1:4])):
            self._logged[id(model)] = news
            name = type(model.offloader.model.module).__name__
            log.info(step.describe(name, memory, profile, plan, source))

    # Carrying it out

    def _parts(
        self, models: Sequence[Fitting], placement: Placement
    ) -> list[tuple[Fitting, Placement]]:
        counts = [len(each.offloader.model.layers) for each in models]
        starts = itertools.accumulate(counts, initial=0)
        return [(each, placement.of_layers(*span)) for each, *span in zip(models, starts, counts)]

    def _leaving(
        self, models: Sequence[Fitting], placement: Placement
    ) -> tuple[list[Tensor], float]:
        """Returns the weights that the placement offloads, and the bytes of all the rest."""
        chosen = [each.offloader.chosen(part) for each, part in self._parts(models, placement)]
        weights, gradients = (
            [p for both in chosen for layer in both[k].values() for p in layer] for k in (0, 1)
        )
        return list(weights), sum(map(nbytes_of, gradients)) + placement.state

    @exclusive
    def _place(self, models: Sequence[Fitting], placement: Placement) -> None:
        """Offloads first, to make room for what comes back. A pass in flight keeps its weights."""
        parts = [(m.offloader, part) for m, part in self._parts(models, placement) if m.is_idle]
        parts = [(offloader, part) for offloader, part in parts if not offloader.is_placed(part)]
        if not parts and placement == self._placement:
            return
        if placement != Placement():
            self._queue.device.synchronize()  # any stream may be using what is about to be freed
        buffers = (
            None
            if placement == self._placement == Placement()
            else models[0].offloader.resources.stores.host_buffers
        )
        weights, others = self._leaving(models, placement)
        if buffers is not None:  # gradients and state come late, when saved tensors could have all
            buffers.reserve(sum(map(nbytes_of, weights)) + others)
        self._optimizers.offload(placement.kept_state)
        for offloader, part in parts:
            offloader.offload(part)
        for offloader, _ in parts:
            offloader.bring_back()
        self._optimizers.bring_back()
        if buffers is not None:
            buffers.trim()
            buffers.reserve(sum(map(nbytes_of, weights)) + others)
        self._placement = placement

    def _check_job(
        self, models: Sequence[Fitting], censuses: Sequence[Census], plan: StepPlan, saved: int
    ) -> None:
        """Raises unless RAM and the disk can hold the placement and the least that is saved."""

        def unsure_state() -> int:
            sure = sum(each.inventory.adam_state_bytes() for each in models)
            unmade = sum(census.unmade_state for census in censuses)
            return int(min(plan.placement.state, max(0, unmade - sure)))

        weights, others = self._leaving(models, plan.placement)
        others += max(0, saved - max(0, plan.available))
        host_room.check(models[-1].offloader.resources, weights, others, unsure_state)
