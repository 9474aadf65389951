"""The user's own optimizer and loop, while weights, gradients and state live off the device."""

import copy
import functools
import io
import os

import pytest
import torch
from torch import nn

import transformer_engine.pytorch as te
from tests.offload.state import (
    WEIGHT,
    WIDE,
    Deep,
    all_away,
    batch,
    check_state,
    everything,
    on_host,
    train,
)
from tests.offload.stock import start_measuring
from tests.support import DEVICE, MIB, Interrupter, assert_same, run_python, simcuda, write_script

optim = torch.optim


def matrices(model):
    return [each for each in model.parameters() if each.dim() == 2]


class Lion(optim.Optimizer):
    """A user's own, which counts steps in its group and writes through ``.data``."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01, "steps": 0})

    def step(self):
        for group in self.param_groups:
            group["steps"] += 1
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state["mean"] = torch.zeros_like(parameter)
                update = state["mean"].lerp(parameter.grad, 0.1).sign()
                parameter.data.add_(update, alpha=-group["lr"] / group["steps"])
                state["mean"] = 0.9 * state["mean"] + 0.1 * parameter.grad


class Normalised(optim.SGD):
    """It has a statistic of all the gradients, so slices would each get another."""

    @torch.no_grad()
    def step(self):
        gradients = [each.grad for each in self.param_groups[0]["params"]]
        self.param_groups[0]["lr"] = 0.1 / sum(each.abs().max() for each in gradients).item()
        super().step()


class LooksAround(optim.Optimizer):
    """As sharpness-aware ones do, it puts a weight in its state, and later back as ``.data``."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        for each in parameters:
            self.state[each]["old"] = each.data.clone()
            each.add_(each.grad)
        for each in parameters:
            move = each.mean() * each.grad
            each.data = self.state[each]["old"]
            each.sub_(move)


OPTIMIZERS = {
    "AdamW": lambda m: optim.AdamW(m.parameters(), foreach=False),
    "AdamW, default": lambda m: optim.AdamW(m.parameters(), amsgrad=True),
    "AdamW, foreach": lambda m: optim.AdamW(m.parameters(), foreach=True),
    "AdamW, fused": lambda m: optim.AdamW(m.parameters(), fused=True),
    "AdamW, groups": lambda m: optim.AdamW(
        [
            {"params": matrices(m)[::2], "lr": 0.01},
            {"params": matrices(m)[1::2], "betas": (0.5, 0.6), "foreach": True},
        ]
    ),
    "SGD": lambda m: optim.SGD(m.parameters(), lr=0.1, momentum=0.9, nesterov=True),
    "SGD, foreach": lambda m: optim.SGD(
        m.parameters(), lr=0.1, momentum=0.9, nesterov=True, foreach=True
    ),
    "SGD, fused": lambda m: optim.SGD(m.parameters(), lr=0.1, momentum=0.9, fused=True),
    "Muon": lambda m: optim.Muon(matrices(m)),
    **{
        name: lambda m, name=name: getattr(optim, name)(m.parameters())
        for name in ("Adafactor", "Adagrad", "Adadelta", "Adamax", "ASGD", "NAdam", "RAdam")
    },
    "RMSprop": lambda m: optim.RMSprop(m.parameters(), momentum=0.5, centered=True),
    "Rprop": lambda m: optim.Rprop(m.parameters()),
    "transformers' Adafactor": lambda m: pytest.importorskip("transformers").Adafactor(
        m.parameters(), beta1=0.9
    ),
    "FusedSGD": lambda m: te.optimizers.FusedSGD(m.parameters(), lr=0.1, momentum=0.9),
    "the user's own": lambda m: Lion(m.parameters()),
    "a global statistic": lambda m: Normalised(m.parameters(), momentum=0.9),
}
WITHOUT_LARGE_STATE = {"Adafactor"}


@pytest.mark.long
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_three_steps_with_accumulation_and_clipping(name):
    memory = check_state(lambda model: train(model, OPTIMIZERS[name](model), 3))["memory"]
    assert memory["streamed_gradients_bytes"] == 11 * WEIGHT
    assert (memory["streamed_optimizer_bytes"] >= 10 * WEIGHT) == (name not in WITHOUT_LARGE_STATE)


