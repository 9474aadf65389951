"""Holds what the kernels share: tiles of a matrix, and the store that may cast to FP8."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..types import Quantize
from .fp8 import raise_amax, rounded


def output(like: Tensor, shape: tuple[int, ...], quantize: Quantize | None) -> tuple[Any, ...]:
    """Returns a new result, its scale and its amax: the three pointers that ``store`` takes."""
    if quantize is None:
        return like.new_empty(shape), None, None
    return like.new_empty(shape, dtype=quantize.dtype), quantize.scale, quantize.amax


@triton.jit
def tile_of(
    rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Returns this program's row and column indices, in 64 bits, and which are in bounds."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < columns)


@triton.jit
def load(pointer: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def store(
    out: tl.tensor,
    scale: tl.tensor,
    amax: tl.tensor,
    at: tl.tensor,
    value: tl.tensor,
    inside: tl.tensor,
    BY_PTX: tl.constexpr,
) -> None:
    """Stores ``value``, in FP8 if there is a scale."""
    if scale is not None:
        value = value.to(tl.float32)
        if amax is not None:
            raise_amax(amax, tl.where(inside, value, 0.0))
        value = rounded(value * tl.load(scale), out.dtype.element_ty, BY_PTX)
    tl.store(out + at, value, mask=inside)
