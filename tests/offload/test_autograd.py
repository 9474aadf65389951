"""Second derivatives, a backward inside forward, transforms, and lazy modules."""

import copy
import gc
import re
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import transformer_engine.pytorch as te
from tests.support import (
    DEVICE,
    MIB,
    WIDTH,
    Block,
    Hooked,
    Lambda,
    Offloaded,
    assert_no_hooks,
    assert_same,
    check_offloading,
    check_program,
    gradients,
    live_bytes,
    loss_of,
    randn,
    stack,
)

pytestmark = pytest.mark.filterwarnings("ignore:Offloading is on", "ignore:activation_budget")
VIA = pytest.mark.parametrize("via", [Offloaded, Hooked])
EVERY_WAY = pytest.mark.parametrize(
    ("via", "goal"),
    [
        (Offloaded, {"num_layers": 2}),
        (Offloaded, {"activation_budget": "50%"}),
        (Hooked, {"activation_budget": 0}),
    ],
    ids=["count", "half", "least, with replays"],
)


def noisy(count=3):
    return stack(lambda: Block(dropout=0.1), count)


def penalized(runner, x, **options):
    y = runner(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True, **options)
    return loss_of(y) + loss_of(slope)


def gradient_penalty(runner):
    penalized(runner, randn(grad=True)).backward()


def penalty_alone(runner):
    x = randn(grad=True)
    (slope,) = torch.autograd.grad(runner(x).sum(), x, create_graph=True)
    loss_of(slope).backward(retain_graph=True)
    loss_of(slope).backward()


def two_penalties_at_once(runner):
    x, z = randn(grad=True), randn(grad=True)
    slopes = torch.autograd.grad(loss_of(runner(x)) * loss_of(runner(z)), [x, z], create_graph=True)
    sum(map(loss_of, slopes)).backward()


def hessian_vector_products(runner):
    weights = [p for p in runner.layers.parameters() if p.dim() == 2]
    slopes = torch.autograd.grad(loss_of(runner(randn())), weights, create_graph=True)
    vectors = [[torch.randn_like(weight) for weight in weights] for _ in range(2)]
    return [torch.autograd.grad(slopes, weights, each, retain_graph=True) for each in vectors]


def third_derivative(runner):
    x = randn(grad=True)
    value = runner(x)
    for _ in range(2):
        (value,) = torch.autograd.grad(loss_of(value), x, create_graph=True)
    loss_of(value).backward()


def batched_gradients(runner):
    x = randn(grad=True)
    return torch.autograd.grad(runner(x), x, randn(2, *x.shape), is_grads_batched=True)


def vmap_over_backward(runner):
    x = randn(grad=True)
    y = runner(x)
    return torch.vmap(lambda v: torch.autograd.grad(y, x, v, retain_graph=True))(randn(2, *x.shape))


def vmap_over_forward(runner):
    x = randn(2, 1024, WIDTH, grad=True)
    loss_of(torch.vmap(runner, randomness="different")(x)).backward()
    return x.grad


def dual_numbers(runner):
    with forward_ad.dual_level():
        y, tangent = forward_ad.unpack_dual(runner(forward_ad.make_dual(randn(), randn())))
    (loss_of(y) + loss_of(tangent)).backward()


def jvp(runner):
    y, tangent = torch.func.jvp(runner, (randn(),), (randn(),))
    (loss_of(y) + loss_of(tangent)).backward()


@pytest.mark.long
@EVERY_WAY
@pytest.mark.parametrize(
    "program",
    [
        gradient_penalty,
        penalty_alone,
        two_penalties_at_once,
        hessian_vector_products,
        third_derivative,
        batched_gradients,
        vmap_over_backward,
        vmap_over_forward,
        dual_numbers,
        jvp,
    ],
)
def test_gradients_are_the_same(program, goal, via):
    """An ordinary step comes in between, so that there are replays to be tempted by."""

    def steps(runner):
        # With a thread for backward, torch itself sums second derivatives in no fixed order.
        with torch.autograd.set_multithreading_enabled(False):
            first = program(runner)
            loss_of(runner(randn())).backward()
            return first, program(runner)

    check_program(steps, noisy(), via=via, **goal)
    assert_no_hooks()


@pytest.mark.long
def test_a_second_derivative_with_weights_away_and_under_autocast():
    def program(runner):
        for _ in range(3):
            with (
                torch.autocast(DEVICE, torch.bfloat16),
                torch.autograd.set_multithreading_enabled(False),
            ):
                penalized(runner, randn(512, 256, grad=True)).backward()

    model = stack(lambda: Block(256, 256))
    check_program(program, model, via=Hooked, activation_budget=0, offload_weights=True)