def test_state_may_become_a_weights_data():
    def program(model):
        optimizer = LooksAround(model.parameters())
        figures = train(model, optimizer, 3)
        optimizer.state.clear()
        return figures, train(model, optim.SGD(model.parameters(), lr=0.1))

    check_state(program)


def test_two_optimizers_share_a_model():
    def program(model):
        rest = [each for each in model.parameters() if each.dim() < 2] + [model.embed.weight]
        both = optim.Muon(matrices(model)[1:]), optim.AdamW(rest)
        for _ in range(3):
            model(batch()).backward()
            for optimizer in both:
                optimizer.step()
                optimizer.zero_grad()
        return [everything(model, each) for each in both]

    check_state(program)


@pytest.mark.parametrize("kind", [optim.AdamW, functools.partial(optim.LBFGS, max_iter=2)])
def test_a_closure_runs_as_often_as_it_would(kind):
    def program(model):
        optimizer, calls = kind(model.parameters(), lr=0.01), []

        def closure():
            optimizer.zero_grad()
            calls.append(model(torch.arange(16, device=DEVICE)))
            calls[-1].backward()
            return calls[-1]

        returned = [optimizer.step(closure), optimizer.step(closure=closure)]
        return [returned, calls, everything(model)]

    check_state(program)


def test_the_optimizers_hooks_fire_once_and_in_order():
    def program(model):
        optimizer, seen = optim.AdamW(model.parameters()), []

        def before(optimizer, args, kwargs):
            model.weight().grad.neg_()
            seen.append(model.weight().sum())

        optimizer.register_step_pre_hook(before)
        optimizer.register_step_post_hook(lambda *_: seen.append(model.weight().sum()))
        return [train(model, optimizer), seen]

    check_state(program)


@pytest.mark.long
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("owner", ["model", "optimizer"])
@pytest.mark.filterwarnings("error", "ignore:Training writes")  # on the CPU, state is on the disk
def test_a_scheduler_and_both_forms_of_zero_grad(set_to_none, owner):
    def program(model):
        optimizer = optim.AdamW(model.parameters(), foreach=True)
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=10)
        for _ in range(3):
            model(batch()).backward()
            optimizer.step()
            scheduler.step()
            {"model": model, "optimizer": optimizer}[owner].zero_grad(set_to_none)
        return everything(model, optimizer)

    check_state(program)


@pytest.mark.long
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clips", [False, True])
def test_a_grad_scaler_skips_the_same_steps(fused, clips):
    def program(model):
        optimizer = optim.AdamW(model.parameters(), fused=fused)
        scaler, scales = torch.amp.GradScaler(DEVICE, init_scale=1024), []
        for step in range(4):
            optimizer.zero_grad()
            for _ in range(2):
                with torch.autocast(DEVICE, torch.bfloat16):
                    loss = model(batch())
                scaler.scale(loss).backward()
            if step in (0, 2):
                model.weight().grad[3, 3] = float("inf")
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [512, 512, 256, 256]
        return everything(model, optimizer)

    check_state(program)


CLIPS = {
    "plain": functools.partial(nn.utils.clip_grad_norm_, max_norm=0.1, foreach=False),
    "largest": functools.partial(nn.utils.clip_grad_norm_, max_norm=0.01, norm_type="inf"),
    "only to log": functools.partial(nn.utils.clip_grad_norm_, max_norm=float("inf")),
    "by value": lambda parameters: nn.utils.clip_grad_value_(parameters, 0.001) or 0,
    "usual": functools.partial(nn.utils.clip_grad_norm_, max_norm=0.1),
}


