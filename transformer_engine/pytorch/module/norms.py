"""Implements the two norms as modules of their own."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import cpu_offload, kernels
from .._torch.compiler import never_compiled
from ..common_types import DeviceLike
from ..compute.norm import NormOp
from ..tensor import QuantizedTensor
from . import tiled
from .base import TransformerEngineBaseModule
from .function import autocast_dtype, fused_backward, fused_forward
from .normed import norm_gradients
from .saved import may_offload, recomputable, restore, save, weight


class _FusedNorm(torch.autograd.Function):
    @fused_forward
    def forward(
        ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor | None, norm: NormOp, scope: str
    ) -> Tensor:
        ctx.op = norm
        y, _, mean, rstd = norm.forward(x, gamma, beta)
        save(
            ctx,
            scope,
            x=may_offload(x),
            mean=may_offload(mean),
            rstd=may_offload(rstd),
            gamma=weight(gamma),
            beta=weight(beta, saved=False),
            y=recomputable(y, norm.replay(y), "x", "gamma", "beta", saved=False),
        )
        return y.data

    @fused_backward
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return *norm_gradients(ctx.op, dy, None, restore(ctx)), None, None


class _NormModule(TransformerEngineBaseModule):
    weight: Tensor
    bias: Tensor
    _is_rms: bool

    def __init__(
        self,
        normalized_shape: int | Sequence[int] | None = None,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        device: DeviceLike = None,
        *,
        hidden_size: int | None = None,
        dtype: torch.dtype | None = None,
        name: str | None = None,
        sm_margin: int | Mapping[str, int] = 0,
    ) -> None:
        super().__init__(name=name)
        shape = hidden_size if normalized_shape is None else normalized_shape
        if shape is None or None not in (normalized_shape, hidden_size):
            raise TypeError("Give normalized_shape, or its older name hidden_size, but not both.")
        self.normalized_shape = (shape,) if isinstance(shape, int) else tuple(shape)
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        self.sequence_parallel = bool(sequence_parallel)  # a norm is not told its tp_size
        where = params_dtype or dtype, device
        self._add_norm(
            "", self.normalized_shape, where, rms=self._is_rms, centered=zero_centered_gamma
        )

    @never_compiled
    def forward(self, inp: Tensor) -> Tensor:
        """Normalises the last dimensions. The result has autocast's dtype, or else the weight's."""
        if inp.shape[-len(self.normalized_shape) :] != self.normalized_shape:
            raise ValueError(
                f"{self._scope} takes a shape that ends in {self.normalized_shape}: got "
                f"{tuple(inp.shape)}."
            )
        inp = inp.dequantize() if isinstance(inp, QuantizedTensor) else inp
        dtype = autocast_dtype(inp) or self.weight.dtype
        x = inp.reshape(-1, math.prod(self.normalized_shape)).to(dtype).contiguous()
        beta = None if self._is_rms else self.bias.flatten().to(dtype)
        gamma = self.weight.flatten().to(dtype)
        kind = kernels.Norm(self._is_rms, self.eps, self.zero_centered_gamma)
        if cpu_offload.is_recorded(x):
            return tiled.norm(x, gamma, beta, kind).view(inp.shape)
        return _FusedNorm.apply(x, gamma, beta, NormOp(kind), self._scope).view(inp.shape)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class LayerNorm(_NormModule):
    """Computes ``(x - mean) / sqrt(variance + eps) * weight + bias``.

    Args:
        normalized_shape: The last dimension or dimensions. ``hidden_size`` means the same.
        eps: Added to the variance.
        sequence_parallel: Tags the parameters, so that Megatron sums their gradients over ranks.
        params_dtype: The parameters' dtype. ``dtype`` means the same.
        zero_centered_gamma: Whether to multiply by ``1 + weight``, with the weight starting at 0.
        device: Where to put the parameters: by default the GPU if there is one.
        name: What offloading reports call this module.
        sm_margin: A speed hint.
    """

    _is_rms = False


class RMSNorm(_NormModule):
    """Computes ``x / sqrt(mean(x**2) + eps) * weight``. The arguments are :class:`LayerNorm`'s."""

    _is_rms = True
