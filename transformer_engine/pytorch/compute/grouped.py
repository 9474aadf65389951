"""Runs several linear maps side by side, each on its own run of the input's rows."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch import kernel_calls
from ..quantization.casts import NO_CAST, Operand
from ..uploads import upload
from . import gemm
from .linear import LinearOp

_ALIGNMENT = 8  # elements: the grouped kernel wants every row on a 16-byte boundary
_MOST_GROUPS = 1023  # that it takes
# It wants the weights in one tensor. Copying a larger one there takes longer than a launch does.
_LARGEST_STACKED = 32 * 2**20  # bytes

Gradients = list[Tensor | None]  # one for each expert


class GroupedOp(NamedTuple):
    """Applies expert ``i``'s linear map to the next ``splits[i]`` rows of ``[rows, in]``.

    The GEMMs go to torch's grouped kernel where it can take them, and otherwise one by one.
    """

    experts: tuple[LinearOp, ...]
    splits: tuple[int, ...]  # empty if only the device knows them
    ends: Tensor | None  # of the runs, on the device, if the grouped kernel can be used

    @classmethod
    def of(
        cls, experts: Sequence[LinearOp], splits: Sequence[int] | Tensor, x: Tensor
    ) -> "GroupedOp":
        """Takes ``splits`` as a tensor on the device only if ``needs_no_loop``."""
        if isinstance(splits, Tensor):
            return cls(tuple(experts), (), splits.cumsum(0, dtype=torch.int32))
        ends = None
        if _can_group(experts, x):
            on_host = torch.tensor([*itertools.accumulate(splits)], dtype=torch.int32, device="cpu")
            ends = upload(on_host, x)
        return cls(tuple(experts), tuple(splits), ends)

    def cast_input(self, x: Tensor) -> Operand:
        """Returns one operand for all experts.

        In FP8, row ``i`` of its scales is expert ``i``'s.
        """
        if self.experts[0].casts.input is NO_CAST:
            return Operand(x)
        runs = [op.casts.input(run) for op, run in zip(self.experts, x.split(self.splits))]
        if runs[0].scale_inv is None:
            return Operand(x)
        data = torch.cat([run.data.view(torch.uint8) for run in runs]).view(runs[0].data.dtype)
        # Four copies of each scale put them 16 bytes apart, where cuBLASLt can read them.
        return Operand(data, torch.stack([run.gemm_scale() for run in runs])[:, None].repeat(1, 4))

    def cast_input_again(self, x: Tensor) -> Operand:
        """Repeats ``cast_input`` with the same bits, and records no amax."""
        experts = tuple(op._replace(casts=op.casts.again()) for op in self.experts)
        return self._replace(experts=experts).cast_input(x)

    def forward(self, x: Operand, *parameters: Any) -> Tensor:
        """Applies each expert to its rows.

        ``parameters`` are each expert's weight as an operand, and then each one's bias.
        """
        weights, biases = parameters[: len(self.experts)], parameters[len(self.experts) :]
        if self._stacks(weights):
            y = F.grouped_mm(_aligned(x.data), _stacked(weights).mT, offs=self.ends)
            return y if biases[0] is None else y.add_(self._for_each_row(biases, len(y)))
        y = x.data.new_empty(len(x.data), len(weights[0].data), dtype=self.experts[0].dtype)
        for out, run, weight, bias in zip(y.split(self.splits), self._runs(x), weights, biases):
            if len(out):
                gemm.output_into(out, run, weight, bias)
        return y

    def backward(
        self, dy: Tensor, x: Operand | None, weights: Sequence[Operand] | None
    ) -> tuple[Tensor | None, Gradients, Gradients]:
        """Returns the gradients of the input, the weights and the biases.

        The first needs ``weights``, and the second ``x``. An expert with no rows gets zeros.
        """
        dy = _aligned(dy.contiguous())
        if self.ends is None:
            pairs = [
                op.prepare_gradient(run) for op, run in zip(self.experts, dy.split(self.splits))
            ]
            grads, dbiases = [grad for grad, _ in pairs], [dbias for _, dbias in pairs]
        else:
            grads, dbiases = [], self._bias_gradients(dy)
        dx = None if weights is None else self._input_gradient(dy, grads, weights)
        dweights: Gradients = [None] * len(self.experts)
        if x is not None:
            first = self.experts[0]
            operands = [x, *grads] if first.casts.is_fp8 else [x, Operand(dy)]
            if first.delay is None:
                dweights = self._weight_gradients(*operands)
            else:
                at_once = tuple(op._replace(delay=None) for op in self.experts)
                first.delay(self._replace(experts=at_once)._delayed_gradients, operands)
        return dx, dweights, dbiases

    def _input_gradient(
        self, dy: Tensor, grads: Sequence[Operand], weights: Sequence[Operand]
    ) -> Tensor:
        if self._stacks(weights):
            return F.grouped_mm(dy, _stacked(weights), offs=self.ends)
        dx = dy.new_empty(len(dy), weights[0].data.size(1))
        grads = grads or self._runs(Operand(dy))
        for out, grad, weight in zip(dx.split(self.splits), grads, weights):
            if len(out):
                gemm.input_gradient_into(out, grad, weight)
        return dx

    def _weight_gradients(self, x: Operand, *dy: Operand) -> Gradients:
        """Returns each expert's weight gradient. ``dy`` is one matrix, or in FP8 one for each.

        Fused accumulation goes one expert at a time: the grouped kernel cannot add to
        ``main_grad``, or give float32.
        """
        if self.ends is None or self.experts[0].fuses_wgrad:
            grads = dy if self.experts[0].casts.is_fp8 else self._runs(dy[0])
            return [
                op.weight_gradient(grad, run) if op.needs.weight else None
                for op, grad, run in zip(self.experts, grads, self._runs(x))
            ]
        products = self._summed_over_runs(dy[0].data, _aligned(x.data))
        return [each if op.needs.weight else None for op, each in zip(self.experts, products)]

    def _delayed_gradients(self, *operands: Operand) -> Gradients:
        if self.ends is not None:  # the caller may be on another stream by now
            self.ends.record_stream(torch.cuda.current_stream(self.ends.device))
        return self._weight_gradients(*operands)

    def _bias_gradients(self, dy: Tensor) -> Gradients:
        if not any(op.needs.bias for op in self.experts):
            return [None] * len(self.experts)
        sums = self._summed_over_runs(dy.new_ones(len(dy), _ALIGNMENT), dy)
        return [each[0] if op.needs.bias else None for op, each in zip(self.experts, sums)]

    def _summed_over_runs(self, left: Tensor, right: Tensor) -> Sequence[Tensor]:
        """Returns ``left.T @ right`` for each run.

        An empty run's is zeroed here, because the kernel is not trusted to fill it.
        """
        assert self.ends is not None
        stacked = F.grouped_mm(left.t(), right, offs=self.ends)
        if not self.splits:
            is_empty = self.ends.diff(prepend=self.ends.new_zeros(1)) == 0
            stacked.masked_fill_(is_empty[:, None, None], 0)
        products = stacked.unbind()
        for product, rows in zip(products, self.splits):
            if not rows:
                product.zero_()
        return products

    def _stacks(self, weights: Sequence[Operand]) -> bool:
        return self.ends is not None and weights[0].data.nbytes <= _LARGEST_STACKED

    def _runs(self, x: Operand) -> list[Operand]:
        runs = x.data.split(self.splits)
        if x.scale_inv is None:
            return [*map(Operand, runs)]
        return [*map(Operand, runs, x.scale_inv[:, 0].unbind())]

    def _for_each_row(self, biases: Sequence[Tensor], rows: int) -> Tensor:
        assert self.ends is not None
        row = torch.arange(rows, dtype=torch.int32, device=self.ends.device)
        return torch.stack(tuple(biases))[torch.searchsorted(self.ends, row, right=True)]


def needs_no_loop(experts: Sequence[LinearOp], x: Tensor) -> bool:
    """Returns whether the grouped kernel runs every GEMM, so the host need not know the splits."""
    first = experts[0]
    nbytes = first.parameters[0].numel() * first.dtype.itemsize
    is_plain = first.casts.input is NO_CAST and not first.fuses_wgrad
    return is_plain and nbytes <= _LARGEST_STACKED and _can_group(experts, x)


def _can_group(experts: Sequence[LinearOp], x: Tensor) -> bool:
    first = experts[0]
    return (
        kernel_calls.is_one_grouped_kernel(x.device, first.dtype)
        and not first.casts.is_fp8
        and 1 < len(experts) <= _MOST_GROUPS
        and x.numel() > 0
        and not any(size % _ALIGNMENT for size in first.parameters[0].shape)
    )


def _stacked(weights: Sequence[Operand]) -> Tensor:
    return torch.stack([weight.data for weight in weights])


def _aligned(matrix: Tensor) -> Tensor:
    return matrix.clone() if matrix.storage_offset() % _ALIGNMENT else matrix
