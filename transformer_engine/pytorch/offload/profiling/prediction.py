"""Predicts a pass's sizes and times from the profile, and from those of its layers that have run.

An *observation* compares one finished layer with its record in the profile, tensor by tensor, so it
covers tensors that grow with the square of the length and those that do not grow. Later layers
are taken to have changed in the same way, until one of them shows otherwise.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median
from typing import TypeVar

from ..plan.records import LayerRecord, ReplayRecord, TensorRecord
from ..platform.settings import SMALLEST_MOVED
from ..tensors.log import LayerState, Role
from .profile import Profile, sizes_of

TOLERATED_SURPRISE = 0.2  # the share of the bytes that the profile may never have seen
_BUCKET_RATIO = 1.05  # batches within this ratio of each other share a plan
_Result = TypeVar("_Result")
# Forecasts share a plan if their observations agree in the layer, the size bucket of the scale,
# and the tensors that shrank while others grew.
ForecastKey = tuple[tuple[int, int, frozenset[str]], ...]


def bucket_of(scale: float) -> int:
    return math.ceil(math.log(scale, _BUCKET_RATIO) - 1e-9)


class LayerObservation:
    """Records, as plain data, how one layer of a pass differs from its record in the profile."""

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
        weights.update(storage.name for storage in layer.storages if storage.role is Role.WEIGHT)
        self._growing = layer.nbytes - sum(saved.get(name, 0) for name in weights)
        self.ratio = _ratio(self._growing, _growing_bytes(record))  # of all its activations
        steady = profile.steady_names(layer.index) - weights
        ratios = {name: saved[name] / known[name] for name in steady if name in saved}
        # The batch's scale errs on the large side, and ignores what never changes its size.
        self.scale = max((r for r in (*ratios.values(), self.ratio) if r > 1), default=0.0) or max(
            (r for r in ratios.values() if r < 1), default=self.ratio
        )
        shrunk = frozenset(name for name, r in ratios.items() if r < 1 < self.scale)
        self.key = self.index, bucket_of(self.scale), shrunk

        new = sum(n for name, n in saved.items() if name not in known)
        gone = [n * self.ratio for name, n in known.items() if name not in saved]
        surprise = max(new, sum(n for n in gone if n >= SMALLEST_MOVED))
        self.is_alike = surprise <= TOLERATED_SURPRISE * layer.nbytes

        self._seconds = {replay.name: replay.seconds for replay in layer.replays}
        self._failed = layer.failed_replays

    def is_true_of(self, layer: LayerState) -> bool:
        """Returns whether ``layer``, from another pass, has saved exactly the same sizes."""
        return layer.nbytes == self._nbytes and sizes_of(layer) == self._saved

    def bytes_of(self, record: LayerRecord) -> int:
        """Returns how many bytes a layer with this ``record`` saves in this pass."""
        same, ratio = self._compare(record)
        seen = sum(self._now[tensor.name] for tensor in same)
        rest = _growing_bytes(record) - sum(t.nbytes for t in same)
        weights = sum(t.nbytes for t in record.tensors if t.saved and t.is_weight)
        return round(seen + rest * ratio + weights)

    def resized(self, profile: Profile, record: LayerRecord) -> LayerRecord:
        """Returns the profile's ``record``, scaled to the largest batch in this size bucket."""
        factor = rounded_up(self.scale) / self.scale
        _, ratio = self._compare(record)
        own = profile.layers[self.index].replays  # which may have been retimed since
        times = [_ratio(self._seconds.get(old.name, 0), old.seconds, 0) for old in own]
        time_ratio = median([time for time in times if time] or [self.ratio])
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
        """Returns the activations of ``record`` that this layer has too, and the rest's growth."""
        before, now = self._before, self._now
        activations = [t for t in record.tensors if t.saved and not t.is_weight]
        same = [t for t in activations if t.name in now and before.get(t.name) == t.nbytes]
        # Routed experts are among the rest. Each one's size is chance, and only their sum tells.
        rest_before = _growing_bytes(self._record) - sum(tensor.nbytes for tensor in same)
        rest_now = self._growing - sum(now[tensor.name] for tensor in same)
        rest = _growing_bytes(record) - sum(tensor.nbytes for tensor in same)
        # A few small tensors say little about many large ones.
        is_telling = rest_before > 0 and rest <= 2 * rest_before
        return same, max(0, rest_now) / rest_before if is_telling else self.ratio


class Forecast:
    """Predicts a whole pass. Each of ``observations`` speaks for the layers up to the next one."""

    def __init__(self, profile: Profile, observations: Sequence[LayerObservation]) -> None:
        self.observations = tuple(observations)
        self.key = tuple(seen.key for seen in observations)
        self.scale = max(seen.scale for seen in observations)  # where the batch has grown the most
        self.last_scale = observations[-1].scale  # in the last layers, whose output the loss takes
        self._by_layer = [
            next((seen for seen in reversed(observations) if seen.index <= index), observations[0])
            for index in range(len(profile.layers))
        ]
        self.ratios = [seen.ratio for seen in self._by_layer]
        self.layer_bytes = self._map(LayerObservation.bytes_of, profile)

    def layers(self, profile: Profile) -> tuple[LayerRecord, ...]:
        """Returns the profile's records, scaled to the largest batch that has this key."""
        return tuple(self._map(lambda seen, layer: seen.resized(profile, layer), profile))

    def _map(
        self, function: Callable[[LayerObservation, LayerRecord], _Result], profile: Profile
    ) -> list[_Result]:
        """Returns the result for each layer. Equal layers share one, which speeds up planning."""
        keys = [(seen, id(layer)) for seen, layer in zip(self._by_layer, profile.layers)]
        distinct = dict(zip(keys, profile.layers))
        results = {key: function(key[0], layer) for key, layer in distinct.items()}
        return [results[key] for key in keys]


def rounded_up(scale: float) -> float:
    return _BUCKET_RATIO ** bucket_of(scale)


def _growing_bytes(record: LayerRecord) -> int:
    return record.fixed_bytes + sum(t.nbytes for t in record.tensors if t.saved and not t.is_weight)


def _ratio(now: float, before: float, otherwise: float = 1.0) -> float:
    return now / before if now and before else otherwise
