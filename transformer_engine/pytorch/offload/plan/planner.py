"""Chooses, for each saved tensor, whether to keep, offload or recompute it. A pure function.

The ways to replay more of a layer are ranked on one ladder, by bytes freed per second. A plan takes
the lowest rungs and offloads its oldest remaining tensors, so the search is over one
number: how many rungs.

Within a budget, that search is exact, and its candidates do not depend on the budget. No candidate
is slower with more memory, so neither is the plan. Checkpointing every layer is one of them.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from operator import itemgetter
from typing import Any

from . import cost_model, replay_sets, windows
from .cost_model import Choice
from .records import Action, ActivationLimit, Bandwidth, LayerPlan, LayerRecord, Plan
from .replay_sets import Upgrade

_PROBES_PER_ROUND = 6
_SLIGHT_SHARES = 0, 1 / 256, 1 / 32, 1 / 8  # of its layer, up to which a tensor may count as slight
_SHORT_LAYER_SECONDS = 0.02  # forward and backward: a few times what a layer costs the host
_CAP_RESOLUTION = 1 / 2048  # of all the saved bytes


def fastest_within(layers: Sequence[LayerRecord], link: Bandwidth, limit: ActivationLimit) -> Plan:
    """Returns the fastest plan within ``limit``, or within ``least_bytes`` if that is more."""
    limit = ActivationLimit(max(limit.cap, least_bytes(layers)), limit.between)
    ladder = _Ladder(layers, link)
    best = ladder.at(0)
    if sum(layer.saved_bytes for layer in layers) <= min(limit):
        return best.plan(limit)
    least = best.extra_seconds(limit)
    # The last layer is whole at the cap whatever it drops afterwards. Only the loss gains by it.
    for droppers in range(len(layers) - 1, len(layers) + (limit.between < limit.cap)):
        ladder.rank(droppers)
        for level, bound in sorted(enumerate(ladder.lower_bounds(limit)), key=itemgetter(1)):
            if bound >= least:
                break
            mix = ladder.at(level)
            if (seconds := mix.extra_seconds(limit, least)) < least:
                best, least = mix, seconds
        mix = ladder.checkpointed(droppers)
        if (seconds := mix.extra_seconds(limit, least)) < least:
            best, least = mix, seconds
    return best.with_fewer_copies(limit).plan(limit)


def smallest_within(layers: Sequence[LayerRecord], link: Bandwidth, max_slowdown: float) -> Plan:
    """Returns the plan with the lowest peak that adds at most this share to the layers' time."""
    ladder = _Ladder(layers, link)
    ladder.rank(len(layers) - 1)
    allowed = max_slowdown * sum(layer.forward_seconds + layer.backward_seconds for layer in layers)
    resolution = max(1, int(sum(layer.saved_bytes for layer in layers) * _CAP_RESOLUTION))
    caps = {0: cost_model.peak_bytes(ladder.at(0).forward, offloads=False)}

    def peak_and_time(level: int) -> tuple[float, float]:
        mix, to_beat = ladder.at(level), min(caps.values())
        if mix.extra_seconds(ActivationLimit(to_beat)) > allowed:
            return math.inf, math.inf
        caps[level] = mix.least_cap(allowed, to_beat, resolution)
        return caps[level], mix.extra_seconds(ActivationLimit(caps[level]))

    affordable = bisect_right(list(accumulate(move.seconds for _, move in ladder.rungs)), allowed)
    level = _best_level(affordable, peak_and_time)
    return ladder.at(level).plan(ActivationLimit(caps[level]))


def least_bytes(layers: Sequence[LayerRecord]) -> int:
    """Returns the lowest cap that is planned for: one whole layer, above what cannot move.

    That includes the sources, too small to offload, that checkpointing every layer would hold.
    """
    small: dict[int, int] = {}  # by the id of the record, which equal layers share
    least = fixed = 0
    for layer in layers:
        if (key := id(layer)) not in small:
            read = {name for replay in replay_sets.checkpointed(layer) for name in replay.sources}
            small[key] = sum(t.nbytes for t in layer.tensors if t.name in read and not t.can_leave)
        least = max(least, fixed + small[key] + layer.saved_bytes)
        fixed += layer.fixed_bytes + small[key]
    return least


def _best_level(highest: int, score: Callable[[int], Any]) -> int:
    """Returns the level with the lowest ``score``, which roughly falls and then rises."""
    scores: dict[int, Any] = {}
    low, high = 0, highest
    while True:
        stride = max(1, math.ceil((high - low) / _PROBES_PER_ROUND))
        for level in (*range(high, low, -stride), low):
            if level not in scores:
                scores[level] = score(level)
        best = min(scores, key=lambda level: (scores[level], level))
        if stride == 1:
            return best
        low, high = max(0, best - stride + 1), min(highest, best + stride - 1)


