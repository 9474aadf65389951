"""A weight that leaves the device between its layer's forward and its backward.

The Parameter keeps its identity and its device: moving it would reset its gradient accumulator,
and DDP would silently stop reducing it. Only its ``.data`` is swapped for a placeholder, under a
guard that brings the values back for whoever touches it.
"""

import weakref
from collections import defaultdict
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..._torch import private, tensor_state
from ..._torch.transforms import unobserved
from ..platform.by_storage import ByStorage
from ..platform.device import Stream
from ..platform.views import View, bytes_of, placeholder_for
from ..tensors.handle import Handle, State, Stay
from ..tensors.ledger import Kind
from ..tensors.resources import DeviceResources
from .guard import is_guarded, lower_guard, raise_guard

_Item = TypeVar("_Item")


class _WeakList(Generic[_Item]):
    """Like a ``WeakSet``, but by identity and with no finalizer. See Note [Interrupts]."""

    def __init__(self) -> None:
        self._refs: list[weakref.ref[_Item]] = []

    def add(self, item: _Item) -> None:
        others = [each for each in self.alive() if each is not item]
        self._refs = [weakref.ref(each) for each in (*others, item)]

    def alive(self) -> list[_Item]:
        return [item for ref in self._refs if (item := ref()) is not None]


class _Owner(NamedTuple):
    """A tensor that holds a weight's storage, and what it has to be given back."""

    tensor: Tensor
    view: View
    version: int


class WeightHandle(Handle):
    """A handle whose storage has owners besides the graph: the Parameter, or autocast's cache.

    It also owns their placeholders and guards. A guard goes up before the values may leave, and
    comes down only after they are back, so an interrupt anywhere leaves the weight true. The pass,
    the next forward or the guard calls ``reload``.
    """

    kind = Kind.WEIGHT

    def __init__(
        self, resources: DeviceResources, storage: torch.UntypedStorage, index: "WeightIndex"
    ) -> None:
        super().__init__(resources, storage, (0, storage.nbytes()), resources.device.stream())
        self._index = index
        self._known: _WeakList[Tensor] = _WeakList()
        self._wrapper: weakref.ref[Tensor] | None = None
        self._owners: list[_Owner] = []  # while it is guarded
        self._guarded: list[Tensor] = []
        self._casts: _WeakList[WeightHandle] = _WeakList()
        self._cast_of: weakref.ref[WeightHandle] | None = None

    @property
    def is_home(self) -> bool:
        return self.stored is None and not self._guarded

    def add_owner(self, tensor: Tensor, wrapper: Tensor | None) -> None:
        """Notes a tensor that may keep the storage alive, and the subclass that holds it."""
        self._known.add(tensor)
        if wrapper is not None:
            self._wrapper = weakref.ref(wrapper)

    def add_cast(self, cast: "WeightHandle") -> None:
        """Autocast's cache reads a cast unguarded, but only after touching its Parameter."""
        self._casts.add(cast)
        cast._cast_of = weakref.ref(self)

    def offload(self) -> None:
        if self.storage is None or self.stored or self.stays_because:
            return
        self._restore_owners()  # in case an earlier try was interrupted
        # One may have been given other memory since it was noted.
        owners = [
            t
            for t in self._known.alive()
            if not is_guarded(t) and t.untyped_storage() is self.storage
        ]
        self.stays_because = self._reason_to_stay(owners)
        if self.stays_because:
            return
        self.stream = self._resources.device.stream()
        self._guard(owners)  # from here on, since a write would make the copy stale
        super().offload()
        if self.stored is None:
            self._restore_owners()

    @unobserved
    def reload(self) -> None:
        """Makes it an ordinary weight again, which no longer counts against the budget."""
        if not self.is_home:
            with torch.inference_mode(False):
                self.prefetch()
                self.finish_transfer()
                assert self.storage is not None
                self._resources.device.hand_over(bytes_of(self.storage), self.stream)
                self.stored = None  # no version counter proves that a weight has not changed since
                self._index.register(self)
                self._restore_owners()
        self._uncount()
        for cast in self._casts.alive():
            cast.reload()

    def tensor(self, view: View) -> Tensor:
        self.reload()
        return super().tensor(view)

    def _reason_to_stay(self, owners: list[Tensor]) -> Stay | None:
        assert self.storage is not None
        if tensor_state.tensors_sharing(self.storage) > len(owners) or self.storage.nbytes() == 0:
            return Stay.SHARED
        is_shared = not self._resources.device.is_accelerator and self.storage.is_shared()
        if is_shared or not self.storage.resizable():
            return Stay.FOREIGN_MEMORY
        if owners and self._cast_of is not None:
            parameter = self._cast_of()
            if parameter is None or not parameter._guarded:
                return Stay.CACHED_CAST
        return None

    def _guard(self, owners: list[Tensor]) -> None:
        wrapper = None if self._wrapper is None else self._wrapper()
        guards_wrapper = owners and wrapper is not None and not is_guarded(wrapper)
        self._owners, self._guarded = (
            [_Owner(t, View.of(t), tensor_state.version(t)) for t in owners],
            [*owners, wrapper] if guards_wrapper and wrapper is not None else owners,
        )
        for tensor in self._guarded:
            raise_guard(tensor, self.reload)

    def _detach_users(self) -> None:
        with private.no_torch_function():
            for tensor, view, version in self._owners:
                tensor.data = placeholder_for(view, tensor.device)
                # A graph that saved it outside our hooks now raises, and does not read NaN.
                tensor_state.set_version(tensor, version + 1)

    def _restore_owners(self) -> None:
        assert self.storage is not None
        with private.no_torch_function():
            for tensor, view, version in self._owners:
                if tensor.untyped_storage() is not self.storage:
                    tensor_state.set_version(tensor, version)
                    tensor.data = view.on(self.storage)
        self._owners = []  # or a tensor that is unguarded, and then rebound, could be reset
        for tensor in reversed(self._guarded):  # a wrapper first: not every use of it is seen
            lower_guard(tensor)
        self._guarded = []

    def _watch_for_resizing(self) -> None:
        """Nobody can reach the storage without passing the guard."""


