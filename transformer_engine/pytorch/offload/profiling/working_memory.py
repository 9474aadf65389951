"""Measures working memory: what a step allocates on the device besides its saved tensors.

The allocator knows only its highest peak, which may be an old one. Resetting it would spoil the
user's own measurements. So ``AllocatorWatch`` reads it often, and bounds what happened in between.
"""

import contextlib
import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from ..platform.device import Device
from ..tensors.ledger import Ledger
from ..tensors.log import PassLog

_BUCKET_RATIO = 1.1  # batches within this ratio of each other share their measurements
_FIRST_LOOKS = 3  # so many passes are watched at each size: one more than is remembered


class Bounds(NamedTuple):
    """Holds a lower and an upper bound on a number of bytes."""

    low: float = 0
    high: float = 0

    def merged(self, other: "Bounds") -> "Bounds":
        return Bounds(max(self.low, other.low), max(self.high, other.high))

    def above(self, base: int) -> "Bounds":
        return Bounds(max(0, self.low - base), max(0, self.high - base))


class PhaseMemory:
    """Estimates the working memory of one phase of a step, by the scale of the batch."""

    def __init__(self) -> None:
        self._seen: dict[int, deque[tuple[float, float]]] = {}  # scales and bytes, by size bucket

    def at(self, scale: float) -> int:
        if seen := self._seen.get(_bucket(scale)):
            return int(_highest(seen, scale))
        points = [(seen[-1][0], _highest(seen, seen[-1][0])) for seen in self._seen.values()]
        below = max((point for point in points if point[0] < scale), default=None)
        above = min((point for point in points if point[0] > scale), default=None)
        if below is None:  # some of it may not shrink with the batch
            return 0 if above is None else int(above[1])
        if above is None:
            return int(below[1] * scale / below[0])
        way = (scale - below[0]) / (above[0] - below[0])
        return int(below[1] + way * (above[1] - below[1]))

    @property
    def largest_scale(self) -> float:
        """Returns the largest scale that has been measured, or 0."""
        return max((then for seen in self._seen.values() for then, _ in seen), default=0.0)

    def is_known_at(self, scale: float) -> bool:
        return len(self._seen.get(_bucket(scale), ())) == _FIRST_LOOKS

    def record(self, scale: float, bounds: Bounds, may_fall: bool) -> None:
        """Records a measurement. The estimate moves only as far as ``bounds`` force it to."""
        nbytes = bounds.high
        if self._seen:
            nbytes = max(bounds.low, min(self.at(scale), bounds.high if may_fall else math.inf))
        self._seen.setdefault(_bucket(scale), deque(maxlen=_FIRST_LOOKS)).append((scale, nbytes))


def _bucket(scale: float) -> int:
    return round(math.log(scale, _BUCKET_RATIO))


def _highest(seen: deque[tuple[float, float]], scale: float) -> float:
    """Returns the higher of the last two measurements, so a passing allocation is forgotten."""
    return max(nbytes * scale / then for then, nbytes in list(seen)[1 - _FIRST_LOOKS :])


class MemoryObservation(NamedTuple):
    """Holds a watched step's working memory in each phase, above its pass's static memory."""

    log: PassLog  # of the watched pass
    forward: Bounds
    loss: Bounds  # from the last layer's forward to its backward
    backward: Bounds  # above the gradients too
    is_own_backward: bool  # False if another pass's backward was watched, which may need less
    peak: Bounds  # of all that was allocated

    def at_worst(self) -> "MemoryObservation":
        forward, loss, backward = (
            Bounds(phase.high, phase.high) for phase in (self.forward, self.loss, self.backward)
        )
        return self._replace(forward=forward, loss=loss, backward=backward)


class WorkingMemory:
    """Holds the working memory of each phase, for one calibration."""

    def __init__(self) -> None:
        self.forward = PhaseMemory()
        self.loss = PhaseMemory()
        self.backward = PhaseMemory()

    def record(self, seen: MemoryObservation, scale: float, scale_of_loss: float) -> None:
        self.forward.record(scale, seen.forward, may_fall=True)
        self.loss.record(scale_of_loss, seen.loss, seen.is_own_backward)
        self.backward.record(scale, seen.backward, seen.is_own_backward)


class AllocatorWatch:
    """Follows the allocator from one pass's forward to the end of the next backward.

    It owns the bounds, for each phase, on the most that was allocated besides the resident bytes.
    The ledger calls ``sample`` whenever those change, and the passes say where the step has got.
    """

    def __init__(self, device: Device, ledger: Ledger, log: PassLog) -> None:
        self._device = device
        self._ledger = ledger
        self._log = log
        self._forward = Bounds()
        self._loss: Bounds | None = None  # until backward reaches a layer
        self._backward = Bounds()
        self._is_own_backward = False
        self._last = device.usage()
        self._other = self._last.used - ledger.resident
        self._recent = Bounds()
        self._peak = Bounds()

    def sample(self, growth: int = 0, was_one_off: bool = False) -> None:
        """Reads the allocator. The resident bytes have just grown by ``growth``.

        What came and went since the last reading does not count if it ``was_one_off``.
        """
        now = self._device.usage()
        last = now if was_one_off else self._last
        resident = self._ledger.resident
        other = now.used - resident
        at_peak = now.peak - (resident - growth)
        if now.peak > last.peak:
            bounds = Bounds(now.peak - max(resident, resident - growth), at_peak)
            peak = Bounds(now.peak, now.peak)
        else:  # at worst, all that was allocated since then came before anything was freed
            bounds = Bounds(other, min(at_peak, self._other + now.taken - last.taken))
            peak = Bounds(now.used, min(now.peak, last.used + now.taken - last.taken))
        self._peak = self._peak.merged(peak).merged(Bounds(now.used, now.used))
        self._recent = self._recent.merged(bounds).merged(Bounds(other, other))
        self._last, self._other = now, other

    def record_claim(self, other_bytes: int) -> None:
        """Takes room that saved tensors have had to leave, whether or not it was then used."""
        self._recent = self._recent.merged(Bounds(0, other_bytes))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.sample()
        yield
        self._last = self._device.usage()

    def record_forward(self) -> None:
        self._forward = self._forward.merged(self._take())

    def record_loss(self, log: PassLog) -> None:
        """Ends the loss phase. Only the first counts, since a later one includes gradients."""
        recent = self._take()
        if self._loss is None:
            self._loss, self._is_own_backward = recent, log is self._log

    def record_backward(self) -> None:
        self._backward = self._backward.merged(self._take())

    def finish(self, static_before: int, static_after: int) -> MemoryObservation | None:
        if self._loss is None:
            return None
        self.sample()
        return MemoryObservation(
            self._log,
            self._forward.above(static_before),
            self._loss.above(static_before),
            self._backward.above(max(static_before, static_after)),
            self._is_own_backward,
            self._peak,
        )

    def _take(self) -> Bounds:
        self.sample()
        recent, self._recent = self._recent, Bounds()
        return recent
