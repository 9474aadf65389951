"""Works out how many bytes of saved tensors the device can hold, which is what ``"auto"`` means.

That is the memory model's usable bytes, less the *static* memory that is there when the pass begins
(weights, optimizer state, other passes' logits), the gradients that are still to come, and the
step's working memory.
"""

from ....common.sizes import format_bytes
from ..plan.records import ActivationLimit
from ..plan.saved_tensors import STRETCH_SHARE, limit_within
from ..platform.device import Usage, may_expand_segments
from ..platform.notices import Topic
from ..profiling.prediction import Forecast, rounded_up
from ..profiling.working_memory import AllocatorWatch, MemoryObservation, WorkingMemory
from ..tensors.log import PassLog
from ..tensors.resources import DeviceResources
from .gradients import Gradients
from .memory import MemoryModel

_UNMEASURED_SHARE = 0.05  # of the free memory, which a pass may take before its loss is known
_PASSES_BETWEEN_WATCHES = 32


class ActivationLimiter:
    """Owns what one engine's latest pass has shown of the device, and any watch on that pass.

    The budget calls ``begin_pass``. The pass asks for its ``limit`` and, at each layer, for any
    ``shortfall``. It may have itself watched, and calls ``end_backward``.
    """

    def __init__(self, resources: DeviceResources, memory: MemoryModel) -> None:
        self.memory = memory
        self.watch: AllocatorWatch | None = None
        self.observed: MemoryObservation | None = None  # in this step
        self.latest_needs = 0, 0, 0  # the working memory of forward, the loss and backward
        self.static = 0
        self.has_new_placement = False  # in the latest pass, which changes what layers prefetch
        self.has_run_out = False  # of memory, in the latest pass
        self.is_cautious = False  # the pass before the latest did
        self._unexpected_oom = False  # that pass should have fitted, by its working memory
        self._device, self._ledger = resources.device, resources.ledger
        self._notices = resources.notices
        self.gradients = Gradients(self._device)
        self._is_loss_tight = False  # the loss has been what left too few bytes available
        self._capacity = 0
        self._at_start = Usage(0, 0, 0)
        self._left_by_a_pass = 0  # outside its layers, until its backward
        self._expected = 0  # the most besides the resident bytes, in a layer
        self._allowed_margin = 0
        self._planned: tuple[WorkingMemory, Forecast] | None = None  # what the latest pass went by
        self._had_room = False  # for any saved tensors beside its loss
        self._is_unfinished = False  # no backward has ended since the latest pass began
        self._unwatched = 0  # passes in a row

    # Before a pass's layers

    def begin_pass(self, waiting: int) -> None:
        self.watch = self._ledger.probe = None
        usage = self._device.usage()
        static = usage.used - self._ledger.resident
        ran_out = self.has_run_out or (self._is_unfinished and self._shows_failure(usage, waiting))
        self.memory.begin_pass(static)
        if ran_out and self._unexpected_oom:  # holding nothing did not help, so no margin would
            self.memory.count_failures(-1)
        self._unexpected_oom = ran_out and self._should_have_fitted()
        if self._unexpected_oom:
            self.memory.count_failures(1)
        if waiting:
            self._left_by_a_pass = max(0, static - self.static)
        else:
            self.observed = None
        self.gradients.begin_pass(usage, static, waiting)
        self._capacity = self._device.capacity()
        self.memory.record_usage(usage)
        if not waiting:
            self._guard_loss()
        self._at_start, self.static = usage, static
        self._unwatched += 1
        self._planned, self._had_room = None, False
        self.is_cautious, self.has_run_out, self._is_unfinished = ran_out, False, True

    def _guard_loss(self) -> None:
        is_fragmented = bool(self.memory.fragmented_bytes(self._capacity))
        self.gradients.guard_the_loss(self._capacity, self._is_loss_tight and is_fragmented)

    def _shows_failure(self, usage: Usage, waiting: int) -> bool:
        """The allocator empties its cache before it fails, and then the graph is let go."""
        start = self._at_start
        return usage.failures > start.failures or (usage.flushes > start.flushes and not waiting)

    def _should_have_fitted(self) -> bool:
        """Returns whether the previous pass had room, and was no larger than a measured one."""
        if self._planned is None or not self._had_room:
            return False
        needs, forecast = self._planned
        return forecast.scale <= rounded_up(needs.forward.largest_scale or forecast.scale)

    def unmeasured_limit(self) -> ActivationLimit:
        free = max(0, min(self._capacity, self.memory.limit) - self.static) * (not self.is_cautious)
        return ActivationLimit(int(_UNMEASURED_SHARE * free), int(_UNMEASURED_SHARE * free))

    def expect(self, other_bytes: float) -> None:
        """Takes the most that a layer should find allocated besides the saved tensors."""
        self._expected = int(other_bytes)
        self._allowed_margin = self.memory.margin(self._capacity)

    def limit(
        self, needs: WorkingMemory, forecast: Forecast, passes: int, to_come: int
    ) -> ActivationLimit:
        """Returns it for all the ``passes`` in flight, of which ``to_come`` have yet to begin."""
        scale = rounded_up(forecast.scale)
        gradients = self.gradients.to_come
        in_the_loss = needs.loss.at(rounded_up(forecast.last_scale))
        self.latest_needs = needs.forward.at(scale), in_the_loss, needs.backward.at(scale)
        static = self.static + to_come * self._left_by_a_pass
        working = max(needs.forward.at(scale), gradients + needs.backward.at(scale))
        # With several passes, one's loss may come after another's gradients.
        loss = in_the_loss + gradients * (passes > 1)
        self.expect(static + working)
        self._planned = needs, forecast
        if self.is_cautious:
            return ActivationLimit(0, 0)
        if not needs.forward.largest_scale:
            return self.unmeasured_limit()
        free = self.memory.usable(self._capacity) - static
        stretched = self.memory.usable(self._capacity, STRETCH_SHARE * self._capacity) - static
        device_bytes = int(min(self._capacity, self.memory.limit))
        room = limit_within(free, stretched, working, loss, max(forecast.layer_bytes), device_bytes)
        self._had_room = room.between > 0
        if room.between < passes * sum(forecast.layer_bytes):
            self._advise_on_fragmentation()
            if loss > working and not self._is_loss_tight:
                self._is_loss_tight = True
                self._guard_loss()
        return room

    def _advise_on_fragmentation(self) -> None:
        if stranded := self.memory.fragmented_bytes(self._capacity):
            advice = (
                " To get that memory back, start the program with "
                "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
            )
            self._notices.warn(
                Topic.FRAGMENTATION,
                f"Up to {format_bytes(stranded)} of the device was free but in pieces, so the "
                f"activation budget has been lowered.{advice * may_expand_segments()}",
            )

    @property
    def is_watch_due(self) -> bool:
        return self.is_cautious or self._unwatched > _PASSES_BETWEEN_WATCHES

    def start_watching(self, log: PassLog) -> None:
        if self.watch is None:
            self.watch = AllocatorWatch(self._device, self._ledger, log)
            self._ledger.probe = self.watch.sample
            self._unwatched = 0

    # In its layers

    def shortfall(self) -> int:
        """Returns how much more has gone to other uses and the margin than was expected."""
        usage = self._device.usage()
        self.memory.record_usage(usage)
        margin = self.memory.margin(self._capacity)
        unforeseen = usage.used - self._ledger.resident - self._expected
        return max(0, unforeseen) + margin - self._allowed_margin

    # After them

    def end_backward(self, is_repeated: bool) -> None:
        """Takes the end of a backward, which ``is_repeated`` if its pass has had one before."""
        watch, self.watch, self._ledger.probe = self.watch, None, None
        usage = self._device.usage()
        static = usage.used - self._ledger.resident
        self.gradients.end_backward(usage, static, is_repeated)
        self._is_unfinished = False
        counted = static + self.gradients.prefetched
        if watch is not None and (seen := watch.finish(self.static, counted)) is not None:
            self.observed = seen
            self.latest_needs = int(seen.forward.high), int(seen.loss.high), int(seen.backward.high)
            if self._planned is not None:
                needs, forecast = self._planned
                seen = seen.at_worst() if self._unexpected_oom else seen
                for _ in range(1 + self.has_new_placement):  # so that the earlier one is forgotten
                    needs.record(seen, forecast.scale, forecast.last_scale)

    def known_peak(self) -> float:
        """Returns what the latest pass has surely had. The allocator's peak may be older."""
        peak = self._device.usage().peak
        watched = 0 if self.observed is None else self.observed.peak.low
        return max(watched, peak if peak > self._at_start.peak else 0)

    def record_measured(self, needs: WorkingMemory, log: PassLog) -> None:
        """Starts a new calibration's working memory. The watched pass may be another."""
        if self.observed is not None and self.observed.log.saved_bytes:
            scale = self.observed.log.saved_bytes / log.saved_bytes
            needs.record(self.observed, scale, scale)
