"""Weights that leave between forward and backward, and frozen ones that are streamed in."""

import copy
import dataclasses
import functools
import gc
import io

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import transformer_engine.pytorch as te
from tests.support import (
    DEVICE,
    KIB,
    MIB,
    Block,
    Hooked,
    Lambda,
    Offloaded,
    assert_same,
    check_offloading,
    check_program,
    give_main_grads,
    gradients,
    live_bytes,
    loss_of,
    randn,
    simcuda,
    stack,
)

pytestmark = pytest.mark.filterwarnings("ignore:Offloading is on")
WIDE = 384  # a weight of 576 KiB, and still 144 KiB in FP8
WEIGHT = WIDE * WIDE * 4
ALONE = {"num_layers": 3, "offload_activations": False, "offload_weights": True}
ADAMS = {"plain": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}


def linears(count=4):
    return stack(lambda: nn.Linear(WIDE, WIDE), count)


def inputs(rows=16):
    return randn(rows, WIDE, grad=True)


def weight_bytes(report, key="freed"):
    return sum(row["bytes"] for row in report["tensors"] if row["role"] == "weight" and row[key])


@pytest.mark.long
@pytest.mark.parametrize("adam", ADAMS)
@pytest.mark.parametrize(
    "kind", ["plain", "RMSNorm", "main_grad", "FP8", "FP8 cache", "FP8 weights"]
)
def test_five_steps_of_three_microbatches(adam, kind):
    with te.fp8_model_init(kind == "FP8 weights"):
        options = {"normalization": "RMSNorm", "fuse_wgrad_accumulation": kind == "main_grad"}
        model = stack(
            lambda: (
                Block(WIDE, WIDE) if kind == "plain" else te.LayerNormLinear(WIDE, WIDE, **options)
            ),
            3,
        )

    def program(runner):
        layers = runner.layers
        optimizer = torch.optim.AdamW(layers.parameters(), lr=0.01, **ADAMS[adam])
        flat = give_main_grads(layers)
        for _ in range(5):
            for index in range(3):
                flag = (
                    {"is_first_microbatch": index == 0}
                    if kind in ("main_grad", "FP8 cache")
                    else {}
                )
                with te.fp8_autocast("FP8" in kind):
                    loss = loss_of(runner(inputs(), [functools.partial(f, **flag) for f in layers]))
                loss.backward()
            for weight in layers.parameters() if kind == "main_grad" else ():
                if weight.dim() == 2:
                    assert weight.grad_added_to_main_grad and weight.main_grad._base is flat
                    weight.grad = weight.main_grad.clone()
            optimizer.step()
            optimizer.zero_grad()
            yield [p.detach() * 1 for p in layers.parameters()]

    report = check_program(lambda runner: list(program(runner)), model, **ALONE)
    per_layer = {"plain": 2, "FP8 cache": 1.25, "FP8 weights": 0.25}.get(kind, 1)
    assert weight_bytes(report) == 3 * per_layer * WEIGHT


@pytest.mark.parametrize("via", [Offloaded, Hooked])
@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_weights_and_their_autocast_copies_leave(via, own, frozen):
    held = []

    def around(runner, x):
        before = live_bytes()
        with torch.autocast(DEVICE, torch.bfloat16):
            y = runner(x)
            held.append(live_bytes() - before)  # autocast's cache is still open
        return y

    model = stack(lambda: (te.Linear if own else nn.Linear)(WIDE, WIDE)).requires_grad_(not frozen)
    check_offloading(model, inputs(), via=via, around=around, **ALONE)
    assert held[0] - held[1] > 3 * WEIGHT * 1.4


