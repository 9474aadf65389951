"""Gives the tiles their room, and tells the engine of what they build."""

import torch

from ..._torch import private
from ..platform.device import Device
from ..policy.whole_step import StepBudget
from ..recompute.checksums import ReplayWatch
from ..recompute.tape import RecomputeCandidate
from ..tiling.host import TileRequest, TileSize
from .engine import Engine
from .hooks import current_recorder
from .moves import carry_out


class TileHost:
    """The engine, as one scope sees it. It has no state of its own."""

    def __init__(self, engine: Engine, policy: StepBudget, is_in_a_layer: bool) -> None:
        self.is_exact = policy.is_exact
        self.is_in_a_layer = is_in_a_layer
        self.device: Device = engine.resources.device
        self.replay_watch: ReplayWatch = engine.replay_watch
        self._engine = engine
        self._policy = policy
        self._resources = engine.resources

    def size_tiles(self, request: TileRequest) -> TileSize:
        resources = self._resources
        running = min(resources.ledger.resident, self._engine.largest_layer_bytes)
        staying = running if self.is_in_a_layer else 0
        size_tiles, most_resident = self._policy.fitting(resources).size_tiles(request, staying)
        carry_out(self._policy.make_room(most_resident))
        return size_tiles

    def after_tile(self) -> None:
        if (probe := self._resources.ledger.probe) is not None:
            probe(0)
        self.trim()

    def trim(self) -> None:
        self._policy.trim()

    def add_candidate(self, candidate: RecomputeCandidate) -> None:
        if torch.is_grad_enabled() and (recorder := current_recorder()) is not None:
            with private.no_torch_function():
                recorder.add_candidate(candidate)
