"""Fuses the activations with the cast and, in backward, the bias gradient and their own replay."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..types import Activation, Quantize
from .fp8 import rounds_by_ptx
from .launch import Launcher, grid
from .tiles import load, output, store, tile_of

_TILE = 32, 128
# With four, a thread takes up to 218 registers, and few warps are left to hide the loads. It is
# one number for all variants, since it sets the order in which a bias's gradient is summed.
_BACKWARD_WARPS = 8


@triton.jit
def _value_and_slope(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "relu":
        value, slope = tl.where(x < 0, 0.0, x), tl.where(x > 0, 1.0, 0.0)
    elif FUNCTION == "srelu":
        positive = tl.where(x < 0, 0.0, x)
        value, slope = positive * positive, 2 * positive
    else:  # each of the rest is x * sigmoid(u)
        if FUNCTION == "gelu":
            u = 1.5957691216057308 * x * (1 + 0.044715 * x * x)
            x_du = 1.5957691216057308 * x * (1 + 0.134145 * x * x)
        elif FUNCTION == "qgelu":
            u = 1.702 * x
            x_du = u
        else:
            u = x
            x_du = x
        gate = tl.sigmoid(u)
        value, slope = x * gate, gate + x_du * gate * (1 - gate)
    return value, slope


@triton.jit(do_not_specialize_on_alignment=["scale", "amax"])
def forward_kernel(
    x: tl.tensor,
    y: tl.tensor,
    scale: tl.tensor,
    amax: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    BY_PTX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = tile_of(rows, columns, ROWS, COLUMNS)
    at = row * columns * (2 if GATED else 1) + column
    value, _ = _value_and_slope(load(x + at, inside), FUNCTION)
    if GATED:
        value = value * load(x + at + columns, inside)
    store(y, scale, amax, row * columns + column, value.to(x.dtype.element_ty), inside, BY_PTX)


@triton.jit
def _add_rows(
    sums: tl.tensor, grad: tl.tensor, width: tl.tensor, first: tl.tensor, columns: tl.tensor
) -> None:
    """Writes this tile's own partial sums, because atomic adds would not repeat bit for bit."""
    column = tl.program_id(1) * grad.shape[1] + tl.arange(0, grad.shape[1])
    at = tl.program_id(0).to(tl.int64) * width + first + column
    tl.store(sums + at, tl.sum(grad.to(tl.float32), 0), mask=column < columns)


@triton.jit(do_not_specialize_on_alignment=["dx_scale", "dx_amax", "y_scale"])
def backward_kernel(
    dy: tl.tensor,
    x: tl.tensor,
    dx: tl.tensor,
    dx_scale: tl.tensor,
    dx_amax: tl.tensor,
    sums: tl.tensor,
    y: tl.tensor,
    y_scale: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    BY_PTX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = tile_of(rows, columns, ROWS, COLUMNS)
    width = columns * (2 if GATED else 1)
    at = row * width + column
    grad = load(dy + row * columns + column, inside)
    value, slope = _value_and_slope(load(x + at, inside), FUNCTION)
    if GATED:
        up = load(x + at + columns, inside)
        dup = (grad * value).to(x.dtype.element_ty)
        store(dx, dx_scale, dx_amax, at + columns, dup, inside, BY_PTX)
        if sums is not None:
            _add_rows(sums, dup, width, columns, columns)
        grad, value = grad * up, value * up
    dgate = (grad * slope).to(x.dtype.element_ty)
    store(dx, dx_scale, dx_amax, at, dgate, inside, BY_PTX)
    if sums is not None:
        _add_rows(sums, dgate, width, 0, columns)
    if y is not None:
        store(
            y, y_scale, None, row * columns + column, value.to(x.dtype.element_ty), inside, BY_PTX
        )


_forward = Launcher(forward_kernel)
_backward = Launcher(backward_kernel)


def activation(x: Tensor, kind: Activation, quantize: Quantize | None) -> Tensor:
    rows, width = x.shape
    shape = rows, width // 2 if kind.gated else width
    y = output(x, shape, quantize)
    _forward(
        grid(*shape, _TILE),
        (x.contiguous(), *y),
        (*shape, *kind, rounds_by_ptx(x.get_device()), *_TILE),
    )
    return y[0]


def activation_backward(
    dy: Tensor,
    x: Tensor,
    kind: Activation,
    quantize: Quantize | None,
    bias_grad: bool,
    replay: tuple[Tensor | None, ...] = (None, None),
) -> tuple[Tensor, Tensor | None]:
    rows, columns = dy.shape
    programs = grid(rows, columns, _TILE)
    dx = output(x, x.shape, quantize)
    sums = x.new_empty(programs[0], x.size(1), dtype=torch.float32) if bias_grad else None
    pointers = dy.contiguous(), x.contiguous(), *dx, sums, *replay
    values = rows, columns, *kind, rounds_by_ptx(x.get_device()), *_TILE
    _backward(programs, pointers, values, _BACKWARD_WARPS)
    return dx[0], None if sums is None else sums.sum(0).to(x.dtype)


def activation_backward_and_replay(
    dy: Tensor,
    x: Tensor,
    kind: Activation,
    quantize: Quantize | None,
    bias_grad: bool,
    replay_quantize: Quantize | None,
) -> tuple[Tensor, Tensor | None, Tensor]:
    y, scale, _ = output(x, dy.shape, replay_quantize)
    return *activation_backward(dy, x, kind, quantize, bias_grad, (y, scale)), y
