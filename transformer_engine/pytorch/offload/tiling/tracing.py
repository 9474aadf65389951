"""Finds the operators that one call of a function runs, by giving it tracers for tensors.

So nothing here knows of autocast, or of which kernels ``linear`` picks for which strides. Operators
on the weights alone, such as autocast's casts, run for real, and their results become sources.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ..._torch import dispatch, private, saved_hooks, subclasses
from ..._torch.compiler import never_compiled
from ..platform.views import tensors_in
from .graph import Form, RowValue
from .rules import NotByRows, Rules, Traced


class Tracer(Tensor):
    """Stands in for a tensor during one call. It has no memory, and records what is done to it."""

    operand: Traced
    rules: Rules
    may_be_written: bool  # no other tensor is a view of the same memory

    @classmethod
    def of(cls, operand: Traced, rules: Rules, may_be_written: bool) -> "Tracer":
        content = operand.content
        tracer = subclasses.make_hollow(
            cls, operand.shape, operand.stride, content.dtype, content.device
        )
        tracer.operand, tracer.rules, tracer.may_be_written = operand, rules, may_be_written
        return tracer

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, overload: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tracers = [leaf for leaf in tensors_in((args, kwargs)) if isinstance(leaf, Tracer)]
        result = dispatch.decomposed(overload, tracers[0].device.type, args, kwargs)
        if result is not NotImplemented:
            return result  # in inference mode, autograd has not decomposed it already
        rules = tracers[0].rules
        if (functional := dispatch.out_of_place(overload)) is not None:
            target = args[0]
            if not (isinstance(target, Tracer) and target.may_be_written):
                raise NotByRows
            (new,) = rules.record(functional, *_as_operands((args, kwargs)))
            assert isinstance(new.content, RowValue)
            is_alike = new.shape == target.shape and new.content.dtype == target.dtype
            if new.content.op.form is not Form.ELEMENTWISE or not is_alike:
                raise NotByRows
            target.operand = Traced(new.content, new.shape, target.operand.stride)
            return target
        operands = rules.record(overload, *_as_operands((args, kwargs)))
        schema = dispatch.schema_of(overload)
        is_view = schema is not None and schema.is_view
        for tracer in tracers if is_view else ():
            tracer.may_be_written = False
        return dispatch.as_returned(
            overload, [Tracer.of(operand, rules, not is_view) for operand in operands]
        )


def _as_operands(structure: Any) -> Any:
    return private.tree_map_only(Tracer, lambda tracer: tracer.operand, structure)


def trace(
    function: Callable[..., Any], args: Any, kwargs: Any, tracers: Mapping[int, Tracer]
) -> tuple[list[Tracer], Any] | None:
    """Calls ``function`` with ``tracers`` in place of the tensors whose ids are their keys.

    Returns its results, flattened, and their structure, or None unless it treats each row alone.
    """
    args, kwargs = private.tree_map_only(Tensor, lambda t: tracers.get(id(t), t), (args, kwargs))
    # The graph that autograd builds over the tracers is thrown away.
    discard = saved_hooks.PackHook(lambda _: None)
    try:
        with torch.autograd.graph.saved_tensors_hooks(discard, lambda packed: packed):
            returned = function(*args, **kwargs)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # if the call is at fault, running it for real will say so
        return None
    results, spec = private.tree_flatten(returned)
    return (results, spec) if results and all(isinstance(r, Tracer) for r in results) else None


def by_rows(function: Callable[..., Tensor], rows: Tensor, *weights: Tensor | None) -> Tensor:
    """Calls a function that treats each row alone, and that is to be recorded as one operation.

    Each of ``weights`` is read whole by every tile, unless it has the same rows as ``rows``.
    """
    if not isinstance(rows, Tracer):
        if has_torch_function((rows, *weights)):
            return handle_torch_function(by_rows, (rows, *weights), function, rows, *weights)
        return function(rows, *weights)
    (result,) = rows.rules.apply(function, _as_operands((rows, *weights)), {}, Form.OTHER)
    return Tracer.of(result, rows.rules, may_be_written=True)
