"""Reads a pickle of tensors, recipes and plain values without running any code from it."""

import collections
import io
import pickle
import sys
from typing import Any

import torch
from torch import Tensor

from .._torch import private

_RECIPES = "transformer_engine.common.recipe"
_STORAGE_DTYPES = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "ShortStorage": torch.int16,
    "UntypedStorage": torch.uint8,
}


def loads(data: bytes) -> Any:
    """Unpickles ``data``. Nothing that it names is imported or called: each gets a stand-in.

    A recipe may be of any subclass and hold anything. Elsewhere, a stand-in shows that this is not
    FP8 state.
    """
    state = _StateUnpickler(io.BytesIO(data)).load()
    rest = dict(state) if isinstance(state, dict) else {"state": state}
    recipe = rest.pop("recipe", None)
    strays = [each for each in private.tree_flatten(rest)[0] if _source(each) != _RECIPES]
    if _source(recipe).partition(".")[0] in {"torch", *sys.stdlib_module_names} - {"copyreg"}:
        strays.append(recipe)
    for stray in filter(_source, strays):
        raise pickle.UnpicklingError(f"{type(stray).__name__} has no place in FP8 state")
    return state


class _Inert:
    """Stands in for an object, and ignores all that a pickle can do to one."""

    def __init__(self, *args: Any) -> None:
        self.arguments = args

    def __setstate__(self, *args: Any) -> None:
        pass

    __setitem__ = append = extend = add = __setstate__

    def __call__(self, *args: Any) -> "_Inert":
        return _Inert()


def _source(value: Any) -> str:
    """Returns the module that a stand-in's class or maker is from, and "" for any other value."""
    return type(value).__module__ if isinstance(value, _Inert) else ""


class _StateUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Each answer is new or immutable, since a pickle may set attributes on what it is given.
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *args: _tensor(*args[:4])
        if (module, name) == ("builtins", "getattr"):  # an enum, on Python 3.11
            module = _RECIPES
        return type(f"{module}.{name}", (_Inert,), {"__module__": module})


class _StorageUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.storage") and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        raise pickle.UnpicklingError(f"{module}.{name} has no place in a storage")

    def persistent_load(self, description: Any) -> Any:
        return description[1]  # its dtype


def _tensor(storage: _Inert, offset: int, size: Any, stride: Any) -> Tensor:
    """Rebuilds a pickled tensor.

    ``storage`` stands for a call of torch's loader, or of one that a client put in its place.
    """
    return _storage_values(*storage.arguments).as_strided(size, stride, offset)  # checks bounds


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
