"""The first step: what fits is left alone, a fake pass leaves no trace, and each plan is logged."""

import collections
import copy
import dataclasses
import functools
import itertools
import logging
import queue
import random
import re
import threading
import types

import numpy
import pytest
import torch
from torch import nn

import transformer_engine.pytorch as te
from tests.offload.stock import causal_model, start_measuring
from tests.offload.tiles import Tiny, tokens
from tests.support import (
    DEVICE,
    KIB,
    MIB,
    WIDTH,
    Block,
    assert_same,
    gradients,
    loss_of,
    randn,
    stack,
)
from transformer_engine.pytorch.offload.plan.placement import OffloadableBytes
from transformer_engine.pytorch.offload.plan.step import (
    MemoryEstimate,
    StepLimits,
    StepProfile,
    plan_step,
)
from transformer_engine.pytorch.offload.profiling import fake_pass


class Spectral(Block):
    """Under any dispatch mode, torch takes this norm by another routine."""

    def forward(self, x):
        return super().forward(x) / torch.linalg.matrix_norm(self.mlp[0].weight.detach(), 2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"activation_budget": "auto"}], ids=str)
def test_what_fits_is_not_recorded_dropped_or_moved(options):
    def program(model):
        torch.manual_seed(1)
        for rows in (1024, 1024, 4096):
            loss = loss_of(model(randn(rows, WIDTH)))
            for parameter in model.parameters():
                parameter.data.clamp_(-0.1, 0.1)
            loss.backward()
            yield loss.detach(), gradients(model)

    model, modes = stack(Spectral), set()
    expected = list(program(copy.deepcopy(model)))
    model[1].mlp.register_forward_hook(lambda *_: modes.add(torch._C._len_torch_dispatch_stack()))
    with te.enable_offload(model, **options) as handle:
        for found, wanted in zip(program(model), expected):
            assert_same(found, wanted)
            report = handle.report().to_dict()
            assert report["kept_bytes"] == report["saved_bytes"] > 0
            assert report["pinned_bytes"] == report["disk_bytes"] == 0
    assert modes == {0} and {type(p) for p in model.parameters()} == {nn.Parameter}


@pytest.mark.cuda
@pytest.mark.filterwarnings("error")
def test_a_step_that_only_just_fits_is_left_alone_too():
    model, x = Tiny(words=WIDTH, depth=12), tokens(1, 1024, words=WIDTH)
    before = start_measuring()
    loss_of(model(x)).backward()
    budget = before + int(1.6 * (torch.cuda.max_memory_allocated() - before))
    with te.enable_offload(model, memory_budget=budget) as handle:
        loss_of(model(x)).backward()
        report = handle.report().to_dict()
    assert report["kept_bytes"] == report["saved_bytes"] and report["pinned_bytes"] == 0


def measure(layer, *args, **kwargs):
    return fake_pass.measure(
        layer, (args or (randn(),), kwargs), torch.empty(0, device=DEVICE).device
    )


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "make", [Block, lambda: Block(dropout=0.1), lambda: te.LayerNormMLP(WIDTH, 256)]
)
def test_a_fake_pass_finds_what_a_real_one_saves(make, autocast):
    layer, sizes = make().to(DEVICE), {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        found = measure(layer)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            y = layer(randn(grad=True))
    real = sum(sizes.values()) - sum(sizes.get(p.data_ptr(), 0) for p in layer.parameters())
    assert found.saved == pytest.approx(real, rel=0.3) and found.peak > found.saved + y.nbytes


CALLS, TABLE, COUNTER = [], collections.defaultdict(list), types.SimpleNamespace(count=0)
DEEP = types.SimpleNamespace(one=types.SimpleNamespace(two={"three": [[]]}))
TOTAL = 0


def deep_inside():
    return DEEP


@functools.cache
def cached_ones(width):
    return torch.ones(width, device=DEVICE)


class Sociable(Block):
    calls = 0

    def __init__(self):
        super().__init__()
        self.history, self.count, self.mlp.seen = [], 0, []
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x, cache):
        global TOTAL
        TOTAL += 1
        CALLS.append(x)
        TABLE["losses"].append(x.sum())
        COUNTER.count += 1
        setattr(COUNTER, f"of_{len(CALLS)}", x)
        self.mlp.seen.append(x)
        deep_inside().one.two["three"][0].append(x)
        Sociable.calls += 1
        self.history.append(x)
        self.count += 1
        self.steps += 1
        cache.entries[0].append(x)
        return nn.functional.dropout(super().forward(x)) * cached_ones(WIDTH)


def test_a_fake_pass_leaves_no_trace():
    def looks():
        own = layer.history, layer.count, layer.steps.item(), Sociable.calls, cache.entries, heard
        shared = CALLS, TABLE, COUNTER, TOTAL, DEEP, cached_ones.cache_info().currsize
        return copy.deepcopy([own, shared, layer.mlp.seen, torch.get_rng_state().tolist()])

    layer, heard, cache = Sociable().to(DEVICE), [], types.SimpleNamespace(entries=[[]])
    layer.mlp.register_forward_hook(lambda *_: heard.append(1))
    x = randn()
    before = looks()
    with nn.modules.module.register_module_forward_hook(lambda *_: heard.append(2)):
        assert measure(layer, x, cache=cache).saved > 256 * KIB
    assert looks() == before


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0

    def next(self):
        self.count += 1
        return self.count


