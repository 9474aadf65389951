"""``te-offload doctor``: how fast this machine moves bytes, and what that lets it hide."""

import functools
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..pytorch.offload import system
from ..pytorch.offload.device import CudaDevice, Device, device_for
from ..pytorch.offload.notices import Notices
from ..pytorch.offload.sizes import MIB, format_bytes
from ..pytorch.offload.stores.pinned import PinnedMemory
from ..pytorch.offload.stores.spill_file import SpillFile

_SAMPLE_BYTES = 128 * MIB
_PATIENCE_SECONDS = 0.3
# One token in one layer of Llama 8B at 8k: its forward's operations, and the elements it saves.
_FLOPS_PER_TOKEN, _SAVED_PER_TOKEN = 5.7e8, 17 * 4096


def examine(directory: Path | None) -> str:
    device = device_for(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    assert device is not None
    dtype = torch.bfloat16 if device.is_accelerator else torch.float32
    flops = _gemm_flops(device, dtype)
    name = torch.cuda.get_device_name() if device.is_accelerator else "the CPU (no GPU was found)"
    lines = [
        f"device    {name}, {flops / 1e12:.3g} TFLOP/s in {str(dtype).removeprefix('torch.')}",
        f"memory    {format_bytes(system.available_bytes())} of host memory is free",
    ]
    disk_lines, speed = _examine_disk(directory or Path(tempfile.gettempdir()))
    if isinstance(device, CudaDevice):
        link_lines, speed = _examine_link(device)
        lines += link_lines
    hidden = speed * _FLOPS_PER_TOKEN / flops / (_SAVED_PER_TOKEN * dtype.itemsize)
    return "\n".join([*lines, *disk_lines, "", _verdict(hidden, device)])


def _verdict(hidden: float, device: Device) -> str:
    carrier = "link" if device.is_accelerator else "disk"
    start = f"While a layer of Llama 8B runs at 8k tokens, the {carrier} can carry"
    if hidden >= 1:
        return f"{start} all that it saves.\nOffloading alone hides nearly all activations here."
    return (
        f"{start} about {hidden:.0%} of what it saves.\n"
        "That much can be hidden for free, and more for wider models or longer sequences.\n"
        "Beyond it, give activation_budget or max_slowdown: recomputing is cheaper than\n"
        "the waiting that num_layers would do."
    )


def _best_seconds(device: Device, work: Callable[[], Any]) -> float:
    def once() -> float:
        start = device.mark()
        work()
        return device.seconds(start, device.mark())

    return min(once() for _ in range(3))


def _rate(seconds: float) -> str:
    return f"{_SAMPLE_BYTES / seconds / 1e9:.1f} GB/s"


def _gemm_flops(device: Device, dtype: torch.dtype) -> float:
    """On the largest matrices that do not keep the user waiting."""
    for size in (256, 512, 1024, 2048, 4096, 8192):
        matrix, start = (
            torch.randn(size, size, dtype=dtype, device=device.where),
            time.perf_counter(),
        )
        seconds = _best_seconds(device, functools.partial(torch.mm, matrix, matrix))
        if size > 256 and time.perf_counter() - start > _PATIENCE_SECONDS:  # the first warms up
            break
    return 2 * size**3 / seconds


def _examine_link(device: CudaDevice) -> tuple[list[str], float]:
    memory = PinnedMemory(device, None, Notices())
    data = torch.zeros(_SAMPLE_BYTES, dtype=torch.uint8, device=device.where)
    torch.cuda.synchronize()
    start = device.mark()
    block = memory.allocate(_SAMPLE_BYTES)
    pinning = device.seconds(start, device.mark())
    out = _best_seconds(device, lambda: block.data.copy_(data, non_blocking=True))
    back = _best_seconds(device, lambda: data.copy_(block.data, non_blocking=True))
    node = "" if device.numa_node is None else f", on NUMA node {device.numa_node}"
    pinned = f"{_rate(pinning)}, paid once{node}; by default up to {format_bytes(memory.budget)}"
    return [
        f"link      {_rate(out)} to the host, {_rate(back)} back",
        f"pinning   {pinned if block.pin else 'FAILED, so copies are slow: raise ulimit -l'}",
    ], _SAMPLE_BYTES / out


def _examine_disk(directory: Path) -> tuple[list[str], float]:
    """Goes past the page cache, which would hide the disk only while there is memory to spare."""
    file, data = SpillFile(directory), torch.randint(256, (_SAMPLE_BYTES,), dtype=torch.uint8)
    start = time.perf_counter()
    try:
        file.write(data, 0)
        os.fsync(file.descriptor)
        writing = time.perf_counter() - start
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        start = time.perf_counter()
        file.read(data, 0)
    except OSError as error:
        raise OSError(
            f"cannot use {directory}: {error.strerror}. Try another --offload-dir."
        ) from None
    reading = time.perf_counter() - start
    lines = [f"disk      {_rate(writing)} writing, {_rate(reading)} reading, in {directory}"]
    if system.is_in_memory(directory):
        lines.append(
            "          That is a tmpfs, so it saves no memory. Choose an offload_dir on a disk."
        )
    return lines, _SAMPLE_BYTES / writing
