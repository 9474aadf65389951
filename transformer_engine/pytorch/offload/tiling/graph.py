"""The recorded graph: operations on rows, and the values between them. It holds no tensor."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from ..._torch import kernel_settings, private, saved_hooks

# Tiles begin at multiples of this, so that a vectorised kernel meets each element as it would in
# the whole. Nor is any shorter, since libraries multiply a few rows by other means.
ALIGNMENT = 64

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
    has_readers = False  # a later operation has been recorded on it
    edits: Any = None  # its ValueEdits, if it was materialized and autograd would have saved it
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
        self.dtype, self.device = operand.dtype, operand.device
        self.is_transposed = not (by_rows or self.value) and is_transposed(operand)  # type: ignore[arg-type]
        self.shape = torch.Size([operand.width]) if isinstance(operand, RowValue) else operand.shape
        self.width = self.shape[-1] if self.shape else 1

    @property
    def origin(self) -> "RowValue | Input":
        """Returns the value, or the use of a source, whose memory this shows."""
        if self.value is None:
            return self
        is_view = self.value.op.form in (Form.VIEW, Form.SELECTION)
        return self.value.op.inputs[0].origin if is_view else self.value


class Form(Enum):
    """What is known of an operation, beyond that it treats each row alone."""

    VIEW = auto()  # it takes no memory
    SELECTION = auto()  # it leaves rows out, and its function takes the tile too
    GEMM = auto()  # its inputs are the rows, a matrix and perhaps a bias
    ELEMENTWISE = auto()
    OTHER = auto()


class Op:
    """A function from tiles and weights to tiles. Its values refer to it, and not it to them."""

    name = ""  # of its operator or function
    working_copies = 1.5  # of its operands and results, that it works in unless it is a GEMM
    sealed_at: int | None = None  # the serial when a result with a gradient first materialized
    saves_nothing = False  # its backward reads neither its inputs nor its results
    is_linear = False  # it is opaque, and one tile's graph serves any other of its length
    check: Callable[..., None] | None = None  # takes its weights, before each run over the tiles
    leading: Sequence[int] = (-1,)  # the shape of its rows in the model, less the last dimension

    def __init__(
        self, function: Callable[..., Any], inputs: Sequence[Input], rows: Rows, form: Form
    ) -> None:
        self.serial = next_serial()
        self.function = function
        self.inputs = inputs
        self.device = next(inp.device for inp in inputs if inp.by_rows)
        self.settings = kernel_settings.current()
        self.trained_weights = [inp for inp in inputs if inp.requires_grad and not inp.by_rows]
        self.rows = rows  # the rows of its results
        self.form = form
        self.results: list[tuple[int, torch.dtype]] = []  # the width and dtype of each

    @property
    def result_bytes(self) -> list[int]:
        """Returns the bytes in one row of each result."""
        return [width * dtype.itemsize for width, dtype in self.results]

    @functools.cached_property
    def saves(self) -> tuple[list[Input], list[int]]:
        """Returns the inputs that its backward reads, and the places of such results."""
        if self.saves_nothing or self.form in (Form.VIEW, Form.SELECTION):
            return [], []
        if self.form is Form.GEMM:
            rows, matrix, *_ = self.inputs
            return [rows] * matrix.requires_grad + [matrix] * rows.requires_grad, []
        return _probe_saves(self) if any(inp.requires_grad for inp in self.inputs) else ([], [])

    def add_result(self, like: Tensor) -> RowValue:
        """Returns a new result, whose tiles have the width, dtype and device of ``like``."""
        requires_grad = like.is_floating_point() and any(inp.requires_grad for inp in self.inputs)
        self.results.append((like.size(1), like.dtype))
        return RowValue(self, len(self.results) - 1, like, requires_grad)


def _probe_saves(op: Op) -> tuple[list[Input], list[int]]:
    """Runs ``op`` under autograd on a tile of no rows, and sees what is saved."""
    saved: list[torch.UntypedStorage] = []
    hook = saved_hooks.PackHook(lambda tensor: saved.append(tensor.untyped_storage()))
    with (
        torch.inference_mode(False),
        private.without_autocast(),
        torch.autograd.graph.saved_tensors_hooks(hook, lambda _: operands[0]),
    ):
        operands = [
            torch.zeros(
                (0, inp.width) if inp.by_rows else inp.shape, dtype=inp.dtype, device=inp.device
            ).requires_grad_(inp.requires_grad)
            for inp in op.inputs
        ]
        with torch.enable_grad():
            results = op.function(*operands)
    return (
        [inp for inp, tensor in zip(op.inputs, operands) if tensor.untyped_storage() in saved],
        [place for place, tensor in enumerate(results) if tensor.untyped_storage() in saved],
    )


def is_saved_by(ops: Iterable[Op], tensor: RowValue | Input) -> bool:
    """Returns whether autograd would save the memory of a value, or of a source in one use."""
    origin = (Input(tensor, True, False) if isinstance(tensor, RowValue) else tensor).origin
    if isinstance(origin, RowValue) and origin.key[1] in origin.op.saves[1]:
        return True
    readers = (op for op in ops if any(inp.origin is origin for inp in op.inputs))
    return any(inp.origin is origin for op in readers for inp in op.saves[0])


def is_transposed(matrix: Tensor) -> bool:
    return matrix.dim() == 2 and matrix.stride() == (1, matrix.size(0))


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
