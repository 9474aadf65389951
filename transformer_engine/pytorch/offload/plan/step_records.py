"""What the step plan is told and what it answers: plain data, with no tensor in it."""

import math
from typing import NamedTuple

from .placement import ByKind, OffloadableBytes, Placement
from .step_time import Speeds, Work

LEAST_MARGIN = 0.1  # of the device, for fragmentation and for libraries that allocate on their own
BYTES_FOR_A_LOGIT = 24  # it, its copies in float32 and their gradients, with a soft cap
SAFETY = 1.15  # on the layers' figures, which a plan needs some memory beside
WEIGHT_COPIES = 4  # of the largest, that its new gradient or its optimizer's step works in
TILED_COPIES = 24  # of its input, that a layer in tiles is taken to need
FORWARD_SHARE = 0.75  # of a layer's need, that is left when there is no backward
_CACHED_COPIES = 4  # of its input, that a layer may add to a cache of keys and values
_CACHE_WORK = 10  # copies of one layer's cache: it is concatenated, and repeated for grouped heads


class MemoryEstimate(NamedTuple):
    """The bytes that would be on the device between passes if nothing were offloaded."""

    usable: int  # the limit, or the device less a margin
    weights: int
    gradients: int  # with those that are still to come
    optimizer_state: int  # likewise
    other: int  # all else that is allocated, but for saved tensors
    set_by: str = "the device"  # what `usable` goes by, for the log

    @property
    def available(self) -> int:
        return self.usable - self.weights - self.gradients - self.optimizer_state - self.other


class StepProfile(NamedTuple):
    """The bytes that a step needs besides, for all the models of a device."""

    offloadable: OffloadableBytes = OffloadableBytes()
    input_bytes: int = 0  # of the first layer
    layer_peak: float = 0  # what one whole layer saves and works in
    saved: float = 0  # by all the layers of all the passes in flight
    loss: float = 0
    largest_weight: int = 0  # that is trained
    too_small: float = 0  # the part of `saved` whose tensors are too small to offload
    optimizer_operands: int = 0  # that an optimizer prefetches, if it cannot step in slices
    source: str = ""  # of the layers' figures, for the log
    trains: bool = True  # this pass builds a graph
    idle_in_use: int = 0  # of forward-only models' weights, that it holds though they are offloaded
    cache: int = 0  # that generation has built up so far. It is part of `other`.
    layers: int = 1
    least_loss: float = 0  # that the loss needs even in tiles, as a trainer's fused one does
    least_saved: float = 0  # the part of `saved` that cannot be recomputed
    spilled: float = 0  # the part that plans have sent to the disk, though RAM was left for that
    tokens: int = 0
    flops: float = 0  # of the layers' forward, roughly
    passes: int = 1  # for each step of the optimizer
    speeds: Speeds | None = None  # once they have been measured

    @property
    def cache_room(self) -> float:
        """Returns what the cache needs in this pass besides its present size."""
        return _CACHE_WORK * self.cache / self.layers + min(self.cache, self.cache_growth)

    @property
    def cache_growth(self) -> float:
        return min(self.saved, _CACHED_COPIES * self.input_bytes * self.layers)

    @property
    def least_room(self) -> float:
        """Returns the room that a step needs, however little its layers do."""
        return WEIGHT_COPIES * self.largest_weight + self.too_small + self.cache_room

    @property
    def least_room_in_layers(self) -> float:
        """Returns the part of that for backward. Half of a head's is for the optimizer's step."""
        head = max(0, self.largest_weight - max(self.offloadable.gradients, default=0))
        return self.least_room - WEIGHT_COPIES * min(head, self.largest_weight / 2)

    @property
    def work(self) -> Work:
        return Work(
            self.layers, self.tokens, self.saved, self.least_saved, self.passes, self.trains
        )

    def need(self, in_tiles: bool) -> float:
        """Returns the room for one layer, beside which forward-only models' weights may come."""
        nbytes = TILED_COPIES * self.input_bytes if in_tiles else SAFETY * self.layer_peak
        return max(nbytes, (1 if self.trains else FORWARD_SHARE) * nbytes + self.idle_in_use)


class StepLimits(NamedTuple):
    """What a plan may do. ``activation_budget="auto"`` is ``memory_budget`` with neither means."""

    may_offload_state: bool
    may_tile: bool
    ram_bytes: float  # that may be pinned
    least_offloaded: float = 0  # as for an earlier batch, since moving state back and forth is slow


class StepPlan(NamedTuple):
    """The decisions for one step, with the reason in words."""

    reason: str = ""
    keeps_everything: bool = False  # so nothing needs to be measured, recorded or moved
    tiles_layers: bool = False
    placement: Placement = Placement()
    lacking: float = 0  # the bytes that this batch needs offloaded
    available: int = 0  # with that placement
    tile_budget: int = 0  # the part of that which the loss and the sizes of tiles go by
    spare: float = math.inf  # for optimizer state that the estimate did not foresee
    off_the_device: ByKind = ByKind()
    on_disk: ByKind = ByKind()  # the part of that which RAM cannot hold
    seconds: float = 0  # the estimate for a step, if layouts were compared

    @property
    def decisions(self) -> object:
        return self.keeps_everything, self.tiles_layers, self.placement, any(self.on_disk)
