"""Reads from Linux's /proc what lies behind this process's addresses: its own RAM, or a file."""

import bisect
import mmap
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_ENTRY_BYTES = 8  # for each page, in /proc/self/pagemap. The last has its flags.
_PRESENT, _SWAPPED, _OF_A_FILE = 0x80, 0x40, 0x20
_ABSENT = bytes(flags for flags in range(256) if not flags & _PRESENT)
_UNWRITTEN = bytes(
    flags for flags in range(256) if flags & _OF_A_FILE or not flags & (_PRESENT | _SWAPPED)
)


class Mapping(NamedTuple):
    """One line of /proc/self/maps."""

    start: int
    end: int
    is_private: bool
    offset: int
    inode: int
    path: str

    @property
    def is_own_ram(self) -> bool:
        return self.is_private and not self.inode

    def offset_of(self, address: int) -> int:
        return self.offset + address - self.start

    def is_as_in_its_file(self, address: int, nbytes: int) -> bool:
        """Tells whether these bytes are a file's, which the process has never written.

        A write to a private mapping gives the process a page of its own, whoever makes it.
        """
        if not (self.is_private and self.inode) or address + nbytes > self.end:
            return False
        flags = _page_flags(address, nbytes)
        return flags is not None and not flags.translate(None, _UNWRITTEN)


def resident_bytes(address: int, nbytes: int) -> int:
    """Returns how many of these bytes are in RAM, as a file's are only once they have been read."""
    flags = _page_flags(address, nbytes)
    return (
        nbytes
        if flags is None
        else min(nbytes, len(flags.translate(None, _ABSENT)) * mmap.PAGESIZE)
    )


def _page_flags(address: int, nbytes: int) -> bytes | None:
    """Returns a byte for each page, if the system says."""
    first, last = address // mmap.PAGESIZE, (address + nbytes - 1) // mmap.PAGESIZE
    size = _ENTRY_BYTES * (last + 1 - first)
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pages:
            entries = os.pread(pages.fileno(), size, _ENTRY_BYTES * first)
    except OSError:
        return None
    return entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES] if len(entries) == size else None


def at(addresses: Sequence[int]) -> list[Mapping | None]:
    """Returns the mapping that holds each address, if the system says."""
    try:
        lines = Path("/proc/self/maps").read_bytes().splitlines() if addresses else []
    except OSError:
        lines = []
    found: list[Mapping | None] = []
    for address in addresses:
        index = bisect.bisect(lines, address, key=lambda line: _parsed(line).start)
        mapping = _parsed(lines[index - 1]) if index else None
        found.append(mapping if mapping is not None and address < mapping.end else None)
    return found


def _parsed(line: bytes) -> Mapping:
    span, mode, offset, _, inode, *path = os.fsdecode(line).split(maxsplit=5)
    start, end = (int(edge, 16) for edge in span.split("-"))
    return Mapping(start, end, mode.endswith("p"), int(offset, 16), int(inode), "".join(path))
