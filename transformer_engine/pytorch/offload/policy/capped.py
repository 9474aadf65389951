"""Keeps a pass's resident bytes under a cap that it shares with the other passes in flight.

It evicts as late, and prefetches as early, as the cap allows. That needs no timing and no plan.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from operator import attrgetter

from ....common.sizes import MIB, format_bytes
from ..plan.goals import Goal
from ..plan.records import ActivationLimit
from ..platform.weak import WeakList
from ..tensors.handle import DROPPED, OFFLOADED
from ..tensors.ledger import Ledger
from ..tensors.log import LayerState, PassLog, SavedStorage
from .base import EVICT, OFFLOAD, PREFETCH, Orders, PassPolicy, orders

_FIRST, _LAST = attrgetter("first"), attrgetter("last")


def _copy_order(saved: SavedStorage) -> float:
    return math.inf if saved.let_go_at is None else saved.let_go_at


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
                is_leaving = handle.stored or handle.replay or handle.is_postponed
                (self.offloaded if is_leaving else self.kept).append(saved)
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


def _prefetch_order(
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


class LivePasses(WeakList["CappedPass"]):
    """Lists one budget's passes whose graphs are still alive, oldest first. Each adds itself."""

    def __init__(self) -> None:
        super().__init__()
        self.highest_budget = 0  # of any pass since the last moment when none awaited backward
        # How many have waited for their backward at once:
        self._in_previous_step = 0
        self._in_this_step = 0
        self._just_now = 0

    @property
    def in_flight(self) -> int:
        """Returns the number of passes among which a budget is divided."""
        return max(self._in_previous_step, self._in_this_step, self._just_now)

    def record_forward(self) -> int:
        """Records that a pass begins, and returns how many others await their backward."""
        waiting = len(self.waiting())
        self._just_now = waiting + 1
        if not waiting:
            self.highest_budget = 0
            if self._in_this_step:
                self._in_previous_step, self._in_this_step = self._in_this_step, 0
        return waiting

    def record_backward(self) -> None:
        self._in_this_step = max(self._in_this_step, len(self.waiting()))

    def waiting(self) -> list["CappedPass"]:
        return [live for live in self.alive() if live.awaits_backward]

    def residents_besides(self, own: "CappedPass") -> list[Residents]:
        if len(self._refs) == 1:
            return []
        return [live.residents for live in self.alive() if live is not own]


