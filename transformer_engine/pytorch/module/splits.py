"""Checks ``m_splits``, which says how many of a matrix's consecutive rows each expert has."""

import operator
from collections.abc import Sequence

from torch import Tensor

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


def check_total(splits: Sequence[int], rows: int, name: str = "m_splits") -> None:
    if sum(splits) != rows:
        raise ValueError(
            f"{name} adds up to {sum(splits)} rows, but the input has {rows}. Give each row to "
            "one expert."
        )


def check_count(num_gemms: int) -> None:
    if num_gemms < 1:
        raise ValueError(f"num_gemms is the number of experts, 1 or more: got {num_gemms}.")
