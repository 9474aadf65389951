"""The state of a Parameter whose values may be offloaded.

It keeps its identity and its device: moving it would reset its gradient accumulator, and DDP would
silently stop reducing it. Only its ``.data`` is swapped for a placeholder, which *hides* it, since
emptying its storage would crash a stray read. Its class is swapped for a subclass from ``guard``,
which hears of every use in Python, as the placeholder does of the rest. That is *open* to one
thread at a time, such as the one that runs its layer, whose calls then cost nothing extra. Callers
hold ``LOCK``.
"""

import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._torch import data_assignments, private, subclasses, tensor_state
from ..platform.threads import exclusive
from ..platform.views import View, has_plain_storage, placeholder_for
from ..tensors.handle import State
from ..tensors.ledger import Kind
from ..tensors.packed import Packed, PackedInPlace, PackedWeight
from .casts import CachedCast
from .offloaded_tensor import OffloadedTensor, fills_its_storage
from .persistent import PersistentHandle, handle_in
from .transfer_queue import TransferQueue

OWNER = "_te_guard"  # the attribute of a guarded tensor that has its OffloadedParam


class Guarded:
    """The base of a guarded tensor's class."""

    __slots__ = ()


class OffloadedParam:
    """Owns one tensor's guard, its placeholder and its cached cast.

    The guard is up whenever the placeholder may be in, and each step of hiding or showing can be
    repeated. See Note [Interrupts].
    """

    def __init__(self, tensor: Tensor, handle: PersistentHandle, guards: tuple[type, type]) -> None:
        """``guards`` are the classes for while it is closed, and for while it is open."""
        self.handle, self.cast = handle, CachedCast()
        self.queue: TransferQueue = handle.queue
        self.on_gradient: Callable[[Any], None] | None = None  # hears of assignments to .grad
        self.open_to: int | None = None  # a thread
        self._guards = guards
        self._tensor = weakref.ref(tensor)
        self._view = View.of(tensor)
        self._seen_version = tensor_state.version(tensor)  # as of the last look
        self._placeholder: Tensor | None = None
        handle.users.add(self)
        vars(tensor)[OWNER] = self
        self.set_guard(None)

    @property
    def tensor(self) -> Tensor | None:
        """Returns the tensor, unless that has died or has been released."""
        tensor = self._tensor()
        return tensor if tensor is not None and vars(tensor).get(OWNER) is self else None

    def set_guard(self, open_to: int | None) -> None:
        """Opens it to that thread, which needs it shown, or closes it with None."""
        if (tensor := self.tensor) is not None:
            guard = self._guards[open_to is not None]
            guarded = subclasses.guarded_class(own_class(tensor), guard, open_to)
            if open_to == threading.get_ident():
                subclasses.let_this_thread_through(guarded)
            tensor.__class__, self.open_to = guarded, open_to
            if open_to is None:
                self.cast.free()

    def open(self) -> None:
        """Lets this thread and its current stream use the tensor with no interception."""
        self.show()
        self.set_guard(threading.get_ident())

    def show(self) -> None:
        """Gives the tensor and its cast their values, which the current stream may then write."""
        self.queue.record_present(self.handle)
        if self.handle.state is State.OFFLOADING:
            self.handle.finish_transfer()
            self.queue.device.record_filled(self.handle.stream)  # before any other stream writes
        values = self.handle.tensor(self._view)
        with private.no_torch_function():
            if (tensor := self.tensor) is not None:
                if not self._shows(self.handle.storage):
                    data_assignments.assign_unheard(tensor, values)
                self.cast.refill(tensor)

    def _shows(self, storage: torch.UntypedStorage | None) -> bool:
        return (tensor := self.tensor) is not None and tensor.untyped_storage() is storage

    def hold_on(self, storage: torch.UntypedStorage) -> float:
        with private.no_torch_function():
            if (tensor := self.tensor) is None:
                return 0
            if (version := tensor_state.version(tensor)) != self._seen_version:
                self.handle.record_known_write()
                self._seen_version = version
            return math.inf if self.open_to is not None else self._shows(storage)

    def hide(self) -> None:
        with private.no_torch_function(), torch.inference_mode(False):
            tensor = self.tensor
            if tensor is not None and self.open_to is None and self._shows(self.handle.storage):
                self._put_in_placeholder(tensor, View.of(tensor))

    def give_up_own_memory(self) -> None:
        """Hides a tensor that has never shown the handle's storage, which starts at its values."""
        self._view = self._view._replace(offset=0)
        with private.no_torch_function(), torch.inference_mode(False):
            if (tensor := self.tensor) is not None:
                self._put_in_placeholder(tensor, self._view)

    def _put_in_placeholder(self, tensor: Tensor, view: View) -> None:
        if view != self._view or self._placeholder is None:
            nans = placeholder_for(view, self.queue.device.where)
            self._view, self._placeholder = view, subclasses.make_placeholder(nans)
        data_assignments.assign_unheard(tensor, self._placeholder)

    def release(self) -> None:
        """Makes it an ordinary tensor again, on the handle's storage."""
        self.show()
        if (tensor := self.tensor) is not None:
            self._remove_guard(tensor)

    def _remove_guard(self, tensor: Tensor) -> None:
        tensor.__class__ = own_class(tensor)
        del vars(tensor)[OWNER]
        self.handle.users.remove(self)

    @exclusive
    def rebind(self, value: Tensor, stays_guarded: bool = True) -> None:
        """Does ``tensor.data = value``. Views of the old memory keep its values."""
        tensor, old = self.tensor, self.handle
        if (source := param_of(value)) is not None:
            value = source.as_offloaded_tensor()
        if type(value) is OffloadedTensor and (value.handle, value.geometry) == (old, self._view):
            return None  # as bitsandbytes does after each 8-bit product
        value = value.real_tensor() if type(value) is OffloadedTensor else value
        with private.no_torch_function():
            private.tensor_data.__set__(tensor, value)
        if tensor is None or self.tensor is None:  # reading the value has released it
            return None
        is_here = has_plain_storage(value) and value.device == self.queue.device.where
        can_leave = is_here and (fills_its_storage(value) or handle_in(value.untyped_storage()))
        if not (stays_guarded and can_leave) or old.kind is Kind.WEIGHT:
            return self._remove_guard(tensor)
        handle = self.queue.adopt(old.resources, value.untyped_storage(), old.kind)
        old.users.remove(self)
        self.handle, self._view, self._placeholder = handle, View.of(value), None
        handle.users.add(self)
        handle.share_of_ram = old.share_of_ram
        if old.stays:
            handle.keep_on_device(True)

    @exclusive
    def as_offloaded_tensor(self, counts_versions: bool = True) -> OffloadedTensor:
        on_write = self._count_write if counts_versions else None
        return OffloadedTensor(self.handle, self._view, on_write)

    def _count_write(self) -> None:
        self._seen_version += 1
        if (tensor := self._tensor()) is not None:
            torch.autograd.graph.increment_version(tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # for code that copies a tensor's attributes


def own_class(tensor: Tensor) -> type:
    return type(tensor).__bases__[1] if isinstance(tensor, Guarded) else type(tensor)


def param_of(tensor: Any) -> OffloadedParam | None:
    if isinstance(tensor, Guarded):
        return vars(tensor).get(OWNER)
    # Its guard may be down for compiled code. Or it may only have copied another's attributes.
    param = vars(tensor).get(OWNER) if isinstance(tensor, torch.nn.Parameter) else None
    return param if param is not None and param.tensor is tensor else None


def is_closed(tensor: Tensor) -> bool:
    """Returns whether it has a guard that would intercept this thread's calls."""
    return isinstance(tensor, Guarded) and vars(tensor)[OWNER].open_to != threading.get_ident()


def handle_of(tensor: Any) -> PersistentHandle | None:
    """Returns the handle of a guarded tensor, or of an ``OffloadedTensor``."""
    user = tensor if type(tensor) is OffloadedTensor else param_of(tensor)
    return None if user is None else user.handle


@exclusive
def pack(tensor: Tensor) -> Packed:
    """Saves a tensor for backward in a form that keeps no offloaded weight on the device."""
    handle = handle_in(tensor.untyped_storage()) if has_plain_storage(tensor) else None
    if handle is None or handle.is_released:
        return PackedInPlace(tensor)
    handle.share_with(handle.resources.device.stream())  # perhaps another than the layer's
    return PackedWeight(functools.partial(handle.queue.tensor, handle), tensor)
