"""Lets a checkpoint be *bypassed*, which means that it only calls its function.

Libraries bind ``torch.utils.checkpoint.checkpoint`` at import, so it cannot be replaced. But it
looks up its two implementations at each call, and those are wrapped while something watches.
"""

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from . import autograd_state, checks, compiler, patches, private, saved_hooks
from .compiler import compiled_only_inline, never_compiled

_checkpoints: Any = torch.utils.checkpoint
_GENERATOR = "_checkpoint_without_reentrant_generator"  # from torch 2.14 on, with _impl added
_DEEPEST = 4  # of the closures, partials and lists through which a function may hold a module
_NO_GRADIENTS = (
    "A function under a reentrant checkpoint gave no result that needs a gradient. Under "
    "memory_budget it runs only once, so it must not leave its graph to a second run. To have it "
    "run twice, pass recompute=False to enable_offload."
)


class Call(NamedTuple):
    """Holds what can be told of a checkpoint's function before it runs."""

    modules: list[nn.Module]  # that it is given, is bound to, or closes over
    code: list[types.CodeType]  # its own, and that of the functions that it holds

    @classmethod
    def of(cls, function: Any, arguments: Sequence[Any]) -> "Call":
        call, level = cls([], []), [function, *arguments]
        for _ in range(_DEEPEST + 1):
            call.modules.extend(each for each in level if isinstance(each, nn.Module))
            call.code.extend(each.__code__ for each in level if type(each) is types.FunctionType)
            level = [inner for each in level for inner in _held_by(each)]
        return call

    @property
    def key(self) -> Hashable:
        return *self.code, *map(id, self.modules)

    def children_named(self, module: nn.Module) -> list[nn.Module]:
        """Returns those children of ``module`` that the code mentions."""
        names = {name for code in self.code for name in code.co_names}
        return [child for name, child in module.named_children() if name in names]


def _held_by(value: Any) -> Sequence[Any]:
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if type(value) is types.MethodType:
        return value.__func__, value.__self__
    if type(value) is types.FunctionType:
        found = [value.__globals__.get(name) for name in value.__code__.co_names]
        found = [each for each in found if isinstance(each, nn.Module)]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # it has not been assigned yet
                found.append(cell.cell_contents)
        return *found, *(value.__defaults__ or ())
    return value if type(value) in (list, tuple) else ()


def keeps_statistics(modules: Sequence[nn.Module]) -> bool:
    """Returns whether a second run would update buffers again, as it does a batch norm's."""
    return any(
        part.training
        and part._buffers
        and (type(part).__module__.startswith("torch.") or hasattr(part, "track_running_stats"))
        and any(buffer is not None for buffer in part._buffers.values())
        for module in modules
        for part in module.modules()
    )


class Judge(Protocol):
    def bypasses(self, call: Call) -> bool: ...


class Watcher(Judge, Protocol):
    def has_layer(self, module: nn.Module) -> bool: ...


class LayerJudge:
    """Judges the checkpoints inside one call of a layer.

    A function that is checkpointed again and again works in pieces to lower the layer's peak,
    which no plan could do in its place. So only its first call is bypassed.
    """

    def __init__(self) -> None:
        self._met: set[Hashable] = set()

    def bypasses(self, call: Call) -> bool:
        is_new = call.key not in self._met
        self._met.add(call.key)
        return is_new and not keeps_statistics(call.modules)


class _ThreadJudges(threading.local):
    only: Sequence[Judge] | None = None  # in place of the watchers


_thread = _ThreadJudges()


@contextlib.contextmanager
def _judged_by(judges: Sequence[Judge]) -> Iterator[None]:
    earlier, _thread.only = _thread.only, judges
    try:
        yield
    finally:
        _thread.only = earlier


def kept() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which none of this thread's checkpoints is bypassed."""
    return _judged_by([])


