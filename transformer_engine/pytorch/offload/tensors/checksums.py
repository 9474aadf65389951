"""Checksums of storages, and the watch that raises if one is not as it was."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch import autograd_state, optimizer_calls, private
from ..._torch.transforms import unobserved
from ..platform.device import Device, Mark, Stream
from ..platform.views import View, bytes_of

_WORD = 8  # bytes
# A checksum sums the columns of so many words: a prime, so that values that move change column.
_PRIMES = [n for n in range(32, 1000) if all(n % factor for factor in range(2, 32))]
_LARGE = 2**18  # words. More need many columns to keep a GPU busy, and fewer need a short checksum.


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
    widths = [n for n in _PRIMES if (n > 500 if words >= _LARGE else n < 64)]
    width = min(widths, key=lambda width: words % width) if words > widths[-1] else max(1, words)
    return width, words % width


def checksum_under(tensor: Tensor) -> Tensor:
    """Returns the checksum of the tensor's elements, and of nothing that lies between them."""
    view = View.of(tensor)
    if not tensor.numel():
        return torch.zeros(1, dtype=torch.int64, device=tensor.device)
    if view.extent > tensor.nbytes:
        return checksum(view.on(tensor.untyped_storage()).contiguous().untyped_storage())
    return checksum(tensor.untyped_storage(), *view.byte_range())


class Expected(NamedTuple):
    """A checksum that forward took."""

    values: Tensor
    stream: Stream  # the stream that computed it

    def differs_from(self, tensor: Tensor, device: Device) -> bool:
        """Returns whether the tensor has another checksum now. This waits for the device."""
        if self.values.device == device.where:
            device.hand_over(self.values, self.stream)
        return not torch.equal(checksum_under(tensor), self.values)


def too_late(name: str) -> str:
    """Returns the error for a replay that has not repeated its forward."""
    return (
        f"Could not recompute {name}: it gave other values than in forward, so this step's results "
        "are wrong. Discard them. It or something that it reads has changed too late for the plan "
        "to allow for that, as by an optimizer's step between forward and backward. Make the "
        "change after backward, or pass recompute=False."
    )


class ChecksumWatch(optimizer_calls.OptimizerWatcher):
    """Raises if values have changed unseen, before an optimizer can use what came of them.

    Replays, tiles and weights call ``compare`` and then ``submit``. The CPU tells at once. A GPU is
    asked when backward ends, and the host then waits only as far as the last comparison. It is
    asked sooner if an optimizer steps, and at once if a hook on a parameter could be one.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._parameters: Callable[[], Callable[[], Iterable[Tensor]] | None] = lambda: None
        self._comparisons: list[tuple[str, Tensor, Tensor]] = []
        self._has_unsubmitted = False
        self._marks: dict[Stream, Mark] = {}  # the end of each stream's last comparison
        self._asks_after: int | None = None  # the backward whose end will check the comparisons
        self._asks_at_once = True  # in that backward

    def follow(self, parameters: Callable[[], Iterable[Tensor]]) -> None:
        """Takes a method that lists what an optimizer may step.

        It is held weakly, since a gradient leads here, and no collector sees through ``.grad``.
        """
        self._parameters = weakref.WeakMethod(parameters)

    def compare(self, error: str, expected: Expected, found: Tensor) -> None:
        """Takes a checksum, and the message to raise if it is not the expected one."""
        self._device.hand_over(expected.values, expected.stream)
        self._comparisons.append((error, expected.values, found))
        self._has_unsubmitted = True

    def submit(self) -> None:
        """Checks the new comparisons, now or when backward ends. Call it on their stream."""
        if not self._has_unsubmitted:
            return
        self._mark()
        task = autograd_state.backward_id()
        if self._device.is_accelerator and task is not None and task != self._asks_after:
            with private.no_torch_function():
                parameters = (self._parameters() or tuple)()
                self._asks_at_once = any(map(autograd_state.is_stepped_in_backward, parameters))
            optimizer_calls.watch(self)
            autograd_state.after_backward(self.raise_if_any_differed)
            self._asks_after = task
        if self._asks_at_once or task is None:
            self.raise_if_any_differed()

    def submit_later(self) -> None:
        """Leaves a GPU's new comparisons for the next check, so that forward need not wait."""
        if self._has_unsubmitted:
            self._mark()
        if not self._device.is_accelerator:
            self.raise_if_any_differed()

    def _mark(self) -> None:
        self._marks[self._device.stream()] = self._device.mark()
        self._has_unsubmitted = False

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.raise_if_any_differed()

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
            errors = [error for error, *pair in comparisons if differs and not torch.equal(*pair)]
        self._comparisons, self._marks, self._has_unsubmitted = [], {}, False
        if differs:
            raise RuntimeError(errors[0])
