"""Dropout of a lazy tensor, as a mask that is drawn at once and a product that is recorded."""

import struct
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .lazy import is_lazy, is_recorded
from .tracing import by_rows


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """Returns ``F.dropout``. The usual kernel draws the whole mask now, so it is the same."""
    if is_recorded(input) and (not training or p == 0):
        return input
    if inplace or not (is_lazy(input) and 0 < p < 1 and input.is_contiguous()):
        return NotImplemented
    like = {"size": input.shape, "dtype": input.dtype, "device": input.device}
    if input.is_cpu:
        noise = torch.empty(**like).bernoulli_(1 - p).bool()  # type: ignore[call-overload]
        return by_rows(lambda x, mask: x * mask.to(x.dtype).div_(1 - p), input, noise)
    scale = 1 / (1 - p)
    if _as_float32(1 / _as_float32(1 - p)) != _as_float32(scale):  # the two kernels' scales
        return NotImplemented
    mask = torch.native_dropout(torch.zeros(**like), p, True)[1]  # type: ignore[call-overload]
    return by_rows(lambda x, mask: _MaskedScale.apply(x, mask, scale), input, mask)


def _as_float32(number: float) -> float:
    return struct.unpack("f", struct.pack("f", number))[0]


class _MaskedScale(torch.autograd.Function):
    """Applies a dropout mask as the GPU's kernels do, in forward and in backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, scale: float) -> Tensor:
        ctx.mask, ctx.scale = mask, scale
        return torch.ops.aten.native_dropout_backward(x, mask, scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _MaskedScale.apply(gradient, ctx.mask, ctx.scale), None, None


FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {F.dropout: _dropout}