def test_a_tied_weight_under_autocast():
    def around(runner, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return runner(x)

    model = linears(5)
    model[4].weight = model[0].weight
    check_offloading(model, inputs(), around=around, **ALONE | {"num_layers": 4})


@pytest.mark.parametrize("via", [Offloaded, Hooked])
def test_one_plan_covers_weights_and_activations(via):
    model = stack(lambda: te.LayerNormMLP(WIDE, WIDE), 5)
    report = check_offloading(
        model, inputs(256), via=via, activation_budget="30%", offload_weights=True
    )
    assert 0 < weight_bytes(report) < report["freed_bytes"]
    assert report["peak_resident_bytes"] <= 0.3 * report["saved_bytes"]


def test_weights_alone_within_a_budget():
    options = ALONE | {"num_layers": None, "activation_budget": "1.5MiB"}
    assert weight_bytes(check_offloading(linears(), inputs(), steps=3, **options)) == 2 * WEIGHT


def test_room_is_made_for_weights_that_an_earlier_pass_left_away():
    budget = 4 * MIB
    runner = Hooked(linears(6), activation_budget=budget, offload_weights=True)
    for _ in range(3):
        losses = [loss_of(runner(inputs(rows))) for rows in (256, 8, 256)]
        assert runner.report()["peak_resident_bytes"] <= budget
        sum(losses).backward()


def stored_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False).state_dict()


def as_anothers_data(model):
    other = torch.empty(0, device=DEVICE)
    other.data = model[0].weight
    return other


@pytest.mark.parametrize("ending", ["kept", "dropped", "error"])
@pytest.mark.parametrize(
    "read",
    [
        lambda model: model.state_dict(),
        lambda model: copy.deepcopy(model).state_dict(),
        lambda model: model.to(torch.float64).state_dict(),
        lambda model: [ord(letter) for letter in repr(model[0].weight)],
        lambda model: torch.stack([layer.weight for layer in model]).sum(),
        lambda model: [layer.weight.data for layer in model],
        lambda model: model(torch.ones(WIDE, device=DEVICE)),
        stored_and_loaded,
        as_anothers_data,
    ],
    ids=["state_dict", "deepcopy", "to", "repr", "sum", "data", "forward", "torch.save", "lent"],
)
def test_user_code_always_sees_true_values(read, ending):
    def program(runner):
        layers = [*runner.layers[:3], Lambda(lambda x: 1 / (ending != "error") * x)]
        try:
            y = runner(inputs(), layers)
        except ZeroDivisionError:
            y = None
        runner.report()  # notes what is away, before reading brings it back
        if ending == "dropped":
            del y
        values = read(runner.layers)
        assert {type(p) for p in copy.deepcopy(runner.layers).parameters()} == {nn.Parameter}
        return values

    check_program(program, linears(), **ALONE)


@pytest.mark.parametrize("write", ["load_state_dict", "data", "rebind"])
@pytest.mark.parametrize("after_backward", [True, False])
def test_new_values_are_used(write, after_backward):
    def program(runner):
        for _ in range(3):
            y = runner(inputs())
            runner.report()  # notes what is away, before writing brings it back
            if after_backward:
                loss_of(y).backward()
            if write == "load_state_dict":
                runner.layers.load_state_dict(linears().state_dict())
            for layer in runner.layers:
                if write == "data":
                    layer.weight.data.mul_(2)
                elif write == "rebind":
                    layer.weight.data = randn(WIDE, WIDE) / 20
            y = y.detach()  # dropping the graph ends the pass
            yield y

    check_program(
        lambda runner: list(program(runner)),
        linears(),
        **ALONE | {"num_layers": 2, "model_layers": 5},
    )


def test_zero_grad_between_the_passes_fetches_nothing():
    model = linears()
    optimizer, before = torch.optim.AdamW(model.parameters()), live_bytes()
    loss = loss_of(Offloaded(model, **ALONE)(inputs()))
    optimizer.zero_grad()
    assert model[0].weight.shape == (WIDE, WIDE) and live_bytes() < before - 2.5 * WEIGHT
    loss.backward()
    assert {type(p) for p in model.parameters()} == {nn.Parameter}


def test_tied_weights_move_once():
    model = linears(5)
    model[2].weight = model[0].weight
    report = check_offloading(model, inputs(), **ALONE | {"num_layers": 4})
    assert report["host_bytes"] + report["disk_bytes"] <= 3 * WEIGHT + 256 * KIB
    assert "a later layer uses it too" in {row["note"] for row in report["tensors"]}


