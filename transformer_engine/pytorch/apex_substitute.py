"""Stands in for the one Apex extension that Megatron's gradient accumulation fusion demands."""

import importlib.machinery
import importlib.util
import sys
import types

from torch import Tensor

from .compute import gemm
from .quantization.casts import Operand

__all__ = ["install"]

_MODULE = "fused_weight_gradient_mlp_cuda"


def install() -> None:
    """Makes ``fused_weight_gradient_mlp_cuda`` importable, unless Apex's own is there.

    Call it before importing Megatron, which looks for the module only once.
    """
    if _MODULE in sys.modules or importlib.util.find_spec(_MODULE) is not None:
        return
    if "megatron.core.tensor_parallel.layers" in sys.modules:
        raise RuntimeError("Megatron has been imported already. Call install() before that.")
    module = types.ModuleType(_MODULE, __doc__)
    module.__spec__ = importlib.machinery.ModuleSpec(_MODULE, loader=None)
    vars(module).update(wgrad_gemm_accum_fp32=_accumulate, wgrad_gemm_accum_fp16=_accumulate)
    sys.modules[_MODULE] = module


def _accumulate(x: Tensor, dy: Tensor, main_grad: Tensor) -> None:
    dy_rows, x_rows = (Operand(tensor.reshape(-1, tensor.size(-1))) for tensor in (dy, x))
    gemm.accumulate_weight_gradient(main_grad, dy_rows, x_rows, overwrite=False)
