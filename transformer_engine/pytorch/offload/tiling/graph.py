"""What has been recorded: operations on rows, and the values between them. It holds no tensor."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

_serials = itertools.count()


def next_serial() -> int:
    return next(_serials)


class Rows:
    """The rows that a value has: all those of its sources, or some of them, in order.

    Tiles always count the sources' rows, so leaving some out moves no boundary.
    """

    def __init__(self, total: int, chosen: Tensor | None = None) -> None:
        self.total = total
        self.chosen = chosen  # on the CPU
        self.count = total if chosen is None else len(chosen)

    def span(self, tile: range) -> slice:
        """Those of them that fall in the tile."""
        if self.chosen is None:
            return slice(tile.start, tile.stop)
        edges = self.chosen.new_tensor([tile.start, tile.stop])
        return slice(*torch.searchsorted(self.chosen, edges).tolist())

    def choose(self, places: Tensor) -> "Rows":
        return Rows(self.total, places if self.chosen is None else self.chosen[places])

    def is_like(self, other: "Rows") -> bool:
        if self.chosen is None or other.chosen is None:
            return self.total == other.total and self.count == other.count
        return self.total == other.total and torch.equal(self.chosen, other.chosen)


class Value:
    """One result of an operation. On a tile it is a matrix of ``[rows, width]``."""

    # Others need its whole gradient, such as a hook. So backward treats it as it does a source.
    is_watched = False
    find_saved: Callable[[], Any]  # its sources, if a gradient comes to it from no built tensor

    def __init__(self, op: "Op", place: int, like: Tensor, requires_grad: bool) -> None:
        self.op = op
        self.place = place  # among the operation's results
        self.width = like.size(1)
        self.dtype = like.dtype
        self.device = like.device
        self.requires_grad = requires_grad

    @property
    def key(self) -> tuple[int, int]:
        return self.op.serial, self.place

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    @property
    def shown(self) -> "Value":
        """Itself, unless it is a view of all of another."""
        op = self.op
        earlier = op.inputs[0].value if op.form is Form.VIEW and op.saves_nothing else None
        return self if earlier is None else earlier.shown


class Input:
    """One operand of one operation: a value, or else a source.

    Each has a gradient of its own, so autograd adds them up in the order that it always would.
    """

    def __init__(self, operand: Value | Tensor, by_rows: bool, requires_grad: bool) -> None:
        self.value = operand if isinstance(operand, Value) else None
        self.by_rows = by_rows  # if not, every tile reads all of it, as of a weight
        self.requires_grad = requires_grad
        self.dtype = operand.dtype
        is_value = isinstance(operand, Value)
        self.shape = torch.Size([operand.width]) if is_value else operand.shape  # type: ignore[union-attr]
        self.width = self.shape[-1] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    @property
    def is_trained_weight(self) -> bool:
        return self.requires_grad and not self.by_rows


class Form(Enum):
    """What is known of an operation, beyond that it treats each row alone."""

    VIEW = auto()  # it takes no memory
    SELECTION = auto()  # it leaves rows out, and its function takes the tile too
    GEMM = auto()  # its inputs are the rows, a matrix and perhaps a bias
    ELEMENTWISE = auto()
    OTHER = auto()


class Op:
    """A function from tiles and weights to tiles. Its values refer to it, and not it to them."""

    sealed_at: int | None = None  # the serial at which a result that has a gradient was first built
    saves_nothing = False  # its backward reads neither its inputs nor its results
    leading: Sequence[int] = (-1,)  # the dimensions in which the model had its rows

    def __init__(
        self, function: Callable[..., Any], inputs: Sequence[Input], rows: Rows, form: Form
    ) -> None:
        self.serial = next_serial()
        self.function = function
        self.inputs = inputs
        self.rows = rows  # of its results
        self.form = form
        self.results: list[tuple[int, torch.dtype]] = []  # the width and dtype of each

    @property
    def result_bytes(self) -> list[int]:
        """For one row."""
        return [width * dtype.itemsize for width, dtype in self.results]

    @property
    def has_trained_source(self) -> bool:
        return any(each.requires_grad and each.value is None for each in self.inputs)


def ops_behind(values: Iterable[Value], follows: Callable[[Input], bool] | None = None) -> list[Op]:
    """The operations that the values come from, in the order in which they were recorded."""
    found: dict[int, Op] = {}
    pending = [value.op for value in values]
    while pending:
        op = pending.pop()
        if op.serial not in found:
            found[op.serial] = op
            followed = op.inputs if follows is None else filter(follows, op.inputs)
            pending += [each.value.op for each in followed if each.value is not None]
    return [found[serial] for serial in sorted(found)]
