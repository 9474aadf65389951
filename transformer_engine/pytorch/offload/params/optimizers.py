"""Offloads optimizer state, and runs steps that prefetch it a slice at a time.

The user's own optimizer does all the arithmetic, on the device. One that is known to treat each
parameter alone is called once for each slice of them. Any other is called once, as usual, and each
of its operators brings the tensors that it touches.
"""

import contextlib
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer

from ....common.sizes import GIB
from ..._torch import compiled_calls, loading, optimizer_calls, private
from ..platform.notices import add_note
from ..platform.terminal import Wait
from ..platform.threads import LOCK, exclusive
from ..platform.weak import WeakList
from ..tensors.ledger import Kind
from . import compiled_steps, guard, loaded, watched_state
from .offloaded_param import handle_of, param_of
from .offloaded_tensor import OffloadedTensor, can_be_offloaded, offloaded
from .offloader import ParamOffloader
from .persistent import PersistentHandle
from .sliced_steps import SlicedStep, Update, sliced_step_of, state_bytes
from .state_slots import Slot, slots_at, slots_in, slots_inside
from .transfer_queue import TransferQueue

_TENSORS_FOR_A_PARAMETER = 4  # itself, its gradient and two moments
_TOO_LARGE_TO_BE_LAST = 2 * GIB  # of a weight with its gradient and its state
_TEMPORARIES = 2  # of the weights' size, that a step may make
_OPERANDS = 3  # that a step which is not in slices prefetches, beside its own temporaries


class TrainedModel(Protocol):
    """A model under ``memory_budget``."""

    offloader: ParamOffloader

    def after_step(self) -> None:
        """Called when an optimizer has stepped some of its parameters."""


