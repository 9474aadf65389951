"""Plans how a training step fits the device: what is offloaded, and what runs in tiles.

Each means is used only as far as it has to be. Forward-only models make way before any saved tensor
leaves. If a whole layer still has no room, optimizer state, gradients and weights go to RAM, then
the layers run in tiles, and last the disk takes what RAM cannot. The loss runs in tiles unless it
fits beside all that the layers save, since nothing else frees as much for so little.
None of this goes by a clock, so two runs decide alike. ``planner`` then plans the saved tensors.
"""

import math
from typing import NamedTuple

from ....common.sizes import format_bytes
from .placement import OffloadableBytes, Placement, place

_SAFETY = 1.15  # on the layers' figures, which a plan needs some memory beside
# Once state is offloaded anyway, up to as much again goes, so that so many more layers' saved
# tensors can stay. With none, each layer waits for the PCIe link and recomputes nearly all.
_SPARE_LAYERS = 2.1
_WEIGHT_COPIES = 4  # of the largest, that its new gradient or its optimizer's step works in
_TILED_COPIES = 24  # of its input, that a layer in tiles is taken to need
_FORWARD_SHARE = 0.75  # of a layer's need, that is left when there is no backward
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

    @property
    def cache_room(self) -> float:
        """Returns what the cache needs in this pass besides its present size."""
        return _CACHE_WORK * self.cache / self.layers + min(self.cache, self.cache_growth)

    @property
    def cache_growth(self) -> float:
        return min(self.saved, _CACHED_COPIES * self.input_bytes * self.layers)

    def need(self, in_tiles: bool) -> float:
        """Returns the room for one layer, beside which forward-only models' weights may come."""
        nbytes = _TILED_COPIES * self.input_bytes if in_tiles else _SAFETY * self.layer_peak
        return max(nbytes, (1 if self.trains else _FORWARD_SHARE) * nbytes + self.idle_in_use)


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
    offloads_only_for_the_loss: bool = False

    @property
    def decisions(self) -> object:
        return self.keeps_everything, self.tiles_layers, self.placement


def plan_step(memory: MemoryEstimate, profile: StepProfile, limits: StepLimits) -> StepPlan:
    sizes, free = profile.offloadable, memory.available
    whole, tiled = _SAFETY * profile.layer_peak, _TILED_COPIES * profile.input_bytes
    least = _WEIGHT_COPIES * profile.largest_weight + profile.too_small + profile.cache_room
    everything = _SAFETY * (profile.saved + max(profile.layer_peak, profile.loss, least))
    tiles, lacking, only_for_the_loss = False, 0.0, False
    keeps = everything <= free and not limits.least_offloaded
    reason = f"the whole step needs {size_text(everything)}, which "
    reason += "fits" if keeps else "does not fit, so the saved tensors get a plan of their own"
    if limits.may_offload_state and (max(whole, least) > free or limits.least_offloaded):
        needs = profile.need(in_tiles=False), profile.need(in_tiles=True)
        tiles, wanted, reason = _choose(*needs, free, sizes, limits)
        lacking = max(0, wanted, least - free)
        if lacking or limits.least_offloaded:
            lacking = max(lacking, least + profile.optimizer_operands + profile.idle_in_use - free)
    if limits.may_offload_state and profile.trains:  # a saved tensor would cross the link twice
        for_saving = _SAFETY * (profile.saved + profile.layer_peak) - free
        lacking = max(lacking, min(for_saving, sizes.idle, limits.ram_bytes))
        if not keeps and (for_the_loss := profile.least_loss - free) > lacking:
            only_for_the_loss = not lacking
            lacking = max(lacking, min(for_the_loss, _to_ram(sizes, limits)))
            reason += f"; the loss may need {size_text(profile.least_loss)} even in tiles"
    placement, freed = place(sizes, max(lacking, limits.least_offloaded))
    freed -= min(freed, profile.idle_in_use) if placement.outside or not profile.trains else 0
    # An optimizer's step that is not in slices works in twice as much.
    spare = free + freed - max(tiled if tiles else whole, 2 * least)
    if placement.kept_state == math.inf and free + freed >= least:
        spare = max(spare, 0)
    # The loss's tiles must not grow with the placement, since their memory has been measured.
    tile_budget = min(free + freed, math.inf if tiles else max(free, _SPARE_LAYERS * whole))
    room = free + freed, int(tile_budget), spare
    return StepPlan(reason, keeps, tiles, placement, lacking, *room, only_for_the_loss)


