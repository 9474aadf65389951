"""Gives a tiling scope its access to the engine."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..._torch import private
from ..params.persistent import handle_in
from ..platform.views import View
from ..policy.budget import Budget
from ..recompute.tape import RecomputeCandidate
from ..runtime.engine import Engine
from ..runtime.hooks import current_recorder
from ..runtime.passes import carry_out, move_postponed
from ..tensors.handle import Handle, OffloadedCopy
from ..tensors.trace import Activity
from ..tiling.host import TileRequest


class TileHost:
    """Implements ``tiling.host.Host``, and has no state of its own."""

    def __init__(self, engine: Engine, is_in_a_layer: bool) -> None:
        assert engine.fitting is not None and isinstance(engine.policy, Budget)
        self._engine, self._policy, self._fitting = engine, engine.policy, engine.fitting
        self._resources = engine.resources
        self.is_exact, self.trials = engine.fitting.is_exact, engine.fitting.trials
        self.is_in_a_layer = is_in_a_layer
        self.device = engine.resources.device
        self.limit = min(engine.manager.memory.limit, engine.fitting.device_bytes)
        self.checks = engine.resources.checks
        self.trim = engine.manager.memory.trim

    @property
    def _staying(self) -> int:
        """Returns the running layer's saved bytes, which cannot be evicted."""
        running = min(self._resources.ledger.resident, self._engine.largest_layer_bytes)
        return running * self.is_in_a_layer

    def room(self) -> int:
        return self._fitting.tile_room.available(self._staying)

    def make_room(self, request: TileRequest) -> int:
        move_postponed(self._resources)
        fitting = self._fitting
        gathered, most_resident = fitting.tile_room.for_tiles(
            request, self._staying, fitting.plan.tile_budget
        )
        carry_out(self._policy.make_room(most_resident))
        if not self.is_in_a_layer:
            fitting.record_room_for_the_loss(most_resident)
        return gathered

    @contextlib.contextmanager
    def for_a_trial(self, wanted: int, least: int) -> Iterator[int]:
        fitting = self._fitting
        nbytes, most_resident = fitting.tile_room.for_a_trial(
            wanted, least, self._staying, fitting.is_hopeless
        )
        carry_out(self._policy.make_room(most_resident))
        with self._resources.trace.during(Activity.SETUP), fitting.unmeasured():
            yield nbytes
            self.trim()

    def after_tile(self) -> None:
        if (probe := self._resources.ledger.probe) is not None:
            probe(0)
        self.trim()

    def add_candidate(self, candidate: RecomputeCandidate) -> None:
        if torch.is_grad_enabled() and (recorder := current_recorder()) is not None:
            with private.no_torch_function():
                recorder.add_candidate(candidate)

    def keep_on_device(self, weight: Tensor) -> Callable[[], Tensor] | None:
        handle = None if self.is_in_a_layer else handle_in(weight.untyped_storage())
        if handle is None or handle.stays:
            return None
        handle.keep_for(weight)
        return functools.partial(handle.queue.tensor, handle, View.of(weight))

    def offload_a_copy(self, tensor: Tensor) -> Handle | None:
        storage = tensor.untyped_storage()
        copy = OffloadedCopy(
            self._resources, storage, View.of(tensor).aligned_range(), self.device.stream()
        )
        copy.evict()
        return copy if copy.storage is None else None
