"""Finds the activation checkpoints around the running code. It relies on torch's private names.

A checkpoint runs a function twice. Both runs lead to one object, which lives as long as the graph
does: the frame of a non-reentrant checkpoint, or the ``ctx`` of an autograd Function. Any Function
counts, so the reentrant checkpoints of other libraries are found too.
"""

import sys
import weakref
from collections.abc import Hashable
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import checkpoint, set_checkpoint_debug_enabled

from . import autograd_state, checks, private, saved_hooks
from .compiler import never_compiled

_CHECKPOINT = "torch.utils.checkpoint"
# Reading a frame's variables keeps their tensors alive until it returns, so these are read once.
_methods_named_forward: weakref.WeakSet[CodeType] = weakref.WeakSet()


class Enclosing(NamedTuple):
    first_runs: list[Any]  # the checkpoints whose first run this is, innermost first
    repeated: Any = None  # the one whose second run contains them, if any
    run: Hashable = None  # which second run: a retained graph has several

    def functions(self) -> list[Any]:
        """The first runs that are an autograd Function's."""
        return [each for each in self.first_runs if isinstance(each, BackwardCFunction)]


_NOTHING = Enclosing([])


@never_compiled
def enclosing() -> Enclosing:
    hooks, backward = saved_hooks.active_hooks(), autograd_state.backward_id()
    if hooks is None and backward is None and not autograd_state.inside_autograd_function():
        return _NOTHING
    if "torch._dynamo" in sys.modules:  # torch's checkpoint imports it, and so would the check
        checks.FP8_CHECKPOINTS.require()
    node, is_in_a_function = private.current_node(), not private.is_forward_grad_on()
    # The checkpoint of torch.distributed works through module hooks, and is not on the stack.
    found = [hooks and _collecting_frame(hooks[0])]
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not private.run_backward.__code__:
        if frame.f_globals.get("__name__") == _CHECKPOINT and frame.f_code.co_name != "forward":
            if frame.f_code.co_name == "unpack_hook":
                return Enclosing(_distinct(found), frame.f_locals["frame"], frame.f_locals["gid"])
            if "gen" in frame.f_code.co_varnames and "gen" in frame.f_locals:
                found.append(frame.f_locals["gen"].gi_frame.f_locals.get("new_frame"))
        elif is_in_a_function and (ctx := _context_of(frame)) is not node:
            found.append(ctx)
        frame = frame.f_back
    repeated = node if isinstance(node, BackwardCFunction) else None
    return Enclosing(_distinct(found), repeated, backward)


def may_be_differentiated() -> bool:
    """Tells whether gradients are on, or are off only until a reentrant checkpoint's second run."""
    if torch.is_grad_enabled() or not autograd_state.inside_autograd_function():
        return torch.is_grad_enabled()
    return any(map(autograd_state.is_recording, enclosing().functions()))


def _distinct(checkpoints: list[Any]) -> list[Any]:
    return list({id(each): each for each in checkpoints if each is not None}.values())


def _collecting_frame(pack_hook: Any) -> Any:
    is_checkpoints = getattr(pack_hook, "__module__", None) == _CHECKPOINT
    is_first_run = is_checkpoints and "frame" in pack_hook.__code__.co_freevars
    return saved_hooks.closed_over(pack_hook, "frame") if is_first_run else None


def _context_of(call: FrameType) -> Any:
    """The ``ctx`` of a Function's forward, whose caller is written in C and so has no frame."""
    code = call.f_code
    names = code.co_varnames
    if not names or (code.co_name != "forward" and names[0] != "ctx"):
        return None
    if code in _methods_named_forward:
        return None
    first = call.f_locals.get(names[0])
    if not code.co_argcount and isinstance(first, tuple) and first:  # it takes *args
        first = first[0]
    if isinstance(first, torch.nn.Module):
        _methods_named_forward.add(code)
    return first if isinstance(first, BackwardCFunction) else None


# Checks


@checks.behaviour(
    "an autograd Function's forward and backward lead to its ctx", checks.FP8_TRAINING
)
def _check_functions() -> bool:
    seen = []
    y = autograd_state.through_a_probe(
        checks.tiny(requires_grad=True),
        lambda _: seen.extend(enclosing().functions()),
        lambda _: seen.append(enclosing().repeated),
    )
    y.sum().backward()
    return seen == [y.grad_fn] * 2


def _runs_of_nested_checkpoints(is_reentrant: bool) -> list[Enclosing]:
    """Returns what encloses the body of a checkpoint inside another, each time that it runs."""
    seen = []

    def body(x: torch.Tensor) -> torch.Tensor:
        seen.append(enclosing())
        return x.sin()

    options: Any = {"use_reentrant": is_reentrant, "preserve_rng_state": False}
    x = checks.tiny(requires_grad=True)
    with set_checkpoint_debug_enabled(False):  # which would log the check's operators
        checkpoint(lambda x: checkpoint(body, x, **options).sin(), x, **options).sum().backward()
    return seen


@checks.behaviour(
    "a checkpoint's two runs lead to the same object on the stack", checks.FP8_CHECKPOINTS
)
def _check_runs() -> bool:
    for is_reentrant in (False, True):
        first, in_the_outer, in_the_inner = _runs_of_nested_checkpoints(is_reentrant)
        inner, outer = first.first_runs
        (inner_again,) = in_the_outer.first_runs
        if first.repeated is not None or in_the_outer.repeated is not outer:
            return False
        if in_the_inner.repeated is not (inner_again if is_reentrant else inner):
            return False
    return True
