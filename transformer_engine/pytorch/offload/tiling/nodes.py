"""The deferred tensors' place in autograd's graph.

Each recorded call has a ``Step`` node, just where the call's own nodes would have been. So hooks
fire, and each source gets one gradient for each use, in the usual order. But no gradient passes
between steps. A built tensor's is left with the scope's ``Flow``, and the first step that has a
source to answer for has the flow take it all the way, tile by tile.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch import autograd_state, private, tensor_state
from ..._torch.compiler import never_compiled
from ..._torch.transforms import unobserved
from ..recompute.checksums import Expected, checksum_under
from .backward import TiledBackward
from .graph import Input, Op, Value, ops_behind
from .host import Host
from .program import Evaluation
from .sources import Source


class Saved(NamedTuple):
    """What backward needs, to run again all that one value came from."""

    evaluation: Evaluation
    tensors: Mapping[Input, Tensor]
    expected: Mapping[Input, Expected]

    @classmethod
    def of(cls, evaluation: Evaluation, sources: Mapping[Input, Source]) -> "Saved":
        used = {each: sources[each] for each in evaluation.program.sources}
        expected = {each: source.expected for each, source in used.items() if source.expected}
        return cls(evaluation, {each: source.tensor for each, source in used.items()}, expected)


class Flow:
    """Leads a scope's nodes to the ``Gradients`` of the backward that is running.

    That backward alone keeps them alive. They refer to the graph, and the graph to the flow, so
    after a failure they would be in a cycle that Python's collector cannot see.
    """

    def __init__(self, host: Host) -> None:
        self._host = host
        self._by_backward: weakref.WeakValueDictionary[int | None, Gradients]
        self._by_backward = weakref.WeakValueDictionary()

    def current(self) -> "Gradients":
        task = autograd_state.backward_id()
        if (gradients := self._by_backward.get(task)) is None:
            gradients = Gradients(self._host)
            autograd_state.after_backward(gradients.clear)
            self._by_backward[task] = gradients
        return gradients


class Gradients:
    """Owns the gradients that one backward has brought to a scope's values, and found from them."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self.clear()

    def clear(self) -> None:
        self._roots: dict[Value, Tensor] = {}
        self._saved: dict[Value, Saved] = {}  # of the roots, and of those that are still to come
        self._found: dict[Input, Tensor] = {}

    def expect(self, value: Value, saved: Saved) -> None:
        self._saved[value] = saved

    def is_expected(self, value: Value) -> bool:
        return value in self._saved

    def add_root(self, value: Value, gradient: Tensor) -> None:
        earlier = self._roots.get(value)
        self._roots[value] = gradient if earlier is None else earlier + gradient

    def take(self, ends: Sequence[Input]) -> dict[Input, Tensor]:
        """Of those that have any."""
        if roots := self._roots_that_reach(ends):
            self._run(roots)
        return {each: self._found.pop(each) for each in ends if each in self._found}

    def _roots_that_reach(self, ends: Sequence[Input]) -> list[Value]:
        """With any other that shares an operation with them, since they add up there."""
        behind = {root: set(ops_behind([root], _has_gradient)) for root in self._roots}
        reached: set[Op] = {
            op for ops in behind.values() for op in ops if any(end in op.inputs for end in ends)
        }
        chosen: list[Value] = []
        while more := [r for r, ops in behind.items() if r not in chosen and ops & reached]:
            chosen += more
            reached.update(*(behind[root] for root in more))
        return chosen

    def _run(self, roots: Sequence[Value]) -> None:
        saves = [self._saved[root] for root in roots]
        tensors = {each: tensor for saved in saves for each, tensor in saved.tensors.items()}
        expected = {each: then for saved in saves for each, then in saved.expected.items()}
        watch = self._host.replay_watch
        for each, then in expected.items():
            watch.record_weight(tensor_state.view_base(tensors[each]))
            watch.compare("a tiled part of the model", then, checksum_under(tensors[each]))
        watch.submit()
        backward = TiledBackward({root: self._roots[root] for root in roots}, tensors)
        evaluation = saves[0].evaluation
        run = functools.partial(backward.run, self._host, evaluation.tile_rows)
        with private.without_autocast():
            found = evaluation.under_its_settings(run)
        for root in roots:
            del self._roots[root], self._saved[root]
        for each, gradient in found.items():
            earlier = self._found.get(each)
            self._found[each] = gradient if earlier is None else earlier + gradient
            if each.value is not None:
                self._saved.setdefault(each.value, Saved(evaluation, tensors, {}))


def _has_gradient(each: Input) -> bool:
    return each.requires_grad


class Call(NamedTuple):
    """What a step is told of the call that it stands for."""

    flow: Flow
    inputs: Sequence[Input | None]  # one for each tensor that it is given, if that has a gradient
    values: Sequence[Value]
    make_results: Callable[[], Sequence[Tensor]]
    is_in_place: bool


class Step(torch.autograd.Function):
    @staticmethod
    @never_compiled
    def forward(ctx: Any, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.flow, ctx.inputs, ctx.values = call.flow, call.inputs, call.values
        ctx.shapes = [tensor.shape for tensor in tensors]
        results = tuple(call.make_results())
        if call.is_in_place:
            ctx.mark_dirty(*results)
        ctx.mark_non_differentiable(
            *(result for result, value in zip(results, call.values) if not value.requires_grad)
        )
        return results

    @staticmethod
    @unobserved
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        pending: Gradients = ctx.flow.current()
        for value, gradient in zip(ctx.values, gradients):
            if gradient is not None and value.requires_grad:
                if not pending.is_expected(value):
                    pending.expect(value, value.find_saved())
                pending.add_root(value, gradient)
        ends = [each for each in ctx.inputs if each and (not each.value or each.value.is_watched)]
        found = pending.take(ends) if ends else {}
        return None, *(
            found[each].reshape(shape) if each in found else None
            for each, shape in zip(ctx.inputs, ctx.shapes)
        )


class Built(torch.autograd.Function):
    """Gives a deferred tensor's values its history, and saves their sources."""

    @staticmethod
    @never_compiled
    def forward(ctx: Any, deferred: Tensor, flow: Flow, values: list[Tensor], saved: Saved) -> Any:
        ctx.set_materialize_grads(False)
        distinct = {id(tensor): tensor for tensor in saved.tensors.values()}
        places = {each: list(distinct).index(id(tensor)) for each, tensor in saved.tensors.items()}
        ctx.flow, ctx.places, ctx.saved = flow, places, saved._replace(tensors={})
        ctx.save_for_backward(*distinct.values())
        return values[0].detach()

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None, None
        saved = unpacked(ctx)
        (value,) = saved.evaluation.program.targets
        pending: Gradients = ctx.flow.current()
        pending.expect(value, saved)
        if value.is_watched:
            return gradient, None, None, None
        pending.add_root(value, gradient)
        return None, None, None, None


def unpacked(node: Any) -> Saved:
    """From the node of a ``Built``."""
    tensors = autograd_state.take_saved_tensors(node)
    return node.saved._replace(tensors={each: tensors[i] for each, i in node.places.items()})
