"""The recorded graph: operations on rows, and the values between them. It holds no tensor."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

next_serial = itertools.count().__next__


class Rows:
    """The rows that a value has: all those of its sources, or some of them, in order.

    Tiles always count the sources' rows, so leaving some out moves no boundary.
    """

    def __init__(self, total: int, chosen: Tensor | None = None) -> None:
        self.total = total
        self.chosen = chosen  # on the CPU
        self.count = total if chosen is None else len(chosen)

    def span(self, tile: range) -> slice:
        """Returns which of these rows fall in ``tile``."""
        if self.chosen is None:
            return slice(tile.start, tile.stop)
        edges = self.chosen.new_tensor([tile.start, tile.stop])
        return slice(*torch.searchsorted(self.chosen, edges).tolist())

    def is_like(self, other: "Rows") -> bool:
        if self.chosen is None or other.chosen is None:
            return self.total == other.total and self.count == other.count
        return self.total == other.total and torch.equal(self.chosen, other.chosen)


class RowValue:
    """One result of an operation. On a tile it is a matrix of ``[rows, width]``."""

    # Others need its whole gradient, such as a hook. So backward treats it as it does a source.
    is_watched = False
    find_saved: Callable[[], Any]  # gives its sources, if backward reaches the lazy tensor directly

    def __init__(self, op: "Op", place: int, like: Tensor, requires_grad: bool) -> None:
        self.op = op
        self.key = op.serial, place
        self.width = like.size(1)
        self.dtype = like.dtype
        self.device = like.device
        self.row_bytes = self.width * self.dtype.itemsize
        self.requires_grad = requires_grad

    @property
    def base(self) -> "RowValue":
        """Returns the value that this is a view of all of, or else this value itself."""
        op = self.op
        earlier = op.inputs[0].value if op.form is Form.VIEW and op.saves_nothing else None
        return self if earlier is None else earlier.base


class Input:
    """One operand of one operation: a value, or else a source.

    Each has a gradient of its own, so autograd adds them up in the order that it always would.
    """

    def __init__(self, operand: RowValue | Tensor, by_rows: bool, requires_grad: bool) -> None:
        self.value = operand if isinstance(operand, RowValue) else None
        self.by_rows = by_rows  # if not, it is a weight, which every tile reads whole
        self.requires_grad = requires_grad
        self.dtype = operand.dtype
        self.shape = torch.Size([operand.width]) if isinstance(operand, RowValue) else operand.shape
        self.width = self.shape[-1] if self.shape else 1


class Form(Enum):
    """What is known of an operation, beyond that it treats each row alone."""

    VIEW = auto()  # it takes no memory
    SELECTION = auto()  # it leaves rows out, and its function takes the tile too
    GEMM = auto()  # its inputs are the rows, a matrix and perhaps a bias
    ELEMENTWISE = auto()
    OTHER = auto()


class Op:
    """A function from tiles and weights to tiles. Its values refer to it, and not it to them."""

    sealed_at: int | None = None  # the serial when a result with a gradient first materialized
    saves_nothing = False  # its backward reads neither its inputs nor its results
    leading: Sequence[int] = (-1,)  # the shape of its rows in the model, less the last dimension

    def __init__(
        self, function: Callable[..., Any], inputs: Sequence[Input], rows: Rows, form: Form
    ) -> None:
        self.serial = next_serial()
        self.function = function
        self.inputs = inputs
        self.trained_weights = [inp for inp in inputs if inp.requires_grad and not inp.by_rows]
        self.rows = rows  # the rows of its results
        self.form = form
        self.results: list[tuple[int, torch.dtype]] = []  # the width and dtype of each

    @property
    def result_bytes(self) -> list[int]:
        """Returns the bytes in one row of each result."""
        return [width * dtype.itemsize for width, dtype in self.results]

    def add_result(self, like: Tensor) -> RowValue:
        """Returns a new result, whose tiles have the width, dtype and device of ``like``."""
        requires_grad = like.is_floating_point() and any(inp.requires_grad for inp in self.inputs)
        self.results.append((like.size(1), like.dtype))
        return RowValue(self, len(self.results) - 1, like, requires_grad)


def ops_behind(values: Iterable[RowValue], via: Callable[[Input], bool] | None = None) -> list[Op]:
    """Returns the operations that ``values`` come from, in the order of their recording."""
    found: dict[int, Op] = {}
    pending = [value.op for value in values]
    while pending:
        op = pending.pop()
        if op.serial not in found:
            found[op.serial] = op
            followed = op.inputs if via is None else filter(via, op.inputs)
            pending += [inp.value.op for inp in followed if inp.value is not None]
    return [found[serial] for serial in sorted(found)]
