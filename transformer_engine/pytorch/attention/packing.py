"""Packed (thd) batches: many sequences end to end, with ``cu_seqlens`` marking their starts."""

import torch
from torch import Tensor

from ..torch_internals import assert_on_device


def locate(starts: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and its position in that."""
    index = torch.arange(tokens, device=starts.device)
    sequence = torch.searchsorted(starts[1:].long(), index, right=True).clamp_(max=len(starts) - 2)
    return sequence, index - starts[sequence]


class Packing:
    """Converts between ``[tokens, ...]`` and a right-padded ``[batch, longest, ...]``."""

    def __init__(
        self, cu_seqlens: Tensor, padded: Tensor | None, longest: int | None, tokens: Tensor
    ) -> None:
        cu_seqlens = cu_seqlens.to(tokens.device)
        self.lengths = cu_seqlens.diff()
        self._starts = cu_seqlens if padded is None else padded.to(tokens.device)
        self._tokens = len(tokens)
        if longest is None:
            self.longest = int(self.lengths.max())  # this waits for the device
        else:
            self.longest = int(longest)
            assert_on_device(
                self.lengths.max() <= longest, "max_seqlen is less than a sequence's length"
            )

    def unpack(self, x: Tensor) -> Tensor:
        positions = torch.arange(self.longest, device=x.device)
        index = (self._starts[:-1, None] + positions).clamp_(max=self._tokens - 1)
        is_padding = positions >= self.lengths[:, None]
        return x[index].masked_fill(is_padding[..., None, None], 0)

    def pack(self, x: Tensor) -> Tensor:
        sequence, position = locate(self._starts, self._tokens)
        is_padding = position >= self.lengths[sequence]
        return x[sequence, position.clamp(max=self.longest - 1)].masked_fill(
            is_padding[:, None, None], 0
        )
