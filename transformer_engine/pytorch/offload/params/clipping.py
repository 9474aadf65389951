"""Two shortcuts by which clipping moves no gradient, and keeps its bits.

It takes each gradient's norm, and then scales them all. Once that has been seen, the same kernel
takes the norm just before a gradient is offloaded. The scaling waits until it is prefetched.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch import dispatch
from ..platform.views import View
from .persistent import PersistentHandle


class NormCall(NamedTuple):
    """A call of ``_foreach_norm``, without its tensors."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def take_norm_on_offload(handle: PersistentHandle, geometry: View, call: NormCall) -> None:
    def take(memory: Tensor) -> Tensor:
        return call.operator([geometry.on(memory.untyped_storage())], *call.args, **call.kwargs)[0]

    handle.summariser = (call, geometry), functools.partial(dispatch.as_kernels, take)


def postpone_scaling(handle: PersistentHandle, geometry: View, operator: Any, factor: Any) -> bool:
    """Scales it at its next prefetch, if it can. ``factor`` is a number, or a private tensor."""
    probe = torch.empty(1, dtype=geometry.dtype, device="meta")
    if not (probe.is_floating_point() and torch.result_type(probe, factor) == probe.dtype):
        return False  # it might raise, and that must not wait
    device = handle.resources.device
    made_on = device.stream()
    takes_a_list = "_foreach_" in operator.name()

    def scale(memory: Tensor) -> None:
        values = geometry.on(memory.untyped_storage())
        if isinstance(factor, Tensor) and factor.device == device.where:
            device.hand_over(factor, made_on)
        dispatch.as_kernels(operator, [values] if takes_a_list else values, factor)

    return handle.postpone(scale)
