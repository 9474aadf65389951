"""Turns the log of a timed pass into the planner's records."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median_low

from ..plan.records import Bandwidth, LayerRecord, ReplayRecord, TensorRecord, Window
from ..tensors.log import LayerState, PassLog, Role, SavedStorage
from ..tensors.trace import Activity, Span, seconds_in, speed

_DEFAULT_SPEED = 1e9  # bytes per second, only if nothing could be copied to measure it
_BACKWARD_TO_FORWARD = 2  # only for a layer that backward never reached


@dataclass(frozen=True)
class Profile:
    """Records what each layer saves, what could replay it, and how long everything takes."""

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
        return cls(_pooled(records), sizes, _link(log))

    def retimed(self, log: PassLog, ratios: Sequence[float]) -> "Profile":
        """Returns it with the times of a warm pass, whose layers were ``ratios`` times larger."""
        if len(log.layers) != len(self.layers):
            return self
        spans = _by_layer(log)
        # Each replay's cold and warm seconds, in the nearest retimed layer from here on.
        timings: dict[str, tuple[float, float]] = {}
        records = []
        for layer, state, ratio in reversed(list(zip(self.layers, log.layers, ratios))):
            if state.index in self.layers_to_retime:
                cold = {replay.name: replay.seconds for replay in layer.replays}
                for replay in state.replays:
                    if replay.name in cold:
                        warm = replay.seconds / (1 if replay.reads_only_weights else ratio)
                        timings[replay.name] = cold[replay.name], warm
            forward, backward = _seconds(spans[state.index])
            record = replace(
                layer,
                replays=tuple(_warmed(r, *timings.get(r.name, (0, 0))) for r in layer.replays),
                forward_seconds=forward / ratio,
                backward_seconds=backward / ratio,
                window=layer.window
                and _window(state, layer.window.reads, spans[state.index], ratio),
            )
            records.append(record)
        return Profile(_pooled(records[::-1]), self.sizes, _link(log, self.link))

    @functools.cached_property
    def layers_to_retime(self) -> frozenset[int]:
        """Returns the layers whose replays the warm pass times again: the last of each kind."""
        # A measuring pass waits at every layer, so it times the host as much as the device.
        chosen, covered = set(), set[str]()
        for index in reversed(range(len(self.layers))):
            names = {replay.name for replay in self.layers[index].replays}
            if 2 * len(names - covered) > len(names):
                chosen.add(index)
                covered |= names
        return frozenset(chosen)

    @functools.cached_property
    def first_layer(self) -> int | None:
        """Returns the index of the first layer that saves something large."""
        return next((index for index, sizes in enumerate(self.sizes) if sizes), None)

    @functools.cached_property
    def weights(self) -> frozenset[tuple[int, str]]:
        """Returns the weights and their copies, by layer and name."""
        return frozenset(
            (index, tensor.name)
            for index, layer in enumerate(self.layers)
            for tensor in layer.tensors
            if tensor.is_weight
        )

    def steady_names(self, index: int) -> set[str]:
        """Returns a layer's storages that are as large in the next two, so were not routed."""
        own, *following = self.sizes[index : index + 3]
        return {
            name
            for name, nbytes in own.items()
            if all(other.get(name) == nbytes for other in following)
        }


def _warmed(replay: ReplayRecord, cold: float, warm: float) -> ReplayRecord:
    """Speeds ``replay`` up as another went from cold to warm: by the lesser of time and share."""
    if warm >= cold:  # noise only ever adds time
        return replay
    gain = (cold - warm) * min(1.0, replay.seconds / cold)
    return replace(replay, seconds=replay.seconds - gain)


def sizes_of(layer: LayerState) -> dict[str, int]:
    return {saved.name: saved.nbytes for saved in layer.storages if saved.is_saved}


def _link(log: PassLog, previous: Bandwidth | None = None) -> Bandwidth:
    """Returns the measured speeds. An unused direction gets its ``previous``, or the other's."""
    transfers = log.trace.transfers(over_the_link=True)
    offload, prefetch = speed(transfers, outbound=True), speed(transfers, outbound=False)
    default = previous or Bandwidth(prefetch or _DEFAULT_SPEED, offload or _DEFAULT_SPEED)
    return Bandwidth(offload or default.offload, prefetch or default.prefetch)


def _by_layer(log: PassLog) -> dict[int, list[Span]]:
    spans = defaultdict(list)
    for span in log.trace.spans():
        spans[span.layer].append(span)
    return spans


def _seconds(spans: Sequence[Span]) -> tuple[float, float]:
    """Checksums give the link more time in forward, but the sum is that of the untouched layer."""
    forward, checks = seconds_in(spans, Activity.FORWARD), seconds_in(spans, Activity.CHECK)
    backward = seconds_in(spans, Activity.BACKWARD) or _BACKWARD_TO_FORWARD * forward
    checks = min(checks, backward / 2)
    return forward + checks, backward - checks


def record_of(layer: LayerState, spans: Sequence[Span] = ()) -> LayerRecord:
    """Returns the planner's record of ``layer``. Without ``spans``, all its times are zero."""
    forward, backward = _seconds(spans)
    shares: dict[int, float] = {}  # how far through the layer's forward each position comes
    elapsed = 0.0
    for span in spans:
        if span.activity is Activity.FORWARD:
            shares.setdefault(span.position, elapsed / forward if forward else 0.0)
            elapsed += span.end - span.start

    def at(position: int) -> float:
        return 0.0 if position < layer.first_position else shares.get(position, 1.0)

    # The link's time begins as a window opens, and what is not ready then waits for the next.
    opens = at(layer.first_position + layer.reads[-1]) if layer.reads else 0.0

    def tensor(saved: SavedStorage) -> TensorRecord:
        if saved.role is Role.WEIGHT:
            return TensorRecord(saved.name, saved.nbytes, at(saved.saved_first), is_weight=True)
        # A module's tensors are saved after its kernels, and an operator's before.
        delay = 0 if saved.is_declared else 1
        first, last = saved.saved_first, saved.saved_last
        ready = 1.0 if saved.let_go_at is None else at(saved.let_go_at)
        ready = float(ready > opens) if layer.reads else ready
        times = at(first) - opens, ready, at(last + delay), at(first + delay - 1)
        return TensorRecord(saved.name, saved.nbytes, *times)

    own = [saved for saved in layer.storages if saved.is_saved and not saved.is_duplicate]
    tensors = [tensor(saved) for saved in own if saved.stayed_because is None]
    tensors += layer.unsaved_sources
    names = {record.name for record in tensors}
    replays = tuple(
        replace(
            replay,
            products=products,
            sources=tuple(name if name in names else "" for name in replay.sources),
        )
        for replay in layer.replays
        if (products := tuple(name for name in replay.products if name in names))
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
    """Finds the longest time between two ``reads``, taking the next layer to be like this one."""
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
    typical = {}
    for structure, group in groups.items():
        forward = median_low(layer.forward_seconds for layer in group)
        replays = tuple(
            replace(alike[0], seconds=median_low(replay.seconds for replay in alike))
            for alike in zip(*(layer.replays for layer in group))
        )
        typical[structure] = replace(
            next(layer for layer in group if layer.forward_seconds == forward),
            replays=replays,
            backward_seconds=median_low(layer.backward_seconds for layer in group),
            fixed_bytes=max(layer.fixed_bytes for layer in group),
        )
    return tuple(typical[structure] for structure in structures)
