"""Knows which optimizers can be stepped a slice of their parameters at a time, and how."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer

from ..._torch import optimizer_calls, private

MOMENTS = 2  # that an optimizer is taken to keep for each weight, until it has stepped
_TORCHS = "Adadelta Adafactor Adagrad Adam Adamax ASGD Muon NAdam RAdam RMSprop Rprop SGD"

Update = Callable[[list[dict[str, Any]]], object]  # steps the parameters in copies of the groups


class SlicedStep:
    """Steps an optimizer that treats each parameter alone, by calling it on each slice."""

    can_be_compiled = True

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def has_work_for(self, parameter: Tensor) -> bool:
        return parameter.grad is not None

    def gradient_of(self, parameter: Tensor) -> Tensor | None:
        return parameter.grad

    @contextlib.contextmanager
    def taking(self, *args: Any, **kwargs: Any) -> Iterator[Update]:
        """Surrounds the slices of one step, given its arguments after the closure."""
        optimizer, step = self._optimizer, optimizer_calls.bare_step(self._optimizer)
        yield lambda groups: step(optimizer_calls.twin_of(optimizer, groups), *args, **kwargs)


class _FusedAdamStep(SlicedStep):
    """``FusedAdam`` counts steps by group, so it says itself what is done only once."""

    can_be_compiled = False

    def has_work_for(self, parameter: Tensor) -> bool:
        return self._optimizer._has_work_for(parameter)

    def gradient_of(self, parameter: Tensor) -> Tensor | None:
        return self._optimizer._gradient_of(parameter)

    def taking(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer._stepping(*args, **kwargs)


_KNOWN = {
    **{("torch", name): SlicedStep for name in _TORCHS.split()},
    ("transformers", "Adafactor"): SlicedStep,
    ("transformer_engine", "FusedSGD"): SlicedStep,
    ("transformer_engine", "FusedAdam"): _FusedAdamStep,
}


def sliced_step_of(optimizer: Optimizer) -> SlicedStep | None:
    kind = _KNOWN.get(optimizer_calls.step_name(optimizer))
    return None if kind is None or optimizer.defaults.get("differentiable") else kind(optimizer)


def state_bytes(optimizer: Optimizer, parameter: Tensor) -> int:
    """Returns what the optimizer is expected to keep for the parameter."""
    with private.no_torch_function():
        if (exact := getattr(optimizer, "_state_bytes", None)) is not None:
            return exact(parameter)
        return MOMENTS * parameter.nbytes
