"""Says which tokens of a sequence each rank holds.

Note [Chunks]
With ``n`` ranks, each sequence is cut into ``2n`` equal *chunks*. Rank ``r`` holds chunk ``r`` and
then chunk ``2n - 1 - r``, which evens out the work of causal attention. Those are the two *halves*
of its *shard*. A *whole* tensor or length is that of all ranks together, in the sequence's order.

A packed batch is cut sequence by sequence, padding included. Its *edges* are where the padded
sequences start in the whole batch, and where the last one ends. Any tokens after that are padding.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import host_reads
from ..packing import locate


def held_by(rank: int, ranks: int) -> tuple[int, int]:
    """Returns the numbers of a rank's two chunks."""
    return rank, 2 * ranks - 1 - rank


def positions(offsets: Tensor, lengths: Tensor | int, rank: Tensor | int, ranks: int) -> Tensor:
    """Returns where tokens lie in their whole sequences, given their ``offsets`` in shards.

    ``lengths`` are those of the shards.
    """
    size = lengths // 2
    return offsets + torch.where(offsets < size, rank, 2 * ranks - 2 - rank) * size


def places(tokens: int, ranks: int, edges: Tensor | None, device: torch.device) -> Tensor:
    """Returns where each token lies in the whole, for all ranks' shards, end to end.

    Each shard has ``tokens`` tokens.
    """
    rank = torch.arange(ranks, device=device)[:, None]
    if edges is None:
        return positions(torch.arange(tokens, device=device), tokens, rank, ranks).flatten()
    own = F.pad(edges // ranks, (0, 1), value=tokens)  # the padding at the end is cut like the rest
    sequence, offsets = locate(own, tokens)
    return (own[sequence] * ranks + positions(offsets, own.diff()[sequence], rank, ranks)).flatten()


def check_shard(name: str, tokens: int, ranks: int) -> None:
    if tokens % 2:
        raise ValueError(
            f"Under context parallelism a rank holds two equal chunks, but {name} has {tokens} "
            f"tokens. Pad the whole sequence to a multiple of 2 * cp_size ({2 * ranks})."
        )


def check_edges(name: str, edges: Tensor, tokens: int, ranks: int) -> None:
    """Refuses edges that do not fit shards of so many tokens, or that look like one shard's."""
    end = edges[-1]
    fits = (end <= tokens * ranks) & ((end != tokens) | (end == 0))
    host_reads.require(
        (edges % (2 * ranks) == 0).all() & (edges[0] == 0) & fits,
        f"Under context parallelism, {name} must describe the whole batch of {tokens * ranks} "
        f"tokens, not end at this rank's {tokens}, and rise from 0 in multiples of 2 * cp_size "
        f"({2 * ranks}). Pad with pad_thd_sequences_for_cp.",
    )
