"""Predicts a pass's sizes and times from the profile, and from those of its layers that have run.

A *sighting* sets one finished layer beside its record in the profile, tensor by tensor. So what
grows with the square of the length is seen to, and what does not grow at all. The layers after it
are taken to have changed in the same way, until one of them shows otherwise.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from ..plan.records import LayerRecord, ReplayRecord, TensorRecord
from ..platform.settings import SMALLEST_MOVED
from ..tensors.log import LayerState
from ..tensors.roles import Role
from .profile import Profile, sizes_of

TOLERATED_SURPRISE = 0.2  # the share of the bytes that the profile may never have seen
_BUCKET_RATIO = 1.05  # batches within this ratio of each other share a plan


def bucket_of(scale: float) -> int:
    return math.ceil(math.log(scale, _BUCKET_RATIO) - 1e-9)


class Key(NamedTuple):
    """Sightings with equal keys share a plan."""

    layer: int
    bucket: int  # of the scale
    shrunk: frozenset[str]  # the tensors that have, while others grew


class LayerObservation:
    """How one layer of a pass differs from the same layer of the profile. It holds plain data."""

    def __init__(self, profile: Profile, layer: LayerState) -> None:
        self.index = layer.index
        self._nbytes = layer.nbytes
        record = self._record = profile.layers[layer.index]
        known = profile.sizes[layer.index]
        saved = self._saved = sizes_of(layer)
        self._before = {tensor.name: tensor.nbytes for tensor in record.tensors}
        self._now = saved | {source.name: source.nbytes for source in layer.unsaved_sources}
        staying = sum(n for name, n in saved.items() if name in known and name not in self._before)
        self._fixed = layer.small_bytes + staying

        weights = {tensor.name for tensor in record.tensors if tensor.is_weight}
        weights.update(each.name for each in layer.storages if each.role is Role.WEIGHT)
        self._growing = layer.nbytes - sum(saved.get(name, 0) for name in weights)
        self.ratio = _ratio(self._growing, _growing_bytes(record))  # of all its activations
        steady = profile.steady_names(layer.index) - weights
        ratios = {name: saved[name] / known[name] for name in steady if name in saved}
        # Of the batch. It errs on the large side, and what never changes its size has no say.
        self.scale = max((r for r in (*ratios.values(), self.ratio) if r > 1), default=0.0) or max(
            (r for r in ratios.values() if r < 1), default=self.ratio
        )
        shrunk = frozenset(name for name, r in ratios.items() if r < 1 < self.scale)
        self.key = Key(self.index, bucket_of(self.scale), shrunk)

        new = sum(n for name, n in saved.items() if name not in known)
        gone = [n * self.ratio for name, n in known.items() if name not in saved]
        surprise = max(new, sum(n for n in gone if n >= SMALLEST_MOVED))
        self.is_alike = surprise <= TOLERATED_SURPRISE * layer.nbytes

        self._seconds = {replay.name: replay.seconds for replay in layer.replays}
        self._failed = layer.failed_replays

    def is_true_of(self, layer: LayerState) -> bool:
        """Whether the same layer of another pass has saved just the same."""
        return layer.nbytes == self._nbytes and sizes_of(layer) == self._saved

    def bytes_of(self, record: LayerRecord) -> int:
        """What a layer with this record saves in this pass."""
        same, ratio = self._compare(record)
        seen = sum(self._now[tensor.name] for tensor in same if not tensor.is_weight)
        rest = _growing_bytes(record) - sum(t.nbytes for t in same if not t.is_weight)
        weights = sum(t.nbytes for t in record.tensors if t.saved and t.is_weight)
        return round(seen + rest * ratio + weights)

    def resized(self, profile: Profile, record: LayerRecord) -> LayerRecord:
        """One of the profile's records, for the largest batch in this pass's notch."""
        factor = rounded_up(self.scale) / self.scale
        _, ratio = self._compare(record)
        own = profile.layers[self.index].replays  # which may have been retimed since
        times = [_ratio(self._seconds.get(each.name, 0), each.seconds, 0) for each in own]
        time_ratio = median([each for each in times if each] or [self.ratio])
        same = {t.name for t in record.tensors if t.nbytes == self._before.get(t.name)}

        def tensor(old: TensorRecord) -> TensorRecord:
            is_seen = old.name in same and old.name in self._now
            nbytes = self._now[old.name] if is_seen else old.nbytes * ratio
            return old if old.is_weight else replace(old, nbytes=max(1, round(nbytes * factor)))

        def replay(old: ReplayRecord) -> ReplayRecord:
            seconds = old.seconds * (1 if old.reads_only_weights else time_ratio)
            if same.issuperset(old.products):
                seconds = self._seconds.get(old.name, seconds)
            # One timing may be noise, and nothing that a layer does grows faster than attention.
            seconds = min(seconds, old.seconds * max(1.0, self.scale) ** 2)
            return replace(old, seconds=seconds * (1 if old.reads_only_weights else factor))

        window = record.window
        fixed_ratio = _ratio(self._fixed, self._record.fixed_bytes, self.ratio)
        return LayerRecord(
            tuple(map(tensor, record.tensors)),
            tuple(replay(old) for old in record.replays if old.name not in self._failed),
            record.forward_seconds * self.ratio * factor,
            record.backward_seconds * self.ratio * factor,
            round(record.fixed_bytes * fixed_ratio * factor),
            window and window._replace(seconds=window.seconds * self.ratio),
        )

    def _compare(self, record: LayerRecord) -> tuple[list[TensorRecord], float]:
        """Its saved tensors that this layer has too, and the ratio by which the rest grow.

        Routed experts are among the rest. Each one's size is chance, and only their sum tells.
        """
        before, now = self._before, self._now
        same = [
            t
            for t in record.tensors
            if t.saved and t.name in now and before.get(t.name) == t.nbytes
        ]
        growing = [tensor for tensor in same if not tensor.is_weight]
        rest_before = _growing_bytes(self._record) - sum(tensor.nbytes for tensor in growing)
        rest_now = self._growing - sum(now[tensor.name] for tensor in growing)
        rest = _growing_bytes(record) - sum(tensor.nbytes for tensor in growing)
        # A few small tensors say little about many large ones.
        is_telling = rest_before > 0 and rest <= 2 * rest_before
        return same, max(0, rest_now) / rest_before if is_telling else self.ratio


class Forecast:
    """A whole pass, going by its sightings so far. Each speaks for the layers up to the next."""

    def __init__(self, profile: Profile, observations: Sequence[LayerObservation]) -> None:
        self.observations = tuple(observations)
        self.key = tuple(each.key for each in observations)
        self._by_layer = [
            next((each for each in reversed(observations) if each.index <= index), observations[0])
            for index in range(len(profile.layers))
        ]
        pairs = [(each, id(layer)) for each, layer in zip(self._by_layer, profile.layers)]
        distinct = dict(zip(pairs, profile.layers))
        nbytes = {pair: pair[0].bytes_of(layer) for pair, layer in distinct.items()}
        self.layer_bytes = [nbytes[pair] for pair in pairs]

    @property
    def scale(self) -> float:
        """Of the batch, for whichever layers it has grown the most."""
        return max(each.scale for each in self.observations)

    @property
    def last_scale(self) -> float:
        """The same for the last layers, whose output the loss takes."""
        return self.observations[-1].scale

    @property
    def ratios(self) -> list[float]:
        return [each.ratio for each in self._by_layer]

    def layers(self, profile: Profile) -> tuple[LayerRecord, ...]:
        """For the largest batch with this key. Equal layers stay one record, for speed."""
        pairs = [(each, id(layer)) for each, layer in zip(self._by_layer, profile.layers)]
        records = {
            (each, key): each.resized(profile, layer)
            for (each, key), layer in dict(zip(pairs, profile.layers)).items()
        }
        return tuple(records[pair] for pair in pairs)


def rounded_up(scale: float) -> float:
    return _BUCKET_RATIO ** bucket_of(scale)


def _growing_bytes(record: LayerRecord) -> int:
    return record.fixed_bytes + sum(t.nbytes for t in record.tensors if t.saved and not t.is_weight)


def _ratio(now: float, before: float, otherwise: float = 1.0) -> float:
    return now / before if now and before else otherwise
