"""Implements the linear maps of a mixture's experts, as one module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...common.recipe import DelayedScaling
from .. import cpu_offload
from .._torch.compiler import never_compiled
from ..common_types import DeviceLike, InitMethod, ProcessGroup, TrackerGetter
from ..compute.grouped import GroupedOp, needs_no_loop
from ..distributed import layouts
from ..options import check_other_options
from ..quantization import state
from ..quantization.module_scales import Fp8Meta
from .delayed import LinearMapsModule
from .function import fused_backward, fused_forward
from .projection import BoundProjection, Projection
from .saved import may_offload, must_stay, recomputable, restore, save, weight
from .splits import (
    Splits,
    are_on_device,
    check_count,
    check_total,
    check_without_waiting,
    checked_splits,
)

__all__ = ["GroupedLinear"]


class _GroupedLinear(torch.autograd.Function):
    @fused_forward
    def forward(
        ctx: Any,
        x: Tensor,
        op: GroupedOp,
        bound: Sequence[BoundProjection],
        saves_original: bool,
        scope: str,
        *_: Any,
    ) -> Tensor:
        """Runs the experts.

        The weights and then the biases follow ``scope``, for autograd to send their gradients to.
        """
        ctx.op = op
        x_cast = op.cast_input(x)
        y = op.forward(x_cast, *[fc.operand for fc in bound], *[fc.bias for fc in bound])
        ws = {f"w{i}": weight(fc.operand, saved=fc.op.needs.input) for i, fc in enumerate(bound)}
        bs = {f"b{i}": weight(fc.bias, saved=False) for i, fc in enumerate(bound)}
        needs_x = any(fc.needs.weight for fc in op.experts)
        if x_cast.data is x:
            xs = {"x": may_offload(x_cast, saved=needs_x)}
        else:  # the input is a permutation or an activation, which replays can make cheaply
            saves_cast = needs_x and not saves_original
            xs = {
                "x": may_offload(x, saved=needs_x and saves_original),
                "x_fp8": recomputable(x_cast, op.cast_input_again, "x", saved=saves_cast),
            }
        save(
            ctx,
            scope,
            **xs,
            **ws,
            **bs,
            **{f"w{i}_param": must_stay(fc.parameters) for i, fc in enumerate(op.experts)},
            y=recomputable(y, op.forward, [*xs][-1], *ws, *bs, saved=False),
        )
        return y

    @fused_backward
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        op, take = ctx.op, restore(ctx)
        ws = [take(f"w{i}") for i in range(len(op.experts))] if op.experts[0].needs.input else None
        x = take("x")
        if op.experts[0].casts.is_fp8:
            x = take("x_fp8") if x is None else op.cast_input_again(x)
        dx, dws, dbs = op.backward(dy, x, ws)
        return dx, None, None, None, None, *dws, *dbs


class GroupedLinear(LinearMapsModule):
    """Applies ``num_gemms`` linear maps, each for its own run of the input's rows.

    Its parameters are ``weight0``, ``bias0``, ``weight1`` and so on. The arguments that are not
    listed are those of :class:`Linear`.

    Args:
        num_gemms: The number of experts.
        parallel_mode: Shards each weight as in :class:`Linear`. The module never communicates:
            gathering and reducing are left to whoever dispatches the tokens.
        return_bias: Whether to return ``(y, biases)`` and leave the addition to the caller.
    """

    _may_sit_out = True

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        get_rng_state_tracker: TrackerGetter | None = None,
        rng_tracker_name: str | None = None,
        init_method: InitMethod | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: DeviceLike = None,
        *,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        name: str | None = None,
        dtype: torch.dtype | None = None,
        **other: Any,
    ) -> None:
        super().__init__(
            name=name,
            tp_group=tp_group,
            tp_size=tp_size,
            sequence_parallel=sequence_parallel,
            get_rng_state_tracker=get_rng_state_tracker,
            fuse_wgrad_accumulation=fuse_wgrad_accumulation,
        )
        check_other_options(self, other)
        check_count(num_gemms)
        if bias and self.tp_size > 1:
            raise ValueError(
                "GroupedLinear reduces nothing over ranks, so with tp_size > 1 it cannot add a "
                "bias. Pass bias=False."
            )
        self.num_gemms = num_gemms
        self.use_bias, self.return_bias, self.parallel_mode = bias, return_bias, parallel_mode
        self.save_original_input = save_original_input
        self.ub_name = other.get("ub_name")
        for expert in range(num_gemms):
            self.in_features, self.out_features = self._add_projection(
                (in_features, out_features),
                (params_dtype or dtype, device),
                parallel_mode=parallel_mode,
                init_method=init_method,
                bias=bias,
                return_bias=return_bias,
                tracker_name=rng_tracker_name,
                suffix=str(expert),
            )
        self._add_wgrad_store(delay_wgrad_compute)

    @never_compiled
    def forward(
        self, inp: Tensor, m_splits: Splits, is_first_microbatch: bool | None = None, **other: Any
    ) -> Any:
        """Maps ``[..., in_features]`` to ``[..., out_features]``.

        Args:
            inp: The tokens, sorted by expert. There may be none.
            m_splits: How many of them each expert has. The host waits for a tensor on the device,
                unless torch's grouped kernel runs all the GEMMs.
            is_first_microbatch: As for :class:`Linear`.
        """
        check_other_options(self, other)
        x = cpu_offload.materialized(self._as_rows(inp, self.in_features))
        is_unread = are_on_device(m_splits, self.num_gemms, x)
        splits = m_splits if is_unread else self._read(m_splits, len(x))
        bound = self._bind(x, x.requires_grad, is_first_microbatch, side_by_side=True)
        experts = [fc.op for fc in bound]
        if is_unread and needs_no_loop(experts, x):
            check_without_waiting(splits, len(x))
        elif is_unread:
            splits = self._read(splits, len(x))
        op = GroupedOp.of(experts, splits, x)
        parameters = *[fc.weight for fc in bound], *[fc.bias for fc in bound]
        y = _GroupedLinear.apply(x, op, bound, self.save_original_input, self._scope, *parameters)
        y = y.view(*inp.shape[:-1], self.out_features)
        if not self.return_bias:
            return y
        biases = [self._bias(projection, y.dtype) for projection in self._projections]
        return y, [y.new_empty(0) if bias is None else bias for bias in biases]

    def extra_repr(self) -> str:
        return f"{self.num_gemms}, {self.in_features}, {self.out_features}, bias={self.use_bias}"

    def _read(self, m_splits: Splits, rows: int) -> list[int]:
        splits = checked_splits(m_splits, self.num_gemms)
        check_total(splits, rows)
        return splits

    def _layout(self, projection: Projection) -> layouts.Layout:
        return layouts.LOCAL

    # Megatron cuts the extra state into one for each expert, and joins them again. It reads these.

    @property
    def fp8_meta(self) -> Fp8Meta:
        """Returns the delayed scales, whether there are any to store, and a recipe for them."""
        meta = super().fp8_meta
        meta["fp8_checkpoint"] = "scaling_fwd" in meta
        if meta["fp8_checkpoint"]:
            length = len(meta["scaling_fwd"].amax_history)
            if getattr(meta.get("recipe"), "amax_history_len", None) != length:
                meta["recipe"] = DelayedScaling(amax_history_len=length)
        return meta

    @fp8_meta.setter
    def fp8_meta(self, meta: Fp8Meta) -> None:
        self._scales.meta = meta

    @property
    def fp8(self) -> bool:
        """Returns whether a call made now would run in FP8."""
        return state.active.state.enabled

    @property
    def fp8_calibration(self) -> bool:
        """Returns whether a call made now would calibrate."""
        return state.active.state.calibrating

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """Does nothing, because scales are made when they are first used, or loaded."""
