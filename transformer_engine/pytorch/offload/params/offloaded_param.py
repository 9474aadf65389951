"""A Parameter whose values live in a home.

It keeps its identity and its device: moving it would reset its gradient accumulator, and DDP would
silently stop reducing it. It is *shown* while its ``.data`` is the device's copy, as during its
layer's turn. Otherwise it is *hidden*: ``.data`` is a placeholder, and a guard serves each call.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch import private, saved_hooks, tensor_state
from ..._torch.compiler import never_compiled
from ..._torch.transforms import unobserved
from ..platform.views import View, has_plain_storage, placeholder_for
from ..tensors.handle import State
from ..tensors.ledger import Kind
from ..tensors.packed import Packed, PackedInPlace, PackedWeight
from . import guard
from .casts import Casts
from .offloaded_tensor import OffloadedTensor, fills_its_storage
from .persistent import PersistentHandle
from .transfer_queue import TransferQueue

_DATA: Any = Tensor.data  # the descriptor, beneath any guard's
_HANDLE = "_te_streamed"  # on the device's copy of the storage
# A stand-in answers these with no values, or a slice of a list at a time.
_NEED_NO_GRAPH = {"detach", "stride", "is_contiguous", "storage_offset"}
_NEED_NO_GRAPH |= {"empty_like", "zeros_like", "ones_like", "full_like", "new_empty", "new_zeros"}
_VIEWS = {"t", "T", "mT", "transpose", "permute", "view", "reshape", "flatten", "contiguous"}
_TAKE_THE_ADDRESS = {"data_ptr", "untyped_storage", "storage", "__cuda_array_interface__"}


class OffloadedParam(PersistentHandle):
    """The handle of one Parameter. It owns that Parameter's guard, and its version while hidden.

    Each step of showing or hiding can be repeated, and the guard that serves calls is up whenever
    the placeholder may be in. See Note [Interrupts].
    """

    def __init__(self, parameter: nn.Parameter, queue: TransferQueue, casts: Casts) -> None:
        super().__init__(queue.resources, parameter.untyped_storage(), Kind.STREAMED_WEIGHT)
        self.parameter: nn.Parameter | None = parameter  # until it is given other memory
        self.queue = queue
        self._casts = casts
        self._view = View.of(parameter)
        self._placeholder = placeholder_for(self._view, parameter.device)
        self._true_version = tensor_state.version(parameter)  # as of the last look
        queue.add(self)
        self._mark_storage()
        guard.set_guard(parameter, _Shown, self)

    @property
    def is_shown(self) -> bool:
        return isinstance(self.parameter, _Shown)

    def show(self) -> None:
        """For the current stream, which may write it."""
        parameter = self.parameter
        self.queue.record_present(self)
        if self.state is State.OFFLOADING:
            self.finish_transfer()
        tensor = self.tensor(self._view)
        self._mark_storage()
        if parameter is None:
            return
        with private.no_torch_function():
            if isinstance(parameter, _Hidden):
                tensor_state.set_version(parameter, self._true_version)
                _DATA.__set__(parameter, tensor)
                guard.set_guard(parameter, _Shown, self)
            self._casts.refill(parameter)

    def let_go(self) -> bool:
        parameter = self.parameter
        if parameter is not None and self.storage is not None:
            with private.no_torch_function():
                self._hide(parameter, self.storage)
        # While it is shown, a write through another holder counts a version.
        return not self.is_shown and super().let_go()

    def _hide(self, parameter: nn.Parameter, storage: torch.UntypedStorage) -> None:
        if isinstance(parameter, _Shown):
            version = tensor_state.version(parameter)
            if version != self._true_version:
                self.record_write()
                self._true_version = version
            # Other holders may be graphs, which would take the change of version for a write.
            if tensor_state.tensors_sharing(storage) > 1 or self.stays_because:
                return
            guard.set_guard(parameter, _Hidden, self)
        if parameter.untyped_storage() is storage:
            self._casts.hollow(parameter)
            # A graph that saved it outside any hooks now raises, and does not read NaN.
            tensor_state.set_version(parameter, self._true_version + 1)
            _DATA.__set__(parameter, self._placeholder)

    def settle(self) -> None:
        """It becomes an ordinary Parameter."""
        self.show()
        super().settle()
        self._retire()

    @unobserved
    def rebind(self, value: Tensor, may_stream: bool = True) -> None:
        """Gives the Parameter other memory. Views of the old memory keep its values."""
        parameter = self.parameter
        assert parameter is not None
        if value is parameter:
            return
        if isinstance(value, (OffloadedTensor, guard.Guard)):
            value = value.data
        with private.no_torch_function():
            is_same = has_plain_storage(value) and value.untyped_storage() is self.storage
            if is_same and View.of(value) == self._view:
                return
            if isinstance(parameter, _Hidden):
                tensor_state.set_version(parameter, self._true_version)
            _DATA.__set__(parameter, value)
            self._retire()
            if may_stream and value.device == self._placeholder.device and fills_its_storage(value):
                OffloadedParam(parameter, self.queue, self._casts)

    def _retire(self) -> None:
        if self.parameter is not None:
            guard.lower_guard(self.parameter)
            self.parameter = None

    def _mark_storage(self) -> None:
        vars(self.storage)[_HANDLE] = weakref.ref(self)

    def offloaded_tensor(self) -> OffloadedTensor:
        return OffloadedTensor(self.queue, self, self._view, self._count_write)

    def _count_write(self) -> None:
        if isinstance(self.parameter, _Hidden):
            self._true_version += 1
        elif self.parameter is not None:
            torch.autograd.graph.increment_version(self.parameter)

    def true_version(self) -> int:
        return self._true_version

    def ordinary_twin(self) -> nn.Parameter:
        """A Parameter of the same class on the same values, on the host if they can be."""
        parameter = self.parameter
        assert parameter is not None
        values = self.offloaded_tensor().on_host()
        twin = private.make_subclass(guard.own_class(parameter), values, parameter.requires_grad)
        vars(twin).update({k: v for k, v in vars(parameter).items() if k != guard.OWNER})
        return twin


def handle_of(parameter: Tensor) -> OffloadedParam | None:
    return vars(parameter)[guard.OWNER] if isinstance(parameter, _Streamed) else None


def handle_in(storage: torch.UntypedStorage) -> OffloadedParam | None:
    """The one whose copy on the device this is."""
    ref = vars(storage).get(_HANDLE)
    handle = None if ref is None else ref()
    return (
        handle
        if handle is not None and handle.storage is storage and not handle.is_settled
        else None
    )


class Unpacker:
    """What a ``PackedWeight`` holds of a streamed Parameter."""

    def __init__(self, handle: OffloadedParam) -> None:
        self._handle = handle

    @unobserved
    def tensor(self, view: View) -> Tensor:
        """Showing it restores the version that the packed weight is about to check."""
        self._handle.queue.touch([self._handle])
        self._handle.show()
        return self._handle.tensor(view)


# The guards


class _Streamed(guard.Guard):
    __slots__ = ()

    # A write through .data counts no version, and a new .data is other memory.

    @property
    @never_compiled
    def data(self: Any) -> Tensor:
        return vars(self)[guard.OWNER].offloaded_tensor().real_tensor()

    @data.setter
    def data(self: Any, value: Tensor) -> None:
        vars(self)[guard.OWNER].rebind(value)

    def set_(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Registering a parametrization sets a weight to itself, as peft does in each forward."""
        if self.requires_grad and torch.is_grad_enabled():
            return Tensor.set_(self, *args, **kwargs)  # which raises
        if len(args) != 1 or args[0] is not self:
            args, kwargs = private.tree_map_only(Tensor, lambda t: t.data, (args, kwargs))
            value = torch.empty(0, dtype=self.dtype, device=self.device).set_(*args, **kwargs)
            vars(self)[guard.OWNER].rebind(value)
            torch.autograd.graph.increment_version(self)
        return self

    # A copy or a pickle of the whole model would not fit on the device.

    def __deepcopy__(self: Any, memo: Any) -> Any:
        twin = vars(self)[guard.OWNER].ordinary_twin()
        copy = twin.__deepcopy__(memo)
        memo.pop(id(twin), None)  # it is about to die, and its id to be used again
        return copy

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return vars(self)[guard.OWNER].ordinary_twin().__reduce_ex__(protocol)

    def __repr__(self: Any) -> str:
        return repr(private.make_subclass(guard.own_class(self), self.data, self.requires_grad))


