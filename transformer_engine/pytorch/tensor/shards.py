"""Serves FP8 weights that FSDP2 has sharded.

A GEMM takes one scale, so the shards of a weight should have the same. In an optimizer's step,
which all ranks take together, they choose it together, and end with the bits of a weight that is
not sharded. Any other write is one rank's own business, and may leave it with a scale of its own.
Gathering rounds such a shard to the largest scale among the ranks.
"""

import functools
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._torch import callers, checks, tensor_state, user_frames
from .._torch.compiler import never_compiled
from . import rounding
from .base import Float8Base

_stepping: dict[int, list[Any]] = {}  # the sharded FP8 weights of each running optimizer, by its id
_by_scale: dict[int, Any] = {}  # the same, by the id of the scale that a shard's views share


def is_sharded(tensor: Tensor) -> bool:
    """Returns whether the tensor is a DTensor, without the cost of importing that class."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Tensor) -> Any:
    """Returns this rank's shard of a DTensor, outside autograd, or else the tensor itself."""
    return tensor_state.local_tensor(tensor) if is_sharded(tensor) else tensor


def sharded_like(local: Tensor, like: Any) -> Tensor:
    """Returns ``local`` as this rank's part of a DTensor that lies as ``like``, if that is one."""
    if not is_sharded(like):
        return local
    from torch.distributed.tensor import DTensor

    whole = {"shape": like.shape, "stride": torch.empty(like.shape, device="meta").stride()}
    return DTensor.from_local(local, like.device_mesh, like.placements, **whole)


def shard_of(whole: Tensor, like: Any) -> Tensor:
    """Returns what this rank would hold of ``whole``, if it were sharded as ``like`` is."""
    from torch.distributed.tensor import distribute_tensor

    spread = distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
    return spread.to_local().to(whole.device).reshape(local_part(like).shape)


def are_refused() -> bool:
    """Returns whether FSDP2 is making a shard that it could not gather in FP8, and warns if so."""
    if is_refused := callers.reshards_to_fewer_ranks():
        user_frames.warn(
            "FSDP2 cannot keep FP8 weights in FP8 when reshard_after_forward is a number, so they "
            "are sharded in high precision. Pass True or False to keep them in FP8."
        )
    return is_refused


# Stepping


@functools.cache
def watch_optimizers() -> None:
    checks.FP8_SHARDS.require()
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


@never_compiled
def _before_step(optimizer: Optimizer, *call: Any) -> None:
    sharded = [p for group in optimizer.param_groups for p in group["params"] if is_sharded(p)]
    if weights := [each for each in sharded if hasattr(local_part(each), "_scale_inv")]:
        _stepping[id(optimizer)] = weights


@never_compiled
def _after_step(optimizer: Optimizer, *call: Any) -> None:
    _stepping.pop(id(optimizer), None)
    _by_scale.clear()


def _stepped_weight(shard: Float8Base) -> Any:
    if not callers.inside_optimizer_step():  # it raised, which skips the hook after it
        _stepping.clear()
        _by_scale.clear()
    elif id(shard._scale_inv) not in _by_scale:  # no sooner: a closure's forward may pad it anew
        for weights in _stepping.values():
            _by_scale.update({id(local_part(each)._scale_inv): each for each in weights})
    return _by_scale.get(id(shard._scale_inv))


def agreed_amax(shard: Float8Base, values: Tensor) -> Tensor | None:
    """Returns the largest of all ranks' values, if an optimizer is writing them to their shards."""
    weight = _stepped_weight(shard) if _stepping else None
    if weight is None or shard.numel() != local_part(weight).numel():
        return None
    mesh = weight.device_mesh
    largest = rounding.amax(values).to(mesh.device_type)
    for dim, placement in enumerate(weight.placements):
        if not placement.is_replicate() and mesh.size(dim) > 1:
            dist.all_reduce(largest, dist.ReduceOp.MAX, group=mesh.get_group(dim))
    return largest.to(values.device)


# Gathering. FSDP2 counts the first one's parameters, and names the second one's last.


def before_gather(
    shard: Float8Base, mesh: Any, shape: torch.Size, stride: Any, module: Any, policy: Any
) -> tuple[tuple[Tensor], Tensor]:
    """Returns the bytes to send, and the inverse of their scale."""
    data, inverse = shard._data, shard._scale_inv.reshape(())
    if (ranks := mesh.size()) == 1:
        return (data,), inverse
    largest = rounding.inverse_in_use(data, inverse)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group=mesh.get_group())
    scale = rounding.Scale.of_inverse(largest.where(largest > 0, 1.0))
    data = rounding.to_bytes(shard._values(torch.float32), scale, shard._fp8_dtype)
    rows = -(-shape[0] // ranks)
    if data.shape[1:] == shape[1:] and len(data) < rows:  # only the first dimension may be uneven
        data = torch.cat([data, data.new_zeros(rows - len(data), *shape[1:])])
    return (data,), scale.inverse


def after_gather(
    shard: Float8Base,
    gathered: tuple[Tensor],
    inverse: Tensor,
    dtype: torch.dtype,
    *,
    out: Tensor | None = None,
) -> tuple[Float8Base, tuple[()]] | None:
    """Wraps FSDP2's own buffer, which it frees and fills again in place."""
    if inverse.is_cuda:  # it was made on the stream that prepares gathers
        inverse.record_stream(torch.cuda.current_stream())
    inverse = inverse.clone()
    if out is None:
        return shard._like(gathered[0], inverse, dtype), ()
    local_part(out)._scale_inv = inverse  # a write would spoil the one that forward saved
    return None
