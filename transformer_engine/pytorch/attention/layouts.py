"""Works out which tokens of a call are real, from its masks, its bounds and its cache."""

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from .. import host_reads
from . import backend_selection, masks, packed_backend_selection
from .inference import InferenceParams, running_total
from .masks import Mask
from .packing import Given, Packing
from .padding import Padding, check_longest, either, past_lengths
from .pattern import Pattern


class Request(NamedTuple):
    """Holds all that one call says about who may see whom."""

    module: nn.Module
    pattern: Pattern
    mask: Mask
    queries: Given
    keys: Given  # with a cache, of the new keys or of all
    is_self_attention: bool
    cache: InferenceParams | None
    layer: Hashable  # its name in the cache


class Resolved(NamedTuple):
    """Describes a call whose real tokens are known."""

    keys: Any  # with those in the cache, as are the values
    values: Any
    attend: Callable[..., Tensor]  # takes queries, keys, values, terms and settings
    shape: tuple[int, ...]  # what a bias has to broadcast to
    excluded: Tensor | None
    is_padded: bool  # whether it is a dense batch that may have padding
    packings: tuple[Packing, Packing] | None  # of a packed batch's queries and keys


def resolve(request: Request, q: Tensor, k: Tensor, v: Tensor, has_bias: bool) -> Resolved:
    """Finds the real tokens of ``[batch, length, heads, size]``, or ``[tokens, heads, size]``."""
    if q.dim() == 4:
        k, v, padding, excluded = _resolve_batch(request, q, k, v)
        attend = functools.partial(backend_selection.attend_batch, padding=padding)
        shape = q.size(0), q.size(2), q.size(1), k.size(1)
        return Resolved(k, v, attend, shape, excluded, padding.exists, None)
    k, v, rows, columns, excluded = _resolve_packed(request, q, k, v)
    attend = functools.partial(packed_backend_selection.attend_packed, rows=rows, columns=columns)
    lengths = (rows.longest, columns.longest) if has_bias else (0, 0)
    shape = rows.count, q.size(1), *lengths
    return Resolved(k, v, attend, shape, excluded, False, (rows, columns))


def _resolve_batch(
    request: Request, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor, Padding, Tensor | None]:
    """Finds the real tokens of ``[batch, length, heads, size]``.

    Returns all the keys and values, the padding, and any other scores that are excluded.
    """
    module, pattern, mask, rows, columns, is_self_attention, cache, _ = request
    has_bounds = rows.bounds is not None or columns.bounds is not None
    if mask is None and cache is None and not has_bounds and pattern.mask_type != "arbitrary":
        if pattern.is_padded:
            raise masks.no_padding_given()
        if rows.longest is None and columns.longest is None:
            return k, v, Padding(), None
    batch, queries, heads, _ = q.shape
    new = k.size(1)
    keys = new if cache is None else cache._length_after(new)
    size = masks.Extent(batch, heads, queries, keys, new)
    is_alone = is_self_attention and cache is None
    marked, excluded = masks.for_batch(module, mask, pattern, size, q, is_alone)
    earlier = None  # a mask's padding of all the keys, if it covers more than the new ones
    if (
        marked.keys is not None
        and cache is not None
        and not _covers_new_keys(marked.keys, request, new)
    ):
        earlier = marked.keys
        marked = marked._replace(keys=_of_new_keys(earlier, cache, new))
    is_same_side = is_self_attention and queries == new
    if is_same_side and marked.queries is None:
        marked = marked._replace(queries=marked.keys)
    elif is_same_side and pattern.starts_at_first_key and not marked.is_shared:
        marked = marked._replace(counts_by_row=True)  # or a query could see later tokens
    padding = _by_lengths(request, q, k, is_same_side)
    padding = padding.joined(marked) if marked.exists else padding
    if cache is None:
        check_longest(rows, padding.queries, queries)
        check_longest(columns, padding.keys, new)
        return k, v, padding, excluded

    unused = None if cache._step is None else cache._step.past_the_counts(q, new)
    if unused is not None and queries != new:
        raise ValueError(
            f"After pre_step(), each new key needs its query: got {queries} queries and {new} keys."
        )
    query_padding = either(padding.queries, unused)
    check_longest(rows, query_padding, queries)
    check_longest(columns, either(padding.keys, unused), new)
    k, v, held = cache._extend(request.layer, k, v, padding.keys)
    return k, v, Padding(query_padding, either(held, earlier), False), excluded


