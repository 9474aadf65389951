"""A storage that outlives passes, lives off the device, and visits it when it is needed.

Note [Homes]
Such a storage has a *home* in pinned memory or on the disk. It is *clean* if the home has its
values, and then it leaves the device at no cost. A write makes it *dirty*, and it is copied home
before it leaves. It never leaves while any tensor but our own shows its memory, so whoever has
such a tensor reads and writes the true values.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch import autograd_state
from ..platform.device import Stream, Transfer
from ..platform.views import View, bytes_of
from ..stores.host_buffers import BufferLease, HostBuffer
from ..stores.protocol import StoredBytes
from ..tensors.handle import Handle, State
from ..tensors.ledger import Kind
from ..tensors.resources import DeviceResources
from ..tensors.trace import Activity

_MOST_POSTPONED = 4


class _InHostBuffer(NamedTuple):
    """``StoredBytes`` in a home."""

    buffer: HostBuffer
    offloaded: Transfer

    def prefetch(self, target: Tensor, stream: Stream) -> Transfer:
        return self.buffer.read(target, stream)


class PersistentHandle(Handle):
    """See Note [Homes]. It starts on the device, dirty. ``TransferQueue`` decides when it moves.

    Besides what any handle has, it owns its home, and the changes that wait for its next visit.
    """

    is_exposed = False  # someone has taken its address, and may still use it
    is_settled = False  # it is on the device for good
    # A name for some small result of its bytes, and the function that gives it as it leaves:
    summariser: tuple[object, Callable[[Tensor], Tensor]] | None = None
    _summary: tuple[object, Tensor, Stream] | None = None
    _lease: BufferLease | None = None
    _postponed: tuple[Callable[[Tensor], object], ...] = ()
    _applied = 0  # how many of those the device's copy has had

    def __init__(
        self, resources: DeviceResources, storage: torch.UntypedStorage, kind: Kind
    ) -> None:
        self.kind = kind
        super().__init__(resources, storage, (0, storage.nbytes()), resources.device.stream())
        self._users: set[Stream] = {self.stream}  # that may use the device's copy
        self.count()

    @property
    def is_shown(self) -> bool:
        """Whether a Parameter is on the device's copy, with no guard to hear of its use."""
        return False

    @property
    def is_lent(self) -> bool:
        """Whether the user has a tensor on its home."""
        return self._lease is not None and self._lease.buffer.is_lent

    # On the device

    def prefetch(self) -> None:
        if self.state is State.OFFLOADED:
            self.stream, self._users, self._applied = self._resources.device.stream(), set(), 0
            with torch.inference_mode(False):  # or the disk's threads could not fill it
                super().prefetch()

    def tensor(self, view: View) -> Tensor:
        self.share_with(self._resources.device.stream())
        assert self.storage is not None
        return view.on(self.storage)

    def share_with(self, stream: Stream) -> None:
        """Has it on the device, where this stream may use it."""
        self._finish_fetching_ahead()
        self.prefetch()
        if self.state is State.PREFETCHING:
            self.finish_transfer()
        if self._applied < len(self._postponed):
            self._catch_up()
        if stream not in self._users:
            assert self.storage is not None
            device = self._resources.device
            with device.on(stream):
                device.hand_over(bytes_of(self.storage), self.stream)
            self._users.add(stream)

    def record_write(self) -> None:
        """Called while it is on the device, before the current stream writes it or afterwards."""
        if self.stored is not None:
            if self.state is State.OFFLOADING:
                self.finish_transfer()  # that copy is still reading it
                self._users = set()
            self.share_with(self._resources.device.stream())
            self.stored, self._postponed = None, ()

    def settle(self) -> None:
        """Leaves it on the device for good, and gives up its home."""
        self.share_with(self._resources.device.stream())
        self.record_write()
        self.is_settled, self._lease = True, None
        self._uncount()

    # Leaving

    def let_go(self) -> bool:
        """Has our own tensors give up its memory. Returns whether it may now leave."""
        # A copy under way may hold it, and nobody else can have come by it since that began.
        if self.state is State.RESIDENT and (self.is_exposed or self.has_other_holders):
            self.record_write()
            return False
        return not (self.is_settled or self.stays_because)

    def offload(self) -> None:
        if self.stored is None and self.storage is not None:
            device = self._resources.device
            for stream in self._users - {self.stream}:
                with device.on(self.stream):
                    device.follow(stream)
            self._summary = None
            if self.summariser is not None:
                name, summarise = self.summariser
                with device.on(self.stream):
                    self._summary = name, summarise(bytes_of(self.storage)), self.stream
            super().offload()

    def evict(self) -> None:
        self._finish_fetching_ahead()
        super().evict()
        if self._lease is not None and self.is_lent:  # the user may look at any moment
            self._lease.buffer.wait()

    # At home

    def postpone(self, change: Callable[[Tensor], object]) -> bool:
        """Takes a change to its bytes, to make when it next comes. Returns whether it can."""
        can = self.state is State.OFFLOADED and len(self._postponed) < _MOST_POSTPONED
        if can and not self.is_lent:
            self._postponed = (*self._postponed, change)
            return True
        return False

    def summary_for(self, name: object) -> Tensor | None:
        """What the ``summariser`` of this name gave, if that still holds."""
        if self._summary is None or self.stored is None or self._postponed:
            return None
        known, summary, stream = self._summary
        if known != name:
            return None
        self._resources.device.hand_over(summary, stream)
        return summary.clone()

    def on_host(self, view: View) -> Tensor | None:
        """A CPU tensor on its home, or None if it cannot leave the device."""
        if self._postponed:
            self.share_with(self._resources.device.stream())
            self.record_write()
        if self.storage is not None and self.let_go():
            self.evict()
        if self.storage is not None or self._lease is None:
            return None
        self.summariser = self._summary = None
        return view.on(self._lease.buffer.lend())

    # Parts of the above

    def _finish_fetching_ahead(self) -> None:
        """If that read failed, it is away again, and whoever needs it tries for itself."""
        if self.state is State.PREFETCHING:
            with contextlib.suppress(OSError):
                self.finish_transfer()

    def _catch_up(self) -> None:
        """The home and the postponed changes stay the truth, so a failure loses only this copy."""
        assert self.storage is not None
        try:
            with self._resources.device.on(self.stream):
                for change in self._postponed[self._applied :]:
                    change(bytes_of(self.storage))
            self._applied = len(self._postponed)
        except BaseException:
            self.storage, self.state = None, State.OFFLOADED
            self._uncount()
            raise

    def _start_offload(self, source: Tensor) -> StoredBytes:
        resources = self._resources
        if self._lease is None:
            timing = resources.trace.during(Activity.SETUP)
            with timing if self._is_traced() else contextlib.nullcontext():
                self._lease = resources.stores.host_buffers.take(self.nbytes)
        offloaded = self._lease.buffer.write(source, self.stream)
        if self._is_traced():
            resources.trace.add_transfer(offloaded, self.nbytes, outbound=True)
        return _InHostBuffer(self._lease.buffer, offloaded)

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
        """Its old memory could have missed a postponed change, or have had one already."""
        return False

    def _watch_for_resizing(self) -> None:
        """Whoever could resize it holds it, and then it is not sent."""

    def _is_traced(self) -> bool:
        """Evaluation and the optimizer's step have no trace."""
        is_training = torch.is_grad_enabled() or autograd_state.backward_id() is not None
        return is_training and self._resources.trace.is_in_a_layer
