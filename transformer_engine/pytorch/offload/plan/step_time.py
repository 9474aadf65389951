"""Estimates how long a whole step takes, so that its ways of fitting can be compared.

It is much coarser than ``cost_model``, since it has to answer before any layer has run.
"""

from typing import NamedTuple

from .placement import ByKind

# A Gen4 drive once its cache is full, which a short trial of the real one would never show.
DISK_READ, DISK_WRITE = 6.5e9, 1.5e9  # bytes per second
_FLOPS, _LINK = 110e12, 24e9  # a desktop's GPU, over a whole layer
_CHECKPOINTING = 0.8  # of a forward, to recompute it all. The last products are never needed.
# Layers in tiles save a share of what whole ones do. Backward runs the tiles again, which takes
# a share of checkpointing's time, and dropping all that they still save takes another.
_TILES_SAVE, _TILES_RERUN, _TILES_REPLAY = 0.2, 0.35, 0.4
_TOKENS_FOR_WEIGHTS = 5000  # whose forward takes as long as all the tiles' reads of the weights
_UNHIDDEN = 0.1  # of the time of a layer's copies: their checks, and waits at a pass's ends
_TILES = 16  # in a layer
_TILE_SECONDS = 0.01  # that the host takes over one tile, forward and backward


class Speeds(NamedTuple):
    """The seconds that the untouched layers take in one pass, and the link's bytes per second."""

    forward: float
    backward: float
    link: float

    @classmethod
    def guess(cls, flops: float, trains_weights: bool) -> "Speeds":
        """Returns a desktop's, for a forward of so many ``flops``."""
        forward = flops / _FLOPS
        return cls(forward, (1 + trains_weights) * forward, _LINK)


class StepLayout(NamedTuple):
    """One way to fit a step."""

    in_tiles: bool
    off_the_device: ByKind
    on_disk: ByKind  # the part of that which RAM cannot hold
    room: float  # on the device, for the tensors that other layers than the running one have saved
    spare_ram: float  # for more of those
    outside: float  # the offloaded bytes that are in no layer, and so have none to hide behind


class Work(NamedTuple):
    """What a step has to do, however it is fitted."""

    layers: int
    tokens: int
    saved: float  # by all the layers of a pass
    least_saved: float  # the part that cannot be recomputed
    passes: int  # for each step of the optimizer
    trains: bool


def step_seconds(work: Work, layout: StepLayout, speeds: Speeds) -> float:
    """Copies and reads hide behind the layers as far as those last. Writes to the disk never do."""
    away, on_disk, link = layout.off_the_device, layout.on_disk, speeds.link
    weights, read = away.frozen + away.trained, on_disk.frozen + on_disk.trained
    tiles = _TILES * work.layers * _TILE_SECONDS * layout.in_tiles
    forward = max(speeds.forward, weights / link, read / DISK_READ, tiles / 2)
    if not work.trains:
        return forward
    fetched = weights + away.gradients * (1 - 1 / work.passes)
    written = on_disk.gradients + on_disk.saved
    computed = speeds.backward + _recomputing(work, layout, speeds, forward, fetched)
    backward = max(
        computed,
        (fetched + away.saved) / link,
        away.gradients / link,
        (read + written) / DISK_READ,
        tiles / 2,
    )
    stepped = on_disk.trained + on_disk.state
    optimizer = (away.gradients + away.trained + away.state) / link
    optimizer += (stepped + on_disk.gradients) / DISK_READ + stepped / DISK_WRITE
    waits = 2 * (layout.outside + _UNHIDDEN * fetched) / link + written / DISK_WRITE
    return work.passes * (forward + backward + waits) + optimizer


def _recomputing(
    work: Work, layout: StepLayout, speeds: Speeds, forward: float, fetched: float
) -> float:
    """The cheapest tensors are dropped first, so the time goes by the square of their share."""
    most = _CHECKPOINTING * speeds.forward
    # A layer's tensors can be offloaded while the next runs only if there is room for both.
    offloaded = min(
        layout.off_the_device.saved + layout.spare_ram,
        layout.room * work.layers,
        speeds.link * forward,
        speeds.link * (speeds.backward + most / 2) - fetched,
    )
    saved = work.saved * (_TILES_SAVE if layout.in_tiles else 1)
    held = saved / work.layers + layout.room + max(offloaded, layout.off_the_device.saved)
    dropped = min(1, max(0, saved - held) / max(1, saved - work.least_saved))
    if not layout.in_tiles:
        return most * dropped**2
    # The exact gradient of a trained weight takes the tiles more than once.
    runs = max(1, speeds.backward / speeds.forward) ** 2 if speeds.forward else 1
    rereading = speeds.forward * _TOKENS_FOR_WEIGHTS / max(1, work.tokens)
    return most * (_TILES_RERUN * runs + _TILES_REPLAY * dropped**2) + rereading
