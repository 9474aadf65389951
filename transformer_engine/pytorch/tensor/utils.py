"""Updates FP8 weights under a sharded optimizer, as Megatron's ``fp8_param`` needs.

The caller packs many weights' bytes into one buffer. After a step each rank rounds its shards of
the high-precision *master* weights into that buffer, and the caller gathers the other ranks' bytes.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import kernels
from ..common_types import ProcessGroup
from . import stepped_weights
from .float8_tensor import Float8Tensor

__all__ = [
    "cast_master_weights_to_fp8",
    "post_all_gather_processing",
    "quantize_master_weights",
    "replace_raw_data",
]

_COLUMNS = 1024  # the kernels take matrices, and cannot launch one very long row


def replace_raw_data(tensor: Float8Tensor, new_raw_data: Tensor) -> None:
    """Moves an FP8 tensor's bytes into the given buffer. Its values and attributes stay the same.

    Views that were taken before stay on the old bytes, so take them again.

    Args:
        tensor: The tensor to move.
        new_raw_data: A uint8 tensor of the same shape, strides and device. It may be part of a
            larger buffer, whose other bytes are never touched.
    """
    _check_is_whole_fp8("tensor", tensor)
    if not isinstance(new_raw_data, Tensor) or new_raw_data.dtype != torch.uint8:
        raise TypeError(f"new_raw_data must be a uint8 tensor: got {_kind_of(new_raw_data)}.")
    if _placement(new_raw_data) != _placement(tensor):
        raise ValueError(
            f"new_raw_data must lie as the tensor does, with {_placement(tensor)}: got "
            f"{_placement(new_raw_data)}. Pass a view of the buffer that has the tensor's shape."
        )
    new_raw_data.copy_(tensor._data)
    tensor._data = new_raw_data
    stepped_weights.start_gathering(tensor)


def post_all_gather_processing(model_weights: Tensor | Sequence[Tensor]) -> None:
    """Says that the ranks have gathered these weights, so that ``FusedAdam`` may rescale them.

    Those that are not in FP8 are passed over.
    """
    for weight in [model_weights] if isinstance(model_weights, Tensor) else model_weights:
        if isinstance(weight, Float8Tensor):
            stepped_weights.record_gather(weight)


def cast_master_weights_to_fp8(
    model_weights: Sequence[Float8Tensor],
    master_weights: Sequence[Tensor | None],
    start_offsets: Sequence[int | None],
    group: ProcessGroup | None,
    fsdp_shard_model_weights: Sequence[Tensor | None] | None = None,
    manual_post_all_gather_processing: bool = False,
) -> None:
    """Rounds this rank's shards of the master weights into their FP8 weights, in place.

    Every rank of the group calls this with the same weights in the same order. Each weight gets
    the scale that fits its whole master, under either recipe. Only this rank's bytes are written,
    so a weight is wrong until the caller has gathered the rest. It then has the bits of
    ``Float8Tensor.to_float8(master.to(weight.dtype))``. Initial values that
    ``preserve_high_precision_init_val`` kept are freed.

    Args:
        model_weights: The FP8 weights.
        master_weights: For each, a run of its flattened master, or None if this rank has none.
        start_offsets: The index in the flattened weight at which each run starts.
        group: The ranks that share the masters. None is all of them.
        fsdp_shard_model_weights: For each, a uint8 or FP8 tensor as long as the run, to write to
            in place of the weight's own bytes.
        manual_post_all_gather_processing: Changes nothing, since no transposed copy is kept.
    """
    shards = _checked_shards(model_weights, master_weights, start_offsets, fsdp_shard_model_weights)
    if not shards:
        return
    with torch.no_grad():
        amaxes = torch.stack([_amax(shard) for shard in shards])
        # Backends disagree about the maximum of a NaN. Infinity leads to the same scale.
        amaxes.nan_to_num_(nan=math.inf, posinf=math.inf)
        if dist.is_initialized():
            dist.all_reduce(amaxes, dist.ReduceOp.MAX, group=group)
        dtypes = {shard.weight._fp8_dtype for shard in shards}
        scales = {
            dtype: kernels.fitting_scale(amaxes, torch.finfo(dtype).max, otherwise=1.0)
            for dtype in dtypes
        }
        for index, shard in enumerate(shards):
            _write(shard, scales[shard.weight._fp8_dtype][index])
            stepped_weights.record_agreed_scale(shard.weight)
            if hasattr(shard.weight, "clear_high_precision_init_val"):
                shard.weight.clear_high_precision_init_val()


quantize_master_weights = cast_master_weights_to_fp8


class _Shard(NamedTuple):
    """Describes this rank's part of one weight. It may be empty."""

    weight: Float8Tensor
    master: Tensor  # flat
    target: Tensor  # the uint8 bytes that receive the master, flat too
    holders: tuple[Float8Tensor, ...]  # the tensors that need the new scale


def _amax(shard: _Shard) -> Tensor:
    """Returns the amax of the master in the weight's dtype.

    Rounding keeps the order, so it can come last.
    """
    amaxes = [kernels.amax(matrix) for matrix in _as_matrices(shard.master)]
    if not amaxes:
        return shard.master.new_zeros((), dtype=torch.float32)
    return torch.stack(amaxes).amax().to(shard.weight.dtype).float()


