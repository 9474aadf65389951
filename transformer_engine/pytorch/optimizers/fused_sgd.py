"""Provides stochastic gradient descent with upstream's arguments."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.sgd import sgd

from .._torch import private
from .base import FusedOptimizer, check_not_negative, loss_from

__all__ = ["FusedSGD"]


class FusedSGD(FusedOptimizer):
    """Takes the steps of ``torch.optim.SGD`` with torch's multi-tensor kernels.

    Each loads the other's ``state_dict``.

    Args:
        params: The parameters, or groups of them.
        lr: The learning rate. It may be left out if each group has its own.
        momentum: The share of the last direction that is kept.
        dampening: The share of each gradient but the first that the momentum leaves out.
        weight_decay: The factor of the weight that is added to its gradient.
        nesterov: Whether to use Nesterov's momentum.
        wd_after_momentum: Whether the decay bypasses the momentum.
        materialize_master_grads: Changes nothing. It served Apex's AMP.
        set_grad_none: What ``zero_grad`` does by default.
    """

    _OPTIONS = ("wd_after_momentum",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool | None = None,
    ) -> None:
        self.wd_after_momentum = wd_after_momentum
        rates = {"lr": lr, "momentum": momentum, "dampening": dampening}
        defaults = rates | {"weight_decay": weight_decay, "nesterov": nesterov}
        super().__init__(params, defaults, set_grad_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, whose settings are checked first."""
        group = self.defaults | param_group
        if group["lr"] is None:
            raise ValueError("FusedSGD needs lr, as an argument or in each group.")
        check_not_negative(**{name: group[name] for name in ("lr", "momentum", "weight_decay")})
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("nesterov=True needs a positive momentum, and no dampening.")
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters that have a gradient, and returns what ``closure`` does."""
        loss = loss_from(closure)
        for group in self.param_groups:
            if params := [p for p in group["params"] if p.grad is not None]:
                self._update(params, group)
        return loss

    @torch.no_grad()
    def _update(self, params: list[Any], group: dict[str, Any]) -> None:
        settings = {name: group[name] for name in ("lr", "momentum", "dampening", "nesterov")}
        gradients, decay = [p.grad for p in params], group["weight_decay"]
        if self.wd_after_momentum and decay:
            private.multiply_each(params, 1 - group["lr"] * decay)
            decay = 0.0
        buffers = [self.state.get(p, {}).get("momentum_buffer") for p in params]
        is_sparse = any(gradient.is_sparse for gradient in gradients)
        sgd(params, gradients, buffers, is_sparse, weight_decay=decay, maximize=False, **settings)
        for param, buffer in zip(params, buffers) if group["momentum"] else ():
            self.state[param]["momentum_buffer"] = buffer
