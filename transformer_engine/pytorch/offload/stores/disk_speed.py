"""Measures the disk's speed, so that a plan can weigh spilling against recomputing."""

import functools
import os
import time
from pathlib import Path
from typing import NamedTuple

from ....common import system
from ....common.sizes import MIB
from .files import SpillFile

_PROBE_BYTES = 16 * MIB


class Disk(NamedTuple):
    seconds_per_byte: float = 0.0  # to write it, and read it back
    room: float = 0.0


def measure(directory: Path, available: int) -> Disk:
    """Times the disk of ``directory``, with ``available`` bytes. A tmpfs counts as having none."""
    if available < _PROBE_BYTES or system.is_in_memory(directory):
        return Disk()
    try:
        return Disk(_seconds_per_byte(directory), available)
    except OSError:
        return Disk()


@functools.cache
def _seconds_per_byte(directory: Path) -> float:
    """Times a write and a read, of bytes that a file system cannot compress."""
    file, pages = SpillFile(directory), memoryview(system.own_pages(_PROBE_BYTES))
    pages[:] = os.urandom(_PROBE_BYTES)
    start = time.perf_counter()
    file.write(pages, 0)
    file.read(pages, 0, _PROBE_BYTES)
    return (time.perf_counter() - start) / _PROBE_BYTES
