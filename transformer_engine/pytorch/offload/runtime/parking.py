"""Offloads the tensors that a backward leaves behind for delayed weight gradients.

Those are each linear map's input and its output's gradient. Left on the device, they would add up
to more than offloading had freed. To *park* one is to start its copy at once, and to evict it when
the next node parks its own. It comes back when it is loaded.
"""

import weakref
from collections.abc import Sequence

from torch import Tensor

from ..._torch import tensor_state
from ..plan.records import Action
from ..platform.settings import SMALLEST_MOVED
from ..platform.views import View, has_plain_storage
from ..tensors.handle import OffloadedCopy
from ..tensors.packed import Packed, PackedActivation
from ..tensors.resources import DeviceResources
from .hooks import open_recorder
from .passes import tidy
from .recorder import LayerRecorder

_leaving: weakref.WeakKeyDictionary[DeviceResources, weakref.WeakSet[OffloadedCopy]]
_leaving = weakref.WeakKeyDictionary()


class Parking:
    """Parks the tensors of one layer's backward. It holds only records, and so no memory."""

    def __init__(self, recorder: LayerRecorder) -> None:
        self._resources, self._log = recorder.pass_.resources, recorder.pass_.log
        self._layer = recorder.layer

    @classmethod
    def of_open_layer(cls, x: Tensor) -> "Parking | None":
        """Returns one for the layer whose forward is running, if that is being offloaded."""
        recorder = open_recorder(x)
        return None if recorder is None else cls(recorder)

    def park(self, tensors: Sequence[Tensor]) -> list[Packed | None]:
        """Returns what to load each tensor from, or None for one that is to stay."""
        if not self._is_wanted():
            return [None] * len(tensors)
        leaving = _leaving.setdefault(self._resources, weakref.WeakSet())
        while leaving:
            leaving.pop().evict()
        tidy(self._resources, self._layer)
        return [self._start(tensor, leaving) for tensor in tensors]

    def _is_wanted(self) -> bool:
        """Returns whether the policy has freed anything: of this layer, or for a budget, of any."""
        log = self._log
        if not (log.is_audited and self._resources.settings.offload_activations):
            return False  # a manual controller's log is never audited for good
        layers = [self._layer] if log.budget_bytes is None else log.layers
        return any(saved.action is not Action.KEEP for each in layers for saved in each.storages)

    def _start(self, tensor: Tensor, leaving: weakref.WeakSet[OffloadedCopy]) -> Packed | None:
        device = self._resources.device
        is_ours = has_plain_storage(tensor) and tensor.device == device.where
        if not is_ours or tensor.nbytes < SMALLEST_MOVED:
            return None
        span = View.of(tensor).aligned_range()
        handle = OffloadedCopy(self._resources, tensor.untyped_storage(), span, device.stream())
        handle.offload()  # before it has an alias, so that it does not wait for autograd to let go
        leaving.add(handle)
        return PackedActivation(handle, tensor, tensor_state.version(tensor))
