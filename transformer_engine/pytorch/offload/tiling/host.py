"""What tiling asks of the engine that it works for."""

from typing import NamedTuple, Protocol

from ..platform.device import Device
from ..recompute.checksums import ReplayWatch
from ..recompute.tape import RecomputeCandidate


class TileRequest(NamedTuple):
    """The memory that one run over all the tiles would like."""

    rows: int
    row_bytes: int  # what each row of a tile takes
    whole_bytes: int  # its results, which it allocates whatever the tile size
    gathered_bytes: int = 0  # the operands that it would collect, to sum over all rows at once
    least_gathered_bytes: int = 0  # the least of those, if it runs the tiles several times
    summed_bytes: int = 0  # what running sums would take in place of gathered operands


class TileSize(NamedTuple):
    tile_rows: int
    gathered_bytes: int


class Host(Protocol):
    is_exact: bool  # whether every sum over rows has to be taken at once, to keep the usual bits
    is_in_a_layer: bool
    device: Device
    replay_watch: ReplayWatch

    def size_tiles(self, request: TileRequest) -> TileSize:
        """Returns the tile size for a run that is about to begin, and frees memory for it."""

    def after_tile(self) -> None: ...

    def trim(self) -> None:
        """Gives freed memory back to the system, if enough has added up."""

    def add_candidate(self, candidate: RecomputeCandidate) -> None:
        """Records a way to recompute the tensor that has just been materialized."""
