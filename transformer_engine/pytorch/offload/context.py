"""The context manager that users wrap around each layer, and its manual controller."""

from types import TracebackType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from ..torch_internals import never_compiled
from .engine import Activation, Engine, open_layer
from .report import OffloadReport, make_report
from .schedule import Manual

_Anything = TypeVar("_Anything")


class OffloadContext:
    """Enter it once for each layer. It may be reused for every microbatch and step."""

    def __init__(self, engine: Engine | None = None) -> None:
        self._engine = engine
        self._activation: Activation | None = None
        self._weight_finder: RemovableHandle | None = None
        self._depth = 0
        self._synced_inside = False

    @property
    def inside_context(self) -> bool:
        """Whether offloading is enabled and a layer is running. Megatron reads this."""
        return self._activation is not None

    def report(self) -> OffloadReport:
        """What the latest forward pass and its backward did. This waits for the device."""
        return make_report(self._engine)

    def __enter__(self) -> "OffloadContext":
        if self._engine is not None:
            self._enter(self._engine)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._engine is not None:
            self._exit(self._engine, failed=kind is not None)

    @never_compiled
    def _enter(self, engine: Engine) -> None:
        if self._depth == 0:
            self._activation, self._synced_inside = Activation(engine), False
        self._depth += 1
        if self._depth == 1 and self._activation is not None and self._activation.records:
            try:
                engine.begin_layer()
                if engine.settings.offload_weights:
                    self._weight_finder = register_module_forward_pre_hook(_claim_weights)
            except BaseException:
                self._exit(engine, failed=True)
                raise

    @never_compiled
    def _exit(self, engine: Engine, failed: bool) -> None:
        self._depth -= 1
        if self._depth or self._activation is None:
            return
        activation, self._activation = self._activation, None
        activation.end()
        if self._weight_finder is not None:
            self._weight_finder.remove()
        if not activation.records:
            return
        if failed:
            engine.end_pass()
        elif self._synced_inside:
            engine.discard_layer()
        else:
            engine.end_layer()

    def _sync(self, outputs: _Anything) -> _Anything:
        """Returns its argument. Inside the context, it ends one layer and begins the next."""
        if self._engine is not None and self._activation is not None and self._activation.records:
            self._next_layer(self._engine)
        return outputs

    @never_compiled
    def _next_layer(self, engine: Engine) -> None:
        engine.end_layer()
        engine.begin_layer()
        self._synced_inside = True

    # Megatron keeps the context in its config, which gets copied and stored in checkpoints.

    def __deepcopy__(self, memo: Any) -> "OffloadContext":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return OffloadContext, ()


def _claim_weights(module: nn.Module, args: Any) -> None:
    """The context is never told its layer, and autograd does not save every weight."""
    if not torch.compiler.is_compiling():
        _claim_own_weights(module)


@never_compiled
def _claim_own_weights(module: nn.Module) -> None:
    for name, parameter in module.named_parameters(recurse=False):
        if layer := open_layer(parameter):
            layer.claim_parameter(f"{type(module).__name__}.{name}", parameter)


class ManualOffloadController:
    """Moves layers' tensors on command. A layer's index counts entries into the context."""

    def __init__(self, engine: Engine | None) -> None:
        self._engine = engine

    def start_offload_layer(self, layer_id: int) -> None:
        """Starts copying a finished layer's saved tensors off the device."""
        if schedule := self._schedule():
            schedule.start_offload(layer_id)

    def release_activation_forward_gpu_memory(self, layer_id: int) -> None:
        """Makes the device wait for that copy, and frees the memory."""
        if schedule := self._schedule():
            schedule.release(layer_id)

    def start_reload_layer(self, layer_id: int) -> None:
        """Starts bringing the tensors back. Backward fetches any that it finds missing."""
        if schedule := self._schedule():
            schedule.start_reload(layer_id)

    def _schedule(self) -> Manual | None:
        schedule = None if self._engine is None else self._engine.schedule
        return schedule if isinstance(schedule, Manual) else None
