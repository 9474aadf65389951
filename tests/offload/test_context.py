"""``get_cpu_offload_context``: its call forms, and that it frees memory and changes no bit."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn

import transformer_engine as root
import transformer_engine.pytorch as te
from tests.support import (
    DEVICE,
    KIB,
    WIDTH,
    Block,
    Lambda,
    Offloaded,
    check_offloading,
    check_program,
    give_main_grads,
    gpt_layer,
    live_bytes,
    loss_of,
    randn,
    stack,
)
from transformer_engine.pytorch import cpu_offload

FUSED = {"fuse_wgrad_accumulation": True}
MODULES = {
    "Linear": lambda: te.Linear(WIDTH, WIDTH, **FUSED),
    "LayerNormLinear": lambda: te.LayerNormLinear(WIDTH, WIDTH, **FUSED),
    "RMSNormLinear": lambda: te.LayerNormLinear(WIDTH, WIDTH, normalization="RMSNorm"),
    "LayerNormMLP": lambda: te.LayerNormMLP(WIDTH, 128, **FUSED),
    "RMSNormMLP": lambda: te.LayerNormMLP(WIDTH, 128, normalization="RMSNorm", activation="swiglu"),
    "LayerNorm": lambda: te.LayerNorm(WIDTH),
    "RMSNorm": lambda: te.RMSNorm(WIDTH),
    "DotProductAttention": lambda: Lambda(
        lambda x: te.DotProductAttention(4, 16)(*[x.unflatten(-1, (4, 16))] * 3) + x
    ),
    "MultiheadAttention": lambda: te.MultiheadAttention(WIDTH, 4, num_gqa_groups=2),
    "TransformerLayer": lambda: gpt_layer(hidden_dropout=0.1, fuse_qkv_params=True, **FUSED),
    "plain": lambda: Block(dropout=0.1),
    "nn.TransformerEncoderLayer": lambda: nn.TransformerEncoderLayer(WIDTH, 4, 128),
}


def offloaded_layers(report):
    return sorted({row["layer"] for row in report["tensors"] if row["action"] == "offload"})


@pytest.mark.long
@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("options", [{"num_layers": 3}, {"activation_budget": "40%"}], ids=str)
def test_every_module(name, options):
    x = randn(32, 32, WIDTH, grad=True)
    check_offloading(stack(MODULES[name], 5), x, prepare=give_main_grads, **options)


@pytest.mark.parametrize("options", [{"num_layers": 2}, {"activation_budget": "40%"}], ids=str)
def test_under_autocast(options):
    def around(runner, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return runner(x)

    check_offloading(stack(gpt_layer, 3), randn(32, 32, WIDTH), around=around, **options)


def test_sanity_the_original_call_around_one_gpt_layer():
    context, sync = root.pytorch.get_cpu_offload_context(enabled=True)
    layer, x = gpt_layer(), randn(32, 32, WIDTH, grad=True)
    before = live_bytes()
    with context:
        y = layer(x)
        y = sync(y)
    assert live_bytes() - before < 3 * x.nbytes
    y.sum().backward()
    assert offloaded_layers(context.report().to_dict()) == [0] and x.grad.isfinite().all()


def test_the_storages_that_our_modules_save_die(monkeypatch):
    storages, declare = [], cpu_offload.LayerRecorder.declare

    def spy(recorder, name, tensor, role):
        if role.value != "weight" and tensor.nbytes >= 128 * KIB and recorder.layer.index == 1:
            storages.append(weakref.ref(tensor.untyped_storage()))
        declare(recorder, name, tensor, role)

    monkeypatch.setattr(cpu_offload.LayerRecorder, "declare", spy)
    y = Offloaded(stack(gpt_layer), num_layers=3)(randn(32, 32, WIDTH))
    assert len(storages) >= 8 and not any(ref() is not None for ref in storages)
    y.sum().backward()


@pytest.mark.filterwarnings("ignore:Offloading is on")
@pytest.mark.parametrize("depth", range(1, 9))
def test_exactly_the_promised_layers_are_offloaded(depth):
    for count in range(depth + 1):
        runner = Offloaded([lambda x: (x + 1).sin()] * depth, num_layers=count)
        for _ in range(2):
            losses = [runner(randn(grad=True)).sum() for _ in range(2)]
            sum(losses).backward()
            assert offloaded_layers(runner.report()) == list(range(count))


def test_an_unknown_depth_and_one_context_around_all_layers():
    def program(runner):
        for _ in range(2):
            x = randn(grad=True)
            with runner.context:
                for layer in runner.layers:
                    x = runner.sync(layer(x))
            loss_of(x).backward()

    assert offloaded_layers(check_program(program, num_layers=3, model_layers=None)) == [0, 1, 2]


def test_sync_takes_any_structure():
    _, sync = te.get_cpu_offload_context(True, 1, 2)
    outputs = {"hidden": (randn(2), None), "count": 3}
    assert sync(outputs) is outputs


@pytest.mark.parametrize(
    ("args", "kwargs", "moved"),
    [
        ((True, 2, True), {}, {"activation", "weight"}),
        ((True, 2, True, False), {}, {"activation"}),
        ((True, 2, False), {"offload_weights": True}, {"weight"}),
        ((True, 2, 3, True, True), {}, {"activation", "weight"}),
        ((True, 2, 3, True, False, False), {}, {"activation"}),
        ((True, 2, 3, True, False, True), {"retain_pinned_cpu_buffers": True}, {"activation"}),
        ((), {"enabled": True, "num_layers": 2}, {"activation"}),
    ],
)
def test_every_call_form(args, kwargs, moved):
    runner = Offloaded(stack(lambda: nn.Linear(256, 256), 3))
    runner.context, runner.sync = te.get_cpu_offload_context(*args, **kwargs)
    runner(randn(256, 256, grad=True)).sum().backward()
    assert {row["role"] for row in runner.report()["tensors"] if row["freed"]} == moved


def test_disabled_it_checks_nothing_and_does_nothing():
    context, sync = te.get_cpu_offload_context(False, 9, 3, False, False, False)
    for _ in range(2):
        with context:
            assert not context.inside_context and not cpu_offload.is_cpu_offload_enabled()
    assert sync(5) == 5 and "Nothing to report" in str(context.report())
    *_, controller = te.get_cpu_offload_context(manual_synchronization=True)
    controller.start_offload_layer(0)
    controller.release_activation_forward_gpu_memory(0)
    controller.start_reload_layer(0)


def test_what_megatron_asks_of_the_context():
    context, _ = te.get_cpu_offload_context(True, 0, 3)
    with context, context:
        assert context.inside_context is True and cpu_offload.is_cpu_offload_enabled()
    assert not context.inside_context and not cpu_offload.is_cpu_offload_enabled()
    assert copy.deepcopy(context) is context
    with pickle.loads(pickle.dumps(context)) as stored:
        assert not stored.inside_context


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ((True, 4, 3), {}, ValueError, "Lower num_layers"),
        ((True, -1), {}, ValueError, "num_layers must be 0 or more"),
        ((True, 1.5), {}, TypeError, "whole number"),
        ((True, 0, 0), {}, ValueError, "model_layers must be at least 1"),
        ((True,), {"model_layers": True}, TypeError, "model_layers"),
        ((True, 2, 3, 0), {}, TypeError, "offload_activations must be True or False"),
        ((True, 2, True, True, False), {}, TypeError, "Put model_layers third"),
        ((True, 2, 3, False, False), {}, ValueError, "both False"),
        (("false",), {}, TypeError, "enabled"),
        ((True, 1), {"activation_budget": "1GiB"}, ValueError, "only one"),
        ((True,), {"activation_budget": 0.5, "max_slowdown": 0.1}, ValueError, "only one"),
        ((), {"max_slowdown": 0.03}, ValueError, "enabled=True"),
        ((True,), {"manual_synchronization": True}, ValueError, "needs model_layers"),
        ((True,), {"manual_synchronization": True, "max_slowdown": 0.1}, ValueError, "nothing for"),
        ((True,), {"offload_stream": 1}, TypeError, "torch.cuda.Stream"),
        ((True,), {"offload_dir": 3}, TypeError, "str or a Path"),
        ((True,), {"offload_dir": "/no/such/place"}, FileNotFoundError, "/no/such/place"),
        ((True,), {"host_budget": "150%"}, ValueError, "host_budget"),
    ],
)
def test_bad_arguments_raise_at_the_call(args, kwargs, error, message):
    with pytest.raises(error, match=message):
        te.get_cpu_offload_context(*args, **kwargs)


def test_manual_synchronization_with_interleaved_microbatches():
    model, expected = stack(count=2), None
    for enabled in (False, True):
        torch.manual_seed(1)
        context, _, controller = te.get_cpu_offload_context(
            enabled, 1, 6, manual_synchronization=True
        )
        losses, freed = [], 0
        for microbatch in range(3):
            x = randn()
            for layer in model:
                with context:
                    x = layer(x)
            losses.append(loss_of(x))
            before = live_bytes()
            for index in (2 * microbatch, 2 * microbatch + 1):
                controller.start_offload_layer(index)
                controller.release_activation_forward_gpu_memory(index)
            freed += before - live_bytes()
            if microbatch:
                controller.start_reload_layer(2 * microbatch - 1)  # and the other on demand
                losses.pop(0).backward()
        losses.pop().backward()
        grads = [p.grad for p in model.parameters()]
        model.zero_grad()
        expected = expected or grads
    assert all(map(torch.equal, grads, expected)) and freed > 6 * 1024 * KIB


def test_manual_calls_out_of_order_are_named():
    context, _, controller = te.get_cpu_offload_context(True, 1, 2, manual_synchronization=True)
    with context:
        randn(grad=True).sin()
    with pytest.raises(ValueError, match="Layer 1 has not finished"):
        controller.start_offload_layer(1)
    with pytest.raises(RuntimeError, match="start_offload_layer"):
        controller.release_activation_forward_gpu_memory(0)


@pytest.mark.parametrize("when", ["before", "after"])
def test_mark_not_offload_holds_for_views(when):
    def layer(x):
        marked, other = x + 1, x + 2
        if when == "before":
            cpu_offload.mark_not_offload(marked, None)
        y = marked.t().sin().t() + other.sin()
        cpu_offload.mark_not_offload(marked)
        cpu_offload.mark_activation_offload(other, None)
        return y

    report = check_offloading(stack(lambda: Lambda(layer), 2), randn(grad=True), num_layers=2)
    assert [row["action"] for row in report["tensors"]] == ["keep", "offload"] * 2


def test_marks_do_nothing_outside_a_context():
    cpu_offload.mark_not_offload(randn(), te.Float8Tensor.to_float8(randn(2)))
    cpu_offload.start_offload(randn(), None, offload_base_tensor=True)
    with pytest.raises(TypeError, match="list"):
        cpu_offload.mark_not_offload([randn()])


@pytest.mark.parametrize("is_held", [False, True])
def test_a_copy_starts_at_the_next_save_after_the_program_has_let_go(is_held):
    context, _ = te.get_cpu_offload_context(True, 1, 2)
    held = [randn(grad=True) + 1]
    with context:
        cpu_offload.start_offload(held[0])
        y = held[0].sin()[:8].clone()
        held = held * is_held
        y = y.sin()
        report = context.report().to_dict()
    assert (report["host_bytes"] + report["disk_bytes"] > 0) != is_held


def test_held_tensors_are_not_reported_as_freed():
    def program(runner):
        states = [randn(grad=True)]
        for layer in runner.layers:
            states.append(runner(states[-1], [layer]))
        loss_of(states[-1]).backward()

    report = check_program(program, num_layers=2)
    held = [row for row in report["tensors"] if row["note"] == "other code still holds it"]
    assert [row["layer"] for row in held] == [0, 1]
    assert {(row["action"], row["freed"]) for row in held} == {("keep", False)}
    assert report["freed_bytes"] == report["offloaded_bytes"]


@pytest.mark.parametrize(
    ("options", "rows", "layer", "reason"),
    [
        ({"num_layers": 0}, 1024, None, "num_layers is 0"),
        ({"num_layers": 2}, 8, None, "no saved tensor reaches 128"),
        ({"num_layers": 2, "model_layers": 9}, 1024, None, "only 3 layers ran"),
        (
            {"num_layers": 2, "offload_activations": False, "offload_weights": True},
            1024,
            None,
            "has to stay",
        ),
        ({"num_layers": 2}, 1024, "holds", "other code still holds"),
        ({"num_layers": 1}, 1024, "frozen first", "save nothing large"),
        ({"activation_budget": "1GiB"}, 1024, None, "everything fits"),
        ({"activation_budget": "1GiB"}, 1024, "single", "only one layer ran"),
    ],
)
def test_freeing_nothing_gets_one_warning_that_says_why(options, rows, layer, reason):
    held = []
    layers = {
        None: stack(count=3),
        "holds": [lambda x: held.append(x) or x.sin()] * 3,
        "frozen first": [lambda x: x + 1, Block().to(DEVICE)],
        "single": stack(count=1),
    }[layer]
    runner = Offloaded(layers, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(4):
            runner(randn(rows, WIDTH, grad=True)).sum().backward()
    assert len(caught) == 1 and reason in str(caught[0].message)
    gc.collect()
