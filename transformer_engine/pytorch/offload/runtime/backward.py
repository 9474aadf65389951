"""Follows one backward through one pass.

What a backward with ``create_graph=True`` saves is a *derived pass*, with a layer for each that it
goes through. That is counted and moved like any other, so a gradient penalty keeps to the budget.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._torch import autograd_state, saved_hooks, tensor_state
from ..._torch.compiler import never_compiled
from ..params.known import KnownWeights
from ..platform.notices import Topic
from ..platform.views import has_plain_storage
from ..platform.weak import ByStorage
from ..tensors.log import LayerState, PassLog, Role, SavedStorage
from ..tensors.packed import (
    LEFT_TO_BACKWARD,
    Packed,
    PackedActivation,
    PackedInPlace,
    PackedWeight,
    PackedWrapper,
)
from ..tensors.trace import Activity
from . import other_holders
from .names import Names, Site
from .passes import Pass, carry_out, tidy
from .recorder import LayerRecorder
from .tickets import Ticket


class Backward:
    """Follows one call of autograd's backward down the layers of one pass, and acts for its policy.

    It owns the place that backward has reached. The engine makes it at the first tensor to be
    unpacked, and calls ``load`` for each, ``pause`` when another pass's node runs, and ``end``.
    The pass holds it, so it holds only the pass's parts.
    """

    def __init__(self, pass_: Pass, task: int, weights: KnownWeights, is_nested: bool) -> None:
        self.task = task  # see autograd_state.backward_id
        self.is_nested = is_nested  # forward called it, and will go on afterwards
        self.has_failed = False
        self.is_idle_in: LayerState | None = None  # where tensors may be loaded without asking it
        self._layer: LayerState | None = None
        self.position = -1  # of the node that it has last made ready
        self._resources = pass_.resources
        self._log = pass_.log
        self._policy = pass_.policy
        self._own_weights = pass_.weights
        self._is_derived = pass_.is_derived
        self._weights = weights
        self._top_layer = sum(layer.is_closed for layer in self._log.layers) - 1
        self._derivation: _Derivation | None = None
        self._is_idle = True  # all is on the device, so the policy has nothing to say
        if (
            self._policy.is_timed
            or weights.prefetcher
            or pass_.weights
            or pass_.is_derived
            or self._log.derived
            or any(saved.is_absent for saved in self._log.storages())
        ):
            self._wake()

    def _wake(self) -> None:
        self._policy.begin_backward()
        self._is_idle = False
        self.is_idle_in = None

    def load(
        self, packed: Packed, layer: LayerState, position: int, unpack: Callable[[Ticket], Tensor]
    ) -> Tensor:
        """Returns a saved tensor. ``unpack`` is the hook for what the running node saves."""
        builds_graph = torch.is_grad_enabled() and autograd_state.backward_builds_graph()
        if builds_graph and self._is_idle:
            self._wake()
        if position != self.position:
            self._begin_node(layer, position)
        if type(packed) is PackedActivation and packed.is_left_to_backward:
            return LEFT_TO_BACKWARD
        tensor = packed.load()
        if builds_graph and (derivation := self._derive()):
            derivation.record_unpacked(packed, tensor, layer, unpack)
        return tensor

    def pause(self) -> None:
        self._log.trace.tick(Activity.ELSEWHERE)
        self._policy.pause_backward()
        self._layer = self.is_idle_in = None
        self.position = -1
        if self._derivation is not None:
            self._derivation.close_layer()

    @property
    def layer_index(self) -> int | None:
        return None if self._layer is None else self._layer.index

    def end(self) -> None:
        self.pause()
        if not self.is_nested:  # a graph that was retained may come back through its loss
            carry_out(self._policy.leave_layers())
        if self._own_weights is not None:
            self._own_weights.release(0, self._top_layer)
            self._own_weights.make_readable()
        self._derivation = None
        if not self.is_nested and (prefetcher := self._weights.prefetcher) is not None:
            prefetcher.finish()  # before the policy reads what is left on the device
        if not self.is_nested and (warning := self._policy.end_backward()):
            self._resources.notices.warn(Topic.BUDGET_TOO_LOW, warning)

    def _begin_node(self, layer: LayerState, position: int) -> None:
        is_new_layer = layer is not self._layer
        self._layer = layer
        self.position = position
        if is_new_layer:
            if self._derivation is not None:
                self._derivation.close_layer()
            tidy(self._resources, layer)
            # A derived pass shares its origin's trace, whose times for each layer it must not join.
            self._log.trace.tick(Activity.BACKWARD, -1 if self._is_derived else layer.index)
        if (prefetcher := self._weights.prefetcher) is not None:
            prefetcher.follow_backward(layer, position)
        if self._is_idle:
            self.is_idle_in = layer
        else:
            carry_out(self._policy.before_node(layer, position))
        if self._own_weights is not None:
            if is_new_layer:
                self._own_weights.release(layer.index, self._top_layer)
            self._own_weights.make_readable()

    def _derive(self) -> "_Derivation | None":
        """Returns the derived pass's recorder, or None if foreign hooks take what is saved."""
        hook, notices = saved_hooks.active_pack_hook(), self._resources.notices
        if hook is not None and not other_holders.is_ours(hook):
            if not saved_hooks.is_checkpoint_hook(hook):  # a checkpoint reruns under its own
                other_holders.record(self._log, other_holders.name_of(hook), notices)
            return None
        if self._derivation is None:
            log = PassLog(self._log.trace)
            self._log.derived.append(log)
            derived = Pass(self._resources, log, self._policy.derive(log), is_derived=True)
            self._derivation = _Derivation(derived, self._weights)
            if self._log.has_checkpoints:  # what they recompute is saved past our hooks
                other_holders.record(self._log, other_holders.SECOND_DERIVATIVE, notices)
        return self._derivation


class _Derivation:
    """Owns a derived pass's open layer, and is its pack hook. Its origin's backward calls it."""

    def __init__(self, pass_: Pass, weights: KnownWeights) -> None:
        self._pass = pass_
        self._weights = weights
        self._recorder: _DerivedRecorder | None = None

    def record_unpacked(
        self, packed: Packed, tensor: Tensor, layer: LayerState, unpack: Callable[[Ticket], Tensor]
    ) -> None:
        """Records an unpacked tensor, and installs hooks that autograd removes after this node."""
        if getattr(saved_hooks.active_pack_hook(), "func", None) != self.pack:
            saved_hooks.push_hooks(saved_hooks.PackHook(self.pack), unpack)
        if self._recorder is None:
            self._recorder = _DerivedRecorder(self._pass, self._weights, layer)
            self._recorder.open()
        self._recorder.record_unpacked(packed, tensor)

    @never_compiled
    def pack(self, tensor: Tensor) -> Ticket:
        if self._recorder is None:
            return Ticket((PackedInPlace(tensor), None, None, -1))
        packed = self._recorder.pack(tensor)
        return Ticket((packed, self._pass, self._recorder.layer, self._pass.log.position))

    def close_layer(self) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            recorder.close()


class _DerivedRecorder(LayerRecorder):
    """Reuses the handles of tensors that were just unpacked, so that none is counted twice."""

    def __init__(self, pass_: Pass, weights: KnownWeights, origin: LayerState) -> None:
        super().__init__(pass_, weights, Names(None, {}, Site()))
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
            return PackedWeight(earlier.bring, tensor)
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
