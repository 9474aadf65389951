"""Starts and ends the streaming of one weight, whatever its kind.

An ordinary Parameter becomes a ``StreamedParameter``. A quantised one that wraps other tensors
stays as it is, and the large ones among those become stand-ins.
"""

import torch
from torch import nn

from ..platform.views import has_plain_storage
from ..tensors.ledger import Kind
from . import guard, streamed
from .belongings import parts_of
from .casts import Casts
from .lasting import LastingHandle
from .stand_in import StandIn, fills_its_storage, stand_in_for
from .traffic import Traffic


def handles_of(parameter: nn.Parameter, where: torch.device) -> list[LastingHandle]:
    if (handle := streamed.handle_of(parameter)) is not None:
        return [handle]
    return [each.handle for each in parts_of(parameter, where).values() if type(each) is StandIn]


def start(parameter: nn.Parameter, traffic: Traffic, casts: Casts) -> None:
    """It is on the device, and leaves at the next sweep. It may be streaming already."""
    where = traffic.resources.device.where
    if streamed.handle_of(parameter) is not None or parameter.device != where:
        return
    guard.lift_plain_guard(parameter)
    if has_plain_storage(parameter):
        if not parameter.untyped_storage().resizable():  # a file's memory cannot be given back
            parameter.data = parameter.detach().clone()
        if fills_its_storage(parameter):
            streamed.StreamedParameter(parameter, traffic, casts)
    for name, part in parts_of(parameter, where).items():
        if type(part) is not StandIn:
            setattr(parameter, name, stand_in_for(part, Kind.STREAMED_WEIGHT, traffic))


def end(parameter: nn.Parameter, where: torch.device) -> None:
    """It comes to the device for good, if it was streaming."""
    if (handle := streamed.handle_of(parameter)) is not None:
        handle.settle()
    for name, part in parts_of(parameter, where).items():
        if type(part) is StandIn:
            setattr(parameter, name, part.settled())


def end_on_the_host(parameter: nn.Parameter) -> None:
    """An ordinary one takes over its home, which spares the host a second copy."""
    handle = streamed.handle_of(parameter)
    if handle is not None and guard.own_class(parameter) is nn.Parameter:
        handle.rebind(handle.stand_in().on_host(), False)
