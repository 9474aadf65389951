"""The part of the device that ``"auto"`` leaves alone, for what it cannot foresee."""

from collections import deque

from ....common.sizes import format_bytes
from ..platform.device import Usage
from ..platform.notices import Notices, Topic

_LEAST_SHARE = 0.1  # for fragmentation, and for libraries that allocate on their own
_PASSES_REMEMBERED = 64
_FRAGMENTATION_FACTOR = 1.5  # the next pass may fare worse than any so far


class Margin:
    """Owns what the allocator has reported of fragmentation, and the record of running out.

    ``ActivationLimiter`` calls ``begin_pass``, ``record_usage`` at each layer, and ``record_failure``.
    """

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._stranded = deque([0], maxlen=_PASSES_REMEMBERED)  # the most in each pass
        self._failures = 0  # of plans that should have fitted, and not yet forgiven
        self._passes_since_failure = 0

    def nbytes(self, capacity: int) -> int:
        """One failure may be chance. From the second on, each doubles what is added."""
        least = _LEAST_SHARE * capacity
        for_failures = least * 2 ** (self._failures - 2) if self._failures > 1 else 0
        return int(max(least, _FRAGMENTATION_FACTOR * max(self._stranded)) + for_failures)

    def begin_pass(self) -> None:
        self._stranded.append(0)
        self._passes_since_failure += 1
        if self._failures and self._passes_since_failure > _PASSES_REMEMBERED << self._failures:
            self.forgive()

    def record_usage(self, usage: Usage) -> None:
        self._stranded[-1] = max(self._stranded[-1], usage.stranded)

    def record_failure(self) -> None:
        self._failures += 1
        self._passes_since_failure = 0

    def forgive(self) -> None:
        """One failure."""
        self._failures = max(0, self._failures - 1)
        self._passes_since_failure = 0

    def is_fragmented(self, capacity: int) -> bool:
        return max(self._stranded) > _LEAST_SHARE * capacity

    def advise(self, capacity: int) -> None:
        """Called when the room is short."""
        if self.is_fragmented(capacity):
            stranded = max(self._stranded)
            self._notices.warn(
                Topic.FRAGMENTATION,
                f"Up to {format_bytes(stranded)} of the device was free but in pieces, so the "
                "activation budget has been lowered. To get that memory back, start the program "
                "with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
            )
