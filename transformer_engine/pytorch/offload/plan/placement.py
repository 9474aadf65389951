"""Which of the weights, gradients and optimizer state live off the device.

They go in the order of what they cost. State crosses the link once in a step, however many
microbatches that has. A gradient crosses it in each backward but the first. A weight crosses it in
every pass, and a trained one for the optimizer too.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .planner import bit_reversed

_WEIGHTS_AT_ONCE = 2  # layers' worth on the device: the running one's and the next's
_GRADIENTS_AT_ONCE = 3  # and the previous one's, on their way home


class OffloadableBytes(NamedTuple):
    """The bytes that could leave. The first three are by layer."""

    frozen: Sequence[int]
    trained: Sequence[int]
    gradients: Sequence[int]
    state: int
    stepped: int  # of the weights that have such state, or will

    @property
    def has_only_adapters(self) -> bool:
        """Whether what is trained is too little to be worth moving, unless nothing else helps."""
        return self.stepped < _WEIGHTS_AT_ONCE * max(self.frozen, default=0)

    @property
    def worth_freeing(self) -> int:
        return _gain(self.frozen, _WEIGHTS_AT_ONCE) if self.has_only_adapters else self.most_freed

    @property
    def most_freed(self) -> int:
        kinds = sum(_gain(sizes, at_once) for sizes, at_once in _by_layer(self).values())
        return self.state + kinds


class Placement(NamedTuple):
    """The bytes that live off the device."""

    frozen: float = 0
    trained: float = 0
    gradients: float = 0
    state: float = 0
    kept_state: float = math.inf  # the most that stays, however much the optimizer makes

    @property
    def nbytes(self) -> float:
        return self.frozen + self.trained + self.gradients + self.state


def place(lasting: OffloadableBytes, lacking: float) -> tuple[Placement, int]:
    """Frees so many bytes, or all that it can. Returns too how many it frees."""
    kinds = _by_layer(lasting)
    order = ["state", "gradients", "frozen", "trained"]
    if lasting.has_only_adapters:
        order = ["frozen", "state", "gradients", "trained"]
    chosen: dict[str, float] = {}
    freed = 0
    for kind in order:
        if freed >= lacking:
            break
        if kind == "state" and lasting.state:
            chosen[kind] = min(lasting.state, math.ceil(lacking - freed))
            chosen["kept_state"] = lasting.state - chosen[kind]
            freed += int(chosen[kind])
        elif kind != "state" and _gain(*kinds[kind]):
            sizes, at_once = kinds[kind]
            visiting = at_once * max(sizes)
            chosen[kind] = sum(sizes[each] for each in spread(sizes, lacking - freed + visiting))
            freed += int(chosen[kind]) - visiting
    return Placement(**chosen), freed


def spread(sizes: Sequence[int], nbytes: float) -> list[int]:
    """Layers that have so many bytes together, evenly spaced.

    The first and the last come last, since nothing runs while they wait for what they need.
    """
    chosen = []
    ends = 0, len(sizes) - 1
    for index in sorted(range(len(sizes)), key=lambda each: (each in ends, bit_reversed(each))):
        if nbytes > 0 and sizes[index]:
            chosen.append(index)
            nbytes -= sizes[index]
    return chosen


def _by_layer(lasting: OffloadableBytes) -> dict[str, tuple[Sequence[int], int]]:
    return {
        "frozen": (lasting.frozen, _WEIGHTS_AT_ONCE),
        "trained": (lasting.trained, _WEIGHTS_AT_ONCE),
        "gradients": (lasting.gradients, _GRADIENTS_AT_ONCE),
    }


def _gain(sizes: Sequence[int], at_once: int) -> int:
    return max(0, sum(sizes) - at_once * max(sizes, default=0))
