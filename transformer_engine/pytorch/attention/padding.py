"""Describes padded batches: one sequence to a row, with masks or lengths for the real tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import host_reads
from ..uploads import upload
from .packing import Given
from .pattern import UNLIMITED, Band, Pattern
from .scores import Terms


class Padding(NamedTuple):
    """Marks the padding of the queries and of the keys with True.

    Each mask is ``[batch, length]``. If they are known to agree, they are one tensor.
    """

    queries: Tensor | None = None
    keys: Tensor | None = None
    counts_by_row: bool = True  # a token's place in its row is its position, as with right padding

    @property
    def exists(self) -> bool:
        return self.queries is not None or self.keys is not None

    @property
    def is_shared(self) -> bool:
        return self.queries is self.keys

    def joined(self, other: "Padding") -> "Padding":
        """Returns the padding that either this or ``other`` marks."""
        queries = either(self.queries, other.queries)
        is_shared = self.is_shared and other.is_shared
        keys = queries if is_shared else either(self.keys, other.keys)
        return Padding(queries, keys, self.counts_by_row and other.counts_by_row)

    def as_terms(
        self, terms: Terms, pattern: Pattern, queries: int, keys: int
    ) -> tuple[Terms, Band]:
        """Returns the terms and the band that express the padding to a kernel that takes a mask.

        The band holds all that any sequence's pattern does.
        """
        terms = terms._replace(key_padding=None if self.keys is None else self.keys[:, None, None])
        has_own_diagonal = pattern.bottom_right and not self.is_shared
        keeps_order = self.is_shared and pattern.right == 0  # so later in the row is later
        if terms.slopes is None and not pattern.is_banded:
            return terms, pattern.band(queries, keys)
        if self.counts_by_row and not has_own_diagonal:
            return terms, pattern.band(queries, keys)
        if keeps_order and terms.slopes is None and pattern.left == UNLIMITED:
            return terms, pattern.band(queries, keys)
        known = self.keys if self.queries is None else self.queries
        assert known is not None
        rows = _counts(self.queries, queries, known.device)
        columns = _counts(self.keys, keys, known.device)
        if has_own_diagonal:
            rows = rows + (columns[:, -1:] - rows[:, -1:])
        terms = terms._replace(
            query_places=rows[:, None, :, None], key_places=columns[:, None, None]
        )
        return terms, Band(queries, keys, -queries, 0 if keeps_order else keys, 0)


def _counts(padding: Tensor | None, length: int, device: torch.device) -> Tensor:
    """Returns how many real tokens each row has up to each place."""
    if padding is None:
        return torch.arange(1, length + 1, device=device, dtype=torch.int32)[None]
    return (~padding).cumsum(1, dtype=torch.int32)


def either(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first | second


def beyond(lengths: Tensor, longest: int) -> Tensor:
    return torch.arange(longest, device=lengths.device) >= lengths[:, None]


def past_lengths(given: Given, x: Tensor, totals: Tensor | int | None = None) -> Tensor | None:
    """Returns the padding of ``x``, ``[batch, length, ...]``, by a caller's ``cu_seqlens``.

    With a cache, a length may instead be the sequence's total after this step.
    """
    if given.bounds is None:
        return None
    batch, length = x.shape[:2]
    name = f"cu_seqlens_{given.side}"
    advice = "In 'bshd' and 'sbhd' each row is one sequence. To pack several, use qkv_format='thd'."
    if len(given.bounds) != batch + 1:
        raise ValueError(
            f"{name} describes {len(given.bounds) - 1} sequences, for a batch of {batch}. {advice}"
        )
    lengths = given.bounds.diff()
    if totals is not None:
        lengths = upload(lengths, x)
        lengths = lengths.masked_fill((lengths == totals) & (lengths > length), length)
    host_reads.require(
        (lengths == lengths.clamp(0, length)).all(),
        f"{name} must rise in steps of at most the rows' length, {length}. {advice}",
    )
    if given.starts is not None:
        steps = given.starts.diff() if given.bounds.is_cpu else upload(given.starts, x).diff()
        host_reads.require(
            (steps == length).all() | (steps == upload(given.bounds, steps).diff()).all(),
            f"{name}_padded must equal {name}, or rise in steps of the rows' length, {length}. "
            f"{advice}",
        )
    return beyond(upload(lengths, x), length)


def check_longest(given: Given, padding: Tensor | None, length: int) -> None:
    """Refuses a sequence longer than ``max_seqlen``, which is a promise and shortens nothing."""
    if given.longest is None or given.longest >= length:
        return
    message = (
        f"max_seqlen_{given.side} is {given.longest}, but a sequence is longer. To shorten "
        f"sequences, give cu_seqlens_{given.side} or a padding mask."
    )
    if padding is None:
        raise ValueError(message)
    host_reads.require((padding.sum(1) >= length - given.longest).all(), message)
