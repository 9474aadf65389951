"""Torch's kernels for products and norms that have no public form."""

import functools
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from . import private


def scaled_mm(
    left: Tensor,
    right: Tensor,
    scales: tuple[Tensor, Tensor],
    bias: Tensor | None,
    out: torch.dtype,
    fast_sums: bool = False,
) -> Tensor:
    """The FP8 GEMM, with a result of dtype ``out``."""
    return private.scaled_mm(left, right, *scales, bias, out_dtype=out, use_fast_accum=fast_sums)


@functools.cache
def is_one_grouped_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Tells whether ``grouped_mm`` is. Otherwise it reads its offsets on the host, and loops."""
    is_built = device.type == "cuda" and torch.version.hip is None and sys.platform != "win32"
    return (
        is_built
        and dtype is torch.bfloat16
        and torch.cuda.get_device_capability(device)[0] in (9, 10)
    )


def fused_rms_norm(x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the result and the reciprocal root mean square. One kernel on CUDA."""
    return private.rms_norm(x, gain.shape, gain, eps)


def fused_rms_norm_backward(
    dy: Tensor, x: Tensor, rstd: Tensor, gain: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of ``x`` and ``gain``. CUDA only."""
    return private.rms_norm_backward(dy, x, gain.shape, rstd, gain, wanted)
