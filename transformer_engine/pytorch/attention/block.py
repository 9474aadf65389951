"""Computes attention on one rectangle of scores, with the mask or the scores built in full."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..module.function import without_autocast
from ..module.saved import replayable
from . import sdpa
from .pattern import UNLIMITED, Band, Pattern
from .scores import AttentionSettings, Terms


def attend(
    q: Tensor, k: Tensor, v: Tensor, terms: Terms, band: Band, settings: AttentionSettings
) -> Tensor:
    """Returns the attention's result. All four tensors are ``[batch, length, heads, size]``."""
    if settings.softcap or terms.sinks is not None:
        with without_autocast(q):
            return _by_formula(q, k, v, terms, band, settings)
    if band.needs_no_mask and not terms.change_scores:
        return sdpa.attend(q, k, v, None, bool(band.hides_later), settings)
    bias = terms.bias
    if bias is not None:
        bias = (bias * settings.scale if settings.is_bias_pre_scale else bias).to(q.dtype)
    mask, zeroed = _mask(terms._replace(bias=bias), band, settings.pattern, q)
    out = sdpa.attend(q, k, v, mask, False, settings)
    return out if zeroed is None else replayable(f"{settings.name}.masked", _zeroed, out, zeroed)


def report_largest(
    q: Tensor, k: Tensor, terms: Terms, band: Band, settings: AttentionSettings
) -> Tensor:
    """Returns each query's report, as ``[batch, length, heads, 2]``: see Note [Largest scores]."""
    with without_autocast(q):
        scores, zeroed = _scores(q, k, terms, band, settings)
    reports = F.pad(scores.amax(-1, keepdim=True).transpose(1, 2), (0, 1), value=1)
    return reports if zeroed is None else _zeroed(reports, zeroed)


def _scores(
    q: Tensor, k: Tensor, terms: Terms, band: Band, settings: AttentionSettings
) -> tuple[Tensor, Tensor | None]:
    """Returns the masked scores in the dtype of ``q``, and the queries that see no key."""
    batch, queries, heads, size = q.shape
    # The heads that share keys are stacked, so that the keys need no copies.
    stacked = (q * settings.scale).transpose(1, 2).reshape(batch, k.size(2), -1, size)
    scores = (stacked @ k.to(q.dtype).permute(0, 2, 3, 1)).view(batch, heads, queries, -1)
    bias = None if terms.bias is None else terms.bias.to(q.dtype)
    if bias is not None and settings.is_bias_pre_scale:
        scores, bias = scores + bias * settings.scale, None
    if settings.softcap:
        scores = (scores / settings.softcap).tanh() * settings.softcap
    mask, zeroed = _mask(terms._replace(bias=bias), band, settings.pattern, q)
    return scores if mask is None else scores + mask, zeroed


def _by_formula(
    q: Tensor, k: Tensor, v: Tensor, terms: Terms, band: Band, settings: AttentionSettings
) -> Tensor:
    """Computes attention with plain operators, in float32, as a fused kernel keeps its scores."""
    dtype = torch.promote_types(q.dtype, torch.float32)
    batch, queries, heads, _ = q.shape
    groups = k.size(2)
    scores, zeroed = _scores(q.to(dtype), k, terms, band, settings)
    sinks = scores.new_full((), -math.inf) if terms.sinks is None else terms.sinks.to(dtype)
    top = torch.maximum(scores.amax(-1, keepdim=True), sinks).detach()
    top = top.masked_fill(top == -math.inf, 0)  # a bias may hide every key
    weights = (scores - top).exp()
    total = weights.sum(-1, keepdim=True) + (sinks - top).exp()
    weights = F.dropout(weights, settings.dropout).view(batch, groups, -1, band.keys)
    out = (weights @ v.to(dtype).transpose(1, 2)).view(batch, heads, queries, -1)
    out = (out / total.masked_fill(total == 0, 1)).transpose(1, 2).to(q.dtype)
    return out if zeroed is None else _zeroed(out, zeroed)


def _mask(
    terms: Terms, band: Band, pattern: Pattern, like: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """Returns what to add to the scores, and the queries that see no key."""
    hidden = [each for each in (terms.excluded, terms.key_padding) if each is not None]
    added = [] if terms.bias is None else [terms.bias]
    if terms.query_places is not None and terms.key_places is not None:
        distances = terms.key_places - terms.query_places
        hidden += [distances < -pattern.left] if pattern.left != UNLIMITED else []
        hidden += [distances > pattern.right] if pattern.right != UNLIMITED else []
        added += [] if terms.slopes is None else [_alibi(distances, terms.slopes, like)]
    elif band.hides_earlier or band.hides_later or terms.slopes is not None:
        # These are the same along each diagonal, so they are worked out once for each.
        offsets = torch.arange(1 - band.queries, band.keys, device=like.device).view(1, 1, 1, -1)
        outside = (offsets < band.low) | (offsets > band.high)
        line = like.new_zeros(())
        if terms.slopes is not None:
            line = _alibi(offsets - band.diagonal, terms.slopes, like)
        if not hidden:
            added.append(_spread(torch.where(outside, -math.inf, line), band))
        else:
            hidden.append(_spread(outside, band))
            added += [] if terms.slopes is None else [_spread(line, band)]
    total = functools.reduce(torch.add, added) if added else None
    if not hidden:
        return total, None
    # Some kernels give NaN for a query that sees no key, so it sees them all and is zeroed after.
    excluded = functools.reduce(torch.logical_or, hidden)
    blind = excluded.all(-1, keepdim=True)
    mask = torch.where(excluded & ~blind, -math.inf, like.new_zeros(()) if total is None else total)
    return mask, blind


def _alibi(distances: Tensor, slopes: Tensor, like: Tensor) -> Tensor:
    """Returns ALiBi's bias, clamped because float16 would overflow far from the diagonal."""
    return (distances.abs() * -slopes).clamp(min=torch.finfo(like.dtype).min).to(like.dtype)


def _spread(line: Tensor, band: Band) -> Tensor:
    """Expands one value for each diagonal into one for each score."""
    rows = torch.arange(band.queries - 1, -1, -1, device=line.device)
    return line[:, :, 0].unfold(2, band.keys, 1).index_select(2, rows)


def _zeroed(out: Tensor, queries: Tensor) -> Tensor:
    return out.masked_fill(queries.transpose(1, 2), 0)
