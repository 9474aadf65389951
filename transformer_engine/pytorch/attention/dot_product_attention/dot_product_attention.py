"""Implements scaled dot-product attention, through PyTorch's fused kernels."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import distributed
from ..._torch.compiler import never_compiled
from ...common_types import DeviceLike, ProcessGroup, TrackerGetter
from ...distributed.rng import forked
from ...module.base import TransformerEngineBaseModule
from ...module.parameters import ParameterSpec, real_device, resolve_device
from ...module.saved import replayable
from ...options import check_choice, check_other_options, check_probability, divide
from ...uploads import upload
from ...utils import init_method_constant
from .. import determinism, inputs, layouts, max_logits, scores
from ..inference import InferenceParams
from ..masks import Mask
from ..packing import Given
from ..parallel import reruns, spread
from ..parallel.groups import GivenGroups, Groups, own_dropout
from ..pattern import Pattern
from ..scores import AttentionSettings, Terms

_SOFTMAX_TYPES = "vanilla", "off-by-one", "learnable"


class DotProductAttention(TransformerEngineBaseModule):
    """Computes ``softmax(q @ k.T * scale + bias) @ v``, with the heads of the result flattened.

    Args:
        num_attention_heads: The query heads, over all ranks.
        kv_channels: The size of a head, or a pair for keys and values.
        num_gqa_groups: The key and value heads, if fewer.
        attention_dropout: The dropout on the probabilities.
        qkv_format: ``"sbhd"``, ``"bshd"``, or ``"thd"`` for sequences packed end to end.
        attn_mask_type: ``"causal"``, ``"causal_bottom_right"`` or ``"no_mask"``; ``"padding"``,
            ``"padding_causal"`` or ``"padding_causal_bottom_right"``, which need a mask or
            lengths; or ``"arbitrary"``, which needs a mask. Each obeys any that it is given.
        window_size: ``(left, right)``: how many keys a query sees on each side, or -1 for all.
        bottom_right_diagonal: Whether a non-causal window or ALiBi aligns the last query with
            the last key (the default), or the first with the first.
        sequence_parallel: If so, dropout draws from the default generator, not the tracker.
        layer_number: Names this layer in a key-value cache.
        attention_type: ``"self"`` or ``"cross"``.
        cp_group: With the other ``cp_`` arguments, as in :meth:`set_context_parallel_group`.
        softmax_scale: By default, one over the square root of the size of a head.
        softmax_type: ``"vanilla"``, or a sink that adds ``exp(offset)`` to the softmax's
            denominator. The offsets are ``softmax_offset``, one for each head: zeros for
            ``"off-by-one"``, and a parameter that starts at zero for ``"learnable"``.
        return_max_logit: Whether to return each head's largest score too, with no gradient.
        softcap: Turns each scaled score ``s`` into ``softcap * tanh(s / softcap)``, unless it is 0.
    """

    # For a module that was pickled without them
    softmax_type = "vanilla"
    return_max_logit = False
    deterministic = False
    softcap = 0.0
    cp_group: GivenGroups = None
    cp_global_ranks: Sequence[int] | None = None
    cp_stream: "torch.cuda.Stream | None" = None
    cp_comm_type: str | None = "p2p"

    softmax_offset: Tensor | None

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
        cp_group: GivenGroups = None,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: "torch.cuda.Stream | None" = None,
        cp_comm_type: str | None = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str | None = "vanilla",
        return_max_logit: bool | None = False,
        softcap: float | None = 0.0,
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
        check_choice("qkv_format", qkv_format, inputs.FORMATS)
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
        self.softcap = _checked_softcap(softcap or 0.0)
        self.deterministic = determinism.is_asked_for()
        self.return_max_logit = bool(return_max_logit)
        self.softmax_type = softmax_type or "vanilla"
        check_choice("softmax_type", self.softmax_type, _SOFTMAX_TYPES)
        self.softmax_offset = None
        self._add_softmax_offset(None, None, {})  # Megatron tags it, and asserts that we have not
        # A client's override of the method may need its own attributes, which come later.
        DotProductAttention.set_context_parallel_group(
            self, cp_group, cp_global_ranks, cp_stream, cp_comm_type
        )

    def set_context_parallel_group(
        self,
        cp_group: GivenGroups,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: "torch.cuda.Stream | None" = None,
        cp_comm_type: str | None = "p2p",
    ) -> None:
        """Shares each sequence out over a group's ranks, from the next forward on.

        With ``n`` ranks, a sequence is cut into ``2n`` equal chunks. Rank ``r`` passes in chunk
        ``r`` and then chunk ``2n - 1 - r``, and gets their results. Lengths are the whole ones.

        Args:
            cp_group: The ranks, or None to turn it off. For ``"a2a+p2p"``, a list of two groups:
                neighbouring ranks, and then one rank of each such group.
            cp_global_ranks: Only kept. The group knows its ranks.
            cp_stream: Only kept. NCCL has streams of its own.
            cp_comm_type: ``"p2p"`` or ``"all_gather"`` to pass keys and values between the ranks,
                ``"a2a"`` to trade the sequence for heads, or ``"a2a+p2p"``. All give the same
                values.
        """
        Groups.checked(cp_group, cp_comm_type)
        self.cp_group = cp_group
        self.cp_global_ranks = cp_global_ranks
        self.cp_stream = cp_stream
        self.cp_comm_type = cp_comm_type

    def _context_groups(self) -> Groups | None:
        """Returns the ranks that share a sequence now, or did in a checkpoint's first run.

        They are checked each time, because clients also assign to the attributes directly.
        """
        return reruns.as_in_first_run(self, Groups.checked(self.cp_group, self.cp_comm_type))

    def _add_softmax_offset(
        self, dtype: torch.dtype | None, device: DeviceLike, tags: dict[str, Any]
    ) -> None:
        """Adds ``softmax_offset``, if the softmax has sinks.

        A module that holds this one calls it again, to say where its parameters are.
        """
        heads = self.num_attention_heads // self.tp_size
        if self.softmax_type == "learnable":
            del self.softmax_offset
            spec = ParameterSpec(init_method_constant(0.0), tags)
            self._add_parameter("softmax_offset", [heads], spec, (dtype, device))
        elif self.softmax_type == "off-by-one":  # no buffer, since to_empty would spoil its zeros
            place = resolve_device(device)
            place = real_device() if place.type == "meta" else place
            self.softmax_offset = torch.zeros(heads, dtype=torch.float32, device=place)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Lets ``to`` and its kin choose the device of a ``softmax_offset`` that is not learned."""
        if self.softmax_type == "off-by-one" and (offset := self.softmax_offset) is not None:
            device = fn(offset.new_empty(0)).device
            if device != offset.device and device.type != "meta":
                moved = offset.detach().to(device)
                self.softmax_offset = moved.requires_grad_(offset.requires_grad)
        return super()._apply(fn, recurse)

    @never_compiled
    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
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
        softcap: float | None = None,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
        **other: Any,
    ) -> Any:
        """Returns ``out[, max_logit]``. An argument that the constructor has too overrides it.

        Args:
            attention_mask: True excludes. For padding it is ``[b, 1, 1, s]``, or a pair of those
                for queries and keys. An arbitrary one broadcasts to ``[b, heads, sq, sk]``.
            cu_seqlens_q: The running total of the sequences' lengths, from 0. Packed batches need
                it, and padded ones may give it in place of a mask. ``cu_seqlens_kv`` is the keys'.
            cu_seqlens_q_padded: Where each packed sequence starts, if there are gaps.
            max_seqlen_q: No sequence is longer. Without it, a packed batch has the host wait.
            checkpoint_core_attention: Whether to run attention again in backward.
            core_attention_bias_type: ``"no_bias"``, ``"pre_scale_bias"``, ``"post_scale_bias"`` or
                ``"alibi"``.
            core_attention_bias: The bias, which broadcasts to ``[b, heads, sq, sk]``.
            alibi_slopes: ``[heads]`` or ``[b, heads]``, if not the usual ones.
            inference_params: A key-value cache to extend and attend to. The keys' lengths or mask
                then describe either the new keys or all of them.
            qkv_layer: All three inputs in one tensor, as ``kv_layer`` is the keys and the values.
            qkv_interleave_dim: Where they are stacked: -3 before the heads, or -2 after them.
        """
        check_other_options(self, other)
        layout = qkv_format or self.qkv_format
        given = query_layer, key_layer, value_layer
        apart = inputs.separated(given, qkv_layer, kv_layer, qkv_interleave_dim)
        q, k, v = inputs.checked(apart, layout, self._heads())
        scores.check_bias(core_attention_bias_type, core_attention_bias, alibi_slopes)
        is_self_attention = self.attention_type == "self"
        cache = inference_params if is_self_attention else None
        pattern = Pattern.parse(
            attn_mask_type or self.attn_mask_type,
            window_size or self.window_size,
            self.bottom_right_diagonal if bottom_right_diagonal is None else bottom_right_diagonal,
        )
        if cache is not None:  # the new tokens are the last
            pattern = pattern._replace(bottom_right=True)
        settings = AttentionSettings(
            self._scope,
            pattern,
            abs(self.softmax_scale) or 1.0,
            self.attention_dropout if self.training else 0.0,
            self.softcap if softcap is None else _checked_softcap(softcap),
            core_attention_bias_type == "pre_scale_bias",
            self.deterministic and q.is_cuda and not determinism.is_torchs_mode_on(),
        )
        request = layouts.Request(
            self,
            pattern,
            attention_mask,
            Given.checked("q", cu_seqlens_q, cu_seqlens_q_padded, max_seqlen_q),
            Given.checked("kv", cu_seqlens_kv, cu_seqlens_kv_padded, max_seqlen_kv),
            is_self_attention,
            cache,
            self.layer_number or self,
        )
        if (groups := self._context_groups()) is None:
            resolved = layouts.resolve(request, q, k, v, core_attention_bias is not None)
        else:
            resolved = spread.resolve(groups, request, q, k, v, core_attention_bias)
        k, v, attend, shape, excluded, _, _ = resolved
        bias = scores.bias_term(core_attention_bias, shape, q)
        if self.softmax_scale <= 0:  # fused kernels scale after masking, which would undo the mask
            sign = -1 if self.softmax_scale else 0
            q = sign * q
            if bias is not None and core_attention_bias_type == "pre_scale_bias":
                bias = sign * bias
        terms = Terms(
            excluded,
            bias,
            self._slopes(alibi_slopes, shape, q) if core_attention_bias_type == "alibi" else None,
            self._sinks(q),
        )
        run = functools.partial(self._run, attend, settings, groups)
        if checkpoint_core_attention and torch.is_grad_enabled():
            tracker = self.get_rng_state_tracker
            out = distributed.checkpoint(
                run, q, k, v, *terms, get_rng_state_tracker=tracker, use_reentrant=False
            )
        else:
            out = run(q, k, v, *terms)
        out = _flattened(self._scope, layout, out)
        if self.return_max_logit:
            return out, max_logits.by_head(attend, q, k, terms, settings, groups)
        return out

    def _heads(self) -> list[tuple[int, int]]:
        """Returns the number and the size of this rank's query, key and value heads."""
        heads = self.num_attention_heads // self.tp_size
        groups = self.num_gqa_groups // self.tp_size
        key_size, value_size = self.kv_channels
        return [(heads, key_size), (groups, key_size), (groups, value_size)]

    def _slopes(self, given: Tensor | None, shape: tuple[int, ...], q: Tensor) -> Tensor:
        if given is None:
            rank = 0 if self.tp_group is None else self.tp_group.rank()
            given = scores.alibi_slopes(self.num_attention_heads, q.device).chunk(self.tp_size)[
                rank
            ]
        batch, heads = shape[:2]
        if given.numel() not in (heads, batch * heads):
            raise ValueError(
                f"alibi_slopes must be [heads] or [batch, heads] = [{batch}, {heads}]: got "
                f"{list(given.shape)}."
            )
        return upload(given, q).reshape(-1, heads, 1, 1).float()

    def _sinks(self, q: Tensor) -> Tensor | None:
        if self.softmax_type == "vanilla":
            return None
        if self.softmax_offset is None:  # in a module that was pickled without its zeros
            return q.new_zeros(1, q.size(-2), 1, 1)
        return self.softmax_offset.to(q.device).view(1, q.size(-2), 1, 1)

    def _run(
        self,
        attend: Any,
        settings: AttentionSettings,
        groups: Groups | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *terms: Tensor | None,
    ) -> Tensor:
        if not settings.dropout:
            return attend(q, k, v, Terms(*terms), settings=settings)
        tracker = None if self.sequence_parallel else self.get_rng_state_tracker
        with forked(tracker), own_dropout(groups, q):
            return attend(q, k, v, Terms(*terms), settings=settings)


def _checked_softcap(softcap: float) -> float:
    if not 0 <= softcap < math.inf:
        raise ValueError(f"softcap must be a positive number, or 0 for none: got {softcap}.")
    return float(softcap)


def _flattened(scope: str, layout: str, out: Tensor) -> Tensor:
    """Returns the result in the caller's layout, with its heads flattened.

    That is a view, unless the kernel had another layout.
    """
    out = out.transpose(0, 1) if layout == "sbhd" else out
    if not out.is_contiguous():
        out = replayable(f"{scope}.flat", Tensor.contiguous, out)
    return out.flatten(-2)
