"""Gives warnings the user's own line, however many libraries lie between it and this package.

A GPU's backward runs on a thread of torch's, whose Python stack begins at a hook or a Function. The
user's line is then on the thread that called ``backward``, and is waiting for it.
"""

import functools
import os
import sys
import threading
import warnings
from pathlib import PurePath
from types import FrameType

from .compiler import never_compiled

_PACKAGE = __name__.partition(".")[0]
_CORE = _PACKAGE, "torch"
# These are often run from a clone, where the path does not show them to be libraries.
_LIBRARIES = {*_CORE, "transformers", "transformers_modules", "accelerate", "peft", "trl"}
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep

_Stack = list[FrameType]  # the innermost first


@never_compiled
def warn(message: str) -> None:
    """Warns at the user's line. To a filter, the warning's module is still the one that gave it."""
    own = _stack(sys._getframe(1))
    frame = _users_frame(own)
    warnings.warn_explicit(
        message,
        UserWarning,
        frame.f_code.co_filename,
        frame.f_lineno or frame.f_code.co_firstlineno,
        _module_of(own[0]),
        frame.f_globals.setdefault("__warningregistry__", {}),
    )


def _users_frame(own: _Stack) -> FrameType:
    """If the whole program is an installed one, the nearest line of that has to do."""
    if found := next(filter(_is_the_users, own), None):
        return found
    frames = _waiting_stack() + own
    outside = (each for each in frames if _module_of(each).partition(".")[0] not in _CORE)
    return next(filter(_is_the_users, frames), None) or next(outside, own[0])


def _waiting_stack() -> _Stack:
    """Returns the stack of the thread that this one most likely works for, if it is a helper."""
    main, own = threading.main_thread().ident, threading.get_ident()
    if own == main:
        return []
    stacks = {key: _stack(top) for key, top in sys._current_frames().items() if key != own}

    def likelihood(thread: int) -> tuple[bool, ...]:
        modules = list(map(_module_of, stacks[thread]))
        has_user = any(map(_is_the_users, stacks[thread]))
        return has_user and "torch.autograd" in modules, thread == main

    return stacks[max(stacks, key=likelihood)] if stacks else []


def _stack(frame: FrameType | None) -> _Stack:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _is_the_users(frame: FrameType) -> bool:
    module, path = _module_of(frame), frame.f_code.co_filename
    if path.startswith("<"):  # frozen or generated, unless it was typed at a prompt
        return module == "__main__"
    return module.partition(".")[0] not in _LIBRARIES and not _is_installed(path)


@functools.lru_cache(maxsize=1024)
def _is_installed(path: str) -> bool:
    is_standard = path.startswith(_STANDARD_LIBRARY)
    return is_standard or not {"site-packages", "dist-packages"}.isdisjoint(PurePath(path).parts)