class CappedPass(PassPolicy):
    """Keeps the resident bytes within ``cap``, and owns that cap and the pass's queues.

    A subclass says what to offload early and what to drop, which only shortens the waits.
    """

    awaits_backward = True
    between = math.inf  # the cap while the loss runs
    shares_the_link = False  # backward also copies weights and gradients over the PCIe link
    allowance = 0  # what it has added to the budget, if it is a derived pass

    def __init__(
        self, log: PassLog, goal: Goal, ledger: Ledger, live: LivePasses, cap: float
    ) -> None:
        super().__init__(log)
        self.cap = cap
        self.residents = Residents()
        self._goal = goal
        self._ledger = ledger
        self._live = live
        self._least = 0  # the lowest cap that would have done so far
        self._fixed = 0  # the bytes of closed layers that cannot move
        self._to_prefetch: deque[tuple[int, SavedStorage]] = deque()  # with the earliest position
        self._needed: defaultdict[int, list[SavedStorage]] = defaultdict(list)  # by their `last`
        self._prefetched_bytes = 0  # in this backward
        self._bytes_per_layer = 0.0  # an even share of what this backward has to prefetch
        live.add(self)

    @property
    def saved_bytes(self) -> int:
        return self._log.saved_bytes

    def allow(self, nbytes: int) -> None:
        """Raises the cap and the budget by ``nbytes``."""
        self.cap += nbytes
        if self.budget_bytes is not None:
            self.budget_bytes += nbytes
            self._live.highest_budget = max(self._live.highest_budget, self.budget_bytes)

    def tighten(self, limit: ActivationLimit) -> None:
        self.cap = min(self.cap, max(limit.cap, self._least))
        self.between = min(self.between, limit.between)
        self.device_room = min(self.device_room, limit.cap)

    # Forward

    def admit(self, nbytes: int) -> Orders:
        # No cap can be less than one whole layer, on top of what earlier ones could not move.
        self._least = max(self._least, self._fixed + self._log.layers[-1].nbytes)
        self.cap = max(self.cap, self._least)
        return self.evict_down_to(self.soft_cap - nbytes)

    def end_layer(self) -> Orders:
        layer = self._log.layers[-1]
        yield from orders(OFFLOAD, self._to_offload(layer))
        yield from self.admit(0)
        self._fixed += layer.small_bytes + self.residents.add(
            sorted(layer.storages, key=_copy_order)
        )

    def leave_layers(self) -> Orders:
        return self.evict_down_to(self.between)

    def _to_offload(self, layer: LayerState) -> list[SavedStorage]:
        raise NotImplementedError

    # Backward

    def record_backward(self) -> None:
        self.awaits_backward = False

    def begin_backward(self) -> None:
        storages = [each for each in self._log.storages() if each.resident_bytes or each.is_absent]
        own = sum([saved.resident_bytes for saved in storages])
        others = self._live.residents_besides(self)
        evictable = sum(saved.resident_bytes for other in others for saved in other.offloaded)
        available = self.soft_cap - (self._ledger.resident - own - evictable)
        self._to_prefetch = _prefetch_order(storages, available, self._log.position)
        if self.shares_the_link:
            total = sum(saved.nbytes for _, saved in self._to_prefetch)
            self._bytes_per_layer = total / max(1, len(self._log.layers) - 1)
        self._prefetched_bytes = 0
        self.residents.begin_backward(storages)
        self._needed.clear()
        for saved in storages:
            self._needed[saved.last].append(saved)

    def before_node(self, layer: LayerState, position: int) -> Orders:
        self.residents.advance(position)
        # What this node is about to prefetch or replay has the first claim on memory.
        needed = self._needed.get(position)
        reserved = sum([saved.nbytes for saved in needed if saved.is_absent]) if needed else 0
        if self._ledger.resident + reserved > self.cap:
            yield from self.evict_down_to(self.cap - reserved)
        while self._to_prefetch and self._to_prefetch[0][0] >= position:
            saved = self._to_prefetch[0][1]
            if saved.is_absent and saved.first <= position:
                if saved.last == position:
                    reserved -= saved.nbytes
                elif self.shares_the_link and self._is_too_early(saved, layer):
                    return
                else:
                    limit = self.soft_cap - reserved - saved.nbytes
                    if self._ledger.resident > limit:
                        yield from self.evict_down_to(limit, is_needed=False)
                        if self._ledger.resident > limit:
                            return
                yield PREFETCH, saved
                self._prefetched_bytes += saved.nbytes
                self.residents.prefetched.appendleft(saved)
            self._to_prefetch.popleft()

    def _is_too_early(self, saved: SavedStorage, running: LayerState) -> bool:
        """Spreads prefetches over the layers, or the next one's weights would queue behind them."""
        layers = self._log.layers
        following = layers[max(0, running.index - 1)]
        due = (len(layers) - running.index) * self._bytes_per_layer
        return self._prefetched_bytes >= due and saved.last < following.first_position

    def derive(self, log: PassLog) -> PassPolicy:
        return _DerivedPass(log, self)

    def pause_backward(self) -> None:
        self.residents.pause()

    # Shared

    def evict_down_to(self, limit: float, is_needed: bool = True) -> Orders:
        """Evicts the cheapest storages first. For an early prefetch, ``is_needed`` is False."""
        return () if self._ledger.resident <= limit else self._evictions(limit, is_needed)

    def _evictions(self, limit: float, is_needed: bool) -> Orders:
        own, others, ledger = self.residents, self._live.residents_besides(self), self._ledger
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

    def _complaint(self, budget: int | None, least: int, what: str) -> str | None:
        if budget is None or least <= budget + 1:  # a share is rounded down
            return None
        return (
            f"{self._goal.argument} ({format_bytes(budget)}) is less than {what} needs. The least "
            f"budget that can be met is '{math.ceil(least / MIB)}MiB', so that plan is used."
        )


class _DerivedPass(CappedPass):
    """Keeps what a backward saves for a second derivative within its origin's budget, unplanned.

    Until its own backward, it counts as a pass in flight in its origin's place.
    """

    def __init__(self, log: PassLog, origin: CappedPass) -> None:
        super().__init__(log, origin._goal, origin._ledger, origin._live, origin.cap)
        self.budget_bytes = origin.budget_bytes
        self._origin = origin

    def allow(self, nbytes: int) -> None:
        super().allow(nbytes)
        self._origin.allow(nbytes)

    def end_layer(self) -> Orders:
        if self.budget_bytes is not None:
            more = self._goal.allowance(self._log.layers[-1].nbytes)
            self.allowance += more
            self.allow(more)
        return super().end_layer()

    def _to_offload(self, layer: LayerState) -> list[SavedStorage]:
        """Returns all of ``layer``, unless the pass would fit if the rest were of its size."""
        origin = self._origin._log
        to_come = (layer.origin or 0) * layer.nbytes
        total = origin.saved_bytes + self._log.saved_bytes + to_come
        return layer.storages if total > self.cap + self._goal.allowance(to_come) else []

    def end_backward(self) -> str | None:
        is_limited = self._goal.slowdown is None and self.budget_bytes is not None
        budget = self._live.highest_budget if is_limited else None
        return self._complaint(budget, self._ledger.peak, "one layer with its second derivative")
