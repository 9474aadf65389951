"""Keeps the lazy tensors that the program holds readable, once their weights have been updated."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..._torch import (
    autograd_state,
    backward_calls,
    data_assignments,
    optimizer_calls,
    private,
    tensor_state,
)
from ..._torch.transforms import unobserved
from ..platform.weak import WeakList
from . import edits, writes
from .materializing import state_of
from .scope import Scope
from .sources import Source


class KeptTensors(optimizer_calls.OptimizerWatcher):
    """Lists one model's scopes, and detaches their lazy tensors from its trained weights in time.

    An update may follow any backward, by any code, so that is the time. It is sooner if a hook on a
    weight could make the update, and an optimizer's step covers what was made since.
    """

    is_in_backward = False

    def __init__(self) -> None:
        self._scopes: WeakList[Scope] = WeakList()

    def add(self, scope: Scope) -> None:
        self._scopes.add(scope)
        optimizer_calls.watch(self)
        backward_calls.watch(self)
        data_assignments.watch(self, scope.host.device.where.type)

    def before_data_assignment(self, tensor: Tensor, source: Tensor) -> None:
        writes.expose(tensor, source)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.keep_all()

    def before_backward_call(self, roots: Sequence[Any]) -> list[RemovableHandle]:
        self._keep_all(True)
        return []

    def after_backward_call(self) -> None:
        self.keep_all()

    def backward_call_failed(self, error: BaseException) -> None:
        pass

    def keep_all(self) -> None:
        self._keep_all(False)

    @unobserved
    def _keep_all(self, is_before_backward: bool) -> None:
        if autograd_state.backward_id() is not None:
            return
        with private.no_torch_function():
            for scope in [each for each in self._scopes.alive() if not each.is_open]:
                for tensor in scope.alive():
                    sources = state_of(tensor).sources_to_be_updated()
                    if sources and (not is_before_backward or any(map(_is_hooked, sources))):
                        keep_values(tensor)
                    for source in state_of(tensor).sources.values() if is_before_backward else ():
                        source.let_go_of_a_weight()
            edits.settle_all()


def _is_hooked(source: Source) -> bool:
    return autograd_state.is_stepped_in_backward(tensor_state.view_base(source.tensor))


def keep_values(lazy: Tensor, is_a_clone: bool = False) -> None:
    """Computes it if that takes less memory than its sources, and otherwise keeps their values."""
    state = state_of(lazy)
    if lazy.nbytes <= sum(source.nbytes for source in set(state.sources.values())):
        state.evaluated(lazy)
        return
    for source in set(state.sources.values()) if is_a_clone else state.sources_to_be_updated():
        if source.is_as_recorded:
            source.offload_a_copy()
