"""Layers that run work on streams of their own. On the simulator, any race fails the test."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import transformer_engine.pytorch as te
from tests.support import (
    MIB,
    Block,
    Hooked,
    assert_same,
    check_program,
    gradients,
    loss_of,
    on_side_stream,
    randn,
    stack,
)

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore")]
WIDE = 192


class Branches(nn.Module):
    """Two branches read one tensor, and one of them runs on a side stream."""

    def __init__(self, make, side_first=True, call=lambda branch, x: branch(x)):
        super().__init__()
        self.norm = make("norm")
        self.shared, self.routed = make("branch"), make("branch")
        self.side_first, self.call = side_first, call

    def forward(self, x):
        hidden = self.norm(x)
        routed = None if self.side_first else self.call(self.routed, hidden)
        shared, join = on_side_stream(lambda h: self.call(self.shared, h), hidden)
        routed = self.call(self.routed, hidden) if self.side_first else routed
        join()
        return x + shared + routed


def plain(part):
    mlp = nn.Sequential(nn.Linear(WIDE, WIDE), nn.GELU(), nn.Linear(WIDE, WIDE))
    return nn.LayerNorm(WIDE) if part == "norm" else mlp


def ours(part):
    return (
        te.LayerNorm(WIDE, device="cpu")
        if part == "norm"
        else te.LayerNormMLP(WIDE, WIDE, device="cpu")
    )


class Unsaved(nn.Module):
    """Its side stream saves nothing, and is joined only after the last tensor that is saved."""

    def forward(self, x):
        made, join = on_side_stream(lambda h: h + 1, x)
        y = x.sin().cos()
        join()
        return y + made


class MadeAside(nn.Module):
    """The main stream saves memory that belongs to the side stream, and the other way round."""

    def forward(self, x):
        made, join = on_side_stream(lambda h: h + 1, x)
        join()
        y, join = on_side_stream(torch.sin, made.cos() + 1)
        join()
        return y


class Halves(nn.Module):
    """Each stream saves its own half of one buffer."""

    def forward(self, x):
        top, bottom = torch.cat([x, x + 1]).chunk(2)
        a = top.sin()
        b, join = on_side_stream(torch.cos, bottom)
        join()
        return a + b


def checkpointed(branch, x):
    return checkpoint(branch, x, use_reentrant=False)


def inside_a_child(make):
    return lambda: nn.Sequential(nn.Linear(WIDE, WIDE), make(), nn.Linear(WIDE, WIDE))


LAYERS = {
    "side first": lambda: Branches(plain),
    "side last": lambda: Branches(plain, side_first=False),
    "our modules": lambda: Branches(ours),
    "our modules, side last": lambda: Branches(ours, side_first=False),
    "checkpoints": lambda: Branches(plain, call=checkpointed),
    "checkpoints, side last": lambda: Branches(plain, side_first=False, call=checkpointed),
    "inside a child": inside_a_child(lambda: Branches(plain)),
    "nothing saved aside": inside_a_child(Unsaved),
    "made aside": inside_a_child(MadeAside),
    "halves": inside_a_child(Halves),
}
GOALS = {
    "count": {"num_layers": 3},
    "count, weights": {"num_layers": 4, "offload_weights": True},
    "least": {"activation_budget": 0},
    "half, no replays": {"activation_budget": "50%", "recompute": False},
    "half, weights, disk": {"activation_budget": "50%", "offload_weights": True, "host_budget": 0},
}


def steps(runner):
    for _ in range(3):
        loss = loss_of(runner(randn(256, WIDE, grad=True)))
        loss.backward(retain_graph=True)
        loss.backward()


@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.parametrize("layer", LAYERS)
def test_no_race_and_the_same_bits(layer, goal):
    check_program(steps, stack(LAYERS[layer]), via=Hooked, **GOALS[goal])


@pytest.mark.parametrize("layer", ["side first", "our modules"])
def test_through_the_context(layer):
    check_program(steps, stack(LAYERS[layer]), activation_budget=0, offload_weights=True)


def test_a_branch_on_a_side_stream_is_still_recomputed():
    runner = Hooked(stack(LAYERS["side first"]), activation_budget=0)
    loss_of(runner(randn(256, WIDE))).backward()
    rows = runner.report()["tensors"]
    assert any(row["name"].startswith("shared") and row["action"] == "recompute" for row in rows)


@pytest.mark.parametrize("layer", [name for name in LAYERS if "side" in name or "check" in name])
def test_streamed_weights(layer):
    def run(model):
        torch.manual_seed(1)
        steps(model)
        return gradients(model)

    model = nn.Sequential(*(LAYERS[layer]() for _ in range(3)))
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.dim() == 1)
    expected = run(copy.deepcopy(model).cuda())
    te.enable_offload(model, offload_weights=True, device="cuda", activation_budget=0)
    assert_same(run(model), expected)


class SharedExpert(nn.Module):
    """Its side stream's result is freed with no ``record_stream``, since the next use waits."""

    def __init__(self):
        super().__init__()
        self.shared, self.routed, self.side = Block(), Block(), torch.cuda.Stream()

    def forward(self, x):
        main, side = torch.cuda.current_stream(), self.side
        side.wait_stream(main)
        with torch.cuda.stream(side):
            shared = self.shared.mlp(x)
        x.record_stream(side)
        routed = self.routed(x)
        main.wait_stream(side)
        return routed + shared


