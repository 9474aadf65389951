"""Frozen weights that live in host memory, and visit the device one layer at a time.

Between visits a Parameter is an ordinary CPU tensor, so reading and writing it need no guard.
"""

import contextlib
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ... import torch_internals
from ..by_storage import ByStorage
from ..depot import Depot
from ..device import Copy, CudaDevice, Pin
from ..headroom import USABLE_SHARE
from ..log import LayerLog
from ..saved import Holder
from ..sizes import SMALLEST_MOVED
from ..trace import Activity
from ..views import View, has_plain_storage

_OPTIMIZER_BYTES = 12  # for each trainable element: two moments and a gradient in float32


class _Weight:
    """Stands for a parameter's device copy, whichever visit that comes from."""

    def __init__(self, parameter: nn.Parameter, layer: int, streamer: "Streamer") -> None:
        self.parameter, self._layer, self._streamer = parameter, layer, streamer
        self.pin: Pin | None = None
        self.on_device: Tensor | None = None
        self.on_host: Tensor | None = None  # set while the Parameter points at the device
        self.version = 0

    def tensor(self, view: View) -> Tensor:
        self._streamer.visit(self._layer)
        return view.on(self.parameter.untyped_storage())


class Streamer:
    def __init__(self, model: nn.Module, layers: Sequence[nn.Module], depot: Depot) -> None:
        assert isinstance(depot.device, CudaDevice)
        self._depot, self._device = depot, depot.device
        self._stream = self._device.new_stream()
        self._layers: dict[int, list[_Weight]] = {}
        self._fetched: dict[int, Copy] = {}
        self._has_filled_room = False
        self._visiting: int | None = None
        self._last_copy: Copy | None = None
        self._ends_with_backward: int | None = None
        self.holders: ByStorage[Holder] = ByStorage()
        for index, parameters in enumerate(_streamable(model, layers)):
            if parameters:
                self._layers[index] = [self._adopt(parameter, index) for parameter in parameters]
        staying = {id(w.parameter) for weights in self._layers.values() for w in weights}
        move_all_but(model, staying, self._device.where)

    @property
    def nbytes(self) -> int:
        return sum(map(self._layer_bytes, self._layers))

    def visit(self, layer: int) -> None:
        """Puts the layer's weights on the device, and starts fetching the next layer's."""
        if layer == self._visiting:
            return
        self.leave()
        backward = torch_internals.backward_id()
        if backward is not None and self._ends_with_backward is None:
            self._ends_with_backward = backward
            torch_internals.after_backward(self.finish)
        ahead = [
            index
            for index in self._layers
            if (index > layer) == (backward is None) and index != layer
        ]
        following = (min if backward is None else max)(ahead, default=None)
        self._discard(keeping=(layer, following))
        for index in (layer, following):
            if index in self._layers and index not in self._fetched:
                self._fetch(index)
        self._visiting = layer
        if layer in self._layers:
            self._bind(layer)

    def follow_backward(self, layer: LayerLog, position: int) -> None:
        """Whatever a node of this layer reruns, such as a checkpoint, finds its weights."""
        if layer.module is not None and position <= layer.module_ends_at:
            self.visit(layer.module)

    def leave(self) -> None:
        """Points the Parameters back at the host."""
        for weight in self._layers.get(self._visiting, ()):  # type: ignore[arg-type]
            if weight.on_host is not None:
                if torch_internals.version(weight.parameter) != weight.version:
                    weight.on_host.copy_(weight.parameter.detach())
                weight.parameter.data, weight.on_host = weight.on_host, None
        self._visiting = None

    def finish(self) -> None:
        """After a pass the user may write to the host's copies, so no upload may be pending."""
        self.leave()
        self._discard(keeping=())
        self._ends_with_backward = None
        if self._last_copy is not None:
            self._last_copy.end.synchronize()

    def fill_spare_room(self, layers: Sequence[nn.Module]) -> None:
        """Acts only once, going by the peak so far."""
        if not self._has_filled_room:
            self._has_filled_room = True
            memory = self._device.memory()
            parameters = (parameter for layer in layers for parameter in layer.parameters())
            trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
            self.settle(USABLE_SHARE * memory.capacity - memory.peak - _OPTIMIZER_BYTES * trained)

    def settle(self, room_bytes: float) -> None:
        """Leaves as many layers on the device for good as there is room for, evenly spread."""
        self.finish()
        share, owed = min(1.0, room_bytes / max(1, self.nbytes)), 0.0
        for index in list(self._layers):
            owed += share * self._layer_bytes(index)
            if owed >= self._layer_bytes(index):
                owed -= self._layer_bytes(index)
                for weight in self._layers.pop(index):
                    self._move_for_good(weight.parameter)

    def _move_for_good(self, parameter: nn.Parameter) -> None:
        with torch.inference_mode(False):
            parameter.data = parameter.detach().to(self._device.where)

    def _layer_bytes(self, layer: int) -> int:
        return sum(weight.parameter.nbytes for weight in self._layers[layer])

    def _adopt(self, parameter: nn.Parameter, layer: int) -> _Weight:
        weight, memory = _Weight(parameter, layer, self), self._depot.stores.pinned
        assert memory is not None
        if not memory.claim(parameter.nbytes):
            self._depot.notices.warn(
                "weights over host budget",
                "The frozen weights exceed host_budget, so some are streamed from pageable memory, "
                "which is several times slower. Raise host_budget.",
            )
            return weight
        storage = parameter.untyped_storage()
        if storage.resizable() and storage.nbytes() == parameter.nbytes:
            weight.pin = memory.pin(storage)
        if weight.pin is None:  # a mapped file, or part of a larger buffer: move it, one at a time
            block, weight.pin = memory.allocate(parameter.nbytes)
            parameter.data = (
                block.view(parameter.dtype).view(parameter.shape).copy_(parameter.detach())
            )
        return weight

    def _fetch(self, layer: int) -> None:
        pairs = []
        for weight in self._layers[layer]:
            parameter = weight.parameter
            if parameter.requires_grad:  # unfrozen since: its gradient and optimizer need it there
                self._move_for_good(parameter)
            if parameter.device != self._device.where:
                with torch.inference_mode(False):
                    weight.on_device = torch.empty_like(parameter, device=self._device.where)
                pairs.append((weight.on_device, parameter.detach()))
        copy = self._device.copy(pairs, self._stream, after=[self._device.mark()])
        self._fetched[layer] = self._last_copy = copy

    def _bind(self, layer: int) -> None:
        is_training = torch.is_grad_enabled() or torch_internals.backward_id() is not None
        with self._depot.trace.during(Activity.STALL) if is_training else contextlib.nullcontext():
            self._fetched[layer].wait(self._device.stream())
        for weight in self._layers[layer]:
            if weight.on_device is not None:
                with torch.inference_mode(False):
                    weight.on_host, weight.parameter.data = weight.parameter.data, weight.on_device
                weight.version = torch_internals.version(weight.parameter)
                self.holders.put(weight.on_device.untyped_storage(), weight)

    def _discard(self, keeping: tuple[int | None, ...]) -> None:
        for layer in [index for index in self._fetched if index not in keeping]:
            self._fetched.pop(layer).abandon(self._device.stream())
            for weight in self._layers[layer]:
                weight.on_device = None


def _streamable(model: nn.Module, layers: Sequence[nn.Module]) -> list[list[nn.Parameter]]:
    """For each layer, the large frozen parameters on the CPU that nothing outside it uses."""

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    return [
        [
            parameter
            for parameter in layer.parameters()
            if not parameter.requires_grad
            and parameter.is_cpu
            and type(parameter) is nn.Parameter
            and has_plain_storage(parameter)
            and parameter.nbytes >= SMALLEST_MOVED
            and here[id(parameter)] == everywhere[id(parameter)]
        ]
        for layer, here in zip(layers, map(uses, layers))
    ]


def move_all_but(model: nn.Module, staying: set[int], where: torch.device) -> None:
    torch_internals.convert_tensors(model, lambda t: t if id(t) in staying else t.to(where))
