"""Finds and names whatever else keeps a layer's tensors for backward.

Only the innermost saved-tensor hooks run, so the engine never hears of what others take. It finds
out afterwards, from the graph: each saved tensor there knows its unpack hook.
"""

import dataclasses
from typing import Any

from torch import Tensor, nn

from ..._torch import autograd_state, private, saved_hooks
from ..platform.notices import Notices, Topic
from ..platform.settings import SMALLEST_MOVED
from ..platform.views import tensors_in
from ..tensors.log import PassLog

_SELECTIVE = "selective checkpointing"
_KEYWORDS = "a checkpoint that is given tensors by keyword"
SECOND_DERIVATIVE = "a checkpoint under create_graph=True"
_ADVICE = {
    _SELECTIVE: "Remove it, since a budget chooses what to recompute, or use a plain checkpoint.",
    _KEYWORDS: "Pass them by position.",
    SECOND_DERIVATIVE: "Remove it, since a budget chooses what to recompute.",
}


class HolderSearch:
    """Searches a layer's part of the graph, and remembers what it found. The engine owns it."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._found: dict[tuple[int, int, int], tuple[set[str], bool]] = {}

    def check(self, log: PassLog, results: Any, first_node: int, own_hook: Any) -> None:
        """Records in ``log`` who else holds tensors of its last layer, which gave ``results``."""
        layer = log.layers[-1]
        saves = log.position - layer.first_position
        # It searches again only if the layer looks different: a new holder takes saves from us.
        look = layer.index, saves, private.dispatch_mode_count()
        if look not in self._found:
            self._found[look] = _search(_reachable(results), first_node, own_hook)
        holders, has_checkpoint = self._found[look]
        log.has_checkpoints |= has_checkpoint
        for holder in holders:
            record(log, holder, self._notices)


def is_ours(hook: Any) -> bool:
    function = hook.func if isinstance(hook, saved_hooks.PackHook) else hook
    return getattr(function, "__module__", "").startswith(__name__.rpartition(".")[0])


def record(log: PassLog, holder: str, notices: Notices) -> None:
    log.other_holders.add(holder)
    advice = _ADVICE.get(holder, "Remove it to have them offloaded.")
    notices.warn(
        Topic.OTHER_HOLDER,
        f"Some tensors are kept for backward by {holder}, where offloading cannot see them. They "
        f"are not moved, and no budget or report counts them. {advice}",
        subject=holder,
    )


def _search(outputs: list[Tensor], first_node: int, own_hook: Any) -> tuple[set[str], bool]:
    """Returns the holders in the graph from ``first_node`` on, and whether it has a checkpoint."""
    pending: list[Any] = [output.grad_fn for output in outputs]
    found: dict[int, Any] = {}  # the unpack hooks, by id
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen or autograd_state.node_number(node) < first_node:
            continue
        seen.add(node)
        found.update((id(hook), hook) for hook in saved_hooks.unpack_hooks_of(node))
        pending += [earlier for earlier, _ in node.next_functions]
    hooks, holders = list(found.values()), set()
    checkpoint_hooks = list(filter(saved_hooks.is_checkpoint_hook, hooks))
    for checkpoint in map(saved_hooks.checkpoint_contents, checkpoint_hooks):
        hooks += checkpoint.input_hooks
        if checkpoint.is_selective:
            holders.add(_SELECTIVE)
        for tensor in tensors_in(checkpoint.keyword_inputs):
            if tensor.grad_fn is not None and tensor.numel() * tensor.itemsize >= SMALLEST_MOVED:
                holders.add(_KEYWORDS)
    for hook in hooks:
        if hook != own_hook and not saved_hooks.is_checkpoint_hook(hook):
            holders.add(name_of(hook))
    return holders, bool(checkpoint_hooks)


def _reachable(results: Any) -> list[Tensor]:
    """Returns the tensors in ``results`` and in its objects, such as a module's auxiliary loss."""
    found: list[Any] = tensors_in(results)
    for leaf in private.tree_flatten(results)[0]:
        for owner in leaf.modules() if isinstance(leaf, nn.Module) else [leaf]:
            if dataclasses.is_dataclass(owner):
                found += [getattr(owner, field.name, None) for field in dataclasses.fields(owner)]
            elif not isinstance(owner, Tensor):
                found += getattr(owner, "__dict__", {}).values()
    return [value for value in found if isinstance(value, Tensor)]


def name_of(hook: Any) -> str:
    if is_ours(hook):
        return "another offloading context"
    named = hook if hasattr(hook, "__qualname__") else type(hook)
    path = f"{getattr(named, '__module__', None) or 'builtins'}.{named.__qualname__}"
    return f"the saved-tensor hook {path.replace('.__init__', '').replace('.<locals>', '')}"
