"""Turns one layer's operations into the records that a measuring pass would give the planner."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from ..plan import replay_sets
from ..plan.records import LayerRecord, ReplayRecord, TensorRecord
from ..platform.settings import SMALLEST_MOVED
from .operations import Operations, seconds_of
from .tiles import TiledPart, in_tiles

_CHECK_READS = 2  # of a recomputed tensor: its checksum is taken in forward, and again after it


class TracedLayer(NamedTuple):
    """One kind of layer at one size of input, run whole and run in tiles."""

    whole: LayerRecord
    peak: float
    working: float  # the most that it has at once besides what it saves
    tiled: LayerRecord
    tiled_peak: float  # apart from what it gathers
    least_peak: float  # whole or in tiles
    parts: Sequence[TiledPart]


def traced_layer(operations: Operations, input: Tensor, peak: float) -> TracedLayer:
    sizes, hidden = operations.sizes, operations.number_of(input)
    whole, names = _record(operations, hidden)
    unsaved = (set(alive).difference(operations.saved) for alive in operations.timeline)
    working = max(sum(sizes[number] for number in alive) for alive in unsaved)
    held, parts, largest_need = in_tiles(operations, hidden, input.numel() // input.size(-1))
    kept = {names.get(number) for number in held}
    tiled = replace(whole, tensors=tuple(replace(t, saved=t.name in kept) for t in whole.tensors))
    tiled_peak = 2 * (tiled.saved_bytes + sizes[hidden])  # in backward, each has a gradient
    least_peak = min(peak, tiled_peak + largest_need)
    return TracedLayer(whole, peak, working, tiled, tiled_peak, least_peak, parts)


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
        first, last = saves[number][0], saves[number][-1]
        times = at(first), at(last_alive.get(number, 0) + 1), at(last + 1), at(first)
        tensors[names[number]] = TensorRecord(names[number], sizes[number], *times)
    small = sum(sizes[number] for number in saves if sizes[number] < SMALLEST_MOVED)
    lengths = seconds_of(forward), seconds_of(operations.backward)
    fixed = small - sizes[hidden] * (hidden in saves and sizes[hidden] < SMALLEST_MOVED)
    return LayerRecord(tuple(tensors.values()), tuple(replays), *lengths, fixed), names
