"""Marked and lazy tensors, and what torch's functions do with them. See Note [Lazy tensors]."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch import autograd_state, callers, dispatch, private, subclasses, tensor_state
from ..._torch.addresses import is_our_call
from ..._torch.compiler import never_compiled
from ..._torch.transforms import has_dual_tensors, is_transformed, unobserved
from ..platform.views import function_name, has_plain_storage, tensors_in
from . import joining, opaque, tracing, writes
from .graph import ALIGNMENT, Form, Input, Op, RowValue, next_serial, ops_behind
from .kept import keep_values
from .materializing import LazyState, ViewOfAPart, state_of
from .nodes import CallNode, InPlaceOf
from .rules import Rules, Tracer, is_in_order
from .scope import Scope

_Function = Callable[..., Any]
_ON_THE_WAY = "_run", "_call", "__torch_function__"  # from a call on one of our tensors
_scopes: dict[int, Scope] = {}  # the scope of each marked tensor, by the tensor's id
# Each takes the arguments of one of torch's functions, and makes calls that can be recorded in its
# place, or returns NotImplemented. `boundaries.py` fills this in.
COMPOSITES: dict[_Function, list[_Function]] = {}


class _Intercepted(Tensor):
    @classmethod
    @never_compiled
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_alone = all(issubclass(kind, _Intercepted) or kind is Tensor for kind in types)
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
        """Materializes the lazy arguments. Only code that is written in C++ gets here."""
        with private.no_torch_function(), dispatch.above_autograd():
            args, kwargs = _replaced((args, kwargs or {}), lambda lazy: state_of(lazy).bypass(lazy))
        return overload(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Any:
        return materialized(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return materialized(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(materialized(self))


def mark(tensor: Any, scope: Scope) -> None:
    """Marks ``tensor`` so that calls on it are recorded, unless it could not be tiled."""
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


def close(scope: Scope) -> None:
    """Closes ``scope`` and unmarks its tensors. Calling it again is harmless."""
    scope.close()
    for tensor in [alive for ref in scope.marked if (alive := ref()) is not None]:
        tensor.__class__ = Tensor
    for key in [key for key, owner in _scopes.items() if owner is scope]:
        del _scopes[key]
    scope.marked.clear()


def scope_of(tensor: Any) -> Scope | None:
    """Returns the scope that would record a call on ``tensor`` here and now, if any."""
    scope = _scopes.get(id(tensor)) if type(tensor) is Marked else None
    if type(tensor) is LazyTensor:
        scope = state_of(tensor).scope
    if (
        scope is None
        or autograd_state.inside_autograd_function()
        or scope.is_inside_another_checkpoint
        or is_transformed()
        or has_dual_tensors()
        or (not scope.is_open and autograd_state.backward_id() is not None)
    ):
        return None
    return scope


def is_recorded(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and scope_of(tensor) is not None


def is_lazy(tensor: Any) -> bool:
    """Returns whether it still has no values, and a call on it would be recorded."""
    return (
        type(tensor) is LazyTensor and is_recorded(tensor) and not state_of(tensor).is_materialized
    )


def materialized(tensor: Tensor, is_written: bool = False) -> Tensor:
    """Returns an ordinary tensor, which may be marked, with the same values and history."""
    if type(tensor) is not LazyTensor:
        return tensor
    state = state_of(tensor)
    with private.no_torch_function():
        if autograd_state.inside_autograd_function():
            return state.bypass(tensor)
        real = state.real(tensor, is_written)
        mark(real, state.scope)
    return real


def _call(
    function: _Function, args: tuple[Any, ...], kwargs: dict[str, Any], may_record: bool
) -> Any:
    name = function_name(function)
    first = args[0] if args else None
    with private.no_torch_function():
        if type(first) is LazyTensor and _answers_itself(name, state_of(first), args):
            return function(*args, **kwargs)
        if name == "clone" and type(first) is LazyTensor and callers.inside_ddp_sink():
            # DDP copies what the model returns, only to give it a node of its own.
            state = state_of(first)
            if state.is_materialized:
                return state.bypass(first).clone()
            return new_lazy(first, LazyState(state.scope, state.value, state.sources))
        args = _without_lazy_template(name, args)
    if function is torch.autograd.grad:
        return _differentiate(args, kwargs)
    for composite in COMPOSITES.get(function, ()) if may_record else ():
        if (result := composite(*args, **kwargs)) is not NotImplemented:
            return result
    if may_record and (function is tracing.by_rows or tracing.may_be_traced(function, kwargs)):
        with private.no_torch_function():
            result = record(function, args, kwargs)
            if name == "clone" and type(result) is LazyTensor and not result.requires_grad:
                unobserved(keep_values)(result, True)
        if result is not NotImplemented:
            return result
    is_opaque = opaque.is_opaque(function, args, kwargs, _Intercepted)
    result = record_opaque(function, args, kwargs) if is_opaque else NotImplemented
    return _run(function, name, args, kwargs) if result is NotImplemented else result


def record_opaque(function: Any, args: Any, kwargs: Any) -> Any:
    """Acts as ``record`` does, for a call in a layer that only a trial can vouch for."""
    scope = next(filter(None, map(scope_of, tensors_in((args, kwargs)))), None)
    if scope is None or not scope.host.is_in_a_layer:
        return NotImplemented
    with private.no_torch_function():
        return record(functools.partial(opaque.trace, function, scope.host), args, kwargs)


def _answers_itself(name: str, state: LazyState, args: Sequence[Any]) -> bool:
    """Returns whether the call is about the shape or the gradient, and so needs no values."""
    if name in tracing.ABOUT_THE_GRADIENT:
        if not state.has_own_node:
            return False
        hook = getattr(args[1], "func", args[1]) if name == "register_hook" else None
        # FSDP's hooks only hear of backward, and read no gradient.
        is_fsdps = (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp")
        if name in ("retain_grad", "register_hook") and not is_fsdps:
            state.value.is_watched = True
        return True
    return name in tracing.ABOUT_THE_SHAPE and not state.is_changed


def _without_lazy_template(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Replaces the lazy argument whose values ``zeros_like`` and its relatives do not read."""
    place = 1 if name in tracing.TEMPLATE_COMES_SECOND else 0
    has_template = place or name.startswith("new_") or name.endswith("_like")
    if not has_template or place >= len(args) or type(lazy := args[place]) is not LazyTensor:
        return args
    template = torch.empty((), dtype=lazy.dtype, device=lazy.device).expand(lazy.shape)
    return (*args[:place], template, *args[place + 1 :])


