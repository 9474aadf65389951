"""One linear map of a module: which parameters it has, and how it becomes an op for one call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..compute.linear import LinearOp
from ..quantization.casts import Cast, GemmCasts, Operand
from ..tensor import Float8Tensor


@dataclass(frozen=True)
class Projection:
    """Holds names, not parameters: Megatron, FSDP and peft all replace parameters later."""

    weight_names: tuple[str, ...]
    bias_names: tuple[str, ...]  # empty if there is no bias
    parallel_mode: str | None
    returns_bias: bool  # the caller adds it


class BoundProjection(NamedTuple):
    """A projection, ready for one call."""

    op: LinearOp
    weight: Tensor  # for autograd to send the gradient to
    operand: Operand  # the same values, as the GEMMs take them
    bias: Tensor | None


def joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts))


def weight_operand(
    weight: Tensor, parts: tuple[Tensor, ...], casts: GemmCasts, dtype: torch.dtype
) -> Operand:
    if isinstance(weight, Float8Tensor):
        if casts.is_fp8:
            return weight._operand()
        return Operand(weight._values(dtype))
    if casts.is_fp8:
        return _cast(weight, casts.weight)
    _cast(weight, casts.weight)  # calibration, if any
    if weight.dtype != dtype:
        return Operand(weight.detach().to(dtype))
    is_plain_join = len(parts) > 1 and not isinstance(parts[0], Float8Tensor)
    return Operand(weight, parts=parts if is_plain_join else ())


def _cast(weight: Tensor, cast: Cast) -> Operand:
    with torch.no_grad():
        return cast(weight)
