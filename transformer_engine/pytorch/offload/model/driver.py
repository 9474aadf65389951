"""The module hooks that tell the engine where a model's passes and layers begin and end.

A layer lasts until the next begins, so it also gets what is saved in between, such as the input
of a checkpoint around the next layer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ... import torch_internals
from ...torch_internals import never_compiled
from ..budget_schedule import BudgetSchedule
from ..engine import Activation, Engine, current_layer
from ..views import has_plain_storage
from . import discovery
from .module_call import ModuleCall, tensors_in
from .streaming import Streamer


class Hook:
    """A copy of the model gets hooks that do nothing, and not a second claim on the engine."""

    def __init__(self, action: Callable[..., None] | None = None, *context: Any) -> None:
        self._action, self._context = action, context
        self.is_live = action is not None

    def __call__(self, module: nn.Module, *call: Any) -> None:
        if self._action is not None:
            self._action(module, *self._context, *call)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


class ChildHook(Hook):
    def __call__(self, module: nn.Module, *call: Any) -> None:
        # In compiled code it would break the graph, and the compiler decides what is saved.
        if not torch.compiler.is_compiling():
            super().__call__(module, *call)


class Driver:
    def __init__(
        self, engine: Engine, layers: Sequence[nn.Module], streamer: Streamer | None
    ) -> None:
        self.engine, self.streamer = engine, streamer
        self._layers = layers
        self._running: list[nn.Module] = []
        self._activation: Activation | None = None
        self._call: ModuleCall | None = None
        self._index = -1  # of the latest layer
        self._seen: set[int] = set()
        self._steps_unsettled: int | None = None

    def attach(self, model: nn.Module) -> list[Any]:
        """Returns the hooks' removable handles."""
        hooks: list[Any] = []

        def around(module: nn.Module, before: Hook, after: Hook) -> None:
            """Inside any other hooks, so that FSDP has gathered the weights that we see."""
            pre = module.register_forward_pre_hook(before, with_kwargs=True)
            post = module.register_forward_hook(after, prepend=True, always_call=True)
            hooks.extend((pre, post))

        for module in discovery.ancestors(model, list(self._layers)):
            around(module, Hook(self._enter_ancestor), Hook(self._exit_ancestor))
        for index, layer in enumerate(self._layers):
            around(layer, Hook(self._enter_layer, index), Hook(self._exit_layer, index))
            if isinstance(self.engine.schedule, BudgetSchedule):
                for name, child in _recomputable_parts(layer):
                    before, after = ChildHook(self._enter_child, name), ChildHook(self._exit_child)
                    around(child, before, after)
        return hooks

    # Passes

    @never_compiled
    def _enter_ancestor(self, module: nn.Module, *call: Any) -> None:
        if torch_internals.backward_id() is None:
            self._enter(module, starts_pass=True)

    @never_compiled
    def _exit_ancestor(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._running and self._running[-1] is module:
            self._exit(ends_layer=True, ends_pass=True, failed=output is None)

    def _enter(self, module: nn.Module, starts_pass: bool) -> None:
        if any(module is running for running in self._running):
            self.unwind()  # a KeyboardInterrupt skips the hooks that would have done so
        if not self._running:
            self._activation = Activation(self.engine)
            if starts_pass:
                self._start_pass()
        self._running.append(module)

    def _start_pass(self) -> None:
        if self._records:
            self.engine.end_pass()
        if self.streamer is not None:
            self.streamer.finish()
            self._update_streaming(self.streamer)

    def _exit(self, ends_layer: bool, ends_pass: bool, failed: bool) -> None:
        self._running.pop()
        activation, records = self._activation, self._records
        is_outermost = not self._running
        if is_outermost and activation is not None:
            self._activation = None
            activation.end()
        if records and failed:
            self.engine.end_pass()
        elif records and (ends_layer or is_outermost):
            self.engine.end_layer()
            if is_outermost and ends_pass:
                self.engine.end_forward()
        if is_outermost and self.streamer is not None and (ends_pass or failed):
            self.streamer.finish()

    def unwind(self) -> None:
        self._call = None
        while self._running:
            self._exit(ends_layer=True, ends_pass=True, failed=True)

    @property
    def _records(self) -> bool:
        return self._activation is not None and self._activation.records

    # Layers

    @never_compiled
    def _enter_layer(self, layer: nn.Module, index: int, args: Any, kwargs: Any) -> None:
        if torch_internals.backward_id() is None:  # not a checkpoint's second run
            self._enter(layer, starts_pass=index <= self._index or index == 0)
            self._index = index
            if self._records:
                self._begin_layer(layer, index, (args, kwargs))
        if self.streamer is not None:
            self.streamer.visit(index)
        if self._records and self.engine.layer is not None and self.engine.settings.offload_weights:
            for name, parameter in layer.named_parameters():
                self.engine.layer.claim_parameter(name, parameter)

    def _begin_layer(self, layer: nn.Module, index: int, arguments: Any) -> None:
        self.engine.end_layer()
        if index not in self._seen:
            self._seen.add(index)
            for tensor in (*tensors_in(arguments), *layer.parameters()):
                self.engine.notice_device(tensor)
            if not self.engine.settings.offload_weights:  # so that `weight.detach()` is known too
                for parameter in filter(has_plain_storage, layer.parameters()):
                    self.engine.lasting.put(parameter.untyped_storage(), True)
        self.engine.begin_layer()

    @never_compiled
    def _exit_layer(self, layer: nn.Module, index: int, args: Any, output: Any) -> None:
        if not (self._running and self._running[-1] is layer):
            return
        if (current := self.engine.layer) is not None and self._records:
            current.log.module, current.log.module_ends_at = index, current.current.position
        is_last = index == len(self._layers) - 1
        try:
            self._exit(ends_layer=is_last, ends_pass=is_last, failed=output is None)
        finally:
            if self.streamer is not None:
                self.streamer.leave()

    # Their children

    def _enter_child(self, child: nn.Module, name: str, args: Any, kwargs: Any) -> None:
        layer = current_layer() if torch.is_grad_enabled() else None
        if layer is not None and layer is self.engine.layer and self._call is None:
            streamer, index = self.streamer, self._index
            prepare = (lambda: None) if streamer is None else (lambda: streamer.visit(index))
            self._call = ModuleCall(layer, name, child, (args, kwargs), prepare)

    def _exit_child(self, child: nn.Module, args: Any, output: Any) -> None:
        if self._call is not None and self._call.module is child:
            call, self._call = self._call, None
            call.finish(output, Hook)

    # Streamed weights

    def _update_streaming(self, streamer: Streamer) -> None:
        """Once a whole step has run with its final plan, its peak says how much room is spare."""
        engine = self.engine
        if self._steps_unsettled is None and engine.schedule.is_settled:
            self._steps_unsettled = engine.finished_steps
        elif self._steps_unsettled is not None and engine.finished_steps > self._steps_unsettled:
            streamer.fill_spare_room(self._layers)
        engine.streamed_bytes = streamer.nbytes
        if isinstance(engine.schedule, BudgetSchedule):
            engine.schedule.planning.streamed_bytes = streamer.nbytes


def _recomputable_parts(layer: nn.Module) -> list[tuple[str, nn.Module]]:
    """The layer's children, or the layer itself if it has none."""

    def is_plain(module: nn.Module) -> bool:
        return not any(
            getattr(inner, "declares_saved_tensors", False) or torch_internals.is_compiled(inner)
            for inner in module.modules()
        )

    if torch_internals.is_compiled(layer):
        return []
    parts = list(discovery.callable_children(layer)) or [(type(layer).__name__, layer)]
    return [(name, part) for name, part in parts if is_plain(part)]
