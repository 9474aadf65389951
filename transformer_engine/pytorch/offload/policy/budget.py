"""The policy of ``activation_budget`` and ``max_slowdown``: measure, plan, and follow the plan."""

from collections.abc import Mapping

from ..plan.goals import Goal
from ..plan.records import Action, LayerPlan
from ..tensors.log import LayerState, PassLog, SavedStorage
from ..tensors.resources import DeviceResources
from . import prediction
from .base import Move, Orders, PassPolicy, Policy
from .calibration import Calibrator, Phase
from .capped import CappedPass, LivePasses
from .headroom import Headroom
from .planning import Decision, PlanBook

_UNPLANNED = LayerPlan({}, {})
_TOLERATED_SURPRISE = 0.2  # the share of a pass's bytes that the profile may never have seen


class _InFlight:
    """How many passes wait for their backward at once. A budget is divided among that many.

    It is the most seen at any backward of the previous step or of this one, or just now.
    """

    def __init__(self) -> None:
        self._previous_step = 0
        self._this_step = 0
        self._now = 0

    @property
    def count(self) -> int:
        return max(self._previous_step, self._this_step, self._now)

    def note_forward(self, count: int) -> None:
        self._now = count
        if count == 1 and self._this_step:
            self._previous_step = self._this_step
            self._this_step = 0

    def note_backward(self, count: int) -> None:
        self._this_step = max(self._this_step, count)


class Budget(Policy):
    """Owns what the passes of one goal share: the calibrator, the headroom and the plans.

    The engine calls ``begin_pass``. Each pass calls ``note_backward``, and in the end either
    ``submit`` or ``start_over``.
    """

    def __init__(self, goal: Goal, recompute: bool) -> None:
        self.goal = goal
        self.recompute = recompute
        self.calibrator = Calibrator()
        self.in_flight = _InFlight()
        self.live = LivePasses()
        self.headroom: Headroom | None = None
        self.plans: PlanBook | None = None

    @property
    def is_settled(self) -> bool:
        return self.calibrator.phase is Phase.STEADY

    def begin_pass(
        self, log: PassLog, resources: DeviceResources, streamed_bytes: int
    ) -> PassPolicy:
        waiting = len(self.live.waiting())
        if not waiting:
            self.live.begin_step()
        self.in_flight.note_forward(waiting + 1)
        self.calibrator.advance()
        calibration = self.calibrator.calibration
        if self.goal.needs_headroom and self.headroom is None:
            self.headroom = Headroom(resources)
        if calibration is None:
            self.plans = None
        elif self.plans is None or self.plans.calibration is not calibration:
            self.plans = PlanBook(self.goal, calibration, resources.device, self.headroom)
        if self.headroom is not None and calibration is not None and not waiting:
            self.headroom.look_again()
        return _PlannedPass(log, self, resources, streamed_bytes)

    def note_backward(self) -> None:
        self.in_flight.note_backward(len(self.live.waiting()))

    def submit(self, phase: Phase, log: PassLog, scale: float) -> None:
        is_taken = self.calibrator.submit(phase, log, scale)
        if is_taken and phase is Phase.MEASURE and self.headroom is not None:
            self.headroom.finish_first_step()

    def start_over(self) -> None:
        self.calibrator.start_over()
        self.headroom = None


