"""When the sends of a plan may start, if its layers read from the device.

Note [Windows]
A layer may read a few numbers back in the middle of its forward, as one with routed experts reads
their counts. That copy queues behind every send that has been started, and the host and the device
both wait for it. So such a layer has a *window*: the longest stretch from one read to the next,
which may run on into the following layer. Sends start only when a window opens, in a *burst* that
should end before it closes. A layer that does not read, but comes before one that does, has a
window as long as itself, which continues the one before.
"""

import math
from collections.abc import Sequence

from .records import Burst, LayerRecord

_LAYERS_PACKED = 4  # to find how well a layer's tensors fill its window


def first_fit(sizes: Sequence[int], room: float) -> list[int]:
    """The places of those that go in one burst. The first goes if too large, or it never would."""
    chosen: list[int] = []
    for place, nbytes in enumerate(sizes):
        if nbytes <= room or (not chosen and room > 0):
            chosen.append(place)
            room -= nbytes
    return chosen


def open_seconds(layer: LayerRecord) -> float:
    """For how much of its forward the link may be used."""
    return layer.forward_seconds if layer.window is None else layer.window.seconds


def busy_seconds(layer: LayerRecord, sizes: Sequence[int], speed: float) -> float:
    """For how much it can be kept busy, since tensors of these sizes leave whole."""
    room = open_seconds(layer) * speed
    waiting, unused, count = [*sizes] * _LAYERS_PACKED, 0.0, 0
    while layer.window is not None and sum(waiting) > room > 0:
        unused += max(0.0, room - sum(map(waiting.pop, reversed(first_fit(waiting, room)))))
        count += 1
    return open_seconds(layer) - unused / max(1, count) / speed


def bursts(layers: Sequence[LayerRecord], speed: float, load: float) -> list[Burst | None]:
    """One for each window. After the last has opened, sends start as soon as they can.

    The ``load`` is what is sent, over what the windows can carry. Above 1 they are all overfilled.
    """
    found = [
        layer.window
        and Burst(layer.window.opens_after, layer.window.seconds * speed * max(1, load))
        for layer in layers
    ]
    if not (load and any(found)):
        return [None] * len(layers)
    last = max(index for index, burst in enumerate(found) if burst)
    return [
        burst and burst._replace(nbytes=math.inf) if index == last else burst
        for index, burst in enumerate(found)
    ]
