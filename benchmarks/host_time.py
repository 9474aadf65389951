"""The host's own time: planning, and the hooks for each saved tensor that stays."""

import dataclasses
import random
import time
import warnings

import torch

import transformer_engine.pytorch as te
from transformer_engine.pytorch.offload.plan import planner
from transformer_engine.pytorch.offload.plan.records import (
    ActivationLimit,
    Bandwidth,
    LayerRecord,
    ReplayRecord,
    TensorRecord,
)

UNIT = 64 * 2**20
# A Llama 8B layer at 8k tokens: name, units, when it is saved, what makes it, and in how many ms.
LLAMA_LAYER = [
    ("x", 1, 0.08, None, 0),
    ("ln1", 1, 0.08, ("x",), 0.05),
    ("qkv", 1.5, 0.09, ("ln1",), 0.66),
    ("attention", 1, 0.32, ("qkv",), 1.57),
    ("x2", 1, 0.99, ("x", "attention"), 0.47),
    ("ln2", 1, 0.99, ("x2",), 0.05),
    ("fc1", 7, 0.99, ("ln2",), 2.75),
    ("act", 3.5, 0.99, ("fc1",), 0.09),
]


def best_seconds(work, repeats: int = 7) -> float:
    def once() -> float:
        start = time.thread_time()
        work()
        return time.thread_time() - start

    return min(once() for _ in range(repeats))


def time_planner() -> None:
    layer = LayerRecord(
        tuple(TensorRecord(name, int(n * UNIT), at, at, at) for name, n, at, *_ in LLAMA_LAYER),
        tuple(ReplayRecord(name, (name,), of, ms / 1e3) for name, *_, of, ms in LLAMA_LAYER if of),
        forward_seconds=7e-3,
        backward_seconds=16e-3,
    )
    noise = random.Random(0).uniform
    unlike = [dataclasses.replace(layer, forward_seconds=noise(6e-3, 8e-3)) for _ in range(128)]
    link, total = Bandwidth(52e9, 52e9), 128 * layer.saved_bytes
    for name, layers in (("equal", [layer] * 128), ("all different", unlike)):
        goals = [
            (planner.fastest_within, ActivationLimit(int(total * share)))
            for share in (0.02, 0.1, 0.3, 0.6)
        ]
        goals += [(planner.smallest_within, share) for share in (0.01, 0.03, 0.08, 0.15, 0.25)]
        worst = max(best_seconds(lambda g=g, ls=layers: g[0](ls, link, g[1])) for g in goals)
        print(f"planning 128 layers, {name}: {worst * 1e3:.0f} ms for the slowest goal")


def time_hooks(layers: int, tensors: int, elements: int, **options) -> float:
    """Microseconds per saved tensor, forward and backward, above the same graph with no hooks."""

    class Save(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(torch.empty(elements))
            return x + 1

        @staticmethod
        def backward(ctx, grad):
            assert len(ctx.saved_tensors) == 1
            return grad

    def step(context) -> None:
        x = torch.zeros(1, requires_grad=True)
        for _ in range(layers):
            with context:
                for _ in range(tensors):
                    x = Save.apply(x)
        x.backward()

    off, on = (
        te.get_cpu_offload_context(flag, model_layers=layers, **options)[0]
        for flag in (False, True)
    )
    pairs = [[best_seconds(lambda c=c: step(c), 1) for c in (off, on)] for _ in range(30)]
    extra = min(pair[1] for pair in pairs) - min(pair[0] for pair in pairs)
    return extra / (layers * tensors) * 1e6


def main() -> None:
    warnings.filterwarnings("ignore", "Offloading is on but frees nothing")  # as it is meant to
    torch.set_num_threads(1)
    time_planner()
    print(
        "\n| µs per saved tensor that stays | 16 layers of 20 | 160 of 20 | 16 of 200 |"
        "\n|---|---|---|---|"
    )
    for name, elements, options in (
        ("small", 256, {"num_layers": 0}),
        ("large, by layer count", 2**15, {"num_layers": 0}),
        ("large, by budget", 2**15, {"activation_budget": "100GiB"}),
    ):
        sizes = (16, 20), (160, 20), (16, 200)
        cells = (f"{time_hooks(*size, elements, **options):.0f}" for size in sizes)
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
