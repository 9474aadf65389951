"""Holds what the fused optimizers add to torch's base class."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer

_TORCHS_ONLY = "amsgrad", "maximize"  # which a state_dict of torch's optimizers may have on


class FusedOptimizer(Optimizer):
    """An optimizer that keeps its options in copies, and loads what torch's optimizers saved."""

    _OPTIONS: tuple[str, ...] = ()  # the attributes that pickle and deepcopy keep

    def __init__(
        self, params: Iterable[Any], defaults: dict[str, Any], set_grad_none: bool | None
    ) -> None:
        self.set_grad_none = set_grad_none
        super().__init__(params, defaults)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Sets the gradients to None, or with ``set_to_none=False`` fills them with zeros."""
        super().zero_grad(self._sets_to_none(set_to_none))

    def _sets_to_none(self, asked: bool | None) -> bool:
        choices = {asked, self.set_grad_none} - {None}
        if len(choices) > 1:
            raise ValueError(
                f"zero_grad got set_to_none={asked}, but the optimizer was built with "
                f"set_grad_none={self.set_grad_none}. Leave one of them out."
            )
        return all(choices)

    def __getstate__(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("set_grad_none", *self._OPTIONS)}
        return super().__getstate__() | options

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also ends each ``load_state_dict``, whose groups may come from another class."""
        for name in _TORCHS_ONLY:
            if any(group.get(name) for group in state["param_groups"]):
                raise NotImplementedError(
                    f"This state was saved with {name}=True, which {type(self).__name__} does not "
                    "have. Load it into the optimizer that saved it."
                )
        defaults = state.get("defaults") or self.defaults
        missing = {name: value for name, value in defaults.items() if name != "differentiable"}
        groups = [missing | group for group in state["param_groups"]]
        super().__setstate__(state | {"param_groups": groups})


def loss_from(closure: Callable[[], Any] | None) -> Any:
    with torch.enable_grad():
        return None if closure is None else closure()


def check_not_negative(**values: Any) -> None:
    """Checks the numbers among ``values``. Reading a tensor could make the host wait."""
    for name, value in values.items():
        if not isinstance(value, torch.Tensor) and not value >= 0:
            raise ValueError(f"{name} must be 0 or more: got {value!r}.")
