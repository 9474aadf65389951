"""Keys a table by storage. Ids are reused, so a key is valid only while its storage lives."""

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
