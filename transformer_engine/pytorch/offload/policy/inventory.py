"""What a model keeps on a device between passes: weights, gradients and optimizer state."""

import functools
import gc
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ..._torch import private
from ..._torch.compiler import never_compiled
from ..params import offloaded_param
from ..platform.views import has_plain_storage, inner_tensors, tensors_in, tensors_of

MOMENTS = 2  # that an optimizer is taken to keep for each weight, until one has been seen


class Holdings(NamedTuple):
    """Bytes on one device."""

    weights: int
    gradients: int
    optimizer: int


class Inventory:
    """Owns the list of a model's optimizers, each of which it finds when that first steps."""

    def __init__(self, model: nn.Module) -> None:
        self.after_step: Callable[[], None] = lambda: None
        self._model = weakref.ref(model)
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._strangers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._has_had_gradients = False
        self.expects_state = True
        _listen(self)

    def holdings(self, where: torch.device) -> Holdings:
        model = self._model() or nn.Module()
        with private.no_torch_function():
            gradients = [each.grad for each in model.parameters() if each.grad is not None]
            return Holdings(
                bytes_on(where, tensors_of(model)),
                bytes_on(where, gradients),
                bytes_on(where, tensors_in([[*each.state.values()] for each in self._optimizers])),
            )

    def missing_gradients(self, where: torch.device, leaving: Container[int] = ()) -> int:
        """That a backward will add, but for those of the parameters with these ids."""
        with private.no_torch_function():
            trained = [each for each in self._parameters() if each.requires_grad]
            missing = [each for each in trained if each.grad is None]
            if len(missing) < len(trained):
                self._has_had_gradients = True
            elif self._has_had_gradients:  # they have been used, by whatever means
                self.expects_state = False
            return _bytes_of(where, [each for each in missing if id(each) not in leaving])

    def missing_state(self, where: torch.device) -> int:
        """That an optimizer has yet to make, unless it has loaded some."""
        if not self.expects_state:
            return 0
        with private.no_torch_function():
            trained = [each for each in self._parameters() if each.requires_grad]
            return MOMENTS * _bytes_of(where, trained)

    def largest_trained(self) -> int:
        with private.no_torch_function():
            trained = [each for each in self._parameters() if each.requires_grad]
            return max((each.nbytes for each in trained if has_plain_storage(each)), default=0)

    def record_backward(self) -> None:
        self._has_had_gradients = True

    def awaits_an_optimizer(self) -> bool:
        """Whether one has been made for the model, and has yet to step. This takes a while."""
        return not self._optimizers and bool(self._find_optimizers())

    def adam_state_bytes(self) -> int:
        """The moments that torch's own Adam optimizers are sure to make. This takes a while."""
        adams = [each for each in self._find_optimizers() if type(each) in (Adam, AdamW)]
        weights = (p for each in adams for group in each.param_groups for p in group["params"])
        with private.no_torch_function():
            return MOMENTS * sum(each.nbytes for each in weights if each.requires_grad)

    def _find_optimizers(self) -> list[Optimizer]:
        found = [each for each in gc.get_objects() if issubclass(type(each), Optimizer)]
        return list(filter(self._trains_the_model, found))

    def record_step(self, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers:
            if optimizer in self._strangers or not self._trains_the_model(optimizer):
                self._strangers.add(optimizer)
                return
            self._optimizers.add(optimizer)
        self.expects_state = False
        self.after_step()

    def _parameters(self) -> list[nn.Parameter]:
        model = self._model()
        return [] if model is None else list(model.parameters())

    def _trains_the_model(self, optimizer: Optimizer) -> bool:
        own = set(map(id, self._parameters()))
        groups = vars(optimizer).get("param_groups", ())
        return any(id(each) in own for group in groups for each in group["params"])


def _bytes_of(where: torch.device, parameters: Sequence[Tensor]) -> int:
    """Counting those that stream, or that are on their way from the host."""
    plain = [each for each in parameters if has_plain_storage(each)]
    others = [each for each in parameters if not has_plain_storage(each)]
    return sum(each.nbytes for each in plain) + bytes_on(where, others)


def bytes_on(where: torch.device, tensors: Iterable[Tensor]) -> int:
    total = 0
    for tensor in tensors:
        if offloaded_param.handle_of(tensor) is not None:
            continue
        if has_plain_storage(tensor):
            total += tensor.nbytes if tensor.device == where else 0
        elif not nn.parameter.is_lazy(tensor):
            total += bytes_on(where, (inner_tensors(tensor) or {}).values())
    return total


_inventories: weakref.WeakSet[Inventory] = weakref.WeakSet()


def _listen(inventory: Inventory) -> None:
    """For as long as it lives."""
    _register_hook()
    _inventories.add(inventory)


@functools.cache
def _register_hook() -> None:
    register_optimizer_step_post_hook(_after_any_step)


@never_compiled
def _after_any_step(optimizer: Optimizer, *call: Any) -> None:
    for inventory in list(_inventories):
        inventory.record_step(optimizer)
