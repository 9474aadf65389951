"""How long a pass waits for the link when no more than a cap may be resident.

Forward sends tensors in the order they were saved, and waits for the oldest whenever the cap would
be passed. Backward, run in reverse, is the same problem, so one function serves both.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from . import windows
from .records import Bandwidth, LayerRecord, ReplayRecord, TensorRecord

_NOWHERE_TO_GO = 1e-6  # seconds for each byte that no store has room for: more than any replay


class Flow(NamedTuple):
    """One layer as the link sees it, in one direction. Times count from the layer's start."""

    seconds: float
    peak: int  # everything that is on the device while the layer runs
    held: int  # what is left for the link to carry
    fixed: int
    boundaries: list[int]  # running totals of the held tensors, which leave whole
    drained_at: float  # when an idle link would have carried them all
    deadline: float  # when earlier layers must have made room for the peak
    slack: float = 0  # the part of the peak that it can do without, if its own tensors were sent


class Choice(NamedTuple):
    """One layer with some of its replays chosen."""

    replays: tuple[ReplayRecord, ...]
    held: list[TensorRecord]  # in the order they are sent
    replay_seconds: float
    forward: Flow
    backward: Flow
    backward_if_last: Flow  # see ``backward_flows``


def choose(layer: LayerRecord, replays: Sequence[ReplayRecord], link: Bandwidth) -> Choice:
    """The replays are in the layer's order. What they make only on the way is working memory.

    A source that nobody saved counts only once its products have been dropped. In backward it can
    make way for them, if it has a copy on the host.
    """
    dropped = {name for replay in replays for name in replay.products}
    read = {name for replay in replays for name in replay.sources} - dropped
    present = [tensor for tensor in layer.tensors if tensor.saved or tensor.name in read]
    fixed = layer.fixed_bytes + sum(tensor.nbytes for tensor in present if not tensor.can_leave)
    present = [tensor for tensor in present if tensor.can_leave]
    held = sorted((t for t in present if t.name not in dropped), key=lambda t: t.ready_at)
    replay_seconds = sum(replay.seconds for replay in replays)
    needed_at = _need_times(layer.tensors, replays)

    forward = _flow(
        windows.busy_seconds(layer, [tensor.nbytes for tensor in held], link.offload),
        [(tensor.saved_at, tensor.nbytes) for tensor in present if tensor.saved],
        [(tensor.ready_at, tensor.nbytes) for tensor in held],
        fixed,
        link.offload,
    )
    backward = _flow(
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


def backward_flows(choices: Sequence[Choice]) -> list[Flow]:
    """The last layer gains no time from letting go of a source that only its replays made it hold.

    A deadline treats the link's load as a fluid, so a needless replay could seem to pay there.
    """
    earlier = [choice.backward for choice in choices[:-1]]
    return earlier + [choice.backward_if_last for choice in choices[-1:]]


def pause(nbytes: float) -> Flow:
    """Stands for the loss, as a last layer that takes no time and as much of this as there is."""
    return Flow(0.0, int(nbytes), 0, 0, [], 0.0, 0.0, math.inf)


def _need_times(
    tensors: Sequence[TensorRecord], replays: Sequence[ReplayRecord]
) -> dict[str, float]:
    """A source is needed as soon as anything that is made from it."""
    needed_at = {tensor.name: tensor.needed_at if tensor.saved else 0.0 for tensor in tensors}
    for replay in reversed(replays):
        first = max(needed_at[name] for name in replay.products)
        needed_at.update({name: max(needed_at[name], first) for name in replay.sources if name})
    return needed_at


def _flow(
    seconds: float,
    arrivals: list[tuple[float, int]],
    departures: list[tuple[float, int]],
    fixed: int,
    speed: float,
) -> Flow:
    drained_at = 0.0
    for share, nbytes in departures:
        drained_at = max(drained_at, share * seconds) + nbytes / speed
    boundaries = list(accumulate(nbytes for _, nbytes in departures))
    held = boundaries[-1] if boundaries else 0
    peak = max(sum(nbytes for _, nbytes in arrivals), held) + fixed
    deadline = _deadline(seconds, arrivals, speed)
    return Flow(seconds, peak, held, fixed, boundaries, drained_at, deadline)


def _deadline(seconds: float, arrivals: list[tuple[float, int]], speed: float) -> float:
    deadline, later = seconds, 0
    for share, nbytes in sorted(arrivals, reverse=True):
        deadline = min(deadline, share * seconds + later / speed)
        later += nbytes
    return deadline


def stall_seconds(flows: Sequence[Flow], cap: int, speed: float) -> float:
    """Infinite if the cap cannot be met."""
    clock = stalled = link_free_at = 0.0
    held_so_far = fixed_so_far = released = oldest = 0
    totals: list[int] = []
    finished: list[float] = []
    for seconds, peak, held, fixed, _, drained_at, deadline, slack in flows:
        excess = held_so_far + fixed_so_far + peak - cap
        if excess > held_so_far:
            if excess - slack > held_so_far:
                return math.inf
            excess = held_so_far
        if excess > released:
            while totals[oldest] < excess:
                oldest += 1
            boundaries = flows[oldest].boundaries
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
    """What it costs to send so much, besides any wait for the link."""
    spilled = max(0.0, nbytes - link.host_bytes)
    return (
        nbytes * link.seconds_per_byte
        + spilled * link.disk_seconds_per_byte
        + max(0.0, spilled - link.disk_bytes) * _NOWHERE_TO_GO
    )


def bytes_to_offload(flows: Sequence[Flow], cap: int) -> int:
    """How much of what the layers hold has to leave, counted from the oldest."""
    held_so_far = fixed_so_far = most = 0
    for _, peak, held, fixed, *_ in flows:
        excess = held_so_far + fixed_so_far + peak - cap
        if excess > held_so_far:  # it has to use its slack
            excess = held_so_far + held
        if excess > most:
            most = excess
        held_so_far += held
        fixed_so_far += fixed
    before = 0
    for flow in flows if most else ():  # tensors leave whole
        if before + flow.held >= most:
            return before + flow.boundaries[bisect_left(flow.boundaries, most - before)]
        before += flow.held
    return 0


def unaided_peak(flows: Sequence[Flow]) -> int:
    """The peak if nothing is sent."""
    before = accumulate((flow.held + flow.fixed for flow in flows), initial=0)
    return max((earlier + flow.peak for earlier, flow in zip(before, flows)), default=0)


def least_peak(flows: Sequence[Flow]) -> int:
    """The peak if everything is sent as soon as its layer ends."""
    before = accumulate((flow.fixed for flow in flows), initial=0)
    return max((earlier + flow.peak for earlier, flow in zip(before, flows)), default=0)
