"""The one warning for a ``memory_budget`` that cannot be met, with the least that can."""

import math

from ....common.sizes import MIB, format_bytes
from ..platform.notices import Topic
from ..profiling.working_memory import Bounds
from ..tensors.resources import DeviceResources
from .fitting import INEXACT_TILE_SHARE, Fitting
from .inventory import Inventory

_ALLOWANCE = 1.05  # for what differs from one run to the next
_WORTH_SAYING = 0.06  # of the least budget


class Overruns:
    """Owns the most that a pass has needed while it held as little as it could.

    A first pass says nothing of the optimizer's state, so the warning waits for the first step of
    any optimizer that the model has.
    """

    def __init__(
        self,
        resources: DeviceResources,
        limit: float,
        fitting: Fitting,
        inventory: Inventory,
        may_tile: bool,
    ) -> None:
        self._resources = resources
        self._limit = limit
        self._fitting = fitting
        self._inventory = inventory
        self._may_tile = may_tile
        self._least = 0.0  # without the optimizer's state
        self._is_over = False
        self._peak_after_backward = math.inf  # the allocator's, which may be an old one

    def record_pass(self, peak: Bounds, optimizer_bytes: int, had_no_room: bool) -> None:
        fitting = self._fitting
        self._peak_after_backward = self._resources.device.usage().peak
        if not had_no_room:
            return
        if peak.low > self._limit and self._may_tile and not fitting.tiles_layers:
            self._resources.notices.warn(
                Topic.STEP_OVER_BUDGET,
                f"A step took {format_bytes(peak.low)}, which is more than memory_budget "
                f"({format_bytes(self._limit)}), because its layers or its loss needed more than "
                "their weights' shapes suggest. From now on they run in tiles.",
            )
            fitting.record_out_of_memory()
            return
        self._least = max(self._least, peak.high - optimizer_bytes)
        if peak.low > self._limit and not self._is_over:
            self._is_over = True
            if not self._inventory.awaits_an_optimizer():
                self._warn(self._least + optimizer_bytes)

    def record_surprise(self, peak: float) -> None:
        """In place of ``record_pass``, since such a pass does not show what is the least."""
        self._peak_after_backward = self._resources.device.usage().peak
        if peak > self._limit:
            self._resources.notices.warn(
                Topic.STEP_OVER_BUDGET,
                f"A step took {format_bytes(peak)}, which is more than memory_budget "
                f"({format_bytes(self._limit)}), because a layer saved far more than before, as "
                "when its experts get more tokens. Later steps allow for that.",
            )
            self._fitting.record_out_of_memory()

    def record_optimizer_step(self) -> None:
        device = self._resources.device
        if self._limit == math.inf or self._resources.notices.was_given(Topic.BUDGET_TOO_LOW):
            return
        usage = device.usage()
        in_the_step = usage.peak if usage.peak > self._peak_after_backward else usage.used
        self._peak_after_backward = math.inf
        if self._is_over or in_the_step > self._limit:
            in_a_pass = self._least + self._inventory.holdings(device.where).optimizer
            self._warn(max(in_a_pass, in_the_step), in_the_step > _ALLOWANCE * in_a_pass)

    def _warn(self, least: float, is_the_optimizers: bool = False) -> None:
        if not (self._fitting.is_exact or is_the_optimizers):  # the tiles grow with the budget
            least += INEXACT_TILE_SHARE * max(0, least - self._limit)
        self._resources.notices.warn(
            Topic.BUDGET_TOO_LOW,
            f"memory_budget ({format_bytes(self._limit)}) is less than a step needs. The least "
            f"budget that can be met is '{math.ceil(_ALLOWANCE * least / MIB)}MiB', and steps take "
            f"as little as they can. {self._advice(least, is_the_optimizers)}".rstrip(),
        )

    def _advice(self, least: float, is_the_optimizers: bool) -> str:
        if not self._may_tile:
            return "With recompute=False nothing runs in tiles, so leaving that out would help."
        if not self._fitting.is_exact:
            return ""
        if is_the_optimizers:
            return "exact=False would not help, since the optimizer's step needs the most."
        peak = self._fitting.highest_peak
        cost = peak - (1 + INEXACT_TILE_SHARE) * self._fitting.highest_inexact_peak
        is_at_the_peak = peak > self._least - max(cost, _WORTH_SAYING * least)
        if cost > _WORTH_SAYING * least and is_at_the_peak:
            return f"exact=False would help, by up to {format_bytes(int(cost))}."
        return "exact=False would not help."
