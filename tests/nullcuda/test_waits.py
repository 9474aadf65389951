"""Once a plan has settled the host runs ahead of the device, and nothing is allocated or pinned."""

import contextlib

import nullcuda
import pytest
import torch

import transformer_engine.pytorch as te
from tests.nullcuda.models import llama_layers, step
from tests.support import MIB, Block, stack
from transformer_engine.pytorch._torch import patches, stream_switches


def steady_calls(one_step):
    """Those of the fifth step. The third still waits to read the second's times."""
    for _ in range(4):
        one_step()
    with nullcuda.calls() as seen:
        one_step()
    assert not any(copy.is_pageable for copy in seen.copies if copy.nbytes > 1)
    assert seen.allocations == seen.pins == [] and seen.cudnn_plans == 0
    return seen


def offloaded_bytes(seen):
    return sum(copy.nbytes for copy in seen.copies if copy.direction == "to_host")


@pytest.mark.parametrize(
    "options",
    [
        {"num_layers": 4},
        {"num_layers": 4, "offload_weights": True},
        {"activation_budget": "40%", "recompute": False},
    ],
    ids=str,
)
def test_a_step_that_only_offloads_never_waits(options):
    model = llama_layers(6)
    te.enable_offload(model, **options)
    seen = steady_calls(lambda: step(model, 4096))
    assert seen.waits == [] and offloaded_bytes(seen) > 1024 * MIB


def test_a_step_that_fits_neither_waits_nor_copies(replays_pass):
    model = llama_layers(6)
    te.enable_offload(model, activation_budget="auto")
    seen = steady_calls(lambda: step(model, 4096))
    assert seen.waits == [] and offloaded_bytes(seen) == 0


def test_a_step_that_replays_waits_once_and_only_for_its_last_replay(replays_pass, slow_link):
    model = llama_layers(6)
    handle = te.enable_offload(model, activation_budget="40%")
    seen = steady_calls(lambda: step(model, 4096))
    assert seen.waits == ["event", "stream"]  # that stream is idle but for the comparison
    assert handle.report().to_dict()["recomputed_bytes"] > 1024 * MIB


@pytest.mark.filterwarnings("ignore:memory_budget")
@pytest.mark.parametrize("precision", [contextlib.nullcontext, lambda: torch.autocast("cuda")])
def test_offloaded_state_costs_one_wait_for_the_weights_checksums(precision, replays_pass):
    model = stack(lambda: Block(1024, 4096), 6).cpu()
    handle = te.enable_offload(model, device="cuda", memory_budget=MIB, recompute=False)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def train():
        with precision():
            loss = model(torch.empty(512, 1024, device="cuda")).sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    assert steady_calls(train).waits == ["event", "stream"]
    assert handle.report().to_dict()["memory"]["streamed_optimizer_bytes"] > 0


def set_and_restore(module, side):
    main = module.current_stream()
    module.set_stream(side)
    module.set_stream(main)


def enter(context):
    with context:
        pass


SWITCHES = {
    "torch.cuda.stream": lambda: enter(torch.cuda.stream(torch.cuda.Stream())),
    "a CUDA stream": lambda: enter(torch.cuda.Stream()),
    "a generic stream": lambda: enter(torch.Stream("cuda")),
    "torch.cuda.set_stream": lambda: set_and_restore(torch.cuda, torch.cuda.Stream()),
    "torch.accelerator": lambda: set_and_restore(torch.accelerator, torch.Stream("cuda")),
}


@pytest.mark.any_architecture
@pytest.mark.parametrize("switch", SWITCHES)
def test_each_way_to_switch_streams_is_heard(switch):
    class Watcher:
        current = staticmethod(torch.cuda.current_stream)

        def after_switch(self, left):
            if self.current() != left:
                heard.append(left == main)

    heard, watcher, main = [], Watcher(), torch.cuda.current_stream()
    stream_switches.watch(watcher)
    SWITCHES[switch]()
    patches.release(watcher)
    SWITCHES[switch]()
    assert heard == [True, False]
