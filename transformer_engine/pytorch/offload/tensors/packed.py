"""Defines what autograd holds in place of a saved tensor. The recorder makes one for each save.

Hooks turn off autograd's check for in-place changes, so each of these repeats it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ..._torch import tensor_state
from ..platform.views import View, has_plain_storage, witness_of
from .handle import DROPPED, Handle

# Unpacked in place of a dropped tensor that its module's backward will recompute itself.
LEFT_TO_BACKWARD = torch.empty(0, device="cpu")


def is_left_to_backward(tensor: Tensor) -> bool:
    """Returns whether ``tensor`` is that marker, by storage, since autograd may rewrap it."""
    return (
        tensor.numel() == 0
        and has_plain_storage(tensor)
        and tensor.untyped_storage() is LEFT_TO_BACKWARD.untyped_storage()
    )


class Packed(Protocol):
    def load(self) -> Tensor:
        """Returns the saved tensor, ready for the current stream."""


def _modified(found: int, expected: int, view: View | Tensor) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: [{view.dtype} {list(view.shape)}] is at version {found}; expected version "
        f"{expected} instead. Use the out-of-place form of that operation, or clone() first."
    )


class SmallTensors:
    """Stands in the ledger for all the small tensors of one layer, each of which keeps it alive."""


class PackedInPlace:
    """Holds a tensor that stays where it is."""

    __slots__ = ("_counted_with", "_expected_version", "_successor", "tensor")

    def __init__(self, tensor: Tensor, counted_with: SmallTensors | None = None) -> None:
        self._counted_with = counted_with
        self._successor: Packed | None = None
        # Holding an operator's own output would be a cycle that no collector can see.
        self.tensor = tensor.detach() if counted_with is None or tensor.requires_grad else tensor
        self._expected_version = tensor_state.version(self.tensor)

    def become(self, successor: Packed) -> None:
        """Hands its tensor over, since that may leave after all."""
        if tensor_state.version(self.tensor) == self._expected_version:
            self._successor, self.tensor = successor, LEFT_TO_BACKWARD

    def load(self) -> Tensor:
        if self._successor is not None:
            return self._successor.load()
        if (version := tensor_state.version(self.tensor)) != self._expected_version:
            raise _modified(version, self._expected_version, self.tensor)
        return self.tensor


class PackedActivation:
    """Holds a view of a handle's storage, as cheaply as the tensor itself until that leaves."""

    __slots__ = ("_expected_version", "_slot", "backward_can_replay", "handle")

    def __init__(self, handle: Handle, tensor: Tensor, version: int) -> None:
        self.handle = handle
        self.backward_can_replay = False
        self._expected_version = version
        self._slot = handle.attach(tensor.detach())

    @property
    def is_left_to_backward(self) -> bool:
        return self.backward_can_replay and self.handle.state is DROPPED

    def load(self) -> Tensor:
        save = self.handle.saves[self._slot]
        view, version = (save, tensor_state.version(save)) if isinstance(save, Tensor) else save
        if version != self._expected_version:
            raise _modified(version, self._expected_version, view)
        if not isinstance(view, Tensor):
            return self.handle.tensor(view)
        self.handle.check_size()
        return view


@dataclass(eq=False, slots=True)
class PackedSource:
    """Holds a replay's view of a storage that is saved whole already, so it needs no alias."""

    handle: Handle
    view: View
    version: int

    def load(self) -> Tensor:
        if (version := self.handle.version_of(0)) != self.version:
            raise _modified(version, self.version, self.view)
        return self.handle.tensor(self.view)


class PackedWeight:
    """Holds a view of a weight that may be offloaded. An alias would look like another owner."""

    def __init__(self, bring: Callable[[View], Tensor], tensor: Tensor) -> None:
        self.bring = bring  # which gives a view of the weight, on the device
        self._view = View.of(tensor)
        self._expected_version = tensor_state.version(tensor)
        self._witness = witness_of(tensor)

    def load(self) -> Tensor:
        tensor = self.bring(self._view)
        if (version := tensor_state.version(self._witness)) != self._expected_version:
            raise _modified(version, self._expected_version, self._view)
        return tensor


class PackedWrapper:
    """Holds a wrapper subclass, taken apart into the tensors inside it."""

    def __init__(self, tensor: Any, inner: Mapping[str, Packed]) -> None:
        names, self._metadata = tensor.__tensor_flatten__()
        self.inner = inner
        self._others = {name: getattr(tensor, name) for name in names if name not in inner}
        self._view = View.of(tensor)
        self._expected_version = tensor_state.version(tensor)
        self._witness = tensor.detach()
        for name in inner if self._witness is not tensor else ():
            setattr(self._witness, name, getattr(tensor, name).new_empty(0))

    def load(self) -> Tensor:
        if (version := tensor_state.version(self._witness)) != self._expected_version:
            raise _modified(version, self._expected_version, self._view)
        inner = {name: packed.load() for name, packed in self.inner.items()} | self._others
        unflatten = type(self._witness).__tensor_unflatten__
        return unflatten(inner, self._metadata, self._view.shape, self._view.stride)
