"""The private interfaces of tensor subclasses: wrappers, and assignments to ``.data``."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import checks, private


def make_hollow(
    cls: type,
    shape: torch.Size,
    stride: Sequence[int],
    dtype: torch.dtype,
    where: torch.device,
    offset: Any = None,
    requires_grad: bool = False,
) -> Any:
    """A tensor of that class and geometry, with no memory of its own."""
    return private.make_wrapper(
        cls, shape, stride, offset, dtype=dtype, device=where, requires_grad=requires_grad
    )


def allow_in_foreach(cls: type, like: type) -> None:
    """Optimizers and clipping choose their kernels, and so their bits, by a tensor's class."""
    for allowed in (private.optimizer_types, private.clipping_types):
        if like in allowed and cls not in allowed:
            allowed.append(cls)


def rebuilt_on(where: torch.device, values: Tensor) -> tuple[Any, ...]:
    """The pickle of a tensor on that device, from its values on the host."""
    return private.rebuild_on_device, (values, values.dtype, str(where), False)


_preparations: set[Callable[[Tensor], None]] = set()
_refused_classes: set[type] = set()


def watch_data_assignments(device_type: str, prepare: Callable[[Tensor], None]) -> None:
    """Calls ``prepare(source)`` before each ``other.data = source`` on such a device."""
    _preparations.add(prepare)
    _take_over_data_check(device_type)


def refuse_as_data(cls: type, device_type: str) -> None:
    """Makes ``other.data = source`` raise if only the source is of this wrapper class.

    Torch would leave ``other`` with no memory, and crash at its next use.
    """
    _refused_classes.add(cls)
    if device_type in ("cpu", "cuda"):
        _take_over_data_check(device_type)


@functools.cache
def _take_over_data_check(device_type: str) -> object:
    """The only operator in such an assignment is a check of the two tensors, which this replaces.

    The cache keeps the result, without which torch would undo the registration.
    """
    check = private.check_data_assignment

    def kernel(other: Tensor, source: Tensor) -> bool:
        if any(isinstance(source, cls) and not isinstance(other, cls) for cls in _refused_classes):
            return False
        for prepare in () if source is other else _preparations:
            prepare(source)
        with private.no_torch_function_at_all():
            return check._op_dk(private.COMPOSITE_KEY, other, source)

    library = torch.library.Library("aten", "IMPL")
    for key in (f"Autograd{device_type.upper()}", device_type.upper()):
        library.impl(check, kernel, key)
    return library


def lend_storage(wrapper: Tensor, tensor: Tensor) -> None:
    """Gives a wrapper subclass, which has no memory, that tensor's storage and geometry."""
    with private.no_torch_dispatch():
        private.take_storage_of(wrapper, tensor)


# Checks


class _Wrapper(Tensor):
    """A wrapper on which each operator returns a tensor that says which one was called."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, overload: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result: Any = checks.tiny()
        result.made_by = overload
        return result


def _wrapper() -> Any:
    like = checks.tiny()
    wrapper = make_hollow(_Wrapper, like.shape, like.stride(), like.dtype, like.device)
    private.forbid_data_pointer(wrapper)
    return wrapper


@checks.behaviour(
    "a wrapper subclass gets each operator, and may return ordinary tensors",
    checks.OFFLOADED_WEIGHTS,
    checks.FP8_WEIGHTS,
)
def _check_wrappers() -> bool:
    result: Any = _wrapper().sin()
    return type(result) is Tensor and vars(result)["made_by"] is torch.ops.aten.sin.default


@checks.behaviour(
    "an assignment to .data is heard in time to give its source memory",
    checks.OFFLOADED_WEIGHTS,
    checks.FP8_WEIGHTS,
)
def _check_data_assignments() -> bool:
    source, values, other, heard = _wrapper(), checks.tiny(), checks.tiny(), []

    def prepare(tensor: Tensor) -> None:
        if tensor is source:
            heard.append(True)
            lend_storage(source, values)

    try:
        watch_data_assignments("cpu", prepare)
        other.data = source
    finally:
        _preparations.discard(prepare)
    return bool(heard) and other.data_ptr() == values.data_ptr()


@checks.behaviour(
    "a tensor whose class is swapped has its calls intercepted", checks.OFFLOADED_WEIGHTS
)
def _check_class_swaps() -> bool:
    class Intercepts(nn.Parameter):
        @classmethod
        def __torch_function__(cls, *call: Any) -> Any:
            return "intercepted"

    parameter: Any = nn.Parameter(checks.tiny())
    parameter.sin()
    parameter.__class__ = Intercepts
    with private.no_torch_function():
        is_suspended = isinstance(parameter.sin(), Tensor)
    return is_suspended and checks.tiny() @ parameter == "intercepted"


@checks.behaviour(
    "optimizers and clipping choose their kernels by a list of classes", checks.OFFLOADED_OPTIMIZERS
)
def _check_foreach() -> bool:
    """They would choose them only on a GPU, so this reads which list each one's choice goes by."""
    choices = {
        "torch.optim.optimizer:_default_to_fused_or_foreach": private.optimizer_types,
        "torch.utils._foreach_utils:_has_foreach_support": private.clipping_types,
    }
    return all(
        any(each is allowed for each in _globals_of(private.find(path, "optimizers")))
        for path, allowed in choices.items()
    )


def _globals_of(function: Any) -> list[Any]:
    """The values of the globals that a function names, in its comprehensions too."""
    codes = [function.__code__, *filter(inspect.iscode, function.__code__.co_consts)]
    return [function.__globals__.get(name) for code in codes for name in code.co_names]
