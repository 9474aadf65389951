"""Defines the context manager that users wrap around each layer, and its manual controller."""

import functools
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ..._torch import module_calls
from ..._torch.compiler import never_compiled
from ..policy.base import Move
from ..policy.manual import Manual
from ..report.report import OffloadReport
from ..runtime.compiled import GraphRecorder
from ..runtime.engine import Engine
from ..runtime.hooks import InstalledHooks, open_recorder
from ..runtime.passes import carry_out

_Anything = TypeVar("_Anything")


class _SureExit:
    """Wraps ``__exit__`` so that it cleans up even if Ctrl-C arrives before its first line.

    A ``with`` statement looks its exit up before the body, and lets go of it once the body is
    over, called or not. So each lookup gives a new object, whose death the context watches for.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __get__(self, context: Any, owner: type | None = None) -> Callable[..., None]:
        if context is None or context._engine is None:
            return self._function.__get__(context, owner)
        bound = functools.partial(self._function, context)
        context._watch_exit(bound)
        return bound


class OffloadContext:
    """Offloads what is saved inside it. Enter it once for each layer, in every forward pass."""

    def __init__(self, engine: Engine | None = None) -> None:
        self._engine = engine
        self._graphs = GraphRecorder() if engine is not None and engine.policy.recompute else None
        self._hooks: InstalledHooks | None = None  # while it is entered
        self._weight_finder = functools.partial(_claim_weights)  # an object that is its alone
        self._depth = 0
        self._exits: dict[int, weakref.ref[Any]] = {}  # of the with statements, by their depth
        self._synced_inside = False

    @property
    def inside_context(self) -> bool:
        """Returns whether offloading is enabled and a layer is running. Megatron reads this."""
        return self._hooks is not None

    def report(self) -> OffloadReport:
        """Returns what the latest forward pass and its backward did. This waits for the device."""
        return OffloadReport(_layers=()) if self._engine is None else self._engine.report()

    def __enter__(self) -> "OffloadContext":
        if self._engine is not None:
            self._enter(self._engine)
        return self

    @_SureExit
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._engine is not None:
            self._exit(self._engine, error, failed=kind is not None)

    @never_compiled
    def _enter(self, engine: Engine) -> None:
        depth = self._depth
        try:
            self._depth += 1
            if depth == 0:
                self._synced_inside = False
                self._hooks = InstalledHooks(engine)
                self._hooks.install()
                if self._hooks.records:
                    engine.begin_layer()
                    if engine.settings.offload_weights:
                        register_module_forward_pre_hook(self._weight_finder)
                    engine.observe()
        except BaseException:
            self._unwind_to(depth, failed=True)
            raise

    @never_compiled
    def _exit(self, engine: Engine, error: BaseException | None, failed: bool) -> None:
        depth = self._depth - 1
        try:
            if failed:
                engine.record_failure(error, self._records)
            elif depth == 0 and self._records:
                engine.stop_observing()
                if self._synced_inside:
                    engine.end_or_discard_layer()
                else:
                    engine.end_layer()
            self._unwind_to(depth, failed)
        except BaseException:
            self._unwind_to(depth, failed=True)
            raise

    @never_compiled
    def _watch_exit(self, bound: Callable[..., None]) -> None:
        depth = self._depth
        self._exits[depth] = weakref.ref(bound, lambda _: self._unwind_to(depth, failed=True))

    @never_compiled
    def _unwind_to(self, depth: int, failed: bool) -> None:
        """Leaves only ``depth`` entries open. A second call finishes an interrupted one."""
        if depth == 0 and self._hooks is not None:
            if failed and self._hooks.records:
                self._hooks.engine.end_pass()
            if self._hooks.engine.settings.offload_weights:
                module_calls.remove_global_pre_hook(self._weight_finder)
            self._hooks.remove()
            self._hooks = None
        self._depth = max(0, min(self._depth, depth))
        self._exits.pop(depth, None)

    @property
    def _records(self) -> bool:
        return self._hooks is not None and self._hooks.records

    def _sync(self, outputs: _Anything) -> _Anything:
        """Returns its argument. Inside the context, it ends one layer and begins the next."""
        if self._engine is not None:
            self._after_layer(self._engine, outputs)
        return outputs

    @never_compiled
    def _after_layer(self, engine: Engine, outputs: Any) -> None:
        engine.record_outputs(outputs)
        if self._records:
            engine.stop_observing()
            engine.end_layer()
            engine.begin_layer()
            engine.observe()
            self._synced_inside = True

    # Megatron keeps the context in its config, which gets copied and stored in checkpoints.

    def __deepcopy__(self, memo: Any) -> "OffloadContext":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return OffloadContext, ()


def _claim_weights(module: nn.Module, args: Any) -> None:
    """Claims a running module's weights, since autograd does not save every weight."""
    if not torch.compiler.is_compiling():
        _claim_own_weights(module)


@never_compiled
def _claim_own_weights(module: nn.Module) -> None:
    for name, parameter in module.named_parameters(recurse=False):
        if recorder := open_recorder(parameter):
            recorder.claim_parameter(f"{type(module).__name__}.{name}", parameter)


class ManualOffloadController:
    """Moves layers' tensors on command. A layer's index counts entries into the context."""

    def __init__(self, engine: Engine | None) -> None:
        self._engine = engine

    def start_offload_layer(self, layer_id: int) -> None:
        """Starts copying a finished layer's saved tensors off the device."""
        self._command(Move.OFFLOAD, layer_id)

    def release_activation_forward_gpu_memory(self, layer_id: int) -> None:
        """Makes the device wait for that copy, and frees the memory."""
        self._command(Move.EVICT, layer_id)

    def start_reload_layer(self, layer_id: int) -> None:
        """Starts bringing the tensors back. Backward loads any that it finds missing."""
        self._command(Move.PREFETCH, layer_id)

    def _command(self, move: Move, layer_id: int) -> None:
        if self._engine is not None:
            assert isinstance(self._engine.policy, Manual)
            carry_out(self._engine.policy.command(move, layer_id))
