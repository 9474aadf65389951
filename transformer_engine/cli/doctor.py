"""Implements ``te-offload doctor``, which measures how fast this machine moves bytes.

It then says how much offloading can hide at that speed.
"""

import time
import warnings
from pathlib import Path
from typing import Any

import torch

from ..common import system
from ..common.sizes import MIB, format_bytes
from ..pytorch import get_cpu_offload_context

_SAMPLE_BYTES = 128 * MIB
_PATIENCE_SECONDS = 0.3
# One token in one layer of Llama 8B at 8k: its forward's operations, and the elements it saves.
_FLOPS_PER_TOKEN, _SAVED_PER_TOKEN = 5.7e8, 17 * 4096


def examine(directory: Path | None) -> str:
    has_gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if has_gpu else torch.float32
    flops = _gemm_flops("cuda" if has_gpu else "cpu", dtype)
    name = torch.cuda.get_device_name() if has_gpu else "the CPU (no GPU was found)"
    lines = [
        f"device    {name}, {flops / 1e12:.3g} TFLOP/s in {str(dtype).removeprefix('torch.')}",
        f"memory    {format_bytes(system.available_bytes())} of host memory is free",
    ]
    disk_lines, speed = _examine_disk(directory or system.spill_directory())
    has_link = has_gpu and not getattr(torch.cuda.get_device_properties(), "is_integrated", False)
    if has_link:
        link_lines, speed = _examine_link()
        lines += link_lines
    elif has_gpu:
        lines.append("link      none: the GPU shares the host's memory, so only the disk frees any")
    hidden = speed * _FLOPS_PER_TOKEN / flops / (_SAVED_PER_TOKEN * dtype.itemsize)
    return "\n".join([*lines, *disk_lines, "", _verdict(hidden, "link" if has_link else "disk")])


def _verdict(hidden: float, carrier: str) -> str:
    start = f"While a layer of Llama 8B runs at 8k tokens, the {carrier} can carry"
    if hidden >= 1:
        return f"{start} all that it saves.\nOffloading alone hides nearly all activations here."
    return (
        f"{start} about {hidden:.0%} of what it saves.\n"
        "That much can be hidden for free, and more for wider models or longer sequences.\n"
        "Beyond it, give activation_budget or max_slowdown: recomputing is cheaper than\n"
        "the waiting that num_layers would do."
    )


def _rate(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e9:.1f} GB/s"


def _now(device: str) -> Any:
    """Returns the present time.

    On a GPU that is an event, so that only the device's time counts.
    """
    if device == "cpu":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _seconds_since(start: Any, device: str) -> float:
    end = _now(device)
    if device == "cpu":
        return end - start
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def _gemm_flops(device: str, dtype: torch.dtype) -> float:
    """Returns the FLOP/s on the largest matrices that do not keep the user waiting."""
    for size in (256, 512, 1024, 2048, 4096, 8192):
        matrix = torch.randn(size, size, dtype=dtype, device=device)
        began = time.perf_counter()
        seconds = []
        for _ in range(3):
            start = _now(device)
            torch.mm(matrix, matrix)
            seconds.append(_seconds_since(start, device))
        if size > 256 and time.perf_counter() - began > _PATIENCE_SECONDS:  # the first warms up
            break
    return 2 * size**3 / min(seconds)


def _offload_sample(device: str, **options: Any) -> tuple[list[dict[str, Any]], list[float]]:
    """Offloads one tensor a few times, as training would. Returns the reports and forward times."""
    context, _ = get_cpu_offload_context(True, 1, 1, **options)
    # Random values, which a file system cannot compress.
    x = torch.rand(_SAMPLE_BYTES // 4, device=device, requires_grad=True)
    (x + 1).sin().sum().item()  # loading these kernels must not count as pinning
    reports, seconds = [], []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the reports show what failed, and the callers tell of it
        for _ in range(3):
            start = _now(device)
            with context:
                y = (x + 1).sin().sum()
            seconds.append(_seconds_since(start, device))
            y.backward()
            reports.append(context.report().to_dict())
    return reports, seconds


def _best_speeds(reports: list[dict[str, Any]]) -> list[float]:
    """Returns the bytes per second out and back, which are 0 if no copy succeeded."""
    return [max(r[f"{way}_bytes_per_second"] or 0 for r in reports) for way in ("send", "fetch")]


def _examine_link() -> tuple[list[str], float]:
    """Returns the report's lines on the link, and its speed to the host."""
    reports, seconds = _offload_sample("cuda", host_budget=2 * _SAMPLE_BYTES)
    out, back = _best_speeds(reports)
    pinning = _SAMPLE_BYTES / max(seconds[0] - min(seconds), 1e-6)  # only the first step pins
    node = system.numa_node(torch.cuda.get_device_properties())
    where = "" if node is None else f", on NUMA node {node}"
    most = format_bytes(system.pinnable_bytes())
    pinned = f"{_rate(pinning)}, paid once{where}; by default up to {most}"
    failed = f"FAILED, so copies are slow. {system.pinning_advice()}"
    return [
        f"link      {_rate(out)} to the host, {_rate(back)} back",
        f"pinning   {pinned if reports[-1]['pinned_bytes'] else failed}",
    ], out


def _examine_disk(directory: Path) -> tuple[list[str], float]:
    """Returns the report's lines on the disk, and its writing speed.

    A tensor on the CPU goes straight to the disk, by the same threads and direct I/O as a GPU's.
    """
    writing, reading = _best_speeds(_offload_sample("cpu", offload_dir=directory)[0])
    if not (writing and reading):
        raise OSError(
            f"cannot write {format_bytes(_SAMPLE_BYTES)} to {directory}. Free some space, or try "
            "another --offload-dir."
        )
    lines = [f"disk      {_rate(writing)} writing, {_rate(reading)} reading, in {directory}"]
    if system.is_in_memory(directory):
        lines.append(
            "          That is a tmpfs, so it saves no memory. Choose an offload_dir on a disk."
        )
    return lines, writing
