"""Holds the kernels' FP8 arithmetic: the amax, the scale that fits it, and the rounding."""

import functools

import torch
import triton
import triton.language as tl

# Four floats to four bytes. Each instruction puts its first operand in the upper byte.
_CONVERT = """{{
.reg .b16 low, high;
cvt.rn.satfinite.{0}x2.f32 low, $2, $1;
cvt.rn.satfinite.{0}x2.f32 high, $4, $3;
mov.b32 $0, {{low, high}};
}}"""
_TO_E4M3 = tl.constexpr(_CONVERT.format("e4m3"))
_TO_E5M2 = tl.constexpr(_CONVERT.format("e5m2"))


@functools.cache
def rounds_by_ptx(device: int) -> bool:
    """Returns whether to bypass Triton's cast.

    For sm_89, Triton 3.6 and 3.7 truncate to float16 on the way.
    """
    return device >= 0 and torch.cuda.get_device_capability(device) == (8, 9)


@triton.jit
def raise_amax(amax: tl.tensor, values: tl.tensor) -> None:
    """Raises ``amax`` to the largest magnitude among float32 ``values``, or to NaN if one is.

    Triton's maximum of floats skips NaN. Magnitudes are in the order of their bits, NaN last.
    """
    magnitudes = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    as_integer = amax.to(tl.pointer_type(tl.int32), bitcast=True)
    tl.atomic_max(as_integer, tl.max(magnitudes), sem="relaxed")


@triton.jit
def fitting_scale(amax: tl.tensor, DTYPE: tl.constexpr, POWER_OF_TWO: tl.constexpr) -> tl.tensor:
    """Returns the scale that takes ``amax`` to the largest value, rounded just as the twin's is."""
    largest = 448.0 if DTYPE.is_fp8e4nv() else 57344.0
    scale = tl.minimum(reciprocal(tl.where(amax > 0, amax, 1.0)) * largest, 2.0**126)
    scale = tl.where((amax > 0) & (scale > 0), scale, 1.0)
    if POWER_OF_TWO:
        scale = (scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return scale


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """Returns the correctly rounded reciprocal, as torch's is and Triton's ``1 / x`` is not."""
    return tl.div_rn(tl.full(x.shape, 1.0, tl.float32), x)


@triton.jit
def rounded(values: tl.tensor, DTYPE: tl.constexpr, BY_PTX: tl.constexpr) -> tl.tensor:
    """Returns float32 ``values`` in FP8, saturated and rounded once to the nearest.

    NaN stays NaN.
    """
    if BY_PTX:
        convert: tl.constexpr = _TO_E4M3 if DTYPE.is_fp8e4nv() else _TO_E5M2
        codes = tl.inline_asm_elementwise(convert, "=r,f,f,f,f", [values], tl.uint8, True, 4)
        result = codes.to(DTYPE, bitcast=True)
    else:
        largest = 448.0 if DTYPE.is_fp8e4nv() else 57344.0
        # Unlike minimum and maximum, these let a NaN through.
        values = tl.where(values < -largest, -largest, values)
        result = tl.where(values > largest, largest, values).to(DTYPE)
    return result
