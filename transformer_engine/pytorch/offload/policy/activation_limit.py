"""How many bytes of saved tensors the device has room for: what ``"auto"`` means.

That is its capacity, less a ``Margin``, what is *standing* when the pass begins (weights, optimizer
state, other passes' logits), the gradients that are still to come, and the step's ``WorkingMemory``.
``memory_budget`` may put a *limit* in place of the first two.
"""

import math

from ..plan.records import ActivationLimit
from ..platform.device import Device, Usage
from ..profiling.prediction import Forecast, rounded_up
from ..profiling.working_memory import AllocatorWatch, MemoryObservation, WorkingMemory
from ..tensors.log import PassLog
from ..tensors.resources import DeviceResources
from .gradients import Gradients, LossGuard
from .margin import Margin

_USABLE_SHARE = 0.9  # for streamed weights
_OPTIMIZER_BYTES = 12  # for each trainable element: two moments and a gradient in float32
_UNMEASURED_SHARE = 0.05  # of the free memory, which a pass may take before its loss is known
_STRETCH_SHARE = 0.05  # of the device: half of the least margin
_SLACK_SHARE = 0.05  # of what a limit leaves free, for steps that differ from those measured
_CPU_SLACK_SHARE = 0.2  # where freed memory counts until it is given back
_GRAINS = 256  # room is rounded down to about this share of the device, so that plans are reused
_PASSES_BETWEEN_WATCHES = 32


def spare_bytes(device: Device, trained_elements: int) -> float:
    """What no step has needed so far, and an optimizer will not. Streamed weights may have it."""
    usable = _USABLE_SHARE * device.capacity()
    return usable - device.usage().peak - _OPTIMIZER_BYTES * trained_elements


