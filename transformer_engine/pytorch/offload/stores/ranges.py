"""Keeps the books of a store's space: which ranges are free, and how far it may grow."""

import weakref
from bisect import bisect_left
from collections import deque

Range = tuple[int, int]  # start and end
ALIGNMENT = 4096


def aligned(nbytes: int, to: int = ALIGNMENT) -> int:
    return -(-nbytes // to) * to


class Ranges:
    """Tracks the free and the lent parts of one store's space. Only that store calls it.

    A request may be met in pieces, so space is never lost to fragmentation. Ranges come back when
    their owner dies, which may happen on any thread, so its death only queues them.
    """

    def __init__(self) -> None:
        self.size = 0
        self._reach = 0
        self._free: list[Range] = []  # in order, and never adjacent
        self._lent: dict[weakref.ref[object], list[Range]] = {}
        self._ended: deque[weakref.ref[object]] = deque()

    def shortfall(self, nbytes: int) -> int:
        """Returns how much must be added before ``nbytes`` can be lent."""
        if self._ended:
            self._take_back()
        lacking = nbytes
        for start, end in self._free:
            lacking -= end - start
            if lacking <= 0:
                return 0
        return aligned(lacking)

    def grow(self, nbytes: int) -> None:
        self.size += nbytes
        self._insert(self.size - nbytes, self.size)

    def shrink_to(self, size: int) -> None:
        """Gives up the space past ``size``, none of which may be lent at the time."""
        free = [(start, min(end, size)) for start, end in self._free if start < size]
        self.size, self._free = size, free

    def take_reach(self) -> int:
        """Returns the end of the highest range that has been lent since the previous call."""
        self._take_back()
        is_free_at_the_end = self._free and self._free[-1][1] == self.size
        out_now = self._free[-1][0] if is_free_at_the_end else self.size
        reach, self._reach = max(self._reach, out_now), 0
        return reach

    def lend(self, nbytes: int, owner: object) -> list[Range]:
        """Lends the lowest free ranges, ``nbytes`` or a little more, until ``owner`` dies."""
        wanted = aligned(nbytes)
        lent = self._lent[weakref.ref(owner, self._ended.append)] = []
        while wanted:
            start, end = self._free[0]
            stop = min(end, start + wanted)
            self._free[:1] = [(stop, end)] if stop < end else []
            lent.append((start, stop))
            wanted -= stop - start
            self._reach = max(self._reach, stop)
        return lent

    def _take_back(self) -> None:
        while self._ended:
            for start, end in self._lent.pop(self._ended.popleft(), ()):
                self._insert(start, end)

    def _insert(self, start: int, end: int) -> None:
        first = last = bisect_left(self._free, (start, end))
        if first and self._free[first - 1][1] == start:
            first -= 1
            start = self._free[first][0]
        if last < len(self._free) and self._free[last][0] == end:
            end = self._free[last][1]
            last += 1
        self._free[first:last] = [(start, end)]


class Allowance:
    """Tracks the most that we may hold of a resource, so that ``reserve`` bytes stay free.

    The system counts pages and blocks only once they are written, which may be long after we took
    them. So the allowance falls at once with what is free, but rises only as far as that has risen.
    """

    def __init__(self, free: int, reserve: int) -> None:
        self.nbytes = free - reserve
        self.reserve = reserve
        self._free = free

    def update(self, free: int, held: int) -> None:
        """Updates the allowance, given the bytes that are ``free`` now and those ``held`` by us."""
        risen = max(0, free - self._free)
        self.nbytes, self._free = min(free + held - self.reserve, self.nbytes + risen), free
