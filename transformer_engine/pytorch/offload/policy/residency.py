"""Holds the resident bytes under a cap: evict as late, and fetch as early, as the cap allows.

This needs no timing and no plan. A plan only decides how much waiting it takes.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

from ..tensors.handle import DROPPED, OFFLOADED, State
from ..tensors.ledger import Ledger
from ..tensors.log import LayerState, SavedStorage
from .base import EVICT, Orders

_FIRST = attrgetter("first")


class Residents:
    """One pass's storages on the device, in four queues, each in the order in which they should go.

    Its pass's policy fills it. Any pass that needs room takes from it, through ``evictions``.
    """

    def __init__(self) -> None:
        self.spent: deque[SavedStorage] = deque()  # backward has passed them; the graph is retained
        self.offloaded: deque[SavedStorage] = deque()  # they have a copy in a store, or a replay
        self.kept: deque[SavedStorage] = deque()
        self.prefetched: deque[SavedStorage] = deque()  # ahead of their use
        self._unspent: list[SavedStorage] = []
        self._running_at: int | None = None  # the position of the node that backward is in

    def add(self, storages: Iterable[SavedStorage]) -> int:
        """Returns the bytes that have to stay."""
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

    def offloaded_bytes(self) -> int:
        return sum(saved.resident_bytes for saved in self.offloaded)

    def begin_backward(self, storages: Sequence[SavedStorage]) -> None:
        """Sorts them afresh, since an earlier backward may have left them anywhere."""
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
        """Evicts from the front of one of its queues, sparing what the running node is using."""
        running_at = None if queue is self.spent else self._running_at
        in_use = []
        while queue and ledger.resident > limit:
            saved = queue.popleft()
            if running_at is not None and saved.first <= running_at <= saved.last:
                in_use.append(saved)
            elif saved.resident_bytes:
                yield EVICT, saved
        queue.extend(in_use)


class Pace:
    """Spreads a backward's fetches evenly over its layers.

    The link serves copies in the order of asking. Without this, the next layer's weights and
    gradients would wait behind saved tensors that are not needed until much later.
    """

    def __init__(self, layers: Sequence[LayerState], nbytes: int) -> None:
        self.prefetched = 0
        self._layers = layers
        self._for_each_layer = nbytes / max(1, len(layers) - 1)

    def is_too_early(self, saved: SavedStorage, running: LayerState) -> bool:
        following = self._layers[max(0, running.index - 1)]
        due = (len(self._layers) - running.index) * self._for_each_layer
        return self.prefetched >= due and saved.last < following.first_position


def evictions(
    own: Residents, others: Sequence[Residents], ledger: Ledger, limit: float, is_needed: bool
) -> Orders:
    """Evicts down to the limit, cheapest first. Room for fetching ahead is wanted, not needed."""
    if not (others or own.spent):  # as usual
        if is_needed:
            yield from own.take(own.offloaded, ledger, limit)
    else:
        for each in (own, *others):
            yield from each.take(each.spent, ledger, limit)
        for each in (*others, own) if is_needed else others:
            yield from each.take(each.offloaded, ledger, limit)
    if is_needed and ledger.resident > limit:
        for each in (*reversed(others), own):
            yield from each.take(each.kept, ledger, limit)
        for each in (*others, own):
            yield from each.take(each.prefetched, ledger, limit)


def prefetch_order(
    storages: Sequence[SavedStorage], room: float, end: int
) -> deque[tuple[int, SavedStorage]]:
    """Pairs each storage that is away with the position from which backward has room for it.

    Backward in reverse is a forward pass, in which fetching early is evicting late.
    """
    arrivals = deque(sorted(storages, key=_FIRST))
    absent = deque(sorted(_absent(storages), key=lambda pair: pair[0].last))
    waiting: deque[SavedStorage] = deque()
    order: deque[tuple[int, SavedStorage]] = deque()
    resident = 0
    while arrivals:
        position = arrivals[0].first
        while arrivals and arrivals[0].first == position:
            resident += arrivals.popleft().nbytes
        while absent and absent[0][0].last < position:
            saved, state = absent.popleft()
            if state is DROPPED:
                resident -= saved.nbytes
            else:
                waiting.append(saved)
        while waiting and resident > room:
            resident -= waiting[0].nbytes
            order.appendleft((position - 1, waiting.popleft()))
    rest = [*waiting, *(saved for saved, state in absent if state is OFFLOADED)]
    order.extendleft((end, saved) for saved in rest)
    return order


def _absent(storages: Sequence[SavedStorage]) -> Iterator[tuple[SavedStorage, State]]:
    for saved in storages:
        handle = saved.handle()
        if handle is not None and handle.storage is None:
            yield saved, handle.state
