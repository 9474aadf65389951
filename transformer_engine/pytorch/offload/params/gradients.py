"""Gradients that live in homes, and visit the device to be added to."""

import weakref
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from ..._torch import private
from ..._torch.transforms import unobserved
from ..platform.views import has_plain_storage
from ..tensors.ledger import Kind
from . import clipping
from .offloaded_tensor import OffloadedTensor, can_leave, offloaded_tensor_for
from .persistent import PersistentHandle
from .transfer_queue import TransferQueue


class OffloadedGradients:
    """Owns the choice of parameters whose gradients leave, and the hooks on each.

    Autograd makes a new gradient as an ordinary tensor, and a hook puts a stand-in in its place.
    Later backwards add to that stand-in. Setting ``.grad`` to None frees its home for the next.
    """

    def __init__(self, queue: TransferQueue) -> None:
        self.layers: Mapping[int, Sequence[nn.Parameter]] = {}
        self.slack = 0  # the bytes that may be on their way home while backward goes on
        self._queue = queue
        self._where = queue.resources.device.where
        self._hooks: dict[int, tuple[nn.Parameter, list[RemovableHandle]]] = {}

    @property
    def nbytes(self) -> int:
        """Once a backward has made them all."""
        with private.no_torch_function():
            return sum(parameter.nbytes for parameter, _ in self._hooks.values())

    def __contains__(self, parameter_id: object) -> bool:
        return parameter_id in self._hooks

    def handles(self, layer: int | None) -> list[PersistentHandle]:
        with private.no_torch_function():
            gradients = [each.grad for each in self.layers.get(layer, ())]  # type: ignore[arg-type]
        return [each.handle for each in gradients if type(each) is OffloadedTensor]

    def start(self, layers: Mapping[int, Sequence[nn.Parameter]]) -> None:
        """Takes these in place of the earlier ones, which ``end_others`` then brings back."""
        self.layers = layers
        self.slack = max((sum(p.nbytes for p in each) for each in layers.values()), default=0)
        for parameter in (parameter for each in layers.values() for parameter in each):
            if id(parameter) not in self._hooks:
                hooks = [
                    parameter.register_hook(_with_its_own_storage),
                    parameter.register_post_accumulate_grad_hook(_Hook(self)),
                ]
                self._hooks[id(parameter)] = parameter, hooks
            self.take(parameter)

    def end_others(self, coming_back: Iterable[nn.Parameter]) -> None:
        """Of the parameters that are no longer chosen, these get ordinary gradients again."""
        chosen = {id(parameter) for each in self.layers.values() for parameter in each}
        wanted = set(map(id, coming_back))
        for key, (parameter, hooks) in list(self._hooks.items()):
            if key not in chosen:
                if key in wanted and type(parameter.grad) is OffloadedTensor:
                    parameter.grad = parameter.grad.settled()
                for hook in hooks:
                    hook.remove()
                del self._hooks[key]

    @unobserved
    def take(self, parameter: nn.Parameter) -> None:
        """Has its gradient leave, and those before it that nothing holds any longer."""
        if can_leave(parameter.grad, self._where):
            assert parameter.grad is not None
            parameter.grad = offloaded_tensor_for(
                parameter.grad, Kind.STREAMED_GRADIENT, self._queue
            )
        if type(gradient := parameter.grad) is OffloadedTensor:
            self._queue.release(gradient.handle)
            if (call := self._queue.norm_call) is not None:
                clipping.take_norm_on_leaving(gradient.handle, gradient.geometry, call)
        self._queue.evict_unused(self.slack)


@unserializable_hook
def _with_its_own_storage(gradient: Tensor | None) -> Tensor | None:
    """Autograd would adopt a slice of one buffer, as grouped experts give, and none could leave."""
    is_plain = type(gradient) is Tensor and has_plain_storage(gradient)
    if gradient is not None and is_plain and gradient.nbytes < gradient.untyped_storage().nbytes():
        return gradient.clone()
    return None


class _Hook:
    """A tensor's hooks are hidden from the garbage collector, so this one holds nothing."""

    def __init__(self, owner: OffloadedGradients) -> None:
        self._owner = weakref.ref(owner)
        self.__torch_unserializable__ = True  # so that torch leaves it out of a pickle in silence

    def __call__(self, parameter: nn.Parameter) -> None:
        if (owner := self._owner()) is not None:
            owner.take(parameter)