def _write(shard: _Shard, scale: Tensor) -> None:
    quantize = kernels.Quantize(shard.weight._fp8_dtype, scale)
    for values, target in zip(_as_matrices(shard.master), _as_matrices(shard.target)):
        # Through the weight's dtype, which is the way that a weight not held in FP8 goes.
        data, _ = kernels.cast(values.to(shard.weight.dtype), quantize)
        target.copy_(data.view(torch.uint8))
    for holder in shard.holders:
        torch.reciprocal(scale.expand_as(holder._scale_inv), out=holder._scale_inv)
    torch.autograd.graph.increment_version(shard.holders)


def _as_matrices(flat: Tensor) -> list[Tensor]:
    """Returns views of a vector's full rows, and of what is left over. Neither view is empty."""
    cut = len(flat) - len(flat) % _COLUMNS
    matrices = flat[:cut].view(-1, _COLUMNS), flat[cut:].unsqueeze(0)
    return [matrix for matrix in matrices if matrix.numel()]


def _checked_shards(
    weights: Sequence[Float8Tensor],
    masters: Sequence[Tensor | None],
    offsets: Sequence[int | None],
    targets: Sequence[Tensor | None] | None,
) -> list[_Shard]:
    """Checks every argument before anything is written."""
    lists = {"master_weights": masters, "start_offsets": offsets}
    for name, entries in (lists | {"fsdp_shard_model_weights": targets}).items():
        if entries is not None and len(entries) != len(weights):
            raise ValueError(
                f"{name} has {len(entries)} entries for {len(weights)} model_weights. Give one "
                "for each, with None where this rank has no shard."
            )
    shards = []
    for index, (weight, master) in enumerate(zip(weights, masters)):
        _check_is_whole_fp8(f"model_weights[{index}]", weight)
        if master is None:
            nothing = torch.empty(0, dtype=torch.uint8, device=weight.device)
            shards.append(_Shard(weight, nothing, nothing, (weight,)))
            continue
        master = _flat_master(index, master, weight)
        if targets is None:
            target = _own_bytes(index, weight, offsets[index], len(master))
            shards.append(_Shard(weight, master, target, (weight,)))
        else:
            shards.append(_shard_elsewhere(index, weight, master, targets[index]))
    return shards


def _flat_master(index: int, master: Any, weight: Float8Tensor) -> Tensor:
    if not isinstance(master, Tensor) or not master.is_floating_point():
        raise TypeError(
            f"master_weights[{index}] must be a floating-point tensor or None: got "
            f"{_kind_of(master)}."
        )
    if master.device != weight.device:
        raise ValueError(
            f"master_weights[{index}] is on {master.device}, but its weight is on "
            f"{weight.device}. Move it there."
        )
    master = master.detach()
    return (master.dequantize() if isinstance(master, Float8Tensor) else master).reshape(-1)


def _own_bytes(index: int, weight: Float8Tensor, offset: int | None, count: int) -> Tensor:
    if not weight._data.is_contiguous():
        raise ValueError(f"model_weights[{index}] is not contiguous. Pass the parameter itself.")
    if offset is None or not 0 <= offset <= weight.numel() - count:
        raise ValueError(
            f"master_weights[{index}] has {count} elements and starts at {offset}, which is not "
            f"inside its weight of {weight.numel()}. Count start_offsets from each weight's start."
        )
    return weight._data.view(-1)[offset : offset + count]


def _shard_elsewhere(index: int, weight: Float8Tensor, master: Tensor, target: Any) -> _Shard:
    holders: tuple[Float8Tensor, ...] = (weight,)
    if isinstance(target, Float8Tensor) and target._fp8_dtype == weight._fp8_dtype:
        holders, target = (weight, target), target._data
    if not isinstance(target, Tensor) or target.dtype != torch.uint8:
        raise TypeError(
            f"fsdp_shard_model_weights[{index}] must be a uint8 tensor, or a Float8Tensor of "
            f"{weight._fp8_dtype}: got {_kind_of(target)}."
        )
    if target.numel() != len(master) or not target.is_contiguous():
        raise ValueError(
            f"fsdp_shard_model_weights[{index}] must be contiguous, with its master's "
            f"{len(master)} elements: got {_placement(target)}."
        )
    return _Shard(weight, master, target.view(-1), holders)


def _check_is_whole_fp8(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Float8Tensor):
        raise TypeError(
            f"{name} must be a Float8Tensor: got {_kind_of(tensor)}. Build the module inside "
            "fp8_model_init, and pass only its FP8 weights."
        )
    if tensor._span is not None:
        raise ValueError(
            f"{name} is part of a larger Float8Tensor, whose scale it shares. Pass the whole."
        )


def _kind_of(value: Any) -> str:
    kind = type(value).__name__
    return f"a {kind} of {value.dtype}" if isinstance(value, Tensor) else f"a {kind}"


def _placement(tensor: Tensor) -> str:
    order = "contiguous" if tensor.is_contiguous() else f"strides {tensor.stride()}"
    return f"shape {tuple(tensor.shape)}, {order}, on {tensor.device}"
