"""Sets what has to leave the device against the host's RAM and disk, before any of it moves."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from ....common import mappings, system
from ....common.sizes import format_bytes
from ..._torch import private
from ..platform.notices import JobTooLargeError
from ..platform.views import has_plain_storage, inner_tensors
from ..tensors.resources import DeviceResources
from .offloaded_param import own_class, param_of
from .weights import checkpoint_places, handles_of, nbytes_of


class HostWeights:
    """Counts the RAM that some weights take now, and give up when they move to the device.

    A weight that is mapped from a file takes none: the system counts its pages as free already.
    """

    def __init__(self, weights: Iterable[Tensor]) -> None:
        with private.no_torch_function():
            storages = {id(each): each for weight in weights for each in _cpu_storages(weight)}
        own = [each for each in storages.values() if each.resizable() and not each.is_shared()]
        others = [each for each in storages.values() if not each.resizable()]  # as torch.load's
        found = mappings.at([each.data_ptr() for each in others])
        own += [each for each, mapping in zip(others, found) if mapping and mapping.is_own_ram]
        self._sizes = [(weakref.ref(each), each.nbytes()) for each in own]
        self.nbytes = sum(nbytes for _, nbytes in self._sizes)

    def freed_bytes(self) -> int:
        """Returns what they have really given up, since the user may hold a ``state_dict``."""
        return sum(nbytes for storage, nbytes in self._sizes if storage() is None)


def _cpu_storages(tensor: Tensor) -> list[torch.UntypedStorage]:
    if has_plain_storage(tensor):
        return [tensor.untyped_storage()] if tensor.is_cpu and not param_of(tensor) else []
    return [each for part in (inner_tensors(tensor) or {}).values() for each in _cpu_storages(part)]


def _least_bytes(weight: Tensor) -> int:
    """Returns the least that it may take once moved, since bitsandbytes quantises on the way."""
    with private.no_torch_function():
        moves_itself = own_class(weight).to is not Tensor.to  # type: ignore[attr-defined]
        may_shrink = moves_itself and weight.is_cpu and weight.is_floating_point()
        return weight.numel() // 2 if may_shrink else nbytes_of(weight)


def ram_for(resources: DeviceResources, weights: Sequence[Tensor]) -> int:
    """Returns the RAM that offloading may have, once these weights have given up their own."""
    stores = resources.stores
    gains = stores.pinned is not None and stores.uses_ram and stores.pinned.follows_the_host
    return stores.ram_bytes + (HostWeights(weights).nbytes if gains else 0)


def check(
    resources: DeviceResources,
    weights: Sequence[Tensor],
    other_bytes: float = 0,
    unsure_bytes: Callable[[], int] = int,
    limit: float = math.inf,
) -> None:
    """Raises unless RAM and the disk can hold these weights and ``other_bytes`` besides.

    It errs towards passing. Other ranks may have written their part already, so it takes the disk's
    room for this rank's alone. It asks for ``unsure_bytes``, which is slow, only if they matter.
    """
    if not (nbytes := sum(map(_least_bytes, weights)) + other_bytes):
        return
    stores, in_ram = resources.stores, ram_for(resources, weights)
    if nbytes <= in_ram:
        return
    frozen = [weight for weight in weights if not weight.requires_grad]  # need no second copy
    nbytes -= sum(weight.nbytes for weight, *_ in checkpoint_places(frozen, resources))
    nbytes -= sum(h.nbytes for weight in frozen for h in handles_of(weight) if h.origin)
    on_disk = stores.disk_space(resources.directory).room()
    if system.is_in_memory(resources.directory):  # it gets the RAM that is not pinned
        ours = stores.pinned_bytes + stores.disk_bytes() + HostWeights(weights).nbytes
        on_disk = min(on_disk, max(0, system.available_bytes() + ours - in_ram))
    if nbytes > in_ram + on_disk and (nbytes := nbytes - unsure_bytes()) > in_ram + on_disk:
        fixes = _fixes(resources, weights, other_bytes, limit)
        raise _too_large(resources, nbytes, in_ram, on_disk, fixes)


def _too_large(
    resources: DeviceResources, nbytes: float, in_ram: int, on_disk: int, fixes: Iterable[str]
) -> JobTooLargeError:
    free = f"{format_bytes(system.available_bytes())} is free"
    if (ranks := system.ranks_on_host()) > 1:
        free += f" for each of {ranks} ranks (LOCAL_WORLD_SIZE gives their number)"
    if resources.stores.uses_ram:
        ram = f"{format_bytes(in_ram)} in RAM, of which {free}"
    else:
        ram = f"none in RAM, which is the device's own memory and of which {free}"
    return JobTooLargeError(
        f"This job does not fit on this machine. At least {format_bytes(nbytes)} is to leave the "
        f"device. There is room for {ram}, and for {format_bytes(on_disk)} on the disk of "
        f"{resources.directory}. The model is as it was. To make the job fit:"
        + "".join(f"\n  - {fix}" for fix in fixes)
    )


def _fixes(
    resources: DeviceResources, weights: Sequence[Tensor], others: float, limit: float
) -> Iterator[str]:
    """Yields what could help. The ``others`` are the bytes of gradients, state and activations."""
    settings = resources.settings
    yield "free some RAM or disk, or give an offload_dir on a larger disk"
    if resources.stores.uses_ram and settings.host_budget not in (None, system.AUTO_HOST_BUDGET):
        yield "raise host_budget"
    if settings.offload_weights:
        yield "give memory_budget='auto' and no offload_weights, if the device has room for more"
    elif limit < resources.device.capacity():
        yield "raise memory_budget"
    with private.no_torch_function():
        total = sum(map(nbytes_of, weights))
        wide = sum(nbytes_of(each) for each in weights if _least_bytes(each) > each.numel())
        trained = sum(nbytes_of(each) for each in weights if each.requires_grad)
    if 2 * wide > total:
        yield "load the weights in fewer bits"
    if 2 * trained > total:
        yield "train adapters, as LoRA does"
    if others:
        yield "use fewer tokens in a batch"
