"""The private interfaces of ``nn.Module``: its hooks, its calls and their failures, and its moves.

torch has no public way to learn which modules are being called, or that one has failed or moved.
"""

import contextlib
import functools
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import nn

from . import checks, patches, private
from .compiler import compiled_only_inline, never_compiled

_HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks"  # and those whose names go on from these
WRAPPED = "_orig_mod"  # the child of what torch.compile makes of a module
compiled_by_a_caller: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # in the call that is running

# Takes a module, the function that carries out its call, and that call's arguments and keywords.
Detour = Callable[[nn.Module, Callable[..., Any], Any, dict[str, Any]], Any]


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The hooks that run before and after the module's forward."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def remove_global_pre_hook(hook: Callable[..., Any]) -> None:
    """Needs no handle, which an interrupt could have lost."""
    hooks = private.global_forward_pre_hooks
    for key in [key for key, each in hooks.items() if each is hook]:
        del hooks[key]


def is_compiled(module: nn.Module) -> bool:
    """Tells whether ``torch.compile`` has made it or its forward, or is in charge of its call."""
    return (
        compiles_its_call(module)
        or hasattr(module.forward, "get_compiler_config")
        or module in compiled_by_a_caller
    )


def compiles_its_call(module: nn.Module) -> bool:
    """Tells whether it came from ``torch.compile``, or has had its ``compile()`` called."""
    return WRAPPED in module._modules or compiles_its_hooks(module)


def compiles_its_hooks(module: nn.Module) -> bool:
    """Tells whether it has had its ``compile()`` called. A wrapper's own hooks run outside."""
    return module._compiled_call_impl is not None


def unwrapped(module: nn.Module) -> nn.Module:
    """The module that ``torch.compile`` made this one for, or else this one."""
    return module._modules.get(WRAPPED, module)  # type: ignore[return-value]


def is_fully_sharded(module: nn.Module) -> bool:
    """Tells whether either FSDP has taken over its parameters."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, (fsdp.FSDPModule, fsdp.FullyShardedDataParallel))


def convert_tensors(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Replaces the values of all parameters, gradients and buffers, as ``to()`` does."""
    type(module)._apply(module, convert)


def run_hook_first(tensor: torch.Tensor, hook: Callable[..., None]) -> None:
    """Moves a post-accumulate hook ahead of the tensor's others. Torch goes by dict order."""
    hooks: Any = tensor._post_accumulate_grad_hooks
    for key in [key for key, other in hooks.items() if other is not hook]:
        hooks[key] = hooks.pop(key)


@never_compiled
def running_modules() -> Iterator[nn.Module]:
    """The modules whose calls this thread is inside, innermost first."""
    frame: Any = sys._getframe(1)
    call = private.module_call
    while frame is not None:
        if frame.f_code is call:
            yield frame.f_locals["self"]
        frame = frame.f_back


@never_compiled
def innermost_module() -> nn.Module | None:
    """The first of ``running_modules``, in half the time."""
    frame: Any = sys._getframe(1)
    call = private.module_call
    while frame is not None and frame.f_code is not call:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


def watch_failures(
    module: nn.Module, callback: Callable[[nn.Module], None], detour: Detour | None = None
) -> None:
    """Calls back when anything is raised out of the module's call, its hooks included.

    A forward hook cannot do this: even with ``always_call``, a KeyboardInterrupt skips it.
    With a ``detour``, the call goes through that, before any hook runs or the compiler starts.
    """
    slot = "_call_impl" if module._compiled_call_impl is None else "_compiled_call_impl"
    watch = vars(module).get(slot)
    if not (isinstance(watch, FailureWatch) and watch.module() is module):
        watch = vars(module)[slot] = FailureWatch(module, watch)
    watch.is_leftover, watch.detour = False, detour or watch.detour
    if callback not in watch.callbacks:
        watch.callbacks.append(callback)


def unwatch_failures(module: nn.Module, callback: Callable[[nn.Module], None]) -> None:
    for slot in ("_call_impl", "_compiled_call_impl"):
        watch = vars(module).get(slot)
        if isinstance(watch, FailureWatch):
            watch.detour = None if callback in watch.callbacks else watch.detour
            watch.callbacks = [each for each in watch.callbacks if each != callback]
            watch.is_leftover = not watch.callbacks and is_compiled(module)
            if not watch.callbacks and watch.replaced is None:
                del vars(module)[slot]
            elif not watch.callbacks:
                vars(module)[slot] = watch.replaced


class FailureWatch:
    """Stands in for the method behind one module's ``__call__``, so ``forward`` is left alone."""

    def __init__(self, module: nn.Module, replaced: Any = None) -> None:
        self.module = weakref.ref(module)
        self.replaced = None if isinstance(replaced, FailureWatch) else replaced
        self.callbacks: list[Callable[[nn.Module], None]] = []
        self.detour: Detour | None = None
        self.is_leftover = True  # in a deep copy or in compiled code, which must trace through it

    @compiled_only_inline
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A shallow copy of the module, such as DataParallel makes, has this very object too.
        is_traced = self.is_leftover and torch.compiler.is_compiling()
        module: Any = None if is_traced else innermost_module()
        if module is None or vars(module).get("_call_impl") is not self:
            module = self.module()
        callbacks = self.callbacks  # a detour may take this watch off meanwhile
        try:
            if self.detour is not None:
                call = self.replaced or functools.partial(type(module)._call_impl, module)
                return self.detour(module, call, args, kwargs)
            if self.replaced is None:
                return type(module)._call_impl(module, *args, **kwargs)
            return self.replaced(*args, **kwargs)
        except BaseException:
            for callback in callbacks:
                callback(module)
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        """A deep copy of the module gets a watch that calls nobody back."""
        return FailureWatch, (self.module(),)


