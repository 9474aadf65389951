"""Provides functions on lists of tensors, in the calling convention that Megatron has from Apex.

Each takes a chunk size, which changes nothing here, and ``noop_flag``, an integer tensor of one
element. Those that scale or take norms set it to 1 if they meet infinity or NaN.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import private
from ..kernels.adam import adam
from ..kernels.types import AdamSettings
from ..tensor.shards import local_part

_Lists = Sequence[Sequence[Tensor]]


class MultiTensorApply:
    """Calls a multi-tensor function on the local shards of its tensors that are not empty."""

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(
        self, op: Callable[..., Any], noop_flag_buffer: Tensor, tensor_lists: _Lists, *args: Any
    ) -> Any:
        """Returns what ``op`` does, or None if no tensor is left."""
        if len(lengths := {len(tensors) for tensors in tensor_lists}) > 1:
            raise RuntimeError(f"The lists of tensors must be equally long: got {sorted(lengths)}.")
        places = zip(*(map(local_part, tensors) for tensors in tensor_lists))
        lists = [list(tensors) for tensors in zip(*(each for each in places if each[0].numel()))]
        return op(self.chunk_size, noop_flag_buffer, lists, *args) if lists else None


multi_tensor_applier = MultiTensorApply(65536)


@torch.no_grad()
def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """Returns the norm of the first list's tensors together, of shape ``[1]``, and that of each.

    Both are in float32, and the second is empty unless ``per_tensor``.
    """
    norms = torch.stack(private.norm_of_each(list(tensor_lists[0]), 2, dtype=torch.float32))
    total = torch.linalg.vector_norm(norms, dim=0, keepdim=True)
    _flag_if_not_finite(noop_flag, total)
    return total, norms if per_tensor else norms.new_empty(0)


def multi_tensor_unscale_l2norm(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: _Lists,
    inv_scale: Tensor,
    per_tensor: bool | None = False,
) -> tuple[Tensor, Tensor]:
    """Returns what :func:`multi_tensor_l2norm` would, if the tensors were times ``inv_scale``."""
    total, norms = multi_tensor_l2norm(chunk_size, noop_flag, tensor_lists, per_tensor)
    factor = inv_scale.abs().reshape(())
    return total * factor, norms * factor


@torch.no_grad()
def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, scale: float | Tensor
) -> None:
    """Writes each tensor of the first list, times ``scale``, to its place in the second.

    The two may be the same, or differ in dtype. The product is rounded once, from float32.
    """
    sources, targets = map(list, tensor_lists)
    largest = private.norm_of_each(sources, math.inf, dtype=torch.float32)
    _flag_if_not_finite(noop_flag, torch.stack(largest))
    is_copy = not isinstance(scale, Tensor) and scale == 1
    pairs = [(s if s.shape == t.shape else s.reshape(t.shape), t) for s, t in zip(sources, targets)]
    if is_copy or all(target.dtype == torch.float32 for target in targets):
        if apart := [(source, target) for source, target in pairs if source is not target]:
            private.copy_each([target for _, target in apart], [source for source, _ in apart])
        if not is_copy:
            private.multiply_each(targets, scale.reshape(()) if torch.is_tensor(scale) else scale)
        return
    factor = scale if isinstance(scale, Tensor) else largest[0].new_full((), scale)
    for source, target in pairs:  # a factor with dimensions makes the product float32
        torch.mul(source, factor.reshape([1] * source.dim()), out=target)


def multi_tensor_scale_tensor(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, scale: Tensor
) -> None:
    """Does what :func:`multi_tensor_scale` does, with a scale that stays on the device."""
    multi_tensor_scale(chunk_size, noop_flag, tensor_lists, scale)


def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: _Lists,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """Takes one step of Adam, or of AdamW if ``mode`` is 1.

    The lists are the gradients, the weights, the two moments, and optionally the master weights in
    float32 or their remainders in int16.
    """
    gradients, weights, *state = tensor_lists
    count = step if bias_correction else math.inf
    settings = AdamSettings(lr, beta1, beta2, epsilon, weight_decay, bool(mode), count)
    adam(list(zip(weights, gradients, *state)), settings)


def _flag_if_not_finite(flag: Tensor, values: Tensor) -> None:
    flag.masked_fill_(~values.isfinite().all().to(flag.device), 1)
