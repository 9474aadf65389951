"""The policy of every budget and of ``max_slowdown``: measure, plan, and follow the plan."""

import functools

from ..plan.goals import Goal
from ..tensors.log import PassLog
from .activation_limit import ActivationLimiter
from .base import Orders, PassPolicy, Policy, Surroundings
from .calibration import Calibrator
from .capped import LivePasses
from .fitting import Fitting
from .pace import Pace
from .planned import PlannedPass, Shared
from .planning import PlanBook

# A batch that is so many times larger than any that was measured is measured too.
_LARGEST_SCALE = 4  # where a poor forecast costs only time
_LARGEST_SCALE_FOR_AUTO = 2


class Budget(Policy):
    """Owns what the passes of one goal share.

    A goal that goes by the device's memory has an ``ActivationLimiter``, and if its model is known
    also a ``Fitting``, which joins the plan for the whole step.
    """

    def __init__(self, goal: Goal, recompute: bool, is_exact: bool, around: Surroundings) -> None:
        self.recompute, self.remedy = recompute, goal.remedy
        self.has_memory_budget = goal.limits_the_step
        if not goal.follows_the_device and goal.slowdown is None:
            self.loosening = "raise activation_budget"
        live, limiter, self.fitting = LivePasses(), None, None
        calibrator = Calibrator(
            functools.partial(PlanBook, goal, around.resources),
            _LARGEST_SCALE_FOR_AUTO if goal.follows_the_device else _LARGEST_SCALE,
        )
        if goal.follows_the_device:
            limiter = ActivationLimiter(around.resources, around.memory)
            if around.offloader is not None:
                pace = Pace(calibrator)
                self.fitting = Fitting(goal, recompute, is_exact, around, limiter, live, pace)
        self._limiter = limiter
        self._shared = Shared(goal, around.resources, live, calibrator, limiter, self.fitting)

    def begin_pass(self, log: PassLog, streamed_bytes: int) -> PassPolicy:
        waiting = self._shared.live.record_forward()
        self._shared.calibrator.advance()
        if self._limiter is not None:
            self._limiter.begin_pass(waiting)
        return PlannedPass(log, self._shared, self.recompute, streamed_bytes)

    def make_room(self, most_resident: int) -> Orders:
        passes = self._shared.live.alive()
        return passes[-1].evict_down_to(most_resident) if passes else ()

    def record_out_of_memory(self) -> str:
        passes, goal = self._shared.live.alive(), self._shared.goal
        if self._limiter is None:
            return "" if goal.nbytes == 0 or goal.share == 0 else self.remedy
        held_little = self._limiter.is_cautious or not passes or passes[-1].is_measuring
        if self.fitting is not None and held_little:
            self.fitting.give_up_whole_layers()
        self._limiter.has_run_out = True
        return "" if self._limiter.is_cautious else self.remedy
