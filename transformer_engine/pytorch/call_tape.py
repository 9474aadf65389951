"""The record of a checkpoint's first run, from which each second run reads in the same order."""

from collections import Counter
from collections.abc import Hashable
from typing import Generic, TypeVar

_Call = TypeVar("_Call")


class CallTape(Generic[_Call]):
    """Holds each module's calls in one checkpoint, and how far the second run has come."""

    def __init__(self) -> None:
        self.calls: dict[Hashable, list[_Call]] = {}
        self._run: Hashable = None
        self._played: Counter[Hashable] = Counter()

    def record(self, module: Hashable, call: _Call) -> None:
        self.calls.setdefault(module, []).append(call)

    def next_index(self, module: Hashable, run: Hashable) -> int:
        """Counts a call of the module, and returns how many it had before in this second run."""
        if run != self._run:
            self._run, self._played = run, Counter()
        self._played[module] += 1
        return self._played[module] - 1
