"""Computes cross entropy over a vocabulary that may be sharded across ranks.

Both passes work through the logits a block of tokens at a time, so there is never a whole float32
copy of them. Forward keeps the logits and two numbers for each token. Backward rebuilds the
softmax from those.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import cpu_offload
from ._torch import saved_hooks
from ._torch.compiler import never_compiled
from .common_types import ProcessGroup
from .distributed.collectives import all_gather
from .host_reads import require
from .options import check_probability

__all__ = ["parallel_cross_entropy"]

# A block is a 16th of the logits, within these counts of elements: small blocks cost launches.
_BLOCKS = 16
_SMALLEST_BLOCK = 2**18
_LARGEST_BLOCK = 2**24


@never_compiled
def parallel_cross_entropy(
    inp: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: ProcessGroup | None = None,
    ignore_idx: int = -100,
    is_cg_capturable: bool = False,
    *,
    overwrite_input: bool = False,
    return_argmax: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns the cross entropy of the whole vocabulary's softmax, computed in float32 or better.

    Args:
        inp: This rank's logits, ``[batch, tokens, shard]`` or ``[tokens, batch, shard]``. The
            vocabulary is cut into equal shards, in the order of the ranks.
        target: Indices into the whole vocabulary, the same on every rank. It has the first two
            dimensions of ``inp``, or is those flattened.
        label_smoothing: The share of each target that is spread evenly over the vocabulary.
        reduce_loss: Whether to give the mean over the targets that count, and not each loss. With
            no such target it is 0.
        dist_process_group: The ranks that share the vocabulary. None means that it is whole.
        ignore_idx: A target that does not count. Its loss and gradient are 0, whatever its logits.
        is_cg_capturable: Ignored: the host never waits for the device.
        overwrite_input: Lets backward write the gradient over ``inp``, which saves a tensor of
            that size and allows only one backward. It is not done if ``inp`` is not contiguous,
            or under saved-tensor hooks, which would hide the change from other readers of ``inp``.
        return_argmax: Whether to also give the index of each token's first largest logit in the
            whole vocabulary.

    Returns:
        The loss, which is the same on every rank, or the pair of it and the indices.
    """
    _check_arguments(inp, target)
    check_probability("label_smoothing", label_smoothing)
    inp = cpu_offload.materialized(inp)
    group = dist_process_group
    ranks, rank = (1, 0) if group is None else (group.size(), group.rank())
    settings = _Settings(
        group=group if ranks > 1 else None,
        first_class=rank * inp.size(2),
        vocabulary=ranks * inp.size(2),
        smoothing=label_smoothing,
        overwrites=overwrite_input and inp.is_contiguous() and not saved_hooks.active_hooks(),
    )
    target = target.reshape(inp.shape[:2]).long()
    counts = target != ignore_idx
    require(
        ((target >= 0) & (target < settings.vocabulary) | ~counts).all(),
        f"Each target must be from 0 to {settings.vocabulary - 1}, or ignore_idx ({ignore_idx}). "
        "If the vocabulary is sharded, pass its dist_process_group.",
    )
    loss, argmax = _CrossEntropy.apply(inp, target, counts, settings, return_argmax)
    if reduce_loss:
        loss = loss.sum() / counts.sum().clamp(min=1)
    return (loss, argmax) if return_argmax else loss


def _check_arguments(inp: Tensor, target: Tensor) -> None:
    if inp.dim() != 3 or not inp.size(2):
        raise ValueError(f"inp must be [batch, tokens, vocabulary]: got {list(inp.shape)}.")
    if not inp.is_floating_point():
        raise TypeError(f"inp must hold floating-point logits: got {inp.dtype}.")
    if target.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"target must hold int64 or int32 indices: got {target.dtype}.")
    if target.shape not in (inp.shape[:2], (inp.size(0) * inp.size(1),)):
        raise ValueError(
            f"target must be {list(inp.shape[:2])}, with one index for each token of inp: "
            f"got {list(target.shape)}."
        )
    if target.device != inp.device:
        raise ValueError(f"Move target from {target.device} to {inp.device}, where inp is.")


class _Settings(NamedTuple):
    group: ProcessGroup | None
    first_class: int  # of this rank's shard
    vocabulary: int  # the size of all shards together
    smoothing: float
    overwrites: bool


