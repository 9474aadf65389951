"""Finds the recorded operations that a tile can do without, with no change to its bits.

A cast to a wider type and back gives the values that it began with, and so does its gradient.
Float32 adapters under autocast make one before each of their matrix products, of the widest
tensors that a layer has. Torch has to run both casts, but a program can see that they cancel.
And backward need not compute a product whose result it never reads, such as an MLP's last one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..opaque.call import linearized
from .graph import Form, Op, RowValue

_CAST = "aten._to_copy.default"
_ALIGNED = 256  # bytes. A library may choose its kernel by an operand's address.


def cancelling_casts(ops: Sequence[Op], targets: Sequence[RowValue]) -> set[Op]:
    """Returns each pair of casts that cancel, if only a matrix product reads what they give."""
    readers: dict[Op, list[Op | None]] = {op: [] for op in ops}
    for reader in ops:
        for inp in reader.inputs:
            if inp.value is not None:
                is_passed_on = not inp.value.is_watched and (
                    inp.requires_grad == inp.value.requires_grad
                )
                readers[inp.value.op].append(reader if is_passed_on else None)
    for target in targets:
        readers[target.op].append(None)

    def only_reader(op: Op) -> Op | None:
        reader = readers[op][0] if len(readers[op]) == 1 else None
        is_alias = reader is not None and reader.form is Form.VIEW and reader.saves_nothing
        return only_reader(reader) if reader is not None and is_alias else reader

    found: set[Op] = set()
    for up in filter(_widens, ops):
        down = only_reader(up)
        if down is None or down.name != _CAST or down.results[0][1] != up.inputs[0].dtype:
            continue
        if (product := only_reader(down)) is not None and product.form is Form.GEMM:
            found |= {up, down}
    return found


def _widens(op: Op) -> bool:
    is_half = op.inputs[0].dtype in (torch.bfloat16, torch.float16)
    return op.name == _CAST and is_half and op.results[0][1] == torch.float32


def uncast(tile: Tensor) -> Tensor:
    """Stands for either cast, with a node of its own and the layout that a cast would give."""
    is_as_new = tile.is_contiguous() and tile.storage_offset() * tile.itemsize % _ALIGNED == 0
    return tile.view_as(tile) if is_as_new else tile.clone()


class UnreadProducts:
    """Stands in for the products whose results one backward over the tiles does not read."""

    def __init__(self, ops: Sequence[Op], live: set[Op]) -> None:
        read: set[Op] = set()
        for op in reversed(ops):
            if op in read or not op.saves_nothing or op.trained_weights or op not in live:
                read.update(inp.value.op for inp in op.inputs if inp.value is not None)
        self._ops = {op for op in live - read if op.form is Form.GEMM or op.is_linear}
        self._pull_backs: dict[tuple[Op, int], Callable[[Tensor], Tensor]] = {}

    def __contains__(self, op: Op) -> bool:
        return op in self._ops

    def stand_in(self, op: Op, operands: Sequence[Tensor]) -> Tensor:
        """Returns zeros that have the result's place in the graph."""
        rows, *weights = operands
        if not len(rows):
            return op.function(*operands)[0]
        if op.form is Form.GEMM:
            return _Unread.apply(rows, op, lambda gradient: gradient.mm(weights[0].t()))
        if (key := (op, len(rows))) not in self._pull_backs:
            self._pull_backs[key] = linearized(op.function, rows, weights)
        return _Unread.apply(rows, op, self._pull_backs[key])


class _Unread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, op: Op, pull_back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.pull_back, ((width, dtype),) = pull_back, op.results
        return rows.new_zeros((), dtype=dtype).expand(len(rows), width)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.pull_back(gradient), None, None
