"""Torch's private attention operators: SDPA's choice of kernel, and flash attention itself.

Unlike its public forms, that takes windows, packed sequences and dropout together, and returns the
softmax's denominators. The CPU's kernel returns those too.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from . import checks, private


def chooses_cudnn(*call: Any) -> bool:
    """Takes the arguments of ``SDPAParams``, for a call that some kernel can run."""
    choice = private.choose_attention(*call[:-1], enable_gqa=call[-1])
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
        """Gives a window only where one limits the keys, since FlashAttention 4 may refuse any."""
        is_causal = (self.left, self.right) == (-1, 0)
        sides = {"window_size_left": self.left, "window_size_right": self.right}
        window = {name: size for name, size in sides.items() if size >= 0 and not is_causal}
        return (*self[:3], is_causal), {"scale": self.scale, **window}


def flash_attention(
    inputs: Sequence[Tensor], rows: Tensor | None, columns: Tensor | None, call: FlashCall
) -> tuple[Tensor, ...]:
    """Takes queries, keys and values: ``[batch, length, heads, size]``, or packed, with bounds.

    Returns the result, the logs of the denominators as ``[..., heads, queries]``, and the two
    tensors of the random state. A query that sees no key gets zeros, and an infinite log.
    """
    checks.ATTENTION.require()
    positional, keywords = call.as_arguments()
    return private.flash_attention(*inputs, rows, columns, *positional, False, **keywords)[:4]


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
    return private.flash_attention_backward(
        *tensors, logs, rows, columns, *positional, *random_state, **keywords
    )


def cpu_attention(inputs: Sequence[Tensor], is_causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """Takes queries, keys and values of ``[batch, heads, length, size]``, with one size.

    Returns the result, and the logs as ``[batch, heads, queries]``.
    """
    checks.ATTENTION.require()
    return private.cpu_attention(*inputs, 0.0, is_causal, scale=scale)


def cpu_attention_backward(
    tensors: Sequence[Tensor], logs: Tensor, is_causal: bool, scale: float
) -> tuple[Tensor, ...]:
    """Takes the result's gradient, the three inputs and the result. Returns three gradients."""
    return private.cpu_attention_backward(*tensors, logs, 0.0, is_causal, scale=scale)


# Checks


@checks.behaviour(
    "the GPU's kernel takes its arguments in the order that we give", checks.ATTENTION
)
def _check_flash_arguments() -> bool:
    call = "cum_seq_q cum_seq_k max_q max_k dropout_p is_causal"
    forward, backward = (
        " ".join(each.name for each in operator._schema.arguments)
        for operator in (private.flash_attention, private.flash_attention_backward)
    )
    return forward.startswith(f"query key value {call} return_debug_mask") and backward.startswith(
        f"grad_out query key value out logsumexp {call} rng_state unused"
    )


@checks.behaviour("the CPU's kernel returns the logs of softmax's denominators", checks.ATTENTION)
def _check_denominators() -> bool:
    ones = checks.tiny()[None, None]
    _, logs = cpu_attention([ones] * 3, is_causal=True, scale=0.5)  # each score is 1
    return torch.allclose(logs, logs.new_tensor([[[1, 1 + math.log(2)]]]), atol=1e-3)
