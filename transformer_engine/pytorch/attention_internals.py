"""Torch's private attention operators: SDPA's choice of kernel, and flash attention itself.

Unlike its public forms, that takes windows, packed sequences and dropout together, and returns the
softmax's denominators. The CPU's kernel returns those too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

_forward = torch.ops.aten._flash_attention_forward.default
_backward = torch.ops.aten._flash_attention_backward.default
_cpu_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_cpu_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def chooses_cudnn(*call: Any) -> bool:
    """Takes the arguments of ``SDPAParams``, for a call that some kernel can run."""
    choice = torch._fused_sdp_choice(*call[:-1], enable_gqa=call[-1])
    return choice == SDPBackend.CUDNN_ATTENTION.value


class FlashCall(NamedTuple):
    """The arguments that are not tensors. The diagonal ends at each sequence's last key."""

    longest_queries: int
    longest_keys: int
    dropout: float
    scale: float
    left: int  # of the window, with -1 for no limit
    right: int

    def as_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        is_causal = (self.left, self.right) == (-1, 0)
        window = {"window_size_left": self.left, "window_size_right": self.right}
        return (*self[:3], is_causal), {"scale": self.scale, **window}


def flash_attention(
    inputs: Sequence[Tensor], rows: Tensor | None, columns: Tensor | None, call: FlashCall
) -> tuple[Tensor, ...]:
    """Takes queries, keys and values: ``[batch, length, heads, size]``, or packed, with bounds.

    Returns the result, the logs of the denominators as ``[..., heads, queries]``, and the two
    tensors of the random state. A query that sees no key gets zeros, and an infinite log.
    """
    positional, keywords = call.as_arguments()
    return _forward(*inputs, rows, columns, *positional, False, **keywords)[:4]


def flash_attention_backward(
    tensors: Sequence[Tensor],
    logs: Tensor,
    random_state: Sequence[Tensor | None],
    rows: Tensor | None,
    columns: Tensor | None,
    call: FlashCall,
) -> tuple[Tensor, ...]:
    """Takes the result's gradient, the three inputs and the result. Returns three gradients."""
    positional, keywords = call.as_arguments()
    return _backward(*tensors, logs, rows, columns, *positional, *random_state, **keywords)


def cpu_attention(inputs: Sequence[Tensor], is_causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """Takes queries, keys and values of ``[batch, heads, length, size]``, with one size.

    Returns the result, and the logs as ``[batch, heads, queries]``.
    """
    return _cpu_forward(*inputs, 0.0, is_causal, scale=scale)


def cpu_attention_backward(
    tensors: Sequence[Tensor], logs: Tensor, is_causal: bool, scale: float
) -> tuple[Tensor, ...]:
    """Takes the result's gradient, the three inputs and the result. Returns three gradients."""
    return _cpu_backward(*tensors, logs, 0.0, is_causal, scale=scale)
