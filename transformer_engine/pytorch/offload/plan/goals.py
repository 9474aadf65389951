"""What the user asked the planner for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ....common.sizes import Share, format_bytes, parse_amount, split_amount
from . import planner
from .records import ActivationLimit, Bandwidth, LayerRecord, Plan


class Goal:
    """A limit on memory or on time, and what follows from it. The budget policy asks it."""

    argument = "activation_budget"  # what a message calls the limit
    remedy = "Lower activation_budget, or make it 'auto'."  # for running out of memory
    limits_memory = True
    follows_the_device = False  # whether the room on the device has to be measured
    limits_the_step = False  # and not only its saved tensors, so state may be offloaded

    def limit(self, device_bytes: int) -> float:
        """Returns the most that the process may have on a device of this size."""
        return math.inf

    def budget(self, saved_bytes: int | None, room_bytes: int | None) -> int | None:
        """The most resident bytes, or None if that is left to the plan or is not known yet.

        ``saved_bytes`` is what the passes in flight save together, and ``room_bytes`` is what the
        device has room for. Each is None until it has been measured.
        """
        raise NotImplementedError

    def allowance(self, more_bytes: int) -> int:
        """How much the budget grows when backward saves this much more, for a second derivative."""
        return 0

    def plan(
        self, layers: Sequence[LayerRecord], link: Bandwidth, room: ActivationLimit | None
    ) -> Plan:
        """There is a room if there is a budget."""
        assert room is not None
        return planner.fastest_within(layers, link, room)

    def why_all_is_kept(self, cap: int) -> str:
        return f"everything fits in the budget, which is {format_bytes(cap)}"


@dataclass(frozen=True)
class ByteBudget(Goal):
    nbytes: int

    def budget(self, saved_bytes: int | None, room_bytes: int | None) -> int | None:
        return self.nbytes


@dataclass(frozen=True)
class ShareBudget(Goal):
    share: float  # of what a step saves with no offloading

    def budget(self, saved_bytes: int | None, room_bytes: int | None) -> int | None:
        return None if saved_bytes is None else int(self.share * saved_bytes)

    def allowance(self, more_bytes: int) -> int:
        return int(self.share * more_bytes)


@dataclass(frozen=True)
class AutoBudget(Goal):
    """Whatever the device has room for."""

    argument = "The room on the device"
    remedy = (
        "Run the step again in this process: the next one holds as little as it can, and measures "
        "afresh. If a trainer ends at the error, give the budget as a size that leaves more room."
    )
    follows_the_device = True

    def budget(self, saved_bytes: int | None, room_bytes: int | None) -> int | None:
        return room_bytes


@dataclass(frozen=True)
class MemoryBudget(AutoBudget):
    """Whatever there is room for, under a limit on all that the process has on the device."""

    limits_the_step = True
    nbytes: float = math.inf
    share: float | None = None  # of the device

    def limit(self, device_bytes: int) -> float:
        return self.nbytes if self.share is None else int(self.share * device_bytes)


@dataclass(frozen=True)
class MaxSlowdown(Goal):
    share: float

    remedy = "Raise max_slowdown, or give activation_budget='auto' in its place."
    limits_memory = False

    def budget(self, saved_bytes: int | None, room_bytes: int | None) -> int | None:
        return None

    def allowance(self, more_bytes: int) -> int:
        return more_bytes  # moving them would take time that the plan has spent already

    def plan(
        self, layers: Sequence[LayerRecord], link: Bandwidth, room: ActivationLimit | None
    ) -> Plan:
        return planner.smallest_within(layers, link, self.share)

    def why_all_is_kept(self, cap: int) -> str:
        return f"nothing can be moved or recomputed within max_slowdown={self.share:g}"


def parse_budget(value: Any) -> Goal:
    amount = parse_amount("activation_budget", value, "the activations")
    if amount is None:
        return AutoBudget()
    return ShareBudget(amount) if isinstance(amount, Share) else ByteBudget(amount)


def parse_memory_budget(value: Any) -> MemoryBudget:
    amount = parse_amount("memory_budget", value, "the device")
    if amount is None:
        return MemoryBudget()
    return MemoryBudget(share=amount) if isinstance(amount, Share) else MemoryBudget(amount)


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
    return MaxSlowdown(number / 100 if unit else float(number))
