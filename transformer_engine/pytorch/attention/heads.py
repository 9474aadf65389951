"""Turns the projections' outputs into queries, keys and values: splitting, QK norm and rotation."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .rope import rotate


@dataclass(frozen=True)
class HeadLayout:
    """Describes how this rank's heads are laid out in a projection's output."""

    heads: int
    groups: int
    size: int
    interleaved: bool  # each group's queries, key and value together, not all queries first
    rotary_interleaved: bool

    def split(
        self,
        mixed: Tensor,
        memory: Tensor | None,
        query_angles: Tensor | None = None,
        key_angles: Tensor | None = None,
        *,
        will_be_copied: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the queries, keys and values, rotated if there are angles.

        ``mixed`` holds all three, or only the queries if ``memory`` holds the other two.
        """
        per_group = self.heads // self.groups
        if memory is None:
            q, k, v = self._parts(mixed, (per_group, 1, 1))
        else:
            q, (k, v) = mixed.unflatten(-1, (self.heads, self.size)), self._parts(memory, (1, 1))
        if query_angles is not None and key_angles is not None:
            q, k = self.rotated(q, k, query_angles, key_angles)
            will_be_copied = True
        if will_be_copied or (memory is None and self.interleaved and per_group > 1):
            # One view left over would keep the whole projection alive beside the copies.
            return q.contiguous(), k.contiguous(), v.contiguous()
        return q, k, v

    def rotated(
        self, q: Tensor, k: Tensor, q_angles: Tensor, k_angles: Tensor
    ) -> tuple[Tensor, Tensor]:
        return rotate(q, q_angles, self.rotary_interleaved), rotate(
            k, k_angles, self.rotary_interleaved
        )

    def _parts(self, x: Tensor, per_group: tuple[int, ...]) -> list[Tensor]:
        """Splits ``x`` into parts that have ``per_group`` heads in each group.

        Each view costs the host time in backward too, so this makes as few as it can.
        """
        leading = x.shape[:-1]
        if not self.interleaved:
            counts = [count * self.groups for count in per_group]
            return list(x.view(*leading, sum(counts), self.size).split_with_sizes(counts, -2))
        widths = [count * self.size for count in per_group]
        parts = x.view(*leading, self.groups, sum(widths)).split_with_sizes(widths, -1)
        return [
            part if count == 1 else part.reshape(*leading, count * self.groups, self.size)
            for part, count in zip(parts, per_group)
        ]


class L2Normalization(nn.Module):
    """Divides each head by its root mean square. It has no parameters."""

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return torch.nn.functional.rms_norm(x, x.shape[-1:], eps=self.eps)
