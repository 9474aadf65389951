"""Records what the device did in one pass, as marks on its clock. Reading them waits for it."""

import contextlib
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import NamedTuple

from ..platform.device import Copy, Device, Mark, Stream, Transfer
from .ledger import Ledger


class Activity(Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    REPLAY = "recompute"
    CHECK = "check"  # the checksums of what forward drops
    STALL = "stall"
    SETUP = "setup"  # pinning and verification, which later steps do not repeat
    ELSEWHERE = "elsewhere"  # the loss, other microbatches, the optimizer


# Each wait for a copy makes two ticks, and an enum and a NamedTuple's constructor are both slow.
_STALL, _new = Activity.STALL, tuple.__new__


class Tick(NamedTuple):
    """Marks the start of an activity, which lasts until the next tick."""

    mark: Mark
    activity: Activity
    layer: int
    position: int
    peak_before: int  # the most bytes that were resident since the previous tick
    not_before: Mark = None  # if this is later than the mark, it is the time of the tick


class Span(NamedTuple):
    """Describes one activity, with its times in seconds since the pass began."""

    activity: Activity
    layer: int
    position: int
    start: float
    end: float
    resident_bytes: int


class TransferSpan(NamedTuple):
    """Describes one copy, with its times in seconds since the pass began."""

    outbound: bool
    nbytes: int
    start: float
    end: float


class Trace:
    """Holds the timeline of one pass: a list of ticks, and a list of copies.

    The runtime ticks as the pass goes from layer to layer, waits and replays interrupt that with
    ``during``, and ``DeviceResources`` adds the copies. The profile and the report read it.
    """

    def __init__(self, device: Device, ledger: Ledger) -> None:
        self._device = device
        self._ledger = ledger
        self._ticks: list[Tick] = []
        self._transfers: list[tuple[bool, int, Transfer]] = []

    def tick(self, activity: Activity, layer: int = -1, position: int = -1) -> None:
        peak = self._ledger.take_recent_peak()
        self._ticks.append(Tick(self._device.mark(), activity, layer, position, peak))

    @contextlib.contextmanager
    def during(self, activity: Activity) -> Iterator[None]:
        """Records ``activity`` for the length of the block, and then resumes the current one."""
        if not self._ticks:
            self.tick(Activity.ELSEWHERE)
        _, outer, layer, position, *_ = self._ticks[-1]
        self.tick(activity, layer, position)
        try:
            yield
        finally:
            self.tick(outer, layer, position)

    def wait(self, transfer: Transfer, stream: Stream) -> None:
        """Makes ``stream`` wait for ``transfer``, and records that as a stall."""
        if type(transfer) is not Copy or not self._ticks:
            with self.during(Activity.STALL):
                transfer.wait(stream)
            return
        if transfer.is_awaited_by(stream):
            return
        # Marks are costly, and the copy's own says when the stall ends.
        _, outer, layer, position, _, _ = self._ticks[-1]
        mark, peak = self._device.mark(), self._ledger.take_recent_peak()
        transfer.wait(stream)
        self._ticks += (
            _new(Tick, (mark, _STALL, layer, position, peak, None)),
            _new(Tick, (mark, outer, layer, position, self._ledger.resident, transfer.end)),
        )

    @property
    def is_in_a_layer(self) -> bool:
        return bool(self._ticks) and self._ticks[-1].activity is not Activity.ELSEWHERE

    @property
    def has_transfers(self) -> bool:
        return bool(self._transfers)

    def add_transfer(self, transfer: Transfer, nbytes: int, outbound: bool) -> None:
        self._transfers.append((outbound, nbytes, transfer))

    def spans(self) -> list[Span]:
        marks = [(tick.mark, tick.not_before) for tick in self._ticks]
        times = [max(self._since_start(m) for m in pair if m is not None) for pair in marks]
        return [
            Span(tick.activity, tick.layer, tick.position, start, end, following.peak_before)
            for tick, following, start, end in zip(self._ticks, self._ticks[1:], times, times[1:])
        ]

    def transfers(self, over_the_link: bool = False) -> list[TransferSpan]:
        """Returns the copies. ``over_the_link`` leaves out a GPU's copies to and from the disk."""
        takes_all = not (over_the_link and self._device.is_accelerator)
        return [
            TransferSpan(outbound, nbytes, *map(self._since_start, span))
            for outbound, nbytes, transfer in self._transfers
            if (takes_all or type(transfer) is Copy) and (span := transfer.span()) is not None
        ]

    def _since_start(self, mark: Mark) -> float:
        return self._device.seconds(self._ticks[0].mark, mark)


def seconds_in(spans: Iterable[Span], activity: Activity) -> float:
    return sum(span.end - span.start for span in spans if span.activity is activity)


def speed(transfers: list[TransferSpan], outbound: bool) -> float | None:
    """Returns the bytes per second while any copy ran, since copies to the disk may overlap."""
    busy = reached = 0.0
    chosen = sorted((s for s in transfers if s.outbound == outbound), key=lambda s: s.start)
    for transfer in chosen:
        busy += max(0.0, transfer.end - max(transfer.start, reached))
        reached = max(reached, transfer.end)
    return sum(transfer.nbytes for transfer in chosen) / busy if busy else None