class WeightIndex:
    """Finds the one handle of a weight, which all the passes in flight share.

    The engine owns it, and calls ``prepare_for`` before each layer. Each pass calls
    ``handle_for``. It keeps no handle alive: the passes and the guards do.
    """

    def __init__(self, resources: DeviceResources) -> None:
        self._resources = resources
        self._by_storage: ByStorage[weakref.ref[WeightHandle]] = ByStorage()
        self._by_layer: defaultdict[int, _WeakList[WeightHandle]] = defaultdict(_WeakList)

    def register(self, handle: WeightHandle) -> None:
        assert handle.storage is not None
        self._by_storage.put(handle.storage, weakref.ref(handle))

    def find(self, storage: torch.UntypedStorage) -> WeightHandle | None:
        known = self._by_storage.find(storage)
        return None if known is None else known()

    def handle_for(self, storage: torch.UntypedStorage, layer: int) -> WeightHandle:
        handle = self.find(storage) or WeightHandle(self._resources, storage, self)
        self.register(handle)
        self._by_layer[layer].add(handle)
        return handle

    def bytes_to_prepare(self, layer: int) -> int:
        """The most that ``prepare_for`` can add, even if making room for it evicts some of them."""
        handles = (*self._by_layer[layer].alive(), *self._by_layer[layer + 1].alive())
        return sum(h.nbytes for h in handles if not h.is_home or h.resident_bytes)

    def prepare_for(self, layer: int) -> None:
        """After a forward with no backward, the weights are still away."""
        for handle in self._by_layer[layer].alive():
            if not handle.is_home:
                handle.reload()
        for handle in self._by_layer[layer + 1].alive():
            if handle.state is State.OFFLOADED:
                handle.prefetch()

    def bring_all_home(self) -> None:
        for handles in self._by_layer.values():
            for handle in handles.alive():
                handle.reload()


class PassWeights:
    """The weights that one pass has claimed, which it keeps alive until backward reaches them.

    The recorder calls ``claim``. Backward calls ``bring_home`` for each layer, and
    ``make_readable`` for each node.
    """

    def __init__(self, resources: DeviceResources, index: WeightIndex) -> None:
        self._device = resources.device
        self._index = index
        self._claimed: list[tuple[int, WeightHandle]] = []  # with their layers, in order
        self._first_layers: dict[int, tuple[weakref.ref[WeightHandle], int]] = {}
        self._filled_on: set[Stream] = set()
        self._readers: set[Stream] = set()

    def claim(self, owner: Tensor, wrapper: Tensor | None, layer: int) -> tuple[WeightHandle, bool]:
        """Returns the weight's handle, and whether this is its first use in the pass."""
        handle = self._index.handle_for(owner.untyped_storage(), layer)
        handle.add_owner(owner, wrapper)
        self._device.record_use(owner, self._device.stream())  # the layer may end on another
        known, first_layer = self._first_layers.get(id(handle), (None, None))
        if known is not None and known() is handle:
            if first_layer != layer:
                handle.stay(Stay.USED_AGAIN)
            return handle, False
        handle.stay(None)  # the reasons of an earlier pass may have gone
        self._claimed.append((layer, handle))
        self._first_layers[id(handle)] = weakref.ref(handle), layer
        return handle, True

    def bring_home(self, lowest: int, highest: int) -> None:
        """Those of these layers."""
        for place in reversed(range(len(self._claimed))):
            layer, handle = self._claimed[place]
            if layer < lowest:
                return
            if layer <= highest:
                self._filled_on.add(handle.stream)
                self._readers.clear()
                handle.reload()
                del self._claimed[place]

    def make_readable(self) -> None:
        """Once unguarded, a weight may be read without being unpacked, as a checkpoint does."""
        if self._filled_on and (stream := self._device.stream()) not in self._readers:
            for filled_on in self._filled_on:
                self._device.follow(filled_on)
            self._readers.add(stream)