def _to_ram(sizes: OffloadableBytes, limits: StepLimits) -> float:
    """Returns the most that is worth offloading, and that RAM can take."""
    frozen = sizes.idle + sizes.gain("frozen")
    return min(frozen if sizes.has_only_adapters else sizes.most_freed, limits.ram_bytes)


def _choose(
    whole: float, tiled: float, free: int, sizes: OffloadableBytes, limits: StepLimits
) -> tuple[bool, float, str]:
    """Returns whether the layers run in tiles, the bytes to offload, and why."""
    to_ram = _to_ram(sizes, limits)
    need = f"a whole layer needs {size_text(whole)} (layer_peak x {_SAFETY})"
    have = f"{size_text(free + to_ram)} is available once {size_text(to_ram)} is offloaded to RAM"
    if whole <= free + to_ram:
        is_full_training = sizes.stepped > sum(sizes.frozen)
        extra = min(_SPARE_LAYERS * whole, max(0, whole - free - sizes.idle)) * is_full_training
        return False, min(whole + extra - free, to_ram), f"{need}, and up to {have}"
    tiles = limits.may_tile and (tiled <= free + to_ram or whole > free + sizes.most_freed)
    means = "the layers run in tiles" if tiles else "the rest goes to the disk"
    lacking = max((tiled if tiles else whole) - free, to_ram)
    return tiles, lacking, f"{need}, but only {have}, so {means}"


def forward_need(plan: StepPlan, profile: StepProfile) -> float:
    """Returns the room that a pass with no graph wants, which saved tensors have to give it."""
    layer = _TILED_COPIES * profile.input_bytes if plan.tiles_layers else profile.layer_peak
    return _FORWARD_SHARE * layer + profile.cache_room


def room_to_lend(profile: StepProfile, free: int) -> float:
    """Returns how much of ``free`` a pass with no graph can leave to weights.

    Whatever calls the model may take a loss over the logits, or begin a new cache.
    """
    working = _SAFETY * max(profile.layer_peak, profile.loss)
    return free - working - max(profile.cache_room, profile.cache_growth)


def tiles_the_loss(plan: StepPlan, profile: StepProfile, loss: float, saved: float) -> bool:
    """Returns whether a loss of ``loss`` bytes runs in tiles, after layers that saved ``saved``."""
    # The layers' own working memory is free by then.
    is_slight = 2 * loss < min(profile.layer_peak, plan.tile_budget)
    is_tight = loss + saved > plan.tile_budget and not (is_slight or plan.keeps_everything)
    return is_tight or plan.tiles_layers or profile.layer_peak == math.inf


def describe(name: str, memory: MemoryEstimate, profile: StepProfile, plan: StepPlan) -> str:
    """Returns a plan for the log, with the terms that led to it."""
    frozen, trained, gradients, state, _, outside = plan.placement
    terms = [f"{term} {size_text(getattr(memory, term))}" for term in memory._fields[:-1]]
    terms[0] += f" (set by {memory.set_by})"
    how = "run in tiles" if plan.tiles_layers else "run whole"
    return (
        f"Step plan for {name}, for an input of {size_text(profile.input_bytes)}: the layers {how}"
        f"{', and nothing is offloaded or recomputed' * plan.keeps_everything}.\n"
        f"  available {size_text(memory.available)} = {' - '.join(terms)}\n"
        f"  without tiles: layer_peak {size_text(profile.layer_peak)} ({profile.source}), "
        f"saved {size_text(profile.saved)}, loss {size_text(profile.loss)}\n"
        f"  reason: {plan.reason}\n"
        f"  offloaded: frozen weights in {len(frozen)} layers, trained weights in {len(trained)} "
        f"layers, gradients in {len(gradients)} layers, and {size_text(state)} of optimizer state, "
        f"{'with the rest of the forward-only models, ' * outside}"
        f"which makes {size_text(plan.available)} available"
    )


def describe_loss(plan: StepPlan, tiles: bool, loss: float, saved: float) -> str:
    need, have = f"{size_text(loss)} beside {size_text(saved)}", size_text(plan.tile_budget)
    why = f"it needs {need} of saved tensors, and {have} is available"
    why = "the layers do" if plan.tiles_layers else why
    return f"The loss runs {'in tiles' if tiles else 'whole'}, because {why}."


def size_text(nbytes: float) -> str:
    """Returns a size for the log, where it may be negative or unbounded."""
    if math.isinf(nbytes):
        return "more than there is"
    return "-" * (nbytes < 0) + format_bytes(abs(int(nbytes)))
