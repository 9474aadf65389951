"""Finds the files that weights are mapped from, so that they can be read there and never copied.

``from_pretrained``, safetensors and ``torch.load(mmap=True)`` all leave such weights. The user's
files are opened only for reading.
"""

import contextlib
import errno
import os
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ....common import mappings
from ..._torch.file_writes import File
from ..platform.device import Stream
from .files import UnbufferedFile
from .mover import DiskTransfer, FileExtent, Mover


class _Stamp(NamedTuple):
    """What the system says of a file. Any write changes one of the first two."""

    contents: tuple[int, int]  # its size, and when it was modified, which a program can set back
    changed_at: int  # which no program can
    labels: object  # all else that changes that time


class CheckpointFile(UnbufferedFile):
    """A user's file, which is held open, so that one that is deleted or replaced stays as it was.

    One that is written or cut short in place fails every read from then on.
    """

    def __init__(self, mapping: mappings.Mapping) -> None:
        file = open(mapping.path, "rb", buffering=0)  # noqa: SIM115
        super().__init__(file, f"the checkpoint {mapping.path}")
        if os.fstat(self._descriptor).st_ino != mapping.inode:
            raise OSError(errno.ESTALE, "another file has taken its name")
        self._stamp = self._take_stamp()

    def read(self, pages: memoryview, offset: int, needed: int) -> None:
        try:
            super().read(pages, offset, needed)
        finally:  # afterwards, since a write may come in the middle
            if not self.is_unchanged():
                raise OSError(
                    errno.ESTALE,
                    "the file has been overwritten since the model was loaded, and offloaded "
                    "weights are read from it. Save to another file, and load the model again",
                )

    def is_unchanged(self) -> bool:
        known, now = self._stamp, self._take_stamp()
        if now.contents != known.contents:
            return False
        if now.changed_at != known.changed_at:
            if now.labels == known.labels:
                return False
            self._stamp = now
        return True

    def is_at(self, file: File) -> bool:
        with contextlib.suppress(OSError, ValueError):  # which whoever opens it will hear of
            return os.path.samestat(os.stat(file), os.fstat(self._descriptor))
        return False

    def _take_stamp(self) -> _Stamp:
        now, name = os.fstat(self._descriptor), os.readlink(f"/proc/self/fd/{self._descriptor}")
        labels = name, now.st_nlink, now.st_mode, now.st_uid, now.st_gid
        return _Stamp((now.st_size, now.st_mtime_ns), now.st_ctime_ns, labels)


class InCheckpoint(NamedTuple):
    """Implements ``StoredBytes`` for a weight's place in its checkpoint."""

    mover: Mover
    file: CheckpointFile
    offset: int

    def prefetch(self, target: Tensor, stream: Stream) -> DiskTransfer:
        extent = FileExtent(self.file, [(self.offset, self.offset + len(target))])
        return self.mover.start(target, extent, stream, writes=False)


class Checkpoints:
    """Opens each file once, for as long as a weight is read from it."""

    def __init__(self) -> None:
        self._files: weakref.WeakValueDictionary[tuple[str, int], CheckpointFile]
        self._files = weakref.WeakValueDictionary()

    def find(self, tensors: Sequence[Tensor]) -> list[tuple[CheckpointFile, int] | None]:
        """Returns the file and the offset of each dense CPU tensor that a file has the bytes of."""
        found: list[tuple[CheckpointFile, int] | None] = []
        for tensor, mapping in zip(tensors, mappings.at([each.data_ptr() for each in tensors])):
            found.append(None)
            if mapping is not None and mapping.is_as_in_its_file(tensor.data_ptr(), tensor.nbytes):
                with contextlib.suppress(OSError):  # it is then copied, as any other weight is
                    found[-1] = self._open(mapping), mapping.offset_of(tensor.data_ptr())
        return found

    def _open(self, mapping: mappings.Mapping) -> CheckpointFile:
        file = self._files.get(key := (mapping.path, mapping.inode))
        if file is None or not file.is_unchanged():
            file = self._files[key] = CheckpointFile(mapping)
        return file
