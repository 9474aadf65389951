"""Counts the bytes that the engine holds on the device."""

import weakref
from collections import deque
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from ..platform.threads import LOCK


class Kind(IntEnum):
    """Says what some bytes are used for."""

    ACTIVATION = 0  # saved for backward, by forward or by a backward that builds a graph
    WEIGHT = 1  # from its layer's forward to its backward, with offload_weights
    # The device's copies of what lives elsewhere:
    STREAMED_WEIGHT = 2
    STREAMED_GRADIENT = 3
    STREAMED_STATE = 4  # an optimizer's


_FIRST_STREAMED = int(Kind.STREAMED_WEIGHT)  # a budget limits the kinds before it


class Charge(weakref.ref[Any]):
    """Counts bytes for as long as their owner lives. Only the ledger writes it."""

    __slots__ = ("kind", "nbytes")
    __eq__, __hash__ = object.__eq__, object.__hash__  # even once its owner has died
    kind: Kind
    nbytes: int


class Ledger:
    """Counts the bytes on one device by kind, over all passes, and their peaks in this step.

    Whatever holds device memory opens a ``Charge``, and amends it when the memory comes or goes.
    The policy and the report read the totals. The *resident* bytes are those that a budget limits.

    See Note [Interrupts] in ``handle`` for why an owner's death only queues its charge.
    """

    def __init__(self) -> None:
        self.peak = 0  # of the resident bytes
        self.probe: Callable[..., None] | None = None  # is told how much they have just grown
        self._resident = 0
        self._recent_peak = 0
        self._bytes = [0] * len(Kind)
        self._peaks = [0] * len(Kind)
        self._charges: dict[int, Charge] = {}
        self._ended: deque[Charge] = deque()
        self._end = self._ended.append

    @property
    def resident(self) -> int:
        if self._ended:
            self._close_ended()
        return self._resident

    def peak_of(self, kind: Kind) -> int:
        """Returns the peak of a streamed ``kind``. The others are counted together, in ``peak``."""
        return self._peaks[kind]

    def open(self, owner: object, kind: Kind) -> Charge:
        """Returns a new charge of no bytes, which ends when ``owner`` dies."""
        charge = Charge(owner, self._end)
        charge.kind = kind
        charge.nbytes = 0
        self._charges[id(charge)] = charge
        return charge

    def amend(self, charge: Charge, nbytes: int) -> None:
        if self._ended:
            self._close_ended()
        growth = nbytes - charge.nbytes
        charge.nbytes = nbytes
        if charge.kind >= _FIRST_STREAMED:
            kind = charge.kind
            of_kind = self._bytes[kind] = self._bytes[kind] + growth
            if of_kind > self._peaks[kind]:
                self._peaks[kind] = of_kind
            return
        resident = self._resident = self._resident + growth
        if resident > self._recent_peak:
            self._recent_peak = resident
        if resident > self.peak:
            self.peak = resident
        if self.probe is not None:
            self.probe(growth)

    def begin_step(self) -> None:
        self.peak = self.resident
        self._peaks = list(self._bytes)

    def take_recent_peak(self) -> int:
        """Returns the most resident bytes since the previous call."""
        if self._ended:
            self._close_ended()
        peak, self._recent_peak = self._recent_peak, self._resident
        return peak

    def _close_ended(self) -> None:
        with LOCK:  # a thread that reads an offloaded tensor may get here too
            while self._ended:
                charge = self._ended[0]
                nbytes, charge.nbytes = charge.nbytes, 0
                if charge.kind < _FIRST_STREAMED:
                    self._resident -= nbytes
                else:
                    self._bytes[charge.kind] -= nbytes
                self._charges.pop(id(charge), None)
                del self._ended[0]
