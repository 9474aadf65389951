"""The private interfaces of torch's dispatcher: its modes, its operators and tensor subclasses.

tests/test_torch_internals.py pins the behaviour of each.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils import _python_dispatch, _pytree

_Result = TypeVar("_Result")

_modes = torch._C._len_torch_dispatch_stack
push_mode = torch._C._push_on_torch_dispatch_stack
_pop_mode = functools.partial(torch._C._pop_torch_dispatch_stack, None)
_VIEWS_AND_VERSIONS = torch._C.DispatchKey.ADInplaceOrView


# Modes


class OperatorMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode under which ``torch.compile`` still compiles, and ``flex_attention`` runs."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's way imports the compiler: use never_compiled


def push_mode_beneath_others(mode: OperatorMode) -> None:
    """Others may then come and go in any order with it."""
    above = [_pop_mode() for _ in range(_modes())]
    for each in (mode, *reversed(above)):
        push_mode(each)


def pop_mode_if_on_top(mode: OperatorMode) -> bool:
    count = _modes()
    if count and torch._C._get_dispatch_stack_at(count - 1) is mode:
        _pop_mode()
        return True
    return False


def remove_mode(mode: OperatorMode) -> None:
    """Takes it off this thread's stack, wherever it is in it, and if it is."""
    if not pop_mode_if_on_top(mode):
        for each in reversed([_pop_mode() for _ in range(_modes())]):
            if each is not mode:
                push_mode(each)


def alias_of(tensor: Tensor) -> Tensor:
    """As ``detach``, which inside a dispatch mode would not share the version counter."""
    with torch._C._SetExcludeDispatchKeyGuard(_VIEWS_AND_VERSIONS, False):
        return tensor.detach()


def as_kernels(function: Callable[..., _Result], *args: Any) -> _Result:
    """Calls it so that operators run as a dispatch mode saw them: no autocast, and no graph."""
    with torch._C._DisableAutocast(), torch._C.DisableTorchFunction(), torch.no_grad():
        return function(*args)


# Operators


class Schema(NamedTuple):
    namespace: str
    name: str
    call: Callable[..., Any]  # the overload, without a call in Python around it
    written: tuple[int, ...]  # the places of the arguments that it changes
    is_view: bool


def schema_of(overload: Any) -> Schema | None:
    """None for a higher-order operator."""
    if not isinstance(overload, torch._ops.OpOverload):
        return None
    schema = overload._schema
    aliases = [argument.alias_info for argument in schema.arguments]
    written = tuple(place for place, alias in enumerate(aliases) if alias and alias.is_write)
    namespace, _, name = schema.name.partition("::")
    return Schema(namespace, name, overload._op, written, any(aliases) and not written)


def argument(overload: Any, args: Sequence[Any], kwargs: dict[str, Any], name: str) -> Any:
    """The value of one argument in a call, which may be its default. Raises KeyError."""
    place = _place_of(overload, name)
    default = overload._schema.arguments[place].default_value
    return args[place] if place < len(args) else kwargs.get(name, default)


def with_argument(
    overload: Any, args: Sequence[Any], kwargs: dict[str, Any], name: str, value: Any
) -> tuple[Sequence[Any], dict[str, Any]]:
    place = _place_of(overload, name)
    if place < len(args):
        return (*args[:place], value, *args[place + 1 :]), kwargs
    return args, kwargs | {name: value}


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an aten operator changes in place, with lists flattened."""
    written = [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return _pytree.tree_leaves(written)


def _place_of(overload: Any, name: str) -> int:
    return {each.name: place for place, each in enumerate(overload._schema.arguments)}[name]


def as_returned(overload: Any, results: list[Tensor]) -> Any:
    """In the form that the operator returns them: one tensor, a list or a tuple."""
    returns = overload._schema.returns
    if len(returns) > 1:
        return tuple(results)
    return results if isinstance(returns[0].type, torch.ListType) else results[0]


def out_of_place(overload: Any) -> Any:
    """``add`` for ``add_``, and None for an operator that does not work in place."""
    name = overload._schema.name.partition("::")[2]
    if not name.endswith("_") or name.endswith("__"):
        return None
    return getattr(getattr(torch.ops.aten, name[:-1]), overload._overloadname)


def decomposed(overload: Any, device_type: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs the operators that it is made of, or returns NotImplemented if it is a kernel there."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    has: Any = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, overload.name())
    if not has(key) or has(device_type.upper()):
        return NotImplemented
    return overload._op_dk(key, *args, **kwargs)


# Tensor subclasses


tensor_data: Any = vars(torch._C.TensorBase)["data"]  # the descriptor behind Tensor.data
default_torch_function = torch._C._disabled_torch_function_impl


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
    return Tensor._make_wrapper_subclass(
        cls, shape, stride, offset, dtype=dtype, device=where, requires_grad=requires_grad
    )


# Compiled code that then asks to write a hollow tensor's memory gets an error, and no null pointer.
forbid_data_pointer = torch._C._set_throw_on_mutable_data_ptr


def make_subclass(cls: type, data: Tensor, requires_grad: bool) -> Any:
    """A tensor of that class on the same memory, made without its constructor."""
    return Tensor._make_subclass(cls, data, requires_grad)


def allow_in_foreach(cls: type, like: type) -> None:
    """Optimizers and clipping choose their kernels, and so their bits, by a tensor's class."""
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        if like in (allowed := sys.modules[module]._foreach_supported_types):
            allowed.append(cls)


