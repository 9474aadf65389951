"""Puts a model's weights, gradients and optimizer state where the policy wants them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ....common import system
from ..._torch import module_calls, optimizer_calls, private, subclasses
from ..._torch.transforms import unobserved
from ..plan.placement import OffloadableBytes, Placement, spread
from ..platform.views import tensors_of
from ..tensors.ledger import Kind
from ..tensors.resources import DeviceResources
from . import guard, host_room, offloadable, weights
from .casts import Casts
from .gradients import OffloadedGradients
from .host_room import HostWeights
from .offloadable import OffloadableParams, nbytes_of
from .offloaded_tensor import OffloadedTensor
from .optimizers import OptimizerState
from .prefetcher import LayerPrefetcher
from .transfer_queue import TransferQueue

_ByLayer = dict[int, list[nn.Parameter]]


class ParamOffloader:
    """Owns one model's ``Placement``, and what is known of its parameters.

    The frontend calls ``place``, and ``refresh`` before each pass, since the user may have added,
    replaced, frozen or thawed parameters. ``prefetcher`` does the rest during a pass.
    """

    def __init__(
        self,
        resources: DeviceResources,
        model: nn.Module,
        layers: Sequence[nn.Module],
        free_bytes: Callable[[], float],
        may_copy: bool,
    ) -> None:
        """See ``belongings.find`` for ``may_copy``."""
        subclasses.allow_in_foreach(OffloadedTensor, like=Tensor)
        self.placement = Placement()
        self.queue = TransferQueue(resources, free_bytes)
        self._resources = resources
        self._where = resources.device.where
        self._model = model
        self._layers = layers
        self._may_copy = may_copy
        self._casts = Casts()
        self.gradients = OffloadedGradients(self.queue)
        self.prefetcher = LayerPrefetcher(self.queue, self.gradients, self._casts)
        self.optimizers = OptimizerState(
            self.queue, lambda: self._belongings().stepped, self._names
        )
        self._found: tuple[list[Any], list[nn.Parameter], OffloadableParams] | None = None
        self._placed: OffloadableParams | None = None  # as they were at the latest complete placing
        self._accumulates = False  # some pass has begun with gradients at home
        self._moved_away: set[int] = set()  # the layers that the user has taken off the device

    @property
    def has_turns(self) -> bool:
        """Whether any layer needs a visit."""
        return bool(self.prefetcher.streamed or self.prefetcher.trained or self.gradients.layers)

    @property
    def weight_bytes(self) -> int:
        """That live off the device."""
        return self.queue.homed_bytes(Kind.STREAMED_WEIGHT)

    @property
    def state_bytes(self) -> int:
        """Of the optimizers', that live off the device."""
        return self.queue.homed_bytes(Kind.STREAMED_STATE)

    def backward_bytes(self) -> int:
        """That a backward fetches. The first of a step fetches less, but one plan serves all."""
        self._accumulates |= self.queue.homed_bytes(Kind.STREAMED_GRADIENT) > 0
        return self.weight_bytes + self.gradients.nbytes * self._accumulates

    def _names(self) -> dict[int, str]:
        return {id(parameter): name for name, parameter in self._model.named_parameters()}

    def _belongings(self) -> OffloadableParams:
        parameters = list(self._model.parameters())
        with private.no_torch_function():
            looks = [(id(each), each.requires_grad, each.is_cpu, each.dtype) for each in parameters]
        if self._found is None or self._found[0] != looks:
            found = offloadable.find(self._model, self._layers, self._where, self._may_copy)
            self._found = looks, parameters, found
        return self._found[2]

    def sizes(self) -> OffloadableBytes:
        found = self._belongings()
        frozen, trained, gradients = (
            tuple(sum(map(nbytes_of, parameters)) for parameters in kind) for kind in found[:3]
        )
        return OffloadableBytes(
            frozen, trained, gradients, self.optimizers.nbytes(), sum(map(nbytes_of, found.stepped))
        )

    def others(self) -> list[str]:
        """The systems whose state is left alone."""
        return sorted(set(offloadable.other_owners(self._model).values()))

    # Placing

    def check_room(
        self, placement: Placement, saved_bytes: int = 0, unsure_bytes: Callable[[], int] = int
    ) -> None:
        """Raises unless RAM and the disk can hold the placement and so many saved tensors.

        ``unsure_bytes`` says how much of its state may never be made.
        """
        if placement == Placement() and not saved_bytes:
            return
        streamed, with_gradients = _chosen(placement, self._belongings(), self.sizes())
        leaving = [parameter for layer in streamed.values() for parameter in layer]
        nbytes = sum(map(host_room.least_bytes, leaving)) + _bytes_in(with_gradients) + saved_bytes
        host_room.check(self._resources.stores, nbytes + placement.state, leaving, unsure_bytes)

    @unobserved
    def refresh(self) -> None:
        """Has the layers that stream do so with their present weights. Nothing comes back."""
        self.prefetcher.finish()
        if self._placed is None or self._moved_away:
            return
        self._resources.stores.host_buffers.record_pass()
        if (found := self._belongings()) is not self._placed:
            self.prefetcher.streamed = {
                i: found.frozen[i] + found.trained[i] for i in self.prefetcher.streamed
            }
            with torch.inference_mode(False):
                for index in self.prefetcher.streamed:
                    self._offload_layer(index)
                self._move_the_rest()

    @unobserved
    def place(self, placement: Placement) -> None:
        """What leaves goes first, to make room for what comes. It may be repeated."""
        self.prefetcher.finish()
        is_idle = placement == self.placement == Placement() and self._placed is None
        if is_idle or self._moved_away:
            return
        found = self._belongings()
        if placement == self.placement and found is self._placed:
            return
        self.placement, self._placed = placement, found._replace()  # a copy, so not yet complete
        with torch.inference_mode(False):
            self._place(found, self.sizes())
        self._placed = self._belongings()

    def _place(self, found: OffloadableParams, sizes: OffloadableBytes) -> None:
        placement = self.placement
        streamed, with_gradients = _chosen(placement, found, sizes)
        self._reserve(streamed, with_gradients)
        self.optimizers.keep(placement.kept_state)
        self.gradients.start(with_gradients)
        self.prefetcher.streamed = streamed
        for index in sorted(streamed):
            self._offload_layer(index)
        self.queue.evict_unused()

        chosen = {id(each) for parameters in streamed.values() for each in parameters}
        for parameter in self._model.parameters():
            if id(parameter) not in chosen:
                weights.end(parameter, self._where)
        self._move_the_rest()
        self.gradients.end_others(self._model.parameters())
        self.optimizers.fetch_what_fits()
        self._resources.stores.host_buffers.trim()
        self._reserve(streamed, with_gradients)
        # With offload_weights the plan takes the casts of those that stay.
        with_casts = (
            streamed if self._resources.settings.offload_weights else dict(enumerate(found.trained))
        )
        self.prefetcher.hollow_casts_of(
            with_casts if placement != Placement() and any(found.trained) else {}
        )

    def _reserve(self, streamed: _ByLayer, with_gradients: _ByLayer) -> None:
        """Gradients and state get their homes late, when saved tensors could have taken all."""
        nbytes = _bytes_in(streamed) + _bytes_in(with_gradients)
        self._resources.stores.host_buffers.reserve(nbytes + self.placement.state)

    def _offload_layer(self, index: int) -> None:
        """A layer from the host goes by way of the device, where some weights are quantised."""
        parameters = self.prefetcher.streamed.get(index, ())
        pinned = self._resources.stores.pinned
        in_ram = HostWeights(() if pinned is None else parameters)
        self._move(self._layers[index])
        if pinned is not None and (freed := in_ram.freed_bytes()):
            system.return_freed_memory()
            pinned.record_freed(min(freed, sum(map(nbytes_of, parameters))))
        for parameter in parameters:
            weights.start(parameter, self.queue, self._casts)
        self.queue.evict_unused()

    def _move_the_rest(self) -> None:
        for module in [self._model] if self._may_copy else self._layers:
            self._move(module)

    def _move(self, module: nn.Module) -> None:
        """New parameters may have been made on the host, beside weights that seemed to be there."""
        with private.no_torch_function():
            has_strays = any(each.is_cpu for each in tensors_of(module))
        if has_strays and self._where.type != "cpu":
            module_calls.convert_tensors(module, lambda each: each.to(self._where))

    # What the user does to a layer

    def convert(
        self, index: int, convert: Callable[[Tensor], Tensor], run: Callable[[], None]
    ) -> None:
        """``run`` converts the layer, as ``to()`` does. What streamed before still does then."""
        if self._placed is None:
            run()
            return
        for parameter in self.gradients.layers.get(index, ()):
            if (
                type(parameter.grad) is OffloadedTensor
            ):  # which could not take another dtype or device
                probe = parameter.grad.new_empty((2,) * parameter.dim())
                if convert(probe) is not probe:
                    parameter.grad = parameter.grad.real_tensor()
        run()
        with private.no_torch_function():
            is_here = all(each.device == self._where for each in self._layers[index].parameters())
        if not is_here:
            self._moved_away.add(index)
            return
        self._moved_away.discard(index)
        if index in self.prefetcher.streamed:
            self._offload_layer(index)
        for parameter in self.gradients.layers.get(index, ()):
            self.gradients.take(parameter)

    def end_streaming(self) -> None:
        """All moves to the device if it fits there, and otherwise the model goes to the host."""
        optimizer_calls.unwatch(self.optimizers)
        if self._placed is None:
            return
        self.prefetcher.finish()
        device = self._resources.device
        fits = self.queue.away_bytes() <= device.capacity() - device.usage().used
        if (fits or not device.is_accelerator) and not self._moved_away:
            with contextlib.suppress(torch.OutOfMemoryError):
                self.place(Placement())
                for parameter in self._model.parameters():
                    guard.lift_plain_guard(parameter)
                return
        self._move_to_the_host()

    def _move_to_the_host(self) -> None:
        self._moved_away = set(range(len(self._layers)))
        self.prefetcher.streamed = {}
        self.prefetcher.hollow_casts_of({})
        self.gradients.start({})
        self.gradients.end_others(())
        for parameter in self._model.parameters():
            gradient = parameter.grad
            weights.end_on_the_host(parameter)
            if type(gradient) is OffloadedTensor:
                parameter.data = parameter.data.cpu()
                parameter.grad = gradient.on_host().cpu()
        self._model.to("cpu")
        self.optimizers.move_to_the_host()


def _chosen(
    placement: Placement, found: OffloadableParams, sizes: OffloadableBytes
) -> tuple[_ByLayer, _ByLayer]:
    """The parameters whose weights leave the device, and those whose gradients do."""
    streamed = {
        index: list(found.frozen[index]) for index in spread(sizes.frozen, placement.frozen)
    }
    for index in spread(sizes.trained, placement.trained):
        streamed[index] = [*streamed.get(index, ()), *found.trained[index]]
    indices = spread(sizes.gradients, placement.gradients)
    return streamed, {index: found.with_gradients[index] for index in indices}


def _bytes_in(layers: _ByLayer) -> int:
    return sum(nbytes_of(parameter) for layer in layers.values() for parameter in layer)
