"""The weights' gradients, each of which is a sum over all the rows.

Note [Exact sums]
Adding up what each tile contributes would round otherwise than the whole does. So an exact run
*gathers* the operands of each such sum from the tiles, and then takes it at once. If they do not
all fit, the tiles run several times, and each *round* gathers some of them. A GEMM's operands can
be cut by columns, since each column of its result has a sum of its own.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch import autograd_state
from .graph import Form, Input, Op

_COLUMN_ALIGNMENT = 64
_MOST_ROUNDS = 16  # give or take: more rounds would save memory, but take far too long
# Running an operation again under autograd also makes its result, and one product of that size.
_COPIES_TO_RUN_AGAIN = 3


class SumPart(NamedTuple):
    """The gradients of one operation's weights, for some columns of its result."""

    op: Op
    columns: range

    def columns_of(self, inp: Input) -> slice:
        """Returns the columns of ``inp`` that this part reads."""
        is_cut = inp.width == self.op.results[0][0] and self.op.form is Form.ELEMENTWISE
        return slice(self.columns.start, self.columns.stop) if is_cut else slice(0, inp.width)


def _name(inp: Input, piece: slice) -> tuple[object, ...]:
    assert inp.value is not None
    return inp.value.base.key, piece.start, piece.stop


def bytes_of(parts: Sequence[SumPart]) -> int:
    """Returns the bytes of the operands that ``parts`` need. They may have some in common."""
    sizes: dict[tuple[object, ...], int] = {}
    for part in parts:
        op, rows = part.op, part.op.rows.count
        copies = 1 if op.form is Form.GEMM else _COPIES_TO_RUN_AGAIN
        sizes[op, part.columns] = rows * copies * len(part.columns) * op.results[0][1].itemsize
        for inp in op.inputs:
            if inp.value is not None:
                piece = part.columns_of(inp)
                sizes[_name(inp, piece)] = rows * (piece.stop - piece.start) * inp.dtype.itemsize
    return sum(sizes.values())


def whole_bytes(ops: Sequence[Op]) -> int:
    """Returns the bytes to gather, if one round is to take the sums of all of ``ops``."""
    return bytes_of([SumPart(op, range(op.results[0][0])) for op in ops])


def least_bytes(ops: Sequence[Op]) -> int:
    """Returns the bytes that ``rounds`` gathers at once, however few are available."""
    floor = whole_bytes(ops) // _MOST_ROUNDS
    needs = [
        bytes_of([SumPart(op, range(0))]) + floor if _can_be_cut(op) else whole_bytes([op])
        for op in ops
    ]
    return max(needs, default=0)


def rounds(ops: Sequence[Op], available: int) -> list[list[SumPart]]:
    """Splits the sums into rounds that fit. There is always one, for the rows' own gradients."""
    found: list[list[SumPart]] = [[]]
    for op in reversed(ops):
        width, start = op.results[0][0], 0
        while start < width:
            stop = _last_column(found[-1], op, start, available)
            if stop == start and found[-1]:
                found.append([])
                continue
            if stop == start:
                stop = min(width, start + _COLUMN_ALIGNMENT) if _can_be_cut(op) else width
            found[-1].append(SumPart(op, range(start, stop)))
            start = stop
    return found