def rebuilt_on(where: torch.device, values: Tensor) -> tuple[Any, ...]:
    """The pickle of a tensor on that device, from its values on the host."""
    rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
    return rebuild, (values, values.dtype, str(where), False)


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
    check = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(other: Tensor, source: Tensor) -> bool:
        if any(isinstance(source, cls) and not isinstance(other, cls) for cls in _refused_classes):
            return False
        for prepare in () if source is other else _preparations:
            prepare(source)
        with torch._C.DisableTorchFunction():
            return check._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, other, source)

    library = torch.library.Library("aten", "IMPL")
    for key in (f"Autograd{device_type.upper()}", device_type.upper()):
        library.impl(check, kernel, key)
    return library


def lend_storage(wrapper: Tensor, tensor: Tensor) -> None:
    """Gives a wrapper subclass, which has no memory, that tensor's storage and geometry."""
    with torch._C._DisableTorchDispatch():
        torch._functionalize_unsafe_set(wrapper, tensor)


# The state in which operators run


def is_autocast(operator: str, device_type: str) -> bool:
    """Whether autocast is on, and has a rule of its own for this operator."""
    key: Any = f"Autocast{device_type.upper()}"
    has_rule = torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", key)
    return has_rule and torch.is_autocast_enabled(device_type)


@contextlib.contextmanager
def above_autograd() -> Iterator[None]:
    """Inside ``__torch_dispatch__``, has operators make views and graphs as they do outside it."""
    with (
        torch._C._SetExcludeDispatchKeyGuard(_VIEWS_AND_VERSIONS, False),
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
    ):
        yield


def _older_setting(get: Callable[[], Any]) -> Any:
    """None if the program uses the newer ``fp32_precision``, after which torch refuses to say."""
    try:
        return get()
    except RuntimeError:
        return None


_C: Any = torch._C
# A way to read and a way to write each global that decides an operator's bits.
KERNEL_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], None]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (_C._get_mkldnn_enabled, _C._set_mkldnn_enabled),
    (_C._get_cudnn_enabled, _C._set_cudnn_enabled),
    (_C._get_cudnn_benchmark, _C._set_cudnn_benchmark),
    (_C._get_cudnn_deterministic, _C._set_cudnn_deterministic),
    (functools.partial(_older_setting, _C._get_cudnn_allow_tf32), _C._set_cudnn_allow_tf32),
    (
        functools.partial(_older_setting, _C._get_float32_matmul_precision),
        _C._set_float32_matmul_precision,
    ),
    *(
        (
            functools.partial(_C._get_fp32_precision_getter, *key),
            functools.partial(_C._set_fp32_precision_setter, *key),
        )
        for key in (("cuda", "matmul"), ("cuda", "conv"), ("mkldnn", "matmul"))
    ),
]


def is_tracing() -> bool:
    """Whether fake tensors stand in for real ones, as while ``torch.cond`` traces its branches."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def inside_compiled_code() -> bool:
    """Whether this thread is running a graph that went through AOTAutograd."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch._functorch._aot_autograd.runtime_wrappers":
            return True
        frame = frame.f_back
    return False
