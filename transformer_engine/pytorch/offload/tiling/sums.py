"""The weights' gradients, each of which is a sum over all the rows.

Note [Exact sums]
Adding up what each tile contributes would round otherwise than the whole does. So an exact run
*gathers* the operands of each such sum from the tiles, and then takes it at once. If they do not
all fit, the tiles run several times, and each *round* gathers some of them. A GEMM's operands can
be cut by columns, since each column of its result has a sum of its own.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch import autograd_state
from .graph import Form, Input, Op

_COLUMN_ALIGNMENT = 64
_MOST_ROUNDS = 16  # give or take: with less room than that needs, the time would be out of all use
# Running an operation again under autograd also makes its result, and one product of that size.
_COPIES_TO_RUN_AGAIN = 3


class Share(NamedTuple):
    """The gradients of one operation's weights, for some columns of its result."""

    op: Op
    columns: range

    @classmethod
    def all_of(cls, op: Op) -> "Share":
        return cls(op, range(op.results[0][0]))

    def columns_of(self, each: Input) -> slice:
        """The part of an input that it reads."""
        is_cut = each.width == self.op.results[0][0] and self.op.form is Form.ELEMENTWISE
        return slice(self.columns.start, self.columns.stop) if is_cut else slice(0, each.width)

    def gathered(self) -> dict[tuple[object, ...], int]:
        """The bytes of each thing that it needs. Shares may have some in common."""
        op = self.op
        copies = 1 if op.form is Form.GEMM else _COPIES_TO_RUN_AGAIN
        sizes: dict[tuple[object, ...], int] = {
            (op, self.columns): copies * len(self.columns) * op.results[0][1].itemsize
        }
        for each in op.inputs:
            if each.value is not None:
                part = self.columns_of(each)
                sizes[_name(each, part)] = (part.stop - part.start) * each.dtype.itemsize
        return {name: size * op.rows.count for name, size in sizes.items()}


def _name(each: Input, part: slice) -> tuple[object, ...]:
    assert each.value is not None
    return each.value.shown.key, part.start, part.stop


def bytes_of(shares: Sequence[Share]) -> int:
    return sum({name: n for share in shares for name, n in share.gathered().items()}.values())


def least_bytes(ops: Sequence[Op]) -> int:
    """The room that ``rounds`` takes, however little it is given."""
    floor = bytes_of([Share.all_of(op) for op in ops]) // _MOST_ROUNDS
    needs = [
        bytes_of([Share(op, range(0))]) + floor if _can_be_cut(op) else bytes_of([Share.all_of(op)])
        for op in ops
    ]
    return max(needs, default=0)


def rounds(ops: Sequence[Op], room: int) -> list[list[Share]]:
    """There is always one, which the rows' own gradients need."""
    found: list[list[Share]] = [[]]
    for op in reversed(ops):
        width, start = op.results[0][0], 0
        while start < width:
            stop = _last_column(found[-1], op, start, room)
            if stop == start and found[-1]:
                found.append([])
                continue
            if stop == start:
                stop = min(width, start + _COLUMN_ALIGNMENT) if _can_be_cut(op) else width
            found[-1].append(Share(op, range(start, stop)))
            start = stop
    return found


