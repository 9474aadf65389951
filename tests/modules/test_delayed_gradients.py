"""``delay_wgrad_compute`` and ``save_original_input`` change when work is done, and never a bit."""

import contextlib
import copy
import functools
import gc
import pickle

import pytest
import torch
from torch import nn

import transformer_engine.pytorch as te
from tests.offload import state
from tests.offload.stock import peak_bytes, start_measuring
from tests.support import (
    DEVICE,
    MIB,
    Hooked,
    Offloaded,
    assert_same,
    give_main_grads,
    gradients,
    live_bytes,
    loss_of,
    randn,
)
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling

RECIPES = {"delayed": DelayedScaling(), "current": Float8CurrentScaling()}


class Experts(te.GroupedLinear):
    def __init__(self, *sizes, **options):
        super().__init__(3, *sizes, **options)

    def forward(self, x, **options):
        return super().forward(x, [5, 0, len(x) - 5], **options)


KINDS = [te.Linear, te.LayerNormLinear, te.LayerNormMLP, Experts]


def chain(kinds, delays, width=32, **options):
    torch.manual_seed(0)
    options = {"device": DEVICE, "delay_wgrad_compute": delays} | options
    return nn.Sequential(*(kind(width, width, **options) for kind in kinds))


def backward_dw(model):
    for module in reversed(list(model.modules())):
        if hasattr(module, "backward_dw"):
            module.backward_dw()


def precision(name):
    if name in RECIPES:
        return te.fp8_autocast(fp8_recipe=RECIPES[name])
    return torch.autocast(DEVICE, torch.bfloat16, enabled=name == "autocast")


def microbatches(model, how=None, dtype=torch.float32, call=lambda f, x: f(x), needs_dx=True):
    """Runs two steps, each of two backwards and only then their weights' gradients."""
    results = []
    for _ in range(2):
        inputs = [randn(24, 32, dtype=dtype, grad=needs_dx) for _ in range(2)]
        for x, is_first in zip(inputs, (True, False)):
            with precision(how):
                for module in model:
                    x = call(functools.partial(module, is_first_microbatch=is_first), x)
            loss_of(x).backward()
        for module in model:
            for parameter in module.parameters():
                if getattr(parameter, "skip_backward_post_hook", False):
                    assert parameter.grad is None
        with precision(how):
            backward_dw(model)
            backward_dw(model)
        results += [gradients(model), [x.grad for x in inputs]]
        model.zero_grad()
    return results


@pytest.mark.parametrize("fuses", [False, True])
@pytest.mark.parametrize("how", ["float32", "bfloat16", "autocast", *RECIPES, "FP8 weights"])
def test_the_same_bits_as_without_delay(how, fuses):
    def run(delays):
        dtype = torch.bfloat16 if how == "bfloat16" else torch.float32
        with te.fp8_model_init(how == "FP8 weights"):
            model = chain(KINDS, delays, params_dtype=dtype, fuse_wgrad_accumulation=fuses)
        if fuses:
            give_main_grads(model)
        return microbatches(model, "delayed" if how == "FP8 weights" else how, dtype)

    assert_same(run(True), run(False))


@pytest.mark.parametrize("how", [None, "delayed"])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_under_checkpoints(use_reentrant, how):
    call = functools.partial(te.checkpoint, use_reentrant=use_reentrant)
    kinds = [*KINDS, functools.partial(te.LayerNormMLP, checkpoint=True)]
    assert_same(*(microbatches(chain(kinds, each), how, call=call) for each in (True, False)))


@pytest.mark.parametrize("frozen", ["nothing", "weight", "bias", "a_", "fc1", ""])
def test_split_frozen_and_absent_parameters(frozen):
    kinds = [
        functools.partial(te.Linear, parameters_split={"a": 8, "b": 24}),
        functools.partial(te.LayerNormMLP, bias=False),
        *KINDS,
    ]

    def run(delays):
        model = chain(kinds, delays)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(frozen not in name)
        return microbatches(model, needs_dx=not frozen)

    assert_same(run(True), run(False))


@pytest.mark.parametrize("kind", KINDS)
def test_hooks_run_once_and_only_when_the_gradient_is_there(kind):
    (module,), calls = chain([kind], True, device="meta"), []
    module.reset_parameters()
    tagged = {n: p for n, p in module.named_parameters() if hasattr(p, "skip_backward_post_hook")}
    assert [*tagged] == [name for name, _ in module.named_parameters() if "norm" not in name]
    for name, parameter in tagged.items():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: calls.append(name))
    module.register_wgrad_accumulation_and_reduce_hooks(lambda: calls.append("module"))
    module(randn(8, 32)).sum().backward()
    assert module.need_backward_dw() and calls == []
    with pytest.raises(AssertionError, match="1 calls"):
        module.wgrad_store.assert_empty()
    module.backward_dw()
    assert sorted(calls[:-1]) == sorted(tagged) and calls[-1] == "module"
    calls.clear()
    is_idle = pytest.raises(RuntimeError, match="No weight gradient is waiting")
    with contextlib.nullcontext() if kind is Experts else is_idle:
        module.backward_dw()
    assert calls == []


def test_a_bias_that_the_caller_adds_is_not_delayed():
    (module,) = chain([te.Linear], True, return_bias=True)
    torch.add(*module(randn(8, 32))).sum().backward()
    assert module.bias.grad.eq(8).all() and not hasattr(module.bias, "skip_backward_post_hook")
    assert module.weight.grad is None


