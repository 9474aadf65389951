"""Makes a tensor whose values are away fetch them when anything touches it."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ... import torch_internals

_ATTRIBUTE = "_te_bring_back"
_PROPERTIES = ("device", "dtype", "grad", "grad_fn", "is_cuda", "is_leaf", "ndim", "requires_grad")
# These never read the values, and zero_grad() uses them between forward and backward.
_HARMLESS = {
    *(getattr(Tensor, name).__get__ for name in (*_PROPERTIES, "shape")),
    *(Tensor.grad.__set__, Tensor.dim, Tensor.numel, Tensor.size),  # type: ignore[union-attr]
}


class _Guard:
    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function not in _HARMLESS:
            leaves, _ = torch_internals.tree_flatten((args, kwargs))
            guarded = [leaf for leaf in leaves if isinstance(leaf, _Guard)]
            for tensor in guarded:
                _bring_back(tensor)
            if guarded:
                return function(*args, **(kwargs or {}))
        with torch_internals.no_torch_function():
            return function(*args, **(kwargs or {}))

    # These look at the class or the attributes before they touch the values.

    def __deepcopy__(self, memo: Any) -> Any:
        return _bring_back(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _bring_back(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(_bring_back(self))


def _bring_back(tensor: Any) -> Any:
    if isinstance(tensor, _Guard):  # an earlier argument may have brought it along
        vars(tensor)[_ATTRIBUTE]()
    return tensor


@functools.cache
def _guarded(cls: type) -> type:
    return type(cls)(cls.__name__, (_Guard, cls), {"__module__": cls.__module__})


def raise_guard(tensor: Tensor, bring_back: Callable[[], None]) -> None:
    """``bring_back`` must end by calling ``lower_guard``."""
    vars(tensor)[_ATTRIBUTE] = bring_back
    tensor.__class__ = _guarded(type(tensor))


def lower_guard(tensor: Tensor) -> None:
    """Does nothing to a tensor that has none, and finishes the work if it was interrupted."""
    if is_guarded(tensor):
        tensor.__class__ = type(tensor).__bases__[1]
    vars(tensor).pop(_ATTRIBUTE, None)


def is_guarded(tensor: Tensor) -> bool:
    return isinstance(tensor, _Guard)
