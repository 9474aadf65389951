"""Finds where each copy of a token goes when tokens are sorted by expert.

Nothing here waits for the device.

Note [Places]
*Places* are an int32 matrix shaped like the routing map that they came from. Each element, or
*slot*, is one token's choice of one expert. It holds the row of the sorted matrix where that copy
of the token lies, or -1 if there is none. A row that is in no slot is padding.
"""

import torch
from torch import Tensor


def of_mask(mask: Tensor) -> Tensor:
    """Returns the places for ``[tokens, experts]`` of bool."""
    counts = mask.t().reshape(-1).cumsum(0, dtype=torch.int32).view(mask.shape[::-1]).t()
    return (counts - 1).where(mask, -1).contiguous()


def shifted(places: Tensor, offsets: Tensor) -> Tensor:
    """Returns a mask's places once each expert's rows have moved down by its offset."""
    return (places + offsets.int()).where(places >= 0, -1)


def of_indices(experts: Tensor, rows: int) -> Tensor:
    """Returns the places for ``[tokens, topk]`` of experts' numbers.

    A negative number is no choice. Copies beyond ``rows`` are dropped.
    """
    flat = experts.reshape(-1)
    order = flat.where(flat >= 0, torch.iinfo(flat.dtype).max).argsort(stable=True)
    ranks = torch.arange(len(flat), dtype=torch.int32, device=flat.device)
    places = torch.empty_like(ranks).scatter_(0, order, ranks)
    return places.where((flat >= 0) & (places < rows), -1).view(experts.shape)


def of_chunks(sizes: Tensor, order: Tensor, rows: int) -> Tensor:
    """Returns the places, ``[rows, 1]``, for consecutive chunks that are joined in ``order``."""
    ends = sizes.cumsum(0)
    new_ends = torch.empty_like(ends).scatter_(0, order.long(), sizes[order].cumsum(0))
    row = torch.arange(rows, device=sizes.device)
    chunk = torch.searchsorted(ends, row, right=True).clamp_(max=len(sizes) - 1)
    return (row + (new_ends - ends)[chunk]).int()[:, None]
