"""Estimates the size of a step's gradients for ``"auto"``, from the allocator's figures alone."""

from ..platform.device import Device, Usage

_LARGE_SHARE = 0.01  # of the device


class Gradients:
    """Tracks the bytes that a backward leaves behind. Those freed since then are ``to_come``."""

    def __init__(self, device: Device) -> None:
        self._device, self._guards = device, False
        self.to_come = 0
        self.accumulate = False  # some pass has begun with the last one's gradients still there
        self.known_to_come: int | None = None  # from the parameters, if the allocator would mislead
        self.prefetched = 0  # the part of that which the pass will prefetch, and not leave behind
        self._unknown = 0  # what the last backward left behind besides known_to_come
        self._nbytes = 0
        self._static_before = 0  # static memory when the step began
        self._static_after = 0  # static memory at the end of the last backward
        self._freed = 0  # all the bytes that had been freed by then

    def begin_pass(self, usage: Usage, static: int, waiting: int) -> None:
        if waiting:
            return
        # Optimizer state may have taken their place, so static memory alone does not tell.
        freed = usage.taken - usage.used - self._freed
        self.to_come = max(0, min(self._nbytes, freed), self._static_after - static)
        if self.known_to_come is not None:
            self.to_come = self.known_to_come + self._unknown
        self.accumulate |= 2 * self.to_come < self._nbytes
        self._static_before = static

    def accumulated_bytes(self, nbytes: int) -> int:
        """Returns how much of ``nbytes`` of gradients was accumulated by earlier microbatches."""
        return max(0, nbytes - max(0, self._static_after - self._static_before))

    def end_backward(self, usage: Usage, static: int, is_repeated: bool) -> None:
        if is_repeated and static < self._static_after:
            return  # what a retained graph kept of its loss counts as gradients
        growth = static - self._static_before
        if self.known_to_come is not None:
            self._unknown = max(0, growth - self.known_to_come)
        self._nbytes = growth if self.to_come >= self._nbytes else max(growth, self._nbytes)
        self.to_come = 0
        self._static_after, self._freed = static, usage.taken - usage.used

    def guard_the_loss(self, capacity: int, is_at_risk: bool) -> None:
        """Keeps new gradients out of the large blocks that the next microbatch's loss will need.

        The allocator would carve them from those blocks, which it could then neither reuse whole
        nor give back. So it gives them back first: before the step, and after its first loss.
        """
        self._guards = is_at_risk and self.accumulate and self.to_come > _LARGE_SHARE * capacity
        if self._guards:
            self._device.empty_cache()

    def end_loss(self) -> None:
        if self._guards:
            self._guards = False
            self._device.empty_cache()
