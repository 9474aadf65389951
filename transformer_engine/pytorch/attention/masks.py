"""Reads a caller's ``attention_mask``, which is obeyed or refused under every mask type."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import host_reads
from ..uploads import upload
from . import extra_masks
from .packing import Packing
from .padding import Padding
from .pattern import Band, Pattern
from .scores import as_term, broadcasts, part_of

Mask = Tensor | tuple[Tensor, Tensor] | None


class Extent(NamedTuple):
    """Holds the sizes of a call in ``bshd`` or ``sbhd``. The first four are its scores' shape."""

    batch: int
    heads: int
    queries: int
    keys: int
    new_keys: int  # fewer than all, if there is a cache


def for_batch(
    reader: nn.Module, mask: Mask, pattern: Pattern, size: Extent, q: Tensor, is_alone: bool
) -> tuple[Padding, Tensor | None]:
    """Returns the padding that a mask marks, and any other scores that it excludes.

    The keys' padding covers all keys or the new ones. ``is_alone`` is for self-attention with no
    cache, where a batch that was all padding would be of no use to anyone.
    """
    if pattern.mask_type == "arbitrary":
        return Padding(), arbitrary(mask, size[:4], q)
    if mask is None:
        return Padding(), None
    if not isinstance(mask, Tensor):
        return _from_pair(reader, *mask, pattern, size, q), None
    is_by_sequence = mask.dim() == 2 and _has_rows(mask, size)
    is_for_keys = mask.dim() == 4 and mask.shape[1:3] == (1, 1)
    if pattern.is_padded and mask.dtype == torch.bool:
        rows = _cut_to_keys(mask, size) if is_for_keys and not is_alone else mask
        if _has_rows(rows, size):
            return Padding(None, _as_rows(rows, q, size.batch), False), None
    is_ambiguous = is_by_sequence and size.batch == size.queries > 1 and not is_integral(mask)
    if is_for_keys or (is_by_sequence and not is_ambiguous):
        return Padding(None, _extra_padding(reader, mask, size, q, is_alone), False), None
    excluded = _extra_exclusion(reader, mask, pattern.band(size.queries, size.keys), size, q)
    if excluded is not None and is_ambiguous:
        raise ambiguous(mask)
    return Padding(), excluded


def for_packed(
    reader: nn.Module, mask: Mask, pattern: Pattern, rows: Packing, columns: Packing, q: Tensor
) -> Tensor | None:
    """Returns the scores that a mask excludes, by each sequence's own positions."""
    if pattern.mask_type == "arbitrary":
        return arbitrary(mask, (rows.count, q.size(1), rows.longest, columns.longest), q)
    if mask is None:
        return None
    tensors = [mask] if isinstance(mask, Tensor) else list(mask)
    if all(isinstance(each, Tensor) and host_reads.can_read(each) for each in tensors):
        spans = tuple(zip(rows.spans, columns.spans))
        if isinstance(mask, Tensor):
            find = functools.partial(_hides_packed_tokens, mask, pattern, spans)
        else:
            find = functools.partial(_pair_hides_packed_tokens, tensors, spans)
        if not host_reads.read(reader, ("packed", len(tensors), pattern, spans), find, *tensors):
            return None
    raise ValueError(
        "In 'thd', cu_seqlens says which tokens are real, and this attention_mask may hide some "
        "of them. Leave it out, or use attn_mask_type='arbitrary' with a bool mask of "
        "[sequences, heads, longest queries, longest keys]."
    )


def arbitrary(mask: Mask, shape: tuple[int, ...], q: Tensor) -> Tensor:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise ValueError("attn_mask_type='arbitrary' needs a bool attention_mask: True excludes.")
    return as_term("attention_mask", mask, shape, q.device)


def is_integral(mask: Tensor) -> bool:
    """Returns whether a mask has integers, as a tokenizer's does.

    Such a mask is never for single scores.
    """
    return not (mask.dtype == torch.bool or mask.is_floating_point())


def ambiguous(mask: Tensor) -> ValueError:
    return ValueError(
        f"An attention_mask of {list(mask.shape)} could be [batch, keys] or [queries, keys]. "
        "Give it as [batch, 1, 1, keys] or [1, 1, queries, keys]."
    )


def no_padding_given() -> ValueError:
    return ValueError(
        "Padding needs cu_seqlens_q and cu_seqlens_kv, or a bool attention_mask of "
        "[batch, 1, 1, length] in which True marks padding, or a pair of those for queries and "
        "keys. For a full [batch, 1, queries, keys] mask, use attn_mask_type='arbitrary'."
    )


def _has_rows(mask: Tensor, size: Extent) -> bool:
    """Returns whether a mask has one value for each key of each sequence, or for each new key."""
    is_flat = mask.dim() < 2 or (
        len(mask) == size.batch and max(mask.shape[1:]) * len(mask) == mask.numel()
    )
    return is_flat and mask.numel() in (size.batch * size.keys, size.batch * size.new_keys)


