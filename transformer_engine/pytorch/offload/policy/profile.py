"""Turns the log of a timed pass into the planner's records."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median_low

from ..plan.records import LayerRecord, LinkSpeed, ReplayRecord, TensorRecord
from ..tensors.log import LayerState, PassLog, SavedStorage
from ..tensors.roles import Role
from ..tensors.trace import Activity, Span, speed

_UNMEASURED_LINK = 1e9  # only when nothing was large enough to send
_BACKWARD_TO_FORWARD = 2  # only for a layer that backward never reached


@dataclass(frozen=True)
class Profile:
    """What each layer saves, what could replay it, and how long everything takes."""

    layers: tuple[LayerRecord, ...]
    link: LinkSpeed

    @classmethod
    def of(cls, log: PassLog) -> "Profile":
        spans = _by_layer(log)
        records = [_record(layer, spans[layer.index]) for layer in log.layers]
        return cls(_pooled(records), _link(log, LinkSpeed(_UNMEASURED_LINK, _UNMEASURED_LINK)))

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


def _link(log: PassLog, otherwise: LinkSpeed) -> LinkSpeed:
    transfers = log.trace.transfers()
    send, fetch = speed(transfers, outbound=True), speed(transfers, outbound=False)
    return LinkSpeed(send or otherwise.send, fetch or send or otherwise.fetch)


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


def _record(layer: LayerState, spans: Sequence[Span]) -> LayerRecord:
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
