"""The speeds that the simulator's cost model assumes, measured: the link, pinning and kernels."""

import argparse
import time
from collections.abc import Callable

import records
import torch
import torch.nn.functional as F
from frontier import simcuda
from torch import Tensor
from workloads import FACTORY

from transformer_engine.pytorch.offload.platform.device import device_for
from transformer_engine.pytorch.offload.platform.notices import Notices
from transformer_engine.pytorch.offload.stores.pinned import Block, PinnedMemory

REPEATS = 8
Work = Callable[[], object]


def seconds_together(*works: Work) -> list[float]:
    """Repeats each on a stream of its own, all at once. Returns each one's time for a repeat."""
    streams = [torch.cuda.Stream() for _ in works]
    for repeats in (2, REPEATS):  # the first round warms up
        torch.cuda.synchronize()
        starts = [stream.record_event(torch.cuda.Event(enable_timing=True)) for stream in streams]
        for _ in range(repeats):
            for stream, work in zip(streams, works):
                with torch.cuda.stream(stream):
                    work()
        ends = [stream.record_event(torch.cuda.Event(enable_timing=True)) for stream in streams]
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1e3 / REPEATS for start, end in zip(starts, ends)]


def pinned_block(name: str, nbytes: int, is_shared: bool) -> Block:
    """Pins it as the engine does."""
    clock = simcuda.now if simcuda else time.perf_counter
    memory = PinnedMemory(device_for(torch.device("cuda")), Notices())
    start = clock()
    block = memory.allocate(nbytes, is_shared=is_shared)
    records.show(f"pinning {name}", gb_per_second=nbytes / (clock() - start) / 1e9)
    return block


def measure_link(nbytes: int) -> None:
    leaving, arriving = (torch.zeros(nbytes, dtype=torch.uint8, device="cuda") for _ in range(2))
    pool, buffer = (
        pinned_block("the pool", nbytes, False),
        pinned_block("a host buffer", nbytes, True),
    )
    pageable = torch.empty(nbytes, dtype=torch.uint8)

    def copy(target: Tensor, source: Tensor) -> Work:
        return lambda: target.copy_(source, non_blocking=True)

    def speeds(*works: Work) -> list[float]:
        return [nbytes / seconds / 1e9 for seconds in seconds_together(*works)]

    for name, host in (
        ("the pool", pool.data),
        ("a host buffer", buffer.data),
        ("pageable", pageable),
    ):
        (out,), (back,) = speeds(copy(host, leaving)), speeds(copy(arriving, host))
        records.show(f"link, {name}", out_gb_per_second=out, back_gb_per_second=back)
    both_ways = copy(pool.data, leaving), copy(arriving, buffer.data)
    out, back = speeds(*both_ways)
    records.show("link, both ways at once", out_gb_per_second=out, back_gb_per_second=back)

    matrix = torch.randn(8192, 8192, **FACTORY)
    products = 12  # about as long as a copy of 1 GiB
    out, back, gemms = seconds_together(
        *both_ways, lambda: [matrix @ matrix for _ in range(products)]
    )
    records.show(
        "link, both ways beside GEMMs",
        out_gb_per_second=nbytes / out / 1e9,
        back_gb_per_second=nbytes / back / 1e9,
        tflops=products * 2 * 8192**3 / gemms / 1e12,
    )


def measure_kernels() -> None:
    matrix = torch.randn(8192, 8192, **FACTORY)
    heads = torch.randn(1, 32, 8192, 128, **FACTORY)
    gemm, attention, addition = (
        seconds_together(work)[0]
        for work in (
            lambda: matrix @ matrix,
            lambda: F.scaled_dot_product_attention(heads, heads, heads, is_causal=True),
            lambda: matrix + 1,
        )
    )
    records.show("a GEMM of 8192", tflops=2 * 8192**3 / gemm / 1e12)
    records.show("causal attention at 8k", tflops=2 * heads.numel() * 8192 / attention / 1e12)
    records.show("an elementwise kernel", gb_per_second=2 * matrix.nbytes / addition / 1e9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024, help="the size of each copy")
    measure_link(parser.parse_args().mib * 2**20)
    measure_kernels()


if __name__ == "__main__":
    main()
