"""Lets the engine hear of each optimizer's step and load, and do a step in the optimizer's place.

torch's hook before a step cannot skip it, but may change its arguments, ``self`` among them. So a
step that has been done already is left to run on a twin of the optimizer that has no parameters.
There is no hook for all loads, so ``Optimizer.load_state_dict`` is wrapped once something watches.
"""

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from . import checks, private
from .compiler import never_compiled


class Watcher(Protocol):
    def before_step(self, optimizer: Optimizer) -> Callable[[], None] | None:
        """May return a function that does the step. Any closure has run when that is called."""

    def after_step(self, optimizer: Optimizer) -> None: ...

    def before_loading(self, optimizer: Optimizer, saved: Any) -> Any:
        """Returns the ``state_dict`` that is to be loaded."""


_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


def watch(watcher: Watcher) -> None:
    """For as long as it lives."""
    checks.OFFLOADED_OPTIMIZERS.require()
    _install()
    _watchers.add(watcher)


def unwatch(watcher: Watcher) -> None:
    _watchers.discard(watcher)


def bare_step(optimizer: Optimizer) -> Any:
    """Its class's ``step``, without the wrapper that calls the hooks."""
    step: Any = type(optimizer).step
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def twin_of(optimizer: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    """It has the same state and settings, and these groups."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=groups)
    return twin


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_any_step)
    register_optimizer_step_post_hook(_after_any_step)
    load = Optimizer.load_state_dict

    @functools.wraps(load)
    def load_state_dict(self: Optimizer, state_dict: Any) -> None:
        for watcher in list(_watchers):
            state_dict = watcher.before_loading(self, state_dict)
        load(self, state_dict)

    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign]


@never_compiled
def _before_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    """The optimizer's own hooks run after this one, and may change the gradients."""
    if not _watchers:
        return None
    checks.OPTIMIZER_STATE.require()
    hooks: Any = optimizer._optimizer_step_pre_hooks
    hooks.pop(__name__, None)
    if not hooks:
        return _before_step(optimizer, args, kwargs)
    hooks[__name__] = _before_step
    return None


@never_compiled
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    steps = [step for watcher in list(_watchers) if (step := watcher.before_step(optimizer))]
    if not steps:
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    with torch.enable_grad():
        loss = None if closure is None else closure()
    steps[0]()
    return (twin_of(optimizer, []), lambda: loss), {}


@never_compiled
def _after_any_step(optimizer: Optimizer, *call: Any) -> None:
    for watcher in list(_watchers):
        watcher.after_step(optimizer)


# Checks


def probe(on_step: Callable[[Optimizer], Any]) -> Optimizer:
    """Returns an optimizer of one weight, whose class is new, so that torch wraps its step now."""

    class Probe(Optimizer):
        def step(self, closure: Any = None) -> Any:
            on_step(self)
            return None if closure is None else closure()

    optimizer = Probe.__new__(Probe)  # as pickle makes one: the constructor imports the compiler
    groups = [{"params": [checks.tiny(requires_grad=True)]}]
    optimizer.__setstate__({"defaults": {}, "state": {}, "param_groups": groups})
    return optimizer


def unheard() -> contextlib.AbstractContextManager[None]:
    """Hides a check's steps from all global hooks but this file's."""
    ours = _before_any_step, _after_any_step
    return checks.hidden_from(private.global_step_pre_hooks, private.global_step_hooks, but=ours)


class _Listener:
    """Takes over the steps of one optimizer, and lists all that happens to it."""

    def __init__(self) -> None:
        self.heard: list[str] = []
        self.optimizer = probe(self._on_step)

    def _on_step(self, optimizer: Optimizer) -> None:
        self.heard += ["step"] * len(optimizer.param_groups)

    def before_step(self, optimizer: Optimizer) -> Callable[[], None] | None:
        if optimizer is not self.optimizer:
            return None
        self.heard.append("before")
        return lambda: bare_step(optimizer)(twin_of(optimizer, optimizer.param_groups))

    def after_step(self, optimizer: Optimizer) -> None:
        self.heard += ["after"] * (optimizer is self.optimizer)

    def before_loading(self, optimizer: Optimizer, saved: Any) -> Any:
        return {**saved, "state": {0: {"step": 7}}} if optimizer is self.optimizer else saved


@contextlib.contextmanager
def _listening() -> Iterator[_Listener]:
    listener = _Listener()
    try:
        watch(listener)
        with unheard():
            yield listener
    finally:
        unwatch(listener)


@checks.behaviour(
    "a hook can take over an optimizer's step, which then runs only once",
    checks.OFFLOADED_OPTIMIZERS,
)
def _check_steps() -> bool:
    with _listening() as listener:
        optimizer, heard = listener.optimizer, listener.heard
        loss = optimizer.step(lambda: 7.0)
        optimizer.register_step_pre_hook(lambda *_: heard.append("its own hook"))
        optimizer.step()
    once = ["before", "step", "after"]
    return loss == 7 and heard == [*once, "its own hook", *once]


@checks.behaviour(
    "an optimizer's state is a defaultdict, which load_state_dict fills",
    checks.OPTIMIZER_STATE,
)
def _check_state() -> bool:
    with _listening() as listener:
        optimizer = listener.optimizer = torch.optim.AdamW([checks.tiny(requires_grad=True)])
        is_default_dict = isinstance(optimizer.state, defaultdict)
        optimizer.load_state_dict(optimizer.state_dict())
    return is_default_dict and [each["step"] for each in optimizer.state.values()] == [7]
