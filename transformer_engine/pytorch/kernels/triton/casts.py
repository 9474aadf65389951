"""Casts to FP8, with a given scale or one that fits, and computes the amax or transpose alone."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..types import Fitted, Quantize
from .fp8 import fitting_scale, raise_amax, reciprocal, rounded, rounds_by_ptx
from .launch import Launcher, grid
from .tiles import load, tile_of

_TILE = 64, 64  # square, so that both layouts are written in long runs


@triton.jit
def amax_kernel(
    x: tl.tensor,
    amax: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = tile_of(rows, columns, ROWS, COLUMNS)
    raise_amax(amax, load(x + row * columns + column, inside))


@triton.jit(do_not_specialize_on_alignment=["scale", "amax"])
def cast_kernel(
    x: tl.tensor,
    out: tl.tensor,
    transposed: tl.tensor,
    scale: tl.tensor,
    amax: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    BY_PTX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes ``out``, ``transposed`` or both."""
    row, column, inside = tile_of(rows, columns, ROWS, COLUMNS)
    values = load(x + row * columns + column, inside)
    if amax is not None:
        raise_amax(amax, values)
    values = values * tl.load(scale)
    if out is not None:
        data = rounded(values, out.dtype.element_ty, BY_PTX)
        tl.store(out + row * columns + column, data, mask=inside)
    else:
        data = rounded(values, transposed.dtype.element_ty, BY_PTX)
    if transposed is not None:
        tl.store(transposed + column * rows + row, data, mask=inside)


@triton.jit
def cast_to_fit_kernel(
    x: tl.tensor,
    out: tl.tensor,
    transposed: tl.tensor,
    amax: tl.tensor,
    scale: tl.tensor,
    scale_inv: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    POWER_OF_TWO: tl.constexpr,
    BY_PTX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Casts with the scale that fits ``amax``.

    Every program works the scale out, and the first one writes it down.
    """
    row, column, inside = tile_of(rows, columns, ROWS, COLUMNS)
    values = load(x + row * columns + column, inside)
    factor = fitting_scale(tl.load(amax), out.dtype.element_ty, POWER_OF_TWO)
    data = rounded(values * factor, out.dtype.element_ty, BY_PTX)
    tl.store(out + row * columns + column, data, mask=inside)
    if transposed is not None:
        tl.store(transposed + column * rows + row, data, mask=inside)
    if (tl.program_id(0) == 0) & (tl.program_id(1) == 0):
        tl.store(scale, factor)
        tl.store(scale_inv, reciprocal(factor))


@triton.jit
def transpose_kernel(
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = tile_of(rows, columns, ROWS, COLUMNS)
    values = tl.load(x + row * columns + column, mask=inside)
    tl.store(out + column * rows + row, values, mask=inside)


_amax = Launcher(amax_kernel)
_cast = Launcher(cast_kernel)
_cast_to_fit = Launcher(cast_to_fit_kernel)
_transpose = Launcher(transpose_kernel)


def amax(x: Tensor) -> Tensor:
    result = x.new_zeros((), dtype=torch.float32)
    rows, columns = x.shape
    _amax(grid(rows, columns, _TILE), (x.contiguous(), result), (rows, columns, *_TILE))
    return result


def cast(x: Tensor, quantize: Quantize, transposed: bool) -> tuple[Tensor, Tensor | None]:
    out, flipped = _results(x, quantize.dtype, transposed)
    _cast_into(out, flipped, x, quantize)
    return out, flipped


def cast_transposed(x: Tensor, quantize: Quantize) -> Tensor:
    rows, columns = x.shape
    flipped = x.new_empty(columns, rows, dtype=quantize.dtype)
    _cast_into(None, flipped, x, quantize)
    return flipped


def _cast_into(out: Tensor | None, flipped: Tensor | None, x: Tensor, quantize: Quantize) -> None:
    rows, columns = x.shape
    _cast(
        grid(rows, columns, _TILE),
        (x.contiguous(), out, flipped, quantize.scale, quantize.amax),
        (rows, columns, rounds_by_ptx(x.get_device()), *_TILE),
    )


def cast_to_fit(
    x: Tensor, amax: Tensor, dtype: torch.dtype, power_of_two: bool, transposed: bool
) -> Fitted:
    rows, columns = x.shape
    out, flipped = _results(x, dtype, transposed)
    scale, scale_inv = torch.empty_like(amax), torch.empty_like(amax)
    _cast_to_fit(
        grid(rows, columns, _TILE),
        (x.contiguous(), out, flipped, amax, scale, scale_inv),
        (rows, columns, power_of_two, rounds_by_ptx(x.get_device()), *_TILE),
    )
    return Fitted(out, scale_inv, scale, flipped)


def _results(x: Tensor, dtype: torch.dtype, transposed: bool) -> tuple[Tensor, Tensor | None]:
    rows, columns = x.shape
    out = x.new_empty(rows, columns, dtype=dtype)
    return out, out.new_empty(columns, rows) if transposed else None


def transpose(data: Tensor) -> Tensor:
    rows, columns = data.shape
    source = data.view(torch.uint8).contiguous()
    out = source.new_empty(columns, rows)
    _transpose(grid(rows, columns, _TILE), (source, out), (rows, columns, *_TILE))
    return out.view(data.dtype)
