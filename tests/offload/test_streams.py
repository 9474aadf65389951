"""Transfers against compute. On the simulator, any unordered access fails the test."""

import dataclasses
import gc
import warnings

import pytest
import torch
from torch import nn

import transformer_engine.pytorch as te
from tests.offload.test_tensors import Save
from tests.support import (
    MIB,
    Block,
    Lambda,
    Offloaded,
    assert_same,
    check_offloading,
    check_program,
    gradients,
    loss_of,
    randn,
    simcuda,
    stack,
)
from transformer_engine.common import system
from transformer_engine.pytorch.offload.platform.device import CudaDevice
from transformer_engine.pytorch.offload.runtime import engine

pytestmark = pytest.mark.filterwarnings("ignore:Offloading is on")
TIERS = pytest.mark.parametrize("host_budget", [None, 0], ids=["host", "disk"])


def pinned():
    return torch.cuda.host_memory_stats()


@TIERS
@pytest.mark.parametrize("model_layers", [4, 9], ids=["released", "still sending"])
def test_backward_may_start_while_copies_are_pending(host_budget, model_layers):
    def program(runner):
        return [loss_of(runner(randn())).backward() for _ in range(2)]

    options = {"model_layers": model_layers, "host_budget": host_budget}
    check_program(program, only_sends=model_layers == 9, num_layers=3, **options)


@TIERS
def test_a_view_that_backward_keeps_is_never_overwritten(host_budget):
    kept, expected = [], []

    def layer(x):
        expected.append(randn())
        return Save.apply(x, [expected[-1].clone()[1:]], kept)

    runner = Offloaded([layer] * 2, num_layers=2, host_budget=host_budget)
    for _ in range(3):
        runner(randn(1, grad=True)).backward()
    assert_same(kept, [expected[index][1:] for index in (1, 0, 3, 2, 5, 4)])


@TIERS
@pytest.mark.parametrize("during", ["send", "fetch"])
def test_a_graph_may_be_dropped_during_a_transfer(host_budget, during):
    def program(runner):
        for _ in range(2):
            y = runner(randn(), runner.layers[: 2 if during == "send" else None])
            if during == "fetch":  # the layers below are on their way, and are never reached
                torch.autograd.grad(loss_of(y), list(runner.layers[2].parameters()))
            del y
            scribbles = [randn(1024, width) for width in (64, 128) * 4]
            loss_of(runner(scribbles[0])).backward()

    check_program(program, num_layers=2, host_budget=host_budget)


@TIERS
@pytest.mark.parametrize("refilled", [False, True])
def test_a_storage_may_be_emptied_from_outside(host_budget, refilled):
    x, factor = randn(grad=True), randn()
    runner = Offloaded([], num_layers=1, model_layers=3, host_budget=host_budget)
    y = runner(x, [lambda x: x * factor])
    factor.untyped_storage().resize_(0)
    y = runner(y + randn() * 0, [lambda x: x + 1] * 2)
    if not refilled:
        with pytest.raises(RuntimeError, match="storage freed"):
            y.sum().backward()
        return
    factor.untyped_storage().resize_(x.nbytes)
    factor.data.fill_(3)
    y.sum().backward()
    assert_same(x.grad, factor)


def test_a_storage_that_is_emptied_before_it_is_sent_stays_its_owners():
    x, factor = randn(grad=True), randn()
    expected = factor.clone()

    def layer(x):
        y = x * factor
        factor.untyped_storage().resize_(0)
        return y

    y = Offloaded([layer], num_layers=1)(x)
    factor.untyped_storage().resize_(expected.nbytes)
    factor.data.copy_(expected)
    y.sum().backward()
    assert_same(x.grad, expected)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "options",
    [{"num_layers": 3}, {"activation_budget": "40%"}, {"num_layers": 3, "host_budget": 0}],
    ids=str,
)
def test_running_on_another_stream_with_a_slow_side_stream(options):
    side, compute = torch.cuda.Stream(), torch.cuda.Stream()

    def program(runner):
        compute.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(compute):
            for _ in range(3):
                with torch.cuda.stream(side):
                    torch.cuda._sleep(10**7)
                loss_of(runner(randn(256, 192))).backward()
        torch.cuda.synchronize()

    model = stack(lambda: Block(192, 192))
    check_program(program, model, offload_stream=side, offload_weights=True, **options)


