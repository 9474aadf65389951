"""By default the engine takes only the RAM and the disk that the machine can spare."""

import copy
import gc
import os
import re
import shutil
import tempfile
import types
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import transformer_engine.pytorch as te
from tests.offload.state import WEIGHT, Deep, all_away, batch, check_state, on_host, train
from tests.support import (
    DEVICE,
    KIB,
    MIB,
    Block,
    Hooked,
    Offloaded,
    assert_same,
    check_offloading,
    loss_of,
    randn,
    simcuda,
    stack,
)
from transformer_engine.common import system
from transformer_engine.common.sizes import GIB, format_bytes
from transformer_engine.pytorch.offload.platform import device

DEPTH = 16
WEIGHTS = 2 * DEPTH * WEIGHT  # 4.5 MiB


def pinned_now():
    """By what is registered with CUDA, and not by the engine's accounts."""
    return sum(storage.nbytes() for storage in device._pinned.values())


@pytest.fixture
def host(monkeypatch):
    """A host with so much ``free``, less what is pinned from now on."""
    gc.collect()
    before, machine = pinned_now(), types.SimpleNamespace(free=GIB)
    machine.pinned = lambda: pinned_now() - before
    monkeypatch.delenv("NVTE_OFFLOAD_HOST_BUDGET", raising=False)
    monkeypatch.setattr(system, "available_bytes", lambda: machine.free - machine.pinned())
    return machine


def spilled_bytes(directory):
    links = [each for each in Path("/proc/self/fd").iterdir() if each.is_file()]
    return sum(
        each.stat().st_size for each in links if os.readlink(each).startswith(str(directory))
    )


@pytest.fixture
def disk(monkeypatch, tmp_path):
    """The default directory, on a disk with so much ``free``, less what is spilled there."""
    machine = types.SimpleNamespace(free=GIB)

    def usage(_):
        return types.SimpleNamespace(free=machine.free - spilled_bytes(tmp_path))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(system, "spill_directory", lambda: tmp_path)
    return machine


def frozen():
    model = Deep(depth=DEPTH).requires_grad_(False)
    model.layers[0].norm.requires_grad_()
    return model


def load_from_a_file(model, tmp_path, mmap=True):
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=mmap), assign=True)


# RAM


@pytest.mark.cuda
@pytest.mark.parametrize("weights", ["mapped", "held", "shared", "freed", "loaded"])
@pytest.mark.parametrize("options", [{"memory_budget": MIB}, {"offload_weights": True}], ids=str)
@pytest.mark.filterwarnings("ignore:.*memory_budget", "ignore:Offloading is on")
def test_only_weights_that_give_up_their_ram_may_pin_as_much(weights, options, host, tmp_path):
    model, ids = frozen(), batch()
    expected = copy.deepcopy(model).to(DEVICE)(ids)
    if weights in ("mapped", "loaded"):
        load_from_a_file(model, tmp_path, mmap=weights == "mapped")
    elif weights == "shared":
        model.share_memory()
    held = model.state_dict() if weights == "held" else None
    host.free = 2 * MIB
    if weights in ("freed", "loaded"):
        for parameter in model.layers.parameters():
            give_back_when_freed(parameter, host)
    handle = te.enable_offload(model, device=DEVICE, **options)
    assert_same(loss := model(ids), expected)
    loss.backward()
    on_disk = handle.report().to_dict()["disk_bytes"]
    if weights in ("freed", "loaded"):
        assert host.pinned() >= WEIGHTS and on_disk == 0
    elif weights == "mapped":  # and so read from their file
        assert 0 < host.pinned() <= MIB and on_disk <= WEIGHT * 2
    else:
        assert 0 < host.pinned() <= MIB and on_disk >= WEIGHTS - MIB
    del held


def give_back_when_freed(parameter, host):
    def give_back(nbytes=parameter.nbytes):
        host.free += nbytes

    weakref.finalize(parameter.untyped_storage(), give_back)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("budget", "share"), [(None, 0.5), ("auto", 0.5), ("80%", 0.8), (0.25, 0.25)]
)
def test_a_share_is_of_the_free_memory(budget, share, host):
    host.free = 8 * MIB
    runner = Offloaded(stack(count=12), num_layers=11, host_budget=budget)
    loss_of(runner(randn())).backward()
    assert 0.85 * share * host.free <= host.pinned() <= share * host.free


@pytest.mark.cuda
def test_pinning_stops_while_others_have_the_memory_and_goes_on_afterwards(host):
    runner, host.free = Offloaded(stack(count=8), num_layers=7), 64 * MIB
    loss_of(runner(randn(), runner.layers[:3])).backward()
    before, host.free = host.pinned(), 20 * MIB
    loss_of(runner(randn())).backward()
    assert host.pinned() <= max(before, 4 * MIB) and runner.report()["disk_bytes"] > 0
    host.free = 64 * MIB
    loss_of(runner(randn())).backward()
    assert host.pinned() >= runner.report()["offloaded_bytes"] > before