def as_inside(layer: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Returns a context that treats this thread's checkpoints as a call of ``layer`` would."""
    return _judged_by([LayerJudge()] if any(each.has_layer(layer) for each in _watchers) else [])


class _Bystander:
    """Keeps the wrappers in place, and has no say in any other thread's checkpoints."""

    def bypasses(self, call: Call) -> bool:
        return False

    def has_layer(self, module: nn.Module) -> bool:
        return False


@contextlib.contextmanager
def as_if_offloaded() -> Iterator[None]:
    """Does the same for a call of a layer whose model has not been given to the engine."""
    watch(bystander := _Bystander())
    try:
        with _judged_by([LayerJudge()]):
            yield
    finally:
        patches.release(bystander)


def watch(watcher: Watcher) -> None:
    """Asks ``watcher`` about each checkpoint, until it dies or is given to ``patches.release``."""
    _generator_wrapper.add_user(watcher)
    _function_wrapper.add_user(watcher)


@never_compiled
def is_bypassed(function: Any, arguments: Sequence[Any], context_fn: Any = None) -> bool:
    """Returns whether a checkpoint that begins now is only to call its function."""
    judges = list(_watchers) if _thread.only is None else _thread.only
    if not judges or not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    # A checkpoint inside another must be the same in both of that one's runs.
    if autograd_state.backward_id() is not None or saved_hooks.inside_checkpoint():
        return False
    if (_thread.only is None and compiler.is_tracing()) or not _only_saves_memory(context_fn):
        return False
    checks.BYPASSED_CHECKPOINTS.require()
    call = Call.of(function, arguments)
    return any(judge.bypasses(call) for judge in judges)


def _only_saves_memory(context_fn: Any) -> bool:
    """Returns whether the contexts are none or selective. Others may change what is computed."""
    if context_fn is None or context_fn is _checkpoints.noop_context_fn:
        return True
    return isinstance(context_fn()[1], private.SelectiveMode)


def through_nodes(arguments: Sequence[Any]) -> list[Any]:
    """Has each input's gradient summed before it joins others, as a reentrant checkpoint does.

    Autograd runs the newest node first, so the gradients go on in the order of the arguments.
    """

    def through_a_node(value: Any) -> Any:
        is_activation = isinstance(value, Tensor) and not isinstance(value, nn.Parameter)
        has_views = is_activation and value.layout is torch.strided
        return value.view_as(value) if has_views and value.requires_grad else value

    return [through_a_node(value) for value in reversed(arguments)][::-1]


# The wrappers


@compiled_only_inline
def _reentrant(wrapped: Any, function: Any, preserves: bool, *args: Any) -> Any:
    # With no such input it gives its parameters no gradients either, and never runs twice.
    needs_gradients = any(isinstance(each, Tensor) and each.requires_grad for each in args)
    if not (needs_gradients and is_bypassed(function, args)):
        return wrapped(function, preserves, *args)
    result = function(*through_nodes(args))
    if any(isinstance(each, Tensor) and each.requires_grad for each in private.tree_leaves(result)):
        return result
    results = [result]

    def refuse_a_second_run(*_: Any) -> Any:
        if not results:
            raise RuntimeError(_NO_GRADIENTS)
        return results.pop()

    return wrapped(refuse_a_second_run, False, *args)


@never_compiled
def _non_reentrant(wrapped: Any, place: int | None, /, *args: Any, **kwargs: Any) -> Any:
    """Returns the generator that runs around the function. ``place`` is that of ``context_fn``."""
    context_fn = args[place] if place is not None and place < len(args) else None
    context_fn = kwargs.get("context_fn", context_fn)
    given = [each for each in (*args[1:], *kwargs.values()) if each is not context_fn]
    return _idle() if is_bypassed(args[0], given, context_fn) else wrapped(*args, **kwargs)


def _idle() -> Iterator[None]:
    yield


@patches.Patch
def _generator_wrapper() -> Iterator[None]:
    name = f"{_GENERATOR}_impl" if hasattr(_checkpoints, f"{_GENERATOR}_impl") else _GENERATOR
    generator = private.find(f"torch.utils.checkpoint:{name}", checks.BYPASSED_CHECKPOINTS.name)
    positional = inspect.getfullargspec(inspect.unwrap(generator)).args
    place = positional.index("context_fn") if "context_fn" in positional else None
    wrapper: Callable[..., Any] = functools.partial(_non_reentrant, generator, place)
    yield from patches.replaced(_checkpoints, name, functools.update_wrapper(wrapper, generator))


@patches.Patch
def _function_wrapper() -> Iterator[None]:
    function = _checkpoints.CheckpointFunction

    @compiled_only_inline
    def apply(cls: Any, *args: Any) -> Any:
        return _reentrant(super(function, cls).apply, *args)

    function.apply = wrapper = classmethod(apply)  # over the one that it inherits
    yield
    if vars(function).get("apply") is wrapper:
        del function.apply


_watchers: Any = _generator_wrapper.users


# Checks


class _Unconcerned:
    def bypasses(self, call: Call) -> bool:
        return False

    def has_layer(self, module: nn.Module) -> bool:
        return False


@checks.behaviour("a checkpoint can be bypassed", checks.BYPASSED_CHECKPOINTS)
def _check_bypassing() -> bool:
    holder, runs = _Unconcerned(), []

    def body(x: Tensor) -> Tensor:
        runs.append(torch.is_grad_enabled() and not saved_hooks.inside_checkpoint())
        return x.sin()

    watch(holder)
    try:
        for is_reentrant in (False, True):
            with _judged_by([LayerJudge()]):
                x = checks.tiny(requires_grad=True)
                options = {"use_reentrant": is_reentrant, "preserve_rng_state": False}
                _checkpoints.checkpoint(body, x, **options)
    finally:
        patches.release(holder)
    return runs == [True, True]