@pytest.mark.long
@pytest.mark.parametrize("first", CLIPS)
@pytest.mark.parametrize("between", ["nothing", "a write", "a backward", "six scalings"])
def test_clipping_twice_in_each_step(first, between):
    def program(model):
        optimizer, norms = optim.SGD(model.parameters(), lr=0.1), []
        for _ in range(3):
            optimizer.zero_grad()
            model(batch()).backward()
            norms.append(CLIPS[first](model.parameters()))
            if between == "a write":
                model.weight().grad.data[0] += 1
            elif between == "a backward":
                model(batch()).backward()
            factor = torch.ones((), device=DEVICE)
            for _ in range(6 * (between == "six scalings")):
                model.weight().grad.mul_(factor.add_(0.3))
            norms.append(CLIPS["usual"](model.parameters()))
            optimizer.step()
        return [norms, everything(model)]

    check_state(program)


@pytest.mark.simulated
def test_clipping_moves_no_gradient_and_a_step_moves_each_tensor_once():
    def moved(spans, engine):
        return sum(each.bytes for each in spans if each.engine == engine) // WEIGHT

    model = Deep()
    optimizer = optim.AdamW(model.parameters(), fused=True)
    with all_away(model):
        train(model, optimizer)
        model(batch()).backward()
        with simcuda.trace() as clipping:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        with simcuda.trace() as stepping:
            optimizer.step()
    assert moved(clipping, "to_device") == moved(clipping, "to_host") == 0
    assert (moved(stepping, "to_device"), moved(stepping, "to_host")) == (44, 33)


def test_an_optimizer_that_steps_inside_backward():
    def program(model):
        def step(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        optimizers = {each: optim.AdamW([each], fused=True) for each in model.parameters()}
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(step)
        for _ in range(3):
            model(batch()).backward()
        return everything(model)

    check_state(program, recompute=False)


@pytest.mark.long
@pytest.mark.parametrize("host_budget", [None, "1MiB"])
@pytest.mark.parametrize("name", ["AdamW, fused", "SGD", "the user's own"])
def test_saving_and_resuming(name, host_budget):
    def program(model):
        optimizer, file = OPTIMIZERS[name](model), io.BytesIO()
        train(model, optimizer)
        torch.save([model.state_dict(), optimizer.state_dict()], file)
        snapshot = copy.deepcopy(optimizer.state_dict())
        train(model, optimizer, 1)
        weights, state = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
        optimizer = OPTIMIZERS[name](model)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        return [train(model, optimizer), snapshot["state"]]

    assert (check_state(program, host_budget=host_budget)["disk_bytes"] > 0) == (
        DEVICE == "cpu" or host_budget is not None
    )


def test_a_checkpoint_loads_without_this_package(tmp_path):
    model = Deep()
    optimizer = optim.AdamW(model.parameters())
    with all_away(model):
        train(model, optimizer)
        gradients = [each.grad for each in model.parameters()]
        torch.save([model.state_dict(), optimizer.state_dict(), gradients], tmp_path / "all.pt")
        total = sum(each["exp_avg"].cpu().double().sum() for each in optimizer.state.values())
    script = (
        "import sys, torch; weights, state, _ = torch.load(sys.argv[1], map_location='cpu');"
        "assert 'transformer_engine' not in sys.modules;"
        "print(sum(each['exp_avg'].double().sum() for each in state['state'].values()).item())"
    )
    (tmp_path / "load.py").write_text(script)
    assert float(run_python(tmp_path / "load.py", tmp_path / "all.pt")) == total.item()


@pytest.mark.cuda
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["AdamW, foreach", "AdamW, fused", "Muon", "the user's own"])
def test_training_saving_and_loading_stay_within_a_budget_smaller_than_the_weights(name, tmp_path):
    model = Deep(depth=32)
    budget = start_measuring() + 48 * WEIGHT
    te.enable_offload(model, device=DEVICE, memory_budget=budget)
    optimizer = OPTIMIZERS[name](model.to(DEVICE))
    train(model, optimizer, rows=4)
    torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "all.pt")
    weights, state = torch.load(tmp_path / "all.pt", map_location="cpu")
    model.load_state_dict(weights)
    optimizer = OPTIMIZERS[name](model)
    optimizer.load_state_dict(state)
    train(model, optimizer, 1, rows=4)
    assert torch.cuda.max_memory_allocated() <= budget


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("room", "away"), [(400, ""), (230, "s"), (130, "sg"), (60, "sgw")], ids=str
)
def test_only_as_much_leaves_as_has_to_and_the_cheapest_first(room, away):
    model = Deep(depth=32)
    budget = start_measuring() + room * WEIGHT
    handle = te.enable_offload(model, device=DEVICE, memory_budget=budget)
    train(model, optim.AdamW(model.parameters()), 3, rows=4)
    report = handle.report().to_dict()
    streamed = {
        "s": report["memory"]["streamed_optimizer_bytes"],
        "g": report["memory"]["streamed_gradients_bytes"],
        "w": report["streamed_weight_bytes"],
    }
    assert "".join(kind for kind, nbytes in streamed.items() if nbytes) == away
    assert torch.cuda.max_memory_allocated() <= budget
    assert report["pinned_bytes"] - report["host_bytes"] <= 1.1 * sum(streamed.values())


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["AdamW, fused", "the user's own"])
def test_a_later_optimizer_with_more_state_stays_within_the_budget(name):
    model = Deep(depth=32)
    budget = start_measuring() + 170 * WEIGHT
    te.enable_offload(model, device=DEVICE, memory_budget=budget)
    train(model, optim.SGD(model.parameters()), rows=4)
    train(model, OPTIMIZERS[name](model), 3, rows=4)
    assert torch.cuda.max_memory_allocated() <= budget


