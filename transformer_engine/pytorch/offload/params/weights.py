"""Starts and ends the streaming of one weight, whatever its kind.

An ordinary Parameter becomes a ``OffloadedParam``. A quantised one that wraps other tensors
stays as it is, and the large ones among those become stand-ins.
"""

import torch
from torch import nn

from ..platform.views import has_plain_storage
from ..tensors.ledger import Kind
from . import guard, offloaded_param
from .casts import Casts
from .offloadable import parts_of
from .offloaded_tensor import OffloadedTensor, fills_its_storage, offloaded_tensor_for
from .persistent import PersistentHandle
from .transfer_queue import TransferQueue


def handles_of(parameter: nn.Parameter, where: torch.device) -> list[PersistentHandle]:
    if (handle := offloaded_param.handle_of(parameter)) is not None:
        return [handle]
    return [
        each.handle for each in parts_of(parameter, where).values() if type(each) is OffloadedTensor
    ]


def start(parameter: nn.Parameter, queue: TransferQueue, casts: Casts) -> None:
    """It is on the device, and leaves at the next sweep. It may be streaming already."""
    where = queue.resources.device.where
    if offloaded_param.handle_of(parameter) is not None or parameter.device != where:
        return
    guard.lift_plain_guard(parameter)
    if has_plain_storage(parameter):
        if not parameter.untyped_storage().resizable():  # a file's memory cannot be given back
            parameter.data = parameter.detach().clone()
        if fills_its_storage(parameter):
            offloaded_param.OffloadedParam(parameter, queue, casts)
    for name, part in parts_of(parameter, where).items():
        if type(part) is not OffloadedTensor:
            setattr(parameter, name, offloaded_tensor_for(part, Kind.STREAMED_WEIGHT, queue))


def end(parameter: nn.Parameter, where: torch.device) -> None:
    """It comes to the device for good, if it was streaming."""
    if (handle := offloaded_param.handle_of(parameter)) is not None:
        handle.settle()
    for name, part in parts_of(parameter, where).items():
        if type(part) is OffloadedTensor:
            setattr(parameter, name, part.settled())


def end_on_the_host(parameter: nn.Parameter) -> None:
    """An ordinary one takes over its home, which spares the host a second copy."""
    handle = offloaded_param.handle_of(parameter)
    if handle is not None and guard.own_class(parameter) is nn.Parameter:
        handle.rebind(handle.offloaded_tensor().on_host(), False)
