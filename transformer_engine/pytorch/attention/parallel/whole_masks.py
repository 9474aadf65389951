"""Turns an ``attention_mask`` for a shard of a dense batch into one for the whole sequences.

Every rank has to select the same backend, so all of them get the same mask, or none. Nothing that
came from another rank is remembered between calls: that this rank's tensor is the same as before
does not show that theirs are.
"""

import torch
from torch import Tensor

from ... import host_reads
from ...uploads import upload
from .. import extra_masks, masks
from ..layouts import Request
from ..pattern import Band, Pattern
from . import chunks
from .groups import Groups


def for_whole(request: Request, groups: Groups, q: Tensor, k: Tensor) -> Request:
    """Returns the request with a mask for the whole sequences.

    A whole mask stays as it is. ``q`` and ``k`` are shards of ``[batch, length, heads, size]``.
    """
    mask, pattern = request.mask, request.pattern
    batch, queries = q.shape[:2]
    keys = k.size(1)
    if mask is None:
        return request
    if not isinstance(mask, Tensor):
        return request._replace(mask=_joined_pair(groups, *mask, q, k))
    is_arbitrary = pattern.mask_type == "arbitrary"
    is_by_sequence = mask.dim() == 2 and len(mask) == batch and not is_arbitrary
    has_own_rows = mask.dim() >= 2 and mask.size(-2) == queries
    if is_by_sequence and has_own_rows and not (pattern.is_padded or masks.is_integral(mask)):
        raise masks.ambiguous(mask)
    if mask.dim() < 2 or mask.size(-2) == 1 or is_by_sequence:
        return request._replace(mask=_joined(groups, mask, k))
    if not has_own_rows:
        return request
    is_extra = not (is_arbitrary or (pattern.is_padded and mask.size(-1) == 1))
    if is_extra and not _hides_more(request, groups, mask, q, keys):
        return request._replace(mask=None, pattern=pattern._replace(mask_type="no_mask"))
    if mask.size(-1) == keys:
        raise ValueError(
            f"Under context parallelism, an attention_mask of {list(mask.shape)} leaves out the "
            f"other ranks' keys. Give it all {keys * groups.size}, in the sequence's order."
        )
    return request._replace(mask=groups.whole(upload(mask, q), -2))


def _joined_pair(groups: Groups, first: Tensor, second: Tensor, q: Tensor, k: Tensor) -> masks.Mask:
    """Joins both masks of a pair, even if they are one tensor here: another rank may have two."""
    rows, columns = _joined(groups, first, q), _joined(groups, second, k)
    is_one = first is second and q.size(1) == k.size(1)
    return rows, rows if is_one else columns


def _joined(groups: Groups, padding: Tensor, x: Tensor) -> Tensor:
    """Returns the whole sequences' padding mask, if ``padding`` is as long as the shard ``x``."""
    if not isinstance(padding, Tensor) or padding.shape[-1:] != x.shape[1:2]:
        return padding
    return groups.whole(upload(padding, x), -1)


def _hides_more(request: Request, groups: Groups, mask: Tensor, q: Tensor, keys: int) -> bool:
    """Returns whether any rank's rows of an extra mask hide more than the pattern does.

    Rows whose meaning is in doubt count as hiding more.
    """

    def survey() -> list[float]:
        parts = _parts(mask[(None,) * (4 - mask.dim())], request.pattern, groups, keys)
        least, most = (float(x) for x in torch.aminmax(mask))
        try:
            return [extra_masks.hides_more(parts), -least, most]
        except ValueError:  # the others would wait for this rank, so all judge the whole mask
            return [True, -least, most]

    question = "own rows", groups.rank, groups.size, request.pattern, keys
    own = host_reads.read(request.module, question, survey, mask)
    hides, minus_least, most = groups.largest(upload(torch.tensor(own, device="cpu"), q)).tolist()
    return bool(hides) and -minus_least != most  # one value everywhere says nothing


def _parts(mask: Tensor, pattern: Pattern, groups: Groups, keys: int) -> list[tuple[Tensor, Band]]:
    """Returns this rank's rows of a mask, in runs that each have a band of their own."""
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
