"""Selects the backend for a packed batch.

It goes to flash attention, or is taken apart into dense batches for ``backend_selection``.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..uploads import upload
from . import backend_selection, flash, sdpa
from .flash import Sequences
from .packing import Packing
from .padding import Padding, beyond
from .scores import AttentionSettings, Terms

# A call for each of many short sequences would cost more than padding them to a like length does.
_SHORT, _MANY = 256, 8


def attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    terms: Terms,
    rows: Packing,
    columns: Packing,
    settings: AttentionSettings,
) -> Tensor:
    """Returns the attention's result. All four tensors are ``[tokens, heads, size]``."""
    if q.numel() == 0 or k.numel() == 0:
        return backend_selection.zeros(q, k, v, terms)
    inputs = q, k, v
    if not (rows.is_readable and columns.is_readable):  # so all are padded to the longest
        sides = (_Rows(*each.on_device(), each.longest) for each in (rows, columns))
        index, out = _attend_gathered(inputs, terms, slice(None), *sides, settings=settings)
        return out.new_zeros(len(q), *out.shape[1:]).index_add(0, index, out)
    if backend_selection.suits_flash(q, v, terms, settings, rows.count):
        is_aligned = rows is columns or not settings.pattern.starts_at_first_key
        if is_aligned or list(map(len, rows.spans)) == list(map(len, columns.spans)):
            first = Sequences.of_packing(rows)
            sequences = first, first if rows is columns else Sequences.of_packing(columns)
            longest = min(rows.longest, len(q)), min(columns.longest, len(k))
            return flash.attend_sequences(q, k, v, terms.sinks, sequences, longest, settings)
    with sdpa.without_cudnn(q):
        return _attend_apart(inputs, terms, rows.spans, columns.spans, settings)


def _attend_apart(
    inputs: tuple[Tensor, Tensor, Tensor],
    terms: Terms,
    rows: list[range],
    columns: list[range],
    settings: AttentionSettings,
) -> Tensor:
    runs = list(_runs(rows, columns))
    if sum(run.is_short for run in runs) < _MANY:
        return _attend_runs(inputs, terms, runs, settings)
    alike = defaultdict(list)
    for index, spans in enumerate(zip(rows, columns)):
        if (longest := max(map(len, spans))) <= _SHORT:
            alike[longest.bit_length(), index // flash.MOST_SEQUENCES].append(index)
    found = []
    for chosen in alike.values():
        sides = (_Rows.of([each[i] for i in chosen], inputs[0]) for each in (rows, columns))
        batch = upload(torch.tensor(chosen, device="cpu"), inputs[0])
        found.append(_attend_gathered(inputs, terms, batch, *sides, settings=settings))
    out = _attend_runs(inputs, terms, [run for run in runs if not run.is_short], settings)
    indices, results = zip(*found)
    return out.index_add(0, torch.cat(indices), torch.cat(results))


class _Run(NamedTuple):
    """Describes neighbouring sequences of equal lengths with no gaps.

    They make a batch with no padding.
    """

    batch: slice
    queries: range
    keys: range
    is_short: bool


def _runs(rows: list[range], columns: list[range]) -> Iterator[_Run]:
    def likeness(index: int) -> tuple[int, ...]:
        spans = rows[index], columns[index]
        starts = (span.start - index * len(span) for span in spans)
        return *map(len, spans), *starts, index // flash.MOST_SEQUENCES

    for (queries, keys, *_), group in itertools.groupby(range(len(rows)), likeness):
        indices = list(group)
        first, last = indices[0], indices[-1]
        spans = [range(side[first].start, side[last].stop) for side in (rows, columns)]
        yield _Run(slice(first, last + 1), spans[0], spans[1], max(queries, keys) <= _SHORT)


def _split(x: Tensor, spans: list[range]) -> tuple[Tensor, ...]:
    """Splits ``x`` into a gap, a span, a gap and so on.

    Unlike a slice for each span, a split has one gradient for all.
    """
    edges = [0, *(edge for span in spans for edge in (span.start, span.stop)), len(x)]
    return x.split([end - start for start, end in itertools.pairwise(edges)])


def _attend_runs(
    inputs: tuple[Tensor, Tensor, Tensor],
    terms: Terms,
    runs: list[_Run],
    settings: AttentionSettings,
) -> Tensor:
    """Computes attention on each run as a batch. The tokens that are in no run get zeros."""
    q, k, v = inputs
    queries = _split(q, [run.queries for run in runs])
    keys, values = (_split(x, [run.keys for run in runs])[1::2] for x in (k, v))
    pieces = [q.new_zeros(len(queries[0]), q.size(1), v.size(2))]
    for run, gap, *own in zip(runs, queries[2::2], queries[1::2], keys, values):
        count = run.batch.stop - run.batch.start
        a, b, c = (x.unflatten(0, (count, len(x) // count)) for x in own)
        part = terms.part(slice(a.size(1)), slice(b.size(1)), run.batch)
        pieces.append(
            backend_selection.attend_batch(a, b, c, part, Padding(), settings).flatten(0, 1)
        )
        pieces.append(q.new_zeros(len(gap), q.size(1), v.size(2)))
    filled = [piece for index, piece in enumerate(pieces) if index % 2 or len(piece)]
    return filled[0] if len(filled) == 1 else torch.cat(filled)


class _Rows(NamedTuple):
    """Describes sequences that are to be the rows of a padded batch."""

    starts: Tensor
    lengths: Tensor
    longest: int

    @classmethod
    def of(cls, spans: list[range], like: Tensor) -> "_Rows":
        table = torch.tensor([(span.start, len(span)) for span in spans], device="cpu")
        starts, lengths = upload(table, like).unbind(1)
        return cls(starts, lengths, max(map(len, spans)))

    def tokens_among(self, tokens: int) -> Tensor:
        """Returns the token for each place of the padded batch. Any token will do for padding."""
        places = torch.arange(self.longest, device=self.starts.device)
        return (self.starts[:, None] + places).clamp(max=tokens - 1).flatten()


def _attend_gathered(
    inputs: tuple[Tensor, Tensor, Tensor],
    terms: Terms,
    batch: Tensor | slice,
    *sides: _Rows,
    settings: AttentionSettings,
) -> tuple[Tensor, Tensor]:
    """Returns tokens, and what to add to each one's result. Padding adds zero."""
    rows, columns = sides
    indices = [side.tokens_among(x.size(0)) for side, x in zip(sides, inputs)]
    q, k, v = (
        x.index_select(0, index).unflatten(0, (side.starts.size(0), side.longest))
        for x, index, side in zip(inputs, (*indices, indices[1]), (rows, columns, columns))
    )
    padding = Padding(beyond(rows.lengths, rows.longest), beyond(columns.lengths, columns.longest))
    part = terms.part(slice(rows.longest), slice(columns.longest), batch)
    return indices[0], backend_selection.attend_batch(q, k, v, part, padding, settings).flatten(
        0, 1
    )
