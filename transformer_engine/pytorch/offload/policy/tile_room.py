"""Finds the memory for a run of tiles, and for the trials that come before it."""

from ....common.sizes import MIB
from ..tiling.host import TileRequest
from .base import Surroundings
from .overruns import Overruns

GATHER_SHARE = 1 / 2  # of the plan's tile budget
_FITTING_SHARE = 0.9  # of what is available at that moment
_SLIGHT_TRIAL = 32 * MIB  # which is made even if the limit cannot be met


class TileRoom:
    """Answers from the allocator's present figures, and tells ``Overruns`` what was needed.

    ``staying`` is always the part of the saved bytes that cannot be evicted.
    """

    def __init__(self, around: Surroundings, overruns: Overruns) -> None:
        self._device, self._ledger = around.resources.device, around.resources.ledger
        self._memory, self._overruns = around.memory, overruns
        self.optional_bytes = 0  # that the loss has gathered only because there was room
        self._has_tried = False  # since the last run of tiles

    def available(self, staying: int) -> int:
        return int(_FITTING_SHARE * (self._memory.usable() - self._other() - staying))

    def for_tiles(self, request: TileRequest, staying: int, budget: int) -> tuple[int, int]:
        """Returns the bytes to gather, and the saved bytes that may stay meanwhile."""
        if self._has_tried:  # or lasting tensors would settle in the trials' large blocks
            self._has_tried = False
            self._device.empty_cache()
        other = self._other()
        available = self._memory.usable() - other - request.whole_bytes
        left = _FITTING_SHARE * (available - staying) - request.tile_bytes
        gathered = int(min(request.gathered_bytes, GATHER_SHARE * budget, left))
        gathered = max(gathered, request.least_gathered_bytes)
        nbytes = request.tile_bytes + gathered
        shared = min(request.tile_bytes, request.late_bytes)
        if request.gathered_bytes <= min(budget, left + shared):  # one run is worth more room
            if not staying:
                self.optional_bytes = max(self.optional_bytes, request.gathered_bytes - gathered)
            gathered = request.gathered_bytes
            nbytes = request.tile_bytes + gathered - shared
        summed = min(request.summed_bytes, request.gathered_bytes)
        self._overruns.record_tiles(
            other + staying + request.whole_bytes, nbytes, summed, gathered > 0
        )
        return gathered, available - nbytes

    def for_a_trial(
        self, wanted: int, least: int, staying: int, is_hopeless: bool
    ) -> tuple[int, int]:
        """Returns the bytes that it may take, and the saved bytes that may stay meanwhile.

        Saved tensors make way only for the least, since batches of new lengths bring new trials.
        """
        other, self._has_tried = self._other(), True
        self._overruns.record_trial(other + staying + least)
        available = self._memory.usable() - other
        if is_hopeless or other > self._memory.limit:
            return wanted * (wanted <= _SLIGHT_TRIAL), 0
        nbytes = max(available - self._ledger.resident, min(least, available - staying))
        return nbytes, available - min(nbytes, wanted)

    def _other(self) -> int:
        self._memory.trim()
        return self._device.usage().used - self._ledger.resident
