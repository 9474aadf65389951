"""Makes a tensor whose values are away fetch them when anything touches it.

A guard is a temporary subclass, so the tensor keeps its identity. This file has the plain one,
which brings the values back to stay. A streamed Parameter has its own.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._torch import private, subclasses

OWNER = "_te_guard"  # the attribute in which a guard keeps whoever has the values
_VALUE_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag", "_version"}
_VALUE_PROPERTIES |= {"__cuda_array_interface__"}
_METADATA_METHODS = {
    *("dim", "ndimension", "numel", "nelement", "size", "__len__", "element_size", "get_device"),
    *("is_floating_point", "is_complex", "is_conj", "is_neg", "is_inference", "_is_view"),
    *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "retain_grad"),
    *("_has_compatible_shallow_copy_type", "_is_zerotensor"),
}


class Guard:
    """The base of all guards."""

    __slots__ = ()


def name_of(function: Any) -> str:
    """As torch passes it to ``__torch_function__``. A property goes by its own name."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        descriptor = function.__self__
        return getattr(descriptor, "fget", descriptor).__name__
    return name


def needs_no_values(function: Any) -> bool:
    """Such are the calls of ``zero_grad``, and those of a trainer that counts parameters."""
    is_property = getattr(function, "__name__", "") in ("__get__", "__set__", "__delete__")
    name = name_of(function)
    return name not in _VALUE_PROPERTIES if is_property else name in _METADATA_METHODS


class _BringsBack(Guard):
    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not needs_no_values(function):
            leaves, _ = private.tree_flatten((args, kwargs))
            guarded = [leaf for leaf in leaves if isinstance(leaf, _BringsBack)]
            for tensor in guarded:
                _bring_back(tensor)
            if guarded:
                return function(*args, **(kwargs or {}))
        with private.no_torch_function():
            return function(*args, **(kwargs or {}))

    # These look at the class or the attributes before they touch the values.

    def __deepcopy__(self, memo: Any) -> Any:
        return _bring_back(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _bring_back(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(_bring_back(self))


def _bring_back(tensor: Any) -> Any:
    if isinstance(tensor, _BringsBack):  # an earlier argument may have brought it along
        vars(tensor)[OWNER]()
    return tensor


@functools.cache
def _guarded(cls: type, guard: type) -> type:
    guarded = type(cls)(cls.__name__, (guard, cls), {"__module__": cls.__module__})
    subclasses.allow_in_foreach(guarded, like=cls)
    return guarded


def own_class(tensor: Tensor) -> type:
    return type(tensor).__bases__[1] if is_guarded(tensor) else type(tensor)


def set_guard(tensor: Tensor, guard: type, owner: object) -> None:
    """In place of any other."""
    vars(tensor)[OWNER] = owner
    tensor.__class__ = _guarded(own_class(tensor), guard)


def raise_guard(tensor: Tensor, bring_back: Callable[[], None]) -> None:
    """The plain one. ``bring_back`` must end by calling ``lower_guard``."""
    set_guard(tensor, _BringsBack, bring_back)


def lower_guard(tensor: Tensor) -> None:
    """Does nothing to a tensor that has none, and finishes the work if it was interrupted."""
    tensor.__class__ = own_class(tensor)
    vars(tensor).pop(OWNER, None)


def lift_plain_guard(tensor: Tensor) -> None:
    """Brings back the values of a tensor that has the plain guard."""
    _bring_back(tensor)


def is_guarded(tensor: Tensor) -> bool:
    return isinstance(tensor, Guard)
