"""Defines the recipes that scale by blocks.

They keep their arguments, and no FP8 context takes them.
"""

from typing import Any, NoReturn

from ..common.recipe_base import Format, Recipe


class _BlockScaling(Recipe):
    margin = 0
    fp8_format = Format.E4M3

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        vars(self).update(kwargs)

    def __repr__(self) -> str:
        return f"{type(self).__name__} (not supported)"

    def _check_supported(self) -> NoReturn:
        raise NotImplementedError(
            f"{type(self).__name__} is not supported. Use DelayedScaling or Float8CurrentScaling."
        )


class Float8BlockScaling(_BlockScaling):
    """This recipe is not supported."""

    def float8_block_scaling(self) -> bool:
        return True


class MXFP8BlockScaling(_BlockScaling):
    """This recipe is not supported."""

    def mxfp8(self) -> bool:
        return True


class NVFP4BlockScaling(_BlockScaling):
    """This recipe is not supported."""

    def nvfp4(self) -> bool:
        return True
