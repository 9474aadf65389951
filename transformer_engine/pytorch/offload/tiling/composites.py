"""Functions that do not treat each row alone, written as a part that does and a small rest.

Each takes whether its input is still lazy, and then the arguments of torch's function. It returns
NotImplemented for a case in which it would not give the same bits, which is then run as it is.
"""

import functools
import struct
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._torch import dispatch
from .tracing import by_rows


def _loss(
    takes_logits: bool,
    is_lazy: bool,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """Returns ``F.cross_entropy`` if ``takes_logits``, and otherwise ``F.nll_loss``."""
    is_current = size_average is None and reduce is None and reduction in ("mean", "none", "sum")
    if not (is_lazy and is_current and 0 <= label_smoothing <= 1):
        return NotImplemented
    if input.dim() != 2 or target.shape != input.shape[:1] or target.dtype != torch.int64:
        return NotImplemented
    if weight is not None:
        is_alike = weight.shape == input.shape[1:] and weight.dtype == input.dtype
        # Class weights of 16 bits would be rounded at another point than in torch's kernel.
        if not is_alike or weight.itemsize <= 2 or weight.requires_grad:
            return NotImplemented
    if not takes_logits:
        return _picked_loss(input, target, weight, ignore_index, reduction)
    if dispatch.is_autocast("cross_entropy_loss", input.device.type):
        input = input if input.dtype == torch.float64 else input.float()
    log_probs = input.log_softmax(1, dtype=input.dtype)
    loss = _picked_loss(log_probs, target, weight, ignore_index, reduction)
    if not label_smoothing:
        return loss
    is_ignored = target == ignore_index
    weighted = log_probs if weight is None else log_probs * weight
    smooth = (-weighted.sum(1)).masked_fill(is_ignored, 0.0)
    if reduction != "none":
        smooth = smooth.sum()
    if reduction == "mean":
        counted = ~is_ignored
        smooth = smooth / (counted if weight is None else weight[target[counted]]).sum()
    return (1 - label_smoothing) * loss + smooth * (label_smoothing / input.size(1))


def _picked_loss(
    log_probs: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, reduction: str
) -> Tensor:
    """Returns ``F.nll_loss`` from torch's own kernel, given only each row's target column."""
    is_ignored = target == ignore_index
    classes = target.masked_fill(is_ignored, 0)[:, None]
    picked = log_probs.gather(1, classes).flatten()[:, None]
    columns = -is_ignored.long()

    def add_up(rows: Tensor, how: str) -> Tensor:
        return F.nll_loss(rows, columns, ignore_index=-1, reduction=how)

    if weight is None:
        return add_up(picked, reduction)
    weights = weight[classes]
    if reduction != "mean":
        return add_up(picked * weights, reduction)
    return add_up(picked * weights, "sum") / -add_up(weights, "sum")


def _dropout(
    is_lazy: bool, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    """Returns ``F.dropout``. The usual kernel draws the whole mask now, so it is the same."""
    if not training or p == 0:
        return input
    if inplace or not (is_lazy and 0 < p < 1 and input.is_contiguous()):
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


FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    F.cross_entropy: functools.partial(_loss, True),
    F.nll_loss: functools.partial(_loss, False),
    F.dropout: _dropout,
}
