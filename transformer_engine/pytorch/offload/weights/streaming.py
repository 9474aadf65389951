"""Frozen weights that live in host memory, and visit the device one layer at a time.

Between visits a Parameter is an ordinary CPU tensor, so reading and writing it need no guard.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ... import torch_internals
from ..plan.planner import bit_reversed
from ..platform.by_storage import ByStorage
from ..platform.device import Copy, CudaDevice, Pin, Stream
from ..platform.notices import Topic
from ..platform.settings import SMALLEST_MOVED
from ..platform.views import View, has_plain_storage
from ..tensors.ledger import Kind
from ..tensors.log import LayerState
from ..tensors.resources import DeviceResources
from ..tensors.trace import Activity


class StreamedWeight:
    """Stands for a parameter's device copy, whichever visit that comes from.

    The streamer writes its fields. A packed weight calls ``tensor``.
    """

    def __init__(self, parameter: nn.Parameter, layer: int, streamer: "Streamer") -> None:
        self.parameter = parameter
        self.pin: Pin | None = None
        self.on_host: Tensor | None = None  # set while the Parameter points at the device
        self.version = 0
        self.claimed_bytes = 0  # of the host budget
        self._layer = layer
        self._streamer = streamer

    def note_use(self) -> None:
        """Forward has just read it, perhaps on another stream than the layer's."""
        self._streamer.make_readable(self._layer)

    def tensor(self, view: View) -> Tensor:
        self._streamer.visit(self._layer)
        return view.on(self.parameter.untyped_storage())


class _Upload:
    """One layer's weights on the device, or on their way. It counts in the ledger until it dies."""

    def __init__(self, tensors: dict[StreamedWeight, Tensor], copy: Copy, stream: Stream) -> None:
        self.tensors = tensors
        self.copy = copy
        self.stream = stream  # that they were allocated on
        self.readers: set[Stream] = set()  # those that have waited for the copy


