"""Answers what can be asked about recipes before one is used."""

from ...common.recipe import DelayedScaling, Recipe
from .state import (
    check_fp8_block_scaling_support,
    check_fp8_support,
    check_mxfp8_support,
    check_nvfp4_support,
)

Answer = bool | tuple[bool, str]


def _answer(support: tuple[bool, str], return_reason: bool) -> Answer:
    return support if return_reason else support[0]


def is_fp8_available(return_reason: bool = False) -> Answer:
    """Returns True, or with ``return_reason`` the pair from :func:`check_fp8_support`."""
    return _answer(check_fp8_support(), return_reason)


def is_mxfp8_available(return_reason: bool = False) -> Answer:
    """Returns False, or with ``return_reason`` the pair from :func:`check_mxfp8_support`."""
    return _answer(check_mxfp8_support(), return_reason)


def is_fp8_block_scaling_available(return_reason: bool = False) -> Answer:
    """Returns False, or with ``return_reason`` :func:`check_fp8_block_scaling_support`'s pair."""
    return _answer(check_fp8_block_scaling_support(), return_reason)


def is_nvfp4_available(return_reason: bool = False) -> Answer:
    """Returns False, or with ``return_reason`` the pair from :func:`check_nvfp4_support`."""
    return _answer(check_nvfp4_support(), return_reason)


def get_default_recipe() -> Recipe:
    """Returns a new ``DelayedScaling()``, which the contexts use when they are given no recipe."""
    return DelayedScaling()


def get_fp8_max(fp8_recipe: Recipe, fprop_tensor: bool = True) -> float:
    """Returns the largest value of the recipe's format for forward tensors, or else gradients."""
    limits = fp8_recipe.fp8_format.value
    return limits.max_fwd if fprop_tensor else limits.max_bwd
