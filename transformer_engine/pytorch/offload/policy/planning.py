"""Turns a goal and a forecast into the plan and the limit for one pass."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..plan import planner
from ..plan.goals import Goal
from ..plan.records import ActivationLimit, LayerRecord, Plan
from ..plan.saved_tensors import HOST_SHARE, beside_the_weights, plan_saved
from ..plan.step_text import size_text
from ..platform.notices import log
from ..profiling.prediction import Forecast, ForecastKey
from ..profiling.profile import Profile
from ..tensors.log import PassLog
from ..tensors.resources import DeviceResources

_REMEMBERED = 256  # plans, and sizes of batch
_HOST_BITS = 8


class Decision(NamedTuple):
    plan: Plan
    room: ActivationLimit  # for all the passes in flight together
    host_bytes: float  # that the plan could offload to RAM


class PlanBook:
    """Owns one calibration's profile, and the plans that have been made from it."""

    def __init__(self, goal: Goal, resources: DeviceResources, profile: Profile) -> None:
        self.profile = profile
        self._goal = goal
        self._resources = resources
        self._first_seen: dict[ForecastKey, Forecast] = {}  # as a rule, its replays were timed
        self._layers: dict[ForecastKey, Sequence[LayerRecord]] = {}
        self._plans: dict[tuple[ForecastKey, ActivationLimit | None, int, int, float], Plan] = {}
        self._unplanned = 0  # the bytes that a pass has spilled, though its plan would not have

    def retime(self, timed: PassLog, ratios: Sequence[float]) -> None:
        self.profile, self._layers, self._plans = self.profile.retimed(timed, ratios), {}, {}

    def decide(
        self, forecast: Forecast, passes: int, room: ActivationLimit | None, streamed_bytes: int
    ) -> Decision:
        """Returns the decision for so many ``passes`` in flight. ``room`` is the device's limit."""
        if forecast.key not in self._layers:
            if len(self._first_seen) >= _REMEMBERED:
                self._first_seen, self._layers = {}, {}
            first = self._first_seen.setdefault(forecast.key, forecast)
            self._layers[forecast.key] = first.layers(self.profile)
        layers = self._layers[forecast.key]
        saved = sum(forecast.layer_bytes)
        planned = sum(layer.saved_bytes for layer in layers)
        own = self._limit(planned * passes, room)
        if own is not None and passes > 1:  # if each has less than a layer, those that wait yield
            left = max(0, own.cap - planner.least_bytes(layers)) // (passes - 1)
            own = ActivationLimit(own.cap // passes, min(own.between / passes, left))
        if own is not None and min(own) >= planned:
            own = ActivationLimit(planned)  # one plan serves for any room that is enough
        host_bytes = self._host_bytes() / passes
        key = forecast.key, own, passes, streamed_bytes, host_bytes
        if key not in self._plans:
            if len(self._plans) >= _REMEMBERED:
                self._plans.clear()
            plan = self._plans[key] = self._plan(layers, own, passes, streamed_bytes, host_bytes)
            within = "with no cap" if own is None else f"under a cap of {size_text(own.cap)}"
            replays = sum(len(layer.replays) for layer in plan.layers)
            log.info(
                f"New plan for the {size_text(planned)} that the layers save, {within}: offload "
                f"{size_text(plan.offloaded_bytes)} and run {replays} replays, for a peak of "
                f"{size_text(plan.peak_bytes)} and a predicted {plan.extra_seconds:.3f} s more."
            )
        plan = self._plans[key]
        by_the_plan = ActivationLimit(int(plan.peak_bytes * saved / max(1, planned)) * passes)
        return Decision(plan, self._limit(saved * passes, room) or by_the_plan, host_bytes)

    def review(self, decision: Decision, offloaded: int) -> None:
        """Takes what a pass really offloaded. Later plans leave RAM for any surprise in that."""
        if decision.plan.offloaded_bytes <= decision.host_bytes < HOST_SHARE * offloaded:
            self._unplanned = max(self._unplanned, offloaded - decision.plan.offloaded_bytes)

    def _host_bytes(self) -> float:
        if (pool := self._resources.stores.pool) is None:  # the CPU has no other tier to plan for
            return math.inf
        taken = self._resources.cached_bytes + self._resources.gradient_bytes + self._unplanned
        room = max(0, pool.room - taken)
        grain = 1 << max(0, room.bit_length() - _HOST_BITS)  # so that plans are reused
        return HOST_SHARE * (room // grain * grain)

    def _limit(self, saved_bytes: int, device: ActivationLimit | None) -> ActivationLimit | None:
        available, between = (None, math.inf) if device is None else device
        cap = self._goal.budget(saved_bytes, available)
        return None if cap is None else ActivationLimit(cap, between)

    def _plan(
        self,
        layers: Sequence[LayerRecord],
        room: ActivationLimit | None,
        passes: int,
        streamed_bytes: int,
        host_bytes: float,
    ) -> Plan:
        def measure_disk() -> tuple[float, float]:
            disk = self._resources.measure_disk()
            return disk.seconds_per_byte, disk.room / passes

        link = beside_the_weights(self.profile.link, layers, streamed_bytes)
        cost = self._resources.device.seconds_per_byte(link.offload, link.prefetch)
        link = link._replace(seconds_per_byte=cost)
        return plan_saved(self._goal, layers, link, room, host_bytes, measure_disk)