class Streamer:
    """Owns the frozen weights that live on the host, and their copies on the device.

    The driver calls ``visit`` and ``leave`` around each layer's forward, and ``finish`` around each
    pass. Backward calls ``follow_backward`` for each node. ``stream`` chooses the layers, and
    ``settle`` ends it for some.
    """

    def __init__(self, resources: DeviceResources) -> None:
        assert isinstance(resources.device, CudaDevice)
        self._resources = resources
        self._device = resources.device
        self._stream = self._device.new_stream()
        self._layers: dict[int, list[StreamedWeight]] = {}
        self._uploads: dict[int, _Upload] = {}
        self._by_storage: ByStorage[StreamedWeight] = ByStorage()
        self._visiting: int | None = None
        self._is_bound = False  # all the Parameters of that layer point at the device
        self._last_copy: Copy | None = None
        self._is_in_backward = False  # or the last one failed, and so never told us of its end
        self._entered_on: dict[int, Stream] = {}  # the stream of each layer's forward

    @property
    def nbytes(self) -> int:
        """Of the weights that live on the host."""
        return sum(map(self._layer_bytes, self._layers))

    def weight_in(self, storage: torch.UntypedStorage) -> StreamedWeight | None:
        return self._by_storage.find(storage)

    def visit(self, layer: int) -> None:
        """Lets the current stream read the layer's weights, and starts uploading the next's."""
        if layer == self._visiting and self._is_bound:
            self.make_readable(layer)
            return
        is_backward = torch_internals.backward_id() is not None
        if is_backward and not self._is_in_backward:
            torch_internals.after_backward(functools.partial(self._end_backward, self._visiting))
            self._is_in_backward = True
        elif not is_backward:
            self._entered_on[layer] = self._device.stream()
        self._move_to(layer, is_backward)

    def _end_backward(self, interrupted: int | None) -> None:
        """If a layer's forward called that backward, the rest of it needs its weights again."""
        self._is_in_backward = False
        self.finish()
        if interrupted is not None:
            self._move_to(interrupted, is_backward=False)

    def _move_to(self, layer: int, is_backward: bool) -> None:
        self.leave()
        ahead = [
            index for index in self._layers if (index > layer) != is_backward and index != layer
        ]
        following = (max if is_backward else min)(ahead, default=None)
        self._discard(keeping=(layer, following))
        for index in (layer, following):
            if index in self._layers and index not in self._uploads:
                self._upload(index)
        self._visiting = layer
        self.make_readable(layer)
        self._bind(layer)
        self._is_bound = True

    def follow_backward(self, layer: LayerState, position: int) -> None:
        """Whatever a node of this layer reruns, such as a checkpoint, finds its weights."""
        if layer.module is not None and position <= layer.module_ends_at:
            self.visit(layer.module)

    def leave(self, may_be_written: bool = False) -> None:
        """Points the Parameters back at the host, with any new values that they were given."""
        self._is_bound = False
        for weight in self._layers.get(self._visiting, ()):  # type: ignore[arg-type]
            parameter = weight.parameter
            if weight.on_host is None:
                continue
            if self.weight_in(parameter.untyped_storage()) is not weight:  # it has been rebound
                weight.on_host = None
                continue
            if may_be_written or torch_internals.version(parameter) != weight.version:
                weight.on_host.copy_(parameter.detach())
            parameter.data, weight.on_host = weight.on_host, None
        self._visiting = None

    def finish(self) -> None:
        """After a pass the user may write to the host's copies, so no upload may be pending."""
        # A backward that failed has left a layer on the device, where `.data` counts no version.
        self.leave(may_be_written=self._is_in_backward)
        self._discard(keeping=())
        self._is_in_backward = False
        if self._last_copy is not None:
            self._device.wait_for(self._last_copy.end)

    def stream(self, candidates: Sequence[Sequence[nn.Parameter]], nbytes: float) -> None:
        """Has about so many bytes of these live on the host, evenly spread, and the rest not."""
        self.finish()
        chosen = set()
        for index in sorted(range(len(candidates)), key=bit_reversed):
            if nbytes > 0 and candidates[index]:
                chosen.add(index)
                nbytes -= sum(parameter.nbytes for parameter in candidates[index])
        for index in sorted(chosen):
            weights = self._layers.setdefault(index, [])
            known = {id(weight.parameter) for weight in weights if weight.parameter.is_cpu}
            for weight in [each for each in weights if id(each.parameter) not in known]:
                self._release(weight)  # someone has moved it to the device
                weights.remove(weight)
            for parameter in candidates[index]:
                if id(parameter) not in known:
                    weights.append(self._adopt(parameter, index))
        for index in set(range(len(candidates))) - chosen:
            for parameter in candidates[index]:
                self._move_for_good(parameter)
            self._settle_layer(index)

    def settle(self, room_bytes: float) -> None:
        """Leaves as many layers on the device for good as there is room for, evenly spread."""
        self.finish()
        share = min(1.0, room_bytes / max(1, self.nbytes))
        owed = 0.0
        for index in list(self._layers):
            owed += share * self._layer_bytes(index)
            if owed >= self._layer_bytes(index):
                owed -= self._layer_bytes(index)
                self._settle_layer(index)

    def _settle_layer(self, index: int) -> None:
        for weight in self._layers.get(index, ()):
            self._move_for_good(weight.parameter)
        # Only now, so that running out of memory strands nothing.
        for weight in self._layers.pop(index, ()):
            self._release(weight)

    def _move_for_good(self, parameter: nn.Parameter) -> None:
        if parameter.device != self._device.where:
            with torch.inference_mode(False):
                parameter.data = parameter.detach().to(self._device.where)

    def _release(self, weight: StreamedWeight) -> None:
        assert self._resources.stores.pinned is not None
        self._resources.stores.pinned.give_back(weight.claimed_bytes)
        weight.pin, weight.claimed_bytes = None, 0

    def _layer_bytes(self, layer: int) -> int:
        weights = self._layers[layer]
        return sum(
            w.parameter.nbytes for w in weights if w.parameter.is_cpu or w.on_host is not None
        )

    def _adopt(self, parameter: nn.Parameter, layer: int) -> StreamedWeight:
        weight = StreamedWeight(parameter, layer, self)
        memory = self._resources.stores.pinned
        assert memory is not None
        is_new_to_the_host = not parameter.is_cpu
        if is_new_to_the_host:
            with torch.inference_mode(False):
                parameter.data = parameter.detach().cpu()
        claimed = memory.claim(parameter.nbytes, is_new_to_the_host)
        if claimed is None:
            self._resources.notices.warn(
                Topic.WEIGHTS_OVER_HOST_BUDGET,
                "The frozen weights exceed host_budget, so some are streamed from pageable memory, "
                "which is several times slower. Raise host_budget.",
            )
            return weight
        weight.claimed_bytes = claimed
        storage = parameter.untyped_storage()
        if storage.resizable() and storage.nbytes() == parameter.nbytes:
            weight.pin = memory.pin(storage)
        if weight.pin is None:  # a mapped file, or part of a larger buffer: move it, one at a time
            block, weight.pin = memory.allocate(parameter.nbytes)
            parameter.data = (
                block.view(parameter.dtype).view(parameter.shape).copy_(parameter.detach())
            )
        return weight

    def _upload(self, layer: int) -> None:
        tensors = {}
        for weight in self._layers[layer]:
            parameter = weight.parameter
            if parameter.requires_grad:  # unfrozen since: its gradient and optimizer need it there
                self._move_for_good(parameter)
            if parameter.device != self._device.where:
                with torch.inference_mode(False):
                    tensors[weight] = torch.empty_like(parameter, device=self._device.where)
        pairs = [(target, weight.parameter.detach()) for weight, target in tensors.items()]
        try:
            copy = self._last_copy = self._resources.upload(pairs, self._stream, _is_training())
            upload = self._uploads[layer] = _Upload(tensors, copy, self._device.stream())
        except BaseException:
            self._device.synchronize()  # or the copy could land in reused memory
            raise
        nbytes = sum(target.nbytes for target in tensors.values())
        ledger = self._resources.ledger
        ledger.amend(ledger.open(upload, Kind.STREAMED_WEIGHT), nbytes)

    def make_readable(self, layer: int) -> None:
        """Has the current stream wait for the layer's upload, and tells the allocator of it."""
        upload = self._uploads.get(layer)
        if upload is None:
            return
        # A backward may unpack on one stream, and then compute on its own.
        for stream in {
            self._device.stream(),
            self._entered_on.get(layer, upload.stream),
        } - upload.readers:
            trace = self._resources.trace
            with trace.during(Activity.STALL) if _is_training() else contextlib.nullcontext():
                upload.copy.wait(stream)
            for tensor in upload.tensors.values():
                self._device.note_use(tensor, stream)
            upload.readers.add(stream)

    def _bind(self, layer: int) -> None:
        upload = self._uploads.get(layer)
        for weight, on_device in upload.tensors.items() if upload else ():
            self._by_storage.put(on_device.untyped_storage(), weight)
            weight.version = torch_internals.version(weight.parameter)
            with torch.inference_mode(False):
                weight.on_host, weight.parameter.data = weight.parameter.data, on_device

    def _discard(self, keeping: tuple[int | None, ...]) -> None:
        for layer in [index for index in self._uploads if index not in keeping]:
            self._uploads[layer].copy.abandon(self._uploads[layer].stream)
            del self._uploads[layer]


def _is_training() -> bool:
    return torch.is_grad_enabled() or torch_internals.backward_id() is not None


def streamable(
    model: nn.Module, layers: Sequence[nn.Module], where: torch.device | None = None
) -> list[list[nn.Parameter]]:
    """For each layer, the large frozen parameters that nothing outside it uses.

    They are on the CPU, or else on this device in memory that moving them would free.
    """

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))

    def can_leave(parameter: nn.Parameter) -> bool:
        storage = parameter.untyped_storage()
        return parameter.device == where and torch_internals.tensors_sharing(storage) == 1

    everywhere = uses(model)
    return [
        [
            parameter
            for parameter in layer.parameters()
            if not parameter.requires_grad
            and type(parameter) is nn.Parameter
            and has_plain_storage(parameter)
            and (parameter.is_cpu or can_leave(parameter))
            and parameter.nbytes >= SMALLEST_MOVED
            and here[id(parameter)] == everywhere[id(parameter)]
        ]
        for layer, here in zip(layers, map(uses, layers))
    ]


def move_all_but(model: nn.Module, staying: set[int], where: torch.device) -> None:
    torch_internals.convert_tensors(model, lambda t: t if id(t) in staying else t.to(where))
