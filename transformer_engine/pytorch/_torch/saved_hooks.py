"""The stack of saved-tensor hooks, and what a non-reentrant checkpoint holds through its own."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import (
    checkpoint,
    create_selective_checkpoint_contexts,
    set_checkpoint_debug_enabled,
)

from . import checks, private

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


class PackHook(functools.partial[Any]):
    """One of our pack hooks, which a selective checkpoint looks past, to the hooks beneath it.

    From torch 2.16 on, such a checkpoint raises under any other hook unless its caller has said
    whether that hook is to get what it keeps. A program must not have to say so on our account.
    """

    _checkpoint_internal = True
    _user_hooks: Hooks | None = None


def push_hooks(pack: PackHook, unpack: Callable[[Any], Tensor]) -> None:
    pack._user_hooks = active_hooks()
    private.push_hooks(pack, unpack)


def remove_hooks(pack: PackHook) -> None:
    """Takes these hooks off this thread's stack, wherever they are in it, and if they are."""
    above = []
    while hooks := active_hooks():
        private.pop_hooks()
        if hooks[0] is pack:
            break
        above.append(hooks)
    for hooks in reversed(above):
        private.push_hooks(*hooks)
    pack._user_hooks = None  # the graph holds the hook, and those may hold the graph


def active_hooks() -> Hooks | None:
    """The innermost pair."""
    return private.top_hooks(True)


def active_pack_hook() -> Callable[[Tensor], Any] | None:
    """The innermost saved-tensor pack hook, which is the only one that runs."""
    hooks = private.top_hooks(True)
    return hooks[0] if hooks else None


def unpack_hooks_of(node: Any) -> list[Any]:
    """The hook of each tensor that the node has saved through hooks, and still holds."""
    return [each.unpack_hook for each in _saved_through_hooks(node)]


def packed_by(node: Any) -> list[Any]:
    """Returns what the pack hooks returned for those tensors."""
    return [each.data for each in _saved_through_hooks(node)]


def _saved_through_hooks(node: Any) -> list[Any]:
    saved: list[Any] = []
    for name in _saved_attributes(node.__class__):
        with contextlib.suppress(RuntimeError):  # a backward has freed them
            value = getattr(node, name)
            saved += value if isinstance(value, tuple) else [value]
    return [each for each in saved if each is not None and each.unpack_hook is not None]


@functools.cache
def _saved_attributes(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


# Checkpoints


def is_checkpoint_hook(hook: Any) -> bool:
    """Tells whether this pack or unpack hook is a non-reentrant checkpoint's."""
    module = getattr(hook, "__module__", None) or ""
    if module.startswith("torch."):  # which finds out if the checkpoint's hooks have moved
        checks.OFFLOADED_CHECKPOINTS.require()
    return module == "torch.utils.checkpoint"


def inside_checkpoint() -> bool:
    """Tells whether a non-reentrant checkpoint is collecting the saved tensors."""
    return is_checkpoint_hook(active_pack_hook())


class CheckpointContents(NamedTuple):
    is_selective: bool
    input_hooks: list[Any]  # the unpack hooks of its positional inputs
    keyword_inputs: list[Any]  # which it holds without saving them


def checkpoint_contents(unpack_hook: Any) -> CheckpointContents:
    """Returns what the checkpoint with this hook holds."""
    frame = closed_over(unpack_hook, "frame")
    context = closed_over(frame.recompute_fn, "recompute_context")
    if hasattr(frame, "saved_args"):
        hooks = [getattr(each, "unpack_hook", None) for each in frame.saved_args]
        keywords = closed_over(frame.recompute_fn, "kwargs")
    else:  # torch 2.11
        hooks = unpack_hooks_of(frame.input_saver.grad_fn)
        keywords = closed_over(frame.input_saver.grad_fn.get_args, "args")[1]
    return CheckpointContents(
        isinstance(context, private.SelectiveMode),
        [hook for hook in hooks if hook is not None],
        list(keywords.values()),
    )


def closed_over(function: Any, name: str) -> Any:
    """The value of a variable that a nested function takes from the one around it."""
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


# Checks


@checks.behaviour("saved-tensor hooks form a stack, and a node names its own", checks.OFFLOADING)
def _check_the_stack() -> bool:
    lower, upper = PackHook(Tensor.detach), PackHook(Tensor.detach)
    push_hooks(lower, torch.neg)
    push_hooks(upper, torch.clone)
    remove_hooks(lower)
    is_on_top = active_pack_hook() is upper and private.hooks_are_allowed()
    node = checks.tiny(requires_grad=True).sin().grad_fn
    remove_hooks(upper)
    is_named = unpack_hooks_of(node) == [torch.clone] and packed_by(node)[0].numel() == 4
    return is_on_top and active_hooks() is None and is_named


@checks.behaviour("hooks that a node pushes end with that node", checks.OFFLOADED_BACKWARD)
def _check_hooks_in_backward() -> bool:
    pack, seen = PackHook(Tensor.detach), []
    earlier: Any = checks.tiny(requires_grad=True).sin()
    later = earlier.sum()
    later.grad_fn.register_prehook(lambda _: push_hooks(pack, torch.clone))
    for node in (later.grad_fn, earlier.grad_fn):
        node.register_hook(lambda *_: seen.append(active_pack_hook()))
    later.backward()
    return seen == [pack, None]


def _checkpointed(function: Callable[..., Tensor], **options: Any) -> tuple[Any, int]:
    """Returns its result's node, and how many elements our hooks got meanwhile."""
    sizes = []

    @PackHook
    def pack(tensor: Tensor) -> Tensor:
        sizes.append(tensor.numel())
        return tensor.detach()

    x = checks.tiny(requires_grad=True)
    push_hooks(pack, torch.clone)
    with set_checkpoint_debug_enabled(False):  # which a selective one refuses
        y = checkpoint(function, x, use_reentrant=False, preserve_rng_state=False, **options)
    remove_hooks(pack)
    return y.grad_fn, sum(sizes)


@checks.behaviour(
    "a checkpoint's hooks can be recognised, and lead to its inputs", checks.OFFLOADED_CHECKPOINTS
)
def _check_checkpoints() -> bool:
    other = checks.tiny()
    node, _ = _checkpointed(lambda x, other: x * other if inside_checkpoint() else x, other=other)
    hook = unpack_hooks_of(node)[0]
    is_selective, input_hooks, keywords = checkpoint_contents(hook)
    is_plain = is_checkpoint_hook(hook) and not is_selective
    return is_plain and set(input_hooks) == {torch.clone} and keywords[0] is other


@checks.behaviour(
    "a selective checkpoint keeps its tensors away from our hooks", checks.OFFLOADED_CHECKPOINTS
)
def _check_selective_checkpoints() -> bool:
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.sin.default])
    node, packed = _checkpointed(torch.sin, context_fn=contexts)
    got_only_the_input = packed == checks.tiny().numel()
    return got_only_the_input and checkpoint_contents(unpack_hooks_of(node)[0]).is_selective
