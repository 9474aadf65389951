"""The three GEMMs of a linear map, in high precision or FP8."""

import torch
from torch import Tensor

from .. import kernels
from ..kernels.gemm import fp8_matmul
from ..quantization.casts import FORWARD_DTYPE, KnownScale, Operand


def output(x: Operand, weight: Operand, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """``x @ weight.T + bias``."""
    if x.scale_inv is not None:
        return fp8_matmul(x.data, _in_fp8(weight).data, _scales(x, weight), dtype, bias)
    return x.data @ weight.data.t() if bias is None else bias.addmm(x.data, weight.data.t())


def input_gradient(dy: Operand, weight: Operand, dtype: torch.dtype) -> Tensor:
    """``dy @ weight``."""
    if dy.scale_inv is not None:
        return fp8_matmul(dy.data, _transposed(weight), _scales(dy, weight), dtype)
    return dy.data @ weight.data


def weight_gradient(dy: Operand, x: Operand, dtype: torch.dtype) -> Tensor:
    """``dy.T @ x``."""
    if dy.scale_inv is not None:
        return fp8_matmul(_transposed(dy), _transposed(x), _scales(dy, x), dtype)
    return dy.data.t() @ x.data


def accumulate_weight_gradient(total: Tensor, dy: Operand, x: Operand, overwrite: bool) -> None:
    """Adds ``dy.T @ x`` to ``total`` in place, without rounding it to the operands' dtype first."""
    if dy.scale_inv is not None:  # the FP8 GEMM cannot accumulate
        product = weight_gradient(dy, x, torch.float32)
        total.copy_(product) if overwrite else total.add_(product)
        return
    left, right, beta = dy.data.t(), x.data, 0 if overwrite else 1
    if total.is_cuda and total.dtype == torch.float32 and left.itemsize == 2:
        torch.addmm(total, left, right, out_dtype=torch.float32, beta=beta, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=beta)


def _scales(left: Operand, right: Operand) -> tuple[Tensor, Tensor]:
    assert left.scale_inv is not None and right.scale_inv is not None
    return _aligned(left.scale_inv), _aligned(right.scale_inv)


def _aligned(scale: Tensor) -> Tensor:
    """Delayed scales are packed side by side, and cuBLASLt wants each on a 16-byte boundary."""
    return scale.clone() if scale.storage_offset() % 4 else scale


def _transposed(operand: Operand) -> Tensor:
    """FP8 hardware wants the summed dimension contiguous in both operands."""
    operand = _in_fp8(operand, transposed=True)
    return kernels.transpose(operand.data) if operand.transposed is None else operand.transposed


def _in_fp8(operand: Operand, transposed: bool = False) -> Operand:
    """Casts a weight again if it was saved as its parameter, with the forward's scale."""
    if operand.data.itemsize == 1:
        return operand
    assert operand.scale is not None and operand.scale_inv is not None
    again = KnownScale(kernels.Quantize(FORWARD_DTYPE, operand.scale), operand.scale_inv)
    return again(operand.data, transposed)
