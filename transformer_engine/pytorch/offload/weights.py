"""A weight that leaves the device between its layer's forward and its backward.

The Parameter keeps its identity and its device: moving it would reset its gradient accumulator,
and DDP would silently stop reducing it. Only its ``.data`` is swapped for a placeholder, under a
guard that brings the values back for whoever touches it.
"""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from .. import torch_internals
from .by_storage import ByStorage
from .depot import Depot
from .guard import is_guarded, lower_guard, raise_guard
from .handle import Handle, State
from .views import View


class _Owner(NamedTuple):
    tensor: Tensor
    view: View
    version: int


class WeightHandle(Handle):
    def __init__(self, depot: Depot, storage: torch.UntypedStorage, index: "WeightIndex") -> None:
        super().__init__(depot, storage, (0, storage.nbytes()), depot.device.stream())
        self._index = index
        self._known: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._wrapper: weakref.ref[Tensor] | None = None
        self._owners: list[_Owner] = []  # while it is guarded
        self._guarded: list[Tensor] = []
        self._casts: weakref.WeakSet[WeightHandle] = weakref.WeakSet()
        self._cast_of: weakref.ref[WeightHandle] | None = None

    def add_owner(self, tensor: Tensor, wrapper: Tensor | None) -> None:
        """Notes a tensor that may keep the storage alive, and the subclass that holds it."""
        self._known[id(tensor)] = tensor
        if wrapper is not None:
            self._wrapper = weakref.ref(wrapper)

    def add_cast(self, cast: "WeightHandle") -> None:
        """Autocast's cache reads a cast unguarded, but only after touching its Parameter."""
        self._casts.add(cast)
        cast._cast_of = weakref.ref(self)

    def send(self) -> None:
        if self.storage is None or self.parcel or self.stays_because:
            return
        # One may have been given other memory since it was noted.
        owners = [
            t
            for t in self._known.values()
            if not is_guarded(t) and t.untyped_storage() is self.storage
        ]
        self.stays_because = self._reason_to_stay(owners)
        self._stream = self._depot.device.stream()
        super().send()
        if self.parcel is None:
            return
        # From here on, since a write after the copy has begun would make the copy stale.
        self._owners = [_Owner(t, View.of(t), torch_internals.version(t)) for t in owners]
        wrapper = None if self._wrapper is None else self._wrapper()
        self._guarded = (
            owners if not owners or wrapper is None or is_guarded(wrapper) else [*owners, wrapper]
        )
        for tensor in self._guarded:
            raise_guard(tensor, self.come_home)

    def come_home(self) -> None:
        """Makes it an ordinary weight again, which no longer counts against the budget."""
        with torch.inference_mode(False), torch.no_grad():
            self.fetch()
            self.finish_transfer()
            self._restore_owners()
        self.parcel = None  # no version counter proves that a weight has not changed since
        self.uncount()
        for cast in list(self._casts):
            cast.come_home()

    def tensor(self, view: View) -> Tensor:
        self.come_home()
        return super().tensor(view)

    def _reason_to_stay(self, owners: list[Tensor]) -> str | None:
        assert self.storage is not None
        if (
            torch_internals.tensors_sharing(self.storage) > len(owners)
            or self.storage.nbytes() == 0
        ):
            return "another system owns or shares its memory"
        is_shared = not self._depot.device.is_accelerator and self.storage.is_shared()
        if is_shared or not self.storage.resizable():
            return "its memory belongs to NumPy, a file or another process"
        if owners and self._cast_of is not None:
            parameter = self._cast_of()
            if parameter is None or not parameter._guarded:
                return "autocast caches it, and its Parameter stays"
        return None

    def _let_go(self) -> None:
        with torch_internals.no_torch_function():
            for tensor, view, version in self._owners:
                all_ones = tensor.new_full((view.dtype.itemsize,), 255, dtype=torch.uint8)
                tensor.data = all_ones.view(view.dtype)[0].expand(view.shape)  # NaN
                # A graph that saved it outside our hooks now raises, and does not read NaN.
                torch_internals.set_version(tensor, version + 1)
        super()._let_go()

    def _restore_owners(self) -> None:
        assert self.storage is not None
        for tensor in self._guarded:
            lower_guard(tensor)
        for tensor, view, version in self._owners:
            if tensor.untyped_storage() is not self.storage:
                tensor.data = view.on(self.storage)
                torch_internals.set_version(tensor, version)
        self._owners, self._guarded = [], []
        self._index.register(self)

    def _watch_for_resizing(self) -> None:
        """Nobody can reach the storage without passing the guard."""


class WeightIndex:
    """Finds the one handle of a weight, which all the passes in flight share."""

    def __init__(self, depot: Depot) -> None:
        self._depot = depot
        self._by_storage: ByStorage[weakref.ref[WeightHandle]] = ByStorage()
        self._by_layer: dict[int, weakref.WeakSet[WeightHandle]] = {}

    def register(self, handle: WeightHandle) -> None:
        assert handle.storage is not None
        self._by_storage.put(handle.storage, weakref.ref(handle))

    def find(self, storage: torch.UntypedStorage) -> WeightHandle | None:
        known = self._by_storage.find(storage)
        return None if known is None else known()

    def handle_for(self, storage: torch.UntypedStorage, layer: int) -> WeightHandle:
        handle = self.find(storage) or WeightHandle(self._depot, storage, self)
        self.register(handle)
        self._by_layer.setdefault(layer, weakref.WeakSet()).add(handle)
        return handle

    def prepare_for(self, layer: int) -> None:
        """After a forward with no backward, the weights are still away."""
        for handle in list(self._by_layer.get(layer, ())):
            if handle.parcel is not None:
                handle.come_home()
        for handle in list(self._by_layer.get(layer + 1, ())):
            if handle.state is State.AWAY:
                handle.fetch()

    def bring_all_home(self) -> None:
        for handles in self._by_layer.values():
            for handle in list(handles):
                handle.come_home()