class OptimizerState(optimizer_calls.OptimizerWatcher):
    """Owns the list of a device's optimizers, and decides which of their tensors stay.

    ``optimizer_calls`` tells it of every step and every load, and so it finds even the optimizers
    that a trainer builds. The plan says how many bytes may stay.
    """

    def __init__(self, queue: TransferQueue) -> None:
        self.models: WeakList[TrainedModel] = WeakList()
        self.operand_bytes = 0  # that a step which is not in slices needs, once state is offloaded
        self._queue = queue
        self._where = queue.device.where
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped: set[int] = set()  # the ids of the parameters whose state may be offloaded
        self._kept = math.inf  # the most bytes that stay
        self._room = math.inf  # for tensors that are yet to be made
        self._is_sorted = True  # each tensor is where it belongs
        self._in_step: weakref.WeakValueDictionary[int, Optimizer]  # a whole one, by thread
        self._compiled: weakref.WeakKeyDictionary[Optimizer, compiled_steps.CompiledSlices]
        self._in_step, self._compiled = weakref.WeakValueDictionary(), weakref.WeakKeyDictionary()

    def states_of(self, parameters: Iterable[Tensor]) -> list[Any]:
        """Returns all that the optimizers keep for these."""
        wanted = set(map(id, parameters))
        states = (item for optimizer in self._optimizers for item in optimizer.state.items())
        own = (state for key, state in states if id(key) in wanted and hasattr(state, "values"))
        return [value for state in own for value in state.values()]

    def nbytes(self, only_offloaded: bool = False) -> int:
        """Returns the bytes that could be offloaded, or that are."""
        tensors = (state[key] for state, key in self._slots())
        return sum(t.nbytes for t in tensors if not only_offloaded or _is_offloaded(t))

    def _models_of(self, optimizer: Optimizer) -> list[TrainedModel]:
        trained = set(map(id, parameters_of(optimizer)))
        return [
            m for m in self.models.alive() if not trained.isdisjoint(map(id, m.offloader.tensors))
        ]

    def _is_ours(self, optimizer: Optimizer) -> bool:
        """Until it has state its parameters may yet be replaced, as when a trainer shards them."""
        is_new = optimizer not in self._optimizers
        if is_new or not optimizer.state:
            for model in self.models.alive():
                model.offloader.look()
            if self._models_of(optimizer):
                self._optimizers.add(optimizer)
                self._find_stepped()
                self._is_sorted &= not is_new
        return optimizer in self._optimizers

    def _find_stepped(self) -> None:
        offloaders = [model.offloader for model in self.models.alive()]
        self._stepped = {id(p) for offloader in offloaders for p in offloader.found.stepped}

    def _has_room_for_moments(self, optimizer: Optimizer) -> bool:
        return self._kept == math.inf and self._room >= _all_state_bytes(optimizer)

    def _slots(self, parameters: Iterable[Tensor] | None = None) -> Iterator[Slot]:
        wanted = self._stepped if parameters is None else set(map(id, parameters))
        for optimizer in list(self._optimizers):
            for parameter, state in list(optimizer.state.items()):
                if id(parameter) in wanted:
                    yield from (
                        (own, key) for own, key in slots_in(state) if self._can_move(own[key])
                    )

    def _can_move(self, value: Any) -> bool:
        return type(value) is OffloadedTensor or can_be_offloaded(value, self._where)

    # What stays

    @exclusive
    def offload(self, kept: float) -> None:
        """Offloads all but the first tensors, as far as ``kept`` bytes go."""
        self._find_stepped()
        self._kept = room = kept
        for state, key in self._slots() if kept < math.inf else ():
            room -= state[key].nbytes
            if room < 0:
                state[key] = self._offloaded(state[key])
                self._queue.evict_unused(state[key].nbytes)
        self._room = room if kept < math.inf else self._room

    @exclusive
    def bring_back(self) -> None:
        """Brings those first tensors to the device."""
        room = self._kept
        for state, key in self._slots():
            room -= state[key].nbytes
            if room >= 0:
                state[key] = self._staying(state[key])
        self._is_sorted = True

    def allow_new_state(self, nbytes: float) -> None:
        """While all the state stays, takes how much more of it would fit."""
        if self._kept == math.inf:
            if self._room < 0:  # the plan has now counted what did not fit
                self.bring_back()
            self._room = max(0, nbytes)

    def handles_for(self, parameters: Iterable[Tensor]) -> list[PersistentHandle]:
        tensors = (state[key] for state, key in self._slots(parameters))
        return [tensor.handle for tensor in tensors if type(tensor) is OffloadedTensor]

    @exclusive
    def release(self, parameters: Sequence[Tensor], to_the_host: bool) -> None:
        """Gives these parameters ordinary state, on the device or on the host."""
        for optimizer in self._optimizers:
            watched_state.unwatch(optimizer)
            for state in [optimizer.state[p] for p in parameters if p in optimizer.state]:
                for own, key in slots_in(state):
                    if type(value := own[key]) is OffloadedTensor:
                        own[key] = value.on_host() if to_the_host else value.released()
                for key, value in list(state.items()) if isinstance(state, dict) else ():
                    if to_the_host and isinstance(value, Tensor):
                        state[key] = value.cpu()

    def _offloaded(self, value: Tensor, stays: bool = False) -> OffloadedTensor:
        resources = self.models.alive()[0].offloader.resources
        tensor = offloaded(value, Kind.STREAMED_STATE, self._queue, resources)
        tensor.handle.keep_on_device(stays)
        self._queue.record_present(tensor.handle)
        return tensor

    def _staying(self, value: Tensor) -> Tensor:
        """Once some state is offloaded the rest is watched too, so that its copies can be."""
        if self._kept < math.inf:
            return self._offloaded(value, stays=True)
        return value.released() if type(value) is OffloadedTensor else value

    def _placed(self, value: Tensor) -> Tensor:
        self._room -= value.nbytes
        return self._staying(value) if self._room >= 0 else self._offloaded(value)

    # Saving and loading

    def before_file(self, nbytes: int) -> loading.Take | None:
        models = self.models.alive()
        return loaded.taker(self._queue, models[0].offloader.resources, nbytes) if models else None

    @exclusive
    def take_copy(self, optimizer: Optimizer, copy: Tensor) -> Tensor:
        is_ours = optimizer in self._optimizers and self.models.alive() and self._can_move(copy)
        if is_ours and not self._queue.has_room_for(copy.nbytes):
            copy = self._offloaded(copy)
            self._queue.evict_unused()
        return copy

    @exclusive
    def before_loading(self, optimizer: Optimizer, saved: Any) -> Any:
        """Returns the ``state_dict`` to load. Torch would put all its tensors on the device."""
        if not self._is_ours(optimizer) or self._has_room_for_moments(optimizer):
            return saved
        self._is_sorted = False
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        parameters = parameters_of(optimizer)
        states = dict(saved["state"])
        pairs = list(zip(keys, parameters)) if len(keys) == len(parameters) else []
        with Wait("loading the optimizer's state", "tensor") as wait:
            for key, parameter in wait.over(pairs):
                if id(parameter) in self._stepped and isinstance(states.get(key), dict):
                    states[key] = {k: self._loaded(v, parameter) for k, v in states[key].items()}
        self._queue.evict_unused()
        return {**saved, "state": states}

    @contextlib.contextmanager
    def after_torchs_load(self, optimizer: Optimizer) -> Iterator[None]:
        """Places the state that it loads by itself, as ``FusedAdam`` does."""
        if optimizer in self._optimizers and not self._has_room_for_moments(optimizer):
            watched_state.watch(optimizer, self._take_new)
        try:
            yield
        finally:
            watched_state.unwatch(optimizer)

    def _loaded(self, value: Any, parameter: Tensor) -> Any:
        is_known = type(value) is Tensor or any(slots_inside(value))
        if not (is_known and value.is_floating_point() and value.dim()):
            return value
        self._queue.evict_unused(value.nbytes)
        loaded = [value.to(parameter.device, parameter.dtype, copy=True)]
        for own, key in slots_at(loaded, 0):
            if self._can_move(own[key]):
                own[key] = self._offloaded(own[key])
        return loaded[0]

    # Stepping

    @exclusive
    def before_step(self, optimizer: Optimizer) -> Callable[..., None] | None:
        """Returns a function that does the whole step, if it is to be done in slices."""
        if not self._is_ours(optimizer):
            return None
        watched_state.unwatch(optimizer)  # in case the latest step failed
        step = sliced_step_of(optimizer)
        nbytes = 0 if step else _OPERANDS * max(_sizes_of(optimizer), default=0)
        if nbytes > self.operand_bytes:  # the plan allows for it from the next pass on
            self._kept = max(0, self._kept - nbytes + self.operand_bytes)
            self.operand_bytes, self._is_sorted = nbytes, False
        if not self._is_sorted:
            self.offload(self._kept)
            self.bring_back()
        if step is not None:
            return self._step_for(optimizer, step)
        self._queue.stepping_thread = threading.get_ident()
        self._in_step[threading.get_ident()] = optimizer
        if compiled_calls.can_be_watched():
            compiled_calls.watch(self)
        for param in map(param_of, parameters_of(optimizer)):
            if param is not None and param.open_to is not None:  # so it will not see the step
                param.handle.record_write()
        if may_offload := not self._has_room_for_moments(optimizer) and bool(self._stepped):
            watched_state.watch(optimizer, self._take_new)
        if compiled_calls.is_compiled(type(optimizer).step):  # which would take all at once
            is_watched = may_offload or _has_handles(optimizer, SlicedStep(optimizer))
            compiled_calls.set_paused(type(optimizer).step, is_watched)
        return None

    def _step_for(self, optimizer: Optimizer, step: SlicedStep) -> Callable[..., None] | None:
        compiler = compiled_calls.compiler_in_force() if step.can_be_compiled else None
        if not (compiler and _has_handles(optimizer, step)) and self._fits_whole(optimizer, step):
            return None
        if compiler is None:
            return functools.partial(self._step_in_slices, optimizer, step)
        return functools.partial(self._step_compiled, optimizer, step, compiler)

    def around_compiled_call(self, given: Any) -> contextlib.AbstractContextManager[Any]:
        """Brings the arguments of what a step that is not in slices has compiled."""
        if (optimizer := self._in_step.get(threading.get_ident())) is None:
            return contextlib.nullcontext(given)
        return compiled_steps.with_room(optimizer, given, self._queue)

    def _fits_whole(self, optimizer: Optimizer, step: SlicedStep) -> bool:
        if self._kept < math.inf or not (optimizer.state or self._has_room_for_moments(optimizer)):
            return False
        if any(not h.stays for p in parameters_of(optimizer) for h in _needs(optimizer, step, p)):
            return False
        if not optimizer.state and _has_handles(optimizer, step):  # its state would be offloaded
            return False
        new_state = 0 if optimizer.state else _all_state_bytes(optimizer)
        return _TEMPORARIES * sum(_sizes_of(optimizer)) + new_state < self._queue.available()

    @exclusive
    def after_step(self, optimizer: Optimizer) -> None:
        if optimizer in self._optimizers:
            watched_state.unwatch(optimizer)
            if self._in_step.get(threading.get_ident()) is optimizer:
                del self._in_step[threading.get_ident()]
                compiled_calls.set_paused(type(optimizer).step, False)
            self._queue.end_step()
            self._queue.return_displaced()
            for model in self._models_of(optimizer):
                model.after_step()

    @exclusive
    def _take_new(self, value: Any, replaced: Any) -> Any:
        for own, key in slots_inside(value) if value is not replaced else ():
            own[key] = self._take_new(own[key], None)
        if value is replaced or not self._can_move(value):
            return value
        self._queue.evict_unused(recent=_TENSORS_FOR_A_PARAMETER)
        if not self._can_move(replaced):
            return self._placed(value)
        return self._offloaded(value) if _is_offloaded(replaced) else self._staying(value)

    def _step_in_slices(
        self, optimizer: Optimizer, step: SlicedStep, *args: Any, **kwargs: Any
    ) -> None:
        with step.taking(*args, **kwargs) as update:
            self._update_slices(optimizer, step, update)

    def _step_compiled(
        self, optimizer: Optimizer, step: SlicedStep, compiler: Any, *args: Any, **kwargs: Any
    ) -> None:
        slices = self._compiled.setdefault(optimizer, compiled_steps.CompiledSlices())
        self._update_slices(optimizer, step, slices.update(optimizer, compiler, *args, **kwargs))

    def _update_slices(self, optimizer: Optimizer, step: SlicedStep, update: Update) -> None:
        items, unmade = [], 0
        for group in optimizer.param_groups:
            for parameter in filter(step.has_work_for, group["params"]):
                state = state_bytes(optimizer, parameter)
                unmade += 0 if optimizer.state.get(parameter) else state
                nbytes = 2 * parameter.nbytes + state  # with its gradient
                items.append(((group, parameter), _needs(optimizer, step, parameter), nbytes))
        # The next forward waits for the last slice to be sent back, so that is not to be a head.
        early = None
        if items and not unmade and items[-1][2] > _TOO_LARGE_TO_BE_LAST:
            early = len(items) // 2
            items.insert(early, items.pop())
        to_come = min(unmade, max(0, self._room))
        queue, done, begun = self._queue, 0, 0
        outer_thread = queue.scheduled_thread  # it may be stepping inside backward
        wait = Wait("creating the optimizer's state", "tensor")
        try:
            with LOCK, wait, contextlib.closing(queue.in_slices(items, to_come)) as slices:
                queue.scheduled_thread = threading.get_ident()
                for members in slices:
                    parameters = [parameter for _, parameter in members]
                    for handle in (h for p in parameters for h in _needs(optimizer, step, p)):
                        handle.share_with(queue.device.stream())  # a failed read raises here
                    known = {(id(p), key) for p in parameters for key in optimizer.state.get(p, ())}
                    begun = done + len(members)
                    call = functools.partial(update, _groups(members))
                    params = list(filter(None, map(param_of, parameters)))
                    # A fused step counts no version.
                    guard.call_with_values(params, call, may_write=True)
                    done = begun
                    if unmade:
                        wait.advance(done, len(items))
                    self._place_new(optimizer, parameters, known)
        except BaseException as error:
            modules = [model.offloader.model.module for model in self.models.alive()]
            names = {id(p): name for module in modules for name, p in module.named_parameters()}
            listed = [names.get(id(p), f"number {n}") for n, ((_, p), *_) in enumerate(items)]
            add_note(error, _progress(listed, done, begun, early))
            raise
        finally:
            queue.scheduled_thread = outer_thread

    def _place_new(
        self, optimizer: Optimizer, parameters: Sequence[Tensor], known: set[tuple[int, Any]]
    ) -> None:
        for parameter in parameters:
            state = optimizer.state.get(parameter, {}) if id(parameter) in self._stepped else {}
            for name in [name for name in state if (id(parameter), name) not in known]:
                for own, key in slots_at(state, name):
                    if self._can_move(own[key]):
                        own[key] = self._placed(own[key])


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [p for group in vars(optimizer).get("param_groups", ()) for p in group["params"]]