def held_at_each_layer(runner, x):
    """The allocator's growth, sampled as both derivatives go through each layer."""
    samples, before = [], live_bytes()

    def sample(*_):
        samples.append(live_bytes() - before)

    def on_gradient(grad):
        sample()
        if grad.requires_grad:
            grad.register_hook(sample)

    def watch(module, args, y):
        y.register_hook(on_gradient)

    hooks = [layer.register_forward_hook(watch) for layer in runner.layers]
    loss = penalized(runner, x)
    sample()
    loss.backward()
    for hook in hooks:
        hook.remove()
    return max(samples)


@pytest.mark.long
@VIA
def test_a_gradient_penalty_keeps_to_the_budget_and_is_reported(via):
    model, x, budget = noisy(12), randn(grad=True), 8 * MIB
    held_at_each_layer(Offloaded(model), x)  # libraries allocate on their first use
    whole = held_at_each_layer(Offloaded(model), x)
    runner = via(model, activation_budget=budget)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(4):
            gc.collect()
            held = held_at_each_layer(runner, x)
            report = runner.report()
            assert report["peak_resident_bytes"] <= budget
            # Gradients that wait for their layer's turn are working memory, and not saved tensors.
            assert held < budget + 0.5 * whole
    assert whole > 4 * budget and "within 8.0 MiB" in str(runner.reporter.report())
    layers = {row["layer"] for row in report["tensors"] if row["name"].startswith("backward.")}
    assert layers == set(range(12))


@VIA
def test_what_a_second_derivative_saves_is_counted_once(via):
    model, x = noisy(), randn(grad=True)
    runner = via(model, activation_budget="1GiB")
    for _ in range(3):
        gc.collect()
        before = live_bytes()
        loss = penalized(runner, x)
        held, report = live_bytes() - before, runner.report()
        loss.backward()
        model.zero_grad()
        x.grad = None
    assert report["saved_bytes"] == report["peak_resident_bytes"] == report["kept_bytes"]
    assert 0 < held - report["saved_bytes"] < 1 * MIB  # the losses save 512 KiB


def test_a_share_is_of_what_both_derivatives_save():
    runner = Hooked(noisy(12), activation_budget="30%")
    for _ in range(3):
        gradient_penalty(runner)
    report = runner.report()
    assert report["peak_resident_bytes"] <= report["budget_bytes"]
    assert report["budget_bytes"] == pytest.approx(0.3 * report["saved_bytes"], rel=0.01)


def test_a_share_covers_the_inner_steps_of_meta_learning():
    runner = Hooked(noisy(6), activation_budget="60%")
    for _ in range(3):
        x = start = randn(grad=True)
        for _ in range(2):
            x = x - torch.autograd.grad(loss_of(runner(x)), x, create_graph=True)[0]
        torch.autograd.grad(loss_of(runner(x)), start)
    report = runner.report()
    assert 3 * 0.6 * report["saved_bytes"] < report["budget_bytes"]
    assert report["peak_resident_bytes"] <= report["budget_bytes"] and not report["warnings"]


def test_a_budget_too_low_for_a_second_derivative_is_said_to_be():
    runner = Hooked(noisy(4), activation_budget="1MiB", recompute=False)
    with pytest.warns(UserWarning, match="second derivative needs") as caught:
        for _ in range(3):
            gradient_penalty(runner)
    text = str(runner.reporter.report())
    assert len(caught) == 1 and "over the budget" in text and "within" not in text
    runner = Hooked(noisy(4), activation_budget=re.search(r"'(\d+MiB)'", text)[1], recompute=False)
    for _ in range(3):
        gradient_penalty(runner)
    assert "within" in str(runner.reporter.report())


def test_an_unpacked_tensor_stays_whole_when_its_storage_leaves_later():
    kept = []

    class Keeps(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(torch.ones_like(x))
            return x + 1

        @staticmethod
        def backward(ctx, grad):
            kept.extend(ctx.saved_tensors)
            return grad

    runner = Offloaded([Keeps.apply] * 3, activation_budget=0)
    first = runner(randn(grad=True))
    first.sum().backward(retain_graph=True)
    runner(randn(grad=True))
    assert_same(kept, [torch.ones(1024, WIDTH, device=DEVICE)] * 3)


@VIA
def test_a_function_that_recomputes_in_its_backward_is_no_second_derivative(via):
    class Recomputes(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin().cos()

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                return torch.func.vjp(lambda x: x.sin().cos(), *ctx.saved_tensors)[1](grad)

    model = stack(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), Lambda(Recomputes.apply)))
    report = check_offloading(model, randn(), via=via, num_layers=2)
    assert not any(row["name"].startswith("backward") for row in report["tensors"])


