"""Reads and writes files with direct I/O, which bypasses the page cache.

The cache would take the RAM that the disk is there to spare, and copy each byte once more.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from io import FileIO
from pathlib import Path
from typing import Any

import torch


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


class UnbufferedFile:
    """Lets several threads read and write different ranges at once, with the GIL released.

    Every buffer, offset and length is in whole pages, as ``O_DIRECT`` demands. Where a file system
    refuses that flag, the pages go through the cache and are dropped from it at once.
    """

    def __init__(self, file: FileIO, title: str) -> None:
        self.title = title  # for messages
        weakref.finalize(self, file.close)
        self._descriptor = file.fileno()
        self._is_direct = False
        self._syncing = threading.Lock()  # a failure is told only to the first who syncs
        os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # no reading ahead
        with contextlib.suppress(OSError):
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
            self._is_direct = True

    def read(self, pages: memoryview, offset: int, needed: int) -> None:
        """Fills at least the first ``needed`` bytes, since the file may end in the last page."""
        done = 0
        while done < needed:
            count = self._call(os.preadv, [pages[done:]], offset + done)
            if count == 0:
                raise OSError(errno.EIO, "the file ended early")
            done += count
        if not self._is_direct:
            self._leave_the_cache()

    def write(self, pages: memoryview, offset: int) -> None:
        """Returns once the drive has the bytes, so that no failure comes too late to be heard."""
        if self._is_direct:
            self._write_all(pages, offset)
        if not self._is_direct:  # which it may have found out just now
            with self._syncing:
                self._write_all(pages, offset)
                os.fdatasync(self._descriptor)
            self._leave_the_cache()

    def _leave_the_cache(self) -> None:
        """Drops all of the file, since the system may cache it in larger pieces than were used."""
        os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def _write_all(self, pages: memoryview, offset: int) -> None:
        while pages:  # a full disk first shows as a short write
            count = self._call(os.pwrite, pages, offset)
            if count == 0:
                raise OSError(errno.ENOSPC, "the disk took no bytes")
            pages, offset = pages[count:], offset + count

    def _call(self, function: Callable[..., int], data: Any, offset: int) -> int:
        """Some file systems take the flag, and then refuse each call."""
        try:
            return function(self._descriptor, data, offset)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        self._is_direct = False
        fcntl.fcntl(self._descriptor, fcntl.F_SETFL, 0)
        return function(self._descriptor, data, offset)


class SpillFile(UnbufferedFile):
    """A temporary file that has no name, so that nothing outlives the process."""

    def __init__(self, directory: Path) -> None:
        file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        super().__init__(file, f"the offload file in {directory}")
        self._written_to = 0
        self._was_truncated = False
        self._mapping: Callable[[], mmap.mmap | None] = lambda: None

    def write(self, pages: memoryview, offset: int) -> None:
        self._check_length()
        super().write(pages, offset)
        self._written_to = max(self._written_to, offset + len(pages))

    def read(self, pages: memoryview, offset: int, needed: int) -> None:
        self._check_length()
        super().read(pages, offset, needed)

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

    def private_mapping(self, nbytes: int) -> torch.UntypedStorage:
        """Maps its start. Unlike Python's own mappings, this keeps no descriptor open."""
        path = f"/proc/self/fd/{self._descriptor}"
        return torch.from_file(
            path, False, nbytes, dtype=torch.uint8, device="cpu"
        ).untyped_storage()

    def _check_length(self) -> None:
        """Raises if the file was truncated, since a later write would leave a hole of zeros."""
        expected = self._written_to  # read first: another thread may be extending the file
        self._was_truncated |= os.fstat(self._descriptor).st_size < expected
        if self._was_truncated:
            raise OSError(errno.EIO, "the file was truncated")
