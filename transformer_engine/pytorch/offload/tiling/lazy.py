"""The marked and the deferred tensor, and what each of torch's functions does with them.

See Note [Deferring].
"""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch import (
    autograd_state,
    callers,
    dispatch,
    private,
    subclasses,
    tensor_state,
    transforms,
)
from ..._torch.compiler import never_compiled
from ..._torch.transforms import unobserved
from ..platform.views import has_plain_storage
from . import composites, functions, tracing
from .graph import Form, Input, Op, Value, next_serial, ops_behind
from .materializing import State, state_of
from .nodes import Call, Step
from .program import ALIGNMENT
from .rules import Operand, Rules, is_in_order
from .scope import Scope
from .tracing import Followed, Probe

_Function = Callable[..., Any]
_scopes: dict[int, Scope] = {}  # of each marked tensor, by its id


class _Intercepted(Tensor):
    @classmethod
    @never_compiled
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_alone = all(issubclass(each, _Intercepted) or each is Tensor for each in types)
        return _call(function, tuple(args), kwargs or {}, may_record=is_alone)


class Marked(_Intercepted):
    """The class that an ordinary tensor has while it is marked. Nothing else about it changes."""


class LazyTensor(_Intercepted):
    """A tensor whose values have not been computed. Any use that needs them computes them."""

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, overload: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Only code that is written in C++ gets here with one."""
        with private.no_torch_function(), dispatch.above_autograd():
            args, kwargs = _replaced((args, kwargs or {}), lambda each: state_of(each).bypass(each))
        return overload(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Any:
        return materialized(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return materialized(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(materialized(self))


# Marks


def mark(tensor: Any, scope: Scope) -> None:
    """Does nothing to what could not be tiled."""
    if (
        type(tensor) is Tensor
        and scope.is_open
        and has_plain_storage(tensor)
        and tensor.is_floating_point()
        and tensor.device == scope.host.device.where
        and math.prod(tensor.shape[:-1]) >= 2 * ALIGNMENT
        and is_in_order(tensor)
    ):
        scope.marked.append(weakref.ref(tensor))
        _scopes[id(tensor)] = scope
        tensor.__class__ = Marked


def unmark_all(scope: Scope) -> None:
    for tensor in [each for ref in scope.marked if (each := ref()) is not None]:
        tensor.__class__ = Tensor
    for key in [key for key, each in _scopes.items() if each is scope]:
        del _scopes[key]
    scope.marked.clear()


def scope_of(tensor: Any) -> Scope | None:
    """If what is done to the tensor's rows here would be recorded."""
    scope = _scopes.get(id(tensor)) if type(tensor) is Marked else None
    if type(tensor) is LazyTensor:
        scope = state_of(tensor).scope
    return scope if scope is not None and _may_record(scope) else None


