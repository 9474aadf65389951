"""Plans how a training step fits: what is offloaded, to where, and what runs in tiles.

Forward-only models make way before any saved tensor leaves. Then come all the layouts in which a
layer has room, whole or in tiles, with more or less of the state offloaded. The one with the
shortest step is taken. The loss runs in tiles unless it fits beside all that the layers save, since
nothing else frees as much for so little. ``planner`` then plans the saved tensors.

Whether the layers run in tiles goes by sizes and never by a clock, so two runs round alike.
"""

import math
from typing import NamedTuple

from ....common.sizes import format_bytes
from .placement import ByKind, OffloadableBytes, Placement, leaving, place
from .step_time import Layout, Speeds, Work, step_seconds

_SAFETY = 1.15  # on the layers' figures, which a plan needs some memory beside
_AMOUNTS = 32  # of offloaded state, that are compared
_LEAST_GAIN = 0.01  # of a step, for offloading a device's worth more than has to be
_LEAST_SECONDS = 0.02  # likewise, for offloading any more at all
_TILE_ROOM = 1 / 8  # of the usable memory. With less, tiles are short and their sums many.
_LAYERS_UNDER_WAY = 2  # in backward: the one that runs, and the one that is being prefetched
_LOSS_LAYERS = 2.1  # whose room the loss's tiles may use, if more is offloaded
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
    least_saved: float = 0  # the part of `saved` that cannot be recomputed
    spilled: float = 0  # the part that plans have sent to the disk, though RAM was left for that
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
        return _WEIGHT_COPIES * self.largest_weight + self.too_small + self.cache_room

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
    off_the_device: ByKind = ByKind()
    on_disk: ByKind = ByKind()  # the part of that which RAM cannot hold
    seconds: float = 0  # the estimate for a step, if layouts were compared

    @property
    def decisions(self) -> object:
        return self.keeps_everything, self.tiles_layers, self.placement, any(self.on_disk)


class _Option(NamedTuple):
    seconds: float  # with the price of what is offloaded
    in_tiles: bool
    lacking: float


def plan_step(memory: MemoryEstimate, profile: StepProfile, limits: StepLimits) -> StepPlan:
    sizes, free = profile.offloadable, memory.available
    whole, tiled = _SAFETY * profile.layer_peak, _TILED_COPIES * profile.input_bytes
    least = profile.least_room
    everything = _SAFETY * (profile.saved + max(profile.layer_peak, profile.loss, least))
    keeps = everything <= free and not limits.least_offloaded
    reason = f"the whole step needs {size_text(everything)}, which "
    reason += "fits" if keeps else "does not fit, so the saved tensors get a plan of their own"
    seconds, tiles, lacking = 0.0, False, 0.0
    if limits.may_offload_state and not keeps:
        (seconds, tiles, lacking), reason = _choose(memory, profile, limits)
    placement, freed = place(sizes, max(lacking, limits.least_offloaded))
    layout = _layout(free, profile, limits, tiles, placement, freed)
    freed -= min(freed, profile.idle_in_use) if placement.idle_outside or not profile.trains else 0
    # An optimizer's step that is not in slices works in twice as much.
    spare = free + freed - max(tiled if tiles else whole, 2 * least)
    if placement.kept_state == math.inf and free + freed >= least:
        spare = max(spare, 0)
    # The loss's tiles must not grow with the placement, since their memory has been measured.
    tile_budget = min(free + freed, math.inf if tiles else max(free, _LOSS_LAYERS * whole))
    room = free + freed, int(tile_budget), spare
    return StepPlan(reason, keeps, tiles, placement, lacking, *room, *layout[1:3], seconds)


def _choose(
    memory: MemoryEstimate, profile: StepProfile, limits: StepLimits
) -> tuple[_Option, str]:
    """Returns the fastest option in which a layer fits, or else the one that needs least."""
    sizes, need = profile.offloadable, profile.need(in_tiles=False)
    most = memory.available + sizes.most_freed
    guess = Speeds.guess(profile.flops, not sizes.has_only_adapters)
    reason = f"a whole layer needs {size_text(need)} (layer_peak x {_SAFETY})"
    if need > most:
        tiles = limits.may_tile
        reason += f", but only {size_text(most)} is available once all else is offloaded"
        reason += ", so the layers run in tiles" * tiles
    elif limits.may_tile and need > memory.available + _to_ram(sizes, limits):
        whole, tiled = (_fastest(memory, profile, limits, each, guess) for each in (False, True))
        tiles = tiled.seconds < whole.seconds
        reason += f", and a step is estimated at {whole.seconds:.1f} s whole"
        reason += f" and {tiled.seconds:.1f} s in tiles"
    else:
        tiles = False
        reason += f", and up to {size_text(most)} is available once all else is offloaded"
    if profile.speeds is None:  # pinning is too slow to be done on a guess
        return _Option(0, tiles, _least_lacking(memory, profile, limits, tiles)), reason
    return _fastest(memory, profile, limits, tiles, profile.speeds), reason


