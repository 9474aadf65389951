"""How much of some files Linux holds in its page cache, which no process's size includes."""

import ctypes
import mmap
import os
from collections.abc import Iterable
from pathlib import Path


def cached_mib(paths: Iterable[Path]) -> float:
    pages = 0
    for path in paths:
        if size := path.stat().st_size:
            with path.open("rb") as file:
                mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)
            flags = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
            start = ctypes.byref(ctypes.c_char.from_buffer(mapping))
            if ctypes.CDLL(None).mincore(start, ctypes.c_size_t(size), flags):
                raise OSError(f"mincore failed on {path}")
            pages += sum(flag & 1 for flag in flags.raw)
    return pages * mmap.PAGESIZE / 2**20


def spill_files() -> list[Path]:
    """Returns this process's open files that have no name."""
    links = [each for each in Path("/proc/self/fd").iterdir() if each.is_file()]
    return [each for each in links if not each.stat().st_nlink]


def drop(paths: Iterable[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