@pytest.mark.cuda
def test_state_that_comes_later_is_not_pinned_in_memory_that_has_since_been_taken(host):
    pinned = []

    def program(model):
        pinned.append(host.pinned())
        if host.pinned():  # and so this is the run that offloads
            host.free = host.pinned() + MIB
        results = train(model, torch.optim.AdamW(model.parameters()))
        pinned.append(host.pinned())
        return results

    assert check_state(program)["disk_bytes"] >= 20 * WEIGHT
    assert pinned[-1] <= pinned[-2] > 0


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Training writes")
def test_state_leaves_the_disk_once_another_program_gives_the_memory_back(host):
    model, written = Deep(), []
    optimizer = torch.optim.AdamW(model.parameters())
    with all_away(model) as handle:
        for host.free in (MIB, GIB):
            train(model, optimizer, 3)
            written.append(handle.report().to_dict()["disk_written_bytes"])
    assert written[0] > 0 == written[1]


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Offloading is on")
def test_ranks_that_start_later_get_their_share(monkeypatch):
    gc.collect()
    before = pinned_now()
    monkeypatch.setattr(
        system,
        "available_bytes",
        lambda: (64 * MIB - pinned_now() + before) // system.ranks_on_host(),
    )
    runner = Offloaded(stack(count=8), num_layers=7, host_budget="auto")
    loss_of(runner(randn(), runner.layers[:2])).backward()
    alone = pinned_now() - before
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    loss_of(runner(randn())).backward()
    assert alone + 2 * MIB < pinned_now() - before <= alone + 4 * MIB


@pytest.mark.cuda
def test_a_budget_in_bytes_is_taken_at_its_word(host):
    host.free = MIB
    report = check_offloading(stack(), randn(), num_layers=3, host_budget="1GiB")
    assert report["pinned_bytes"] > MIB and report["disk_bytes"] == 0


# A GPU whose memory is the host's


@pytest.fixture
def integrated(monkeypatch):
    properties = vars(torch.cuda.get_device_properties(0)) | {"is_integrated": 1}
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda *_: types.SimpleNamespace(**properties)
    )


@pytest.mark.simulated
@pytest.mark.parametrize("budget", [None, "90%", "1024GiB"])
def test_an_integrated_gpu_pins_only_the_disks_buffers(budget, integrated, host):
    report = check_offloading(stack(), randn(), num_layers=3, host_budget=budget)
    assert report["host_bytes"] == 0 and report["disk_bytes"] >= report["offloaded_bytes"] > 0
    assert 0 < report["pinned_bytes"] <= 128 * MIB
    report = check_state(
        lambda model: train(model, torch.optim.AdamW(model.parameters())), host_budget=budget
    )
    assert report["disk_bytes"] >= 40 * WEIGHT and report["pinned_bytes"] <= 128 * MIB


