"""Gathers a device's stores, which all its models and contexts share."""

import math
import os
from pathlib import Path

from ....common import system
from ....common.sizes import KIB, MIB, Share
from ..platform.device import CudaDevice, Device
from ..platform.notices import Notices, Topic
from .checkpoints import Checkpoints
from .disk import DiskSpace, DiskStore
from .disk_meter import DiskMeter
from .host_buffers import HostBuffers
from .host_copies import HostCopies
from .mover import WORKERS, Mover
from .pinned import Block, PinnedMemory, pageable_block
from .pinned_pool import PinnedPool
from .ranges import ALIGNMENT

_STAGING_BYTES = 16 * KIB, 16 * MIB  # the least and the most, for each worker
_STAGING_SHARE = 64  # of the host budget
_CPU_STAGING_BYTES = 2 * MIB  # which count against memory_budget there


class Stores:
    """Owns one device's pinned memory, spill files and copy streams.

    From a GPU, bytes go to pinned memory, and past the host budget to the disk. From the CPU they
    go to the disk, and so they do from a GPU that shares the host's memory. Saved tensors use the
    ``pool``, and persistent ones the ``host_buffers``. Each kind has a file in each directory.
    """

    def __init__(
        self, device: Device, host_budget: int | Share, notices: Notices, meter: DiskMeter
    ) -> None:
        self.pinned: PinnedMemory | None = None
        self.pool: PinnedPool | None = None
        self.uses_ram = not device.shares_host_memory
        self.host_copies = HostCopies()
        self.checkpoints = Checkpoints()
        self._device, self.meter = device, meter
        self._movers: dict[int, Mover] = {}  # by process
        self._spaces: dict[Path, DiskSpace] = {}
        self._files: dict[tuple[Path, bool, int], DiskStore] = {}
        if isinstance(device, CudaDevice):
            if system.copies_share_one_queue():
                notices.warn(Topic.ONE_WORK_QUEUE, _ONE_WORK_QUEUE)
            self.pinned = PinnedMemory(device, notices)
            self.pool = PinnedPool(device, self.pinned)
        self.host_buffers = HostBuffers(self.pinned, self.pool)
        self.set_budget(host_budget)

    def set_budget(self, host_budget: int | Share) -> None:
        if self.pinned is None or self.pool is None or not self.pinned.change_budget(host_budget):
            return
        if not self._movers:
            share = self.pinned.budget // _STAGING_SHARE // ALIGNMENT * ALIGNMENT
            self._staging = min(max(share, _STAGING_BYTES[0]), _STAGING_BYTES[1])
        self.pool.reserved = WORKERS * self._staging if self.uses_ram else math.inf
        self.shrink(closes_files=False)

    @property
    def ram_bytes(self) -> int:
        """Returns what the pool and the host buffers may take together."""
        return 0 if self.pool is None else self.host_buffers.host_bytes + self.pool.room

    @property
    def pinned_bytes(self) -> int:
        return 0 if self.pinned is None else self.pinned.pinned_bytes

    def disk_bytes(self, only_host_buffers: bool = False) -> int:
        files = self._files.items()
        return sum(file.space.size for key, file in files if key[1] or not only_host_buffers)

    def disk_space(self, directory: Path) -> DiskSpace:
        if directory not in self._spaces:
            self._spaces[directory] = DiskSpace(directory)
        return self._spaces[directory]

    def file(self, directory: Path, for_host_buffers: bool) -> DiskStore:
        """Returns a spill file, or raises OSError if it cannot be made. A fork gets its own."""
        key = directory, for_host_buffers, os.getpid()
        if key not in self._files:
            self._files[key] = DiskStore(self.disk_space(directory), self.mover)
        return self._files[key]

    def shrink(self, closes_files: bool) -> None:
        """Gives back the memory that nothing uses. A file that is closed lasts while it is used."""
        if self.pool is not None:
            self.pool.shrink()
        self.host_buffers.trim(with_the_disks=closes_files)
        if closes_files:
            self._files, self._movers = {}, {}

    @property
    def mover(self) -> Mover:
        """Makes it at first need. A fork gets its own."""
        if os.getpid() not in self._movers:
            self._movers[os.getpid()] = Mover(self._device, self._staging_buffers(), self.meter)
        return self._movers[os.getpid()]

    def _staging_buffers(self) -> list[Block]:
        if self.pinned is None:
            return [pageable_block(_CPU_STAGING_BYTES) for _ in range(WORKERS)]
        nbytes = WORKERS * self._staging
        fits = self.pinned.host_can_spare(nbytes) and nbytes <= self.pinned.budget
        return [self.pinned.allocate(self._staging, pin=fits) for _ in range(WORKERS)]


_ONE_WORK_QUEUE = (
    "CUDA_DEVICE_MAX_CONNECTIONS=1 puts all streams' work in one queue, so offloading's copies may "
    "wait for each other and for kernels. Unset it, or if Megatron demands it, also set "
    "CUDA_DEVICE_MAX_COPY_CONNECTIONS=8."
)
