"""Describes one linear map of a module: its parameters, and how it becomes an op for one call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..compute.linear import LinearOp
from ..quantization.casts import NO_CASTS, GemmCasts, Operand
from ..tensor import Float8Tensor


@dataclass(frozen=True)
class Projection:
    """Names one linear map's parameters.

    It holds names, and not the parameters, because Megatron, FSDP and peft all replace those later.
    """

    weight_names: tuple[str, ...]
    bias_names: tuple[str, ...]  # empty if there is no bias
    parallel_mode: str | None
    returns_bias: bool  # the caller adds it


class BoundProjection(NamedTuple):
    """Holds a projection's op and tensors, ready for one call."""

    op: LinearOp
    weight: Tensor  # for autograd to send the gradient to
    operand: Operand  # the same values, as the GEMMs take them
    bias: Tensor | None


def joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts))


def weight_operand(
    weight: Tensor, parts: tuple[Tensor, ...], casts: GemmCasts, dtype: torch.dtype
) -> Operand:
    if casts is NO_CASTS and type(weight) is nn.Parameter and weight.dtype is dtype:
        return Operand(weight)
    if isinstance(weight, Float8Tensor):
        if casts.is_fp8:
            return weight._operand()
        return Operand(weight._values(dtype))
    with torch.no_grad():
        operand = casts.weight(weight)
    if not casts.is_fp8 and weight.dtype != dtype:
        return Operand(weight.detach().to(dtype))
    is_derived = casts.is_fp8 or len(parts) > 1
    is_from_plain_parts = is_derived and not isinstance(parts[0], Float8Tensor)
    return operand._replace(parts=parts) if is_from_plain_parts else operand
