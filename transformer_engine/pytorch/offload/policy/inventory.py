"""Counts a model's weights, gradients and optimizer state, from its parameters."""

import gc
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer

from ....common import mappings
from ..._torch import private
from ..params import offloaded_param
from ..params.offloader import ParamOffloader
from ..params.optimizers import OptimizerState, parameters_of
from ..params.sliced_steps import MOMENTS
from ..platform.settings import SMALLEST_MOVED
from ..platform.views import has_plain_storage, inner_tensors, tensors_in


class StaticBytes(NamedTuple):
    """The bytes of what outlives a pass."""

    weights: int
    gradients: int
    optimizer: int


class Census(NamedTuple):
    """One model's tensors at one moment."""

    whole: StaticBytes  # wherever they are, and with those that are still to come
    resident: StaticBytes  # on the device
    unmade_state: int  # the part of the whole that no optimizer has made yet
    largest_trained: int


class Inventory:
    """Takes a model's census, and owns what is expected of its gradients and optimizer state."""

    def __init__(self, offloader: ParamOffloader, optimizers: OptimizerState) -> None:
        self.is_trained = True  # as it is taken to be, unless it has run only without gradients
        self._has_run = self._has_trained = self._has_casts = self.has_had_gradients = False
        self.expects_state = True  # until an optimizer has stepped, two moments are expected
        self._offloader = offloader
        self._where = offloader.resources.device.where
        self.optimizers = optimizers

    def record_pass(self, trains: bool, is_under_autocast: bool) -> None:
        """Autocast's cached copies of the weights take the place of gradients."""
        self._has_run = True
        self._has_trained |= trains
        if is_under_autocast and not (self._has_trained or self._has_casts):
            self._has_casts = any(each.dtype == torch.float32 for each in self.trainable())
        self.is_trained = self._has_trained or self._has_casts

    def trainable(self) -> list[Tensor]:
        with private.no_torch_function():
            return [tensor for tensor in self._offloader.tensors if tensor.requires_grad]

    @property
    def is_forward_only(self) -> bool:
        """Tells whether no backward is to be expected: it has run without, or else is frozen."""
        if self._has_trained or self.has_had_gradients:
            return False
        return self._has_run or not self.trainable()

    def gradients_to_come(self) -> int:
        """Returns the bytes of gradients that the next backward will leave on the device."""
        leaving = set(map(id, self._offloader.gradients.chosen))
        with private.no_torch_function():
            trained = [t for t in self._offloader.tensors if t.requires_grad and t.is_leaf]
            return self._count(
                [p for p in trained if p.grad is None and id(p) not in leaving], False
            )[0]

    def census(self, is_arriving: bool = False) -> Census:
        """Counts what is on the CPU too, if the model ``is_arriving`` from there."""
        with private.no_torch_function():
            tensors, trained = self._offloader.tensors, self.trainable()
            made = [parameter.grad for parameter in trained if parameter.is_leaf]
            made = [gradient for gradient in made if gradient is not None]
            if self.has_had_gradients and not made:  # they have been used, by whatever means
                self.expects_state = False
            self.has_had_gradients |= bool(made)
            state = tensors_in(self.optimizers.states_of(trained))
            whole, resident = zip(
                *(self._count(kind, is_arriving) for kind in (tensors, made, state))
            )
            to_come = self._count(trained, is_arriving)[0] * self.is_trained
            expects_state = self.expects_state and not self.is_forward_only
            unmade = max(0, MOMENTS * to_come - whole[2]) * expects_state
            stepped = () if self.is_forward_only else trained
            sizes = [weight.nbytes for weight in stepped if has_plain_storage(weight)]
        expected = StaticBytes(whole[0], max(whole[1], to_come), whole[2] + unmade)
        return Census(expected, StaticBytes(*resident), unmade, max(sizes, default=0))

    def _count(self, tensors: Any, is_arriving: bool) -> tuple[int, int]:
        """Returns the bytes that belong on the device, and those of them that are there."""
        whole = resident = 0
        for tensor in tensors:
            if (handle := offloaded_param.handle_of(tensor)) is not None:
                whole += tensor.nbytes
                resident += 0 if handle.storage is None else tensor.nbytes
            elif has_plain_storage(tensor):
                is_here = tensor.device == self._where
                whole += tensor.nbytes if is_here or (is_arriving and tensor.is_cpu) else 0
                resident += _resident_bytes(tensor) if is_here else 0
            elif not nn.parameter.is_lazy(tensor):
                inner = self._count((inner_tensors(tensor) or {}).values(), is_arriving)
                whole, resident = whole + inner[0], resident + inner[1]
        return whole, resident

    def find_optimizers(self) -> list[Optimizer]:
        """Searches the heap, which takes a while, for those that may not have stepped yet."""
        found = [each for each in gc.get_objects() if issubclass(type(each), Optimizer)]
        own = set(map(id, self._offloader.tensors))
        return [each for each in found if not own.isdisjoint(map(id, parameters_of(each)))]

    def adam_state_bytes(self) -> int:
        """Returns the moments that torch's own Adam optimizers are sure to make."""
        adams = [each for each in self.find_optimizers() if type(each) in (Adam, AdamW)]
        weights: list[Tensor] = [weight for adam in adams for weight in parameters_of(adam)]
        with private.no_torch_function():
            return MOMENTS * sum(weight.nbytes for weight in weights if weight.requires_grad)


def _resident_bytes(tensor: Tensor) -> int:
    is_large = tensor.is_cpu and tensor.nbytes >= SMALLEST_MOVED and tensor.is_contiguous()
    if is_large and not tensor.untyped_storage().resizable():  # and so may be a file's
        return mappings.resident_bytes(tensor.data_ptr(), tensor.nbytes)
    return tensor.nbytes
