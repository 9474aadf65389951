"""Turns the active recipe and a module's scales into the casts for one call."""

from collections.abc import Sequence

import torch

from ...common.recipe import DelayedScaling, Float8CurrentScaling
from .._torch import autograd_state
from ..common_types import ProcessGroup
from .casts import FORWARD_DTYPE, NO_CASTS, CalibrationCast, CurrentScale, GemmCasts, gradient_dtype
from .module_scales import SLOTS, ModuleScales
from .state import Fp8State
from .update_rules import rules_of
from .updates import DelayedGradientCast

Casts = tuple[GemmCasts, ...]


def choose_casts(
    state: Fp8State,
    scales: ModuleScales,
    gathered_over: Sequence[ProcessGroup | None],
    device: torch.device,
) -> Casts:
    """Returns each GEMM's casts. ``gathered_over`` names the group that gathers its FP8 input."""
    if isinstance(state.recipe, DelayedScaling):
        return _delayed(state, state.recipe, scales, gathered_over, device)
    assert isinstance(state.recipe, Float8CurrentScaling)
    if not state.enabled:  # there is nothing to calibrate
        return (NO_CASTS,) * len(gathered_over)
    rounds = state.recipe.use_power_2_scales
    weight = CurrentScale(FORWARD_DTYPE, rounds)
    grad = CurrentScale(gradient_dtype(state.recipe), rounds)
    return tuple(
        GemmCasts(CurrentScale(FORWARD_DTYPE, rounds, group), weight, lambda: grad)
        for group in gathered_over
    )


def _delayed(
    state: Fp8State,
    recipe: DelayedScaling,
    scales: ModuleScales,
    gathered_over: Sequence[ProcessGroup | None],
    device: torch.device,
) -> Casts:
    forward = scales.adapted("fwd", device, recipe.amax_history_len)
    scales.adapted("bwd", device, recipe.amax_history_len)
    scales.meta["recipe"] = recipe

    forward_rule, gradient_rule = rules_of(recipe, state.group)
    due = state.due
    assert due is not None
    if state.records_amax:
        due.batch(forward_rule)[scales] = tuple(filter(None, gathered_over))
    if state.enabled and (torch.is_grad_enabled() or autograd_state.inside_autograd_function()):
        due.debt.is_idle = False

    def casts(gemm: int) -> GemmCasts:
        slots = SLOTS["fwd"] * gemm, SLOTS["fwd"] * gemm + 1
        if not state.enabled:
            x, weight = (CalibrationCast(forward.amax_history[0, slot]) for slot in slots)
            return GemmCasts(x, weight)
        return GemmCasts(
            forward.cast(slots[0], FORWARD_DTYPE, state.records_amax),
            forward.cast(slots[1], FORWARD_DTYPE, state.records_amax),
            DelayedGradientCast(scales, SLOTS["bwd"] * gemm, gradient_rule, due, device),
        )

    return tuple(map(casts, range(len(gathered_over))))
