"""How many bytes of saved tensors the device has room for: what ``"auto"`` means."""

from ..platform.device import Device
from ..tensors.resources import DeviceResources

_USABLE_SHARE = 0.9  # the rest is for fragmentation, and for libraries that allocate on their own
_UNSEEN_SHARE = 0.25  # of the device, for the loss, when the allocator's peak tells nothing
_TOLERATED_GROWTH = 0.02
_OPTIMIZER_BYTES = 12  # for each trainable element: two moments and a gradient in float32


def spare_bytes(device: Device, trained_elements: int) -> float:
    """What no step has needed so far, and an optimizer will not. Streamed weights may have it."""
    memory = device.memory()
    return _USABLE_SHARE * memory.capacity - memory.peak - _OPTIMIZER_BYTES * trained_elements


class Headroom:
    """Learns what the device needs besides the saved tensors, and owns those figures.

    The budget policy calls ``sample`` during the first step and ``finish_first_step`` after it,
    and ``look_again`` before each later one. The plans ask it for a ``budget``.
    """

    def __init__(self, resources: DeviceResources) -> None:
        self._device = resources.device
        self._ledger = resources.ledger
        self._at_start = self._device.memory()
        self._standing = self._at_start.used - self._ledger.resident
        self._capacity = self._at_start.capacity
        self._most_seen = 0
        self._working = 0

    def sample(self) -> None:
        self._most_seen = max(self._most_seen, self._device.used_bytes())

    def finish_first_step(self) -> None:
        """Resetting the allocator's peak would spoil the user's own measurements, so we do not."""
        self.sample()
        peak = self._device.memory().peak
        if peak <= self._at_start.peak:
            peak = min(peak, self._most_seen + int(_UNSEEN_SHARE * self._capacity))
        self._working = max(0, peak - self._standing - self._ledger.peak)

    def look_again(self) -> None:
        """Before each pass. Optimizer state appears between steps, when no activations are held."""
        memory = self._device.memory()
        standing = memory.used - self._ledger.resident
        shrinkage = standing - self._standing + self._capacity - memory.capacity
        if shrinkage > _TOLERATED_GROWTH * self._capacity:
            self._standing, self._capacity = standing, memory.capacity

    def budget(self, scale: float) -> int:
        working = self._working * max(1.0, scale)
        return max(0, int(_USABLE_SHARE * self._capacity - self._standing - working))
