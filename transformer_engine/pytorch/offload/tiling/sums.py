"""The weights' gradients, each of which is a sum over all the rows.

Note [Exact sums]
Adding up what each tile contributes would round otherwise than the whole does. So an exact run
*gathers* the operands of each such sum from the tiles, and then takes it at once. If they do not
all fit, the tiles run several times, and each *round* gathers some of them. A large one is cut by
columns, since each column of a GEMM's result has a sum of its own.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch import autograd_state
from .graph import ALIGNMENT, Form, Input, Op, is_transposed
from .trials import RandomTensor, Trial

MOST_ROUNDS = 16  # give or take: more rounds would save memory, but take far too long
# Running an operation again under autograd also makes its result, and one product of that size.
COPIES_TO_RUN_AGAIN = 3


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
        copies = 1 if op.form is Form.GEMM else COPIES_TO_RUN_AGAIN
        sizes[op, part.columns] = rows * copies * len(part.columns) * op.results[0][1].itemsize
        for inp in op.inputs:
            if inp.value is not None:
                piece = part.columns_of(inp)
                sizes[_name(inp, piece)] = rows * (piece.stop - piece.start) * inp.dtype.itemsize
    return sum(sizes.values())


def whole_bytes(ops: Sequence[Op]) -> int:
    """Returns the bytes to gather, if one round is to take the sums of all of ``ops``."""
    return bytes_of([SumPart(op, range(op.results[0][0])) for op in ops])


def column_bytes(op: Op) -> int:
    """Returns the bytes to gather for each column of its result."""
    first, second = (bytes_of([SumPart(op, range(count))]) for count in (0, 1))
    return second - first


def can_be_cut(op: Op) -> bool:
    widths = {inp.width for inp in op.trained_weights}
    return op.form is Form.GEMM or (op.form is Form.ELEMENTWISE and widths == {op.results[0][0]})


def cut(op: Op, columns: int) -> list[SumPart]:
    """Returns parts of so many columns. The last takes any rest that is too narrow."""
    width = op.results[0][0]
    starts = range(0, max(1, width - ALIGNMENT + 1), columns)
    return [SumPart(op, each) for each in map(range, starts, [*starts[1:], width])]


def rounds(parts: Sequence[SumPart], available: int) -> list[list[SumPart]]:
    """Splits ``parts`` into rounds that fit. There is always one, for the rows' own gradients."""
    found: list[list[SumPart]] = [[]]
    for part in parts:
        if found[-1] and bytes_of([*found[-1], part]) > available:
            found.append([])
        found[-1].append(part)
    return found


def trial_of(parts: Sequence[SumPart]) -> Trial:
    """Returns the trial of taking one operation's sums in these parts."""
    op, lengths = parts[0].op, tuple(len(part.columns) for part in parts)
    rows, (width, dtype) = op.rows.count, op.results[0]

    def operand(inp: Input) -> RandomTensor:
        shape = [rows, inp.width] if inp.by_rows else [*inp.shape]
        if inp.width == width and not (op.form is Form.GEMM and inp.by_rows):
            shape[-1] = -1
        return RandomTensor(tuple(shape), inp.dtype, inp.device, inp.is_transposed)

    def sums(*tensors: Tensor) -> list[Tensor]:
        *operands, gradient = tensors
        found = _sums(op, operands, gradient, None)
        return [found[inp] for inp in op.trained_weights]

    operands = *map(operand, op.inputs), RandomTensor((rows, -1), dtype, op.device)
    results = tuple(map(operand, op.trained_weights))
    name, copies = f"the weights' gradient in {op.name}", 1 if op.form is Form.GEMM else 2
    return Trial(name, sums, operands, results, width, lengths, copies)


def _sums(
    op: Op, operands: Sequence[Tensor], gradient: Tensor, matrix_out: Tensor | None
) -> dict[Input, Tensor]:
    """Returns its weights' gradients, by the very calls that autograd makes."""
    if op.form is not Form.GEMM:
        leaves = {inp: operand.detach() for inp, operand in zip(op.inputs, operands)}
        weights = [leaves[inp].requires_grad_() for inp in op.trained_weights]
        with torch.enable_grad():
            result = op.function(*leaves.values())[0]
        return dict(
            zip(op.trained_weights, autograd_state.gradients([result], [gradient], weights))
        )
    rows, (_, matrix, *bias) = operands[0], op.inputs
    found = {inp: gradient.sum(0) for inp in bias if inp.requires_grad}
    if matrix.requires_grad and matrix.is_transposed:
        out = None if matrix_out is None else matrix_out.t()
        found[matrix] = torch.mm(gradient.t(), rows, out=out).t()
    elif matrix.requires_grad:
        found[matrix] = rows.t().mm(gradient)
    return found


class ExactSums:
    """Owns one round's gathered operands. See Note [Exact sums]."""

    def __init__(
        self, parts: Sequence[SumPart], totals: dict[Input, Tensor], skips_rows: bool
    ) -> None:
        self._skips_rows = skips_rows  # which then count for nothing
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
            self._add(part, operands, gradient.expand(op.rows.count, len(part.columns)))
        self._gathered.clear()

    def _add(self, part: SumPart, operands: Sequence[Tensor], gradient: Tensor) -> None:
        op, totals, columns = part.op, self._totals, slice(part.columns.start, part.columns.stop)
        out = None
        if op.form is Form.GEMM and (matrix := op.inputs[1]).requires_grad:
            if matrix not in totals:
                totals[matrix] = _like(operands[1], matrix.dtype, torch.empty)
            out = totals[matrix][:, columns]
        for inp, piece in _sums(op, operands, gradient, out).items():
            if inp not in totals and piece.shape == inp.shape:
                totals[inp] = piece
            elif out is None or not piece.is_set_to(out):
                if inp not in totals:
                    totals[inp] = piece.new_empty(inp.shape)
                totals[inp][..., columns] = piece

    def _gather(self, name: tuple[object, ...], piece: Tensor, op: Op, span: slice) -> None:
        if name not in self._gathered:
            make = piece.new_zeros if self._skips_rows else piece.new_empty
            self._gathered[name] = make(op.rows.count, piece.size(1))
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
            if is_transposed(total):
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


def _like(weight: Tensor, dtype: torch.dtype, make: Callable[..., Tensor]) -> Tensor:
    """Returns a new tensor, laid out as autograd lays out the gradient of ``weight``."""
    if is_transposed(weight):
        return make(weight.shape[::-1], dtype=dtype, device=weight.device).t()
    return make(weight.shape, dtype=dtype, device=weight.device)
