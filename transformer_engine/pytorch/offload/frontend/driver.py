"""The module hooks that tell the engine where a model's passes and layers begin and end.

A layer lasts until the next begins, so it also gets what is saved in between, such as the input
of a checkpoint around the next layer.
"""

import functools
import sys
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..._torch import autograd_state, function_calls, module_calls, patches
from ..._torch.compiler import never_compiled
from ..._torch.transforms import unobserved
from ..params.bare_weights import BareWeights
from ..params.offloader import LayeredModel
from ..platform.views import ancestors, tensors_in
from ..runtime.compiled import GraphRecorder
from ..runtime.context_tensors import ContextTensors
from ..runtime.engine import Engine
from ..runtime.hooks import InstalledHooks, current_recorder
from . import discovery
from .module_hooks import Hook, LayerHooks, PartHook, has_live_hooks, surround
from .placer import Placer
from .tile_hooks import TileHooks


class Driver:
    """Follows one model's forward through its hooks, and calls the engine.

    It owns those hooks, the stack of hooked modules that are running, and the saved-tensor hooks,
    which are installed for as long as that stack is not empty. ``OffloadHandle`` calls ``attach``
    and ``detach``.
    """

    def __init__(self, engine: Engine, model: LayeredModel) -> None:
        self.engine, self.placer = engine, Placer(engine, model)
        self._model, self._layers = model.module, model.layers
        self._outside = list(discovery.outside(model.module, model.layers))
        self._tiles = None if engine.fitting is None else TileHooks(engine, self._outside)
        self._context_tensors = ContextTensors()
        self._removables: list[RemovableHandle] = []
        self._watched: list[nn.Module] = []
        self._layer_hooks: dict[int, LayerHooks] = {}  # by the id of the layer
        self._bare = BareWeights()
        self._graphs: GraphRecorder | None = None
        self._running: list[nn.Module] = []
        self._hooks: InstalledHooks | None = None
        self._unobserved: nn.Module | None = None  # the part that is running, if it is
        self._index = -1  # of the latest layer
        self._is_first = False  # the next layer will be the first of the model's forward

    def attach(self) -> None:
        if self._tiles is not None:
            self._removables.extend(self._tiles.attach())
        for index, layer in enumerate(self._layers):
            self._watched.append(layer)
            before, after = Hook(self._enter_layer, index), Hook(self._exit_layer, index)
            hooks = self._layer_hooks[id(layer)] = LayerHooks(layer, before, after, self._fail)
            hooks.put_on()
            if self.engine.policy.has_memory_budget or self.engine.settings.offload_weights:
                module_calls.watch_conversions(layer, functools.partial(self.placer.convert, index))
            for name, part in _large_parts(layer) if self.engine.policy.recompute else ():
                hooks.add_part(part, PartHook(self._enter_part, name), PartHook(self._exit_part))
        self._watch_ancestors()
        if self.engine.policy.has_memory_budget:
            self._watch_outside()
        module_calls.watch_compiling(self)
        function_calls.watch(self._context_tensors)
        if self.engine.policy.recompute:
            self._graphs = GraphRecorder()
        for module in self._model.modules():
            if any(isinstance(hook, Hook) for hook in module_calls.forward_hooks(module)):
                self._watched.append(module)
                module_calls.leave_out_of_copies(module, Hook)

    def _watch_ancestors(self) -> None:
        """A compiled wrapper around one layer counts as that layer, and so does all in between."""
        above = ancestors(self._model, self._layers)
        wrappers = [each for each in above if module_calls.compiles_its_call(each)]
        wrappers = [each for each in wrappers if self._hooks_behind(each)]
        inside = {id(module) for wrapper in wrappers for module in wrapper.modules()}
        for module in [each for each in above if id(each) not in inside]:
            self._watched.append(module)
            module_calls.watch_failures(module, self._fail)
            hooks = Hook(self._enter_ancestor), Hook(self._exit_ancestor)
            self._removables.extend(surround(module, *hooks))
        for wrapper in wrappers:
            self.after_compiling(wrapper)

    def _watch_outside(self) -> None:
        for module in self._outside:
            self._watched.append(module)
            hook = PartHook(self._enter_outside)
            self._removables.append(module.register_forward_pre_hook(hook, prepend=True))
            convert = functools.partial(self.placer.convert_outside, module)
            module_calls.watch_conversions(module, convert)

    def detach(self) -> None:
        """Removes all the hooks, and may be called again if it is interrupted."""
        self._running.clear()
        if self._tiles is not None:
            self._tiles.detach()
        self.engine.stop_observing()
        self._bare.restore()
        self._abandon_pass()
        for user in (self, self._graphs or self, self._context_tensors):
            patches.release(user)
        for removable in self._removables:
            removable.remove()
        for hooks in self._layer_hooks.values():
            hooks.remove()
        for module in self._watched:
            module_calls.unwatch_failures(module, self._fail)
            module_calls.unwatch_conversions(module)
            if not any(isinstance(hook, Hook) for hook in module_calls.forward_hooks(module)):
                module_calls.restore_copies(module)

    # Compiling

    def before_compiling(self, module: nn.Module) -> None:
        if (hooks := self._layer_hooks.get(id(module))) is not None:
            hooks.take_off()

    def after_compiling(self, module: nn.Module) -> None:
        if (hooks := self._hooks_behind(module)) is not None:
            hooks.record_compiled(module)

    def _hooks_behind(self, module: nn.Module) -> LayerHooks | None:
        """Returns those of the layer that it is or that it only wraps, as a checkpoint does."""
        while id(module) not in self._layer_hooks:
            children = list(module.children())
            if len(children) != 1 or has_live_hooks(module):
                return None
            module = children[0]
        return self._layer_hooks[id(module)]

    # Passes

    @never_compiled
    def _enter_ancestor(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if autograd_state.backward_id() is None:
            if not self._running and (fitting := self.engine.fitting) is not None:
                fitting.second_logits.has_labels = kwargs.get("labels") is not None
            self._enter(module, starts_pass=True)

    @never_compiled
    def _exit_ancestor(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self._is_innermost(module):
            if self._tiles is not None and len(self._running) == 1:
                output = self._tiles.end_pass(output)
            self._exit(ends_layer=True, ends_pass=True)
        return output

    def _is_innermost(self, module: nn.Module) -> bool:
        """Returns whether it is on top of the stack, which a checkpoint's second run is not."""
        is_forward = autograd_state.backward_id() is None
        return is_forward and bool(self._running) and self._running[-1] is module

    def _enter(self, module: nn.Module, starts_pass: bool) -> None:
        if not self._running:
            self._is_first = True
            self._hooks = InstalledHooks(self.engine)
            self._hooks.install()
            if starts_pass and self._records:
                self.engine.end_pass()
            if starts_pass:
                self.placer.before_forward()
        self._running.append(module)

    def _exit(self, ends_layer: bool, ends_pass: bool) -> None:
        is_outermost = len(self._running) == 1
        if self._records and (ends_layer or is_outermost):
            self.engine.end_layer(ends_layer)
            if is_outermost and ends_pass:
                self.engine.end_forward()
        if is_outermost:
            self._remove_hooks()
            if ends_pass and (prefetcher := self.engine.weights.prefetcher) is not None:
                prefetcher.finish()
        self._running.pop()
        if is_outermost and ends_pass and not torch.is_grad_enabled():  # so no backward will ask
            self.engine.resources.checks.raise_if_any_differed()

    @never_compiled
    def _fail(self, module: nn.Module) -> None:
        """Cleans up after an error in this module's call, which may be from the hooks above."""
        self._bare.restore()
        if self._tiles is not None:
            self._tiles.abandon()
        if autograd_state.backward_id() is None:  # a checkpoint ends its second run by raising
            self.engine.stop_observing()
            self.engine.record_failure(sys.exc_info()[1], self._records)
            if module in self._running:
                del self._running[self._running.index(module) :]
            self._abandon_pass()

    @unobserved
    def _abandon_pass(self) -> None:
        self._unobserved = None
        self.engine.end_pass()
        if not self._running:
            self._remove_hooks()
        if (prefetcher := self.engine.weights.prefetcher) is not None:
            prefetcher.finish()

    def _remove_hooks(self) -> None:
        if self._hooks is not None:
            self._hooks.remove()
            self._hooks = None

    @property
    def _records(self) -> bool:
        return self._hooks is not None and self._hooks.records

    @never_compiled
    def _enter_outside(self, module: nn.Module, *call: Any) -> None:
        prefetcher = self.engine.weights.prefetcher
        if prefetcher is not None and prefetcher.outside and self._running:
            prefetcher.open_outside(module.parameters())

    # Layers

    @never_compiled
    def _enter_layer(self, layer: nn.Module, index: int, args: Any, kwargs: Any) -> None:
        is_forward = autograd_state.backward_id() is None  # and not a checkpoint's second run
        if is_forward:
            self.engine.stop_observing()
            self._unobserved = None
            if self._tiles is not None:
                self._tiles.close()  # any scope between two layers
        self._prepare_layer(layer, index, (args, kwargs), is_forward)
        # Inside a checkpoint nothing is saved to us.
        is_ours = is_forward and self._records and current_recorder() is not None
        if is_ours and torch.is_grad_enabled():
            self.engine.observe()
        if self._tiles is not None:
            self._tiles.enter_layer(layer, index, (args, kwargs))
        if self.engine.weights.prefetcher is not None or self.engine.settings.offload_weights:
            self._bare.expose(list(filter(module_calls.is_compiled, layer.modules())))

    @unobserved
    def _prepare_layer(
        self, layer: nn.Module, index: int, arguments: Any, is_forward: bool
    ) -> None:
        if is_forward:
            starts_pass = index <= self._index or index == 0
            is_first = self._is_first if self._running else starts_pass
            self._enter(layer, starts_pass)
            if self._tiles is not None and is_first:
                self.placer.before_first_layer(layer, arguments, self._tiles.vocabulary)
                self._tiles.begin_pass()
            self._index, self._is_first = index, False
            if self._records:
                self._begin_layer(layer, index, arguments)
        if (prefetcher := self.engine.weights.prefetcher) is not None:
            prefetcher.visit(index)
        recorder = self.engine.recorder if is_forward and self._records else None
        if recorder is not None and self.engine.settings.offload_weights:
            for name, parameter in layer.named_parameters():
                recorder.claim_parameter(name, parameter)

    def _begin_layer(self, layer: nn.Module, index: int, arguments: Any) -> None:
        self.engine.end_layer()
        if not self.engine.weights.has_seen(layer):
            for tensor in (*tensors_in(arguments), *layer.parameters()):
                self.engine.notice_device(tensor)
            self.engine.weights.learn(layer)
        self.engine.begin_layer(index, layer, arguments)

    @never_compiled
    def _exit_layer(self, layer: nn.Module, index: int, args: Any, output: Any) -> Any:
        self._bare.restore()
        if self._tiles is not None:
            output = self._tiles.exit_layer(output)
        if self._is_innermost(layer):
            self.engine.stop_observing()
            self._unobserved = None
            if self.engine.recorder is not None and self._records:
                self.engine.recorder.end_module()
                self.engine.record_outputs(output, layer)
            is_last = index == len(self._layers) - 1
            self._leave_layer(is_last)
            if self._tiles is not None and is_last and self._running:
                self._tiles.follow_the_layers(output)
        return output

    @unobserved
    def _leave_layer(self, is_last: bool) -> None:
        prefetcher = self.engine.weights.prefetcher
        if prefetcher is not None:
            prefetcher.find_casts()
        self._exit(ends_layer=is_last, ends_pass=is_last)
        if prefetcher is not None:
            prefetcher.leave()
            if is_last and self._running and self.engine.offloader is not None:
                prefetcher.open_outside(self.engine.offloader.for_the_loss)

    # Their parts

    @never_compiled
    def _enter_part(self, part: nn.Module, name: str, *call: Any) -> None:
        """Stops recording in a part where the plan replays nothing, as is usual in attention."""
        engine = self.engine
        if engine.observer is None or engine.recorder is None:
            return
        is_wanted = engine.recorder.pass_.policy.wants_operators(name)
        if not is_wanted and autograd_state.backward_id() is None:
            engine.stop_observing()
            self._unobserved = part

    @never_compiled
    def _exit_part(self, part: nn.Module, *call: Any) -> None:
        if part is self._unobserved:
            self._unobserved = None
            self.engine.observe()


def _large_parts(layer: nn.Module) -> list[tuple[str, nn.Module]]:
    """Returns the children that have children. Others run too little to pay for two hooks."""
    if module_calls.is_compiled(layer):
        return []
    return [(name, child) for name, child in layer.named_children() if list(child.children())]
