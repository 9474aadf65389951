"""Predicts a batch's sizes and times from the profiled one's.

Everything but the weights is taken to grow in one proportion, the batch's *scale*.
"""

from dataclasses import replace

from ..plan.records import LayerRecord
from ..tensors.log import SavedStorage
from ..tensors.roles import Role
from .profile import Profile


def scale_of(profile: Profile, layer: int, saved: SavedStorage) -> float | None:
    """How a pass compares with the profiled one, going by one tensor. A weight cannot tell."""
    tensors = profile.layers[layer].tensors if layer < len(profile.layers) else ()
    profiled = next((tensor for tensor in tensors if tensor.name == saved.name), None)
    if saved.role is Role.WEIGHT or (profiled is not None and profiled.is_weight):
        return None
    return 1.0 if profiled is None else saved.nbytes / profiled.nbytes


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
        tuple(
            r if r.reads_only_weights else replace(r, seconds=r.seconds * scale)
            for r in layer.replays
        ),
        layer.forward_seconds * scale,
        layer.backward_seconds * scale,
        round(layer.fixed_bytes * scale),
    )
