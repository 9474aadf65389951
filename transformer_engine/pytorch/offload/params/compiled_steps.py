"""Runs an optimizer's compiled code on ordinary tensors, so that it is the code of any other run.

Compiled kernels take addresses, and cannot ask for values as operators do. So a call into compiled
code is treated as one operator, whose arguments are brought first. A step that is compiled as a
whole is compiled for one parameter of each shape instead, and called for each.
"""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer

from ..._torch import compiled_calls, data_assignments, optimizer_calls
from ..platform.threads import LOCK
from ..platform.views import View, has_plain_storage, hollow, tensors_in
from . import watched_state
from .offloaded_param import own_class, param_of
from .offloaded_tensor import OffloadedTensor
from .state_slots import Attributes, slots_inside
from .transfer_queue import TransferQueue

_BYTES_FOR_AN_ELEMENT = 64  # of temporaries, that a quantised step makes if it is not fused


@contextlib.contextmanager
def with_room(optimizer: Optimizer, given: Any, queue: TransferQueue) -> Iterator[Any]:
    """Acts as ``ordinary``, and makes room for the call's temporaries."""
    with ordinary(optimizer, given) as given:
        largest = max((tensor.numel() for tensor in tensors_in(given)), default=0)
        queue.make_room(_BYTES_FOR_AN_ELEMENT * largest)
        yield given


@contextlib.contextmanager
def ordinary(optimizer: Optimizer, given: Any) -> Iterator[Any]:
    """Yields ``given`` with nothing offloaded in it, nor in its parameters' gradients and state.

    Parameters, wrappers, lists and dicts are changed in place, since the code may go by their
    identity or add to them. All that is brought is taken to be written.
    """
    with contextlib.ExitStack() as undo:
        with LOCK:
            given = _Loan(optimizer, undo).of(given)
        yield given


class _Loan:
    """Brings the tensors of one call, and leaves in ``undo`` how to take each back."""

    def __init__(self, optimizer: Optimizer, undo: contextlib.ExitStack) -> None:
        self._optimizer, self._undo = optimizer, undo
        self._seen: dict[int, tuple[Any, Any]] = {}  # by id, a value and what takes its place

    def of(self, value: Any) -> Any:
        if id(value) not in self._seen:
            self._seen[id(value)] = value, value
            self._seen[id(value)] = value, self._lent(value)
        return self._seen[id(value)][1]

    def _lent(self, value: Any) -> Any:
        if type(value) is OffloadedTensor:
            if value.on_write is not None:
                value.on_write()
            return value.real_tensor()
        if isinstance(value, Tensor):
            self._lend_tensor(value)
        elif type(value) is tuple:
            lent = tuple(map(self.of, value))
            return value if all(new is old for new, old in zip(lent, value)) else lent
        elif type(value) is list:
            for place in range(len(value)):
                self._swap(value, place)
        elif type(own := watched_state.own_dict(value)) is dict and "params" not in own:
            self._undo.enter_context(watched_state.catching_up(value))
            for key in list(own):
                self._swap(own, key)
            return own
        return value

    def _lend_tensor(self, tensor: Tensor) -> None:
        for holder, key in slots_inside(tensor):
            self._swap(holder, key)
        if (param := param_of(tensor)) is not None:
            self._undo.callback(_locked, param.set_guard, param.open_to)
            values = param.as_offloaded_tensor().real_tensor()  # for which the queue makes room
            param.show()
            param.open_to, tensor.__class__ = threading.get_ident(), own_class(tensor)
            del values
        if tensor in self._optimizer.state:
            self._swap(self._optimizer.state, tensor)
        if isinstance(tensor, nn.Parameter):
            self._swap(Attributes(tensor), "grad")

    def _swap(self, holder: Any, key: Any) -> None:
        old = holder[key]
        if (new := self.of(old)) is not old:
            self._undo.callback(_swap_back, holder, key, new, old)
            holder[key] = new


def _locked(function: Callable[..., None], *args: Any) -> None:
    with LOCK:
        function(*args)


def _swap_back(holder: Any, key: Any, new: Any, old: Any) -> None:
    with contextlib.suppress(LookupError):
        if holder[key] is new:
            holder[key] = old


class CompiledSlices:
    """Owns the compiled steps of one optimizer, one for each group and kind of parameter."""

    def __init__(self) -> None:
        self._steps: dict[Any, _StepOfOne] = {}

    def update(
        self, optimizer: Optimizer, compiler: compiled_calls.Compiler, *args: Any, **kwargs: Any
    ) -> Callable[[list[dict[str, Any]]], None]:
        """Begins a step, and returns what steps the parameters in copies of the groups."""
        compiled_calls.settle_groups(optimizer)
        groups = optimizer.param_groups
        numbers = {id(p): number for number, group in enumerate(groups) for p in group["params"]}

        @torch.no_grad()
        def update(some: list[dict[str, Any]]) -> None:
            for group, p in ((each, p) for each in some for p in each["params"]):
                compiled_calls.make_state(optimizer, group, p)
                with ordinary(optimizer, p):
                    tensors = [p, p.grad, *optimizer.state.get(p, {}).values()]
                    is_plain = all(_is_plain(t) for t in tensors if isinstance(t, Tensor))
                    kind = numbers[id(p)], (p.device, View.of(p)) if is_plain else id(p)
                    if kind not in self._steps:
                        self._steps[kind] = _StepOfOne(optimizer, compiler, is_plain)
                    self._steps[kind].run(optimizer, group, p, args, kwargs)

        return update


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and has_plain_storage(tensor)


class _StepOfOne:
    """A compiled step of one parameter.

    The compiler ties its code to the very optimizer, parameter and state that it was traced with.
    So those are stand-ins, which take the memory of each parameter in turn.
    """

    def __init__(self, like: Optimizer, compiler: compiled_calls.Compiler, is_shared: bool) -> None:
        self._step = compiled_calls.compiled_apart(compiler, optimizer_calls.bare_step(like))
        self._twin = object.__new__(type(like))
        self._stand_ins: dict[Any, Tensor] = {}  # by key in the state, or None for the parameter
        self._is_shared = is_shared

    def run(
        self, optimizer: Optimizer, group: dict[str, Any], real: Tensor, args: Any, kwargs: Any
    ) -> None:
        states: Any = defaultdict(dict)
        try:
            parameter = self._standing_for(None, real)
            parameter.grad = real.grad
            own = optimizer.state.get(real, {})
            given = {key: self._standing_for(key, value) for key, value in own.items()}
            states |= {parameter: dict(given)} if real in optimizer.state else {}
            groups = [group | {"params": [parameter]}]
            vars(self._twin).update(vars(optimizer), param_groups=groups, state=states)
            self._step(self._twin, *args, **kwargs)
            for key, value in states.get(parameter, {}).items():
                if key not in given or value is not given[key]:
                    optimizer.state[real][key] = value
            torch.autograd.graph.increment_version(real)
        finally:
            vars(self._twin).clear()
            for each in self._stand_ins.values():
                each.grad = None
                data_assignments.assign_unheard(each, hollow(each.dtype, each.device))

    def _standing_for(self, key: Any, value: Any) -> Any:
        if not (self._is_shared and isinstance(value, Tensor)):
            return value
        if key not in self._stand_ins:
            empty = value.new_empty(0)
            self._stand_ins[key] = nn.Parameter(empty) if key is None else empty
        data_assignments.assign_unheard(self._stand_ins[key], value.detach())
        return self._stand_ins[key]
