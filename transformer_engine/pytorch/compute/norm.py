"""Computes LayerNorm and RMSNorm over the last dimension, with the cast for the next GEMM."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .. import kernels
from ..quantization.casts import NO_CAST, Cast, Operand


class Normalized(NamedTuple):
    operand: Operand
    unrounded: Tensor | None  # the result before its cast, if that was asked for
    mean: Tensor | None
    rstd: Tensor


class NormOp(NamedTuple):
    kind: kernels.Norm
    cast: Cast = NO_CAST
    returns_unrounded: bool = False

    def forward(self, x: Tensor, gamma: Tensor, beta: Tensor | None) -> Normalized:
        quantize = None if self.returns_unrounded else self.cast.fused
        y, mean, rstd = kernels.norm(x, gamma, beta, self.kind, quantize)
        return Normalized(self.cast(y), y if self.returns_unrounded else None, mean, rstd)

    def replay(self, result: Operand) -> Callable[..., Operand]:
        """Returns a function of the forward's arguments that gives ``result`` again."""
        again = self if self.cast is NO_CAST else self._replace(cast=self.cast.again(result))
        return again._operand

    def _operand(self, x: Tensor, gamma: Tensor, beta: Tensor | None) -> Operand:
        return self.forward(x, gamma, beta).operand

    def backward(
        self, dy: Tensor, x: Tensor, gamma: Tensor, mean: Tensor | None, rstd: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the gradients of x, gamma and beta."""
        return kernels.norm_backward(dy, x, gamma, mean, rstd, self.kind)
