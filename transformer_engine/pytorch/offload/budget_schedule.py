"""The schedule that carries out a plan, and holds the budget whether or not the plan fits."""

import weakref
from collections import defaultdict
from collections.abc import Callable

from . import residency
from .goals import Goal, MaxSlowdown
from .log import Entry, LayerLog
from .offers import Offers
from .passes import Pass
from .planning import Decision, Planning
from .records import Action, LayerPlan
from .residency import Residents
from .roles import Role
from .schedule import Schedule
from .sizes import format_bytes
from .trace import Activity

_UNPLANNED = LayerPlan({}, frozenset(), frozenset())
_TOLERATED_SURPRISE = 0.2  # the share of a pass's bytes that the profile may never have seen
_MOST_RESTARTS = 3


class _PassState:
    def __init__(self, is_probe: bool) -> None:
        self.is_probe = is_probe  # it has no plan: it holds one layer, and tries every replay
        self.decision: Decision | None = None
        self.cap = 0
        self.least = self.fixed = 0  # the lowest cap that would do so far, and what cannot move
        self.residents = Residents()
        self.needed: defaultdict[int, list[Entry]] = defaultdict(list)  # by their last position

    def make_way_for(self, layer: LayerLog) -> None:
        """No cap can be less than one whole layer, on top of what earlier ones could not move."""
        self.least = max(self.least, self.fixed + layer.nbytes)
        self.cap = max(self.cap, self.least)


def _state(current: Pass) -> _PassState:
    assert isinstance(current.schedule_state, _PassState)
    return current.schedule_state


