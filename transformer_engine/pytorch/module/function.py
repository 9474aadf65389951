"""Holds what the fused modules' autograd Functions share."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import cpu_offload
from .._torch import private


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Returns the dtype of ``torch.autocast``, if that is on for the tensor's kind of device."""
    # The rest takes ten times as long.
    if not private.is_any_autocast_on() and (x.is_cuda or x.is_cpu):
        return None
    kind = x.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Returns a context with autocast off, because the ops choose each dtype themselves."""
    if autocast_dtype(x) is None:
        return contextlib.nullcontext()
    return torch.autocast(x.device.type, enabled=False)


def in_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns ``x.to(dtype)``, at a fraction of the host's time when there is nothing to do."""
    return x if x.dtype is dtype else x.to(dtype)


def fused_forward(forward: Callable[..., Any]) -> Any:
    @functools.wraps(forward)
    def run(ctx: Any, x: Tensor, *rest: Any) -> Any:
        if autocast_dtype(x) is None:
            return cpu_offload.described_by_its_module(forward, ctx, x, *rest)
        with without_autocast(x):
            return cpu_offload.described_by_its_module(forward, ctx, x, *rest)

    return staticmethod(run)


def fused_backward(backward: Callable[..., Any]) -> Any:
    @functools.wraps(backward)
    def run(ctx: Any, dy: Tensor, *rest: Any) -> Any:
        # once_differentiable would let a gradient penalty lose its graph without a word.
        if torch.is_grad_enabled():
            raise RuntimeError(
                "Transformer Engine modules have no second derivative, so create_graph=True is not "
                "supported. Use torch.nn modules where you need one; offloading works on those too."
            )
        if autocast_dtype(dy) is None:
            return backward(ctx, dy, *rest)
        with without_autocast(dy):
            return backward(ctx, dy, *rest)

    return staticmethod(run)
