"""Defines how an operand reaches a GEMM: as it is, or in FP8 with a scale."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...common.recipe import Format, Recipe
from .. import kernels
from ..common_types import ProcessGroup
from ..kernels import Quantize

FORWARD_DTYPE = torch.float8_e4m3fn


def gradient_dtype(recipe: Recipe) -> torch.dtype:
    return torch.float8_e5m2 if recipe.fp8_format is Format.HYBRID else torch.float8_e4m3fn


class Operand(NamedTuple):
    """Holds a matrix on its way to a GEMM. If it has scales, its value is ``data * scale_inv``."""

    data: Tensor
    scale_inv: Tensor | None = None
    scale: Tensor | None = None
    transposed: Tensor | None = None  # a contiguous copy of data.T, if the cast made one
    # The parameters that data is a join or a cast of. They are saved in its place, since they
    # take up no more memory. Restored from them, data is in high precision even if it has a scale.
    parts: tuple[Tensor, ...] = ()

    def matrices(self) -> tuple[Tensor, ...]:
        """Returns the tensors that are saved in place of ``data``."""
        return self.parts or (self.data,)

    def tensors(self) -> tuple[Tensor | None, ...]:
        """Returns all that has to be saved: plain data alone, or ``matrices`` and two scales."""
        if self.parts:
            return *self.parts, self.scale_inv, self.scale
        return (self.data,) if self.scale_inv is None else (self.data, self.scale_inv, None)

    @classmethod
    def from_tensors(cls, tensors: Sequence[Any]) -> "Operand":
        *matrices, scale_inv, scale = tensors
        return cls(matrices[0] if len(matrices) == 1 else torch.cat(matrices), scale_inv, scale)

    def fp8(self) -> Tensor:
        """Returns the data in FP8. A weight that was saved as its parameter is cast again."""
        if self.data.itemsize == 1:
            return self.data
        return kernels.cast(self.data, self._forwards_cast())[0]

    def transposed_fp8(self) -> Tensor:
        """Returns the data in FP8, transposed.

        FP8 hardware wants the summed dimension contiguous in both operands.
        """
        if self.transposed is not None:
            return self.transposed
        if self.data.itemsize == 1:
            return kernels.transpose(self.data)
        return kernels.cast_transposed(self.data, self._forwards_cast())

    def _forwards_cast(self) -> Quantize:
        assert self.scale is not None
        return Quantize(FORWARD_DTYPE, self.scale)

    def gemm_scale(self) -> Tensor:
        """Returns ``scale_inv`` on the 16-byte boundary that cuBLASLt wants.

        A caller's may not be on one.
        """
        assert self.scale_inv is not None
        return self.scale_inv.clone() if self.scale_inv.storage_offset() % 4 else self.scale_inv


class Cast:
    """Leaves operands in high precision. The subclasses turn them into FP8."""

    @property
    def fused(self) -> Quantize | None:
        """Returns what to ask of the kernel that produces the operand, if the scale is known."""
        return None

    def __call__(self, x: Tensor, transposed: bool = False) -> Operand:
        """Returns the operand for ``x``.

        ``x`` is in FP8 already if the kernel that produced it was given ``fused``.
        """
        return Operand(x)

    def again(self, result: Operand | None = None) -> "Cast":
        """Returns a cast that repeats this one bit for bit, recording no amax.

        Given this cast's ``result``, it also runs no collective.
        """
        return NO_CAST


NO_CAST = Cast()


@dataclass(frozen=True)
class CalibrationCast(Cast):
    """Records the amax, and leaves the operand in high precision."""

    amax: Tensor

    def __call__(self, x: Tensor, transposed: bool = False) -> Operand:
        self.amax.copy_(torch.maximum(self.amax, kernels.amax(x)))
        return Operand(x)


@dataclass(frozen=True)
class KnownScale(Cast):
    """Casts with a scale that was chosen beforehand and is never changed in place."""

    quantize: Quantize
    scale_inv: Tensor
    fuses: bool = True

    @classmethod
    def of(cls, result: Operand) -> "KnownScale":
        """Returns the cast that gives an operand of the forward pass again."""
        assert result.scale is not None and result.scale_inv is not None
        return cls(Quantize(FORWARD_DTYPE, result.scale), result.scale_inv)

    @property
    def fused(self) -> Quantize | None:
        return self.quantize if self.fuses else None

    def __call__(self, x: Tensor, transposed: bool = False) -> Operand:
        is_cast = x.dtype == self.quantize.dtype
        data, flipped = (x, None) if is_cast else kernels.cast(x, self.quantize, transposed)
        return Operand(data, self.scale_inv, self.quantize.scale, flipped)

    def again(self, result: Operand | None = None) -> Cast:
        return KnownScale(self.quantize._replace(amax=None), self.scale_inv, self.fuses)


@dataclass(frozen=True)
class CurrentScale(Cast):
    """Casts with the scale that just fits the operand."""

    dtype: torch.dtype
    power_of_two: bool = False
    group: ProcessGroup | None = None  # ranks whose shards are gathered later need one scale

    def __call__(self, x: Tensor, transposed: bool = False) -> Operand:
        amax = kernels.amax(x)
        if self.group is not None:
            dist.all_reduce(amax, dist.ReduceOp.MAX, group=self.group)
        return Operand(*kernels.cast_to_fit(x, amax, self.dtype, self.power_of_two, transposed))

    def again(self, result: Operand | None = None) -> Cast:
        if result is None:
            return self
        assert result.scale is not None and result.scale_inv is not None
        # The forward was not fused, and a fused producer may round differently.
        return KnownScale(Quantize(self.dtype, result.scale), result.scale_inv, fuses=False)


class GemmCasts(NamedTuple):
    """Holds the casts of one linear map. The gradient's is chosen when backward gets there."""

    input: Cast = NO_CAST
    weight: Cast = NO_CAST
    grad: Callable[[], Cast] = lambda: NO_CAST

    @property
    def is_fp8(self) -> bool:
        return isinstance(self.weight, (KnownScale, CurrentScale))

    def again(self) -> "GemmCasts":
        return GemmCasts(self.input.again(), self.weight.again(), self.grad)


NO_CASTS = GemmCasts()