def _last_column(others: Sequence[SumPart], op: Op, start: int, available: int) -> int:
    """Returns where a part that begins at ``start`` must stop, to fit beside ``others``."""

    def total(stop: int) -> int:
        return bytes_of([*others, SumPart(op, range(start, stop))])

    width = op.results[0][0]
    if total(width) <= available:
        return width
    if not _can_be_cut(op):
        return start
    columns = max(0, available - total(start)) // (total(start + 1) - total(start))
    stop = min(start + columns, width - _COLUMN_ALIGNMENT)
    return max(start, stop // _COLUMN_ALIGNMENT * _COLUMN_ALIGNMENT)


def _can_be_cut(op: Op) -> bool:
    widths = {inp.width for inp in op.trained_weights}
    return op.form is Form.GEMM or (op.form is Form.ELEMENTWISE and widths == {op.results[0][0]})


class ExactSums:
    """Owns one round's gathered operands. See Note [Exact sums]."""

    def __init__(self, parts: Sequence[SumPart], totals: dict[Input, Tensor]) -> None:
        self.ops: dict[Op, list[SumPart]] = {}  # those whose operands and gradients it takes
        for part in parts:
            self.ops.setdefault(part.op, []).append(part)
        self._totals = totals
        self._gathered: dict[tuple[object, ...], Tensor] = {}
        self._filled: dict[tuple[object, ...], slice] = {}  # the rows last written to each
        self.leaves: set[Input] = set()  # the weights whose gradients autograd finds on each tile

    def take_operands(self, op: Op, operands: Sequence[Tensor], span: slice) -> None:
        for part in self.ops[op]:
            for inp, operand in zip(op.inputs, operands):
                if inp.value is not None:
                    piece = part.columns_of(inp)
                    self._gather(_name(inp, piece), operand[:, piece], op, span)

    def take_gradient(self, op: Op, gradient: Tensor, span: slice) -> None:
        for part in self.ops[op]:
            piece = gradient[:, part.columns.start : part.columns.stop]
            # An expanded one, as from ``sum()``, stays so: torch adds it up in another order.
            piece = piece if piece.stride(1) else piece[:, :1]
            if piece.stride(0):
                self._gather((op, part.columns), piece, op, span)
            else:
                self._gathered[op, part.columns] = piece[:1]

    def finish(self, matrices: Mapping[Input, Tensor]) -> None:
        for part in itertools.chain(*self.ops.values()):
            op = part.op
            if (gradient := self._gathered.pop((op, part.columns), None)) is None:
                continue
            operands = []
            for inp in op.inputs:
                piece = part.columns_of(inp)
                if inp.value is not None:
                    operands.append(self._gathered[_name(inp, piece)])
                else:
                    operands.append(matrices[inp][..., piece] if inp.shape else matrices[inp])
            sum_up = self._sum_gemm if op.form is Form.GEMM else self._sum_by_autograd
            sum_up(part, operands, gradient.expand(op.rows.count, len(part.columns)))
        self._gathered.clear()

    def _sum_gemm(self, part: SumPart, operands: Sequence[Tensor], gradient: Tensor) -> None:
        """Takes a GEMM's weight gradients with the very calls that autograd makes."""
        rows, matrix, *_ = operands
        _, matrix_input, *bias_input = part.op.inputs
        columns = slice(part.columns.start, part.columns.stop)
        if matrix_input.requires_grad:
            if matrix_input not in self._totals:
                self._totals[matrix_input] = _like(matrix, matrix.dtype, torch.empty)
            target = self._totals[matrix_input][:, columns]
            if _is_transposed(matrix):
                torch.mm(gradient.t(), rows, out=target.t())
            else:
                target.copy_(rows.t().mm(gradient))
        for inp, bias in zip(bias_input, operands[2:]):
            if inp.requires_grad:
                self._totals.setdefault(inp, torch.empty_like(bias))[columns] = gradient.sum(0)

    def _sum_by_autograd(self, part: SumPart, operands: Sequence[Tensor], gradient: Tensor) -> None:
        op, totals = part.op, self._totals
        leaves = {inp: operand.detach() for inp, operand in zip(op.inputs, operands)}
        weights = [leaves[inp].requires_grad_() for inp in op.trained_weights]
        with torch.enable_grad():
            result = op.function(*leaves.values())[0]
        found = autograd_state.gradients([result], [gradient], weights)
        for inp, piece in zip(op.trained_weights, found):
            if piece.shape == inp.shape:
                totals[inp] = piece
            else:
                total = totals.setdefault(inp, piece.new_empty(inp.shape))
                total[..., part.columns_of(inp)] = piece

    def _gather(self, name: tuple[object, ...], piece: Tensor, op: Op, span: slice) -> None:
        if name not in self._gathered:  # the tiles may skip rows, which then count for nothing
            self._gathered[name] = piece.new_zeros(op.rows.count, piece.size(1))
        if self._filled.get(name) != span:
            self._gathered[name][span] = piece.detach()
            self._filled[name] = span


class RunningSums:
    """Owns the sums of what each tile contributes, which it keeps in float32 at least."""

    def __init__(
        self, ops: Sequence[Op], matrices: Mapping[Input, Tensor], totals: dict[Input, Tensor]
    ) -> None:
        self._totals = totals
        self._rows: dict[Op, Tensor] = {}  # each GEMM's input, in the tile that is running
        weights = [inp for op in ops for inp in op.trained_weights]
        self._sums = {inp: _like(matrices[inp], _wide(inp.dtype), torch.zeros) for inp in weights}
        self.ops = {op for op in ops if op.form is Form.GEMM}
        self.leaves = set(self._sums) - {inp for op in self.ops for inp in op.inputs}

    @staticmethod
    def bytes_for(ops: Sequence[Op]) -> int:
        wider = [inp for op in ops for inp in op.trained_weights if _wide(inp.dtype) != inp.dtype]
        return sum(inp.shape.numel() * _wide(inp.dtype).itemsize for inp in wider)

    def take_operands(self, op: Op, operands: Sequence[Tensor], span: slice) -> None:
        self._rows[op] = operands[0].detach()

    def take_gradient(self, op: Op, gradient: Tensor, span: slice) -> None:
        rows = self._rows.pop(op)
        _, matrix, *bias = op.inputs
        if (total := self._sums.get(matrix)) is not None:
            if _is_transposed(total):
                _add_product(total.t(), gradient.t(), rows)
            else:
                _add_product(total, rows.t(), gradient)
        if bias and (total := self._sums.get(bias[0])) is not None:
            total += gradient.sum(0, dtype=total.dtype)

    def take_weight_gradient(self, weight: Input, gradient: Tensor) -> None:
        self._sums[weight] += gradient

    def finish(self, matrices: Mapping[Input, Tensor]) -> None:
        while self._sums:
            inp, total = self._sums.popitem()
            self._totals[inp] = total.to(inp.dtype)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _is_transposed(matrix: Tensor) -> bool:
    return matrix.dim() == 2 and matrix.stride() == (1, matrix.size(0))


def _like(weight: Tensor, dtype: torch.dtype, make: Callable[..., Tensor]) -> Tensor:
    """Returns a new tensor, laid out as autograd lays out the gradient of ``weight``."""
    if _is_transposed(weight):
        return make(weight.shape[::-1], dtype=dtype, device=weight.device).t()
    return make(weight.shape, dtype=dtype, device=weight.device)
