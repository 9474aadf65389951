"""Judges an *extra* mask: one that is given beside a mask type that does not ask for it.

Clients pass such masks all the time, in several conventions, and mostly they repeat the type. So
one is looked at before it is allowed to cost a fast kernel, and refused if its meaning is in doubt.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from .pattern import Band
from .scores import part_of

_HIDING_BIAS = -1e4  # an additive mask has this or less
_ROWS_AT_A_TIME = 1024
_INVERTED = "as if True meant 'attend'. Here True excludes: pass ~mask"


def as_bool(mask: Tensor) -> Tensor:
    """Returns a mask as bools, in which True excludes.

    Floats are a bias, and integers are a tokenizer's, with 0 for padding.
    """
    if mask.dtype == torch.bool:
        return mask
    return mask <= _HIDING_BIAS if mask.is_floating_point() else mask == 0


def hides_keys(mask: Tensor, is_by_sequence: bool, may_be_placeholder: bool) -> bool:
    """Returns whether a mask of the keys alone hides any of them.

    ``is_by_sequence`` says that it came as ``[batch, keys]``.
    """
    if is_placeholder(mask) and (may_be_placeholder or mask.dtype != torch.bool):
        return False
    _check_values(mask, is_by_sequence)
    hidden = as_bool(mask)
    if mask.dtype == torch.bool and hidden.all(-1).any():
        raise ValueError(
            f"This attention_mask is True for every key of a sequence, {_INVERTED}. If that "
            "sequence is all padding, use a padding attn_mask_type."
        )
    return bool(hidden.any())


def hides_more(parts: Iterable[tuple[Tensor, Band]]) -> bool:
    """Returns whether any four-dimensional part of a mask hides a score that its band shows."""
    found, is_bool = [], True
    for part, band in parts:
        _check_values(part, is_by_sequence=False)
        found += [_survey(*block) for block in _blocks(as_bool(part), band)]
        is_bool = part.dtype == torch.bool
    hides_shown, hides_hidden, shows_shown, shows_hidden, diagonal = (
        torch.stack(found).sum(0).tolist() if found else [0] * 5
    )
    # PyTorch's own masks are the other way round: True for the diagonal, and False for the future.
    if not is_bool or hides_hidden or not shows_hidden or diagonal < 2:
        return bool(hides_shown)
    if shows_shown:
        raise ValueError(
            f"This attention_mask is True only where attn_mask_type lets a query look, {_INVERTED}."
        )
    return False


def is_placeholder(mask: Tensor) -> bool:
    """Returns whether a mask has one value everywhere, and so says nothing however it is meant."""
    return mask.numel() == 0 or bool(mask.min() == mask.max())


def _check_values(mask: Tensor, is_by_sequence: bool) -> None:
    if mask.dtype == torch.bool:
        return
    if mask.is_floating_point():
        is_clear = (as_bool(mask) | (mask == 0)).all()
    else:
        is_clear = ((mask == 0) | (mask == 1)).all() & is_by_sequence
    if not is_clear:
        raise ValueError(
            f"This {mask.dtype} attention_mask is neither a tokenizer's [batch, keys] of integers, "
            "nor one of zeros and large negative numbers. Give a bool mask in which True excludes, "
            "or pass a bias as core_attention_bias."
        )


def _blocks(mask: Tensor, band: Band) -> Iterator[tuple[Tensor, Band, int]]:
    for first in range(0, band.queries, _ROWS_AT_A_TIME):
        yield part_of(mask, slice(first, first + _ROWS_AT_A_TIME), slice(None)), band, first


def _survey(mask: Tensor, band: Band, first: int) -> Tensor:
    """Compares a mask with the band.

    Returns whether they meet in each of four ways, and how much of the diagonal the mask hides.
    """
    rows = torch.arange(first, min(first + _ROWS_AT_A_TIME, band.queries), device=mask.device)
    columns = torch.arange(band.keys, device=mask.device)
    shown = (columns >= rows[:, None] + band.low) & (columns <= rows[:, None] + band.high)
    hides, shows = mask.flatten(0, 1).any(0), ~mask.flatten(0, 1).all(0)
    ways = [(ours & theirs).any() for ours in (hides, shows) for theirs in (shown, ~shown)]
    diagonal = hides & (columns == rows[:, None] + band.diagonal)
    return torch.stack([*ways, diagonal.any(1).sum()])
