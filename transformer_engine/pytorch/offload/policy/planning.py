"""Gets from a goal and a calibration to the plan and the cap for one pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..plan import planner
from ..plan.goals import Goal
from ..plan.records import Action, LayerPlan, LayerRecord, LinkSpeed, Plan
from ..platform.device import Device
from . import prediction
from .calibration import Calibration
from .headroom import Headroom

_SCALE_STEP = 1.05  # batches within this ratio of each other share a plan
_PLANS_REMEMBERED = 128
_LEAST_FETCH_SHARE = 0.05


@dataclass(frozen=True)
class Decision:
    layers: tuple[LayerPlan, ...]
    cap: int  # for all the passes in flight together
    scale: float


class PlanBook:
    """The plans that have been made from one calibration. Each pass calls ``decide`` once."""

    def __init__(
        self, goal: Goal, calibration: Calibration, device: Device, headroom: Headroom | None
    ) -> None:
        self.calibration = calibration
        self._goal = goal
        self._device = device
        self._headroom = headroom
        self._plans: dict[tuple[int, int | None, int], Plan] = {}

    def decide(self, scale: float, passes: int, streamed_bytes: int) -> Decision:
        """For a batch of this scale, with so many passes in flight."""
        notch = math.ceil(math.log(scale, _SCALE_STEP) - 1e-9)
        planned_scale = _SCALE_STEP**notch
        budget = self._budget(planned_scale, passes)
        plan = self._plan(notch, None if budget is None else budget // passes, streamed_bytes)
        cap = self._budget(scale, passes)
        if cap is None:
            cap = int(plan.peak_bytes * scale / planned_scale) * passes
        elif passes > 1 and cap // passes < planner.least_bytes(self._layers(scale)):
            return Decision(_keeping_nothing(plan), cap, scale)
        return Decision(plan.layers, cap, scale)

    def may_replay_operators(self, layer: int) -> bool:
        """A guess, for a pass that has yet to decide: what the plans so far do in this layer."""
        return not self._plans or any(
            layer < len(plan.layers) and plan.layers[layer].operators
            for plan in self._plans.values()
        )

    def _layers(self, scale: float) -> Sequence[LayerRecord]:
        return prediction.layers_at(self.calibration.profile, scale)

    def _budget(self, scale: float, passes: int) -> int | None:
        saved = sum(layer.saved_bytes for layer in self._layers(scale)) * passes
        room = None if self._headroom is None else self._headroom.budget(scale)
        return self._goal.budget(saved, room)

    def _plan(self, notch: int, budget: int | None, streamed_bytes: int) -> Plan:
        key = notch, budget, streamed_bytes
        if key not in self._plans:
            if len(self._plans) >= _PLANS_REMEMBERED:
                self._plans.clear()
            layers = self._layers(_SCALE_STEP**notch)
            link = self._link_left(streamed_bytes, sum(layer.backward_seconds for layer in layers))
            cost = self._device.seconds_per_byte(link.send, link.fetch)
            self._plans[key] = self._goal.plan(layers, link._replace(seconds_per_byte=cost), budget)
        return self._plans[key]

    def _link_left(self, streamed_bytes: int, backward_seconds: float) -> LinkSpeed:
        """Backward fetches streamed weights over the same link as the activations."""
        link = self.calibration.profile.link
        if not (streamed_bytes and backward_seconds):
            return link
        taken = streamed_bytes / backward_seconds
        return link._replace(fetch=max(link.fetch - taken, link.fetch * _LEAST_FETCH_SHARE))


def _keeping_nothing(plan: Plan) -> tuple[LayerPlan, ...]:
    """With less than a layer for each pass, even its last layer makes way for the next pass."""
    sends = {Action.KEEP: Action.OFFLOAD}
    return tuple(
        replace(layer, actions={name: sends.get(a, a) for name, a in layer.actions.items()})
        for layer in plan.layers
    )
