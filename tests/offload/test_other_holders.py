"""When something else takes the saved tensors first, the user is told, once and by name."""

import dataclasses
import functools
import inspect
import warnings

import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from tests.support import (
    ROWS,
    WIDTH,
    Block,
    Hooked,
    Offloaded,
    check_offloading,
    check_program,
    loss_of,
    randn,
    stack,
)

VIA = pytest.mark.parametrize("via", [Offloaded, Hooked])
KEEPS_GEMMS = functools.partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
)


def selective(function, x, contexts=KEEPS_GEMMS):
    return checkpoint(function, x, use_reentrant=False, context_fn=contexts)


def compress(tensor):
    return tensor.detach()


def expand(tensor):
    return tensor


def under(make_hooks, call=lambda function, x: function(x)):
    def run(function, x):
        with make_hooks():
            return call(function, x)

    return run


def plain_checkpoint(function, x):
    return checkpoint(function, x, use_reentrant=False)


HOLDERS = {
    "selective checkpointing": selective,
    "test_other_holders.expand": under(lambda: saved_tensors_hooks(compress, expand)),
    "save_on_cpu": under(save_on_cpu),
    "graph.save_on_cpu": under(save_on_cpu, plain_checkpoint),
    "by keyword": lambda function, x: checkpoint(lambda h: function(h), h=x, use_reentrant=False),
    "another offloading context": lambda function, x: Offloaded([function], num_layers=1)(x),
}


class Wraps(nn.Module):
    def __init__(self, call, whole=False):
        super().__init__()
        self.block, self.call, self.whole = Block(), call, whole

    def forward(self, x):
        return self.call(self.block, x) if self.whole else self.call(torch.sin, self.block(x))


class Around(nn.Module):
    def __init__(self, call, width=64):
        super().__init__()
        self.layers, self.call = stack(lambda: Block(width, width)), call

    def forward(self, x):
        for layer in self.layers:
            x = self.call(layer, x)
        return x