class _Shown(_Streamed):
    """It lets every call through."""

    __slots__ = ()


class _Hidden(_Streamed):
    """It brings the values for each call that needs them."""

    __slots__ = ()

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if guard.needs_no_values(function):
            with private.no_torch_function():
                return function(*args, **kwargs)
        if function is torch.autograd.grad or function is torch.autograd.backward:
            return _differentiate(function, args, kwargs)
        leaves = private.tree_flatten((args, kwargs))[0]
        hidden: list[Any] = [each for each in leaves if isinstance(each, _Hidden)]
        name = guard.name_of(function)
        if name == "_version":
            return vars(args[0])[guard.OWNER].true_version()
        has_graph = torch.is_grad_enabled() and any(each.requires_grad for each in hidden)
        is_lazy = name in _VIEWS or name.startswith(("_foreach_", "_fused_"))
        if name in _NEED_NO_GRAPH or (is_lazy and not has_graph):
            args, kwargs = private.tree_map_only(
                _Hidden, lambda each: vars(each)[guard.OWNER].offloaded_tensor(), (args, kwargs)
            )
            return function(*args, **kwargs)
        if not hidden:  # it is inside something that cannot be looked into
            raise TypeError(f"Give {name}() its streamed weights in a list or a tuple.")
        beside = [vars(each)[guard.OWNER] for each in leaves if isinstance(each, _Shown)]
        with _shown([vars(each)[guard.OWNER] for each in hidden], beside) as handles:
            # Collectives count no version.
            is_collective = (getattr(function, "__module__", "") or "").startswith(
                "torch.distributed"
            )
            for handle in handles if is_collective or name in _TAKE_THE_ADDRESS else ():
                handle.record_write()
                handle.is_exposed |= not is_collective
            return function(*args, **kwargs)

    # A subclass's own forms of these would put the placeholder in a new tensor.

    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        probe = torch.empty((2,) * self.dim(), dtype=self.dtype, device=self.device)
        if probe.to(*args, **kwargs) is probe:
            return self
        with _shown([vars(self)[guard.OWNER]]):
            return self.to(*args, **kwargs)


