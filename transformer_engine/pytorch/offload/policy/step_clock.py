"""Times a model's whole steps by marks on the device's clock, and tells when they have settled."""

from typing import NamedTuple

from ..platform.device import Device, Mark

_FIRST_SETTLED = 3  # the first step measures, and the second times its plan
_SURELY_SETTLED = 10  # by when what still changes, as with the batch's length, always will
_PINNED_GROWTH = 1.02


class TimedStep(NamedTuple):
    """A step from its first layer to the optimizer's end, which leaves out loading the data."""

    began: Mark
    backward_ended: Mark
    ended: Mark
    microbatches: int
    tokens: int
    is_settled: bool  # it neither measured nor moved nor pinned, so later ones will be like it


class StepClock:
    """Owns the step that is under way, and the latest whole one. It never waits for the device."""

    def __init__(self, device: Device) -> None:
        self.number = 0  # of the step that began last
        self.backwards = 0  # in that step
        self.is_between_steps = True
        self.knows_an_optimizer = False
        self.latest: TimedStep | None = None
        self._device = device
        self._began: Mark = None
        self._backward_ended: Mark = None
        self._tokens, self._has_measured = 0, False
        self._before: tuple[object, int] = None, 0  # the previous step's placement and pinned bytes
        self._after: tuple[object, int] = self._before

    def begin_pass(self, tokens: int) -> None:
        if self.is_between_steps:
            self._began = self._backward_ended = self._device.mark()
            self._tokens, self._has_measured, self._before = 0, False, self._after
            self.number, self.backwards, self.is_between_steps = self.number + 1, 0, False
        self._tokens += tokens

    def end_backward(self, has_measured: bool) -> None:
        self._backward_ended = self._device.mark()
        self._has_measured |= has_measured
        self.backwards += 1

    def end_step(self, placement: object, pinned_bytes: int, by_an_optimizer: bool) -> None:
        """May be called again for the same step, since a model can have several optimizers."""
        if not self.number:
            return
        is_as_before = placement == self._before[0]
        is_as_before &= pinned_bytes <= _PINNED_GROWTH * self._before[1]
        is_settled = self.number >= (_FIRST_SETTLED if is_as_before else _SURELY_SETTLED)
        self.latest = TimedStep(
            self._began,
            self._backward_ended,
            self._device.mark() if by_an_optimizer else self._backward_ended,
            max(1, self.backwards),
            self._tokens,
            is_settled and not self._has_measured,
        )
        self._after, self.is_between_steps = (placement, pinned_bytes), True
        self.knows_an_optimizer |= by_an_optimizer
