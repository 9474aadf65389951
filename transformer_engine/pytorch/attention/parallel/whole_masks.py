"""Turns an ``attention_mask`` for a shard of a dense batch into one for the whole sequences.

Every rank has to take the same route, so all of them get the same mask, or none.
"""

import functools

import torch
from torch import Tensor

from .. import host_reads, stray_masks
from ..layouts import Request
from ..masks import Mask
from ..pattern import Band, Pattern
from . import chunks
from .groups import Groups


def for_whole(request: Request, groups: Groups, q: Tensor, k: Tensor) -> Request:
    """Takes shards of ``[batch, length, heads, size]``. A mask that is whole stays as it is."""
    mask, pattern = request.mask, request.pattern
    batch, queries = q.shape[:2]
    keys = k.size(1)
    joined = functools.partial(_joined_padding, request, groups, q)
    if mask is None:
        return request
    if not isinstance(mask, Tensor):
        first = joined(mask[0], queries)
        is_one = mask[0] is mask[1] and queries == keys
        return request._replace(mask=(first, first if is_one else joined(mask[1], keys)))
    is_arbitrary = pattern.mask_type == "arbitrary"
    is_by_sequence = mask.dim() == 2 and len(mask) == batch and not is_arbitrary
    has_own_rows = mask.dim() >= 2 and mask.size(-2) == queries
    if is_by_sequence and has_own_rows and not pattern.is_padded and _may_be_scores(mask):
        raise ValueError(
            f"An attention_mask of {list(mask.shape)} could be [batch, keys] or [queries, keys]. "
            "Give it as [batch, 1, 1, keys] or [1, 1, queries, keys]."
        )
    if mask.dim() < 2 or mask.size(-2) == 1 or is_by_sequence:
        return request._replace(mask=joined(mask, keys))
    if not has_own_rows:
        return request
    if not is_arbitrary and not _hides_more(request, groups, mask, q, keys):
        return request._replace(mask=None, pattern=pattern._replace(mask_type="no_mask"))
    if mask.size(-1) == keys:
        raise ValueError(
            f"Under context parallelism, an attention_mask of {list(mask.shape)} leaves out the "
            f"other ranks' keys. Give it all {keys * groups.size}, in the sequence's order."
        )
    return request._replace(mask=groups.whole(host_reads.upload(mask, q), -2))


def _may_be_scores(mask: Tensor) -> bool:
    return mask.dtype == torch.bool or mask.is_floating_point()


def _joined_padding(request: Request, groups: Groups, q: Tensor, mask: Mask, tokens: int) -> Tensor:
    """The layers of a forward share the result, and so whatever the host reads of it."""
    if not isinstance(mask, Tensor) or mask.dim() == 0 or mask.size(-1) != tokens:
        return mask  # type: ignore[return-value]

    def join() -> Tensor:
        return groups.whole(host_reads.upload(mask, q), -1)

    return host_reads.read(request.module, ("joined", _names(groups)), join, mask)


def _hides_more(request: Request, groups: Groups, mask: Tensor, q: Tensor, keys: int) -> bool:
    """Whether any rank's rows of a stray mask hide more than the pattern does."""

    def find() -> bool:
        parts = _parts(mask[(None,) * (4 - mask.dim())], request.pattern, groups, keys)
        least, most = (float(x) for x in torch.aminmax(mask))
        own = torch.tensor([stray_masks.hides_more(parts), -least, most], device="cpu")
        hides, minus_least, most = groups.largest(host_reads.upload(own, q)).tolist()
        return bool(hides) and -minus_least != most  # one value everywhere says nothing

    question = "hides more", _names(groups), request.pattern, keys
    return host_reads.read(request.module, question, find, mask)


def _parts(mask: Tensor, pattern: Pattern, groups: Groups, keys: int) -> list[tuple[Tensor, Band]]:
    queries = mask.size(2)
    if mask.size(3) == keys:  # made as if the shard were a sequence
        return [(mask, pattern.band(queries, keys))]
    whole = pattern.band(queries * groups.size, keys * groups.size)
    if 1 < mask.size(3) < whole.keys:
        raise ValueError(
            f"Under context parallelism, an attention_mask needs all {whole.keys} keys: got "
            f"{list(mask.shape)}."
        )
    size = queries // 2
    return [
        (half[..., : whole.keys], whole.part(chunk * size, size, 0, whole.keys))
        for half, chunk in zip(mask.chunk(2, 2), chunks.held_by(groups.rank, groups.size))
    ]


def _names(groups: Groups) -> tuple[str, ...]:
    """What is remembered must not keep a group alive."""
    return tuple(group.group_name for group in groups.levels)
