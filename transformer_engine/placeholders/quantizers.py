"""Defines the placeholders for quantizer objects, their state, and block-scaled tensors."""

from .base import Placeholder, refusing_function

_PER_TENSOR = "Use the recipe DelayedScaling or Float8CurrentScaling."
_THROUGH_MODULES = (
    "Run Transformer Engine's modules under fp8_autocast, which keeps their scales. "
    "In Thunder, leave out the transformer_engine executor."
)


class Quantizer(Placeholder):
    """This class is not supported."""

    _instead = "Round a tensor with Float8Tensor.to_float8."


class Float8Quantizer(Quantizer):
    """This class is not supported. No tensor has one."""


class MXFP8Quantizer(Quantizer):
    """This class is not supported."""

    _instead = _PER_TENSOR


class MXFP8Tensor(Placeholder):
    """This class is not supported. No tensor is an instance of it."""

    _instead = _PER_TENSOR


class RecipeState(Placeholder):
    """This class is not supported."""

    _instead = _THROUGH_MODULES
    create = staticmethod(refusing_function("RecipeState.create", _THROUGH_MODULES))


_amax_and_scale_update = refusing_function("_amax_and_scale_update", _THROUGH_MODULES)
