"""Calls torch's ``scaled_dot_product_attention`` in a form that one of its fused kernels takes."""

import contextlib
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._torch import attention_calls, user_frames
from ..module.saved import replayable
from .scores import AttentionSettings

HEAD_ALIGNMENT = 8
# cuDNN, which is the fastest on Hopper, takes about a second to plan each new shape. So it gets
# only lengths that are multiples of this. Fixed ones mostly are, and varying ones seldom.
_CUDNN_LENGTH_STEP = 512
_SWITCHES = {
    SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled,
    SDPBackend.MATH: cuda.math_sdp_enabled,
}


def backends_for_any_shape() -> list[SDPBackend]:
    """Returns the backends that are switched on, less cuDNN unless it is the only one."""
    return [each for each, is_on in _SWITCHES.items() if is_on()] or [SDPBackend.CUDNN_ATTENTION]


def without_cudnn(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    is_on = x.is_cuda and cuda.cudnn_sdp_enabled()
    return sdpa_kernel(backends_for_any_shape()) if is_on else contextlib.nullcontext()


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    settings: AttentionSettings,
) -> Tensor:
    """Computes attention on ``[batch, length, heads, size]``. The mask is added to the scores."""
    size = v.size(3)
    q, k, v = _with_usable_heads(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    if not q.is_cuda:
        out = _call(q, k, v, mask, is_causal, settings)
    elif q.size(2) % _CUDNN_LENGTH_STEP == k.size(2) % _CUDNN_LENGTH_STEP == 0:
        out = _call_on_gpu(q, k, v, mask, is_causal, settings)
    else:
        with without_cudnn(q):
            out = _call_on_gpu(q, k, v, mask, is_causal, settings)
    return out if out.size(3) == size else out[..., :size]


def widened(x: Tensor, size: int) -> Tensor:
    """Pads each head to ``size`` with zeros, which change no score, and makes it contiguous."""
    if x.size(-1) < size:
        return F.pad(x, (0, size - x.size(-1))).contiguous()
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def warn_of_scores(cause: str) -> None:
    user_frames.warn(
        f"{cause}, so attention writes its scores to memory, which is several times slower."
    )


def _with_usable_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Pads the heads: a GPU's kernels want multiples of 8, and the CPU's want equal sizes."""
    keys, values = k.size(3), v.size(3)
    if q.is_cuda:
        keys, values = keys + -keys % HEAD_ALIGNMENT, values + -values % HEAD_ALIGNMENT
    else:
        keys = values = max(keys, values)
    return widened(q, keys), widened(k, keys), widened(v, values)


def _call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    settings: AttentionSettings,
) -> Tensor:
    """Calls SDPA.

    Offloading records this as an operator, since its kernel depends on what needs a gradient.
    """
    is_grouped = bool(q.size(1) != k.size(1))  # under torch.jit.trace, sizes are tensors
    return F.scaled_dot_product_attention(
        q, k, v, mask, settings.dropout, is_causal, scale=settings.scale, enable_gqa=is_grouped
    ).transpose(1, 2)


def _call_on_gpu(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    settings: AttentionSettings,
) -> Tensor:
    if mask is not None and (mask.stride(3) != 1 or mask.size(3) != k.size(2)):
        mask = mask.expand(-1, -1, -1, k.size(2)).clone(memory_format=torch.contiguous_format)
    rest = mask, settings.dropout, is_causal
    repeats = int(q.size(1) // k.size(1))
    is_fused = _has_fused_kernel(q, k, v, *rest, repeats > 1)
    if not is_fused and repeats > 1:  # the kernel that takes the most does not take grouped heads
        k, v = replayable(f"{settings.name}.ungrouped", functools.partial(_repeated, repeats), k, v)
        is_fused = _has_fused_kernel(q, k, v, *rest, False)
    if not is_fused:
        warn_of_scores(f"No fused kernel that is switched on takes this {q.dtype} call on this GPU")
    return _call(q, k, v, mask, is_causal, settings)


def _has_fused_kernel(*call: Any) -> bool:
    parameters = cuda.SDPAParams(*call)
    if cuda.can_use_flash_attention(parameters) or cuda.can_use_efficient_attention(parameters):
        return True
    # Before Hopper, torch tries the quadratic kernel ahead of cuDNN.
    return cuda.can_use_cudnn_attention(parameters) and attention_calls.chooses_cudnn(*call)


def _repeated(repeats: int, *tensors: Tensor) -> list[Tensor]:
    return [x[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2) for x in tensors]
