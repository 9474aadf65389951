"""Implements a whole transformer layer."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ._torch.compiler import never_compiled
from .attention.masks import Mask
from .attention.multi_head_attention import CompositeModule, MultiheadAttention
from .attention.parallel.groups import GivenGroups, own_dropout
from .common_types import DeviceLike, InitMethod, ProcessGroup, TrackerGetter
from .module import LayerNorm, LayerNormMLP, RMSNorm
from .module.function import autocast_dtype
from .module.saved import replayable
from .options import check_choice, check_other_options, check_probability

__all__ = ["TransformerLayer"]

_KEY_OPTIONS = "cu_seqlens_kv", "cu_seqlens_kv_padded", "max_seqlen_kv"


class TransformerLayer(CompositeModule):
    """Applies self-attention, cross attention if a decoder, and an MLP, each with its residual.

    The arguments that are not listed are :class:`MultiheadAttention`'s or :class:`LayerNormMLP`'s.

    Args:
        hidden_dropout: The dropout on each branch's output.
        self_attn_mask_type: The self-attention's ``attn_mask_type``.
        enc_dec_attn_mask_type: The cross attention's, as are the other ``enc_dec_`` arguments.
        apply_residual_connection_post_layernorm: Whether residuals start from the norms' outputs.
        output_layernorm: Whether the first norm moves to the end of the layer, as in BERT.
        parallel_attention_mlp: Whether attention and the MLP both read the layer's input.
        layer_type: ``"encoder"``, which also suits GPT, or ``"decoder"`` for cross attention.
        drop_path_rate: How often a sample skips the self-attention, or the MLP.
        attn_input_format: ``"sbhd"``, ``"bshd"`` or ``"thd"``.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        *,
        bottom_right_diagonal: bool | None = None,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_bottom_right_diagonal: bool | None = None,
        enc_dec_window_size: tuple[int, int] | None = None,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        params_dtype: torch.dtype | None = None,
        get_rng_state_tracker: TrackerGetter | None = None,
        fuse_wgrad_accumulation: bool = False,
        sequence_parallel: bool = False,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        drop_path_rate: float = 0.0,
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        rotary_pos_interleaved: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        bias: bool = True,
        activation: str = "gelu",
        normalization: str = "LayerNorm",
        device: DeviceLike = None,
        attn_input_format: str = "sbhd",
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
        self.name, self.layer_number, self.layer_type = name, layer_number, layer_type
        self.hidden_dropout, self.drop_path_rate = hidden_dropout, drop_path_rate
        self.apply_residual_connection_post_layernorm = apply_residual_connection_post_layernorm
        self.output_layernorm, self.parallel_attention_mlp = (
            output_layernorm,
            parallel_attention_mlp,
        )
        self.attn_input_format = attn_input_format
        self._check_options()
        tp_size = tp_size if tp_group is None else dist.get_world_size(tp_group)
        self.sequence_parallel = sequence_parallel and tp_size > 1
        norm: dict[str, Any] = {
            "sequence_parallel": self.sequence_parallel,
            "params_dtype": params_dtype,
            "zero_centered_gamma": zero_centered_gamma,
            "device": device,
        }
        shared: dict[str, Any] = norm | {
            "init_method": init_method,
            "output_layer_init_method": output_layer_init_method,
            "tp_group": tp_group,
            "tp_size": tp_size,
            "get_rng_state_tracker": get_rng_state_tracker,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "set_parallel_mode": set_parallel_mode,
            "return_layernorm_output": apply_residual_connection_post_layernorm,
            "bias": bias,
            "normalization": normalization,
        }
        attention = functools.partial(
            MultiheadAttention,
            hidden_size,
            num_attention_heads,
            kv_channels,
            attention_dropout,
            layernorm_epsilon,
            layer_number=layer_number,
            num_gqa_groups=num_gqa_groups,
            fuse_qkv_params=fuse_qkv_params,
            qkv_weight_interleaved=qkv_weight_interleaved,
            rotary_pos_interleaved=rotary_pos_interleaved,
            qkv_format=attn_input_format,
            qk_norm_type=qk_norm_type,
            qk_norm_eps=qk_norm_eps,
            qk_norm_before_rope=qk_norm_before_rope,
            softmax_type=softmax_type,
            softcap=softcap,
            **shared,
        )
        self.self_attention = attention(
            attn_mask_type=self_attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            input_layernorm=not output_layernorm,
            name="self_attention",
        )
        if layer_type == "decoder":
            self.inter_attention = attention(
                attn_mask_type=enc_dec_attn_mask_type,
                window_size=enc_dec_window_size,
                bottom_right_diagonal=enc_dec_bottom_right_diagonal,
                input_layernorm=True,
                attention_type="cross",
                name="inter_attention",
            )
        self.layernorm_mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            layernorm_epsilon,
            activation=activation,
            name="layernorm_mlp",
            **shared,
        )
        if output_layernorm:
            kind = RMSNorm if normalization == "RMSNorm" else LayerNorm
            self.layernorm = kind(hidden_size, layernorm_epsilon, name="layernorm", **norm)
        CompositeModule.set_context_parallel_group(
            self, cp_group, cp_global_ranks, cp_stream, cp_comm_type
        )

    def _check_options(self) -> None:
        check_choice("layer_type", self.layer_type, ("encoder", "decoder"))
        check_probability("hidden_dropout", self.hidden_dropout)
        check_probability("drop_path_rate", self.drop_path_rate)
        if self.drop_path_rate and self.attn_input_format == "thd":
            raise ValueError("drop_path_rate needs a batch dimension. Use 'bshd' or 'sbhd'.")
        moves_a_norm = self.apply_residual_connection_post_layernorm or self.output_layernorm
        if self.parallel_attention_mlp and (moves_a_norm or self.layer_type == "decoder"):
            raise ValueError(
                "parallel_attention_mlp needs layer_type='encoder', and neither output_layernorm "
                "nor apply_residual_connection_post_layernorm."
            )

    @never_compiled
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Mask = None,
        self_attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        *,
        bottom_right_diagonal: bool | None = None,
        encoder_output: Tensor | None = None,
        enc_dec_attn_mask: Mask = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: tuple[int, int] | None = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        **options: Any,
    ) -> Tensor:
        """Maps ``hidden_states`` to the same shape.

        ``options`` are the keywords of :meth:`MultiheadAttention.forward`, such as
        ``rotary_pos_emb``, ``inference_params`` and ``cu_seqlens_q``. Both attentions get them,
        except that a decoder's ``cu_seqlens_kv`` and ``max_seqlen_kv`` describe ``encoder_output``.
        """
        x = hidden_states.to(autocast_dtype(hidden_states) or hidden_states.dtype)
        options["is_first_microbatch"] = is_first_microbatch
        own_options = options
        if self.layer_type == "decoder":
            own_options = {name: each for name, each in options.items() if name not in _KEY_OPTIONS}
        attended = self.self_attention(
            x,
            attention_mask,
            None,
            self_attn_mask_type,
            window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            **own_options,
        )
        if self.parallel_attention_mlp:
            return self._add(x, attended + self.layernorm_mlp(x, is_first_microbatch))
        x = self._add(x, attended)
        del attended
        if self.layer_type == "decoder":
            attended = self.inter_attention(
                x,
                enc_dec_attn_mask,
                encoder_output,
                enc_dec_attn_mask_type,
                enc_dec_window_size,
                bottom_right_diagonal=enc_dec_bottom_right_diagonal,
                **options,
            )
            x = self._add(x, attended, drops_path=False)
        x = self._add(x, self.layernorm_mlp(x, is_first_microbatch))
        return self.layernorm(x) if self.output_layernorm else x

    def _add(self, residual: Tensor, branch: Any, drops_path: bool = True) -> Tensor:
        if isinstance(branch, tuple):
            branch, residual = branch
        if self.training and self.hidden_dropout:
            with own_dropout(self._context_groups(), branch):
                branch = F.dropout(branch, self.hidden_dropout)
        if self.training and self.drop_path_rate and drops_path:
            shape = [1] * branch.dim()
            batch = self.attn_input_format.index("b")
            shape[batch] = branch.size(batch)
            survival = 1 - self.drop_path_rate
            kept = branch.new_empty(shape).bernoulli_(survival)
            if groups := self._context_groups():  # a sample is skipped whole
                kept = groups.broadcast(kept)
            branch = branch * (kept.div_(survival) if survival else kept)
        return replayable("residual", torch.add, residual, branch)
