"""Defines what a store gives back for the bytes that are put in it."""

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