class ActivationLimiter:
    """Owns what is known of the device as of the latest pass, and that pass's ``AllocatorWatch``, if any.

    The budget calls ``begin_pass``. The pass asks for its ``room`` and, at each layer, for any
    ``shortfall``. It may have itself watched, and calls ``end_backward``.
    """

    def __init__(self, resources: DeviceResources, limit: float = math.inf) -> None:
        self.limit = limit
        self.watch: AllocatorWatch | None = None
        self.observed: MemoryObservation | None = None  # in this step
        self.latest_needs = 0, 0, 0  # of the latest pass: in forward, in the loss and in backward
        self.static = 0
        self.is_cautious = False  # the previous pass ran out of memory
        self._was_misled = False  # and by its needs, it should not have
        self._device = resources.device
        self._ledger = resources.ledger
        self._margin = Margin(resources.notices)
        self.gradients = Gradients()
        self.loss_guard = LossGuard(self._device, self.gradients)
        self._capacity = 0
        self._at_start = self._device.usage()
        self._left_by_a_pass = 0  # outside its layers, until its backward
        self._expected = 0  # the most besides the resident bytes, in a layer
        self._allowed_margin = 0
        self._subject: tuple[WorkingMemory, Forecast] | None = (
            None  # the latest pass, if it has a plan
        )
        self._had_room = False  # for any saved tensors beside its loss
        self._is_unfinished = False  # no backward has ended since the latest pass began
        self._has_run_out = False
        self._unwatched = 0  # passes in a row

    def usable(self) -> int:
        """The most that is to be allocated, as things stand."""
        capacity = self._device.capacity()
        return int(min(capacity - self._margin.nbytes(capacity), self._ceiling))

    @property
    def _ceiling(self) -> float:
        share = _SLACK_SHARE if self._device.is_accelerator else _CPU_SLACK_SHARE
        static = min(self.static or self._device.usage().used, self.limit)
        return static + (1 - share) * (self.limit - static)

    def trim(self) -> None:
        """Under a limit, keeps what the CPU's allocator holds on to within the slack."""
        if self.limit < math.inf:
            self._device.tidy(int(self.limit - self._ceiling) // 4)

    # Before a pass's layers

    def begin_pass(self, waiting: int) -> None:
        self._stop_watching()
        usage = self._device.usage()
        static = usage.used - self._ledger.resident
        ran_out = self._has_run_out or (self._is_unfinished and self._shows_failure(usage, waiting))
        self._margin.begin_pass()
        if ran_out and self._was_misled:  # holding nothing did not help, so no margin would have
            self._margin.forgive()
        self._was_misled = ran_out and self._should_have_fitted()
        if self._was_misled:
            self._margin.record_failure()
        if waiting:
            self._left_by_a_pass = max(0, static - self.static)
        else:
            self.observed = None
        self.gradients.begin_pass(usage, static, waiting)
        self._capacity = self._device.capacity()
        self._margin.record_usage(usage)
        if not waiting:
            self._guard_loss()
        self._at_start, self.static = usage, static
        self._unwatched += 1
        self._subject, self._had_room = None, False
        self.is_cautious, self._has_run_out, self._is_unfinished = ran_out, False, True

    def _guard_loss(self) -> None:
        self.loss_guard.begin_step(self._capacity, self._margin.is_fragmented(self._capacity))

    def _shows_failure(self, usage: Usage, waiting: int) -> bool:
        """The allocator empties its cache before it fails, and then the graph is let go."""
        start = self._at_start
        return usage.failures > start.failures or (usage.flushes > start.flushes and not waiting)

    def _should_have_fitted(self) -> bool:
        """Whether the previous pass had room, and was no larger than one that was measured."""
        if self._subject is None or not self._had_room:
            return False
        needs, forecast = self._subject
        return forecast.scale <= rounded_up(needs.forward.largest_scale or forecast.scale)

    def record_out_of_memory(self) -> None:
        self._has_run_out = True

    def unmeasured_room(self) -> ActivationLimit:
        free = 0 if self.is_cautious else max(0, min(self._capacity, self.limit) - self.static)
        return ActivationLimit(int(_UNMEASURED_SHARE * free), int(_UNMEASURED_SHARE * free))

    def room(
        self, needs: WorkingMemory, forecast: Forecast, passes: int, to_come: int
    ) -> ActivationLimit:
        """For all the passes in flight together, of which so many have yet to begin."""
        scale = rounded_up(forecast.scale)
        gradients = self.gradients.to_come
        in_the_loss = needs.loss.at(rounded_up(forecast.last_scale))
        self.latest_needs = needs.forward.at(scale), in_the_loss, needs.backward.at(scale)
        static = self.static + to_come * self._left_by_a_pass
        working = max(needs.forward.at(scale), gradients + needs.backward.at(scale))
        # With several passes, one's loss may come after another's gradients.
        loss = in_the_loss + gradients * (passes > 1)
        self._expected = static + working
        self._allowed_margin = self._margin.nbytes(self._capacity)
        self._subject = needs, forecast
        if self.is_cautious:
            return ActivationLimit(0, 0)
        if not needs.forward.largest_scale:
            return self.unmeasured_room()
        usable = self._capacity - self._allowed_margin
        free = int(min(usable, self._ceiling)) - static
        grain = 1 << (int(min(self._capacity, self.limit)) // _GRAINS).bit_length() >> 1 or 1
        between = max(0, free - max(loss, working)) // grain * grain
        self._had_room = between > 0
        if between < passes * sum(forecast.layer_bytes):
            self._margin.advise(self._capacity)
            if loss > working and not self.loss_guard.is_loss_tight:
                self.loss_guard.is_loss_tight = True
                self._guard_loss()
        # One layer runs while the next is on its way. More would only fragment the memory.
        layer = max(forecast.layer_bytes)
        cap = min(free - working, between + 2 * layer + grain)
        # Room for less than a layer costs so much time that it is worth some of the margin.
        stretched = int(min(usable + _STRETCH_SHARE * self._capacity, self._ceiling))
        stretched -= static + working
        cap = max(0, cap, min(stretched, layer + 2 * grain))
        return ActivationLimit(cap // grain * grain, between)

    def wants_watch(self, needs: WorkingMemory, forecast: Forecast) -> bool:
        return (
            self.is_cautious
            or self._unwatched > _PASSES_BETWEEN_WATCHES
            or not needs.forward.is_known_at(forecast.scale)
        )

    def start_watching(self, log: PassLog) -> None:
        if self.watch is None:
            self.watch = AllocatorWatch(self._device, self._ledger, log)
            self._ledger.probe = self.watch.sample
            self._unwatched = 0

    # In its layers

    def shortfall(self) -> int:
        """By how much more memory has gone to other uses than the room allowed for."""
        usage = self._device.usage()
        self._margin.record_usage(usage)
        unforeseen = usage.used - self._ledger.resident - self._expected
        return max(0, unforeseen) + self._margin.nbytes(self._capacity) - self._allowed_margin

    # After them

    def end_backward(self, is_repeated: bool) -> None:
        """It is repeated if the same pass has had one before."""
        watch = self.watch
        self._stop_watching()
        usage = self._device.usage()
        static = usage.used - self._ledger.resident
        self.gradients.end_backward(usage, static, is_repeated)
        self._is_unfinished = False
        if watch is not None:
            self.observed = watch.finish(self.static, static)
            if (seen := self.observed) is not None:
                self.latest_needs = (
                    int(seen.forward.high),
                    int(seen.loss.high),
                    int(seen.backward.high),
                )
            if self.observed is not None and self._subject is not None:
                needs, forecast = self._subject
                seen = self.observed.at_worst() if self._was_misled else self.observed
                needs.note(seen, forecast.scale, forecast.last_scale)

    def known_peak(self) -> float:
        """What the latest pass has certainly had allocated. The allocator's peak may be older."""
        peak = self._device.usage().peak
        watched = 0 if self.observed is None else self.observed.peak.low
        return max(watched, peak if peak > self._at_start.peak else 0)

    def record_measured(self, needs: WorkingMemory, log: PassLog) -> None:
        """Starts the needs of a new calibration. Another pass may be the one that was watched."""
        if self.observed is not None and self.observed.log.saved_bytes:
            scale = self.observed.log.saved_bytes / log.saved_bytes
            needs.note(self.observed, scale, scale)

    def _stop_watching(self) -> None:
        self.watch = self._ledger.probe = None
