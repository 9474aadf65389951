"""Holds the tensors that a backward leaves behind for delayed weight gradients.

Those are each linear map's input and its output's gradient. Left alone, they would add up to more
than offloading had freed. To *park* one is to count it as saved while a budget has room for it, and
otherwise to offload it at once. It comes back when it is loaded.
"""

from torch import Tensor

from ..._torch import tensor_state
from ..plan.records import Action
from ..platform.settings import SMALLEST_MOVED
from ..platform.views import View, has_plain_storage
from ..tensors.handle import OffloadedCopy
from ..tensors.packed import Packed, PackedActivation
from .hooks import open_recorder
from .passes import tidy
from .recorder import LayerRecorder


class Parking:
    """Parks the tensors of one layer's backward. It holds only records, and so no memory."""

    def __init__(self, recorder: LayerRecorder) -> None:
        self._resources, self._log = recorder.pass_.resources, recorder.pass_.log
        self._layer = recorder.layer

    @classmethod
    def of_open_layer(cls, x: Tensor) -> "Parking | None":
        """Returns one for the layer whose forward is running, if its activations may leave."""
        recorder = open_recorder(x)
        if recorder is None or not recorder.pass_.resources.settings.offload_activations:
            return None
        return cls(recorder)

    def park(self, tensor: Tensor) -> Packed | None:
        """Returns what to load the tensor from, or None if the caller is to keep it."""
        device = self._resources.device
        is_ours = has_plain_storage(tensor) and tensor.device == device.where
        # The log of a pass under manual control, where nothing moves unasked, is never final.
        if not (is_ours and self._log.is_audited) or tensor.nbytes < SMALLEST_MOVED:
            return None
        span = View.of(tensor).aligned_range()
        handle = OffloadedCopy(self._resources, tensor.untyped_storage(), span, device.stream())
        if self._may_stay(handle.nbytes):
            handle.count()
            return PackedActivation(handle, tensor, tensor_state.version(tensor))
        handle.offload()  # before it has an alias, so that it does not wait for autograd to let go
        packed = PackedActivation(handle, tensor, tensor_state.version(tensor))
        handle.evict()
        tidy(self._resources, self._layer)
        return packed

    def _may_stay(self, nbytes: int) -> bool:
        """Returns whether the budget has room beside all that backward has yet to bring back.

        With no budget, it returns whether the layer's own tensors stayed.
        """
        log = self._log
        if log.budget_bytes is None:
            return all(saved.action is Action.KEEP for saved in self._layer.storages)
        to_come = sum(saved.nbytes for saved in log.storages() if saved.is_absent)
        return self._resources.ledger.resident + to_come + nbytes <= log.budget_bytes
