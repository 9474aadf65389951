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
    """The seconds that the untouched layers take in one pass, and the copies' bytes per second."""

    forward: float
    backward: float
    link: float
    disk_read: float = DISK_READ
    disk_write: float = DISK_WRITE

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
    reading_share: float = 1  # of the offloaded layers, that have a weight on the disk


class Work(NamedTuple):
    """What a step has to do, however it is fitted."""

    layers: int
    tokens: int
    saved: float  # by all the layers of a pass
    least_saved: float  # the part that cannot be recomputed
    passes: int  # for each step of the optimizer
    trains: bool


class StepTime(NamedTuple):
    """The seconds of one step, by what they are spent on."""

    computing: float  # as the untouched model would
    recomputing: float  # or running in tiles
    link: float  # waiting for it
    disk: float  # likewise


def step_time(
    work: Work, layout: StepLayout, speeds: Speeds, recomputing: float | None = None
) -> StepTime:
    """Copies and reads hide behind the layers as far as those last. Writes to the disk never do.

    ``recomputing`` is its seconds in one pass, if the saved tensors have had a plan of their own.
    """
    away, on_disk, link = layout.off_the_device, layout.on_disk, speeds.link
    weights, read = away.frozen + away.trained, on_disk.frozen + on_disk.trained
    tiles = _TILES * work.layers * _TILE_SECONDS * layout.in_tiles
    forward = _overlapped(speeds.forward, tiles / 2, weights / link)
    forward = _with_reads(forward, read / speeds.disk_read, layout.reading_share)
    if not work.trains:
        return forward
    fetched = weights + away.gradients * (1 - 1 / work.passes)
    written = on_disk.gradients + on_disk.saved
    if recomputing is None:
        recomputing = _recomputing(work, layout, speeds, sum(forward), fetched)
    backward = _overlapped(
        speeds.backward,
        max(speeds.backward + recomputing, tiles / 2),
        max(fetched + away.saved, away.gradients) / link,
    )
    backward = _with_reads(backward, (read + written) / speeds.disk_read, layout.reading_share)
    unhidden = 2 * (layout.outside + _UNHIDDEN * fetched)
    waits = StepTime(0, 0, unhidden / link, written / speeds.disk_write)
    stepped = on_disk.trained + on_disk.state
    on_the_disk = (stepped + on_disk.gradients) / speeds.disk_read + stepped / speeds.disk_write
    optimizer = StepTime(0, 0, (away.gradients + away.trained + away.state) / link, on_the_disk)
    parts = zip(optimizer, forward, backward, waits)
    return StepTime(*(once + work.passes * sum(in_a_pass) for once, *in_a_pass in parts))


def _overlapped(computing: float, with_recomputing: float, link: float) -> StepTime:
    """Takes the lengths of work that runs side by side, and charges each for what it adds."""
    busy = max(computing, with_recomputing)
    return StepTime(computing, busy - computing, max(0, link - busy), 0)


def _with_reads(time: StepTime, reading: float, share: float) -> StepTime:
    """Only one layer is prefetched, so reads hide behind just the ``share`` that has any."""
    return time._replace(disk=max(0, reading - share * sum(time)))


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
