"""Takes what ``torch.load`` puts on a device, or in RAM, that has no room for the whole file.

On several ranks, trainers load the optimizer's state straight onto the device, and on one into RAM.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ....common import mappings
from ..._torch import loading
from ..platform.settings import SMALLEST_MOVED
from ..platform.threads import exclusive
from ..platform.views import View
from ..stores.host_copies import SLIGHT_BYTES
from ..tensors.ledger import Kind
from ..tensors.resources import DeviceResources
from .offloaded_tensor import OffloadedTensor
from .persistent import PersistentHandle
from .transfer_queue import TransferQueue

_COPIES = 2  # of a file that must fit, since loading it into an optimizer may copy it


def taker(queue: TransferQueue, resources: DeviceResources, nbytes: int) -> loading.Take | None:
    """Returns what takes the storages of a file of this size, unless they may all stay."""
    if not queue.device.is_accelerator:
        return None
    is_too_large = _COPIES * nbytes > queue.available()
    return functools.partial(_take, queue, resources, is_too_large, nbytes > SLIGHT_BYTES)


@exclusive
def _take(
    queue: TransferQueue,
    resources: DeviceResources,
    from_the_device: bool,
    from_ram: bool,
    storage: torch.UntypedStorage,
) -> loading.Taken | None:
    if storage.nbytes() < SMALLEST_MOVED:
        return None
    if storage.device == queue.device.where and from_the_device:
        queue.evict_unused()
        return _Loaded(queue.adopt(resources, storage, Kind.STREAMED_STATE))
    if storage.device.type == "cpu" and from_ram and _is_in_ram(storage):
        return _OnTheHost(resources.within_the_host_budget(storage))
    return None


def _is_in_ram(storage: torch.UntypedStorage) -> bool:
    return any(each and each.is_own_ram for each in mappings.at([storage.data_ptr()]))


class _OnTheHost:
    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage

    def view(self, dtype: torch.dtype, offset: int, size: Any, stride: Any) -> None:
        return None  # so torch makes an ordinary one

    def storage(self) -> torch.UntypedStorage:
        return self._storage


class _Loaded:
    def __init__(self, handle: PersistentHandle) -> None:
        self._handle = handle

    @exclusive
    def view(self, dtype: torch.dtype, offset: int, size: Any, stride: Any) -> Tensor | None:
        view = View(dtype, torch.Size(size), tuple(stride), offset, False, False)
        is_sound = all(view.shape) and min((offset, *stride)) >= 0
        is_inside = is_sound and view.byte_range()[1] <= self._handle.nbytes
        return OffloadedTensor(self._handle, view) if is_inside else None

    @exclusive
    def storage(self) -> torch.UntypedStorage:
        self._handle.release()
        assert self._handle.storage is not None
        return self._handle.storage
