"""Rounds the values that ``FusedAdam`` has computed into FP8 weights.

Note [Gathered weights]
Megatron's precision-aware optimizer gives each rank a run of a weight's bytes, or none, and gathers
them after the step. The ranks need one scale, and the optimizer has no group to agree in. So before
the step each rank chooses it from the old values, which they all have: the power of two that leaves
room for twice the largest. The step then keeps that scale.
"""

import weakref

import torch
from torch import Tensor

from . import rounding, shards
from .base import Float8Base

_HEADROOM = 2
_EXPONENT_BITS = 0x7F800000

# By the id of the scale, which a weight's views share.
_gathered: weakref.WeakValueDictionary[int, Float8Base] = weakref.WeakValueDictionary()
_whole: set[int] = set()  # those of which this rank has all the bytes


def start_gathering(weight: Float8Base) -> None:
    """Records that the weight's bytes are in a buffer that ranks gather."""
    _gathered[id(weight._scale_inv)] = weight
    record_gather(weight)


def record_gather(weight: Float8Base) -> None:
    if id(weight._scale_inv) in _gathered:
        _whole.add(id(weight._scale_inv))


def record_agreed_scale(weight: Float8Base) -> None:
    """Records that the caller has its own way to choose this weight's scales."""
    _gathered.pop(id(weight._scale_inv), None)


@torch.no_grad()
def prepare_gathered() -> None:
    """Gives each gathered weight its scale for the next step. See Note [Gathered weights]."""
    while _whole:
        if (weight := _gathered.get(_whole.pop())) is not None:
            values = weight._values()
            fitted = rounding.fitted(_HEADROOM * rounding.amax(values), weight._fp8_dtype)
            factor = (fitted.factor.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
            weight._assign(values, rounding.Scale(factor, factor.reciprocal()))


def write(weight: Float8Base, values: Tensor) -> None:
    """Rounds by way of the weight's dtype, as a weight that is not held in FP8 is rounded."""
    values, fp8_dtype = values.to(weight.dtype), weight._fp8_dtype
    if id(weight._scale_inv) in _gathered:
        scale = rounding.Scale.of_inverse(weight._scale_inv)
        weight._overwrite(weight._data, rounding.to_bytes(values, scale, fp8_dtype), scale.inverse)
    else:
        amax = shards.agreed_amax(weight, values)
        amax = rounding.amax(values) if amax is None else amax
        weight._assign(values, rounding.fitted(amax, fp8_dtype))
    torch.autograd.graph.increment_version(weight)
