"""The host's time for one layer's forward and backward, and what it asks of the driver.

It runs on nullcuda, where no kernel takes time: qa/nullcuda/run benchmarks/host_step.py
"""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable
from unittest import mock

import nullcuda
import torch
import workloads
from torch import nn

import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch.offload.plan.records import Bandwidth
from transformer_engine.pytorch.offload.profiling import profile

SHAPE = dataclasses.replace(workloads.WORKLOADS["llama8b-8k"], layers=8)
SETTLING_STEPS, TIMED_STEPS = 4, 40
Step = Callable[[], None]


def stepper(layers: list[nn.Module], fp8: recipe.Recipe | None = None, **options) -> Step:
    x = workloads.random_input(SHAPE)
    context, sync = te.get_cpu_offload_context(bool(options), model_layers=len(layers), **options)

    def step() -> None:
        y = x
        with te.fp8_autocast(fp8_recipe=fp8) if fp8 else contextlib.nullcontext():
            for layer in layers:
                with context:
                    y = layer(y)
                y = sync(y)
        y.backward(x.detach())
        for layer in layers:
            layer.zero_grad()

    return step


def stock_stepper(**options) -> Step:
    model, x = nn.Sequential(*workloads.stock_layers(SHAPE)), workloads.random_input(SHAPE)
    if options.pop("checkpointed", False):
        checkpoint = torch.utils.checkpoint.checkpoint_sequential
        return lambda: _back(model, checkpoint(model, len(model), x, use_reentrant=False), x)
    if options:
        te.enable_offload(model, **options)
    return lambda: _back(model, model(x), x)


def _back(model: nn.Module, y: torch.Tensor, x: torch.Tensor) -> None:
    y.backward(x.detach())
    model.zero_grad()


def settled(step: Step, has_slow_link: bool = False) -> Step:
    """Copies look free here, so a plan only offloads unless it is told otherwise."""
    slow = mock.patch.object(profile, "_link", lambda *_: Bandwidth(1e5, 1e5))
    with slow if has_slow_link else contextlib.nullcontext():
        for _ in range(SETTLING_STEPS):
            step()
    return step


def compare(steps: dict[str, Step]) -> None:
    """Takes turns, so that all meet the same noise. Ratios are to the first."""
    best = dict.fromkeys(steps, float("inf"))
    for _ in range(TIMED_STEPS):
        for name, step in steps.items():
            start = time.process_time()
            step()
            best[name] = min(best[name], time.process_time() - start)
    first = next(iter(best.values()))
    print(
        "| Layers | ms | Times the first | Kernels | Copies | Events |\n|---|---|---|---|---|---|"
    )
    for name, step in steps.items():
        with nullcuda.calls() as seen:
            step()
        counts = (len(calls) / SHAPE.layers for calls in (seen.kernels, seen.copies, seen.events))
        cells = f"{best[name] / SHAPE.layers * 1e3:.2f}", f"{best[name] / first:.2f}"
        print(f"| {name} | {' | '.join((*cells, *(f'{count:.0f}' for count in counts)))} |")
    print(flush=True)


def main() -> None:
    os.environ.setdefault("NVTE_OFFLOAD_HOST_BUDGET", "1024GiB")  # none of it is touched
    torch.backends.cuda.enable_cudnn_sdp(False)  # so that all architectures run the same kernels
    plain = [workloads.PlainLayer(SHAPE) for _ in range(SHAPE.layers)]
    ours, in_fp8 = ([workloads.product_layer(SHAPE) for _ in plain] for _ in range(2))
    delayed, current = recipe.DelayedScaling(), recipe.Float8CurrentScaling()
    with nullcuda.replays_pass():
        compare(
            {
                "Plain PyTorch": settled(stepper(plain)),
                "Ours": settled(stepper(ours)),
                '`"auto"`, all kept': settled(stepper(ours, activation_budget="auto")),
                "25%, offloading": settled(stepper(ours, activation_budget="25%")),
                "25%, recomputing": settled(stepper(ours, activation_budget="25%"), True),
                "Delayed FP8": settled(stepper(in_fp8, delayed)),
                "Current FP8": settled(stepper(in_fp8, current)),
            }
        )
        compare(
            {
                "Stock Llama": settled(stock_stepper()),
                "Checkpointed": settled(stock_stepper(checkpointed=True)),
                "30%, offloading": settled(stock_stepper(activation_budget="30%")),
                "30%, recomputing": settled(stock_stepper(activation_budget="30%"), True),
            }
        )


if __name__ == "__main__":
    main()