class _PlannedPass(CappedPass):
    """A forward pass in one ``Phase``. It owns its ``Decision``, which its first tensor settles."""

    def __init__(
        self, log: PassLog, budget: Budget, resources: DeviceResources, streamed_bytes: int
    ) -> None:
        self._phase = budget.calibrator.phase
        self.is_measuring = self._phase is Phase.MEASURE
        self.is_timed = self._phase is not Phase.STEADY
        self.awaits_size = not self.is_measuring
        # Until there is a decision, what is already resident sets the limit.
        caps = [] if self.is_measuring else [other.cap for other in budget.live.all()]
        super().__init__(log, budget.goal, resources.ledger, budget.live, max(caps, default=0))
        self._budget = budget
        self._plans = budget.plans
        self._streamed_bytes = streamed_bytes
        self._moves_activations = resources.settings.offload_activations
        self.recomputes = budget.recompute and self._moves_activations
        self._decision: Decision | None = None
        self._plan = _UNPLANNED  # of the open layer

    # Forward

    def begin_layer(self) -> Orders:
        self._look_up_plan()
        if self.is_measuring:
            self.trials = self._budget.calibrator.trials_of(self._layer_index)
        return ()

    def take_size_from(self, saved: SavedStorage) -> None:
        assert self._plans is not None
        profile = self._plans.calibration.profile
        scale = prediction.scale_of(profile, self._layer_index, saved)
        if scale is None:
            if self._moves_activations and self._layer_index == 0:
                return  # an activation will tell more
            scale = 1.0
        passes = self._budget.in_flight.count
        self._decision = self._plans.decide(scale, passes, self._streamed_bytes)
        self.cap = self.budget_bytes = self._decision.cap
        self.allow(sum(each.allowance for each in self._live.waiting()))
        self.awaits_size = False
        self._look_up_plan()

    def may_send_early(self) -> bool:
        return self.awaits_size or Action.OFFLOAD in self._plan.actions.values()

    def send_early(self, filled: list[SavedStorage]) -> Orders:
        action = self._plan.actions.get
        return [(Move.SEND, saved) for saved in filled if action(saved.name) is Action.OFFLOAD]

    def wants_operators(self, part: str | None = None) -> bool:
        if self._decision is not None:
            return bool(self._plan.operators) if part is None else part in self._plan.parts
        return self.recomputes and (
            self._plans is None or self._plans.may_replay_operators(self._layer_index)
        )

    def wants_operator(self, operator: str) -> bool:
        return self._decision is None or operator in self._plan.operators

    def wants_replay(self, name: str) -> bool:
        if self._decision is not None:
            return name in self._plan.replays
        if self._plans is None:
            return self.recomputes and self.trials.get(name, 0.0) is not None
        return (self._layer_index, name) in self._plans.calibration.proven

    def note_trials(self, trials: Mapping[str, float | None]) -> None:
        self._budget.calibrator.note_trials(self._layer_index, trials)
        self.trials = self._budget.calibrator.trials_of(self._layer_index)

    def replays_to_drop(self) -> Mapping[str, tuple[str, ...]]:
        if not self.is_measuring:
            return self._plan.replays
        # Dropping all that costs no memory keeps the first step from pinning more than later ones.
        layer = self._log.layers[-1]
        lacking = {source.name for source in layer.unsaved_sources}
        free = {}
        for replay in layer.replays:
            if lacking.isdisjoint(replay.sources):
                free[replay.name] = replay.sources
                lacking.difference_update(replay.products)
        return free

    def end_layer(self) -> Orders:
        return self._then_sampling_memory(super().end_layer())

    def _to_send(self, layer: LayerState) -> list[SavedStorage]:
        """That includes what the plan does not know, and what a failed replay was to drop."""
        action = self._plan.actions.get
        keep = Action.KEEP  # looking up an enum's member is slow
        return [saved for saved in layer.storages if action(saved.name) is not keep]

    # Backward

    def note_backward(self) -> None:
        self._budget.note_backward()
        super().note_backward()

    def why_nothing_moved(self) -> str | None:
        if len(self._log.layers) == 1:
            return "only one layer ran, and a budget holds one. Enter the context for each layer"
        if self._decision is None or any(
            action is not Action.KEEP
            for plan in self._decision.layers
            for action in plan.actions.values()
        ):
            return None
        return self._goal.why_all_is_kept(int(self.cap))

    def before_node(self, layer: LayerState, position: int) -> Orders:
        orders = super().before_node(layer, position)
        return self._then_sampling_memory(orders) if self.is_measuring else orders

    def end_backward(self) -> str | None:
        if self._is_surprised():
            self._budget.start_over()
            return None
        if self.is_measuring:
            self._budget.submit(self._phase, self._log, 1.0)
        elif self._decision is not None:
            self._budget.submit(self._phase, self._log, self._decision.scale)
        if self._log.derived:  # they need more, and will say how much
            return None
        # It goes by what the pass really saved, and not by the plan's estimate.
        saved = self._log.saved_bytes * self._budget.in_flight.count
        budget = self._goal.budget(None if self._decision is None else saved, self.budget_bytes)
        return self._complaint(budget, self._least, "one layer")

    # Shared

    @property
    def _layer_index(self) -> int:
        return len(self._log.layers) - 1

    def _look_up_plan(self) -> None:
        plans = () if self._decision is None else self._decision.layers
        self._plan = plans[self._layer_index] if self._layer_index < len(plans) else _UNPLANNED

    def _then_sampling_memory(self, orders: Orders) -> Orders:
        yield from orders
        if self.is_measuring and self._budget.headroom is not None:
            self._budget.headroom.sample()

    def _is_surprised(self) -> bool:
        """Whether the model has changed, as when layers are unfrozen or FP8 is turned on."""
        if self._decision is None or not self._budget.calibrator.may_start_over:
            return False
        plans = (*self._decision.layers, *[_UNPLANNED] * len(self._log.layers))
        unknown = sum(
            saved.nbytes
            for layer, plan in zip(self._log.layers, plans)
            for saved in layer.storages
            if saved.name not in plan.actions and saved.is_saved and saved.stayed_because is None
        )
        return unknown > _TOLERATED_SURPRISE * self._log.saved_bytes
