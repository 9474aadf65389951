"""Lets a pass's plan offload weights between their forward and their backward: ``offload_weights``.

Such a weight has the same handle and guard as any offloaded one. But the plan for saved tensors
moves it, it counts against their budget, and its next use releases it. So it is an ordinary
Parameter again for the optimizer.
"""

import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._torch import tensor_state
from ..platform.device import Stream
from ..platform.threads import exclusive
from ..platform.views import View, has_plain_storage
from ..platform.weak import WeakList
from ..tensors.handle import State, Stay
from ..tensors.ledger import Kind
from ..tensors.resources import DeviceResources
from . import guard, weights
from .offloaded_param import Guarded, handle_of
from .offloaded_tensor import OffloadedTensor
from .persistent import PersistentHandle, handle_in
from .transfer_queue import TransferQueue


class SavedWeightHandle(PersistentHandle):
    """The handle of a weight or of a cast of one, which all the passes in flight share."""

    stays = is_released = True
    _is_releasing = False
    _guarded: Sequence[Tensor] = ()
    _parts: Sequence[tuple[Tensor, str, Tensor]] = ()  # of wrappers, that have been swapped out

    def __init__(self, resources: DeviceResources, storage: torch.UntypedStorage) -> None:
        super().__init__(resources, storage, Kind.WEIGHT)
        self.uses_the_pool = True  # since the plan has allowed for that
        self.holders: WeakList[Tensor] = WeakList()  # that show it, or that wrap a tensor that does
        self.casts: WeakList[SavedWeightHandle] = WeakList()
        self.cast_of: SavedWeightHandle | None = None

    @property
    def is_taken(self) -> bool:
        return bool(self._guarded) or not self.stays

    @exclusive
    def offload(self) -> None:
        if self.storage is None or self.stored or self.stays_because:
            return
        self._release()  # in case an earlier try was interrupted
        self.stays_because = self._take_over(self.storage)
        if not self.stays_because:
            super().offload()
        if self.stored is None:
            self._release()

    def _take_over(self, storage: torch.UntypedStorage) -> Stay | None:
        """Guards the tensors that show the storage, or returns why it has to stay."""
        holders = self.holders.alive()
        parts = [part for holder in holders for part in weights.large_parts(holder)]
        parts = [part for part in parts if _shows(part.tensor, storage)]
        owners = {id(t): t for t in (*holders, *(part for *_, part in parts)) if _shows(t, storage)}
        if tensor_state.tensors_sharing(storage) > len(owners) or storage.nbytes() == 0:
            return Stay.SHARED
        if not storage.resizable() or (storage.device.type == "cpu" and storage.is_shared()):
            return Stay.FOREIGN_MEMORY
        # Autocast's cache reads a cast unguarded, but only after it has touched the Parameter.
        if owners and self.cast_of is not None and self.cast_of.is_released:
            return Stay.CACHED_CAST
        self.stream = self._resources.device.stream()
        self._guarded, self._parts, self._readers = list(owners.values()), parts, set()
        self.stays = self.is_released = False
        for wrapper, name, part in parts:
            setattr(wrapper, name, OffloadedTensor(self, View.of(part)))
        for tensor in self._guarded:
            guard.put_under_guard(tensor, self)
        return None if self.let_go() else Stay.SHARED

    @exclusive
    def evict(self) -> None:
        self.offload()
        super().evict()

    @exclusive
    def prefetch(self) -> None:
        super().prefetch()

    @exclusive
    def share_with(self, stream: Stream) -> None:
        super().share_with(stream)
        if self.is_taken and not self._is_releasing:
            self.release()

    @exclusive
    def release(self) -> None:
        """Makes it an ordinary weight again, which no longer counts against the budget."""
        self._release()
        self._uncount()
        for cast in self.casts.alive():
            cast.release()

    def _release(self) -> None:
        if self.is_taken:
            try:
                self._is_releasing = True
                with torch.inference_mode(False):
                    super().release()
            finally:
                self._is_releasing = False
            for wrapper, name, part in self._parts:
                if handle_of(getattr(wrapper, name)) is self:
                    setattr(wrapper, name, part)
            self._guarded = self._parts = ()
            self.count()

    def on_host(self, view: View) -> None:
        return None

    def _is_traced(self) -> bool:
        return True


