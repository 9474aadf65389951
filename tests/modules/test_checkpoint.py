"""``te.checkpoint`` gives the gradients of a plain call, by either method."""

import collections
import contextlib
import copy
import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F

import transformer_engine.pytorch as te
from tests.support import (
    DEVICE,
    Hooked,
    Offloaded,
    assert_same,
    gradients,
    loss_of,
    randn,
    stack,
)

METHODS = {"default": {}, "non-reentrant": {"use_reentrant": False}}
Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture(params=METHODS)
def checkpoint(request):
    return functools.partial(te.checkpoint, **METHODS[request.param])


def directly(function, *args, **kwargs):
    return function(*args, **kwargs)


def check(program, checkpoint):
    """``program(call, module, x)`` returns a loss."""
    module, start, results = te.Linear(16, 16), randn(4, 16), []
    for call in (directly, checkpoint):
        twin, x = copy.deepcopy(module), start.clone().requires_grad_()
        torch.manual_seed(1)
        (loss := program(call, twin, x)).backward()
        assert twin.weight.grad is not None
        results.append([loss.detach(), x.grad, gradients(twin), randn(4)])
    assert_same(*results)


@pytest.mark.parametrize("needs_gradient", [True, False])
@pytest.mark.parametrize(("method", "first"), [("default", False), ("non-reentrant", True)])
def test_gradients_are_off_in_a_reentrant_first_run(method, first, needs_gradient):
    def function(x):
        modes.append(torch.is_grad_enabled())
        return module(x)

    module, modes = te.Linear(16, 16), []
    te.checkpoint(function, randn(4, 16, grad=needs_gradient), **METHODS[method]).sum().backward()
    assert modes == [first, True]


def test_arguments_and_results_may_be_nested(checkpoint):
    def program(call, module, x):
        def function(pair, factor, *, more):
            assert pair.first is more["again"] and more["name"] == "a"
            y = module(pair.first) * pair.second[0] * factor
            return {"y": [y], "best": y.argmax(), "none": None}, "text"

        h = x.sin()  # with a graph, which a second backward must not free
        result, text = call(function, Pair(h, [h.cos()]), 3, more={"again": h, "name": "a"})
        assert (text, result["none"], result["best"].dtype) == ("text", None, torch.int64)
        return loss_of(result["y"][0])

    check(program, checkpoint)


@pytest.mark.parametrize("has_an_input", [True, False])
def test_parameters_get_gradients_though_no_input_needs_one(checkpoint, has_an_input):
    def program(call, module, x):
        data = x.detach()
        y = call(module, inp=data) if has_an_input else call(lambda: F.dropout(module(data)))
        return loss_of(y)

    check(program, checkpoint)


def test_a_frozen_module_joins_no_graph(checkpoint):
    assert not checkpoint(te.Linear(16, 16).requires_grad_(False), randn(4, 16)).requires_grad


def test_a_result_may_be_a_constant_a_parameter_or_be_written_to(checkpoint):
    def program(call, module, x):
        y, bias = call(lambda x: (module(x).view(-1, 16), module.bias), x)
        assert module.bias.is_leaf
        return loss_of(y.mul_(2) * call(torch.ones_like, x)) + 0 * bias.sum()

    check(program, checkpoint)


@pytest.mark.parametrize("is_inside", [False, True], ids=["backward outside", "backward inside"])
def test_autocast_is_repeated_and_its_cache_loses_no_gradient(checkpoint, is_inside):
    def gradient(call):
        weight = start.clone().requires_grad_()
        with torch.autocast(DEVICE, torch.bfloat16):
            y = call(lambda x: F.linear(x, weight).sin(), x)
            loss = F.linear(y, weight).float().square().sum()
            if is_inside:
                loss.backward()
        if not is_inside:
            loss.backward()
        return weight.grad

    start, x = randn(16, 16), randn(4, 16, grad=True)
    expected = gradient(directly)
    assert (gradient(checkpoint) - expected).norm() < 0.01 * expected.norm()


def test_a_trackers_stream_is_repeated_for_each_backward(checkpoint):
    def program(call, module, x):
        def function(x):
            with tracker.fork():
                return F.dropout(module(x))

        tracker = te.CudaRNGStatesTracker()
        tracker.add("model-parallel-rng", 5)
        options = {} if call is directly else {"get_rng_state_tracker": lambda: tracker}
        loss = loss_of(call(function, x, **options))
        loss.backward(retain_graph=True)
        return loss + function(x).sum().detach()

    check(program, checkpoint)


def test_each_run_has_its_own_context(checkpoint):
    @contextlib.contextmanager
    def named(name):
        seen.append(name)
        yield

    def contexts():
        return named("first"), named("second")

    seen, x = [], randn(4, grad=True)
    checkpoint(torch.sin, x, context_fn=contexts).sum().backward()
    with torch.no_grad():
        checkpoint(torch.sin, x, context_fn=contexts)
    assert seen == ["first", "second", "first"]


@pytest.mark.filterwarnings("ignore:activation_budget")
@pytest.mark.parametrize(
    ("runner", "options"),
    [
        (Offloaded, {"num_layers": 2}),
        (Offloaded, {"num_layers": 2, "offload_weights": True}),
        (Hooked, {"activation_budget": "50%"}),
    ],
)
def test_beside_offloading(checkpoint, runner, options):
    class Layer(te.LayerNormMLP):
        def forward(self, x):
            return checkpoint(super().forward, inp=x).sin()

    def trained(wrap):
        run = wrap(twin := copy.deepcopy(model))
        for _ in range(3):
            loss_of(run(x)).backward()
        return gradients(twin)

    model, x = stack(lambda: Layer(64, 64), 4), randn()
    assert_same(trained(functools.partial(runner, **options)), trained(lambda model: model))


def test_only_the_other_method_serves_autograd_grad():
    x = randn(4, grad=True)
    y = te.checkpoint(torch.sin, x, use_reentrant=False)
    assert_same(torch.autograd.grad(y.sum(), x)[0], x.detach().cos())
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        torch.autograd.grad(te.checkpoint(torch.sin, x).sum(), x)


def test_what_would_spoil_a_reentrant_checkpoints_gradients_is_refused():
    module, record = te.Linear(16, 16), dataclasses.make_dataclass("Record", ["y"])
    with pytest.raises(RuntimeError, match="in place"):
        te.checkpoint(lambda x: module(x.mul_(2)), randn(4, 16))
    with pytest.raises(TypeError, match="Record.*use_reentrant=False"):
        te.checkpoint(lambda x: record(module(x)), randn(4, 16))
