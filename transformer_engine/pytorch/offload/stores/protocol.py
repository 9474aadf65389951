"""What the engine asks of a store."""

from typing import Protocol

from torch import Tensor

from ..platform.device import Stream, Transfer


class StoredBytes(Protocol):
    """Bytes in a store. Their space is given back when this dies."""

    @property
    def offloaded(self) -> Transfer: ...

    def prefetch(self, target: Tensor, stream: Stream) -> Transfer:
        """Starts filling ``target``, a uint8 vector just allocated on ``stream``.

        That stream has waited for ``offloaded``.
        """


class Store(Protocol):
    @property
    def size(self) -> int:
        """The bytes that it has taken from the system, in use or not."""

    def put(self, source: Tensor, stream: Stream) -> StoredBytes | None:
        """Starts copying a uint8 vector that ``stream`` fills. None means that there is no room."""
