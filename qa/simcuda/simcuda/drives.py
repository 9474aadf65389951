"""A drive with a clock of its own, which serves the reads and writes that name an offset."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

from . import native, thread_pools
from .hardware import DRIVES, Drive

_ALWAYS_MOVED = 2**20  # with `compute=False`, larger requests take their time and move no data
_preadv, _pwritev, _disk_usage = os.preadv, os.pwritev, shutil.disk_usage


class Traffic:
    """Counts the bytes that cross the drive. Reads and writes share one queue."""

    def __init__(self, drive: Drive) -> None:
        self.read = self.written = 0
        self._drive = drive

    def _preadv(self, file: int, buffers: Sequence[Any], offset: int, flags: int = 0) -> int:
        size = _size_of(buffers)
        if _is_moved(size):
            size = _preadv(file, buffers, offset, flags)
        else:
            size = max(0, min(size, os.fstat(file).st_size - offset))
        self.read += size
        native.lib.sim_use_disk(b"read", size / self._drive.read_bytes_per_second, size)
        return size

    def _pwritev(self, file: int, buffers: Sequence[Any], offset: int, flags: int = 0) -> int:
        size = _size_of(buffers)
        if _is_moved(size):
            size = _pwritev(file, buffers, offset, flags)
        else:
            os.posix_fallocate(file, offset + size - 1, 1)  # which never shortens the file
        self.written += size
        native.lib.sim_use_disk(b"write", size / self._drive.write_bytes_per_second, size)
        return size

    def _pwrite(self, file: int, data: Any, offset: int) -> int:
        return self._pwritev(file, [data], offset)

    def _disk_usage(self, path: Any) -> Any:
        return _disk_usage(path)._replace(free=int(self._drive.free_bytes))


def _size_of(buffers: Sequence[Any]) -> int:
    return sum(memoryview(buffer).nbytes for buffer in buffers)


def _is_moved(size: int) -> bool:
    return size < _ALWAYS_MOVED or bool(native.get("compute"))


@contextlib.contextmanager
def disk(drive: Drive = DRIVES["gen4"]) -> Iterator[Traffic]:
    """Puts all files on this drive for the block, and yields the count of its bytes."""
    traffic = Traffic(drive)
    calls = {name: getattr(traffic, f"_{name}") for name in ("preadv", "pwritev", "pwrite")}
    with (
        mock.patch.multiple(os, **calls),
        mock.patch.object(shutil, "disk_usage", traffic._disk_usage),
        mock.patch.object(thread_pools, "in_program_order", True),
    ):
        yield traffic
