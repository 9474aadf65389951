"""Writes that count no version. Backward and tiles see what they would in plain PyTorch."""

import copy

import pytest
import torch
from torch import nn

import transformer_engine.pytorch as te
from tests.offload.writers import SEEN, UNSEEN, WIDE, Writing, through_data
from tests.support import DEVICE, MIB, Lambda, assert_same, gradients, loss_of, randn, stack

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("slow_link")]
GOALS = {
    "offloaded": {"activation_budget": 0, "recompute": False},
    "recomputed": {"activation_budget": 0},
    "in tiles": {"memory_budget": MIB},
    "left alone": {},
}
TOO_LATE = "Could not recompute|write is lost"


def outcomes(model, options, steps=2, trains=True):
    """Yields each step's results. The model is left untouched if there are no ``options``."""
    model = copy.deepcopy(model)
    if options is not None:
        te.enable_offload(model, layers=list(model), **options)
    for step in range(steps):
        torch.manual_seed(step)
        model.zero_grad()
        with torch.set_grad_enabled(trains):
            loss = loss_of(model(randn(256, WIDE, grad=True) * 1))
        for layer in model:
            getattr(layer, "after_forward", bool)()
        if trains:
            loss.backward()
        yield (
            loss.detach(),
            gradients(model),
            [each.clone() for each in model.state_dict().values()],
        )


def check(model, options, **how):
    assert_same(list(outcomes(model, options, **how)), list(outcomes(model, None, **how)))


def check_right_or_refused(model, options, **how):
    """A step either has the usual results, or raises before it has given any."""
    try:
        for found, expected in zip(outcomes(model, options, **how), outcomes(model, None, **how)):
            assert_same(found, expected)
    except RuntimeError as error:
        assert any(words in str(error) for words in TOO_LATE.split("|"))


def writing(*how):
    return stack(lambda: Writing(*how), 3)


@pytest.mark.long
@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.parametrize("target", Writing.TARGETS)
@pytest.mark.parametrize("write", SEEN)
def test_a_write_by_an_operator_in_any_step(write, target, goal):
    check(writing(write, target, 3), GOALS[goal], steps=3)


@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.parametrize("target", Writing.TARGETS)
@pytest.mark.parametrize("write", UNSEEN)
def test_a_write_that_torch_cannot_see(write, target, goal):
    check(writing(write, target), GOALS[goal])


@pytest.mark.parametrize("goal", ["offloaded", "recomputed", "in tiles"])
@pytest.mark.parametrize("target", Writing.TARGETS)
@pytest.mark.parametrize("write", UNSEEN)
def test_one_that_begins_after_the_plan_was_made(write, target, goal):
    """A GPU would have to be waited for in each layer, to tell in time."""
    is_in_time = DEVICE == "cpu" or goal == "offloaded"
    (check if is_in_time else check_right_or_refused)(
        writing(write, target, 3), GOALS[goal], steps=3
    )


@pytest.mark.parametrize("target", Writing.TARGETS)
@pytest.mark.parametrize("write", SEEN + UNSEEN)
def test_in_a_pass_with_no_backward(write, target):
    check(writing(write, target), GOALS["in tiles"], trains=False)


class Rewriting(torch.autograd.Function):
    """Its backward writes a tensor that others have saved too, as a fused kernel may."""

    @staticmethod
    def forward(ctx, x, write):
        ctx.save_for_backward(x)
        ctx.write = write
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        ctx.write(x)
        return gradient * x, None


@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.parametrize("write", [through_data, *UNSEEN])
def test_a_write_in_backward_shows_in_the_nodes_that_follow(write, goal):
    def layer():
        return nn.Sequential(
            nn.Linear(WIDE, WIDE), nn.Tanh(), Lambda(lambda x: Rewriting.apply(x, write))
        )

    check(stack(layer, 3), GOALS[goal])
