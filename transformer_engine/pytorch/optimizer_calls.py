"""Lets the engine hear of each optimizer's step and load, and do a step in the optimizer's place.

torch's hook before a step cannot skip it, but may change its arguments, ``self`` among them. So a
step that has been done already is left to run on a twin of the optimizer that has no parameters.
There is no hook for all loads, so ``Optimizer.load_state_dict`` is wrapped once something watches.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .torch_internals import never_compiled


class Watcher(Protocol):
    def before_step(self, optimizer: Optimizer) -> Callable[[], None] | None:
        """May return a function that does the step. Any closure has run when that is called."""

    def after_step(self, optimizer: Optimizer) -> None: ...

    def before_loading(self, optimizer: Optimizer, saved: Any) -> Any:
        """Returns the ``state_dict`` that is to be loaded."""


_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


def watch(watcher: Watcher) -> None:
    """For as long as it lives."""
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
