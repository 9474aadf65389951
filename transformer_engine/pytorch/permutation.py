"""Sorts tokens by expert, and brings the experts' results back to their tokens.

Rows come out grouped by expert, and within each expert in the tokens' order. A ``row_id_map`` is
opaque: pass it, or a copy of it, on to :func:`moe_unpermute`. Values on the host raise
``ValueError`` if they are wrong. Those on the device are checked there, so the host need not wait.

Note [Row id maps]
A ``row_id_map`` is int32 ``[layouts, tokens + 1, choices]``. A *layout* is a matrix of places (see
Note [Places]), and one more row that holds how many rows were sorted into. The first layout has no
padding between experts. If the rows came with padding, a second layout allows for it.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from . import cpu_offload, kernels
from ._torch.compiler import never_compiled
from .compute import places
from .host_reads import require
from .module.row_moves import Permute, PermuteProbabilities, Unpermute
from .module.splits import check_total, check_without_waiting
from .options import check_choice
from .tensor import QuantizedTensor
from .uploads import upload

__all__ = [
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
]

_MAP_TYPES = "mask", "index"
_FOR_INDICES = "For experts' numbers, pass map_type='index'."
# A failed check on the device ends the process's use of it, so the host checks the maps it knows.
_rows_by_map = WeakIdKeyDictionary()


@never_compiled
def moe_permute(
    inp: Tensor,
    routing_map: Tensor,
    num_out_tokens: int | Tensor | None = -1,
    max_token_num: int = -1,
    map_type: str = "mask",
) -> tuple[Tensor, Tensor]:
    """Copies each token to the experts that it is routed to.

    Args:
        inp: The tokens, ``[tokens, features]``.
        routing_map: ``[tokens, experts]``, true where a token goes to an expert. With
            ``map_type="index"``, ``[tokens, topk]`` of experts' numbers, negative for none.
        num_out_tokens: The number of rows to return. Rows beyond the copies are zeros. A mask
            needs a row for each copy, but an index drops those that have none. -1 counts a mask's
            copies, which makes the host wait, and takes all ``tokens * topk`` of an index.
        max_token_num: A speed hint.
        map_type: ``"mask"`` or ``"index"``.

    Returns:
        The sorted rows, and the ``row_id_map``.
    """
    check_choice("map_type", map_type, _MAP_TYPES)
    x = _matrix(inp)
    row_id_map, rows = _row_id_map(x, routing_map, num_out_tokens, map_type)
    moves = row_id_map[0, :-1]
    return Permute.apply(x, moves, kernels.inverse_of(moves, rows), "moe_permute"), row_id_map


@never_compiled
def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int | Tensor | None = -1
) -> tuple[Tensor, Tensor, Tensor]:
    """Does what :func:`moe_permute` does with a mask, and sorts ``probs`` too.

    ``probs`` is ``[tokens, experts]``.

    Returns:
        The sorted rows, each one's probability, and the ``row_id_map``.
    """
    x = _matrix(inp)
    row_id_map, rows = _row_id_map(x, routing_map, num_out_tokens, "mask")
    probs = _probabilities("probs", probs, routing_map.shape, x)
    return *_with_probabilities(x, probs, row_id_map[0, :-1], rows, "moe_permute"), row_id_map


@never_compiled
def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Tensor, align_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Does what :func:`moe_permute_with_probs` does, and pads each expert's rows with zeros.

    Args:
        inp: The tokens.
        probs: Their probabilities.
        routing_map: The mask.
        tokens_per_expert: The sums of the mask's columns. The host waits if they are on the device.
        align_size: What each expert's count becomes a multiple of.

    Returns:
        The padded rows, their probabilities, the ``row_id_map``, the padding that comes before
        each expert, and the padded counts.
    """
    x = _matrix(inp)
    mask = _mask(_routing(x, routing_map))
    if align_size < 1 or tokens_per_expert.shape != mask.shape[1:]:
        raise ValueError(
            f"Give an align_size of 1 or more, and a count for each of the {mask.size(1)} experts: "
            f"got {align_size}, and tokens_per_expert of {list(tokens_per_expert.shape)}."
        )
    require(
        (upload(tokens_per_expert, mask) == mask.sum(0)).all(),
        "tokens_per_expert must be routing_map.sum(0), each expert's count before any padding.",
    )
    counts = tokens_per_expert.long()
    padding = -counts % align_size
    padded = counts + padding
    copies, rows = torch.stack([counts, padded]).sum(1).tolist()
    pad_offsets = upload(padding.cumsum(0) - padding, x)
    close = places.of_mask(upload(mask, x))
    row_id_map = _joined((close, copies), (places.shifted(close, pad_offsets), rows))
    probs = _probabilities("probs", probs, mask.shape, x)
    results = _with_probabilities(x, probs, row_id_map[1, :-1], rows, "moe_permute")
    return *results, row_id_map, pad_offsets, padded


