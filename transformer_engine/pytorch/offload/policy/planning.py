"""Gets from a goal and a forecast to the plan and the limit for one pass."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..plan import planner
from ..plan.goals import Goal
from ..plan.records import ActivationLimit, Bandwidth, LayerRecord, Plan
from ..plan.step import size_text
from ..platform.notices import log
from ..profiling.prediction import Forecast, Key
from ..profiling.profile import Profile
from ..tensors.log import PassLog
from ..tensors.resources import DeviceResources

_REMEMBERED = 256  # plans, and sizes of batch
_LEAST_PREFETCH_SHARE = 0.05
_HOST_SHARE = 0.98  # a tensor in the pool takes whole pages

_Key = tuple[Key, ...]  # of a forecast


class Decision(NamedTuple):
    plan: Plan
    room: ActivationLimit  # for all the passes in flight together


class PlanBook:
    """Owns one calibration's profile, and the plans that have been made from it."""

    def __init__(self, goal: Goal, resources: DeviceResources, profile: Profile) -> None:
        self.profile = profile
        self._goal = goal
        self._resources = resources
        self._first_seen: dict[_Key, Forecast] = {}  # whose replays were timed, as a rule
        self._layers: dict[_Key, Sequence[LayerRecord]] = {}
        self._plans: dict[tuple[_Key, ActivationLimit | None, int, int], Plan] = {}

    def retime(self, timed: PassLog, ratios: Sequence[float]) -> None:
        self.profile, self._layers, self._plans = self.profile.retimed(timed, ratios), {}, {}

    def decide(
        self, forecast: Forecast, passes: int, room: ActivationLimit | None, streamed_bytes: int
    ) -> Decision:
        """Returns the decision for so many ``passes`` in flight. ``room`` is the device's limit."""
        layers = self._layers_for(forecast)
        saved = sum(forecast.layer_bytes)
        planned = sum(layer.saved_bytes for layer in layers)
        limit = self._room(planned * passes, room)
        own = None if limit is None else _share_of(limit, passes, layers)
        if own is not None and min(own) >= planned:
            own = ActivationLimit(planned)  # one plan serves for any room that is enough
        key = forecast.key, own, passes, streamed_bytes
        if key not in self._plans:
            if len(self._plans) >= _REMEMBERED:
                self._plans.clear()
            self._plans[key] = self._plan(layers, own, passes, streamed_bytes)
            _log_plan(self._plans[key], planned, own)
        plan = self._plans[key]
        by_the_plan = ActivationLimit(int(plan.peak_bytes * saved / max(1, planned)) * passes)
        return Decision(plan, self._room(saved * passes, room) or by_the_plan)

    def _room(self, saved_bytes: int, room: ActivationLimit | None) -> ActivationLimit | None:
        cap = self._goal.budget(saved_bytes, None if room is None else room.cap)
        return (
            None
            if cap is None
            else ActivationLimit(cap, math.inf if room is None else room.between)
        )

    def _layers_for(self, forecast: Forecast) -> Sequence[LayerRecord]:
        if forecast.key not in self._layers:
            if len(self._first_seen) >= _REMEMBERED:
                self._first_seen, self._layers = {}, {}
            first = self._first_seen.setdefault(forecast.key, forecast)
            self._layers[forecast.key] = first.layers(self.profile)
        return self._layers[forecast.key]

    def _plan(
        self,
        layers: Sequence[LayerRecord],
        room: ActivationLimit | None,
        passes: int,
        streamed_bytes: int,
    ) -> Plan:
        """Makes a plan, and times the disk only if that wants more than the host has."""
        link = self._link_left(streamed_bytes, sum(layer.backward_seconds for layer in layers))
        cost = self._resources.device.seconds_per_byte(link.offload, link.prefetch)
        if room is not None and self._goal.follows_the_device:
            # With room for less than a layer, only so much of a copy can overlap with the next.
            unhidden = max(0.0, 1 - room.cap / max(1, planner.least_bytes(layers)))
            cost += unhidden * (1 / link.offload + 1 / link.prefetch)
        link = link._replace(seconds_per_byte=cost)
        plan = self._goal.plan(layers, link, room)
        host_bytes = _HOST_SHARE * self._resources.stores.pool_room / passes
        if plan.offloaded_bytes <= host_bytes:
            return plan
        disk = self._resources.measure_disk()
        link = link._replace(
            host_bytes=host_bytes,
            disk_seconds_per_byte=disk.seconds_per_byte,
            disk_bytes=disk.room / passes,
        )
        return self._goal.plan(layers, link, room)

    def _link_left(self, streamed_bytes: int, backward_seconds: float) -> Bandwidth:
        """Returns the bandwidth that prefetching weights and gradients leaves in backward."""
        link = self.profile.link
        if not (streamed_bytes and backward_seconds):
            return link
        taken = streamed_bytes / backward_seconds
        return link._replace(
            prefetch=max(link.prefetch - taken, link.prefetch * _LEAST_PREFETCH_SHARE)
        )


def _log_plan(plan: Plan, saved: int, limit: ActivationLimit | None) -> None:
    within = "with no limit" if limit is None else f"within {size_text(limit.cap)}"
    replays = sum(len(layer.replays) for layer in plan.layers)
    log.info(
        f"Plan for {size_text(saved)} of saved tensors, {within}: offload "
        f"{size_text(plan.offloaded_bytes)} and run {replays} replays, for a peak of "
        f"{size_text(plan.peak_bytes)} and {plan.extra_seconds:.3f} s more."
    )


def _share_of(room: ActivationLimit, passes: int, layers: Sequence[LayerRecord]) -> ActivationLimit:
    """Returns one pass's part. If each has less than a layer, those that wait make way."""
    if passes == 1:
        return room
    left = max(0, room.cap - planner.least_bytes(layers)) // (passes - 1)
    return ActivationLimit(room.cap // passes, min(room.between / passes, left))
