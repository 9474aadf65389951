"""Fuses both norms with the cast to FP8, which saves writing and reading the result in 16 bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import reference
from ..types import Norm, Quantize
from .fp8 import rounds_by_ptx
from .launch import Launcher, grid, power_of_two_from
from .tiles import load, output, store, tile_of

_WIDEST_ROW = 2**15  # a row has to fit in one program's registers
_TILE_ELEMENTS = 4096


@triton.jit(do_not_specialize_on_alignment=["scale", "amax"])
def norm_kernel(
    x: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    y: tl.tensor,
    scale: tl.tensor,
    amax: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    eps: tl.tensor,
    ZERO_CENTERED: tl.constexpr,
    BY_PTX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = tile_of(rows, columns, ROWS, COLUMNS)
    at = row * columns + column
    values = load(x + at, inside)
    if means is not None:
        mean = tl.sum(values, 1)[:, None] / columns
        tl.store(means + row, mean, mask=row < rows)
        values = tl.where(inside, values - mean, 0.0)
    rstd = 1 / tl.sqrt(tl.sum(values * values, 1)[:, None] / columns + eps)
    tl.store(rstds + row, rstd, mask=row < rows)
    gain = load(gamma + column, column < columns)
    if ZERO_CENTERED:
        gain = gain + 1
    values = values * rstd * gain
    if beta is not None:
        values = values + load(beta + column, column < columns)
    store(y, scale, amax, at, values.to(x.dtype.element_ty), inside, BY_PTX)


_norm = Launcher(norm_kernel)


def norm(
    x: Tensor, gamma: Tensor, beta: Tensor | None, kind: Norm, quantize: Quantize | None
) -> tuple[Tensor, Tensor | None, Tensor]:
    rows, columns = x.shape
    if columns > _WIDEST_ROW:
        return reference.norm(x, gamma, beta, kind, quantize)
    width = power_of_two_from(columns)
    height = max(1, _TILE_ELEMENTS // width)
    y = output(x, x.shape, quantize)
    rstd = x.new_empty(rows, 1, dtype=torch.float32)
    mean = None if kind.rms else torch.empty_like(rstd)
    beta = None if beta is None else beta.contiguous()
    options = kind.zero_centered_gamma, rounds_by_ptx(x.get_device())
    _norm(
        grid(rows, columns, (height, width)),
        (x.contiguous(), gamma.contiguous(), beta, *y, mean, rstd),
        (rows, columns, float(kind.eps), *options, height, width),
        warps=min(32, height * width // 1024),
    )
    return y[0], mean, rstd
