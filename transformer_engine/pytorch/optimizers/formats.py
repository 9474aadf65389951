"""Converts an optimizer's state between float32 and the dtypes that it is held in.

float16 and FP8 have too little range for moments, so they hold values over a scale, which takes the
largest to the top of that range. Reading a tensor and writing it back changes no bit.
"""

import torch
from torch import Tensor

from ..tensor import Float8Tensor, rounding

# The code that the largest value gets, and the least positive code.
_RANGES = {torch.float16: (32752.0, 2.0**-24), torch.uint8: (448.0, 2.0**-9)}
_LEAST_SCALE = 2.0**-126


def zeros(like: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns contiguous state for a weight. uint8 stands for FP8."""
    data = torch.zeros(like.shape, dtype=dtype, device=like.device)
    if dtype != torch.uint8:
        return data
    return Float8Tensor(data=data, fp8_scale_inv=data.new_ones(1, dtype=torch.float32))


def is_scaled(held: Tensor) -> bool:
    return isinstance(held, Float8Tensor) or held.dtype == torch.float16


def read(held: Tensor, scale: Tensor | None) -> Tensor:
    """Returns the values in float32. That is ``held`` itself if it is in float32 already."""
    if isinstance(held, Float8Tensor):
        return held.dequantize(dtype=torch.float32)
    if scale is None or not is_scaled(held):
        return held.float()
    return held * scale.to(held.device).reshape([1] * held.dim())


def write(held: Tensor, values: Tensor, keeps_positive: bool) -> Tensor | None:
    """Rounds ``values`` into ``held``, and returns their scale if they have one.

    With ``keeps_positive``, no positive value becomes zero. Adam divides by its second moment.
    """
    if not (is_scaled(held) and held.numel()):
        held.copy_(values)
        return None
    values = values.to(held.device, torch.float32)
    top, least = _RANGES[torch.uint8 if isinstance(held, Float8Tensor) else torch.float16]
    low, high = torch.aminmax(values)
    # CUDA would multiply by the reciprocal of a Python number, which is not always undone.
    scale = (torch.maximum(-low, high) / high.new_full((), top)).clamp_(min=_LEAST_SCALE)
    codes = values / scale
    if keeps_positive:
        codes = codes.clamp(min=least).where(values > 0, codes)
    if isinstance(held, Float8Tensor):
        held._assign(codes, rounding.Scale(torch.ones_like(scale), scale))
    else:
        held.copy_(codes)
    return scale.reshape(1)