def _last_column(others: Sequence[Share], op: Op, start: int, room: int) -> int:
    """How far a share that begins there can go, beside the others of its round."""

    def total(stop: int) -> int:
        return bytes_of([*others, Share(op, range(start, stop))])

    width = op.results[0][0]
    if total(width) <= room:
        return width
    if not _can_be_cut(op):
        return start
    columns = max(0, room - total(start)) // (total(start + 1) - total(start))
    stop = min(start + columns, width - _COLUMN_ALIGNMENT)
    return max(start, stop // _COLUMN_ALIGNMENT * _COLUMN_ALIGNMENT)


def _can_be_cut(op: Op) -> bool:
    widths = {each.width for each in op.inputs if each.is_trained_weight}
    return op.form is Form.GEMM or (op.form is Form.ELEMENTWISE and widths == {op.results[0][0]})


class ExactSums:
    """Owns one round's gathered operands. See Note [Exact sums]."""

    def __init__(self, shares: Sequence[Share], totals: dict[Input, Tensor]) -> None:
        self._shares = shares
        self._totals = totals
        self._gathered: dict[tuple[object, ...], Tensor] = {}
        self._filled: dict[tuple[object, ...], slice] = {}  # the latest rows of each
        self.ops = {share.op for share in shares}  # whose operands and gradients it takes
        self.leaves: set[Input] = set()  # the weights whose gradients autograd finds on each tile

    def take_operands(self, op: Op, operands: Sequence[Tensor], span: slice) -> None:
        for share in self._shares_of(op):
            for each, operand in zip(op.inputs, operands):
                if each.value is not None:
                    part = share.columns_of(each)
                    self._gather(_name(each, part), operand[:, part], op, span)

    def take_gradient(self, op: Op, gradient: Tensor, span: slice) -> None:
        for share in self._shares_of(op):
            part = gradient[:, share.columns.start : share.columns.stop]
            # An expanded one, as from ``sum()``, stays so: torch adds it up in another order.
            part = part if part.stride(1) else part[:, :1]
            if part.stride(0):
                self._gather((op, share.columns), part, op, span)
            else:
                self._gathered[op, share.columns] = part[:1]

    def finish(self, matrices: Mapping[Input, Tensor]) -> None:
        for share in self._shares:
            op = share.op
            gradient = self._gathered.pop((op, share.columns), None)
            if gradient is None:
                continue
            operands = [self._whole(share, each, matrices) for each in op.inputs]
            sum_up = _gemm_gradients if op.form is Form.GEMM else _run_again
            gradient = gradient.expand(op.rows.count, len(share.columns))
            sum_up(share, operands, gradient, self._totals)
        self._gathered.clear()

    def _shares_of(self, op: Op) -> Iterator[Share]:
        return (share for share in self._shares if share.op is op)

    def _gather(self, name: tuple[object, ...], part: Tensor, op: Op, span: slice) -> None:
        if name not in self._gathered:  # the tiles may skip rows, which then count for nothing
            self._gathered[name] = part.new_zeros(op.rows.count, part.size(1))
        if self._filled.get(name) != span:
            self._gathered[name][span] = part.detach()
            self._filled[name] = span

    def _whole(self, share: Share, each: Input, matrices: Mapping[Input, Tensor]) -> Tensor:
        part = share.columns_of(each)
        if each.value is not None:
            return self._gathered[_name(each, part)]
        return matrices[each][..., part] if each.shape else matrices[each]


def _gemm_gradients(
    share: Share, operands: Sequence[Tensor], gradient: Tensor, totals: dict[Input, Tensor]
) -> None:
    """By the very calls that autograd makes."""
    rows, matrix, *_ = operands
    _, matrix_input, *bias_input = share.op.inputs
    columns = slice(share.columns.start, share.columns.stop)
    if matrix_input.requires_grad:
        if matrix_input not in totals:
            totals[matrix_input] = _like(matrix, matrix.dtype, torch.empty)
        target = totals[matrix_input][:, columns]
        if _is_transposed(matrix):
            torch.mm(gradient.t(), rows, out=target.t())
        else:
            target.copy_(rows.t().mm(gradient))
    for each, bias in zip(bias_input, operands[2:]):
        if each.requires_grad:
            totals.setdefault(each, torch.empty_like(bias))[columns] = gradient.sum(0)


def _run_again(
    share: Share, operands: Sequence[Tensor], gradient: Tensor, totals: dict[Input, Tensor]
) -> None:
    op = share.op
    leaves = [
        operand.detach().requires_grad_(each.is_trained_weight)
        for each, operand in zip(op.inputs, operands)
    ]
    trained = {each: leaf for each, leaf in zip(op.inputs, leaves) if each.is_trained_weight}
    with torch.enable_grad():
        result = op.function(*leaves)[0]
    found = autograd_state.gradients([result], [gradient], list(trained.values()))
    for each, part in zip(trained, found):
        if part.shape == each.shape:
            totals[each] = part
        else:
            totals.setdefault(each, part.new_empty(each.shape))[..., share.columns_of(each)] = part


class RunningSums:
    """Owns the sums of what each tile contributes, which it keeps in float32 at least."""

    def __init__(
        self, ops: Sequence[Op], matrices: Mapping[Input, Tensor], totals: dict[Input, Tensor]
    ) -> None:
        self._totals = totals
        self._rows: dict[Op, Tensor] = {}  # of each GEMM, in the tile that is running
        self._sums = {
            each: _like(matrices[each], _wide(each.dtype), torch.zeros)
            for op in ops
            for each in op.inputs
            if each.is_trained_weight
        }
        self.ops = {op for op in ops if op.form is Form.GEMM}
        self.leaves = set(self._sums) - {each for op in self.ops for each in op.inputs}

    @staticmethod
    def bytes_for(ops: Sequence[Op]) -> int:
        weights = [each for op in ops for each in op.inputs if each.is_trained_weight]
        wider = [each for each in weights if _wide(each.dtype) != each.dtype]
        return sum(each.shape.numel() * _wide(each.dtype).itemsize for each in wider)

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
            each, total = self._sums.popitem()
            self._totals[each] = total.to(each.dtype)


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
    """Laid out as autograd lays out its gradient."""
    if _is_transposed(weight):
        return make(weight.shape[::-1], dtype=dtype, device=weight.device).t()
    return make(weight.shape, dtype=dtype, device=weight.device)
