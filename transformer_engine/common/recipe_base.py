"""Defines what all recipes share, for ``recipe.py`` and for the placeholders that it exports."""

from enum import Enum
from typing import NamedTuple


class _FormatHelper(NamedTuple):
    """Holds a format's largest values. Stored checkpoints refer to this class by name."""

    max_fwd: float
    max_bwd: float


class Format(Enum):
    """Names the FP8 formats of the two passes.

    ``HYBRID`` is E4M3 forward and E5M2 for gradients.
    """

    E4M3 = _FormatHelper(448, 448)
    E5M2 = _FormatHelper(57344, 57344)
    HYBRID = _FormatHelper(448, 57344)


class Recipe:
    """This is the base of all recipes.

    An option that is not supported raises when an FP8 context is given the recipe, and no sooner,
    because programs build lists of recipes that they never use.
    """

    fp8_format: Format
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def delayed(self) -> bool:
        """Returns whether scales come from earlier steps."""
        return False

    def float8_current_scaling(self) -> bool:
        """Returns whether each scale comes from the tensor being cast."""
        return False

    def float8_per_tensor_scaling(self) -> bool:
        """Returns whether a tensor has one scale, as it does under both supported recipes."""
        return self.delayed() or self.float8_current_scaling()

    def float8_block_scaling(self) -> bool:
        """Returns whether this is a ``Float8BlockScaling``."""
        return False

    def mxfp8(self) -> bool:
        """Returns whether this is an ``MXFP8BlockScaling``."""
        return False

    def nvfp4(self) -> bool:
        """Returns whether this is an ``NVFP4BlockScaling``."""
        return False

    def custom(self) -> bool:
        """Returns False, because no recipe here takes its quantizers from the user."""
        return False

    def _validate(self) -> None:
        if not isinstance(self.fp8_format, Format):
            raise TypeError(f"fp8_format must be a Format, such as Format.HYBRID: got {self!r}.")
        if self.fp8_format is Format.E5M2:
            raise ValueError("GPUs cannot multiply E5M2 by E5M2. Use Format.HYBRID or Format.E4M3.")

    def _check_supported(self) -> None:
        """Raises if the recipe cannot run. Clients may have set attributes since it was built."""
        self._validate()
        if self.backward_override is not None:
            raise NotImplementedError(
                "backward_override is not supported: backward runs in FP8 too. Leave it None, "
                "and NVTE_BACKWARD_OVERRIDE unset."
            )
        if self.fp8_dpa or self.fp8_mha:
            raise NotImplementedError(
                "Attention in FP8 is not supported. Leave fp8_dpa and fp8_mha False."
            )


# Pickles name a class by its module. Upstream, and earlier releases, know these only by that path.
for _shared in (_FormatHelper, Format, Recipe):
    _shared.__module__ = "transformer_engine.common.recipe"