# Each makes some state, and takes the next number from it.
OPAQUE = {
    "random": (lambda: random.seed(0), lambda _: random.random()),
    "numpy's": (lambda: numpy.random.seed(0), lambda _: numpy.random.rand()),
    "its own generator": (lambda: random.Random(0), lambda state: state.random()),
    "numpy's generator": (lambda: numpy.random.default_rng(0), lambda state: state.uniform()),
    "an iterator": (itertools.count, lambda state: next(state)),
    "an array": (lambda: numpy.zeros(1), lambda state: numpy.add(state, 1, out=state)[0]),
    "slots": (Slotted, lambda state: state.next()),
    "a queue": (queue.Queue, lambda state: state.put(1) or state.qsize()),
}


@pytest.mark.parametrize("kind", OPAQUE)
def test_state_that_cannot_be_put_back_is_never_touched(kind):
    make, draw = OPAQUE[kind]
    expected = draw(make())
    layer = type("Layer", (Block,), {"forward": lambda self, x: x * draw(self.state)})().to(DEVICE)
    layer.state = make()
    assert measure(layer) is None and draw(layer.state) == expected


def test_what_another_thread_writes_meanwhile_is_kept():
    def write_when_asked():
        asked.get()
        shared.append(1)
        answered.put(None)

    # The layer reaches these only through torch, as it would any code of torch's that waits.
    asked, answered, shared = queue.SimpleQueue(), queue.SimpleQueue(), []
    ask, wait = nn.Identity(), nn.Identity()
    ask.forward, wait.forward = asked.put, functools.partial(answered.get, True)
    forward = lambda self, x: (len(shared), self.pause(True), self.mlp(x))[2]  # noqa: E731
    layer = type("Layer", (Block,), {"forward": forward})().to(DEVICE)
    layer.pause = nn.Sequential(ask, wait)
    threading.Thread(target=write_when_asked, daemon=True).start()
    assert measure(layer) is not None and shared == [1]


def counting():
    count = 0

    def body(x):
        nonlocal count
        count += 1
        return x * count

    return body


@pytest.mark.parametrize("kind", ["values", "address", "nonlocal", "a real tensor", "a module"])
def test_a_layer_that_it_cannot_run_safely_gets_the_fallback(kind, caplog):
    real, other, heard = randn(WIDTH), nn.Identity(), []
    other.register_forward_hook(lambda *_: heard.append(1))
    body = {
        "values": lambda x: x * x.sum().item(),
        "address": lambda x: x * x.data_ptr(),
        "nonlocal": counting(),
        "a real tensor": lambda x: x * real.add_(1),
        "a module": lambda x: other(x),
    }[kind]
    layer = type("Layer", (Block,), {"forward": lambda self, x: body(self.mlp(x))})().to(DEVICE)
    with caplog.at_level(logging.INFO, "transformer_engine"):
        assert measure(layer) is None
    assert "Layer cannot run on fake tensors" in caplog.text and not heard and real._version == 0
    assert kind != "nonlocal" or body(1) == 1


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:memory_budget")
def test_a_stock_models_cache_gets_no_fake_tensor(caplog):
    model, ids = causal_model("Llama", words=64), torch.randint(64, (1, 512), device=DEVICE)
    expected = model(ids, use_cache=True).past_key_values.layers[0].keys
    te.enable_offload(model, memory_budget=start_measuring() + 8 * MIB)
    with caplog.at_level(logging.INFO, "transformer_engine"):
        assert_same(model(ids, use_cache=True).past_key_values.layers[0].keys, expected)
    assert "from a pass over fake tensors" in caplog.text


@pytest.mark.filterwarnings("ignore:memory_budget")
def test_each_new_plan_is_logged_once_with_its_terms(caplog):
    model = stack()
    caplog.set_level(logging.INFO, "transformer_engine")
    with te.enable_offload(model, memory_budget=MIB):
        for _ in range(5):
            loss_of(model(randn())).backward()
    plans = [message for message in caplog.messages if message.startswith("Step plan")]
    assert 1 <= len(plans) <= 2 and any(m.startswith("New plan") for m in caplog.messages)
    terms = "available .* = usable .*by memory_budget.*weights.*gradients.*optimizer_state.*other"
    assert re.search(
        f"(?s)run in tiles.*{terms}.*layer_peak.*but only.*so the layers run", plans[0]
    )


@pytest.mark.anywhere
def test_more_memory_never_makes_the_planner_do_more():
    sizes = OffloadableBytes([0] * 8, [10 * MIB] * 8, [10 * MIB] * 8, 160 * MIB, 80 * MIB)
    profile = StepProfile(sizes, MIB, 60 * MIB, 300 * MIB, 20 * MIB, 2 * MIB)
    plans = [
        plan_step(
            MemoryEstimate(mib * MIB, 80 * MIB, 80 * MIB, 160 * MIB, 0),
            profile,
            StepLimits(True, True, 1024 * MIB),
        )
        for mib in range(10, 900, 10)
    ]
    efforts = [(plan.tiles_layers, plan.lacking, not plan.keeps_everything) for plan in plans]
    assert efforts == sorted(efforts, reverse=True)
    assert efforts[0][0] and efforts[-1] == (False, 0, False)
