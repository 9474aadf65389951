"""Plans how a training step fits: what is offloaded, to where, and what runs in tiles.

Forward-only models make way before any saved tensor leaves. Then come all the layouts in which a
layer has room, whole or in tiles, with more or less of the state offloaded. The one with the
shortest step is taken. The loss runs in tiles unless it fits beside all that the layers save, since
nothing else frees as much for so little. ``planner`` then plans the saved tensors.

Whether the layers run in tiles goes by sizes and never by a clock, so two runs round alike.
"""

import math
from typing import NamedTuple

from .placement import Placement, leaving, place
from .step_records import (
    FORWARD_SHARE,
    SAFETY,
    TILED_COPIES,
    MemoryEstimate,
    StepLimits,
    StepPlan,
    StepProfile,
)
from .step_text import size_text
from .step_time import Speeds, StepLayout, step_time

_AMOUNTS = 32  # of offloaded state, that are compared
_LEAST_GAIN = 0.01  # of a step, for offloading a device's worth more than has to be
_LEAST_SECONDS = 0.02  # likewise, for offloading any more at all
_TILE_ROOM = 1 / 8  # of the usable memory. With less, tiles are short and their sums many.
_LAYERS_UNDER_WAY = 2  # in backward: the one that runs, and the one that is being prefetched
_SPARE_LAYERS = 2.1  # whose room a first pass has for surprises, and the loss for its tiles


class _Option(NamedTuple):
    seconds: float  # with the price of what is offloaded
    in_tiles: bool
    lacking: float


def plan_step(memory: MemoryEstimate, profile: StepProfile, limits: StepLimits) -> StepPlan:
    sizes, free = profile.offloadable, memory.available
    whole, tiled = SAFETY * profile.layer_peak, TILED_COPIES * profile.input_bytes
    least = profile.least_room
    everything = SAFETY * (profile.saved + max(profile.layer_peak, profile.loss, least))
    keeps = everything <= free and not limits.least_offloaded
    reason = f"the whole step needs {size_text(everything)}, which "
    reason += "fits" if keeps else "does not fit, so the saved tensors get a plan of their own"
    seconds, tiles, lacking = 0.0, False, 0.0
    if limits.may_offload_state and not keeps:
        (seconds, tiles, lacking), reason = _choose(memory, profile, limits)
    placement, freed = place(sizes, max(lacking, limits.least_offloaded))
    layout = step_layout(free, profile, limits, tiles, placement, freed)
    freed -= min(freed, profile.idle_in_use) if placement.idle_outside or not profile.trains else 0
    # An optimizer's step that is not in slices works in twice as much.
    spare = free + freed - max(tiled if tiles else whole, 2 * least)
    if placement.kept_state == math.inf and free + freed >= least:
        spare = max(spare, 0)
    # The loss's tiles must not grow with the placement, since their memory has been measured.
    tile_budget = min(free + freed, math.inf if tiles else max(free, _SPARE_LAYERS * whole))
    room = free + freed, int(tile_budget), spare
    return StepPlan(reason, keeps, tiles, placement, lacking, *room, *layout[1:3], seconds)


def _choose(
    memory: MemoryEstimate, profile: StepProfile, limits: StepLimits
) -> tuple[_Option, str]:
    """Returns the fastest option in which a layer fits, or else the one that needs least."""
    sizes, need = profile.offloadable, profile.need(in_tiles=False)
    most = memory.available + sizes.most_freed
    guess = Speeds.guess(profile.flops, not sizes.has_only_adapters)
    reason = f"a whole layer needs {size_text(need)} (layer_peak x {SAFETY})"
    if need > most:
        tiles = limits.may_tile
        reason += f", but only {size_text(most)} is available once all else is offloaded"
        reason += ", so the layers run in tiles" * tiles
    elif limits.may_tile and need > memory.available:
        untimed = profile._replace(spilled=0)
        whole, tiled = (_fastest(memory, untimed, limits, each, guess) for each in (False, True))
        tiles = tiled.seconds < (1 - _LEAST_GAIN) * whole.seconds  # whose bits need no trial
        reason += f", and a step is estimated at {whole.seconds:.1f} s whole"
        reason += f" and {tiled.seconds:.1f} s in tiles"
    else:
        tiles = False
        reason += f", and up to {size_text(most)} can be made available"
    if profile.speeds is not None:
        return _fastest(memory, profile, limits, tiles, profile.speeds), reason
    lacking = _least_lacking(memory, profile, limits, tiles)
    if profile.trains and not (tiles or sizes.has_only_adapters):
        # Nothing has been measured, and a little more state in RAM is a cheap guard.
        extra = min(_SPARE_LAYERS * need, max(0, need - memory.available - sizes.idle))
        in_ram = min(sizes.hidden, limits.ram_bytes - profile.least_saved)
        lacking = max(lacking, min(need + extra - memory.available, in_ram))
    return _Option(0, tiles, lacking), reason