def test_autograds_lazy_zeros_are_not_sent():
    def layer(x):
        with forward_ad.dual_level():
            y = forward_ad.make_dual(x, torch.ones_like(x)) * x.sin()
            return sum(forward_ad.unpack_dual(y))

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        check_offloading(stack(lambda: Lambda(layer)), randn(grad=True), num_layers=3)


@pytest.mark.cuda
def test_streamed_weights_are_back_after_a_backward_inside_their_layer():
    def run(model):
        torch.manual_seed(1)
        FIRST_INPUT[0] = randn(256, 256, grad=True)
        with torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(loss_of(model(FIRST_INPUT[0])), FIRST_INPUT[0])

    model = nn.Sequential(*(Adapts("through earlier layers", 256) for _ in range(3)))
    expected = run(copy.deepcopy(model.requires_grad_(False)).cuda())
    te.enable_offload(model, num_layers=1, offload_weights=True, device="cuda")
    assert_same(run(model), expected)


class Adapts(nn.Module):
    """Takes a step of gradient descent on its input, as test-time training does."""

    def __init__(self, how, width=WIDTH):
        super().__init__()
        self.how, self.inner = how, Block(width, dropout=0.1)

    def forward(self, x):
        z = x if self.how == "through earlier layers" else x.detach().requires_grad_()
        energy = self.inner(z).square().sum()
        if self.how == "backward":
            energy.backward()
            return self.inner(x - 0.1 * z.grad)
        target = FIRST_INPUT[0] if z is x else z
        (slope,) = torch.autograd.grad(energy, target, create_graph=self.how != "grad")
        return self.inner(x - 1e-3 * slope)


FIRST_INPUT = [None]


@pytest.mark.long
@EVERY_WAY
@pytest.mark.parametrize("how", ["grad", "create_graph", "backward", "through earlier layers"])
def test_a_layer_may_run_a_backward_of_its_own(how, goal, via):
    def program(runner):
        for _ in range(2):
            FIRST_INPUT[0] = randn(grad=True)
            with torch.autograd.set_multithreading_enabled(False):
                loss_of(runner(FIRST_INPUT[0])).backward()

    model = stack(lambda: nn.Sequential(nn.LayerNorm(WIDTH), Adapts(how)), 3)
    report = check_program(program, model, via=via, **goal)
    assert {row["layer"] for row in report["tensors"]} == {0, 1, 2}, "the pass was cut short"


def test_a_model_that_differentiates_its_own_output():
    class Forces(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = noisy(6)

        def forward(self, x):
            return torch.autograd.grad(self.layers(x).sum(), x, create_graph=True)[0]

    with torch.autograd.set_multithreading_enabled(False):
        report = check_offloading(Forces(), randn(grad=True), via=Hooked, activation_budget="8MiB")
    assert report["peak_resident_bytes"] <= 8 * MIB


@VIA
def test_under_torch_func_grad_it_does_nothing_and_says_so(via):
    model, x = stack(), randn()
    expected = torch.func.grad(lambda x: loss_of(model(x)))(x)
    runner = via(model, num_layers=2)
    with pytest.warns(UserWarning, match="torch.func.grad"):
        assert_same(torch.func.grad(lambda x: loss_of(runner(x)))(x), expected)


def test_an_ensemble_under_vmap():
    def run(**options):
        torch.manual_seed(1)
        members = [stack() for _ in range(2)]
        weights, _ = torch.func.stack_module_state(members)
        runner = Hooked(members[0], **options)
        for _ in range(3):
            call = torch.vmap(torch.func.functional_call, (None, 0, None))
            loss_of(call(members[0], weights, (randn(),))).backward()
        return {name: weight.grad for name, weight in weights.items()}, runner

    found, runner = run(activation_budget="40%", offload_weights=True)
    assert_same(found, run()[0])
    assert runner.report()["freed_bytes"] > 0


@VIA
@pytest.mark.parametrize(
    "options",
    [{"num_layers": 3}, {"activation_budget": "40%"}, {"num_layers": 3, "offload_weights": True}],
    ids=str,
)
@pytest.mark.parametrize("nested", [False, True])
def test_lazy_modules(nested, options, via):
    def layer():
        lazy = nn.LazyLinear(256, device=DEVICE)
        norm = nn.LazyBatchNorm1d(device=DEVICE)
        return nn.Sequential(nn.Sequential(lazy, nn.GELU()), norm) if nested else lazy

    def run(**chosen):
        torch.manual_seed(1)
        runner = via(nn.Sequential(*(layer() for _ in range(4))), **chosen)
        for _ in range(3):
            loss_of(runner(randn(256, 256))).backward()
        return gradients(runner.layers), runner

    found, runner = run(**options)
    assert_same(found, run()[0])
    assert runner.report()["freed_bytes"] > 0
