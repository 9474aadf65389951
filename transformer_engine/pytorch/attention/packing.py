"""Describes packed (thd) batches: many sequences end to end, with starts in ``cu_seqlens``."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import host_reads
from ..uploads import upload


def locate(starts: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Returns each token's sequence, and its position in that."""
    index = torch.arange(tokens, device=starts.device)
    sequence = torch.searchsorted(starts[1:].long(), index, right=True).clamp_(max=len(starts) - 2)
    return sequence, index - starts[sequence]


class Given(NamedTuple):
    """Holds what a caller has said about the lengths of the queries, or of the keys."""

    side: str  # "q" or "kv", as in the arguments' names
    bounds: Tensor | None  # cu_seqlens
    starts: Tensor | None  # cu_seqlens_padded
    longest: int | None  # max_seqlen

    @classmethod
    def checked(
        cls, side: str, bounds: Tensor | None, starts: Tensor | None, longest: int | Tensor | None
    ) -> "Given":
        if bounds is starts is longest is None:
            return _NOTHING_GIVEN[side]
        for suffix, each in (("", bounds), ("_padded", starts)):
            if each is not None and (each.dim() != 1 or len(each) < 2 or each.is_floating_point()):
                raise ValueError(
                    f"cu_seqlens_{side}{suffix} must be a vector of integers, one longer than the "
                    f"batch: got {each.dtype} of {list(each.shape)}."
                )
        if starts is not None and (bounds is None or len(bounds) != len(starts)):
            raise ValueError(
                f"cu_seqlens_{side}_padded needs a cu_seqlens_{side} of the same length."
            )
        starts = None if starts is bounds else starts
        return cls(side, bounds, starts, None if longest is None else int(longest))

    def repeats(self, other: "Given") -> bool:
        """Returns whether ``other`` was given the very same tensors."""
        is_same = self.bounds is other.bounds and self.starts is other.starts
        return is_same and self.longest == other.longest

    def is_same_as(self, other: "Given", reader: nn.Module | None) -> bool:
        """Returns whether ``other`` has the same lengths.

        Without a ``reader`` it does not look at the values, and may miss that they are equal.
        """
        if reader is None or self.bounds is None or other.bounds is None:
            return self.bounds is other.bounds
        return host_reads.are_equal(reader, self.bounds, other.bounds)


_NOTHING_GIVEN = {side: Given(side, None, None, None) for side in ("q", "kv")}


class Packing:
    """Says where the sequences lie in the queries, or in the keys, of one call.

    Flash attention needs that only on the device. Anything else asks for the ``spans``.
    """

    def __init__(
        self, given: Given, tokens: Tensor, reader: nn.Module, spans: list[range] | None = None
    ) -> None:
        """Takes ``spans`` if they are known already, as they are for what a cache holds."""
        assert given.bounds is not None
        self.count = len(given.bounds) - 1
        self.is_readable = spans is not None or host_reads.can_read(given.bounds)
        self._given = given
        self._bounds = given.bounds
        self._starts = given.starts
        self._tokens = tokens.size(0)
        self._like = tokens.new_empty(0)
        self._reader = reader
        self._spans = spans

    @property
    def spans(self) -> list[range]:
        """Returns the tokens of each sequence. The first layer to ask waits for the device."""
        if not self.is_readable:
            raise ValueError(
                f"While cu_seqlens_{self._given.side} is traced or on the meta device, a packed "
                f"batch needs max_seqlen_{self._given.side}."
            )
        if self._spans is None:
            tensors = [each for each in (self._bounds, self._starts) if each is not None]
            question = "spans", self._tokens, self._given.longest
            self._spans = host_reads.read(self._reader, question, self._read_spans, *tensors)
        return self._spans

    @property
    def longest(self) -> int:
        """Returns a length that no sequence exceeds."""
        given = self._given.longest
        return max(map(len, self.spans)) if given is None else given

    @functools.cached_property
    def bounds(self) -> Tensor:
        """Returns the running total of the lengths, as int32 on the device.

        It is a copy, since the caller may refill its own before backward.
        """
        if self.is_readable and (self._bounds.is_cpu or self._given.longest is None):
            _ = self.spans  # which checks them on the host
        bounds = upload(self._bounds, self._like)
        if self._spans is None:
            self._check(bounds, self._starts_on_device)
        return bounds.to(torch.int32, copy=True, memory_format=torch.contiguous_format)

    @property
    def has_gaps(self) -> bool:
        """Returns whether there may be padding before the end of the last sequence."""
        return self._starts is not None

    @property
    def edges(self) -> Tensor:
        """Returns where each sequence starts and the last one's padding ends, on the device."""
        bounds = self.bounds  # which checks both
        return bounds if self._starts_on_device is None else self._starts_on_device

    def on_device(self) -> tuple[Tensor, Tensor]:
        """Returns where each sequence starts, and its length."""
        return self.edges[:-1], self.bounds.diff()

    def padding(self) -> Tensor | None:
        """Returns True for each token that is in no sequence.

        It returns None if it is known that there is no such token.
        """
        bounds = self.bounds
        if self._is_known_to_be_full:
            return None
        if self._starts_on_device is None:
            return torch.arange(self._tokens, device=bounds.device) >= bounds[-1]
        sequence, position = locate(self._starts_on_device, self._tokens)
        return (position < 0) | (position >= bounds.diff()[sequence])

    @functools.cached_property
    def _is_known_to_be_full(self) -> bool:
        """Keeps its first answer for a checkpoint's second run, whatever is read in between."""
        return self._spans is not None and sum(map(len, self._spans)) == self._tokens

    @functools.cached_property
    def _starts_on_device(self) -> Tensor | None:
        return None if self._starts is None else upload(self._starts, self._like).clone()

    def _read_spans(self) -> list[range]:
        bounds = self._bounds.cpu()
        starts = None if self._starts is None else self._starts.cpu()
        self._check(bounds, starts)
        firsts = (bounds if starts is None else starts).tolist()
        return [range(first, first + n) for first, n in zip(firsts, bounds.diff().tolist())]

    def _check(self, bounds: Tensor, starts: Tensor | None) -> None:
        """Refuses bounds under which a kernel would read past its tensors, or leave queries out."""
        side, longest = self._given.side, self._given.longest
        lengths = bounds.diff()
        fits = lengths == lengths.clamp(0, self._tokens if longest is None else longest)
        if starts is None:
            fits &= bounds[1:] <= self._tokens
        else:
            ends = starts[:-1] + lengths
            fits &= (starts[:-1] >= 0) & (ends <= starts[1:].clamp(max=self._tokens))
        host_reads.require(
            fits.all() & (bounds[0] == 0),
            f"cu_seqlens_{side} must rise from 0, in steps of at most max_seqlen_{side}, and its "
            f"sequences must fit in the {self._tokens} tokens given, and between the starts in "
            f"cu_seqlens_{side}_padded if there are any.",
        )
