"""Finds the operators that one call of a function comes to, by giving it probes for tensors.

So nothing here knows of autocast, or of which kernels ``linear`` picks for which strides. Operators
on the weights alone, such as autocast's casts, run for real, and their results become sources.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ..._torch import dispatch, private, saved_hooks, subclasses
from ..._torch.compiler import never_compiled
from .graph import Form, Input, Value
from .rules import NotByRows, Operand, Rules


class Probe(Tensor):
    """Stands in for a tensor during one call. It has no memory, and records what is done to it."""

    operand: Operand
    rules: Rules
    may_be_written: bool  # nothing else shows the same memory

    @classmethod
    def of(cls, operand: Operand, rules: Rules, may_be_written: bool) -> "Probe":
        content = operand.content
        probe = subclasses.make_hollow(
            cls, operand.shape, operand.stride, content.dtype, content.device
        )
        probe.operand, probe.rules, probe.may_be_written = operand, rules, may_be_written
        return probe

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, overload: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        probes = [leaf for leaf in _leaves((args, kwargs)) if isinstance(leaf, Probe)]
        result = dispatch.decomposed(overload, probes[0].device.type, args, kwargs)
        if result is not NotImplemented:
            return result  # in inference mode nothing has done that yet
        rules = probes[0].rules
        if (functional := dispatch.out_of_place(overload)) is not None:
            return _write(functional, args, kwargs, rules)
        operands = rules.record(overload, *_as_operands((args, kwargs)))
        schema = dispatch.schema_of(overload)
        is_view = schema is not None and schema.is_view
        for probe in probes if is_view else ():
            probe.may_be_written = False
        return dispatch.as_returned(
            overload, [Probe.of(each, rules, not is_view) for each in operands]
        )


def _write(functional: Any, args: Any, kwargs: Any, rules: Rules) -> Probe:
    target = args[0]
    if not (isinstance(target, Probe) and target.may_be_written):
        raise NotByRows
    (result,) = rules.record(functional, *_as_operands((args, kwargs)))
    assert isinstance(result.content, Value)
    is_alike = result.shape == target.shape and result.content.dtype == target.dtype
    if result.content.op.form is not Form.ELEMENTWISE or not is_alike:
        raise NotByRows
    target.operand = result._replace(stride=target.operand.stride)
    return target


def _nothing(_: Any) -> Any:
    return None


def _leaves(structure: Any) -> list[Any]:
    return private.tree_flatten(structure)[0]


def _as_operands(structure: Any) -> Any:
    return private.tree_map_only(Probe, lambda probe: probe.operand, structure)


class Followed(NamedTuple):
    """A tensor that is to be replaced by a probe."""

    tensor: Tensor
    operand: Operand
    may_be_written: bool


class Trace(NamedTuple):
    returned: Any  # with probes in it
    probes: list[Probe]  # one for each tensor that was followed
    sources: dict[Input, Tensor]


def trace(
    function: Callable[..., Any], args: Any, kwargs: Any, followed: Sequence[Followed], rules: Rules
) -> Trace | None:
    """None unless all that the call does to those tensors treats each row alone."""
    probes = {
        id(each.tensor): Probe.of(each.operand, rules, each.may_be_written) for each in followed
    }
    args, kwargs = private.tree_map_only(
        Tensor, lambda tensor: probes.get(id(tensor), tensor), (args, kwargs)
    )
    try:
        # The graph that autograd builds over the probes is thrown away.
        with torch.autograd.graph.saved_tensors_hooks(saved_hooks.PackHook(_nothing), _nothing):
            returned = function(*args, **kwargs)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # if the call is at fault, running it for real will say so
        return None
    results = _leaves(returned)
    if not (results and all(isinstance(each, Probe) for each in results)):
        return None
    return Trace(returned, list(probes.values()), rules.sources)


def by_rows(function: Callable[..., Tensor], rows: Tensor, *weights: Tensor | None) -> Tensor:
    """Calls a function that treats each row alone, and that is to be recorded as one operation.

    Each of the others is a weight, or has the same rows.
    """
    if not isinstance(rows, Probe):
        if has_torch_function((rows, *weights)):
            return handle_torch_function(by_rows, (rows, *weights), function, rows, *weights)
        return function(rows, *weights)
    (result,) = rows.rules.apply(function, _as_operands((rows, *weights)), {}, Form.OTHER)
    return Probe.of(result, rows.rules, may_be_written=True)