@pytest.mark.cuda
@pytest.mark.parametrize("room", [42, 58, 60, 66, 72, 84])
def test_state_that_stays_leaves_room_for_a_step_that_is_not_in_slices(room):
    """The batch is so small that the step needs more than a layer does."""
    model = Deep(depth=12)
    budget = start_measuring() + room * WEIGHT
    te.enable_offload(model, device=DEVICE, memory_budget=budget)
    train(model, Lion(model.parameters()), 3, rows=2)
    assert torch.cuda.max_memory_allocated() <= budget


def stepped(model, before):
    return [not torch.equal(p.detach().cpu(), then) for p, then in zip(model.parameters(), before)]


@pytest.mark.long
def test_an_interrupt_anywhere_in_a_step_loses_nothing_and_says_how_far_it_got():
    def ready(model):
        torch.manual_seed(1)
        optimizer = optim.AdamW(model.parameters(), fused=True)
        train(model, optimizer, 1)
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        return optimizer

    original = Deep(depth=4)
    plain = copy.deepcopy(original).to(DEVICE)
    optimizer = ready(plain)
    before = on_host(everything(plain, optimizer))
    optimizer.step()
    after = on_host(everything(plain, optimizer))
    names, counts = [name for name, _ in plain.named_parameters()], set()
    for point in range(0, 10**6, 1 if os.environ.get("TE_EVERY_INTERRUPT") else 397):
        model, notes = copy.deepcopy(original), []
        with all_away(model):
            optimizer = ready(model)
            with Interrupter(point) as interrupter:
                try:
                    optimizer.step()
                except KeyboardInterrupt as error:
                    notes = getattr(error, "__notes__", [])
                    raise
            if interrupter.struck_in is None:
                break
            tensors, state = on_host(everything(model, optimizer))
        done = [not torch.equal(now[0], then[0]) for now, then in zip(tensors, before[0])]
        for index, is_done in enumerate(done):
            expected = after if is_done else before
            assert_same(tensors[index], expected[0][index])
            assert_same(state[index]["exp_avg"], expected[1][index]["exp_avg"])
        counts.add(sum(done))
        if 0 < sum(done) < len(done):
            left = notes[0].partition("Perhaps partly stepped")[2]
            assert done == sorted(done, reverse=True) and "Stepped: " in notes[0]
            assert names[sum(done)] in left or names[sum(done) - 1] in left
    assert len(counts) > 5


