"""Gets from a goal and the first steps' measurements to the plan for each pass."""

import math
from dataclasses import dataclass, replace

from . import planner
from .depot import Depot
from .goals import AutoBudget, ByteBudget, Goal, MaxSlowdown, ShareBudget
from .headroom import Headroom
from .log import PassLog
from .profile import Profile
from .records import Action, LayerPlan, Link, Plan
from .sizes import MIB, format_bytes

_SCALE_STEP = 1.05  # batches within this ratio of each other share a plan
_PLANS_REMEMBERED = 128
_LEAST_FETCH_SHARE = 0.05


@dataclass(frozen=True)
class Decision:
    layers: tuple[LayerPlan, ...]
    cap: int  # for all the passes in flight together
    scale: float


class Planning:
    """Profiles one pass, times a second, and from the third on only looks plans up."""

    def __init__(self, goal: Goal) -> None:
        self.goal = goal
        self.profile: Profile | None = None
        self.is_retimed = False
        self.headroom: Headroom | None = None
        self.streamed_bytes = 0  # frozen weights that backward fetches over the same link
        self._finished: tuple[PassLog, float | None] | None = None
        # The most passes in flight at a backward, in the last step and in this one; and just now.
        self._in_flight_before = self._in_flight_lately = self._in_flight_now = 0
        self._plans: dict[tuple[int, int | None], Plan] = {}

    def start_over(self) -> None:
        self.profile, self.is_retimed, self.headroom, self._finished = None, False, None, None
        self._plans.clear()

    def submit(self, log: PassLog, scale: float | None) -> None:
        """Takes a timed pass that has ended. With no scale, it is one that tried every replay."""
        if (
            self._finished is None
            and not self.is_retimed
            and (scale is None) == (self.profile is None)
        ):
            self._finished = log, scale
            if scale is None and self.headroom is not None:
                self.headroom.finish_first_step()

    def begin_pass(self, depot: Depot, in_flight: int) -> None:
        self._in_flight_now = in_flight
        if in_flight == 1 and self._in_flight_lately:
            self._in_flight_before, self._in_flight_lately = self._in_flight_lately, 0
        if self._finished is not None:  # read only now, because reading waits for the device
            (log, scale), self._finished = self._finished, None
            if self.profile is None or scale is None:
                self.profile = Profile.of(log)
            else:
                self.profile, self.is_retimed = self.profile.retimed(log, scale), True
            self._plans.clear()
        if isinstance(self.goal, AutoBudget):
            self.headroom = self.headroom or Headroom(depot)
            if self.profile is not None and in_flight == 1:
                self.headroom.look_again()

    def note_backward(self, in_flight: int) -> None:
        self._in_flight_lately = max(self._in_flight_lately, in_flight)

    @property
    def _passes(self) -> int:
        return max(self._in_flight_before, self._in_flight_lately, self._in_flight_now)

    def decide(self, depot: Depot, scale: float) -> Decision:
        assert self.profile is not None
        passes = self._passes
        step = math.ceil(math.log(scale, _SCALE_STEP) - 1e-9)
        planned_scale = _SCALE_STEP**step
        budget = self._budget(planned_scale, passes)
        plan = self._plan(depot, step, None if budget is None else budget // passes)
        least = planner.least_bytes(self.profile.scaled(scale))
        if budget is None:
            return Decision(
                plan.layers, int(plan.peak_bytes * scale / planned_scale) * passes, scale
            )
        cap = self._budget(scale, passes) or 0
        layers = plan.layers if cap // passes >= least or passes == 1 else _keeping_nothing(plan)
        return Decision(layers, cap, scale)

    def warn_if_too_low(self, depot: Depot, log: PassLog, least: int) -> None:
        """Goes by what a pass really saved, and not by the plan's estimate."""
        budget = self.goal.nbytes if isinstance(self.goal, ByteBudget) else log.budget_bytes
        if isinstance(self.goal, ShareBudget):
            saved = sum(layer.nbytes for layer in log.layers) * self._passes
            budget = None if budget is None else math.ceil(self.goal.share * saved)
        if isinstance(self.goal, MaxSlowdown) or budget is None:
            return
        if budget < least:
            what = "The room on the device" if self.headroom else "activation_budget"
            depot.notices.warn(
                "budget",
                f"{what} ({format_bytes(budget)}) is less than one layer needs. The least budget "
                f"that can be met is '{math.ceil(least / MIB)}MiB', so that plan is used.",
            )

    def _budget(self, scale: float, passes: int) -> int | None:
        assert self.profile is not None
        if isinstance(self.goal, ByteBudget):
            return self.goal.nbytes
        if isinstance(self.goal, ShareBudget):
            return int(self.goal.share * self.profile.saved_bytes(scale) * passes)
        return None if self.headroom is None else self.headroom.budget(scale)

    def _plan(self, depot: Depot, step: int, budget: int | None) -> Plan:
        assert self.profile is not None
        if (step, budget) not in self._plans:
            if len(self._plans) >= _PLANS_REMEMBERED:
                self._plans.clear()
            layers = self.profile.scaled(_SCALE_STEP**step)
            link = self._link_left(sum(layer.backward_seconds for layer in layers))
            link = link._replace(toll=depot.device.toll(link.send, link.fetch))
            if isinstance(self.goal, MaxSlowdown):
                self._plans[step, budget] = planner.smallest_within(layers, link, self.goal.share)
            else:
                self._plans[step, budget] = planner.fastest_within(layers, link, budget or 0)
        return self._plans[step, budget]

    def _link_left(self, backward_seconds: float) -> Link:
        assert self.profile is not None
        link = self.profile.link
        if not (self.streamed_bytes and backward_seconds):
            return link
        # The fetches were timed while the weights shared their link.
        whole = max(link.send, link.fetch)
        taken = self.streamed_bytes / backward_seconds
        return link._replace(fetch=max(whole - taken, whole * _LEAST_FETCH_SHARE))


def _keeping_nothing(plan: Plan) -> tuple[LayerPlan, ...]:
    """With less than a layer for each pass, even its last layer makes way for the next pass."""
    sends = {Action.KEEP: Action.OFFLOAD}
    return tuple(
        replace(layer, actions={name: sends.get(a, a) for name, a in layer.actions.items()})
        for layer in plan.layers
    )
