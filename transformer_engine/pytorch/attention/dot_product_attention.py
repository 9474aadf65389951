"""Scaled dot-product attention, through PyTorch's fused kernels."""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import distributed
from ..common_types import ProcessGroup, TrackerGetter
from ..distributed.rng import forked
from ..module.base import TransformerEngineBaseModule
from ..module.function import autocast_dtype
from ..module.saved import replayable
from ..options import check_choice, check_other_options, divide
from ..torch_internals import never_compiled
from . import masks
from .inference import InferenceParams
from .masks import Pattern
from .packing import Packing

FORMATS = "sbhd", "bshd", "thd"
Mask = Tensor | tuple[Tensor, Tensor] | None


class _Padding(NamedTuple):
    """True marks padding. Each is ``[batch, length]``."""

    queries: Tensor | None = None
    keys: Tensor | None = None
    diagonal: Tensor | int | None = None  # set while decoding: each first query's position
    causality_hides_it: bool = False


class _Bias(NamedTuple):
    kind: str
    values: Tensor | None
    slopes: Tensor | None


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
        bias = _Bias(core_attention_bias_type, core_attention_bias, alibi_slopes)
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
            padding = _Padding(
                *(_past(each.lengths, each.longest) for each in (rows, columns)),
                causality_hides_it=self.attention_type == "self",
            )
            q, k, v = rows.unpack(q), columns.unpack(k), columns.unpack(v)
            return rows.pack(attend(q, k, v, attention_mask, pattern, padding, bias)).flatten(1)
        if layout == "sbhd":
            q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        if inference_params is not None and self.attention_type == "self":
            k, v, padding = self._through_cache(inference_params, k, v)
        else:
            padding = self._padding(pattern, attention_mask, cu_seqlens_q, cu_seqlens_kv, q, k)
        out = attend(q, k, v, attention_mask, pattern, padding, bias)
        return replayable(f"{self._scope}.flat", _FLATTEN[layout], out)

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
                    f"In the format {layout!r}, {name}_layer needs {len(layout)} dimensions that end "
                    f"in (heads, size) = {tail}: got {tuple(x.shape)}."
                )

    def _through_cache(
        self, cache: InferenceParams, k: Tensor, v: Tensor
    ) -> tuple[Tensor, Tensor, _Padding]:
        k, v = cache._extend(self.layer_number or self, k, v)
        lengths = cache._lengths(k.device)
        keys = None if lengths is None else _past(lengths, k.size(1))
        return k, v, _Padding(None, keys, cache._starts(k.device))

    def _padding(
        self,
        pattern: Pattern,
        mask: Mask,
        cu_q: Tensor | None,
        cu_kv: Tensor | None,
        q: Tensor,
        k: Tensor,
    ) -> _Padding:
        if not pattern.is_padded:
            return _Padding()
        if cu_q is not None and cu_kv is not None:
            return _Padding(
                *(_past(cu.to(q.device).diff(), x.size(1)) for cu, x in ((cu_q, q), (cu_kv, k)))
            )
        is_self = self.attention_type == "self" and q.size(1) == k.size(1)
        pair = (mask if is_self else None, mask) if isinstance(mask, Tensor) else mask
        if pair is None or any(
            m is not None and (m.dtype != torch.bool or m.numel() != x.size(0) * x.size(1))
            for m, x in zip(pair, (q, k))
        ):
            raise ValueError(
                f"attn_mask_type={pattern.mask_type!r} needs cu_seqlens_q and cu_seqlens_kv, or a bool "
                "attention_mask of [batch, 1, 1, length] in which True marks padding. For a full "
                "[batch, 1, queries, keys] mask, use 'arbitrary'."
            )
        return _Padding(*(None if m is None else m.reshape(len(q), -1) for m in pair))

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Mask,
        pattern: Pattern,
        padding: _Padding,
        bias: _Bias,
    ) -> Tensor:
        """Takes and returns ``[batch, length, heads, size]``."""
        diagonal = _diagonal(pattern, padding, q.size(1), k.size(1))
        distance = functools.cache(
            lambda: masks.distances(q.size(1), k.size(1), diagonal, q.device)
        )
        added = self._added_bias(bias, distance, q)
        is_aligned = isinstance(diagonal, int) and diagonal == 0
        is_causal = pattern.is_plain_causal and is_aligned and added is None
        is_causal &= pattern.mask_type != "arbitrary" and (
            padding.keys is None or padding.causality_hides_it
        )
        excluded = None if is_causal else _excluded(pattern, padding, mask, distance)
        additive, blind = masks.additive(excluded, added, q.dtype)

        repeats = q.size(2) // k.size(2)
        if repeats > 1 and q.is_cuda and (additive is not None or q.itemsize > 2):
            # The one fused CUDA kernel that takes a mask or float32 does not take grouped heads.
            k, v = replayable(
                f"{self._scope}.ungrouped", functools.partial(_ungrouped, repeats), k, v
            )
        dropout = self.attention_dropout if self.training else 0.0
        sdpa = functools.partial(
            _sdpa, dropout=dropout, is_causal=is_causal, scale=self.softmax_scale
        )
        if dropout:
            with forked(None if self.sequence_parallel else self.get_rng_state_tracker):
                out = sdpa(q, k, v, additive)
        else:
            out = replayable(f"{self._scope}.out", sdpa, q, k, v, additive)
        if blind is not None and (
            padding.keys is not None or pattern.mask_type == "arbitrary" or q.size(1) > k.size(1)
        ):
            out = out.masked_fill(blind.transpose(1, 2), 0)
        if padding.queries is not None and not padding.causality_hides_it:
            out = out.masked_fill(padding.queries[..., None, None], 0)
        return out

    def _added_bias(self, bias: _Bias, distance: Any, q: Tensor) -> Tensor | None:
        check_choice("core_attention_bias_type", bias.kind, masks.BIAS_TYPES)
        takes_values = bias.kind.endswith("scale_bias")
        if (bias.values is not None) != takes_values or (
            bias.slopes is not None and bias.kind != "alibi"
        ):
            raise ValueError(
                f"core_attention_bias_type is {bias.kind!r}. Give core_attention_bias exactly when it "
                "is 'pre_scale_bias' or 'post_scale_bias', and alibi_slopes only when it is 'alibi'."
            )
        if bias.values is not None:
            return (
                bias.values * self.softmax_scale if bias.kind == "pre_scale_bias" else bias.values
            )
        if bias.kind == "no_bias":
            return None
        slopes = bias.slopes
        if slopes is None:
            rank = 0 if self.tp_group is None else self.tp_group.rank()
            slopes = masks.alibi_slopes(self.num_attention_heads, q.device).chunk(self.tp_size)[
                rank
            ]
        return distance().abs() * -slopes.to(q.device).view(-1, q.size(2), 1, 1)


