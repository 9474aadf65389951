"""Names that Megatron imports for the operation fuser, which is not supported."""

from .options import UnsupportedModule

__all__ = ["FusibleOperation", "Sequential"]


class FusibleOperation(UnsupportedModule):
    """Raises when constructed."""

    _instead = "Use the fused modules: Linear, LayerNormLinear and LayerNormMLP."


class Sequential(UnsupportedModule):
    """Raises when constructed."""

    _instead = "Put the fused modules in a torch.nn.Sequential."