@pytest.mark.parametrize(
    "owner",
    [
        "flat buffer",
        "held alias",
        "marked",
        pytest.param("numpy", marks=pytest.mark.cpu),
        pytest.param("loaded file", marks=pytest.mark.cpu),
    ],
)
def test_weights_that_another_system_owns_are_left_alone(owner):
    held = []

    def prepare(model):
        weight = model[1].weight
        if owner == "flat buffer":
            held.append(torch.cat([weight.data.flatten(), randn(8)]))
            weight.data = held[-1][:-8].view(WIDE, WIDE)
        elif owner == "held alias":
            held.append(weight.detach())
        elif owner == "marked":
            model[1].register_forward_pre_hook(lambda layer, _: te.mark_not_offload(layer.weight))
        elif owner == "numpy":
            weight.data = torch.from_numpy(weight.detach().numpy().copy())
        else:
            weight.data = stored_and_loaded(model[1])["weight"]
        held.append((weight, weight.data_ptr()))

    report = check_offloading(linears(), inputs(), prepare=prepare, **ALONE)
    (row,) = (row for row in report["tensors"] if row["layer"] == 1 and row["role"] == "weight")
    assert row["action"] == "keep" and row["note"] and held[-1][0].data_ptr() == held[-1][1]


def test_a_graph_built_outside_the_context_reads_the_weight_and_never_the_placeholder():
    model, x = linears(), randn(WIDE, WIDE, grad=True)
    expected, outside = model[0].weight.detach().clone(), (x * model[0].weight).sum()
    runner = Offloaded(model, **ALONE)
    inside = runner(inputs())
    assert runner.report()["freed_bytes"] >= expected.nbytes
    outside.backward()
    inside.sum().backward()
    assert_same(x.grad, expected)


@pytest.mark.parametrize("via", [Offloaded, Hooked])
def test_with_weight_offloading_off_no_parameter_moves(via):
    model = linears()
    addresses, runner = [p.data_ptr() for p in model.parameters()], via(model, num_layers=3)
    y = runner(inputs(256))
    assert [p.data_ptr() for p in model.parameters()] == addresses
    assert runner.report()["offloaded_bytes"] == 2 * y.nbytes  # and not the model's input


def test_remove_brings_the_weights_back():
    runner = Hooked(linears(), **ALONE)
    runner(inputs())
    runner.handle.remove()
    assert {type(p) for p in runner.layers.parameters()} == {nn.Parameter}


@pytest.mark.cpu
def test_device_cpu_takes_over_weights_that_were_loaded_from_a_file():
    def prepare(model):
        model.load_state_dict(stored_and_loaded(model), assign=True)

    report = check_offloading(
        linears(), inputs(), via=Hooked, prepare=prepare, device="cpu", **ALONE
    )
    assert weight_bytes(report) == 3 * WEIGHT


class Adapted(nn.Module):
    """A frozen layer with a small trainable part."""

    def __init__(self, own, checkpointed):
        super().__init__()
        self.frozen = te.LayerNormMLP(WIDE, WIDE, device="cpu") if own else Block(WIDE, WIDE)
        self.frozen.requires_grad_(False)
        self.gain, self.checkpointed = nn.Parameter(torch.ones(WIDE)), checkpointed
        self.register_buffer("shift", torch.ones(WIDE))

    def forward(self, x):
        if self.checkpointed is None:
            return self.frozen(x * self.gain) + self.shift
        return checkpoint(self.frozen, x * self.gain, use_reentrant=self.checkpointed)


def frozen_model(count=6, own=False, checkpointed=None):
    layers = [Adapted(own, checkpointed) for _ in range(count)]
    return nn.Sequential(nn.Linear(WIDE, WIDE), *layers)


def stream(model, **options):
    return te.enable_offload(model, offload_weights=True, device="cuda", **options)


def fine_tune(model, steps=5):
    torch.manual_seed(1)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    for _ in range(steps):
        loss_of(model(inputs(128))).backward()
        yield gradients(model)
        optimizer.step()
        optimizer.zero_grad()
        with torch.inference_mode():
            yield model(randn(8, WIDE)).cpu()


