"""Carries autocast's state to where an operator runs later, or beneath a dispatch mode.

Autocast stays on inside a custom operator, whose kernel may call ``F.linear``. Torch turns it off
in each ``__torch_dispatch__``, so that merely watching such an operator would change its result.
"""

import sys
from collections.abc import Callable, Container
from typing import Any

import torch

Autocast = tuple[tuple[str, torch.dtype], ...]  # each type of device that it is on for
_DEVICE_TYPES = "cpu", "cuda"
_OURS = __name__.partition(".")[0]


def current() -> Autocast:
    kinds = filter(torch.is_autocast_enabled, _DEVICE_TYPES)
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds)


def of_the_caller() -> Autocast:
    """Returns, in a ``__torch_dispatch__`` of ours, what the kernel would have met without it."""
    with torch.overrides.enable_reentrant_dispatch():
        state = current()
    frame: Any = sys._getframe(1) if state else None
    while frame is not None:
        is_ours = frame.f_globals.get("__name__", "").startswith(_OURS)
        if frame.f_code.co_name == "__torch_dispatch__" and not is_ours:
            return ()
        frame = frame.f_back
    return state


def call_under(state: Autocast, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls it under just this autocast, with no cache. Unlike torch's context, it empties none."""
    if not (state or current()):
        return function(*args, **kwargs)
    was_on, had_cache = dict(current()), torch.is_autocast_cache_enabled()
    dtypes = {kind: torch.get_autocast_dtype(kind) for kind in _DEVICE_TYPES}
    try:
        _put(dict(state), dtypes | dict(state), has_cache=False)
        return function(*args, **kwargs)
    finally:
        _put(was_on, dtypes, had_cache)


def _put(on: Container[str], dtypes: dict[str, torch.dtype], has_cache: bool) -> None:
    torch.set_autocast_cache_enabled(has_cache)
    for kind, dtype in dtypes.items():
        torch.set_autocast_enabled(kind, kind in on)
        torch.set_autocast_dtype(kind, dtype)


def call_as_the_caller(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return call_under(of_the_caller(), function, *args, **kwargs)
