"""Defines the arguments that the Triton kernels and their twins share."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor


class Quantize(NamedTuple):
    """Asks a kernel for an FP8 result: ``value * scale``, saturated and rounded to ``dtype``.

    The value is first rounded to the dtype of the kernel's input, so a fused cast gives the same
    bits as a separate one.
    """

    dtype: torch.dtype
    scale: Tensor
    amax: Tensor | None = None  # raised in place to the largest magnitude seen, or to NaN


class Fitted(NamedTuple):
    """Holds a matrix in FP8, and the scale chosen for it. Its value is ``data * scale_inv``."""

    data: Tensor
    scale_inv: Tensor
    scale: Tensor
    transposed: Tensor | None


class Activation(NamedTuple):
    """Names an activation.

    A gated one applies the function to the first half and multiplies by the second.
    """

    function: Literal["gelu", "qgelu", "relu", "srelu", "silu"]
    gated: bool


class Norm(NamedTuple):
    """Describes a LayerNorm, or an RMSNorm, which does not subtract the mean."""

    rms: bool
    eps: float
    zero_centered_gamma: bool


class AdamSettings(NamedTuple):
    """Holds the numbers of one step of Adam. Those that are tensors stay on the device."""

    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decouples: bool  # the decay from the gradient, as AdamW does
    step: float | Tensor  # counted from 1. Infinity leaves the bias uncorrected.
    grad_scale: Tensor | None = None  # which the gradients are divided by
    found_inf: Tensor | None = None  # nothing changes if it is 1
