"""Works out what a rank computes and sends in ring attention. It knows nothing of tensors.

A *piece* is the attention of one chunk of queries on one chunk of keys (see Note [Chunks]), less
the queries that see none of them and the keys that none sees. A *hop* is one exchange of keys.

All ranks skip the same hops, because a shard's two halves lie in opposite orders, though in some a
rank only sends or only receives. Backward would deadlock otherwise: it starts each hop's gradients
after the next hop's keys, and NCCL runs a rank's transfers strictly in turn.
"""

import functools
import itertools
from typing import NamedTuple

from ..pattern import UNLIMITED, Band, Pattern
from . import chunks


class RingPiece(NamedTuple):
    """Describes one kernel's work.

    Its slices are of the shards, and its diagonal ends at its last key.
    """

    query_chunk: int
    key_chunk: int
    rows: slice
    columns: slice
    left: int  # of the window
    right: int

    @property
    def name(self) -> tuple[int, int]:
        return self.query_chunk, self.key_chunk


class RingHop(NamedTuple):
    """Describes one exchange with two other ranks, and the pieces on the keys that come in."""

    source: int
    wanted: slice | None  # of the source's shard
    target: int
    given: slice | None  # of this rank's
    pieces: list[RingPiece]  # their columns count from the first key that is wanted


class Schedule(NamedTuple):
    own: list[RingPiece]  # on this rank's keys
    hops: list[RingHop]


@functools.lru_cache(maxsize=64)
def for_rank(pattern: Pattern, queries: int, keys: int, rank: int, ranks: int) -> Schedule:
    """Returns a rank's schedule, for shards of ``queries`` and ``keys`` tokens.

    In hop ``i`` each rank sends to the one ``i`` places on.
    """
    between = functools.partial(_pieces, pattern.band(queries * ranks, keys * ranks), ranks)
    hops = []
    for distance in range(1, ranks):
        source = (rank - distance) % ranks
        target = (rank + distance) % ranks
        pieces = between(rank, source)
        wanted = _keys_of(pieces)
        given = _keys_of(between(target, rank))
        if wanted is not None:
            pieces = [
                each._replace(columns=_shifted(each.columns, -wanted.start)) for each in pieces
            ]
        if wanted is not None or given is not None:
            hops.append(RingHop(source, wanted, target, given, pieces))
    return Schedule(between(rank, rank), hops)


def _pieces(whole: Band, ranks: int, query_rank: int, key_rank: int) -> list[RingPiece]:
    """Returns the pieces of one rank's queries on another's keys."""
    queries = whole.queries // (2 * ranks)
    keys = whole.keys // (2 * ranks)
    halves = (enumerate(chunks.held_by(rank, ranks)) for rank in (query_rank, key_rank))
    pieces = []
    for (query_half, query_chunk), (key_half, key_chunk) in itertools.product(*halves):
        band = whole.part(query_chunk * queries, queries, key_chunk * keys, keys)
        rows = band.seeing_rows()
        columns, seen = band.seen_by(rows)
        if seen.queries:
            spans = _shifted(rows, query_half * queries), _shifted(columns, key_half * keys)
            pieces.append(RingPiece(query_chunk, key_chunk, *spans, *seen.window_at_end))
    return pieces


def _keys_of(pieces: list[RingPiece]) -> slice | None:
    """Returns the shortest run of a shard that has all the keys of these pieces."""
    if not pieces:
        return None
    return slice(min(x.columns.start for x in pieces), max(x.columns.stop for x in pieces))


def _shifted(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def has_window(pattern: Pattern) -> bool:
    """Returns whether the pattern is anything but unmasked or causal."""
    return pattern.left != UNLIMITED or pattern.right not in (UNLIMITED, 0)
