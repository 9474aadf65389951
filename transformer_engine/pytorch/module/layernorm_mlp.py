"""Implements a norm and a two-layer perceptron in one module."""

from typing import Any

import torch
from torch import Tensor

from .. import distributed
from .._torch.compiler import never_compiled
from ..common_types import DeviceLike, InitMethod, ProcessGroup, TrackerGetter
from ..compute.activation import ACTIVATIONS, ActivationOp, fused_replay_share
from ..options import check_choice, check_other_options, divide
from .function import fused_backward, fused_forward
from .normed import NormedModule, norm_gradients
from .saved import DROPPED, gemm_output, may_offload, must_stay, recomputable, restore, save, weight


class _LayerNormMLP(torch.autograd.Function):
    @fused_forward
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        x, gamma, beta, _, b1, _, b2, norm, (first, second), scope, activation = inputs
        fc1, act, fc2 = first.op, ActivationOp(activation, second.op.casts.input), second.op
        ln_out, returned, mean, rstd = norm.forward(x, gamma, beta)
        fc1_out = fc1.forward(ln_out, first.operand, b1)
        act_out = act.forward(fc1_out)
        y = fc2.forward(act_out, second.operand, b2)

        act = act.again(act_out)
        share = fused_replay_share(fc1_out, act_out) if fc2.needs.input else None
        ctx.ops = norm, fc1, act, fc2
        save(
            ctx,
            scope,
            x=may_offload(x, saved=fc1.needs.input),
            mean=may_offload(mean, saved=fc1.needs.input),
            rstd=may_offload(rstd, saved=fc1.needs.input),
            gamma=weight(gamma, saved=fc1.needs.input),
            beta=weight(beta, saved=False),
            w1=weight(first.operand, saved=fc1.needs.input),
            b1=weight(b1, saved=False),
            w2=weight(second.operand, saved=fc2.needs.input),
            b2=weight(b2, saved=False),
            w1_param=must_stay(fc1.parameters),
            w2_param=must_stay(fc2.parameters),
            ln_out=recomputable(
                ln_out, norm.replay(ln_out), "x", "gamma", "beta", saved=fc1.needs.weight
            ),
            fc1_out=gemm_output(fc1_out, fc1, "ln_out", "w1", "b1", saved=fc2.needs.input),
            act_out=recomputable(
                act_out, act.forward, "fc1_out", saved=fc2.needs.weight, fused_share=share
            ),
            y=gemm_output(y, fc2, "act_out", "w2", "b2", saved=False),
        )
        return y, returned

    @fused_backward
    def backward(ctx: Any, dy: Tensor, dreturned: Tensor | None) -> tuple[Tensor | None, ...]:
        (norm, fc1, act, fc2), take = ctx.ops, restore(ctx)
        grad_y, db2 = fc2.prepare_gradient(dy)
        act_out = take("act_out")
        if act_out is DROPPED:
            grad, _ = fc2.backward(grad_y, None, take("w2"))
            grad, db1, act_out = act.backward_and_replay(grad, take("fc1_out"), fc1)
            _, dw2 = fc2.backward(grad_y, act_out, None)
            del act_out
        else:
            grad, dw2 = fc2.backward(grad_y, act_out, take("w2"))
            del act_out
            grad, db1 = (None, None) if grad is None else act.backward(grad, take("fc1_out"), fc1)
        grad, dw1 = fc1.backward(grad, take("ln_out"), take("w1"))
        return *norm_gradients(norm, grad, dreturned, take), dw1, db1, dw2, db2, *[None] * 4


class LayerNormMLP(NormedModule):
    """Applies a norm, a linear map, an activation and a second linear map.

    The arguments that are not listed are :class:`LayerNormLinear`'s.

    Args:
        hidden_size: The features of the input and the output.
        ffn_hidden_size: The features between the activation and the second map.
        activation: gelu (the tanh form), qgelu, relu, srelu or silu, or their gated forms geglu,
            qgeglu, reglu, sreglu and swiglu. A gated one applies the function to the first half
            of this rank's features and multiplies by the second half.
        output_layer_init_method: Fills the second weight in place.
        set_parallel_mode: Whether the first map is column-parallel and the second row-parallel.
        checkpoint: Whether to save only the input, and run the module again in backward.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        return_bias: bool = False,
        get_rng_state_tracker: TrackerGetter | None = None,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        init_method: InitMethod | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        activation: str = "gelu",
        *,
        output_layer_init_method: InitMethod | None = None,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        set_parallel_mode: bool = False,
        zero_centered_gamma: bool = False,
        device: DeviceLike = None,
        name: str | None = None,
        delay_wgrad_compute: bool = False,
        checkpoint: bool = False,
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
        check_choice("activation", activation, ACTIVATIONS)
        divide(
            "ffn_hidden_size", ffn_hidden_size, "tp_size", self.tp_size if set_parallel_mode else 1
        )
        self.in_features = self.out_features = hidden_size
        self.activation, self.use_bias, self.return_bias = activation, bias, return_bias
        self.set_parallel_mode, self.checkpoint = set_parallel_mode, checkpoint
        where = params_dtype, device
        self._add_input_norm(
            hidden_size,
            where,
            normalization=normalization,
            eps=eps,
            zero_centered_gamma=zero_centered_gamma,
            returned=return_layernorm_output,
            returned_gathered=return_layernorm_output_gathered,
        )
        width = ffn_hidden_size * (2 if ACTIVATIONS[activation].gated else 1)
        self._add_projection(
            (hidden_size, width),
            where,
            parallel_mode="column" if set_parallel_mode else None,
            init_method=init_method,
            bias=bias,
            split=["fc1"],
        )
        self._add_projection(
            (ffn_hidden_size, hidden_size),
            where,
            parallel_mode="row" if set_parallel_mode else None,
            init_method=output_layer_init_method,
            bias=bias,
            return_bias=return_bias,
            split=["fc2"],
        )
        self._add_wgrad_store(delay_wgrad_compute)

    @never_compiled
    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        """Returns ``out[, bias][, norm_out]``. The arguments are :meth:`Linear.forward`'s."""
        arguments = _LayerNormMLP, inp, is_first_microbatch, ACTIVATIONS[self.activation]
        if self.checkpoint and torch.is_grad_enabled():
            return distributed.checkpoint(self._run, *arguments, use_reentrant=False)
        return self._run(*arguments)

    def extra_repr(self) -> str:
        return f"{self.normalization}, {self.in_features}, {self.activation}, bias={self.use_bias}"
