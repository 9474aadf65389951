"""Pads each expert's run of rows up to the size that FP8 GEMMs like best, and unpads it."""

import torch
from torch import Tensor, nn

from .. import cpu_offload
from .._torch.compiler import never_compiled
from .saved import replayable
from .splits import Splits, check_count, check_total, checked_splits

_FP8_ALIGNMENT = 16


class _Padding(nn.Module):
    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        super().__init__()
        check_count(num_gemms)
        if align_size is not None and align_size < 1:
            raise ValueError(f"align_size is a number of rows, 1 or more: got {align_size}.")
        self.num_gemms = num_gemms
        self.align_size = align_size or _FP8_ALIGNMENT

    def _padded(self, splits: list[int]) -> list[int]:
        return [rows + -rows % self.align_size for rows in splits]

    def extra_repr(self) -> str:
        return f"{self.num_gemms}, align_size={self.align_size}"


class Fp8Padding(_Padding):
    """Adds rows of zeros after each expert's run.

    Args:
        num_gemms: The number of experts.
        align_size: What each run's length becomes a multiple of. The default is 16.
    """

    @never_compiled
    def forward(self, inp: Tensor, m_splits: Splits) -> tuple[Tensor, list[int]]:
        """Takes ``[rows, features]`` and its runs, and returns both padded."""
        splits = checked_splits(m_splits, self.num_gemms)
        padded = self._padded(splits)
        rows = _as_rows(inp)
        check_total(splits, len(rows))
        if padded == splits:
            return rows, padded

        def pad(x: Tensor) -> Tensor:
            zeros = x.new_zeros(self.align_size, *x.shape[1:])
            runs = zip(x.split(splits), padded)
            return torch.cat([part for run, n in runs for part in (run, zeros[: n - len(run)])])

        return replayable("Fp8Padding", pad, rows), padded


class Fp8Unpadding(_Padding):
    """Takes out the rows that :class:`Fp8Padding` added. It has the same arguments."""

    @never_compiled
    def forward(self, inp: Tensor, m_splits: Splits) -> Tensor:
        """Returns ``[rows, features]`` without its padding. ``m_splits`` are the unpadded runs."""
        splits = checked_splits(m_splits, self.num_gemms)
        padded = self._padded(splits)
        rows = _as_rows(inp)
        check_total(padded, len(rows), f"m_splits, once padded to {self.align_size},")
        if padded == splits:
            return rows
        sizes = [size for real, n in zip(splits, padded) for size in (real, n - real)]
        return replayable("Fp8Unpadding", lambda x: torch.cat(x.split(sizes)[::2]), rows)


def _as_rows(inp: Tensor) -> Tensor:
    return cpu_offload.materialized(inp.flatten(0, -2) if inp.dim() > 2 else inp)
