"""What tiling asks of the engine that it works for."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from ..platform.device import Device
from ..recompute.tape import RecomputeCandidate
from ..tensors.checksums import ChecksumWatch
from ..tensors.handle import Handle
from .trials import Room, Trials


class TileRequest(NamedTuple):
    """The memory that one run over all the tiles would like."""

    tile_bytes: int
    whole_bytes: int  # its results, which it allocates whatever the tile size
    gathered_bytes: int = 0  # the operands that it would collect, to sum over all rows at once
    least_gathered_bytes: int = 0  # the least of those, if it runs the tiles several times
    summed_bytes: int = 0  # what running sums would take in place of gathered operands
    late_bytes: int = 0  # of its results, which follow the last tile if the tiles run only once


class Host(Room, Protocol):
    is_exact: bool  # whether every sum over rows has to be taken at once, to keep the usual bits
    is_in_a_layer: bool
    limit: float  # on the device's memory
    device: Device
    checks: ChecksumWatch
    trials: Trials

    def room(self) -> int:
        """Returns the bytes that a run could have, once saved tensors have made way for it."""

    def make_room(self, request: TileRequest) -> int:
        """Frees memory for a run that is about to begin, and returns the bytes it may gather."""

    def after_tile(self) -> None: ...

    def add_candidate(self, candidate: RecomputeCandidate) -> None:
        """Records a way to recompute the tensor that has just been materialized."""

    def keep_on_device(self, weight: Tensor) -> Callable[[], Tensor] | None:
        """Keeps an offloaded head on the device for as long as this alias of it lives.

        Returns a function that brings its values after that, or None for any other tensor.
        """

    def offload_a_copy(self, tensor: Tensor) -> Handle | None:
        """Returns a handle on the present values of its storage, unless no store can take them."""
