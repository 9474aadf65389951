"""Tells those who read a storage that it is about to be resized.

FSDP and Megatron empty storages that others still refer to, and torch has no hook for that.
"""

import weakref
from typing import Any, Protocol

import torch

from . import checks


class Reader(Protocol):
    def before_resizing(self) -> None: ...


def watch(storage: torch.UntypedStorage, reader: Reader) -> None:
    """Tells ``reader`` before the storage is resized, for as long as the reader lives."""
    attributes = storage.__dict__
    if "resize_" in attributes:
        attributes["resize_"].add(reader)
    else:
        attributes["resize_"] = _Watch(storage, reader)


class _Watch:
    """Takes the place of ``resize_`` on one storage."""

    def __init__(self, storage: torch.UntypedStorage, reader: Reader) -> None:
        self._storage = weakref.ref(storage)
        self._readers = [weakref.ref(reader)]

    def add(self, reader: Reader) -> None:
        self._readers = [*(ref for ref in self._readers if ref() is not None), weakref.ref(reader)]

    def __call__(self, size: int) -> Any:
        storage = self._storage()
        assert storage is not None
        for ref in self._readers:
            if (reader := ref()) is not None:
                reader.before_resizing()
        return type(storage).resize_(storage, size)


# Checks


@checks.behaviour("resizing a storage goes through a method that it can replace", checks.OFFLOADING)
def _check_resizing() -> bool:
    x, sizes = checks.tiny(), []

    class Listener:
        def before_resizing(self) -> None:
            sizes.append(x.untyped_storage().nbytes())

    listener = Listener()
    watch(x.untyped_storage(), listener)
    x.untyped_storage().resize_(0)
    return sizes == [x.nbytes] and x.untyped_storage().nbytes() == 0
