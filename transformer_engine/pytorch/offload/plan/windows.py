"""When the offloads of a plan may start, if its layers read from the device.

Note [Windows]
A layer may read a few numbers back in the middle of its forward, as one with routed experts reads
their counts. That copy queues behind every offload that has started, and the host and the device
both wait for it. So such a layer has a *window*: the longest stretch from one read to the next,
which may run on into the following layer. Offloads start only as a window opens, in a *burst* that
should end before it closes. A layer that does not read, but comes before one that does, has a
window as long as itself, which continues the one before.
"""

import math
from collections.abc import Sequence

from .records import Burst, LayerRecord

_LAYERS_PACKED = 4  # to find how well a layer's tensors fill its window


def first_fit(sizes: Sequence[int], available: float) -> list[int]:
    """Returns the indices of the ``sizes`` for one burst. The first goes even if too large."""
    chosen: list[int] = []
    for place, nbytes in enumerate(sizes):
        if nbytes <= available or (not chosen and available > 0):
            chosen.append(place)
            available -= nbytes
    return chosen


def open_seconds(layer: LayerRecord) -> float:
    """Returns for how long the PCIe link may be used during the layer's forward."""
    return layer.forward_seconds if layer.window is None else layer.window.seconds


def busy_seconds(layer: LayerRecord, sizes: Sequence[int], speed: float) -> float:
    """Returns for how long the link can be kept busy, since tensors of ``sizes`` leave whole."""
    available = open_seconds(layer) * speed
    waiting, unused, count = [*sizes] * _LAYERS_PACKED, 0.0, 0
    while layer.window is not None and sum(waiting) > available > 0:
        unused += max(
            0.0, available - sum(map(waiting.pop, reversed(first_fit(waiting, available))))
        )
        count += 1
    return open_seconds(layer) - unused / max(1, count) / speed


def bursts(layers: Sequence[LayerRecord], speed: float, load: float) -> list[Burst | None]:
    """Returns each layer's burst. Once the last window opens, offloads start as soon as they can.

    ``load`` is what is offloaded over what the windows can carry. Above 1 they are all overfilled.
    """
    windows = {index: layer.window for index, layer in enumerate(layers) if load and layer.window}
    last = max(windows, default=None)
    found: list[Burst | None] = [None] * len(layers)
    for index, window in windows.items():
        nbytes = math.inf if index == last else window.seconds * speed * max(1, load)
        found[index] = Burst(window.opens_after, nbytes)
    return found
