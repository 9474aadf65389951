"""One backward through one pass."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._torch import autograd_state, saved_hooks
from ..params.known import KnownWeights
from ..platform.notices import Topic
from ..recompute.checksums import ReplayWatch
from ..tensors.log import LayerState, PassLog
from ..tensors.packed import LEFT_TO_BACKWARD, Packed, PackedActivation
from ..tensors.trace import Activity
from . import other_holders
from .derivation import Derivation
from .moves import carry_out, tidy
from .passes import Pass, Ticket


class Backward:
    """Follows one call of autograd's backward down the layers of one pass, and acts for its policy.

    It owns the place that backward has reached. The engine makes it at the first tensor to be
    unpacked, and calls ``load`` for each, ``pause`` when another pass's node runs, and ``end``.
    The pass holds it, so it holds only the pass's parts.
    """

    def __init__(
        self, pass_: Pass, task: int, weights: KnownWeights, watch: ReplayWatch, is_nested: bool
    ) -> None:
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
        self._watch = watch
        self._top_layer = sum(layer.is_closed for layer in self._log.layers) - 1
        self._derivation: Derivation | None = None
        self._is_idle = True  # all is on the device, so the policy has nothing to say
        if self._needs_policy():
            self._wake()

    def _needs_policy(self) -> bool:
        return bool(
            self._policy.is_timed
            or self._weights.prefetcher
            or self._own_weights
            or self._is_derived
            or self._log.derived
            or self._log.has_absences()
        )

    def _wake(self) -> None:
        self._policy.begin_backward()
        self._is_idle = False
        self.is_idle_in = None

    def load(
        self, packed: Packed, layer: LayerState, position: int, unpack: Callable[[Ticket], Tensor]
    ) -> Tensor:
        """``unpack`` is the engine's hook, for whatever the running node saves in turn."""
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

    def _derive(self) -> Derivation | None:
        """None if someone else's hooks are taking what this backward saves."""
        hook = saved_hooks.active_pack_hook()
        if hook is not None and not other_holders.is_ours(hook):
            other_holders.record_hook(self._log, hook, self._resources.notices)
            return None
        if self._derivation is None:
            log = PassLog(self._log.trace)
            self._log.derived.append(log)
            derived = Pass(self._resources, log, self._policy.derive(log), is_derived=True)
            self._derivation = Derivation(derived, self._weights, self._watch)
            other_holders.record_second_derivative(self._log, self._resources.notices)
        return self._derivation
