"""Runs the fused modules as separate steps, which ``memory_budget`` can record and run in tiles.

Each step calls the kernels that its fused module does, so the results have the same bits.
"""

from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ..compute.norm import NormOp
from ..cpu_offload import by_rows
from .function import fused_backward, without_autocast


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with without_autocast(x):
        matrix = weight.to(x.dtype).t()
        return x.mm(matrix) if bias is None else torch.addmm(bias, x, matrix)


def norm(x: Tensor, gamma: Tensor, beta: Tensor | None, kind: kernels.Norm) -> Tensor:
    return by_rows(lambda *tensors: _TiledNorm.apply(*tensors, NormOp(kind)), x, gamma, beta)


def linear_and_activation(
    x: Tensor, weight: Tensor, bias: Tensor | None, kind: kernels.Activation
) -> Tensor:
    """Applies a linear map and then an activation.

    Triton's kernel for the activation sums the bias's gradient too, in an order of its own.
    """
    fused_bias = None
    if bias is not None and bias.requires_grad and kernels.uses_triton(bias):
        bias, fused_bias = bias.detach(), bias
    y = linear(x, weight, bias)
    return by_rows(lambda *tensors: _Activation.apply(*tensors, kind), y, fused_bias)


class _TiledNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor | None, op: NormOp) -> Tensor:
        with without_autocast(x):
            x = x.contiguous()
            y, _, mean, rstd = op.forward(x, gamma, beta)
        ctx.op = op
        ctx.save_for_backward(x, gamma, mean, rstd)
        return y.data

    @fused_backward
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.op.backward(dy, *ctx.saved_tensors), None


class _Activation(torch.autograd.Function):
    """Applies an activation. The bias is in ``x`` already, and is given only for its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, kind: kernels.Activation) -> Tensor:
        ctx.kind = kind
        ctx.save_for_backward(x)
        with without_autocast(x):
            return kernels.activation(x, kind, None)

    @fused_backward
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        bias_grad = ctx.needs_input_grad[1]
        return *kernels.activation_backward(dy.contiguous(), x, ctx.kind, None, bias_grad), None
