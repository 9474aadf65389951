"""The stores of one device, nearest first."""

import os
import tempfile
from pathlib import Path

from torch import Tensor

from .. import system
from ..device import CudaDevice, Device, Stream
from ..notices import Notices
from ..settings import Settings
from ..sizes import KIB, MIB
from .disk import WORKERS, DiskStore, Mover, StagedMover
from .host import HostStore
from .pinned import PinnedMemory
from .protocol import Parcel
from .ranges import ALIGNMENT

_STAGING_BYTES = 64 * KIB, 16 * MIB  # the least and the most, for each worker
_STAGING_SHARE = 16  # of the host budget


class Tiers:
    """From a GPU: pinned memory, and past the host budget the disk. From the CPU: the disk."""

    def __init__(self, device: Device, settings: Settings, notices: Notices) -> None:
        self._device, self._directory, self._notices = device, settings.offload_dir, notices
        self.pinned: PinnedMemory | None = None
        self.host: HostStore | None = None
        self.disk: DiskStore | None = None
        if isinstance(device, CudaDevice):
            self.pinned = PinnedMemory(device, settings.host_budget, notices)
            share = self.pinned.budget // _STAGING_SHARE // ALIGNMENT * ALIGNMENT
            self._staging = min(max(share, _STAGING_BYTES[0]), _STAGING_BYTES[1])
            reserved = WORKERS * self._staging
            self.host = HostStore(device, self.pinned, reserved, settings.offload_stream)

    def put(self, source: Tensor, stream: Stream) -> Parcel:
        """Raises OSError if the file cannot be made."""
        parcel = None if self.host is None else self.host.put(source, stream)
        if parcel is not None:
            return parcel
        if self.disk is None or self.disk.process != os.getpid():
            directory = self._directory or Path(tempfile.gettempdir())
            warn_if_in_memory(directory, self._notices)
            self.disk = DiskStore(self._device, directory, self._mover())
        return self.disk.put(source, stream)

    def _mover(self) -> Mover:
        if self.pinned is None or not isinstance(self._device, CudaDevice):
            return Mover(self._device)
        fits = WORKERS * self._staging <= self.pinned.budget
        buffers = [self.pinned.allocate(self._staging, pin=fits) for _ in range(WORKERS)]
        return StagedMover(self._device, buffers)


def warn_if_in_memory(directory: Path, notices: Notices) -> None:
    if system.is_in_memory(directory):
        notices.warn(
            "tmpfs",
            f"{directory} is a tmpfs, so what is offloaded there still takes up memory. Set "
            "offload_dir to a directory on a disk.",
        )
