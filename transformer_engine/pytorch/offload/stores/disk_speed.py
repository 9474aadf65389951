"""What the disk would cost a plan, and how much it can take."""

import functools
import math
import resource
import shutil
import time
from pathlib import Path
from typing import NamedTuple

import torch

from ....common import system
from ....common.sizes import MIB
from .spill_file import SpillFile

_PROBE_BYTES = 16 * MIB
_USABLE_SHARE = 0.9  # of the free space


class Disk(NamedTuple):
    seconds_per_byte: float = 0.0  # to write it, and read it back
    room: float = 0.0


def measure(directory: Path, taken: int) -> Disk:
    """``taken`` is what our file has already. A tmpfs is memory, and so counts as no room."""
    if system.is_in_memory(directory):
        return Disk()
    try:
        free = _USABLE_SHARE * (shutil.disk_usage(directory).free + taken)
        limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        room = min(free, math.inf if limit == resource.RLIM_INFINITY else limit)
        return Disk(_seconds_per_byte(directory), room) if room >= _PROBE_BYTES else Disk()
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
