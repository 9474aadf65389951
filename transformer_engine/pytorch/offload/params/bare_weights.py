"""Shows offloaded weights to compiled code as the ordinary tensors that they stand for."""

from collections.abc import Sequence

from torch import Tensor, nn

from ..._torch import private
from ..platform.threads import exclusive
from . import weights
from .offloaded_param import OffloadedParam, own_class, param_of
from .offloaded_tensor import OffloadedTensor
from .weights import Part


class BareWeights:
    """Owns the weights whose guards are down, while a layer that is compiled runs its forward.

    The compiler specialises on the class of each tensor, and would trace a guard's methods. With
    their own class back, weights that are offloaded share the code of those that are not.
    """

    def __init__(self) -> None:
        self._params: list[tuple[OffloadedParam, int | None]] = []  # and whom each was open to
        self._parts: list[tuple[Part, Tensor]] = []  # of quantised weights, and what replaces each

    def expose(self, modules: Sequence[nn.Module]) -> None:
        """Brings their weights for the current stream, and gives those their own classes."""
        if modules:
            self._expose(modules)

    @exclusive
    def _expose(self, modules: Sequence[nn.Module]) -> None:
        for module in {inner for outer in modules for inner in outer.modules()}:
            for weight in module.parameters(recurse=False):
                for handle in weights.handles_of(weight):
                    handle.share_with(handle.resources.device.stream())
                if own_class(weight) is not nn.Parameter:
                    self._expose_parts(weight, module)
                if (param := param_of(weight)) is not None:
                    self._params.append((param, param.open_to))
                    if param.open_to is None:
                        param.open()
                        param.handle.open_to_its_layer()
                    weight.__class__ = own_class(weight)

    def _expose_parts(self, weight: Tensor, module: nn.Module) -> None:
        for part in (*weights.held_by(weight), *weights.held_by(module)):
            if type(part.tensor) is OffloadedTensor:
                self._parts.append((part, part.tensor.real_tensor(False)))
                setattr(part.owner, part.name, self._parts[-1][1])

    def restore(self) -> None:
        """Puts all of that back, and may be called again if it is interrupted."""
        if self._params or self._parts:
            self._restore()

    @exclusive
    def _restore(self) -> None:
        for (owner, name, offloaded), real in reversed(self._parts):
            if getattr(owner, name, None) is real:
                setattr(owner, name, offloaded)
        for param, open_to in reversed(self._params):
            if param.open_to is None or (weight := param.tensor) is None:  # its turn has ended
                continue
            param.set_guard(open_to)
            with private.no_torch_function():
                is_rebound = weight.untyped_storage() is not param.handle.storage
                values = Tensor.detach(weight)
            if is_rebound:  # no guard has heard of the assignment to its .data
                param.rebind(values)
        self._params, self._parts = [], []
