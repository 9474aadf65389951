"""Defines the recipes, which say which FP8 formats to use and how to choose their scales."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from ..placeholders.recipes import Float8BlockScaling, MXFP8BlockScaling, NVFP4BlockScaling
from .recipe_base import Format, Recipe
from .recipe_base import _FormatHelper as _FormatHelper  # stored checkpoints look for it here

__all__ = [
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "Recipe",
]


_FIRST_LAYOUT = (
    "margin",
    "interval",
    "fp8_format",
    "amax_history_len",
    "amax_compute_algo",
    "override_linear_precision",
    "scaling_factor_compute_algo",
    "reduce_amax",
)
_ONLY_IN_1X = ("interval", "override_linear_precision")
_SENT_BY_MEGATRON = ("params_dtype", "device")  # they mean nothing to a recipe
# Upstream's current scaling reads these attributes, so a program may set them.
_FINE_SETTINGS = (
    *("fp8_quant_fwd_inp", "fp8_quant_fwd_weight", "fp8_quant_bwd_grad"),
    *("fp8_gemm_fprop", "fp8_gemm_dgrad", "fp8_gemm_wgrad"),
)


@dataclass(init=False)
class DelayedScaling(Recipe):
    """Scales each tensor by the largest magnitudes (amaxes) that it had in earlier steps.

    The 1.x layout, with ``interval`` as second positional argument, works too.

    Args:
        margin: Powers of two of headroom to leave under the format's largest value.
        fp8_format: ``Format.HYBRID`` or ``Format.E4M3``.
        amax_history_len: How many steps to remember.
        amax_compute_algo: ``"max"``, ``"most_recent"``, or a function from the history,
            ``[length, tensors]``, to one amax per tensor.
        scaling_factor_compute_algo: A function ``(amax, old_scale, fp8_max, recipe)`` that
            gives the new scales.
        reduce_amax: Whether ranks agree on their amaxes, over the group given to ``fp8_autocast``.
    """

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[..., Any] = "max"
    scaling_factor_compute_algo: Callable[..., Any] | None = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = os.getenv("NVTE_BACKWARD_OVERRIDE")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        names = tuple(field.name for field in fields(DelayedScaling))
        layout = _FIRST_LAYOUT if len(args) > 1 and isinstance(args[1], int) else names
        given = dict(zip(layout, args))
        if len(args) > len(layout) or given.keys() & kwargs.keys():
            raise TypeError(f"DelayedScaling takes each of these once: {', '.join(layout)}.")
        given.update(kwargs)
        unknown = given.keys() - {*names, *_ONLY_IN_1X, *_SENT_BY_MEGATRON}
        if unknown:
            raise TypeError(f"DelayedScaling has no {sorted(unknown)}. It has {', '.join(names)}.")
        for name in names:
            setattr(self, name, given.get(name, getattr(DelayedScaling, name)))
        vars(self).update({name: given[name] for name in _ONLY_IN_1X if name in given})
        self._validate()

    def delayed(self) -> bool:
        return True

    def _check_supported(self) -> None:
        super()._check_supported()
        if getattr(self, "interval", 1) != 1:
            raise NotImplementedError("Scales are updated on every step. Leave interval at 1.")
        if any(getattr(self, "override_linear_precision", None) or ()):
            raise NotImplementedError(
                "override_linear_precision is not supported. To keep a module in high precision, "
                "call it under fp8_autocast(enabled=False)."
            )

    def _validate(self) -> None:
        super()._validate()
        if self.amax_history_len < 1:
            raise ValueError(f"amax_history_len must be at least 1: got {self.amax_history_len}.")
        algorithm = self.amax_compute_algo
        if not callable(algorithm) and algorithm not in ("max", "most_recent"):
            raise ValueError(
                f"amax_compute_algo must be 'max', 'most_recent' or a function: got {algorithm!r}."
            )


@dataclass(kw_only=True)
class Float8CurrentScaling(Recipe):
    """Scales each tensor by its own largest magnitude. It keeps no state.

    Args:
        fp8_format: ``Format.HYBRID`` or ``Format.E4M3``.
        use_power_2_scales: Whether to round each scale down to a power of two. The default is
            whether ``NVTE_FP8_CURRENT_SCALING_POWER_2_SCALES`` was 1 at import.
    """

    fp8_format: Format = Format.HYBRID
    use_power_2_scales: bool = os.getenv("NVTE_FP8_CURRENT_SCALING_POWER_2_SCALES") == "1"
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = os.getenv("NVTE_BACKWARD_OVERRIDE")

    def __post_init__(self) -> None:
        self._validate()

    def float8_current_scaling(self) -> bool:
        return True

    def _check_supported(self) -> None:
        super()._check_supported()
        for name in _FINE_SETTINGS:
            if hasattr(self, name):
                raise NotImplementedError(
                    f"{name} is not supported: operands and GEMMs have no settings of their own. "
                    "Leave it unset. use_power_2_scales rounds all the scales."
                )
