"""Holds a pass's offloads back until the plan's next burst. See Note [Windows]."""

import math

from ..plan.records import Burst
from ..plan.windows import first_fit
from ..tensors.log import SavedStorage

_LOOKS_AHEAD = 64  # how many storages are searched for those that fill the rest of a burst


class Pacer:
    """Queues storages to offload, oldest first. Its methods return those to offload now."""

    def __init__(self) -> None:
        self._waiting: dict[SavedStorage, None] = {}
        self._burst: Burst | None = None  # of the open layer, until it has been started
        self._holds_back = False
        self._spare_bytes = 0.0  # what the last burst left unused

    def expect(self, burst: Burst | None) -> None:
        self._burst = burst
        self._holds_back = burst is not None

    def schedule(self, storages: list[SavedStorage]) -> list[SavedStorage]:
        if not self._holds_back:
            return self.flush() + storages
        self._waiting |= dict.fromkeys(storages)
        return []

    def after(self, nodes: float) -> list[SavedStorage]:
        """Starts the burst if it is due after so many ``nodes``, which is inf once a layer ends."""
        burst = self._burst
        if burst is None or nodes <= (burst.after_nodes or 0):
            return []
        self._burst = None
        if burst.nbytes == math.inf:
            self._holds_back = False
            return self.flush()
        is_same_window = burst.after_nodes is None  # no read has come since the last burst
        self._spare_bytes = burst.nbytes + (self._spare_bytes if is_same_window else 0.0)
        waiting = [saved for saved in self._waiting if saved.awaits_offload]
        sizes = [saved.nbytes for saved in waiting[:_LOOKS_AHEAD]]
        chosen = [waiting[place] for place in first_fit(sizes, self._spare_bytes)]
        self._spare_bytes -= sum(saved.nbytes for saved in chosen)
        self._waiting = dict.fromkeys(saved for saved in waiting if saved not in chosen)
        return chosen

    def flush(self) -> list[SavedStorage]:
        waiting, self._waiting = self._waiting, {}
        return [saved for saved in waiting if saved.awaits_offload]
