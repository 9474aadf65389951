"""Turns an engine on for this thread, and tells modules which layer they are saving to."""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._torch import private, saved_hooks
from .engine import Engine
from .recorder import LayerRecorder


class InstalledHooks:
    """Turns an engine on for this thread, with its saved-tensor hooks if it can record.

    A frontend keeps it, then calls ``install``, and in the end ``remove``. That may be called at
    any point and any number of times, so no interrupt can leave the hooks on.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.records = False
        self.pack = saved_hooks.PackHook(engine.pack)

    def install(self) -> None:
        self.records = self.engine.can_record()
        _thread.installed += (self,)
        if self.records:
            saved_hooks.push_hooks(self.pack, self.engine.unpack)

    def remove(self) -> None:
        self.engine.stop_observing()
        if self.records:
            saved_hooks.remove_hooks(self.pack)
        _thread.installed = tuple(hooks for hooks in _thread.installed if hooks is not self)


class _ThreadHooks(threading.local):
    installed: tuple[InstalledHooks, ...] = ()


_thread = _ThreadHooks()


def is_active() -> bool:
    return bool(_thread.installed)


def described_by_its_module(function: Callable[..., Any], *args: Any) -> Any:
    """Calls ``function`` without recording its operators, since its module gives its own replay."""
    installed = _thread.installed
    observer = installed[-1].engine.observer if installed else None
    if observer is None or installed[-1].engine.stop_observing_if_needless():
        return function(*args)
    return observer.hide(function, *args)


def open_recorder(tensor: Tensor | None = None) -> LayerRecorder | None:
    """Returns the open layer's recorder. A first ``tensor`` to be saved on a GPU starts one."""
    engine = _thread.installed[-1].engine if _thread.installed else None
    if engine is None or engine.recorder is None or private.backward_number() >= 0:
        return None
    if tensor is not None:
        engine.notice_device(tensor)
    return engine.recorder


def current_recorder(tensor: Tensor | None = None) -> LayerRecorder | None:
    """Returns ``open_recorder`` if a save would reach it now, as one in a checkpoint would not."""
    installed = _thread.installed
    if installed and saved_hooks.active_pack_hook() is installed[-1].pack:
        return open_recorder(tensor)
    return None
