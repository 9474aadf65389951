"""Reads what the operating system says about memory and disks from Linux's /proc and /sys.

Elsewhere these fall back to cautious answers.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import re
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from .sizes import GIB, KIB, MIB, Share


class _AllButTheReserve(Share):
    """The default host budget, which is the free memory less what the rest of a desktop needs."""


AUTO_HOST_BUDGET = _AllButTheReserve(1)

# Pinned pages cannot swap, so other programs, data loaders and checkpoints have only the reserve.
_RESERVED_SHARE = 0.1  # of the machine's memory
_LEAST_RESERVE = 4 * GIB  # or half of the free memory, if that is less
_ROOT = Path("/")
_ASSUMED_AVAILABLE = 8 * GIB
_MBIND_SYSCALLS = {"x86_64": 237, "aarch64": 235}
_MEMORY_KINDS = "tmpfs", "ramfs", "devtmpfs"
_ROOMY_DISK = 8 * GIB  # a place with less free is passed over for one with more
_HUGE_PAGE = 2 * MIB
_MPOL_PREFERRED = 1
_MADV_WIPEONFORK = 18
# By scheduler: Open MPI, MPICH and Intel MPI, MVAPICH, Cray's PALS, and Slurm.
_TASKS_ON_HOST = (
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "PALS_LOCAL_SIZE",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_STEP_TASKS_PER_NODE",
)
_CGROUP_2 = ("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file")
_CGROUP_1 = (
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)


def _read(path: str | Path) -> str:
    try:
        return (_ROOT / path).read_text(errors="replace")
    except OSError:
        return ""


def _field(path: str | Path, name: str) -> int | None:
    """Returns the number after ``name`` at the start of a line of the file, or None."""
    values = (line.split()[1] for line in _read(path).splitlines() if line.split()[:1] == [name])
    return next(map(int, values), None)


def resident_bytes() -> int:
    pages = _read("proc/self/statm").split()
    return int(pages[1]) * mmap.PAGESIZE if pages else 0


def peak_resident_bytes() -> int:
    return (_field("proc/self/status", "VmHWM:") or 0) * KIB


def available_bytes() -> int:
    """Returns this process's share of the free memory, within its control groups' limits."""
    free = _field("proc/meminfo", "MemAvailable:")
    rooms = [room for _, room in _control_groups()]
    room = min([_ASSUMED_AVAILABLE if free is None else free * KIB, *rooms])
    return max(0, room) // ranks_on_host()


def ranks_on_host() -> int:
    """Returns how many processes of this job share the machine, or if unknown, the most that may.

    Lightning and ``mp.spawn`` tell only the size of the whole job, and Slurm may have started one
    task that then starts the others.
    """
    if count := _count_in("LOCAL_WORLD_SIZE"):
        return count
    tasks = max(map(_count_in, _TASKS_ON_HOST))
    world = _count_in("WORLD_SIZE")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        world = max(world, torch.distributed.get_world_size())
    # A launcher may show each rank only its own GPU, so a count of one says nothing.
    if world > 1 and ((gpus := _gpus_on_host()) > 1 or tasks):
        world = min(world, gpus)
    return max(tasks, world, _count_in("LOCAL_RANK") + 1)


def _count_in(variable: str) -> int:
    """Returns the count in an environment variable, or 0.

    Slurm writes such counts as ``8(x2),4``, for which this gives the first, and largest.
    """
    digits = re.match(r"\s*([0-9]{1,9})", os.environ.get(variable, ""))
    return int(digits[1]) if digits else 0


def _gpus_on_host() -> int:
    return max(torch.cuda.device_count(), len(list(_ROOT.glob("proc/driver/nvidia/gpus/*"))))


def total_bytes() -> int:
    """Returns the machine's memory, or its control groups' limit if that is less."""
    total = _field("proc/meminfo", "MemTotal:")
    limits = [limit for limit, _ in _control_groups()]
    return min([_ASSUMED_AVAILABLE if total is None else total * KIB, *limits])


def pinnable_bytes(budget: Share = AUTO_HOST_BUDGET) -> int:
    """Returns the bytes of a host budget, going by the memory that is free now."""
    free = available_bytes()
    if type(budget) is not _AllButTheReserve:
        return int(budget * free)
    reserve = max(_LEAST_RESERVE, _RESERVED_SHARE * total_bytes()) / ranks_on_host()
    return int(free - min(reserve, free / 2))


def pinning_advice() -> str:
    """Returns what to tell the user when pinning fails.

    NVIDIA's driver does not consult the limit on locked memory, so the advice leaves that out.
    """
    if "microsoft" in _read("proc/sys/kernel/osrelease").lower():
        return "WSL lets a program pin only part of the memory, so lower host_budget."
    return "Free some host memory, or lower host_budget."


def copies_share_one_queue() -> bool:
    """Returns whether the driver has been told to send all streams' copies through one queue."""
    for_copies = os.environ.get("CUDA_DEVICE_MAX_COPY_CONNECTIONS", "").strip()
    for_all = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip()
    return for_all == "1" and for_copies in ("", "1")


