"""Implements delayed scaling: each module's amax history, and the update of many scales at once."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.recipe import DelayedScaling
from ..kernels import Quantize, fitting_scale
from .casts import KnownScale


class ScaleHistory:
    """Holds one module's scales in one direction, and their amaxes.

    The scales are ``[slots]``, and the amaxes are ``[steps, slots]``. Row 0 of the history collects
    the current step. An update replaces the tensors, so a cast that holds a scale keeps its value
    for as long as a replay may need it.
    """

    def __init__(self, scale: Tensor, amax_history: Tensor) -> None:
        self.scale, self.scale_inv, self.amax_history = scale, _inverses(scale), amax_history

    @classmethod
    def fresh(cls, slots: int) -> "ScaleHistory":
        with torch.inference_mode(False):
            scale = torch.ones(slots, dtype=torch.float32)
            return cls(scale, scale.new_zeros(1, slots))

    def adapt(self, device: torch.device, length: int) -> None:
        """Follows the module to its device, and the recipe to its history length."""
        if self.scale.device == device and len(self.amax_history) == length:
            return
        with torch.inference_mode(False):
            scale = self.scale.to(device)
            self.scale, self.scale_inv = scale, _inverses(scale)
            current, past = self.amax_history.to(device).tensor_split([1])
            # The newest steps are last, so the oldest are the ones to drop or invent.
            self.amax_history = torch.cat((current, F.pad(past, (0, 0, length - 1 - len(past), 0))))

    def cast(self, slot: int, dtype: torch.dtype, records_amax: bool) -> KnownScale:
        amax = self.amax_history[0, slot] if records_amax else None
        return KnownScale(Quantize(dtype, self.scale[slot], amax), self.scale_inv[slot])


def _inverses(scale: Tensor) -> Tensor:
    """Returns the reciprocals, 16 bytes apart, so that cuBLASLt can read each one where it lies."""
    return torch.reciprocal(scale.detach(), out=scale.new_empty(len(scale), 4)[:, 0])


def advance(
    histories: Sequence[ScaleHistory],
    recipe: DelayedScaling,
    dtype: torch.dtype,
    shared: Tensor | None = None,
) -> None:
    """Ends a step, without making the host wait.

    ``shared`` has this step's amaxes over all ranks. A slot where it is negative was used on none
    of them, and stays as it is.
    """
    amaxes = torch.cat([history.amax_history for history in histories], 1)
    old_scale = torch.cat([history.scale for history in histories])
    if shared is not None:
        amaxes[0] = amaxes[0].where(shared < 0, shared)
    scale = _next_scale(amaxes, old_scale, recipe, torch.finfo(dtype).max)
    rolled = amaxes.roll(-1, 0)
    rolled[0].zero_()
    if shared is not None:
        scale, rolled = old_scale.where(shared < 0, scale), amaxes.where(shared < 0, rolled)
    sizes = [len(history.scale) for history in histories]
    pieces = scale.split(sizes), _inverses(scale).split(sizes), rolled.split(sizes, 1)
    for history, *tensors in zip(histories, *pieces):
        history.scale, history.scale_inv, history.amax_history = tensors


def _next_scale(amaxes: Tensor, old: Tensor, recipe: DelayedScaling, largest: float) -> Tensor:
    if (surplus := len(amaxes) - recipe.amax_history_len) > 0:
        amaxes = torch.cat((amaxes[:1], amaxes[1 + surplus :]))
    if callable(recipe.amax_compute_algo):
        amax = recipe.amax_compute_algo(amaxes)
    else:
        amax = amaxes.amax(0) if recipe.amax_compute_algo == "max" else amaxes[0]
    if recipe.scaling_factor_compute_algo is not None:
        return recipe.scaling_factor_compute_algo(amax, old, largest, recipe).float()
    return fitting_scale(amax, largest / 2**recipe.margin, otherwise=old)
