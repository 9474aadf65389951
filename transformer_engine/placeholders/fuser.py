"""Defines the placeholders for upstream's operation fuser."""

from .base import PlaceholderModule, refusing_function

_FUSED_MODULES = "Use the fused modules: Linear, LayerNormLinear and LayerNormMLP."


class Sequential(PlaceholderModule):
    """This class is not supported."""

    _instead = "Put the fused modules in a torch.nn.Sequential."


class FusibleOperation(PlaceholderModule):
    """This class is not supported."""

    _instead = _FUSED_MODULES


class BasicOperation(FusibleOperation):
    """This class is not supported."""


class BasicLinear(BasicOperation):
    """This class is not supported."""

    _functional_forward = staticmethod(refusing_function("BasicLinear", _FUSED_MODULES))
    _functional_backward = staticmethod(refusing_function("BasicLinear", _FUSED_MODULES))
