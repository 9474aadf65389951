"""Implements Ulysses attention, in which the ranks trade the sequence for heads.

Each rank swaps its shard of all heads for the whole sequence of a few. It attends to those as a
single process would, so every option works, and swaps the results back. Its heads go in two
*stages*, so that one travels while the other is computed, in backward too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import cpu_offload
from ...common_types import ProcessGroup
from ...distributed import collectives
from ...module.function import fused_backward, fused_forward
from ..scores import AttentionSettings, Terms
from . import chunks

_STAGES = 2


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    terms: Terms,
    *,
    group: ProcessGroup,
    edges: tuple[Tensor | None, Tensor | None],
    attend_whole: Callable[..., Tensor],
    settings: AttentionSettings,
) -> Tensor:
    """Takes and returns shards, ``[batch, length, heads, size]`` or ``[tokens, heads, size]``.

    ``edges`` are the queries' and the keys', if they are packed.
    """
    q, k, v = (x.movedim(-3, 0) for x in (q, k, v))
    shares = _Shares.best(q.size(-2), k.size(-2), group.size())
    rows = _Order.of(group, q, edges[0])
    is_same = len(q) == len(k) and edges[0] is edges[1]
    columns = rows if is_same else _Order.of(group, k, edges[1])
    inputs = [
        _Input(shares.of_queries(q), rows),
        *(_Input(shares.of_keys(x), columns) for x in (k, v)),
        *(_term_input(term, q, shares, rows) for term in terms),
    ]
    stages = len(inputs[0].parts)
    for stage in range(stages):
        for each in inputs:
            each.start(stage)
    trips = []
    for stage in range(stages):
        own = [each.take(stage) for each in inputs]
        heads = own[0].shape[-3:-1]
        tensors = [x.flatten(-3, -2).movedim(0, -3) for x in own[:3]]
        parts = [x if x is None else x.flatten(-3, -2).movedim(0, 2) for x in own[3:]]
        out = attend_whole(*tensors, Terms(*parts), settings=settings)
        trips.append(_Trip(rows, to_whole=False).start(out.movedim(-3, 0).unflatten(-2, heads)))
        del own, tensors, parts, out
    return shares.joined([trip() for trip in trips]).movedim(0, -3)


class _Shares(NamedTuple):
    """Says how heads are dealt out to the ranks.

    A *unit* is one key head, or a copy of one, with its query heads. Dealt tensors are ``[tokens,
    ..., ranks, units, heads in a unit, size]``.
    """

    heads: int
    ranks: int
    copies: int  # of each key head
    width: int  # the query heads in a unit
    units: int  # for each rank. If they do not come out even, the last ones are zeros.

    @classmethod
    def best(cls, heads: int, groups: int, ranks: int) -> "_Shares":
        """Returns the deal with the fewest query heads per rank, and then the fewest copies."""
        per_group = heads // groups
        options = [
            cls(heads, ranks, copies, per_group // copies, -(-groups * copies // ranks))
            for copies in range(1, per_group + 1)
            if per_group % copies == 0
        ]
        return min(options, key=lambda each: each.units * each.width)

    def of_queries(self, x: Tensor) -> list[Tensor]:
        """Deals ``[tokens, ..., heads, size]``, in one part for each stage."""
        return self._dealt(x.unflatten(-2, (-1, self.width)))

    def of_keys(self, x: Tensor) -> list[Tensor]:
        """Deals keys as ``of_queries`` does.

        If a rank has one unit, there is one part for both stages.
        """
        copied = x.unsqueeze(-2).expand(*x.shape[:-1], self.copies, -1).flatten(-3, -2)
        return self._dealt(copied.unsqueeze(-2))

    def joined(self, parts: list[Tensor]) -> Tensor:
        """Undoes ``of_queries``."""
        x = torch.cat(parts, self._staged).flatten(-4, -2)
        return x if x.size(-2) == self.heads else x[..., : self.heads, :]

    @property
    def _staged(self) -> int:
        """Returns the dimension that is cut into stages.

        That is the units, or the heads of a rank's only unit.
        """
        return -3 if self.units > 1 else -2

    def _dealt(self, x: Tensor) -> list[Tensor]:
        if missing := self.ranks * self.units - x.size(-3):
            x = F.pad(x, (0, 0, 0, 0, 0, missing))
        return list(x.unflatten(-3, (self.ranks, self.units)).chunk(_STAGES, self._staged))


class _Order(NamedTuple):
    """Turns the ranks' shards, end to end, into the whole sequence, and back."""

    group: ProcessGroup
    places: Tensor  # of each token in the whole
    tokens: Tensor  # at each place

    @classmethod
    def of(cls, group: ProcessGroup, shard: Tensor, edges: Tensor | None) -> "_Order":
        places = chunks.places(len(shard), group.size(), edges, shard.device)
        return cls(group, places.int(), places.argsort().int())


