"""Multiplies FP8 matrices: in hardware where there is any, and by emulation elsewhere."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch import kernel_calls, user_frames

_AMD_WITH_FP8 = "gfx950", "gfx12"
_ALIGNMENT = 16  # cuBLASLt refuses FP8 operands with other inner or output sizes


@functools.cache
def has_fp8_hardware(device: torch.device) -> bool:
    """Returns whether the device multiplies these FP8 formats natively.

    An MI300 has only other ones.
    """
    if device.type != "cuda":
        return False
    if torch.version.hip is not None:  # whose capabilities are not NVIDIA's
        return torch.cuda.get_device_properties(device).gcnArchName.startswith(_AMD_WITH_FP8)
    return torch.cuda.get_device_capability(device) >= (8, 9)


def fp8_matmul(
    left: Tensor,
    right: Tensor,
    scales: tuple[Tensor, Tensor],
    dtype: torch.dtype,
    bias: Tensor | None = None,
    fast_sums: bool = False,
) -> Tensor:
    """Returns ``left @ right.T``, times both scales, plus bias, rounded once.

    Autocast has to be off. Tensor cores add FP8 products in fewer bits than float32 has, and now
    and then move the sum into a float32 one. With ``fast_sums`` they do so only at the end.
    """
    (rows, depth), columns = left.shape, right.shape[0]
    if not (rows and depth and columns):
        zeros = left.new_zeros(rows, columns, dtype=dtype)
        return zeros if bias is None else zeros.add_(bias)
    if not has_fp8_hardware(left.device):
        return _emulated(left, right, scales, dtype, bias)
    extra_depth, extra_columns = -depth % _ALIGNMENT, -columns % _ALIGNMENT
    left, right = _padded(left, 0, extra_depth), _padded(right, extra_columns, extra_depth).t()
    if bias is None or (dtype.itemsize == 2 and not extra_columns):
        product = kernel_calls.scaled_mm(left, right, scales, bias, dtype, fast_sums)
        return product[:, :columns].contiguous() if extra_columns else product
    product = kernel_calls.scaled_mm(left, right, scales, None, torch.float32, fast_sums)
    return (product[:, :columns] + bias).to(dtype)


def _padded(data: Tensor, extra_rows: int, extra_columns: int) -> Tensor:
    if extra_rows or extra_columns:
        padding = 0, extra_columns, 0, extra_rows
        return F.pad(data.view(torch.uint8), padding).contiguous().view(data.dtype)
    if data.stride() == (data.shape[1], 1) and data.storage_offset() % _ALIGNMENT == 0:
        return data
    return data.clone(memory_format=torch.contiguous_format)


def _emulated(
    left: Tensor,
    right: Tensor,
    scales: tuple[Tensor, Tensor],
    dtype: torch.dtype,
    bias: Tensor | None,
) -> Tensor:
    """Computes ``fp8_matmul`` without FP8 hardware.

    It never writes to the bare product, which a selective checkpoint may have kept.
    """
    if left.is_cuda:
        _warn_of_emulation()
    if not _has_bfloat16_hardware(left.device):
        product = (left.float() @ right.float().t()).mul(scales[0]).mul_(scales[1])
        return (product if bias is None else product.add_(bias)).to(dtype)
    # Every FP8 value is a bfloat16 value. One more pass scales the sums, adds the bias and rounds.
    product = torch.mm(left.bfloat16(), right.bfloat16().t(), out_dtype=torch.float32)
    scale = scales[0] * scales[1]
    result = torch.empty_like(product, dtype=dtype)
    if bias is None:
        return torch.mul(product, scale, out=result)
    return torch.addcmul(bias, product, scale, out=result)


@functools.cache
def _has_bfloat16_hardware(device: torch.device) -> bool:
    """Returns whether the device multiplies bfloat16 into float32.

    Not every library of ROCm's does.
    """
    is_nvidias = device.type == "cuda" and torch.version.hip is None
    return is_nvidias and torch.cuda.get_device_capability(device) >= (8, 0)


@functools.cache  # so that it warns once
def _warn_of_emulation() -> None:
    user_frames.warn(
        "This GPU has no FP8 hardware, which takes compute capability 8.9, or gfx950 or gfx12 from "
        "AMD, so FP8 is emulated. It rounds as FP8 does, but is slower than plain bfloat16. For "
        "speed, turn fp8_autocast off."
    )
