"""Both norms with the cast to FP8, which saves writing and reading the result in 16 bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import reference
from ..types import Norm, Quantize
from .tiles import load, output, store, tile_of

_WIDEST_ROW = 2**15  # a row has to fit in one program's registers
_TILE_ELEMENTS = 4096


@triton.jit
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
    store(y, scale, amax, at, values.to(x.dtype.element_ty), inside)


def norm(
    x: Tensor, gamma: Tensor, beta: Tensor | None, kind: Norm, quantize: Quantize | None
) -> tuple[Tensor, Tensor | None, Tensor]:
    rows, columns = x.shape
    if columns > _WIDEST_ROW:
        return reference.norm(x, gamma, beta, kind, quantize)
    width = triton.next_power_of_2(columns)
    height = max(1, _TILE_ELEMENTS // width)
    y = output(x, x.shape, quantize)
    rstd = x.new_empty(rows, 1, dtype=torch.float32)
    mean = None if kind.rms else torch.empty_like(rstd)
    norm_kernel[triton.cdiv(rows, height), 1](
        x.contiguous(),
        gamma.contiguous(),
        None if beta is None else beta.contiguous(),
        *y,
        mean,
        rstd,
        rows,
        columns,
        kind.eps,
        ZERO_CENTERED=kind.zero_centered_gamma,
        ROWS=height,
        COLUMNS=width,
        num_warps=min(32, height * width // 1024),
        enable_fp_fusion=False,  # the replay, which records no amax, is compiled separately
    )
    return y[0], mean, rstd