class _Mix:
    """A choice of replays for every layer."""

    def __init__(
        self, layers: Sequence[LayerRecord], choices: list[Choice], link: Bandwidth
    ) -> None:
        self._layers, self._choices, self._link = layers, choices, link
        self.forward = [choice.forward for choice in choices]
        self._backward = cost_model.backward_loads(choices)
        self._replay_seconds = sum(choice.replay_seconds for choice in choices)

    def extra_seconds(self, limit: ActivationLimit, give_up_at: float = math.inf) -> float:
        """Returns the time that the mix adds. Past ``give_up_at``, that may be too low."""
        link, loss = self._link, cost_model.loss_loads(limit)
        extra = self._replay_seconds
        extra += cost_model.stall_seconds(self.forward + loss, limit.cap, link.offload)
        if extra > give_up_at:
            return extra
        backward = self._backward + loss
        if link.seconds_per_byte or link.host_bytes < math.inf:
            offloaded = cost_model.bytes_to_offload(backward, limit.cap, self.forward)
            extra += cost_model.offload_seconds(offloaded, link)
        return extra + cost_model.stall_seconds(backward, limit.cap, link.prefetch)

    def least_cap(self, allowed_seconds: float, known_to_fit: int, resolution: int) -> int:
        def fits(cap: int) -> bool:
            return self.extra_seconds(ActivationLimit(cap), allowed_seconds) <= allowed_seconds

        low, high = cost_model.peak_bytes(self.forward, offloads=True), known_to_fit
        if fits(low):
            return low
        if not fits(high - resolution):  # the usual case, once the search is close
            return high
        while high - low > resolution:
            middle = (low + high) // 2
            low, high = (low, middle) if fits(middle) else (middle, high)
        return high

    def with_fewer_copies(self, limit: ActivationLimit) -> "_Mix":
        """Returns this mix with its slight tensors kept, as far as half the bandwidth allows.

        A copy costs the host the same whatever its size, and in short layers the device may be
        waiting for the host. Long ones would gain nothing, and lose their margin for surprises.
        """
        link, layers = self._link, self._layers
        if link.seconds_per_byte or link.host_bytes < math.inf:  # then every byte counts
            return self
        if limit.between < math.inf:  # slight tensors would fragment the device's own limit
            return self
        seconds = sum(layer.forward_seconds + layer.backward_seconds for layer in layers)
        if seconds > _SHORT_LAYER_SECONDS * len(layers):
            return self
        slow = link._replace(offload=link.offload / 2, prefetch=link.prefetch / 2)
        known: dict[tuple[int, float], Choice] = {}

        def choice_for(index: int, share: float) -> Choice:
            layer, choice = layers[index], self._choices[index]
            if (key := (id(choice), share)) not in known:
                most = share * layer.saved_bytes
                slight = {t.name for t in choice.held if t.saved and t.nbytes <= most}
                tensors = tuple(
                    replace(t, can_leave=False) if t.name in slight else t for t in layer.tensors
                )
                layer = replace(layer, tensors=tensors)
                known[key] = cost_model.choose(layer, choice.replays, slow)
            return known[key]

        def at(level: int) -> _Mix:
            """Returns a mix. Each level takes one more layer to its next share, last first."""
            shares = [_SLIGHT_SHARES[(level + i) // len(layers)] for i in range(len(layers))]
            return _Mix(layers, [choice_for(i, share) for i, share in enumerate(shares)], slow)

        def is_too_high(level: int) -> bool:
            return at(level).extra_seconds(limit) > self._replay_seconds

        if self.extra_seconds(limit) > self._replay_seconds or is_too_high(0):
            return self
        levels = range(1, (len(_SLIGHT_SHARES) - 1) * len(layers) + 1)
        return at(bisect_left(levels, True, key=is_too_high))

    def plan(self, limit: ActivationLimit) -> Plan:
        loss = cost_model.loss_loads(limit)
        to_offload = cost_model.bytes_to_offload(self._backward + loss, limit.cap, self.forward)
        offloaded = 0
        plans = []
        hidden = self._link.offload * sum(load.seconds for load in self.forward)
        bursts = windows.bursts(self._layers, self._link.offload, to_offload / max(1.0, hidden))
        for layer, choice, burst in zip(self._layers, self._choices, bursts):
            otherwise = Action.OFFLOAD if offloaded < to_offload else Action.KEEP
            actions = {t.name: Action.KEEP if t.saved else otherwise for t in layer.tensors}
            for replay in choice.replays:
                actions.update(dict.fromkeys(replay.products, Action.RECOMPUTE))
            for tensor in choice.held:
                leaves = offloaded < to_offload
                actions[tensor.name] = Action.OFFLOAD if leaves else Action.KEEP
                offloaded += tensor.nbytes if leaves else 0
            sources = {replay.name: replay.sources for replay in choice.replays}
            observed = [replay for replay in choice.replays if replay.operator]
            operators = frozenset(replay.operator for replay in observed)
            parts = frozenset(replay.part for replay in observed)
            plans.append(LayerPlan(actions, sources, operators, parts, otherwise, burst))
        peak = min(limit.cap, cost_model.peak_bytes(self._backward, offloads=False))
        return Plan(tuple(plans), peak, self.extra_seconds(limit), offloaded)


class _Ladder:
    """Ranks the layers' upgrades by seconds per byte freed, and makes the mix at each level.

    A profile gives equal layers one record, so what is found for a layer is cached by its id.
    """

    def __init__(self, layers: Sequence[LayerRecord], link: Bandwidth) -> None:
        self.rungs: list[tuple[int, Upgrade]] = []  # each with the index of its layer
        self._layers, self._link = layers, link
        self._upgrades: dict[int, list[Upgrade]] = {}
        self._choices: dict[tuple[int, int | None], Choice] = {}

    def rank(self, droppers: int) -> None:
        """Makes the rungs from the upgrades of the first ``droppers`` layers."""
        for layer in self._layers[:droppers]:
            if id(layer) not in self._upgrades:
                self._upgrades[id(layer)] = replay_sets.upgrades(layer)
        ranked = sorted(
            (move.seconds_per_byte, rank, spread, index, move)
            for index, spread in enumerate(map(bit_reversed, range(droppers)))
            for rank, move in enumerate(self._upgrades[id(self._layers[index])])
        )
        self.rungs = [item[-2:] for item in ranked]

    def lower_bounds(self, limit: ActivationLimit) -> list[float]:
        """Returns each level's least time: its replays, and offloads that forward cannot hide."""
        layers, link = self._layers, self._link
        forward = sum(map(windows.open_seconds, layers))
        at_peak = at_rest = sum(layer.saved_bytes for layer in layers)
        seconds = 0.0
        # What cannot leave may be too much for the loss. It is still not offloaded.
        staying = sum(t.nbytes for layer in layers for t in layer.tensors if not t.can_leave)
        between = max(limit.between, staying + sum(layer.fixed_bytes for layer in layers))
        bounds = []
        for index, move in ((0, Upgrade(0.0, 0.0, 0, frozenset(), frozenset())), *self.rungs):
            seconds += move.seconds
            at_rest -= move.freed
            at_peak -= move.freed if index < len(layers) - 1 else 0
            offloaded = max(0, at_peak - limit.cap, at_rest - between)
            waiting = max(0.0, offloaded / link.offload - forward)
            bounds.append(seconds + waiting + cost_model.offload_seconds(offloaded, link))
        return bounds

    def at(self, level: int) -> _Mix:
        counts = [0] * len(self._layers)
        for index, _ in self.rungs[:level]:
            counts[index] += 1
        return _Mix(self._layers, list(map(self._choice, self._layers, counts)), self._link)

    def checkpointed(self, droppers: int) -> _Mix:
        counts = [None if index < droppers else 0 for index in range(len(self._layers))]
        return _Mix(self._layers, list(map(self._choice, self._layers, counts)), self._link)

    def _choice(self, layer: LayerRecord, count: int | None) -> Choice:
        """Returns ``layer`` with its first ``count`` upgrades, or checkpointed if that is None."""
        if (key := (id(layer), count)) not in self._choices:
            names: set[str] = set()
            for upgrade in self._upgrades[id(layer)][:count] if count else ():
                names = names - upgrade.removed | upgrade.added
            replays = [replay for replay in layer.replays if replay.name in names]
            replays = replay_sets.checkpointed(layer) if count is None else replays
            self._choices[key] = cost_model.choose(layer, replays, self._link)
        return self._choices[key]


def bit_reversed(index: int) -> int:
    """Returns a key that orders layers so that any first few are spread evenly.

    Replays in early layers alone would starve the link, and in late ones alone move the peak.
    """
    return int(f"{index:020b}"[::-1], 2)
