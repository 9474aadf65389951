"""Fully fine-tunes SmolLM2 with AdamW in a fraction of the memory, with the same losses.

It trains twice, each time in a new process: untouched, and under ``memory_budget``. On a GPU the
weights, gradients and optimizer state go to host memory. On the CPU they go to the disk.

Needs: pip install transformers psutil
"""

import argparse
import multiprocessing
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import transformer_engine.pytorch as te

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MIB = 2**20
os.environ.setdefault("MKL_CBWR", "AUTO,STRICT")  # or tiles' low bits differ on Intel's CPUs


def fine_tune(recipe: str, args: argparse.Namespace) -> tuple[list[float], float, float]:
    """Returns the losses, the peak growth in MiB, and the last step's seconds."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(DEVICE == "cuda")  # or even two ordinary runs would differ
    text = AutoTokenizer.from_pretrained(NAME)(topics["assignment"], return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    before = start_measuring()

    if recipe == "memory_budget":
        te.enable_offload(model, device=DEVICE, memory_budget=before + args.room_mib * MIB)
    elif recipe == "checkpointing":
        model.activation_checkpointing_enable()
    model.to(DEVICE)

    losses = []
    for tokens in text.to(DEVICE).split(args.length, 1)[: args.steps]:
        start = time.perf_counter()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, (peak_bytes() - before) / MIB, time.perf_counter() - start


def start_measuring() -> int:
    if DEVICE == "cuda":
        return torch.cuda.memory_allocated()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of loading
    return psutil.Process().memory_info().rss


def peak_bytes() -> int:
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--room-mib", type=int, default=900, help="above the loaded model")
    parser.add_argument("--checkpointing", action="store_true", help="compare with that too")
    args = parser.parse_args()
    runs = {}
    for recipe in ("untouched", *["checkpointing"] * args.checkpointing, "memory_budget"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            runs[recipe] = losses, mib, seconds = child.submit(fine_tune, recipe, args).result()
        print(f"{recipe:<14} {mib:5.0f} MiB, {seconds:.1f} s a step, last loss {losses[-1]:.7f}")
    (expected, most, _), (losses, least, _) = runs["untouched"], runs["memory_budget"]
    assert losses == expected and least <= most / 2
    print(f"The losses are bitwise equal, in {least / most:.0%} of the memory.")


if __name__ == "__main__":
    main()
