"""Peak growth of the process and of its files' page cache, and step time, on the CPU."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import page_cache
import torch

import transformer_engine.pytorch as te

LAYERS, HIDDEN, SEQUENCE, BATCH = 16, 256, 512, 8


def kernel_figure(name: str) -> float:
    """In MiB."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) / 1024


def measure(offloaded: int, steps: int) -> dict[str, float]:
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "device": "cpu"}
    layers = [te.TransformerLayer(HIDDEN, 4 * HIDDEN, 4, **options) for _ in range(LAYERS)]
    context, sync = te.get_cpu_offload_context(offloaded > 0, offloaded, LAYERS)
    x = torch.randn(SEQUENCE, BATCH, HIDDEN, requires_grad=True)
    before, seconds = kernel_figure("VmRSS"), []
    for _ in range(steps):
        start, hidden = time.perf_counter(), x
        for layer in layers:
            with context:
                hidden = layer(hidden)
            hidden = sync(hidden)
        hidden.square().mean().backward()
        seconds.append(time.perf_counter() - start)
    growth = kernel_figure("VmHWM") - before + page_cache.cached_mib(page_cache.spill_files())
    return {"growth": growth, "seconds": statistics.median(seconds[1:])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--only", type=int, help="measure this num_layers in this process")
    args = parser.parse_args()
    if args.only is not None:
        print(json.dumps(measure(args.only, args.steps)))
        return
    command = [sys.executable, __file__, "--steps", str(args.steps), "--only"]
    off, on = (json.loads(subprocess.check_output([*command, str(n)])) for n in (0, LAYERS - 1))
    for name, run in (("off", off), (f"{LAYERS - 1} of {LAYERS} layers", on)):
        print(
            f"{name}: {run['growth']:.0f} MiB ({run['growth'] / off['growth']:.0%}), "
            f"{run['seconds']:.2f} s ({run['seconds'] / off['seconds']:.2f}x)"
        )


if __name__ == "__main__":
    main()
