"""Turns one layer's operations into the records that a measuring pass would give the planner."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from ..plan import replay_sets
from ..plan.records import LayerRecord, ReplayRecord, TensorRecord
from ..platform.settings import SMALLEST_MOVED
from ..tiling.sums import COPIES_TO_RUN_AGAIN
from .operations import Operation, Operations, seconds_of

_WHOLE_NORM_COPIES = 4  # a norm over heads gets a transposed gradient, and so has no tiles there
_CHECK_READS = 2  # of a recomputed tensor: its checksum is taken in forward, and again after it


class TiledPart(NamedTuple):
    """What a layer runs in tiles before its attention, or after it."""

    rerun_seconds: float  # that backward spends on each run of its tiles
    gathered: int  # the operands of its weights' gradients: see Note [Exact sums]


class TracedLayer(NamedTuple):
    """One kind of layer at one size of input, run whole and run in tiles."""

    whole: LayerRecord
    peak: float
    working: float  # the most that it has at once besides what it saves
    tiled: LayerRecord
    tiled_peak: float  # apart from what it gathers
    parts: Sequence[TiledPart]
    least_gathered: int  # at once, for the widest sum or for what cannot run in tiles

    def record(self, in_tiles: bool) -> LayerRecord:
        return self.tiled if in_tiles else self.whole


def traced_layer(operations: Operations, input: Tensor, peak: float) -> TracedLayer:
    forward, sizes = operations.forward, operations.sizes
    hidden, tokens = operations.number_of(input), input.numel() // input.size(-1)
    whole, names = _record(operations, hidden)
    # Tiles save only what enters them, beside what the operators between them save.
    mixing = [each for each in forward if each.mixes_tokens]
    around = {number for each in mixing for number in (*each.reads, *each.writes)}
    made = {number for each in mixing for number in each.writes}
    tiled = [each for each in forward if not each.mixes_tokens]
    entering = {number for each in tiled for number in each.reads if number in made}
    held = {hidden, *entering, *around.intersection(operations.saved)}
    by_heads = [each for each in forward if each.normed_rows > tokens]
    held |= {_source(norm, forward) for norm in by_heads}
    kept = {names[number] for number in held if number in names}
    tensors = tuple(replace(each, saved=each.name in kept) for each in whole.tensors)
    in_tiles = replace(whole, tensors=tensors)
    tiled_peak = 2 * (in_tiles.saved_bytes + sizes[hidden])  # in backward, each has a gradient
    rerun = _needed_for(tiled, set(operations.saved) - held, held)
    sums = [each for each in operations.backward if each.depth == tokens]
    attention = [
        each.position for each in forward + operations.backward if "attention" in each.name
    ]
    inner = range(min(attention, default=0), max(attention, default=0))
    parts = [
        TiledPart(
            seconds_of([each for each in rerun if (each.position in inner) == is_after]),
            _gathered([each for each in sums if (each.position in inner) == is_after], sizes),
        )
        for is_after in (False, True)
    ]
    least = max((sizes[each.writes[0]] for each in forward if each.depth), default=0)
    least = max([least, *(_WHOLE_NORM_COPIES * sizes[norm.reads[0]] for norm in by_heads)])
    unsaved = (set(alive).difference(operations.saved) for alive in operations.timeline)
    working = max(sum(sizes[number] for number in alive) for alive in unsaved)
    return TracedLayer(whole, peak, working, in_tiles, tiled_peak, parts, least)


def least_saved(layer: LayerRecord) -> int:
    """Returns the bytes that the layer holds for backward if it recomputes all that it can."""
    replays = replay_sets.leanest(layer)
    dropped = {name for replay in replays for name in replay.products}
    read = {name for replay in replays for name in replay.sources}
    held = (t for t in layer.tensors if (t.saved or t.name in read) and t.name not in dropped)
    return layer.fixed_bytes + sum(tensor.nbytes for tensor in held)


def _record(operations: Operations, hidden: int) -> tuple[LayerRecord, dict[int, str]]:
    """Also returns the name of each storage's last values, since a write makes a new tensor."""
    forward, sizes, saves = operations.forward, operations.sizes, operations.saved
    seconds = [0.0] * operations.forward_length
    for operation in forward:
        seconds[operation.position] = operation.seconds
    elapsed = list(accumulate(seconds, initial=0.0))
    alive = enumerate(operations.timeline[: operations.forward_length])
    last_alive = {number: position for position, numbers in alive for number in numbers}

    def at(position: int) -> float:
        return elapsed[min(position, len(seconds))] / (elapsed[-1] or 1)

    names, tensors = {hidden: "input"}, {"input": TensorRecord("input", sizes[hidden], saved=False)}
    replays = []
    for operation in forward:
        sources = tuple(names.get(number, "") for number in operation.reads)
        large = [number for number in operation.writes if sizes[number] >= SMALLEST_MOVED]
        for number in large:
            if number in names:
                tensors[names[number]] = replace(tensors[names[number]], can_be_held=False)
            name = names[number] = f"{operation.position}.{number}"
            tensors[name] = TensorRecord(name, sizes[number], saved=False)
        if large and operation.is_repeatable:
            checked = _CHECK_READS * sum(sizes[number] for number in large if number in saves)
            cost = operation.seconds + checked / operations.gpu.memory_speed
            products = tuple(names[number] for number in large)
            replays.append(ReplayRecord(str(operation.position), products, sources, cost))
    for number in saves.keys() & names.keys():
        first, *_, last = saves[number] * 2
        times = at(first), at(last_alive.get(number, 0) + 1), at(last + 1), at(first)
        tensors[names[number]] = TensorRecord(names[number], sizes[number], *times)
    small = sum(sizes[number] for number in saves if sizes[number] < SMALLEST_MOVED)
    lengths = seconds_of(forward), seconds_of(operations.backward)
    fixed = small - sizes[hidden] * (hidden in saves and sizes[hidden] < SMALLEST_MOVED)
    return LayerRecord(tuple(tensors.values()), tuple(replays), *lengths, fixed), names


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
