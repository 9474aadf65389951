"""A pass under a cap that it shares with the other passes in flight."""

import math
import weakref
from collections import defaultdict, deque

from ....common.sizes import MIB, format_bytes
from ..plan.goals import Goal
from ..plan.records import ActivationLimit
from ..tensors.ledger import Ledger
from ..tensors.log import LayerState, PassLog, SavedStorage
from . import residency
from .base import OFFLOAD, PREFETCH, Orders, PassPolicy, orders
from .residency import Pace, Residents


class LivePasses:
    """The passes of one budget whose graphs are still alive, oldest first. Each adds itself."""

    def __init__(self) -> None:
        self.highest_budget = 0  # of any of them since none was waiting, when the step began
        self._passes: list[weakref.ref[CappedPass]] = []
        # How many have waited for their backward at once:
        self._in_previous_step = 0
        self._in_this_step = 0
        self._just_now = 0

    @property
    def in_flight(self) -> int:
        """A budget is divided among so many."""
        return max(self._in_previous_step, self._in_this_step, self._just_now)

    def record_forward(self) -> int:
        """Returns how many are waiting, before this one."""
        waiting = len(self.waiting())
        self._just_now = waiting + 1
        if not waiting:
            self.highest_budget = 0
            if self._in_this_step:
                self._in_previous_step, self._in_this_step = self._in_this_step, 0
        return waiting

    def record_backward(self) -> None:
        self._in_this_step = max(self._in_this_step, len(self.waiting()))

    def record_budget(self, nbytes: int) -> None:
        self.highest_budget = max(self.highest_budget, nbytes)

    def add(self, pass_: "CappedPass") -> None:
        self._passes = [weakref.ref(each) for each in (*self.all(), pass_)]

    def waiting(self) -> list["CappedPass"]:
        return [each for each in self.all() if each.awaits_backward]

    def residents_besides(self, own: "CappedPass") -> list[Residents]:
        if len(self._passes) == 1:
            return []
        return [each.residents for each in self.all() if each is not own]

    def all(self) -> list["CappedPass"]:
        return [each for ref in self._passes if (each := ref()) is not None]


class CappedPass(PassPolicy):
    """Keeps the resident bytes within ``cap``, and owns that cap and the pass's queues.

    It needs no plan. A subclass says what to send ahead of need and what to drop, which changes
    only how long the evictions have to wait.
    """

    awaits_backward = True
    is_measuring = False
    between = math.inf  # the cap while the loss runs
    shares_the_link = False  # in backward, with weights and gradients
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
        self._to_prefetch: deque[tuple[int, SavedStorage]] = deque()  # each from a position down
        self._needed: defaultdict[int, list[SavedStorage]] = defaultdict(list)  # by their `last`
        self._pace: Pace | None = None
        live.add(self)

    @property
    def saved_bytes(self) -> int:
        return self._log.saved_bytes

    def allow(self, nbytes: int) -> None:
        """Raises the budget."""
        self.cap += nbytes
        if self.budget_bytes is not None:
            self.budget_bytes += nbytes
            self._live.record_budget(self.budget_bytes)

    def tighten(self, room: ActivationLimit) -> None:
        self.cap = min(self.cap, max(room.cap, self._least))
        self.between = min(self.between, room.between)
        self.device_room = min(self.device_room, room.cap)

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
        self._fixed += layer.small_bytes + self.residents.add(layer.storages)

    def leave_layers(self) -> Orders:
        return self.evict_down_to(self.between)

    def _to_offload(self, layer: LayerState) -> list[SavedStorage]:
        raise NotImplementedError

    # Backward

    def record_backward(self) -> None:
        self.awaits_backward = False

    def begin_backward(self) -> None:
        storages = [saved for saved in self._log.storages() if saved.handle() is not None]
        own = sum([saved.resident_bytes for saved in storages])
        evictable = sum(other.offloaded_bytes() for other in self._live.residents_besides(self))
        room = self.soft_cap - (self._ledger.resident - own - evictable)
        self._to_prefetch = residency.prefetch_order(storages, room, self._log.position)
        if self.shares_the_link:
            self._pace = Pace(self._log.layers, sum(saved.nbytes for _, saved in self._to_prefetch))
        self.residents.begin_backward(storages)
        self._needed.clear()
        for saved in storages:
            self._needed[saved.last].append(saved)

    def before_node(self, layer: LayerState, position: int) -> Orders:
        self.residents.advance(position)
        # What this node is about to fetch or replay has the first claim on the room.
        needed = self._needed.get(position)
        reserved = sum([saved.nbytes for saved in needed if saved.is_absent]) if needed else 0
        if self._ledger.resident + reserved > self.cap:
            yield from self.evict_down_to(self.cap - reserved)
        while self._to_prefetch and self._to_prefetch[0][0] >= position:
            saved = self._to_prefetch[0][1]
            if saved.is_absent and saved.first <= position:
                if saved.last == position:
                    reserved -= saved.nbytes
                elif self._pace is not None and self._pace.is_too_early(saved, layer):
                    return
                else:
                    limit = self.soft_cap - reserved - saved.nbytes
                    if self._ledger.resident > limit:
                        yield from self.evict_down_to(limit, is_needed=False)
                        if self._ledger.resident > limit:
                            return
                yield PREFETCH, saved
                if self._pace is not None:
                    self._pace.prefetched += saved.nbytes
                self.residents.prefetched.appendleft(saved)
            self._to_prefetch.popleft()

    def derive(self, log: PassLog) -> PassPolicy:
        return _DerivedPass(log, self)

    def pause_backward(self) -> None:
        self.residents.pause()

    # Shared

    def evict_down_to(self, limit: float, is_needed: bool = True) -> Orders:
        if self._ledger.resident <= limit:
            return ()
        others = self._live.residents_besides(self)
        return residency.evictions(self.residents, others, self._ledger, limit, is_needed)

    def _complaint(self, budget: int | None, least: int, what: str) -> str | None:
        if budget is None or least <= budget + 1:  # a share is rounded down
            return None
        return (
            f"{self._goal.argument} ({format_bytes(budget)}) is less than {what} needs. The least "
            f"budget that can be met is '{math.ceil(least / MIB)}MiB', so that plan is used."
        )


class _DerivedPass(CappedPass):
    """What a backward saves for a second derivative. It has no plan, and its origin's budget.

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
        """All of it, unless everything would fit if the layers still to come were like this one."""
        origin = self._origin._log
        to_come = (layer.origin or 0) * layer.nbytes
        total = origin.saved_bytes + self._log.saved_bytes + to_come
        return layer.storages if total > self.cap + self._goal.allowance(to_come) else []

    def end_backward(self) -> str | None:
        is_limited = self._goal.limits_memory and self.budget_bytes is not None
        budget = self._live.highest_budget if is_limited else None
        return self._complaint(budget, self._ledger.peak, "one layer with its second derivative")
