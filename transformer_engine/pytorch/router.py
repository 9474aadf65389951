"""Chooses each token's experts from a router's logits, and scores how evenly they are loaded.

These are ordinary torch operators, in float32 at least. They never make the host wait.
"""

from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from .options import check_choice, divide
from .uploads import upload

__all__ = [
    "RoutingMapFormat",
    "fused_compute_score_for_moe_aux_loss",
    "fused_moe_aux_loss",
    "fused_topk_with_score_function",
]

_SCORE_FUNCTIONS = "softmax", "sigmoid", "sqrtsoftplus"
_SMALLEST_SUM = 1e-20  # Megatron adds this to a sum of scores before it divides


class RoutingMapFormat(IntEnum):
    """Says how a routing map is stored: a bool for each expert, or a bit, lowest first."""

    BYTEMAP = 0
    BITMAP_U8 = 1


def fused_topk_with_score_function(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: Tensor | None,
    routing_map_format: RoutingMapFormat | str | int = RoutingMapFormat.BYTEMAP,
    topk_indices: Tensor | None = None,
    qb_histogram: Tensor | None = None,
    qb_bin_bounds: Tensor | None = None,
    qb_histogram_mode: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Routes each token to its ``topk`` best experts.

    Args:
        logits: ``[..., experts]``.
        topk: How many experts each token goes to.
        use_pre_softmax: Whether a softmax is over all experts, and not just the chosen ones.
        num_groups: Cuts the experts into this many equal runs, for ``group_topk``.
        group_topk: Limits a token to so many groups: those whose ``topk // group_topk`` best
            scores have the largest sums.
        scaling_factor: Multiplies the probabilities.
        score_function: ``"softmax"``, ``"sigmoid"`` or ``"sqrtsoftplus"``. With the last two, the
            chosen scores are divided by their sum if there are several.
        expert_bias: ``[experts]``, added to those two kinds of score only to choose among them.
        routing_map_format: A :class:`RoutingMapFormat`, or its name in lower case.
        topk_indices: ``[..., topk]`` of integers. It is filled with the experts' numbers, and
            returned in place of the map.
        qb_histogram: For quantile balancing, int32 counts of ``[experts, bins]``. Each token adds
            one for each expert, at the bias that would tie it with the best one left out.
        qb_bin_bounds: The lowest and the highest bias that the bins cover, as a tensor.
        qb_histogram_mode: A speed hint.

    Returns:
        The probabilities, shaped and typed like ``logits`` and zero for experts that are not
        chosen, and the routing map.
    """
    x = _checked_logits(logits, topk, score_function)
    map_format = _checked_format(routing_map_format)
    is_softmax = score_function == "softmax"
    scores = x if is_softmax and not use_pre_softmax else _scores(x, score_function)
    ranking = scores.detach()
    if expert_bias is not None:
        if is_softmax or expert_bias.shape != x.shape[-1:]:
            raise ValueError(
                f"expert_bias must be [{x.size(-1)}], and goes with 'sigmoid' or 'sqrtsoftplus': "
                f"got {list(expert_bias.shape)} with {score_function!r}."
            )
        ranking = ranking + expert_bias.detach().to(x.dtype)
    is_grouped = group_topk is not None and group_topk > 0
    if group_topk is not None and is_grouped:
        ranking = _in_best_groups(ranking, topk, num_groups or 0, group_topk)

    if qb_histogram is None and qb_bin_bounds is None:
        chosen = ranking.topk(topk).indices
    elif score_function != "sigmoid" or expert_bias is None or is_grouped or topk == x.size(-1):
        raise ValueError(
            "Quantile balancing takes score_function='sigmoid', an expert_bias, no groups, and a "
            "topk that leaves an expert out."
        )
    else:
        best, chosen = ranking.topk(topk + 1)
        chosen = chosen[..., :topk]
        _count_in_bins(best[..., topk:] - scores.detach(), qb_histogram, qb_bin_bounds)

    probs = scores.gather(-1, chosen)
    if is_softmax and not use_pre_softmax:
        probs = probs.softmax(-1)
    elif not is_softmax and topk > 1:
        probs = _normalised(probs)
    if scaling_factor:
        probs = probs * scaling_factor
    spread = logits.new_zeros(logits.shape).scatter(-1, chosen, probs.to(logits.dtype))
    if topk_indices is None:
        return spread, _routing_map(chosen, x.shape, map_format)
    return spread, _filled(topk_indices, chosen, x.size(-1))


def fused_compute_score_for_moe_aux_loss(
    logits: Tensor,
    topk: int,
    score_function: str,
    routing_map_format: RoutingMapFormat | str | int = RoutingMapFormat.BYTEMAP,
) -> tuple[Tensor, Tensor]:
    """Returns the routing map with no bias or groups, and scores that add up to 1 for each token.

    The scores are in float32 at least. The arguments are :func:`fused_topk_with_score_function`'s.
    """
    x = _checked_logits(logits, topk, score_function)
    map_format = _checked_format(routing_map_format)
    scores = _scores(x, score_function)
    scores = scores if score_function == "softmax" else _normalised(scores)
    return _routing_map(scores.detach().topk(topk).indices, x.shape, map_format), scores


def fused_moe_aux_loss(
    probs: Tensor,
    tokens_per_expert: Tensor,
    total_num_tokens: int | Tensor,
    num_experts: int,
    topk: int,
    coeff: float,
    deterministic: bool = False,
) -> Tensor:
    """Returns the Switch Transformer's load-balancing loss, as a scalar of the dtype of ``probs``.

    Args:
        probs: This rank's scores, ``[tokens, columns]``. There is a column for each expert, or for
            each expert of each sequence.
        tokens_per_expert: ``[columns]``, how many tokens went to each.
        total_num_tokens: How many tokens were counted there. With none, the loss is 0.
        num_experts: The number of experts.
        topk: How many of them each token goes to.
        coeff: Multiplies the loss.
        deterministic: Makes no difference, since the sums always have a fixed order.
    """
    if probs.dim() != 2 or tokens_per_expert.shape != probs.shape[1:]:
        raise ValueError(
            "probs must be [tokens, experts], and tokens_per_expert [experts]: got "
            f"{list(probs.shape)} and {list(tokens_per_expert.shape)}."
        )
    dtype = torch.promote_types(probs.dtype, torch.float32)
    tokens: int | Tensor
    if isinstance(total_num_tokens, Tensor):
        tokens = upload(total_num_tokens, probs).reshape(()).to(dtype).clamp(min=1)
    else:
        tokens = max(total_num_tokens, 1)
    counts = upload(tokens_per_expert.detach(), probs).to(dtype)
    load = (probs.sum(0, dtype=dtype) * counts).sum()
    return (load * (num_experts * coeff / (topk * tokens * tokens))).to(probs.dtype)


def _checked_logits(logits: Tensor, topk: int, score_function: str) -> Tensor:
    check_choice("score_function", score_function, _SCORE_FUNCTIONS)
    if not logits.dim() or not logits.is_floating_point():
        raise ValueError(
            f"logits must be floating-point [..., experts]: got {logits.dtype} of "
            f"{list(logits.shape)}."
        )
    if not 1 <= topk <= logits.size(-1):
        raise ValueError(f"topk must be from 1 to the {logits.size(-1)} experts: got {topk}.")
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _checked_format(given: RoutingMapFormat | str | int) -> RoutingMapFormat:
    formats = {key: each for each in RoutingMapFormat for key in (each.name.lower(), each.value)}
    check_choice("routing_map_format", given, formats)
    return formats[given]


def _scores(x: Tensor, score_function: str) -> Tensor:
    if score_function == "softmax":
        return x.softmax(-1)
    if score_function == "sigmoid":
        return x.sigmoid()
    # A masked logit's softplus is 0, where the root's slope is infinite and would give NaN.
    soft = F.softplus(x)
    is_zero = soft == 0
    return soft.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)


def _normalised(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + _SMALLEST_SUM)


def _in_best_groups(ranking: Tensor, topk: int, groups: int, group_topk: int) -> Tensor:
    """Returns ``ranking`` with minus infinity for the experts outside each token's best groups."""
    size = divide("the number of experts", ranking.size(-1), "num_groups", groups)
    if group_topk > min(groups, topk) or group_topk * size < topk:
        raise ValueError(
            f"group_topk ({group_topk}) must be at most num_groups ({groups}) and topk ({topk}), "
            f"and that many groups of {size} must hold topk experts."
        )
    grouped = ranking.unflatten(-1, (groups, size))
    merits = grouped.topk(topk // group_topk).values.sum(-1)
    best = merits.topk(group_topk, sorted=False).indices
    is_kept = _routing_map(best, merits.shape, RoutingMapFormat.BYTEMAP)
    return grouped.where(is_kept[..., None], -torch.inf).flatten(-2)


def _routing_map(chosen: Tensor, shape: torch.Size, map_format: RoutingMapFormat) -> Tensor:
    if map_format is RoutingMapFormat.BYTEMAP:
        return chosen.new_zeros(shape, dtype=torch.bool).scatter(-1, chosen, True)
    # A token's experts are distinct, so adding their bits sets them.
    words = chosen.new_zeros(*shape[:-1], (shape[-1] + 7) // 8)
    return words.scatter_add(-1, chosen // 8, 2 ** (chosen % 8)).to(torch.uint8)


def _filled(indices: Tensor, chosen: Tensor, experts: int) -> Tensor:
    is_integer = indices.dtype in (torch.int16, torch.int32, torch.int64)
    if not is_integer or torch.iinfo(indices.dtype).max < experts - 1:
        raise TypeError(f"topk_indices of {indices.dtype} cannot number {experts} experts.")
    if indices.shape != chosen.shape or indices.device != chosen.device:
        raise ValueError(
            f"topk_indices must be {list(chosen.shape)} on {chosen.device}: got "
            f"{list(indices.shape)} on {indices.device}."
        )
    return indices.copy_(chosen)


def _count_in_bins(biases: Tensor, histogram: Tensor | None, bounds: Tensor | None) -> None:
    """Adds ``[..., experts]`` of biases to the histogram. Its outer bins take what lies beyond."""
    experts = biases.size(-1)
    if histogram is None or bounds is None or bounds.shape != (2,):
        raise ValueError("Give qb_histogram together with qb_bin_bounds, a tensor of two values.")
    if histogram.dim() != 2 or len(histogram) != experts or histogram.dtype != torch.int32:
        raise ValueError(
            f"qb_histogram must be int32 [{experts}, bins]: got {histogram.dtype} of "
            f"{list(histogram.shape)}."
        )
    bins, (lowest, highest) = histogram.size(1), bounds.unbind()
    places = ((biases - lowest) * (bins / (highest - lowest))).floor().clamp(0, bins - 1)
    index = places.nan_to_num().long().reshape(-1, experts).t()
    histogram.scatter_add_(1, index, histogram.new_ones(index.shape))
