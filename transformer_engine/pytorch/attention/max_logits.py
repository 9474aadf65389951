"""Finds each head's largest score, which no fused kernel reports.

Note [Largest scores]
A second pass takes the call the way that attention goes without a fused kernel, so it treats
padding, packing and context parallelism alike. Its blocks give a *report* in place of each query's
result: the largest score, and a 1. So the zeros that a query gets if it sees no key say just that.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .parallel.groups import Groups
from .scores import AttentionSettings, Terms


@torch.no_grad()
def by_head(
    attend: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    terms: Terms,
    settings: AttentionSettings,
    groups: Groups | None,
) -> Tensor:
    """Returns ``[heads]``, over all context-parallel ranks. It is minus infinity for no scores."""
    settings = settings._replace(dropout=0.0, reports_largest=True)
    like_reports = k.new_zeros(*k.shape[:-1], 2)
    reports = attend(
        q.detach(), k.detach(), like_reports, terms._replace(sinks=None), settings=settings
    )
    scores, is_real = reports.flatten(0, -3).unbind(-1)
    scores = scores.masked_fill(is_real == 0, -math.inf)
    largest = scores.amax(0) if len(scores) else scores.new_full(scores.shape[1:], -math.inf)
    return largest if groups is None else groups.largest(largest)
