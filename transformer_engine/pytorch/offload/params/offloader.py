"""Puts one model's weights and gradients where a plan wants them."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ....common import system
from ..._torch import fsdp_shards, module_calls, private
from ..plan.placement import OffloadableBytes, Placement
from ..platform.terminal import Wait
from ..platform.threads import exclusive
from ..platform.views import tensors_of
from ..tensors.ledger import Kind
from ..tensors.resources import DeviceResources
from . import offloadable, weights
from .gradients import OffloadedGradients
from .host_room import HostWeights
from .offloadable import OffloadableParams
from .offloaded_param import handle_of
from .offloaded_tensor import OffloadedTensor
from .origin import Origin
from .persistent import PersistentHandle
from .prefetcher import LayerPrefetcher
from .transfer_queue import TransferQueue

_ByLayer = dict[int, list[nn.Parameter]]
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _on_the_shards(method: _Method) -> _Method:
    """Has it see FSDP2's shards as the parameters, and not the gathered ones of a forward."""

    @functools.wraps(method)
    def run(self: "ParamOffloader", *args: Any) -> Any:
        with fsdp_shards.as_sharded(self.model.module):
            return method(self, *args)

    return run  # type: ignore[return-value]


class LayeredModel(NamedTuple):
    """A model that was given to ``enable_offload``."""

    module: nn.Module
    layers: Sequence[nn.Module]
    may_copy: bool  # the user has let us move all of it, by naming a device