@pytest.mark.cuda
@pytest.mark.parametrize("num_layers", [2, 3])
def test_layers_on_different_streams(num_layers):
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]

    def on(stream):
        def layer(x):
            outer = torch.cuda.current_stream()
            stream.wait_stream(outer)
            x.record_stream(stream)
            with torch.cuda.stream(stream):
                y = (x + 1).sin().cos()
                torch.full_like(x, 7)
            outer.wait_stream(stream)
            y.record_stream(outer)
            return y

        return layer

    def program(runner):
        x = randn(grad=True)
        (grad,) = torch.autograd.grad(
            runner(x + 0, [on(stream) for stream in streams * 2]).sum(), x
        )
        torch.cuda.synchronize()
        return grad

    check_program(program, num_layers=num_layers)


@pytest.mark.cuda
@pytest.mark.parametrize("host_budget", [None, 0])
def test_a_layer_may_be_reloaded_on_a_stream_of_its_own(host_budget):
    options = {"manual_synchronization": True, "host_budget": host_budget}
    context, _, controller = te.get_cpu_offload_context(True, 1, 1, **options)
    x, loader = randn(grad=True), torch.cuda.Stream()
    with context:
        y = (x + 1).sin().sum()
    controller.start_offload_layer(0)
    controller.release_activation_forward_gpu_memory(0)
    with torch.cuda.stream(loader):
        controller.start_reload_layer(0)
    y.backward()
    with torch.cuda.stream(loader):
        torch.full_like(x, 7)  # would take the fetched memory, if it were free to
    assert_same(x.grad, (x + 1).cos())


@pytest.mark.cuda
def test_memory_goes_back_to_its_own_stream_only_after_the_copy():
    runner, inner = Offloaded([], num_layers=1, model_layers=1), torch.cuda.Stream()
    with runner.context, torch.cuda.stream(inner):
        x = randn(grad=True)
        y = (x + 1).sin().sum()
    with torch.cuda.stream(inner):
        scribbles = [torch.full_like(x, 7) for _ in range(4)]
        y.backward()
        assert_same([x.grad, scribbles[0]], [(x + 1).cos(), scribbles[-1]])


@pytest.mark.cuda
def test_unrelated_streams_may_share_a_context():
    runner, inputs = Offloaded([lambda x: (x + 1).sin()], num_layers=1), []
    for stream in (torch.cuda.Stream() for _ in range(3)):
        with torch.cuda.stream(stream):
            inputs.append(randn(grad=True))
            runner(inputs[-1]).sum().backward()
    torch.cuda.synchronize()
    assert_same([x.grad for x in inputs], [(x + 1).cos() for x in inputs])


@pytest.mark.cuda
def test_memory_is_unpinned_only_once_the_device_is_idle(monkeypatch):
    gc.collect()
    runner, waits = Offloaded(stack(), num_layers=3), []
    loss_of(runner(randn())).backward()
    synchronize = torch.cuda.synchronize
    monkeypatch.setattr(
        torch.cuda, "synchronize", lambda *device: waits.append(synchronize(*device))
    )
    del runner
    assert waits


@pytest.mark.cuda
def test_pinned_space_is_reused_in_order_by_contexts_with_different_offload_streams():
    model, x, slow = stack(), randn(), torch.cuda.Stream()
    loss_of(model(x)).backward()
    expected = gradients(model)
    first = Offloaded(model, num_layers=1, offload_stream=slow)
    second = Offloaded(model, num_layers=2)
    loss_of(second(x)).backward()  # so that the pool need not grow
    model.zero_grad()
    with torch.cuda.stream(slow):
        torch.cuda._sleep(10**8)
    with torch.cuda.stream(other := torch.cuda.Stream()):
        first(randn())  # its graph is dropped, and its space freed, before its copies have run
    loss_of(second(x)).backward()
    other.synchronize()
    assert_same(gradients(model), expected)


@pytest.mark.simulated
def test_copies_go_on_the_given_stream_and_overlap_compute():
    side = torch.cuda.Stream()
    runner = Offloaded(stack(), num_layers=2, offload_stream=side)
    with simcuda.trace() as spans:
        loss_of(runner(randn())).backward()
    streams = {
        engine: {s.stream for s in spans if s.engine == engine}
        for engine in ("to_host", "to_device", "compute")
    }
    assert streams["to_host"] == {side.stream_id}
    assert len(set().union(*streams.values())) == 3


