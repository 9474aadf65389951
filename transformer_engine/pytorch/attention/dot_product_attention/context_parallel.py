"""Prepares a packed batch for context parallelism."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..packing import locate

__all__ = ["pad_thd_sequences_for_cp"]


def pad_thd_sequences_for_cp(
    input_ids: Tensor,
    labels: Tensor,
    cu_seqlens: Tensor,
    divisibility_factor: int,
    padding_token_id: int = 0,
    padding_label_id: int = -100,
) -> tuple[Tensor, Tensor, Tensor]:
    """Pads each sequence of a packed batch, at its end, to a multiple of a number.

    Args:
        input_ids: The sequences end to end, ``[tokens]`` or ``[1, tokens]``.
        labels: One for each token.
        cu_seqlens: The running total of the sequences' lengths, from 0. Later tokens are dropped.
        divisibility_factor: ``2 * cp_size``, or a multiple of that.
        padding_token_id: What pads ``input_ids``.
        padding_label_id: What pads ``labels``.

    Returns:
        The padded ids and labels, as vectors, and the ``cu_seqlens_padded`` that describes them.
    """
    if divisibility_factor < 1:
        raise ValueError(f"divisibility_factor must be at least 1: got {divisibility_factor}.")
    ids, targets = (x[0] if x.dim() == 2 and len(x) == 1 else x for x in (input_ids, labels))
    if ids.dim() != 1 or ids.shape != targets.shape:
        raise ValueError(
            "input_ids and labels must both be [tokens] or [1, tokens]: got "
            f"{list(input_ids.shape)} and {list(labels.shape)}."
        )
    listed = cu_seqlens.tolist() if cu_seqlens.dim() == 1 else []
    if len(listed) < 2 or listed[0] != 0 or listed != sorted(listed) or listed[-1] > len(ids):
        raise ValueError(
            f"cu_seqlens must be a vector that rises from 0 to at most the {len(ids)} tokens "
            f"given: got {cu_seqlens.tolist()}."
        )
    lengths = cu_seqlens.diff()
    edges = F.pad((lengths + -lengths % divisibility_factor).cumsum(0), (1, 0))
    sequence, position = locate(cu_seqlens, listed[-1])
    places = edges[sequence] + position

    def padded(x: Tensor, filler: int) -> Tensor:
        result = torch.full((int(edges[-1]),), filler, dtype=x.dtype, device=x.device)
        result[places.to(x.device)] = x[: listed[-1]]
        return result

    return (
        padded(ids, padding_token_id),
        padded(targets, padding_label_id),
        edges.to(cu_seqlens.dtype),
    )
