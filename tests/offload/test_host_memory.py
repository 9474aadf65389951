"""The host's memory as a part of the plan: how much is pinned, and what happens past its budget."""

import gc
import math

import pytest
import torch

from tests.offload.shapes import GIB, HIDDEN, ON_DEVICE, Layer
from tests.support import MIB, Hooked, Offloaded, randn, simcuda, stack
from transformer_engine.pytorch.offload.plan import goals
from transformer_engine.pytorch.offload.stores import disk_speed

pytestmark = [pytest.mark.simulated, pytest.mark.usefixtures("small_device")]
TOKENS, DEPTH = 8192, 12
INPUTS = DEPTH * TOKENS * HIDDEN * 2  # the bytes of all the layers' inputs


def steps(runner, *lengths):
    """The report of the last."""
    for tokens in lengths:
        runner(randn(tokens, HIDDEN, grad=True, dtype=ON_DEVICE["dtype"])).sum().backward()
    return runner.report()


def layers():
    return stack(Layer, DEPTH)


@pytest.mark.parametrize("goal", [{"activation_budget": "25%"}, {"max_slowdown": 0.03}])
def test_measuring_pins_no_more_than_the_layers_inputs(goal):
    report = steps(Hooked(layers(), **goal), TOKENS)
    assert report["budget_bytes"] is None and report["saved_bytes"] > 9 * INPUTS
    assert 0 < report["pinned_bytes"] < 1.05 * INPUTS


@pytest.mark.parametrize("retain", [False, True])
def test_the_pool_shrinks_to_what_the_plan_uses_unless_it_is_retained(retain):
    runner = Offloaded(layers(), activation_budget="25%", retain_pinned_cpu_buffers=retain)
    large = steps(runner, *[TOKENS] * 3)["pinned_bytes"]
    report = steps(runner, *[TOKENS // 3] * 3)
    assert report["offloaded_bytes"] < large / 2
    if retain:
        assert report["pinned_bytes"] == large
    else:
        assert report["offloaded_bytes"] <= report["pinned_bytes"] < 1.4 * report["offloaded_bytes"]


def test_the_pool_may_shrink_while_a_dropped_graph_is_still_being_sent():
    runner = Hooked(layers(), activation_budget="25%")
    large = steps(runner, *[TOKENS] * 3)["pinned_bytes"]
    runner(randn(TOKENS, HIDDEN, dtype=ON_DEVICE["dtype"]))
    assert steps(runner, *[TOKENS // 4] * 3)["pinned_bytes"] < large / 2
    assert steps(runner, TOKENS)["pinned_bytes"] > large / 2 and simcuda.take_races() == []


def test_lengths_that_vary_soon_stop_it_from_pinning_again():
    runner = Hooked(layers(), activation_budget="25%")
    sizes = [steps(runner, tokens)["pinned_bytes"] for tokens in [TOKENS, 2048, 2048] * 4]
    assert len(set(sizes[-6:])) == 1


def with_a_disk(monkeypatch, bytes_per_second, room):
    disk = disk_speed.Disk(2 / bytes_per_second, room)
    monkeypatch.setattr(disk_speed, "measure", lambda *_: disk)


@pytest.mark.parametrize(("speed", "room"), [(1e8, GIB * 100), (1e12, 0)], ids=["slow", "full"])
def test_past_the_host_budget_it_recomputes_if_the_disk_is_no_help(monkeypatch, speed, room):
    with_a_disk(monkeypatch, speed, room)
    roomy = steps(Hooked(layers(), activation_budget="600MiB"), *[TOKENS] * 3)
    host = roomy["offloaded_bytes"] // 2
    tight = steps(Hooked(layers(), activation_budget="600MiB", host_budget=host), *[TOKENS] * 3)
    assert tight["recomputed_bytes"] > roomy["recomputed_bytes"] and tight["disk_bytes"] == 0
    assert tight["pinned_bytes"] <= host
    assert tight["peak_resident_bytes"] <= tight["budget_bytes"]


def test_a_trial_that_sees_only_the_drives_cache_does_not_make_it_seem_faster(monkeypatch):
    with_a_disk(monkeypatch, 1e13, 100 * GIB)
    runner = Hooked(layers(), activation_budget="600MiB", host_budget=INPUTS + 100 * MIB)
    report = steps(runner, *[TOKENS] * 3)
    assert report["recomputed_bytes"] > 0 == report["disk_written_bytes"]


def test_a_disk_is_timed_unless_it_is_memory_or_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_speed.system, "is_in_memory", lambda _: False)
    disk = disk_speed.measure(tmp_path, GIB)
    assert disk.seconds_per_byte > 0 and disk.room > 0 and list(tmp_path.iterdir()) == []
    assert (
        disk_speed.measure(tmp_path / "missing", GIB).room
        == disk_speed.measure(tmp_path, MIB).room
        == 0
    )
    monkeypatch.setattr(disk_speed.system, "is_in_memory", lambda _: True)
    assert disk_speed.measure(tmp_path, GIB).room == 0


def test_ram_is_not_taken_for_a_slight_gain(monkeypatch):
    def run():
        runner = Hooked(stack(Layer, 4 * DEPTH), activation_budget="auto")
        steps(runner, *[4 * TOKENS] * 4)
        torch.cuda.synchronize()
        start = simcuda.now()
        report = steps(runner, 4 * TOKENS)
        return report["offloaded_bytes"], simcuda.now() - start

    careful = run()
    gc.collect()
    monkeypatch.setattr(goals, "_SLIGHT_RAM", math.inf)
    greedy = run()
    assert careful[0] < 0.9 * greedy[0] and careful[1] < 1.01 * greedy[1]
