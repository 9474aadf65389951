"""The lazy tensors' place in autograd's graph.

Each recorded call has a ``CallNode``, just where the call's own nodes would have been. So hooks
fire, and each source gets one gradient for each use, in the usual order. But no gradient passes
between these nodes. A materialized tensor's is left in ``PendingGradients``, and the first node
that has a source to answer for has it taken all the way, tile by tile.
"""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..._torch import autograd_state, kernel_settings, private
from ..._torch.compiler import never_compiled
from ..._torch.transforms import unobserved
from .backward import TiledBackward
from .edits import SourceEdits
from .graph import Input, Op, RowValue, ops_behind
from .host import Host


class Saved(NamedTuple):
    """What backward needs, to run again all that one value came from."""

    settings: list[Any]  # the kernels'
    sources: Mapping[Input, tuple[Tensor, SourceEdits | None]]


class GradientRouter:
    """Leads a scope's nodes to the ``PendingGradients`` of the backward that is running.

    That backward alone keeps them alive. They refer to the graph, and the graph to the router, so
    after a failure they would be in a cycle that Python's collector cannot see.
    """

    def __init__(self, host: Host) -> None:
        self._host = host
        self._next: GradientRouter | None = None  # the one that it has been joined to
        self._by_backward: MutableMapping[int | None, PendingGradients] = WeakValueDictionary()

    def join(self, other: "GradientRouter") -> None:
        """Has both lead to the same gradients, since a call has read values of both scopes."""
        if (theirs := other._last) is not self._last:
            theirs._next = self._last

    @property
    def _last(self) -> "GradientRouter":
        return self if self._next is None else self._next._last

    def current(self) -> "PendingGradients":
        if self._next is not None:
            return self._last.current()
        task = autograd_state.backward_id()
        if (gradients := self._by_backward.get(task)) is None:
            gradients = PendingGradients(self._host)
            autograd_state.after_backward(gradients.clear)
            self._by_backward[task] = gradients
        return gradients


class PendingGradients:
    """Owns the gradients that one backward has brought to a scope's values, and found from them."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self.clear()

    def clear(self) -> None:
        self._roots: dict[RowValue, Tensor] = {}
        self.saved: dict[RowValue, Saved] = {}  # for the roots, and for those still to come
        self._found: dict[Input, Tensor] = {}
        self._passed: set[Op] = set()  # that a gradient has gone through already

    def add_root(self, value: RowValue, gradient: Tensor) -> None:
        earlier = self._roots.get(value)
        self._roots[value] = gradient if earlier is None else earlier + gradient

    def take(self, ends: Sequence[Input]) -> dict[Input, Tensor]:
        """Removes and returns the gradients of those ``ends`` that have one."""
        if roots := self._roots_that_reach(ends):
            self._run(roots)
        return {inp: self._found.pop(inp) for inp in ends if inp in self._found}

    def _roots_that_reach(self, ends: Sequence[Input]) -> list[RowValue]:
        """Returns the roots that reach ``ends``, and any whose gradients add up with theirs."""
        behind = {r: set(ops_behind([r], lambda inp: inp.requires_grad)) for r in self._roots}
        reached: set[Op] = {
            op for ops in behind.values() for op in ops if any(end in op.inputs for end in ends)
        }
        chosen: list[RowValue] = []
        while more := [r for r, ops in behind.items() if r not in chosen and ops & reached]:
            chosen += more
            reached.update(*(behind[root] for root in more))
        return chosen

    def _run(self, roots: Sequence[RowValue]) -> None:
        saves = [self.saved[root] for root in roots]
        sources = {inp: source for saved in saves for inp, source in saved.sources.items()}
        backward = TiledBackward({root: self._roots[root] for root in roots}, sources)
        passed = {op for op in backward.live if not op.saves_nothing and op.rows.chosen is None}
        if passed & self._passed and all(root.op.rows.chosen is None for root in roots):
            reason = "a hook on a tiled tensor has gradients go on in two parts, and not as a sum"
            self._host.trials.record_inexact(reason if self._host.is_exact else None)
        self._passed |= passed
        settings = saves[0].settings
        with private.without_autocast():
            found = kernel_settings.run_under(settings, backward.run, self._host)
        for root in roots:
            del self._roots[root], self.saved[root]
        for inp, gradient in found.items():
            earlier = self._found.get(inp)
            self._found[inp] = gradient if earlier is None else earlier + gradient
            if inp.value is not None:
                self.saved.setdefault(inp.value, Saved(settings, sources))


class CallNode(torch.autograd.Function):
    """Stands for one recorded call. ``inputs`` has each tensor's, or None if it has no gradient."""

    @staticmethod
    @never_compiled
    def forward(
        ctx: Any,
        router: GradientRouter,
        inputs: Sequence[Input | None],
        values: Sequence[RowValue],
        make_results: Callable[[], Sequence[Tensor]],
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.router, ctx.inputs, ctx.values = router, inputs, values
        ctx.shapes = [tensor.shape for tensor in tensors]
        results = tuple(make_results())
        if any(results[0] is tensor for tensor in tensors):  # the call works in place
            ctx.mark_dirty(*results)
        ctx.mark_non_differentiable(
            *(result for result, value in zip(results, values) if not value.requires_grad)
        )
        return results

    @staticmethod
    @unobserved
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        pending: PendingGradients = ctx.router.current()
        for value, gradient in zip(ctx.values, gradients):
            if gradient is not None and value.requires_grad:
                if value not in pending.saved:
                    pending.saved[value] = value.find_saved()
                pending.add_root(value, gradient)
        ends = [inp for inp in ctx.inputs if inp and (not inp.value or inp.value.is_watched)]
        found = pending.take(ends) if ends else {}
        shaped = zip(ctx.inputs, ctx.shapes)
        taken = [found[inp].reshape(shape) if inp in found else None for inp, shape in shaped]
        return None, None, None, None, *taken


class MaterializeNode(torch.autograd.Function):
    """Gives a lazy tensor's materialized values its history, and saves their sources."""

    @staticmethod
    @never_compiled
    def forward(
        ctx: Any,
        lazy: Tensor,
        router: GradientRouter,
        values: list[Tensor],
        value: RowValue,
        saved: Saved,
    ) -> Any:
        ctx.set_materialize_grads(False)
        distinct = {id(tensor): tensor for tensor, _ in saved.sources.values()}
        places = {key: place for place, key in enumerate(distinct)}
        ctx.sources = {inp: (places[id(t)], edits) for inp, (t, edits) in saved.sources.items()}
        ctx.router, ctx.value, ctx.settings = router, value, saved.settings
        ctx.save_for_backward(*distinct.values())
        return values[0].detach()

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is not None:
            pending: PendingGradients = ctx.router.current()
            pending.saved[ctx.value] = unpacked(ctx)
            if not ctx.value.is_watched:
                pending.add_root(ctx.value, gradient)
        return gradient if ctx.value.is_watched else None, None, None, None, None


class InPlaceOf(torch.autograd.Function):
    """Gives the new tensor that ``make`` returns the history of another."""

    @staticmethod
    def forward(ctx: Any, other: Tensor, make: Callable[[], Tensor]) -> Tensor:
        return make()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return *gradients, None


def unpacked(node: Any) -> Saved:
    """Returns what the node of a ``MaterializeNode`` saved, and lets go of it as autograd does."""
    tensors, sources = autograd_state.take_saved_tensors(node), node.sources
    if not private.keeps_graph():
        node.sources = {}
    return Saved(node.settings, {inp: (tensors[i], edits) for inp, (i, edits) in sources.items()})
