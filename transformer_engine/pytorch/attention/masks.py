"""Mask types, windows and biases, combined into the one additive mask that SDPA takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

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
BIAS_TYPES = "no_bias", "pre_scale_bias", "post_scale_bias", "alibi"
_UNLIMITED = -1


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


def distances(queries: int, keys: int, diagonal: Tensor | int, device: torch.device) -> Tensor:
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


def additive(
    excluded: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor | None, Tensor | None]:
    """Returns the mask, and which queries see no key at all.

    Those are left unmasked, because some kernels give NaN for them; the caller zeroes them.
    """
    if excluded is None:
        return None if bias is None else bias.to(dtype), None
    blind = excluded.all(-1, keepdim=True)
    base = excluded.new_zeros((), dtype=dtype) if bias is None else bias.to(dtype)
    return torch.where(excluded & ~blind, -math.inf, base), blind
