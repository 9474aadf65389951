"""Sorts each saved tensor: a weight, an activation with a handle, or one that stays."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import torch_internals
from .by_storage import ByStorage
from .device import Stream
from .handle import Handle
from .log import Entry, LayerLog
from .passes import Pass
from .roles import Role
from .saved import Attached, Holder, Kept, Saved, Stored, Wrapped
from .schedule import Schedule
from .sizes import SMALLEST_MOVED
from .views import View, has_plain_storage, inner_tensors
from .weights import WeightHandle, WeightIndex

MARKED = "marked with mark_not_offload"
_ACTIVATION, _WEIGHT = Role.MAY_OFFLOAD, Role.WEIGHT  # looking up an enum's member is slow
_THINNEST_VIEW = 16  # a view with more gaps than this to each byte is not worth its whole span
_ALIGNMENT = 512  # the allocators', so that a range comes back aligned as it was


class Label(NamedTuple):
    name: str
    role: Role
    is_declared: bool  # by a module that has finished writing it


class Weights(NamedTuple):
    """What the engine knows about weights beyond a single pass."""

    movable: WeightIndex | None  # None unless offload_weights
    streamed: ByStorage[Holder]
    lasting: ByStorage[bool]  # parameters that do not move


class Capturer:
    def __init__(self, current: Pass, weights: Weights, schedule: Schedule) -> None:
        self.current, self._weights, self._schedule = current, weights, schedule
        self._depot, self._where = current.depot, current.depot.device.where
        self._sends_early = schedule.may_send_early(current)
        self.log: LayerLog = current.layers[-1]
        self.labels: ByStorage[Label] = ByStorage()
        self.stream: Stream = None  # that the running node was issued on
        self.unsent: list[Entry] = []
        self._frozen_dtypes: dict[torch.Size, torch.dtype] = {}  # of parameters, by their shapes
        self._uses: dict[str, int] = {}

    def unique(self, name: str) -> str:
        self._uses[name] = self._uses.get(name, 0) + 1
        return name if self._uses[name] == 1 else f"{name}#{self._uses[name]}"

    def is_activation(self, tensor: Tensor | None) -> bool:
        """Whether it is large enough to matter, on our device, and not a weight."""
        return (
            tensor is not None
            and has_plain_storage(tensor)
            and tensor.device == self._depot.device.where
            and tensor.untyped_storage().nbytes() >= SMALLEST_MOVED
            and not self._is_weight(tensor, tensor.untyped_storage())
        )

    def capture(self, tensor: Tensor, name: str, wrapper: Tensor | None = None) -> Saved:
        """``name`` serves if nobody has labelled the storage."""
        if not has_plain_storage(tensor):
            return self._capture_wrapper(tensor, name)
        if tensor.device != self._where:
            return Kept(tensor)
        storage, nbytes = tensor.untyped_storage(), tensor.nbytes
        if wrapper is not None or self._is_weight(tensor, storage):
            return self._capture_weight(tensor, storage, name, wrapper)
        room = storage.nbytes()
        if room < SMALLEST_MOVED or nbytes == 0:
            return self._keep(tensor, min(nbytes, room))
        is_all = nbytes == room
        start, end = (0, room) if is_all else View.of(tensor).byte_range()
        version, size = torch_internals.version(tensor), min(nbytes, end - start)
        known = self.current.handle_of(storage) if id(storage) in self.current.entries else None
        if known is not None and self._share(*known, version, start, end):
            return Attached(known[1], tensor, version)
        if size < SMALLEST_MOVED or size * _THINNEST_VIEW < end - start or end > room:
            return self._keep(tensor, size)
        span = (start, end) if is_all else _worth_moving(storage, start, end)
        handle, entry = self._add_activation(storage, span, name, version)
        if known is not None and self._was_dropped_earlier(*known):
            known[0].is_saved_again = entry.is_duplicate = True
        return Attached(handle, tensor, version)

    def capture_source(self, tensor: Tensor, name: str, first: int, last: int) -> Saved:
        """Saves a tensor for a replay whose products backward needs from ``last`` to ``first``."""
        known = self.current.handle_of(tensor.untyped_storage())
        before = None if known is None else (known[0], known[0].saved_last, known[0].last)
        saved = self.capture(tensor, name)
        known = self.current.handle_of(tensor.untyped_storage())
        if known is not None and known[0].role is not _WEIGHT:
            entry = known[0]
            if before is None or before[0] is not entry:
                entry.name, entry.is_saved, entry.first, entry.last = name, False, first, last
                self.log.nbytes -= entry.nbytes
            else:  # reading it for a replay is not saving it here
                entry.saved_last = before[1]
                entry.first, entry.last = min(entry.first, first), max(before[2], last)
        return saved

    def claim_parameter(self, parameter: Tensor, name: str) -> None:
        """Lets a weight leave even if autograd saves only a cast of it, or nothing."""
        if not parameter.requires_grad and torch.is_autocast_enabled(self._where.type):
            self._frozen_dtypes[parameter.shape] = parameter.dtype
        inner = None if has_plain_storage(parameter) else inner_tensors(parameter)
        for tensor in [parameter] if inner is None else inner.values():
            if has_plain_storage(tensor) and tensor.device == self._depot.device.where:
                self._weight_handle(tensor, name, None if inner is None else parameter)

    def _keep(self, tensor: Tensor, nbytes: int) -> Saved:
        self.log.small_bytes += nbytes
        self.log.nbytes += nbytes
        if self._depot.gauge.resident + nbytes > self.current.cap:
            self._schedule.admit(self.current, nbytes, None)
        return Kept(tensor, self._depot.gauge, nbytes)

    def _capture_wrapper(self, tensor: Tensor, name: str) -> Saved:
        inner = inner_tensors(tensor)
        base = torch_internals.view_base(tensor)
        is_weight = isinstance(base, nn.Parameter)
        if inner is None or (is_weight and self._weights.movable is None):
            return Kept(tensor)
        if is_weight:
            self.claim_parameter(base, name)
        wrapper = base if is_weight else None
        parts = {key: self.capture(part, f"{name}.{key}", wrapper) for key, part in inner.items()}
        return Wrapped(tensor, parts)

    # Activations

    def _add_activation(
        self, storage: torch.UntypedStorage, span: tuple[int, int], name: str, version: int
    ) -> tuple[Handle, Entry]:
        handle = Handle(self._depot, storage, span, self.stream)
        if not self._depot.settings.offload_activations:
            handle.stays_because = "offload_activations=False"
        entry = self._enter(handle, storage, name, _ACTIVATION, version)
        if self._sends_early:
            self.unsent.append(entry)
        return handle, entry

    def _was_dropped_earlier(self, entry: Entry, handle: Handle) -> bool:
        return handle.recipe is not None and entry.saved_first < self.log.first_position

    def _share(self, entry: Entry, handle: Handle, version: int, start: int, end: int) -> bool:
        """Whether this use can join the handle of an earlier one."""
        # Joining an earlier layer's dropped handle would chain replays through the whole model.
        if entry.version != version or self._was_dropped_earlier(entry, handle):
            return False
        if not self._cover(entry, handle, start, end):
            return False
        entry.saved_last = entry.last = self.current.position
        return True

    def _cover(self, entry: Entry, handle: Handle, start: int, end: int) -> bool:
        """Whether the handle has these bytes, if need be after widening it."""
        if handle.start <= start and end <= handle.end:
            return True
        if handle.parcel is not None or handle.storage is None:
            return False
        hull = min(start, handle.start), max(end, handle.end)
        handle.widen(_worth_moving(handle.storage, *hull))
        self.log.nbytes += handle.nbytes - entry.nbytes
        entry.nbytes = handle.nbytes
        self._schedule.admit(self.current, handle.nbytes - handle.resident_bytes, entry)
        handle.count()
        return True

    def _enter(
        self, handle: Handle, storage: torch.UntypedStorage, name: str, role: Role, version: int
    ) -> Entry:
        label = self.labels.find(storage) if self.labels else None
        if label is not None:
            name, role = self.unique(label.name), role if role is _WEIGHT else label.role
        elif role is _WEIGHT:
            name = self.unique(name)
        entry = Entry(name, role, handle, self.current.position, version)
        entry.ready_with_node = label is not None and label.is_declared
        if self.current.marked_to_stay and self.current.marked_to_stay.find(storage):
            handle.stays_because = MARKED
        self.current.entries.put(storage, entry)
        self.log.entries.append(entry)
        self.log.nbytes += entry.nbytes
        if self._depot.gauge.resident + handle.nbytes > self.current.cap:
            self._schedule.admit(self.current, handle.nbytes, entry)
        handle.count()
        return entry

    # Weights

    def _is_weight(self, tensor: Tensor, storage: torch.UntypedStorage) -> bool:
        label = self.labels.find(storage) if self.labels else None
        if label is not None and label.is_declared:
            return label.role is _WEIGHT
        base = torch_internals.view_base(tensor)
        if not base.is_leaf:  # autocast makes only 16-bit copies
            return base.itemsize == 2 and torch_internals.parameter_cast_into(base) is not None
        movable, streamed, lasting = self._weights
        return bool(
            issubclass(type(base), nn.Parameter)
            or (lasting and lasting.find(storage))
            or (streamed and streamed.find(storage))
            or (movable and (movable.find(storage) or self._looks_like_a_frozen_cast(base)))
        )

    def _looks_like_a_frozen_cast(self, base: Tensor) -> bool:
        """Autocast's copy of a frozen weight has no link to it. A wrong guess is harmless."""
        dtype = self._frozen_dtypes.get(base.shape, base.dtype)
        return dtype != base.dtype and not base.requires_grad

    def _capture_weight(
        self, tensor: Tensor, storage: torch.UntypedStorage, name: str, wrapper: Tensor | None
    ) -> Saved:
        holder: Holder | None = self._weights.streamed.find(storage)
        if holder is None and self._weights.movable is not None:
            base = torch_internals.view_base(tensor)
            parameter = torch_internals.parameter_cast_into(base)
            # The Parameter goes first: its guard is what protects the cast.
            source = None if parameter is None else self._weight_handle(parameter, name, None)
            holder = cast = self._weight_handle(base, name, wrapper)
            if source is not None and cast is not None:
                source.add_cast(cast)
        return Kept(tensor) if holder is None else Stored(holder, tensor)

    def _weight_handle(
        self, owner: Tensor, name: str, wrapper: Tensor | None
    ) -> WeightHandle | None:
        if self._weights.movable is None or owner.nbytes < SMALLEST_MOVED:
            return None
        storage = owner.untyped_storage()
        if self._weights.streamed.find(storage) is not None:
            return None
        handle = self._weights.movable.handle_for(storage, self.log.index)
        handle.add_owner(owner, wrapper)
        entry = self.current.weight_entries.get(handle)
        if entry is None:
            handle.stays_because = None  # the reasons of an earlier pass may have gone
            entry = self._enter(handle, storage, name, _WEIGHT, version=0)
            self.current.weight_entries[handle] = entry
            self.current.weights.append((self.log.index, handle))
        elif entry not in self.log.entries:
            entry.note = "a later layer uses it too"
        return handle


def _worth_moving(storage: torch.UntypedStorage, start: int, end: int) -> tuple[int, int]:
    """The whole storage, unless the range is well under half of it."""
    if 2 * (end - start) >= storage.nbytes():
        return 0, storage.nbytes()
    return start // _ALIGNMENT * _ALIGNMENT, end
