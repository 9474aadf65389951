"""Describes a call on shards as one on whole sequences, and picks how the ranks share its work.

The choice goes only by what is the same on every rank: options, dtypes, shapes and whole bounds.
"""

import functools

from torch import Tensor

from ... import host_reads
from ...common_types import ProcessGroup
from .. import backend_selection, flash, layouts
from ..layouts import Request, Resolved
from ..packing import Given
from ..scores import AttentionSettings, Terms
from . import chunks, kernels, ring, ulysses, whole_masks
from .groups import Groups
from .halves import Halves
from .schedule import has_window


def resolve(
    groups: Groups, request: Request, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None
) -> Resolved:
    """Does for shards what ``layouts.resolve`` does.

    The result's ``attend`` works on shards too.
    """
    if request.cache is not None:
        raise NotImplementedError(
            "A key-value cache holds whole sequences, so inference_params does not work under "
            "context parallelism. Decode after set_context_parallel_group(None, None, None)."
        )
    for name, x in (("query_layer", q), ("key_layer", k)):
        chunks.check_shard(name, x.size(-3), groups.size)
    if q.dim() == 4:
        request = whole_masks.for_whole(request, groups, q, k)
        request = request._replace(
            queries=_for_whole(request.queries, q), keys=_for_whole(request.keys, k)
        )
    else:
        _check_edges(request, q, k, groups.size)
    queries, keys, values = (_with_whole_shape(x, groups.size) for x in (q, k, v))
    whole = layouts.resolve(request, queries, keys, values, bias is not None)
    shape = whole.shape
    if q.dim() == 4 and bias is not None and bias.shape[-2:-1] == q.shape[1:2]:
        shape = *shape[:2], q.size(1), shape[3]  # it has only this rank's rows
    attend = functools.partial(_attend, groups, request, whole._replace(keys=None, values=None))
    return whole._replace(keys=k, values=v, attend=attend, shape=shape)


def _for_whole(given: Given, x: Tensor) -> Given:
    """Drops a dense batch's ``max_seqlen`` if it is the shard's length, as some callers give."""
    is_own = given.bounds is None and given.longest == x.size(1)
    return given._replace(longest=None) if is_own else given


def _check_edges(request: Request, q: Tensor, k: Tensor, ranks: int) -> None:
    is_same = len(q) == len(k) and request.queries.repeats(request.keys)
    for given, x in [(request.queries, q), (request.keys, k)][: 1 if is_same else 2]:
        if given.starts is not None:
            chunks.check_edges(f"cu_seqlens_{given.side}_padded", given.starts, len(x), ranks)
        elif given.bounds is not None:
            chunks.check_edges(f"cu_seqlens_{given.side}", given.bounds, len(x), ranks)


def _with_whole_shape(x: Tensor, ranks: int) -> Tensor:
    """Returns a stand-in with the whole tensor's shape, dtype and device, but only one element."""
    return x.new_empty(()).expand(*x.shape[:-3], x.size(-3) * ranks, *x.shape[-2:])


def _attend(
    groups: Groups,
    request: Request,
    whole: Resolved,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    terms: Terms,
    settings: AttentionSettings,
) -> Tensor:
    """Computes attention on shards.

    The inner ranks' method, if there are any, calls the outer's.
    """
    if q.numel() == 0 or k.numel() == 0:
        return backend_selection.zeros(q, k, v, terms)
    inner, outer = groups
    attend = whole.attend
    if outer is not None and _can_use_ring(request, whole, q, k, v, terms, settings):
        spread = 1 if inner is None else inner.size()
        rows, columns = _halves(whole, len(q) * spread, len(k) * spread, outer)
        attend = functools.partial(ring.attend, group=outer, rows=rows, columns=columns)
    elif outer is not None:
        edges = _edges(whole, 1)
        attend = functools.partial(ulysses.attend, group=outer, edges=edges, attend_whole=attend)
    if inner is not None:
        edges = _edges(whole, groups.size // inner.size())
        attend = functools.partial(ulysses.attend, group=inner, edges=edges, attend_whole=attend)
    return attend(q, k, v, terms, settings=settings)


def _can_use_ring(
    request: Request,
    whole: Resolved,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    terms: Terms,
    settings: AttentionSettings,
) -> bool:
    """Returns whether ``ring`` takes the call.

    A diagonal needs queries and keys that are cut alike.
    """
    pattern = settings.pattern
    if whole.is_padded or terms.change_scores or not kernels.exists_for(q, v, settings):
        return False
    if whole.shape[0] > flash.MOST_SEQUENCES or (pattern.is_banded and q.size(-3) != k.size(-3)):
        return False
    if whole.packings is None or not pattern.is_banded:
        return True
    return not has_window(pattern) and _are_cut_alike(request)


def _are_cut_alike(request: Request) -> bool:
    """Returns whether packed queries and keys have equal bounds.

    The host reads the bounds if they are two tensors.
    """
    rows, columns = request.queries, request.keys
    if not rows.is_same_as(columns, request.module):
        return False
    if rows.starts is None and columns.starts is None:
        return True
    first, second = (
        each.bounds if each.starts is None else each.starts for each in (rows, columns)
    )
    assert first is not None and second is not None
    return host_reads.are_equal(request.module, first, second)


def _halves(whole: Resolved, queries: int, keys: int, group: ProcessGroup) -> tuple[Halves, Halves]:
    """Returns the halves of the queries and of the keys, for shards of so many tokens."""
    if whole.packings is None:
        return Halves(), Halves()
    rows, columns = whole.packings
    place = group.rank(), group.size()
    first = Halves.of(rows, queries, *place)
    return first, first if columns is rows else Halves.of(columns, keys, *place)


def _edges(whole: Resolved, outer_ranks: int) -> tuple[Tensor | None, Tensor | None]:
    """Returns the edges of the packed queries and keys that one of ``outer_ranks`` ranks holds."""
    if whole.packings is None:
        return None, None
    rows, columns = whole.packings
    first = rows.edges // outer_ranks
    return first, first if columns is rows else columns.edges // outer_ranks
