"""One pass under a budget, which finds out what it is, and then follows a plan or measures."""

import math
from collections.abc import Mapping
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
from .fitting import Fitting, Phase
from .pacing import Pacer
from .planning import Decision

_UNPLANNED = LayerPlan({}, {})
_KEEP_ALL = LayerPlan({}, {}, otherwise=Action.KEEP)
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
    fitting: Fitting | None  # only for that, and only if the model is known


_KEEPING, _GUESSING, _PROBING, _MEASURING, _PLANNED = Phase


class PlannedPass(CappedPass):
    """Owns the pass's ``Phase``, what it is taken to be, and the ``Decision`` for that."""

    def __init__(self, log: PassLog, shared: Shared, recompute: bool, streamed_bytes: int) -> None:
        # Until there is a decision, what is already resident sets the limit.
        cap = max((other.cap for other in shared.live.alive()), default=0)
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
        self._phase = _GUESSING
        self._batch: Batch | None = None
        self._decision: Decision | None = None
        self._plan = _UNPLANNED  # of the open layer
        self._pacer = Pacer()
        self._measurement: Measurement | None = None
        self._is_measured_whole = False
        self._unknown_bytes = 0  # that it saved, and the profile never did
        self._growth = 1.0  # see Fitting.review
        self._shortfall = 0  # by which its room has been lowered
        self._has_had_backward = False  # to its end
        self._backward_layer: LayerState | None = None
        if shared.fitting is not None and (limit := shared.fitting.limit_for_keeping()):
            self._keep_everything(shared.fitting, limit)
        elif shared.calibrator.expects_to_measure:
            self._probe()

    # What the pass is

    def take_size_from(self, saved: SavedStorage) -> None:
        self._first_activation = self._calibrator.first_activation(self._layer_index, saved)
        if self._first_activation is None:
            return
        self.awaits_size = False
        guess = None if self._phase is _PROBING else self._calibrator.guess(self._first_activation)
        if guess is None:
            self._probe()
        else:
            self._decide(guess)

    def review_layer(self) -> None:
        layer = self._log.layers[-1]
        if self._phase is _PLANNED:
            self._check_forecast(layer)
        elif layer.storages and self._phase in (_GUESSING, _PROBING):
            self._recognise(layer)

    def _keep_everything(self, fitting: Fitting, limit: ActivationLimit) -> None:
        """Leaves the pass alone. Its cap still holds, in case the estimate was wrong."""
        assert self._limiter is not None
        self._phase, self._plan, self.budget_bytes = _KEEPING, _KEEP_ALL, limit.cap
        self.recomputes = self.awaits_size = False
        self._set_limit(limit)
        self._limiter.expect(self._limiter.memory.usable() - limit.cap)
        if self._limiter.is_watch_due or not fitting.layers.has_measured(fitting.input.nbytes):
            self._limiter.start_watching(self._log)
        self.is_timed = self._watch is not None

    def _probe(self) -> None:
        self._phase, self.is_timed = _PROBING, True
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
        self._phase, self.tries_replays = _PLANNED, False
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
            room = limiter.limit(calibration.needs, forecast, passes, passes - len(waiting))
            if len(forecast.observations) == 1 and (
                limiter.is_watch_due
                or not calibration.needs.forward.is_known_at(forecast.scale)
                or any(each.is_measuring for each in waiting)
            ):
                limiter.start_watching(self._log)
        decision = calibration.plans.decide(forecast, passes, room, self._streamed_bytes)
        self._batch, self._decision, self._shortfall = batch, decision, 0
        self._set_limit(decision.room)
        self.budget_bytes = decision.room.cap
        self.allow(sum(each.allowance for each in waiting))
        is_watched = limiter is not None and limiter.watch is not None
        self.is_timed = is_watched or not calibration.is_retimed
        self._look_up_plan()

    def _measure(self) -> None:
        """Measures from the end of the open layer on."""
        calibrator = self._calibrator
        was_observed = calibrator.expects_to_measure or calibrator.begins_at(self._layer_index)
        self._is_measured_whole = self._phase is _PROBING and was_observed
        measurement = calibrator.measurement(
            self._first_activation, is_late=not self._is_measured_whole
        )
        measurement.verified[self._layer_index].update(self.verified)
        self._measurement, self._batch, self._decision = measurement, None, None
        self._plan, self.budget_bytes, self.is_measuring = _UNPLANNED, None, True
        self._probe()
        self._phase = _MEASURING
        if self._limiter is None:
            self._set_limit(ActivationLimit(self._goal.budget(None, None) or 0))
        else:
            self._set_limit(self._limiter.unmeasured_limit())

    def _set_limit(self, room: ActivationLimit) -> None:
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
        if self._phase is _PLANNED:
            self.tries_replays = self.recomputes and self._is_to_be_retimed()
        if (watch := self._watch) is not None:
            watch.record_forward()
        self._allow_for_shortfall()
        return ()

    def begin_node(self) -> Orders:
        # On the CPU, the freed memory that piles up in one layer differs from pass to pass.
        if self._limiter is not None:
            self._limiter.memory.trim()
        if self._plan.burst is None:
            return ()
        nodes = self._log.position + 1 - self._log.layers[-1].first_position
        return orders(OFFLOAD, self._starting(self._pacer.after(nodes)))

    def _starting(self, storages: list[SavedStorage]) -> list[SavedStorage]:
        """Lists those of earlier layers, which were kept, as the first to be evicted."""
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

    def offload_early(self, final: list[SavedStorage]) -> Orders:
        action = self._plan.actions.get
        chosen = [saved for saved in final if action(saved.name) is _OFFLOAD_ACTION]
        return orders(OFFLOAD, self._starting(self._pacer.schedule(chosen))) if chosen else ()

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
        """A measuring pass leaves as little as a checkpoint would, so that it has little to pin."""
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
            self._limiter.memory.trim()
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
        """Returns what is to go, which includes what a failed replay was to drop."""
        if self._decision is not None:
            action, otherwise = self._plan.actions.get, self._plan.otherwise
            keep = Action.KEEP  # looking up an enum's member is slow
            chosen = [each for each in layer.storages if action(each.name, otherwise) is not keep]
            return self._starting(self._pacer.schedule(chosen) + self._pacer.after(math.inf))
        if self._phase is _KEEPING:
            return []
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
            self._limiter.gradients.end_loss()
            if self._live.in_flight == 1:  # a retained graph's loss will find the gradients there
                self.between = max(0, self.between - self._limiter.gradients.to_come)

    def may_keep_everything(self) -> bool:
        """Counts it as success under "auto", as it does a small excess or an unknown limit."""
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
            self._limiter.memory.trim()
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
        elif self._batch is not None and self._decision is not None:
            if self._decision.plan.offloaded_bytes:
                offloaded = [
                    each.nbytes for each in log.storages() if each.action is _OFFLOAD_ACTION
                ]
                self._batch.calibration.plans.review(self._decision, sum(offloaded))
            if self._growth > 1:  # every calibration took the layers to be more alike
                self._calibrator.doubt(*self._calibrator.known)
            elif self._unknown_bytes > TOLERATED_SURPRISE * log.saved_bytes:
                self._calibrator.doubt(self._batch.calibration)
            else:
                self._calibrator.confirm(log, self._batch, self.is_timed)
        if self._measurement is None and not self._live.waiting():
            self._resources.trim_pool()
        if (fitting := self._shared.fitting) is not None:
            room = None if self._decision is None else self._decision.room
            was_cramped = room is not None and (
                self._least > room.cap or self._fixed > room.between
            )
            if self._decision is not None:
                plan, _, in_ram = self._decision
                fitting.pace.record_spill(plan.offloaded_bytes - in_ram)
            fitting.review(log, self._phase, self._growth, was_cramped)
            if fitting.may_offload_state:  # which has warnings of its own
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
                self._plan = _KEEP_ALL if plan.keeps_everything else _UNPLANNED
            self._pacer.expect(self._plan.burst)

    def _allow_for_shortfall(self) -> None:
        if self._limiter is None or (self._decision is None and self._phase is not _KEEPING):
            return
        if (more := self._limiter.shortfall() - self._shortfall) > 0:
            self._shortfall += more
            self.tighten(ActivationLimit(int(self.device_room) - more, max(0, self.between - more)))
