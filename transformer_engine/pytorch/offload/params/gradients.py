"""Offloads gradients as backward makes them, so that they are on the device only to be added to."""

import functools
import itertools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from ..._torch import backward_calls, fsdp_shards, module_calls
from ..._torch.compiler import never_compiled
from ..platform.threads import exclusive
from ..platform.views import has_plain_storage
from ..tensors.ledger import Kind
from ..tensors.resources import DeviceResources
from . import clipping
from .offloaded_param import param_of
from .offloaded_tensor import OffloadedTensor, can_be_offloaded, offloaded
from .persistent import PersistentHandle
from .state_slots import Attributes, Slot, slots_at
from .transfer_queue import TransferQueue
from .weights import nbytes_of

_COPIES_OF_UNREDUCED = 3  # that must fit: themselves, and perhaps their sums in float32


class OffloadedGradients:
    """Owns the choice of parameters whose gradients are offloaded, and the hooks on each.

    Autograd makes a gradient as an ordinary tensor, and a hook puts an offloaded one in its place.
    Later backwards add to that. Setting ``.grad`` to None frees its host buffer for the next.
    """

    def __init__(self, queue: TransferQueue, resources: DeviceResources) -> None:
        self.layers: Mapping[int, Sequence[nn.Parameter]] = {}
        self.chosen: Sequence[nn.Parameter] = ()  # those, and any that are in no layer
        self.nbytes = 0  # once a backward has made them all
        self.slack = 0  # the bytes that may be on their way to the host while backward goes on
        self._queue = queue
        self._resources = resources
        self._hook = _GradientHook(self)
        self._hooks: dict[int, tuple[nn.Parameter, list[RemovableHandle]]] = {}

    def handles(self, layer: int) -> list[PersistentHandle]:
        gradients = [own[key] for own, key in map(_slot_of, self.layers.get(layer, ()))]
        return [gradient.handle for gradient in gradients if type(gradient) is OffloadedTensor]

    def start(
        self, layers: Mapping[int, Sequence[nn.Parameter]], outside: Sequence[nn.Parameter] = ()
    ) -> None:
        """Takes these in place of the earlier ones, which ``end_others`` then brings back."""
        sizes = [sum(map(nbytes_of, layer)) for layer in layers.values()]
        self.layers, self.chosen = layers, [*itertools.chain(*layers.values()), *outside]
        self.nbytes, self.slack = sum(map(nbytes_of, self.chosen)), max(sizes, default=0)
        for parameter in self.chosen:
            if id(parameter) not in self._hooks:
                hooks = [
                    parameter.register_hook(_with_its_own_storage),
                    parameter.register_post_accumulate_grad_hook(self._hook),
                ]
                self._hooks[id(parameter)] = parameter, hooks
                # The user's hooks may read it on any stream, which only an offloaded tensor sees.
                module_calls.run_hook_first(parameter, self._hook)
            self.take(parameter)

    def end_others(self, coming_back: Iterable[nn.Parameter]) -> None:
        """Unhooks those that are no longer chosen, and hears of assignments to those that are."""
        chosen = set(map(id, self.chosen))
        for key, (parameter, hooks) in list(self._hooks.items()):
            if (param := param_of(parameter)) is not None:
                param.on_gradient = self._hook if key in chosen else None
            if key not in chosen:
                for hook in hooks:
                    hook.remove()
                del self._hooks[key]
        for parameter in coming_back:
            own, key = _slot_of(parameter)
            if id(parameter) not in chosen and type(own[key]) is OffloadedTensor:
                own[key] = own[key].released().to(parameter.device)

    @exclusive
    def take(self, parameter: nn.Parameter) -> None:
        """Offloads its gradient, and the earlier ones that nothing holds any longer."""
        own, key = _slot_of(parameter)
        if key != "grad" and (apart := _with_its_own_storage(own[key])) is not None:
            own[key] = apart  # FSDP makes a module's gradients in one buffer
        gradient = self._offloaded(own[key])
        if type(gradient) is OffloadedTensor and gradient.device == parameter.device:
            own[key] = gradient
            self._queue.drop_wishes_for(gradient.handle)
            if (call := self._queue.norm_call) is not None:
                clipping.take_norm_on_offload(gradient.handle, gradient.geometry, call)
        self._queue.evict_unused(self.slack)

    def _offloaded(self, gradient: Any) -> Any:
        if not can_be_offloaded(gradient, self._queue.device.where):
            return gradient
        return offloaded(gradient, Kind.STREAMED_GRADIENT, self._queue, self._resources)

    def offload_unreduced(self, model: nn.Module) -> list[RemovableHandle]:
        """Hooks the parameters whose gradients FSDP2 is to keep whole, unless there is room.

        It does so in all of a step's microbatches but the last, which no plan knows beforehand.
        """
        parameters = fsdp_shards.unreduced_in(model)
        nbytes = _COPIES_OF_UNREDUCED * sum(parameter.nbytes for parameter in parameters)
        if not parameters or (not self.layers and nbytes <= self._queue.available()):
            return []
        return [each.register_post_accumulate_grad_hook(self._hook) for each in parameters]

    def offload_partial_sums(
        self, roots: Sequence[Any], parameters: Iterable[Tensor]
    ) -> list[RemovableHandle]:
        """Hooks the nodes that each make one part of a gradient, as two forwards' nodes do.

        Autograd keeps the first part out of sight until the last arrives, a whole pass later.
        """
        # A part of a gradient that stays, and is yet to be made, only takes that one's place.
        ours = {id(p) for p in parameters if id(p) in self._hooks or p.grad is not None}
        senders = backward_calls.nodes_behind(roots)
        pending = [node for node in senders if id(getattr(node, "variable", None)) in ours]
        hooks = []
        while pending:
            parts = senders[pending.pop()]
            for node, place in parts:
                if len(parts) > 1:
                    hooks.append(node.register_hook(functools.partial(self._offload_part, place)))
                if len(node.next_functions) == 1:  # a view or a cast of the weight
                    pending.append(node)
        return hooks

    @exclusive
    def _offload_part(self, place: int, gradients: Sequence[Any], _: Any) -> tuple[Any, ...]:
        self._queue.evict_unused(self.slack)
        return *gradients[:place], self._offloaded(gradients[place]), *gradients[place + 1 :]


def _slot_of(parameter: nn.Parameter) -> Slot:
    """Returns what holds its gradient's memory, which for a shard is the local tensor."""
    if hasattr(parameter, "device_mesh"):
        return slots_at(Attributes(parameter), "grad")[0]
    return Attributes(parameter), "grad"


@unserializable_hook
@never_compiled
def _with_its_own_storage(gradient: Tensor | None) -> Tensor | None:
    """Autograd would adopt a slice of one buffer, as grouped experts give, and none could leave."""
    is_plain = type(gradient) is Tensor and has_plain_storage(gradient)
    if gradient is not None and is_plain and gradient.nbytes < gradient.untyped_storage().nbytes():
        return gradient.clone()
    return None


class _GradientHook:
    """A tensor's hooks are hidden from the garbage collector, so this one holds nothing."""

    def __init__(self, owner: OffloadedGradients) -> None:
        self._owner = weakref.ref(owner)
        self.__torch_unserializable__ = True  # so that torch leaves it out of a pickle in silence

    def __call__(self, parameter: nn.Parameter) -> None:
        if (owner := self._owner()) is not None:
            owner.take(parameter)
