"""Lets the engine hear of each call of ``backward`` and ``grad``, for which torch has no hook.

Both go through one private function of ``torch.autograd``. It is wrapped from the first time that
something watches, until a call finds that nothing does. The wrapper changes no argument or result.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from . import autograd_state, autograd_threads, checks, private
from .compiler import compiled_only_inline, never_compiled

_MOST_HOOKED = 2048  # nodes


class Watcher(Protocol):
    @property
    def is_in_backward(self) -> bool:
        """Whether the call has reached it. If so, it is the first to hear of a failure."""

    def before_backward_call(self, roots: Sequence[Any]) -> list[RemovableHandle]:
        """Returns the hooks that it has added for this call alone."""

    def backward_call_failed(self, error: BaseException) -> None: ...


_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
_autograd: Any = torch.autograd
_wrapped: Any = None
_is_installed = False


def watch(watcher: Watcher) -> None:
    """For as long as it lives."""
    global _wrapped, _is_installed
    checks.OFFLOADED_BACKWARD.require()
    _watchers.add(watcher)
    present = _autograd._engine_run_backward
    # Another library may have wrapped ours in turn, or put torch's own back.
    is_lost = present is private.run_backward
    if present is not _run_backward and (is_lost or not _is_installed):
        _wrapped, _is_installed, _autograd._engine_run_backward = present, True, _run_backward


@compiled_only_inline
def _run_backward(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    hooks: list[Any] = []
    try:
        _begin(roots, hooks)
        return _wrapped(roots, *args, **kwargs)
    except BaseException as error:  # Ctrl-C too
        for watcher in sorted(_watchers, key=lambda each: not each.is_in_backward):
            watcher.backward_call_failed(error)
        raise
    finally:
        for hook in hooks:
            hook.remove()


@never_compiled
def _begin(roots: Sequence[Any], hooks: list[Any]) -> None:
    global _is_installed
    hooks.append(autograd_threads.ContextLoan())
    watchers = list(_watchers)
    if not watchers and _autograd._engine_run_backward is _run_backward:
        _is_installed, _autograd._engine_run_backward = False, _wrapped
    for watcher in watchers:
        hooks += watcher.before_backward_call(roots)


def around_each_node(
    roots: Sequence[Any], first_number: int, callback: Callable[[], None]
) -> list[RemovableHandle]:
    """Calls back before the nodes from this number on, and after, while their inputs live."""

    @never_compiled
    def hook(*gradients: Any) -> None:
        callback()

    pending = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    found: set[Any] = set()
    while pending and len(found) < _MOST_HOOKED:
        node = pending.pop()
        # A hook on the node that accumulates a leaf's gradient could make it copy that.
        if node is None or node in found or not node.next_functions:
            continue
        if autograd_state.node_number(node) >= first_number:
            found.add(node)
            pending += [following for following, _ in node.next_functions]
    return [add(hook) for node in found for add in (node.register_prehook, node.register_hook)]


# Checks


class _Listener:
    is_in_backward = False

    def __init__(self) -> None:
        self.roots: list[Any] = []

    def before_backward_call(self, roots: Sequence[Any]) -> list[RemovableHandle]:
        self.roots += roots
        return []

    def backward_call_failed(self, error: BaseException) -> None:
        pass


@checks.behaviour("backward and grad go through one function", checks.OFFLOADED_BACKWARD)
def _check_calls() -> bool:
    listener, x = _Listener(), checks.tiny(requires_grad=True)
    first, second = x.sum(), x.sum()
    try:
        watch(listener)
        first.backward()
        torch.autograd.grad(second, x)
    finally:
        _watchers.discard(listener)
    return {id(first), id(second)} <= set(map(id, listener.roots))