class BudgetSchedule(Schedule):
    def __init__(self, goal: Goal, recompute: bool) -> None:
        self.planning = Planning(goal)
        self._recompute = recompute
        self._passes: list[Callable[[], Pass | None]] = []
        # For each layer, the seconds that each replay took, or None if it gave other bits.
        self._trials: defaultdict[int, dict[str, float | None]] = defaultdict(dict)
        self._restarts = 0

    @property
    def is_settled(self) -> bool:  # type: ignore[override]
        return self.planning.is_retimed

    # Forward

    def begin_pass(self, current: Pass, others: list[Pass]) -> None:
        self._passes = [weakref.ref(each) for each in (*others, current)]
        awaiting_backward = sum(other.backward_id is None for other in others)
        self.planning.begin_pass(current.depot, awaiting_backward + 1)
        current.schedule_state = state = _PassState(is_probe=self.planning.profile is None)
        current.cap = 0  # so that every tensor is admitted, until there is a decision
        if not state.is_probe:  # meanwhile, what is already resident sets the limit
            state.cap = max((_state(other).cap for other in others), default=0)
        current.is_timed = not self.planning.is_retimed

    def admit(self, current: Pass, nbytes: int, entry: Entry | None) -> None:
        state = _state(current)
        if not state.is_probe and state.decision is None and entry is not None:
            self._decide(current, entry)
        state.make_way_for(current.layers[-1])
        self._make_room(current, nbytes)

    def _decide(self, current: Pass, entry: Entry) -> None:
        """Picks the plan once an activation has told the size of this batch."""
        state, profile = _state(current), self.planning.profile
        is_weight = entry.role is Role.WEIGHT
        if profile is None:  # another graph's backward has made planning start over
            return
        if is_weight and current.depot.settings.offload_activations and len(current.layers) == 1:
            return
        scale = 1.0 if is_weight else profile.scale_of(len(current.layers) - 1, entry)
        with current.log.trace.during(Activity.SETUP):
            state.decision = self.planning.decide(current.depot, scale)
        current.cap = current.log.budget_bytes = state.cap = state.decision.cap

    def may_send_early(self, current: Pass) -> bool:
        state = _state(current)
        is_undecided = state.decision is None and not state.is_probe
        return is_undecided or Action.OFFLOAD in self._plan(current).actions.values()

    def to_send(self, current: Pass, entries: list[Entry], early: bool) -> list[Entry]:
        action = self._plan(current).actions.get
        if early:
            return [entry for entry in entries if action(entry.name) is Action.OFFLOAD]
        # That includes what the plan does not know, and what a failed replay was to drop.
        keep = Action.KEEP  # looking up an enum's member is slow
        return [entry for entry in entries if action(entry.name) is not keep]

    def wants_offer(self, current: Pass, name: str) -> bool:
        state = _state(current)
        if not (self._recompute and current.depot.settings.offload_activations):
            return False
        if state.is_probe or state.decision is None:
            return self._trials[len(current.layers) - 1].get(name, 0.0) is not None
        plan = self._plan(current)
        return name in plan.replays or name in plan.steps

    def wants_trial(self, current: Pass, name: str) -> bool:
        return _state(current).is_probe and name not in self._trials[len(current.layers) - 1]

    def choose_replays(self, current: Pass, offers: Offers) -> None:
        layer, plan = current.layers[-1], self._plan(current)
        if not _state(current).is_probe:
            offers.drop(plan.replays, plan.steps)
            return
        offers.describe(self._trials[layer.index])
        # Dropping all that costs no memory keeps the first step from pinning more than later ones.
        free = [r for r in layer.replays if layer.unsaved_sources.keys().isdisjoint(r.sources)]
        steps = frozenset(step for replay in free for step in replay.steps)
        offers.drop(frozenset(replay.name for replay in free), steps)

    def end_layer(self, current: Pass) -> None:
        state, layer = _state(current), current.layers[-1]
        state.make_way_for(layer)
        self._make_room(current, 0)
        state.fixed += layer.small_bytes + state.residents.add(layer.entries)
        self._sample(current)

    # Backward

    def note_backward(self, current: Pass) -> None:
        awaiting = sum(other.backward_id is None for other in self._others(current))
        self.planning.note_backward(awaiting + 1)

    def begin_backward(self, current: Pass) -> None:
        state = _state(current)
        entries = [e for layer in current.layers for e in layer.entries if e.handle() is not None]
        own = sum(handle.resident_bytes for e in entries if (handle := e.handle()) is not None)
        releasable = sum(_state(other).residents.sent_bytes() for other in self._others(current))
        room = state.cap - (current.depot.gauge.resident - own - releasable)
        current.to_fetch = residency.fetch_order(entries, room, current.layers[-1].last_position)
        state.residents.begin_backward(entries)
        state.needed.clear()
        for entry in entries:
            state.needed[entry.last].append(entry)

    def begin_node(self, current: Pass) -> None:
        state = _state(current)
        state.residents.advance(current.position)
        # What this node is about to fetch or replay has the first claim on the room.
        reserved = sum(
            entry.nbytes
            for entry in state.needed.get(current.position, ())
            if (handle := entry.handle()) is not None and handle.storage is None
        )
        self._make_room(current, reserved, in_backward=True)
        while current.to_fetch and current.to_fetch[0][0] >= current.position:
            entry = current.to_fetch[0][1]
            handle = entry.handle()
            if handle is not None and handle.storage is None and entry.first <= current.position:
                if entry.last == current.position:
                    reserved -= entry.nbytes
                elif not self._make_room(current, reserved + entry.nbytes, True, spare_own=True):
                    break
                handle.fetch()
            current.to_fetch.popleft()
        if current.is_timed:
            self._sample(current)

    def end_backward(self, current: Pass) -> None:
        state = _state(current)
        if self._is_surprised(current):
            self._restarts += 1
            self._trials.clear()
            self.planning.start_over()
            return
        self.planning.warn_if_too_low(current.depot, current.log, state.least)
        if state.is_probe:
            self.planning.submit(current.log, None)
        elif current.is_timed and state.decision is not None:
            self.planning.submit(current.log, state.decision.scale)

    def why_nothing_moved(self, current: Pass) -> str | None:
        state, goal = _state(current), self.planning.goal
        if len(current.layers) == 1:
            return "only one layer ran, and a budget holds one. Enter the context for each layer"
        if state.decision is None or any(
            action is not Action.KEEP
            for plan in state.decision.layers
            for action in plan.actions.values()
        ):
            return None
        if isinstance(goal, MaxSlowdown):
            return f"nothing can be moved or recomputed within max_slowdown={goal.share:g}"
        return f"everything fits in the budget, which is {format_bytes(state.cap)}"

    # Shared

    def _plan(self, current: Pass) -> LayerPlan:
        decision, index = _state(current).decision, len(current.layers) - 1
        return (
            _UNPLANNED
            if decision is None or index >= len(decision.layers)
            else decision.layers[index]
        )

    def _others(self, current: Pass) -> list[Pass]:
        return [each for ref in self._passes if (each := ref()) is not None and each is not current]

    def _make_room(
        self, current: Pass, nbytes: int, in_backward: bool = False, spare_own: bool = False
    ) -> bool:
        state, gauge = _state(current), current.depot.gauge
        limit = state.cap - nbytes
        if gauge.resident <= limit:
            return True
        own, others = state.residents, [_state(other).residents for other in self._others(current)]
        queues = [each.spent for each in (own, *others)] + [each.sent for each in others]
        if not spare_own:  # sending what the plan meant to keep is the last resort
            queues += [own.sent, *(each.kept for each in reversed(others)), own.kept]
        for queue in queues:
            is_running = in_backward and (queue is own.sent or queue is own.kept)
            residency.evict_until(queue, gauge, limit, current.position if is_running else None)
        return gauge.resident <= limit

    def _sample(self, current: Pass) -> None:
        if _state(current).is_probe and self.planning.headroom is not None:
            self.planning.headroom.sample()

    def _is_surprised(self, current: Pass) -> bool:
        """Whether the model has changed, as when layers are unfrozen or FP8 is turned on."""
        decision = _state(current).decision
        if decision is None or self._restarts >= _MOST_RESTARTS:
            return False
        plans = (*decision.layers, *[_UNPLANNED] * len(current.layers))
        unknown = sum(
            entry.nbytes
            for layer, plan in zip(current.layers, plans)
            for entry in layer.entries
            if entry.name not in plan.actions and entry.is_saved and entry.note is None
        )
        return unknown > _TOLERATED_SURPRISE * sum(layer.nbytes for layer in current.layers)
