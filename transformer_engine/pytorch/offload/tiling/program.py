"""Runs recorded operations on one tile of rows at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ..._torch import kernel_settings
from ..recompute.operators import results_of
from .graph import Form, Input, Op, Value, ops_behind

_Result = TypeVar("_Result")

# Tiles begin at multiples of this, so that a vectorised kernel meets each element as it would in
# the whole. Nor is any shorter, since libraries multiply a few rows by other means.
ALIGNMENT = 64

# Called in place of each operation's function, with the operation, its operands and the tile.
Runner = Callable[[Op, list[Tensor], range], Sequence[Tensor]]


def run_op(op: Op, operands: list[Tensor], tile: range) -> Sequence[Tensor]:
    if op.form is Form.SELECTION:
        return [op.function(*operands, tile)]
    return results_of(op.function(*operands))


class Program:
    """All the operations behind some values, which are its targets. It holds no tensor."""

    def __init__(self, targets: Sequence[Value]) -> None:
        self.targets = targets
        self.ops = ops_behind(targets)
        self.sources = [each for op in self.ops for each in op.inputs if each.value is None]
        self.total_rows = targets[0].op.rows.total
        values = [each.value for op in self.ops for each in op.inputs if each.value is not None]
        self._readers = Counter(value.key for value in (*values, *targets))

    @property
    def row_bytes(self) -> int:
        """The most that one row of a tile takes in backward: every value, and three gradients."""
        sizes = [size for op in self.ops if op.form is not Form.VIEW for size in op.result_bytes]
        widest = max(size for op in self.ops for size in op.result_bytes)
        return sum(sizes) + 3 * widest

    def tiles(self, length: int) -> Iterator[range]:
        """Those in which a target has rows, less any aligned part at either end where none has."""
        total = self.total_rows
        starts = range(0, max(1, total - ALIGNMENT + 1), length)
        for start, stop in zip(starts, [*starts[1:], total]):
            if tile := self._trimmed(range(start, stop)):
                yield tile

    def _trimmed(self, tile: range) -> range:
        ends = []
        for rows in [target.op.rows for target in self.targets]:
            if rows.chosen is None:
                return tile
            if len(inside := rows.chosen[rows.span(tile)]):
                ends += [int(inside[0]), int(inside[-1])]
        if not ends:
            return range(0)
        start = min(min(ends), max(tile.start, tile.stop - ALIGNMENT)) // ALIGNMENT * ALIGNMENT
        stop = (max(ends) // ALIGNMENT + 1) * ALIGNMENT
        return range(start, tile.stop if tile.stop - stop < ALIGNMENT else stop)

    def as_matrices(self, tensors: Mapping[Input, Tensor]) -> dict[Input, Tensor]:
        """The sources as ``run`` takes them. One that is read twice is copied at most once."""
        matrices: dict[int, Tensor] = {}
        for each in self.sources:
            if each.by_rows and id(tensors[each]) not in matrices:
                matrices[id(tensors[each])] = tensors[each].reshape(-1, each.width)
        return {
            each: matrices[id(tensors[each])] if each.by_rows else tensors[each]
            for each in self.sources
        }

    def run(
        self, matrices: Mapping[Input, Tensor], tile: range, runner: Runner = run_op
    ) -> list[Tensor]:
        """The targets on one tile. Every other value is let go after its last reader."""
        readers = self._readers.copy()
        alive: dict[tuple[int, int], Tensor] = {}

        def operand(op: Op, each: Input) -> Tensor:
            if each.value is None:
                return matrices[each][op.rows.span(tile)] if each.by_rows else matrices[each]
            key = each.value.key
            readers[key] -= 1
            return alive[key] if readers[key] else alive.pop(key)

        for op in self.ops:
            results = runner(op, [operand(op, each) for each in op.inputs], tile)
            alive.update(
                ((op.serial, place), result)
                for place, result in enumerate(results)
                if readers[op.serial, place]
            )
            del results
        return [alive[target.key] for target in self.targets]


class Evaluation:
    """Builds one value from its sources. Each call gives the same bits, as a replay must."""

    def __init__(self, value: Value, shape: torch.Size) -> None:
        self.program = Program([value])
        self.tile_rows = ALIGNMENT
        self.after_tile: Callable[[], None] = lambda: None
        self._shape = shape
        self._settings = kernel_settings.current()

    def __call__(self, *sources: Tensor) -> list[Tensor]:
        """It takes one tensor for each of its program's sources, and must run as kernels do."""
        return [self.under_its_settings(lambda: self._build(sources))]

    def under_its_settings(self, function: Callable[[], _Result]) -> _Result:
        return kernel_settings.run_under(self._settings, function)

    def _build(self, sources: Sequence[Tensor]) -> Tensor:
        program = self.program
        (value,) = program.targets
        matrices = program.as_matrices(dict(zip(program.sources, sources)))
        whole = torch.empty(self._shape, dtype=value.dtype, device=value.device)
        matrix = whole.view(value.op.rows.count, value.width)
        for tile in program.tiles(self.tile_rows):
            matrix[value.op.rows.span(tile)] = program.run(matrices, tile)[0]
            self.after_tile()
        return whole
