"""Mask types, windows and biases, combined into the one additive mask that SDPA takes."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..options import check_choice

_MASK_TYPES = (
    "no_mask",
    "padding",
    "causal",
    "padding_causal",
    "causal_bottom_right",
    "padding_causal_bottom_right",
    "arbitrary",
)
_BIAS_TYPES = "no_bias", "pre_scale_bias", "post_scale_bias", "alibi"
_UNLIMITED = -1
Mask = Tensor | tuple[Tensor, Tensor] | None


@dataclass(frozen=True)
class Pattern:
    """Query ``i`` sees the keys from ``left`` before its diagonal to ``right`` after it."""

    mask_type: str
    left: int
    right: int
    bottom_right: bool  # whether the diagonal ends at the last key, or starts at the first

    @classmethod
    def parse(
        cls, mask_type: str, window: Sequence[int] | None, bottom_right: bool | None
    ) -> "Pattern":
        mask_type = mask_type.replace(",", "_").replace("causal_padding", "padding_causal")
        check_choice("attn_mask_type", mask_type, _MASK_TYPES)
        if window is not None and (len(window) != 2 or min(window) < _UNLIMITED):
            raise ValueError(
                f"window_size must be (left, right), with -1 for no limit: got {window}."
            )
        left, right = window or (_UNLIMITED, _UNLIMITED)
        if "causal" in mask_type:
            return cls(mask_type, left, 0, "bottom_right" in mask_type)
        return cls(mask_type, left, right, bottom_right is not False)

    @property
    def is_padded(self) -> bool:
        return "padding" in self.mask_type

    @property
    def is_plain_causal(self) -> bool:
        return (self.left, self.right) == (_UNLIMITED, 0)

    @property
    def is_banded(self) -> bool:
        return (self.left, self.right) != (_UNLIMITED, _UNLIMITED)

    def outside_band(self, distance: Tensor) -> Tensor:
        too_late = distance > (self.right if self.right >= 0 else torch.iinfo(distance.dtype).max)
        return too_late if self.left < 0 else too_late | (distance < -self.left)


class Padding(NamedTuple):
    """True marks padding. Each is ``[batch, length]``."""

    queries: Tensor | None = None
    keys: Tensor | None = None
    diagonal: Tensor | int | None = None  # set while decoding: each first query's position
    is_trimmed_later: bool = False  # and is the same on both sides, so causality hides the keys'

    @classmethod
    def past(cls, query_lengths: Tensor, queries: int, key_lengths: Tensor, keys: int) -> "Padding":
        return cls(beyond(query_lengths, queries), beyond(key_lengths, keys))

    @classmethod
    def from_mask(cls, mask: Mask, q: Tensor, k: Tensor, is_self_attention: bool) -> "Padding":
        def rows(given: Tensor | None, x: Tensor) -> Tensor:
            if given is None or given.dtype != torch.bool or given.numel() != x.shape[:2].numel():
                raise ValueError(
                    "A padding attn_mask_type needs cu_seqlens_q and cu_seqlens_kv, or a bool "
                    "attention_mask of [batch, 1, 1, length] in which True marks padding. For a "
                    "full [batch, 1, queries, keys] mask, use 'arbitrary'."
                )
            return given.reshape(x.shape[:2])

        if isinstance(mask, tuple | list):
            return cls(rows(mask[0], q), rows(mask[1], k))
        keys = rows(mask, k)
        return cls(keys if is_self_attention and q.size(1) == k.size(1) else None, keys)


class Bias(NamedTuple):
    kind: str
    values: Tensor | None
    slopes: Tensor | None


class Combined(NamedTuple):
    is_causal: bool  # if so there is no mask, and the fastest kernels can run
    additive: Tensor | None
    zeroed: Tensor | None  # queries whose result is to be zero: [batch, heads or 1, queries, 1]


def combine(
    pattern: Pattern, padding: Padding, mask: Mask, bias: Bias, scale: float, q: Tensor, k: Tensor
) -> Combined:
    """For ``q`` and ``k`` of ``[batch, length, heads, size]``."""
    queries, keys = q.size(1), k.size(1)
    diagonal = _diagonal(pattern, padding, queries, keys)
    distance = functools.cache(lambda: _distances(queries, keys, diagonal, q.device))
    added = _bias_values(bias, scale, distance, q)
    is_irregular = pattern.mask_type == "arbitrary" or padding.keys is not None
    is_lower_triangle = pattern.is_plain_causal and isinstance(diagonal, int) and diagonal == 0
    hides_the_rest = padding.is_trimmed_later and pattern.mask_type != "arbitrary"
    if is_lower_triangle and added is None and (hides_the_rest or not is_irregular):
        return Combined(True, None, None)
    excluded = _excluded(pattern, padding, mask, distance)
    if excluded is None:
        return Combined(False, added, None)
    if not is_irregular and queries <= keys:
        return Combined(False, _additive(excluded, added, q), None)
    # Some kernels give NaN for a query that sees no key, so it sees them all and is zeroed after.
    blind = excluded.all(-1, keepdim=True)
    zeroed = blind if padding.queries is None else blind | padding.queries[:, None, :, None]
    return Combined(False, _additive(excluded & ~blind, added, q), zeroed)


def beyond(lengths: Tensor, longest: int) -> Tensor:
    return torch.arange(longest, device=lengths.device) >= lengths[:, None]


def _diagonal(pattern: Pattern, padding: Padding, queries: int, keys: int) -> Tensor | int:
    """The key that lines up with the first query."""
    if padding.diagonal is not None:
        return padding.diagonal
    if not pattern.bottom_right:
        return 0
    rows, columns = (0 if pad is None else pad.sum(-1) for pad in (padding.queries, padding.keys))
    return (keys - columns) - (queries - rows)


def _distances(queries: int, keys: int, diagonal: Tensor | int, device: torch.device) -> Tensor:
    """How far each key is past each query's diagonal: ``[batch or 1, 1, queries, keys]``."""
    rows, columns = (torch.arange(n, device=device, dtype=torch.int32) for n in (queries, keys))
    shift = diagonal.view(-1, 1, 1, 1).int() if isinstance(diagonal, Tensor) else diagonal
    return columns.view(1, 1, 1, -1) - (rows.view(1, 1, -1, 1) + shift)


def alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """A geometric series for the largest power of two, then every other step of the next one."""
    whole = 2 ** int(math.log2(heads))
    steps = torch.arange(1, heads + 1, device=device, dtype=torch.float32)
    steps = torch.where(steps <= whole, steps, steps - whole - 0.5)
    return torch.exp2(steps * (-8 / whole))


def _bias_values(
    bias: Bias, scale: float, distance: Callable[[], Tensor], q: Tensor
) -> Tensor | None:
    check_choice("core_attention_bias_type", bias.kind, _BIAS_TYPES)
    given = bias.values is not None, bias.slopes is not None
    if given != (bias.kind.endswith("scale_bias"), bias.kind == "alibi"):
        raise ValueError(
            f"core_attention_bias_type is {bias.kind!r}. Give core_attention_bias exactly when it "
            "is 'pre_scale_bias' or 'post_scale_bias', and alibi_slopes only when it is 'alibi'."
        )
    if bias.slopes is not None:
        slopes = bias.slopes.to(q.device).view(-1, q.size(2), 1, 1)
        return (distance().abs() * -slopes).to(q.dtype)
    if bias.values is None:
        return None
    return (bias.values * scale if bias.kind == "pre_scale_bias" else bias.values).to(q.dtype)


def _excluded(
    pattern: Pattern, padding: Padding, mask: Mask, distance: Callable[[], Tensor]
) -> Tensor | None:
    parts = [pattern.outside_band(distance())] if pattern.is_banded else []
    if padding.keys is not None:
        parts.append(padding.keys[:, None, None])
    if pattern.mask_type == "arbitrary":
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
            raise ValueError(
                "attn_mask_type='arbitrary' needs a bool attention_mask: True excludes."
            )
        parts.append(mask[(None,) * (4 - mask.dim())])
    return functools.reduce(torch.logical_or, parts) if parts else None


def _additive(excluded: Tensor, bias: Tensor | None, q: Tensor) -> Tensor:
    return torch.where(excluded, -math.inf, q.new_zeros(()) if bias is None else bias)
