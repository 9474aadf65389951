"""Works out from a whole layer's operations what it would hold, and run again, in tiles."""

from collections.abc import Sequence
from typing import NamedTuple

from ..tiling.sums import COPIES_TO_RUN_AGAIN
from .operations import Operation, Operations, seconds_of

_WHOLE_NORM_COPIES = 4  # a norm over heads gets a transposed gradient, and so has no tiles there


class TiledPart(NamedTuple):
    """What a layer runs in tiles before its attention, or after it."""

    rerun_seconds: float  # that backward spends on each run of its tiles
    gathered: int  # the operands of its weights' gradients: see Note [Exact sums]


class InTiles(NamedTuple):
    """A layer that runs a tile of its tokens at a time, wherever it can."""

    held: set[int]  # the storages that it saves for backward
    parts: Sequence[TiledPart]
    largest_need: int  # at once, for the widest sum or for what cannot run in tiles


def in_tiles(operations: Operations, hidden: int, tokens: int) -> InTiles:
    """Tiles save only what enters them, beside what the operators between them save."""
    forward, sizes = operations.forward, operations.sizes
    mixing = [each for each in forward if each.mixes_tokens]
    tiled = [each for each in forward if not each.mixes_tokens]
    by_heads = [each for each in forward if each.normed_rows > tokens]
    around = {number for each in mixing for number in (*each.reads, *each.writes)}
    made = {number for each in mixing for number in each.writes}
    held = {hidden, *around.intersection(operations.saved)}
    held |= {number for each in tiled for number in each.reads if number in made}
    held |= {_source(norm, forward) for norm in by_heads}

    rerun = _needed_for(tiled, set(operations.saved) - held, held)
    sums = [each for each in operations.backward if each.depth == tokens]
    places = [each.position for each in forward + operations.backward if "attention" in each.name]
    after = range(min(places, default=0), max(places, default=0))  # to the attention's backward
    parts = [
        TiledPart(
            seconds_of([each for each in rerun if (each.position in after) == is_after]),
            _gathered([each for each in sums if (each.position in after) == is_after], sizes),
        )
        for is_after in (False, True)
    ]
    needs = [sizes[each.writes[0]] for each in forward if each.depth]
    needs += [_WHOLE_NORM_COPIES * sizes[norm.reads[0]] for norm in by_heads]
    return InTiles(held, parts, max(needs, default=0))


def _source(operation: Operation, earlier: list[Operation]) -> int:
    """Returns the tensor that it reads, as that was before any casts and powers."""
    number = operation.reads[0]
    for maker in reversed(earlier):
        if number in maker.writes and len(maker.reads) == 1:
            number = maker.reads[0]
    return number


def _gathered(sums: list[Operation], sizes: list[int]) -> int:
    """A sum that is no product, as for a norm's weight, has its operation run again whole."""
    copies = {
        n: 1 + COPIES_TO_RUN_AGAIN * (each.name == "sum") for each in sums for n in each.reads
    }
    return sum(count * sizes[number] for number, count in copies.items())


def _needed_for(operations: list[Operation], wanted: set[int], held: set[int]) -> list[Operation]:
    needed = []
    for operation in reversed(operations):
        if not wanted.isdisjoint(operation.writes):
            wanted |= set(operation.reads) - held
            needed.append(operation)
    return needed