@pytest.mark.cuda
class TestStreaming:
    @pytest.mark.parametrize("own", [False, True])
    @pytest.mark.parametrize("checkpointed", [None, False, True])
    @pytest.mark.parametrize("options", [{"activation_budget": "40%"}, {"num_layers": 2}], ids=str)
    def test_it_equals_the_ordinary_run(self, own, checkpointed, options):
        model = frozen_model(3, own, checkpointed)
        expected = list(fine_tune(copy.deepcopy(model).cuda()))
        stream(model, **options)
        assert_same(list(fine_tune(model)), expected)

    def test_weights_live_in_pinned_memory_and_then_settle_on_the_device(self):
        gc.collect()
        model, before = frozen_model(), live_bytes()
        weight, handle = model[1].frozen.mlp[0].weight, stream(model)
        assert all(p.is_cuda for p in model.parameters()) and live_bytes() < before + 2 * WEIGHT
        list(fine_tune(model, 1))
        assert handle.report().to_dict()["pinned_bytes"] >= 12 * WEIGHT
        assert handle.report().to_dict()["streamed_weight_bytes"] == 12 * WEIGHT
        assert "weights   6.8 MiB offloaded" in str(handle.report())
        list(fine_tune(model))
        assert type(weight) is nn.Parameter and live_bytes() > before + 12 * WEIGHT
        assert handle.report().to_dict()["streamed_weight_bytes"] == 0

    @pytest.mark.simulated
    def test_a_model_larger_than_the_device_trains(self):
        model = frozen_model(24)
        expected = list(fine_tune(copy.deepcopy(model).cuda()))
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        room = torch.cuda.memory_reserved() + 22 * MIB  # the weights alone are 27
        simcuda.configure(dataclasses.replace(simcuda.PROFILES["h100"], memory_bytes=room))
        handle = stream(model, activation_budget="3MiB")
        for result, wanted in zip(fine_tune(model), expected):
            assert_same(result, wanted)
        assert 0 < handle.report().to_dict()["streamed_weight_bytes"] < 48 * WEIGHT
        handle.remove()
        assert {p.device.type for p in model.parameters()} == {"cpu"}

    @pytest.mark.parametrize("source", ["file", "over budget"])
    def test_weights_from_a_file_or_past_the_host_budget(self, source):
        model = frozen_model(2)
        expected = list(fine_tune(copy.deepcopy(model).cuda(), 1))
        if source == "file":
            model.load_state_dict(stored_and_loaded(model), assign=True)
        handle = stream(model, host_budget=None if source == "file" else "1MiB")
        assert_same(list(fine_tune(model, 1)), expected)
        report = handle.report().to_dict()
        assert (report["disk_bytes"] >= 3 * WEIGHT) == (source == "over budget")
        assert (report["pinned_bytes"] <= MIB) == (source == "over budget")

    def test_writes_thawing_errors_and_removal(self):
        def program(model, remove):
            weights = [layer.frozen.mlp[0].weight for layer in model[1:]]
            yield from fine_tune(model, 1)
            weights[0].data.mul_(2)
            weights[1].requires_grad_()

            def doubles(layer, args):
                with torch.no_grad():
                    weights[2].mul_(2)
                raise KeyError

            hook = model[3].frozen.register_forward_pre_hook(doubles)
            with pytest.raises(KeyError):
                model(inputs())
            hook.remove()
            yield from fine_tune(model, 1)
            remove()
            yield from fine_tune(model, 1)

        model = frozen_model(3)
        expected = list(program(copy.deepcopy(model).cuda(), lambda: None))
        assert_same(list(program(model, stream(model).remove)), expected)

    def test_the_hosts_copy_may_be_written_straight_after_a_pass(self):
        def program(model):
            for _ in range(2):
                y = model(inputs())
                model[-1].frozen.mlp[0].weight.data.mul_(2)
                yield y

        model = frozen_model(3)
        twin = copy.deepcopy(model).cuda()
        stream(model, num_layers=1)
        results = [list(program(each)) for each in (model, twin) if torch.manual_seed(1)]
        assert_same(*results)

    def test_a_layer_may_be_skipped_while_its_weights_are_on_their_way(self):
        model, x = frozen_model(3), inputs(WIDE)
        model[3].requires_grad_()
        twin = copy.deepcopy(model).cuda()
        stream(model, num_layers=0)
        assert_same(model[3](model[1](x)), twin[3](twin[1](x)))

    def test_without_offload_weights_the_model_is_just_moved(self):
        model = frozen_model(2)
        te.enable_offload(model, device="cuda")
        assert all(p.is_cuda for p in model.parameters())
