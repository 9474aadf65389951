"""Who has the device between training passes, on a simulated RTX 4090.

SIMCUDA_COMPUTE=0 python -m simcuda idle_room.py generation 14b
SIMCUDA_COMPUTE=0 python -m simcuda idle_room.py teacher 8b --student 4b

``generation`` samples with a cache of keys and values before each step of a LoRA, as GRPO does.
``teacher`` runs a frozen model's layers and head before each step of a smaller one's LoRA.
"""

import argparse
import contextlib
import os
from collections.abc import Iterator

import desktop
import simcuda
import stock
import torch
import transformers
from desktop import GIB
from torch import Tensor, nn

import transformer_engine.pytorch as te

MODELS = {"4b": "qwen4b", "8b": "llama8b", "14b": "qwen14b"}
stock.MODELS["qwen14b"] = desktop.MODELS["14b"]


def build(size: str, lora: bool) -> nn.Module:
    model = stock.Job(MODELS[size], 23, 64, lora).build()
    te.enable_offload(model if lora else model.requires_grad_(False), device="cuda")
    return model


@contextlib.contextmanager
def measuring(what: str, repeats: int = 1) -> Iterator[None]:
    torch.cuda.synchronize()
    start = simcuda.now()
    with simcuda.trace() as spans:
        yield
        torch.cuda.synchronize()
    nbytes = sum(span.bytes for span in spans if span.engine == "to_device") / repeats
    print(
        f"{what}: {(simcuda.now() - start) / repeats:.3f} s, {nbytes / GIB:.2f} GiB to the device, "
        f"{torch.cuda.memory_allocated() / GIB:.1f} GiB allocated after it",
        flush=True,
    )


def train(model: nn.Module, optimizer: torch.optim.Optimizer, ids: Tensor) -> None:
    with measuring("  a training step"):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def generate(model: nn.Module, prompt: Tensor, tokens: int) -> None:
    cache = transformers.DynamicCache()

    def extend(ids: Tensor) -> None:
        model(input_ids=ids, cache=cache, use_cache=True, logits_to_keep=1)

    with measuring("  the prompt and the first token"):
        extend(prompt)
        extend(prompt[:, :1])
    with measuring("  each later token", tokens):
        for _ in range(tokens):
            extend(prompt[:, :1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["generation", "teacher"])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--student", choices=MODELS, default="4b")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=2048, help="in each row that is trained on")
    parser.add_argument("--prompt", type=int, default=512, help="tokens in each row's cache")
    args = parser.parse_args()
    simcuda.configure(simcuda.PROFILES["rtx-4090"])
    os.environ["NVTE_OFFLOAD_HOST_BUDGET"] = "52GiB"
    teacher = build(args.model, lora=False) if args.case == "teacher" else None
    model = build(args.model if teacher is None else args.student, lora=True)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    ids = torch.zeros(args.rows, args.tokens, dtype=torch.long, device="cuda")
    for step in range(4):
        print(f"step {step + 1}")
        if teacher is None:
            generate(model, ids[:, : args.prompt], tokens=4)
        else:
            with torch.no_grad(), measuring("  the teacher"):
                teacher(input_ids=ids, logits_to_keep=1)
        train(model, optimizer, ids)
    print(f"peak {torch.cuda.max_memory_allocated() / GIB:.1f} GiB, races {simcuda.take_races()}")


if __name__ == "__main__":
    main()
