"""``masked_select`` of whole rows, whose flat result stays lazy, to be viewed as rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._torch import private
from . import totals
from .lazy import LazyTensor, is_lazy, new_lazy
from .materializing import LazyState, state_of


class Flat(LazyState):
    """Stands for a view of a lazy matrix as one vector."""

    base: Tensor
    has_own_node = False
    is_materialized = True  # so that no call is recorded on it

    def __init__(self, matrix: Tensor) -> None:
        state = state_of(matrix)
        self.scope, self.value, self.sources, self.views = state.scope, state.value, {}, []
        self.base, self.is_alone, self._values = matrix, False, None

    def real(self, lazy: Tensor, is_written: bool = False) -> Tensor:
        matrix = state_of(self.base).real(self.base, is_written)
        with torch.set_grad_enabled(matrix.requires_grad):
            return matrix.view(-1)

    def bypass(self, lazy: Tensor) -> Tensor:
        return state_of(self.base).bypass(self.base).view(-1)

    def evaluated(self, lazy: Tensor, must_share: bool = False) -> Tensor:
        return state_of(self.base).evaluated(self.base).view(-1)


class _FlatNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        ctx.shape = matrix.shape
        like = torch.empty(matrix.numel(), dtype=matrix.dtype, device="meta")
        return new_lazy(like, Flat(matrix))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.reshape(ctx.shape)


def _masked_select(input: Tensor, mask: Tensor, **options: Any) -> Any:
    if options or not totals.is_large(input) or type(mask) is not Tensor:
        return NotImplemented
    is_for_rows = mask.shape[:-1] == input.shape[:-1] and mask.dim() == input.dim() > 1
    if not (is_for_rows and mask.dtype == torch.bool and mask.size(-1) in (1, input.size(-1))):
        return NotImplemented
    if mask.device != input.device or not torch.equal(chosen := mask.all(-1), mask.any(-1)):
        return NotImplemented
    if not is_lazy(matrix := input[chosen]):
        return matrix.view(-1)
    with private.no_torch_function():
        return _FlatNode.apply(matrix)


def _view(input: Tensor, *sizes: Any, **options: Any) -> Any:
    state = state_of(input) if type(input) is LazyTensor else None
    if not isinstance(state, Flat) or not is_lazy(state.base):
        return NotImplemented
    is_a_shape = sizes and not (options or isinstance(sizes[0], torch.dtype))
    return state.base.view(*sizes) if is_a_shape else NotImplemented


FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    **dict.fromkeys((torch.masked_select, Tensor.masked_select), _masked_select),
    **dict.fromkeys((torch.reshape, Tensor.reshape, Tensor.view), _view),
}
