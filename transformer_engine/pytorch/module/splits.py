"""Checks ``m_splits``, which says how many of a matrix's consecutive rows each expert has."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..host_reads import require

Splits = Sequence[int] | Tensor


def checked_splits(m_splits: Splits, experts: int) -> list[int]:
    """Returns the checked splits as a list. If they are on the device, the host waits for them."""
    listed = m_splits.tolist() if isinstance(m_splits, Tensor) else m_splits
    try:
        splits = [*map(operator.index, listed)]
    except TypeError:
        raise TypeError(
            f"m_splits must hold a whole number of rows for each expert: got {m_splits!r}."
        ) from None
    if len(splits) != experts or min(splits) < 0:
        raise ValueError(
            f"m_splits must hold a count of rows, 0 or more, for each of num_gemms ({experts}) "
            f"experts: got {splits}."
        )
    return splits


def are_on_device(m_splits: Splits, experts: int, x: Tensor) -> bool:
    """Returns whether they are a vector of integers, of the right length, on the GPU of ``x``."""
    if not (isinstance(m_splits, Tensor) and x.is_cuda and m_splits.device == x.device):
        return False
    return m_splits.shape == (experts,) and m_splits.dtype in (torch.int32, torch.int64)


def check_without_waiting(splits: Any, rows: int, name: str = "m_splits") -> None:
    require(
        (splits >= 0).all() & (splits.sum() == rows),
        f"{name} must be counts, 0 or more, that add up to the input's {rows} rows.",
    )


def check_total(splits: Sequence[int], rows: int, name: str = "m_splits") -> None:
    if sum(splits) != rows:
        raise ValueError(
            f"{name} adds up to {sum(splits)} rows, but the input has {rows}. Give each row to "
            "one expert."
        )


def check_count(num_gemms: int) -> None:
    if num_gemms < 1:
        raise ValueError(f"num_gemms is the number of experts, 1 or more: got {num_gemms}.")