def is_recorded(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and scope_of(tensor) is not None


def materialized(tensor: Tensor, is_written: bool = False) -> Tensor:
    """An ordinary tensor, which may be marked, with the same values and history."""
    if type(tensor) is not LazyTensor:
        return tensor
    state = state_of(tensor)
    with private.no_torch_function():
        if autograd_state.inside_autograd_function():
            return state.bypass(tensor)
        real = state.real(tensor, is_written)
        mark(real, state.scope)
    return real


def _may_record(scope: Scope) -> bool:
    return not (
        autograd_state.inside_autograd_function()
        or scope.is_inside_another_checkpoint
        or transforms.is_transformed()
        or transforms.has_dual_tensors()
        or (not scope.is_open and autograd_state.backward_id() is not None)
    )


# Calls


def _call(
    function: _Function, args: tuple[Any, ...], kwargs: dict[str, Any], may_record: bool
) -> Any:
    name = functions.name_of(function)
    first = args[0] if args else None
    with private.no_torch_function():
        if type(first) is LazyTensor and _answers_itself(name, state_of(first), args):
            return function(*args, **kwargs)
        if name == "clone" and type(first) is LazyTensor and callers.inside_ddp_sink():
            return _twin(first)
        args = _with_stand_ins(name, args)
    if function is torch.autograd.grad:
        return _differentiate(args, kwargs)
    if may_record and scope_of(first) and (recorded := composites.FUNCTIONS.get(function)):
        is_lazy_tensor = type(first) is LazyTensor and not state_of(first).is_materialized
        if (result := recorded(is_lazy_tensor, *args, **kwargs)) is not NotImplemented:
            return result
    elif may_record and (function is tracing.by_rows or functions.may_be_traced(function, kwargs)):
        with private.no_torch_function():
            result = record(function, args, kwargs)
        if result is not NotImplemented:
            return result
    return _run(function, args, kwargs, functions.written_by(name, args, kwargs))


def _answers_itself(name: str, state: State, args: Sequence[Any]) -> bool:
    """Whether the call is about the tensor's shape or its gradient, and so needs no values."""
    if name in functions.ABOUT_THE_GRADIENT:
        if state.is_changed or (state.is_materialized and not state.value.requires_grad):
            return False
        if name == "retain_grad" or (name == "register_hook" and not functions.is_fsdps(args[1])):
            state.value.is_watched = True
        return True
    return name in functions.ABOUT_THE_SHAPE and not state.is_changed


def _with_stand_ins(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """``zeros_like`` and its relatives take only a shape, a dtype and a device."""
    place = functions.place_of_pattern(name)
    if place is None or place >= len(args) or type(pattern := args[place]) is not LazyTensor:
        return args
    offloaded_tensor = torch.empty((), dtype=pattern.dtype, device=pattern.device).expand(
        pattern.shape
    )
    return (*args[:place], offloaded_tensor, *args[place + 1 :])


def _differentiate(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    outputs, inputs, *rest = args
    for each in inputs:
        if type(each) is LazyTensor:
            state_of(each).value.is_watched = True
    inputs = [
        materialized(t) if type(t) is LazyTensor and state_of(t).is_changed else t for t in inputs
    ]
    outputs, rest, kwargs = _replaced((outputs, rest, kwargs), materialized)
    with private.no_torch_function():
        return torch.autograd.grad(outputs, inputs, *rest, **kwargs)


def _run(function: _Function, args: Any, kwargs: Any, written: Sequence[Any]) -> Any:
    """Calls it as if nothing were deferred or marked."""
    with private.no_torch_function():
        for tensor in written:
            if type(tensor) is Marked:
                _scopes[id(tensor)].before_writing(tensor)
    args, kwargs = _replaced(
        (args, kwargs), lambda t: materialized(t, any(t is w for w in written))
    )
    marked: list[Tensor] = [each for each in _tensors((args, kwargs)) if type(each) is Marked]
    try:
        for each in marked:
            each.__class__ = Tensor
        result = function(*args, **kwargs)
        if marked and type(result) is Tensor and _has_rows_like(result, marked[0]):
            mark(result, _scopes[id(marked[0])])
    finally:
        for each in marked:
            each.__class__ = Marked if id(each) in _scopes else Tensor
    return result


def _has_rows_like(result: Tensor, tensor: Tensor) -> bool:
    """As a slice has, or dropout's result."""
    is_a_view = tensor_state.view_base(result) is tensor_state.view_base(tensor)
    is_alike = result.shape[-1:] == tensor.shape[-1:] if is_a_view else result.shape == tensor.shape
    return is_alike and result is not tensor


def _tensors(structure: Any) -> list[Tensor]:
    leaves = private.tree_flatten(structure)[0]
    return list({id(each): each for each in leaves if isinstance(each, Tensor)}.values())


def _replaced(structure: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    if not any(type(each) is LazyTensor for each in _tensors(structure)):
        return structure
    return private.tree_map_only(LazyTensor, replace, structure)


# Recording


def record(function: _Function, args: Any, kwargs: Any) -> Any:
    """What the call returns, deferred, or NotImplemented if it has to be run."""
    args, kwargs = _replaced(
        (args, kwargs), lambda t: materialized(t) if state_of(t).is_materialized else t
    )
    ours = [each for each in _tensors((args, kwargs)) if isinstance(each, _Intercepted)]
    scopes = {scope_of(each) for each in ours}
    scope = scopes.pop() if len(scopes) == 1 else None
    if scope is None:
        return NotImplemented
    first_serial = next_serial()
    followed, rules = list(map(_followed, ours)), Rules(scope.host.is_in_a_layer)
    traced = unobserved(tracing.trace)(function, args, kwargs, followed, rules)
    if traced is None:
        return NotImplemented
    probes, spec = private.tree_flatten(traced.returned)
    values = [p.operand.content for p in probes if isinstance(p.operand.content, Value)]
    all_ops = ops_behind(values)
    ops = [op for op in all_ops if op.serial > first_serial]
    deferred = [each for each in ours if type(each) is LazyTensor]
    makes_values = any(op.form not in (Form.VIEW, Form.SELECTION) for op in ops)
    is_view = not (makes_values or any(probe.may_be_written for probe in probes))
    if not ops:  # as `float()` does, it has returned what it was given
        is_same = len(ours) == len(deferred) == len(probes) == 1
        return ours[0] if is_same and not functions.is_in_place(function) else NotImplemented
    if len(values) < len(probes) or (is_view and not deferred):
        return NotImplemented
    if too_late := _too_late_to_extend(deferred, all_ops):
        for each in too_late:
            materialized(each)
        return record(function, args, kwargs)
    written = next((t for t, probe in zip(ours, traced.probes) if probe is probes[0]), None)
    add_step = functools.partial(_add_step, scope, ops, probes, deferred, traced.sources, written)
    results = scope.on_its_stream(add_step)
    if is_view and written is None:
        _record_views(results, ours[0], function, args, kwargs)
    results = [
        each if p.operand.is_made_of_rows else materialized(each)
        for each, p in zip(results, probes)
    ]
    return private.tree_unflatten(results, spec)


def _followed(tensor: Tensor) -> Followed:
    if type(tensor) is Marked:
        return Followed(tensor, Operand(tensor, tensor.shape, tensor.stride()), False)
    state = state_of(tensor)
    state.check_views()
    operand = Operand(state.value, tensor.shape, tensor.stride())
    return Followed(tensor, operand, state.may_be_rebound)


def _too_late_to_extend(deferred: Sequence[Tensor], ops: Sequence[Op]) -> list[Tensor]:
    """Those that have to be built first, as the norm's result is for attention's second GEMM.

    Backward would take the new result's gradient through their operations before an older built
    tensor's had arrived, and so would go through them twice.
    """
    newest = max((op.serial for op in ops if op.has_trained_source), default=-1)

    def is_too_late(value: Value) -> bool:
        behind = ops_behind([value], lambda each: each.requires_grad)
        return value.requires_grad and any((op.sealed_at or newest) < newest for op in behind)

    return [each for each in deferred if is_too_late(state_of(each).value)]


def _add_step(
    scope: Scope,
    ops: Sequence[Op],
    probes: Sequence[Probe],
    deferred: Sequence[Tensor],
    read: dict[Input, Tensor],
    written: Tensor | None,
) -> list[Tensor]:
    inputs = [each for op in reversed(ops) for each in op.inputs]
    sources = {each: source for t in deferred for each, source in state_of(t).sources.items()}
    for each in filter(read.__contains__, inputs):
        sources[each] = unobserved(scope.source_for)(read[each], not each.by_rows)
    by_value = {state_of(each).value: each for each in deferred}
    given: list[tuple[Input | None, Tensor]] = [
        (each, read[each] if each.value is None else by_value[each.value])
        for each in inputs
        if each.requires_grad and (each.value is None or each.value in by_value)
    ]
    values: list[Any] = [probe.operand.content for probe in probes]
    scope.record_recorded(ops)

    def make_results() -> list[Tensor]:
        if written is None:
            return [
                _new(probe.operand, State(scope, v, sources)) for probe, v in zip(probes, values)
            ]
        state_of(written).rebind(values[0], sources)
        return [written]

    if written is not None and not any(tensor is written for _, tensor in given):
        given.append((None, written))
    call = Call(scope.flow, [each for each, _ in given], values, make_results, written is not None)
    return list(Step.apply(call, *(tensor for _, tensor in given)))


def _new(like: Operand, state: State) -> Tensor:
    value = state.value
    tensor = subclasses.make_hollow(LazyTensor, like.shape, like.stride, value.dtype, value.device)
    vars(tensor)["_te_state"] = state
    if state.scope.is_open:
        state.scope.deferred.append(weakref.ref(tensor))
    return tensor


def _twin(tensor: Tensor) -> Tensor:
    """DDP copies what the model returns, only to give it a node of its own."""
    state = state_of(tensor)
    if state.is_materialized:
        return state.bypass(tensor).clone()
    operand = Operand(state.value, tensor.shape, tensor.stride())
    return _new(operand, State(state.scope, state.value, state.sources))


def _record_views(
    views: Sequence[Tensor], base: Tensor, function: _Function, args: Any, kwargs: Any
) -> None:
    for place, view in enumerate(views):
        state = state_of(view)
        state.base = base
        state.derive = functools.partial(_derive, function, args[1:], kwargs, place)
        state_of(base).views.append(weakref.ref(view))


def _derive(function: _Function, rest: Any, kwargs: Any, place: int, base: Tensor) -> Tensor:
    return private.tree_flatten(function(base, *rest, **kwargs))[0][place]
