"""A model whose weights, gradients and state are spread over the GPU, RAM and the disk."""

import contextlib
import copy
import errno
import gc
import os
import warnings

import pytest
import safetensors.torch
import torch
from torch import nn

import transformer_engine.pytorch as te
from tests.offload.shapes import GIB, HIDDEN, ON_DEVICE, Layer
from tests.offload.state import WEIGHT, Deep, all_away, batch, everything, on_host, train
from tests.support import DEVICE, MIB, Interrupter, assert_same, live_bytes, simcuda
from transformer_engine.common import mappings

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:Training writes")]
DEPTH = 12
WEIGHTS = 2 * DEPTH * WEIGHT


@contextlib.contextmanager
def spread(model, host_budget=56 * WEIGHT):
    """Some of the weights stay. The rest and the gradients fit in RAM, and the state does not."""
    gc.collect()
    budget = live_bytes() + 26 * WEIGHT
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Offloading is on")
        with te.enable_offload(
            model, device=DEVICE, memory_budget=budget, host_budget=host_budget
        ) as handle:
            yield handle


def steps(model, optimizer, seed, count=2):
    torch.manual_seed(seed)
    return train(model, optimizer, count, rows=4)


def pair():
    model = Deep(depth=DEPTH)
    plain = copy.deepcopy(model).to(DEVICE)
    return (
        model,
        plain,
        torch.optim.AdamW(model.parameters()),
        torch.optim.AdamW(plain.parameters()),
    )


def test_it_trains_saves_and_resumes_to_the_untouched_bits(tmp_path):
    model, plain, optimizer, plain_optimizer = pair()
    first, second = (steps(plain, plain_optimizer, seed) for seed in (1, 2))
    with spread(model) as handle:
        assert_same(steps(model, optimizer, 1), first)
        report = handle.report().to_dict()
        safetensors.torch.save_model(model, tmp_path / "model.safetensors")
        torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    assert 0 < report["streamed_weight_bytes"] < WEIGHTS
    assert report["pinned_bytes"] > WEIGHTS and WEIGHTS < report["disk_bytes"] <= 2.2 * WEIGHTS

    model, _, optimizer, _ = pair()
    with spread(model):
        safetensors.torch.load_model(model, tmp_path / "model.safetensors")
        optimizer.load_state_dict(torch.load(tmp_path / "optimizer.pt", map_location="cpu"))
        assert_same(steps(model, optimizer, 2), second)


@pytest.mark.parametrize("microbatches", [1, 4])
def test_only_the_state_crosses_the_disk_and_only_once_in_a_step(microbatches):
    model, _, optimizer, _ = pair()
    with spread(model) as handle, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(model, optimizer, 4, microbatches, rows=4)
        report = handle.report()
    figures = report.to_dict()
    assert WEIGHTS < figures["disk_read_bytes"] == figures["disk_written_bytes"] <= 2.1 * WEIGHTS
    assert "a step reads" in str(report)
    assert sum("TB a day" in str(each.message) for each in caught) == 1


def test_frozen_weights_go_to_the_disk_before_the_state_does():
    model = Deep(depth=DEPTH)
    model.layers[: DEPTH - 2].requires_grad_(False)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    with all_away(model, host_budget=28 * WEIGHT) as handle, warnings.catch_warnings():
        warnings.filterwarnings("error", "Training writes")
        train(model, optimizer, 3, rows=4)
        report = handle.report().to_dict()
    assert report["disk_read_bytes"] > 0 == report["disk_written_bytes"]


# Failures

PHASES = "forward", "backward", "second backward", "step"


def run_a_step(model, optimizer, phase=None, failing=contextlib.nullcontext):
    """One step of two microbatches, with one of its phases inside ``failing()``."""

    def during(name):
        return failing() if name == phase else contextlib.nullcontext()

    torch.manual_seed(3)
    optimizer.zero_grad()
    with torch.autograd.set_multithreading_enabled(False):
        for name in PHASES[1:3]:
            with during("forward"):
                loss = model(batch(4))
            with during(name):
                loss.backward()
    with during("step"):
        optimizer.step()


def finish(model, optimizer, phase, before):
    """Does what a user would: a pass is run again, and a step is finished as its note says."""
    if phase != "step":
        return run_a_step(model, optimizer)
    for parameter, count in zip(model.parameters(), before):
        if optimizer.state[parameter]["step"] > count:
            parameter.grad = None
    optimizer.step()


