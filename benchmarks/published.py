"""Runs that others measured on real GPUs, repeated on the simulator without this package.

SIMCUDA_COMPUTE=0 python -m simcuda published.py

They are all the SDPA rows of benchmarks/flash-liger-h200-2026-11-10.md in MakazhanAlpamys/Soup, on
GitHub. The H200 is the simulator's H100 with faster memory. Nothing is fitted.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import peft
import simcuda
import stock
import torch
import transformers

GIB = 2**30


class Row(NamedTuple):
    """Llama 3.1 8B with LoRA of rank 16 on all seven projections, in batches of four."""

    tokens: int
    checkpointing: bool
    tokens_per_second: float
    peak_gib: float


ROWS = [
    Row(1024, False, 9843, 47.98),
    Row(2048, False, 10493, 80.40),
    Row(1024, True, 7083, 22.42),
    Row(2048, True, 7402, 29.36),
    Row(4096, True, 7367, 43.23),
    Row(8192, True, 6964, 70.96),
]


def simulate(row: Row) -> Row:
    simcuda.configure(simcuda.PROFILES["h200"])
    with torch.device("cuda"):
        config = stock.MODELS["llama8b"]()
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if row.checkpointing:
        model.activation_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)
    ids = torch.zeros(4, row.tokens, dtype=torch.long, device="cuda")
    for _ in range(2):
        torch.cuda.synchronize()
        start = simcuda.now()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()
    speed = ids.numel() / (simcuda.now() - start)
    return row._replace(tokens_per_second=speed, peak_gib=torch.cuda.max_memory_allocated() / GIB)


def compare() -> list[tuple[float, float]]:
    """Prints each row. Returns the simulator's speed and memory as shares of the real ones."""
    shares = []
    for real in ROWS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            found = child.submit(simulate, real).result()
        print(
            f"{real.tokens} tokens, checkpointing {real.checkpointing}: "
            f"{found.tokens_per_second:.0f} tokens/s for {real.tokens_per_second}, "
            f"{found.peak_gib:.2f} GiB for {real.peak_gib}"
        )
        speed = found.tokens_per_second / real.tokens_per_second
        shares.append((speed, found.peak_gib / real.peak_gib))
    return shares


if __name__ == "__main__":
    compare()
