"""Starts and ends the offloading of one weight, whatever its kind.

An ordinary Parameter is put under a guard. A quantised one that wraps other tensors stays as it is,
and the large ones among those are replaced with offloaded tensors.
"""

from torch import Tensor, nn

from ..._torch import private
from ..platform.settings import SMALLEST_MOVED
from ..platform.views import has_plain_storage, inner_tensors
from ..tensors.ledger import Kind
from ..tensors.resources import DeviceResources
from . import guard
from .offloaded_param import handle_of, own_class, param_of
from .offloaded_tensor import OffloadedTensor, can_be_offloaded, fills_its_storage, offloaded
from .persistent import PersistentHandle
from .transfer_queue import TransferQueue


def large_parts(weight: Tensor) -> dict[str, Tensor]:
    """Returns the tensors inside a quantised weight that are worth moving, by attribute name."""
    with private.no_torch_function():
        parts = (inner_tensors(weight) or {}).items()
        return {name: part for name, part in parts if part.nbytes >= SMALLEST_MOVED}


def nbytes_of(weight: Tensor) -> int:
    """Returns the bytes that offloading it would free."""
    with private.no_torch_function():
        return sum(part.nbytes for part in large_parts(weight).values()) or weight.nbytes


def handles_of(weight: Tensor) -> list[PersistentHandle]:
    found = map(handle_of, [weight] if handle_of(weight) else large_parts(weight).values())
    return [handle for handle in found if handle is not None]


def start(weight: Tensor, queue: TransferQueue, resources: DeviceResources, stays: bool) -> None:
    """Takes over a weight that is on the device, or that it has taken over before."""
    where = queue.device.where
    for handle in handles_of(weight):
        if handle.kind is Kind.WEIGHT:  # a pass's plan has it
            handle.release()
    if param_of(weight) is None and weight.device == where and has_plain_storage(weight):
        if not weight.untyped_storage().resizable():  # a file's memory cannot be given back
            weight.data = weight.detach().clone()
        if fills_its_storage(weight):
            handle = queue.adopt(resources, weight.untyped_storage(), Kind.STREAMED_WEIGHT)
            guard.put_under_guard(weight, handle)
    for name, part in large_parts(weight).items():
        if can_be_offloaded(part, where):
            setattr(weight, name, offloaded(part, Kind.STREAMED_WEIGHT, queue, resources))
            getattr(weight, name).handle.is_in_a_wrapper = True
    for handle in handles_of(weight):
        handle.keep_on_device(stays)
        queue.record_present(handle)


def end(weight: Tensor) -> None:
    """Makes it an ordinary tensor on the device, if it was offloaded."""
    if (param := param_of(weight)) is not None:
        param.handle.release()
    for name, part in large_parts(weight).items():
        if type(part) is OffloadedTensor:
            setattr(weight, name, part.released())


def end_on_the_host(weight: Tensor) -> None:
    """Has an ordinary Parameter take over its host buffer, which spares the host a second copy."""
    if (param := param_of(weight)) is not None and own_class(weight) is nn.Parameter:
        param.rebind(param.as_offloaded_tensor().on_host(), False)
