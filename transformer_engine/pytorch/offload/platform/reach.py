"""Tells whether the program can still reach a storage.

Note [Reach]
Not every write counts a version: one through ``.data``, NumPy, a collective or a hand-written
kernel does not. But each needs a tensor on the storage, or the storage itself. So a saved storage
is copied or dropped only once the program has neither, when its values are final. Waiting costs no
memory, because until then it could not have been freed.
"""

import sys
import weakref
from typing import Protocol

import torch
from torch import Tensor

from ..._torch import checks, tensor_state

_HOLDERS = "_te_holders"  # the attribute of a storage that lists ours


class Holder(Protocol):
    """Something of the engine's that refers to a storage, and has so many tensors on it."""

    @property
    def storage(self) -> torch.UntypedStorage | None: ...

    @property
    def tensor_count(self) -> int: ...


def add_holder(holder: Holder) -> None:
    """Has what ``holder`` has of its storage count as the engine's, for as long as it lives."""
    attributes = holder.storage.__dict__
    earlier = attributes.get(_HOLDERS)
    attributes[_HOLDERS] = alive = [ref for ref in earlier if ref() is not None] if earlier else []
    alive.append(weakref.ref(holder))


def is_reachable(holder: Holder) -> bool:
    """Returns whether anything but our holders has its storage. No caller may, in a variable."""
    if holder.storage is None:
        return False
    tensors, references = tensor_state.tensors_sharing(holder.storage), _references(holder)
    for ref in holder.storage.__dict__.get(_HOLDERS, ()):
        if (other := ref()) is not None and other.storage is holder.storage:
            tensors -= other.tensor_count
            references -= 1
    return tensors > 0 or references > _TORCHS_REFERENCES


class OwnAlias:
    """Holds a tensor that nobody else has, so that it does not make its storage look reachable."""

    __slots__ = ("__weakref__", "storage", "tensor")
    tensor_count = 1

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.storage = tensor, tensor.untyped_storage()
        add_holder(self)


def _references(holder: Holder) -> int:
    return sys.getrefcount(holder.storage)


_TORCHS_REFERENCES = _references(OwnAlias(checks.tiny())) - 1
