"""Lets a checkpoint's second run use the casts of its first, though the scales have moved on.

Each checkpoint gets a tape of the calls made inside it. The second run plays that, whatever
``fp8_autocast`` is open by then, and records no amax.
"""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from .._torch import autograd_state, checkpoint_calls
from ..call_tape import CallTape
from . import state
from .module_scales import ModuleScales
from .selection import Casts
from .updates import DelayedGradientCast

_ATTRIBUTE = "_transformer_engine_tape"


class _TapedCall(NamedTuple):
    casts: Casts  # none without FP8
    recorded_amaxes: bool = False


class _Tape(CallTape[_TapedCall]):
    """Records the casts of each module's calls in one checkpoint."""

    def has_fp8(self, scales: ModuleScales) -> bool:
        return any(call.casts for call in self.calls.get(scales, ()))

    def play(self, scales: ModuleScales, run: Hashable, name: str) -> _TapedCall:
        calls, index = self.calls[scales], self.next_index(scales, run)
        if index >= len(calls) and self.has_fp8(scales):
            raise _too_often(name)
        return calls[index] if index < len(calls) else _TapedCall(())


class _CheckpointMarks(threading.local):
    """Holds what a client has said of a checkpoint of its own."""

    is_first_run = False
    is_second_run = False


_marked = _CheckpointMarks()
_Queue = deque[tuple[weakref.ref[Any], Casts]]  # each call counts while its graph lives
_marked_calls: weakref.WeakKeyDictionary[ModuleScales, _Queue] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def marked(*, is_second_run: bool) -> Iterator[None]:
    """Marks a run of a checkpoint that cannot be found on the stack.

    A module's second runs must keep the order of its first runs.
    """
    outer = _marked.is_first_run, _marked.is_second_run
    _marked.is_first_run, _marked.is_second_run = not is_second_run, is_second_run or outer[1]
    try:
        yield
    finally:
        _marked.is_first_run, _marked.is_second_run = outer


def may_use_fp8(scales: ModuleScales) -> bool:
    """Returns whether the module's next call could use FP8, by the open context or by a tape."""
    if not state.has_been_on:
        return False
    fp8, tape = state.active.state, _tape_of(checkpoint_calls.enclosing().repeated)
    return fp8.enabled or fp8.calibrating or (tape is not None and tape.has_fp8(scales))


def casts_for(scales: ModuleScales, name: str, choose: Callable[[], Casts]) -> tuple[Casts, bool]:
    """Returns a call's casts, and whether it repeats an earlier call.

    Without FP8 there are no casts.
    """
    fp8, around = state.active.state, checkpoint_calls.enclosing()
    is_on, tape = fp8.enabled or fp8.calibrating, _tape_of(around.repeated)
    is_repeat, records = True, False
    if _marked.is_second_run:
        casts = _repeated(_next_marked(scales, name)) if is_on else ()
    elif tape is not None and scales in tape.calls:
        call = tape.play(scales, around.run, name)
        if call.recorded_amaxes and is_on and not (fp8.records_amax or torch.is_grad_enabled()):
            raise _recorded_in_error(name)
        casts = _repeated(call.casts)
    else:
        _check_unmatched(scales, name, around)
        # Only a first run before FP8 was ever on leaves no tape. The open context was not its.
        is_foreign = around.repeated is not None and fp8.backward != autograd_state.backward_id()
        casts = choose() if is_on and not is_foreign else ()
        is_repeat, records = False, fp8.records_amax and fp8.recipe.delayed()
    if around.first_runs or _marked.is_first_run:
        _record(scales, _TapedCall(tuple(gemm.again() for gemm in casts), records), around)
    return casts, is_repeat


def _record(scales: ModuleScales, call: _TapedCall, around: checkpoint_calls.Enclosing) -> None:
    for checkpoint in around.first_runs:
        tape = _tape_of(checkpoint) or vars(checkpoint).setdefault(_ATTRIBUTE, _Tape())
        tape.record(scales, call)
    if _marked.is_first_run and call.casts:
        # A first run that gets no second, as in evaluation, must not stay at the queue's head.
        functions = around.functions()
        if not functions or any(map(autograd_state.is_recording, functions)):
            owner = weakref.ref(_tape_of(functions[0]) if functions else scales)
            _waiting(scales).append((owner, call.casts))


def _tape_of(checkpoint: Any) -> _Tape | None:
    return getattr(checkpoint, _ATTRIBUTE, None)


def _waiting(scales: ModuleScales) -> _Queue:
    queue = _marked_calls.setdefault(scales, deque())
    while queue and queue[0][0]() is None:
        queue.popleft()
    return queue


def _next_marked(scales: ModuleScales, name: str) -> Casts:
    if not (queue := _waiting(scales)):
        raise _too_often(name)
    return queue.popleft()[1]


def _repeated(casts: Casts) -> Casts:
    if autograd_state.backward_id() is None:
        return casts
    return tuple(
        gemm._replace(grad=gemm.grad.within_this_backward())
        if isinstance(gemm.grad, DelayedGradientCast)
        else gemm
        for gemm in casts
    )


def _check_unmatched(scales: ModuleScales, name: str, around: checkpoint_calls.Enclosing) -> None:
    """Refuses what looks like a second run whose first left no tape."""
    fp8 = state.active.state
    if around.repeated is None and autograd_state.backward_id() is None:
        if torch.is_grad_enabled() or autograd_state.inside_autograd_function():
            scales.trained_in_fp8 = fp8.enabled
        return
    scales_have_moved = fp8.recipe.delayed() and around.repeated is not None
    if scales.trained_in_fp8 and (scales_have_moved or not fp8.enabled):
        raise RuntimeError(
            f"{name} ran in FP8, and is being recomputed by a kind of checkpoint that hides which "
            "call it repeats. Use transformer_engine.pytorch.checkpoint or torch.utils.checkpoint."
        )


def _recorded_in_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} ran under no_grad and fp8_autocast inside a reentrant checkpoint, whose first run "
        "hides no_grad, so it has changed the delayed scales. Pass use_reentrant=False, or move "
        "that call out of the checkpoint."
    )


def _too_often(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} runs in FP8 more often in a checkpoint's second run than in its first. "
        "Make the checkpointed function do the same thing both times."
    )
