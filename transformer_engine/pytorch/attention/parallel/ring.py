"""Implements ring attention, in which the ranks pass keys.

Each rank keeps its queries, and gets the other ranks' keys and values in turn. It attends to one
rank's while the next one's are on their way, and merges the results by the logs of their softmax's
denominators. Only its own shard is saved, so backward gets the keys again, and sends each rank the
gradients of its own. Keys go straight from their owner to each rank that sees them, so a window
sends only what it covers, and a gradient is not rounded at every rank of a ring.

In this file the tokens are the first dimension, and keys and values are joined in the last.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import cpu_offload
from ..._torch import autograd_state
from ...common_types import ProcessGroup
from ...distributed.collectives import Swap
from ...module.function import fused_backward, fused_forward
from .. import flash
from ..scores import AttentionSettings, Terms
from . import kernels, schedule
from .halves import Halves
from .schedule import RingHop, RingPiece

_RandomStates = Mapping[tuple[int, int], Sequence[Any]]  # by each piece's name


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    terms: Terms,
    *,
    group: ProcessGroup,
    rows: Halves,
    columns: Halves,
    settings: AttentionSettings,
) -> Tensor:
    """Takes and returns shards, ``[batch, length, heads, size]`` or ``[tokens, heads, size]``."""
    q, k, v = (cpu_offload.materialized(x.movedim(-3, 0)) for x in (q, k, v))
    own, hops = schedule.for_rank(settings.pattern, len(q), len(k), group.rank(), group.size())
    kernel = kernels.kernel_for(q, settings, rows, columns)
    call = _RingCall(group, own, hops, kernel, rows.order, columns.order)
    return _RingAttention.apply(q, k, v, terms.sinks, call).movedim(0, -3)


class _RingCall(NamedTuple):
    """Holds what forward and backward share, besides the saved tensors."""

    group: ProcessGroup
    own: list[RingPiece]
    hops: list[RingHop]
    kernel: kernels.Kernel
    rows: flash.Sequences
    columns: flash.Sequences

    def joined(self, k: Tensor, v: Tensor) -> Tensor:
        """Returns this rank's keys and values as they travel.

        That is a copy, which offloading cannot evict.
        """
        return self.columns.closed_up(torch.cat((k, v), -1)).contiguous()

    def fetch(self, hop: RingHop, kv: Tensor) -> Swap:
        """Starts to trade keys and values."""
        sent = None if hop.given is None else kv[hop.given]
        return Swap(self.group, sent, hop.target, _room_for(hop.wanted, kv), hop.source)

    def give_back(self, hop: RingHop, grad: Tensor | None, kv: Tensor) -> Swap:
        """Starts to trade the gradients of keys and values, in the opposite direction."""
        return Swap(self.group, grad, hop.source, _room_for(hop.given, kv), hop.target)

    def visits(
        self, kv: Tensor, own: list[RingPiece]
    ) -> Iterator[tuple[RingHop | None, list[RingPiece], Tensor | None]]:
        """Yields each hop with its pieces and keys, while the next hop's keys are on their way.

        First comes None for a hop, with the pieces ``own`` and this rank's keys.
        """
        visit: tuple[RingHop | None, list[RingPiece], Tensor | None] = None, own, kv
        for hop in self.hops:
            coming = self.fetch(hop, kv)
            yield visit
            visit = hop, hop.pieces, coming.wait()
        yield visit


def _room_for(span: slice | None, like: Tensor) -> Tensor | None:
    """Returns a buffer to receive the tokens of ``span``."""
    return None if span is None else like.new_empty(span.stop - span.start, *like.shape[1:])


def _sums_like(x: Tensor, size: int) -> Tensor:
    """Returns zeros in float32 at least, with the batch outermost in memory if it is in ``x``."""
    order = (1, 0, 2, 3) if x.dim() == 4 and x.stride(1) > x.stride(0) else range(x.dim())
    dtype = torch.promote_types(x.dtype, torch.float32)
    shape = *x.shape[:-1], size
    return torch.empty_permuted(shape, tuple(order), dtype=dtype, device=x.device).zero_()


def _inputs(piece: RingPiece, q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns views of a piece's queries, keys and values, or of their gradients."""
    keys = kv[piece.columns]
    return q[piece.rows], keys[..., : q.size(-1)], keys[..., q.size(-1) :]


