"""What autograd holds in place of a saved tensor. The recorder makes one for each save.

Hooks turn off autograd's check for in-place changes, so each of these repeats it.
"""

from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from ... import torch_internals
from ..platform.views import View, has_plain_storage, hollow_out
from .handle import Handle, State
from .ledger import Kind, Ledger

_ACTIVATION = Kind.ACTIVATION  # looking up an enum's member is slow

# Unpacked in place of a dropped tensor that its module's backward has offered to make again itself.
LEFT_TO_BACKWARD = torch.empty(0, device="cpu")


def is_left_to_backward(tensor: Tensor) -> bool:
    """Goes by the storage, since autograd may wrap what was unpacked in a new tensor."""
    return (
        tensor.numel() == 0
        and has_plain_storage(tensor)
        and tensor.untyped_storage() is LEFT_TO_BACKWARD.untyped_storage()
    )


class Packed(Protocol):
    def load(self) -> Tensor:
        """The saved tensor, ready for the current stream."""


class WeightHolder(Protocol):
    def tensor(self, view: View) -> Tensor:
        """A view of the weight, which it brings to the device if need be."""


def _check_version(witness: Tensor, expected: int, view: View | Tensor) -> None:
    found = torch_internals.version(witness)
    if found != expected:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: [{view.dtype} {list(view.shape)}] is at version {found}; expected version "
            f"{expected} instead. Use the out-of-place form of that operation, or clone() first."
        )


class PackedInPlace:
    """A tensor that stays where it is. Given a ledger, it counts there for as long as it lives."""

    __slots__ = ("__weakref__", "_tensor", "_version")

    def __init__(self, tensor: Tensor, ledger: Ledger | None = None, nbytes: int = 0) -> None:
        if ledger is not None:
            ledger.charge(self, _ACTIVATION, nbytes)
        # Holding an operator's own output would be a cycle that no collector can see.
        self._tensor = tensor.detach()
        self._version = torch_internals.version(tensor)

    def load(self) -> Tensor:
        _check_version(self._tensor, self._version, self._tensor)
        return self._tensor


class PackedActivation:
    """A view of a handle's storage. Until that leaves, it costs no more than keeping the tensor."""

    __slots__ = ("_alias", "_slot", "_version", "backward_can_replay", "handle")

    def __init__(self, handle: Handle, tensor: Tensor, version: int) -> None:
        self.handle = handle
        self.backward_can_replay = False
        self._version = version
        self._alias = tensor.detach()
        self._slot = handle.attach(self._alias)

    @property
    def is_left_to_backward(self) -> bool:
        return self.backward_can_replay and self.handle.state is State.DROPPED

    def load(self) -> Tensor:
        views = self.handle.views
        if self._slot < len(views):
            _check_version(self._alias, self._version, views[self._slot])
            return self.handle.tensor(views[self._slot])
        _check_version(self._alias, self._version, self._alias)
        return self._alias.detach()  # the alias may yet be hollowed out, and the caller keep this


class PackedWeight:
    """A view of a weight that may be elsewhere. An alias would look like a foreign owner."""

    def __init__(self, holder: WeightHolder, tensor: Tensor) -> None:
        self.holder = holder
        self._view = View.of(tensor)
        self._version = torch_internals.version(tensor)
        self._witness = tensor.detach()
        hollow_out(self._witness)

    def load(self) -> Tensor:
        tensor = self.holder.tensor(self._view)
        _check_version(self._witness, self._version, self._view)
        return tensor


class PackedWrapper:
    """A wrapper subclass, taken apart into the tensors inside it."""

    def __init__(self, tensor: Any, inner: Mapping[str, Packed]) -> None:
        names, self._metadata = tensor.__tensor_flatten__()
        self.inner = inner
        self._others = {name: getattr(tensor, name) for name in names if name not in inner}
        self._view = View.of(tensor)
        self._version = torch_internals.version(tensor)
        self._witness = tensor.detach()
        for name in inner if self._witness is not tensor else ():
            setattr(self._witness, name, getattr(tensor, name).new_empty(0))

    def load(self) -> Tensor:
        _check_version(self._witness, self._version, self._view)
        inner = {name: packed.load() for name, packed in self.inner.items()} | self._others
        unflatten = type(self._witness).__tensor_unflatten__
        return unflatten(inner, self._metadata, self._view.shape, self._view.stride)
