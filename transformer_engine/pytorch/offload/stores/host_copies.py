"""Keeps the CPU tensors that saving and resuming make within the host budget.

safetensors copies a whole model to the CPU before it writes any of it, and ``torch.load`` reads all
of an optimizer's state. By then offloading has most of the RAM.
"""

import contextlib
import weakref

import torch

from ....common.sizes import MIB
from ..platform.views import bytes_of
from .disk import DiskSpace
from .files import SpillFile
from .mover import FileExtent, Mover
from .ranges import aligned

SLIGHT_BYTES = 16 * MIB  # which any host can spare


class HostCopies:
    """Counts the copies that the program holds in RAM, and moves any further ones to files."""

    def __init__(self) -> None:
        self._sizes: weakref.WeakKeyDictionary[torch.UntypedStorage, int]
        self._sizes = weakref.WeakKeyDictionary()

    def admits(self, storage: torch.UntypedStorage, spare: int) -> bool:
        """Tells whether it may stay in RAM, as the first always may, and then counts it."""
        held = sum(self._sizes.values())
        fits = not held or held + storage.nbytes() <= max(spare, SLIGHT_BYTES)
        if fits:
            self._sizes[storage] = storage.nbytes()
        return fits


def in_a_file(storage: torch.UntypedStorage, disk: DiskSpace, mover: Mover) -> torch.UntypedStorage:
    """Returns a copy that is mapped from a file with no name, or itself if the disk has no room."""
    with contextlib.suppress(OSError):
        file, nbytes = SpillFile(disk.directory), storage.nbytes()
        disk.grow(file, nbytes)
        extent = FileExtent(file, [(0, aligned(nbytes))])
        mover.start(bytes_of(storage), extent, None, writes=True).wait(None)
        return file.private_mapping(nbytes)
    return storage
