"""One rank's memory and time for causal attention, forward and backward, on a shared sequence.

On GPUs: torchrun --nproc-per-node=8 benchmarks/context_parallel.py
With none: qa/nullcuda/run benchmarks/context_parallel.py --ranks 8, whose times are the host's.
"""

import argparse
import os
import time

import records
import torch
import torch.distributed as dist

import transformer_engine.pytorch as te

HEADS, GROUPS, SIZE, MIB = 32, 8, 128, 2**20
REPEATS = 10


def figures(tokens: int, **options) -> dict[str, float]:
    """The bytes count the inputs and the result, which the next linear layer would save."""
    attend = te.DotProductAttention(HEADS, SIZE, GROUPS, **options)
    before = torch.cuda.memory_allocated()

    def step() -> int:
        seed = torch.ones(1, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        shapes = [(tokens, 1, heads, SIZE) for heads in (HEADS, GROUPS, GROUPS)]
        out = attend(*(seed.expand(shape).clone() for shape in shapes))
        held = torch.cuda.memory_allocated() - before
        out.backward(torch.ones_like(out))
        return held

    step()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        held = step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() - before
    return {"saved_mib": held / MIB, "peak_mib": peak / MIB, "ms": 1e3 * min(seconds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=65536, help="in the whole sequence")
    parser.add_argument("--ranks", type=int, help="run alone, as the first of so many")
    arguments = parser.parse_args()
    if arguments.ranks:
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=arguments.ranks)
    else:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
    ranks, tokens = dist.get_world_size(), arguments.tokens
    rows = {"1 rank": figures(tokens)}
    for comm_type in ("p2p", "a2a"):
        options = {"cp_group": dist.group.WORLD, "cp_comm_type": comm_type}
        rows[f"{ranks} ranks, {comm_type}"] = figures(tokens // ranks, **options)
    for name, row in rows.items() if dist.get_rank() == 0 else ():
        records.show(f"context parallelism, {tokens} tokens, {name}", **row)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
