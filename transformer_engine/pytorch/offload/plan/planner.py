"""Chooses, for each saved tensor, whether to keep, offload or recompute it. A pure function.

The ways to replay more of a layer are ranked on one ladder, by bytes freed per second. A plan takes
the lowest rungs and sends its oldest remaining tensors to the host, so the search is over one
number: how many rungs.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from . import cost_model, replay_sets
from .cost_model import Choice, Flow
from .records import Action, LayerPlan, LayerRecord, LinkSpeed, Plan

_PROBES_PER_ROUND = 6
_CAP_RESOLUTION = 1 / 2048  # of all the saved bytes


def fastest_within(layers: Sequence[LayerRecord], link: LinkSpeed, budget_bytes: int) -> Plan:
    """The fastest plan that fits, or that fits ``least_bytes`` if the budget is below that."""
    cap = max(budget_bytes, least_bytes(layers))
    mixes = [_fastest_on(_Ladder(layers, link), cap)]
    # A source that nobody saved adds to its layer's peak, for which a low cap has no room.
    most_held = max((layer.unsaved_bytes for layer in layers), default=0)
    if cap < least_bytes(layers) + most_held:
        mixes.append(_fastest_on(_Ladder(layers, link, holds_unsaved=False), cap))
    return min(mixes, key=lambda mix: mix.extra_seconds(cap)).plan(cap)


def _fastest_on(ladder: "_Ladder", cap: int) -> "_Mix":
    return ladder.at(_best_level(ladder.height, lambda level: ladder.at(level).extra_seconds(cap)))


def smallest_within(layers: Sequence[LayerRecord], link: LinkSpeed, max_slowdown: float) -> Plan:
    """The plan with the lowest peak that adds at most this share to the layers' time."""
    ladder = _Ladder(layers, link)
    allowed = max_slowdown * sum(layer.forward_seconds + layer.backward_seconds for layer in layers)
    resolution = max(1, int(sum(layer.saved_bytes for layer in layers) * _CAP_RESOLUTION))
    caps = {0: cost_model.unaided_peak(ladder.at(0).forward)}

    def peak_and_time(level: int) -> tuple[float, float]:
        mix, to_beat = ladder.at(level), min(caps.values())
        if mix.extra_seconds(to_beat) > allowed:
            return math.inf, math.inf
        caps[level] = mix.least_cap(allowed, to_beat, resolution)
        return caps[level], mix.extra_seconds(caps[level])

    level = _best_level(ladder.affordable(allowed), peak_and_time)
    return ladder.at(level).plan(caps[level])


def least_bytes(layers: Sequence[LayerRecord]) -> int:
    """The lowest budget that can be met: one whole layer, above what cannot move."""
    before = accumulate((layer.fixed_bytes for layer in layers), initial=0)
    return max((fixed + layer.saved_bytes for fixed, layer in zip(before, layers)), default=0)


def _best_level(highest: int, score: Callable[[int], Any]) -> int:
    """Narrows in on the lowest score, which falls and then rises with the level, give or take."""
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
        self, layers: Sequence[LayerRecord], choices: list[Choice], link: LinkSpeed
    ) -> None:
        self._layers, self._choices, self._link = layers, choices, link
        self.forward: list[Flow] = [choice.forward for choice in choices]
        self._backward = [choice.backward for choice in choices]
        self._unaided_peak = cost_model.unaided_peak(self.forward)
        self._replay_seconds = sum(choice.replay_seconds for choice in choices)

    def extra_seconds(self, cap: int, give_up_at: float = math.inf) -> float:
        extra = self._replay_seconds + self._link.seconds_per_byte * max(
            0, self._unaided_peak - cap
        )
        extra += cost_model.stall_seconds(self.forward, cap, self._link.send)
        if extra > give_up_at:
            return extra
        return extra + cost_model.stall_seconds(self._backward, cap, self._link.fetch)

    def least_cap(self, allowed_seconds: float, known_to_fit: int, resolution: int) -> int:
        def fits(cap: int) -> bool:
            return self.extra_seconds(cap, allowed_seconds) <= allowed_seconds

        low, high = cost_model.least_peak(self.forward), known_to_fit
        if fits(low):
            return low
        if not fits(high - resolution):  # the usual case, once the search is close
            return high
        while high - low > resolution:
            middle = (low + high) // 2
            low, high = (low, middle) if fits(middle) else (middle, high)
        return high

    def plan(self, cap: int) -> Plan:
        to_send = self._unaided_peak - cap
        plans = []
        for layer, choice in zip(self._layers, self._choices):
            actions = dict.fromkeys((tensor.name for tensor in layer.tensors), Action.KEEP)
            for replay in choice.replays:
                actions.update(dict.fromkeys(replay.products, Action.RECOMPUTE))
            for tensor in choice.held:
                if to_send > 0:
                    actions[tensor.name] = Action.OFFLOAD
                    to_send -= tensor.nbytes
            sources = {replay.name: replay.sources for replay in choice.replays}
            observed = [replay for replay in choice.replays if replay.operator]
            operators = frozenset(replay.operator for replay in observed)
            parts = frozenset(replay.part for replay in observed)
            plans.append(LayerPlan(actions, sources, operators, parts))
        return Plan(tuple(plans), min(cap, self._unaided_peak), self.extra_seconds(cap))


class _Rung(NamedTuple):
    seconds_per_byte: float
    rank: int  # in its layer
    spread: int
    layer: int
    seconds: float


class _Ladder:
    def __init__(
        self, layers: Sequence[LayerRecord], link: LinkSpeed, holds_unsaved: bool = True
    ) -> None:
        self._layers, self._link = layers, link
        kinds: dict[int, _Kind] = {}  # a profile gives equal layers one record
        for layer in layers:
            if id(layer) not in kinds:
                kinds[id(layer)] = _Kind(layer, link, holds_unsaved)
        self._kinds = [kinds[id(layer)] for layer in layers]
        # The last layer is whole at the peak whatever it drops afterwards.
        self._rungs = sorted(
            _Rung(upgrade.seconds_per_byte, rank, _bit_reversed(index), index, upgrade.seconds)
            for index, kind in enumerate(self._kinds[:-1])
            for rank, upgrade in enumerate(kind.upgrades)
        )
        self.height = len(self._rungs)

    def affordable(self, seconds: float) -> int:
        return bisect_right(list(accumulate(rung.seconds for rung in self._rungs)), seconds)

    def at(self, level: int) -> _Mix:
        counts = [0] * len(self._layers)
        for rung in self._rungs[:level]:
            counts[rung.layer] += 1
        choices = [kind.with_first(count) for kind, count in zip(self._kinds, counts)]
        return _Mix(self._layers, choices, self._link)


def _bit_reversed(index: int) -> int:
    """Orders layers so that any first few are spread evenly.

    Replays in early layers alone would starve the link, and in late ones alone move the peak.
    """
    return int(f"{index:020b}"[::-1], 2)


class _Kind:
    """What equal layers share."""

    def __init__(self, layer: LayerRecord, link: LinkSpeed, holds_unsaved: bool) -> None:
        self._layer, self._link = layer, link
        self._choices: dict[int, Choice] = {}
        self.upgrades = replay_sets.upgrades(layer, holds_unsaved)

    def with_first(self, count: int) -> Choice:
        if count not in self._choices:
            names: set[str] = set()
            for upgrade in self.upgrades[:count]:
                names = names - upgrade.removed | upgrade.added
            replays = [replay for replay in self._layer.replays if replay.name in names]
            self._choices[count] = cost_model.choose(self._layer, replays, self._link)
        return self._choices[count]
