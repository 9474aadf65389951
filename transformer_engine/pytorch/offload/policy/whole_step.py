"""The policy of ``memory_budget``: ``"auto"`` under a limit, with the means to make a step fit."""

from ..plan.goals import MemoryBudget
from ..tensors.ledger import Kind
from ..tensors.log import PassLog, StepMemory
from ..tensors.resources import DeviceResources
from .activation_limit import ActivationLimiter
from .base import Orders
from .budget import Budget
from .fitting import Fitting
from .inventory import Inventory
from .overruns import Overruns
from .planned import Review, Shared


class StepBudget(Budget):
    """Owns the step's ``Fitting``, and holds each finished pass against the limit."""

    limits_the_step = True

    def __init__(
        self, goal: MemoryBudget, recompute: bool, is_exact: bool, inventory: Inventory
    ) -> None:
        super().__init__(goal, recompute)
        self.is_exact = is_exact
        self._memory_budget = goal
        self._inventory = inventory
        self._parts: tuple[Fitting, Overruns] | None = None  # from when the device is known
        if is_exact and recompute:
            self.remedy += " If that is not enough, exact=False needs less for trained weights."

    def fitting(self, resources: DeviceResources) -> Fitting:
        self._shared_on(resources)
        assert self._parts is not None
        return self._parts[0]

    def free_bytes(self, resources: DeviceResources) -> float:
        limiter = self._shared_on(resources).limiter
        assert limiter is not None
        return limiter.usable() - resources.device.usage().used

    @property
    def has_waiting_passes(self) -> bool:
        return self._shared is not None and bool(self._shared.live.waiting())

    @property
    def saved_bytes(self) -> int:
        """By as many passes as are in flight together, going by the latest so far."""
        waiting = [] if self._shared is None else self._shared.live.waiting()
        if self._shared is None or not waiting:
            return 0
        return waiting[-1].saved_bytes * self._shared.live.in_flight

    def make_room(self, most_resident: int) -> Orders:
        passes = [] if self._shared is None else self._shared.live.all()
        return passes[-1].evict_down_to(most_resident) if passes else ()

    def record_out_of_memory(self) -> str:
        if self._parts is not None:
            self._parts[0].record_out_of_memory()
        return super().record_out_of_memory()

    def _make_limiter(self, resources: DeviceResources) -> ActivationLimiter:
        limit = self._memory_budget.limit(resources.device.total_bytes())
        limiter = ActivationLimiter(resources, limit)
        fitting = Fitting(resources, limiter, self._inventory, self.is_exact)
        overruns = Overruns(resources, limit, fitting, self._inventory, self.recompute)
        self._parts = fitting, overruns
        self._inventory.after_step = overruns.record_optimizer_step
        return limiter

    def _reviewer(self) -> Review:
        return self._review

    def _review(
        self, shared: Shared, log: PassLog, was_measuring: bool, growth: float, was_cramped: bool
    ) -> None:
        """The pass's backward has ended."""
        assert self._parts is not None and shared.limiter is not None
        fitting, overruns = self._parts
        limiter, device = shared.limiter, shared.resources.device
        self._inventory.record_backward()
        forward, loss, backward = limiter.latest_needs
        layer = max((each.nbytes for each in log.layers), default=0)
        if was_measuring and fitting.tiles_layers:
            fitting.peaks.record_tiled(fitting.batch.nbytes, layer, fitting.spared_bytes)
        elif was_measuring and limiter.observed is not None:
            fitting.peaks.record_whole(fitting.batch.nbytes, layer + max(forward, backward))
        elif growth > 1 and not fitting.tiles_layers:  # so that the next pass has room to measure
            working = max(forward, backward) * (growth if limiter.observed is None else 1)
            fitting.peaks.record_whole(fitting.batch.nbytes, layer + working)
        holdings = self._inventory.holdings(device.where)
        earlier_gradients = limiter.gradients.kept(holdings.gradients)
        at_rest = holdings.weights + holdings.optimizer + earlier_gradients
        log.step = StepMemory(
            budget_bytes=int(min(limiter.limit, device.capacity())),
            weights_bytes=holdings.weights,
            gradients_bytes=holdings.gradients,
            earlier_gradients_bytes=earlier_gradients,
            optimizer_bytes=holdings.optimizer,
            other_bytes=max(0, limiter.static - at_rest),
            working_bytes=max(forward, backward),
            loss_bytes=loss,
            tiles_layers=fitting.tiles_layers,
            tiles_loss=fitting.tiles_loss,
            visiting_weights_bytes=shared.resources.ledger.peak_of(Kind.STREAMED_WEIGHT),
            visiting_gradients_bytes=shared.resources.ledger.peak_of(Kind.STREAMED_GRADIENT),
            streamed_gradients_bytes=fitting.streamed[0],
            streamed_optimizer_bytes=fitting.streamed[1],
        )
        if growth > 1:
            overruns.record_surprise(limiter.known_peak())
        elif limiter.observed is not None:
            had_no_room = was_measuring or was_cramped or (log.budget_bytes or 0) <= layer
            overruns.record_pass(limiter.observed.peak, holdings.optimizer, had_no_room)
