"""What the engine asks of a store."""

from typing import Protocol

from torch import Tensor

from ..device import Mark, Stream


class Transfer(Protocol):
    """A copy under way. It holds no tensor, so reports may keep it."""

    def wait(self, stream: Stream) -> None:
        """Orders the stream's later work after the copy. Raises OSError if the copy failed."""

    def abandon(self, stream: Stream) -> None:
        """Makes it safe to free the device memory, which was allocated on this stream."""

    def span(self) -> tuple[Mark, Mark] | None:
        """When it began and ended, or None if it did not succeed."""


class Parcel(Protocol):
    """Bytes in a store. Their space is given back when the parcel dies."""

    @property
    def sent(self) -> Transfer: ...

    def fetch(self, target: Tensor, stream: Stream) -> Transfer:
        """Starts filling ``target``, a uint8 vector just allocated on ``stream``."""


class Store(Protocol):
    def put(self, source: Tensor, stream: Stream) -> Parcel | None:
        """Starts copying a uint8 vector that ``stream`` fills. None means that there is no room."""
