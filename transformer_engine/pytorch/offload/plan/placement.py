"""Chooses which weights, gradients and optimizer state are offloaded.

They go in the order of what they cost. The weights of a *forward-only* model, such as a teacher or
a text encoder, cross the PCIe link one way, and only when that model runs. State crosses it both
ways once in a step, however many microbatches that has. A gradient crosses it in each backward but
the first. Any other weight crosses it in forward and backward, and a trained one for the optimizer.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .planner import bit_reversed

# How many layers' worth are on the device at once: the running one's and the next's, and of the
# gradients also the previous one's, which are still being copied.
_AT_ONCE = {"frozen": 2, "trained": 2, "gradients": 3}


class OffloadableBytes(NamedTuple):
    """The bytes that could be offloaded. The first three have a number for each layer."""

    frozen: Sequence[int] = ()
    trained: Sequence[int] = ()
    gradients: Sequence[int] = ()
    state: int = 0
    stepped: int = 0  # of the weights that have such state, or will
    # The weights of forward-only models, which are in none of the above:
    forward_only: Sequence[int] = ()  # for each layer
    outside: int = 0  # their layers, as an embedding and a head are

    def gain(self, kind: str) -> int:
        """Returns the bytes that offloading this kind from every layer would free."""
        sizes = getattr(self, kind)
        return max(0, sum(sizes) - _AT_ONCE[kind] * max(sizes, default=0))

    @property
    def has_only_adapters(self) -> bool:
        """Tells whether too little is trained to be worth moving, unless nothing else helps."""
        return self.stepped < _AT_ONCE["frozen"] * max(self.frozen, default=0)

    @property
    def idle(self) -> int:
        """Returns the bytes that forward-only models can give up while another model runs."""
        return sum(self.forward_only) + self.outside

    @property
    def most_freed(self) -> int:
        return self.idle + self.state + sum(map(self.gain, _AT_ONCE))


class Placement(NamedTuple):
    """The layers whose weights and gradients are offloaded, and the bytes of optimizer state."""

    frozen: frozenset[int] = frozenset()
    trained: frozenset[int] = frozenset()
    gradients: frozenset[int] = frozenset()
    state: float = 0
    kept_state: float = math.inf  # the most that stays, however much the optimizer makes
    outside: bool = False  # whether what forward-only models have outside their layers goes too

    def of_layers(self, start: int, count: int, is_forward_only: bool) -> "Placement":
        """Returns one model's part of a placement that was made for several."""
        frozen, trained, gradients = (
            frozenset(index - start for index in layers if start <= index < start + count)
            for layers in self[:3]
        )
        outside = self.outside and is_forward_only
        return self._replace(frozen=frozen, trained=trained, gradients=gradients, outside=outside)


def place(sizes: OffloadableBytes, lacking: float) -> tuple[Placement, int]:
    """Returns a placement that frees ``lacking`` bytes, or all that it can, and what it frees."""
    order = ["state", "gradients", "frozen", "trained"]
    if sizes.has_only_adapters:
        order = ["frozen", "state", "gradients", "trained"]
    layers = spread(sizes.forward_only, lacking)
    placement, freed = Placement(layers, layers), sum(sizes.forward_only[each] for each in layers)
    if freed < lacking and sizes.outside:
        placement, freed = placement._replace(outside=True), freed + sizes.outside
    for kind in order:
        if freed >= lacking:
            break
        if kind == "state" and sizes.state:
            state = math.ceil(min(sizes.state, lacking - freed))
            placement = placement._replace(state=state, kept_state=sizes.state - state)
            freed += state
        elif kind != "state" and sizes.gain(kind):
            by_layer = getattr(sizes, kind)
            prefetched = _AT_ONCE[kind] * max(by_layer)
            layers = spread(by_layer, lacking - freed + prefetched)
            placement = placement._replace(**{kind: getattr(placement, kind) | layers})
            freed += sum(by_layer[index] for index in layers) - prefetched
    return placement, freed


def prefetched_bytes(sizes: Sequence[int]) -> int:
    """Returns the most that these layers' weights take on the device while they are streamed."""
    return sum(sorted(sizes)[-_AT_ONCE["frozen"] :])


def keep(sizes: Sequence[int], room: float) -> frozenset[int]:
    """Returns the offloaded layers that can stay in ``room``, beside the rest on their way."""
    lacking = sum(sizes) - room
    streamed = spread(sizes, lacking + prefetched_bytes(sizes) if lacking > 0 else 0)
    return frozenset(index for index, nbytes in enumerate(sizes) if nbytes) - streamed


def spread(sizes: Sequence[int], nbytes: float) -> frozenset[int]:
    """Returns evenly spaced layers that have ``nbytes`` together.

    The first and the last come last, since nothing runs while they wait for what they need.
    """
    chosen = set()
    ends = 0, len(sizes) - 1
    for index in sorted(range(len(sizes)), key=lambda each: (each in ends, bit_reversed(each))):
        if nbytes > 0 and sizes[index]:
            chosen.add(index)
            nbytes -= sizes[index]
    return frozenset(chosen)
