"""What a replay reads changes before backward: the forward's gradients, or an error in time."""

import pytest
import torch
from torch import nn

import transformer_engine.pytorch as te
from tests.support import (
    DEVICE,
    ROWS,
    WIDTH,
    Hooked,
    Lambda,
    check_program,
    loss_of,
    randn,
    recomputed,
    stack,
)
from transformer_engine.pytorch.offload.tensors.checksums import checksum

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


@pytest.mark.long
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


@pytest.mark.parametrize("kind", [nn.Linear, te.Linear])
def test_a_weight_that_only_one_row_of_the_input_uses(kind):
    def layer():
        return nn.Sequential(Lambda(lambda x: x.tanh() * mask), kind(WIDTH, 8 * WIDTH), tail())

    def tail():
        return Lambda(lambda x: x.sin().view(ROWS, 8, WIDTH).sum(1))

    mask = torch.ones(ROWS, WIDTH, device=DEVICE)
    mask[:, 7] = torch.arange(ROWS, device=DEVICE) == 100
    model, loss = after_a_forward(layer, steps=0)
    model[1][1].weight.data[:, 7] += 1
    with pytest.raises(RuntimeError, match=REFUSAL):
        loss.backward()


@pytest.mark.parametrize("rows", [ROWS, 8])
def test_an_activation_that_the_user_holds_and_autograd_does_not(rows):
    def layer():
        return Lambda(lambda x: (x.repeat(8 * ROWS // len(x), 1) + 1).sin()[: len(x)] * 2)

    def program(runner):
        for step in range(3):
            x = randn(rows, WIDTH, grad=True) * 2
            loss = loss_of(runner(x))
            x.data[rows // 10] += step == 2
            loss.backward()
        return x.grad_fn.next_functions[0][0].variable.grad

    options = {"activation_budget": "40%"}
    if rows == ROWS:
        with pytest.raises(RuntimeError, match=REFUSAL):
            check_program(program, stack(layer), **options)
    else:  # a small one is copied
        assert recomputed(check_program(program, stack(layer), **options))


@pytest.mark.parametrize("make", [Plain, ours])
def test_a_fused_step_between_forward_and_backward(make):
    model, loss = after_a_forward(make, steps=2)
    torch.optim.AdamW(model.parameters(), lr=0.01, fused=True).step()
    with pytest.raises(RuntimeError, match=REFUSAL):
        loss.backward()


@pytest.mark.parametrize(
    ("make", "name"), [(Plain, "shift"), (ours, "layer_norm_bias"), (ours, "fc1_bias")]
)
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
def test_a_change_that_torch_knows_of(change):
    model, loss = after_a_forward(Plain, steps=0)
    parameter = model[1].table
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


@pytest.mark.anywhere
@pytest.mark.parametrize(("start", "end"), [(0, 8 * 1024), (3, 8 * 2003 + 5), (16, 80), (0, 2**14)])
def test_a_checksum_depends_on_each_byte_of_its_range_and_no_other(start, end):
    data = torch.zeros(2**14, dtype=torch.uint8)
    before = checksum(data.untyped_storage(), start, end)
    for place in {*range(24), *range(end - 24, min(end + 8, len(data))), *range(0, 2**14, 97)}:
        data[place] = 1
        is_same = torch.equal(checksum(data.untyped_storage(), start, end), before)
        assert is_same != (start <= place < end)
        data[place] = 0
