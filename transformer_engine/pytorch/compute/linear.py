"""Runs a linear map's GEMMs, and the communication that overlaps them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..distributed.layouts import LOCAL, Layout
from ..quantization.casts import GemmCasts, Operand
from . import gemm, wgrad

WeightGradients = Callable[..., Sequence[Tensor | None]]  # a function of operands


class NeededGradients(NamedTuple):
    """Says which gradients backward has to compute."""

    input: bool
    weight: bool
    bias: bool


class LinearOp(NamedTuple):
    """Computes ``y = x @ weight.T + bias``.

    ``x`` is ``[rows, in]``, and the weight is ``[out, in]``.
    """

    dtype: torch.dtype
    layout: Layout
    casts: GemmCasts
    needs: NeededGradients
    parameters: tuple[Tensor, ...]  # the weight, or the pieces that it is split into
    fuses_wgrad: bool
    is_first_microbatch: bool
    # If given, it is handed the weight's GEMM and its operands, to run later.
    delay: Callable[[WeightGradients, Sequence[Operand]], None] | None = None

    def forward(self, x: Operand, weight: Operand, bias: Tensor | None) -> Tensor:
        if self.layout is LOCAL:
            return gemm.output(x, weight, bias, self.dtype)
        x = x._replace(data=self.layout.gather_input(x.data).wait())
        if bias is not None and self.layout.adds_bias_after_reduction:
            return self.layout.reduce_output(gemm.output(x, weight, None, self.dtype)).add_(bias)
        return self.layout.reduce_output(gemm.output(x, weight, bias, self.dtype))

    def prepare_gradient(self, dy: Tensor) -> tuple[Operand, Tensor | None]:
        """Returns ``dy`` ready for the GEMMs, and the gradient of the bias."""
        dbias = dy.sum(0) if self.needs.bias else None
        if not (self.needs.input or self.needs.weight):
            return Operand(dy), dbias
        whole = self.layout.gather_grad_output(dy.contiguous())
        return self.casts.grad()(whole, transposed=self.needs.weight), dbias

    def backward(
        self, dy: Operand, x: Operand | None, weight: Operand | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Returns the gradients of the input and the weight, each if its operand is given."""
        if self.layout is LOCAL:
            return (
                None if weight is None else gemm.input_gradient(dy, weight, self.dtype),
                None if x is None else self.weight_gradient(dy, x),
            )
        dx = dweight = None
        whole_x = None if x is None else self.layout.gather_input(x.data)  # overlaps the next GEMM
        if weight is not None:  # and this reduction overlaps the one after
            dx = self.layout.reduce_grad_input(gemm.input_gradient(dy, weight, self.dtype))
        if x is not None and whole_x is not None:
            dweight = self.weight_gradient(dy, x._replace(data=whole_x.wait()))
        return None if dx is None else dx.wait(), dweight

    def weight_gradient(self, dy: Operand, x: Operand) -> Tensor | None:
        """Returns the weight's gradient.

        If that goes to ``main_grad``, it returns what autograd is to see in its place.
        """
        if self.delay is not None:
            at_once = self._replace(delay=None)
            self.delay(lambda dy, x: [at_once.weight_gradient(dy, x)], (dy, x))
            return None
        if self.fuses_wgrad:
            return wgrad.accumulate(self.parameters[0], dy, x, self.is_first_microbatch)
        return gemm.weight_gradient(dy, x, self.dtype)
