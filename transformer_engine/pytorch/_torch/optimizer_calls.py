"""Lets the engine hear of each optimizer's step and load, and do a step in the optimizer's place.

torch's hook before a step cannot skip it, but may change its arguments, ``self`` among them. So a
step that has been done already is left to run on a twin of the optimizer that has no parameters.
There is no hook for all loads, so ``Optimizer.load_state_dict`` is wrapped while something watches.
"""

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from . import checks, loading, patches, private
from .compiler import never_compiled


class OptimizerWatcher:
    """Hears of optimizers. This base class does nothing about them."""

    def before_others_hear(self) -> None:
        """Comes before each step and load, and may add watchers, which then hear of it."""

    def before_step(self, optimizer: Optimizer) -> Callable[..., None] | None:
        """May return a function that does the step, which gets the arguments after the closure."""
        return None

    def after_step(self, optimizer: Optimizer) -> None:
        pass

    def before_file(self, nbytes: int) -> loading.Take | None:
        """Hears of ``torch.load``, as a ``LoadWatcher``."""
        return None

    def before_loading(self, optimizer: Optimizer, saved: Any) -> Any:
        """Returns the ``state_dict`` that is to be loaded."""
        return saved

    def after_torchs_load(self, optimizer: Optimizer) -> contextlib.AbstractContextManager[Any]:
        """Returns a context around the optimizer's own hooks after a load, which may add state."""
        return contextlib.nullcontext()

    def take_copy(self, optimizer: Optimizer, copy: Tensor) -> Tensor:
        """Returns what the optimizer's ``state_dict`` is to have for a new copy of some state."""
        return copy


@patches.Patch
def _hooks() -> Iterator[None]:
    load = Optimizer.load_state_dict

    @functools.wraps(load)
    def load_state_dict(self: Optimizer, state_dict: Any) -> None:
        def after_loading(optimizer: Optimizer) -> None:
            for watcher in list(_watchers):
                stack.enter_context(watcher.after_torchs_load(optimizer))

        with (
            contextlib.ExitStack() as stack,
            # It comes after the optimizer's own hooks, which must see the state as it was saved.
            self.register_load_state_dict_pre_hook(_before_loading),
            self.register_load_state_dict_post_hook(after_loading, prepend=True),
        ):
            load(self, state_dict)

    before = register_optimizer_step_pre_hook(_before_any_step)
    after = register_optimizer_step_post_hook(_after_any_step)
    yield from patches.replaced(Optimizer, "load_state_dict", load_state_dict)
    before.remove()
    after.remove()


_watchers: Any = _hooks.users
# Each optimizer has the same twin in every step, or a compiled step would be compiled again.
_idle_twins: weakref.WeakKeyDictionary[Optimizer, Optimizer] = weakref.WeakKeyDictionary()


def watch(watcher: OptimizerWatcher) -> None:
    """Tells ``watcher`` of each step and load, until it dies or is given to ``patches.release``."""
    checks.OFFLOADED_OPTIMIZERS.require()
    _hooks.add_user(watcher)
    loading.watch(watcher)


def step_name(optimizer: Optimizer) -> tuple[str, str]:
    """Returns the package and the class that define its step, whose own names may be copies."""
    cls = next(cls for cls in type(optimizer).__mro__ if _has_own_step(cls))
    return cls.__module__.partition(".")[0], cls.__name__


def _has_own_step(cls: Any) -> bool:
    """Torch gives a subclass a wrapper of the step that it inherits, which does not count."""
    if "step" not in vars(cls):
        return False
    inherited = [_bare(base.step) for base in cls.__mro__[1:] if hasattr(base, "step")]
    return _bare(cls.step) not in inherited


def _bare(step: Any) -> Any:
    is_torchs_wrapper = getattr(step, "__globals__", {}).get("__name__") == Optimizer.__module__
    return step.__wrapped__ if is_torchs_wrapper and getattr(step, "hooked", False) else step


def bare_step(optimizer: Optimizer) -> Any:
    """Returns its class's ``step``, without the wrapper that calls the hooks."""
    return _bare(type(optimizer).step)


def twin_of(optimizer: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    """Returns an optimizer with the same state and settings, and these groups."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=groups)
    return twin


def placed_copy(optimizer: Optimizer, copy: Tensor) -> Tensor:
    """Lets the engine offload a copy that ``state_dict`` has made, before the next is made."""
    for watcher in list(_watchers):
        copy = watcher.take_copy(optimizer, copy)
    return copy


def scale_and_overflow(scaler: Any, optimizer: Optimizer) -> tuple[Tensor | None, Tensor]:
    """Returns what a ``GradScaler``'s gradients are still scaled by, and 1 if any is not finite."""
    record = scaler._per_optimizer_states[id(optimizer)]
    scale, is_scaled = private.scale_on_device(scaler), record["stage"].name != "UNSCALED"
    if is_scaled:
        private.check_for_inf(scaler, optimizer)
    flags = (flag.to(scale.device) for flag in record["found_inf_per_device"].values())
    return scale if is_scaled else None, sum(flags, torch.zeros_like(scale)).clamp(max=1)


def _all_watchers() -> list[OptimizerWatcher]:
    for watcher in list(_watchers):
        watcher.before_others_hear()
    return list(_watchers)


def _before_loading(optimizer: Optimizer, saved: Any) -> Any:
    for watcher in _all_watchers():
        saved = watcher.before_loading(optimizer, saved)
    return saved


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
    steps = [step for watcher in _all_watchers() if (step := watcher.before_step(optimizer))]
    if not steps:
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    with torch.enable_grad():
        loss = None if closure is None else closure()
    steps[0](*args[2:], **{name: value for name, value in kwargs.items() if name != "closure"})
    idle = _idle_twins.setdefault(optimizer, object.__new__(type(optimizer)))
    vars(idle).update(vars(optimizer), param_groups=[], state={})
    return (idle, lambda: loss), {}


@never_compiled
def _after_any_step(optimizer: Optimizer, *call: Any) -> None:
    optimizer._optimizer_step_pre_hooks.pop(__name__, None)  # type: ignore[call-overload]
    if optimizer in _idle_twins:
        vars(_idle_twins[optimizer]).clear()
    for watcher in list(_watchers):
        watcher.after_step(optimizer)


# Checks


def probe(on_step: Callable[[Optimizer], Any]) -> Optimizer:
    """Returns an optimizer of one weight, whose class is new, so that torch wraps its step now."""

    class OptimizerProbe(Optimizer):
        def step(self, closure: Any = None) -> Any:
            on_step(self)
            return None if closure is None else closure()

    optimizer = object.__new__(OptimizerProbe)  # since the constructor imports the compiler
    groups = [{"params": [checks.tiny(requires_grad=True)]}]
    optimizer.__setstate__({"defaults": {}, "state": {}, "param_groups": groups})
    return optimizer


def unheard() -> contextlib.AbstractContextManager[None]:
    """Hides a check's steps from all global hooks but this file's."""
    ours = _before_any_step, _after_any_step
    return checks.hidden_from(private.global_step_pre_hooks, private.global_step_hooks, but=ours)


class _StepListener(OptimizerWatcher):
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
def _listening() -> Iterator[_StepListener]:
    listener = _StepListener()
    try:
        watch(listener)
        with unheard():
            yield listener
    finally:
        patches.release(listener)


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
