"""What ``"auto"`` knows of a step's gradients, from the allocator's figures alone."""

from ..platform.device import Device, Usage

_LARGE_SHARE = 0.01  # of the device


class Gradients:
    """What a backward leaves behind. It is to come if it has been freed since the last one."""

    def __init__(self) -> None:
        self.to_come = 0
        self.accumulate = False  # some pass has begun with them still there
        self.known_to_come: int | None = None  # the model's own, if the allocator would mislead
        self._unknown = 0  # what the last backward left behind besides those
        self._nbytes = 0
        self._static_before = 0  # when the step began
        self._static_after = 0  # at the end of the last backward...
        self._freed = 0  # ...and all that had been freed by then

    def begin_pass(self, usage: Usage, static: int, waiting: int) -> None:
        if waiting:
            return
        # Optimizer state may have taken their place, so it is not enough to see less standing.
        freed = usage.taken - usage.used - self._freed
        self.to_come = max(0, min(self._nbytes, freed), self._static_after - static)
        if self.known_to_come is not None:
            self.to_come = self.known_to_come + self._unknown
        self.accumulate |= 2 * self.to_come < self._nbytes
        self._static_before = static

    def kept(self, nbytes: int) -> int:
        """Of so many bytes of them now, those that were there already when the step began."""
        return max(0, nbytes - max(0, self._static_after - self._static_before))

    def end_backward(self, usage: Usage, static: int, is_repeated: bool) -> None:
        if is_repeated and static < self._static_after:
            return  # what a retained graph kept of its loss counts with them
        growth = static - self._static_before
        if self.known_to_come is not None:
            self._unknown = max(0, growth - self.known_to_come)
        self._nbytes = growth if self.to_come >= self._nbytes else max(growth, self._nbytes)
        self.to_come = 0
        self._static_after, self._freed = static, usage.taken - usage.used


class LossGuard:
    """Keeps new gradients out of the large blocks that the next microbatch's loss will need.

    The allocator would carve them from those blocks, which it could then neither reuse whole nor
    give back. So the guard has it give them back first: before the step, and after its first loss.
    """

    def __init__(self, device: Device, gradients: Gradients) -> None:
        self.is_loss_tight = False  # it has been what left too little room
        self._device = device
        self._gradients = gradients
        self._is_on = False

    def begin_step(self, capacity: int, is_fragmented: bool) -> None:
        gradients = self._gradients
        are_in_the_way = gradients.accumulate and gradients.to_come > _LARGE_SHARE * capacity
        self._is_on = self.is_loss_tight and is_fragmented and are_in_the_way
        if self._is_on:
            self._device.empty_cache()

    def end_loss(self) -> None:
        if self._is_on:
            self._is_on = False
            self._device.empty_cache()
