"""Says which keys a query sees by its position alone, from the mask type and the window."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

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
UNLIMITED = -1


class Pattern(NamedTuple):
    """Lets a query see the keys from ``left`` before its diagonal to ``right`` after it.

    Positions count a sequence's own tokens, and skip its padding.
    """

    mask_type: str
    left: int
    right: int
    bottom_right: bool  # whether the diagonal ends at the last key, or starts at the first

    @staticmethod
    def parse(mask_type: str, window: Sequence[int] | None, bottom_right: bool | None) -> "Pattern":
        return _parse(mask_type, None if window is None else tuple(window), bottom_right)

    @property
    def is_padded(self) -> bool:
        return "padding" in self.mask_type

    @property
    def is_banded(self) -> bool:
        return self.left != UNLIMITED or self.right != UNLIMITED

    @property
    def starts_at_first_key(self) -> bool:
        """Returns whether there is a band that flash attention may put elsewhere.

        That kernel aligns the last query with the last key.
        """
        return self.is_banded and not self.bottom_right

    def band(self, queries: int, keys: int) -> "Band":
        """Returns the pattern's band for a sequence of so many queries and keys."""
        diagonal = keys - queries if self.bottom_right else 0
        low = -queries if self.left == UNLIMITED else diagonal - self.left
        high = keys if self.right == UNLIMITED else diagonal + self.right
        return Band(queries, keys, low, high, diagonal)


@functools.lru_cache(maxsize=64)
def _parse(mask_type: str, window: tuple[int, ...] | None, bottom_right: bool | None) -> Pattern:
    mask_type = mask_type.replace(",", "_").replace("causal_padding", "padding_causal")
    check_choice("attn_mask_type", mask_type, _MASK_TYPES)
    if window is not None and (len(window) != 2 or min(window) < UNLIMITED):
        raise ValueError(f"window_size must be (left, right), with -1 for no limit: got {window}.")
    left, right = map(int, window or (UNLIMITED, UNLIMITED))
    if "causal" in mask_type:
        return Pattern(mask_type, left, 0, "bottom_right" in mask_type)
    return Pattern(mask_type, left, right, bottom_right is not False)


class Band(NamedTuple):
    """Describes a pattern on one rectangle of scores.

    Query ``i`` sees keys ``i + low`` to ``i + high``.
    """

    queries: int
    keys: int
    low: int
    high: int
    diagonal: int  # the key that lines up with the first query

    @property
    def hides_earlier(self) -> bool:
        return self.low > 1 - self.queries

    @property
    def hides_later(self) -> bool:
        return self.high < self.keys - 1

    @property
    def needs_no_mask(self) -> bool:
        """Returns whether the band is everything, or the triangle that ``is_causal`` gives."""
        return not self.hides_earlier and (self.high == 0 or not self.hides_later)

    @property
    def window_at_end(self) -> tuple[int, int]:
        """Returns the window's left and right, about the diagonal that ends at the last key."""
        diagonal = self.keys - self.queries
        left = diagonal - self.low if self.hides_earlier else UNLIMITED
        return left, self.high - diagonal if self.hides_later else UNLIMITED

    def part(self, first_query: int, queries: int, first_key: int, keys: int) -> "Band":
        """Returns the band on a smaller rectangle."""
        shift = first_query - first_key
        return Band(queries, keys, self.low + shift, self.high + shift, self.diagonal + shift)

    def seeing_rows(self) -> slice:
        """Returns the queries that see any key."""
        first = min(max(0, -self.high), self.queries)
        return slice(first, max(first, min(self.queries, self.keys - self.low)))

    def seen_by(self, rows: slice) -> tuple[slice, "Band"]:
        """Returns the keys that these queries see, and the band on that smaller rectangle."""
        first = max(0, rows.start + self.low)
        end = max(first, min(self.keys, rows.stop + self.high))
        return slice(first, end), self.part(rows.start, rows.stop - rows.start, first, end - first)
