"""``torch.stack`` of lazy tensors, and the reductions over them, as in a mixture of distributions.

A stack has its parts' rows far apart. So they are recorded side by side, as one wide row, and a
reduction along the new dimension reads those. Any other use builds the stack.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch import private
from . import totals
from .lazy import LazyTensor, is_lazy, new_lazy, record
from .materializing import CHANGED_UNSEEN, LazyState, state_of
from .nodes import InPlaceOf
from .tracing import by_rows

_WORKING_COPIES = 3  # of a stack and its reduction: it is laid out anew, and logsumexp shifts it


class Stack(LazyState):
    """Stands for ``count`` tensors, stacked along ``dim``, whose rows are ``side_by_side``."""

    has_own_node = False
    is_materialized = True  # so that no call is recorded on it

    def __init__(self, side_by_side: Tensor, count: int, dim: int) -> None:
        state = state_of(side_by_side)
        self.scope, self.value, self.sources, self.views = state.scope, state.value, {}, []
        self.side_by_side, self.count, self.dim = side_by_side, count, dim
        self.is_alone, self._values, self._real, self._is_bypassed = False, None, None, False

    @property
    def is_built(self) -> bool:
        return self._values is not None

    def real(self, lazy: Tensor, is_written: bool = False) -> Tensor:
        if self._real is not None:
            return self._real
        values = self.evaluated(lazy)
        if self._is_bypassed and self.is_changed:
            raise RuntimeError(CHANGED_UNSEEN)
        with torch.inference_mode(lazy.is_inference()), torch.enable_grad():
            if self._is_bypassed:  # its uses' gradients then add up at its own node, in order
                real = InPlaceOf.apply(lazy, values.detach)
            else:
                rows = state_of(self.side_by_side).real(self.side_by_side)
                real = _StackNode.apply(rows, self.dim, values.detach)
        self._real = real if is_written or not self._is_bypassed else None
        return real

    def bypass(self, lazy: Tensor) -> Tensor:
        if self.value.requires_grad and self.is_changed:
            raise RuntimeError(CHANGED_UNSEEN)
        state_of(self.side_by_side).bypass(self.side_by_side)
        self._is_bypassed = self.value.requires_grad
        return self.evaluated(lazy)

    def evaluated(self, lazy: Tensor, must_share: bool = False) -> Tensor:
        if self._values is None:
            rows = state_of(self.side_by_side).evaluated(self.side_by_side)
            with torch.inference_mode(lazy.is_inference()):
                self._values = _stacked(rows, self.count, self.dim)
        return self._values


def _stacked(side_by_side: Tensor, count: int, dim: int) -> Tensor:
    return torch.stack(side_by_side.chunk(count, -1), dim)


class _StackNode(torch.autograd.Function):
    """Gives a stack, which ``make`` returns, the history of its parts."""

    @staticmethod
    def forward(ctx: Any, side_by_side: Tensor, dim: int, make: Callable[[], Tensor]) -> Tensor:
        ctx.dim = dim
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return torch.cat(gradient.unbind(ctx.dim), -1), None, None


def _stack(tensors: Sequence[Tensor], dim: int = 0, **options: Any) -> Any:
    if options or len(tensors) < 2 or not any(map(totals.is_large, tensors)):
        return NotImplemented
    first = tensors[0]
    is_alike = all(each.shape == first.shape and each.dtype == first.dtype for each in tensors)
    if not is_alike or dim not in (0, -1, first.dim()):
        return NotImplemented
    with private.no_torch_function():
        side_by_side = record(torch.cat, (tensors, -1), {})
        if type(side_by_side) is not LazyTensor:
            return NotImplemented
        stack, shape = Stack(side_by_side, len(tensors), dim and first.dim()), list(first.shape)
        shape.insert(stack.dim, stack.count)
        like = torch.empty(shape, dtype=first.dtype, device="meta")
        return _StackNode.apply(side_by_side, stack.dim, lambda: new_lazy(like, stack))


def _reduction(
    function: Callable[..., Tensor], input: Tensor, dim: Any = None, *rest: Any, **options: Any
) -> Any:
    """Returns a reduction of a stack along its new dimension."""
    stack = state_of(input) if type(input) is LazyTensor else None
    if not isinstance(stack, Stack) or stack.is_built or not is_lazy(stack.side_by_side):
        return NotImplemented
    dims = list(dim) if isinstance(dim, (list, tuple)) else [dim]
    if dims not in ([stack.dim], [stack.dim - input.dim()]) or any(rest) or any(options.values()):
        return NotImplemented
    dtype = function(input.new_zeros(1), 0).dtype  # autocast may have chosen it
    count, place = stack.count, -1 if stack.dim else 0
    parts = stack.side_by_side.to(dtype)
    result = by_rows(lambda x: function(_stacked(x, count, place), place), parts)
    if is_lazy(result):
        op = state_of(result).value.op
        op.name, op.working_copies = f"{function.__name__} over a stack", _WORKING_COPIES
    return result


FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {torch.stack: _stack} | {
    getattr(owner, name): functools.partial(_reduction, getattr(Tensor, name))
    for owner in (torch, Tensor)
    for name in ("amax", "amin", "logsumexp", "mean", "sum")
}