@pytest.mark.usefixtures("slow_link")
@pytest.mark.parametrize("recompute", [False, True])
def test_the_engine_waits_before_it_allocates_on_a_side_stream(recompute):
    runner = Hooked(stack(SharedExpert), activation_budget="40%", recompute=recompute)
    for _ in range(3):
        loss_of(runner(randn(grad=True))).backward()
    assert runner.report()["freed_bytes"] > 0


class Aside(nn.Module):
    """Its side stream tells the allocator nothing, and relies on autograd to hold what it reads."""

    def __init__(self, body, side):
        super().__init__()
        self.up, self.down = nn.Linear(WIDE, WIDE), nn.Linear(WIDE, WIDE)
        self.body, self.side, self.seen = body, side, None

    def forward(self, x):
        return x + self.body(self, x, self.side())


def statistics(self, x, side, enter=torch.cuda.stream):
    hidden = self.up(x).tanh()
    side.wait_stream(torch.cuda.current_stream())
    with enter(side), torch.no_grad():
        self.seen = hidden.abs().amax()
    return self.down(hidden)


def statistics_in_torchs_generic_stream(self, x, side):
    generic = torch.Stream(side.stream_id, side.device_index, side.device_type)
    return statistics(self, x, side, lambda _: generic)


def a_weights_norm(self, x, side):
    y = self.down(self.up(x).tanh())
    with torch.cuda.stream(side), torch.no_grad():  # with no wait for what has brought the weight
        self.seen = self.up.weight.norm()
    return y


class LateWeightGradient(torch.autograd.Function):
    """Its side stream waits before the tensors are unpacked, and so before they are prefetched."""

    @staticmethod
    def forward(ctx, x, weight, side):
        ctx.save_for_backward(x, weight)
        ctx.side = side
        return x @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        main = torch.cuda.current_stream()
        ctx.side.wait_stream(main)
        x, weight = ctx.saved_tensors
        with torch.cuda.stream(ctx.side):
            of_weight = gradient.t() @ x
        of_x = gradient @ weight
        main.wait_stream(ctx.side)
        of_weight.record_stream(main)
        return of_x, of_weight, None


def a_weights_gradient(self, x, side):
    return LateWeightGradient.apply(self.up(x).sin() + 1, self.down.weight, side)


def a_saved_buffer_filled_later(self, x, side):
    """Only backward reads the values, so the streams are joined just before that."""
    buffer = torch.empty_like(x)
    y = Remembering.apply(self.up(x), buffer)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        buffer.data.fill_(0.5)
    return self.down(y)


class Remembering(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, buffer):
        ctx.save_for_backward(buffer)
        return x / 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


UNTOLD = [
    statistics,
    statistics_in_torchs_generic_stream,
    a_weights_norm,
    a_weights_gradient,
    a_saved_buffer_filled_later,
]
ALL_GOALS = GOALS | {"all fits": {"memory_budget": "auto"}, "tiles": {"memory_budget": MIB}}


@pytest.mark.parametrize("goal", ALL_GOALS)
@pytest.mark.parametrize("body", UNTOLD)
def test_a_program_with_no_race_gets_none(body, goal):
    def run(runner):
        torch.manual_seed(1)
        torch.cuda.synchronize()
        seen = []
        for _ in range(4):
            loss = loss_of(runner(randn(256, WIDE, grad=True)))
            torch.cuda.current_stream().wait_stream(side)
            loss.backward()
            seen += [layer.seen for layer in runner.layers]
        return seen, gradients(runner.layers)

    side = torch.cuda.Stream()
    model = stack(lambda: Aside(body, lambda: side))
    expected = run(Hooked(copy.deepcopy(model)))
    assert_same(run(Hooked(model, **ALL_GOALS[goal])), expected)
