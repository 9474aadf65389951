"""Ctrl-C, or running out of memory, at every point of a step where it could strike."""

import contextlib
import copy
import dataclasses
import gc
import itertools
import os

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import transformer_engine.pytorch as te
from tests.support import (
    DEVICE,
    MIB,
    Block,
    Hooked,
    Interrupter,
    Offloaded,
    assert_no_hooks,
    assert_same,
    gradients,
    loss_of,
    randn,
    run_python,
    simcuda,
    stack,
    write_script,
)
from transformer_engine.pytorch._torch import private

pytestmark = pytest.mark.filterwarnings("ignore")
WIDE = 192
# CI tries every so-manyth point. TE_EVERY_INTERRUPT=1 tries them all.
STRIDE = 1 if os.environ.get("TE_EVERY_INTERRUPT") else 41
REPLAY_STRIDE = 3 if STRIDE == 1 else 199


def linears():
    return stack(lambda: nn.Linear(WIDE, WIDE), 3)


def blocks():
    return stack(lambda: Block(WIDE, WIDE, dropout=0.1), 2)


def frozen():
    model = nn.Sequential(*(nn.Linear(WIDE, WIDE) for _ in range(3)))
    for layer in model:
        layer.weight.requires_grad_(False)
    return model


def fp8_weights():
    with te.fp8_model_init():
        return stack(lambda: te.Linear(2 * WIDE, 2 * WIDE), 2)


BY_COUNT = {"num_layers": 2, "offload_weights": True}
BY_BUDGET = {"activation_budget": 0, "offload_weights": True}
SETUPS = {
    "hooks": (linears, Hooked, BY_COUNT),
    "context": (linears, Offloaded, BY_COUNT),
    "replays": (blocks, Hooked, BY_BUDGET),
    "autocast": (linears, Hooked, BY_COUNT),
    "FP8 weights": (fp8_weights, Offloaded, BY_COUNT),
    "disk": (linears, Hooked, BY_COUNT | {"host_budget": 0}),
    "streamed": (frozen, Hooked, BY_COUNT | {"device": "cuda"}),
}
EVERY_SETUP = pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.cuda] * (n in ("disk", "streamed"))) for n in SETUPS],
)


def values(model):
    return {
        name: (p.dequantize() if isinstance(p, te.Float8Tensor) else p).detach().cpu().clone()
        for name, p in model.named_parameters()
    }


class Trial:
    """A model with offloading on, and what it must still hold and give after any failure."""

    def __init__(self, name):
        make, self.via, self.options = SETUPS[name]
        self.original, self.autocast = make(), name == "autocast"
        self.x = randn(176, 2 * WIDE if "FP8" in name else WIDE, grad=True)
        self.weights = values(self.original)
        self.model = copy.deepcopy(self.original).to(DEVICE)
        self.runner = Offloaded(self.model)
        self.gradients = self.step()

    def start(self, steps=0):
        self.model = copy.deepcopy(self.original)
        self.runner = self.via(self.model, **self.options)
        for _ in range(steps):
            self.step()

    def step(self):
        self.model.zero_grad()
        torch.manual_seed(1)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.autocast):
            loss = loss_of(self.runner(self.x))
        # So that backward runs on this thread, where the interrupts are.
        with torch.autograd.set_multithreading_enabled(False):
            loss.backward()
        return gradients(self.model)

    def check(self, turn):
        """Either reading the weights, another step or removal may be the first thing to happen."""
        assert_no_hooks()
        if turn % 3 == 0:
            assert_same(values(self.model), self.weights)
        if turn % 3 != 2:
            assert_same(self.step(), self.gradients)
        if self.via is Hooked:
            self.runner.handle.remove()
            for module in self.model.modules():
                assert not (module._forward_hooks or module._forward_pre_hooks)
                assert "_call_impl" not in vars(module)
        assert_same(values(self.model), self.weights)
        assert {type(p) for p in self.model.parameters()} == set(
            map(type, self.original.parameters())
        )
        assert not (simcuda and simcuda.take_races())


@pytest.mark.long
@EVERY_SETUP
def test_ctrl_c_anywhere_in_a_step(name):
    trial, struck = Trial(name), 0
    # A budget's first step is another program than its later ones, and both are long.
    for turn, point in enumerate(
        itertools.count(0, REPLAY_STRIDE if name == "replays" else STRIDE)
    ):
        trial.start(steps=2 * (turn % 2) * (name == "replays"))
        with Interrupter(point) as interrupter:
            trial.step()
        if interrupter.struck_in is None:
            if turn % 2 == 0:
                break
            continue
        struck += 1
        # On a GPU, backward has a thread of its own, which no signal reaches.
        assert interrupter.arrived or DEVICE == "cuda", f"swallowed in {interrupter.struck_in}"
        trial.check(turn)
    assert struck > 20


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("hooks", "frontend"),
        ("context", "frontend"),
        ("hooks", "params"),
        ("context", "params/offloaded_param"),
    ],
)
def test_ctrl_c_on_entering_each_function_that_holds_hooks_or_weights(name, files):
    trial = Trial(name)
    for point in itertools.count():
        trial.start()
        with Interrupter(point, where=f"offload/{files}", events=["call"]) as interrupter:
            trial.step()
        if interrupter.struck_in is None:
            break
        trial.check(point)
    assert point > 20


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["hooks", "streamed"])
def test_an_interrupt_just_after_a_copy_has_begun(name):
    """Nothing knows of that copy, so its memory is freed, and here it is at once used again."""
    trial = Trial(name)
    for point in itertools.count():
        trial.start()
        with Interrupter(point, where="offload/tensors/trace", events=["call"]) as interrupter:
            trial.step()
        if interrupter.struck_in is None:
            break
        scribbles = [randn(rows, WIDE) for rows in (176, WIDE) * 8]
        assert scribbles and not (simcuda and simcuda.take_races())
    assert point > 20