def steps(runner, count=3):
    """Returns the warnings about other holders, and the last report's text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(count):
            loss_of(runner(randn(grad=True) + 1)).backward()
    return [str(warning.message) for warning in caught], str(runner.reporter.report())


@pytest.mark.long
@VIA
@pytest.mark.parametrize("whole", [False, True], ids=["a function", "the whole layer"])
@pytest.mark.parametrize("name", HOLDERS)
def test_a_holder_inside_a_layer_is_named_once(name, whole, via):
    (warning,), text = steps(
        via(stack(lambda: Wraps(HOLDERS[name], whole)), activation_budget="1GiB")
    )
    assert name in warning and "not counting" in text and "within" not in text


@pytest.mark.parametrize("name", HOLDERS)
def test_a_holder_around_the_layers_is_named_once(name):
    (warning,), text = steps(Hooked(Around(HOLDERS[name]), activation_budget="1GiB"))
    assert name in warning and "within" not in text


@pytest.mark.parametrize("where", ["a dataclass", "an attribute"])
def test_a_holder_is_found_from_results_that_are_not_returned_plainly(where):
    @dataclasses.dataclass(slots=True)
    class Output:
        hidden: torch.Tensor

    class Layer(Block):
        def forward(self, x):
            with save_on_cpu():
                hidden = super().forward(x)
            self.auxiliary = hidden.sum() if where == "an attribute" else None
            return Output(x.sin() if where == "an attribute" else hidden)

    model = Around(lambda layer, x: layer(x).hidden)
    model.layers = stack(Layer)
    (warning,), _ = steps(Hooked(model, activation_budget="1GiB"))
    assert "save_on_cpu" in warning


@VIA
def test_a_holder_that_comes_and_goes(via):
    model = stack(lambda: Wraps(lambda function, x: function(x)))
    runner = via(model, activation_budget="60%")
    found, text = steps(runner)
    assert found == [] and "within" in text
    ordinary, model[2].call = model[2].call, HOLDERS["save_on_cpu"]
    found, text = steps(runner)
    assert len(found) == 1 and "within" not in text
    model[2].call = ordinary
    assert "within" in steps(runner)[1]


@VIA
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_plain_checkpoint_is_no_cause_for_a_warning(reentrant, via):
    call = functools.partial(checkpoint, use_reentrant=reentrant)
    found, text = steps(via(stack(lambda: Wraps(call)), activation_budget="60%"))
    assert found == [] and "within" in text


@pytest.mark.parametrize("holder", ["checkpoint under create_graph", "save_on_cpu"])
def test_what_a_second_derivative_saves_out_of_sight_is_named(holder):
    is_checkpoint = "checkpoint" in holder
    runner = Hooked(
        stack(lambda: Wraps(plain_checkpoint) if is_checkpoint else Block()), num_layers=2
    )
    x = randn(grad=True)
    loss = loss_of(runner(x))
    with (
        pytest.warns(UserWarning, match=holder),
        torch.enable_grad() if is_checkpoint else save_on_cpu(),
    ):
        torch.autograd.grad(loss, x, create_graph=True)


@pytest.mark.filterwarnings("ignore:Some tensors", "ignore:activation_budget")
@pytest.mark.parametrize("weights", [False, True])
def test_a_selective_checkpoint_never_takes_our_operators_for_the_models(weights):
    """It numbers the operators that it sees, and in backward hands out what it kept by number."""
    seen = set()

    def policy(context, operator, *args, **kwargs):
        seen.add(operator)
        return (
            CheckpointPolicy.MUST_SAVE
            if "addmm" in str(operator)
            else CheckpointPolicy.PREFER_RECOMPUTE
        )

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    model, x = (
        Around(functools.partial(selective, contexts=contexts), 256),
        randn(256, 256, grad=True),
    )
    model(x)
    models = set(seen)
    check_offloading(model, x, via=Hooked, activation_budget=0, offload_weights=weights)
    assert seen == models


@pytest.mark.skipif(
    "respect_saved_tensors_hooks" not in inspect.signature(checkpoint).parameters,
    reason="this torch's selective checkpoints ignore all hooks",
)
@pytest.mark.filterwarnings("ignore:Some tensors")
@pytest.mark.filterwarnings("error:A saved_tensors_hooks")  # torch 2.15 only warns
@VIA
@pytest.mark.parametrize("respects", [None, False, True])
def test_a_selective_checkpoint_treats_the_users_own_hooks_as_it_would_without_us(respects, via):
    def call(function, x):
        options = {"context_fn": KEEPS_GEMMS, "respect_saved_tensors_hooks": respects}
        return checkpoint(function, x, use_reentrant=False, **options)

    def program(runner):
        packed.clear()
        with saved_tensors_hooks(lambda x: packed.append(x.shape) or x.detach(), expand):
            loss = loss_of(runner(randn(grad=True) + 1))
        loss.backward()
        return packed.count((ROWS, 2 * WIDTH))  # what the checkpoints kept of their first GEMMs

    packed, model = [], stack(lambda: Wraps(call, whole=True))
    if respects is None:
        with pytest.raises((FutureWarning, RuntimeError), match="respect_saved_tensors_hooks"):
            program(via(model, num_layers=3))
    else:
        check_program(program, model, via=via, num_layers=3)
        assert program(via(model, num_layers=3)) == 4 * respects


def test_a_budget_that_was_passed_is_never_said_to_have_held():
    with pytest.warns(UserWarning, match="less than one layer"):
        runner = Hooked(stack(), activation_budget="1MiB")
        for _ in range(2):
            loss_of(runner(randn())).backward()
    text = str(runner.reporter.report())
    assert "over the budget of 1.0 MiB" in text and "within" not in text


@VIA
@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("weights", [False, True])
def test_the_tensors_inside_a_compiled_layers_weights_are_no_activations(weights, trained, via):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(TwoTensor(randn(384, 384), randn(384, 384)), trained)

        def forward(self, x):
            return (x @ self.weight.t()).sin()

    torch._dynamo.reset()
    model = stack(Layer, 3)
    for layer in model:
        layer.compile(backend="aot_eager")
    runner = via(model, num_layers=2, offload_weights=weights)
    x = TwoTensor(randn(128, 384), randn(128, 384)).requires_grad_()
    runner(x).sum().backward()
    rows = [row for row in runner.report()["tensors"] if row["role"] != "weight"]
    assert {row["bytes"] for row in rows} == {128 * 384 * 4} and not x.grad.a.isnan().any()
