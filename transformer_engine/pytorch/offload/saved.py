"""What autograd holds in place of a saved tensor.

Hooks turn off autograd's check for in-place changes, so each of these repeats it.
"""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from .. import torch_internals
from .handle import Handle, State
from .trace import Gauge
from .views import View, hollow_out


class Saved(Protocol):
    def load(self) -> Tensor: ...


class Holder(Protocol):
    def tensor(self, view: View) -> Tensor:
        """A view of the storage that it stands for."""


def _check_version(witness: Tensor, expected: int, view: View | Tensor) -> None:
    found = torch_internals.version(witness)
    if found != expected:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: [{view.dtype} {list(view.shape)}] is at version {found}; expected version "
            f"{expected} instead. Use the out-of-place form of that operation, or clone() first."
        )


class Kept:
    """A tensor that stays where it is."""

    __slots__ = ("_gauge", "_nbytes", "_tensor", "_version")

    def __init__(self, tensor: Tensor, gauge: Gauge | None = None, nbytes: int = 0) -> None:
        self._gauge, self._nbytes = gauge, nbytes
        if gauge is not None:
            gauge.add(nbytes)
        # Holding an operator's own output would be a cycle that no collector can see.
        self._tensor = tensor.detach()
        self._version = torch_internals.version(tensor)

    def __del__(self) -> None:
        if self._gauge is not None:
            self._gauge.resident -= self._nbytes

    def load(self) -> Tensor:
        _check_version(self._tensor, self._version, self._tensor)
        return self._tensor


class Attached:
    """An activation. Until its handle lets go of the storage, it costs no more than keeping it."""

    __slots__ = ("_alias", "_handle", "_slot", "_version", "backward_can_replay")

    def __init__(self, handle: Handle, tensor: Tensor, version: int) -> None:
        self._handle, self._version = handle, version
        self._alias = tensor.detach()
        self._slot = handle.attach(self._alias)
        self.backward_can_replay = False

    @property
    def is_left_to_backward(self) -> bool:
        return self.backward_can_replay and self._handle.state is State.DROPPED

    def load(self) -> Tensor:
        views = self._handle.views
        view = views[self._slot] if self._slot < len(views) else None
        _check_version(self._alias, self._version, view or self._alias)
        return self._alias if view is None else self._handle.tensor(view)


class Stored:
    """A view of a weight that may be elsewhere. An alias would look like a foreign owner."""

    def __init__(self, holder: Holder, tensor: Tensor) -> None:
        self._holder, self._view = holder, View.of(tensor)
        self._version = torch_internals.version(tensor)
        self._witness = tensor.detach()
        hollow_out(self._witness)

    def load(self) -> Tensor:
        tensor = self._holder.tensor(self._view)
        _check_version(self._witness, self._version, self._view)
        return tensor


class Wrapped:
    """A wrapper subclass, taken apart into the tensors inside it."""

    def __init__(self, tensor: Any, inner: Mapping[str, Saved]) -> None:
        names, self._metadata = tensor.__tensor_flatten__()
        self._others = {name: getattr(tensor, name) for name in names if name not in inner}
        self._inner, self._view = inner, View.of(tensor)
        self._version = torch_internals.version(tensor)
        self._witness = tensor.detach()
        for name in inner if self._witness is not tensor else ():
            setattr(self._witness, name, getattr(tensor, name).new_empty(0))

    def load(self) -> Tensor:
        _check_version(self._witness, self._version, self._view)
        inner = {name: saved.load() for name, saved in self._inner.items()} | self._others
        unflatten = type(self._witness).__tensor_unflatten__
        return unflatten(inner, self._metadata, self._view.shape, self._view.stride)
