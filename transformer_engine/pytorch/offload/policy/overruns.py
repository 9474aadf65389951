"""Warns when a step passes ``memory_budget``, and names the least budget that can be met."""

import math

from ....common.sizes import MIB, format_bytes
from ..platform.notices import Topic
from ..profiling.working_memory import MemoryObservation
from ..tensors.log import Memory
from ..tiling.sizes import TILE_SHARE
from .base import Surroundings
from .inventory import Inventory

_ALLOWANCE = 1.05  # for what differs from one run to the next
_WORTH_SAYING = 0.06  # of the least budget


class Overruns:
    """Owns the most that a pass has needed while it held as little as it could.

    A first pass says nothing of the optimizer's state, so the warning waits for the first step of
    any optimizer that the model has.
    """

    def __init__(
        self, around: Surroundings, inventory: Inventory, is_exact: bool, may_tile: bool
    ) -> None:
        self._device, self._notices = around.resources.device, around.resources.notices
        self._memory, self._inventory = around.memory, inventory
        self._is_exact, self._may_tile = is_exact, may_tile
        self._least = 0.0  # without the optimizer's state
        self._is_over = False
        self._peak_after_backward = math.inf  # the allocator's, which may be an old one
        self._tiles_peak = 0  # the highest of any run of tiles
        self._trials_peak = 0  # that the smallest trials of tiles would have had
        self._has_sums = False  # exact ones, of weights' gradients
        self._inexact_peak = 0  # that any would have had with running sums, less its tile

    def record_tiles(self, fixed: int, tile_bytes: int, summed_bytes: int, has_sums: bool) -> None:
        self._tiles_peak = max(self._tiles_peak, fixed + tile_bytes)
        self._inexact_peak = max(self._inexact_peak, fixed + summed_bytes)
        self._has_sums |= self._is_exact and has_sums

    def record_trial(self, least_peak: int) -> None:
        self._trials_peak = max(self._trials_peak, least_peak)

    def record_pass(self, seen: MemoryObservation | None, step: Memory) -> bool:
        """Takes what was ``seen`` of a pass that held little. Returns whether tiles would help."""
        self._peak_after_backward = self._device.usage().peak
        if seen is None:
            return False
        is_over = seen.peak.low > self._memory.limit
        if is_over and self._may_tile and not step.tiles_layers:
            why = "its layers or its loss needed more than was foreseen"
            self._warn_of_a_step(seen.peak.low, f"{why}. From now on they run in tiles")
            return True
        self._least = max(
            self._least, max(seen.peak.high, self._trials_peak) - step.optimizer_bytes
        )
        if is_over and not self._is_over:
            self._is_over = True
            if not (self._inventory.expects_state and self._inventory.find_optimizers()):
                self._warn(self._least + step.optimizer_bytes)
        return False

    def record_surprise(self, peak: float, has_grown: bool) -> bool:
        """Takes a pass that does not show what is the least. Returns whether it was over."""
        self._peak_after_backward = self._device.usage().peak
        if peak > self._memory.limit:
            why = "it needed more than was foreseen"
            if has_grown:
                why = "a layer saved far more than before, as when its experts get more tokens"
            self._warn_of_a_step(peak, f"{why}. Later steps allow for that")
        return peak > self._memory.limit

    def record_optimizer_step(self) -> None:
        limit = self._memory.limit
        if limit == math.inf or self._notices.was_given(Topic.BUDGET_TOO_LOW):
            return
        usage = self._device.usage()
        in_the_step = usage.peak if usage.peak > self._peak_after_backward else usage.used
        self._peak_after_backward = math.inf
        if self._is_over or in_the_step > limit:
            in_a_pass = self._least + self._inventory.census().resident.optimizer
            self._warn(max(in_a_pass, in_the_step), in_the_step > _ALLOWANCE * in_a_pass)

    def _warn_of_a_step(self, peak: float, why: str) -> None:
        limit = self._memory.limit
        self._notices.warn(
            Topic.STEP_OVER_BUDGET,
            f"A step took {format_bytes(peak)}, which is {format_bytes(peak - limit)} more than "
            f"memory_budget ({format_bytes(limit)}), because {why}.",
        )

    def _warn(self, least: float, is_the_optimizers: bool = False) -> None:
        limit = self._memory.limit
        if self._tiles_peak and not is_the_optimizers:  # tiles and their sums grow with the budget
            least += (1 + self._has_sums) * TILE_SHARE * max(0, least - limit)
        self._notices.warn(
            Topic.BUDGET_TOO_LOW,
            f"memory_budget ({format_bytes(limit)}) is less than a step needs. The least "
            f"budget that can be met is '{math.ceil(_ALLOWANCE * least / MIB)}MiB', and steps take "
            f"as little as they can. {self._advice(least, is_the_optimizers)}".rstrip(),
        )

    def _advice(self, least: float, is_the_optimizers: bool) -> str:
        if not self._may_tile:
            return "With recompute=False nothing runs in tiles, so leaving that out would help."
        if not self._is_exact:
            return ""
        if is_the_optimizers:
            return "exact=False would not help, since the optimizer's step needs the most."
        inexact = self._inexact_peak + TILE_SHARE * max(0, self._inexact_peak - self._memory.limit)
        peak = max(self._tiles_peak, self._trials_peak)
        cost = least - inexact - max(0, self._least - peak)
        is_at_the_peak = peak > self._least - max(cost, _WORTH_SAYING * least)
        if cost > _WORTH_SAYING * least and is_at_the_peak:
            return f"exact=False would help, by up to {format_bytes(int(cost))}."
        return "exact=False would not help."
