"""The stores of one device, nearest first."""

import functools
import math
import os
import weakref
from pathlib import Path

from torch import Tensor

from ....common import system
from ....common.sizes import KIB, MIB
from ..platform.device import CudaDevice, Device, Stream
from ..platform.notices import Notices, Topic
from ..platform.settings import Settings
from . import disk_speed
from .disk import WORKERS, DiskStore, Mover, StagedMover
from .disk_space import DiskSpace
from .host_buffers import HostBuffers
from .pinned import PinnedMemory
from .pinned_pool import PinnedPool
from .protocol import Store, StoredBytes
from .ranges import ALIGNMENT

_STAGING_BYTES = 64 * KIB, 16 * MIB  # the least and the most, for each worker
_STAGING_SHARE = 16  # of the host budget


class Stores:
    """Owns a device's stores, and gives bytes to the first that has room.

    From a GPU that is pinned memory, and past the host budget the disk. From the CPU it is the
    disk, and so it is from a GPU that shares the host's memory. The file is made only when it is
    first needed. The ``host_buffers`` share the host budget, and have a file of their own.
    """

    def __init__(self, device: Device, settings: Settings, notices: Notices) -> None:
        self._device = device
        self._directory = settings.offload_dir
        self._keeps_pool = settings.keeps_pool
        self._notices = notices
        self.pinned: PinnedMemory | None = None
        self._in_memory: list[PinnedPool] = []
        self._disk: Store | None = None
        self._disk_process = os.getpid()
        if isinstance(device, CudaDevice):
            _warn_if_copies_share_a_queue(notices)
            self.pinned = PinnedMemory(device, settings.host_budget, notices)
            share = self.pinned.budget // _STAGING_SHARE // ALIGNMENT * ALIGNMENT
            self._staging = min(max(share, _STAGING_BYTES[0]), _STAGING_BYTES[1])
            reserved = WORKERS * self._staging
            if not self.uses_ram:  # only the disk's buffers are pinned
                self.pinned = PinnedMemory(device, min(reserved, self.pinned.budget), notices)
            self._in_memory = [PinnedPool(device, self.pinned, reserved, settings.offload_stream)]
        tiers = weakref.proxy(self)
        self.host_buffers = HostBuffers(
            self.pinned,
            lambda: max(0, tiers.host_room - tiers.host_bytes),
            lambda: tiers._new_disk(),
        )

    @property
    def host_bytes(self) -> int:
        return sum(store.size for store in self._in_memory)

    @property
    def host_room(self) -> float:
        """How much can be sent before the disk is needed. From the CPU, the disk is the link."""
        return sum(store.room for store in self._in_memory) if self._in_memory else math.inf

    @property
    def pinned_bytes(self) -> int:
        return 0 if self.pinned is None else self.pinned.pinned_bytes

    @property
    def disk_bytes(self) -> int:
        return self.host_buffers.disk_bytes + (0 if self._disk is None else self._disk.size)

    @property
    def uses_ram(self) -> bool:
        return not self._device.shares_host_memory

    @functools.cached_property
    def disk_space(self) -> DiskSpace:
        return DiskSpace(self._directory or system.spill_directory())

    def measure_disk(self) -> disk_speed.Disk:
        """Returns the disk's speed, and the room that weights and state leave for saved tensors."""
        if self._notices.was_given(Topic.DISK_FAILED):
            return disk_speed.Disk()
        room = self.disk_space.room(system.ranks_on_host()) - self.host_buffers.disk_bytes
        return disk_speed.measure(self.disk_space.directory, room)

    def trim(self) -> None:
        for store in () if self._keeps_pool else self._in_memory:
            store.trim()

    def put(self, source: Tensor, stream: Stream) -> StoredBytes:
        """Raises OSError if the file cannot be made, or may not grow."""
        for store in self._in_memory:
            if (stored := store.put(source, stream)) is not None:
                return stored
        on_disk = self._file().put(source, stream)
        assert on_disk is not None, "the file grows to take anything"
        return on_disk

    def _file(self) -> Store:
        if self._disk is None or self._disk_process != os.getpid():  # a fork needs its own file
            self._disk = self._new_disk()
            self._disk_process = os.getpid()
        return self._disk

    def _new_disk(self) -> DiskStore:
        warn_if_in_memory(self.disk_space.directory, self._notices)
        return DiskStore(self._device, self.disk_space, self._mover)

    @functools.cached_property
    def _mover(self) -> Mover:
        if self.pinned is None or not isinstance(self._device, CudaDevice):
            return Mover(self._device)
        nbytes = WORKERS * self._staging
        fits = self.pinned.host_can_spare(nbytes) and nbytes <= self.pinned.budget
        buffers = [self.pinned.allocate(self._staging, pin=fits) for _ in range(WORKERS)]
        return StagedMover(self._device, buffers)


def _warn_if_copies_share_a_queue(notices: Notices) -> None:
    if system.copies_share_one_queue():
        notices.warn(
            Topic.ONE_WORK_QUEUE,
            "CUDA_DEVICE_MAX_CONNECTIONS=1 puts all streams' work in one queue, so offloading's "
            "copies may wait for each other and for kernels. Unset it, or if Megatron demands it, "
            "also set CUDA_DEVICE_MAX_COPY_CONNECTIONS=8.",
        )


def warn_if_in_memory(directory: Path, notices: Notices) -> None:
    if system.is_in_memory(directory):
        notices.warn(
            Topic.DISK_IS_MEMORY,
            f"{directory} is a tmpfs, so what is offloaded there still takes up memory. Set "
            "offload_dir to a directory on a disk.",
        )
