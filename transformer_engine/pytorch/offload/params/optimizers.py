"""Optimizer state that lives in homes, and the steps that bring it a slice at a time.

The user's own optimizer does all the arithmetic, on the device. One that is known to treat each
parameter alone is called once for each slice of them. Any other is called once, as usual, and each
of its operators brings the tensors that it touches.
"""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer

from ..._torch import optimizer_calls, private
from ..platform.notices import add_note
from ..tensors.ledger import Kind
from . import offloaded_param, watched_state
from .offloaded_tensor import OffloadedTensor, can_leave, offloaded_tensor_for
from .persistent import PersistentHandle
from .transfer_queue import TransferQueue

_TORCHS = ("Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "ASGD", "Muon", "NAdam", "RAdam")
_SLICEABLE = {("torch", f"{name}.step") for name in (*_TORCHS, "RMSprop", "Rprop", "SGD")}
_SLICEABLE |= {("transformers", "Adafactor.step")}
_TENSORS_FOR_A_PARAMETER = 4  # itself, its gradient and two moments
_MOMENTS = 2
_TEMPORARIES = 2  # of the weights' size, that a step may make
_OPERANDS = 3  # that a step which is not in slices fetches, beside its own temporaries

_Slot = tuple[dict[Any, Any], Any]  # a parameter's state, and a key in it


class OptimizerState:
    """Owns the list of a model's optimizers, and decides which of their tensors stay.

    ``optimizer_calls`` tells it of every optimizer's step and of every load, and so it finds even
    those that a trainer builds. The keeper says how many bytes may stay.
    """

    def __init__(
        self,
        queue: TransferQueue,
        stepped: Callable[[], Sequence[nn.Parameter]],
        names: Callable[[], dict[int, str]],
    ) -> None:
        """``stepped`` finds the parameters whose state may leave, and ``names`` all, by id."""
        self._queue = queue
        self._where = queue.resources.device.where
        self._stepped = stepped
        self._names = names
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._ours: set[int] = set()  # the ids of those parameters
        self._kept = math.inf  # the most bytes that stay
        self._room = math.inf  # for tensors that are yet to be made
        self._has_overflowed = False  # that room
        self._is_sorted = True  # each tensor is where it belongs
        self.operand_bytes = 0  # that a step which is not in slices needs, once state leaves

    def nbytes(self) -> int:
        """That could leave, or has."""
        return sum(state[key].nbytes for state, key in self._slots())

    def record_spare(self, nbytes: float) -> None:
        """While all the state stays, so much more would fit."""
        if self._kept == math.inf:
            if self._has_overflowed:  # the policy has now counted that too
                self.fetch_what_fits()
            self._room, self._has_overflowed = nbytes, False

    def _is_ours(self, optimizer: Optimizer) -> bool:
        if optimizer not in self._optimizers:
            self._ours = set(map(id, self._stepped()))
            if any(id(each) in self._ours for each in _parameters_of(optimizer)):
                self._optimizers.add(optimizer)
                self._is_sorted = False
        return optimizer in self._optimizers

    def _has_room_for_moments(self, optimizer: Optimizer) -> bool:
        return self._kept == math.inf and self._room >= _MOMENTS * sum(_sizes_of(optimizer))

    def _slots(self) -> Iterator[_Slot]:
        for optimizer in list(self._optimizers):
            for parameter, state in list(optimizer.state.items()):
                if id(parameter) in self._ours and isinstance(state, dict):
                    yield from ((state, key) for key in list(state) if self._can_move(state[key]))

    def _can_move(self, value: Any) -> bool:
        return type(value) is OffloadedTensor or can_leave(value, self._where)

    # What stays

    def keep(self, nbytes: float) -> None:
        """The first tensors stay, as far as so many bytes go. The others leave."""
        self._ours = set(map(id, self._stepped()))
        self._kept = nbytes
        if nbytes == math.inf:
            return
        self._room = nbytes
        for state, key in self._slots():
            state[key] = self._placed(state[key])
            self._queue.evict_unused(state[key].nbytes)

    def fetch_what_fits(self) -> None:
        room = self._kept
        for state, key in self._slots():
            room -= state[key].nbytes
            if room >= 0 and type(state[key]) is OffloadedTensor:
                state[key] = state[key].settled()

    def move_to_the_host(self) -> None:
        for optimizer in self._optimizers:
            for state in (each for each in optimizer.state.values() if isinstance(each, dict)):
                for key, value in list(state.items()):
                    if isinstance(value, Tensor):
                        state[key] = (
                            value.on_host() if type(value) is OffloadedTensor else value
                        ).cpu()

    def _placed(self, value: Tensor) -> Tensor:
        self._room -= value.nbytes
        if self._room >= 0 or type(value) is OffloadedTensor:
            return value
        self._has_overflowed = True
        return offloaded_tensor_for(value, Kind.STREAMED_STATE, self._queue)

    # Loading

    def before_loading(self, optimizer: Optimizer, saved: Any) -> Any:
        """Returns the ``state_dict`` to load. torch would put all its tensors on the device."""
        if not self._is_ours(optimizer) or self._has_room_for_moments(optimizer):
            return saved
        self._is_sorted = False
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        parameters = _parameters_of(optimizer)
        states = dict(saved["state"])
        for key, parameter in zip(keys, parameters) if len(keys) == len(parameters) else ():
            if id(parameter) in self._ours and isinstance(states.get(key), dict):
                states[key] = {k: self._loaded(v, parameter) for k, v in states[key].items()}
        self._queue.evict_unused()
        return {**saved, "state": states}

    def _loaded(self, value: Any, parameter: Tensor) -> Any:
        if not (type(value) is Tensor and value.is_floating_point() and value.dim()):
            return value
        self._queue.evict_unused(value.nbytes)
        value = value.to(parameter.device, parameter.dtype, copy=True)
        is_large = can_leave(value, self._where)
        return offloaded_tensor_for(value, Kind.STREAMED_STATE, self._queue) if is_large else value

    # Stepping

    def before_step(self, optimizer: Optimizer) -> Callable[[], None] | None:
        """Returns a function that does the whole step, if it is to be done in slices."""
        if not self._is_ours(optimizer):
            return None
        watched_state.unwatch(optimizer)  # in case the latest step failed
        step = optimizer_calls.bare_step(optimizer)
        is_known = (step.__module__.partition(".")[0], step.__qualname__) in _SLICEABLE
        is_sliceable = is_known and not optimizer.defaults.get("differentiable")
        if not is_sliceable:
            self._make_room_for_operands(optimizer)
        if not self._is_sorted:
            self.keep(self._kept)
            self.fetch_what_fits()
            self._is_sorted = True
        if not is_sliceable:
            for handle in map(offloaded_param.handle_of, _parameters_of(optimizer)):
                if handle is not None and handle.is_shown:  # so its guard will not see the step
                    handle.record_write()
            if not self._has_room_for_moments(optimizer):
                watched_state.watch(optimizer, self._take_new)
            return None
        if self._fits_whole(optimizer):
            return None
        return lambda: self._step_in_slices(optimizer, step)

    def _make_room_for_operands(self, optimizer: Optimizer) -> None:
        """The policy allows for them from the next pass on. Until then, less state stays."""
        nbytes = _OPERANDS * max(_sizes_of(optimizer), default=0)
        if nbytes > self.operand_bytes:
            self._kept = max(0, self._kept - nbytes + self.operand_bytes)
            self.operand_bytes, self._is_sorted = nbytes, False

    def _fits_whole(self, optimizer: Optimizer) -> bool:
        if self._kept < math.inf or not (optimizer.state or self._has_room_for_moments(optimizer)):
            return False
        with private.no_torch_function():
            if any(_needs(optimizer, each) for each in _parameters_of(optimizer)):
                return False
        copies = _TEMPORARIES + _MOMENTS * (not optimizer.state)
        return copies * sum(_sizes_of(optimizer)) < self._queue.free_bytes()

    def after_step(self, optimizer: Optimizer) -> None:
        if optimizer in self._optimizers:
            watched_state.unwatch(optimizer)
            self._queue.end_step()

    def _take_new(self, value: Any, replaced: Any) -> Any:
        if not can_leave(value, self._where):
            return value
        self._queue.evict_unused(recent=_TENSORS_FOR_A_PARAMETER)
        if type(replaced) is OffloadedTensor:
            return offloaded_tensor_for(value, Kind.STREAMED_STATE, self._queue)
        return value if self._can_move(replaced) else self._placed(value)

    def _step_in_slices(self, optimizer: Optimizer, step: Callable[[Optimizer], Any]) -> None:
        items = []
        with private.no_torch_function():
            for group in optimizer.param_groups:
                for parameter in (each for each in group["params"] if each.grad is not None):
                    nbytes = _TENSORS_FOR_A_PARAMETER * parameter.nbytes
                    items.append(((group, parameter), _needs(optimizer, parameter), nbytes))
        unmade = sum(p.nbytes for (_, p), *_ in items if not optimizer.state.get(p))
        to_come = min(_MOMENTS * unmade, max(0, self._room))
        done = begun = 0
        try:
            with contextlib.closing(self._queue.in_slices(items, to_come)) as slices:
                for members in slices:
                    self._prepare(optimizer, [parameter for _, parameter in members])
                    known = self._tensor_ids(optimizer, members)
                    begun = done + len(members)
                    step(optimizer_calls.twin_of(optimizer, _groups(members)))
                    done = begun
                    self._place_new(optimizer, members, known)
        except BaseException as error:
            names = self._names()
            listed = [names.get(id(each), f"number {n}") for n, ((_, each), *_) in enumerate(items)]
            add_note(error, _progress(listed, done, begun))
            raise

    def _prepare(self, optimizer: Optimizer, parameters: Sequence[nn.Parameter]) -> None:
        """A read that fails does so here. A fused step counts no version, so all is written."""
        for parameter in parameters:
            for each in _needs(optimizer, parameter):
                each.share_with(self._queue.resources.device.stream())
            if (handle := offloaded_param.handle_of(parameter)) is not None:
                handle.show()
                handle.record_write()

    def _tensor_ids(self, optimizer: Optimizer, members: Sequence[Any]) -> set[tuple[int, Any]]:
        return {(id(p), key) for _, p in members for key in optimizer.state.get(p, ())}

    def _place_new(
        self, optimizer: Optimizer, members: Sequence[Any], known: set[tuple[int, Any]]
    ) -> None:
        for _, parameter in members:
            state = optimizer.state.get(parameter, {}) if id(parameter) in self._ours else {}
            for key in list(state):
                if (id(parameter), key) not in known and can_leave(state[key], self._where):
                    state[key] = self._placed(state[key])


def _parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _sizes_of(optimizer: Optimizer) -> list[int]:
    """The bytes of each weight that it trains."""
    with private.no_torch_function():
        return [each.nbytes for each in _parameters_of(optimizer) if each.requires_grad]


def _needs(optimizer: Optimizer, parameter: nn.Parameter) -> list[PersistentHandle]:
    tensors = [parameter.grad, *optimizer.state.get(parameter, {}).values()]
    handles = [each.handle for each in tensors if type(each) is OffloadedTensor]
    weight = offloaded_param.handle_of(parameter)
    return handles if weight is None else [weight, *handles]


def _groups(members: Sequence[tuple[dict[str, Any], nn.Parameter]]) -> list[dict[str, Any]]:
    """Copies of the optimizer's groups, with only these parameters."""
    groups: dict[int, dict[str, Any]] = {}
    for group, parameter in members:
        groups.setdefault(id(group), group | {"params": []})["params"].append(parameter)
    return list(groups.values())


def _progress(names: Sequence[str], done: int, begun: int) -> str:
    def span(some: Sequence[str]) -> str:
        return (
            " and ".join(some) if len(some) < 3 else f"the {len(some)} from {some[0]} to {some[-1]}"
        )

    parts = [
        ("Stepped", names[:done]),
        ("Perhaps partly stepped", names[done:begun]),
        ("Not stepped", names[max(done, begun) :]),
    ]
    lines = [f"  {title}: {span(some) or 'none'}" for title, some in parts]
    heading = (
        "transformer_engine: the optimizer's step stopped midway. No weight, gradient or state was "
        "lost. Of the parameters with gradients, in the optimizer's order:"
    )
    return "\n".join([heading, *lines])