def test_a_large_last_weight_is_stepped_early_and_the_note_says_so(monkeypatch):
    def program(model):
        weights = [each for each in model.parameters() if each.dim() == 2]
        optimizers.append(optim.AdamW(weights))
        return train(model, optimizers[-1])

    optimizers, model = [], Deep()
    monkeypatch.setattr(
        "transformer_engine.pytorch.offload.params.optimizers._TOO_LARGE_TO_BE_LAST", 0
    )
    check_state(program)
    with all_away(model, host_budget=0), monkeypatch.context() as patch:
        program(model)
        patch.setattr(os, "preadv", lambda *_: 0)
        with pytest.raises(OSError) as caught:
            optimizers[-1].step()
    assert "The last, layers.4.mlp" in caught.value.__notes__[0]


def test_a_disk_that_fails_in_a_step_loses_nothing(monkeypatch):
    def program(model):
        optimizer = optim.AdamW(model.parameters())
        train(model, optimizer, 1)
        writes, write = iter(range(5)), os.pwrite

        def failing(*args):
            if next(writes, None) is None:
                raise OSError(28, "No space left on device")
            return write(*args)

        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", failing)
            optimizer.step()
        return [on_host(everything(model, optimizer)), train(model, optimizer)]

    with pytest.warns(UserWarning, match="No space left"):
        check_state(program, host_budget=0)


def test_a_read_that_fails_in_a_step_names_the_parameters_and_can_be_tried_again(monkeypatch):
    model = Deep()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    with all_away(model, host_budget=0):
        model(batch()).backward()
        before = on_host([(each, each.grad) for each in model.parameters()])
        sizes, read = [], os.preadv

        def failing(*args):
            if sum(sizes) > 8 * WEIGHT:
                raise OSError(5, "Input/output error")
            sizes.append(count := read(*args))
            return count

        with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output") as info:
            patch.setattr(os, "preadv", failing)
            optimizer.step()
        done = stepped(model, [weight for weight, _ in before])
        first_left = [name for name, _ in model.named_parameters()][sum(done)]
        assert f"from {first_left} to" in info.value.__notes__[0].partition("Not stepped")[2]
        for is_done, parameter in zip(done, model.parameters()):
            parameter.grad = None if is_done else parameter.grad
        optimizer.step()
        expected = [weight.add(gradient, alpha=-0.1) for weight, gradient in before]
        torch.testing.assert_close(on_host(list(model.parameters())), expected)
    assert 0 < sum(done) < len(done)


@pytest.mark.simulated
def test_a_forked_worker_copies_none_of_it(tmp_path):
    """The kernel copies pinned memory at a fork, unless it is shared."""
    script = f"""
        from tests.offload.state import Deep, all_away

        model = Deep()
        with all_away(model):
            address = model.state_dict()["layers.2.mlp.0.weight"].on_host().data_ptr()
            for line in open("/proc/self/maps"):
                start, end = (int(each, 16) for each in line.split()[0].split("-"))
                if start <= address and address + {WIDE * WIDE * 4} <= end:
                    print(line.split()[1])
    """
    assert run_python(write_script(tmp_path, script)).strip() == "rw-s"


def test_removing_it_leaves_ordinary_tensors_that_train_on():
    def program(model, remove):
        torch.manual_seed(1)
        optimizer = optim.AdamW(model.parameters())
        train(model, optimizer)
        remove()
        tensors = [(p, p.grad, *optimizer.state[p].values()) for p in model.parameters()]
        assert {type(t) for each in tensors for t in each} == {nn.Parameter, torch.Tensor}
        return [on_host(tensors), train(model, optimizer)]

    model = Deep()
    expected = program(copy.deepcopy(model).to(DEVICE), lambda: None)
    with all_away(model) as handle:
        assert_same(program(model, handle.remove), expected)


@pytest.mark.simulated
def test_removing_it_from_a_full_device_puts_all_on_the_host():
    model = Deep(depth=32)
    optimizer = optim.AdamW(model.parameters())
    with all_away(model):
        expected = train(model, optimizer)[1]
        torch.cuda.empty_cache()
        simcuda.native.put("memory_bytes", torch.cuda.memory_reserved() + 4 * MIB)
    assert_same(everything(model, optimizer), expected)