def _cut_to_keys(mask: Tensor, size: Extent) -> Tensor:
    """Cuts a mask to this call's keys, since it may be made for the longest possible sequence."""
    return mask if mask.size(-1) == size.new_keys else mask[..., : size.keys]


def _as_rows(mask: Tensor, like: Tensor, batch: int) -> Tensor:
    """Returns a mask as ``[batch, length]``.

    That is a copy, since the caller may refill its own before backward.
    """
    return upload(mask, like).reshape(batch, mask.numel() // max(1, batch)).clone()


def _from_pair(
    reader: nn.Module, first: Tensor, second: Tensor, pattern: Pattern, size: Extent, q: Tensor
) -> Padding:
    for mask, lengths in ((first, [size.queries]), (second, size[3:])):
        counts = [size.batch * length for length in lengths]
        if mask is None or mask.dtype != torch.bool or mask.numel() not in counts:
            raise no_padding_given()
    keys = _as_rows(second, q, size.batch)
    is_one = first is second or (
        pattern.starts_at_first_key and host_reads.are_equal(reader, first, second)
    )
    return Padding(keys if is_one else _as_rows(first, q, size.batch), keys, False)


def _extra_padding(
    reader: nn.Module, mask: Tensor, size: Extent, q: Tensor, is_alone: bool
) -> Tensor | None:
    own = _cut_to_keys(mask, size)
    if host_reads.can_read(mask):
        find = functools.partial(extra_masks.hides_keys, own, mask.dim() == 2, is_alone)
        if not host_reads.read(reader, ("keys", size, is_alone), find, mask):
            return None
    length = size.new_keys if own.size(-1) == size.new_keys else size.keys
    rows = own if own.dim() == 4 else own[:, None, None]
    rows = as_term("attention_mask", extra_masks.as_bool(rows), (*size[:3], length), q.device)
    return _as_rows(rows.expand(size.batch, 1, 1, length), q, size.batch)


def _extra_exclusion(
    reader: nn.Module, mask: Tensor, band: Band, size: Extent, q: Tensor
) -> Tensor | None:
    def own() -> Tensor:
        """Returns this call's part of the mask, which may be for the longest possible sequence."""
        whole = mask[(None,) * (4 - mask.dim())]
        first = max(0, min(band.diagonal, whole.size(-2) - size.queries))
        part = whole[..., first : first + size.queries, : size.keys]
        return as_term("attention_mask", part, size[:4], mask.device)

    def find() -> bool:
        return not extra_masks.is_placeholder(mask) and extra_masks.hides_more([(own(), band)])

    if host_reads.can_read(mask) and not host_reads.read(reader, (size, band), find, mask):
        return None
    return extra_masks.as_bool(own()).to(q.device)


def _hides_packed_tokens(
    mask: Tensor, pattern: Pattern, spans: tuple[tuple[range, range], ...]
) -> bool:
    if extra_masks.is_placeholder(mask):
        return False
    whole = mask[(None,) * (4 - mask.dim())]
    *_, queries, keys = whole.shape
    is_square = queries == keys > 1
    # One that only repeats the pattern adds nothing, whichever tokens its rows were meant for.
    if is_square and not extra_masks.hides_more([(whole, pattern.band(queries, keys))]):
        return False
    return extra_masks.hides_more(_by_sequence(whole, pattern, spans))


def _pair_hides_packed_tokens(pair: list[Tensor], spans: tuple[tuple[range, range], ...]) -> bool:
    """Returns whether the queries' or the keys' padding mask may mark a token of a sequence.

    As in ``_by_sequence``, a mask has a row for each sequence, or one for all the tokens.
    """
    if len(pair) != 2:
        return True
    for mask, side in zip(pair, zip(*spans)):
        rows = torch.atleast_2d(mask.cpu())
        is_flat = rows.numel() == len(rows) * max(rows.shape[1:])
        if mask.dtype != torch.bool or not is_flat or len(rows) not in (1, len(side)):
            return True
        rows = rows.flatten(1)
        for index, span in enumerate(side):
            own = rows[0, span.start : span.stop] if len(rows) == 1 else rows[index, : len(span)]
            if len(own) < len(span) or own.any():
                return True
    return False


def _by_sequence(
    mask: Tensor, pattern: Pattern, spans: tuple[tuple[range, range], ...]
) -> Iterator[tuple[Tensor, Band]]:
    """Yields each sequence's part of a mask, with its band.

    A mask with one row of the batch covers all the tokens, and any other covers each sequence.
    """
    for index, pair in enumerate(spans):
        rows, columns = (slice(x.start, x.stop) if len(mask) == 1 else slice(len(x)) for x in pair)
        part = part_of(mask, rows, columns, slice(index, index + 1))
        queries, keys = map(len, pair)
        if not broadcasts(part, (1, part.size(1), queries, keys)):
            raise ValueError(
                f"An attention_mask of {list(mask.shape)} does not cover the packed sequences. "
                "In 'thd' cu_seqlens is enough, so leave it out."
            )
        yield part, pattern.band(queries, keys)
