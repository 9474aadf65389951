"""Turns each tensor that a layer saves into its packed form, with a handle and a record."""

import math
import weakref

import torch
from torch import Tensor, nn

from ..._torch import autograd_state, tensor_state
from ..params import offloaded_param
from ..params.known import KnownWeights, has_passing_cast, is_offloaded_weight
from ..params.saved_weights import SavedWeightHandle
from ..platform.device import Stream
from ..platform.settings import SMALLEST_MOVED
from ..platform.views import ALIGNMENT, View, has_other_data, has_plain_storage, inner_tensors
from ..recompute.tape import Read, Value
from ..stores.ranges import Range
from ..tensors.handle import Handle, Stay
from ..tensors.ledger import Charge, Kind
from ..tensors.log import LayerState, Role, SavedStorage
from ..tensors.packed import (
    Packed,
    PackedActivation,
    PackedInPlace,
    PackedSource,
    PackedWeight,
    PackedWrapper,
    SmallTensors,
)
from ..tensors.trace import Activity
from .names import Label, Names
from .passes import Pass, carry_out
from .replays import LayerReplays

_ACTIVATION = Role.MAY_OFFLOAD  # looking up an enum's member is slow
_WEIGHT = Role.WEIGHT
_THINNEST_VIEW = 16  # a view with more gaps than this to each byte is not worth its whole span


def _span_to_move(storage: torch.UntypedStorage, start: int, end: int) -> Range:
    """Returns the range of the whole storage, unless the given one is under half of it."""
    if 2 * (end - start) >= storage.nbytes():
        return 0, storage.nbytes()
    return start // ALIGNMENT * ALIGNMENT, end


class _TensorClassifier:
    """Tells a layer's weights from its activations. The tape holds this, and not the recorder."""

    def __init__(
        self, where: torch.device, names: Names, weights: KnownWeights, drops_casts: bool
    ) -> None:
        """Counts autocast's copies of weights as activations if the plan ``drops_casts``."""
        self._casts_from = names.site.first_node if drops_casts else math.inf
        self._where = where
        self._label_of = names.label_of
        self._weights = weights
        self._frozen_dtypes: dict[torch.Size, torch.dtype] = {}

    def record_parameter(self, parameter: Tensor) -> None:
        if not parameter.requires_grad and torch.is_autocast_enabled(self._where.type):
            self._frozen_dtypes[parameter.shape] = parameter.dtype

    def is_weight(self, tensor: Tensor, storage: torch.UntypedStorage) -> bool:
        """Returns whether ``tensor`` is a parameter, or a view or a cast of one."""
        label = self._label_of(storage)
        if label is not None and label.is_declared:
            return label.role is _WEIGHT
        base = tensor_state.view_base(tensor)
        if not base.is_leaf:
            if is_offloaded_weight(storage):  # as a checkpoint's backward hands it back
                return True
            # Autocast makes only 16-bit copies.
            parameter = autograd_state.parameter_cast_into(base) if base.itemsize == 2 else None
            return (
                parameter is not None
                and autograd_state.node_number(base.grad_fn) < self._casts_from
                and not has_passing_cast(parameter)
            )
        if self._weights.has(storage):
            return True
        if issubclass(type(base), nn.Parameter):
            return base is tensor or not has_other_data(base, storage)
        if not self._frozen_dtypes or base.requires_grad:
            return False
        # Autocast's copy of a frozen weight has no link to it. A wrong guess is harmless.
        return self._frozen_dtypes.get(base.shape, base.dtype) != base.dtype


