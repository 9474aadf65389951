"""The plan for a whole step, over the GPU, RAM and the disk, for random jobs of real sizes."""

import random

import pytest

from transformer_engine.common.sizes import GIB
from transformer_engine.pytorch.offload.plan.placement import OffloadableBytes
from transformer_engine.pytorch.offload.plan.step import (
    MemoryEstimate,
    StepLimits,
    StepProfile,
    plan_step,
)
from transformer_engine.pytorch.offload.plan.step_time import Speeds

pytestmark = pytest.mark.anywhere


class Job:
    def __init__(self, seed, is_full=None):
        draw = random.Random(seed)
        self.is_full = draw.random() < 0.5 if is_full is None else is_full
        layers, width = draw.choice([(32, 4096), (40, 5120), (64, 5120), (80, 8192)])
        tokens, layer = draw.choice([2048, 8192, 16384]), 26 * width**2
        outside, hidden = 4 * 128_000 * width, 2 * tokens * width
        trained = layer if self.is_full else layer // 100
        self.weights = layers * layer + outside
        self.stepped = layers * trained + outside * self.is_full
        sizes = OffloadableBytes(
            [layer - trained] * layers,
            [trained] * layers,
            [trained] * layers,
            2 * self.stepped,
            self.stepped,
            outside,
            outside * self.is_full,
            [0] * layers,
        )
        flops = tokens * layers * layer
        self.profile = StepProfile(
            sizes,
            hidden,
            layer_peak=36 * hidden,
            saved=26 * hidden * layers,
            loss=24 * tokens * 128_000,
            largest_weight=outside // 2 if self.is_full else trained // 7,
            layers=layers,
            least_saved=hidden * layers,
            tokens=tokens,
            flops=flops,
            passes=draw.choice([1, 4, 16]),
            speeds=Speeds.guess(flops, self.is_full),
        )

    def plan(self, gpu_gib, ram_gib):
        memory = MemoryEstimate(int(gpu_gib * GIB), self.weights, self.stepped, 2 * self.stepped, 0)
        return plan_step(memory, self.profile, StepLimits(True, True, ram_gib * GIB))


def never_rises(plans):
    """Within the price that a plan puts on offloading, and one layer's rounding."""
    seconds = [plan.seconds for plan in plans]
    return all(later <= 1.01 * min(seconds[:place]) for place, later in enumerate(seconds) if place)


@pytest.mark.parametrize("seed", range(24))
def test_more_ram_or_more_gpu_memory_never_gives_a_slower_plan(seed):
    job = Job(seed)
    by_ram = [job.plan(21, gib) for gib in (0, 8, 16, 24, 32, 40, 52, 64, 96, 128, 256, 1024)]
    assert never_rises(by_ram) and by_ram[-1].seconds <= by_ram[0].seconds
    for ram_gib in (24, 52, 512):
        assert never_rises([job.plan(gib, ram_gib) for gib in range(20, 100, 4)])


@pytest.mark.parametrize("seed", range(24))
def test_the_disk_gets_what_is_written_least_and_only_once_ram_is_full(seed):
    for ram_gib in (8, 24, 52, 1024):
        plan = Job(seed).plan(21, ram_gib)
        in_ram = plan.off_the_device.less(plan.on_disk)
        assert sum(in_ram) == pytest.approx(min(ram_gib * GIB, sum(plan.off_the_device)))
        for place, spilled in enumerate(plan.on_disk):
            assert not (spilled and any(in_ram[place + 1 :]))


def test_adapters_write_nothing_while_ram_holds_each_layers_input():
    plans = [Job(seed, is_full=False).plan(21, 32) for seed in range(24)]
    assert any(plan.on_disk.frozen for plan in plans)
    assert all(sum(plan.on_disk) == plan.on_disk.frozen for plan in plans)


def test_layers_run_whole_if_reading_their_weights_hides_behind_them():
    job = next(job for job in map(Job, range(99)) if job.profile.layer_peak > 8 * GIB > job.stepped)
    plan = job.plan(21, 24)
    assert not plan.tiles_layers and plan.on_disk.frozen > 50 * GIB


def test_more_microbatches_make_room_for_saved_tensors_worth_more():
    job = next(job for job in map(Job, range(99)) if job.is_full and job.weights < 16 * GIB)
    plans = []
    for passes in (1, 64):
        job.profile = job.profile._replace(passes=passes)
        plans.append(job.plan(40, 512))
    assert plans[0].available + GIB < plans[1].available
