"""Offloads what a layer leaves in the objects that it is given, such as a cache of keys and values.

A model that keeps such a cache by default fills it in training too, where it is seldom read. But
the program may read it, so it cannot be left out.
"""

import types
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ..._torch import patches
from ..platform.settings import SMALLEST_MOVED
from ..platform.views import has_plain_storage
from ..platform.weak import WeakList
from ..tensors import absent
from ..tensors.handle import Handle
from ..tensors.resources import DeviceResources

_DEEPEST = 6  # of the objects between a layer's argument and a tensor
_WIDEST = 1024  # a longer list holds something else
_NOT_CACHES = Tensor, nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType


class Caches:
    """Owns the running layer's arguments that could be caches, and the copies under way."""

    def __init__(self, resources: DeviceResources) -> None:
        self._resources = resources
        self._objects: list[Any] = []
        self._earlier: list[weakref.ref[Tensor]] = []  # that they had when the layer began
        self._due: list[weakref.ref[Tensor]] = []
        self._leaving: list[weakref.ref[Handle]] = []
        self._handles: WeakList[Handle] = WeakList()
        self._filler = absent.Filler()
        self._latest_bytes = 0  # of the latest pass

    def begin_pass(self) -> None:
        """Sets aside room on the host for this pass's cache, beside any that the program kept."""
        kept = sum(handle.nbytes for handle in self._handles.alive())
        resources = self._resources
        resources.cached_bytes = max(resources.cached_bytes, kept + self._latest_bytes)
        self._latest_bytes, self._due = 0, []

    def begin_layer(self, args: Iterable[Any], kwargs: dict[str, Any]) -> None:
        self._objects = [each for each in (*args, *kwargs.values()) if _can_be_filled(each)]
        self._earlier = [weakref.ref(tensor) for tensor in _tensors_held_by(self._objects)]

    def end_layer(self) -> None:
        """Offloads what the layer has left, and evicts the previous layer's, which has arrived."""
        self._evict()
        objects, self._objects = self._objects, []
        earlier = {id(ref()) for ref in self._earlier}
        found = [tensor for tensor in _tensors_held_by(objects) if id(tensor) not in earlier]
        self._due += [weakref.ref(tensor) for tensor in found if self._can_leave(tensor)]
        del found
        self._offload()

    def end_forward(self) -> None:
        self._offload()
        self._evict()

    def _offload(self) -> None:
        """Leaves for later each tensor that something else still holds, and may read unheard."""
        due = [each for each in (ref() for ref in self._due) if each is not None]
        self._due = []
        for place in range(len(due)):
            if type(due[place]) is not Tensor:
                continue
            if not absent.is_held_once(due, place):
                self._due.append(weakref.ref(due[place]))
            else:
                handle = absent.send_away(due[place], self._resources, self._filler)
                self._handles.add(handle)
                self._leaving.append(weakref.ref(handle))
                self._latest_bytes += handle.nbytes

    def _evict(self) -> None:
        while self._leaving:
            if (handle := self._leaving.pop()()) is not None:
                handle.evict()

    def forget_layer(self) -> None:
        self._objects = []

    def close(self) -> None:
        """Leaves torch as it was, unless the program still has a tensor that is absent."""
        if not self._handles.alive():
            patches.release(self._filler)

    def _can_leave(self, tensor: Tensor) -> bool:
        is_ours = has_plain_storage(tensor) and tensor.device == self._resources.device.where
        is_large = is_ours and tensor.untyped_storage().nbytes() >= SMALLEST_MOVED
        is_result = tensor.is_floating_point() and not (tensor.is_leaf and tensor.requires_grad)
        return is_large and is_result


def _can_be_filled(value: Any) -> bool:
    has_attributes = hasattr(value, "__dict__") and not isinstance(value, _NOT_CACHES)
    return has_attributes or isinstance(value, (list, dict))


def _tensors_held_by(objects: list[Any]) -> list[Tensor]:
    found: list[Tensor] = []
    seen: set[int] = set()
    for _ in range(_DEEPEST):
        inner: list[Any] = []
        for each in objects:
            if id(each) not in seen:
                seen.add(id(each))
                table = each if isinstance(each, (list, tuple, dict)) else vars(each)
                if len(table) <= _WIDEST:
                    inner += table.values() if isinstance(table, dict) else table
        found += [each for each in inner if type(each) is Tensor]
        objects = [each for each in inner if type(each) is tuple or _can_be_filled(each)]
    return found
