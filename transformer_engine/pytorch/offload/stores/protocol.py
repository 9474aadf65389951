"""Defines what the engine asks of a store."""

from typing import Protocol

from torch import Tensor

from ..platform.device import Stream, Transfer


class StoredBytes(Protocol):
    """Stands for bytes in a store, whose space is given back when this object dies."""

    @property
    def offloaded(self) -> Transfer: ...

    def prefetch(self, target: Tensor, stream: Stream) -> Transfer:
        """Starts filling ``target``, a uint8 vector just allocated on ``stream``.

        That stream has waited for ``offloaded``.
        """


class Store(Protocol):
    @property
    def size(self) -> int:
        """Returns the bytes that it has taken from the system, in use or not."""

    def put(self, source: Tensor, stream: Stream) -> StoredBytes | None:
        """Starts copying a uint8 vector that ``stream`` fills. Returns None if it does not fit."""
