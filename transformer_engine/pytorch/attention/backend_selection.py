"""Sends each call to the fastest way of computing it whose memory follows the number of tokens.

In order, those are SDPA with no mask, torch's flash kernel, and blocks of queries.
"""

import torch.nn.functional as F
from torch import Tensor

from .._torch import transforms
from ..module.saved import replayable
from . import blockwise, flash, sdpa
from .flash import Sequences
from .padding import Padding
from .pattern import Band
from .scores import AttentionSettings, Terms


def attend_batch(
    q: Tensor, k: Tensor, v: Tensor, terms: Terms, padding: Padding, settings: AttentionSettings
) -> Tensor:
    """Returns the attention's result. All four tensors are ``[batch, length, heads, size]``."""
    queries, keys = q.size(1), k.size(1)
    if q.numel() == 0 or keys == 0:
        return zeros(q, k, v, terms)
    pattern = settings.pattern
    if not padding.exists:
        return _attend_band(q, k, v, terms, pattern.band(queries, keys), settings)
    if suits_flash(q, v, terms, settings, q.size(0)) and (
        padding.is_shared or not pattern.starts_at_first_key
    ):
        rows = Sequences.of_rows(padding.queries, q)
        columns = rows if padding.is_shared else Sequences.of_rows(padding.keys, k)
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        out = flash.attend_sequences(
            q, k, v, terms.sinks, (rows, columns), (queries, keys), settings
        )
        return out.unflatten(0, (-1, queries))
    # A mask gives padding no weight, but zero times NaN is NaN.
    q, k, v = replayable(f"{settings.name}.cleared", _cleared, q, k, v, *padding[:2])
    out = _attend_band(q, k, v, *padding.as_terms(terms, pattern, queries, keys), settings)
    if padding.queries is None:
        return out
    return replayable(f"{settings.name}.unpadded", _without, out, padding.queries)


def suits_flash(
    q: Tensor, v: Tensor, terms: Terms, settings: AttentionSettings, sequences: int
) -> bool:
    return (
        not (terms.change_scores or settings.needs_scores)
        and flash.takes(q, v, settings.dropout)
        and sequences <= flash.MOST_SEQUENCES
        and transforms.runs_functions_plainly()
    )


def _attend_band(
    q: Tensor, k: Tensor, v: Tensor, terms: Terms, band: Band, settings: AttentionSettings
) -> Tensor:
    """Computes attention without the queries that see nothing, and the keys that none sees."""
    if band.queries == band.keys and band.diagonal == 0:  # each query sees its own key
        return _attend_seen(q, k, v, terms, band, settings)
    rows = band.seeing_rows()
    columns, seen = band.seen_by(rows)
    if seen.queries == 0:
        return zeros(q, k, v, terms)
    if seen[:2] == band[:2]:
        return _attend_seen(q, k, v, terms, band, settings)
    out = _attend_seen(
        q[:, rows], k[:, columns], v[:, columns], terms.part(rows, columns), seen, settings
    )
    if seen.queries == band.queries:
        return out
    return F.pad(out, (0, 0, 0, 0, rows.start, band.queries - rows.stop))


def _attend_seen(
    q: Tensor, k: Tensor, v: Tensor, terms: Terms, band: Band, settings: AttentionSettings
) -> Tensor:
    if settings.reports_largest:
        return blockwise.report_largest(q, k, terms, band, settings)
    is_plain = band.needs_no_mask and terms.sinks is None and q.size(3) == v.size(3)
    needs_more = terms.change_scores or settings.softcap or settings.forces_determinism
    if is_plain and q.itemsize == 2 and q.is_cuda and not needs_more:
        return sdpa.attend(q, k, v, None, bool(band.hides_later), settings)
    if suits_flash(q, v, terms, settings, q.size(0)) and flash.takes_band(band):
        return flash.attend_rows(q, k, v, terms.sinks, band, settings)
    return blockwise.attend(q, k, v, terms, band, settings)


def zeros(q: Tensor, k: Tensor, v: Tensor, terms: Terms) -> Tensor:
    """Returns the result for a call in which no query sees a key. Every input gets a gradient."""
    inputs = [x for x in (q, k, v, *terms) if x is not None and x.requires_grad]
    return sum((x[:0].sum().to(q.dtype) for x in inputs), q.new_zeros(*q.shape[:-1], v.size(-1)))


def _cleared(
    q: Tensor, k: Tensor, v: Tensor, queries: Tensor | None, keys: Tensor | None
) -> list[Tensor]:
    pairs = (q, queries), (k, keys), (v, keys)
    return [x if padding is None else _without(x, padding) for x, padding in pairs]


def _without(x: Tensor, padding: Tensor) -> Tensor:
    return x.masked_fill(padding[:, :, None, None], 0)