_FLATTEN = {
    "bshd": lambda out: out.flatten(2),
    "sbhd": lambda out: out.transpose(0, 1).flatten(2).contiguous(),
}


def check_probability(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} is a probability, from 0 to 1: got {value}.")


def _past(lengths: Tensor, longest: int) -> Tensor:
    return torch.arange(longest, device=lengths.device) >= lengths[:, None]


def _diagonal(pattern: Pattern, padding: _Padding, queries: int, keys: int) -> Tensor | int:
    """The key that lines up with the first query."""
    if padding.diagonal is not None:
        return padding.diagonal
    if not pattern.bottom_right:
        return 0
    rows, columns = (0 if pad is None else pad.sum(-1) for pad in (padding.queries, padding.keys))
    return (keys - columns) - (queries - rows)


def _excluded(pattern: Pattern, padding: _Padding, mask: Mask, distance: Any) -> Tensor | None:
    parts = [pattern.outside_band(distance())] if pattern.is_banded else []
    if padding.keys is not None:
        parts.append(padding.keys[:, None, None])
    if pattern.mask_type == "arbitrary":
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
            raise ValueError(
                "attn_mask_type='arbitrary' needs a bool attention_mask: True excludes."
            )
        parts.append(mask[(None,) * (4 - mask.dim())])
    return functools.reduce(torch.logical_or, parts) if parts else None


def _ungrouped(repeats: int, *tensors: Tensor) -> list[Tensor]:
    return [x[:, :, :, None].expand(-1, -1, -1, repeats, -1).flatten(2, 3) for x in tensors]


def _sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    dropout: float,
    is_causal: bool,
    scale: float,
) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(
        q, k, v, mask, dropout, is_causal, scale=scale, enable_gqa=q.size(1) != k.size(1)
    )
    return out.transpose(1, 2)
