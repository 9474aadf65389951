"""Checksums of storages, and a watch on replays that never makes the host wait."""

import torch
from torch import Tensor

from .device import Device, Mark
from .sizes import SMALLEST_MOVED
from .views import bytes_of

_COLUMNS = 509  # a prime, so that shifted or transposed values land in other columns
_ROW_BYTES = 8 * _COLUMNS


def checksum(storage: torch.UntypedStorage, start: int = 0, end: int | None = None) -> Tensor:
    """It reads the bytes once, but for a last few that do not fill a row."""
    rows = ((storage.nbytes() if end is None else end) - start) // _ROW_BYTES
    words = bytes_of(storage, start, start + rows * _ROW_BYTES).view(torch.int64)
    return torch.sum(words.view(rows, _COLUMNS), 0, out=words.new_zeros(_COLUMNS))


def sample(storage: torch.UntypedStorage) -> Tensor:
    """The checksum of a stretch in the middle, which costs next to nothing."""
    start = (storage.nbytes() - SMALLEST_MOVED) // 16 * 8
    return checksum(storage, start, start + SMALLEST_MOVED)


class ReplayWatch:
    """Other people's modules may depend on state that we cannot see, so their replays are sampled.

    The CPU tells at once. A GPU's answer is read in a later pass, when it has arrived.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._comparisons: list[tuple[str, Tensor, Tensor]] = []
        self._verdicts: list[tuple[list[str], Tensor, Mark]] = []

    def compare(self, name: str, expected: Tensor, storage: torch.UntypedStorage) -> None:
        self._comparisons.append((name, expected, sample(storage)))
        if not self._device.is_accelerator:
            self.submit()
            self.raise_if_any_differed()

    def submit(self) -> None:
        if self._comparisons:
            (names, expected, found), self._comparisons = zip(*self._comparisons), []
            differs = (torch.stack(expected) != torch.stack(found)).any(1)
            self._verdicts.append((list(names), differs, self._device.mark()))

    def raise_if_any_differed(self) -> None:
        while self._verdicts:
            names, differs, mark = self._verdicts[0]
            flags = self._device.read_if_ready(differs, mark)
            if flags is None:
                return
            del self._verdicts[0]
            if any(flags):
                raise RuntimeError(
                    f"Recomputing {names[flags.index(True)]} gave other values than its forward, "
                    "so that step's gradients are wrong. The module depends on something outside "
                    "itself that changed before backward. Pass recompute=False."
                )
