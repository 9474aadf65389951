"""Reads a pickle of tensors, recipes and plain values without running any code from it."""

import collections
import io
import pickle
from typing import Any

import torch
from torch import Tensor

_RECIPES = "transformer_engine.common.recipe"
_STORAGE_DTYPES = {"FloatStorage": torch.float32, "LongStorage": torch.int64}


def loads(data: bytes) -> Any:
    return _StateUnpickler(io.BytesIO(data)).load()


class _Inert:
    """Stands in for recipes and their parts, whichever version wrote them."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _StateUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Each answer is new or immutable, since a pickle may set attributes on what it is given.
        if module == _RECIPES or (module, name) == ("builtins", "getattr"):  # an enum, on 3.11
            return type("Inert", (_Inert,), {})
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):  # as_strided checks bounds
            return lambda values, offset, size, stride, *_: values.as_strided(size, stride, offset)
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return lambda data: _storage_values(data)
        raise pickle.UnpicklingError(f"{module}.{name} has no place in FP8 state")


class _StorageUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        raise pickle.UnpicklingError(f"{module}.{name} has no place in a storage")

    def persistent_load(self, description: Any) -> Any:
        return description[1]  # its dtype


def _storage_values(data: bytes) -> Tensor:
    """Parses torch's old format, which ``torch.load`` reads either unsafely or not at all.

    It is five pickles (a magic number, a version, the system, the storage and its key), then the
    number of elements in eight bytes, then the elements.
    """
    file = io.BytesIO(data)
    _, _, _, dtype, _ = (_StorageUnpickler(file).load() for _ in range(5))
    count, raw = int.from_bytes(file.read(8), "little"), bytearray(file.read())
    if len(raw) != count * dtype.itemsize:
        raise pickle.UnpicklingError("a storage has the wrong length")
    return torch.frombuffer(raw, dtype=dtype) if count else torch.empty(0, dtype=dtype)