def _shows(tensor: Tensor, storage: torch.UntypedStorage) -> bool:
    is_plain = has_plain_storage(tensor) and not isinstance(tensor, Guarded)
    return is_plain and tensor.untyped_storage() is storage


class WeightIndex:
    """Finds the one handle of a weight, and lists the handles by layer. It keeps none alive.

    The engine owns it, and calls ``prepare_for`` before each layer. Each pass calls ``handle_for``.
    """

    def __init__(self, resources: DeviceResources, queue: TransferQueue) -> None:
        self._resources = resources
        self._queue = queue
        self._by_layer: defaultdict[int, WeakList[SavedWeightHandle]] = defaultdict(WeakList)

    @exclusive
    def handle_for(self, storage: torch.UntypedStorage, layer: int) -> SavedWeightHandle:
        handle = handle_in(storage)
        if not (type(handle) is SavedWeightHandle and handle.resources is self._resources):
            handle = SavedWeightHandle(self._resources, storage)
            self._queue.add(handle)
        self._by_layer[layer].add(handle)
        return handle

    def bytes_to_prepare(self, layer: int) -> int:
        """Returns the most that ``prepare_for`` can add, even if making room evicts some of it."""
        handles = (*self._by_layer[layer].alive(), *self._by_layer[layer + 1].alive())
        return sum(h.nbytes for h in handles if h.is_taken or h.resident_bytes)

    def prepare_for(self, layer: int) -> None:
        """Brings the weights that a forward with no backward has left offloaded."""
        for handle in self._by_layer[layer].alive():
            if handle.is_taken:
                handle.release()
        for handle in self._by_layer[layer + 1].alive():
            if handle.state is State.OFFLOADED:
                handle.prefetch()

    def release_all(self) -> None:
        for handles in self._by_layer.values():
            for handle in handles.alive():
                handle.release()


class PassWeights:
    """The weights that one pass has claimed, which it keeps alive until backward reaches them.

    The recorder calls ``claim``. Backward calls ``release`` for each layer, and ``make_readable``
    for each node.
    """

    def __init__(self, resources: DeviceResources, index: WeightIndex) -> None:
        self._device = resources.device
        self._index = index
        self._claimed: list[tuple[int, SavedWeightHandle]] = []  # with their layers, in order
        self._first_layers: dict[weakref.ref[SavedWeightHandle], int] = {}
        self._filled_on: set[Stream] = set()
        self._readers: set[Stream] = set()

    def claim(
        self, owner: Tensor, wrapper: Tensor | None, layer: int
    ) -> tuple[SavedWeightHandle, bool]:
        """Returns the weight's handle, and whether this is its first use in the pass."""
        handle = self._index.handle_for(owner.untyped_storage(), layer)
        for holder in (owner, wrapper):
            if holder is not None:
                handle.holders.add(holder)
        self._device.record_use(owner, self._device.stream())  # the layer may end on another
        if (first_layer := self._first_layers.get(weakref.ref(handle))) is not None:
            if first_layer != layer:
                handle.stay(Stay.USED_AGAIN)
            return handle, False
        handle.stay(None)  # the reasons of an earlier pass may have gone
        self._claimed.append((layer, handle))
        self._first_layers[weakref.ref(handle)] = layer
        return handle, True

    def release(self, lowest: int, highest: int) -> None:
        """Releases the weights of the layers from ``lowest`` to ``highest``."""
        for place in reversed(range(len(self._claimed))):
            layer, handle = self._claimed[place]
            if layer < lowest:
                return
            if layer <= highest:
                handle.release()
                self._filled_on.add(handle.stream)
                self._readers.clear()
                del self._claimed[place]

    def make_readable(self) -> None:
        """Once released, a weight may be read without being unpacked, as a checkpoint does."""
        if self._filled_on and (stream := self._device.stream()) not in self._readers:
            for filled_on in self._filled_on:
                self._device.follow(filled_on)
            self._readers.add(stream)
