"""What the user asked the planner for."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

from .sizes import parse_bytes, split_amount

_BUDGETS = "'12GiB', '40%' or 'auto'"


@dataclass(frozen=True)
class ByteBudget:
    nbytes: int


@dataclass(frozen=True)
class ShareBudget:
    share: float  # of what a step saves with no offloading


@dataclass(frozen=True)
class AutoBudget:
    """Whatever the device has room for."""


@dataclass(frozen=True)
class MaxSlowdown:
    share: float


Goal = ByteBudget | ShareBudget | AutoBudget | MaxSlowdown


def parse_budget(value: Any) -> Goal:
    name = "activation_budget"
    if isinstance(value, str) and value.strip().lower() == "auto":
        return AutoBudget()
    share = _share(name, value, _BUDGETS)
    if share is None:
        return ByteBudget(parse_bytes(name, value, _BUDGETS))
    if not 0 <= share <= 1:
        raise ValueError(
            f"{name}={value!r} is read as a share of the activations, which goes from 0 to 1, or "
            "100%. For bytes, give an int or a string such as '12GiB'."
        )
    return ShareBudget(share)


def parse_slowdown(value: Any) -> Goal:
    name = "max_slowdown"
    share = _share(name, value, "0.03 or '3%'")
    if share is None:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(
                f"{name} must be a share of the step time, such as 0.03: got {value!r}."
            )
        if int(value) > 1:
            raise ValueError(
                f"{name}={value} is ambiguous. Write '{value}%', or {value}.0 for a step that may "
                f"take {value} times as long again."
            )
        share = float(value)
    if not 0 <= share < math.inf:
        raise ValueError(f"{name} must be 0 or more, such as 0.03 for 3%: got {value!r}.")
    return MaxSlowdown(share)


def _share(name: str, value: Any, examples: str) -> float | None:
    """The value as a share, if it is written as one."""
    if isinstance(value, str):
        number, unit = split_amount(name, value, examples)
        if unit == "%":
            return number / 100
        return number if not unit and "." in value else None
    is_float = isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)
    return float(value) if is_float else None
