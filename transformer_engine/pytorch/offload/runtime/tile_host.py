"""Gives the tiles their memory, and tells the engine of what they materialize."""

import torch

from ..._torch import private
from ..policy.budget import Budget
from ..recompute.tape import RecomputeCandidate
from ..tiling.host import TileRequest, TileSize
from .engine import Engine
from .hooks import current_recorder
from .passes import carry_out


class TileHost:
    """Gives one tiling scope its access to the engine, and has no state of its own."""

    def __init__(self, engine: Engine, is_in_a_layer: bool) -> None:
        assert engine.fitting is not None and isinstance(engine.policy, Budget)
        self.is_exact = engine.fitting.is_exact
        self.is_in_a_layer = is_in_a_layer
        self.device = engine.resources.device
        self.replay_watch = engine.replay_watch
        self.trim = engine.manager.memory.trim
        self._engine, self._policy, self._fitting = engine, engine.policy, engine.fitting

    def size_tiles(self, request: TileRequest) -> TileSize:
        running = min(self._engine.resources.ledger.resident, self._engine.largest_layer_bytes)
        size, most_resident = self._fitting.size_tiles(request, running * self.is_in_a_layer)
        carry_out(self._policy.make_room(most_resident))
        return size

    def after_tile(self) -> None:
        if (probe := self._engine.resources.ledger.probe) is not None:
            probe(0)
        self.trim()

    def add_candidate(self, candidate: RecomputeCandidate) -> None:
        if torch.is_grad_enabled() and (recorder := current_recorder()) is not None:
            with private.no_torch_function():
                recorder.add_candidate(candidate)
