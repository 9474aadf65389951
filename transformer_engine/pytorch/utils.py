"""Provides small helpers that upstream's users import."""

import functools
import math

import torch
from torch import Tensor

from .common_types import InitMethod

__all__ = [
    "attention_mask_func",
    "check_dim_for_fp8_exec",
    "get_cudnn_version",
    "get_default_init_method",
    "get_device_compute_capability",
    "init_method_constant",
    "init_method_normal",
    "is_bf16_available",
    "scaled_init_method_normal",
]


def init_method_normal(sigma: float) -> InitMethod:
    """Returns an initialiser that draws from a normal distribution of deviation ``sigma``."""
    return functools.partial(_initialise, "normal_", mean=0.0, std=sigma)


def scaled_init_method_normal(sigma: float, num_layers: int) -> InitMethod:
    """Returns :func:`init_method_normal`, narrowed for a layer that feeds the residual stream."""
    return init_method_normal(sigma / math.sqrt(2 * num_layers))


def init_method_constant(val: float) -> InitMethod:
    """Returns an initialiser that fills a tensor with ``val``."""
    return functools.partial(_initialise, "constant_", val=val)


def get_default_init_method() -> InitMethod:
    """Returns the initialiser that weights get when no ``init_method`` is given."""
    return init_method_normal(0.023)


def _initialise(name: str, tensor: Tensor, **options: float) -> Tensor:
    """Calls the function ``name`` of ``torch.nn.init``.

    It is looked up at each call, because transformers replaces those while it builds and loads.
    """
    return getattr(torch.nn.init, name)(tensor, **options)


def attention_mask_func(attention_scores: Tensor, attention_mask: Tensor) -> Tensor:
    """Overwrites the scores where the mask is True with a large negative number."""
    return attention_scores.masked_fill_(attention_mask, -10000.0)


def check_dim_for_fp8_exec(tensor: Tensor) -> bool:
    """Returns whether upstream's FP8 GEMM takes this matrix. The modules here take any shape."""
    return tensor.dim() == 2 and not (tensor.size(0) % 8 or tensor.size(1) % 16)


def get_device_compute_capability() -> tuple[int, int]:
    """Returns the current GPU's compute capability, such as ``(9, 0)``, or ``(0, 0)`` if none."""
    return torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)


def get_cudnn_version() -> tuple[int, int, int]:
    """Returns the major, minor and patch numbers of PyTorch's cuDNN, or zeros if it has none."""
    number = torch.backends.cudnn.version() or 0
    major, rest = divmod(number, 10_000 if number >= 90_000 else 1_000)  # 9.0 added a digit
    return major, rest // 100, rest % 100


def is_bf16_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Returns whether the device computes in bfloat16.

    With ``return_reason`` it returns a pair, whose second item says why not, or is ``""``.
    """
    is_available = not torch.cuda.is_available() or get_device_compute_capability() >= (8, 0)
    reason = "" if is_available else "bfloat16 needs a GPU of compute capability 8.0 or later."
    return (is_available, reason) if return_reason else is_available
