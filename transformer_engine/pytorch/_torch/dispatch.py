"""The private interfaces of torch's dispatcher: its modes and its operators."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from . import autocasting, checks, compiler, private, tensor_state

_Result = TypeVar("_Result")
VALUE_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}  # the host reads


# Modes


class OperatorMode:
    """A dispatch mode under which ``torch.compile`` still compiles, and ``flex_attention`` runs.

    Torch's base class is private, so it is mixed in only when an instance is made.
    """

    supports_higher_order_operators = True

    def __new__(cls, *args: Any) -> Any:
        return object.__new__(_with_torchs_base(cls))  # type: ignore[arg-type]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's way imports the compiler: use never_compiled


@functools.cache
def _with_torchs_base(cls: type) -> type:
    return type(cls.__name__, (cls, private.DispatchMode), {})


def push_mode_beneath_others(mode: OperatorMode) -> None:
    """Others may then come and go in any order with it."""
    above = [private.pop_mode(None) for _ in range(private.dispatch_mode_count())]
    for each in (mode, *reversed(above)):
        private.push_mode(each)


def pop_mode_if_on_top(mode: OperatorMode) -> bool:
    count = private.dispatch_mode_count()
    if count and private.dispatch_mode_at(count - 1) is mode:
        private.pop_mode(None)
        return True
    return False


def is_on_the_stack(mode: OperatorMode) -> bool:
    return any(private.dispatch_mode_at(n) is mode for n in range(private.dispatch_mode_count()))


def remove_mode(mode: OperatorMode) -> None:
    """Takes it off this thread's stack, wherever it is in it, and if it is."""
    if not pop_mode_if_on_top(mode):
        for each in reversed(
            [private.pop_mode(None) for _ in range(private.dispatch_mode_count())]
        ):
            if each is not mode:
                private.push_mode(each)


def alias_of(tensor: Tensor) -> Tensor:
    """Returns a detached tensor that shares the version counter, even inside a dispatch mode."""
    with private.exclude_key(private.VIEWS_KEY, False):
        return tensor.detach()


def as_kernels(function: Callable[..., _Result], *args: Any) -> _Result:
    """Calls it so that operators run as a dispatch mode saw them: no autocast, and no graph."""
    with private.without_autocast(), private.no_torch_function_at_all(), torch.no_grad():
        return function(*args)


# Operators


class Schema(NamedTuple):
    namespace: str
    name: str
    call: Callable[..., Any]  # runs the overload, from a __torch_dispatch__
    written: tuple[int, ...]  # the places of the arguments that it changes
    is_view: bool
    communicates: bool


def schema_of(overload: Any) -> Schema | None:
    """Describes an overload, or returns None for a higher-order operator."""
    if not isinstance(overload, private.Overload):
        return None
    schema = overload._schema
    aliases = [argument.alias_info for argument in schema.arguments]
    written = tuple(place for place, alias in enumerate(aliases) if alias and alias.is_write)
    namespace, _, name = schema.name.partition("::")
    communicates = "c10d" in namespace or any(a.name == "group_name" for a in schema.arguments)
    is_view = any(aliases) and not written
    call = overload._op
    if namespace != "aten":
        call = functools.partial(autocasting.call_as_the_caller, call)
    return Schema(namespace, name, call, written, is_view, communicates)


def is_custom_operator(function: Any) -> bool:
    """Tells whether it is an operator, or an overload, from a library other than torch's."""
    is_an_operator = type(function).__module__ == private.Overload.__module__
    return is_an_operator and str(function).partition(".")[0] not in ("aten", "prim", "prims")


