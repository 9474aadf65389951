"""Defines a tensor that says that it is on the device, while its values may be in a host buffer.

It stands for a gradient, for optimizer state, for a view of an offloaded weight, or for something
made from those. It sees every operator, even those that autograd and DDP call from C++, and brings
the values for each. See Note [One rule].
"""

import threading
from typing import Any

import torch
from torch import Tensor

from ..._torch import subclasses
from ..._torch.compiler import never_compiled
from ..platform.settings import SMALLEST_MOVED
from ..platform.threads import exclusive
from ..platform.views import View, bytes_of, has_plain_storage
from ..tensors.ledger import Kind
from ..tensors.resources import DeviceResources
from . import offloaded_operators
from .offloaded_base import OffloadedBase, can_be_offloaded, fills_its_storage
from .persistent import PersistentHandle
from .transfer_queue import TransferQueue

__all__ = ["OffloadedTensor", "can_be_offloaded", "fills_its_storage", "offloaded"]


class OffloadedTensor(OffloadedBase):
    """Answers the calls that bypass the dispatcher. ``offloaded_operators`` answers the others."""

    __slots__ = ()

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return offloaded_operators.run(operator, args, kwargs or {})

    @exclusive
    def on_host(self) -> Tensor:
        """Returns an ordinary tensor on its host buffer, or on the device if it has to stay."""
        self.queue.record_present(self.handle)
        tensor = None if self.queue.is_wanted(self.handle) else self.handle.on_host(self.geometry)
        return self.real_tensor() if tensor is None else tensor

    @exclusive
    def released(self) -> Tensor:
        """Returns an ordinary tensor on the device, where the values now stay for good."""
        self.handle.release()
        return self.handle.tensor(self.geometry)

    @property
    def data(self) -> Tensor:
        if self.queue.may_launch_kernels or self.handle.is_released:
            return self.real_tensor()
        return self._alias(self.handle)

    @data.setter
    @exclusive
    def data(self, value: Tensor) -> None:
        if value.device != self.device:
            raise RuntimeError(
                "An offloaded gradient or optimizer state cannot move to another device through "
                ".data. Assign to .grad or to the state's key, or move the whole model."
            )
        values = value.data
        values = values.real_tensor() if type(values) is OffloadedTensor else values
        values = values if has_plain_storage(values) else torch.empty_like(self).copy_(values)
        handle = self.queue.adopt_like(self.handle, values.untyped_storage())
        if handle.nbytes < SMALLEST_MOVED:
            handle.keep_on_device(True)
        self._become(handle, View.of(values))

    @exclusive
    def _alias(self, handle: PersistentHandle) -> "OffloadedTensor":
        return OffloadedTensor(handle, self.geometry)

    @exclusive
    def _addressable(self) -> Tensor:
        """Returns a tensor whose address stays true until the running layer or step ends.

        safetensors and transformers take every address of a ``state_dict``, to find tied tensors.
        So once those fill half of the free memory, and if no kernel needs it, the address is the
        host buffer's. The other half is for what comes before the next pass, such as sharding.
        """
        queue, handle = self.queue, self.handle
        has_room = handle.storage is not None or queue.has_room_to_address(handle.nbytes)
        is_real = queue.may_launch_kernels or (has_room and not handle.is_lent)
        tensor = self.real_tensor() if is_real else self.on_host()
        queue.addressed.append(tensor)
        if not (queue.may_launch_kernels or threading.current_thread() is threading.main_thread()):
            self._addressed = tensor  # a writer in the background outlasts the step
        return tensor

    def data_ptr(self) -> int:
        return self._addressable().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._addressable().untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        return self.real_tensor().numpy(force=force)

    def tolist(self) -> Any:
        return self.real_tensor(False).tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self.real_tensor().__dlpack__(**options)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._like_this(self.real_tensor(False)))

    def __format__(self, spec: str) -> str:
        return format(self._like_this(self.real_tensor(False)), spec)

    def as_subclass(self, cls: Any) -> Any:
        return self.real_tensor().requires_grad_(self.requires_grad).as_subclass(cls)

    def __copy__(self) -> Tensor:
        return self._like_this(self._alias(self.handle))

    def _like_this(self, other: Tensor) -> Tensor:
        vars(other).update(vars(self))
        return other.requires_grad_(self.requires_grad)

    @exclusive
    def __deepcopy__(self, memo: Any) -> Tensor:
        """Copies the whole storage once, as torch does, so that the copies of ties are tied."""
        real = self.real_tensor(False)
        if self.handle.is_released:
            return real.__deepcopy__(memo)
        if self.handle not in memo:
            storage = bytes_of(real.untyped_storage()).clone().untyped_storage()
            copy = memo[self.handle] = self.queue.adopt_like(self.handle, storage)
            copy.is_in_a_wrapper = self.handle.is_in_a_wrapper
        return self._like_this(self._alias(memo[self.handle]))

    @exclusive
    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._like_this(self.for_saving()).__reduce_ex__(protocol)

    def for_saving(self) -> Tensor:
        """Returns a tensor that loads on the device, unless what is offloaded could never fit."""
        tensor, queue = self.on_host(), self.queue
        if tensor.device != self.device:
            fits = self.handle.is_in_a_wrapper or queue.would_fit(queue.handles())
            subclasses.save_as_on(self.device if fits else tensor.device, tensor)
        return tensor


def offloaded(
    tensor: Tensor, kind: Kind, queue: TransferQueue, resources: DeviceResources
) -> OffloadedTensor:
    """Returns a tensor to use in this one's place. Its values can be evicted once this has died."""
    if type(tensor) is OffloadedTensor:
        return tensor
    handle = queue.adopt(resources, tensor.untyped_storage(), kind)
    return OffloadedTensor(handle, View.of(tensor))
