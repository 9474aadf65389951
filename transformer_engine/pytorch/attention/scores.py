"""Describes what a call does to its scores besides the pattern: masks, biases, caps and sinks."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..options import check_choice
from .pattern import Pattern

_BIAS_TYPES = "no_bias", "pre_scale_bias", "post_scale_bias", "alibi"
_ALL = slice(None)


class AttentionSettings(NamedTuple):
    """Holds everything about one call that is not a tensor."""

    name: str  # for offloading's reports
    pattern: Pattern
    scale: float
    dropout: float
    softcap: float  # 0 for none
    is_bias_pre_scale: bool
    forces_determinism: bool  # in backward, though torch's deterministic mode is off
    reports_largest: bool = False  # see Note [Largest scores]

    @property
    def needs_scores(self) -> bool:
        """Returns whether the call does something with its scores that no fused kernel does."""
        return bool(self.softcap) or self.reports_largest


class Terms(NamedTuple):
    """Holds the tensors that act on the scores.

    Each has four dimensions, and broadcasts to ``[batch, heads, queries, keys]``.
    """

    excluded: Tensor | None = None  # True hides a key from a query
    bias: Tensor | None = None
    slopes: Tensor | None = None  # ALiBi's
    sinks: Tensor | None = None  # each head's logit that takes a share of the softmax, and no value
    # For a padded batch. A key's place less a query's is how far it lies past that one's diagonal.
    key_padding: Tensor | None = None
    query_places: Tensor | None = None
    key_places: Tensor | None = None

    @property
    def change_scores(self) -> bool:
        """Returns whether there is any term but the sinks, which can be applied after a kernel."""
        return not (self.excluded is self.bias is self.slopes is self.key_padding is None) or (
            self.key_places is not None
        )

    def part(self, rows: slice, columns: slice, batch: Tensor | slice = _ALL) -> "Terms":
        """Returns each term's part for some of the scores."""
        return Terms(*(None if x is None else part_of(x, rows, columns, batch) for x in self))


def part_of(term: Tensor, rows: slice, columns: slice, batch: Tensor | slice = _ALL) -> Tensor:
    wanted = batch, _ALL, rows, columns
    return term[tuple(_ALL if size == 1 else part for size, part in zip(term.shape, wanted))]


def broadcasts(term: Tensor, shape: tuple[int, ...]) -> bool:
    pairs = zip(reversed(term.shape), reversed(shape))
    return term.dim() <= len(shape) and all(size in (1, full) for size, full in pairs)


def as_term(name: str, given: Tensor, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Returns a caller's tensor with four dimensions, after checking that it fits ``shape``."""
    if not broadcasts(given, shape):
        raise ValueError(
            f"{name} must broadcast to [batch, heads, queries, keys] = {list(shape)}: got "
            f"{list(given.shape)}."
        )
    return given[(None,) * (4 - given.dim())].to(device)


def bias_term(bias: Tensor | None, shape: tuple[int, ...], q: Tensor) -> Tensor | None:
    return None if bias is None else as_term("core_attention_bias", bias, shape, q.device)


def check_bias(kind: str, values: Tensor | None, slopes: Tensor | None) -> None:
    check_choice("core_attention_bias_type", kind, _BIAS_TYPES)
    has_extra_slopes = slopes is not None and kind != "alibi"
    if has_extra_slopes or (values is not None) != kind.endswith("scale_bias"):
        raise ValueError(
            f"core_attention_bias_type is {kind!r}. Give core_attention_bias exactly when it "
            "is 'pre_scale_bias' or 'post_scale_bias', and alibi_slopes only when it is 'alibi'."
        )


def alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """Returns ALiBi's usual slopes.

    They are a geometric series for the largest power of two, then every other step of the next one.
    """
    whole = 2 ** int(math.log2(heads))
    steps = torch.arange(1, heads + 1, device=device, dtype=torch.float32)
    steps = torch.where(steps <= whole, steps, steps - whole - 0.5)
    return torch.exp2(steps * (-8 / whole))
