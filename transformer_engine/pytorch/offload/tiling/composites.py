"""Functions that do not treat each row alone, written as a part that does and a small rest.

Each takes its function's arguments, after whether the first has yet to be built. It returns
NotImplemented for a case in which it would not give the same bits, which is then run as it is.
"""

import struct
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._torch import dispatch
from .tracing import by_rows

_REDUCTIONS = "mean", "none", "sum"


def _cross_entropy(
    is_lazy_tensor: bool,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    is_current = size_average is None and reduce is None and 0 <= label_smoothing <= 1
    if not (
        is_lazy_tensor and is_current and _has_one_class_a_row(input, target, weight, reduction)
    ):
        return NotImplemented
    if dispatch.is_autocast("cross_entropy_loss", input.device.type):
        input = input if input.dtype == torch.float64 else input.float()
    log_probabilities = input.log_softmax(1, dtype=input.dtype)
    loss = _picked_loss(log_probabilities, target, weight, ignore_index, reduction)
    if not label_smoothing:
        return loss
    is_ignored = target == ignore_index
    weighted = log_probabilities if weight is None else log_probabilities * weight
    smooth = (-weighted.sum(1)).masked_fill(is_ignored, 0.0)
    if reduction != "none":
        smooth = smooth.sum()
    if reduction == "mean":
        counted = ~is_ignored
        smooth = smooth / (counted if weight is None else weight[target[counted]]).sum()
    return (1 - label_smoothing) * loss + smooth * (label_smoothing / input.size(1))


def _nll_loss(
    is_lazy_tensor: bool,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Any:
    is_current = size_average is None and reduce is None
    if not (
        is_lazy_tensor and is_current and _has_one_class_a_row(input, target, weight, reduction)
    ):
        return NotImplemented
    return _picked_loss(input, target, weight, ignore_index, reduction)


def _has_one_class_a_row(
    input: Tensor, target: Tensor, weight: Tensor | None, reduction: str
) -> bool:
    """Class weights of 16 bits would be rounded at another point than in torch's kernel."""
    is_plain = weight is None or (
        weight.shape == input.shape[1:]
        and weight.dtype == input.dtype
        and weight.itemsize > 2
        and not weight.requires_grad
    )
    is_alike = input.dim() == 2 and target.shape == input.shape[:1] and target.dtype == torch.int64
    return is_alike and is_plain and reduction in _REDUCTIONS


def _picked_loss(
    log_probabilities: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
) -> Tensor:
    """Torch's own kernel adds up the rows, each cut down to the one column that counts."""
    is_ignored = target == ignore_index
    classes = target.masked_fill(is_ignored, 0)[:, None]
    picked = log_probabilities.gather(1, classes).flatten()[:, None]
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
    is_lazy_tensor: bool,
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Any:
    """The mask is drawn whole, at once and by the usual kernel, so it is the usual mask."""
    if not training or p == 0:
        return input
    if inplace or not (is_lazy_tensor and 0 < p < 1 and input.is_contiguous()):
        return NotImplemented
    like = {"size": input.shape, "dtype": input.dtype, "device": input.device}
    if input.is_cpu:
        noise = torch.empty(**like).bernoulli_(1 - p).bool()  # type: ignore[call-overload]
        return by_rows(lambda x, mask: x * mask.to(x.dtype).div_(1 - p), input, noise)
    scale = 1 / (1 - p)
    if _as_float32(1 / _as_float32(1 - p)) != _as_float32(scale):  # forward's, and backward's
        return NotImplemented
    mask = torch.native_dropout(torch.zeros(**like), p, True)[1]  # type: ignore[call-overload]
    return by_rows(lambda x, mask: _MaskedScale.apply(x, mask, scale), input, mask)


def _as_float32(number: float) -> float:
    return struct.unpack("f", struct.pack("f", number))[0]


class _MaskedScale(torch.autograd.Function):
    """What dropout does on a GPU, in both directions, once it has its mask."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, scale: float) -> Tensor:
        ctx.mask, ctx.scale = mask, scale
        return torch.ops.aten.native_dropout_backward(x, mask, scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _MaskedScale.apply(gradient, ctx.mask, ctx.scale), None, None


FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    F.cross_entropy: _cross_entropy,
    F.nll_loss: _nll_loss,
    F.dropout: _dropout,
}
