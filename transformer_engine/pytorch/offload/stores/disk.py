"""Stores bytes in a spill file, within the space that the disk can spare."""

import resource
import shutil
import weakref
from pathlib import Path

import torch
from torch import Tensor

from ....common import system
from ....common.sizes import GIB, format_bytes
from ..platform.device import Stream
from .files import SpillFile
from .mover import DiskTransfer, FileExtent, Mover
from .ranges import Allowance, Ranges

_RESERVED_SHARE = 0.1  # of the space that was free at first
_LEAST_RESERVE = GIB  # or half of that space, if that is less
_MOST_RESERVE = 16 * GIB


class DiskSpace:
    """Limits the size of one device's spill files, since a full disk would stop other programs."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._sizes: weakref.WeakKeyDictionary[SpillFile, int] = weakref.WeakKeyDictionary()
        free = self._free_bytes()
        least = min(_LEAST_RESERVE, free // 2)
        reserve = min(max(least, int(_RESERVED_SHARE * free)), _MOST_RESERVE)
        self._allowance = Allowance(free, reserve)

    def room(self, ranks: int = 1) -> int:
        """Returns how much the files may hold together, if ``ranks`` share the free space."""
        limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        taken = sum(self._sizes.values())
        allowed = taken + max(0, self._allowed_bytes() - taken) // ranks
        return allowed if limit == resource.RLIM_INFINITY else min(allowed, limit)

    def grow(self, file: SpillFile, nbytes: int) -> None:
        """Lets ``file`` grow by ``nbytes``, or raises OSError."""
        taken = sum(self._sizes.values())
        if taken + nbytes > self._allowed_bytes():
            raise OSError(
                f"The disk of {self.directory} has no room for more than the {format_bytes(taken)} "
                f"that is offloaded there, beside {format_bytes(self._allowance.reserve)} that is "
                "left for other programs."
            )
        self._sizes[file] = self._sizes.get(file, 0) + nbytes

    def _allowed_bytes(self) -> int:
        written = sum(file.written_bytes() for file in self._sizes)
        self._allowance.update(self._free_bytes(), written)
        return max(0, self._allowance.nbytes)

    def _free_bytes(self) -> int:
        try:
            free = shutil.disk_usage(self.directory).free
        except OSError:  # it has been removed
            return 0
        return min(free, system.available_bytes()) if system.is_in_memory(self.directory) else free


class DiskStore:
    """Implements ``Store`` with a file, which it owns."""

    def __init__(self, disk: DiskSpace, mover: Mover) -> None:
        self._disk, self.mover = disk, mover
        # The file is kept between steps, since overwriting is several times faster than growing.
        self._file = SpillFile(disk.directory)
        self.space = Ranges()
        self._permanent: list[FileExtent] = []

    def put(self, source: Tensor, stream: Stream) -> "DiskBytes":
        extent = self.reserve(len(source))
        return DiskBytes(self, extent, self.mover.start(source, extent, stream, writes=True))

    def reserve(self, nbytes: int, for_good: bool = False) -> FileExtent:
        """Returns an extent of ``nbytes``, which is contiguous if all were taken ``for_good``."""
        if shortfall := self.space.shortfall(nbytes):
            self._disk.grow(self._file, shortfall)
            self.space.grow(shortfall)
        extent = FileExtent(self._file)
        extent.ranges = self.space.lend(nbytes, extent)
        if for_good:
            self._permanent.append(extent)
        return extent

    def mapped(self, extent: FileExtent, nbytes: int) -> torch.UntypedStorage:
        """Maps an ``extent`` that was reserved for good, and written, into memory."""
        return self._file.mapped(extent.ranges[0][0], nbytes)


class DiskBytes:
    """Implements ``StoredBytes`` for an extent of the file."""

    def __init__(self, store: DiskStore, extent: FileExtent, offloaded: DiskTransfer) -> None:
        self._store, self._extent, self.offloaded = store, extent, offloaded

    def prefetch(self, target: Tensor, stream: Stream) -> DiskTransfer:
        return self._store.mover.start(target, self._extent, stream, writes=False)
