"""The sets of a layer's replays that are worth choosing between, from the cheapest to the smallest.

A replay frees its saved products, and needs each source to be saved, held for it, or replayed in
turn. Put a price in seconds on each byte that stays, and the best set is a minimum cut. The sets
that are best at some price are the corners of the curve of time against memory.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .records import LayerRecord, ReplayRecord, TensorRecord

_TICKS_PER_SECOND = 10**9  # whole numbers keep the cuts exact
_RUN, _SKIP = -1, -2  # the two sides of a cut


class Upgrade(NamedTuple):
    """A move from one corner of a group of replays to its next."""

    seconds_per_byte: float
    seconds: float
    freed: int
    added: frozenset[str]
    removed: frozenset[str]


class _Corner(NamedTuple):
    replays: frozenset[str]
    ticks: int
    freed: int


def upgrades(layer: LayerRecord) -> list[Upgrade]:
    """Returns every move to a set of replays that frees more, the cheapest per byte first."""
    found = [upgrade for group in _groups(layer) for upgrade in group.upgrades()]
    return sorted(found, key=lambda upgrade: upgrade.seconds_per_byte)


def leanest(layer: LayerRecord) -> list[ReplayRecord]:
    """Returns the replays that leave the fewest bytes, whatever they cost."""
    names = {name for group in _groups(layer) for name in group.leanest().replays}
    return [replay for replay in layer.replays if replay.name in names]


def checkpointed(layer: LayerRecord) -> list[ReplayRecord]:
    """Returns the replays that a checkpoint of the layer would run: all that its inputs allow."""
    at_hand = {"", *(tensor.name for tensor in layer.tensors if tensor.saved or tensor.can_be_held)}
    possible = []
    for replay in layer.replays:
        if at_hand.issuperset(replay.sources):
            at_hand.update(replay.products)
            possible.append(replay)
    wanted = {tensor.name for tensor in layer.tensors if tensor.saved}
    useful = []
    for replay in reversed(possible):
        if not wanted.isdisjoint(replay.products):
            wanted.update(replay.sources)
            useful.append(replay)
    return useful[::-1]


def _groups(layer: LayerRecord) -> Iterator["_Group"]:
    """Yields independent groups. Replays affect each other only through unsaved tensors."""
    tensors = {tensor.name: tensor for tensor in layer.tensors}
    groups = [[place] for place in range(len(layer.replays))]  # each replay's, which they share
    first_user: dict[str, int] = {}
    for place, replay in enumerate(layer.replays):
        for name in (*replay.sources, *replay.products):
            if name and not tensors[name].saved:
                joined, own = groups[first_user.setdefault(name, place)], groups[place]
                for member in own if own is not joined else ():
                    joined.append(member)
                    groups[member] = joined
    for group in {id(group): group for group in groups}.values():
        yield _Group([layer.replays[place] for place in group], tensors)


class _Group:
    def __init__(self, replays: list[ReplayRecord], tensors: Mapping[str, TensorRecord]) -> None:
        self._names = [replay.name for replay in replays]
        self._ticks = [1 + round(replay.seconds * _TICKS_PER_SECOND) for replay in replays]
        self._frees = [
            sum(tensors[name].nbytes for name in replay.products if tensors[name].saved)
            for replay in replays
        ]
        makers = {name: place for place, replay in enumerate(replays) for name in replay.products}
        readers = defaultdict(set)
        for place, replay in enumerate(replays):
            for name in replay.sources:
                if name and not tensors[name].saved:
                    readers[name].add(place)
        too_much = 1 + sum(self._frees)
        self._unsaved = []  # who reads each, who makes it, and the bytes that holding it costs
        for name, places in readers.items():
            nbytes = tensors[name].nbytes if tensors[name].can_be_held else too_much
            self._unsaved.append((places, makers.get(name, _SKIP), nbytes))

    def leanest(self) -> _Corner:
        return self._best(ticks=1 + sum(self._ticks), per_bytes=1)

    def upgrades(self) -> Iterator[Upgrade]:
        if not any(self._frees):
            return
        done = _Corner(frozenset(), 0, 0)
        ahead = [self.leanest()]
        while ahead and ahead[-1].freed > done.freed:
            ticks, freed = ahead[-1].ticks - done.ticks, ahead[-1].freed - done.freed
            if len(self._names) > 1:
                between = self._best(ticks, freed)
                if (between.freed - done.freed) * ticks > (between.ticks - done.ticks) * freed:
                    ahead.append(between)
                    continue
            before, done = done.replays, ahead.pop()
            seconds = ticks / _TICKS_PER_SECOND
            yield Upgrade(
                seconds / freed, seconds, freed, done.replays - before, before - done.replays
            )

    def _best(self, ticks: int, per_bytes: int) -> _Corner:
        """Returns the set with the least cost, if ``per_bytes`` bytes are worth ``ticks``."""
        edges: defaultdict[int, dict[int, int]] = defaultdict(dict)
        for place, (cost, frees) in enumerate(zip(self._ticks, self._frees)):
            gain = frees * ticks - cost * per_bytes
            if gain > 0:
                edges[_RUN][place] = gain
            else:
                edges[place][_SKIP] = -gain
        unlimited = 1 + sum(edges[_RUN].values())
        for node, (readers, maker, nbytes) in enumerate(self._unsaved, len(self._names)):
            edges[node][maker] = nbytes * ticks
            for reader in readers:
                edges[reader][node] = unlimited
        chosen = frozenset(node for node in _cut(edges) if 0 <= node < len(self._names))
        held = sum(
            nbytes
            for readers, maker, nbytes in self._unsaved
            if maker not in chosen and not chosen.isdisjoint(readers)
        )
        freed = sum(self._frees[place] for place in chosen) - held
        names = frozenset(self._names[place] for place in chosen)
        return _Corner(names, sum(self._ticks[place] for place in chosen), freed)


def _cut(capacity: defaultdict[int, dict[int, int]]) -> Mapping[int, int]:
    """Returns the nodes on ``_RUN``'s side of a minimum cut, by pushing all the flow it can."""
    while True:
        came_from = {_RUN: _RUN}
        frontier = deque([_RUN])
        while frontier and _SKIP not in came_from:
            node = frontier.popleft()
            for following, left in capacity[node].items():
                if left and following not in came_from:
                    came_from[following] = node
                    frontier.append(following)
        if _SKIP not in came_from:
            return came_from
        path = [(came_from[_SKIP], _SKIP)]
        while path[-1][0] != _RUN:
            path.append((came_from[path[-1][0]], path[-1][0]))
        flow = min(capacity[start][end] for start, end in path)
        for start, end in path:
            capacity[start][end] -= flow
            capacity[end][start] = capacity[end].get(start, 0) + flow
