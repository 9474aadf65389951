"""Turns the log of a timed pass into the planner's records."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

from ..plan.records import Bandwidth, LayerRecord, ReplayRecord, TensorRecord, Window
from ..tensors.log import LayerState, PassLog, SavedStorage
from ..tensors.roles import Role
from ..tensors.trace import Activity, Span, speed

_UNMEASURED_LINK = 1e9  # only when nothing could be sent over it
_BACKWARD_TO_FORWARD = 2  # only for a layer that backward never reached


@dataclass(frozen=True)
class Profile:
    """What each layer saves, what could replay it, and how long everything takes."""

    layers: tuple[LayerRecord, ...]
    sizes: tuple[Mapping[str, int], ...]  # for each layer, of all its storages, even if they stay
    link: Bandwidth

    @classmethod
    def of(cls, log: PassLog) -> "Profile":
        spans = _by_layer(log)
        last_reader = max((layer.index for layer in log.layers if layer.reads), default=-1)
        records = [record_of(layer, spans[layer.index]) for layer in log.layers]
        for layer in log.layers[: last_reader + 1]:
            window = _window(layer, layer.reads, spans[layer.index])
            records[layer.index] = replace(records[layer.index], window=window)
        sizes = tuple(map(sizes_of, log.layers))
        return cls(_pooled(records), sizes, _link(log, None))

    def retimed(self, log: PassLog, ratios: Sequence[float]) -> "Profile":
        """With the times of a later pass, which paid for no warming up.

        ``ratios`` says how much larger each of its layers was.
        """
        if len(log.layers) != len(self.layers):
            return self
        spans = _by_layer(log)
        timings: dict[str, _Timing] = {}  # of each replay, in the nearest layer from here on
        records = []
        for layer, state, ratio in reversed(list(zip(self.layers, log.layers, ratios))):
            if state.index in self.layers_to_retime:
                timings.update(_timings(layer.replays, state.replays, ratio))
            forward, backward = _seconds(spans[state.index])
            record = replace(
                layer,
                replays=tuple(_warmed(each, timings.get(each.name)) for each in layer.replays),
                forward_seconds=forward / ratio,
                backward_seconds=backward / ratio,
                window=layer.window
                and _window(state, layer.window.reads, spans[state.index], ratio),
            )
            records.append(record)
        return Profile(_pooled(records[::-1]), self.sizes, _link(log, self.link))

    @functools.cached_property
    def layers_to_retime(self) -> frozenset[int]:
        """Those whose replays the later pass tries again: the last of each kind.

        A measuring pass waits at every layer, so its trials time the host as much as the device.
        """
        chosen, covered = set(), set[str]()
        for index in reversed(range(len(self.layers))):
            names = {replay.name for replay in self.layers[index].replays}
            if 2 * len(names - covered) > len(names):
                chosen.add(index)
                covered |= names
        return frozenset(chosen)

    @functools.cached_property
    def first_layer(self) -> int | None:
        """That saves something large."""
        return next((index for index, sizes in enumerate(self.sizes) if sizes), None)

    @functools.cached_property
    def weights(self) -> frozenset[tuple[int, str]]:
        """The weights and their copies, by layer and name."""
        return frozenset(
            (index, tensor.name)
            for index, layer in enumerate(self.layers)
            for tensor in layer.tensors
            if tensor.is_weight
        )

    def steady_names(self, index: int) -> set[str]:
        """A layer's storages that have the same size in the next two, and so were not routed."""
        own, *following = self.sizes[index : index + 3]
        return {
            name
            for name, nbytes in own.items()
            if all(other.get(name) == nbytes for other in following)
        }


class _Timing(NamedTuple):
    cold: float
    warm: float


def _timings(
    first: Sequence[ReplayRecord], later: Sequence[ReplayRecord], ratio: float
) -> dict[str, _Timing]:
    cold = {replay.name: replay.seconds for replay in first}
    return {
        each.name: _Timing(
            cold[each.name], each.seconds / (1 if each.reads_only_weights else ratio)
        )
        for each in later
        if each.name in cold
    }


def _warmed(replay: ReplayRecord, timing: _Timing | None) -> ReplayRecord:
    """In a layer of another size, it gains the lesser of the same time and the same share."""
    if timing is None or timing.warm >= timing.cold:  # noise only ever adds time
        return replay
    gain = (timing.cold - timing.warm) * min(1.0, replay.seconds / timing.cold)
    return replace(replay, seconds=replay.seconds - gain)


def sizes_of(layer: LayerState) -> dict[str, int]:
    return {saved.name: saved.nbytes for saved in layer.storages if saved.is_saved}


