"""Layers that read from the device in their forward, which must not queue behind sends."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import DEVICE, Block, Hooked, check_offloading, randn, simcuda, stack
from transformer_engine.pytorch.offload.plan import windows
from transformer_engine.pytorch.offload.plan.records import Burst, LayerRecord, Window


def grouped_loop(counts):
    weights = torch.zeros(1, 8, 8, device=DEVICE)
    return F.grouped_mm(weights[0], weights, offs=counts[:1].int() * 0 + 8)


READS = {
    "tolist": torch.Tensor.tolist,
    "item": lambda counts: counts[0].item(),
    "nonzero": torch.nonzero,
    "a mask": lambda counts: counts[counts > 0],
    "into pinned memory": lambda counts: torch.empty(4, pin_memory=True).copy_(counts),
    "a grouped GEMM that loops": grouped_loop,
}


class Reading(nn.Module):
    def __init__(self, read, *sizes):
        super().__init__()
        self.first, self.second, self.read = Block(*sizes), Block(*sizes), read

    def forward(self, x):
        x = self.first(x)
        self.read(torch.ones(4, device=x.device))
        return self.second(x)


@pytest.mark.simulated
@pytest.mark.usefixtures("plenty_of_host_memory")
@pytest.mark.parametrize("read", ["tolist", "into pinned memory", "a grouped GEMM that loops"])
@pytest.mark.parametrize("every", [1, 2])
def test_a_read_does_not_wait_for_the_link(read, every):
    simcuda.configure(compute=False)
    reads = [READS[read], *[lambda counts: None] * (every - 1)] * (8 // every)
    with torch.device(DEVICE):
        model = nn.Sequential(*(Reading(each, 4096, 8192) for each in reads)).bfloat16()
    runner = Hooked(model, max_slowdown=0.01)
    x = torch.empty(8192, 4096, dtype=torch.bfloat16, device=DEVICE)
    for _ in range(3):
        with simcuda.trace() as spans:
            y = runner(x)
        y.backward(x)
    kernels = [span for span in spans if span.engine == "compute"]
    idle = kernels[-1].end - kernels[0].start - sum(span.end - span.start for span in kernels)
    sending = sum(span.end - span.start for span in spans if span.engine == "to_host")
    assert idle < 0.05 * sending and sending > 0.5 * (kernels[-1].end - kernels[0].start)


@pytest.mark.cuda
@pytest.mark.parametrize("budget", ["20%", "60%"])
@pytest.mark.parametrize("read", READS)
def test_sends_that_are_held_back_change_no_bit_and_pass_no_budget(read, budget, monkeypatch):
    found, bursts = [], windows.bursts
    monkeypatch.setattr(
        windows, "bursts", lambda layers, *rest: found.extend(layers) or bursts(layers, *rest)
    )
    model = stack(lambda: Reading(READS[read]), 6)
    report = check_offloading(model, randn(), steps=4, activation_budget=budget)
    assert report["peak_resident_bytes"] <= report["budget_bytes"]
    assert found and all(layer.window is not None for layer in found)


@pytest.mark.anywhere
def test_bursts_run_up_to_the_last_layer_that_reads_and_grow_to_carry_all():
    reading, before, plain = (
        LayerRecord((), (), 2.0, 4.0, window=each)
        for each in (Window((3,), 3, 1.0), Window((), None, 2.0), None)
    )
    layers = [reading, before, reading, plain]
    expected = [Burst(3, 100), Burst(None, 200), Burst(3, float("inf")), None]
    assert windows.bursts(layers, speed=100, load=0.9) == expected
    assert windows.bursts(layers, speed=100, load=2)[0] == Burst(3, 200)
    assert windows.bursts(layers, 100, 0) == windows.bursts([plain] * 4, 100, 1) == [None] * 4


@pytest.mark.anywhere
@pytest.mark.parametrize(("sizes", "share"), [([60], 0.6), ([60, 40], 1), ([300], 1), ([], 1)])
def test_tensors_that_leave_whole_may_not_fill_a_window(sizes, share):
    layer = LayerRecord((), (), 2.0, 4.0, window=Window((3,), 3, 1.0))
    assert windows.busy_seconds(layer, sizes, speed=100) == pytest.approx(share)
