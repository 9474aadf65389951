"""Holds the options that every way of offloading shares."""

from dataclasses import dataclass
from pathlib import Path

from ....common.sizes import KIB, Share
from .device import Stream

SMALLEST_MOVED = 128 * KIB  # below this, a copy's fixed cost outweighs the memory


@dataclass(frozen=True)
class Settings:
    offload_activations: bool = True
    offload_weights: bool = False
    model_layers: int | None = None
    offload_dir: Path | None = None
    host_budget: int | Share | None = None  # None unless the user has named one
    offload_stream: Stream = None
    keeps_pool: bool = False  # even when plans no longer use it
