"""One model's side of the plan for a step: what it tells the planner, and what it learns."""

import contextlib
import math
from collections import Counter
from enum import Enum, auto
from typing import Any, NamedTuple

from ..plan import step, step_text
from ..plan.goals import Goal
from ..plan.placement import OffloadableBytes
from ..plan.records import ActivationLimit
from ..plan.step_records import BYTES_FOR_A_LOGIT, MemoryEstimate, StepLimits, StepPlan, StepProfile
from ..platform.notices import Topic
from ..platform.notices import log as logger
from ..profiling.layer_memory import Evidence, LayerFigures, LayerMemory
from ..tensors.ledger import Kind
from ..tensors.log import Memory, PassLog
from ..tiling.trials import Trials
from .activation_limit import ActivationLimiter
from .base import Surroundings
from .capped import LivePasses
from .inventory import Inventory
from .loss_room import LossRoom
from .overruns import Overruns
from .pace import Pace
from .second_logits import SecondLogits
from .step_clock import StepClock
from .tile_room import TileRoom

_BYTES_FOR_TWO_LOGITS = 80  # a student's and a teacher's, in a Jensen-Shannon divergence
_WRITTEN = {
    Kind.STREAMED_STATE: "optimizer state",
    Kind.STREAMED_GRADIENT: "gradients",
    Kind.STREAMED_WEIGHT: "trained weights",
}


class FirstInput(NamedTuple):
    """The hidden state that enters a pass's first layer."""

    nbytes: int = 0
    width: int = 1
    tokens: int = 0
    vocabulary: int = 0  # a guess at the width of the logits, if the model has a head
    is_one_sequence: bool = False  # so the batch cannot have fewer rows

    @property
    def logits(self) -> int:
        return self.tokens * self.vocabulary


class Phase(Enum):
    """What a pass is doing about its plan."""

    KEEPING = auto()  # the whole step fits, so it records and moves nothing
    GUESSING = auto()  # it goes by its first activation, until that layer ends
    PROBING = auto()  # it has no guess, so that layer records and verifies every replay
    MEASURING = auto()  # no calibration knows it: each layer does so, and drops all that it can
    PLANNED = auto()  # its first layer has been recognised


