"""Shows offloaded weights to compiled code as the ordinary tensors that they stand for."""

from collections.abc import Sequence

from torch import Tensor

from ..platform.threads import exclusive
from . import weights
from .offloaded_param import OffloadedParam, own_class, param_of


class BareWeights:
    """Owns the weights whose guards are down, while a layer that is compiled runs its forward.

    The compiler specialises on the class of each tensor, and would trace a guard's methods. With
    their own class back, weights that are offloaded share the code of those that are not.
    """

    def __init__(self) -> None:
        self._params: list[tuple[OffloadedParam, int | None]] = []  # and whom each was open to

    def expose(self, parameters: Sequence[Tensor]) -> None:
        """Brings their values for the current stream, and gives them their own classes."""
        if parameters:
            self._expose(parameters)

    @exclusive
    def _expose(self, parameters: Sequence[Tensor]) -> None:
        for parameter in parameters:
            for handle in weights.handles_of(parameter):
                handle.share_with(handle.resources.device.stream())
            if (param := param_of(parameter)) is not None:
                self._params.append((param, param.open_to))
                param.open()
                parameter.__class__ = own_class(parameter)

    def restore(self) -> None:
        """Puts their guards up again, and may be called again if it is interrupted."""
        if self._params:
            self._restore()

    @exclusive
    def _restore(self) -> None:
        for param, open_to in reversed(self._params):
            if param.open_to is not None:  # or its layer's turn has ended meanwhile
                param.set_guard(open_to)
        self._params = []