def shared_pages(nbytes: int) -> mmap.mmap:
    """Returns memory that a forked child shares.

    The child would get a copy of any other kind that is pinned.
    """
    return _huge_if_possible(mmap.mmap(-1, nbytes))


def own_pages(nbytes: int) -> mmap.mmap:
    """Returns memory that a forked child sees as zeros, and so does not copy even if pinned.

    Most systems give huge pages only to this kind, and supply those several times faster.
    """
    pages = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    try:
        pages.madvise(_MADV_WIPEONFORK)
    except OSError:  # some sandboxes lack it
        return shared_pages(nbytes)
    return _huge_if_possible(pages)


def _huge_if_possible(pages: mmap.mmap) -> mmap.mmap:
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """Asks that memory which is about to be filled come in huge pages, as far as they fit."""
    start = -(-address // _HUGE_PAGE) * _HUGE_PAGE
    length = (address + nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
    if length > 0 and (libc := _libc()) is not None:
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def _control_groups() -> list[tuple[int, int]]:
    """Returns the limit of each control group that has one, and the bytes free under it.

    Cached files count as free.
    """
    found = []
    for line in _read("proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        top = "sys/fs/cgroup/memory" if controllers else "sys/fs/cgroup"
        limit_files, usage_file, cache_fields = _CGROUP_1 if controllers else _CGROUP_2
        inner = Path(group.lstrip("/"))
        for folder in (top / part for part in (inner, *inner.parents)):
            texts = (_read(folder / name).strip() for name in limit_files)
            limits = [int(text) for text in texts if text.isdigit()]
            if limits and (used := _read(folder / usage_file).strip()).isdigit():
                cached = sum(_field(folder / "memory.stat", name) or 0 for name in cache_fields)
                found.append((min(limits), min(limits) - max(0, int(used) - cached)))
    return found


def is_in_memory(directory: Path) -> bool:
    """Returns whether the directory is on tmpfs or the like."""
    mounts = [line.split() for line in _read("proc/self/mounts").splitlines()]
    in_memory = {
        Path(place.replace("\\040", " ")): kind in _MEMORY_KINDS or device.startswith("/dev/zram")
        for device, place, kind, *_ in mounts
    }
    real = directory.resolve()
    return next((in_memory[path] for path in (real, *real.parents) if path in in_memory), False)


def spill_directory() -> Path:
    """Returns the default ``offload_dir``: the first usual place that is on a disk and has room.

    Several distributions keep /tmp in memory. If no place is on a disk, it is the first.
    """
    home = os.path.expanduser("~")
    cache = os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache"
    places = [Path(each).absolute() for each in (tempfile.gettempdir(), "/var/tmp", cache, home)]
    usable = [each for each in places if os.path.isdir(each) and os.access(each, os.W_OK | os.X_OK)]
    on_disks = [each for each in usable if not is_in_memory(each)] or places[:1]
    return max(on_disks, key=lambda each: min(shutil.disk_usage(each).free, _ROOMY_DISK))


@functools.cache
def _libc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.system() == "Linux" else None


def return_freed_memory() -> None:
    """Gives freed memory back to the system.

    glibc keeps freed blocks of up to 32 MiB, so without this the process would not shrink.
    """
    with contextlib.suppress(AttributeError):  # only glibc has it
        _libc().malloc_trim(0)  # type: ignore[union-attr]


@functools.cache
def seconds_per_new_byte() -> float:
    """Returns the time per byte that it takes to touch memory that the system has to supply."""
    nbytes = 1024 * mmap.PAGESIZE
    with mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY) as pages:
        start = time.perf_counter()
        pages[:: mmap.PAGESIZE] = bytes(1024)
        return (time.perf_counter() - start) / nbytes


def numa_node(properties: Any) -> int | None:
    """Returns the NUMA node that is nearest to a GPU, given torch's properties of that GPU."""
    ids: Any = [getattr(properties, f"pci_{part}_id", None) for part in ("domain", "bus", "device")]
    if None in ids:
        return None
    node = _read("sys/bus/pci/devices/{:04x}:{:02x}:{:02x}.0/numa_node".format(*ids)).strip()
    return int(node) if node.isdigit() else None


def prefer_node(address: int, nbytes: int, node: int) -> bool:
    """Asks that these untouched pages come from a NUMA node. Containers may forbid asking."""
    libc, call = _libc(), _MBIND_SYSCALLS.get(platform.machine())
    if libc is None or call is None:
        return False
    words = node // 64 + 1
    mask = (ctypes.c_ulong * words)(*[0] * (words - 1), 1 << node % 64)
    numbers = (ctypes.c_ulong(value) for value in (call, address, nbytes, _MPOL_PREFERRED))
    return libc.syscall(*numbers, mask, ctypes.c_ulong(64 * words + 1), ctypes.c_ulong(0)) == 0
