"""Chooses which weights, gradients and optimizer state are offloaded.

They go in the order of what they cost. State crosses the PCIe link once in a step, however many
microbatches that has. A gradient crosses it in each backward but the first. A weight crosses it in
every pass, and a trained one for the optimizer too.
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

    def gain(self, kind: str) -> int:
        """Returns the bytes that offloading this kind from every layer would free."""
        sizes = getattr(self, kind)
        return max(0, sum(sizes) - _AT_ONCE[kind] * max(sizes, default=0))

    @property
    def has_only_adapters(self) -> bool:
        """Tells whether too little is trained to be worth moving, unless nothing else helps."""
        return self.stepped < _AT_ONCE["frozen"] * max(self.frozen, default=0)

    @property
    def most_freed(self) -> int:
        return self.state + sum(map(self.gain, _AT_ONCE))


class Placement(NamedTuple):
    """The layers whose weights and gradients are offloaded, and the bytes of optimizer state."""

    frozen: frozenset[int] = frozenset()
    trained: frozenset[int] = frozenset()
    gradients: frozenset[int] = frozenset()
    state: float = 0
    kept_state: float = math.inf  # the most that stays, however much the optimizer makes

    def of_layers(self, start: int, count: int) -> "Placement":
        """Returns one model's part of a placement that was made for several."""
        frozen, trained, gradients = (
            frozenset(index - start for index in layers if start <= index < start + count)
            for layers in self[:3]
        )
        return self._replace(frozen=frozen, trained=trained, gradients=gradients)


def place(sizes: OffloadableBytes, lacking: float) -> tuple[Placement, int]:
    """Returns a placement that frees ``lacking`` bytes, or all that it can, and what it frees."""
    order = ["state", "gradients", "frozen", "trained"]
    if sizes.has_only_adapters:
        order = ["frozen", "state", "gradients", "trained"]
    placement, freed = Placement(), 0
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
            placement = placement._replace(**{kind: layers})  # type: ignore[arg-type]
            freed += sum(by_layer[index] for index in layers) - prefetched
    return placement, freed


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
