"""Provides FP8 training: the contexts that turn it on, and what they support."""

from ...placeholders.quantizers import RecipeState, _amax_and_scale_update
from .availability import (
    get_default_recipe,
    get_fp8_max,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
)
from .state import (
    FP8GlobalStateManager,
    autocast,
    check_fp8_block_scaling_support,
    check_fp8_support,
    check_mxfp8_support,
    check_nvfp4_support,
    fp8_autocast,
    fp8_model_init,
)

quantized_model_init = fp8_model_init  # its newer name

__all__ = [
    "FP8GlobalStateManager",
    "RecipeState",
    "_amax_and_scale_update",
    "autocast",
    "check_fp8_block_scaling_support",
    "check_fp8_support",
    "check_mxfp8_support",
    "check_nvfp4_support",
    "fp8_autocast",
    "fp8_model_init",
    "get_default_recipe",
    "get_fp8_max",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "quantized_model_init",
]
