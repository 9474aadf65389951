"""Defines module hooks that stay out of compiled code, and do nothing in a copy of the model."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..._torch import module_calls
from ..._torch.compiler import compiled_only_inline, never_compiled


class Hook:
    def __init__(self, action: Callable[..., Any] | None = None, *context: Any) -> None:
        self._action, self._context = action, context
        self.is_live = action is not None

    @compiled_only_inline
    def __call__(self, module: nn.Module, *call: Any) -> Any:
        return None if self._action is None else self._action(module, *self._context, *call)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


class PartHook(Hook):
    """Does nothing in compiled code, where it would break the graph."""

    @compiled_only_inline
    def __call__(self, module: nn.Module, *call: Any) -> Any:
        return None if torch.compiler.is_compiling() else super().__call__(module, *call)


def has_live_hooks(module: nn.Module) -> bool:
    hooks = module_calls.forward_hooks(module)
    return any(isinstance(hook, Hook) and hook.is_live for hook in hooks)


def surround(module: nn.Module, before: Hook, after: Hook) -> Iterator[RemovableHandle]:
    """Adds hooks inside any others, so that FSDP has gathered the weights that we see."""
    yield module.register_forward_pre_hook(before, with_kwargs=True)
    yield module.register_forward_hook(after, prepend=True)


class LayerHooks:
    """Owns the hooks of one layer and of its parts, and the watch for the layer's failures.

    The compiler may trace a module's hooks along with its forward, and ours would break the graph.
    So they come off for the length of a compiled call, and run around it. The compiler then finds
    the layer as it is without offloading, and makes the same code, once for all like layers.
    """

    def __init__(
        self, layer: nn.Module, before: Hook, after: Hook, on_failure: Callable[[nn.Module], None]
    ) -> None:
        self._layer, self._before, self._after = layer, before, after
        self._on_failure = on_failure
        self._own: list[RemovableHandle] = []
        self._of_parts: list[RemovableHandle] = []
        self._wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # that compile its call
        self._is_removed = False

    def add_part(self, part: nn.Module, before: PartHook, after: PartHook) -> None:
        self._of_parts.extend(surround(part, before, after))

    def put_on(self) -> None:
        self.take_off()
        if not self._is_removed:
            layer = self._layer
            detour = self._call_compiled if module_calls.compiles_its_hooks(layer) else None
            module_calls.watch_failures(layer, self._fail, detour)
            self._own.extend(surround(layer, self._before, self._after))

    def take_off(self) -> None:
        _remove(self._own)
        module_calls.unwatch_failures(self._layer, self._fail)

    def record_compiled(self, caller: nn.Module) -> None:
        """Takes the layer itself, or a wrapper around it, whose calls are compiled from now on."""
        _remove(self._of_parts)
        if caller is self._layer:
            self.put_on()
        else:
            self._wrappers.add(caller)
            module_calls.leave_out_of_copies(caller, Hook)
            module_calls.watch_failures(caller, self._fail, self._call_compiled)

    def remove(self) -> None:
        """Takes all of it off for good, and may be called again if it is interrupted."""
        self._is_removed = True
        self.take_off()
        _remove(self._of_parts)
        for wrapper in self._wrappers:
            module_calls.unwatch_failures(wrapper, self._fail)
            module_calls.restore_copies(wrapper)

    @never_compiled
    def _call_compiled(
        self, caller: nn.Module, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        layer = self._layer
        # FSDP's hooks have to come first. They keep the compiler from tracing any that follow.
        if layer in module_calls.compiled_by_a_caller or module_calls.is_fully_sharded(layer):
            return call(*args, **kwargs)
        module_calls.compiled_by_a_caller.add(layer)
        self._before(layer, args, kwargs)
        self.take_off()
        output = self._after(layer, args, call(*args, **kwargs))
        self._end_compiled_call()
        return output

    def _end_compiled_call(self) -> None:
        self.put_on()
        module_calls.compiled_by_a_caller.discard(self._layer)

    @never_compiled
    def _fail(self, caller: nn.Module) -> None:
        if self._layer in module_calls.compiled_by_a_caller:
            self._end_compiled_call()
        self._on_failure(self._layer)


def _remove(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
    handles.clear()