class _CrossEntropy(torch.autograd.Function):
    """Computes the loss of each token that ``counts``. The others' targets may be any number."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        counts: Tensor,
        settings: _Settings,
        finds_argmax: bool,
    ) -> tuple[Tensor, Tensor | None]:
        place, is_here = _place_in_shard(target, logits.size(2), settings)
        picked = torch.where(is_here, logits.gather(2, place), 0.0)
        peak, index, exponentials, gaps = _scan(logits, settings.smoothing > 0)

        # From here on, the first dimension is the rank.
        figures = torch.stack([peak, exponentials, gaps, picked.to(peak.dtype)])
        peaks, exponentials, gaps, picked = _of_each_rank(figures, settings.group).unbind(1)
        peak, winner = peaks.max(0, keepdim=True)
        total = (exponentials * (peaks - peak).exp()).sum(0)
        surprise = peak[0] - picked.sum(0)
        if settings.smoothing:
            mean_gap = (gaps + logits.size(2) * (peak - peaks)).sum(0) / settings.vocabulary
            surprise = (1 - settings.smoothing) * surprise + settings.smoothing * mean_gap

        argmax = None
        if finds_argmax:
            indices = _of_each_rank(index + settings.first_class, settings.group)
            argmax = indices.gather(0, winner)[0].squeeze(2)
            ctx.mark_non_differentiable(argmax)
        ctx.settings = settings
        ctx.is_spent = False
        ctx.save_for_backward(logits, target, counts, peak[0], total)
        return (total.log() + surprise).squeeze(2).where(counts, 0.0), argmax

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "parallel_cross_entropy has no second derivative, so create_graph=True is not "
                "supported. Use torch.nn.functional.cross_entropy where you need one."
            )
        if ctx.is_spent:
            raise RuntimeError(
                "The first backward wrote over the logits. To run another, pass "
                "overwrite_input=False to parallel_cross_entropy."
            )
        settings = ctx.settings
        logits, target, counts, peak, total = ctx.saved_tensors
        ctx.is_spent = settings.overwrites
        # detach() shares the version counter, so another node that saved the logits will raise.
        grad = logits.detach() if settings.overwrites else logits.new_empty(logits.shape)
        place, is_here = _place_in_shard(target, logits.size(2), settings)
        weight = grad_loss.unsqueeze(2)
        of_exponentials = weight / total
        of_target = torch.where(is_here, weight * (settings.smoothing - 1), 0.0)
        of_all = weight * (settings.smoothing / settings.vocabulary)
        for block in _blocks(logits):
            values = (logits[block] - peak[block]).exp_().mul_(of_exponentials[block])
            if settings.smoothing:
                values.sub_(of_all[block])
            grad[block] = values.scatter_add_(2, place[block], of_target[block])
            del values  # before the next block's are allocated
        # Multiplying by zero would not do: the logits of padding need not be finite.
        return grad.masked_fill_(~counts.unsqueeze(2), 0), None, None, None, None


def _place_in_shard(target: Tensor, width: int, settings: _Settings) -> tuple[Tensor, Tensor]:
    """Returns an index that is safe in this rank's logits, and whether it is really the target."""
    offset = target.unsqueeze(2) - settings.first_class
    place = offset.clamp(0, width - 1)
    return place, place == offset


def _scan(logits: Tensor, sums_gaps: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns four figures for each token, of this rank's shard alone, as ``[batch, tokens, 1]``.

    They are the largest logit (the peak), its index, the sum of ``exp(logit - peak)``, and the sum
    of ``peak - logit`` or else zero.
    """
    peak, index = logits.max(2, keepdim=True)
    peak = peak.to(torch.promote_types(peak.dtype, torch.float32))
    shift = peak.masked_fill(peak.isneginf(), 0.0)  # a shard may be all padding
    exponentials = torch.empty_like(peak)
    gaps = torch.zeros_like(peak)
    for block in _blocks(logits):
        values = logits[block] - shift[block]
        if sums_gaps:
            gaps[block] = -values.sum(2, keepdim=True)
        exponentials[block] = values.exp_().sum(2, keepdim=True)
        del values
    return peak, index, exponentials, gaps


def _blocks(logits: Tensor) -> Iterator[tuple[slice, slice]]:
    """Yields blocks of the first two dimensions. To flatten those would copy transposed logits."""
    outer, inner, width = logits.shape
    elements = min(max(logits.numel() // _BLOCKS, _SMALLEST_BLOCK), _LARGEST_BLOCK)
    tokens = max(elements // width, 1)
    outer_step = max(tokens // max(inner, 1), 1)
    for row in range(0, outer, outer_step):
        for column in range(0, inner, tokens):
            yield slice(row, row + outer_step), slice(column, column + tokens)


def _of_each_rank(x: Tensor, group: ProcessGroup | None) -> Tensor:
    """Stacks the ranks' tensors along a new first dimension."""
    return x[None] if group is None else all_gather(x[None], group).wait()
