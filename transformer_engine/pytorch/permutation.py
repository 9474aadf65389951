"""Sorts tokens by expert, and brings the experts' results back to their tokens.

Rows come out grouped by expert, and within each expert in the tokens' order. A ``row_id_map`` is
opaque: pass it on to :func:`moe_unpermute`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from . import cpu_offload, kernels
from ._torch.compiler import never_compiled
from .compute import places
from .module.row_moves import Permute, PermuteProbabilities, Unpermute
from .module.splits import check_total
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
_rows_by_map = WeakIdKeyDictionary()  # only to catch a map that meets the wrong rows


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
        num_out_tokens: The number of rows to return. Copies beyond it are dropped, and rows
            beyond the copies are zeros. -1 counts a mask's copies, which makes the host wait, and
            takes all ``tokens * topk`` of an index.
        max_token_num: A speed hint.
        map_type: ``"mask"`` or ``"index"``.

    Returns:
        The sorted rows, and the ``row_id_map``.
    """
    check_choice("map_type", map_type, _MAP_TYPES)
    x = _matrix(inp)
    row_id_map, rows = _places(x, routing_map, num_out_tokens, map_type)
    slots = kernels.inverse_of(row_id_map, rows)
    return Permute.apply(x, row_id_map, slots, "moe_permute"), row_id_map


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
    row_id_map, rows = _places(x, routing_map, num_out_tokens, "mask")
    probs = _probabilities("probs", probs, row_id_map.shape, x)
    return *_with_probabilities(x, probs, row_id_map, rows, "moe_permute"), row_id_map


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
    mask = _routing(x, routing_map).bool()
    if align_size < 1 or tokens_per_expert.shape != mask.shape[1:]:
        raise ValueError(
            f"Give an align_size of 1 or more, and a count for each of the {mask.size(1)} experts: "
            f"got {align_size}, and tokens_per_expert of {list(tokens_per_expert.shape)}."
        )
    padding = -tokens_per_expert % align_size
    padded = tokens_per_expert + padding
    rows = int(padded.sum())
    pad_offsets = upload(padding.cumsum(0) - padding, x)
    row_id_map = places.of_mask(mask, rows, pad_offsets)
    _rows_by_map[row_id_map] = rows
    probs = _probabilities("probs", probs, mask.shape, x)
    results = _with_probabilities(x, probs, row_id_map, rows, "moe_permute")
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
        pad_offsets: Not needed, since the ``row_id_map`` allows for the padding.

    Returns:
        ``[tokens, features]``.
    """
    check_choice("map_type", map_type, _MAP_TYPES)
    if probs is not None and merging_probs is not None:
        raise ValueError("probs is the older name of merging_probs. Give only one of them.")
    x, weights = _matrix(inp), merging_probs if probs is None else probs
    if row_id_map.dim() != 2 or row_id_map.dtype != torch.int32 or row_id_map.device != x.device:
        raise ValueError(
            f"row_id_map must be what moe_permute returned, on {x.device}: got {row_id_map.dtype} "
            f"of {list(row_id_map.shape)} on {row_id_map.device}."
        )
    if (rows := _rows_by_map.get(row_id_map, len(x))) != len(x):
        raise ValueError(
            f"This row_id_map came with {rows} rows, but the input has {len(x)}. Take out any "
            "padding that was added since, or pass the map of the matching call."
        )
    if restore_shape is not None and restore_shape[0] != len(row_id_map):
        raise ValueError(
            f"restore_shape is {list(restore_shape)}, but this row_id_map is for "
            f"{len(row_id_map)} tokens. Pass the shape of the input to moe_permute."
        )
    if weights is not None:
        weights = _probabilities("merging_probs", weights, row_id_map.shape, x)
    return Unpermute.apply(x, row_id_map.contiguous(), weights, "moe_unpermute")


@never_compiled
def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Cuts ``[rows, features]`` into consecutive chunks, and joins them in another order.

    Args:
        inp: The rows.
        split_sizes: The chunks' sizes, which add up to the rows.
        sorted_index: The number of each chunk, once, in the new order. The values of these two
            are checked only if they are on the host.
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
    x: Tensor, probs: Tensor, row_id_map: Tensor, rows: int, scope: str
) -> tuple[Tensor, Tensor]:
    rest = row_id_map, kernels.inverse_of(row_id_map, rows), scope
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
    return upload(cpu_offload.materialized(routing_map), x)


def _places(
    x: Tensor, routing_map: Tensor, num_out_tokens: int | Tensor | None, map_type: str
) -> tuple[Tensor, int]:
    """Returns the ``row_id_map``, and the number of rows."""
    routing = _routing(x, routing_map)
    rows = -1 if num_out_tokens is None else int(num_out_tokens)
    if map_type == "mask":
        if routing.is_cpu and routing.dtype != torch.bool and (routing != routing.bool()).any():
            raise ValueError("A mask holds 0 and 1. For experts' numbers, pass map_type='index'.")
        rows = int(routing.count_nonzero()) if rows < 0 else rows
        row_id_map = places.of_mask(routing.bool(), rows)
    elif routing.dtype == torch.bool:
        raise ValueError("map_type='index' takes experts' numbers. For a mask, pass 'mask'.")
    else:
        rows = routing.numel() if rows <= 0 else rows
        row_id_map = places.of_indices(routing, rows)
    _rows_by_map[row_id_map] = rows
    return row_id_map, rows


def _chunk_places(x: Tensor, sizes: Tensor, order: Tensor) -> Tensor:
    if sizes.dim() != 1 or sizes.shape != order.shape or not len(sizes):
        raise ValueError(
            f"split_sizes and sorted_index must both be [chunks]: got {list(sizes.shape)} and "
            f"{list(order.shape)}."
        )
    if sizes.is_cpu:
        check_total(sizes.tolist(), len(x), "split_sizes")
    if order.is_cpu and sorted(order.tolist()) != list(range(len(order))):
        raise ValueError(f"sorted_index must name each chunk once: got {order.tolist()}.")
    return places.of_chunks(upload(sizes, x), upload(order, x), len(x))
