"""How many bytes of saved tensors the device has room for: what ``"auto"`` means."""

from .depot import Depot

USABLE_SHARE = 0.9  # the rest is for fragmentation, and for libraries that allocate on their own
_UNSEEN_SHARE = 0.25  # of the device, for the loss, when the allocator's peak tells nothing
_TOLERATED_GROWTH = 0.02


class Headroom:
    """Learns from the first step what is needed besides the saved tensors."""

    def __init__(self, depot: Depot) -> None:
        self._depot = depot
        self._at_start = depot.device.memory()
        self._standing = self._at_start.used - depot.gauge.resident
        self._capacity = self._at_start.capacity
        self._most_seen = 0
        self._working = 0

    def sample(self) -> None:
        self._most_seen = max(self._most_seen, self._depot.device.used_bytes())

    def finish_first_step(self) -> None:
        """Resetting the allocator's peak would spoil the user's own measurements, so we do not."""
        self.sample()
        peak = self._depot.device.memory().peak
        if peak <= self._at_start.peak:
            peak = min(peak, self._most_seen + int(_UNSEEN_SHARE * self._capacity))
        self._working = max(0, peak - self._standing - self._depot.gauge.peak)

    def look_again(self) -> None:
        """Before each pass. Optimizer state appears between steps, when no activations are held."""
        memory = self._depot.device.memory()
        standing = memory.used - self._depot.gauge.resident
        shrinkage = standing - self._standing + self._capacity - memory.capacity
        if shrinkage > _TOLERATED_GROWTH * self._capacity:
            self._standing, self._capacity = standing, memory.capacity

    def budget(self, scale: float) -> int:
        working = self._working * max(1.0, scale)
        return max(0, int(USABLE_SHARE * self._capacity - self._standing - working))
