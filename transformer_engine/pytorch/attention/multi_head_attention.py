"""Implements attention with its projections."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._torch.compiler import never_compiled
from ..common_types import DeviceLike, InitMethod, ProcessGroup, TrackerGetter
from ..distributed.collectives import SumGradient
from ..module import LayerNorm, LayerNormLinear, Linear, RMSNorm
from ..module.base import TransformerEngineBaseModule
from ..module.parameters import sharded_along
from ..module.saved import replayable
from ..options import check_choice, check_other_options, divide
from . import rope
from .dot_product_attention import DotProductAttention
from .heads import HeadLayout, L2Normalization
from .masks import Mask
from .parallel.groups import GivenGroups, Groups

Rotary = Tensor | tuple[Tensor, Tensor] | None
# In self-attention, what is said of the queries serves for the keys.
_LENGTH_OPTIONS = {
    "cu_seqlens_q": "cu_seqlens_kv",
    "cu_seqlens_q_padded": "cu_seqlens_kv_padded",
    "max_seqlen_q": "max_seqlen_kv",
}


class CompositeModule(nn.Module):
    """This is the base of modules that are made of others, and have no state of their own."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        state_dict.pop(f"{prefix}_extra_state", None)  # this dict is a copy
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def set_tensor_parallel_group(self, tp_group: ProcessGroup | None) -> None:
        """Gives the group to a module that was built with ``tp_size`` alone."""
        for module in self.modules():
            if isinstance(module, TransformerEngineBaseModule) and module.tp_size > 1:
                module.set_tensor_parallel_group(tp_group)

    def set_context_parallel_group(
        self,
        cp_group: GivenGroups,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: "torch.cuda.Stream | None" = None,
        cp_comm_type: str | None = "p2p",
    ) -> None:
        """Calls :meth:`DotProductAttention.set_context_parallel_group` on each attention inside."""
        for core in self._cores():
            core.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    def _context_groups(self) -> Groups | None:
        """Returns the ranks that share the input's sequences, going by the first attention."""
        return next((core._context_groups() for core in self._cores()), None)

    def _cores(self) -> Iterator[DotProductAttention]:
        """Yields each ``DotProductAttention`` inside this module.

        They are searched for, since users wrap and replace its children.
        """
        return (module for module in self.modules() if isinstance(module, DotProductAttention))


