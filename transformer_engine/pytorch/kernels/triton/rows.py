"""Holds kernels that move whole rows of a matrix, as the permutations of tokens do."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Launcher, grid, power_of_two_from
from .tiles import load, tile_of

_TILE = 8, 256


@triton.jit
def gather_kernel(
    x: tl.tensor,
    index: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = tile_of(rows, columns, ROWS, COLUMNS)
    source = tl.load(index + row, mask=row < rows, other=-1).to(tl.int64)
    value = tl.load(x + source * columns + column, mask=inside & (source >= 0), other=0.0)
    if weights is not None:
        value = value.to(tl.float32) * load(weights + row, row < rows)
    tl.store(out + row * columns + column, value.to(out.dtype.element_ty), mask=inside)


@triton.jit
def sum_kernel(
    x: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    choices: tl.tensor,
    x_rows: tl.tensor,
    CHOICES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums each token's rows. Each turn takes the least place left, so empty ones cost no turns."""
    row, column, inside = tile_of(rows, columns, ROWS, COLUMNS)
    choice = tl.arange(0, CHOICES)[None, :]
    left = tl.load(places + row * choices + choice, (row < rows) & (choice < choices), other=-1)
    left = tl.where(left < 0, x_rows, left)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    while tl.min(left) < x_rows:
        least = tl.min(left, 1, keep_dims=True)
        is_there = least < x_rows
        value = load(x + least.to(tl.int64) * columns + column, inside & is_there)
        if weights is not None:
            value *= load(weights + least, is_there)
        total += value
        left = tl.where(left == least, x_rows, left)
    tl.store(out + row * columns + column, total.to(out.dtype.element_ty), mask=inside)


@triton.jit
def dots_kernel(
    x: tl.tensor,
    index: tl.tensor,
    other: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, _ = tile_of(rows, columns, ROWS, COLUMNS)
    source = tl.load(index + row, mask=row < rows, other=-1).to(tl.int64)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    while tl.min(column) < columns:
        inside = (source >= 0) & (column < columns)
        own = load(x + source * columns + column, inside)
        total += own * load(other + row * columns + column, inside)
        column += COLUMNS
    tl.store(out + row, tl.sum(total, 1, keep_dims=True), mask=row < rows)


_gather = Launcher(gather_kernel)
_sum = Launcher(sum_kernel)
_dots = Launcher(dots_kernel)


def gather_rows(x: Tensor, index: Tensor, weights: Tensor | None) -> Tensor:
    shape = len(index), x.size(1)
    out = x.new_empty(shape)
    _gather(grid(*shape, _TILE), (x, index, weights, out), (*shape, *_TILE))
    return out


def sum_rows(x: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    shape, choices = (len(places), x.size(1)), places.size(1)
    out = x.new_empty(shape)
    numbers = *shape, choices, len(x), power_of_two_from(choices), *_TILE
    _sum(grid(*shape, _TILE), (x, places, weights, out), numbers)
    return out


def row_dots(x: Tensor, index: Tensor, other: Tensor) -> Tensor:
    out = x.new_empty(len(index), dtype=torch.float32)
    _dots(grid(len(index), 1, _TILE), (x, index, other, out), (*other.shape, *_TILE))
    return out
