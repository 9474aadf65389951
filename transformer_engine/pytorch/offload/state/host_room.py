"""Sets what has to leave the device against the host's RAM and disk, before any of it moves."""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from ....common import system
from ....common.sizes import format_bytes
from ..._torch import private
from ..platform.notices import JobTooLargeError
from ..platform.views import has_plain_storage, inner_tensors
from ..stores.tiers import Tiers


class HostWeights:
    """The RAM that some weights take now, and give up when they move to the device.

    A weight that is mapped from a file takes none: the system counts its pages as free already.
    """

    def __init__(self, weights: Iterable[Tensor]) -> None:
        with private.no_torch_function():
            storages = {id(each): each for weight in weights for each in _storages_in_ram(weight)}
        self._sizes = [(weakref.ref(each), each.nbytes()) for each in storages.values()]
        self.nbytes = sum(nbytes for _, nbytes in self._sizes)

    def freed_bytes(self) -> int:
        """What they have really given up, since the user may hold a ``state_dict`` of them."""
        return sum(nbytes for storage, nbytes in self._sizes if storage() is None)


def _storages_in_ram(tensor: Tensor) -> list[torch.UntypedStorage]:
    if not has_plain_storage(tensor):
        parts = (inner_tensors(tensor) or {}).values()
        return [storage for part in parts for storage in _storages_in_ram(part)]
    storage = tensor.untyped_storage()
    return [storage] if tensor.is_cpu and storage.resizable() and not storage.is_shared() else []


def room_in_ram(stores: Tiers, leaving_the_host: int) -> int:
    """The bytes that can be pinned for weights, gradients and state, once so many have left RAM."""
    if stores.pinned is None or not stores.uses_ram:
        return 0
    freed = leaving_the_host if stores.pinned.follows_the_host else 0
    return int(stores.homes.host_bytes + stores.host_room + freed)


def too_large(stores: Tiers, nbytes: float, in_ram: int, on_disk: int) -> JobTooLargeError:
    """Returns the error for a job that has to offload ``nbytes``, with the room in each place."""
    free = format_bytes(system.available_bytes())
    ram = f"{format_bytes(in_ram)} in RAM, of which {free} is free,"
    fixes = "free some of either, give an offload_dir on a larger disk"
    if stores.uses_ram:
        fixes += ", raise host_budget, as to '80%'"
    else:
        ram = f"none in RAM, which is the device's own memory and has {free} free,"
    return JobTooLargeError(
        f"This job does not fit on this machine. At least {format_bytes(nbytes)} must leave the "
        f"device. There is room for {ram} and for {format_bytes(on_disk)} on the disk of "
        f"{stores.disk_space.directory}. The model is as it was. To make the job fit, {fixes}, or "
        "make it smaller: weights in fewer bits, adapters, or fewer tokens in a batch."
    )
