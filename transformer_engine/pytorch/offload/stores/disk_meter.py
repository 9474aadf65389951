"""Counts the bytes that one device reads from the disk and writes to it, step by step."""

from typing import NamedTuple

from ....common.sizes import format_bytes
from ..platform.device import Device, Mark

_DAY = 24 * 60 * 60


class Traffic(NamedTuple):
    read: int = 0
    written: int = 0

    def since(self, earlier: "Traffic") -> "Traffic":
        return Traffic(self.read - earlier.read, self.written - earlier.written)


class DiskMeter:
    """Owns the totals, and what they were when the latest pass and step began.

    A step begins with the first pass after an optimizer has stepped.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._total = self._before_pass = self._before_step = Traffic()
        self._in_last_step: Traffic | None = None
        self._has_stepped = False  # since the latest pass began
        self._step_began: Mark = None  # if it is not the first, and anything had been written

    @property
    def in_a_step(self) -> Traffic:
        """Returns the latest whole step's, or the latest pass's if no optimizer is known."""
        return self._in_last_step or self._total.since(self._before_pass)

    def record(self, nbytes: int, writes: bool) -> None:
        read, written = self._total
        self._total = Traffic(read + nbytes * (not writes), written + nbytes * writes)

    def begin_pass(self) -> None:
        self._before_pass = self._total
        if self._has_stepped:
            self._step_began = self._device.mark() if self._total.written else None
            self._before_step, self._has_stepped = self._total, False

    def record_step(self) -> None:
        self._in_last_step, self._has_stepped = self._total.since(self._before_step), True

    def describe_wear(self) -> str | None:
        """Returns the writes of the step that has just ended, if any. It waits for the device."""
        if self._step_began is None or not (written := self.in_a_step.written):
            return None
        seconds = self._device.seconds(self._step_began, self._device.mark())
        terabytes = written / seconds * _DAY / 1e12
        return f"{format_bytes(written)} in each step, or {terabytes:,.1f} TB a day"
