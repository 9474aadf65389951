"""``enable_offload``: finding layers, and following a model's passes through its hooks."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import transformer_engine.pytorch as te
from tests.support import (
    DEVICE,
    KIB,
    WIDTH,
    Block,
    Hooked,
    assert_same,
    check_offloading,
    gradients,
    loss_of,
    randn,
    recomputed,
    stack,
)
from transformer_engine.pytorch.offload.frontend.discovery import find_layers

pytestmark = pytest.mark.filterwarnings("ignore:Offloading is on", "ignore:activation_budget")
TIGHT = {"via": Hooked, "activation_budget": "30%"}


class Model(nn.Module):
    def __init__(self, make=Block, call=lambda layer, x: layer(x), count=4):
        super().__init__()
        self.heads = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])
        self.embed = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(make() for _ in range(count))
        self.call = call
        self.to(DEVICE)

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = self.call(block, x)
        return x


@pytest.mark.anywhere
def test_layers_are_found():
    model, other = Model(), Model()
    assert find_layers(model) == list(model.blocks)
    assert find_layers(nn.ModuleList([model, other])) == [*model.blocks, *other.blocks]
    assert find_layers(nn.Sequential(nn.Embedding(9999, 8), *model.blocks, nn.ReLU())) == list(
        model.blocks
    )
    assert find_layers(nn.ModuleDict({"a": model.blocks, "b": other.blocks})) == [
        *model.blocks,
        *other.blocks,
    ]
    transformer = nn.Transformer(8, 2, 2, 2, 8, batch_first=True)
    assert find_layers(transformer) == [*transformer.encoder.layers, *transformer.decoder.layers]


@pytest.mark.parametrize("layers", [Block, "list", None])
def test_one_line_turns_it_on_and_off(layers):
    model = Model()
    keys, x = list(model.state_dict()), randn()
    expected = model(x)
    layers = model.blocks[1:] if layers == "list" else layers
    with te.enable_offload(model, layers=layers, activation_budget="30%") as handle:
        y = model(x)
        assert list(model.state_dict()) == keys and handle.report().to_dict()["freed_bytes"] > 0
        with pytest.raises(RuntimeError, match="already on"):
            te.enable_offload(model)
    handle.remove()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert_same(*(torch.autograd.grad(loss_of(out), model.embed.weight) for out in (y, expected)))


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: te.enable_offload([m]), TypeError, "ModuleList"),
        (lambda m: te.enable_offload(m.embed), ValueError, "no repeated layers"),
        (lambda m: te.enable_offload(m, layers="blocks"), TypeError, "list of modules"),
        (lambda m: te.enable_offload(m, layers=[Block()]), ValueError, "part of the model"),
        (
            lambda m: te.enable_offload(m, layers=[m.blocks[0], m.blocks[0].mlp]),
            ValueError,
            "contains",
        ),
        (lambda m: te.enable_offload(m, num_layers=5), ValueError, "4 layers"),
        (lambda m: te.enable_offload(m, device="cuda"), ValueError, "not a GPU"),
        (lambda m: te.enable_offload(m, device="auto"), ValueError, "names no device"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(Model())


def said_by(error):
    return "".join((str(error), *getattr(error, "__notes__", ())))


def test_a_model_on_the_meta_device_is_told_to_load():
    with pytest.raises(NotImplementedError) as caught:
        te.enable_offload(Model().to("meta"), device="cpu")
    assert "no device_map" in said_by(caught.value)


@pytest.mark.parametrize(
    ("options", "advice"), [({"num_layers": 1}, "Give memory_budget"), ({}, "the head")]
)
def test_running_out_of_memory_while_the_model_moves(options, advice, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("transformer_engine.pytorch._torch.module_calls.convert_tensors", fail)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        te.enable_offload(Model(), device="cpu", **options)
    assert advice in said_by(caught.value)


def test_a_copy_of_the_model_is_an_ordinary_model():
    model = stack()
    handle = te.enable_offload(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        loss_of(twin(randn())).backward()
        assert handle.report().to_dict()["tensors"] == []
        te.enable_offload(twin)


def test_a_deep_copy_and_a_released_model_compile_whole():
    torch._dynamo.reset()
    model, x = stack(count=2), randn(4, WIDTH)
    expected = model(x)
    with te.enable_offload(model):
        twin = torch.compile(copy.deepcopy(model), backend="eager", fullgraph=True)
        model[0].compile(backend="eager", fullgraph=True)
    assert_same([twin(x), model(x)], [expected] * 2)


def test_a_deep_copy_is_freed_without_the_collector():
    model = stack()
    te.enable_offload(model)
    gc.disable()
    try:
        twin = weakref.ref(copy.deepcopy(model))
        assert twin() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("make", [copy.copy, nn.Module._replicate_for_data_parallel])
def test_a_shallow_copy_runs_with_its_own_weights(make, compiled):
    model, x = stack(lambda: nn.Linear(WIDTH, WIDTH)), randn()
    te.enable_offload(model)
    twin = make(model[1])
    twin._parameters = {"weight": nn.Parameter(randn(WIDTH, WIDTH)), "bias": None}
    if compiled:
        twin.compile(backend="eager")
    assert_same(twin(x), nn.functional.linear(x, twin.weight))


@pytest.mark.usefixtures("slow_link")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("steps", [1, 3])
def test_dropout_is_recomputed_with_the_same_random_numbers(autocast, steps):
    def around(runner, x):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            y = runner(x)
        runner.layers.eval()  # as a validation pass between forward and backward would
        runner.layers.embed.weight.register_hook(lambda grad: runner.layers.train() and None)
        return y

    report = check_offloading(
        Model(lambda: Block(dropout=0.3)), randn(), steps=steps, around=around, **TIGHT
    )
    assert any(name.startswith("mlp.2: ") for name in recomputed(report))


def test_layers_whose_output_is_saved_by_both_neighbours():
    model = stack(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()), 8)
    report = check_offloading(model, randn(), steps=4, via=Hooked, activation_budget="50%")
    assert (
        report["saved_bytes"] == 9 * 256 * KIB
        and report["peak_resident_bytes"] <= report["saved_bytes"] / 2
    )


@pytest.mark.parametrize("reentrant", [True, False])
def test_beside_gradient_checkpointing_the_inputs_move(reentrant):
    model = Model(call=lambda layer, x: checkpoint(layer, x, use_reentrant=reentrant), count=6)
    report = check_offloading(model, randn(), **TIGHT)
    assert report["saved_bytes"] == 5 * 256 * KIB


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [0, 2], [1, 1, 2, 3, 3]])
@pytest.mark.parametrize("through_the_model", [True, False])
def test_layers_may_be_skipped_repeated_or_called_directly(order, through_the_model):
    class Reordered(Model):
        def forward(self, x):
            for index in order:
                x = self.blocks[index](x)
            return x

    around = None if through_the_model else lambda runner, x: runner.layers.forward(x)
    check_offloading(Reordered(), randn(), around=around, **TIGHT)


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_error_in_a_child_leaves_the_next_step_whole(error):
    def fail(*_):
        raise error

    model, x = Model(), randn()
    loss_of(model(x)).backward()
    expected, handle = gradients(model), te.enable_offload(model, activation_budget="30%")
    hook = model.blocks[2].mlp[1].register_forward_hook(fail)
    with pytest.raises(error):
        model(x)
    hook.remove()
    model.zero_grad()
    loss_of(model(x)).backward()
    assert_same(gradients(model), expected)
    assert "mlp.1: gelu" in recomputed(handle.report().to_dict())
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None


@pytest.mark.parametrize("what", ["model", "layers", "wrapped layers"])
def test_compiled_models(what):
    def prepare(model):
        torch._dynamo.reset()  # compiled code is not guarded against hooks that come later
        for index, block in enumerate(model.blocks if what != "model" else ()):
            if what == "layers":
                block.compile(backend="aot_eager")
            else:
                model.blocks[index] = torch.compile(block, backend="aot_eager")

    around = (
        (lambda runner, x: torch.compile(runner.layers, backend="eager")(x))
        if what == "model"
        else None
    )
    check_offloading(Model(), randn(), prepare=prepare, around=around, **TIGHT)
