"""Lets the engine hear of each call of an autograd Function, which ``__torch_function__`` does not.

Newer releases have ``apply`` in C, and there one that was looked up beforehand goes unheard.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch.autograd import Function

from . import patches
from .compiler import never_compiled

Apply = Callable[[], Any]
_SEEN_INTO = "torch", __name__.partition(".")[0]


class FunctionWatcher(Protocol):
    def around_function(self, function: type, args: Any, kwargs: Any, apply: Apply) -> Any:
        """Returns the call's result, for which it may ``apply`` the Function."""


def watch(watcher: FunctionWatcher) -> None:
    """Tells ``watcher`` of all Functions but torch's and ours. See ``patches.release``."""
    _apply.add_user(watcher)


def apply_unheard(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _ORIGINAL.__get__(None, function)(*args, **kwargs)


# Where Function.apply is written in Python, it ends by calling that of its base.
_OWNER: Any = Function.__base__ if inspect.ismethod(Function.apply) else Function
_ORIGINAL = inspect.getattr_static(_OWNER, "apply")


@patches.Patch
def _apply() -> Iterator[None]:
    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_undone:  # a program has kept this, and the compiler knows only the real one
            return function.apply(*args, **kwargs)
        if function.__module__.partition(".")[0] in _SEEN_INTO:
            return apply_unheard(function, *args, **kwargs)
        return _tell(function, args, kwargs)

    had_its_own, is_undone = "apply" in vars(_OWNER), False
    _OWNER.apply = classmethod(apply)
    yield
    if had_its_own:
        _OWNER.apply = _ORIGINAL
    else:
        del _OWNER.apply
    is_undone = True


@never_compiled
def _tell(function: type, args: Any, kwargs: Any) -> Any:
    apply = functools.partial(apply_unheard, function, *args, **kwargs)
    watchers: Any = list(_apply.users)
    for watcher in watchers:
        apply = functools.partial(watcher.around_function, function, args, kwargs, apply)
    return apply()
