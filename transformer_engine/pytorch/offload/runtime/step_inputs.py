"""Gathers the figures for ``plan_step`` from all of a device's models."""

import math
from typing import Any

from ..._torch import fsdp_shards
from ..params.optimizers import OptimizerState
from ..params.sliced_steps import MOMENTS
from ..params.transfer_queue import TransferQueue
from ..params.weights import nbytes_of
from ..plan.placement import (
    OffloadableBytes,
    prefetched_bytes,
)
from ..plan.step import early_gradients
from ..plan.step_records import (
    MemoryEstimate,
    StepLimits,
    StepProfile,
)
from ..platform.settings import SMALLEST_MOVED
from ..policy.fitting import Fitting
from ..policy.inventory import Census
from ..policy.memory import MemoryModel
from ..profiling.layer_memory import Evidence
from ..tensors.ledger import Kind
from .lender import Lender

Models = dict[Fitting, Census]


class StepInputs:
    """Reads the models, the allocator and the optimizers, and changes none of them."""

    def __init__(
        self, memory: MemoryModel, queue: TransferQueue, optimizers: OptimizerState, lender: Lender
    ) -> None:
        self._memory, self._queue, self._optimizers, self._lender = (
            memory,
            queue,
            optimizers,
            lender,
        )

    def models_with(self, model: Fitting, is_arriving: bool = False) -> Models:
        """Returns the models that are planned together with this one, each with a fresh census."""
        models: list[Any] = self._optimizers.models.alive() if model.may_offload_state else [model]
        for each in models:
            each.offloader.look()
        present = [each for each in models if each is model or not each.offloader.moved_away]
        return {each: each.inventory.census(is_arriving and each is model) for each in present}

    def estimate(self, models: Models) -> MemoryEstimate:
        saved = sum(each.offloader.resources.ledger.resident for each in models)
        memory = self._memory.estimate(list(models.values()), saved)
        unmeasured = [each.offloader.model.module for each in models if not each.has_had_backward]
        return memory._replace(other=memory.other + sum(map(fsdp_shards.buffer_bytes, unmeasured)))

    def offloadable(self, models: Models) -> OffloadableBytes:
        sizes = {each: each.offloadable(len(models) > 1) for each in models}
        expecting = sum(sizes[each].stepped for each in models if each.inventory.expects_state)
        return OffloadableBytes(
            frozen=[nbytes for each in sizes.values() for nbytes in each.frozen],
            trained=[nbytes for each in sizes.values() for nbytes in each.trained],
            gradients=[nbytes for each in sizes.values() for nbytes in each.gradients],
            state=self._optimizers.nbytes() + min(MOMENTS * expecting, unmade_state(models)),
            stepped=sum(each.stepped for each in sizes.values()),
            forward_only=[nbytes for each in sizes.values() for nbytes in each.forward_only],
            outside=sum(each.outside for each in sizes.values()),
            outside_gradients=sum(each.outside_gradients for each in sizes.values()),
            idle_outside=sum(each.idle_outside for each in sizes.values()),
        )

    def profile(
        self, model: Fitting, models: Models, memory: MemoryEstimate, trains: bool
    ) -> StepProfile:
        has_a_link = self._queue.device.is_accelerator
        source, peak, saved, loss = model.figures(memory.other * has_a_link)
        others = [m for m in models if m is not model and not m.inventory.is_forward_only]
        saved += sum(each.figures().saved for each in others)
        is_small = model.input.nbytes < SMALLEST_MOVED and source is not Evidence.SHAPES
        return StepProfile(
            offloadable=self.offloadable(models),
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
            cache=self._lender.cache_bytes,
            layers=len(model.offloader.model.layers),
            least_loss=model.loss_room.at(model.input.nbytes, model.input.logits),
            least_saved=min(saved, sum(map(_least_saved, [model, *others]))),
            spilled=model.pace.spilled,
            tokens=model.input.tokens,
            flops=2 * model.input.tokens * model.layers.matrix_elements,
            passes=model.pace.passes,
            speeds=model.pace.speeds(model.input.nbytes) if has_a_link else None,
        )

    def limits(self, model: Fitting, models: Models) -> StepLimits:
        known = knowledge(models)
        lacked = [m.lacked[0] for m in models if m is not model or m.lacked[1] == known]
        ram = model.offloader.resources.stores.ram_bytes if model.may_offload_state else math.inf
        return StepLimits(model.may_offload_state, model.may_tile, ram, max(lacked, default=0))

    def gradients_in_the_pool(self, model: Fitting) -> int:
        """Returns the part of the pool that the pass's saved tensors must leave to gradients."""
        pool, total = model.offloader.resources.stores.pool, model.plan.off_the_device.gradients
        if pool is None or not total:
            return 0
        present = sum(h.nbytes for h in self._queue.handles() if h.kind is Kind.STREAMED_GRADIENT)
        if model.live.in_flight > 1:
            return int(max(present, total))
        early = early_gradients(model.plan, model.profile, pool.room - present)
        return int(present + early * max(0, total - present))


def _least_saved(model: Fitting) -> float:
    layers = len(model.offloader.model.layers)
    return model.pace.least_saved(model.input.nbytes, layers) * max(1, model.live.in_flight)


def knowledge(models: Models) -> object:
    """Returns a value that changes when earlier batches' needs may have been overestimated."""
    known = [((model.layers.revision, model.pace.passes), model.inventory) for model in models]
    return [(at, each.is_trained, each.is_forward_only, each.expects_state) for at, each in known]


def _idle_in_use(model: Fitting, models: Models) -> int:
    """Returns the weights of forward-only models that this one's pass may hold, if all can leave.

    Those are its own on their way, or else another's head, which lazy logits keep.
    """
    own = model.offloadable(len(models) > 1)
    if own.idle:
        return prefetched_bytes(own.forward_only) + own.idle_outside
    others = [m.offloader for m in models if m is not model and m.inventory.is_forward_only]
    return max((nbytes_of(weight) for each in others for weight in each.outside), default=0)


def unmade_state(models: Models) -> int:
    return sum(census.unmade_state for census in models.values())