@pytest.mark.cuda
@pytest.mark.parametrize("write", ["in place", "rebound"])
def test_a_streamed_weight_may_be_written_after_a_backward_that_failed(write):
    def fail(_):
        raise torch.OutOfMemoryError

    model, x = frozen(), randn(176, WIDE, grad=True)
    handle = te.enable_offload(model, **SETUPS["streamed"][2])
    x.register_hook(fail)
    with pytest.raises(torch.OutOfMemoryError):
        loss_of(model(x)).backward()
    torch.cuda.synchronize()  # for an upload that will be thrown away
    for layer in model:
        if write == "in place":
            layer.weight.data.fill_(3)
        else:
            layer.weight.data = torch.full_like(layer.weight, 3)
    model(x)
    handle.remove()
    assert all((layer.weight == 3).all() for layer in model)


@pytest.mark.cuda
def test_an_interrupt_while_the_pool_is_unpinned_frees_nothing_that_is_in_use():
    gc.collect()
    runner = Offloaded(linears(), num_layers=2)
    runner(randn(176, WIDE))
    with Interrupter(0, where="offload/platform/device", events=["call"]) as interrupter:
        del runner
    assert interrupter.struck_in is not None and not (simcuda and simcuda.take_races())


def test_the_hooks_are_gone_by_the_time_that_the_interrupt_is_caught():
    def press(*_):
        raise KeyboardInterrupt

    model = blocks()
    te.enable_offload(model)
    model[1].mlp[1].register_forward_hook(press)
    try:
        model(randn(176, WIDE))
    except KeyboardInterrupt:
        assert_no_hooks()
        assert torch.func.grad(torch.sin)(torch.zeros(())) == 1
    else:
        pytest.fail("the interrupt was lost")


@pytest.mark.parametrize("name", ["hooks", pytest.param("streamed", marks=pytest.mark.cuda)])
def test_an_interrupted_removal_can_be_repeated(name):
    trial = Trial(name)
    for point in itertools.count(0, min(STRIDE, 5)):
        trial.start()
        trial.runner(trial.x)
        with Interrupter(point) as interrupter:
            trial.runner.handle.remove()
        if interrupter.struck_in is None:
            break
        trial.check(2)
        assert_same(trial.step(), trial.gradients)
    assert point > 20


def test_an_interrupted_enable_offload_leaves_the_model_as_it_was():
    model = blocks()
    for point in itertools.count():
        with Interrupter(point, where="offload/frontend/driver", events=["call"]) as interrupter:
            te.enable_offload(model)
        if interrupter.struck_in is None:
            break
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert point > 10


class OutOfMemory(TorchDispatchMode):
    """Fails the operator of this number, among those that allocate."""

    def __init__(self, number):
        super().__init__()
        self.left = number

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not any(result.alias_info for result in operator._schema.returns):
            self.left -= 1
            if self.left == -1:
                raise torch.OutOfMemoryError
        return operator(*args, **(kwargs or {}))


@pytest.mark.long
@EVERY_SETUP
def test_running_out_of_memory_at_any_allocation(name, monkeypatch):
    # The engine hides its own operators from dispatch modes, and those are the ones to fail.
    monkeypatch.setattr(private, "no_dispatch_modes", contextlib.nullcontext)
    trial = Trial(name)
    for turn, number in enumerate(itertools.count(0, min(STRIDE, 11 if name == "replays" else 2))):
        trial.start()
        try:
            with OutOfMemory(number):
                trial.step()
        except torch.OutOfMemoryError:
            trial.check(turn)
        else:
            break
    assert turn > 10


@pytest.mark.simulated
@pytest.mark.parametrize("name", ["hooks", "streamed"])
def test_a_full_device_between_forward_and_backward(name):
    trial = Trial(name)
    trial.start()
    loss = loss_of(trial.runner(trial.x))
    gc.collect()
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + MIB // 16
    simcuda.configure(dataclasses.replace(simcuda.PROFILES["h100"], memory_bytes=room))
    with pytest.raises(torch.OutOfMemoryError):
        loss.backward()
    simcuda.configure(simcuda.PROFILES["h100"])
    trial.check(0)


@pytest.mark.cuda
def test_a_program_may_end_straight_after_its_backward(tmp_path):
    """With one core and no switching, autograd's thread is often still at work by then."""
    script = """
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        model = stack()
        te.enable_offload(model, num_layers=2)
        sys.setswitchinterval(100)
        model(randn()).sum().backward()
    """
    for _ in range(3):
        assert run_python(write_script(tmp_path, script)) == ""
