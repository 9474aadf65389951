"""Turns an ``attention_mask`` for a shard of a dense batch into one for the whole sequences.

Every rank has to take the same route, so all of them get the same mask, or none. What the host has
read is remembered, but each call runs its collectives: one rank may remember what another does
not, as when only one's offloading hands a checkpoint a new tensor.
"""

import torch
from torch import Tensor

from ...uploads import upload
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
    if mask is None:
        return request
    if not isinstance(mask, Tensor):
        return request._replace(mask=_joined_pair(request, groups, q, k))
    is_arbitrary = pattern.mask_type == "arbitrary"
    is_by_sequence = mask.dim() == 2 and len(mask) == batch and not is_arbitrary
    has_own_rows = mask.dim() >= 2 and mask.size(-2) == queries
    if is_by_sequence and has_own_rows and not pattern.is_padded and _may_be_scores(mask):
        raise ValueError(
            f"An attention_mask of {list(mask.shape)} could be [batch, keys] or [queries, keys]. "
            "Give it as [batch, 1, 1, keys] or [1, 1, queries, keys]."
        )
    if mask.dim() < 2 or mask.size(-2) == 1 or is_by_sequence:
        return request._replace(mask=_shared(request, groups, mask, _joined(groups, mask, k)))
    if not has_own_rows:
        return request
    if not is_arbitrary and not _hides_more(request, groups, mask, q, keys):
        return request._replace(mask=None, pattern=pattern._replace(mask_type="no_mask"))
    if mask.size(-1) == keys:
        raise ValueError(
            f"Under context parallelism, an attention_mask of {list(mask.shape)} leaves out the "
            f"other ranks' keys. Give it all {keys * groups.size}, in the sequence's order."
        )
    return request._replace(mask=groups.whole(upload(mask, q), -2))


def _may_be_scores(mask: Tensor) -> bool:
    return mask.dtype == torch.bool or mask.is_floating_point()


def _joined_pair(request: Request, groups: Groups, q: Tensor, k: Tensor) -> Mask:
    assert request.mask is not None
    first, second = request.mask
    rows, columns = _joined(groups, first, q), _joined(groups, second, k)
    rows = _shared(request, groups, first, rows)
    is_one = first is second and q.size(1) == k.size(1)
    return rows, rows if is_one else _shared(request, groups, second, columns)


def _joined(groups: Groups, padding: Tensor, x: Tensor) -> Tensor:
    if not isinstance(padding, Tensor) or padding.shape[-1:] != x.shape[1:2]:
        return padding
    return groups.whole(upload(padding, x), -1)


def _shared(request: Request, groups: Groups, given: Tensor, joined: Tensor) -> Tensor:
    """The first layer's copy serves them all, so that the host reads it only once."""
    if joined is given:
        return given
    return host_reads.read(request.module, ("joined", _names(groups)), lambda: joined, given)


def _hides_more(request: Request, groups: Groups, mask: Tensor, q: Tensor, keys: int) -> bool:
    """Whether any rank's rows of a stray mask hide more than the pattern does."""

    def survey() -> list[float]:
        parts = _parts(mask[(None,) * (4 - mask.dim())], request.pattern, groups, keys)
        least, most = (float(x) for x in torch.aminmax(mask))
        return [stray_masks.hides_more(parts), -least, most]

    question = _names(groups), request.pattern, keys
    own = host_reads.read(request.module, ("own rows", question), survey, mask)
    of_all = groups.largest(upload(torch.tensor(own, device="cpu"), q))
    hides, minus_least, most = host_reads.read(
        request.module, ("all rows", question), of_all.tolist, mask
    )
    return bool(hides) and -minus_least != most  # one value everywhere says nothing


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