def test_only_a_backward_that_asks_for_the_weights_queues_them():
    def run(delays):
        model, x = chain(KINDS, delays), randn(8, 32, grad=True)
        with torch.no_grad():
            model(x)
        loss = loss_of(model(x))
        torch.autograd.grad(loss, x, retain_graph=True)
        for is_retained in (True, False):
            loss.backward(retain_graph=is_retained)
            backward_dw(model)
        for module in model:
            module.wgrad_store.assert_empty()
        return gradients(model)

    assert_same(run(True), run(False))


def test_the_store_can_be_switched_copied_and_given_a_callers_gemm():
    (module,), x = chain([te.Linear], False), randn(8, 32)
    module.wgrad_store.enable_delay_wgrad_compute()
    module(x).sum().backward()
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert twin.need_backward_dw()
        twin.wgrad_store.assert_empty()
    module.wgrad_store.put([x, x], lambda x, dy: (dy.t() @ x, None))
    module.wgrad_store.disable_delay_wgrad_compute()
    for _ in range(3):
        module.backward_dw()
    torch.testing.assert_close(module.weight.grad, x.sum(0) + x.t() @ x)


@pytest.mark.parametrize("spoil", [torch.Tensor.zero_, lambda x: x.untyped_storage().resize_(0)])
@pytest.mark.parametrize("which", [0, 1])
def test_an_operand_that_changes_before_its_gemm_is_caught(which, spoil):
    (module,), tensors = chain([te.Linear], True), [randn(8, 32), randn(8, 32)]
    module(tensors[0]).backward(tensors[1])
    spoil(tensors[which])
    with pytest.raises(RuntimeError, match="between backward and backward_dw"):
        module.backward_dw()


@pytest.mark.cuda
@pytest.mark.parametrize("how", [None, "autocast", "current"])
def test_the_gemms_may_run_on_another_stream(how):
    def run(delays):
        model, side = chain(KINDS, delays), torch.cuda.Stream()
        with precision(how):
            loss = loss_of(model(randn(64, 32)))
        loss.backward()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            backward_dw(model)
        reuses = [randn(rows, 32) for rows in (1, 64) * 20]
        torch.cuda.current_stream().wait_stream(side)
        return gradients(model), reuses

    assert_same(run(True), run(False))


# With offloading


def offloaded_steps(via, delays, steps, how=None, fuses=False, **way):
    """Returns the gradients, and the bytes that were held after forward and after backward."""
    model = chain(KINDS * 2, delays, 192, fuse_wgrad_accumulation=fuses)
    if fuses:
        give_main_grads(model)
    runner, results = via(model, **way), []
    for _ in range(steps):
        x = randn(1024, 192, grad=True)
        gc.collect()
        before = live_bytes()
        with precision(how):
            loss = loss_of(runner(x))
        held = [live_bytes() - before]
        loss.backward()
        held.append(live_bytes() - before)
        backward_dw(model)
        results += [gradients(model), x.grad]
        model.zero_grad()
    return results, held


@pytest.mark.parametrize(
    ("via", "options", "way"),
    [
        (Offloaded, {}, {"num_layers": 7}),
        (Offloaded, {"fuses": True}, {"num_layers": 7, "offload_weights": True}),
        (Hooked, {"how": "delayed"}, {"num_layers": 7, "offload_weights": True}),
        (Hooked, {}, {"activation_budget": "30%"}),
    ],
    ids=str,
)
@pytest.mark.usefixtures("slow_link")
def test_what_waits_for_backward_dw_is_offloaded_too(via, options, way):
    steps = 1 if "num_layers" in way else 3
    expected, held_off = offloaded_steps(via, True, steps, **options)
    results, held_on = offloaded_steps(via, True, steps, **options, **way)
    assert_same(results, expected)
    assert held_on[0] < held_off[0] / 2 and held_on[1] < 0.6 * held_off[1]


def test_streamed_weights_gradients_and_state():
    def program(model):
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            for _ in range(2):
                model(state.batch(200)).backward()
                backward_dw(model)
            optimizer.step()
        for module in model.modules():
            if hasattr(module, "wgrad_store"):
                module.wgrad_store.assert_empty()
        return state.everything(model, optimizer)

    model = state.Deep(lambda: chain(KINDS, True, state.WIDE, device="cpu"), depth=4)
    report = state.check_state(program, model)
    assert report["memory"]["streamed_gradients_bytes"] >= 4 * 7 * state.WEIGHT


@pytest.mark.simulated
@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("room", [500, 1400], ids=["tight", "enough without delay"])
def test_memory_budget_holds_through_backward_dw(room):
    budget = start_measuring() + room * MIB
    model = chain([te.Linear] * 12, True, 2048, params_dtype=torch.bfloat16)
    te.enable_offload(model, memory_budget=budget)
    for _ in range(3):
        start_measuring()
        x = torch.empty(16384, 2048, dtype=torch.bfloat16, device=DEVICE)
        model(x).sum().backward()
        backward_dw(model)
        model.zero_grad()
        assert peak_bytes() <= budget


# save_original_input


@pytest.mark.parametrize("delays", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", [te.Linear, Experts])
def test_an_original_input_may_be_emptied_and_refilled(kind, recipe, delays):
    """Megatron does so to recompute the norm or the activation that came before."""

    def run(saves_original):
        (module,), results = chain([kind], delays, 256), []
        module.save_original_input = saves_original
        for _ in range(3):
            values = randn(1024, 256, grad=True)
            x, before = values * 1, live_bytes()
            with precision(recipe):
                loss = module(x).sum()
            held = live_bytes() - before
            x.untyped_storage().resize_(0)
            x.untyped_storage().resize_(x.nbytes).copy_(values.untyped_storage())
            loss.backward()
            module.backward_dw()
            results += [gradients(module), values.grad]
        return results, held

    (expected, held_with_cast), (results, held) = run(False), run(True)
    assert_same(results, expected)
    assert held < held_with_cast - 0.2 * MIB