@contextlib.contextmanager
def _shown(
    handles: Sequence[OffloadedParam], beside: Sequence[OffloadedParam] = ()
) -> Iterator[Sequence[OffloadedParam]]:
    """For one call, whose graph must not keep them on the device. Those ``beside`` stay shown."""
    _show_all([*beside, *handles])
    is_bare = saved_hooks.active_hooks() is None and private.hooks_are_allowed()
    hooks = torch.autograd.graph.saved_tensors_hooks(_pack, lambda packed: packed.load())
    try:
        with hooks if is_bare and torch.is_grad_enabled() else contextlib.nullcontext():
            yield handles
    finally:
        _hide_all(handles)


@unobserved
def _show_all(handles: Sequence[OffloadedParam]) -> None:
    for queue in {each.queue for each in handles}:
        queue.touch([each for each in handles if each.queue is queue])
    for handle in handles:
        handle.show()


@unobserved
def _hide_all(handles: Sequence[OffloadedParam]) -> None:
    for handle in handles:
        handle.let_go()
        handle.queue.end_touch([handle])


def _pack(tensor: Tensor) -> Packed:
    handle = handle_in(tensor.untyped_storage()) if has_plain_storage(tensor) else None
    return PackedInPlace(tensor) if handle is None else PackedWeight(Unpacker(handle), tensor)


def _differentiate(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Asking for a weight's gradient needs only its place in the graph."""

    def edges(inputs: Sequence[Any]) -> tuple[Any, ...]:
        with private.no_torch_function():
            find: Any = torch.autograd.graph.get_gradient_edge
            return tuple(find(each) if isinstance(each, _Hidden) else each for each in inputs)

    if "inputs" in kwargs:  # of backward
        return function(*args, **kwargs | {"inputs": edges(kwargs["inputs"])})
    outputs, inputs = args
    found = function(outputs, edges(inputs), **kwargs | {"materialize_grads": False})
    if not kwargs.get("materialize_grads"):
        return found
    return tuple(torch.zeros_like(x) if each is None else each for each, x in zip(found, inputs))
