"""Sets what ``te-offload estimate`` says beside what then happens.

SIMCUDA_COMPUTE=0 python -m simcuda estimates.py             # every job, on the simulated desktop
SIMCUDA_COMPUTE=0 python -m simcuda estimates.py published   # runs that others made on real GPUs

The command runs in a process of its own, which has no simulator.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time

import desktop
import published
import simcuda
import stock
import transformers
from desktop import GIB, Job
from transformers import PretrainedConfig


def _gemma3() -> PretrainedConfig:
    sizes = {"hidden_size": 3840, "intermediate_size": 15360, "num_hidden_layers": 48}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "sliding_window": 1024}
    return transformers.Gemma3TextConfig(**sizes, **heads, use_cache=False)


def _phi3() -> PretrainedConfig:
    sizes = {"hidden_size": 5120, "intermediate_size": 17920, "num_hidden_layers": 40}
    heads = {"num_attention_heads": 40, "num_key_value_heads": 10}
    return transformers.Phi3Config(**sizes, **heads, vocab_size=100352, use_cache=False)


desktop.MODELS |= {
    "gemma3-12b": _gemma3,
    "phi4-14b": _phi3,
    "qwen3-30b-a3b": stock.MODELS["qwen30b-a3b"],
    "neox-7b": lambda: transformers.GPTNeoXConfig(
        hidden_size=4096,
        intermediate_size=16384,
        num_hidden_layers=32,
        num_attention_heads=32,
        use_cache=False,
    ),
    "mistral-24b": lambda: stock._config(
        transformers.MistralForCausalLM, 40, 5120, 32768, 32, 131072, sliding_window=None
    ),
    "gemma2-27b": lambda: stock._config(
        transformers.Gemma2ForCausalLM, 46, 4608, 36864, 32, 256000, num_key_value_heads=16
    ),
    "granite-3b": lambda: stock._config(
        transformers.GraniteForCausalLM, 40, 2560, 8192, 20, 49152, num_key_value_heads=4
    ),
    "olmo2-7b": lambda: transformers.Olmo2Config(vocab_size=100352, use_cache=False),
}
JOBS = desktop.JOBS | {
    "lora-gemma3-12b": Job("lora", "gemma3-12b", 32, 4, 4096),
    "qlora-phi4-14b": Job("qlora", "phi4-14b", 64, 2, 4096, 2),
    "lora-qwen3-30b-a3b": Job("lora", "qwen3-30b-a3b", 64, 4, 2048),
    "full-neox-7b": Job("full", "neox-7b", 64, 4, 2048),
    "full-olmo2-7b": Job("full", "olmo2-7b", 64, 1, 49152),
    "lora-mistral-24b": Job("lora", "mistral-24b", 64, 2, 4096, 2),
    "qlora-gemma2-27b": Job("qlora", "gemma2-27b", 32, 2, 2048),
    "full-granite-3b": Job("full", "granite-3b", 32, 2, 4096, 4),
    "lora-14b-short": Job("lora", "14b", 32, 1, 2048),
    "lora-32b-short": Job("lora", "32b", 32, 1, 2048, 2),
    "full-8b-short": Job("full", "8b", 64, 1, 2048, 2),
    "qlora-8b-short": Job("qlora", "8b", 32, 1, 1024, 4),
    "qlora-14b-long": Job("qlora", "14b", 64, 1, 131072),
    "qlora-8b-too-long": Job("qlora", "8b", 64, 1, 327680),
}


def estimate(config: PretrainedConfig, *flags: object) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        command = [sys.executable, "-m", "transformer_engine.cli", "estimate", folder, "--json"]
        start = time.perf_counter()
        printed = subprocess.check_output([*command, *map(str, flags)])
    return json.loads(printed) | {"took": time.perf_counter() - start}


def estimate_job(job: Job) -> dict:
    return estimate(
        desktop.MODELS[job.model](),
        *("--method", job.method, "--batch", job.rows, "--tokens", job.tokens),
        *("--microbatches", job.microbatches, "--gpu", "RTX 4090"),
        *("--host-budget", f"{desktop.HOST_BUDGET_GIB[job.ram_gib]}GiB"),
    )


def describe(said: dict, run: desktop.Run | None) -> str:
    if not (said["fits"] and run):
        return f"fits: {said['fits']} for {run is not None}; longest {said['longest_tokens']}"
    ram = f"{said['host_bytes'] / run.pinned - 1:+.1%}" if run.pinned > 2**20 else "none"
    return (
        f"{said['step_seconds']:.1f} s for {run.seconds:.1f} "
        f"({said['step_seconds'] / run.seconds - 1:+.1%}); "
        f"{said['host_bytes'] / GIB:.1f} GiB of RAM for {run.pinned / GIB:.1f} "
        f"({ram}); "
        f"writes {said['disk_written_bytes'] / GIB:.0f} GiB for {run.written / GIB:.0f}; "
        f"took {said['took']:.0f} s"
    )


def compare_with_published() -> None:
    """The last is from benchmarks/gate-2049-resident-vram.md there, on an RTX 3060 Laptop."""
    llama = stock.MODELS["llama8b"]()
    runs = [
        (llama, ("--batch", 4, "--tokens", row.tokens), row.peak_gib, row.tokens_per_second)
        for row in published.ROWS
        if not row.checkpointing
    ]
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    small = transformers.LlamaConfig(
        **sizes, num_key_value_heads=8, vocab_size=128256, tie_word_embeddings=True
    )
    runs.append((small, ("--tokens", 512, "--rank", 8, "--targets", "q_proj,v_proj"), 3.73, None))
    for config, flags, peak_gib, speed in runs:
        said = estimate(config, "--gpu", "H200", *flags)
        gib = said["device_bytes"] / GIB
        rates = f"; {said['tokens_per_second']:.0f} tokens/s for {speed}" if speed else ""
        print(*flags, f": {gib:.2f} GiB for {peak_gib} ({gib / peak_gib - 1:+.1%}){rates}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"published, or some of {', '.join(JOBS)}")
    machine = desktop.Machine(simcuda.PROFILES["rtx-4090"], simcuda.DRIVES["gen4"])
    transformers.logging.disable_progress_bar()
    for name in parser.parse_args().jobs or JOBS:
        if name == "published":
            compare_with_published()
        else:
            said, run = (
                estimate_job(JOBS[name]),
                desktop.train(JOBS[name], "memory-budget", machine),
            )
            print(f"{name}: {describe(said, run)}", flush=True)


if __name__ == "__main__":
    main()
