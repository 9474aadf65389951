"""Gradients that live in homes, and visit the device to be added to."""

import weakref
from collections.abc import Iterable, Mapping, Sequence

from torch import nn
from torch.utils.hooks import RemovableHandle

from ...torch_internals import no_torch_function, unobserved
from ..tensors.ledger import Kind
from . import clipping
from .lasting import LastingHandle
from .stand_in import StandIn, can_leave, stand_in_for
from .traffic import Traffic


class StreamedGradients:
    """Owns the choice of parameters whose gradients leave, and a hook on each.

    Autograd makes a new gradient as an ordinary tensor, and the hook puts a stand-in in its place.
    Later backwards add to that stand-in. Setting ``.grad`` to None frees its home for the next.
    """

    def __init__(self, traffic: Traffic) -> None:
        self.layers: Mapping[int, Sequence[nn.Parameter]] = {}
        self.slack = 0  # the bytes that may be on their way home while backward goes on
        self._traffic = traffic
        self._where = traffic.resources.device.where
        self._hooks: dict[int, tuple[nn.Parameter, RemovableHandle]] = {}

    @property
    def nbytes(self) -> int:
        """Once a backward has made them all."""
        with no_torch_function():
            return sum(parameter.nbytes for parameter, _ in self._hooks.values())

    def __contains__(self, parameter_id: object) -> bool:
        return parameter_id in self._hooks

    def handles(self, layer: int | None) -> list[LastingHandle]:
        with no_torch_function():
            gradients = [each.grad for each in self.layers.get(layer, ())]  # type: ignore[arg-type]
        return [each.handle for each in gradients if type(each) is StandIn]

    def start(self, layers: Mapping[int, Sequence[nn.Parameter]]) -> None:
        """Takes these in place of the earlier ones, which ``end_others`` then brings back."""
        self.layers = layers
        self.slack = max((sum(p.nbytes for p in each) for each in layers.values()), default=0)
        for parameter in (parameter for each in layers.values() for parameter in each):
            if id(parameter) not in self._hooks:
                hook = parameter.register_post_accumulate_grad_hook(_Hook(self))
                self._hooks[id(parameter)] = parameter, hook
            self.take(parameter)

    def end_others(self, coming_back: Iterable[nn.Parameter]) -> None:
        """Of the parameters that are no longer chosen, these get ordinary gradients again."""
        chosen = {id(parameter) for each in self.layers.values() for parameter in each}
        wanted = set(map(id, coming_back))
        for key, (parameter, hook) in list(self._hooks.items()):
            if key not in chosen:
                if key in wanted and type(parameter.grad) is StandIn:
                    parameter.grad = parameter.grad.settled()
                hook.remove()
                del self._hooks[key]

    @unobserved
    def take(self, parameter: nn.Parameter) -> None:
        """Has its gradient leave, and those before it that nothing holds any longer."""
        if can_leave(parameter.grad, self._where):
            assert parameter.grad is not None
            parameter.grad = stand_in_for(parameter.grad, Kind.STREAMED_GRADIENT, self._traffic)
        if type(gradient := parameter.grad) is StandIn:
            self._traffic.release(gradient.handle)
            if (call := self._traffic.norm_call) is not None:
                clipping.take_norm_on_leaving(gradient.handle, gradient.geometry, call)
        self._traffic.sweep(self.slack)


class _Hook:
    """A tensor's hooks are hidden from the garbage collector, so this one holds nothing."""

    def __init__(self, owner: StreamedGradients) -> None:
        self._owner = weakref.ref(owner)
        self.__torch_unserializable__ = True  # so that torch leaves it out of a pickle in silence

    def __call__(self, parameter: nn.Parameter) -> None:
        if (owner := self._owner()) is not None:
            owner.take(parameter)
