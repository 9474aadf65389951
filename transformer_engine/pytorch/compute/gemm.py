"""Computes the three GEMMs of a linear map, in high precision or FP8."""

import torch
from torch import Tensor

from ..kernels.gemm import fp8_matmul
from ..quantization.casts import Operand


def output(x: Operand, weight: Operand, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Returns ``x @ weight.T + bias``."""
    if x.scale_inv is not None:
        return fp8_matmul(x.data, weight.fp8(), _scales(x, weight), dtype, bias, fast_sums=True)
    return x.data.mm(weight.data.t()) if bias is None else bias.addmm(x.data, weight.data.t())


def input_gradient(dy: Operand, weight: Operand, dtype: torch.dtype) -> Tensor:
    """Returns ``dy @ weight``."""
    if dy.scale_inv is not None:
        return fp8_matmul(dy.data, weight.transposed_fp8(), _scales(dy, weight), dtype)
    return dy.data.mm(weight.data)


def output_into(out: Tensor, x: Operand, weight: Operand, bias: Tensor | None) -> None:
    if x.scale_inv is not None:
        out.copy_(output(x, weight, bias, out.dtype))
    elif bias is None:
        torch.mm(x.data, weight.data.t(), out=out)
    else:
        torch.addmm(bias, x.data, weight.data.t(), out=out)


def input_gradient_into(out: Tensor, dy: Operand, weight: Operand) -> None:
    if dy.scale_inv is not None:
        out.copy_(input_gradient(dy, weight, out.dtype))
    else:
        torch.mm(dy.data, weight.data, out=out)


def weight_gradient(dy: Operand, x: Operand, dtype: torch.dtype) -> Tensor:
    """Returns ``dy.T @ x``."""
    if dy.scale_inv is not None:
        return fp8_matmul(dy.transposed_fp8(), x.transposed_fp8(), _scales(dy, x), dtype)
    return dy.data.t().mm(x.data)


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
    return left.gemm_scale(), right.gemm_scale()