def _link(log: PassLog, otherwise: Bandwidth | None) -> Bandwidth:
    transfers = log.trace.transfers(over_the_link=True)
    offload, prefetch = speed(transfers, outbound=True), speed(transfers, outbound=False)
    if otherwise is not None:
        return Bandwidth(offload or otherwise.offload, prefetch or otherwise.prefetch)
    return Bandwidth(
        offload or prefetch or _UNMEASURED_LINK, prefetch or offload or _UNMEASURED_LINK
    )


def _by_layer(log: PassLog) -> dict[int, list[Span]]:
    spans = defaultdict(list)
    for span in log.trace.spans():
        spans[span.layer].append(span)
    return spans


def _seconds(spans: Sequence[Span]) -> tuple[float, float]:
    forward, backward = (
        sum(span.end - span.start for span in spans if span.activity is activity)
        for activity in (Activity.FORWARD, Activity.BACKWARD)
    )
    return forward, backward or _BACKWARD_TO_FORWARD * forward


def record_of(layer: LayerState, spans: Sequence[Span] = ()) -> LayerRecord:
    """Without its spans, the layer takes no time."""
    forward, backward = _seconds(spans)
    shares: dict[int, float] = {}  # how far through the layer's forward each position comes
    elapsed = 0.0
    for span in spans:
        if span.activity is Activity.FORWARD:
            shares.setdefault(span.position, elapsed / forward if forward else 0.0)
            elapsed += span.end - span.start

    def at(position: int) -> float:
        return 0.0 if position < layer.first_position else shares.get(position, 1.0)

    def tensor(saved: SavedStorage) -> TensorRecord:
        if saved.role is Role.WEIGHT:
            return TensorRecord(saved.name, saved.nbytes, at(saved.saved_first), is_weight=True)
        delay = 0 if saved.is_filled else 1
        first, last = saved.saved_first, saved.saved_last
        times = at(first), at(first + delay), at(last + delay), at(first + delay - 1)
        return TensorRecord(saved.name, saved.nbytes, *times)

    own = [saved for saved in layer.storages if saved.is_saved and not saved.is_duplicate]
    tensors = [tensor(saved) for saved in own if saved.stayed_because is None]
    tensors += layer.unsaved_sources
    names = {record.name for record in tensors}
    droppable = names - {saved.name for saved in own if saved.is_saved_again}
    replays = tuple(
        replace(
            replay,
            products=products,
            sources=tuple(name if name in names else "" for name in replay.sources),
        )
        for replay in layer.replays
        if (products := tuple(name for name in replay.products if name in droppable))
    )
    copies = {name for r in layer.replays if r.reads_only_weights for name in r.products}
    tensors = [replace(t, is_weight=True) if t.name in copies else t for t in tensors]
    fixed = layer.small_bytes + sum(
        saved.nbytes for saved in own if saved.stayed_because is not None
    )
    return LayerRecord(tuple(tensors), replays, forward, backward, fixed)


def _window(
    layer: LayerState, reads: Sequence[int], spans: Sequence[Span], ratio: float = 1.0
) -> Window:
    """The following layer is taken to be like this one."""
    elapsed: dict[int, float] = defaultdict(float)  # by moment
    for span in spans:
        if span.activity is Activity.FORWARD:
            elapsed[span.position + 1 - layer.first_position] += (span.end - span.start) / ratio
    if not reads:
        return Window((), None, sum(elapsed.values()))
    around = sum(seconds for at, seconds in elapsed.items() if not reads[0] <= at <= reads[-1])
    between = [
        (sum(elapsed[at] for at in range(first + 1, last)), first)
        for first, last in pairwise(reads)
    ]
    seconds, opens_after = max([(around, reads[-1]), *between])
    return Window(tuple(reads), opens_after, seconds)


def _pooled(layers: Sequence[LayerRecord]) -> tuple[LayerRecord, ...]:
    """Gives layers of one structure their median times, which noise and warming up hardly move."""
    structures = [
        (
            tuple((tensor.name, tensor.nbytes) for tensor in layer.tensors),
            tuple((replay.name, replay.products, replay.sources) for replay in layer.replays),
            layer.window and layer.window.reads,
        )
        for layer in layers
    ]
    groups = defaultdict(list)
    for structure, layer in zip(structures, layers):
        groups[structure].append(layer)
    typical = {structure: _typical(group) for structure, group in groups.items()}
    return tuple(typical[structure] for structure in structures)


def _typical(layers: Sequence[LayerRecord]) -> LayerRecord:
    forward = median_low(layer.forward_seconds for layer in layers)
    middle = next(layer for layer in layers if layer.forward_seconds == forward)

    def typical_replay(alike: Sequence[ReplayRecord]) -> ReplayRecord:
        return replace(alike[0], seconds=median_low(replay.seconds for replay in alike))

    return replace(
        middle,
        replays=tuple(map(typical_replay, zip(*(layer.replays for layer in layers)))),
        backward_seconds=median_low(layer.backward_seconds for layer in layers),
        fixed_bytes=max(layer.fixed_bytes for layer in layers),
    )