@never_compiled
def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """Sums each token's rows, in float32 at least. A token with no rows gets zeros.

    Args:
        inp: The experts' results, ``[rows, features]``, in the order that they were sorted into.
        row_id_map: What came with that order.
        merging_probs: Weights for the sum, shaped like the routing map.
        restore_shape: The shape of the tokens before they were sorted. It is only checked.
        map_type: Either kind. The ``row_id_map`` serves both alike.
        probs: The older name of ``merging_probs``.
        pad_offsets: For a mask, how many rows of padding come before each expert's first row. The
            map of :func:`moe_permute_and_pad_with_probs` knows its own padding without them.

    Returns:
        ``[tokens, features]``.
    """
    check_choice("map_type", map_type, _MAP_TYPES)
    if probs is not None and merging_probs is not None:
        raise ValueError("probs is the older name of merging_probs. Give only one of them.")
    x, weights = _matrix(inp), merging_probs if probs is None else probs
    if row_id_map.dim() != 3 or row_id_map.dtype != torch.int32 or row_id_map.device != x.device:
        raise ValueError(
            f"row_id_map must be what moe_permute returned, on {x.device}: got {row_id_map.dtype} "
            f"of {list(row_id_map.shape)} on {row_id_map.device}."
        )
    if pad_offsets is None:
        moves = _places_among(row_id_map, len(x))
    else:
        moves = _padded_places(row_id_map[0, :-1], pad_offsets, len(x), map_type)
    if restore_shape is not None and restore_shape[0] != len(moves):
        raise ValueError(
            f"restore_shape is {list(restore_shape)}, but this row_id_map is for "
            f"{len(moves)} tokens. Pass the shape of the input to moe_permute."
        )
    if weights is not None:
        weights = _probabilities("merging_probs", weights, moves.shape, x)
    return Unpermute.apply(x, moves.contiguous(), weights, "moe_unpermute")


