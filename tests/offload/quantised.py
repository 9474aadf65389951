"""bitsandbytes on any test device, though the simulator cannot run its CUDA kernels."""

import functools
import sys

import pytest
import torch

from tests.support import simcuda
from transformer_engine.pytorch._torch import dispatch

_KERNELS = (
    *("quantize_4bit", "dequantize_4bit", "gemm_4bit", "gemv_4bit", "quantize_blockwise"),
    *("dequantize_blockwise", "int8_vectorwise_quant", "int8_linear_matmul", "int8_mm_dequant"),
)
_libraries = []  # whose kernels last as long as they do


def _run_in_plain_torch(overload, *args, **kwargs):
    """Runs the kernel for a device that bitsandbytes does not know."""
    with torch.compiler.set_stance("force_eager"):
        return dispatch.run_kernel(overload, "xla", args, kwargs)


@functools.cache
def import_bitsandbytes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)  # or it would fetch some from a hub
        bitsandbytes = pytest.importorskip("bitsandbytes")
    if simcuda:
        _libraries.append(library := torch.library.Library("bitsandbytes", "IMPL"))
        for name in _KERNELS:
            overload = getattr(torch.ops.bitsandbytes, name).default
            kernel = functools.partial(_run_in_plain_torch, overload)
            library.impl(name, kernel, "CUDA", allow_override=True)
    return bitsandbytes
