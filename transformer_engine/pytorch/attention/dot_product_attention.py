"""Scaled dot-product attention, through PyTorch's fused kernels."""

import functools
import math
from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import distributed
from ..common_types import ProcessGroup, TrackerGetter
from ..distributed.rng import forked
from ..module.base import TransformerEngineBaseModule
from ..module.function import autocast_dtype
from ..module.saved import replayable
from ..options import check_choice, check_other_options, check_probability, divide
from ..torch_internals import never_compiled
from . import masks
from .inference import InferenceParams
from .masks import Bias, Mask, Padding, Pattern
from .packing import Packing

FORMATS = "sbhd", "bshd", "thd"


class DotProductAttention(TransformerEngineBaseModule):
    """``softmax(q @ k.T * scale + bias) @ v``, with the heads of the result flattened.

    Args:
        num_attention_heads: The query heads, over all ranks.
        kv_channels: The size of a head, or a pair for keys and values.
        num_gqa_groups: The key and value heads, if fewer.
        attention_dropout: The dropout on the probabilities.
        qkv_format: ``"sbhd"``, ``"bshd"``, or ``"thd"`` for sequences packed end to end.
        attn_mask_type: ``"causal"``, ``"causal_bottom_right"`` or ``"no_mask"``, which ignore
            ``attention_mask``; ``"padding"``, ``"padding_causal"`` or
            ``"padding_causal_bottom_right"``; or ``"arbitrary"``.
        window_size: ``(left, right)``: how many keys a query sees on each side, or -1 for all.
        bottom_right_diagonal: Whether a non-causal window or ALiBi aligns the last query with
            the last key (the default), or the first with the first.
        sequence_parallel: If so, dropout draws from the default generator, not the tracker.
        layer_number: Names this layer in a key-value cache.
        attention_type: ``"self"`` or ``"cross"``.
        softmax_scale: By default, one over the square root of the size of a head.
    """

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        *,
        bottom_right_diagonal: bool | None = None,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: TrackerGetter | None = None,
        tp_group: ProcessGroup | None = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        softmax_scale: float | None = None,
        name: str | None = None,
        **other: Any,
    ) -> None:
        super().__init__(
            name=name,
            tp_group=tp_group,
            tp_size=tp_size,
            sequence_parallel=sequence_parallel,
            get_rng_state_tracker=get_rng_state_tracker,
        )
        check_other_options(self, other)
        check_choice("qkv_format", qkv_format, FORMATS)
        check_choice("attention_type", attention_type, ("self", "cross"))
        check_probability("attention_dropout", attention_dropout)
        Pattern.parse(attn_mask_type, window_size, bottom_right_diagonal)
        self.num_attention_heads = num_attention_heads
        self.num_gqa_groups = num_gqa_groups or num_attention_heads
        divide("num_attention_heads", num_attention_heads, "num_gqa_groups", self.num_gqa_groups)
        divide("num_gqa_groups", self.num_gqa_groups, "tp_size", self.tp_size)
        self.kv_channels = (
            (kv_channels,) * 2 if isinstance(kv_channels, int) else tuple(kv_channels)
        )
        self.softmax_scale = (
            1 / math.sqrt(self.kv_channels[0]) if softmax_scale is None else softmax_scale
        )
        self.attention_dropout, self.qkv_format = attention_dropout, qkv_format
        self.attn_mask_type, self.window_size = attn_mask_type, window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.layer_number, self.attention_type = layer_number, attention_type

    @never_compiled
    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        attention_mask: Mask = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        *,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        inference_params: InferenceParams | None = None,
        **other: Any,
    ) -> Tensor:
        """Attends. An argument that the constructor has too overrides it for this call.

        Args:
            attention_mask: True excludes. For padding it is ``[b, 1, 1, s]``, or a pair of those
                for queries and keys. An arbitrary one broadcasts to ``[b, heads, sq, sk]``.
            cu_seqlens_q: The running total of the sequences' lengths, from 0. Packed batches need
                it, and padded ones may give it in place of a mask. ``cu_seqlens_kv`` is the keys'.
            cu_seqlens_q_padded: Where each packed sequence starts, if there are gaps.
            max_seqlen_q: The longest sequence. Without it, the host waits for the device.
            checkpoint_core_attention: Whether to run attention again in backward.
            core_attention_bias_type: ``"no_bias"``, ``"pre_scale_bias"``, ``"post_scale_bias"`` or
                ``"alibi"``.
            core_attention_bias: The bias, which broadcasts to ``[b, heads, sq, sk]``.
            alibi_slopes: ``[heads]`` or ``[b, heads]``, if not the usual ones.
            inference_params: A key-value cache to extend and attend to.
        """
        check_other_options(self, other)
        layout = qkv_format or self.qkv_format
        self._check_shapes(query_layer, key_layer, value_layer, layout)
        pattern = Pattern.parse(
            attn_mask_type or self.attn_mask_type,
            window_size or self.window_size,
            self.bottom_right_diagonal if bottom_right_diagonal is None else bottom_right_diagonal,
        )
        bias = Bias(core_attention_bias_type, core_attention_bias, alibi_slopes)
        dtype = autocast_dtype(query_layer)
        q, k, v = (x.to(dtype or x.dtype) for x in (query_layer, key_layer, value_layer))
        attend = self._attend
        if checkpoint_core_attention and torch.is_grad_enabled():
            tracker = self.get_rng_state_tracker
            attend = functools.partial(
                distributed.checkpoint, attend, get_rng_state_tracker=tracker
            )
        if layout == "thd":
            if cu_seqlens_q is None or cu_seqlens_kv is None or inference_params is not None:
                raise ValueError(
                    "qkv_format='thd' needs cu_seqlens_q and cu_seqlens_kv, and cannot use "
                    "inference_params. Decode in 'bshd' or 'sbhd'."
                )
            rows = Packing(cu_seqlens_q, cu_seqlens_q_padded, max_seqlen_q, q)
            columns = Packing(cu_seqlens_kv, cu_seqlens_kv_padded, max_seqlen_kv, k)
            padding = Padding.past(rows.lengths, rows.longest, columns.lengths, columns.longest)
            padding = padding._replace(is_trimmed_later=self.attention_type == "self")
            q, k, v = rows.unpack(q), columns.unpack(k), columns.unpack(v)
            return rows.pack(attend(q, k, v, attention_mask, pattern, padding, bias)).flatten(1)
        if layout == "sbhd":
            q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        if inference_params is not None and self.attention_type == "self":
            k, v, padding = _through_cache(inference_params, self.layer_number or self, k, v)
        elif not pattern.is_padded:
            padding = Padding()
        elif cu_seqlens_q is not None and cu_seqlens_kv is not None:
            lengths = [bounds.to(q.device).diff() for bounds in (cu_seqlens_q, cu_seqlens_kv)]
            padding = Padding.past(lengths[0], q.size(1), lengths[1], k.size(1))
        else:
            padding = Padding.from_mask(attention_mask, q, k, self.attention_type == "self")
        out = attend(q, k, v, attention_mask, pattern, padding, bias)
        return replayable(f"{self._scope}.flat", functools.partial(_flattened, layout), out)

    def _check_shapes(self, q: Tensor, k: Tensor, v: Tensor, layout: str) -> None:
        check_choice("qkv_format", layout, FORMATS)
        heads, groups = (
            self.num_attention_heads // self.tp_size,
            self.num_gqa_groups // self.tp_size,
        )
        expected = (heads, self.kv_channels[0]), *((groups, size) for size in self.kv_channels)
        for name, x, tail in zip(("query", "key", "value"), (q, k, v), expected):
            if x.dim() != len(layout) or x.shape[-2:] != tail:
                raise ValueError(
                    f"In the format {layout!r}, {name}_layer needs {len(layout)} dimensions "
                    f"that end in (heads, size) = {tail}: got {tuple(x.shape)}."
                )

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Mask,
        pattern: Pattern,
        padding: Padding,
        bias: Bias,
    ) -> Tensor:
        """Takes and returns ``[batch, length, heads, size]``."""
        if bias.kind == "alibi" and bias.slopes is None:
            rank = 0 if self.tp_group is None else self.tp_group.rank()
            slopes = masks.alibi_slopes(self.num_attention_heads, q.device)
            bias = bias._replace(slopes=slopes.chunk(self.tp_size)[rank])
        combined = masks.combine(pattern, padding, mask, bias, self.softmax_scale, q, k)
        repeats = q.size(2) // k.size(2)
        if repeats > 1 and q.is_cuda and (combined.additive is not None or q.itemsize > 2):
            # The one fused CUDA kernel that takes a mask or float32 does not take grouped heads.
            k, v = replayable(
                f"{self._scope}.ungrouped", functools.partial(_ungrouped, repeats), k, v
            )
        dropout = self.attention_dropout if self.training else 0.0
        tracker = self.get_rng_state_tracker if dropout and not self.sequence_parallel else None
        # Offloading records this as an operator, since its kernel depends on what needs a gradient.
        with forked(tracker):
            out = _sdpa(dropout, combined.is_causal, self.softmax_scale, q, k, v, combined.additive)
        if combined.zeroed is None:
            return out
        return replayable(f"{self._scope}.masked", _zeroed, out, combined.zeroed)


def _through_cache(
    cache: InferenceParams, layer: Hashable, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor, Padding]:
    k, v = cache._extend(layer, k, v)
    lengths = cache._lengths(k.device)
    keys = None if lengths is None else masks.beyond(lengths, k.size(1))
    return k, v, Padding(None, keys, cache._starts(k.device))


def _ungrouped(repeats: int, *tensors: Tensor) -> list[Tensor]:
    return [x[:, :, :, None].expand(-1, -1, -1, repeats, -1).flatten(2, 3) for x in tensors]


def _sdpa(
    dropout: float,
    is_causal: bool,
    scale: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(
        q, k, v, mask, dropout, is_causal, scale=scale, enable_gqa=q.size(1) != k.size(1)
    )
    return out.transpose(1, 2)


def _zeroed(out: Tensor, queries: Tensor) -> Tensor:
    return out.masked_fill(queries.transpose(1, 2), 0)


def _flattened(layout: str, out: Tensor) -> Tensor:
    return (out.transpose(0, 1) if layout == "sbhd" else out).flatten(2).contiguous()