def _differentiate(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    outputs, inputs, *rest = args
    for tensor in inputs:
        if type(tensor) is LazyTensor:
            state_of(tensor).value.is_watched = True
    inputs = [
        materialized(t) if type(t) is LazyTensor and not state_of(t).has_own_node else t
        for t in inputs
    ]
    outputs, rest, kwargs = _replaced((outputs, rest, kwargs), materialized)
    with private.no_torch_function():
        return torch.autograd.grad(outputs, inputs, *rest, **kwargs)


def _run(function: _Function, name: str, args: Any, kwargs: Any) -> Any:
    """Calls ``function`` as if no tensor were lazy or marked."""
    first = args[0] if args else None
    is_in_place = tracing.is_in_place(name) or kwargs.get("inplace")
    written = tensors_in([first if is_in_place else (), kwargs.get("out")])
    is_collective = (getattr(function, "__module__", None) or "").startswith("torch.distributed")
    if is_collective or (name in tracing.GIVE_THE_ADDRESS and not is_our_call(_ON_THE_WAY)):
        written = tensors_in((args, kwargs) if is_collective else first)
    for tensor in written:  # before the other arguments are materialized, and save it
        if type(tensor) is not LazyTensor:
            writes.expose(tensor)
    reals: dict[int, Tensor] = {}

    def real(lazy: Tensor) -> Tensor:
        is_written = any(lazy is each for each in written)
        reals[id(lazy)] = materialized(lazy, is_written)
        if is_written:
            writes.expose(reals[id(lazy)])
        return reals[id(lazy)]

    real_args, real_kwargs = _replaced((args, kwargs), real)
    result = _run_unmarked(function, real_args, real_kwargs)
    with private.no_torch_function():
        for lazy in [each for each in tensors_in((args, kwargs)) if id(each) in reals]:
            if state_of(lazy).is_alone and _has_a_view_of(reals[id(lazy)], result):
                if lazy is not first:
                    materialized(lazy, is_written=True)
                    return _run(function, name, args, kwargs)
                derive = functools.partial(_derive, function, real_args[1:], real_kwargs)
                return _with_lazy_views(result, lazy, reals[id(lazy)], derive)
    return result


def _has_a_view_of(real: Tensor, result: Any) -> bool:
    plain = filter(has_plain_storage, tensors_in(result))
    return any(tensor.untyped_storage() is real.untyped_storage() for tensor in plain)


def _with_lazy_views(result: Any, lazy: Tensor, real: Tensor, derive: _Function) -> Any:
    leaves, spec = private.tree_flatten(result)
    for place, leaf in enumerate(leaves):
        if leaf is real:
            leaves[place] = lazy
        elif _has_a_view_of(real, leaf):
            state = ViewOfAPart(lazy, functools.partial(derive, place), leaf)
            leaves[place] = InPlaceOf.apply(leaf, functools.partial(new_lazy, leaf, state))
    return private.tree_unflatten(leaves, spec)


def _run_unmarked(function: _Function, args: Any, kwargs: Any) -> Any:
    marked: list[Tensor] = [t for t in tensors_in((args, kwargs)) if type(t) is Marked]
    try:
        for tensor in marked:
            tensor.__class__ = Tensor
        result = function(*args, **kwargs)
        if marked and type(result) is Tensor and _has_rows_like(result, marked[0]):
            mark(result, _scopes[id(marked[0])])
    finally:
        for tensor in marked:
            tensor.__class__ = Marked if id(tensor) in _scopes else Tensor
    return result


def _has_rows_like(result: Tensor, tensor: Tensor) -> bool:
    """Returns whether ``result`` has the rows of ``tensor``, as a slice or a dropout does."""
    is_a_view = tensor_state.view_base(result) is tensor_state.view_base(tensor)
    is_alike = result.shape[-1:] == tensor.shape[-1:] if is_a_view else result.shape == tensor.shape
    return is_alike and result is not tensor


def _replaced(structure: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    if not any(type(tensor) is LazyTensor for tensor in tensors_in(structure)):
        return structure
    return private.tree_map_only(LazyTensor, replace, structure)


def record(function: _Function, args: Any, kwargs: Any) -> Any:
    """Records a call and returns its lazy results, or returns NotImplemented if it has to run."""
    args, kwargs = _replaced(
        (args, kwargs), lambda t: materialized(t) if state_of(t).is_materialized else t
    )
    ours = {id(t): t for t in tensors_in((args, kwargs)) if isinstance(t, _Intercepted)}
    lazy: list[Tensor] = [tensor for tensor in ours.values() if type(tensor) is LazyTensor]
    if (scope := joining.owner_among([scope_of(t) for t in ours.values()], lazy)) is None:
        return NotImplemented
    if slight := joining.better_built(scope, lazy):
        for tensor in slight:
            materialized(tensor)
        return record(function, args, kwargs)
    if len(lazy) > 1 and (alike := _with_rows_alike(function, args, lazy)):
        return record(function, *_replaced((args, kwargs), lambda t: alike.get(id(t), t)))
    first_serial, rules = next_serial(), Rules(scope.host.is_in_a_layer)
    tracers = {key: _tracer_for(tensor, rules) for key, tensor in ours.items()}
    if (traced := unobserved(tracing.trace)(function, args, kwargs, tracers)) is None:
        return NotImplemented
    outputs, spec = traced
    values = [out.content for out in outputs if isinstance(out.content, RowValue)]
    all_ops = ops_behind(values)
    ops = [op for op in all_ops if op.serial > first_serial]
    makes_values = any(op.form not in (Form.VIEW, Form.SELECTION) for op in ops)
    is_view = not (makes_values or any(out.may_be_written for out in outputs))
    if not ops:  # as `float()` does, it has returned what it was given
        is_same = len(ours) == len(lazy) == len(outputs) == 1
        is_in_place = tracing.is_in_place(function_name(function))
        return lazy[0] if is_same and not is_in_place else NotImplemented
    if len(values) < len(outputs) or (is_view and not lazy):
        return NotImplemented
    if too_late := _too_late_to_extend(lazy, all_ops, scope.host.is_in_a_layer):
        for tensor in too_late:
            materialized(tensor)
        return record(function, args, kwargs)
    written = next((ours[key] for key, tracer in tracers.items() if tracer is outputs[0]), None)
    results = scope.on_its_stream(_add_node, scope, ops, outputs, lazy, rules.sources, written)
    if is_view and written is None:
        for place, view in enumerate(results):
            state = state_of(view)
            state.base = base = next(iter(ours.values()))
            state.derive = functools.partial(_derive, function, args[1:], kwargs, place)
            state_of(base).views.append(weakref.ref(view))
    results = [
        result if out.is_made_of_rows or is_view else materialized(result)
        for result, out in zip(results, outputs)
    ]
    return private.tree_unflatten(results, spec)


def _with_rows_alike(function: _Function, args: Any, lazy: Sequence[Tensor]) -> dict[int, Tensor]:
    """Returns stand-ins, by id, for the constants whose rows fall in other tiles than the rest."""
    written = args[0] if tracing.is_in_place(function_name(function)) else None
    if (leader := joining.leader_among(lazy, written)) is None:
        return {}
    moved = [
        (tensor, state_of(tensor).scope.on_its_stream(joining.renumbered, tensor, leader))
        for tensor in lazy
    ]
    return {id(tensor): new_lazy(tensor, state) for tensor, state in moved if state is not None}


def _tracer_for(tensor: Tensor, rules: Rules) -> Tracer:
    state = None if type(tensor) is Marked else state_of(tensor)
    tracer = rules.tracer(tensor if state is None else state.value, tensor.shape, tensor.stride())
    tracer.may_be_written = state is not None and state.may_be_rebound
    return tracer


def _too_late_to_extend(
    lazy: Sequence[Tensor], ops: Sequence[Op], is_in_a_layer: bool
) -> list[Tensor]:
    """Returns the tensors to materialize first, such as a norm's for attention's second GEMM.

    Backward would take the new result's gradient through their operations before an older
    materialized tensor's had arrived, and so would go through them twice.
    """
    sources = [(op, inp) for op in ops for inp in op.inputs if inp.value is None]
    # A layer's frozen matrix counts too, or each branch of its adapter would compute the input
    # anew. A teacher's head does not, since that would build the student's logits.
    counted = (
        op for op, inp in sources if inp.requires_grad or (is_in_a_layer and _is_a_matrix(inp))
    )
    newest = max((op.serial for op in counted), default=-1)

    def is_too_late(value: RowValue) -> bool:
        behind = ops_behind([value], lambda inp: inp.requires_grad)
        return value.requires_grad and any((op.sealed_at or newest) < newest for op in behind)

    return [tensor for tensor in lazy if is_too_late(state_of(tensor).value)]


def _is_a_matrix(source: Input) -> bool:
    return not source.by_rows and math.prod(source.shape[:-1]) > 1


def _add_node(
    scope: Scope,
    ops: Sequence[Op],
    outputs: Sequence[Tracer],
    lazy: Sequence[Tensor],
    read: dict[Input, Tensor],
    written: Tensor | None,
) -> list[Tensor]:
    inputs = [inp for op in reversed(ops) for inp in op.inputs]
    sources = {inp: source for t in lazy for inp, source in state_of(t).sources.items()}
    for inp in filter(read.__contains__, inputs):
        sources[inp] = unobserved(scope.source_for)(read[inp], inp.by_rows)
    by_value = {state_of(tensor).value: tensor for tensor in lazy}
    given: list[tuple[Input | None, Tensor]] = [
        (inp, read[inp] if inp.value is None else by_value[inp.value])
        for inp in inputs
        if inp.requires_grad and (inp.value is None or inp.value in by_value)
    ]
    values: list[Any] = [out.content for out in outputs]
    scope.record_ops(ops)
    joining.join(scope, lazy, ops)
    for inp in inputs:
        if inp.value is not None and inp.requires_grad:
            inp.value.has_readers = True

    def make_results() -> list[Tensor]:
        if written is not None:
            state_of(written).rebind(values[0], sources)
            return [written]
        return [
            new_lazy(out, LazyState(scope, value, sources)) for out, value in zip(outputs, values)
        ]

    if written is not None and not any(tensor is written for _, tensor in given):
        given.append((None, written))
    ends = [inp for inp, _ in given]
    return list(CallNode.apply(scope.router, ends, values, make_results, *(t for _, t in given)))


def new_lazy(like: Tensor, state: LazyState) -> Tensor:
    tensor = subclasses.make_hollow(
        LazyTensor, like.shape, like.stride(), like.dtype, state.value.device
    )
    vars(tensor)["_te_state"] = state
    state.scope.lazy_tensors.append(weakref.ref(tensor))
    return tensor


def _derive(function: _Function, rest: Any, kwargs: Any, place: int, base: Tensor) -> Tensor:
    return private.tree_flatten(function(base, *rest, **kwargs))[0][place]