@never_compiled
def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Cuts ``[rows, features]`` into consecutive chunks, and joins them in another order.

    Args:
        inp: The rows.
        split_sizes: The chunks' sizes, which add up to the rows.
        sorted_index: The number of each chunk, once, in the new order.
    """
    x = _matrix(inp)
    moves = _chunk_places(x, split_sizes, sorted_index)
    return Permute.apply(x, moves, kernels.inverse_of(moves, len(x)), "moe_sort_chunks")


@never_compiled
def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    """Does what :func:`moe_sort_chunks_by_index` does, to the rows and ``probs``, ``[rows]``."""
    x = _matrix(inp)
    moves = _chunk_places(x, split_sizes, sorted_index)
    probs = _probabilities("probs", probs, x.shape[:1], x)
    return _with_probabilities(x, probs, moves, len(x), "moe_sort_chunks")


def _with_probabilities(
    x: Tensor, probs: Tensor, moves: Tensor, rows: int, scope: str
) -> tuple[Tensor, Tensor]:
    rest = moves, kernels.inverse_of(moves, rows), scope
    return Permute.apply(x, *rest), PermuteProbabilities.apply(probs, *rest)


def _matrix(inp: Tensor) -> Tensor:
    if inp.dim() != 2 or not inp.is_floating_point():
        raise ValueError(
            f"The input must be floating-point [rows, features]: got {inp.dtype} of "
            f"{list(inp.shape)}. Flatten its leading dimensions."
        )
    return cpu_offload.materialized(inp.dequantize() if isinstance(inp, QuantizedTensor) else inp)


def _probabilities(name: str, probs: Tensor, shape: torch.Size, x: Tensor) -> Tensor:
    if probs.shape != shape or probs.device != x.device:
        raise ValueError(
            f"{name} must be {list(shape)} on {x.device}: got {list(probs.shape)} on "
            f"{probs.device}."
        )
    return cpu_offload.materialized(probs)


def _routing(x: Tensor, routing_map: Tensor) -> Tensor:
    if routing_map.dim() != 2 or len(routing_map) != len(x) or routing_map.is_floating_point():
        raise ValueError(
            f"routing_map must be bool or integer, with a row for each of the {len(x)} tokens: got "
            f"{routing_map.dtype} of {list(routing_map.shape)}."
        )
    return cpu_offload.materialized(routing_map)


def _mask(routing: Tensor) -> Tensor:
    mask = routing.bool()
    if routing.dtype != torch.bool:
        require((routing == mask).all(), f"A mask holds 0 and 1. {_FOR_INDICES}")
    return mask


def _row_id_map(
    x: Tensor, routing_map: Tensor, num_out_tokens: int | Tensor | None, map_type: str
) -> tuple[Tensor, int]:
    """Returns the ``row_id_map``, and the number of rows."""
    routing = _routing(x, routing_map)
    rows = -1 if num_out_tokens is None else int(num_out_tokens)
    if map_type == "index":
        if routing.dtype == torch.bool:
            raise ValueError("map_type='index' takes experts' numbers. For a mask, pass 'mask'.")
        rows = routing.numel() if rows <= 0 else rows
        return _joined((places.of_indices(upload(routing, x), rows), rows)), rows
    mask = _mask(routing)
    if rows < 0:
        rows = int(mask.sum())
    elif rows < mask.numel():
        require(
            mask.sum() <= rows,
            f"routing_map makes more copies than num_out_tokens ({rows}). Pass its sum, or take "
            "the tokens that are to be dropped out of it.",
        )
    elif rows == mask.numel() and routing.dtype != torch.bool:  # the numbers of two experts
        require(mask.all(), f"routing_map has fewer ones than num_out_tokens. {_FOR_INDICES}")
    return _joined((places.of_mask(upload(mask, x)), rows)), rows


def _joined(*layouts: tuple[Tensor, int]) -> Tensor:
    """Returns the ``row_id_map`` of these places and counts of rows. See Note [Row id maps]."""
    each = [F.pad(moves, (0, 0, 0, 1)) for moves, _ in layouts]
    for layout, (_, rows) in zip(each, layouts):
        layout[-1].fill_(rows)
    row_id_map = torch.stack(each) if len(each) > 1 else each[0][None]
    _rows_by_map[row_id_map] = [rows for _, rows in layouts]
    return row_id_map


def _places_among(row_id_map: Tensor, rows: int) -> Tensor:
    """Returns the places of the layout that has this many rows."""
    fix = "If padding was added since, pass pad_offsets. Otherwise pass the matching call's map."
    if (known := _rows_by_map.get(row_id_map)) is not None:
        if rows not in known:
            raise ValueError(
                f"This row_id_map came with {known[-1]} rows, but the input has {rows}. {fix}"
            )
        return row_id_map[known.index(rows), :-1]
    layout = row_id_map[0].where(row_id_map[0, -1] == rows, row_id_map[-1])
    require((layout[-1] == rows).all(), f"This row_id_map did not come with {rows} rows. {fix}")
    return layout[:-1]


def _padded_places(close: Tensor, offsets: Tensor, rows: int, map_type: str) -> Tensor:
    if map_type != "mask" or offsets.shape != close.shape[1:] or offsets.is_floating_point():
        raise ValueError(
            f"pad_offsets goes with a mask, and holds an integer for each expert: got "
            f"{offsets.dtype} of {list(offsets.shape)}, for {map_type!r} of {close.size(1)}."
        )
    require(
        (offsets.diff(prepend=offsets.new_zeros(1)) >= 0).all(),
        "pad_offsets counts all the padding before each expert, so it never falls, nor is below 0.",
    )
    moves = places.shifted(close, upload(offsets, close))
    require(
        (moves < rows).all(),
        f"pad_offsets puts tokens beyond the input's {rows} rows. Pass the padded rows, or leave "
        "pad_offsets out.",
    )
    return moves


def _chunk_places(x: Tensor, sizes: Tensor, order: Tensor) -> Tensor:
    if sizes.dim() != 1 or sizes.shape != order.shape or not len(sizes):
        raise ValueError(
            f"split_sizes and sorted_index must both be [chunks]: got {list(sizes.shape)} and "
            f"{list(order.shape)}."
        )
    if sizes.is_cpu:  # where the message can say what the sum is
        check_total(sizes.tolist(), len(x), "split_sizes")
    check_without_waiting(sizes, len(x), "split_sizes")
    require(
        (order.sort().values == torch.arange(len(order), device=order.device)).all(),
        f"sorted_index must name each chunk once, from 0 to {len(order) - 1}.",
    )
    return places.of_chunks(upload(sizes, x), upload(order, x), len(x))
