"""Keeps ``torch.compile`` out of the package's code, and tells when compiled code is running."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from . import private
from .support import UnsupportedTorchError

_Function = TypeVar("_Function", bound=Callable[..., Any])

AOT_WRAPPERS = "torch._functorch._aot_autograd.runtime_wrappers"
# Decorators run at import, which no release of torch may stop.
_CHANGED = UnsupportedTorchError, AttributeError, TypeError


def never_compiled(function: _Function) -> _Function:
    """Acts as ``torch.compiler.disable``, without importing the compiler or costing time."""
    try:
        _skip_frames(function, and_callees=True)  # no compiling it from the top
    except _CHANGED:
        return _disabled_in_the_public_way(function)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]  # and no tracing into it
    return function


def compiled_only_inline(function: _Function) -> _Function:
    """Lets the compiler trace through it, but not compile it anew for each of its callers."""
    with contextlib.suppress(*_CHANGED):  # it only saves time
        _skip_frames(function, and_callees=False)
    return function


def _skip_frames(function: Callable[..., Any], and_callees: bool) -> None:
    frames = private.frame_evaluation
    actions = frames._FrameAction
    strategy = frames._FrameExecStrategy(
        actions.SKIP, actions.SKIP if and_callees else actions.DEFAULT
    )
    frames.set_code_exec_strategy(function.__code__, strategy)


def _disabled_in_the_public_way(function: _Function) -> _Function:
    disabled: list[Callable[..., Any]] = []

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not disabled and "torch._dynamo" in sys.modules:  # until then nothing is compiled
            disabled.append(torch.compiler.disable(function))
        return (disabled[0] if disabled else function)(*args, **kwargs)

    return run  # type: ignore[return-value]


def is_tracing() -> bool:
    """Tells whether fake tensors stand in for real ones, as while ``torch.cond`` traces."""
    return private.mode_for(private.FAKE_MODE) is not None


def inside_compiled_code() -> bool:
    """Tells whether this thread is running a graph that went through AOTAutograd."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__") == AOT_WRAPPERS:
            return True
        frame = frame.f_back
    return False