class LayerCapture:
    """Adds a layer to a pass, enters its storages there, and makes room for their bytes.

    It deals with one tensor at a time. Its subclass, ``LayerRecorder``, follows the layer's course:
    it sets ``_stream`` and ``_offloads_early``, and offloads what collects in ``_in_reach``.
    """

    def __init__(
        self,
        pass_: Pass,
        weights: KnownWeights,
        names: Names,
        module: int | None = None,
    ) -> None:
        self.pass_ = pass_
        self._log = pass_.log
        self._records = pass_.records
        self._policy = pass_.policy
        self._resources = pass_.resources
        self._ledger = pass_.resources.ledger
        self._where = pass_.resources.device.where
        self._weights = weights
        self.layer = LayerState(len(self._log.layers), self._log.position + 1, module=module)
        self._log.layers.append(self.layer)
        self._names, self.site = names, names.site
        self._weights_stay = pass_.weights is None
        drops_casts = self._policy.recomputes and self._weights_stay
        self._classifier = _TensorClassifier(self._where, names, weights, drops_casts)
        self._current_stream = pass_.resources.device.stream
        self._stream: Stream = None  # that the running node was issued on
        self._offloads_early = False
        self._in_reach: list[SavedStorage] = []  # of the program, as far as we know
        self._small: tuple[SmallTensors, Charge] | None = None
        self._small_storages: set[int] = set()  # by their ids
        self._replays: LayerReplays | None = None
        self._views_of_weights: list[tuple[PackedInPlace, Tensor, str]] = []
        self._node = -1  # torch's count of nodes, at the latest save
        self._copies: dict[Value, torch.UntypedStorage] = {}  # of sources that others could write

    def _capture(
        self, tensor: Tensor, name: str, wrapper: Tensor | None = None, need: range | None = None
    ) -> Packed:
        """Packs ``tensor``. If a replay holds it, ``need`` is the positions at which that runs."""
        if not has_plain_storage(tensor):
            return self._capture_wrapper(tensor, name)
        if tensor.device != self._where:
            return PackedInPlace(tensor)
        storage = tensor.untyped_storage()
        label = self._names.label_of(storage)
        is_declared = label is not None and label.is_declared and label.role is not _WEIGHT
        if wrapper is not None or (not is_declared and self._classifier.is_weight(tensor, storage)):
            return self._capture_weight(tensor, storage, name, wrapper)
        nbytes = tensor.nbytes
        size = storage.nbytes()
        if size < SMALLEST_MOVED or nbytes == 0:
            self._small_storages.add(id(storage))
            return self._keep(tensor, min(nbytes, size))
        is_whole = nbytes == size
        start, end = (0, size) if is_whole else View.of(tensor).byte_range()
        version = tensor_state.version(tensor)
        known = self._records.find(storage) if id(storage) in self._records else None
        if known is not None and self._share(*known, tensor, version, (start, end)):
            self._record_need(known[0], need)
            return PackedActivation(known[1], tensor, version)
        if not is_whole:
            nbytes = min(nbytes, end - start)
            if nbytes < SMALLEST_MOVED or nbytes * _THINNEST_VIEW < end - start or end > size:
                return self._keep(tensor, nbytes)
            start, end = _span_to_move(storage, start, end)
        handle = Handle(self._resources, storage, (start, end), self._stream)
        base = tensor_state.view_base(tensor) if tensor.itemsize == 2 else None
        if base is not None and autograd_state.parameter_cast_into(base) is not None:
            handle.cast = weakref.ref(base)
        if not self._resources.settings.offload_activations:
            handle.stay(Stay.ACTIVATIONS_ARE_OFF)
        saved = self._enter(handle, storage, name, _ACTIVATION, label, version, need)
        saved.was_saved_whole = is_whole
        if saved.name is name:
            saved.title = self._names.title_of(name, tensor, need is None)
        if self._offloads_early:
            self._in_reach.append(saved)
        return PackedActivation(handle, tensor, version)

    def _keep(self, tensor: Tensor, nbytes: int) -> Packed:
        self.layer.small_bytes += nbytes
        self.layer.nbytes += nbytes
        if self._ledger.resident + nbytes > self._policy.soft_cap:
            carry_out(self._policy.admit(nbytes))
        if self._small is None:
            owner = SmallTensors()
            self._small = owner, self._ledger.open(owner, Kind.ACTIVATION)
        self._ledger.amend(self._small[1], self.layer.small_bytes)
        return PackedInPlace(tensor, self._small[0])

    def _capture_wrapper(self, tensor: Tensor, name: str) -> Packed:
        inner = inner_tensors(tensor)
        base = tensor_state.view_base(tensor)
        is_weight = isinstance(base, nn.Parameter)
        if inner is None or (is_weight and self.pass_.weights is None):
            return PackedInPlace(tensor)
        if is_weight:
            self.claim_parameter(name, base)
        wrapper = base if is_weight else None
        parts = {key: self._capture(part, f"{name}.{key}", wrapper) for key, part in inner.items()}
        return PackedWrapper(tensor, parts)

    # Activations

    def _record_need(self, saved: SavedStorage, need: range | None) -> None:
        if need is None:
            saved.saved_last = saved.last = self._log.position
        else:  # reading it for a replay is not saving it here
            saved.record_need(need)

    def _share(
        self, saved: SavedStorage, handle: Handle, tensor: Tensor, version: int, span: Range
    ) -> bool:
        """Returns whether this save can share an earlier ``handle``, which it widens if need be."""
        if saved.version != version or handle.replay is not None:
            return False
        if self._stream is not handle.stream:
            if not saved.was_saved_whole:  # the compute stream may not have waited for this part
                return False
            self._resources.device.record_use(tensor, self._stream)  # so that it may be freed early
        start, end = span
        if handle.start <= start and end <= handle.end:
            return True
        if handle.stored is not None or handle.storage is None:
            return False
        handle.widen(_span_to_move(handle.storage, min(start, handle.start), max(end, handle.end)))
        growth = handle.nbytes - saved.nbytes
        self.layer.nbytes += growth if saved.is_saved else 0
        saved.nbytes = handle.nbytes
        carry_out(self._policy.admit(growth))
        if handle.storage is not None:  # making room may have evicted this very one
            handle.count()
        return True

    def _enter(
        self,
        handle: Handle,
        storage: torch.UntypedStorage,
        name: str,
        role: Role,
        label: Label | None,
        version: int = 0,
        need: range | None = None,
    ) -> SavedStorage:
        """Makes a new record, makes room for its bytes, and counts them."""
        label = label if need is None else None
        if label is not None:
            name = self._names.unique(label.name)
            role = role if role is _WEIGHT else label.role
        elif role is _WEIGHT:
            name = self._names.unique(name)
        saved = SavedStorage(name, role, handle, self._log.position, version)
        if label is not None and label.is_declared:
            saved.is_declared = True
        if need is None:
            self.layer.nbytes += saved.nbytes
        else:
            saved.is_saved = False
            saved.first = need[0]
            saved.last = need[-1]
        if self.pass_.marked_to_stay and self.pass_.marked_to_stay.find(storage):
            handle.stay(Stay.MARKED)
        self._records[id(storage)] = saved
        self.layer.storages.append(saved)
        if self._policy.awaits_size:
            self._log.trace.tick(Activity.SETUP, self.layer.index, self._log.position)
            self._policy.take_size_from(saved)
            self._tick()
        if need is None:
            self._count(handle)
        return saved

    def _tick(self) -> None:
        self._log.trace.tick(Activity.FORWARD, self.layer.index, self._log.position)

    def _count(self, handle: Handle) -> None:
        if self._ledger.resident + handle.nbytes > self._policy.soft_cap:
            carry_out(self._policy.admit(handle.nbytes))
        handle.count()

    # Weights

    def claim_parameter(self, name: str, parameter: Tensor) -> None:
        """Lets a weight leave even if autograd saves only a cast of it, or nothing."""
        if (
            self.pass_.weights is None
            or nn.parameter.is_lazy(parameter)
            or offloaded_param.param_of(parameter)
        ):
            return
        self._classifier.record_parameter(parameter)
        inner = None if has_plain_storage(parameter) else inner_tensors(parameter)
        for tensor in [parameter] if inner is None else inner.values():
            if has_plain_storage(tensor) and tensor.device == self._where:
                self._claim(tensor, name, None if inner is None else parameter)

    def _capture_weight(
        self, tensor: Tensor, storage: torch.UntypedStorage, name: str, wrapper: Tensor | None
    ) -> Packed:
        if is_offloaded_weight(storage):
            return offloaded_param.pack(tensor)
        base = tensor_state.view_base(tensor)
        if self.pass_.weights is None or (
            wrapper is None and self._weights.is_out_of_reach(storage)
        ):
            packed = PackedInPlace(tensor)
            if base is not tensor and type(base) is nn.Parameter:
                self._views_of_weights.append((packed, base, name))
            return packed
        parameter = autograd_state.parameter_cast_into(base)
        # The Parameter goes first: its guard is what protects the cast.
        source = None if parameter is None else self._claim(parameter, name, None)
        handle = self._claim(base, name, wrapper)
        if handle is None:
            return PackedInPlace(tensor)
        if source is not None:
            source.casts.add(handle)
            handle.cast_of = source
        return PackedWeight(handle.tensor, tensor)

    def _capture_former_weights(self) -> None:
        """Takes as activations the weights that only the graph still has."""
        views, self._views_of_weights = self._views_of_weights, []
        for packed, parameter, name in views:
            if has_other_data(parameter, packed.tensor.untyped_storage()):
                packed.become(self._capture(packed.tensor, name))

    def _claim(self, owner: Tensor, name: str, wrapper: Tensor | None) -> SavedWeightHandle | None:
        assert self.pass_.weights is not None
        if owner.nbytes < SMALLEST_MOVED:
            return None
        storage = owner.untyped_storage()
        if is_offloaded_weight(storage):
            return None
        handle, is_new = self.pass_.weights.claim(owner, wrapper, self.layer.index)
        if is_new:
            self._enter(handle, storage, name, _WEIGHT, self._names.label_of(storage))
        return handle

    # Sources of replays

    def _hold(self, read: Read, name: str, need: range, stream: Stream) -> Packed:
        tensor, value = read.tensor, read.value
        assert tensor is not None and value is not None
        self._stream = stream
        if read.is_weight:
            return self._capture_weight(tensor, tensor.untyped_storage(), name, None)
        is_kept_by_the_program = value.is_kept_by_the_program
        storage = tensor.untyped_storage()
        if value.nbytes < SMALLEST_MOVED:
            if id(storage) in self._small_storages:
                return PackedInPlace(tensor)
            if value in self._copies:
                return self._keep(read.view.on(self._copies[value]), 0)
            copy = self._copies[value] = storage.clone()  # which nobody else can write to
            return self._keep(read.view.on(copy), value.nbytes)
        if is_kept_by_the_program:  # which may write to it
            if value not in self._copies:
                self._copies[value] = storage.clone()
            tensor = read.view.on(self._copies[value])
        # A slice of an activation would keep all of it, so all of it must be able to leave.
        if tensor.nbytes >= value.nbytes or not value.is_activation:
            return self._capture(tensor, name, need=need)
        whole = tensor.detach().as_strided((value.nbytes // tensor.itemsize,), (1,), 0)
        packed = self._capture(whole, name, need=need)
        assert isinstance(packed, PackedActivation)
        return PackedSource(packed.handle, read.view, tensor_state.version(whole))
