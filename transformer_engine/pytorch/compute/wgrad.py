"""Follows Megatron's protocol for adding a weight's gradient straight into its ``main_grad``."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..quantization.casts import Operand
from . import gemm


def accumulate(parameter: Any, dy: Operand, x: Operand, is_first_microbatch: bool) -> Tensor | None:
    """Updates ``main_grad``, and returns what autograd should see as the gradient."""
    if hasattr(parameter, "__fsdp_param__"):
        parameter.main_grad = parameter.get_main_grad()
    if getattr(parameter, "main_grad", None) is None:
        raise RuntimeError(
            "fuse_wgrad_accumulation=True adds the gradient to weight.main_grad, which is not set. "
            "Set weight.main_grad = torch.zeros_like(weight, dtype=torch.float32) before backward."
        )
    overwrite = is_first_microbatch or getattr(parameter, "overwrite_main_grad", False)
    gemm.accumulate_weight_gradient(parameter.main_grad, dy, x, overwrite)
    if not hasattr(parameter, "grad_added_to_main_grad"):
        return None
    # Megatron's DDP waits for a gradient hook, which only fires if there is a gradient.
    parameter.grad_added_to_main_grad = True
    zero = getattr(parameter, "zero_out_wgrad", False)
    return dummy_gradient(parameter.shape, parameter.dtype, parameter.device, zero)


def dummy_gradient(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, zero: bool
) -> Tensor:
    """Returns a gradient of garbage, which costs no kernel, or of zeros if asked.

    Autograd may adopt it as ``.grad``.
    """
    make = torch.zeros if zero else torch.empty
    return make(tuple(shape), dtype=dtype, device=device)