def _is_offloaded(tensor: Tensor) -> bool:
    return type(tensor) is OffloadedTensor and not tensor.handle.stays


def _sizes_of(optimizer: Optimizer) -> list[int]:
    """Returns the bytes of each weight that it trains."""
    with private.no_torch_function():
        return [p.nbytes for p in parameters_of(optimizer) if p.requires_grad]


def _all_state_bytes(optimizer: Optimizer) -> int:
    return sum(state_bytes(optimizer, p) for p in parameters_of(optimizer) if p.requires_grad)


def _needs(optimizer: Optimizer, step: SlicedStep, parameter: Tensor) -> list[PersistentHandle]:
    state = (own[key] for own, key in slots_in(optimizer.state.get(parameter)))
    given = [parameter, step.gradient_of(parameter)]
    tensors = [*(own[key] for own, key in (*slots_at(given, 0), *slots_at(given, 1))), *state]
    return [handle for handle in map(handle_of, tensors) if handle is not None]


def _has_handles(optimizer: Optimizer, step: SlicedStep) -> bool:
    return any(_needs(optimizer, step, parameter) for parameter in parameters_of(optimizer))


def _groups(members: Sequence[tuple[dict[str, Any], nn.Parameter]]) -> list[dict[str, Any]]:
    """Returns copies of the optimizer's groups, with only these parameters."""
    groups: dict[int, dict[str, Any]] = {}
    for group, parameter in members:
        groups.setdefault(id(group), group | {"params": []})["params"].append(parameter)
    return list(groups.values())


def _progress(names: Sequence[str], done: int, begun: int, early: int | None) -> str:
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
    if early is not None:
        lines.append(f"  The last, {names[early]}, was taken just after {names[early - 1]}")
    return "\n".join([heading, *lines])
