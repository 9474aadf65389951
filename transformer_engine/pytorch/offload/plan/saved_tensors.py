"""Plans a pass's saved tensors over the device, RAM and the disk, beside the streamed weights."""

import math
from collections.abc import Callable, Sequence

from . import planner
from .goals import Goal
from .records import ActivationLimit, Bandwidth, LayerRecord, Plan
from .step_time import DISK_READ, DISK_WRITE

HOST_SHARE = 0.95  # of the pool, since it grows in steps and a tensor there takes whole pages
STRETCH_SHARE = 0.05  # of the device: half of the least margin
_GRAINS = 256  # a limit is rounded down to about this share of the device, so that plans are reused
_LEAST_PREFETCH_SHARE = 0.05
_DISK_SECONDS_PER_BYTE = 1 / DISK_WRITE + 1 / DISK_READ  # at best: a trial sees only its cache
_WEAR = 4  # how many times a spill's time counts, since writes in every pass use up a drive


def limit_within(
    free: int, stretched: int, working: int, loss: int, layer: int, device_bytes: int
) -> ActivationLimit:
    """Returns how much of ``free`` the saved tensors may take, if a layer saves ``layer`` bytes.

    ``stretched`` is what would be free with a part of the margin.
    """
    grain = 1 << (device_bytes // _GRAINS).bit_length() >> 1 or 1
    between = max(0, free - max(loss, working)) // grain * grain
    # One layer runs while the next is on its way. More would only fragment the memory.
    cap = min(free - working, between + 2 * layer + grain)
    # Room for less than a layer costs so much time that it is worth some of the margin.
    cap = max(0, cap, min(stretched - working, layer + 2 * grain))
    return ActivationLimit(cap // grain * grain, between)


def beside_the_weights(
    link: Bandwidth, layers: Sequence[LayerRecord], streamed_bytes: float
) -> Bandwidth:
    """Returns what is left of the link, which weights and gradients share in backward."""
    seconds = sum(layer.backward_seconds for layer in layers)
    if not (streamed_bytes and seconds):
        return link
    left = link.prefetch - streamed_bytes / seconds
    return link._replace(prefetch=max(left, link.prefetch * _LEAST_PREFETCH_SHARE))


def plan_saved(
    goal: Goal,
    layers: Sequence[LayerRecord],
    link: Bandwidth,
    limit: ActivationLimit | None,
    host_bytes: float,
    measure_disk: Callable[[], tuple[float, float]],
) -> Plan:
    """Asks for the disk's seconds per byte and its room only if the plan would use it."""
    if limit is not None and goal.follows_the_device:
        # With room for less than a layer, only so much of a copy can overlap with the next.
        unhidden = max(0.0, 1 - limit.cap / max(1, planner.least_bytes(layers)))
        cost = link.seconds_per_byte + unhidden * (1 / link.offload + 1 / link.prefetch)
        link = link._replace(seconds_per_byte=cost)
    plan = goal.plan(layers, link, limit)
    if host_bytes == math.inf:
        return plan
    link = link._replace(disk_seconds_per_byte=_WEAR * _DISK_SECONDS_PER_BYTE)
    if plan.offloaded_bytes > host_bytes:
        link = link._replace(host_bytes=host_bytes)
        plan = goal.plan(layers, link, limit)
    if plan.offloaded_bytes > host_bytes:
        seconds, room = measure_disk()
        seconds = _WEAR * max(seconds, _DISK_SECONDS_PER_BYTE)
        link = link._replace(disk_seconds_per_byte=seconds, disk_bytes=room)
        return goal.plan(layers, link, limit)
    return goal.with_less_ram(plan, layers, link, limit)