@pytest.mark.simulated
@pytest.mark.parametrize(
    "options", [{"num_layers": 3}, {"activation_budget": "40%", "recompute": False}], ids=str
)
def test_a_steady_step_never_waits_for_the_device_or_pins(options):
    runner = Offloaded(stack(lambda: te.LayerNormMLP(192, 192)), offload_weights=True, **options)
    for index in range(4):
        start, pins = simcuda.now(), pinned()["num_host_alloc"]
        torch.cuda._sleep(10**10 * (index == 3))
        loss_of(runner(randn(256, 192))).backward()
    assert simcuda.now() - start < 1 and pinned()["num_host_alloc"] == pins
    torch.cuda.synchronize()


@pytest.mark.simulated
@pytest.mark.usefixtures("slow_link")
def test_a_steady_step_waits_only_when_backward_ends():
    runner = Offloaded(stack(), activation_budget="40%")
    for _ in range(3):
        loss_of(runner(randn(grad=True))).backward()

    start, x, times = simcuda.now(), randn(grad=True), []
    x.register_hook(lambda _: times.append(simcuda.now()))
    torch.cuda._sleep(10**10)
    loss_of(runner(x)).backward()
    assert times[0] - start < 1 < simcuda.now() - start
    assert runner.report()["recomputed_bytes"] > 0


@pytest.mark.cuda
def test_the_pool_levels_off_near_the_largest_step():
    runner = Offloaded([lambda x: (x + 1).sin()] * 3, num_layers=3, retain_pinned_cpu_buffers=True)
    for rows in [*torch.randint(512, 4097, (200,)).tolist(), 4097]:  # just over a power of two
        runner(randn(rows, 64, grad=True)).sum().backward()
    assert 3 * MIB < runner.report()["pinned_bytes"] <= 3.3 * MIB


@pytest.mark.simulated
def test_pinned_memory_is_given_back():
    gc.collect()
    before, runner = pinned()["allocated_bytes.current"], Offloaded(stack(), num_layers=3)
    loss_of(runner(randn())).backward()
    assert pinned()["allocated_bytes.current"] > before
    del runner
    assert pinned()["allocated_bytes.current"] == before


@pytest.mark.simulated
@pytest.mark.parametrize("host_budget", [None, "1MiB"])
def test_if_pinning_fails_pageable_memory_serves_with_one_warning(host_budget):
    simcuda.configure(dataclasses.replace(simcuda.PROFILES["h100"], pinned_limit_bytes=0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = check_offloading(stack(), randn(), steps=2, num_layers=3, host_budget=host_budget)
    assert len(caught) == 1 and "pageable" in str(caught[0].message) and report["pinned_bytes"] == 0


@pytest.mark.cuda
@pytest.mark.parametrize("given_as", ["argument", "variable"])
def test_past_the_host_budget_the_rest_goes_to_disk(given_as, monkeypatch):
    monkeypatch.setenv("NVTE_OFFLOAD_HOST_BUDGET", "2 MiB" if given_as == "variable" else "1TB")
    options = {"host_budget": 2 * MIB} if given_as == "argument" else {}
    report = check_offloading(stack(count=8), randn(2048, 64), steps=2, num_layers=7, **options)
    assert report["offloaded_bytes"] > 10 * 2 * MIB
    assert MIB < report["pinned_bytes"] <= 2 * MIB and report["disk_bytes"] > 18 * MIB


@pytest.mark.cuda
def test_pinned_memory_is_asked_of_the_gpus_numa_node(monkeypatch):
    asked = []
    monkeypatch.setattr(CudaDevice, "numa_node", 1)
    monkeypatch.setattr(
        system, "prefer_node", lambda address, nbytes, node: asked.append((nbytes, node))
    )
    report = check_offloading(stack(), randn(), num_layers=2)
    assert {node for _, node in asked} == {1} and sum(n for n, _ in asked) == report["pinned_bytes"]


def test_capturing_a_cuda_graph_raises(monkeypatch):
    monkeypatch.setattr(engine, "is_capturing_a_graph", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        Offloaded([Lambda(torch.sin)], num_layers=1)(randn(grad=True))
    assert not te.cpu_offload.is_cpu_offload_enabled()


@pytest.mark.cuda
def test_a_model_on_the_cpu_spills_to_disk_though_there_is_a_gpu():
    runner = Offloaded(nn.Sequential(Block(), Block()), num_layers=2)
    runner(torch.randn(1024, 64)).sum().backward()
    assert runner.report()["device"] == "cpu" and runner.report()["disk_bytes"] > 0
