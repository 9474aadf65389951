"""How long a pass waits for the PCIe link when no more than a cap may be resident.

Forward offloads tensors in the order they were saved, and waits for the oldest whenever the cap
would be passed. Backward, run in reverse, is the same problem, so one function serves both.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from . import windows
from .records import ActivationLimit, Bandwidth, LayerRecord, ReplayRecord, TensorRecord

_NOWHERE_TO_GO = 1e-6  # seconds for each byte that fits in no store: more than any replay


class LinkLoad(NamedTuple):
    """One layer as the link sees it, in one direction. Times count from the layer's start."""

    seconds: float
    peak: int  # everything that is on the device while the layer runs
    held: int  # what is left for the link to carry
    fixed: int
    boundaries: list[int]  # running totals of the held tensors, which leave whole
    drained_at: float  # when an idle link would have carried them all
    deadline: float  # when earlier layers must have freed enough for the peak
    slack: float = 0  # the part of the peak that it can spare, if its own tensors are offloaded


class Choice(NamedTuple):
    """One layer with some of its replays chosen."""

    replays: tuple[ReplayRecord, ...]
    held: list[TensorRecord]  # in the order they are offloaded
    replay_seconds: float
    forward: LinkLoad
    backward: LinkLoad
    backward_if_last: LinkLoad  # see ``backward_loads``


def choose(layer: LayerRecord, replays: Sequence[ReplayRecord], link: Bandwidth) -> Choice:
    """Returns the loads of ``layer`` if it runs ``replays``, which are in the layer's order.

    What they make only on the way is working memory. A source that nobody saved counts only once
    its products are dropped. In backward it can make way for them, if it has a copy on the host.
    """
    dropped = {name for replay in replays for name in replay.products}
    read = {name for replay in replays for name in replay.sources} - dropped
    present = [tensor for tensor in layer.tensors if tensor.saved or tensor.name in read]
    fixed = layer.fixed_bytes + sum(tensor.nbytes for tensor in present if not tensor.can_leave)
    present = [tensor for tensor in present if tensor.can_leave]
    held = sorted((t for t in present if t.name not in dropped), key=lambda t: t.ready_at)
    replay_seconds = sum(replay.seconds for replay in replays)
    needed_at = {tensor.name: tensor.needed_at if tensor.saved else 0.0 for tensor in layer.tensors}
    for replay in reversed(replays):  # a source is needed as soon as anything that is made from it
        first = max(needed_at[name] for name in replay.products)
        needed_at.update({name: max(needed_at[name], first) for name in replay.sources if name})

    forward = _load(
        windows.busy_seconds(layer, [tensor.nbytes for tensor in held], link.offload),
        [(tensor.saved_at, tensor.nbytes) for tensor in present if tensor.saved],
        [(tensor.ready_at, tensor.nbytes) for tensor in held],
        fixed,
        link.offload,
    )
    backward = _load(
        layer.backward_seconds + replay_seconds,
        [(tensor.freed_at, tensor.nbytes) for tensor in present],
        sorted((needed_at[tensor.name], tensor.nbytes) for tensor in held),
        fixed,
        link.prefetch,
    )
    backward = backward._replace(slack=backward.peak - forward.peak)
    saved = [(tensor.freed_at, tensor.nbytes) for tensor in present if tensor.saved]
    deadline = min(backward.deadline, _deadline(backward.seconds, saved, link.prefetch))
    if_last = backward._replace(deadline=deadline)
    return Choice(tuple(replays), held, replay_seconds, forward, backward, if_last)


def backward_loads(choices: Sequence[Choice]) -> list[LinkLoad]:
    """Returns backward's loads. The last layer gains no time by freeing a source held for replays.

    A deadline treats the link's load as a fluid, so a needless replay could seem to pay there.
    """
    earlier = [choice.backward for choice in choices[:-1]]
    return earlier + [choice.backward_if_last for choice in choices[-1:]]


