"""Implements the linear module."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import cpu_offload
from .._torch.compiler import never_compiled
from ..common_types import DeviceLike, InitMethod, ProcessGroup, TrackerGetter
from ..options import check_other_options
from . import tiled
from .delayed import LinearMapsModule
from .function import fused_backward, fused_forward
from .projection import BoundProjection
from .saved import gemm_output, may_offload, must_stay, recomputable, restore, save, weight


class _Linear(torch.autograd.Function):
    @fused_forward
    def forward(
        ctx: Any,
        x: Tensor,
        w: Tensor,
        b: Tensor | None,
        bound: BoundProjection,
        saves_original: bool,
        scope: str,
    ) -> Tensor:
        fc = ctx.op = bound.op
        x_cast = fc.casts.input(x)
        y = fc.forward(x_cast, bound.operand, b)
        if saves_original and fc.casts.is_fp8 and fc.needs.weight:
            ctx.cast = fc.casts.input.again(x_cast)
            xs = {"x": may_offload(x), "x_fp8": recomputable(x_cast, ctx.cast, "x", saved=False)}
        else:
            ctx.cast, xs = None, {"x": may_offload(x_cast, saved=fc.needs.weight)}
        save(
            ctx,
            scope,
            **xs,
            w=weight(bound.operand, saved=fc.needs.input),
            b=weight(b, saved=False),
            w_param=must_stay(fc.parameters),
            y=gemm_output(y, fc, [*xs][-1], "w", "b", saved=False),
        )
        return y

    @fused_backward
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        fc, take = ctx.op, restore(ctx)
        grad, db = fc.prepare_gradient(dy)
        x = take("x") if ctx.cast is None else ctx.cast(take("x"))
        dx, dw = fc.backward(grad, x, take("w"))
        return dx, dw, db, None, None, None


class Linear(LinearMapsModule):
    """Computes ``y = x @ weight.T + bias``.

    Args:
        in_features: The size of the input's last dimension, over all ranks.
        out_features: The size of the output's last dimension, over all ranks.
        sequence_parallel: Whether a column map's input, or a row map's output, is sharded along
            its first dimension.
        fuse_wgrad_accumulation: Whether the weight's gradient is added to ``weight.main_grad``.
        tp_group: The tensor-parallel ranks.
        tp_size: Their number, if the group comes later, by ``set_tensor_parallel_group``.
        get_rng_state_tracker: Returns the tracker to initialise the weight under.
        rng_tracker_name: Which of that tracker's streams to use.
        init_method: Fills the weight in place. The default is normal, with deviation 0.023.
        bias: Whether there is a bias.
        return_bias: Whether to return ``(y, bias)`` and leave the addition to the caller.
        params_dtype: The parameters' dtype. ``dtype`` means the same.
        parallel_mode: ``"column"`` shards the output features, and ``"row"`` the input features.
        parameters_split: Names, or names with sizes, that split the output features into
            parameters ``<name>_weight`` and ``<name>_bias``.
        device: Where to put the parameters: by default the GPU if there is one.
        delay_wgrad_compute: Whether backward leaves the gradients of the weight, and of a bias that
            the module adds, for :meth:`backward_dw`.
        save_original_input: Whether to save the input itself, and not its FP8 cast. That pays if
            something else saves or recomputes the input anyway. It may be set later.
        name: What offloading reports call this module.
    """

    weight: Tensor
    bias: Tensor
    save_original_input = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        get_rng_state_tracker: TrackerGetter | None = None,
        *,
        rng_tracker_name: str | None = None,
        init_method: InitMethod | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        parameters_split: Sequence[str] | Mapping[str, int] | None = None,
        device: DeviceLike = None,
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
        self.use_bias, self.return_bias, self.parallel_mode = bias, return_bias, parallel_mode
        self.save_original_input = save_original_input
        self.ub_name = other.get("ub_name")
        self.in_features, self.out_features = self._add_projection(
            (in_features, out_features),
            (params_dtype or dtype, device),
            parallel_mode=parallel_mode,
            init_method=init_method,
            bias=bias,
            return_bias=return_bias,
            split=parameters_split,
            tracker_name=rng_tracker_name,
        )
        self._add_wgrad_store(delay_wgrad_compute)

    @never_compiled
    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None, **other: Any) -> Any:
        """Maps ``[..., in_features]`` to ``[..., out_features]``.

        Args:
            inp: The input.
            is_first_microbatch: True casts the weight to FP8 afresh and overwrites
                ``main_grad``. False reuses that cast and adds. None caches nothing and adds.
        """
        check_other_options(self, other)
        x = self._as_rows(inp, self.in_features)
        if (maps := self._plain_maps(x)) is not None:
            results = self._shaped(tiled.linear(x, *maps[0]), inp, ())
        else:
            x = cpu_offload.materialized(x)
            (fc,) = bound = self._bind(x, x.requires_grad, is_first_microbatch)
            y = _Linear.apply(x, fc.weight, fc.bias, fc, self.save_original_input, self._scope)
            results = self._shaped(y, inp, bound)
        return tuple(results) if self.return_bias else results[0]

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.use_bias}"
