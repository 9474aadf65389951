"""Lets the engine hear of each call of ``backward`` and ``grad``, for which torch has no hook.

Both go through one private function of ``torch.autograd``. It is wrapped while something watches.
The wrapper changes no argument or result.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from . import autograd_state, autograd_threads, checks, patches, private
from .compiler import compiled_only_inline, never_compiled

_MOST_HOOKED = 2048  # nodes


class Roots(tuple[Any, ...]):
    """The tensors or edges that a call starts from, with what else it was told."""

    keeps_graph = False
    has_inputs = False  # it computes only the gradients of some tensors


class BackwardWatcher(Protocol):
    @property
    def is_in_backward(self) -> bool:
        """Tells whether the call has reached it. If so, it is the first to hear of a failure."""

    def before_backward_call(self, roots: Roots) -> list[RemovableHandle]:
        """Returns the hooks that it has added for this call alone."""

    def after_backward_call(self) -> None: ...

    def backward_call_failed(self, error: BaseException) -> None: ...


_autograd: Any = torch.autograd


@patches.Patch
def _wrapper() -> Iterator[None]:
    run = functools.partial(_run_backward, _autograd._engine_run_backward)
    yield from patches.replaced(_autograd, "_engine_run_backward", run)


_watchers: Any = _wrapper.users


def watch(watcher: BackwardWatcher) -> None:
    """Tells ``watcher`` of each call, until it dies or is given to ``patches.release``."""
    checks.OFFLOADED_BACKWARD.require()
    if _autograd._engine_run_backward is private.run_backward:  # a library has put torch's back
        _wrapper.undo()
    _wrapper.add_user(watcher)


@compiled_only_inline
def _run_backward(wrapped: Any, roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    hooks: list[Any] = []
    try:
        _begin(roots, args, hooks)
        result = wrapped(roots, *args, **kwargs)
        _end()
        return result
    except BaseException as error:  # Ctrl-C too
        for watcher in sorted(_watchers, key=lambda each: not each.is_in_backward):
            watcher.backward_call_failed(error)
        raise
    finally:
        for hook in hooks:
            hook.remove()


@never_compiled
def _begin(starts: Sequence[Any], args: Sequence[Any], hooks: list[Any]) -> None:
    roots = Roots(starts)
    if len(args) > 3:  # the gradients, retain_graph, create_graph and the inputs
        roots.keeps_graph, roots.has_inputs = bool(args[1]), bool(args[3])
    hooks.append(autograd_threads.ContextLoan())
    for watcher in list(_watchers):
        hooks += watcher.before_backward_call(roots)


@never_compiled
def _end() -> None:
    for watcher in list(_watchers):
        watcher.after_backward_call()


def around_each_node(
    roots: Sequence[Any], first_number: int, callback: Callable[[], None]
) -> list[RemovableHandle]:
    """Calls back before the nodes from this number on, and after, while their inputs live."""

    @never_compiled
    def hook(*gradients: Any) -> None:
        callback()

    pending = [_node_of(root) for root in roots]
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


def nodes_behind(roots: Sequence[Any]) -> dict[Any, list[tuple[Any, int]]]:
    """Maps each node of a graph to those that send it a gradient, with that gradient's place."""
    pending = [_node_of(root) for root in roots]
    senders: dict[Any, list[tuple[Any, int]]] = {node: [] for node in pending if node is not None}
    pending = list(senders)
    while pending:
        node = pending.pop()
        for place, (receiver, _) in enumerate(node.next_functions):
            if receiver is not None:
                pending += [receiver] * (receiver not in senders)
                senders.setdefault(receiver, []).append((node, place))
    return senders


def _node_of(root: Any) -> Any:
    return root.grad_fn if isinstance(root, Tensor) else root.node


# Checks


class _BackwardListener:
    is_in_backward = False

    def __init__(self) -> None:
        self.roots: list[Any] = []

    def before_backward_call(self, roots: Sequence[Any]) -> list[RemovableHandle]:
        self.roots += roots
        return []

    def after_backward_call(self) -> None:
        pass

    def backward_call_failed(self, error: BaseException) -> None:
        pass


@checks.behaviour("backward and grad go through one function", checks.OFFLOADED_BACKWARD)
def _check_calls() -> bool:
    listener, x = _BackwardListener(), checks.tiny(requires_grad=True)
    first, second = x.sum(), x.sum()
    try:
        watch(listener)
        first.backward()
        torch.autograd.grad(second, x)
    finally:
        patches.release(listener)
    return {id(first), id(second)} <= set(map(id, listener.roots))
