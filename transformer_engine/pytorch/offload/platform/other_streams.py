"""Orders the engine's work with that of every stream that the program uses.

Note [Other streams]
A program may count on autograd to keep a saved tensor's memory alive, and on a tensor being filled
from the moment that it was made. Neither holds once we free and refill it, and we cannot see which
stream reads what. So two rules cover them all:

- Before memory is copied or freed, all that the program has queued on any stream is waited for.
- After we have filled memory, the next stream that the program switches to waits for that.

A program that never switches streams pays for neither.
"""

import threading
import weakref
from typing import Any, Protocol

import torch

from ..._torch.transforms import unobserved
from .views import bytes_of

Stream = Any


class HasStreams(Protocol):
    """Describes the part of ``CudaDevice`` that is needed here."""

    def stream(self) -> Stream: ...

    def new_stream(self) -> Stream: ...

    def fence(self, stream: Stream) -> Any: ...

    def is_capturing(self) -> bool: ...


class OtherStreams:
    """Owns what is known of the program's streams on one GPU. Its ``CudaDevice`` calls it."""

    def __init__(self, device: HasStreams) -> None:
        self._device: HasStreams = weakref.proxy(device)
        self._entered: dict[int, Stream] = {}  # by thread, the latest that it switched to
        self._left: set[Stream] = set()  # since the last `all_work`
        self._filled_on: dict[Stream, set[Stream]] = {}  # with those that have waited for it since
        self._lent: list[weakref.ref[torch.UntypedStorage]] = []
        self._gathering: Stream = None  # runs nothing, and only waits for the others
        self._lock = threading.RLock()

    def all_work(self, stream: Stream) -> Stream:
        """Returns a stream that follows ``stream``, and all of the program's work so far."""
        if not self._entered:
            return stream
        with self._lock:
            if self._gathering is None:
                self._gathering = self._device.new_stream()
            for other in {stream, self.current(), *self._entered.values(), *self._left}:
                self._device.fence(other).wait(self._gathering)
            self._left = set()
        return self._gathering

    def record_filled(self, stream: Stream) -> None:
        """Records that the program may read, from any stream, what ``stream`` has just filled."""
        self._filled_on[stream] = {stream}

    def lend(self, storage: torch.UntypedStorage) -> None:
        """Keeps new memory from being reused before any stream that may have read it is done."""
        self._lent = [*(ref for ref in self._lent if ref() is not None), weakref.ref(storage)]

    # As a StreamWatcher

    def current(self) -> Stream:
        return self._device.stream()

    @unobserved
    def after_switch(self, left: Stream) -> None:
        stream = self.current()
        if stream is left or self._device.is_capturing():
            return
        with self._lock:
            self._entered[threading.get_ident()] = stream
            self._left.add(left)
        for filler, followers in list(self._filled_on.items()):
            if stream not in followers:
                self._device.fence(filler).wait(stream)
                followers.add(stream)
        for storage in [alive for ref in self._lent if (alive := ref()) is not None]:
            bytes_of(storage).record_stream(stream)
