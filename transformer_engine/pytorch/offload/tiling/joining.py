"""Lets one call read the lazy tensors of several scopes, such as a student's and a teacher's.

Note [Joined scopes]
What is recorded holds no scope, so a tile can run both models' heads. One scope *owns* the result:
its stream runs the tiles, and its model makes room for them and reports whether they are exact.
"""

import copy
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from ..._torch.transforms import unobserved
from .graph import Form, Input, Op, RowValue, ops_behind
from .materializing import LazyState, state_of
from .scope import Scope
from .sources import Source


def owner_among(scopes: Sequence[Scope | None], lazy: Sequence[Tensor]) -> Scope | None:
    """Returns the scope that records a call on tensors of these, or None if it has to run."""
    distinct = [scope for scope in dict.fromkeys(scopes) if scope is not None]
    if None in scopes or len(distinct) < 2:
        return None if None in scopes else next(iter(distinct), None)
    if any(scope.host.is_in_a_layer for scope in distinct):
        return None
    if len({scope.host.device.where for scope in distinct}) > 1:
        return None
    still_open = [scope for scope in distinct if scope.is_open]
    trained = [state.scope for state in map(state_of, lazy) if state.value.requires_grad]
    return None if len(still_open) > 1 else (*still_open, *trained, *distinct)[0]


def better_built(owner: Scope, lazy: Sequence[Tensor]) -> list[Tensor]:
    """Returns other scopes' small constants, such as a top-k, so backward need not run a head."""
    others = [(tensor, state) for tensor in lazy if (state := state_of(tensor)).scope is not owner]
    return [t for t, state in others if not t.requires_grad and t.nbytes <= state.input_bytes]


def join(owner: Scope, lazy: Sequence[Tensor], ops: Sequence[Op]) -> None:
    """Tells the other scopes of ``lazy`` that ``owner`` has recorded ``ops`` on their values."""
    for state in map(state_of, lazy):
        if state.scope is not owner:
            state.scope.ops += ops
            if state.value.requires_grad:
                owner.router.join(state.scope.router)
            for source in state.sources.values() if state.scope.stream is not owner.stream else ():
                source.lend_to(owner.stream)


def leader_among(lazy: Sequence[Tensor], written: Tensor | None) -> Tensor | None:
    """Returns the tensor whose rows the others must have, unless those of all are alike."""
    rows = [state_of(tensor).value.op.rows for tensor in lazy]
    if (
        all(each.is_like(rows[0]) for each in rows[1:])
        or state_of(lazy[0]).scope.host.is_in_a_layer
    ):
        return None
    first = [tensor for tensor in lazy if tensor is written]
    return (*first, *(tensor for tensor in lazy if tensor.requires_grad), *lazy)[0]


@unobserved
def renumbered(lazy: Tensor, leader: Tensor) -> LazyState | None:
    """Returns the state of a copy of a constant, whose rows fall in the tiles as the leader's do.

    They differ if a teacher had a longer prompt. So its rows are chosen from its sources instead.
    """
    state, rows = state_of(lazy), state_of(leader).value.op.rows
    own = state.value.op.rows
    if lazy.requires_grad or lazy.shape[:-1] != leader.shape[:-1] or own.is_like(rows):
        return None
    values: dict[tuple[int, int], RowValue] = {}
    sources: dict[Input, Source] = {}

    def moved(op: Op, inp: Input) -> Input:
        if inp.value is not None:
            return Input(values[inp.value.key], True, False)
        new, source = copy.copy(inp), state.sources[inp]
        if inp.by_rows and own.chosen is not None:
            among = op.rows.chosen
            places = own.chosen if among is None else torch.searchsorted(among, own.chosen)
            matrix = source.values(state.scope.host, False).detach().reshape(-1, inp.width)
            source = state.scope.source_for(matrix[places.to(matrix.device)], True)
            new.shape = source.tensor.shape
        new.requires_grad, sources[new] = False, source
        return new

    for op in ops_behind([state.value]):
        inputs = [moved(op, inp) for inp in op.inputs]
        if op.form is Form.SELECTION:
            values[op.serial, 0] = cast(RowValue, inputs[0].value)
            continue
        new = Op(op.function, inputs, rows, op.form)
        new.name, new.settings, new.leading = op.name, op.settings, lazy.shape[:-1]
        for place, (width, dtype) in enumerate(op.results):
            like = torch.empty(0, width, dtype=dtype, device=op.device)
            values[op.serial, place] = new.add_result(like)
    return LazyState(state.scope, values[state.value.key], sources)
