"""Follows the layer whose forward is running, from its first node to its end."""

from collections.abc import Sequence

from torch import Tensor, nn

from ..._torch import private, transforms
from ..params.offloaded_param import OWNER, is_closed
from ..platform.views import has_plain_storage
from ..recompute.tape import RecomputeCandidate
from ..tensors.handle import Stay
from ..tensors.log import Role
from ..tensors.packed import Packed, PackedActivation, PackedInPlace
from ..tensors.trace import Trace
from .capture import LayerCapture
from .passes import carry_out, move_postponed
from .replays import LayerReplays

_RECOMPUTABLE = Role.RECOMPUTABLE  # looking up an enum's member is slow
_WEIGHT = Role.WEIGHT


class LayerRecorder(LayerCapture):
    """Follows one layer's nodes and saved tensors, and offloads and drops them for the policy.

    It is the only writer of its ``LayerState`` and of the ``SavedStorage`` records in it, until
    the audit. The engine makes it, which adds the layer to the pass, gives it each tensor to
    ``pack``, and calls ``close``. In between, modules may say what their tensors are and add
    recompute candidates.
    """

    # What modules tell it

    def declare(self, name: str, tensor: Tensor, role: Role) -> None:
        """Says what a tensor is, and that it has been filled."""
        kind = type(tensor)
        if kind is nn.Parameter and self._weights_stay:
            return  # its class says what it is, and it gets no record
        if kind is Tensor or has_plain_storage(tensor):  # a fused module takes only dense ones
            self._names.label(tensor.untyped_storage(), name, role, True)

    def declare_parameters(self, name: str, parameters: Sequence[Tensor]) -> None:
        """Names Parameter objects that backward holds, with their ``main_grad``."""
        for parameter in parameters:
            main_grad = getattr(parameter, "main_grad", None)
            if isinstance(main_grad, Tensor):
                self.layer.parameters[f"{name}.main_grad"] = main_grad.nbytes
            self.claim_parameter(name, parameter)

    def mark_to_stay(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self.pass_.marked_to_stay.put(storage, True)
        if known := self._records.find(storage):
            known[1].stay(Stay.MARKED)

    def add_candidate(self, candidate: RecomputeCandidate) -> None:
        """Takes a way to recompute tensors, by calling the next three methods."""
        self.suggest(candidate.name, candidate.results)
        if name := self.name_candidate(candidate.name):
            self.take_candidate(candidate._replace(name=name))

    def suggest(self, name: str, results: Sequence[Tensor]) -> None:
        """Names the ``results`` of a recompute candidate, unless a module declares them."""
        for result in results:
            if has_plain_storage(result):
                self._names.label(result.untyped_storage(), name, _RECOMPUTABLE, False)

    def name_candidate(self, name: str) -> str | None:
        """Uses up a candidate's name in this layer, and returns it if the policy wants it."""
        name = self._names.next_replay(name)
        is_wanted = self._policy.wants_replay(name) and not (
            transforms.is_transformed() or transforms.has_dual_tensors()
        )
        return name if is_wanted else None

    def take_candidate(self, candidate: RecomputeCandidate) -> None:
        """Records a candidate that has the name which ``name_candidate`` returned."""
        self.replays().add_candidate(candidate)

    def replays(self) -> LayerReplays:
        if self._replays is None:
            self._replays = LayerReplays(
                self.pass_, self.layer, self._names, self._classifier.is_weight
            )
        return self._replays

    def end_module(self) -> None:
        """Records that the layer's module has returned, though more may yet be saved."""
        self.layer.module_ends_at = self._log.position

    # What the engine tells it

    def open(self) -> None:
        carry_out(self._policy.begin_layer())
        self._offloads_early = self._policy.may_offload_early()

    def pack(self, tensor: Tensor) -> Packed:
        node = private.node_count()
        if node != self._node:
            self._node = node
            self._begin_node()
        name = self._names.next_save()
        if type(tensor) is nn.Parameter and self._weights_stay and OWNER not in tensor.__dict__:
            return PackedInPlace(tensor)
        if type(tensor) is not Tensor and is_closed(tensor):  # a weight, outside its layer's turn
            return PackedInPlace(tensor)
        packed = self._capture(tensor, name)
        if type(packed) is PackedActivation and self._replays:
            maker = self._replays.tape.record_saved(tensor.untyped_storage())
            packed.backward_can_replay = maker is not None and maker.fused_share is not None
        return packed

    def discard(self) -> None:
        """Takes the layer out of its pass, in place of closing it."""
        self._log.layers.pop()

    def close(self) -> None:
        layer = self.layer
        layer.last_position = self._log.position
        self._capture_former_weights()
        if self._replays is None:
            self._policy.review_layer()
        else:
            self._drop(self._replays)
        for saved in layer.storages if self.pass_.weights else ():
            if saved.role is _WEIGHT:  # any part of the layer's backward may read it
                saved.first = layer.first_position
                saved.last = layer.last_position
        layer.is_closed = True
        move_postponed(self._resources)
        carry_out(self._policy.end_layer(), self._timed)
        self._log.budget_bytes = self._policy.budget_bytes

    # Nodes

    def _begin_node(self) -> None:
        if self._replays is not None:
            self._replays.tape.look_for_emptied_weights(self._log.position)
        self._log.position += 1
        self._stream = self._current_stream()
        self._names.begin_node(self._node)
        if self._policy.is_timed:
            self._tick()
        if self._in_reach:
            self._offload_unreachable()
        if due := self._policy.begin_node():
            carry_out(due, self._timed)

    @property
    def _timed(self) -> Trace | None:
        return self._log.trace if self._policy.is_timed else None

    def _offload_unreachable(self) -> None:
        """Offloads the storages that the program has let go of. See Note [Reach]."""
        in_reach, final = [], []
        for saved in self._in_reach:
            if (handle := saved.handle()) is not None and handle.is_reachable:
                in_reach.append(saved)
            elif handle is not None:
                saved.let_go_at = self._log.position
                final.append(saved)
        self._in_reach = in_reach
        if final:
            carry_out(self._policy.offload_early(final), self._timed)

    # Replays

    def _drop(self, replays: LayerReplays) -> None:
        """Drops what the policy recomputes, and only then counts the sources that nobody saved."""
        with private.no_torch_function():
            candidates = replays.finish(self._small_storages)
            self._policy.review_layer()
            replays.drop(candidates, self._hold)
        self._replays = None  # it holds aliases of weights, which would look like foreign owners
        self._copies.clear()
        for saved in self.layer.storages:
            if not saved.is_saved and (handle := saved.handle()) and handle.storage is not None:
                self._count(handle)