class ParamOffloader:
    """Owns one model's ``Placement``, and what is known of its parameters.

    The device's manager calls ``offload`` and then ``bring_back`` for a new plan. The driver calls
    ``refresh`` before each pass, since the user may have added, replaced or frozen parameters.
    Once anything is offloaded, the weights that stay are guarded too. That lets their cached casts
    be freed, and their copies be offloaded. The ``prefetcher`` does the rest during a pass.
    """

    def __init__(
        self, model: LayeredModel, queue: TransferQueue, resources: DeviceResources
    ) -> None:
        self.model, self.resources = model, resources
        self.placement = Placement()
        self.gradients = OffloadedGradients(queue, resources)
        self.prefetcher = LayerPrefetcher(queue, resources, self.gradients)
        self.tensors: list[Tensor] = []  # the model's parameters and buffers, as of the last look
        self.found = OffloadableParams([], [], [], [])
        self.outside: list[nn.Parameter] = []  # the weights that could leave, and are in no layer
        self.for_the_loss: list[nn.Parameter] = []  # those that it may use with no module's call
        self.sizes = OffloadableBytes()
        self.moved_away: set[int] = set()  # the layers that the user has taken off the device
        self._queue = queue
        self._where = resources.device.where
        self._looks: list[Any] | None = None
        self._placed: OffloadableParams | None = None  # as they were at the last complete placing
        self._origins: dict[int, Origin] = {}  # of weights that are ordinary ones for now
        self._accumulates = False  # some pass has begun with offloaded gradients

    @property
    def is_active(self) -> bool:
        return bool(self.prefetcher.guarded or self.prefetcher.outside or self.gradients.layers)

    @property
    def trained_outside(self) -> list[nn.Parameter]:
        return [weight for weight in self.outside if weight.requires_grad]

    def handles(self) -> list[PersistentHandle]:
        """Returns those of its weights and gradients."""
        tensors = [*self.tensors, *(tensor.grad for tensor in self.tensors if tensor.is_leaf)]
        return [handle for t in tensors if t is not None for handle in weights.handles_of(t)]

    def offloaded_weight_bytes(self) -> int:
        layers = *self.prefetcher.offloaded.values(), self.prefetcher.outside
        handles = {h for layer in layers for weight in layer for h in weights.handles_of(weight)}
        wanted = self._queue.is_wanted
        return sum(handle.nbytes for handle in handles if handle.storage is None or wanted(handle))

    def spilled_training_state(self) -> Counter[Kind]:
        """Returns the bytes on the disk that each step writes anew. Optimizers are the device's."""
        spilled: Counter[Kind] = Counter()
        for handle in self._queue.handles():
            is_ours = handle.resources is self.resources or handle.kind is Kind.STREAMED_STATE
            is_trained = handle.share_of_ram == "trained" or handle.kind > Kind.STREAMED_WEIGHT
            if is_ours and is_trained and handle.is_spilled:
                spilled[handle.kind] += handle.nbytes
        return spilled

    def backward_bytes(self) -> int:
        """Returns what a backward prefetches. A step's first needs less, but has the same plan."""
        self._accumulates |= any(map(self.gradients.handles, self.gradients.layers))
        return self.offloaded_weight_bytes() + self.gradients.nbytes * self._accumulates

    @_on_the_shards
    def other_owners(self) -> list[str]:
        """Returns the systems whose state was left alone, if a plan has looked at the model."""
        owners = offloadable.other_owners(self.model.module) if self._looks is not None else {}
        return sorted(set(owners.values()))

    @_on_the_shards
    def look(self) -> None:
        """Brings ``tensors``, ``found``, ``outside`` and ``sizes`` up to date."""
        module, layers, may_copy = self.model
        with private.no_torch_function():
            looks = [
                (id(p), p.requires_grad, p.is_cpu, p.dtype, type(p) is nn.Parameter)
                for p in module.parameters()
            ]
        if looks != self._looks:
            # A layer may come back without a call of to(), as when its weights are assigned.
            self.moved_away = {i for i in self.moved_away if self._is_away(layers[i])}
            self.found = offloadable.find(module, layers, self._where, may_copy)
            self.outside = offloadable.find_outside(module, layers, self._where, may_copy)
            self.for_the_loss = offloadable.but_for_embeddings(self.outside, module)
            sizes = self.found.sizes(self.outside)
            self.tensors, self.sizes, self._looks = tensors_of(module), sizes, looks

    def _is_away(self, layer: nn.Module) -> bool:
        return any(parameter.device != self._where for parameter in layer.parameters())

    def chosen(self, placement: Placement) -> tuple[_ByLayer, _ByLayer]:
        """Returns the parameters whose weights it offloads, and those whose gradients it does."""
        frozen, trained, with_gradients, _ = self.found
        leaving = {
            index: frozen[index] * (index in placement.frozen)
            + trained[index] * (index in placement.trained)
            for index in sorted(placement.frozen | placement.trained)
        }
        return leaving, {index: with_gradients[index] for index in sorted(placement.gradients)}

    # Placing

    @exclusive
    def refresh(self) -> None:
        """Offloads the new weights of the layers that are offloaded. Nothing comes back."""
        self.prefetcher.finish()
        self.resources.stores.host_buffers.record_pass()
        self.look()
        if self.found is not self._placed and not self.moved_away:
            layers = frozenset(self.prefetcher.offloaded)
            self.offload(self.placement._replace(frozen=layers, trained=layers))
            self._move_the_rest()

    def is_placed(self, placement: Placement) -> bool:
        is_the_same = placement == self.placement and self.found is self._placed
        return is_the_same or bool(self.moved_away)

    @exclusive
    def offload(self, placement: Placement) -> None:
        """Carries out the part of a placement that frees memory."""
        self.prefetcher.keep(None)
        self.prefetcher.finish()
        leaving, with_gradients = self.chosen(placement)
        guarded = dict(leaving)
        # With offload_weights, the plan for saved tensors takes the weights that stay.
        if placement != Placement() and not self.resources.settings.offload_weights:
            guarded = dict(enumerate(map(list.__add__, self.found.frozen, self.found.trained)))
        self.placement, self._placed = placement, None
        self.prefetcher.guarded, self.prefetcher.offloaded = guarded, leaving
        self.prefetcher.outside = self.outside * placement.outside
        self.gradients.start(with_gradients, self.trained_outside * placement.outside)
        self._take_outside()
        self._take_layers(leaving, "offloading weights")

    @exclusive
    @_on_the_shards
    def bring_back(self) -> None:
        """Carries out the rest of the placement."""
        guarded = self.prefetcher.guarded
        chosen = {id(p) for layer in (*guarded.values(), self.prefetcher.outside) for p in layer}
        for parameter in self.model.module.parameters():
            if id(parameter) not in chosen:
                self._end(parameter)
        self._take_layers(guarded.keys() - self.prefetcher.offloaded.keys(), "loading weights")
        if self.placement != Placement():
            self._move_the_rest()
        self._take_outside()
        self.gradients.end_others(self.model.module.parameters())
        self.look()
        self._placed = self.found

    def _take_layers(self, indices: Collection[int], title: str) -> None:
        with Wait(title) as wait:
            for index in wait.over(indices):
                self._take_layer(index)

    def _take_layer(self, index: int) -> None:
        """A layer from the host goes by way of the device, where some weights are quantised."""
        parameters, stores = self.prefetcher.guarded.get(index, ()), self.resources.stores
        leaving = set(map(id, self.prefetcher.offloaded.get(index, ())))
        in_ram = HostWeights(() if stores.pinned is None else parameters)
        with torch.inference_mode(False):
            weights.start_in_place(parameters, self._queue, self.resources)
            self._move([self.model.layers[index]])
            if stores.pinned is not None and (freed := in_ram.freed_bytes()):
                system.return_freed_memory()
                stores.pinned.record_freed(min(freed, sum(map(weights.nbytes_of, parameters))))
            with fsdp_shards.as_sharded(self.model.layers[index]):
                for weight in parameters:
                    self._start(weight, stays=id(weight) not in leaving)
            weights.offload_aliases(self.model.layers[index])
        for parameter in self.gradients.layers.get(index, ()):
            self.gradients.take(parameter)
        self._queue.evict_unused()

    @torch.inference_mode(False)
    def _take_outside(self) -> None:
        """Takes those that are on the device. A trainer may bring the others later."""
        if self.model.may_copy:
            weights.start_in_place(self.prefetcher.outside, self._queue, self.resources)
        for weight in self.prefetcher.outside:
            with fsdp_shards.as_sharded(self.model.module):
                self._start(weight, stays=False)
            self._queue.evict_unused()

    def _start(self, weight: nn.Parameter, stays: bool) -> None:
        weights.start(weight, self._queue, self.resources, stays)
        if (handle := handle_of(weight)) is not None:
            handle.origin = self._origins.pop(id(weight), handle.origin)

    def _end(self, weight: nn.Parameter) -> None:
        if (handle := handle_of(weight)) is not None and handle.origin is not None:
            self._origins[id(weight)] = handle.origin
        weights.end(weight)

    def forget_origins(self) -> None:
        """Closes the checkpoints that only later plans could have had a use for."""
        self._origins.clear()

    def _move_the_rest(self) -> None:
        module, layers, may_copy = self.model
        if may_copy and not self.placement.outside:  # a read is much faster than a cold mapping
            weights.start_in_place(self.outside, self._queue, self.resources)
            for weight in self.outside:
                self._end(weight)
        self._move([module] if may_copy else layers)

    @torch.inference_mode(False)
    def _move(self, modules: Iterable[nn.Module]) -> None:
        """Moves those that have tensors on the host, as a new adapter may. FSDP moves its own."""
        for module in modules if self._where.type != "cpu" else ():
            is_sharded = any(map(module_calls.is_fully_sharded, module.modules()))
            if not is_sharded and any(tensor.is_cpu for tensor in tensors_of(module)):
                module_calls.convert_tensors(module, lambda tensor: tensor.to(self._where))

    # What the user does to a layer

    def convert(
        self, index: int, convert: Callable[[Tensor], Tensor], run: Callable[[], None]
    ) -> None:
        """Calls ``run``, which converts the layer as ``to()`` does, and offloads it again."""
        self.convert_module(self.model.layers[index], convert, run)
        if self.is_active:
            self._place_again(index)

    def convert_module(
        self, module: nn.Module, convert: Callable[[Tensor], Tensor], run: Callable[[], None]
    ) -> None:
        """Does only the first of those. What is in no layer is placed again by the next pass."""
        self.prefetcher.keep(None)
        for parameter in module.parameters():
            gradient = parameter.grad
            probe = gradient.new_empty(0) if type(gradient) is OffloadedTensor else None
            if probe is not None and convert(probe).device != self._where:  # which it cannot take
                with private.no_torch_function():
                    Tensor.grad.__set__(parameter, gradient.real_tensor())  # type: ignore[union-attr]
        run()

    @exclusive
    def _place_again(self, index: int) -> None:
        if self._is_away(self.model.layers[index]):
            self.moved_away.add(index)
            self._queue.addressed = []  # its addresses are of no use now
            self._queue.evict_unused()
            return
        self.moved_away.discard(index)
        self._placed = None
        self._take_layer(index)

    @exclusive
    def move_to_the_host(self) -> None:
        """Ends the offloading of a model that the device cannot hold."""
        self.moved_away = set(range(len(self.model.layers)))
        self.prefetcher.guarded = self.prefetcher.offloaded = {}
        self.prefetcher.outside = []
        self.gradients.start({})
        self.gradients.end_others(())
        for parameter in self.model.module.parameters():
            gradient = parameter.grad
            weights.end_on_the_host(parameter)
            if type(gradient) is OffloadedTensor:
                parameter.data = parameter.data.cpu()
                parameter.grad = gradient.on_host().cpu()
        self.model.module.to("cpu")
