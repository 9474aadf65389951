"""Real steps on the CPU: SmolLM2-135M with adapters, beside gradient checkpointing."""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import page_cache
import peft
import torch
import transformers
from cpu_memory import kernel_figure

import transformer_engine.pytorch as te


def train(recipe: str, tokens: int, room_mib: int) -> tuple[float, float, list[float]]:
    """Returns the growth in MiB, page cache included, the last step's seconds, and the losses."""
    torch.manual_seed(0)
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    ids = torch.randint(model.config.vocab_size, (1, tokens))
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of loading
    before = kernel_figure("VmRSS")
    if recipe == "checkpoint":
        model.activation_checkpointing_enable()
    elif recipe == "memory-budget":
        te.enable_offload(model, memory_budget=f"{before + room_mib:.0f}MiB")
    losses = []
    for _ in range(4):
        start = time.perf_counter()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    seconds, cached = time.perf_counter() - start, page_cache.cached_mib(page_cache.spill_files())
    return kernel_figure("VmHWM") - before + cached, seconds, losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--room-mib", type=int, default=400, help="above the loaded model")
    args = parser.parse_args()
    untouched = None
    for recipe in ("plain", "checkpoint", "memory-budget"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            growth, seconds, losses = child.submit(train, recipe, *vars(args).values()).result()
        untouched = untouched or losses
        print(f"{recipe}: {growth:.0f} MiB, {seconds:.1f} s, equal losses: {losses == untouched}")


if __name__ == "__main__":
    main()
