"""Observes each operator that a layer runs, and records it on the layer's tape."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._torch import autograd_state, compiler, dispatch, function_calls, private
from ..._torch.compiler import never_compiled
from ..._torch.transforms import unobserved
from ..opaque.call import Arguments, CannotRepeat, OpaqueCall
from ..opaque.trial import verdict_on
from ..platform.views import View, has_plain_storage, is_wrapper_type
from ..recompute.operators import Operator, OperatorCall, operator_for, results_of
from ..recompute.tape import RecomputeCandidate, Tape
from .replays import LayerReplays

_Result = TypeVar("_Result")
_NO_KEYWORDS: dict[str, Any] = {}


class Observer(dispatch.OperatorMode):
    """Sees, as a dispatch mode, the kernels that autocast, autograd and SDPA have settled on.

    The engine has one while a layer runs whose plan may replay operators. It sits beneath any other
    mode. It sees into a custom Function too, and takes that whole if a kernel of its own made the
    result. Compiled code is full of such kernels, so nothing in it becomes a step.
    """

    def __init__(self, replays_for: Callable[[Sequence[Any]], LayerReplays | None]) -> None:
        self._replays_for = replays_for  # takes an operator's arguments
        self.is_paused = False
        function_calls.watch(self)

    def hide(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """Calls ``function`` unobserved: the engine's own work, or a module with its own replay."""
        was_paused = self.is_paused
        was_on_top = dispatch.pop_mode_if_on_top(self)  # even a paused mode costs time
        try:
            self.is_paused = True
            return function(*args)
        finally:
            self.is_paused = was_paused
            if was_on_top:
                private.push_mode(self)

    def around_function(
        self, function: type, args: Any, kwargs: Any, apply: function_calls.Apply
    ) -> Any:
        returned = apply()
        is_plain = all(type(each) is Tensor for each in results_of(returned))
        is_ours = is_plain and not self.is_paused and dispatch.is_on_the_stack(self)
        is_in_forward = is_ours and torch.is_grad_enabled() and autograd_state.backward_id() is None
        if is_in_forward and (replays := self._replays_for(args)) is not None:
            title, name = replays.name_operator(function.__name__, True)
            if name is not None:
                self.hide(_add_function, replays, function, (args, kwargs), returned, title, name)
        return returned

    @never_compiled
    def __torch_dispatch__(
        self, overload: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or _NO_KEYWORDS
        operator = operator_for(overload)
        if operator.is_view or self.is_paused or autograd_state.backward_id() is not None:
            return operator.call(*args, **kwargs)
        if types and operator.call is not overload and any(map(is_wrapper_type, types)):
            return NotImplemented  # the subclass runs, and we see what it does with plain tensors
        replays = self._replays_for(args)
        if replays is None:
            return operator.call(*args, **kwargs)
        if operator.is_in_place:
            if operator.sets_to_itself(args):
                replays.tape.record_false_write(args[0])
                return operator.call(*args, **kwargs)
            if operator.reorders_into(args) and replays.tape.is_unfilled(args[0]):
                operator = operator._replace(is_repeatable=True, is_fill=True)
        may_repeat = operator.can_repeat(args) and (
            torch.is_grad_enabled()
            or not (torch.is_inference_mode_enabled() or compiler.inside_compiled_code())
        )
        title, name = replays.name_operator(operator.name, may_repeat)
        verifies = replays.policy.tries_replays
        if name is not None:
            returned = _run_as_step(replays, operator, args, kwargs, title, name)
        else:
            returned = operator.call(*args, **kwargs)
            if operator.leaves_unfilled:
                replays.tape.record_unfilled(returned, title)
            if operator.writes or verifies or not _will_join_the_graph(args, returned):
                _record_effects(replays.tape, operator, args, kwargs, returned, title)
        if verifies and operator.reads_from_device(args, kwargs, returned):
            replays.record_read_from_device()
        return returned


def _run_as_step(
    replays: LayerReplays, operator: Operator, args: Any, kwargs: Any, title: str, name: str
) -> Any:
    tape = replays.tape
    call = OperatorCall(operator, tape.device)
    tensors = call.take_arguments(args, kwargs)
    is_blank = (  # it overwrites the whole storage
        operator.is_fill
        and has_plain_storage(args[0])
        and args[0].nbytes == args[0].untyped_storage().nbytes() == View.of(args[0]).extent
    )
    # What is written in place has to be made afresh for each replay.
    can_start = not operator.is_in_place or is_blank or tape.has_maker(args[0])
    if tensors is None or not (can_start and tape.can_hold(tensors)):
        returned = operator.call(*args, **kwargs)
        _record_effects(tape, operator, args, kwargs, returned, title)
        return returned
    for_verifying = tensors
    if operator.is_in_place and replays.needs_verifying(name):
        for_verifying = [View.of(args[0]).on(args[0].untyped_storage().clone()), *tensors[1:]]
    returned = operator.call_as_step(*args, **kwargs)
    candidate = RecomputeCandidate(
        name, call, [None, *tensors[1:]] if is_blank else tensors, results_of(returned)
    )
    step = tape.add(candidate, title, operator)
    if step is None:
        _record_effects(tape, operator, args, kwargs, returned, title)
        return returned
    if len(step.products) < len(candidate.results):
        tape.record_made(candidate.results, title)
    replays.verify(step, for_verifying)
    return returned


@unobserved
def _add_function(
    replays: LayerReplays, function: type, given: Any, returned: Any, title: str, name: str
) -> None:
    """Makes a step of an autograd Function that has run. See Note [Opaque calls]."""
    tape, results = replays.tape, results_of(returned)
    if any(map(tape.has_maker, results)):
        return
    tensors: list[Tensor] = []
    with private.no_torch_function(), suppress(CannotRepeat):
        call = OpaqueCall(function, Arguments(given, tensors))
        if not (tensors and tensors[0].dim() > 1 and tape.can_hold(tensors)):
            return
        if replays.needs_verifying(name):
            with replays.setting_up():
                trains, leading = [t.requires_grad for t in tensors], tensors[0].shape[:-1]
                if not verdict_on(call, tensors, trains, leading, tape.device).repeats:
                    return
        operator = Operator(function, call, function.__name__, is_custom=True)
        step = tape.add(RecomputeCandidate(name, call, tensors, results), title, operator)
        if step is not None:
            replays.verify(step, tensors)


def _will_join_the_graph(args: Any, returned: Any) -> bool:
    """Returns whether ``returned`` gets a ``grad_fn``, which shows that this layer made it."""
    return (
        type(returned) is Tensor
        and bool(args)
        and getattr(args[0], "requires_grad", False)
        and returned.dtype.is_floating_point
        and torch.is_grad_enabled()
    )


def _record_effects(
    tape: Tape, operator: Operator, args: Any, kwargs: Any, returned: Any, title: str
) -> None:
    if operator.writes:
        for tensor in operator.written_by(args, kwargs):
            tape.record_written(tensor, title, operator.is_in_place)
    tape.record_made(results_of(returned), title)
