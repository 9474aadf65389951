"""Holds a pass's sends back until the plan's next burst. See Note [Windows]."""

import math

from ..plan.records import Burst
from ..plan.windows import first_fit
from ..tensors.log import SavedStorage

_LOOKS_AHEAD = 64  # storages, for those that fill the rest of a burst


class Pacer:
    """Owns the storages that are to be sent and have not been, oldest first.

    The pass tells it each layer's burst and how far that layer has come, and offers it whatever it
    would send. Each method returns the storages to send now.
    """

    def __init__(self) -> None:
        self._waiting: dict[SavedStorage, None] = {}
        self._burst: Burst | None = None  # of the open layer, until it has been started
        self._holds_back = False
        self._room = 0.0  # that the last burst left

    def expect(self, burst: Burst | None) -> None:
        self._burst = burst
        self._holds_back = burst is not None

    def add_candidate(self, storages: list[SavedStorage]) -> list[SavedStorage]:
        if not self._holds_back:
            return self.flush() + storages
        self._waiting |= dict.fromkeys(storages)
        return []

    def after(self, nodes: float) -> list[SavedStorage]:
        """So many of the layer's nodes have begun, or infinitely many if it has ended."""
        burst = self._burst
        if burst is None or nodes <= (burst.after_nodes or 0):
            return []
        self._burst = None
        if burst.nbytes == math.inf:
            self._holds_back = False
            return self.flush()
        is_same_window = burst.after_nodes is None  # no read has come since the last burst
        self._room = burst.nbytes + (self._room if is_same_window else 0.0)
        waiting = [saved for saved in self._waiting if saved.awaits_offload]
        sizes = [saved.nbytes for saved in waiting[:_LOOKS_AHEAD]]
        chosen = [waiting[place] for place in first_fit(sizes, self._room)]
        self._room -= sum(saved.nbytes for saved in chosen)
        self._waiting = dict.fromkeys(saved for saved in waiting if saved not in chosen)
        return chosen

    def flush(self) -> list[SavedStorage]:
        waiting, self._waiting = self._waiting, {}
        return [saved for saved in waiting if saved.awaits_offload]
