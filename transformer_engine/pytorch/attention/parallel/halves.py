"""Rearranges a shard of a packed batch, so that each of its halves is a packed batch of its own.

The real tokens of every sequence's first chunk go end to end in the first half of the rows, and
those of the second chunks in the second half. A piece is then the same rows as in a dense batch.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..flash import Sequences
from ..packing import Packing, locate
from . import chunks


class Halves(NamedTuple):
    """Describes the arrangement of queries or keys. The defaults leave a dense batch as it is."""

    order: Sequences = Sequences()  # which rearranges this rank's shard, and puts it back
    bounds: Tensor | None = None  # int32 [chunks, sequences + 1], for every rank's halves
    longest: int = 0  # no sequence has more tokens in one half

    @classmethod
    def of(cls, whole: Packing, tokens: int, rank: int, ranks: int) -> "Halves":
        """Returns the arrangement for shards of ``tokens`` tokens. The host reads nothing."""
        starts = whole.edges // ranks
        sizes = starts.diff() // 2
        before = torch.arange(2 * ranks, device=starts.device)[:, None] * sizes
        counts = torch.minimum((whole.bounds.diff() - before).clamp(min=0), sizes)
        bounds = F.pad(counts.cumsum(1, dtype=torch.int32), (1, 0))
        own = torch.stack([bounds[chunk] for chunk in chunks.held_by(rank, ranks)])
        order = _order(own, starts, sizes, tokens)
        return cls(order, bounds, min(whole.longest, tokens // 2))


def _order(bounds: Tensor, starts: Tensor, sizes: Tensor, tokens: int) -> Sequences:
    """Returns where each token goes, and what comes to each place.

    ``bounds`` has a row for each half. ``starts`` and ``sizes`` are where the sequences start in
    the shard, and the lengths of their chunks.
    """
    sequence, offsets = locate(starts, tokens)
    size = sizes[sequence]
    half = (offsets >= size).long()
    places = bounds[half, sequence] + offsets - half * size
    padding = places >= bounds[half, sequence + 1]
    places = (places + half * (tokens // 2)).masked_fill(padding, 0)
    sources = []
    for own, firsts in zip(bounds, (starts[:-1], starts[:-1] + sizes)):
        sequence, offsets = locate(own, tokens // 2)
        sources.append(firsts[sequence] + offsets)
    return Sequences(None, padding, torch.cat(sources).clamp(max=tokens - 1).int(), places.int())