@pytest.mark.simulated
@pytest.mark.parametrize(("free", "is_kept"), [(GIB, True), (8 * MIB, False)])
def test_an_integrated_gpu_has_what_the_host_has_free(free, is_kept, integrated, host, monkeypatch):
    torch.cuda.empty_cache()
    total = int(simcuda.native.get("memory_bytes"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (0 if is_kept else total, total))
    runner, host.free = Hooked(stack(count=16), activation_budget="auto"), free
    for _ in range(3):
        loss_of(runner(randn(4096, 64))).backward()
    report = runner.report()
    assert (report["kept_bytes"] == report["saved_bytes"]) == is_kept


# The disk


@pytest.mark.skipif(not system.is_in_memory(Path("/dev/shm")), reason="needs a tmpfs")
def test_nothing_is_spilled_to_a_temporary_directory_that_is_memory(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    runner = Offloaded(stack(), num_layers=3, host_budget=0)
    loss = loss_of(runner(randn()))
    assert spilled_bytes("/dev/shm") == 0 < spilled_bytes(system.spill_directory())
    loss.backward()
    assert runner.report()["warnings"] == []


@pytest.mark.parametrize("fills_later", [False, True])
def test_a_reserve_is_left_on_the_disk(fills_later, disk, tmp_path):
    model, x = stack(count=8), randn()
    expected = torch.autograd.grad(loss_of(model(x)), list(model.parameters()))
    runner = Offloaded(model, num_layers=7, host_budget=0)
    disk.free = 64 * MIB if fills_later else 8 * MIB
    loss_of(runner(x, model[:2])).backward()
    disk.free, reserve = (36 * MIB, 32 * MIB) if fills_later else (8 * MIB, 4 * MIB)
    with pytest.warns(UserWarning, match=f"{format_bytes(reserve)} that is left for other"):
        assert_same(torch.autograd.grad(loss_of(runner(x)), list(model.parameters())), expected)
    assert 3 * MIB < spilled_bytes(tmp_path) <= disk.free - reserve


# Neither has room


def figures_in(error):
    sizes = re.findall(r"([\d.]+) (B|KiB|MiB|GiB)\b", str(error))
    return [
        float(size) * {"B": 1, "KiB": KIB, "MiB": MIB, "GiB": GIB}[unit] for size, unit in sizes
    ]


def looks(model):
    hooks = [(len(each._forward_pre_hooks), sorted(vars(each))) for each in model.modules()]
    return hooks, [(type(each), each.device, each.data_ptr()) for each in model.parameters()]


def test_weights_that_fit_nowhere_are_refused_and_left_as_they_were(host, disk, tmp_path):
    model = frozen().share_memory() if DEVICE == "cuda" else frozen()  # moving frees no RAM
    before, host.free, disk.free = looks(model), 4 * MIB, 3 * MIB
    with pytest.raises(torch.OutOfMemoryError, match=f"RAM.*disk of {tmp_path}") as caught:
        te.enable_offload(model, device=DEVICE, memory_budget=MIB)
    in_ram = [pytest.approx(1.75 * MIB, rel=0.05)] if DEVICE == "cuda" else []
    assert figures_in(caught.value) == [
        pytest.approx(WEIGHTS, abs=WEIGHT),  # with the embedding, if other tensors fill the budget
        *in_ram,
        4 * MIB,
        1.5 * MIB,
    ]
    assert looks(model) == before and not hasattr(caught.value, "__notes__")
    assert host.pinned() == spilled_bytes(tmp_path) == 0
    disk.free = 10 * MIB
    with all_away(model) as handle:
        model(batch()).backward()
        assert handle.report().to_dict()["streamed_weight_bytes"] == WEIGHTS + WEIGHT


@pytest.mark.parametrize("optimizer", ["AdamW", "SGD"])
def test_state_that_would_fit_nowhere_is_refused_before_the_first_step(optimizer, disk):
    """The weights and their gradients fit, and so all that SGD needs."""
    model, disk.free = Deep(depth=DEPTH), 24 * MIB
    with all_away(model, host_budget=0):
        before, weight = on_host([list(model.parameters()), model.weight()])
        stepper = getattr(torch.optim, optimizer)(model.parameters())
        if optimizer == "SGD":
            train(model, stepper)
            assert not torch.equal(model.weight().cpu(), weight)
            return
        with torch.no_grad():
            model(batch())
        with pytest.raises(torch.OutOfMemoryError, match="does not fit") as caught:
            train(model, stepper)
        assert figures_in(caught.value)[0] >= 4 * WEIGHTS and not stepper.state
        assert_same(on_host(list(model.parameters())), before)
        assert all(each.grad is None for each in model.parameters())
        disk.free = GIB
        train(model, stepper)


def test_a_batch_whose_layers_inputs_fit_nowhere_is_refused(disk):
    model, disk.free = nn.Sequential(*(Block() for _ in range(DEPTH))), 4 * MIB
    with all_away(model, host_budget=0):
        with pytest.raises(torch.OutOfMemoryError, match="fewer tokens") as caught:
            model(randn(4096, 64))
        assert "raise memory_budget" in str(caught.value)
        assert "offload_weights" not in str(caught.value)
        assert 7 * MIB <= figures_in(caught.value)[0] <= 8 * MIB
        loss_of(model(randn(64, 64))).backward()


def test_what_other_ranks_have_written_does_not_count_twice(disk, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    model, disk.free = frozen(), 40 * MIB
    with all_away(model, host_budget=0):
        disk.free -= 3 * WEIGHTS
        model(batch()).backward()
    disk.free = MIB
    with pytest.raises(torch.OutOfMemoryError, match="each of 4 ranks"):
        te.enable_offload(model, device=DEVICE, memory_budget=MIB, host_budget=0)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:.*is a tmpfs")
def test_a_tmpfs_and_pinned_memory_do_not_count_the_same_ram(host, disk, monkeypatch):
    model = frozen().share_memory()  # so that moving them frees no RAM
    host.free = 4 * MIB
    monkeypatch.setattr(system, "is_in_memory", lambda _: True)
    with pytest.raises(torch.OutOfMemoryError, match="does not fit"):
        te.enable_offload(model, device=DEVICE, memory_budget=MIB, host_budget="90%")


@pytest.mark.cuda
def test_weights_that_are_quantised_as_they_move_are_not_refused_for_their_size_before(disk):
    class Shrinks(nn.Parameter):
        def to(self, device):
            return self.data.to(device, torch.float8_e4m3fn)

    model, disk.free = stack(lambda: nn.Linear(512, 512, bias=False), 8).cpu(), 6 * MIB
    for layer in model:
        layer.weight = Shrinks(layer.weight.data, requires_grad=False)
    with all_away(model, host_budget=0):
        assert spilled_bytes(tempfile.gettempdir()) == 2 * MIB