def values(model, optimizer):
    weights, state = everything(model, optimizer)
    return on_host([[weight for weight, _ in weights], state])


@contextlib.contextmanager
def broken(name, after):
    calls, original = iter(range(after)), getattr(os, name)

    def call(*arguments):
        if next(calls, None) is None:
            code = errno.ENOSPC if name == "pwrite" else errno.EIO
            raise OSError(code, os.strerror(code))
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, name, call)
        yield


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("failure", ["a full disk", "a failed read", "Ctrl-C"])
def test_a_failure_in_any_phase_loses_nothing(failure, phase):
    """RAM is so small that each kind is partly on the disk."""
    model, plain, optimizer, plain_optimizer = pair()
    struck = []

    @contextlib.contextmanager
    def failing(point):
        if failure != "Ctrl-C":
            with broken("pwrite" if failure == "a full disk" else "preadv", 12 * point):
                yield
            return
        with Interrupter(1 + 37 * point, "offload/stores") as interrupter:
            yield
        if interrupter.arrived:
            raise KeyboardInterrupt

    with spread(model, host_budget=MIB) as handle:
        for each in ((model, optimizer), (plain, plain_optimizer)):
            run_a_step(*each)
        for point in range(1, 4):
            before = [optimizer.state[each]["step"].item() for each in model.parameters()]
            try:
                run_a_step(model, optimizer, phase, lambda point=point: failing(point))
            except (OSError, KeyboardInterrupt) as error:
                struck.append(type(error))
                finish(model, optimizer, phase, before)
            run_a_step(plain, plain_optimizer)
            assert_same(values(model, optimizer), values(plain, plain_optimizer))
        was_full = any("stay in memory" in each for each in handle.report().to_dict()["warnings"])
    if failure == "a full disk":
        assert not struck and (was_full or phase == "forward")  # which may have nothing to write
    else:
        assert struck


# Saving and resuming


def bytes_in_ram(tensors):
    found = mappings.at([each.data_ptr() for each in tensors])
    return sum(each.nbytes for each, mapping in zip(tensors, found) if mapping.is_own_ram)


def large():
    return nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(12)))


@pytest.mark.parametrize(("host_budget", "in_ram"), [(8 * MIB, 16 * MIB), (GIB, 48 * MIB)])
def test_the_copies_that_saving_and_loading_make_keep_to_the_host_budget(
    host_budget, in_ram, tmp_path
):
    model = large()
    expected = on_host(list(model.parameters()))
    torch.save(expected, tmp_path / "saved.pt")
    with all_away(model, host_budget=host_budget):
        for make in (
            lambda: [each.cpu() for each in model.state_dict().values()],
            lambda: torch.load(tmp_path / "saved.pt"),
        ):
            copies = make()
            assert bytes_in_ram(copies) == in_ram
            assert_same(copies, expected)
            copies[-1].zero_()
            assert_same(make(), expected)
            del copies


# The embedding and the head


class Wordy(nn.Module):
    def __init__(self, words=2**18):
        super().__init__()
        self.embed = nn.Embedding(words, HIDDEN, **ON_DEVICE)
        self.layers = nn.ModuleList(Layer() for _ in range(6))
        self.head = nn.Linear(HIDDEN, words, bias=False, **ON_DEVICE)

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


@pytest.mark.simulated
@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("is_trained", [False, True])
def test_the_embedding_and_the_head_make_way_though_the_logits_are_held(is_trained):
    before, model, resident = torch.cuda.memory_allocated(), Wordy(), []
    model.embed.requires_grad_(is_trained), model.head.requires_grad_(is_trained)
    table = model.head.weight.nbytes

    def look(*_):
        resident.append(torch.cuda.memory_allocated() - before)

    model.layers[3].register_forward_pre_hook(look)
    model.layers[2].register_full_backward_pre_hook(look)
    ids = torch.zeros(2048, dtype=torch.long, device=DEVICE)
    with warnings.catch_warnings(), all_away(model):
        warnings.simplefilter("ignore")
        for _ in range(3):
            with simcuda.trace() as spans:
                logits = model(ids)
                nn.functional.cross_entropy(logits, ids).backward()
        assert logits[0].argmax().shape == ()
    assert len(resident) == 6 and max(resident[1::2]) < table / 2 > resident[0]
    assert any(each.bytes == table and each.engine == "to_host" for each in spans) == is_trained
