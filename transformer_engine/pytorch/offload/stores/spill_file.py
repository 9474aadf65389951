"""Reads and writes a temporary file that has no name, so nothing outlives the process."""

import ctypes
import errno
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def checked_directory(value: Any) -> Path:
    """Returns ``value`` as a path, and raises now, not in a step, if it cannot hold a file."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"offload_dir must be a str or a Path: got {value!r}.")
    directory = Path(os.path.expanduser(value)).absolute()
    try:
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise type(error)(
            f"offload_dir={str(directory)!r} cannot hold a file: {error.strerror}. Give a "
            "directory that exists and that this process may write to."
        ) from None
    return directory


class SpillFile:
    """Lets several threads read and write different ranges at once, with the GIL released."""

    def __init__(self, directory: Path) -> None:
        file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        self._descriptor = file.fileno()
        self._written_to = 0
        self._was_truncated = False
        self._mapping: Callable[[], mmap.mmap | None] = lambda: None

    def write(self, data: Tensor, offset: int) -> None:
        self._check_length()
        rest = _memory_of(data)
        while rest:  # a full disk first shows as a short write
            count = os.pwrite(self._descriptor, rest, offset)
            if count == 0:
                raise OSError(errno.ENOSPC, "the disk took no bytes")
            rest, offset = rest[count:], offset + count
        self._written_to = max(self._written_to, offset)

    def read(self, data: Tensor, offset: int) -> None:
        self._check_length()
        rest = _memory_of(data)
        while rest:
            count = os.preadv(self._descriptor, [rest], offset)
            if count == 0:
                raise OSError(errno.EIO, "the file ended early")
            rest, offset = rest[count:], offset + count

    def written_bytes(self) -> int:
        """Returns how much of the disk the file takes so far."""
        return os.fstat(self._descriptor).st_blocks * 512

    def mapped(self, offset: int, nbytes: int) -> torch.UntypedStorage:
        """Maps a written range. Ranges share one mapping, since each takes a descriptor."""
        self._check_length()
        mapping = self._mapping()
        if mapping is None or len(mapping) < offset + nbytes:
            mapping = mmap.mmap(self._descriptor, 0)
            self._mapping = weakref.ref(mapping)
        data = torch.frombuffer(mapping, dtype=torch.uint8, count=nbytes, offset=offset)
        return data.untyped_storage()

    def leave_the_cache(self) -> None:
        """Waits until all is on the disk, and has the next read come from there."""
        os.fdatasync(self._descriptor)
        os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def _check_length(self) -> None:
        """Raises if the file was truncated, since a later write would leave a hole of zeros."""
        expected = self._written_to  # read first: another thread may be extending the file
        self._was_truncated |= os.fstat(self._descriptor).st_size < expected
        if self._was_truncated:
            raise OSError(errno.EIO, "the file was truncated")


def _memory_of(data: Tensor) -> memoryview:
    """Returns the bytes of ``data`` without ``numpy()``, which needs NumPy and bars resizing."""
    return memoryview((ctypes.c_char * len(data)).from_address(data.data_ptr()))
