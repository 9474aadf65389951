"""Turns the log of a timed pass into the planner's records."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median_low

from .log import Entry, LayerLog, PassLog
from .records import LayerRecord, Link, ReplayRecord, TensorRecord
from .roles import Role
from .trace import Activity, Span, speed

_UNMEASURED_LINK = 1e9  # only when nothing was large enough to send
_BACKWARD_TO_FORWARD = 2  # only for a layer that backward never reached


@dataclass(frozen=True)
class Profile:
    layers: tuple[LayerRecord, ...]
    link: Link

    @classmethod
    def of(cls, log: PassLog) -> "Profile":
        spans = _by_layer(log)
        records = [_record(layer, spans[layer.index]) for layer in log.layers]
        return cls(_pooled(records), _link(log, Link(_UNMEASURED_LINK, _UNMEASURED_LINK)))

    def retimed(self, log: PassLog, scale: float) -> "Profile":
        """With the times of a later pass, which paid for no warming up."""
        if len(log.layers) != len(self.layers):
            return self
        spans = _by_layer(log)
        records = []
        for index, layer in enumerate(self.layers):
            forward, backward = _seconds(spans[index])
            times = {"forward_seconds": forward / scale, "backward_seconds": backward / scale}
            records.append(replace(layer, **times))  # type: ignore[arg-type]
        return Profile(_pooled(records), _link(log, self.link))

    def scaled(self, factor: float) -> tuple[LayerRecord, ...]:
        """For a batch with this many times the tokens."""
        distinct = {id(layer): layer for layer in self.layers}
        scaled = {key: _scaled(layer, factor) for key, layer in distinct.items()}
        return tuple(scaled[id(layer)] for layer in self.layers)

    def saved_bytes(self, factor: float) -> int:
        return sum(layer.saved_bytes for layer in self.scaled(factor))

    def scale_of(self, layer: int, entry: Entry) -> float:
        """How this pass compares with the profiled one, going by one of its activations."""
        tensors = self.layers[layer].tensors if layer < len(self.layers) else ()
        return next((entry.nbytes / t.nbytes for t in tensors if t.name == entry.name), 1.0)


def _link(log: PassLog, otherwise: Link) -> Link:
    shipments = log.trace.shipments()
    send, fetch = speed(shipments, outbound=True), speed(shipments, outbound=False)
    return Link(send or otherwise.send, fetch or send or otherwise.fetch)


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


def _record(layer: LayerLog, spans: Sequence[Span]) -> LayerRecord:
    forward, backward = _seconds(spans)
    shares: dict[int, float] = {}  # how far through the layer's forward each position comes
    elapsed = 0.0
    for span in spans:
        if span.activity is Activity.FORWARD:
            shares.setdefault(span.position, elapsed / forward if forward else 0.0)
            elapsed += span.end - span.start

    def at(position: int) -> float:
        return 0.0 if position < layer.first_position else shares.get(position, 1.0)

    def tensor(entry: Entry) -> TensorRecord:
        if entry.role is Role.WEIGHT:
            return TensorRecord(entry.name, entry.nbytes, at(entry.saved_first), is_weight=True)
        delay = 0 if entry.ready_with_node else 1
        first, last = entry.saved_first, entry.saved_last
        times = at(first), at(first + delay), at(last + delay), at(first + delay - 1)
        return TensorRecord(entry.name, entry.nbytes, *times)

    saved = [entry for entry in layer.entries if entry.is_saved and not entry.is_duplicate]
    tensors = [tensor(entry) for entry in saved if entry.note is None]
    tensors += [TensorRecord(*source, saved=False) for source in layer.unsaved_sources.items()]
    names = {record.name for record in tensors}
    droppable = names - {entry.name for entry in saved if entry.is_saved_again}
    replays = tuple(
        replace(replay, sources=tuple(name for name in replay.sources if name in names))
        for replay in layer.replays
        if droppable.issuperset(replay.products)
    )
    fixed = layer.small_bytes + sum(entry.nbytes for entry in saved if entry.note is not None)
    return LayerRecord(tuple(tensors), replays, forward, backward, fixed)


def _pooled(layers: Sequence[LayerRecord]) -> tuple[LayerRecord, ...]:
    """Gives layers of one structure their median times, which noise and warming up hardly move."""
    structures = [
        (
            tuple((tensor.name, tensor.nbytes) for tensor in layer.tensors),
            tuple((replay.name, replay.products, replay.sources) for replay in layer.replays),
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


def _scaled(layer: LayerRecord, factor: float) -> LayerRecord:
    if factor == 1:
        return layer
    return LayerRecord(
        tuple(
            t if t.is_weight else replace(t, nbytes=round(t.nbytes * factor)) for t in layer.tensors
        ),
        tuple(replace(replay, seconds=replay.seconds * factor) for replay in layer.replays),
        layer.forward_seconds * factor,
        layer.backward_seconds * factor,
        round(layer.fixed_bytes * factor),
    )
