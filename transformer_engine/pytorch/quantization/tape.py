"""Lets a checkpoint's second run use the casts of its first, though the scales have moved on."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from weakref import WeakKeyDictionary

from torch import nn

from .casts import GemmCasts

Casts = tuple[GemmCasts, ...]


class Tape:
    """The casts that each module used, call by call."""

    def __init__(self) -> None:
        self._calls: WeakKeyDictionary[nn.Module, deque[Casts]] = WeakKeyDictionary()

    def copy(self) -> "Tape":
        """Playing consumes a tape, and a retained graph runs its checkpoints again."""
        twin = Tape()
        twin._calls.update({module: calls.copy() for module, calls in self._calls.items()})
        return twin

    def record(self, module: nn.Module, casts: Casts) -> None:
        self._calls.setdefault(module, deque()).append(tuple(gemm.again() for gemm in casts))

    def play(self, module: nn.Module) -> Casts:
        if not self._calls.get(module):
            raise RuntimeError(
                f"{type(module).__name__} runs in FP8 more often in a checkpoint's second run than "
                "in its first. Make the checkpointed function do the same thing both times."
            )
        return self._calls[module].popleft()


class _Thread(threading.local):
    playing: Tape | None = None
    recording: tuple[Tape, ...] = ()  # checkpoints nest


_active = _Thread()


@contextlib.contextmanager
def running(tape: Tape, *, play: bool) -> Iterator[None]:
    """Records onto the tape, or plays it."""
    outer = _active.playing, _active.recording
    _active.playing, _active.recording = (tape, ()) if play else (outer[0], (*outer[1], tape))
    try:
        yield
    finally:
        _active.playing, _active.recording = outer


def is_playing() -> bool:
    return _active.playing is not None


def casts_for(module: nn.Module, choose: Callable[[], Casts]) -> Casts:
    """The first run's casts if this is a second run, and otherwise freshly chosen ones."""
    casts = choose() if _active.playing is None else _active.playing.play(module)
    for tape in _active.recording:
        tape.record(module, casts)
    return casts
