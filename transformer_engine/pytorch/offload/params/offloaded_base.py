"""Holds what an ``OffloadedTensor`` is made of, for both that class and its operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._torch import private, subclasses
from ..platform.settings import SMALLEST_MOVED
from ..platform.threads import exclusive
from ..platform.views import View, has_plain_storage
from .persistent import PersistentHandle
from .transfer_queue import TransferQueue


class OffloadedBase(Tensor):
    """Stands for one view of a persistent handle, which it keeps alive.

    Its only subclass is ``OffloadedTensor``. Checkpointers copy a tensor's ``__dict__`` and its own
    class's ``__slots__``, so the fields are in neither.
    """

    __slots__ = ("_addressed", "geometry", "handle", "on_write", "queue")
    handle: PersistentHandle
    geometry: View
    queue: TransferQueue
    on_write: Callable[[], None] | None  # counts a version for the Parameter that it is a view of

    def __new__(cls, handle: PersistentHandle, geometry: View, on_write: Any = None) -> Any:
        self = _hollow(cls, geometry, handle.queue.device.where)
        self.queue, self.handle, self.geometry = handle.queue, handle, geometry
        self.on_write = on_write
        handle.users.add(self)
        return self

    @exclusive
    def real_tensor(self, may_write: bool = True) -> Tensor:
        """Returns an ordinary tensor. The values stay on the device for as long as it lives."""
        tensor = self.queue.tensor(self.handle, self.geometry)
        if may_write:
            self.handle.record_write()
        return tensor

    def _become(self, handle: PersistentHandle, geometry: View) -> None:
        """Turns this very object into another view, of this handle or another."""
        with private.no_torch_dispatch():
            private.tensor_data.__set__(self, _hollow(type(self), geometry, self.device))
        self.handle.users.remove(self)
        self.handle, self.geometry = handle, geometry
        handle.users.add(self)

    # As a StorageUser

    def hold_on(self, storage: torch.UntypedStorage) -> float:
        return 0

    def hide(self) -> None:
        pass

    def release(self) -> None:
        """Takes real memory, for C++ code that copies a tensor's storage without asking."""
        subclasses.lend_storage(self, self.real_tensor())


def _hollow(cls: type, geometry: View, where: torch.device) -> Any:
    dtype, shape, stride, offset, *_ = geometry
    with torch.inference_mode(False):
        tensor = subclasses.make_hollow(cls, shape, stride, dtype, where, offset)
    private.forbid_data_pointer(tensor)
    return tensor


def can_be_offloaded(tensor: Any, where: torch.device) -> bool:
    """Returns whether it is a large, ordinary tensor on this device, with a storage to itself."""
    is_plain = type(tensor) is Tensor and not tensor.requires_grad and tensor.device == where
    return is_plain and has_plain_storage(tensor) and fills_its_storage(tensor)


def fills_its_storage(tensor: Tensor) -> bool:
    is_plain = not (tensor.is_conj() or tensor.is_neg())
    return is_plain and tensor.untyped_storage().nbytes() == tensor.nbytes >= SMALLEST_MOVED