def _fastest(
    memory: MemoryEstimate, profile: StepProfile, limits: StepLimits, tiles: bool, speeds: Speeds
) -> _Option:
    """Returns how much to offload. More than has to be leaves more room for saved tensors."""
    sizes, least = profile.offloadable, _least_lacking(memory, profile, limits, tiles)
    work = Work(profile.layers, profile.saved, profile.least_saved, profile.passes, profile.trains)

    def option(lacking: float) -> _Option:
        placement, freed = place(sizes, lacking)
        layout = _layout(memory.available, profile, limits, tiles, placement, freed)
        seconds = step_seconds(work, layout, speeds)
        seconds *= 1 + _LEAST_GAIN * freed / max(1, memory.usable)
        return _Option(seconds + _LEAST_SECONDS * (lacking > least), tiles, lacking)

    most = min(sizes.most_freed, least + memory.usable) if profile.trains else least
    more = (most - memory.usable * count / _AMOUNTS for count in range(_AMOUNTS))
    return min(map(option, (least, *(lacking for lacking in more if lacking > least))))


def _least_lacking(
    memory: MemoryEstimate, profile: StepProfile, limits: StepLimits, tiles: bool
) -> float:
    """Returns the bytes that have to leave the device, or that cost next to nothing."""
    sizes, free, least = profile.offloadable, memory.available, profile.least_room
    to_ram = _to_ram(sizes, limits)
    outside = sizes.lacking_outside_the_layers
    # Half of what a head needs is for its optimizer's step, and no layer's own weight is so large.
    head = max(0, profile.largest_weight - max(sizes.gradients, default=0))
    in_layers = least - _WEIGHT_COPIES * min(head, profile.largest_weight / 2)
    lacking = max(0, profile.need(tiles) - free, in_layers - free, outside(least - free))
    if tiles:  # whose needs are only a guess, and whose layers are long enough to hide any weights
        lacking = max(lacking + _TILE_ROOM * memory.usable * bool(lacking), to_ram)
    if lacking or limits.least_offloaded:
        left = free - profile.optimizer_operands - profile.idle_in_use
        lacking = max(lacking, in_layers - left, outside(least - left))
    if profile.trains:  # a saved tensor would cross the link twice
        for_saving = _SAFETY * (profile.saved + profile.layer_peak) - free
        lacking = max(lacking, min(for_saving, sizes.idle, limits.ram_bytes))
        lacking = max(lacking, min(outside(profile.least_loss - free), to_ram))
    return lacking


def _to_ram(sizes: OffloadableBytes, limits: StepLimits) -> float:
    """Returns the most that can be offloaded to RAM with nothing to wait for in a long layer."""
    frozen = sizes.idle + sizes.gain("frozen")
    most = frozen if sizes.has_only_adapters else sizes.most_freed - sizes.gain("outside")
    return min(most, limits.ram_bytes)


def _layout(
    free: int,
    profile: StepProfile,
    limits: StepLimits,
    tiles: bool,
    placement: Placement,
    freed: int,
) -> Layout:
    available = free + freed
    room = max(0, available - (profile.need(tiles) if tiles else profile.layer_peak))
    sure = max(0, available - max(profile.need(tiles), profile.least_room, profile.least_loss))
    away = leaving(profile.offloadable, placement)
    saved = min(profile.saved, max(0, profile.least_saved - sure * (not tiles)) + profile.spilled)
    away = away._replace(saved=saved * profile.trains)
    in_ram = away.within(limits.ram_bytes)
    outside = profile.offloadable.gain("outside") * placement.outside
    return Layout(tiles, away, away.less(in_ram), room, limits.ram_bytes - sum(in_ram), outside)


def early_gradients(plan: StepPlan, profile: StepProfile, ram: float) -> float:
    """Returns the share of new gradients that reach ``ram`` before saved tensors begin to leave it.

    Backward starts on what the device has kept, and frees a tensor's RAM only when it has used it.
    """
    kept = max(0, plan.available - profile.layer_peak)
    return min(1, kept / max(1, kept + ram) + _LAYERS_UNDER_WAY / profile.layers)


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
    frozen, trained, gradients, state, _, outside, idle_outside = plan.placement
    terms = [f"{term} {size_text(getattr(memory, term))}" for term in memory._fields[:-1]]
    terms[0] += f" (set by {memory.set_by})"
    on_disk = [f"{kind} {size_text(n)}" for kind, n in plan.on_disk._asdict().items() if n]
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
        f"{'with the rest of the forward-only models, ' * idle_outside}"
        f"{'with what is outside the layers, ' * outside}"
        f"which makes {size_text(plan.available)} available\n"
        f"  on the disk: {', '.join(on_disk) or 'nothing'}"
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