def _covers_new_keys(padding: Tensor, request: Request, new: int) -> bool:
    """Returns whether a padding mask describes only the new keys.

    If those are as many as the longest sequence's, the mask is taken to be for all keys.
    """
    assert request.cache is not None
    is_first_step = (
        request.cache._step is None or request.cache._step.counts == request.cache._step.ends
    )
    return padding.size(1) == new and (is_first_step or new != request.cache._length_after(new))


def _of_new_keys(padding: Tensor, cache: InferenceParams, new: int) -> Tensor:
    starts = cache._starts(padding)
    if isinstance(starts, int):
        return padding[:, starts:]
    windows = F.pad(padding, (0, new)).unfold(1, new, 1)
    return windows.gather(1, starts.view(-1, 1, 1).expand(-1, 1, new))[:, 0]


def _by_lengths(request: Request, q: Tensor, k: Tensor, is_same_side: bool) -> Padding:
    """Returns the padding that ``cu_seqlens`` implies.

    In self-attention, the lengths of either side serve for both.
    """
    rows, columns = request.queries, request.keys
    totals = None if request.cache is None else request.cache._lengths_after(k)
    queries, keys = past_lengths(rows, q), past_lengths(columns, k, totals)
    if is_same_side and (queries is None or keys is None):
        queries = keys = either(queries, keys)
    elif q.size(1) == k.size(1):
        # It matters only to a pattern that flash attention has to take as bottom right.
        reader = request.module if request.pattern.starts_at_first_key else None
        keys = queries if rows.is_same_as(columns, reader) else keys
    return Padding(queries, keys)


def _resolve_packed(
    request: Request, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor, Packing, Packing, Tensor | None]:
    """Finds the real tokens of ``[tokens, heads, size]``.

    Returns all the keys and values, each side's sequences, and any scores that are excluded.
    """
    module, given = request.module, (request.queries, request.keys)
    if request.cache is not None:
        k, v, rows, columns = _through_packed_cache(request, request.cache, q, k, v)
    elif given[0].bounds is None or given[1].bounds is None:
        raise ValueError("qkv_format='thd' needs cu_seqlens_q and cu_seqlens_kv.")
    else:
        rows = Packing(given[0], q, module)
        is_same = len(q) == len(k) and given[0].repeats(given[1])
        columns = rows if is_same else Packing(given[1], k, module)
    if rows.count != columns.count:
        raise ValueError(
            f"cu_seqlens_q has {rows.count} sequences and cu_seqlens_kv has {columns.count}. "
            "Give each sequence its keys, even if it has none."
        )
    return (
        k,
        v,
        rows,
        columns,
        masks.for_packed(module, request.mask, request.pattern, rows, columns, q),
    )


def _through_packed_cache(
    request: Request, cache: InferenceParams, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor, Packing, Packing]:
    step = cache._packed_step()
    rows = _new_tokens(request.queries, request.module, cache, q)
    is_same = len(q) == len(k) and request.keys.repeats(request.queries)
    fresh = rows if is_same else _new_tokens(request.keys, request.module, cache, k)
    k, v = cache._extend_packed(request.layer, k, v, tuple(span.start for span in fresh.spans))
    held = Given("kv", step.bounds_on(k), None, None)
    return k, v, rows, Packing(held, k, request.module, _spans(step.ends))


def _new_tokens(given: Given, module: nn.Module, cache: InferenceParams, x: Tensor) -> Packing:
    """Returns where this step's new tokens lie in ``x``.

    ``pre_step`` has given their lengths, and any ``cu_seqlens`` has to agree.
    """
    step = cache._packed_step()
    message = (
        f"The latest pre_step() gave the sequences {step.counts} new tokens, which does not agree "
        f"with cu_seqlens_{given.side}, max_seqlen_{given.side} or the {len(x)} tokens given."
    )
    is_too_long = given.longest is not None and given.longest < max(step.counts, default=0)
    is_other_batch = given.bounds is not None and len(given.bounds) != len(step.counts) + 1
    if is_too_long or is_other_batch or sum(step.counts) > len(x):
        raise ValueError(message)
    if given.starts is not None:
        packing = Packing(given, x, module)
        if list(map(len, packing.spans)) != step.counts:
            raise ValueError(message)
        return packing
    if given.bounds is not None:
        agrees = (given.bounds == step.new_bounds_on(given.bounds)).all()
        if given.side == "kv":  # these may count the earlier keys too
            agrees |= (given.bounds == step.bounds_on(given.bounds)).all()
        host_reads.require(agrees, message)
    own = Given(given.side, step.new_bounds_on(x), None, given.longest)
    return Packing(own, x, module, _spans(step.counts))


def _spans(lengths: list[int]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise(running_total(lengths))))