class _Results:
    """Accumulates the attention on the keys so far.

    A sink counts as a key that came first, with no value.
    """

    def __init__(self, q: Tensor, size: int, sinks: Tensor | None) -> None:
        self.out = _sums_like(q, size)
        # With minus infinity, a query that has seen no key yet would get NaN.
        self._lowest = torch.finfo(self.out.dtype).min
        self.logs = self.out.new_full(q.shape[:-1], self._lowest)
        if sinks is not None:
            self.logs.copy_(sinks.flatten()).clamp_(min=self._lowest)

    def add(self, rows: slice, out: Tensor, logs: Tensor) -> None:
        """Merges in one piece. Each side is weighted by its share of the softmax's denominator."""
        before = self.logs[rows]
        logs = logs.nan_to_num(torch.nan, posinf=self._lowest)
        lead = (logs - before)[..., None]
        self.out[rows].mul_((-lead).sigmoid()).addcmul_(out, lead.sigmoid())
        before.copy_(torch.logaddexp(before, logs))


class _Gradients:
    """Accumulates one backward's gradients of this rank's queries, keys and values."""

    def __init__(
        self, call: _RingCall, by_query: Sequence[Tensor], kv: Tensor, random_states: _RandomStates
    ) -> None:
        self._call = call
        self._random_states = random_states
        self._grad, self._q, self._out, self._logs = map(call.rows.closed_up, by_query)
        self._kv = kv
        self.dq = _sums_like(self._q, self._q.size(-1))
        self.dkv = _sums_like(kv, kv.size(-1))

    def compute(self) -> None:
        """Fills ``dq`` and ``dkv``.

        Half of the pieces on this rank's keys run first, while the next keys are on their way. The
        rest run last, while the last gradients are.
        """
        call = self._call
        early = len(call.own) // 2
        returning: tuple[RingHop, Swap] | None = None
        for hop, pieces, kv in call.visits(self._kv, call.own[:early]):
            if hop is None:
                self._add(pieces, kv, self.dkv)
                continue
            dkv = None if kv is None else torch.zeros_like(kv)
            self._add(pieces, kv, dkv)
            self._take(returning)
            returning = hop, call.give_back(hop, dkv, self._kv)
        self._add(call.own[early:], self._kv, self.dkv)
        self._take(returning)

    def _add(self, pieces: list[RingPiece], kv: Tensor | None, dkv: Tensor | None) -> None:
        for piece in pieces:
            assert kv is not None and dkv is not None
            rows = piece.rows
            tensors = self._grad[rows], *_inputs(piece, self._q, kv), self._out[rows]
            state = self._random_states[piece.name]
            grads = self._call.kernel.backward(piece, tensors, self._logs[rows], state)
            for total in _inputs(piece, self.dq, dkv):
                total.add_(grads.pop(0))

    def _take(self, returning: tuple[RingHop, Swap] | None) -> None:
        """Waits for another rank's gradients of this one's keys and values, and adds them."""
        if returning is not None and (grad := returning[1].wait()) is not None:
            self.dkv[returning[0].given].add_(grad)


class _RingAttention(torch.autograd.Function):
    """Runs all of one call's kernels and transfers as a single node of autograd.

    Offloading sees none of its operators and is offered no replay, so it never repeats a transfer.
    """

    @fused_forward
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, call: _RingCall
    ) -> Tensor:
        queries = call.rows.closed_up(q)
        results = _Results(queries, v.size(-1), sinks)
        random_states: list[Tensor] = []
        ctx.call = call
        ctx.names = []  # of the pieces, in the order of their random states
        for _, pieces, kv in call.visits(call.joined(k, v), call.own):
            for piece in pieces:
                assert kv is not None
                out, logs, *state = call.kernel.forward(piece, *_inputs(piece, queries, kv))
                results.add(piece.rows, out, logs)
                del out, logs
                ctx.names.append(piece.name)
                random_states += state
        out = call.rows.restored(results.out.to(q.dtype))
        ctx.save_for_backward(q, k, v, sinks, out, call.rows.restored(results.logs), *random_states)
        return out

    @fused_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, logs, *states = autograd_state.take_saved_tensors(ctx)
        assert q is not None and k is not None and v is not None
        assert out is not None and logs is not None
        call, dtype, size = ctx.call, q.dtype, k.size(-1)
        dsinks = None
        if sinks is not None and ctx.needs_input_grad[3]:
            dsinks = flash.sinks_gradient(sinks, grad, out, logs)
        by_piece = {name: states[2 * i : 2 * i + 2] for i, name in enumerate(ctx.names)}
        sums = _Gradients(call, (grad, q, out, logs), call.joined(k, v), by_piece)
        del q, k, v, out, logs
        sums.compute()
        dq, dkv = sums.dq, sums.dkv
        del sums
        dk, dv = (call.columns.restored(x.to(dtype)) for x in (dkv[..., :size], dkv[..., size:]))
        return call.rows.restored(dq.to(dtype)), dk, dv, dsinks, None
