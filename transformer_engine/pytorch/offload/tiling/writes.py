"""Hears of writes to the tensors that tiles have yet to read, or will read again in backward.

Note [Writes around tiles]
Tiles read their sources later than the model asked, and once more in backward. A write in between
must change neither result. But autograd would have shown backward that write, in each tensor that
it saved, unless a version was counted. So a storage is *exposed* just before anything may write it:
an operator that does, or a call that gives its address away. Whoever listens to it then takes a
copy. A write that nobody hears of is found by a checksum, and raises.
"""

import weakref
from typing import Any, Protocol

import torch
from torch import Tensor

from ..._torch import dispatch, private
from ..._torch.addresses import is_our_call
from ..._torch.compiler import never_compiled
from ..._torch.transforms import unobserved
from ..platform.device import Device
from ..platform.views import View, copy_of, has_plain_storage, is_wrapper_type
from ..recompute.operators import operator_for

_LISTENERS = "_te_listeners"  # the attribute of a storage that lists them


class Exposure:
    """Describes one moment just before ``tensor`` may be written, or is given new ``.data``."""

    def __init__(self, tensor: Tensor, new_data: Tensor | None = None) -> None:
        self.tensor, self.storage, self.new_data = tensor, tensor.untyped_storage(), new_data
        self._copies: dict[View, Tensor] = {}

    def copy(self, view: View, device: Device) -> Tensor:
        """Returns a copy of this view of the storage, which all the listeners share."""
        if view not in self._copies:
            self._copies[view] = copy = copy_of(view.on(self.storage), view)
            if copy.device == device.where:  # the tiles may run on another stream
                device.record_filled(device.stream())
                device.lend(copy.untyped_storage())
        return self._copies[view]


class ExposureListener(Protocol):
    def before_exposure(self, exposure: Exposure) -> None: ...


def listen(storage: torch.UntypedStorage, listener: ExposureListener) -> None:
    """Tells ``listener`` of each exposure, for as long as it lives."""
    alive = [ref for ref in vars(storage).get(_LISTENERS, ()) if ref() is not None]
    vars(storage)[_LISTENERS] = [*alive, weakref.ref(listener)]


@unobserved
def expose(tensor: Tensor, new_data: Tensor | None = None) -> None:
    with private.no_torch_function_at_all(), torch.no_grad():
        if has_plain_storage(tensor) and _LISTENERS in vars(tensor.untyped_storage()):
            exposure = Exposure(tensor, new_data)
            for ref in vars(exposure.storage)[_LISTENERS]:
                if (listener := ref()) is not None:
                    listener.before_exposure(exposure)


class WriteWatch(dispatch.OperatorMode):
    """Exposes, as a dispatch mode, what operators write. A ``Scope`` has one while it is open.

    It also exposes what the program takes the address of, and what it detaches, since ``.data``
    and ``numpy()`` begin with that.
    """

    @never_compiled
    def __torch_dispatch__(
        self, overload: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        operator, kwargs = operator_for(overload), kwargs or {}
        if types and operator.call is not overload and any(map(is_wrapper_type, types)):
            return NotImplemented  # the subclass runs, and we see what it does with plain tensors
        if operator.writes:
            for tensor in operator.written_by(args, kwargs):
                expose(tensor)
        elif operator.name == "detach" and not is_our_call():
            expose(args[0])
        return operator.call(*args, **kwargs)

    def before_address_is_taken(self, tensor: Tensor) -> None:
        expose(tensor)
