"""Chooses which weights, gradients and optimizer state leave the device, and which of them RAM.

They leave the device in the order of what they cost. The weights of a *forward-only* model, such as
a teacher or a text encoder, cross the PCIe link one way, and only when that model runs. State
crosses it both ways once in a step, however many microbatches that has. A gradient crosses it in
each backward but the first. Any other weight crosses it in forward and backward, and a trained one
for the optimizer. An embedding and a head come last, since no layer runs while they are copied.

RAM goes to what is written most often, so the disk first gets what is never written at all.
"""

import functools
import math
from collections.abc import Sequence
from itertools import accumulate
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
    outside: int = 0  # the weights that are in no layer, as an embedding and a head are
    outside_gradients: int = 0
    # The weights of forward-only models, which are in none of the above:
    forward_only: Sequence[int] = ()  # for each layer
    idle_outside: int = 0

    def gain(self, kind: str) -> int:
        """Returns the bytes that offloading all of this kind would free."""
        if kind in ("state", "outside"):
            return getattr(self, kind) + self.outside_gradients * (kind == "outside")
        sizes = getattr(self, kind)
        return max(0, sum(sizes) - _AT_ONCE[kind] * max(sizes, default=0))

    def lacking_outside_the_layers(self, nbytes: float) -> float:
        """Returns what has to be freed for so much, at a time when no gradient is on its way."""
        before = self.idle + sum(map(self.gain, self.order[: self.order.index("gradients")]))
        if nbytes <= before or not self.gain("gradients"):
            return nbytes
        return max(before + 1, nbytes - _AT_ONCE["gradients"] * max(self.gradients))

    @property
    def has_only_adapters(self) -> bool:
        """Tells whether too little is trained to be worth moving, unless nothing else helps."""
        return self.stepped < _AT_ONCE["frozen"] * max(self.frozen, default=0)

    @property
    def idle(self) -> int:
        """Returns the bytes that forward-only models can give up while another model runs."""
        return sum(self.forward_only) + self.idle_outside

    @property
    def most_freed(self) -> int:
        return self.idle + sum(map(self.gain, self.order))

    @property
    def hidden(self) -> int:
        """Returns the part of that whose copies hide behind layers that are long enough."""
        if self.has_only_adapters:
            return self.idle + self.gain("frozen")
        return self.most_freed - self.gain("outside")

    @property
    def order(self) -> tuple[str, ...]:
        """Returns the kinds in the order in which they leave, after the forward-only models."""
        if self.has_only_adapters:
            return "frozen", "outside", "state", "gradients", "trained"
        return "state", "gradients", "frozen", "trained", "outside"


class ByKind(NamedTuple):
    """Bytes that are off the device, from those that are written most often to the least."""

    gradients: float = 0  # in each backward
    saved: float = 0  # in each forward: the saved tensors that no plan can keep or recompute
    trained: float = 0  # in each step, and they are read in each pass
    state: float = 0  # in each step
    frozen: float = 0

    def within(self, room: float) -> "ByKind":
        """Returns the part of each kind that so much RAM holds."""
        before = accumulate(self, initial=0.0)
        return ByKind(*(min(own, max(0, room - earlier)) for own, earlier in zip(self, before)))

    def less(self, other: "ByKind") -> "ByKind":
        return ByKind(*(own - part for own, part in zip(self, other)))


class Placement(NamedTuple):
    """The layers whose weights and gradients are offloaded, and the bytes of optimizer state."""

    frozen: frozenset[int] = frozenset()
    trained: frozenset[int] = frozenset()
    gradients: frozenset[int] = frozenset()
    state: float = 0
    kept_state: float = math.inf  # the most that stays, however much the optimizer makes
    outside: bool = False  # whether the weights and gradients outside the layers go too
    idle_outside: bool = False  # the same, for forward-only models

    def of_layers(self, start: int, count: int, is_forward_only: bool) -> "Placement":
        """Returns one model's part of a placement that was made for several."""
        frozen, trained, gradients = (
            frozenset(index - start for index in layers if start <= index < start + count)
            for layers in self[:3]
        )
        outside = self.outside or (self.idle_outside and is_forward_only)
        return Placement(frozen, trained, gradients, self.state, self.kept_state, outside)


def place(sizes: OffloadableBytes, lacking: float) -> tuple[Placement, int]:
    """Returns a placement that frees ``lacking`` bytes, or all that it can, and what it frees."""
    layers = spread(sizes.forward_only, lacking)
    placement, freed = Placement(layers, layers), sum(sizes.forward_only[each] for each in layers)
    if freed < lacking and sizes.idle_outside:
        placement, freed = placement._replace(idle_outside=True), freed + sizes.idle_outside
    for kind in filter(sizes.gain, sizes.order):
        if freed >= lacking:
            break
        if kind == "state":
            state = math.ceil(min(sizes.state, lacking - freed))
            placement = placement._replace(state=state, kept_state=sizes.state - state)
            freed += state
        elif kind == "outside":
            placement, freed = placement._replace(outside=True), freed + sizes.gain(kind)
        else:
            by_layer = getattr(sizes, kind)
            prefetched = _AT_ONCE[kind] * max(by_layer)
            layers = spread(by_layer, lacking - freed + prefetched)
            placement = placement._replace(**{kind: getattr(placement, kind) | layers})
            freed += sum(by_layer[index] for index in layers) - prefetched
    return placement, freed


def leaving(sizes: OffloadableBytes, placement: Placement) -> ByKind:
    """Returns the bytes that a placement takes off the device."""
    frozen, trained, gradients, idle = (
        sum(nbytes for index, nbytes in enumerate(by_layer) if index in layers)
        for by_layer, layers in zip(
            (*sizes[:3], sizes.forward_only), (*placement[:3], placement[0])
        )
    )
    frozen += idle + sizes.idle_outside * placement.idle_outside
    if placement.outside:
        gradients, trained = gradients + sizes.outside_gradients, trained + sizes.outside_gradients
        frozen += max(0, sizes.outside - sizes.outside_gradients)
    return ByKind(gradients, 0, trained, placement.state, frozen)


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
    for index in _spread_order(len(sizes)):
        if nbytes > 0 and sizes[index]:
            chosen.add(index)
            nbytes -= sizes[index]
    return frozenset(chosen)


@functools.cache
def _spread_order(count: int) -> list[int]:
    return sorted(range(count), key=lambda each: (each in (0, count - 1), bit_reversed(each)))