class Fitting:
    """Owns a model's latest ``StepPlan``, and the figures that the next one will go by."""

    def __init__(
        self,
        goal: Goal,
        recompute: bool,
        is_exact: bool,
        around: Surroundings,
        limiter: ActivationLimiter,
        live: LivePasses,
        pace: Pace,
    ) -> None:
        assert around.offloader is not None
        self.offloader, self.live, self.is_exact = around.offloader, live, is_exact
        self.may_offload_state = goal.limits_the_step
        self.may_tile = goal.limits_the_step and recompute
        device, model = around.resources.device, around.offloader.model
        self.device_bytes = device.total_bytes()
        self.limit = goal.limit(self.device_bytes)
        self.inventory = Inventory(around.offloader, around.optimizers)
        self.layers = LayerMemory(model.layers, device.where)
        self.input, self.plan, self.profile = FirstInput(), StepPlan(), StepProfile()
        self.has_had_backward = self.tiles_loss = self._tiled_the_last_loss = False
        self.spared_bytes = 0  # the most that tiles have spared one of the latest pass's layers
        self.lacked: tuple[float, object] = 0, None  # the most for any batch, by what was known
        self._resources, self._memory, self._limiter = around.resources, around.memory, limiter
        self._overruns = Overruns(around, self.inventory, is_exact, self.may_tile)
        self.tile_room = TileRoom(around, self._overruns)
        self.loss_room = LossRoom()
        self.pace = pace
        self.clock = StepClock(device)
        self.stepped_plan = self.plan  # that the latest whole step ended with
        self.spilled: Counter[Kind] = Counter()  # the trained state that was on the disk by then
        self.second_logits = SecondLogits()
        self.trials = Trials(around.resources.notices)
        self._planned: tuple[object, StepPlan] | None = None
        self._failed_at = math.inf  # the smallest input for which whole layers did not fit

    # Before a pass

    @property
    def is_idle(self) -> bool:
        return not (self.offloader.prefetcher.is_in_a_layer or self.live.waiting())

    @property
    def trains_large_weights(self) -> bool:
        """Returns whether it trains more than adapters."""
        sizes = self.offloader.sizes
        return self.inventory.is_trained and sizes.stepped > 0 and not sizes.has_only_adapters

    def offloadable(self, has_company: bool) -> OffloadableBytes:
        """A forward-only model can be idle only if it ``has_company`` on its device."""
        sizes = self.offloader.sizes
        nothing = [0] * len(sizes.frozen)
        if not self.inventory.is_trained:
            sizes = sizes._replace(gradients=nothing, stepped=0, outside_gradients=0)
        if has_company and self.inventory.is_forward_only:
            # Any gradients stand for autocast's copies, which go with their weights.
            layers = [sum(kinds) for kinds in zip(*sizes[:3])]
            outside = sizes.outside + sizes.outside_gradients
            return OffloadableBytes(
                nothing, nothing, nothing, forward_only=layers, idle_outside=outside
            )
        return sizes._replace(forward_only=nothing)

    def figures(self, other_bytes: int = 0) -> LayerFigures:
        """Returns what the layers need for the latest input, with all the passes in flight.

        If the model has no head, its loss may use one among the device's ``other_bytes``.
        """
        if not self.input.nbytes:
            return LayerFigures(Evidence.SHAPES, 0, 0, 0)
        source, peak, saved, loss = self.layers.at(self.input.nbytes, self.input.width)
        passes = max(self.live.in_flight, len(self.live.waiting()) + 1)
        if loss is None:
            nbytes, _, tokens, vocabulary, _ = self.input
            words = vocabulary or max(0, other_bytes - nbytes) * tokens / nbytes
            loss = BYTES_FOR_A_LOGIT * tokens * words
        if self.input.nbytes >= self._failed_at:
            source, peak = Evidence.FAILURE, math.inf
        return LayerFigures(source, peak, saved * passes, loss * passes)

    def plan_for(
        self, memory: MemoryEstimate, profile: StepProfile, limits: StepLimits
    ) -> StepPlan:
        """Returns the latest plan again if nothing has changed, since a search takes a while."""
        if self._planned is None or self._planned[0] != (memory, profile, limits):
            self._planned = (memory, profile, limits), step.plan_step(memory, profile, limits)
        return self._planned[1]

    def adopt(
        self, memory: MemoryEstimate, profile: StepProfile, plan: StepPlan, knowledge: object
    ) -> None:
        if (plan.decisions, profile.source) != (self.plan.decisions, self.profile.source):
            name = type(self.offloader.model.module).__name__
            logger.info(step_text.describe(name, memory, profile, plan))
        self._limiter.has_new_placement = plan.placement[:3] != self.plan.placement[:3]
        self.plan, self.profile, self.tiles_loss, self.spared_bytes = plan, profile, False, 0
        self.lacked = max(plan.lacking, self.lacked[0] * (self.lacked[1] == knowledge)), knowledge

    def record_placed(self) -> None:
        """To the allocator, what a placement has moved would look like gradients."""
        leaving, gradients = self.offloader.gradients, self._limiter.gradients
        if self.offloader.is_active or gradients.known_to_come is not None:
            # A step's first backward is the one that is measured, and it prefetches no gradients.
            gradients.known_to_come = self.inventory.gradients_to_come() + 2 * leaving.slack
            gradients.prefetched = 2 * leaving.slack * any(map(leaving.handles, leaving.layers))

    def limit_for_keeping(self) -> ActivationLimit | None:
        """Returns the limit on saved tensors if the plan keeps them all, and otherwise None."""
        if not self.plan.keeps_everything or self._limiter.is_cautious:
            return None
        available, profile = self.plan.available, self.profile
        return ActivationLimit(int(available - profile.layer_peak), int(available - profile.loss))

    def give_up_whole_layers(self) -> None:
        """Has inputs as large as the latest run in tiles from now on."""
        self._failed_at = min(self._failed_at, self.input.nbytes)

    # During it

    def decide_on_the_loss(self, logits: int) -> bool:
        """Returns whether a loss over so many logits runs in tiles."""
        waiting, loss = self.live.waiting(), BYTES_FOR_A_LOGIT * logits
        saved = waiting[-1].saved_bytes * self.live.in_flight if waiting else 0
        plan = self.plan
        if self._expects_second_logits():  # which the plan has not allowed for
            plan, loss = plan._replace(keeps_everything=False), _BYTES_FOR_TWO_LOGITS * logits
        self.tiles_loss |= step.tiles_the_loss(plan, self.profile, loss, saved)
        if self.tiles_loss != self._tiled_the_last_loss:
            self._tiled_the_last_loss = self.tiles_loss
            logger.info(step_text.describe_loss(self.plan, self.tiles_loss, loss, saved))
        return self.tiles_loss

    def _expects_second_logits(self) -> bool:
        models: list[Any] = self.inventory.optimizers.models.alive()
        others = [m for m in models if m is not self and not m.offloader.moved_away]
        sizes = self.offloader.sizes
        has_untried_adapters = not self.has_had_backward and sizes.stepped < sum(sizes.frozen)
        self.second_logits.record_pass(self.input.tokens)
        return self.second_logits.are_expected(
            self.input.vocabulary, [m.input.vocabulary for m in others], has_untried_adapters
        )

    @property
    def is_hopeless(self) -> bool:
        """Returns whether the limit has no room even for a layer's input, output and gradients."""
        return self.plan.available < 4 * self.input.nbytes

    def record_room_for_the_loss(self, most_resident: int) -> None:
        if (watch := self._limiter.watch) is not None:
            watch.record_claim(self._memory.usable() - most_resident)

    def unmeasured(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context whose allocations are not taken for the step's working memory."""
        watch = self._limiter.watch
        return contextlib.nullcontext() if watch is None else watch.paused()

    # After it

    def review(self, log: PassLog, phase: Phase, growth: float, was_cramped: bool) -> None:
        """Learns from a pass whose backward has ended, and holds it against the limit.

        ``growth`` is that of its largest layer over the forecast's, if that was too much, or else
        1. It ``was_cramped`` if the tensors that cannot move overfilled its cap.
        """
        measured, kept_everything = phase is Phase.MEASURING, phase is Phase.KEEPING
        limiter, layer = self._limiter, max((each.nbytes for each in log.layers), default=0)
        self.has_had_backward = self.inventory.has_had_gradients = True
        forward, loss, backward = limiter.latest_needs
        working, is_seen = max(forward, backward), limiter.observed is not None
        if limiter.observed is not None and (measured or kept_everything):
            nbytes, logits = self.input.nbytes, self.input.logits
            needed = limiter.observed.loss.above(self.tile_room.optional_bytes)
            self.loss_room.record(nbytes, logits, needed, self.tiles_loss)
        self.tile_room.optional_bytes = 0
        if self.plan.tiles_layers:
            if measured:
                self.layers.record_tiled(self.input.nbytes, layer + self.spared_bytes)
        elif growth > 1 or (is_seen and (measured or kept_everything)):
            peak = layer + working * (1 if is_seen else growth)
            counted = sum(self._prefetched()) - limiter.gradients.prefetched
            peak = max(layer, peak - counted)  # a placement allows for those itself
            whole_loss = loss + BYTES_FOR_A_LOGIT * self.input.logits * self.tiles_loss
            figures = LayerFigures(Evidence.MEASURED, peak, log.saved_bytes, whole_loss)
            self.layers.record(self.input.nbytes, figures)
        if not self.may_offload_state:
            return
        self.pace.record_pass()
        if measured:
            self.pace.record_measured(self.input.nbytes, log)
        log.step = self._describe(log, working, loss)
        if growth > 1 or kept_everything:
            is_over = self._overruns.record_surprise(limiter.known_peak(), growth > 1)
            is_over &= growth > 1
        else:
            is_full = measured or was_cramped or (log.budget_bytes or 0) <= layer
            seen = limiter.observed if is_full else None
            is_over = self._overruns.record_pass(seen, log.step)
        if is_over:
            self.give_up_whole_layers()

    def after_step(self) -> None:
        self.inventory.expects_state = False
        self.pace.record_step()
        self.second_logits.after_step()
        self._overruns.record_optimizer_step()
        self._resources.stores.meter.record_step()
        self.end_step(by_an_optimizer=True)
        has_written = self._resources.stores.meter.in_a_step.written
        self.spilled = self.offloader.spilled_training_state() if has_written else Counter()
        self._warn_of_wear()

    def end_step(self, by_an_optimizer: bool) -> None:
        self.stepped_plan, pinned = self.plan, self._resources.stores.pinned_bytes
        self.clock.end_step(self.plan.placement[:3], pinned, by_an_optimizer)

    def _warn_of_wear(self) -> None:
        """Goes by what is on the disk, which is more than was planned if RAM has run short."""
        resources, spilled = self._resources, self.spilled
        if not spilled or resources.notices.was_given(Topic.DISK_WEAR):
            return
        if (rate := resources.stores.meter.describe_wear()) is not None:
            names = " and ".join(name for kind, name in _WRITTEN.items() if spilled[kind])
            fixes = ["more RAM"]
            fixes += ["more microbatches in a step"] * (not spilled[Kind.STREAMED_GRADIENT])
            fixes += ["an optimizer with less state"] * bool(spilled[Kind.STREAMED_STATE])
            resources.notices.warn(
                Topic.DISK_WEAR,
                f"Training writes {rate}, to the disk of {resources.directory}, since memory "
                f"cannot hold all the {names}. A typical SSD is rated for 600 TB of writes for "
                f"each TB of its size. It would write less with {', or '.join(fixes)}.",
            )

    def _prefetched(self) -> tuple[int, int]:
        ledger = self._resources.ledger
        return ledger.peak_of(Kind.STREAMED_WEIGHT), ledger.peak_of(Kind.STREAMED_GRADIENT)

    def _describe(self, log: PassLog, working: int, loss: int) -> Memory:
        """Counts prefetched weights and gradients as such, though they were measured as working."""
        weights, gradients, optimizer = self.inventory.census().resident
        earlier = log.earlier_gradients_bytes = self._limiter.gradients.accumulated_bytes(gradients)
        ledger, prefetched = self._resources.ledger, self._prefetched()
        return Memory(
            budget_bytes=int(min(self._memory.limit, self._resources.device.capacity())),
            weights_bytes=weights + prefetched[0],
            gradients_bytes=gradients + prefetched[1],
            optimizer_bytes=optimizer,
            saved_bytes=ledger.peak,
            working_bytes=max(0, working - sum(prefetched)),
            loss_bytes=loss,
            other_bytes=max(0, self._limiter.static - weights - optimizer - earlier),
            tiles_layers=self.plan.tiles_layers and self.spared_bytes > 0,
            tiles_loss=self.tiles_loss,
            streamed_gradients_bytes=self.offloader.gradients.nbytes,
            streamed_optimizer_bytes=self.inventory.optimizers.nbytes(only_offloaded=True),
        )
