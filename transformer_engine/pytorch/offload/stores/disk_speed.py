"""Measures the disk's speed, so that a plan can weigh spilling against recomputing."""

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
    """Times a write and a read past the page cache, which a host short of memory cannot use."""
    file = SpillFile(directory)
    data = torch.ones(_PROBE_BYTES, dtype=torch.uint8, device="cpu")
    start = time.perf_counter()
    file.write(data, 0)
    file.leave_the_cache()
    file.read(data, 0)
    return (time.perf_counter() - start) / _PROBE_BYTES
