"""One pass under a budget: it finds out what it is, and then follows a plan or measures."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from ..plan import replay_sets
from ..plan.goals import Goal
from ..plan.records import Action, ActivationLimit, LayerPlan
from ..profiling.prediction import TOLERATED_SURPRISE, Forecast, LayerObservation
from ..profiling.profile import record_of
from ..profiling.working_memory import AllocatorWatch
from ..tensors.log import LayerState, PassLog, SavedStorage
from ..tensors.resources import DeviceResources
from .activation_limit import ActivationLimiter
from .base import OFFLOAD, Orders, orders
from .calibration import Batch, Calibrator, FirstActivation, Measurement
from .capped import CappedPass, LivePasses
from .pacing import Pacer
from .planning import Decision

_UNPLANNED = LayerPlan({}, {})
_OFFLOAD_ACTION = Action.OFFLOAD  # looking up an enum's member is slow
_TOLERATED_ERROR = 0.1  # of the forecast for a layer
_TOLERATED_GROWTH = 1.25  # of a layer over the largest in the forecast, which the room allows for
_MOST_OBSERVATIONS = 4  # in a pass, since each may cost a new plan


class Shared(NamedTuple):
    """What the passes of one budget have in common."""

    goal: Goal
    resources: DeviceResources
    live: LivePasses
    calibrator: Calibrator
    limiter: ActivationLimiter | None  # only for "auto"
    review: "Review | None"  # only for memory_budget


# Takes each pass after its backward, whether that was measuring, and how many times larger than any
# was expected to be its largest layer was, if that was too much, or else 1. Last comes whether
# the tensors that cannot move overfilled its room.
Review = Callable[[Shared, PassLog, bool, float, bool], None]


class PlannedPass(CappedPass):
    """Owns what the pass is taken to be, and the ``Decision`` for that.

    Its first activation gives a guess, which the end of that layer bears out or corrects. With no
    guess, the layer *explores*: it records every operator and tries every replay, so that it can go
    either way. If no calibration knows the layer, the pass *measures*: each layer does the same,
    and then drops all that it can.
    """

    def __init__(self, log: PassLog, shared: Shared, recompute: bool, streamed_bytes: int) -> None:
        # Until there is a decision, what is already resident sets the limit.
        cap = max((other.cap for other in shared.live.all()), default=0)
        super().__init__(log, shared.goal, shared.resources.ledger, shared.live, cap)
        self.recomputes = recompute and shared.resources.settings.offload_activations
        self.awaits_size = True
        self._shared = shared
        self._resources = shared.resources
        self._calibrator = shared.calibrator
        self._limiter = shared.limiter
        self._is_cautious = shared.limiter is not None and shared.limiter.is_cautious
        self._streamed_bytes = streamed_bytes
        self.shares_the_link = streamed_bytes > 0
        self._first_activation: FirstActivation | None = None
        self._explores = False  # in the open layer
        self._batch: Batch | None = None
        self._is_recognised = False  # so the batch is no guess
        self._decision: Decision | None = None
        self._plan = _UNPLANNED  # of the open layer
        self._pacer = Pacer()
        self._measurement: Measurement | None = None
        self._is_measured_whole = False
        self._unknown_bytes = 0  # that it saved, and the profile never did
        self._growth = 1.0  # see Review
        self._shortfall = 0  # by which its room has been lowered
        self._has_had_backward = False  # to its end
        self._backward_layer: LayerState | None = None
        if shared.calibrator.expects_to_measure:
            self._explore()

    # What the pass is

    def take_size_from(self, saved: SavedStorage) -> None:
        self._first_activation = self._calibrator.first_activation(self._layer_index, saved)
        if self._first_activation is None:
            return
        self.awaits_size = False
        guess = None if self._explores else self._calibrator.guess(self._first_activation)
        if guess is None:
            self._explore()
        else:
            self._decide(guess)

    def review_layer(self) -> None:
        layer = self._log.layers[-1]
        if self._measurement is not None:
            return
        if self._is_recognised:
            self._check_forecast(layer)
        elif layer.storages:
            self._recognise(layer)

    def _explore(self) -> None:
        self._explores = self.is_timed = True
        self.tries_replays = self.recomputes
        if self._limiter is not None:
            self._limiter.start_watching(self._log)

    def _recognise(self, layer: LayerState) -> None:
        batch = self._batch
        if batch is None or not batch.forecast.observations[0].is_true_of(layer):
            batch = self._calibrator.recognise(layer)
        if self._first_activation is not None:
            self._calibrator.record_outcome(self._first_activation, batch)
        self.awaits_size = False
        if batch is None:
            self._measure()
            return
        self._is_recognised, self._explores, self.tries_replays = True, False, False
        if batch is not self._batch:
            self._decide(batch)

    def _check_forecast(self, layer: LayerState) -> None:
        assert self._batch is not None
        calibration, forecast = self._batch
        profile = calibration.plans.profile
        if layer.index >= len(profile.layers):
            self._unknown_bytes += layer.nbytes
            return
        known = profile.sizes[layer.index]
        self._unknown_bytes += sum(
            [each.nbytes for each in layer.storages if each.name not in known and each.is_saved]
        )
        expected = forecast.layer_bytes[layer.index]
        is_off = abs(layer.nbytes - expected) > _TOLERATED_ERROR * expected
        if is_off and self._limiter is not None:
            growth = layer.nbytes / max(1, *forecast.layer_bytes)
            self._growth = max(self._growth, growth if growth > _TOLERATED_GROWTH else 1.0)
        if is_off and len(forecast.observations) < _MOST_OBSERVATIONS:
            observation = LayerObservation(profile, layer)
            if observation.is_alike:
                self._decide(
                    Batch(calibration, Forecast(profile, [*forecast.observations, observation]))
                )

    def _decide(self, batch: Batch) -> None:
        calibration, forecast = batch
        passes = self._live.in_flight
        waiting = self._live.waiting()
        room = None
        if (limiter := self._limiter) is not None:
            room = limiter.room(calibration.needs, forecast, passes, passes - len(waiting))
            if len(forecast.observations) == 1 and (
                limiter.wants_watch(calibration.needs, forecast)
                or any(each.is_measuring for each in waiting)
            ):
                limiter.start_watching(self._log)
        decision = calibration.plans.decide(forecast, passes, room, self._streamed_bytes)
        self._batch, self._decision, self._shortfall = batch, decision, 0
        self._set_room(decision.room)
        self.budget_bytes = decision.room.cap
        self.allow(sum(each.allowance for each in waiting))
        is_watched = limiter is not None and limiter.watch is not None
        self.is_timed = is_watched or not calibration.is_retimed
        self._look_up_plan()

    def _measure(self) -> None:
        """From the end of the open layer on."""
        calibrator = self._calibrator
        was_observed = calibrator.expects_to_measure or calibrator.begins_at(self._layer_index)
        self._is_measured_whole = self._explores and was_observed
        measurement = calibrator.measurement(
            self._first_activation, is_late=not self._is_measured_whole
        )
        measurement.verified[self._layer_index].update(self.verified)
        self._measurement, self._batch, self._decision = measurement, None, None
        self._plan, self.budget_bytes, self.is_measuring = _UNPLANNED, None, True
        self._explore()
        if self._limiter is None:
            self._set_room(ActivationLimit(self._goal.budget(None, None) or 0))
        else:
            self._set_room(self._limiter.unmeasured_room())

    def _set_room(self, room: ActivationLimit) -> None:
        self.cap, self.between = room
        if self._limiter is not None:  # the latest pass knows best what the device has
            self.device_room = room.cap
            for other in self._live.waiting():
                other.tighten(room)

    # Forward

    def begin_layer(self) -> Orders:
        self._look_up_plan()
        measurement = self._measurement
        self.verified = {} if measurement is None else measurement.verified[self._layer_index]
        if self._is_recognised:
            self.tries_replays = self.recomputes and self._is_to_be_retimed()
        if (watch := self._watch) is not None:
            watch.record_forward()
        self._allow_for_shortfall()
        return ()

    def begin_node(self) -> Orders:
        # On the CPU, the freed memory that piles up in one layer differs from pass to pass.
        if self._limiter is not None:
            self._limiter.trim()
        if self._plan.burst is None:
            return ()
        nodes = self._log.position + 1 - self._log.layers[-1].first_position
        return orders(OFFLOAD, self._starting(self._pacer.after(nodes)))

    def _starting(self, storages: list[SavedStorage]) -> list[SavedStorage]:
        """Those of earlier layers were listed as kept. Now they are the first to make room."""
        first = self._log.layers[-1].first_position
        self.residents.offloaded += [saved for saved in storages if saved.saved_first < first]
        return storages

    def _is_to_be_retimed(self) -> bool:
        assert self._batch is not None
        calibration = self._batch.calibration
        chosen = calibration.plans.profile.layers_to_retime
        return self.is_timed and not calibration.is_retimed and self._layer_index in chosen

    def may_offload_early(self) -> bool:
        return self.awaits_size or self._plan.otherwise is Action.OFFLOAD

    def offload_early(self, filled: list[SavedStorage]) -> Orders:
        action = self._plan.actions.get
        chosen = [saved for saved in filled if action(saved.name) is _OFFLOAD_ACTION]
        return orders(OFFLOAD, self._starting(self._pacer.add_candidate(chosen))) if chosen else ()

    def wants_operators(self, part: str | None = None) -> bool:
        if self.tries_replays:
            return True
        if self._decision is not None:
            return bool(self._plan.operators) if part is None else part in self._plan.parts
        return self.recomputes and self._calibrator.begins_at(self._layer_index)

    def wants_operator(self, operator: str) -> bool:
        return self._decision is None or self.tries_replays or operator in self._plan.operators

    def wants_replay(self, name: str) -> bool:
        if self._decision is not None and not self.tries_replays:
            return name in self._plan.replays
        return self.recomputes and self.verified.get(name, 0.0) is not None

    def record_verified(self, verified: Mapping[str, float | None]) -> None:
        self.verified.update(verified)

    def trusts(self, name: str) -> bool:
        if name in self.verified or self._batch is None:
            return self.verified.get(name) is not None
        return (self._layer_index, name) in self._batch.calibration.proven

    def replays_to_drop(self) -> Mapping[str, tuple[str, ...]]:
        """Measuring leaves as little as a checkpoint would, so that it has little to pin."""
        if self._measurement is None:
            return self._plan.replays
        layer = self._log.layers[-1]
        record = record_of(layer)
        tensors = tuple(
            replace(tensor, can_be_held=False) if tensor.name in layer.unheld_sources else tensor
            for tensor in record.tensors
        )
        leanest = replay_sets.leanest(replace(record, tensors=tensors))
        return {replay.name: replay.sources for replay in leanest}

    def end_layer(self) -> Orders:
        yield from super().end_layer()
        if self._limiter is not None:
            self._limiter.trim()
        if (watch := self._watch) is not None:
            watch.record_forward()
        if self._is_cautious and self.budget_bytes is not None:
            self.budget_bytes = int(self.cap)
        # Not every frontend can say which layer is the last.
        if self._decision is None or len(self._log.layers) >= len(self._decision.plan.layers):
            yield from self.leave_layers()

    def leave_layers(self) -> Orders:
        late = self._pacer.flush()  # the pass was shorter than its plan
        self.residents.offloaded += late
        yield from orders(OFFLOAD, late)
        yield from super().leave_layers()

    def _to_offload(self, layer: LayerState) -> list[SavedStorage]:
        """With a plan, that includes what a failed replay was to drop."""
        if self._decision is not None:
            action, otherwise = self._plan.actions.get, self._plan.otherwise
            keep = Action.KEEP  # looking up an enum's member is slow
            chosen = [each for each in layer.storages if action(each.name, otherwise) is not keep]
            return self._starting(self._pacer.add_candidate(chosen) + self._pacer.after(math.inf))
        if self._ledger.resident + layer.nbytes > self.soft_cap:
            return layer.storages
        if self._log.trace.has_transfers:
            return []
        largest = sorted(layer.storages, key=lambda saved: saved.resident_bytes)[-1:]
        return largest  # to time the link

    # Backward

    def record_backward(self) -> None:
        self._live.record_backward()
        super().record_backward()
        if (watch := self._watch) is not None:
            watch.record_loss(self._log)
        if self._limiter is not None:
            self._limiter.loss_guard.end_loss()
            if self._live.in_flight == 1:  # a retained graph's loss will find the gradients there
                self.between = max(0, self.between - self._limiter.gradients.to_come)

    def may_keep_everything(self) -> bool:
        """With "auto", that is success. So is doing little, if the room is unknown or near."""
        if self._limiter is None:
            return False
        if self._decision is None:
            return True
        excess = self._log.saved_bytes - min(self._decision.room)
        return any(excess < each.nbytes for each in self._log.layers)

    def why_nothing_moved(self) -> str | None:
        if len(self._log.layers) == 1:
            return "only one layer ran, and a budget holds one. Enter the context for each layer"
        is_roomy = self._log.saved_bytes <= self.cap or (
            self._decision is not None and self._decision.plan.keeps_everything
        )
        return self._goal.why_all_is_kept(int(self.cap)) if is_roomy else None

    def before_node(self, layer: LayerState, position: int) -> Orders:
        if self._limiter is not None:
            self._limiter.trim()
            if self._limiter.watch is not None:
                self._limiter.watch.record_backward()
            if layer is not self._backward_layer:
                self._backward_layer = layer
                self._allow_for_shortfall()
        return super().before_node(layer, position)

    def end_backward(self) -> str | None:
        log = self._log
        if self._limiter is not None:
            self._limiter.end_backward(self._has_had_backward)
        self._has_had_backward = True
        if self._measurement is not None:
            is_taken = self._is_measured_whole and self._calibrator.submit(log, self._measurement)
            if is_taken and self._limiter is not None:
                self._limiter.record_measured(self._measurement.needs, log)
        elif self._batch is not None:
            if self._growth > 1:  # every calibration took the layers to be more alike
                self._calibrator.doubt(*self._calibrator.known)
            elif self._unknown_bytes > TOLERATED_SURPRISE * log.saved_bytes:
                self._calibrator.doubt(self._batch.calibration)
            else:
                self._calibrator.confirm(log, self._batch, self.is_timed)
            if not self._live.waiting():
                self._resources.stores.trim()
        if self._shared.review is not None:
            was_measuring, was_cramped = self._measurement is not None, False
            if self._decision is not None:
                room = self._decision.room
                was_cramped = self._least > room.cap or self._fixed > room.between
            self._shared.review(self._shared, log, was_measuring, self._growth, was_cramped)
            return None
        if self._is_cautious or log.derived:  # those need more, and will say how much
            return None
        # It goes by what the pass really saved, and not by the forecast.
        saved = None if self._decision is None else log.saved_bytes * self._live.in_flight
        what = "one layer"
        if 2 * self._fixed > self._least:
            what += ", with the small or held tensors that stay in the others,"
        return self._complaint(self._goal.budget(saved, self.budget_bytes), self._least, what)

    # Shared

    @property
    def _layer_index(self) -> int:
        return len(self._log.layers) - 1

    @property
    def _watch(self) -> AllocatorWatch | None:
        return None if self._limiter is None else self._limiter.watch

    def _look_up_plan(self) -> None:
        if self._decision is not None:
            plan = self._decision.plan
            if self._layer_index < len(plan.layers):
                self._plan = plan.layers[self._layer_index]
            else:
                self._plan = (
                    LayerPlan({}, {}, otherwise=Action.KEEP)
                    if plan.keeps_everything
                    else _UNPLANNED
                )
            self._pacer.expect(self._plan.burst)

    def _allow_for_shortfall(self) -> None:
        if self._limiter is None or self._decision is None:
            return
        if (more := self._limiter.shortfall() - self._shortfall) > 0:
            self._shortfall += more
            self.tighten(ActivationLimit(int(self.device_room) - more, max(0, self.between - more)))
