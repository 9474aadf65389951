"""Implements a norm and a linear map in one module."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.compiler import never_compiled
from ..common_types import DeviceLike, InitMethod, ProcessGroup, TrackerGetter
from ..options import check_other_options
from .function import fused_backward, fused_forward
from .normed import NormedModule, norm_gradients
from .saved import gemm_output, may_offload, must_stay, recomputable, restore, save, weight


class _LayerNormLinear(torch.autograd.Function):
    @fused_forward
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        x, gamma, beta, _, b, norm, (bound,), scope = inputs
        fc = bound.op
        ln_out, returned, mean, rstd = norm.forward(x, gamma, beta)
        y = fc.forward(ln_out, bound.operand, b)
        ctx.ops = norm, fc
        save(
            ctx,
            scope,
            x=may_offload(x, saved=fc.needs.input),
            mean=may_offload(mean, saved=fc.needs.input),
            rstd=may_offload(rstd, saved=fc.needs.input),
            gamma=weight(gamma, saved=fc.needs.input),
            beta=weight(beta, saved=False),
            w=weight(bound.operand, saved=fc.needs.input),
            b=weight(b, saved=False),
            w_param=must_stay(fc.parameters),
            ln_out=recomputable(
                ln_out, norm.replay(ln_out), "x", "gamma", "beta", saved=fc.needs.weight
            ),
            y=gemm_output(y, fc, "ln_out", "w", "b", saved=False),
        )
        return y, returned

    @fused_backward
    def backward(ctx: Any, dy: Tensor, dreturned: Tensor | None) -> tuple[Tensor | None, ...]:
        (norm, fc), take = ctx.ops, restore(ctx)
        grad, db = fc.prepare_gradient(dy)
        grad, dw = fc.backward(grad, take("ln_out"), take("w"))
        return *norm_gradients(norm, grad, dreturned, take), dw, db, None, None, None


class LayerNormLinear(NormedModule):
    """Applies a norm, then a linear map. The arguments that are not listed are :class:`Linear`'s.

    Args:
        eps: Added to the variance.
        normalization: ``"LayerNorm"`` or ``"RMSNorm"``.
        parallel_mode: ``"column"`` or None. A norm needs all of its features on one rank.
        return_layernorm_output: Whether the norm's output is returned too, as the last item.
        return_layernorm_output_gathered: Whether it is gathered first, under sequence parallelism.
        zero_centered_gamma: Whether the norm multiplies by ``1 + layer_norm_weight``.
    """

    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        get_rng_state_tracker: TrackerGetter | None = None,
        init_method: InitMethod | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        return_layernorm_output: bool = False,
        *,
        return_layernorm_output_gathered: bool = False,
        parameters_split: Sequence[str] | Mapping[str, int] | None = None,
        zero_centered_gamma: bool = False,
        device: DeviceLike = None,
        delay_wgrad_compute: bool = False,
        name: str | None = None,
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
        if parallel_mode == "row" and self.tp_size > 1:
            raise ValueError(
                "parallel_mode='row' would normalise each rank's features on their own. Use "
                "'column', or a separate norm and Linear."
            )
        self.use_bias, self.return_bias, self.parallel_mode = bias, return_bias, parallel_mode
        self.ub_name = other.get("ub_name")
        self._add_input_norm(
            in_features,
            (params_dtype, device),
            normalization=normalization,
            eps=eps,
            zero_centered_gamma=zero_centered_gamma,
            returned=return_layernorm_output,
            returned_gathered=return_layernorm_output_gathered,
        )
        self.in_features, self.out_features = self._add_projection(
            (in_features, out_features),
            (params_dtype, device),
            parallel_mode=parallel_mode,
            init_method=init_method,
            bias=bias,
            return_bias=return_bias,
            split=parameters_split,
        )
        self._add_wgrad_store(delay_wgrad_compute)

    @never_compiled
    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None, **other: Any) -> Any:
        """Returns ``out[, bias][, norm_out]``. The arguments are :meth:`Linear.forward`'s."""
        check_other_options(self, other)
        return self._run(_LayerNormLinear, inp, is_first_microbatch)

    def extra_repr(self) -> str:
        return (
            f"{self.normalization}, {self.in_features}, {self.out_features}, bias={self.use_bias}"
        )
