"""Small helpers that upstream's users import."""

import functools
import math

import torch
from torch import Tensor

from .common_types import InitMethod

__all__ = [
    "attention_mask_func",
    "get_default_init_method",
    "init_method_constant",
    "init_method_normal",
    "scaled_init_method_normal",
]


def init_method_normal(sigma: float) -> InitMethod:
    """Draws from a normal distribution of deviation ``sigma``."""
    return functools.partial(torch.nn.init.normal_, mean=0.0, std=sigma)


def scaled_init_method_normal(sigma: float, num_layers: int) -> InitMethod:
    """As :func:`init_method_normal`, narrowed for a layer that writes to the residual stream."""
    return init_method_normal(sigma / math.sqrt(2 * num_layers))


def init_method_constant(val: float) -> InitMethod:
    """Fills with ``val``."""
    return functools.partial(torch.nn.init.constant_, val=val)


def get_default_init_method() -> InitMethod:
    """What weights get when no ``init_method`` is given."""
    return init_method_normal(0.023)


def attention_mask_func(attention_scores: Tensor, attention_mask: Tensor) -> Tensor:
    """Overwrites the scores where the mask is True with a large negative number."""
    return attention_scores.masked_fill_(attention_mask, -10000.0)