class CompileListener(Protocol):
    """Hears that a module's calls are to be compiled."""

    def before_compiling(self, module: nn.Module) -> None:
        """Takes a module whose ``compile()`` is about to take the method behind its call."""

    def after_compiling(self, module: nn.Module) -> None:
        """Takes that module, or a wrapper that ``torch.compile`` is making for some module."""


def watch_compiling(listener: CompileListener) -> None:
    """Tells the listener of every module that is compiled. See ``patches.release``."""
    _compile_method.add_user(listener)
    _new_wrappers.add_user(listener)


@patches.Patch
def _compile_method() -> Iterator[None]:
    original = nn.Module.compile

    @functools.wraps(original)
    def compile(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        listeners: list[Any] = list(_compile_method.users)
        try:
            for listener in listeners:
                listener.before_compiling(module)
            original(module, *args, **kwargs)
        finally:
            for listener in listeners:
                listener.after_compiling(module)

    yield from patches.replaced(nn.Module, "compile", compile)


@patches.Patch
def _new_wrappers() -> Iterator[None]:
    def on_new_child(parent: nn.Module, name: str, child: nn.Module) -> None:
        if name == WRAPPED:
            parent._modules[name] = child  # as torch is about to
            listener: Any
            for listener in list(_new_wrappers.users):
                listener.after_compiling(parent)

    hook = nn.modules.module.register_module_module_registration_hook(on_new_child)
    yield
    hook.remove()


# Takes the function that converts one tensor, and one that converts the module with it.
Converter = Callable[[Callable[[torch.Tensor], torch.Tensor], Callable[[], None]], None]


def watch_conversions(module: nn.Module, callback: Converter) -> None:
    """Has the callback carry out the module's ``to()``, ``cuda()``, ``half()`` and their kin."""
    vars(module)["_apply"] = ConversionWatch(module, callback)


def unwatch_conversions(module: nn.Module) -> None:
    if isinstance(vars(module).get("_apply"), ConversionWatch):
        del vars(module)["_apply"]


class ConversionWatch:
    """Stands in for the method behind all of those."""

    def __init__(self, module: nn.Module, callback: Converter | None = None) -> None:
        self._module = weakref.ref(module)
        self._callback = callback

    def __call__(self, convert: Any, *args: Any, **kwargs: Any) -> nn.Module:
        module: Any = self._module()

        def run() -> None:
            type(module)._apply(module, convert, *args, **kwargs)

        if self._callback is None:
            run()
        else:
            self._callback(convert, run)
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        return ConversionWatch, (self._module(),)


def leave_out_of_copies(module: nn.Module, hook_class: type) -> None:
    """Has pickles and copies of the module lack this file's watches, and hooks of that class."""
    vars(module)["__getstate__"] = CleanState(module, hook_class)


def restore_copies(module: nn.Module) -> None:
    if isinstance(vars(module).get("__getstate__"), CleanState):
        del vars(module)["__getstate__"]


class CleanState:
    """Stands in for one module's ``__getstate__``, which pickle and copy find on the instance."""

    def __init__(self, module: nn.Module, hook_class: type) -> None:
        self._module = weakref.ref(module)
        self._hook_class = hook_class

    def __call__(self) -> dict[str, Any]:
        module: Any = self._module()
        state: Any = module.__class__.__getstate__(module)
        ours = FailureWatch, ConversionWatch, CleanState
        state = {name: value for name, value in state.items() if not isinstance(value, ours)}
        hooks = module._forward_pre_hooks | module._forward_hooks
        keys = {key for key, hook in hooks.items() if isinstance(hook, self._hook_class)}
        for name in [name for name in state if name.startswith(_HOOK_TABLES)]:
            state[name] = OrderedDict(item for item in state[name].items() if item[0] not in keys)
        return state

    def __reduce__(self) -> tuple[Any, ...]:
        """A parametrized module copies its attributes itself, and so this one too."""
        return CleanState, (self._module(), self._hook_class)


# Checks


class ModuleProbe(nn.Module):
    """A module with one weight, whose forward calls its argument. No global hook sees it made."""

    def __init__(self) -> None:
        super().__init__()
        self._parameters["weight"] = nn.Parameter(checks.tiny())

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


def _unheard() -> contextlib.AbstractContextManager[None]:
    return checks.hidden_from(private.global_forward_pre_hooks, private.global_forward_hooks)


@checks.behaviour("the running modules can be found on the stack", checks.OFFLOADING)
def _check_running_modules() -> bool:
    outer, inner = ModuleProbe(), ModuleProbe()
    with _unheard():
        found = outer(lambda: inner(lambda: [innermost_module(), *running_modules()]))
    return found == [inner, inner, outer] and not (is_compiled(outer) or forward_hooks(outer))


@checks.behaviour("a module's call goes through a method that it can replace", checks.OFFLOADING)
def _check_failures() -> bool:
    module = ModuleProbe()
    heard: list[nn.Module] = []
    watch_failures(module, heard.append)
    with _unheard(), contextlib.suppress(ZeroDivisionError):
        module(lambda: 1 / 0)
    return heard == [module]


@checks.behaviour("a module hears when its parent is converted", checks.OFFLOADED_WEIGHTS)
def _check_conversions() -> bool:
    parent, child, heard = ModuleProbe(), ModuleProbe(), []
    parent._modules["child"] = child
    watch_conversions(child, lambda *_: heard.append("converted"))
    parent.double()
    return heard == ["converted"] and child.weight.dtype == torch.float32
