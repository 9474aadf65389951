"""Defines containers that keep nothing alive, and go by identity."""

import weakref
from typing import Any, Generic, TypeVar

import torch

_Value = TypeVar("_Value")
_LEAST_WORTH_SWEEPING = 64


class ByStorage(dict[int, Any], Generic[_Value]):
    """Maps storages to values several times faster than a ``WeakKeyDictionary`` does.

    The price is that a value may outlive its storage, so a table that lasts must hold no memory.
    """

    _sweep_at = _LEAST_WORTH_SWEEPING

    def find(self, storage: torch.UntypedStorage) -> _Value | None:
        item = self.get(id(storage))
        return item[1] if item is not None and item[0]() is storage else None

    def put(self, storage: torch.UntypedStorage, value: _Value) -> None:
        self[id(storage)] = weakref.ref(storage), value
        if len(self) > self._sweep_at:
            for key in [key for key, item in self.items() if item[0]() is None]:
                del self[key]
            self._sweep_at = 2 * len(self) + _LEAST_WORTH_SWEEPING


class WeakList(Generic[_Value]):
    """Acts like a ``WeakSet``, but goes by identity and has no finalizer. See Note [Interrupts]."""

    def __init__(self) -> None:
        self._refs: list[weakref.ref[_Value]] = []

    def add(self, item: _Value) -> None:
        others = [other for other in self.alive() if other is not item]
        self._refs = [weakref.ref(each) for each in (*others, item)]

    def remove(self, item: _Value) -> None:
        self._refs = [weakref.ref(other) for other in self.alive() if other is not item]

    def clear(self) -> None:
        self._refs = []

    def alive(self) -> list[_Value]:
        return [item for ref in self._refs if (item := ref()) is not None]
