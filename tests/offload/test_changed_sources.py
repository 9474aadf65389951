"""What a replay reads changes before backward: the forward's gradients, or an error in time."""

import pytest
import torch
from torch import nn

import transformer_engine.pytorch as te
from tests.support import (
    ROWS,
    WIDTH,
    Hooked,
    check_program,
    loss_of,
    randn,
    recomputed,
    stack,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:Offloading is on", "ignore:activation_budget"),
    pytest.mark.usefixtures("slow_link"),
]
REFUSAL = "Could not recompute .*recompute=False"


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(randn(WIDTH))
        self.table = nn.Parameter(randn(ROWS + 1, WIDTH - 1))  # so that it ends in mid-word
        self.first = nn.Linear(WIDTH, 8 * WIDTH)
        self.second = nn.Linear(8 * WIDTH, WIDTH)

    def forward(self, x):
        shifted = (x.tanh() + self.shift).sin()
        shifted = shifted + (x.tanh()[:, 1:] + self.table[1:]).sin().sum(1, keepdim=True)
        return self.second(self.first(shifted).sin())


def ours():
    return te.LayerNormMLP(WIDTH, 8 * WIDTH)


def after_a_forward(make, steps):
    model = stack(make)
    te.enable_offload(model, activation_budget=0)
    for _ in range(steps):
        loss_of(model(randn())).backward()
    return model, loss_of(model(randn()))


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("element", [0, WIDTH + 5, -1])
@pytest.mark.parametrize(
    ("make", "name"),
    [(Plain, "first.weight"), (Plain, "table"), (ours, "fc1_weight")],
)
def test_one_element_written_with_no_version_fails_that_backward(make, name, element, steps):
    model, loss = after_a_forward(make, steps)
    written = model[1].get_parameter(name).data
    (written[1:] if name == "table" else written).view(-1)[element] += 3
    with pytest.raises(RuntimeError, match=REFUSAL):
        loss.backward()
    loss_of(model(randn())).backward()  # and is not held against the next


@pytest.mark.parametrize("make", [Plain, ours])
def test_a_fused_step_between_forward_and_backward(make):
    model, loss = after_a_forward(make, steps=2)
    torch.optim.AdamW(model.parameters(), lr=0.01, fused=True).step()
    with pytest.raises(RuntimeError, match=REFUSAL):
        loss.backward()


@pytest.mark.parametrize(("make", "name"), [(Plain, "shift"), (ours, "layer_norm_bias")])
@pytest.mark.parametrize("counted", [True, False])
def test_a_small_source_keeps_its_forward_values(make, name, counted):
    def program(runner):
        loss = loss_of(runner(randn()))
        for layer in runner.layers:
            parameter = layer.get_parameter(name)
            (parameter.detach() if counted else parameter.data).add_(1)
        loss.backward()

    assert recomputed(check_program(program, stack(make), via=Hooked, activation_budget=0))


@pytest.mark.parametrize("change", ["in place", "freed"])
@pytest.mark.parametrize(("make", "name"), [(Plain, "table"), (ours, "fc1_bias")])
def test_a_change_that_torch_knows_of(make, name, change):
    model, loss = after_a_forward(make, steps=0)
    parameter = model[1].get_parameter(name)
    if change == "freed":
        parameter.untyped_storage().resize_(0)
    else:
        parameter.detach().add_(1)
    with pytest.raises(RuntimeError, match=REFUSAL):
        loss.backward()


def step_in_backward(model, stepped):
    def step(parameter):
        stepped.append(parameter)
        parameter.detach().sub_(parameter.grad, alpha=0.1)
        parameter.grad = None

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)


def with_a_low_rank_end():
    sizes = (WIDTH, 4 * WIDTH), (4 * WIDTH, 4), (4, WIDTH)
    first, *pair = (nn.Linear(*each) for each in sizes)
    return nn.Sequential(first, nn.GELU(), *pair)


@pytest.mark.parametrize("make", [Plain, ours, with_a_low_rank_end])
def test_an_optimizer_may_step_inside_backward(make):
    def program(runner):
        step_in_backward(runner.layers, [])
        for _ in range(4):
            loss_of(runner(randn())).backward()
        return list(runner.layers.parameters())

    assert recomputed(check_program(program, stack(make), via=Hooked, activation_budget="40%"))


@pytest.mark.parametrize("make", [Plain, ours])
def test_an_optimizer_inside_backward_never_gets_a_wrong_gradient(make):
    model, stepped = stack(make), []
    step_in_backward(model, stepped)
    te.enable_offload(model, activation_budget=0)
    loss = loss_of(model(randn()))
    (model[2].first.weight if make is Plain else model[2].fc1_weight).data.add_(1)
    with pytest.raises(RuntimeError, match=REFUSAL):
        loss.backward()
    assert {id(each) for each in stepped} <= {*map(id, model[3].parameters())}
