"""Holds the resident bytes under a cap: evicts as late, and prefetches as early, as it allows.

This needs no timing and no plan. A plan only decides how much waiting it takes.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from operator import attrgetter

from ..tensors.handle import DROPPED, OFFLOADED
from ..tensors.ledger import Ledger
from ..tensors.log import SavedStorage
from .base import EVICT, Orders

_FIRST, _LAST = attrgetter("first"), attrgetter("last")


class Residents:
    """Queues one pass's resident storages in the order in which any pass should evict them."""

    def __init__(self) -> None:
        self.spent: deque[SavedStorage] = deque()  # backward has passed them; the graph is retained
        self.offloaded: deque[SavedStorage] = deque()  # they have a copy in a store, or a replay
        self.kept: deque[SavedStorage] = deque()
        self.prefetched: deque[SavedStorage] = deque()  # ahead of their use
        self._unspent: list[SavedStorage] = []
        self._running_at: int | None = None  # the position of the node that backward is in

    def add(self, storages: Iterable[SavedStorage]) -> int:
        """Queues the ``storages`` that can be evicted, and returns the bytes that have to stay."""
        staying = 0
        for saved in storages:
            handle = saved.handle()
            if handle is None or handle.storage is None:
                continue
            if handle.stays_because:
                staying += handle.resident_bytes
            elif handle.resident_bytes:
                (self.offloaded if handle.stored or handle.replay else self.kept).append(saved)
        return staying

    def begin_backward(self, storages: Sequence[SavedStorage]) -> None:
        """Queues ``storages`` afresh, since an earlier backward may have left them anywhere."""
        for queue in (self.spent, self.offloaded, self.kept, self.prefetched):
            queue.clear()
        self.add(storages)
        self._unspent = sorted(storages, key=_FIRST)

    def advance(self, position: int) -> None:
        self._running_at = position
        while self._unspent and self._unspent[-1].first > position:
            saved = self._unspent.pop()
            if saved.resident_bytes:
                self.spent.append(saved)

    def pause(self) -> None:
        if self._running_at is not None:
            self.advance(self._running_at - 1)
            self._running_at = None

    def take(self, queue: deque[SavedStorage], ledger: Ledger, limit: float) -> Orders:
        """Evicts from the front of ``queue`` down to ``limit``, sparing what the node is using."""
        running_at = None if queue is self.spent else self._running_at
        in_use = []
        while queue and ledger.resident > limit:
            saved = queue.popleft()
            if running_at is not None and saved.first <= running_at <= saved.last:
                in_use.append(saved)
            elif saved.resident_bytes:
                yield EVICT, saved
        queue.extend(in_use)


def evictions(
    own: Residents, others: Sequence[Residents], ledger: Ledger, limit: float, is_needed: bool
) -> Orders:
    """Evicts down to ``limit``, cheapest first. For an early prefetch, ``is_needed`` is False."""
    for residents in (own, *others):
        if residents.spent:
            yield from residents.take(residents.spent, ledger, limit)
    for residents in (*others, own) if is_needed else others:
        yield from residents.take(residents.offloaded, ledger, limit)
    if is_needed and ledger.resident > limit:
        for residents in (*reversed(others), own):
            yield from residents.take(residents.kept, ledger, limit)
        for residents in (*others, own):
            yield from residents.take(residents.prefetched, ledger, limit)


def prefetch_order(
    storages: Sequence[SavedStorage], available: float, end: int
) -> deque[tuple[int, SavedStorage]]:
    """Pairs each offloaded storage with the position from which it fits in ``available`` bytes."""
    # Backward in reverse is a forward pass, in which prefetching early is evicting late.
    arrivals = deque(sorted(storages, key=_FIRST))
    handles = {saved: handle for saved in storages if (handle := saved.handle()) is not None}
    absent = deque(sorted((s for s in handles if handles[s].storage is None), key=_LAST))
    waiting: deque[SavedStorage] = deque()
    order: deque[tuple[int, SavedStorage]] = deque()
    resident = 0
    while arrivals:
        position = arrivals[0].first
        while arrivals and arrivals[0].first == position:
            resident += arrivals.popleft().nbytes
        while absent and absent[0].last < position:
            saved = absent.popleft()
            if handles[saved].state is DROPPED:
                resident -= saved.nbytes
            else:
                waiting.append(saved)
        while waiting and resident > available:
            resident -= waiting[0].nbytes
            order.appendleft((position - 1, waiting.popleft()))
    rest = [*waiting, *(saved for saved in absent if handles[saved].state is OFFLOADED)]
    order.extendleft((end, saved) for saved in rest)
    return order
