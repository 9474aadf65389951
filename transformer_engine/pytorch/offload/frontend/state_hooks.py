"""The hooks that keep streamed weights off the device while a model is moved or saved."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..._torch import module_calls
from ..params.offloaded_tensor import OffloadedTensor
from ..platform.views import inner_tensors
from ..runtime.engine import Engine
from .module_hooks import Hook


class StateHooks:
    """Owns two hooks on each layer: one for ``to()`` and its kin, and one for ``state_dict()``."""

    def __init__(self, engine: Engine, layers: Sequence[nn.Module]) -> None:
        self._engine = engine
        self._layers = layers
        self._removables: list[RemovableHandle] = []

    def attach(self) -> None:
        """It may be repeated."""
        for index in range(len(self._removables), len(self._layers)):
            layer = self._layers[index]
            module_calls.watch_conversions(layer, functools.partial(self._convert, index))
            self._removables.append(module_calls.add_state_dict_hook(layer, Hook(_to_host)))

    def detach(self) -> None:
        for removable in self._removables:
            removable.remove()
        for layer in self._layers:
            module_calls.unwatch_conversions(layer)

    def _convert(
        self, index: int, convert: Callable[[Tensor], Tensor], run: Callable[[], None]
    ) -> None:
        offloader = self._engine.weights.offloader
        if offloader is None:
            run()
        else:
            offloader.convert(index, convert, run)


def _to_host(layer: nn.Module, entries: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A ``state_dict`` has ordinary tensors. A streamed weight's is on its home, and is no copy."""
    for name, value in entries.items():
        if not (name.startswith(prefix) and isinstance(value, Tensor)) or isinstance(
            value, nn.Parameter
        ):
            continue
        if type(value) is OffloadedTensor:
            entries[name] = value.on_host()
        elif any(type(each) is OffloadedTensor for each in (inner_tensors(value) or {}).values()):
            entries[name] = value.cpu()
