"""Applies rotary position embeddings, forward and backward, straight from a strided input."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import Launcher, grid, power_of_two_from
from .tiles import load


@triton.jit
def rope_kernel(
    x: tl.tensor,
    angles: tl.tensor,
    out: tl.tensor,
    inner: tl.tensor,
    heads: tl.tensor,
    width: tl.tensor,
    turned: tl.tensor,
    x_outer_stride: tl.tensor,
    x_inner_stride: tl.tensor,
    x_head_stride: tl.tensor,
    angle_outer_stride: tl.tensor,
    angle_inner_stride: tl.tensor,
    INTERLEAVED: tl.constexpr,
    BACKWARD: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Rotates one token in each program, so that its heads share the sines and cosines."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64) * HEADS + tl.arange(0, HEADS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    if INTERLEAVED:
        leads = column % 2 == 0
        partner = tl.where(leads, column + 1, column - 1)
    else:
        leads = column < turned // 2
        partner = tl.where(leads, column + turned // 2, column - turned // 2)
    turns, inside = column < turned, (head < heads) & (column < width)

    angles += token // inner * angle_outer_stride + token % inner * angle_inner_stride
    cos = tl.cos(load(angles + column, turns))
    if BACKWARD:
        sin = -tl.sin(load(angles + partner, turns))
    else:
        sin = tl.sin(load(angles + column, turns))

    start = x + token // inner * x_outer_stride + token % inner * x_inner_stride
    own = load(start + head * x_head_stride + column, inside)
    other = load(start + head * x_head_stride + partner, inside & turns)
    result = own * cos + tl.where(leads, -other, other) * sin
    at = (token * heads + head) * width + column
    tl.store(out + at, result.to(out.dtype.element_ty), mask=inside)


_rope = Launcher(rope_kernel)


def rope(x: Tensor, angles: Tensor, interleaved: bool, backward: bool) -> Tensor:
    outer, inner, heads, width = x.shape
    x = x if x.stride(-1) == 1 else x.contiguous()
    angles = angles.contiguous().expand(outer, inner, 1, -1)
    out = x.new_empty(x.shape)
    tile = min(32, power_of_two_from(heads)), power_of_two_from(width)
    sizes = inner, heads, width, angles.size(-1)
    strides = *x.stride()[:3], *angles.stride()[:2]
    _rope(
        grid(outer * inner, heads, (1, tile[0])),
        (x, angles, out),
        (*sizes, *strides, interleaved, backward, *tile),
    )
    return out
