"""Finds and names whatever else keeps a layer's tensors for backward.

Only the innermost saved-tensor hooks run, so the engine never hears of what others take. It finds
out afterwards, from the graph: each saved tensor there knows its unpack hook.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._torch import autograd_state, private, saved_hooks
from ..platform.notices import Notices, Topic
from ..platform.settings import SMALLEST_MOVED
from ..platform.views import tensors_in
from ..tensors.log import PassLog

_SELECTIVE = "selective checkpointing"
_KEYWORDS = "a checkpoint that is given tensors by keyword"
_SECOND_DERIVATIVE = "a checkpoint under create_graph=True"
_ADVICE = {
    _SELECTIVE: "Remove it, since a budget chooses what to recompute, or use a plain checkpoint.",
    _KEYWORDS: "Pass them by position.",
    _SECOND_DERIVATIVE: "Remove it, since a budget chooses what to recompute.",
}


class _Findings(NamedTuple):
    holders: frozenset[str]
    has_checkpoint: bool


class HolderSearch:
    """Searches a layer's part of the graph, and remembers what it found. The engine owns it.

    A layer is searched again only when it looks different: a new holder takes saves away from us.
    """

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._found: dict[tuple[int, int, int], _Findings] = {}

    def check(self, log: PassLog, results: Any, first_node: int, own_hook: Any) -> None:
        """Notes in the log who holds tensors of its latest layer, whose outputs are in results."""
        layer = log.layers[-1]
        saves = log.position - layer.first_position
        look = layer.index, saves, private.dispatch_mode_count()
        if look not in self._found:
            self._found[look] = _search(_reachable(results), first_node, own_hook)
        holders, has_checkpoint = self._found[look]
        log.has_checkpoints |= has_checkpoint
        for holder in holders:
            _note(log, holder, self._notices)


def is_ours(hook: Any) -> bool:
    function = hook.func if isinstance(hook, saved_hooks.PackHook) else hook
    return getattr(function, "__module__", "").startswith(__name__.rpartition(".")[0])


def record_hook(log: PassLog, hook: Any, notices: Notices) -> None:
    """For hooks that are found installed. A checkpoint's are there only for its second run."""
    if not saved_hooks.is_checkpoint_hook(hook):
        _note(log, _name_of(hook), notices)


def record_second_derivative(log: PassLog, notices: Notices) -> None:
    """What a checkpoint recomputes is then saved again, by nodes that never call our hooks."""
    if log.has_checkpoints:
        _note(log, _SECOND_DERIVATIVE, notices)


def _note(log: PassLog, holder: str, notices: Notices) -> None:
    log.other_holders.add(holder)
    advice = _ADVICE.get(holder, "Remove it to have them offloaded.")
    notices.warn(
        Topic.OTHER_HOLDER,
        f"Some tensors are kept for backward by {holder}, where offloading cannot see them. They "
        f"are not moved, and no budget or report counts them. {advice}",
        subject=holder,
    )


def _search(outputs: list[Tensor], first_node: int, own_hook: Any) -> _Findings:
    hooks = {
        id(hook): hook
        for node in _nodes(outputs, first_node)
        for hook in saved_hooks.unpack_hooks_of(node)
    }
    checkpoints = [
        saved_hooks.checkpoint_contents(hook)
        for hook in hooks.values()
        if saved_hooks.is_checkpoint_hook(hook)
    ]
    holders = {
        _name_of(hook)
        for hook in (*hooks.values(), *(hook for each in checkpoints for hook in each.input_hooks))
        if hook != own_hook and not saved_hooks.is_checkpoint_hook(hook)
    }
    if any(each.is_selective for each in checkpoints):
        holders.add(_SELECTIVE)
    if any(_is_activation(t) for each in checkpoints for t in tensors_in(each.keyword_inputs)):
        holders.add(_KEYWORDS)
    return _Findings(frozenset(holders), bool(checkpoints))


def _reachable(results: Any) -> list[Tensor]:
    """Also looks into objects, such as a dataclass, or a module that keeps an auxiliary loss."""
    objects = [
        each
        for leaf in private.tree_flatten(results)[0]
        for each in (leaf.modules() if isinstance(leaf, nn.Module) else [leaf])
        if not isinstance(each, Tensor)
    ]
    attributes = [value for each in objects for value in _attributes(each)]
    return [*tensors_in(results), *(value for value in attributes if isinstance(value, Tensor))]


def _attributes(value: Any) -> list[Any]:
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return list(getattr(value, "__dict__", {}).values())


def _nodes(outputs: list[Tensor], first_node: int) -> Iterator[Any]:
    """Those that lead to the outputs, and were made since ``first_node``."""
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen or autograd_state.node_number(node) < first_node:
            continue
        seen.add(node)
        yield node
        pending += [earlier for earlier, _ in node.next_functions]


def _is_activation(tensor: Tensor) -> bool:
    return tensor.grad_fn is not None and tensor.numel() * tensor.itemsize >= SMALLEST_MOVED


def _name_of(hook: Any) -> str:
    if is_ours(hook):
        return "another offloading context"
    named = hook if hasattr(hook, "__qualname__") else type(hook)
    path = f"{getattr(named, '__module__', None) or 'builtins'}.{named.__qualname__}"
    return f"the saved-tensor hook {path.replace('.__init__', '').replace('.<locals>', '')}"