def _fastest(
    memory: MemoryEstimate, profile: StepProfile, limits: StepLimits, tiles: bool, speeds: Speeds
) -> _Option:
    """Returns how much to offload. More than has to be leaves more room for saved tensors.

    No frozen weight goes to the disk for that, since the drive may be far slower than is assumed.
    """
    sizes, least = profile.offloadable, _least_lacking(memory, profile, limits, tiles)
    most = min(sizes.most_freed, least + memory.usable) if profile.trains else least
    more = (most - memory.usable * count / _AMOUNTS for count in range(_AMOUNTS))
    options, most_read = [], math.inf
    for lacking in (least, *(each for each in more if each > least)):
        placement, freed = place(sizes, lacking)
        layout = step_layout(memory.available, profile, limits, tiles, placement, freed)
        most_read = layout.on_disk.frozen if lacking == least else most_read
        if layout.on_disk.frozen <= most_read:
            price = 1 + _LEAST_GAIN * freed / max(1, memory.usable)
            seconds = price * sum(step_time(profile.work, layout, speeds))
            options.append(_Option(seconds + _LEAST_SECONDS * (lacking > least), tiles, lacking))
    return min(options)


def _least_lacking(
    memory: MemoryEstimate, profile: StepProfile, limits: StepLimits, tiles: bool
) -> float:
    """Returns the bytes that have to leave the device, or that cost next to nothing."""
    sizes, free = profile.offloadable, memory.available

    def for_weights(left: float) -> float:
        outside = sizes.lacking_outside_the_layers(profile.least_room - left)
        return max(profile.least_room_in_layers - left, outside)

    lacking = max(0, profile.need(tiles) - free, for_weights(free))
    if tiles:  # whose needs are only a guess, and whose layers are long enough to hide any weights
        to_ram = min(sizes.hidden, limits.ram_bytes - profile.least_saved)
        lacking = max(lacking + _TILE_ROOM * memory.usable * bool(lacking), to_ram)
    if lacking or limits.least_offloaded:
        lacking = max(lacking, for_weights(free - profile.optimizer_operands - profile.idle_in_use))
    if profile.trains:  # a saved tensor would cross the link twice
        for_saving = SAFETY * (profile.saved + profile.layer_peak) - free
        for_the_loss = sizes.lacking_outside_the_layers(profile.least_loss - free)
        wanted = max(min(for_saving, sizes.idle), min(for_the_loss, sizes.hidden))
        lacking = max(lacking, min(wanted, limits.ram_bytes))
    return lacking


def step_layout(
    free: int,
    profile: StepProfile,
    limits: StepLimits,
    tiles: bool,
    placement: Placement,
    freed: int,
) -> StepLayout:
    """Returns where the bytes lie under a placement that adds ``freed`` to the ``free`` ones."""
    available = free + freed
    room = max(0, available - (profile.need(tiles) if tiles else profile.layer_peak))
    sure = max(0, available - max(profile.need(tiles), profile.least_room, profile.least_loss))
    away = leaving(profile.offloadable, placement)
    saved = min(profile.saved, max(0, profile.least_saved - sure * (not tiles)) + profile.spilled)
    away = away._replace(saved=saved * profile.trains)
    in_ram = away.within(limits.ram_bytes)
    outside = profile.offloadable.gain("outside") * placement.outside
    return StepLayout(tiles, away, away.less(in_ram), room, limits.ram_bytes - sum(in_ram), outside)


def early_gradients(plan: StepPlan, profile: StepProfile, ram: float) -> float:
    """Returns the share of new gradients that reach ``ram`` before saved tensors begin to leave it.

    Backward starts on what the device has kept, and frees a tensor's RAM only when it has used it.
    """
    kept = max(0, plan.available - profile.layer_peak)
    return min(1, kept / max(1, kept + ram) + _LAYERS_UNDER_WAY / profile.layers)


def forward_need(plan: StepPlan, profile: StepProfile) -> float:
    """Returns the room that a pass with no graph wants, which saved tensors have to give it."""
    layer = TILED_COPIES * profile.input_bytes if plan.tiles_layers else profile.layer_peak
    return FORWARD_SHARE * layer + profile.cache_room


def room_to_lend(profile: StepProfile, free: int) -> float:
    """Returns how much of ``free`` a pass with no graph can leave to weights.

    Whatever calls the model may take a loss over the logits, or begin a new cache.
    """
    working = SAFETY * max(profile.layer_peak, profile.loss)
    return free - working - max(profile.cache_room, profile.cache_growth)


def tiles_the_loss(plan: StepPlan, profile: StepProfile, loss: float, saved: float) -> bool:
    """Returns whether a loss of ``loss`` bytes runs in tiles, after layers that saved ``saved``."""
    # The layers' own working memory is free by then.
    is_slight = 2 * loss < min(profile.layer_peak, plan.tile_budget)
    is_tight = loss + saved > plan.tile_budget and not (is_slight or plan.keeps_everything)
    return is_tight or plan.tiles_layers or profile.layer_peak == math.inf
