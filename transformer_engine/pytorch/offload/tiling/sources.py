"""The real tensors that a lazy one comes from, and the proof that they have not changed."""

import torch
from torch import Tensor

from ..._torch import private, resizing, tensor_state
from ..._torch.transforms import unobserved
from ..platform.device import Device
from ..platform.views import is_emptied
from ..recompute.checksums import Expected, checksum_under


class Source:
    """A real tensor, which the lazy tensors that need it keep alive and the graph does not.

    An optimizer may write a weight with no version counted, so a weight has a checksum too.
    """

    def __init__(self, tensor: Tensor, is_weight: bool, device: Device) -> None:
        self.tensor = tensor
        self.version = tensor_state.version(tensor)
        self.expected: Expected | None = None
        if tensor.device != device.where or not tensor.numel():
            return
        device.record_use(tensor, device.stream())  # it may be another stream's, and is read later
        if is_weight and tensor_state.view_base(tensor).grad_fn is None:
            self.expected = Expected(checksum_under(tensor), device.stream())
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                resizing.watch(tensor.untyped_storage(), self)

    @unobserved
    def keep_a_copy(self) -> None:
        """Copies the tensor before it is written or freed. Gradients reach the original."""
        with private.no_torch_function(), torch.enable_grad():
            if not self.has_changed:
                copy = self.tensor.clone()
                self.tensor, self.version, self.expected = copy, tensor_state.version(copy), None

    before_resizing = keep_a_copy  # FSDP empties a module's weights as soon as it has returned

    @property
    def has_changed(self) -> bool:
        """Returns whether autograd has counted a write to the tensor, or it was emptied."""
        return tensor_state.version(self.tensor) != self.version or is_emptied(self.tensor)

    def has_other_values(self, device: Device) -> bool:
        """Returns whether the weight's checksum has changed. This waits for the device."""
        if self.expected is None:
            return False
        device.hand_over(self.expected.values, self.expected.stream)
        is_here = self.tensor.device == device.where
        return not (is_here and torch.equal(checksum_under(self.tensor), self.expected.values))
