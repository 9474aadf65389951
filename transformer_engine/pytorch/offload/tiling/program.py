"""Runs recorded operations on one tile of rows at a time."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from torch import Tensor

from ..recompute.operators import results_of
from . import shortcuts
from .graph import ALIGNMENT, Form, Input, Op, RowValue, ops_behind

# Called in place of each operation's function, with the operation, its operands and the tile.
Runner = Callable[[Op, list[Tensor], range], Sequence[Tensor]]


def run_op(op: Op, operands: list[Tensor], tile: range) -> Sequence[Tensor]:
    if op.form is Form.SELECTION:
        return [op.function(*operands, tile)]
    return results_of(op.function(*operands))


class Program:
    """All the operations behind some values, which are its targets. It holds no tensor."""

    def __init__(self, targets: Sequence[RowValue]) -> None:
        self.targets = targets
        self.ops = ops_behind(targets)
        self.sources = [inp for op in self.ops for inp in op.inputs if inp.value is None]
        self.total_rows = targets[0].op.rows.total
        values = [inp.value for op in self.ops for inp in op.inputs if inp.value is not None]
        self._readers = Counter(value.key for value in (*values, *targets))

    @functools.cached_property
    def _uncast(self) -> set[Op]:
        return shortcuts.cancelling_casts(self.ops, self.targets)

    @property
    def skips_rows(self) -> bool:
        """Returns whether its tiles may leave some out."""
        return all(value.op.rows.chosen is not None for value in self.targets)

    @property
    def row_bytes(self) -> int:
        """Returns a row's most bytes in backward: those of every value, and three gradients."""
        sizes = [size for op in self.ops if op.form is not Form.VIEW for size in op.result_bytes]
        widest = max(size for op in self.ops for size in op.result_bytes)
        return sum(sizes) + 3 * widest

    def tiles(self, length: int) -> Iterator[range]:
        """Yields the tiles in which a target has rows."""
        total = self.total_rows
        starts = range(0, max(1, total - ALIGNMENT + 1), length)
        for tile in map(range, starts, [*starts[1:], total]):
            spans = (target.op.rows.span(tile) for target in self.targets)
            if any(span.start < span.stop for span in spans):
                yield tile

    def tile_bytes(self, length: int) -> int:
        return min(length, self.total_rows) * self.row_bytes

    def as_matrices(self, tensors: Mapping[Input, Tensor]) -> dict[Input, Tensor]:
        """Returns the sources as ``run`` takes them, copying each tensor at most once."""
        matrices: dict[int, Tensor] = {}
        for inp in self.sources:
            if inp.by_rows and id(tensors[inp]) not in matrices:
                matrices[id(tensors[inp])] = tensors[inp].reshape(-1, inp.width)
        return {
            inp: matrices[id(tensors[inp])] if inp.by_rows else tensors[inp] for inp in self.sources
        }

    def check(self, matrices: Mapping[Input, Tensor]) -> None:
        """Has each operation that may hide some state compare that with its forward's."""
        for op in self.ops:
            if op.check is not None:
                op.check(*(None if inp.by_rows else matrices[inp] for inp in op.inputs))

    def run_on_a_tile(self, op: Op, operands: list[Tensor], tile: range) -> Sequence[Tensor]:
        """Acts as ``run_op``, but takes the shortcuts."""
        return [shortcuts.uncast(*operands)] if op in self._uncast else run_op(op, operands, tile)

    def run(
        self, matrices: Mapping[Input, Tensor], tile: range, runner: Runner | None = None
    ) -> list[Tensor]:
        """Returns the targets on one tile. Every other value is freed after its last reader."""
        readers, runner = self._readers.copy(), runner or self.run_on_a_tile
        alive: dict[tuple[int, int], Tensor] = {}

        def operand(op: Op, inp: Input) -> Tensor:
            if inp.value is None:
                return matrices[inp][op.rows.span(tile)] if inp.by_rows else matrices[inp]
            key = inp.value.key
            readers[key] -= 1
            return alive[key] if readers[key] else alive.pop(key)

        for op in self.ops:
            results = runner(op, [operand(op, inp) for inp in op.inputs], tile)
            alive.update(
                ((op.serial, place), result)
                for place, result in enumerate(results)
                if readers[op.serial, place]
            )
            del results
        return [alive[target.key] for target in self.targets]
