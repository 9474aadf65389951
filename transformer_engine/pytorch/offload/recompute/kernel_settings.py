"""The process-wide settings by which torch picks a kernel or a dtype.

A program may change them just for its forward, and a replay has to meet them as they were.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from ...dispatch_internals import KERNEL_SETTINGS

_Result = TypeVar("_Result")
_GETTERS = [get for get, _ in KERNEL_SETTINGS]


def current() -> list[Any]:
    return [get() for get in _GETTERS]


def run_under(settings: list[Any], function: Callable[..., _Result], *args: Any) -> _Result:
    present = current()
    if present == settings:
        return function(*args)
    try:
        _apply(settings)
        result = function(*args)
        _apply(present)
    except BaseException:  # not `finally`, since the interrupt may have come in the line above
        _apply(present)
        raise
    return result


def _apply(settings: list[Any]) -> None:
    for (get, put), value in zip(KERNEL_SETTINGS, settings):
        if value is not None and get() != value:  # an earlier one may have set this one too
            put(value)
