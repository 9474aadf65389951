"""The policy of ``activation_budget`` and ``max_slowdown``: measure, plan, and follow the plan."""

import functools
from collections.abc import Callable

from ..plan.goals import Goal
from ..tensors.log import PassLog
from ..tensors.resources import DeviceResources
from .activation_limit import ActivationLimiter
from .base import PassPolicy, Policy
from .calibration import Calibrator
from .capped import LivePasses
from .planned import PlannedPass, Review, Shared
from .planning import PlanBook

# A batch that is so many times larger than any that was measured is measured too.
_LARGEST_SCALE = 4  # where a poor forecast costs only time
_LARGEST_SCALE_FOR_AUTO = 2


class Budget(Policy):
    """Owns what the passes of one goal share. The engine calls ``begin_pass``."""

    def __init__(self, goal: Goal, recompute: bool) -> None:
        self.recompute = recompute
        self.remedy = goal.remedy
        self._goal = goal
        self._shared: Shared | None = None  # from the first pass on

    @property
    def is_settled(self) -> bool:
        known = [] if self._shared is None else self._shared.calibrator.known
        return bool(known) and known[0].is_retimed

    def begin_pass(
        self, log: PassLog, resources: DeviceResources, streamed_bytes: int
    ) -> PassPolicy:
        shared = self._shared_on(resources)
        waiting = shared.live.record_forward()
        shared.calibrator.advance()
        if shared.limiter is not None:
            shared.limiter.begin_pass(waiting)
        return PlannedPass(log, shared, self.recompute, streamed_bytes)

    def probe(self) -> Callable[[], None] | None:
        watch = None if self._limiter is None else self._limiter.watch
        return None if watch is None else watch.sample

    def record_out_of_memory(self) -> str:
        if self._limiter is None:
            return self.remedy
        self._limiter.record_out_of_memory()
        return "" if self._limiter.is_cautious else self.remedy

    def trim(self) -> None:
        if self._limiter is not None:
            self._limiter.trim()

    def _shared_on(self, resources: DeviceResources) -> Shared:
        if self._shared is None:
            limiter = self._make_limiter(resources) if self._goal.follows_the_device else None
            calibrator = Calibrator(
                functools.partial(PlanBook, self._goal, resources),
                _LARGEST_SCALE if limiter is None else _LARGEST_SCALE_FOR_AUTO,
            )
            self._shared = Shared(
                self._goal, resources, LivePasses(), calibrator, limiter, self._reviewer()
            )
        return self._shared

    def _make_limiter(self, resources: DeviceResources) -> ActivationLimiter:
        return ActivationLimiter(resources)

    def _reviewer(self) -> Review | None:
        return None

    @property
    def _limiter(self) -> ActivationLimiter | None:
        return None if self._shared is None else self._shared.limiter
