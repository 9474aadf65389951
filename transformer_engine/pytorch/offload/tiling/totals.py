"""Sums and means over the rows and the columns of a lazy tensor at once.

Note [Totals]
Each element's gradient is the total's own, so that keeps its bits in tiles. The total does not,
since torch's kernel adds in an order that goes by the whole shape. So if there is room, the terms
are built for that kernel, and freed at once. Otherwise the rows' sums are added up, and the report
says that the results are not exact.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ....common.sizes import MIB
from .graph import ALIGNMENT
from .lazy import is_lazy, materialized
from .materializing import state_of
from .program import Program
from .tracing import by_rows

_SLIGHT = 32 * MIB  # which is built even if the limit cannot be met
_SLIGHT_SHARE = 1 / 64  # of the device, for the same
_FORWARD_SHARE = 1 / 2  # of a tile's bytes, which go by its backward
_VECTOR_BYTES = 64  # a GPU's kernel adds in another order if its input does not begin at a multiple
_NO_ROOM = "a sum over all the elements of the logits has no room to be taken at once"


def is_large(tensor: Any) -> bool:
    """Returns whether it is lazy in a loss, and takes more memory than what it comes from."""
    if not is_lazy(tensor) or state_of(tensor).scope.host.is_in_a_layer:
        return False
    return _memory_of(tensor).nbytes > state_of(tensor).input_bytes


def may_be_built(lazy: Tensor, nbytes: int) -> bool:
    """Returns whether exact results are wanted, and so many bytes fit beside the tiles."""
    host = state_of(lazy).scope.host
    room, tile = host.room(), Program([state_of(lazy).value]).tile_bytes(ALIGNMENT)
    slight = min(_SLIGHT, _SLIGHT_SHARE * host.device.total_bytes()) if room < tile else 0
    return host.is_exact and nbytes <= max(room - _FORWARD_SHARE * tile, slight)


def record_inexact(lazy: Tensor) -> None:
    host = state_of(lazy).scope.host
    host.trials.record_inexact(_NO_ROOM if host.is_exact else None)


def _reduction(
    function: Callable[..., Tensor],
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    **options: Any,
) -> Any:
    """Returns a sum or a mean, if that takes in the last dimension and another."""
    if isinstance(dim, (int, str)) or not is_large(input) or options.keys() - {"dtype"}:
        return NotImplemented
    dims = {each % input.dim() for each in dim or range(input.dim())}
    if len(dims) < 2 or input.dim() - 1 not in dims or input.is_complex():
        return NotImplemented
    return total(function, input, dim, keepdim, **options)


def total(
    function: Callable[..., Tensor],
    terms: Tensor,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
    is_divided_already: bool = False,
) -> Tensor:
    """Returns a sum or a mean. The gradient of a mean's terms may be ``is_divided_already``."""
    reduce = functools.partial(function, dim=dim, keepdim=keepdim, dtype=dtype)
    dtype = reduce(terms.new_zeros([1] * terms.dim())).dtype  # autocast may have chosen it
    dims = sorted(each % terms.dim() for each in dim or range(terms.dim()))
    count = math.prod(terms.size(each) for each in dims) if function is Tensor.mean else None
    with torch.no_grad():
        value = _value(terms, reduce, dims, count, dtype)
    if not (terms.requires_grad and torch.is_grad_enabled() and dtype.is_floating_point):
        return value
    # Otherwise torch's gradient is still an expanded one when it reaches a product.
    is_dense = count is not None or dtype != terms.dtype
    is_dense |= 1 < value.numel() < terms.shape[:-1].numel()
    rows = by_rows(lambda x: _Spread.apply(x, is_dense), terms)
    if is_lazy(rows):  # backward needs its history, and nothing needs its values
        rows = state_of(rows).with_history(rows.new_zeros(rows.shape), rows)
    return _Total.apply(rows, [value], dims, None if is_divided_already else count)


def _value(
    terms: Tensor,
    reduce: Callable[[Tensor], Tensor],
    dims: list[int],
    count: int | None,
    dtype: torch.dtype,
) -> Tensor:
    if not is_large(terms):
        return reduce(terms)
    if not dtype.is_floating_point:
        return reduce(terms.sum(-1, keepdim=True, dtype=dtype))
    nbytes = _memory_of(terms).nbytes
    # The CPU's kernel for a mean makes a wider copy of 16-bit terms.
    is_copied = dtype != terms.dtype or (count is not None and terms.is_cpu and dtype.itemsize < 4)
    if may_be_built(terms, nbytes + is_copied * terms.numel() * max(4, dtype.itemsize)):
        return reduce(_built(terms))
    record_inexact(terms)
    rows = materialized(
        terms.sum(-1, keepdim=True, dtype=torch.promote_types(dtype, torch.float32))
    )
    shape = reduce(rows).shape
    return (rows.double().sum(dims) / (count or 1)).to(dtype).view(shape)


def _memory_of(lazy: Tensor) -> Tensor:
    """Returns the lazy tensor to build, so that this one has the layout that torch gives it."""
    base = state_of(lazy).base
    if base is None:
        return lazy
    is_aligned = lazy.size(-1) * lazy.itemsize % _VECTOR_BYTES == 0
    return lazy if lazy.is_contiguous() and is_aligned else _memory_of(base)


def _built(lazy: Tensor) -> Tensor:
    """Returns its values, in memory that it does not keep."""
    state = state_of(lazy)
    if _memory_of(lazy) is lazy:
        return materialized(by_rows(lambda x: x, lazy))
    assert state.base is not None and state.derive is not None
    return state.derive(_built(state.base))


class _Spread(torch.autograd.Function):
    """Gives each element of a row the row's gradient, laid out as torch would. It adds nothing."""

    @staticmethod
    def forward(ctx: Any, terms: Tensor, is_dense: bool) -> Tensor:
        ctx.shape, ctx.is_dense = terms.shape, is_dense
        return terms.new_zeros(*terms.shape[:-1], 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        spread = gradient.expand(ctx.shape)
        return spread.contiguous() if ctx.is_dense else spread, None


class _Total(torch.autograd.Function):
    """Gives a total's value the history of its ``rows``, which have one column."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, value: list[Tensor], dims: Sequence[int], count: int | None
    ) -> Tensor:
        ctx.shape, ctx.dtype, ctx.count = rows.shape, rows.dtype, count
        ctx.kept = [1 if dim in dims else size for dim, size in enumerate(rows.shape)]
        return value[0].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        gradient = gradient if ctx.count is None else gradient / ctx.count
        return gradient.to(ctx.dtype).reshape(ctx.kept).expand(ctx.shape), None, None, None


FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    getattr(owner, name): functools.partial(_reduction, getattr(Tensor, name))
    for owner in (torch, Tensor)
    for name in ("sum", "mean")
}
