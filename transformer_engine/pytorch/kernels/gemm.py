"""The FP8 matrix product: the hardware's where there is one, and an emulation elsewhere."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_internals

_ALIGNMENT = 16  # cuBLASLt refuses FP8 operands with other inner or output sizes


@functools.cache
def has_fp8_hardware(device: torch.device) -> bool:
    """Whether the device multiplies FP8 natively."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def fp8_matmul(
    left: Tensor,
    right: Tensor,
    scales: tuple[Tensor, Tensor],
    dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    """``left @ right.T``, times both scales, plus bias: summed in float32 and rounded once."""
    if not has_fp8_hardware(left.device) or 0 in (left.numel(), right.numel()):
        product = (left.float() @ right.float().t()).mul_(scales[0]).mul_(scales[1])
        return (product if bias is None else product.add_(bias)).to(dtype)
    columns = len(right)
    left, right = _padded(left, 0), _padded(right, -columns % _ALIGNMENT)
    if bias is None or (dtype.itemsize == 2 and columns == len(right)):
        product = torch_internals.scaled_mm(left, right.t(), scales, bias, dtype)
        return product if columns == len(right) else product[:, :columns].contiguous()
    product = torch_internals.scaled_mm(left, right.t(), scales, None, torch.float32)
    return (product[:, :columns] + bias).to(dtype)


def _padded(data: Tensor, extra_rows: int) -> Tensor:
    extra_columns = -data.size(1) % _ALIGNMENT
    if extra_rows or extra_columns:
        padding = 0, extra_columns, 0, extra_rows
        return F.pad(data.view(torch.uint8), padding).contiguous().view(data.dtype)
    if data.stride() == (data.size(1), 1) and data.storage_offset() % _ALIGNMENT == 0:
        return data
    return data.clone(memory_format=torch.contiguous_format)
