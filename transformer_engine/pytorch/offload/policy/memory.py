"""The one account of how much of a device's memory may be used, and how much of that is free."""

import math
from collections import deque
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from ..plan.step_records import LEAST_MARGIN, MemoryEstimate
from ..platform.device import Device, Usage
from .inventory import Census

_FRAGMENTATION_FACTOR = 1.5  # the next pass may fare worse than any so far
_PASSES_REMEMBERED = 64
_SLACK = 0.05  # of what a limit leaves free, for steps that differ from those measured
_CPU_SLACK = 0.2  # where freed memory counts until it is given back


class MemoryModel:
    """Owns a device's limit and its margin, for all the models and contexts that use the device.

    The *margin* is the part of the device that is left alone. It grows with the fragmentation that
    the allocator reports, and with passes that ran out of memory although they should have fitted.
    """

    def __init__(self, device: Device) -> None:
        self.limits: WeakKeyDictionary[object, float] = WeakKeyDictionary()  # by who named each
        self._device = device
        self._static = 0  # what was allocated when the latest pass began, but for saved tensors
        self._stranded = deque([0], maxlen=_PASSES_REMEMBERED)  # the most in each pass
        self._failures = 0  # that have not yet been forgiven
        self._passes_since_failure = 0

    @property
    def limit(self) -> float:
        """Returns the lowest ``memory_budget`` of any model, which holds for them all."""
        return min(self.limits.values(), default=math.inf)

    def usable(self, capacity: int | None = None, from_the_margin: float = 0) -> int:
        """Returns the most that is to be allocated. Asking the device's capacity takes a while."""
        capacity = self._device.capacity() if capacity is None else capacity
        return int(min(capacity - self.margin(capacity) + from_the_margin, self._ceiling()))

    def available(self) -> int:
        """Returns how much more may be allocated at this moment."""
        return self.usable() - self._device.usage().used

    def estimate(self, models: Sequence[Census], saved_bytes: int) -> MemoryEstimate:
        """Counts the models' tensors from their parameters, and asks the allocator for the rest."""
        self.trim()
        weights, gradients, state = map(sum, zip(*(model.whole for model in models)))
        resident = sum(sum(model.resident) for model in models)
        other = self._device.usage().used - saved_bytes - resident
        usable = self.usable()
        set_by = "memory_budget" if usable + 1 > self._ceiling() else "the device"
        return MemoryEstimate(usable, weights, gradients, state, other, set_by)

    def trim(self) -> None:
        """Keeps the freed memory that the CPU's allocator holds on to within a limit's slack."""
        if not self._device.is_accelerator and self.limits and self.limit < math.inf:
            self._device.tidy(int(self.limit - self._ceiling()) // 4)

    def _ceiling(self) -> float:
        slack = _SLACK if self._device.is_accelerator else _CPU_SLACK
        if (limit := self.limit) == math.inf:
            return limit
        static = min(self._static or self._device.usage().used, limit)
        return static + (1 - slack) * (limit - static)

    # The margin

    def margin(self, capacity: int) -> int:
        """Returns its bytes. One failure may be chance, and each later one doubles the extra."""
        least = LEAST_MARGIN * capacity
        for_failures = least * 2 ** (self._failures - 2) if self._failures > 1 else 0
        return int(max(least, _FRAGMENTATION_FACTOR * max(self._stranded)) + for_failures)

    def fragmented_bytes(self, capacity: int) -> int:
        """Returns the most that has lately been free but in pieces, if that widens the margin."""
        stranded = max(self._stranded)
        return stranded if stranded > LEAST_MARGIN * capacity else 0

    def begin_pass(self, static: int) -> None:
        self._static = static
        self._stranded.append(0)
        self._passes_since_failure += 1
        if self._failures and self._passes_since_failure > _PASSES_REMEMBERED << self._failures:
            self.count_failures(-1)

    def record_usage(self, usage: Usage) -> None:
        self._stranded[-1] = max(self._stranded[-1], usage.stranded)

    def count_failures(self, change: int) -> None:
        self._failures = max(0, self._failures + change)
        self._passes_since_failure = 0
