"""Prefetches a device's persistent storages ahead of their use, and evicts them after it."""

import functools
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ....common.sizes import MIB
from ..._torch import file_writes
from ..platform.device import Device
from ..platform.threads import LOCK, exclusive
from ..platform.views import View
from ..platform.weak import WeakList
from ..stores.checkpoints import CheckpointFile
from ..tensors.handle import State
from ..tensors.ledger import Kind
from ..tensors.resources import DeviceResources
from .clipping import NormCall
from .persistent import PersistentHandle, handle_in
from .ram_shares import RamShares

_Item = TypeVar("_Item")
_RECENT = 7  # a weight, its gradient, two moments, and some temporaries made from them
_SPARE_COPIES = 6  # of a tensor: the operands that are to come, and the caller's temporaries
_LARGEST_SLICE = 256 * MIB  # larger ones would only delay the first
_SLICES_IN_MEMORY = 8
_MOST_UNFORESEEN = 1 / 3  # of the usable memory, that is freed on a guess
_COPIES_FOR_A_STEP = 2  # of a slice: itself, and the temporaries of what is done to it


class TransferQueue:
    """Owns the list of persistent handles, and knows which of them are on the device, and why.

    A handle is there because it is *wanted*, as by the running layer, or because it has just been
    used. ``evict_unused`` offloads the others. It keeps no handle alive. Callers hold ``LOCK``.
    """

    def __init__(
        self, device: Device, available: Callable[[], int], patch_torch: Callable[[], None]
    ) -> None:
        self.device = device
        self.available = available  # the bytes that may still be allocated
        self.norm_call: NormCall | None = None  # the latest that was made on gradients
        self.scheduled_thread: int | None = None  # that runs a layer, or a slice of a step
        self.stepping_thread: int | None = None  # that runs an optimizer's whole step
        self.end_last_turn: Callable[[], None] | None = None  # of any model, in this backward
        self.addressed: list[object] = []  # memory whose address a kernel may have, until it ends
        self._patch_torch = patch_torch
        self._all: list[weakref.ref[PersistentHandle]] = []
        self._present: dict[int, weakref.ref[PersistentHandle]] = {}  # the latest to be used last
        self._wanted: dict[object, Sequence[PersistentHandle]] = {}  # by who wants them
        self._displaced: WeakList[PersistentHandle] = WeakList()  # which the plan would keep
        self._checkpoints: WeakList[CheckpointFile] = WeakList()
        self.ram = RamShares(functools.partial(_alive, self._all))

    def adopt(
        self, resources: DeviceResources, storage: torch.UntypedStorage, kind: Kind
    ) -> PersistentHandle:
        """Returns the storage's one handle, so that tensors which share it go on doing so."""
        handle = handle_in(storage)
        if handle is None or handle.is_released:
            handle = PersistentHandle(resources, storage, kind)
            handle.count()
            self.add(handle)
        self.record_present(handle)
        return handle

    def adopt_like(self, like: PersistentHandle, storage: torch.UntypedStorage) -> PersistentHandle:
        """Adopts a storage that was made from another's, and makes room for more such."""
        if not self.has_room_for(storage.nbytes()):
            self.evict_unused()
        kind = Kind.STREAMED_WEIGHT if like.kind is Kind.WEIGHT else like.kind
        return self.adopt(like.resources, storage, kind)

    def add(self, handle: PersistentHandle) -> None:
        self._patch_torch()
        handle.queue = self
        self._all.append(weakref.ref(handle))

    def handles(self) -> list[PersistentHandle]:
        alive = _alive(self._all)
        self._all[:] = [weakref.ref(handle) for handle in alive]
        return alive

    def would_fit(self, handles: Iterable[PersistentHandle]) -> bool:
        """Returns whether the device, with no budget, could hold all of these now."""
        nbytes = sum(handle.nbytes for handle in handles if handle.storage is None)
        device = self.device
        return not device.is_accelerator or nbytes <= device.capacity() - device.usage().used

    def has_room_for(self, nbytes: int) -> bool:
        return self.available() >= _SPARE_COPIES * nbytes

    def has_room_to_address(self, nbytes: int) -> bool:
        held = (
            t for t in self.addressed if isinstance(t, Tensor) and t.device == self.device.where
        )
        return self.available() >= _SPARE_COPIES * nbytes + sum(tensor.nbytes for tensor in held)

    @property
    def may_launch_kernels(self) -> bool:
        """Tells whether this thread runs a layer or an optimizer, which may need real memory."""
        return threading.get_ident() in (self.scheduled_thread, self.stepping_thread)

    # Prefetching

    def prefetch(self, who: object, handles: Sequence[PersistentHandle], slack: float = 0) -> None:
        """Starts on these, in place of what ``who`` wanted before. See ``evict_unused``."""
        self._wanted[who] = handles
        self.evict_unused(slack)
        self._prefetch(handles)

    def forget(self, who: object) -> None:
        self._wanted.pop(who, None)

    def drop_wishes_for(self, handle: PersistentHandle) -> None:
        for who, handles in self._wanted.items():
            self._wanted[who] = [other for other in handles if other is not handle]

    def prefetch_now(self, who: object, handles: Sequence[PersistentHandle]) -> None:
        """Brings these for code that did not ask ahead. They are wanted until ``forget``."""
        self._wanted[who] = handles
        if any(handle.storage is None for handle in handles):
            self.evict_unused(recent=_RECENT)
        self._prefetch(handles)

    @exclusive
    def tensor(self, handle: PersistentHandle, view: View) -> Tensor:
        """Makes room for it, and returns an ordinary tensor, which keeps it on the device."""
        try:
            self.prefetch_now(handle, [handle])
            return handle.tensor(view)
        finally:
            self.forget(handle)

    def end_use(self, handles: Sequence[PersistentHandle]) -> None:
        """Hides these again, and at once updates any host buffer that the user can see."""
        for handle in handles:
            if not self.is_wanted(handle) and handle.let_go() and handle.is_lent:
                handle.evict()

    def _prefetch(self, handles: Sequence[PersistentHandle]) -> None:
        for handle in handles:
            self.record_present(handle)
            handle.prefetch()

    def record_present(self, handle: PersistentHandle) -> None:
        self._present.pop(id(handle), None)
        if handle.kind is not Kind.WEIGHT:  # which the plan for saved tensors evicts
            self._present[id(handle)] = weakref.ref(handle)

    def is_wanted(self, handle: PersistentHandle) -> bool:
        return handle.awaits_a_reader or any(handle in handles for handles in self._wanted.values())

    # Evicting

    def evict_unused(self, slack: float = 0, recent: int = 0) -> None:
        """Offloads all that nobody wants, but for the ``recent`` latest to be used, if they fit.

        The device waits for a copy before it reuses the memory. So ``slack`` bytes that are being
        copied stay until a later call, by when they have arrived.
        """
        idle = []
        for key, ref in list(self._present.items()):
            handle = ref()
            if handle is None or handle.storage is None or handle.stays:
                del self._present[key]
            elif not self.is_wanted(handle):
                idle.append(handle)
        if recent and idle and self.has_room_for(max(handle.nbytes for handle in idle)):
            idle = idle[:-recent]
        leaving = [handle for handle in idle if handle.let_go()]
        for handle in leaving:
            handle.offload()
        under_way = sum(handle.nbytes for handle in leaving if handle.state is State.OFFLOADING)
        for handle in leaving:
            if handle.state is not State.OFFLOADING:
                handle.evict()
            elif under_way > slack:
                under_way -= handle.nbytes
                handle.evict()
        if leaving:
            self.device.tidy(max(handle.nbytes for handle in leaving))

    @exclusive
    def make_room(self, nbytes: float) -> None:
        """Frees memory for work that no plan foresaw, if need be of what the plan keeps."""
        if not self._all or (available := self.available()) >= nbytes:
            return
        nbytes = min(nbytes, _MOST_UNFORESEEN * (available + self.device.usage().used))
        if available >= nbytes:
            return
        self.evict_unused()
        lacking = nbytes - self.available()
        for handle in self.handles() if lacking > 0 else ():
            if lacking > 0 and handle.stays and not handle.is_released:
                self._displaced.add(handle)
                handle.keep_on_device(False)
                self.record_present(handle)
                lacking -= handle.nbytes
        self.evict_unused()

    def share_ram(self, limits: Mapping[str, float]) -> None:
        """Limits the RAM of these kinds, and gives the others all that they can get."""
        self.ram.limits = limits
        for handle in self.ram.rearrange():
            self.record_present(handle)
            self.evict_unused()

    def watch(self, checkpoint: CheckpointFile) -> None:
        """Has ``before_overwriting`` called for a file that weights are read from."""
        self._checkpoints.add(checkpoint)
        file_writes.watch(self)

    def before_overwriting(self, file: file_writes.File) -> None:
        """Gives the weights that are read from this file places of their own.

        Any thread may call it for any file, so only one of ours has it wait for ``LOCK``.
        """
        for checkpoint in self._checkpoints.alive():
            if checkpoint.is_at(file):
                self._leave(checkpoint)

    @exclusive
    def _leave(self, checkpoint: CheckpointFile) -> None:
        for handle in self.handles():
            if handle.origin is not None and handle.origin.stored.file is checkpoint:
                handle.leave_origin()
                self.evict_unused()

    def return_displaced(self) -> None:
        """Brings back what ``make_room`` took, as far as it fits before the next plan."""
        displaced, self._displaced = self._displaced.alive(), WeakList()
        for handle in displaced:
            if self.has_room_for(handle.nbytes):
                handle.keep_on_device(True)

    def end_step(self) -> None:
        """Evicts all that it can after a pass or a step. A full disk may have room again by now."""
        self.stepping_thread, self.end_last_turn, self.addressed = None, None, []
        for ref in self._present.values():
            if (handle := ref()) is not None:
                handle.stay(None)
        self.evict_unused()
        for ref in self._present.values():
            handle = ref()
            if handle is not None and handle.storage is not None and not self.is_wanted(handle):
                handle.record_write()  # whoever holds it may now do anything
        self.handles()

    # A list at a time

    def in_slices(
        self, items: Iterable[tuple[_Item, Sequence[PersistentHandle], int]], to_come: float = 0
    ) -> Generator[list[_Item], None, None]:
        """Takes items with the handles and the bytes that each needs, and yields a few at a time.

        While one slice is in use, earlier ones are offloaded and later ones prefetched, as far as
        they fit. So that the PCIe link need not rest, that is as far as the largest slice. The work
        will leave ``to_come`` bytes more on the device. The caller must close the generator.
        """
        self.evict_unused()
        room = self.available() - to_come
        slices = list(_sliced(items, min(_LARGEST_SLICE, room / _SLICES_IN_MEMORY)))
        largest = max((nbytes for _, _, nbytes in slices), default=0)
        who, behind = object(), 0  # the bytes that the previous slice has to send back
        try:
            for place, (members, handles, nbytes) in enumerate(slices):
                spare, ahead = room - _COPIES_FOR_A_STEP * nbytes, 0
                for_ahead = spare - (behind if behind + nbytes < spare else 0)
                behind = sum(handle.nbytes for handle in handles if not handle.stays)
                for _, coming, coming_bytes in slices[place + 1 :]:
                    if ahead >= largest or ahead + coming_bytes > for_ahead:
                        break
                    handles, ahead = [*handles, *coming], ahead + coming_bytes
                self.prefetch(who, handles, min(largest, spare - ahead))
                yield members
        finally:
            with LOCK:
                self.forget(who)
        self.evict_unused()


def _alive(refs: Sequence[weakref.ref[PersistentHandle]]) -> list[PersistentHandle]:
    return [handle for ref in refs if (handle := ref()) is not None]


def _sliced(
    items: Iterable[tuple[_Item, Sequence[PersistentHandle], int]], most_bytes: float
) -> Iterator[tuple[list[_Item], list[PersistentHandle], int]]:
    members: list[_Item] = []
    handles: list[PersistentHandle] = []
    total = 0
    for item, needed, nbytes in items:
        if members and total + nbytes > most_bytes:
            yield members, handles, total
            members, handles, total = [], [], 0
        members.append(item)
        handles += needed
        total += nbytes
    if members:
        yield members, handles, total
