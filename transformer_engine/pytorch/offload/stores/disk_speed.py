"""What the disk would cost a plan."""

import functools
import time
from pathlib import Path
from typing import NamedTuple

import torch

from ....common import system
from ....common.sizes import MIB
from .spill_file import SpillFile

_PROBE_BYTES = 16 * MIB


class Disk(NamedTuple):
    seconds_per_byte: float = 0.0  # to write it, and read it back
    room: float = 0.0


def measure(directory: Path, room: int) -> Disk:
    """Times a disk that has so much room. A tmpfs is memory, and so counts as having none."""
    if room < _PROBE_BYTES or system.is_in_memory(directory):
        return Disk()
    try:
        return Disk(_seconds_per_byte(directory), room)
    except OSError:
        return Disk()


@functools.cache
def _seconds_per_byte(directory: Path) -> float:
    """Past the page cache, for which a host that is short of memory has no room."""
    file = SpillFile(directory)
    data = torch.ones(_PROBE_BYTES, dtype=torch.uint8, device="cpu")
    start = time.perf_counter()
    file.write(data, 0)
    file.leave_the_cache()
    file.read(data, 0)
    return (time.perf_counter() - start) / _PROBE_BYTES
