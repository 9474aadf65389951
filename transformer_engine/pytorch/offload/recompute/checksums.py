"""Checksums of storages, and a watch on replays that never makes the host wait."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..platform.device import Device, Mark, Stream
from ..platform.settings import SMALLEST_MOVED
from ..platform.views import bytes_of

_COLUMNS = 509  # a prime, so that shifted or transposed values land in other columns
_ROW_BYTES = 8 * _COLUMNS


def checksum(storage: torch.UntypedStorage, start: int = 0, end: int | None = None) -> Tensor:
    """It reads the bytes once, but for a last few that do not fill a row."""
    rows = ((storage.nbytes() if end is None else end) - start) // _ROW_BYTES
    words = bytes_of(storage, start, start + rows * _ROW_BYTES).view(torch.int64)
    return torch.sum(words.view(rows, _COLUMNS), 0, out=words.new_zeros(_COLUMNS))


class Sample(NamedTuple):
    """The checksum of a stretch in the middle of a storage, which costs next to nothing."""

    values: Tensor
    stream: Stream  # that it was taken on

    @classmethod
    def of(cls, storage: torch.UntypedStorage, device: Device) -> "Sample":
        start = (storage.nbytes() - SMALLEST_MOVED) // 16 * 8
        return cls(checksum(storage, start, start + SMALLEST_MOVED), device.stream())


class ReplayWatch:
    """Compares replays of other people's modules with samples of the originals.

    Those modules may depend on state that we cannot see. The engine owns the watch, and each replay
    calls ``compare``. The CPU tells at once. On a GPU the engine calls ``submit`` after a backward,
    and ``raise_if_any_differed`` before each pass, by when the answer may have arrived.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._comparisons: list[tuple[str, Sample, Sample]] = []
        self._verdicts: list[tuple[list[str], Tensor, Mark]] = []

    def compare(self, name: str, expected: Sample, storage: torch.UntypedStorage) -> None:
        self._comparisons.append((name, expected, Sample.of(storage, self._device)))
        if not self._device.is_accelerator:
            self.submit()
            self.raise_if_any_differed()

    def submit(self) -> None:
        if self._comparisons:
            names, expected, found = zip(*self._comparisons)
            self._comparisons = []
            differs = (self._stacked(expected) != self._stacked(found)).any(1)
            self._verdicts.append((list(names), differs, self._device.mark()))

    def _stacked(self, samples: tuple[Sample, ...]) -> Tensor:
        for values, stream in samples:
            self._device.hand_over(values, stream)
        return torch.stack([sample.values for sample in samples])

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