class _Trip:
    """Carries one tensor between a dealt shard and a rank's heads, and its gradient back.

    Autograd has a node for each end, so backward overlaps as forward does. Only an empty tensor
    joins the two, and the trip owns what is on its way.
    """

    def __init__(self, order: _Order, to_whole: bool) -> None:
        self._order = order
        self._to_whole = to_whole
        self._pending: collectives.Pending | None = None

    def start(self, x: Tensor) -> Callable[[], Tensor]:
        """Sends a tensor off. Returns a function that waits, and gives what has come."""
        link = _Depart.apply(cpu_offload.materialized(x), self)
        return lambda: _Arrive.apply(link, self)

    def send(self, x: Tensor, is_gradient: bool) -> Tensor:
        """Starts the transfer, and returns the empty tensor that joins the two nodes."""
        group, places, _ = self._order
        if self._to_whole != is_gradient:
            by_rank = x.movedim(-4, 0)
        else:
            by_rank = x.index_select(0, places).unflatten(0, (group.size(), -1))
        self._pending = collectives.all_to_all(by_rank, group)
        return x.new_empty(0)

    def receive(self, is_gradient: bool) -> Tensor:
        assert self._pending is not None
        by_rank = self._pending.wait()
        self._pending = None
        if self._to_whole != is_gradient:
            return by_rank.flatten(0, 1).index_select(0, self._order.tokens)
        return by_rank.movedim(0, -4)


class _Depart(torch.autograd.Function):
    @fused_forward
    def forward(ctx: Any, x: Tensor, trip: _Trip) -> Tensor:
        ctx.trip = trip
        return trip.send(x, is_gradient=False)

    @fused_backward
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.trip.receive(is_gradient=True), None


class _Arrive(torch.autograd.Function):
    @fused_forward
    def forward(ctx: Any, _: Tensor, trip: _Trip) -> Tensor:
        ctx.trip = trip
        return trip.receive(is_gradient=False)

    @fused_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.trip.send(grad, is_gradient=True), None


class _Input:
    """Holds one argument of attention, in a part for each stage or in one for all.

    With an order the parts are dealt shards, which have to travel. Without, they are this rank's.
    """

    def __init__(self, parts: list[Any], order: _Order | None = None) -> None:
        self.parts = parts
        self._order = order

    def start(self, stage: int) -> None:
        if self._order is not None and stage < len(self.parts):
            self.parts[stage] = _Trip(self._order, to_whole=True).start(self.parts[stage])

    def take(self, stage: int) -> Any:
        if self._order is not None and stage < len(self.parts):
            self.parts[stage] = self.parts[stage]()
        return self.parts[min(stage, len(self.parts) - 1)]


def _term_input(term: Tensor | None, q: Tensor, shares: _Shares, rows: _Order) -> _Input:
    """Returns this rank's heads of a term.

    If the term has only this rank's rows, it travels as queries do.
    """
    if term is None:
        return _Input([None])
    x = term.movedim(2, 0)  # [queries, batch, heads, keys]
    if x.size(-2) > 1:
        parts = shares.of_queries(x)
    else:
        parts = [x[:, :, :, None, None].expand(-1, -1, shares.ranks, -1, -1, -1)]
    if q.dim() == 4 and len(x) == len(q):
        return _Input(parts, rows)
    return _Input([part.select(-4, rows.group.rank()) for part in parts])
