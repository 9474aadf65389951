"""Predicts a batch's sizes and times from the profiled one's.

Everything but the weights is taken to grow in one proportion, the batch's *scale*.
"""

from dataclasses import replace

from ..plan.records import LayerRecord
from ..tensors.log import SavedStorage
from .profile import Profile


def scale_of(profile: Profile, layer: int, saved: SavedStorage) -> float:
    """How a pass compares with the profiled one, going by one of its activations."""
    tensors = profile.layers[layer].tensors if layer < len(profile.layers) else ()
    return next((saved.nbytes / t.nbytes for t in tensors if t.name == saved.name), 1.0)


def layers_at(profile: Profile, scale: float) -> tuple[LayerRecord, ...]:
    """Equal layers stay one record, which the planner relies on for its speed."""
    distinct = {id(layer): layer for layer in profile.layers}
    scaled = {key: _scaled(layer, scale) for key, layer in distinct.items()}
    return tuple(scaled[id(layer)] for layer in profile.layers)


def _scaled(layer: LayerRecord, scale: float) -> LayerRecord:
    if scale == 1:
        return layer
    return LayerRecord(
        tuple(
            t if t.is_weight else replace(t, nbytes=round(t.nbytes * scale)) for t in layer.tensors
        ),
        tuple(replace(replay, seconds=replay.seconds * scale) for replay in layer.replays),
        layer.forward_seconds * scale,
        layer.backward_seconds * scale,
        round(layer.fixed_bytes * scale),
    )
