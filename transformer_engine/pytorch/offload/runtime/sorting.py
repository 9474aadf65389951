"""What kind of tensor has been saved: a weight, an activation worth moving, or neither."""

import math

import torch
from torch import Tensor, nn

from ..._torch import autograd_state, tensor_state
from ..params.known import KnownWeights, has_passing_cast, is_offloaded_weight
from ..platform.settings import SMALLEST_MOVED
from ..platform.views import ALIGNMENT, has_plain_storage
from ..tensors.roles import Role
from .names import Names

_WEIGHT = Role.WEIGHT  # looking up an enum's member is slow
_THINNEST_VIEW = 16  # a view with more gaps than this to each byte is not worth its whole span


class TensorClassifier:
    """Tells one layer's weights from its activations, for its recorder.

    It goes by the modules' labels and the known weights. It owns only the shapes of the layer's
    frozen parameters.
    """

    def __init__(
        self, where: torch.device, names: Names, weights: KnownWeights, drops_casts: bool
    ) -> None:
        """With ``drops_casts``, autocast's copies of weights are activations of the layer."""
        self._casts_from = names.site.first_node if drops_casts else math.inf
        self._where = where
        self._label_of = names.label_of
        self._weights = weights
        self._frozen_dtypes: dict[torch.Size, torch.dtype] = {}

    def record_parameter(self, parameter: Tensor) -> None:
        if not parameter.requires_grad and torch.is_autocast_enabled(self._where.type):
            self._frozen_dtypes[parameter.shape] = parameter.dtype

    def is_activation(self, tensor: Tensor | None) -> bool:
        """Whether it is large enough to matter, on our device, and not a weight."""
        return (
            tensor is not None
            and has_plain_storage(tensor)
            and tensor.device == self._where
            and tensor.untyped_storage().nbytes() >= SMALLEST_MOVED
            and not self.is_weight(tensor, tensor.untyped_storage())
        )

    def is_weight(self, tensor: Tensor, storage: torch.UntypedStorage) -> bool:
        """Whether it is a parameter, or a view or a cast of one."""
        label = self._label_of(storage)
        if label is not None and label.is_declared:
            return label.role is _WEIGHT
        base = tensor_state.view_base(tensor)
        if not base.is_leaf:
            if is_offloaded_weight(storage):  # as a checkpoint's backward hands it back
                return True
            # Autocast makes only 16-bit copies.
            parameter = autograd_state.parameter_cast_into(base) if base.itemsize == 2 else None
            return (
                parameter is not None
                and autograd_state.node_number(base.grad_fn) < self._casts_from
                and not has_passing_cast(parameter)
            )
        return (
            issubclass(type(base), nn.Parameter)
            or self._weights.has(storage)
            or (bool(self._frozen_dtypes) and self._looks_like_a_frozen_cast(base))
        )

    def _looks_like_a_frozen_cast(self, base: Tensor) -> bool:
        """Autocast's copy of a frozen weight has no link to it. A wrong guess is harmless."""
        dtype = self._frozen_dtypes.get(base.shape, base.dtype)
        return dtype != base.dtype and not base.requires_grad


def is_too_slight(nbytes: int, start: int, end: int) -> bool:
    """Whether a view of so many bytes, spread over this range, should stay where it is."""
    return nbytes < SMALLEST_MOVED or nbytes * _THINNEST_VIEW < end - start


def span_to_move(storage: torch.UntypedStorage, start: int, end: int) -> tuple[int, int]:
    """The whole storage, unless the range is well under half of it."""
    if 2 * (end - start) >= storage.nbytes():
        return 0, storage.nbytes()
    return start // ALIGNMENT * ALIGNMENT, end
