"""Checksums of storages, and the watch that compares every replay with its forward."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch import autograd_state
from ..._torch.transforms import unobserved
from ..platform.device import Device, Mark, Stream
from ..platform.views import View, bytes_of

_WORD = 8  # bytes
# A checksum sums the columns of so many words: a prime, so that values that move change column.
_WIDTHS = [n for n in range(500, 1000) if all(n % factor for factor in range(2, 32))]
_STRETCHES = 8
_SHORTEST_STRETCH = 2048  # words


def _words(storage: torch.UntypedStorage, start: int, shape: tuple[int, int], step: int) -> Tensor:
    """Returns a matrix of the storage's words, whose rows begin ``step`` words apart."""
    return View(torch.int64, torch.Size(shape), (step, 1), start, False, False).on(storage)


def checksum(storage: torch.UntypedStorage, start: int = 0, end: int | None = None) -> Tensor:
    """Returns a short vector that depends on every byte of the range, which it reads once."""
    end = storage.nbytes() if end is None else end
    first, last = -(-start // _WORD), end // _WORD
    width, rest = _width_for(last - first)
    # Each row overlaps the next by the few words that are left over, so one kernel covers them all.
    sums = _words(storage, first, ((last - first) // width, width + rest), width).sum(0)
    edges = (start, first * _WORD), (last * _WORD, end)
    odd_bytes = [bytes_of(storage, *edge) for edge in edges if edge[0] < edge[1]]
    return torch.cat([sums, *odd_bytes]) if odd_bytes else sums


@functools.lru_cache(maxsize=256)
def _width_for(words: int) -> tuple[int, int]:
    width = min(_WIDTHS, key=lambda width: words % width) if words > _WIDTHS[-1] else max(1, words)
    return width, words % width


def checksum_under(tensor: Tensor) -> Tensor:
    """Returns the checksum of the bytes from the tensor's first element to its last."""
    return checksum(tensor.untyped_storage(), *View.of(tensor).byte_range())


def sample(storage: torch.UntypedStorage, view: View) -> Tensor:
    """Returns a very cheap checksum: the sums of a few spread stretches, each a row or longer."""
    words = storage.nbytes() // _WORD
    row = view.shape[-1] * view.dtype.itemsize // _WORD + 1 if len(view.shape) > 1 else 0
    length = min(words, max(row, _SHORTEST_STRETCH))
    step = (words - length) // (_STRETCHES - 1)
    return _words(storage, 0, (_STRETCHES, length), step).sum(1)


class Expected(NamedTuple):
    """A checksum or a sample that forward took."""

    values: Tensor
    stream: Stream  # the stream that computed it


class ReplayWatch:
    """Raises if a replay read or made other values than its forward, before they can be applied.

    The engine owns it, and replays call ``compare`` and then ``submit``. The CPU tells at once. A
    GPU is asked when backward ends, and the host then waits only as far as the last replay.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._comparisons: list[tuple[str, Tensor, Tensor]] = []
        self._has_unsubmitted = False
        self._marks: dict[Stream, Mark] = {}  # the end of each stream's last comparison
        self._asks_after: int | None = None  # the backward whose end will check the comparisons
        self._asks_at_once = not device.is_accelerator

    def record_weight(self, weight: Tensor) -> None:
        """Makes checks immediate if an optimizer steps ``weight`` before backward ends."""
        if not self._asks_at_once and autograd_state.is_stepped_in_backward(weight):
            self._asks_at_once = True

    def compare(self, name: str, expected: Expected, found: Tensor) -> None:
        self._device.hand_over(expected.values, expected.stream)
        self._comparisons.append((name, expected.values, found))
        self._has_unsubmitted = True

    def submit(self) -> None:
        """Checks the new comparisons, now or when backward ends. Call it on their stream."""
        if not self._has_unsubmitted:
            return
        self._marks[self._device.stream()] = self._device.mark()
        self._has_unsubmitted = False
        task = autograd_state.backward_id()
        if self._asks_at_once or task is None:
            self.raise_if_any_differed()
        elif task != self._asks_after:
            autograd_state.after_backward(self.raise_if_any_differed)
            self._asks_after = task

    @unobserved
    def raise_if_any_differed(self) -> None:
        """Checks every comparison. It also runs before each pass, in case a backward failed."""
        if not self._comparisons:
            return
        if self._has_unsubmitted:  # a replay was cut short
            self._device.synchronize()
        for mark in self._marks.values():
            self._device.wait_for(mark)
        comparisons = self._comparisons
        _, expected, found = zip(*comparisons)
        with self._device.on_idle_stream():  # the current one may have much more queued
            differs = not torch.equal(torch.cat(expected), torch.cat(found))
            culprits = [name for name, *pair in comparisons if differs and not torch.equal(*pair)]
        self._comparisons, self._marks, self._has_unsubmitted = [], {}, False
        if differs:
            raise RuntimeError(
                f"Could not recompute {culprits[0]}: it gave other values than in forward, so this "
                "backward's gradients are wrong. Something that it reads was changed in place "
                "since then, as by an optimizer's step or a write to .data, or its kernel does not "
                "repeat itself. Make the change after backward, or pass recompute=False."
            )
