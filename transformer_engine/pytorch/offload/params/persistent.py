"""The handle of a storage that outlives passes, and is prefetched whenever it is needed.

Such a storage has a *host buffer* in pinned memory or on the disk. It is *clean* if the buffer has
its values, and is then evicted at no cost. A write makes it *dirty*, so that it is copied back
first. It is never evicted while any tensor but our own shows its memory, so whoever has such a
tensor reads and writes the true values. Callers hold ``LOCK``.

A gradient lives only until the step ends, so it shares the pool of the saved tensors, which leave
that as it arrives. It gets a host buffer only if the host asks to see it. A weight may have an
``Origin``, which serves in place of a buffer on the disk until the weight is written.

Note [Unseen writes to weights]
Inside its own layer a weight is an ordinary tensor, and a kernel may write it with no version
counted. So a clean one has its checksum compared as it is evicted. The answer is waited for on the
CPU, in a GPU's first step, and when the program first takes an alias. A weight that differs is then
copied back after each turn. Otherwise a GPU answers when backward ends, in time only for an error.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..._torch import autograd_state, tensor_state
from ..._torch.transforms import unobserved
from ..platform.device import OffloadedBytes, StoredBytes, Stream, Transfer
from ..platform.views import View, bytes_of
from ..platform.weak import WeakList
from ..stores.host_buffers import BufferLease, HostBuffer
from ..tensors.checksums import Expected, checksum
from ..tensors.handle import Handle, State
from ..tensors.ledger import Kind
from ..tensors.resources import DeviceResources
from ..tensors.trace import Activity
from .origin import Origin

_MOST_POSTPONED = 4
_WAITED_CHECKS = 2  # one after a forward, and one after a backward
_LOST_WRITE = (
    "A layer wrote one of its offloaded weights through a raw pointer or an alias with no version, "
    "which it had not done in its first step. That write is lost, so discard this step. To have it "
    "kept, write through weight.data."
)
_checksum = unobserved(checksum)
_HANDLE = "_te_handle"  # the attribute of the device's copy of the storage that leads here


class StorageUser(Protocol):
    """One of our own tensors on a handle: a guarded Parameter, or an ``OffloadedTensor``."""

    def hold_on(self, storage: torch.UntypedStorage) -> float:
        """Returns how many holders of the storage it is, or infinity if it must not let go."""

    def hide(self) -> None:
        """Lets go of the storage."""

    def release(self) -> None:
        """Takes the storage for good."""


class _InHostBuffer(NamedTuple):
    buffer: HostBuffer
    offloaded: Transfer

    def prefetch(self, target: Tensor, stream: Stream) -> Transfer:
        return self.buffer.copy(target, stream, writes=False)


class _InThePool(NamedTuple):
    stored: OffloadedBytes
    offloaded: Transfer

    def prefetch(self, target: Tensor, stream: Stream) -> Transfer:
        self.offloaded.wait(stream)  # which may be another than the one that evicted it
        return self.stored.prefetch(target, stream)


class PersistentHandle(Handle):
    """A handle that also owns a host buffer, and the changes that wait for its next prefetch.

    It starts on the device, dirty. The ``TransferQueue`` decides when it moves.
    """

    queue: Any  # the TransferQueue, once it has been added to that
    stays = False  # the plan keeps it on the device
    is_released = False  # it stays, and its tensors are ordinary again
    is_in_a_wrapper = False  # as the bytes of a quantised weight are
    # A name for some small result of its bytes, and the function that gives it as it is offloaded:
    summariser: tuple[object, Callable[[Tensor], Tensor]] | None = None
    _summary: tuple[object, Tensor, Stream] | None = None
    share_of_ram: str | None = None  # the kind whose share it counts against: see RamShares
    origin: Origin | None = None
    _readers_to_come: WeakList[object] | None = None
    _prefers_disk = False
    _lease: BufferLease | None = None
    _postponed: tuple[Callable[[Tensor], object], ...] = ()
    _checksum: Expected | None = None  # of the values in its host buffer
    _is_unchecked = False  # its layer has had it since it was last evicted
    _checks_to_wait_for = _WAITED_CHECKS
    _is_written_unseen = _was_aliased = False
    _applied = 0  # how many of those the device's copy has had

    def __init__(
        self, resources: DeviceResources, storage: torch.UntypedStorage, kind: Kind
    ) -> None:
        self.kind, self.resources = kind, resources
        self.uses_the_pool = kind is Kind.STREAMED_GRADIENT
        super().__init__(resources, storage, (0, storage.nbytes()), resources.device.stream())
        self.users: WeakList[StorageUser] = WeakList()
        self._readers: set[Stream] = {self.stream}  # the streams that may use the device's copy
        vars(storage)[_HANDLE] = weakref.ref(self)

    @classmethod
    def in_checkpoint(
        cls, resources: DeviceResources, origin: Origin, nbytes: int
    ) -> "PersistentHandle":
        """Returns a weight's handle that starts offloaded, with nothing read yet."""
        self = cls(resources, torch.UntypedStorage(nbytes, device="meta"), Kind.STREAMED_WEIGHT)
        self.storage, self.state = None, State.OFFLOADED
        self.stored, self.origin = origin.stored, origin
        return self

    @property
    def is_in_ram(self) -> bool:
        return self._lease is not None and self._lease.is_in_ram

    @property
    def is_on_disk(self) -> bool:
        """Tells whether its host buffer is there, or it is read from its checkpoint."""
        if self._lease is not None:
            return not self._lease.is_in_ram
        return self.origin is not None and self.stored is self.origin.stored

    @property
    def awaits_a_reader(self) -> bool:
        return self._readers_to_come is not None and bool(self._readers_to_come.alive())

    @property
    def is_lent(self) -> bool:
        """Tells whether the user has a tensor on its host buffer."""
        return self._lease is not None and self._lease.buffer.is_lent

    # On the device

    def prefetch(self) -> None:
        if self.state is State.OFFLOADED:
            self.stream, self._readers, self._applied = self._resources.device.stream(), set(), 0
            with torch.inference_mode(False):  # or the disk's threads could not fill it
                super().prefetch()

    def tensor(self, view: View) -> Tensor:
        self.share_with(self._resources.device.stream())
        assert self.storage is not None
        return view.on(self.storage)

    def share_with(self, stream: Stream) -> None:
        """Brings it to the device, and lets ``stream`` use it there."""
        self._finish_early_prefetch()
        self.prefetch()
        if self.state is State.PREFETCHING:
            self.finish_transfer()
        assert self.storage is not None
        if self.origin is not None:
            self.origin.record_read(self.storage, self.stream)
        if self._applied < len(self._postponed):
            self._catch_up()
        if stream not in self._readers:
            vars(self.storage)[_HANDLE] = weakref.ref(self)
            device = self._resources.device
            with device.on(stream):
                device.hand_over(bytes_of(self.storage), self.stream)
            self._readers.add(stream)

    def record_write(self) -> None:
        """Makes it dirty, just before or after the current stream writes it."""
        if self.stored is not None:
            if self.state is State.OFFLOADING:
                self.finish_transfer()  # that copy is still reading it
                self._resources.device.record_filled(self.stream)
                self._readers = set()
            self.share_with(self._resources.device.stream())
            self.stored, self._postponed, self._checksum = None, (), None

    def record_known_write(self) -> None:
        """Does that for a write that has been seen, which no checksum has a say in."""
        self.record_write()
        self.origin = None

    def open_to_its_layer(self) -> None:
        """Prepares for code that may write it unseen. See Note [Unseen writes to weights]."""
        if self._is_written_unseen:
            self.record_write()
        elif self.stored is not None and self.storage is not None:
            device, self._is_unchecked = self._resources.device, True
            if self._checksum is None:
                self._checksum = Expected(_checksum(self.storage), device.stream())
                device.record_filled(device.stream())

    def keep_for(self, reader: object) -> None:
        """Keeps it on the device while ``reader`` lives. An unknown holder counts as a write."""
        self._readers_to_come = self._readers_to_come or WeakList()
        self._readers_to_come.add(reader)

    def record_aliased(self) -> None:
        """Has its next checks waited for, if the program has not taken an alias of it before."""
        if not self._was_aliased:
            self._was_aliased, self._checks_to_wait_for = True, _WAITED_CHECKS

    def keep_on_device(self, stays: bool) -> None:
        """Brings it to stay and gives up its host buffer, or else lets it be offloaded again."""
        if stays:
            self.share_with(self._resources.device.stream())
            self.record_write()
            self.stays, self._lease = True, None
            self._uncount()
        elif self.stays or self.is_released:
            self.stays = self.is_released = False
            self.count()

    def change_buffer(self, lease: BufferLease | None) -> None:
        """Brings it, and has it go next to this pinned buffer, or with None to the disk."""
        self.share_with(self._resources.device.stream())
        self.record_write()
        self._lease, self._prefers_disk = lease, lease is None

    def leave_origin(self) -> None:
        """Stops depending on the checkpoint. If it was read from there, it is left dirty."""
        if self.origin is not None and self.stored is self.origin.stored:
            self.queue.tensor(self, View.of_bytes(self.nbytes))
            self.record_write()
        self.origin = None

    def release(self) -> None:
        """Ends its offloading, and turns its users into ordinary tensors."""
        self.is_released = True
        self.keep_on_device(True)
        self.origin = None
        for user in self.users.alive():
            user.release()

    # Leaving

    def let_go(self) -> bool:
        """Has our own tensors give up its memory, if it may be evicted. Returns whether it may."""
        if self.stays or self.stays_because or self.storage is None or not self.nbytes:
            return self.storage is None
        users = self.users.alive()
        own = sum(user.hold_on(self.storage) for user in users)
        # A copy under way may hold it, and nobody else can have come by it since that began.
        if self.state is State.RESIDENT and tensor_state.tensors_sharing(self.storage) != own:
            if not own:  # or else a write through another holder counts the Parameter's version
                self.record_write()
            return False
        for user in users:
            user.hide()
        return True

    def offload(self) -> None:
        if self.stored is None and self.storage is not None:
            device = self._resources.device
            for stream in self._readers - {self.stream}:
                with device.on(self.stream):
                    device.follow(stream)
            self._summary = None
            if self.summariser is not None:
                name, summarise = self.summariser
                device.join(self.stream)
                with device.on(self.stream):
                    self._summary = name, summarise(bytes_of(self.storage)), self.stream
            if self._lease is None and not self._take_ram() and self.origin is not None:
                if self.origin.has_the_values_of(self.storage, self.stream):
                    self.stored = self.origin.stored
                else:
                    self.origin = None
            super().offload()

    def evict(self) -> None:
        self._finish_early_prefetch()
        if self._is_unchecked:
            self._look_for_unseen_writes()
        super().evict()
        if self._lease is not None and self.is_lent:  # the user may look at any moment
            self._lease.buffer.wait()
            self._checksum = None

    # On the host

    def postpone(self, change: Callable[[Tensor], object]) -> bool:
        """Takes a change to its bytes, to make when it is next prefetched, if it can."""
        can = self.state is State.OFFLOADED and len(self._postponed) < _MOST_POSTPONED
        if can and not self.is_lent:
            self._postponed, self._checksum = (*self._postponed, change), None
            return True
        return False

    def summary_for(self, name: object) -> Tensor | None:
        """Returns what the ``summariser`` of this name gave, if that still holds."""
        if self._summary is None or self.stored is None or self._postponed:
            return None
        known, summary, stream = self._summary
        if known != name:
            return None
        self._resources.device.hand_over(summary, stream)
        return summary.clone()

    def on_host(self, view: View) -> Tensor | None:
        """Returns a CPU tensor on its host buffer, or None if it cannot be evicted."""
        self.leave_origin()  # the user may write what is returned, or save it over the checkpoint
        if self._postponed or self.uses_the_pool:
            self.share_with(self._resources.device.stream())
            self.record_write()
            self.uses_the_pool = False
        if self.storage is not None and self.let_go():
            self.evict()
        if self.storage is not None or self._lease is None:
            return None
        self.summariser = self._summary = self._checksum = None
        return view.on(self._lease.buffer.lend())

    # Parts of the above

    def _finish_early_prefetch(self) -> None:
        """If that read failed, it is offloaded again, and whoever needs it tries for itself."""
        if self.state is State.PREFETCHING:
            with contextlib.suppress(OSError):
                self.finish_transfer()

    @unobserved
    def _look_for_unseen_writes(self) -> None:
        device, checks = self._resources.device, self._resources.checks
        if self._checksum is not None and self.storage is not None:
            device.join(self.stream)
            with device.on(self.stream):
                if device.is_accelerator and not self._checks_to_wait_for:
                    checks.compare(_LOST_WRITE, self._checksum, checksum(self.storage))
                    checks.submit_later()
                elif self._checksum.differs_from(bytes_of(self.storage), device):
                    self._is_written_unseen = True
                    self.record_write()
            self._checks_to_wait_for = max(0, self._checks_to_wait_for - 1)
        self._is_unchecked = False

    def _catch_up(self) -> None:
        """Applies the postponed changes. A failure loses only this copy, and not the buffer."""
        assert self.storage is not None
        try:
            with self._resources.device.on(self.stream):
                for change in self._postponed[self._applied :]:
                    change(bytes_of(self.storage))
            self._resources.device.record_filled(self.stream)
            self._applied = len(self._postponed)
        except BaseException:
            self.storage, self.state = None, State.OFFLOADED
            self._uncount()
            raise

    def _take_ram(self) -> bool:
        resources = self._resources
        if not (self._prefers_disk or self.uses_the_pool) and self.queue.ram.admits(self):
            timing = resources.trace.during(Activity.SETUP)
            with timing if self._is_traced() else contextlib.nullcontext():
                self._lease = resources.stores.host_buffers.take_in_ram(self.nbytes)
        return self._lease is not None

    def _start_offload(self, source: Tensor) -> OffloadedBytes:
        resources, stream = self._resources, self._resources.device.all_work(self.stream)
        stored: OffloadedBytes
        if self.uses_the_pool:
            stored = resources.store(source, stream)
            stored = _InThePool(stored, stored.offloaded)
        else:
            self._lease = self._lease or resources.take_disk_buffer(self.nbytes)
            stored = _InHostBuffer(
                self._lease.buffer, self._lease.buffer.copy(source, stream, True)
            )
        if self._is_traced():
            resources.trace.add_transfer(stored.offloaded, self.nbytes, outbound=True)
        return stored

    def _start_prefetch(self, stored: StoredBytes, target: Tensor) -> Transfer:
        if self._is_traced():
            return super()._start_prefetch(stored, target)
        return stored.prefetch(target, self.stream)

    def _wait_for(self, transfer: Transfer) -> None:
        if self._is_traced():
            super()._wait_for(transfer)
        else:
            transfer.wait(self.stream)

    def _reclaim(self) -> bool:
        return False  # its old memory could have missed a postponed change, or have had one

    def _is_traced(self) -> bool:
        """Evaluation, the optimizer's step and other threads' reads have no trace."""
        resources = self._resources
        is_training = torch.is_grad_enabled() or autograd_state.backward_id() is not None
        is_ours = resources.tracing_thread == threading.get_ident()
        return is_training and is_ours and resources.trace.is_in_a_layer


def handle_in(storage: torch.UntypedStorage) -> PersistentHandle | None:
    """Returns the handle whose copy on the device this is, even if it has been released."""
    ref = getattr(storage, _HANDLE, None)
    handle = None if ref is None else ref()
    return handle if handle is not None and handle.storage is storage else None
