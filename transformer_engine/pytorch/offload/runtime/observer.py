"""Sees each operator that a layer runs, and puts it on the layer's tape."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ... import torch_internals
from ...torch_internals import never_compiled
from ..platform.views import View, is_wrapper_type
from ..recompute.operators import Call, Operator, Operators, results_of
from ..recompute.tape import Offer, Read, Tape
from .replays import LayerReplays

_Result = TypeVar("_Result")
_NO_KEYWORDS: dict[str, Any] = {}
_operators = Operators()


class Observer(torch_internals.OperatorMode):
    """A dispatch mode, so it sees the kernels that autocast, autograd and SDPA have settled on.

    The engine has one while a layer runs whose plan may replay operators. It sits beneath any other
    mode, and changes no result. What runs with gradients off never becomes a step: that is the
    inside of a custom Function or of compiled code, where other kernels may work unseen.
    """

    def __init__(self, replays_for: Callable[[Sequence[Any]], LayerReplays | None]) -> None:
        self._replays_for = replays_for  # an operator's arguments
        self._is_paused = False

    def hide(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """Runs the engine's own work, or that of a module that describes itself."""
        was_paused = self._is_paused
        was_on_top = torch_internals.pop_mode_if_on_top(self)  # even a paused mode costs time
        try:
            self._is_paused = True
            return function(*args)
        finally:
            self._is_paused = was_paused
            if was_on_top:
                torch_internals.push_mode(self)

    @never_compiled
    def __torch_dispatch__(
        self, overload: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or _NO_KEYWORDS
        operator = _operators.get(id(overload)) or _operators.learn(overload)
        if operator.is_view or self._is_paused or torch_internals.backward_id() is not None:
            return operator.call(*args, **kwargs)
        if types and operator.call is not overload and any(map(is_wrapper_type, types)):
            return NotImplemented  # the subclass runs, and we see what it does with plain tensors
        replays = self._replays_for(args)
        if replays is None:
            return operator.call(*args, **kwargs)
        may_repeat = operator.is_repeatable and torch.is_grad_enabled()
        title, name = replays.name_operator(operator.name, may_repeat)
        if name is not None:
            return _run_as_step(replays, operator, args, kwargs, title, name)
        returned = operator.call(*args, **kwargs)
        if operator.writes or replays.is_measuring or not _will_join_the_graph(args, returned):
            _note_effects(replays.tape, operator, args, kwargs, returned, title)
        return returned


def _run_as_step(
    replays: LayerReplays, operator: Operator, args: Any, kwargs: Any, title: str, name: str
) -> Any:
    tape = replays.tape
    call = Call(operator, tape.device)
    sources = call.take_arguments(args, kwargs)
    if sources is not None and not tape.can_hold(sources):
        sources = None
    as_before = sources
    if operator.is_in_place and sources is not None:
        if not tape.is_large(args[0]):
            sources = None
        elif replays.needs_trial(name):
            as_before = [View.of(args[0]).on(args[0].untyped_storage().clone()), *sources[1:]]
    returned = operator.call(*args, **kwargs)
    step = None
    if sources is not None and as_before is not None:
        factor = () if operator.right_factor is None else (operator.right_factor,)
        is_blank = operator.is_fill and _covers_its_storage(sources[0])
        read = [None, *sources[1:]] if is_blank else sources
        offer = Offer(name, call, read, results_of(returned), in_every_row=factor)
        step = tape.add(offer, title, operator.is_in_place)
    if step is None or as_before is None:
        _note_effects(tape, operator, args, kwargs, returned, title)
        return returned
    step.operator = operator.name
    if is_blank:
        step.reads[0] = Read(View.of(args[0]), None, None)
    if len(step.products) < len(offer.results):
        tape.note_made(offer.results, title)
    replays.try_out(step, as_before)
    return returned


def _will_join_the_graph(args: Any, returned: Any) -> bool:
    """A quick test for the commonest result, whose ``grad_fn`` will show that it was made here."""
    return (
        type(returned) is Tensor
        and bool(args)
        and getattr(args[0], "requires_grad", False)
        and returned.dtype.is_floating_point
    )


def _covers_its_storage(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes() == View.of(tensor).extent


def _note_effects(
    tape: Tape, operator: Operator, args: Any, kwargs: Any, returned: Any, title: str
) -> None:
    if operator.writes:
        for tensor in operator.written_by(args, kwargs):
            tape.note_written(tensor, title)
    tape.note_made(results_of(returned), title)
