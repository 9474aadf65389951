"""Holds the autograd Functions that move tokens to their places and back. See Note [Places].

Each one's backward is the other's forward. Neither adds with atomics, so the bits never vary.
"""

from typing import Any

import torch
from torch import Tensor

from .. import kernels
from .function import fused_backward, fused_forward
from .saved import may_offload, recomputable, restore, save


class Permute(torch.autograd.Function):
    """Copies each token to its places. ``slots`` are those of the result's rows."""

    @fused_forward
    def forward(ctx: Any, x: Tensor, places: Tensor, slots: Tensor, scope: str) -> Tensor:
        tokens = _tokens_of(slots, places)
        y = kernels.gather_rows(x, tokens)
        save(
            ctx,
            scope,
            x=may_offload(x, saved=False),
            tokens=may_offload(tokens, saved=False),
            places=may_offload(places),
            y=recomputable(y, kernels.gather_rows, "x", "tokens", saved=False),
        )
        return y

    @fused_backward
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return kernels.sum_rows(dy, restore(ctx)("places")), None, None, None


class PermuteProbabilities(torch.autograd.Function):
    """Takes each slot's probability to its place."""

    @fused_forward
    def forward(ctx: Any, x: Tensor, places: Tensor, slots: Tensor, scope: str) -> Tensor:
        ctx.shape = x.shape
        save(ctx, scope, x=may_offload(x, saved=False), places=may_offload(places))
        return _picked(x, slots)

    @fused_backward
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _picked(dy, restore(ctx)("places")).view(ctx.shape), None, None, None


class Unpermute(torch.autograd.Function):
    """Sums each token's rows, times their slots' probabilities if those are given."""

    @fused_forward
    def forward(ctx: Any, x: Tensor, places: Tensor, probs: Tensor | None, scope: str) -> Tensor:
        ctx.rows = len(x)
        weights = None if probs is None else _picked(probs, kernels.inverse_of(places, len(x)))
        save(
            ctx,
            scope,
            x=may_offload(x, saved=probs is not None and probs.requires_grad),
            places=may_offload(places),
            weights=may_offload(weights),
        )
        return kernels.sum_rows(x, places, weights)

    @fused_backward
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        take = restore(ctx)
        places, weights = take("places"), take("weights")
        tokens = _tokens_of(kernels.inverse_of(places, ctx.rows), places)
        dx = dprobs = None
        if ctx.needs_input_grad[2]:
            dprobs = _picked(kernels.row_dots(dy, tokens, take("x")), places).to(weights.dtype)
        if ctx.needs_input_grad[0]:
            dx = kernels.gather_rows(dy, tokens, weights)
        return dx, None, dprobs, None


def _tokens_of(slots: Tensor, places: Tensor) -> Tensor:
    return slots // max(1, places.size(1))  # which leaves -1 as it is


def _picked(values: Tensor, index: Tensor) -> Tensor:
    """Returns elements of the flattened ``values``, and zeros where the index is outside them."""
    if not values.numel():
        return values.new_zeros(index.shape)
    inside = index.clamp(0, values.numel() - 1)
    return values.reshape(-1)[inside].where(inside == index, 0)
