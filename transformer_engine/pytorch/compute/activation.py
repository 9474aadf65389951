"""Computes the activation between two linear maps, with the casts for both."""

from typing import NamedTuple

from torch import Tensor

from .. import kernels
from ..kernels import Activation
from ..quantization.casts import Cast, Operand
from .linear import LinearOp

ACTIVATIONS = {
    "gelu": Activation("gelu", gated=False),
    "geglu": Activation("gelu", gated=True),
    "qgelu": Activation("qgelu", gated=False),
    "qgeglu": Activation("qgelu", gated=True),
    "relu": Activation("relu", gated=False),
    "reglu": Activation("relu", gated=True),
    "srelu": Activation("srelu", gated=False),
    "sreglu": Activation("srelu", gated=True),
    "silu": Activation("silu", gated=False),
    "swiglu": Activation("silu", gated=True),
}


class ActivationOp(NamedTuple):
    kind: Activation
    cast: Cast  # for the linear map that takes the result

    def forward(self, x: Tensor) -> Operand:
        return self.cast(kernels.activation(x, self.kind, self.cast.fused))

    def again(self, result: Operand) -> "ActivationOp":
        """Returns an op whose forward gives ``result`` again, and records nothing."""
        return ActivationOp(self.kind, self.cast.again(result))

    def backward(self, dy: Tensor, x: Tensor, before: LinearOp) -> tuple[Operand, Tensor | None]:
        """Returns what ``before.prepare_gradient`` would, for the map that produced ``x``."""
        cast = before.casts.grad()
        dx, dbias = kernels.activation_backward(dy, x, self.kind, cast.fused, before.needs.bias)
        return cast(dx, transposed=before.needs.weight), dbias

    def backward_and_replay(
        self, dy: Tensor, x: Tensor, before: LinearOp
    ) -> tuple[Operand, Tensor | None, Operand]:
        """Does what ``backward`` and then ``forward`` do, but reads ``x`` only once."""
        cast = before.casts.grad()
        dx, dbias, y = kernels.activation_backward_and_replay(
            dy, x, self.kind, cast.fused, before.needs.bias, self.cast.fused
        )
        return cast(dx, transposed=before.needs.weight), dbias, self.cast(y)


def fused_replay_share(x: Tensor, y: Operand) -> float | None:
    """Returns what a replay costs inside the backward kernel, as a share of one on its own.

    There it costs just the write.
    """
    return y.data.nbytes / (x.nbytes + y.data.nbytes) if kernels.uses_triton(x) else None
