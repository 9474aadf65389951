"""Holds the resident bytes under a cap: release as late, and fetch as early, as the cap allows.

This needs no timing and no plan. A plan only decides how much waiting it takes.
"""

from collections import deque
from collections.abc import Iterator, Sequence

from .handle import State
from .log import Entry
from .passes import evict
from .trace import Gauge


class Residents:
    """One pass's storages on the device, in the order in which they should go."""

    def __init__(self) -> None:
        self.spent: deque[Entry] = deque()  # backward has passed them, but the graph is retained
        self.sent: deque[Entry] = deque()
        self.kept: deque[Entry] = deque()
        self._unspent: list[Entry] = []

    def add(self, entries: Sequence[Entry]) -> int:
        """Returns the bytes that have to stay."""
        staying = 0
        for entry in entries:
            handle = entry.handle()
            if handle is not None and handle.stays_because:
                staying += handle.resident_bytes
            elif handle is not None and handle.resident_bytes:
                (self.sent if handle.parcel else self.kept).append(entry)
        return staying

    def sent_bytes(self) -> int:
        return sum(_resident_bytes(entry) for entry in self.sent)

    def begin_backward(self, entries: Sequence[Entry]) -> None:
        self._unspent = sorted(entries, key=lambda entry: entry.first)
        if self.spent:  # a second backward: what the first left behind is needed last
            self.sent.extend(reversed(self.spent))
            self.spent.clear()

    def advance(self, position: int) -> None:
        while self._unspent and self._unspent[-1].first > position:
            entry = self._unspent.pop()
            if _resident_bytes(entry):
                self.spent.append(entry)


def _resident_bytes(entry: Entry) -> int:
    handle = entry.handle()
    return 0 if handle is None else handle.resident_bytes


def evict_until(queue: deque[Entry], gauge: Gauge, limit: int, running_node: int | None) -> None:
    """Evicts from the front, sparing what the running node of backward is using."""
    in_use = []
    while queue and gauge.resident > limit:
        entry = queue.popleft()
        if running_node is not None and entry.first <= running_node <= entry.last:
            in_use.append(entry)
        elif _resident_bytes(entry):
            evict(entry)
    queue.extend(in_use)


def fetch_order(entries: Sequence[Entry], cap: int, end: int) -> deque[tuple[int, Entry]]:
    """Pairs each absent entry with the position from which backward has room for it.

    Backward in reverse is a forward pass, in which fetching early is releasing late.
    """
    arrivals = deque(sorted(entries, key=lambda entry: entry.first))
    absent = deque(sorted(_absent(entries), key=lambda pair: pair[0].last))
    waiting: deque[Entry] = deque()
    order: deque[tuple[int, Entry]] = deque()
    resident = 0
    while arrivals:
        position = arrivals[0].first
        while arrivals and arrivals[0].first == position:
            resident += arrivals.popleft().nbytes
        while absent and absent[0][0].last < position:
            entry, state = absent.popleft()
            if state is State.DROPPED:
                resident -= entry.nbytes
            else:
                waiting.append(entry)
        while waiting and resident > cap:
            resident -= waiting[0].nbytes
            order.appendleft((position - 1, waiting.popleft()))
    rest = [*waiting, *(entry for entry, state in absent if state is State.AWAY)]
    order.extendleft((end, entry) for entry in rest)
    return order


def _absent(entries: Sequence[Entry]) -> Iterator[tuple[Entry, State]]:
    for entry in entries:
        handle = entry.handle()
        if handle is not None and handle.storage is None:
            yield entry, handle.state
