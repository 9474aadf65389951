"""Records what a backward with ``create_graph=True`` saves, as a pass of its own.

That *derived pass* has a layer for each layer that the backward goes through. It is counted, moved
and prefetched like any other, so a gradient penalty keeps to the budget.
"""

from collections.abc import Callable

from torch import Tensor

from ..._torch import saved_hooks, tensor_state
from ..._torch.compiler import never_compiled
from ..params.known import KnownWeights
from ..platform.by_storage import ByStorage
from ..platform.views import has_plain_storage
from ..recompute.checksums import ReplayWatch
from ..tensors.log import LayerState, SavedStorage
from ..tensors.packed import Packed, PackedActivation, PackedInPlace, PackedWeight, PackedWrapper
from ..tensors.roles import Role
from .names import Names, Site
from .passes import Pass, Ticket
from .recorder import LayerRecorder


class Derivation:
    """Owns a derived pass's open layer, and is its pack hook. Its origin's backward calls it."""

    def __init__(self, pass_: Pass, weights: KnownWeights, watch: ReplayWatch) -> None:
        self._pass = pass_
        self._weights = weights
        self._watch = watch
        self._recorder: _DerivedRecorder | None = None

    def record_unpacked(
        self, packed: Packed, tensor: Tensor, layer: LayerState, unpack: Callable[[Ticket], Tensor]
    ) -> None:
        """Records an unpacked tensor, and installs hooks that autograd removes after this node."""
        if getattr(saved_hooks.active_pack_hook(), "func", None) != self.pack:
            saved_hooks.push_hooks(saved_hooks.PackHook(self.pack), unpack)
        if self._recorder is None:
            self._recorder = _DerivedRecorder(self._pass, self._weights, self._watch, layer)
            self._recorder.open()
        self._recorder.record_unpacked(packed, tensor)

    @never_compiled
    def pack(self, tensor: Tensor) -> Ticket:
        if self._recorder is None:
            return PackedInPlace(tensor), None, None, -1
        packed = self._recorder.pack(tensor)
        return packed, self._pass, self._recorder.layer, self._pass.log.position

    def close_layer(self) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            recorder.close()


class _DerivedRecorder(LayerRecorder):
    """Reuses the handles of tensors that were just unpacked, so that none is counted twice."""

    def __init__(
        self, pass_: Pass, weights: KnownWeights, watch: ReplayWatch, origin: LayerState
    ) -> None:
        super().__init__(pass_, weights, watch, Names(None, {}, Site()))
        self.layer.origin = origin.index if origin.origin is None else origin.origin
        self._unpacked: ByStorage[Packed] = ByStorage()

    def record_unpacked(self, packed: Packed, tensor: Tensor) -> None:
        if isinstance(packed, PackedWrapper):
            for name, inner in packed.inner.items():
                self.record_unpacked(inner, getattr(tensor, name))
        elif has_plain_storage(tensor):
            self._unpacked.put(tensor.untyped_storage(), packed)

    def _capture(
        self, tensor: Tensor, name: str, wrapper: Tensor | None = None, need: range | None = None
    ) -> Packed:
        is_plain = has_plain_storage(tensor)
        earlier = self._unpacked.find(tensor.untyped_storage()) if is_plain else None
        if isinstance(earlier, PackedInPlace):
            return PackedInPlace(tensor)
        if isinstance(earlier, PackedWeight):
            return PackedWeight(earlier.holder, tensor)
        if not (isinstance(earlier, PackedActivation) and earlier.handle.is_whole):
            return super()._capture(tensor, name, wrapper, need)
        handle = earlier.handle
        handle.set_replay(None)  # this pass has reserved no memory for the replay's sources
        storage = tensor.untyped_storage()
        version = tensor_state.version(tensor)
        if known := self.pass_.records.find(storage):
            self._record_need(known[0], None)
        else:
            saved = SavedStorage(name, Role.MAY_OFFLOAD, handle, self._log.position, version)
            saved.is_duplicate = True
            self.pass_.records[id(storage)] = saved
            self.layer.storages.append(saved)
        return PackedActivation(handle, tensor, version)
