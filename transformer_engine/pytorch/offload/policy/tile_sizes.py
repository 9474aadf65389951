"""Chooses how many rows a tile has, from the memory that is available when the tiles run."""

from ....common.sizes import GIB
from ..tiling.host import TileRequest, TileSize
from ..tiling.program import ALIGNMENT

INEXACT_TILE_SHARE = 1 / 16  # of the limit
_TILE_SHARE = 1 / 8  # of the plan's tile budget
_GATHER_SHARE = 1 / 2
_FITTING_SHARE = 0.9  # of what is available at that moment
_LARGEST_TILE = 4 * GIB  # more would save no time
_LARGEST_INEXACT_TILE = 2 * GIB
_LEAST_INEXACT_TILES = 32


def exact_size(request: TileRequest, available: float, budget: int, input_bytes: int) -> TileSize:
    left = _FITTING_SHARE * available
    nbytes = min(_TILE_SHARE * budget, _LARGEST_TILE, left - request.least_gathered_bytes)
    # Smaller tiles would save next to nothing, and cost the host a great deal of time.
    return _size(request, max(nbytes, input_bytes) / request.row_bytes, left, budget)


def inexact_size(request: TileRequest, available: float, budget: int, limit: float) -> TileSize:
    """Goes by the shapes and the ``limit`` alone, because inexact sums depend on the tiles."""
    nbytes = min(INEXACT_TILE_SHARE * limit, _LARGEST_INEXACT_TILE)
    rows = min(nbytes / request.row_bytes, request.rows / _LEAST_INEXACT_TILES)
    return _size(request, rows, _FITTING_SHARE * available, budget)


def _size(request: TileRequest, most_rows: float, left: float, budget: int) -> TileSize:
    rows = 1 << int(max(ALIGNMENT, most_rows)).bit_length() - 1
    tile_bytes = min(rows, request.rows) * request.row_bytes
    gathered = min(request.gathered_bytes, _GATHER_SHARE * budget, left - tile_bytes)
    return TileSize(rows, max(int(gathered), request.least_gathered_bytes))