def loss_loads(limit: ActivationLimit) -> list[LinkLoad]:
    """Returns the loss, if it lowers the cap, as a last layer that needs memory and no time."""
    nbytes = limit.cap - limit.between
    return [LinkLoad(0.0, int(nbytes), 0, 0, [], 0.0, 0.0, math.inf)] if nbytes > 0 else []


def _load(
    seconds: float,
    arrivals: list[tuple[float, int]],
    departures: list[tuple[float, int]],
    fixed: int,
    speed: float,
) -> LinkLoad:
    drained_at = 0.0
    for share, nbytes in departures:
        drained_at = max(drained_at, share * seconds) + nbytes / speed
    boundaries = list(accumulate(nbytes for _, nbytes in departures))
    held = boundaries[-1] if boundaries else 0
    peak = max(sum(nbytes for _, nbytes in arrivals), held) + fixed
    deadline = _deadline(seconds, arrivals, speed)
    return LinkLoad(seconds, peak, held, fixed, boundaries, drained_at, deadline)


def _deadline(seconds: float, arrivals: list[tuple[float, int]], speed: float) -> float:
    deadline, later = seconds, 0
    for share, nbytes in sorted(arrivals, reverse=True):
        deadline = min(deadline, share * seconds + later / speed)
        later += nbytes
    return deadline


def stall_seconds(loads: Sequence[LinkLoad], cap: int, speed: float) -> float:
    """Returns how long the layers wait for the link, or infinity if ``cap`` cannot be met."""
    clock = stalled = link_free_at = 0.0
    held_so_far = fixed_so_far = released = oldest = 0
    totals: list[int] = []
    finished: list[float] = []
    for seconds, peak, held, fixed, _, drained_at, deadline, slack in loads:
        excess = held_so_far + fixed_so_far + peak - cap
        if excess > held_so_far:
            if excess - slack > held_so_far:
                return math.inf
            excess = held_so_far
        if excess > released:
            while totals[oldest] < excess:
                oldest += 1
            boundaries = loads[oldest].boundaries
            before = totals[oldest] - boundaries[-1]
            released = before + boundaries[bisect_left(boundaries, excess - before)]
            wait = finished[oldest] - (totals[oldest] - released) / speed - clock - deadline
            if wait > 0:
                stalled += wait
                clock += wait
        link_free_at += held / speed
        if link_free_at < clock + drained_at:
            link_free_at = clock + drained_at
        clock += seconds
        held_so_far += held
        fixed_so_far += fixed
        totals.append(held_so_far)
        finished.append(link_free_at)
    return stalled


def offload_seconds(nbytes: float, link: Bandwidth) -> float:
    """Returns what it costs to offload ``nbytes``, besides any wait for the link."""
    spilled = max(0.0, nbytes - link.host_bytes)
    return (
        nbytes * link.seconds_per_byte
        + spilled * link.disk_seconds_per_byte
        + max(0.0, spilled - link.disk_bytes) * _NOWHERE_TO_GO
    )


def bytes_to_offload(loads: Sequence[LinkLoad], cap: int, forward: Sequence[LinkLoad]) -> int:
    """Returns how much of what the layers hold has to leave, in the order that ``forward`` has."""
    held_so_far = fixed_so_far = most = 0
    for _, peak, held, fixed, *_ in loads:
        excess = held_so_far + fixed_so_far + peak - cap
        if excess > held_so_far:  # it has to use its slack
            excess = held_so_far + held
        if excess > most:
            most = excess
        held_so_far += held
        fixed_so_far += fixed
    before = 0
    for load in forward if most else ():  # tensors leave whole
        if before + load.held >= most:
            return before + load.boundaries[bisect_left(load.boundaries, most - before)]
        before += load.held
    return 0


def peak_bytes(loads: Sequence[LinkLoad], offloads: bool) -> int:
    """Returns the peak if each layer ``offloads`` all that it holds as it ends, or else nothing."""
    before = accumulate((load.fixed + (0 if offloads else load.held) for load in loads), initial=0)
    return max((earlier + load.peak for earlier, load in zip(before, loads)), default=0)
