"""What tiling asks of the engine that it works for."""

from typing import NamedTuple, Protocol

from ..platform.device import Device
from ..recompute.checksums import ReplayWatch
from ..recompute.tape import RecomputeCandidate


class TileRequest(NamedTuple):
    """The memory that one run over all the tiles would like."""

    rows: int
    row_bytes: int  # of a tile
    whole_bytes: int  # that it allocates whatever the tiles: its results
    gathered_bytes: int = 0  # of operands that it would collect, to sum over all rows at once...
    least_gathered_bytes: int = 0  # ...and can get by with, by running the tiles several times
    summed_bytes: int = 0  # that sums over tiles would take in their place


class TileSize(NamedTuple):
    tile_rows: int
    gathered_bytes: int


class Host(Protocol):
    @property
    def is_exact(self) -> bool:
        """Whether every sum has to be taken whole."""

    @property
    def is_in_a_layer(self) -> bool: ...

    @property
    def device(self) -> Device: ...

    @property
    def replay_watch(self) -> ReplayWatch: ...

    def size_tiles(self, request: TileRequest) -> TileSize:
        """Makes room for a run that is about to begin."""

    def after_tile(self) -> None: ...

    def trim(self) -> None:
        """Gives freed memory back to the system, if enough has added up."""

    def add_candidate(self, candidate: RecomputeCandidate) -> None:
        """Takes a way to build again what has just been built."""
