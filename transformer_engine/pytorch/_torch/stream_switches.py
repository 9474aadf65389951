"""Lets the engine hear when the program changes its current stream, for which torch has no hook.

Two functions of ``torch._C`` do that, and so does ``with stream:``. They are wrapped while
something watches. The wrappers change no argument or result.
"""

import contextlib
import ctypes
import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

import torch

from . import patches, private
from .compiler import never_compiled

_ON_THE_WAY = "torch.cuda", "torch.accelerator", "contextlib", __name__
# FSDP's streams touch only its own buffers, and waiting for them would cost it its overlap.
_NOT_HEARD = "torch.distributed.fsdp"


class StreamWatcher(Protocol):
    def current(self) -> Any:
        """Returns the current stream of its device."""

    def after_switch(self, left: Any) -> None:
        """Takes the stream that was current until now."""


class _Switching(threading.local):
    is_unheard = False  # the engine itself is switching, or a wrapper is running already


thread = _Switching()


def watch(watcher: StreamWatcher) -> None:
    """Tells ``watcher`` of each switch, until it dies or is given to ``patches.release``."""
    _wrappers.add_user(watcher)


@contextlib.contextmanager
def unheard(stream: Any) -> Iterator[None]:
    """Makes ``stream`` the current one, for work of the engine's own."""
    was_unheard = thread.is_unheard
    try:
        thread.is_unheard = True
        with torch.cuda.stream(stream):
            thread.is_unheard = was_unheard
            try:
                yield
            finally:
                thread.is_unheard = True
    finally:
        thread.is_unheard = was_unheard


@patches.Patch
def _wrappers() -> Iterator[None]:
    private.cuda_set_stream  # noqa: B018  (binds the engine's own name to torch's function)
    changes = [
        *(_wrap(vars(torch._C), name) for name in ("_cuda_setStream", "_accelerator_setStream")),
        # The class is written in C, and so refuses setattr.
        *(
            _wrap(gc.get_referents(vars(torch.Stream))[0], name)
            for name in ("__enter__", "__exit__")
        ),
    ]
    for step in range(2):
        for change in changes:
            next(change, None)
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.Stream))
        if step == 0:
            yield


_watchers: Any = _wrappers.users


def _wrap(members: dict[str, Any], name: str) -> Iterator[None]:
    original = members[name]
    wrapper = members[name] = never_compiled(_telling(original))
    yield
    if members[name] is wrapper:
        members[name] = original


def _telling(switch: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(switch)
    def call(*args: Any, **kwargs: Any) -> Any:
        if thread.is_unheard or _caller(sys._getframe()).startswith(_NOT_HEARD):
            return switch(*args, **kwargs)
        try:
            thread.is_unheard = True
            before = [(watcher, watcher.current()) for watcher in _watchers]
            result = switch(*args, **kwargs)
            for watcher, stream in before:
                watcher.after_switch(stream)
            return result
        finally:
            thread.is_unheard = False

    return call


def _caller(frame: FrameType | None) -> str:
    """Returns the name of the module that asked for the switch."""
    skipped = *_ON_THE_WAY, __name__.rpartition(".")[0]
    while frame is not None and frame.f_globals.get("__name__", "").startswith(skipped):
        frame = frame.f_back
    return "" if frame is None else frame.f_globals.get("__name__", "")
