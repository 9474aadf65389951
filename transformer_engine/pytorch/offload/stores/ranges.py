"""Hands out byte ranges of a buffer or a file."""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence

Range = tuple[int, int]  # start and end
ALIGNMENT = 4096


def aligned(nbytes: int, to: int = ALIGNMENT) -> int:
    return -(-nbytes // to) * to


class Ranges:
    """A request may be met in pieces, so space is never lost to fragmentation."""

    def __init__(self) -> None:
        self.size = 0
        self._free: list[Range] = []  # in order, and never adjacent
        self._free_bytes = 0
        self._returned: deque[Range] = deque()

    def shortfall(self, nbytes: int) -> int:
        """How much must be added before ``nbytes`` can be taken."""
        while self._returned:
            self._insert(*self._returned.popleft())
        return max(0, aligned(nbytes) - self._free_bytes)

    def grow(self, nbytes: int) -> None:
        self._insert(self.size, self.size + nbytes)
        self.size += nbytes

    def take(self, nbytes: int) -> list[Range]:
        """The lowest free ranges. Together they may be a little more than was asked for."""
        wanted, taken = aligned(nbytes), []
        self._free_bytes -= wanted
        while wanted:
            start, end = self._free.pop(0)
            if end - start > wanted:
                self._free.insert(0, (start + wanted, end))
                end = start + wanted
            taken.append((start, end))
            wanted -= end - start
        return taken

    def give_back(self, ranges: Sequence[Range]) -> None:
        """Safe from any thread, and from a finalizer that interrupts another method."""
        self._returned.extend(ranges)

    def _insert(self, start: int, end: int) -> None:
        self._free_bytes += end - start
        first = last = bisect_left(self._free, (start, end))
        if first and self._free[first - 1][1] == start:
            first -= 1
            start = self._free[first][0]
        if last < len(self._free) and self._free[last][0] == end:
            end = self._free[last][1]
            last += 1
        self._free[first:last] = [(start, end)]
