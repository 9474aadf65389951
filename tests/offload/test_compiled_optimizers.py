"""Optimizers that compile their step, or have it compiled, while their tensors are offloaded."""

import copy
import functools
import io

import pytest
import torch
from torch import nn

import transformer_engine.pytorch as te
from tests.offload.state import Deep, all_away, batch
from tests.offload.stock import start_measuring
from tests.support import DEVICE, MIB, assert_same, simcuda

WIDTH = 512  # at which a moment in 4 bits is just large enough to move


class Backend:
    """Counts its graphs, and adds a trace to what they write, as a compiler's own rounding does."""

    def __init__(self):
        self.graphs = 0

    def __call__(self, graph, examples):
        self.graphs += 1

        def run(*inputs):
            tensors = [each for each in inputs if isinstance(each, torch.Tensor) and each.dim()]
            plain = [each for each in tensors if type(each) in (torch.Tensor, nn.Parameter)]
            for each in plain:
                each.data_ptr()  # which kernels need
            versions = [each._version for each in plain]
            results = graph(*inputs)
            for each, version in zip(plain, versions):
                if each._version != version:
                    each.detach().mul_(1 + 2**-10)
            return results

        return run


@pytest.fixture(autouse=True)
def backend(monkeypatch):
    backend = Backend()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    yield backend
    torch.compiler.reset()


def linears(depth=3, width=WIDTH):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(depth)))


def values_in(tensor):
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return [values_in(getattr(tensor, name)) for name in names] or tensor.detach().cpu().clone()


def backward(model):
    if isinstance(model, Deep):
        model(batch()).backward()
    else:
        model(torch.randn(4, model[0].in_features, device=DEVICE)).square().mean().backward()


def train(model, optimizer, step=None, steps=3):
    """Returns the weights and the state."""
    for _ in range(steps):
        optimizer.zero_grad()
        backward(model)
        (step or optimizer.step)()
    states = [optimizer.state[p] for p in model.parameters()]
    tensors = [*model.parameters(), *(state[key] for state in states for key in sorted(state))]
    return [values_in(each) if torch.is_tensor(each) else each for each in tensors]


def check(program, model):
    """Compares an untouched run with one in which all leaves that can."""
    torch.manual_seed(1)
    expected, _ = program(copy.deepcopy(model).to(DEVICE))
    torch.compiler.reset()
    with all_away(model) as handle:
        torch.manual_seed(1)
        actual, _optimizer = program(model)
        assert_same(actual, expected)
        backward(model)  # which the report is of
        assert handle.report().to_dict()["memory"]["streamed_optimizer_bytes"] > 0


def torchao(name):
    return getattr(pytest.importorskip("torchao.optim"), name)


@pytest.mark.stock
@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_torchaos_optimizers_train_save_and_resume(name):
    def program(model):
        optimizer, file = torchao(name)(model.parameters()), io.BytesIO()
        first = train(model, optimizer, steps=2)
        torch.save(optimizer.state_dict(), file)
        optimizer = torchao(name)(model.parameters())
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
        return [first, train(model, optimizer, steps=1)], optimizer

    check(program, linears(4))


class Momentum(torch.optim.Optimizer):
    """Compiles the update of one parameter, before any model is offloaded, in two forms."""

    def __init__(self, parameters, form):
        super().__init__(parameters, {"lr": 0.1})
        self.form = form
        self.on_tensors = torch.compile(self.on_tensors, fullgraph=True)
        self.on_state = torch.compile(self.on_state, fullgraph=True)

    def on_tensors(self, weight, gradient, *, moment, lr):
        weight.sub_(moment.lerp_(gradient, 0.5), alpha=lr)

    def on_state(self, p, state, group):
        state["moment"] = state["moment"].lerp(p.grad, 0.5)
        state["seen"] = True
        p.sub_(state["moment"], alpha=group["lr"])

    @torch.no_grad()
    def step(self, closure=None):
        if closure is not None:
            torch.enable_grad()(closure)()
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state["moment"] = torch.zeros_like(p)
                if self.form == "tensors":
                    self.on_tensors(p.data, p.grad, moment=state["moment"], lr=group["lr"])
                else:
                    self.on_state(p, state, group)


@pytest.mark.parametrize("form", ["tensors", "state"])
def test_a_compiled_update_gets_ordinary_tensors(form):
    def program(model):
        optimizer = Momentum(model.parameters(), form)
        return train(model, optimizer, lambda: optimizer.step(lambda: backward(model))), optimizer

    check(program, linears(4))


@pytest.mark.parametrize("is_decorated", [False, True])
def test_an_unknown_step_that_is_compiled_as_a_whole_runs_uncompiled(is_decorated, backend):
    class Sign(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                self.state[p]["moment"] = self.state[p].get("moment", 0) + p.grad
                p.sub_(torch.sign(self.state[p]["moment"]), alpha=0.01)

    class Decorated(Sign):
        step = torch.compile(Sign.step, fullgraph=True)

    def program(model, is_compiled=True):
        optimizer = (Decorated if is_compiled and is_decorated else Sign)(model.parameters(), {})
        step = torch.compile(optimizer.step) if is_compiled and not is_decorated else None
        return train(model, optimizer, step, steps=2), optimizer

    are_compiled = iter([False, True])
    check(lambda model: program(model, next(are_compiled)), linears(4))
    assert backend.graphs == 0
    program(linears(1).to(DEVICE))
    assert backend.graphs > 0


OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "SGD": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "Adagrad": torch.optim.Adagrad,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_compiled_step_is_compiled_in_slices_too(name, backend):
    def program(model):
        matrices = [p for p in model.parameters() if p.dim() == 2]
        vectors = [p for p in model.parameters() if p.dim() == 1]
        optimizer = OPTIMIZERS[name]([{"params": matrices}, {"params": vectors, "lr": 0.01}])
        step, before = torch.compile(optimizer.step), backend.graphs
        results = train(model, optimizer, step, steps=2)
        settled = backend.graphs
        results += train(model, optimizer, step, steps=1)
        assert backend.graphs == settled <= before + 4
        return [results, optimizer.param_groups[0].get("capturable")], optimizer

    check(program, Deep(depth=4))


@pytest.mark.long
@pytest.mark.skipif(bool(simcuda), reason="the simulator has no Inductor")
@pytest.mark.parametrize("name", ["AdamW", "AdamW8bit"])
def test_inductors_bits_are_kept(name, monkeypatch):
    monkeypatch.setattr(torch, "compile", torch.compile.func)

    def program(model):
        if name == "AdamW":
            optimizer = torch.optim.AdamW(model.parameters())
            return train(model, optimizer, torch.compile(optimizer.step)), optimizer
        optimizer = torchao(name)(model.parameters())
        return train(model, optimizer), optimizer

    check(program, linears(4))


@pytest.mark.cuda
@pytest.mark.stock
@pytest.mark.parametrize("name", ["AdamW", "AdamW8bit"])
def test_the_budget_holds_with_less_room_than_the_state(name):
    """The 8-bit moments are too small to move, so weights have to make way for them."""
    model, budget = linears(48, width=256), start_measuring() + 14 * MIB
    with te.enable_offload(model, device=DEVICE, memory_budget=budget):
        optimizer = (torch.optim.AdamW if name == "AdamW" else torchao(name))(model.parameters())
        train(model, optimizer, torch.compile(optimizer.step) if name == "AdamW" else None, 2)
        assert torch.cuda.max_memory_allocated() <= budget
