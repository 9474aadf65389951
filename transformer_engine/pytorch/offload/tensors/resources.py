"""Gathers what all the handles of one engine share."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ....common import system
from ..platform.device import Device, OffloadedBytes, StoredBytes, Stream, Transfer
from ..platform.notices import Notices, Topic
from ..platform.settings import Settings
from ..platform.threads import LOCK
from ..stores import disk_speed, host_copies
from ..stores.disk import DiskStore
from ..stores.host_buffers import BufferLease
from ..stores.tiers import Stores
from .checksums import ChecksumWatch
from .ledger import Charge, Ledger
from .trace import Trace


class DeviceResources:
    """Holds one engine's ledger, checks and settings, and leads to the stores of its device.

    The engine makes it, and points ``trace`` at the trace of whichever pass is running. Every copy
    of a saved tensor starts in ``offload`` or ``prefetch``, so that trace sees them all.
    """

    def __init__(
        self, device: Device, stores: Callable[[], Stores], settings: Settings, notices: Notices
    ) -> None:
        self.device = device
        self.settings = settings
        self.notices = notices
        self.ledger, self.checks = Ledger(), ChecksumWatch(device)
        self.trace = Trace(device, self.ledger)
        # The handles that are to leave once the program lets go, and whether each is to be evicted.
        self.postponed: dict[Charge, bool] = {}
        self.cached_bytes = 0  # the most that the program's caches have needed of the stores
        self.gradient_bytes = 0  # of the pool, that gradients have while this pass needs it most
        self.tracing_thread: int | None = None  # that ran the latest layer with offloaded weights
        self._stores = stores

    @functools.cached_property
    def stores(self) -> Stores:
        return self._stores()

    @functools.cached_property
    def directory(self) -> Path:
        return self.settings.offload_dir or system.spill_directory()

    def offload(self, source: Tensor, stream: Stream) -> OffloadedBytes:
        stored = self.store(source, stream)
        self.trace.add_transfer(stored.offloaded, source.nbytes, outbound=True)
        return stored

    def store(self, source: Tensor, stream: Stream) -> OffloadedBytes:
        """Starts copying to a store a vector of bytes that ``stream`` fills. May raise OSError."""
        with LOCK:
            pool = self.stores.pool
            pooled = pool and pool.put(source, stream, self.settings.offload_stream)
            return pooled or self._file(for_host_buffers=False).put(source, stream)

    def prefetch(self, stored: StoredBytes, target: Tensor, stream: Stream) -> Transfer:
        """Starts filling a vector of bytes that was just allocated on ``stream``."""
        with LOCK:
            transfer = stored.prefetch(target, stream)
        self.trace.add_transfer(transfer, target.nbytes, outbound=False)
        return transfer

    def take_disk_buffer(self, nbytes: int) -> BufferLease:
        """Leases a host buffer on the disk, or else in RAM. Raises OSError if both are full."""
        buffers = self.stores.host_buffers
        try:
            return buffers.take_on_disk(nbytes, lambda: self._file(for_host_buffers=True))
        except OSError:
            if (lease := buffers.take_in_ram(nbytes)) is None:
                raise
            return lease

    def within_the_host_budget(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        """Takes a new CPU storage for the program, and returns it or a copy in a file."""
        stores = self.stores
        if stores.host_copies.admits(storage, stores.host_buffers.spare_bytes()):
            return storage
        return host_copies.in_a_file(storage, stores.disk_space(self.directory), stores.mover)

    def trim_pool(self) -> None:
        """Unpins the part of the pool that the latest steps have not used."""
        if (pool := self.stores.pool) is not None and not self.settings.keeps_pool:
            with LOCK:
                pool.trim()

    def measure_disk(self) -> disk_speed.Disk:
        """Returns the disk's speed, and the room that weights and state leave for saved tensors."""
        if self.notices.was_given(Topic.DISK_FAILED):
            return disk_speed.Disk()
        room = self.stores.disk_space(self.directory).room(system.ranks_on_host())
        return disk_speed.measure(self.directory, room - self.stores.disk_bytes(True))

    def _file(self, for_host_buffers: bool) -> DiskStore:
        return self.stores.file(self._checked_directory, for_host_buffers)

    @functools.cached_property
    def _checked_directory(self) -> Path:
        warn_if_in_memory(self.directory, self.notices)
        return self.directory


def warn_if_in_memory(directory: Path, notices: Notices) -> None:
    if system.is_in_memory(directory):
        notices.warn(
            Topic.DISK_IS_MEMORY,
            f"{directory} is a tmpfs, so what is offloaded there still takes up memory. Set "
            "offload_dir to a directory on a disk.",
        )
