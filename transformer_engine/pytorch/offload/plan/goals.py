"""Parses the limit on memory or on time that the user gave, and plans within it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ....common.sizes import GIB, Share, format_bytes, parse_amount, split_amount
from . import planner
from .records import ActivationLimit, Bandwidth, LayerRecord, Plan

_SLIGHT_GAIN = 0.007  # of the layers' time, for which no RAM is taken: about 1% of a step at most
_SLIGHT_RAM = GIB  # which is not worth a search
_HALVINGS = 3


@dataclass(frozen=True)
class Goal:
    """Holds the user's limit. At most one of the first three fields is set, and none for "auto"."""

    nbytes: int | None = None
    share: float | None = None  # of what a step saves with no offloading, or of the device
    slowdown: float | None = None  # the share by which a step may take longer
    limits_the_step: bool = False  # it is memory_budget, which limits all that is on the device
    follows_the_device: bool = False  # the budget is the available memory, which must be measured
    argument: str = "activation_budget"  # what a message calls the limit
    remedy: str = "Lower activation_budget, or make it 'auto'."  # for running out of memory

    def limit(self, device_bytes: int) -> float:
        """Returns the most that the process may allocate on a device of ``device_bytes``."""
        nbytes = self.nbytes if self.share is None else int(self.share * device_bytes)
        return nbytes if self.limits_the_step and nbytes is not None else math.inf

    def budget(self, saved_bytes: int | None, room_bytes: int | None) -> int | None:
        """Returns the most resident bytes, or None if that is left to the plan or is not yet known.

        ``saved_bytes`` is what the passes in flight save together, and ``room_bytes`` is what the
        device has available. Each is None until it has been measured.
        """
        if self.follows_the_device:
            return room_bytes
        if self.share is None or saved_bytes is None:
            return self.nbytes
        return int(self.share * saved_bytes)

    def allowance(self, more_bytes: int) -> int:
        """Returns how much the budget grows when a second derivative saves ``more_bytes``."""
        if self.slowdown is not None:
            return more_bytes  # moving them would take time that the plan has spent already
        return 0 if self.share is None or self.limits_the_step else int(self.share * more_bytes)

    def plan(
        self, layers: Sequence[LayerRecord], link: Bandwidth, limit: ActivationLimit | None
    ) -> Plan:
        """Returns the best plan for ``layers``. Only ``max_slowdown`` has no ``limit``."""
        if self.slowdown is not None:
            return planner.smallest_within(layers, link, self.slowdown)
        assert limit is not None
        return planner.fastest_within(layers, link, limit)

    def with_less_ram(
        self,
        plan: Plan,
        layers: Sequence[LayerRecord],
        link: Bandwidth,
        limit: ActivationLimit | None,
    ) -> Plan:
        """Returns a plan that offloads as little as keeps it nearly as fast as ``plan``."""
        if not self.follows_the_device or plan.offloaded_bytes < _SLIGHT_RAM:
            return plan
        seconds = sum(layer.forward_seconds + layer.backward_seconds for layer in layers)
        allowed = plan.extra_seconds + _SLIGHT_GAIN * seconds
        low, high = 0.0, float(plan.offloaded_bytes)
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            leaner = self.plan(layers, link._replace(host_bytes=middle, disk_bytes=0), limit)
            if leaner.offloaded_bytes <= middle and leaner.extra_seconds <= allowed:
                plan, high = leaner, middle
            else:
                low = middle
        return plan

    def why_all_is_kept(self, cap: int) -> str:
        if self.slowdown is not None:
            return f"nothing can be moved or recomputed within max_slowdown={self.slowdown:g}"
        return f"everything fits in the budget, which is {format_bytes(cap)}"


AUTO = Goal(
    follows_the_device=True,
    argument="The room on the device",
    remedy="Run the step again in this process: the next one holds as little as it can, and "
    "measures afresh.",
)


def parse_budget(value: Any) -> Goal:
    amount = parse_amount("activation_budget", value, "the activations")
    if amount is None:
        return AUTO
    return Goal(share=amount) if isinstance(amount, Share) else Goal(amount)


def parse_memory_budget(value: Any) -> Goal:
    amount = parse_amount("memory_budget", value, "the device")
    nbytes, share = (None, amount) if isinstance(amount, Share) else (amount, None)
    return replace(AUTO, nbytes=nbytes, share=share, limits_the_step=True)


def parse_slowdown(value: Any) -> Goal:
    name = "max_slowdown"
    number, unit = split_amount(name, value, "0.03 or '3%'")
    if unit not in ("", "%"):
        raise TypeError(f"{name} must be a share of the step time, such as 0.03: got {value!r}.")
    if isinstance(number, int) and number > 1 and not unit:
        raise ValueError(
            f"{name}={number} is ambiguous. Write '{number}%', or {number}.0 for a step that may "
            f"take {number} times as long again."
        )
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} must be 0 or more, such as 0.03 for 3%: got {value!r}.")
    remedy = "Raise max_slowdown, or give activation_budget='auto' in its place."
    return Goal(slowdown=number / 100 if unit else float(number), remedy=remedy)