class MultiheadAttention(CompositeModule):
    """Projects to queries, keys and values, attends, and projects the result.

    The arguments that are not listed are :class:`DotProductAttention`'s or
    :class:`LayerNormLinear`'s.

    Args:
        hidden_size: The features of the input and the output.
        kv_channels: The size of a head. The default is ``hidden_size / num_attention_heads``.
        output_layer_init_method: Fills the last projection's weight in place.
        input_layernorm: Whether a norm comes first.
        attention_type: ``"self"``, or ``"cross"`` to take keys and values from ``encoder_output``.
        set_parallel_mode: Whether the heads are shared out over the tensor-parallel ranks.
        fuse_qkv_params: Whether queries, keys and values share one weight, or have one each.
        qkv_weight_interleaved: Whether a shared weight holds each group's queries, key and value
            together, or all queries, then all keys, then all values.
        rotary_pos_interleaved: Whether rotary pairs are neighbours, or half a head apart.
        qk_norm_type: ``"RMSNorm"``, ``"LayerNorm"`` or ``"L2Normalization"`` on queries and keys.
        qk_norm_before_rope: Whether that norm comes before the rotation.
    """

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        *,
        bottom_right_diagonal: bool | None = None,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        num_gqa_groups: int | None = None,
        fuse_wgrad_accumulation: bool = False,
        get_rng_state_tracker: TrackerGetter | None = None,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        bias: bool = True,
        normalization: str = "LayerNorm",
        device: DeviceLike = None,
        qkv_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str | None = "vanilla",
        softcap: float | None = 0.0,
        cp_group: GivenGroups = None,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: "torch.cuda.Stream | None" = None,
        cp_comm_type: str | None = "p2p",
        **other: Any,
    ) -> None:
        super().__init__()
        check_other_options(self, other)
        tp_size = tp_size if tp_group is None else dist.get_world_size(tp_group)
        if tp_size > 1 and not set_parallel_mode:
            raise ValueError(
                "With more than one tensor-parallel rank, pass set_parallel_mode=True."
            )
        size = kv_channels or divide(
            "hidden_size", hidden_size, "num_attention_heads", num_attention_heads
        )
        groups = num_gqa_groups or num_attention_heads
        self.name, self.attention_type, self.qkv_format = name, attention_type, qkv_format
        self.input_layernorm, self.return_bias = input_layernorm, return_bias
        self.return_layernorm_output = return_layernorm_output and input_layernorm
        self.qk_norm_before_rope, self.tp_size = qk_norm_before_rope, tp_size
        self._scope = name or "attention"
        parallel: dict[str, Any] = {
            "tp_group": tp_group,
            "tp_size": tp_size,
            "sequence_parallel": sequence_parallel,
            "get_rng_state_tracker": get_rng_state_tracker,
        }
        core = DotProductAttention(
            num_attention_heads,
            size,
            groups,
            attention_dropout,
            qkv_format,
            attn_mask_type,
            window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            layer_number=layer_number,
            attention_type=attention_type,
            softmax_type=softmax_type,
            softcap=softcap,
            name=f"{self._scope}.core",
            **parallel,
        )
        core._add_softmax_offset(params_dtype, device, sharded_along(0))
        core.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)
        self._heads = HeadLayout(
            num_attention_heads // tp_size,
            groups // tp_size,
            size,
            interleaved=qkv_weight_interleaved and fuse_qkv_params,
            rotary_interleaved=rotary_pos_interleaved,
        )
        common: dict[str, Any] = parallel | {
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "params_dtype": params_dtype,
            "bias": bias,
            "device": device,
        }
        column = common | {
            "init_method": init_method,
            "parallel_mode": "column" if set_parallel_mode else None,
        }
        norm = {
            "eps": layernorm_epsilon,
            "normalization": normalization,
            "zero_centered_gamma": zero_centered_gamma,
            "return_layernorm_output": return_layernorm_output,
        }
        widths = {"query": num_attention_heads * size, "key": groups * size, "value": groups * size}
        self._add_input_projections(hidden_size, widths, fuse_qkv_params, column, norm)
        self.q_norm, self.k_norm = self._qk_norms(qk_norm_type, qk_norm_eps, params_dtype, device)
        self.core_attention = core
        self.proj = Linear(
            widths["query"],
            hidden_size,
            init_method=output_layer_init_method,
            return_bias=return_bias,
            parallel_mode="row" if set_parallel_mode else None,
            name=f"{self._scope}.proj",
            **common,
        )

    def _add_input_projections(
        self,
        hidden: int,
        widths: dict[str, int],
        fused: bool,
        column: dict[str, Any],
        norm: dict[str, Any],
    ) -> None:
        def add(name: str, parts: list[str], normed: bool) -> None:
            split = None if fused or len(parts) == 1 else {part: widths[part] for part in parts}
            kind, extra = (LayerNormLinear, norm) if normed else (Linear, {})
            options: dict[str, Any] = (
                column | extra | {"parameters_split": split, "name": f"{self._scope}.{name}"}
            )
            self.add_module(name, kind(hidden, sum(widths[part] for part in parts), **options))

        if self.attention_type == "self":
            self._first = "layernorm_qkv" if self.input_layernorm else "qkv"
            add(self._first, list(widths), self.input_layernorm)
        else:
            self._first = "layernorm_query" if self.input_layernorm else "query_layer"
            add(self._first, ["query"], self.input_layernorm)
            add("key_value", ["key", "value"], normed=False)

    def _qk_norms(
        self, kind: str | None, eps: float, dtype: torch.dtype | None, device: DeviceLike
    ) -> list[nn.Module | None]:
        check_choice("qk_norm_type", kind, (None, "L2Normalization", "RMSNorm", "LayerNorm"))
        if kind in (None, "L2Normalization"):
            return [L2Normalization(eps) if kind else None for _ in "qk"]
        norm = functools.partial(
            RMSNorm if kind == "RMSNorm" else LayerNorm, dtype=dtype, device=device
        )
        return [norm(self._heads.size, eps, name=f"{self._scope}.{which}_norm") for which in "qk"]

    @never_compiled
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Mask = None,
        encoder_output: Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        *,
        is_first_microbatch: bool | None = None,
        rotary_pos_emb: Rotary = None,
        **options: Any,
    ) -> Any:
        """Returns ``out[, bias][, norm_out]``.

        Args:
            encoder_output: What cross attention attends to.
            is_first_microbatch: As in :meth:`Linear.forward`.
            rotary_pos_emb: Angles for queries and keys, or a pair with those for each. Under
                context parallelism they are the whole sequence's.
            options: The keywords of :meth:`DotProductAttention.forward`.
        """
        mixed = getattr(self, self._first)(hidden_states, is_first_microbatch=is_first_microbatch)
        mixed, *norm_out = mixed if self.return_layernorm_output else (mixed,)
        memory = None
        if self.attention_type == "cross":
            if encoder_output is None:
                raise ValueError("Cross attention needs encoder_output.")
            memory = self.get_submodule("key_value")(
                encoder_output, is_first_microbatch=is_first_microbatch
            )
        else:
            for of_queries, of_keys in _LENGTH_OPTIONS.items() if options else ():
                if options.get(of_keys) is None:
                    options[of_keys] = options.get(of_queries)
        angles = self._angles(rotary_pos_emb, mixed, mixed if memory is None else memory, options)
        context = self.core_attention(
            *self._queries_keys_values(mixed, memory, angles),
            attention_mask,
            attn_mask_type=attn_mask_type,
            window_size=window_size,
            **options,
        )
        out = self.proj(context, is_first_microbatch=is_first_microbatch)
        results = (*(out if self.return_bias else (out,)), *norm_out)
        return results if len(results) > 1 else results[0]

    def _angles(
        self, rotary: Rotary, q: Tensor, k: Tensor, options: dict[str, Any]
    ) -> list[Tensor]:
        if rotary is None:
            return []
        cache, angles = options.get("inference_params"), []
        pair = (rotary, rotary) if isinstance(rotary, Tensor) else rotary
        layout = options.get("qkv_format") or self.qkv_format
        groups = self._context_groups()
        shard = rope.WHOLE if groups is None else rope.SequenceShard(groups.rank, groups.size)
        for x, freqs, which in zip((q, k), pair, ("q", "kv")):
            own_cache = cache if which == "q" or self.attention_type == "self" else None
            starts = None if own_cache is None else own_cache._starts(x)
            padded = options.get(f"cu_seqlens_{which}_padded")
            bounds = options.get(f"cu_seqlens_{which}") if padded is None else padded
            if bounds is None and own_cache is not None and layout == "thd":
                bounds = own_cache._packed_step().new_bounds_on(x)
            angles.append(rope.angles_for(x, freqs, layout, starts, bounds, shard))
            rope.check_width(angles[-1], self._heads.size)
        return angles

    def _queries_keys_values(
        self, mixed: Tensor, memory: Tensor | None, angles: list[Tensor]
    ) -> tuple[Tensor, ...]:
        """Returns the queries, keys and values, normalised and rotated.

        One replay makes all three, so that the projection behind them is repeated only once.
        """
        name, has_norm = f"{self._scope}.qkv", self.q_norm is not None
        split = functools.partial(self._heads.split, will_be_copied=has_norm)
        rotates_later = has_norm and self.qk_norm_before_rope
        q, k, v = replayable(name, split, mixed, memory, *([] if rotates_later else angles))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self._normed(self.q_norm, q), self._normed(self.k_norm, k)
        if rotates_later and angles:
            q, k = replayable(f"{self._scope}.rotated", self._heads.rotated, q, k, *angles)
        return q, k, v

    def _normed(self, norm: nn.Module, x: Tensor) -> Tensor:
        """Applies a QK norm.

        Each rank sees only its own heads, so the norm's gradients are summed over the ranks.
        """
        group = self.core_attention.tp_group
        if self.tp_size == 1 or group is None:
            return norm(x).to(x.dtype)
        summed = {name: SumGradient.apply(p, group) for name, p in norm.named_parameters()}
        return torch.func.functional_call(norm, summed, (x,)).to(x.dtype)
