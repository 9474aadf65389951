"""Lets the engine change the arguments of a call into compiled code, and compile a step by itself.

``torch.compile`` has no hook, and a function may have been compiled before the engine began. But
each call looks up one function of the compiler's by name, just before it starts. That is replaced
with one that reads and writes the local variables of its caller.
"""

import contextlib
import ctypes
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch import Tensor
from torch.optim.optimizer import Optimizer

from . import checks, patches, private
from .support import UnsupportedTorchError

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]  # ``torch.compile`` with its options
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_ENTRIES = "torch._dynamo.eval_frame"
_COMPILED, _DISABLED = "compile_wrapper", "_fn"  # its wrappers that turn the compiler on and off
_copies = itertools.count()
_paused: set[types.CodeType] = set()


class CallWatcher(Protocol):
    """Hears of calls into compiled code."""

    def around_compiled_call(self, given: Arguments) -> contextlib.AbstractContextManager[Any]:
        """Returns a context for the call, which yields the arguments that it is to get."""


def watch(watcher: CallWatcher) -> None:
    """Tells ``watcher`` of each such call, until it dies or is given to ``patches.release``."""
    _entries.add_user(watcher)


@functools.cache
def can_be_watched() -> bool:
    """Returns whether ``watch`` works. If not, optimizers that compile nothing must still step."""
    with contextlib.suppress(UnsupportedTorchError):
        checks.COMPILED_OPTIMIZERS.require()
    return checks.COMPILED_OPTIMIZERS.is_checked


@patches.Patch
def _entries() -> Iterator[None]:
    module: Any = private.find(_ENTRIES, "compiled optimizers")
    choose = private.find(f"{_ENTRIES}:_callback_from_stance", "compiled optimizers")

    def callback_from_stance(callback: Any) -> Any:
        chosen, caller = choose(callback), sys._getframe(1)
        if chosen is None or caller.f_code.co_name != _COMPILED:
            return chosen
        if _paused and _code_of(caller.f_locals["fn"]) in _paused:
            if caller.f_locals.get("fullgraph_count_enabled"):  # or it raises that none was
                for count in (-1, 1):  # a count that has begun cannot be set
                    module.set_fullgraph_compiled_frame_count(count)
            return None
        _surround(caller)
        return chosen

    yield from patches.replaced(module, "_callback_from_stance", callback_from_stance)


def _surround(call: types.FrameType) -> None:
    """The wrapper calls its ``cleanups`` however the call ends, with the compiler off."""
    names = call.f_locals
    given, cleanups = (names["args"], names["kwargs"]), names["cleanups"]
    with contextlib.ExitStack() as stack:
        try:
            for watcher in list(_entries.users):
                given = stack.enter_context(watcher.around_compiled_call(given))  # type: ignore[attr-defined]
        except BaseException:
            for cleanup in cleanups:  # the wrapper has not yet reached its own try
                cleanup()
            raise
        cleanups.append(stack.pop_all().close)
    if given[0] is not names["args"] or given[1] is not names["kwargs"]:
        names["args"], names["kwargs"] = given
        if sys.version_info < (3, 13):  # whose f_locals is a copy
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(call), ctypes.c_int(0))


def is_compiled(function: Callable[..., Any]) -> bool:
    """Returns whether a call of it from here would be, by its own decorators or its caller's."""
    has_decorator = hasattr(function, "get_compiler_config")
    return not hasattr(function, "_torchdynamo_disable") and (
        has_decorator or compiler_in_force() is not None
    )


def set_paused(function: Callable[..., Any], is_paused: bool) -> None:
    """Has it run uncompiled, or no longer. Compiled functions that it calls stay compiled."""
    code, frames = _code_of(function), private.frame_evaluation
    if code is not None and is_paused != (code in _paused):
        action = frames._FrameAction.SKIP if is_paused else frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(action, action))
        _paused.symmetric_difference_update({code})


def _code_of(function: Any) -> types.CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None)


def compiler_in_force() -> Compiler | None:
    """Returns that of the innermost compiled function that is running, unless it is turned off."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        name = frame.f_code.co_name
        if name in (_COMPILED, _DISABLED) and frame.f_globals.get("__name__") == _ENTRIES:
            return frame.f_locals["self"] if name == _COMPILED else None
        frame = frame.f_back
    return None


def compiled_apart(compiler: Compiler, function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a copy of it without its decorators, which has its own limit on recompiling.

    The copy's name is new, or the compiler would take the sizes that differ for dynamic ones.
    """
    bare = inspect.unwrap(function)
    code = bare.__code__.replace(co_name=f"{bare.__name__}_{next(_copies)}")
    copy = types.FunctionType(code, bare.__globals__, None, bare.__defaults__, bare.__closure__)
    copy.__kwdefaults__ = bare.__kwdefaults__
    return compiler(copy)


def settle_groups(optimizer: Optimizer) -> None:
    """Does to one of torch's optimizers what the compiler would before its first step."""
    for group in optimizer.param_groups if hasattr(optimizer, "_init_group") else ():
        is_new = all(p.is_cuda and p not in optimizer.state for p in group["params"])
        if is_new and "capturable" in group:
            group["capturable"] = True


def make_state(optimizer: Any, group: dict[str, Any], parameter: Tensor) -> None:
    """Makes one parameter's state, which a compiled step does only while it is being traced."""
    if hasattr(optimizer, "_init_group"):
        state = optimizer.state.get(parameter, {})
        if isinstance(state.get("step"), Tensor):
            state["step"] = state["step"].to(parameter.device)
        lists = len(inspect.signature(optimizer._init_group).parameters) - 1
        optimizer._init_group(group | {"params": [parameter]}, *([] for _ in range(lists)))


# Checks


@checks.behaviour("a compiled function's arguments can be changed", checks.COMPILED_OPTIMIZERS)
def _check_arguments() -> bool:
    class Changer:
        @contextlib.contextmanager
        def around_compiled_call(self, given: Arguments) -> Iterator[Arguments]:
            is_ours = len(given[0]) == 1 and given[0][0] is heard
            yield ((heard, "changed"), {}) if is_ours else given
            heard.extend(["ended"] * is_ours)

    def probe(heard: list[Any], *more: Any) -> None:
        heard += [*more, compiler_in_force() is context]

    heard: list[Any] = []
    changer = Changer()  # and a compiler that compiles nothing:
    context = private.find(f"{_ENTRIES}:RunOnlyContext", "compiled optimizers")()
    try:
        watch(changer)
        context(probe)(heard)
    finally:
        patches.release(changer)
    is_off = not (changed := heard[:1] == ["changed"]) and _is_forced_eager()
    return is_off or (changed and heard[1:] == [True, "ended"])


def _is_forced_eager() -> bool:
    return private.find(f"{_ENTRIES}:_callback_from_stance", "compiled optimizers")(False) is None
