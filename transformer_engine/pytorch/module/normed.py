"""Holds what the two modules that begin with a norm share."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import cpu_offload, kernels
from ..compute.norm import NormOp
from ..distributed.collectives import Gather
from ..options import check_choice
from . import tiled
from .delayed import LinearMapsModule
from .function import in_dtype
from .owner import Placement
from .projection import BoundProjection


class NormedModule(LinearMapsModule):
    """This is the base of modules that apply a norm and then one or two linear maps."""

    layer_norm_weight: Tensor
    layer_norm_bias: Tensor | None
    in_features: int
    save_original_input = True  # Megatron sets this, but the norm's input is never cast to FP8

    def _add_input_norm(
        self,
        features: int,
        where: Placement,
        *,
        normalization: str,
        eps: float,
        zero_centered_gamma: bool,
        returned: bool,
        returned_gathered: bool,
    ) -> None:
        check_choice("normalization", normalization, ("LayerNorm", "RMSNorm"))
        self.normalization, self.eps = normalization, eps
        self.zero_centered_gamma = zero_centered_gamma
        self.return_layernorm_output = returned
        self.return_layernorm_output_gathered = returned_gathered
        rms = normalization == "RMSNorm"
        self._add_norm("layer_norm_", (features,), where, rms=rms, centered=zero_centered_gamma)
        if rms:
            self.layer_norm_bias = None

    def _run(self, function: Any, inp: Tensor, is_first_microbatch: bool | None, *more: Any) -> Any:
        """Applies ``function(x, gamma, beta, *weights_and_biases, norm, bound, scope, *more)``."""
        x = self._as_rows(inp, self.in_features)
        gamma, beta = in_dtype(self.layer_norm_weight, x.dtype), self.layer_norm_bias
        beta = None if beta is None else in_dtype(beta, x.dtype)
        kind = kernels.Norm(self.normalization == "RMSNorm", self.eps, self.zero_centered_gamma)
        bound: Sequence[BoundProjection] = ()
        if (maps := self._plain_maps(x)) is not None:
            y = tiled.norm(x, gamma, beta, kind)
            ln_out = y if self.return_layernorm_output else None
            if len(maps) > 1:
                y = tiled.linear_and_activation(y, *maps[0], *more)
            y = tiled.linear(y, *maps[-1])
        else:
            x = cpu_offload.materialized(x)
            is_trained = (
                x.requires_grad or gamma.requires_grad or (beta is not None and beta.requires_grad)
            )
            bound = self._bind(x, is_trained, is_first_microbatch)
            norm = NormOp(kind, bound[0].op.casts.input, self.return_layernorm_output)
            parameters = [tensor for fc in bound for tensor in (fc.weight, fc.bias)]
            y, ln_out = function.apply(x, gamma, beta, *parameters, norm, bound, self._scope, *more)
        results = self._shaped(y, inp, bound)
        if ln_out is not None:
            results.append(self._gathered_if_asked(ln_out.view(inp.shape), bound))
        return tuple(results) if len(results) > 1 else results[0]

    def _gathered_if_asked(self, ln_out: Tensor, bound: Sequence[BoundProjection]) -> Tensor:
        group = bound[0].op.layout.input_gatherer if bound else None
        if group is None or not self.return_layernorm_output_gathered:
            return ln_out
        return Gather.apply(ln_out, group, True)


def norm_gradients(
    norm: NormOp, grad: Tensor | None, grad_of_returned: Tensor | None, take: Any
) -> tuple[Tensor | None, ...]:
    """Returns the gradients of x, gamma and beta.

    They are None if nothing before the GEMM is trained.
    """
    if grad is None:
        return None, None, None
    if grad_of_returned is not None:
        grad += grad_of_returned
    return norm.backward(grad, take("x"), take("gamma"), take("mean"), take("rstd"))
