"""Losses, written as a part that treats each row alone and a small rest.

Each takes the arguments of torch's function. It returns NotImplemented for a case in which it would
not give the same bits, which is then run as it is.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._torch import dispatch
from . import totals
from .lazy import is_lazy
from .tracing import by_rows

_COPIES_IN_A_KERNEL = 4  # of its input, that a loss takes whole: its operands, terms and gradient


def _loss(
    takes_logits: bool,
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
    if not (is_current and 0 <= label_smoothing <= 1 and input.dim() == 2):
        return NotImplemented
    if takes_logits and target.shape == input.shape and any(map(totals.is_large, (input, target))):
        is_valid = target.is_floating_point() and ignore_index < 0
        if is_valid and (weight is None or weight.shape == input.shape[1:]):
            return _soft_loss(input, target, weight, reduction, label_smoothing)
    if not is_lazy(input) or target.shape != input.shape[:1] or target.dtype != torch.int64:
        return NotImplemented
    if weight is not None:
        is_alike = weight.shape == input.shape[1:] and weight.dtype == input.dtype
        # Class weights of 16 bits would be rounded at another point than in torch's kernel.
        if not is_alike or weight.itemsize <= 2 or weight.requires_grad:
            return NotImplemented
    if not takes_logits:
        return _picked_loss(input, target, weight, ignore_index, reduction)
    if dispatch.is_autocast("cross_entropy_loss", input.device.type):
        input = _as_autocast(input)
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


def _soft_loss(
    logits: Tensor, target: Tensor, weight: Tensor | None, reduction: str, smoothing: float
) -> Any:
    """Returns ``F.cross_entropy`` with a probability for each class, by torch's own operators."""
    if dispatch.is_autocast("cross_entropy_loss", logits.device.type):
        logits, target = _as_autocast(logits), _as_autocast(target)
        weight = None if weight is None else _as_autocast(weight)
    log_probs, target = logits.log_softmax(1, dtype=logits.dtype), _lazy_like(logits, target)
    if smoothing:
        target = target * (1 - smoothing) + smoothing / logits.size(1)
    terms = log_probs * target if weight is None else log_probs * target * weight
    if reduction == "none":
        return -terms.sum(1)
    return -terms.sum() if reduction == "sum" else -terms.sum() / len(logits)


def _as_autocast(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _lazy_like(lazy: Tensor, target: Tensor) -> Tensor:
    """Returns a constant target as a lazy tensor, so that what is made of it alone is lazy too."""
    if is_lazy(target) or target.requires_grad or not is_lazy(lazy):
        return target
    return by_rows(lambda _, rows: rows.clone(), lazy.detach(), target)


def _elementwise_loss(
    terms_of: Callable[..., Any],
    function: Callable[..., Tensor],
    input: Tensor,
    target: Tensor,
    *,
    reduction: str = "mean",
    **options: Any,
) -> Any:
    """Returns a loss that has a term for each element. Torch passes its options by name."""
    is_plain = all(options.get(name) is None for name in _UNUSUAL_OPTIONS)
    if not (is_plain and any(map(totals.is_large, (input, target)))):
        return NotImplemented
    if input.shape != target.shape or input.device != target.device:
        return NotImplemented
    # This checks the arguments, gives torch's warnings, and shows what autocast does.
    sample = function(input.new_zeros(1), target.new_zeros(1), reduction=reduction, **options)
    unreduced = functools.partial(function, reduction="none", **options)
    return terms_of(unreduced, input, target, reduction, sample.dtype)


def _of_operators(
    unreduced: Callable[..., Tensor], input: Tensor, target: Tensor, reduction: str, _: torch.dtype
) -> Any:
    """Takes a loss that torch itself makes of elementwise operators, and a sum or a mean."""
    lazy_target = _lazy_like(input, target)
    if reduction == "none" and not (lazy_target is not target and is_lazy(lazy_target)):
        return NotImplemented  # so it is traced
    return _reduced(unreduced(input, lazy_target), reduction)


def _of_a_kernel(
    unreduced: Callable[..., Tensor],
    input: Tensor,
    target: Tensor,
    reduction: str,
    dtype: torch.dtype,
) -> Any:
    """Takes a loss whose kernel for the gradient divides by the count at a point of its own."""
    lazy = input if is_lazy(input) else target
    if reduction == "mean":
        if totals.may_be_built(lazy, _COPIES_IN_A_KERNEL * lazy.numel() * dtype.itemsize):
            return NotImplemented
        totals.record_inexact(lazy)
    return _reduced(_in_pairs(unreduced, input.to(dtype), target.to(dtype)), reduction)


def _of_squares(
    unreduced: Callable[..., Tensor],
    input: Tensor,
    target: Tensor,
    reduction: str,
    dtype: torch.dtype,
) -> Any:
    """Takes ``F.mse_loss``, whose gradient keeps its bits even for a mean."""
    scale = 2 / input.numel() if reduction == "mean" else 2
    terms = _in_pairs(lambda x, y: _Squares.apply(x, y, scale), input.to(dtype), target.to(dtype))
    if reduction == "mean":
        return totals.total(Tensor.mean, terms, is_divided_already=True)
    return _reduced(terms, reduction)


class _Squares(torch.autograd.Function):
    """Gives squared errors, with their gradient as torch's kernel works it out for ``scale``."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, target: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(input, target)
        ctx.scale = scale
        return F.mse_loss(input, target, reduction="none")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, y = ctx.saved_tensors
        scale = x.new_full((), ctx.scale)
        of_x = (x - y).mul_(scale).mul_(gradient) if ctx.needs_input_grad[0] else None
        of_y = (y - x).mul_(scale).mul_(gradient) if ctx.needs_input_grad[1] else None
        return of_x, of_y, None


def _in_pairs(function: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    return by_rows(function, x, y) if is_lazy(x) else by_rows(lambda y, x: function(x, y), y, x)


def _reduced(terms: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return terms
    if reduction == "batchmean":
        return terms.sum() / len(terms)
    return terms.sum() if reduction == "sum" else terms.mean()


_UNUSUAL_OPTIONS = "size_average", "reduce", "weight", "pos_weight"
_ELEMENTWISE: dict[Callable[..., Any], Callable[..., Any]] = {
    F.kl_div: _of_operators,
    F.l1_loss: _of_operators,
    F.mse_loss: _of_squares,
    F.smooth_l1_loss: _of_a_kernel,
    F.huber_loss: _of_a_kernel,
    F.binary_cross_entropy_with_logits: _of_a_kernel,
}
FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    F.cross_entropy: functools.partial(_loss, True),
    F.nll_loss: functools.partial(_loss, False),
    **{loss: functools.partial(_elementwise_loss, how, loss) for loss, how in _ELEMENTWISE.items()},
}