def run_kernel(overload: Any, device_type: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an operator past the dispatch modes, which then hear of those that it calls."""
    backend = private.KeySet(private.key_named(device_type.upper()))
    return overload.redispatch(backend, *args, **kwargs)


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
    return private.tree_leaves(written)


def _place_of(overload: Any, name: str) -> int:
    return {each.name: place for place, each in enumerate(overload._schema.arguments)}[name]


def as_returned(overload: Any, results: list[Tensor]) -> Any:
    """Packs ``results`` as the operator would return them: as one tensor, a list or a tuple."""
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
    key = private.COMPOSITE_KEY
    has = functools.partial(private.has_kernel, overload.name())
    if not has(key) or has(device_type.upper()):
        return NotImplemented
    return overload._op_dk(key, *args, **kwargs)


# The state in which operators run


def is_autocast(operator: str, device_type: str) -> bool:
    """Tells whether autocast is on, and has a rule of its own for this operator."""
    key = f"Autocast{device_type.upper()}"
    has_rule = private.has_kernel(f"aten::{operator}", key)
    return has_rule and torch.is_autocast_enabled(device_type)


@contextlib.contextmanager
def above_autograd() -> Iterator[None]:
    """Inside ``__torch_dispatch__``, has operators make views and graphs as they do outside it."""
    with (
        private.exclude_key(private.VIEWS_KEY, False),
        private.exclude_key(private.AUTOGRAD_KEY, False),
    ):
        yield


# Checks


class _Listener(OperatorMode):
    def __init__(self) -> None:
        self.heard: list[Any] = []
        self.alias: Any = None

    def __torch_dispatch__(
        self, overload: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.heard.append(overload)
        self.alias = alias_of(args[0])
        return overload(*args, **kwargs or {})


@checks.behaviour(
    "a dispatch mode hears of each operator, and can follow its tensors' versions",
    checks.RECOMPUTATION,
    checks.TILES,
)
def _check_modes() -> bool:
    x, upper, lower = checks.tiny(), _Listener(), _Listener()
    private.push_mode(upper)
    push_mode_beneath_others(lower)
    is_beneath = not pop_mode_if_on_top(lower)
    remove_mode(upper)
    x.neg()
    remove_mode(lower)
    x.add_(1)
    has_heard = lower.heard == [torch.ops.aten.neg.default] and not upper.heard
    return is_beneath and has_heard and tensor_state.version(lower.alias) == 1


@checks.behaviour(
    "an operator's schema says what it writes and whether it is a view",
    checks.RECOMPUTATION,
    checks.OFFLOADED_WEIGHTS,
    checks.FP8_WEIGHTS,
)
def _check_schemas() -> bool:
    aten = torch.ops.aten
    schemas = [schema_of(each) for each in (aten.t.default, aten.add_.Tensor, aten.mm.out)]
    facts = [(each.name, each.written, each.is_view) for each in schemas if each]
    return facts == [("t", (), True), ("add_", (0,), False), ("mm", (2,), False)]


@checks.behaviour("an operator can be run again without autocast", checks.RECOMPUTATION)
def _check_plain_kernels() -> bool:
    x = checks.tiny(requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = as_kernels(torch.mm, x, x)
    return y.dtype == x.dtype and not y.requires_grad


@checks.behaviour("compiled code can be told from other code", checks.RECOMPUTATION)
def _check_compiled_code() -> bool:
    """Compiling something would take seconds, so this only looks for the module that runs it."""
    return importlib.util.find_spec(compiler.AOT_WRAPPERS) is not None and not compiler.is_tracing()


@checks.behaviour("the dispatcher knows what autocast and composites do", checks.TILES)
def _check_kernel_tables() -> bool:
    x, aten = checks.tiny(), torch.ops.aten
    with torch.autocast("cpu", torch.bfloat16):
        casts = [is_autocast(name, "cpu") for name in ("mm", "sin")]
    with above_autograd():
        product = decomposed(aten.linear.default, "cpu", (x, x), {})
    is_a_kernel = decomposed(aten.sin.default, "cpu", (x,), {}) is NotImplemented
    return casts == [True, False] and is_a_kernel and product.tolist() == [[2, 2], [2, 2]]
