"""Streams that rely on autograd to keep their tensors alive, and so tell the allocator nothing.

Each test leaves a stream unjoined when the engine frees or reads a tensor, and then has another
stream take and overwrite whatever memory is free. On the simulator, any race fails the test.
"""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import transformer_engine.pytorch as te
from tests.support import ROWS, WIDTH, Hooked, Lambda, Offloaded, assert_same, randn, stack

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore")]
WIDE = 256  # a weight, like an activation, is 256 KiB


@pytest.fixture
def side():
    yield torch.cuda.Stream()
    torch.cuda.synchronize()


def aside(stream, function, *arguments):
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        return function(*arguments)


def scribble(*_, nbytes=(256 * 1024, 32 * 1024, 512, 4 * WIDTH, 64)):
    held = [torch.ones(size, dtype=torch.uint8, device="cuda") for size in nbytes * 24]
    del held


def finish(y):
    torch.cuda.synchronize()
    y.sum().backward()
    torch.cuda.synchronize()


@pytest.mark.parametrize("saved_on_both", [False, True])
def test_a_tensor_is_evicted_while_a_side_stream_reads_it(saved_on_both, side):
    x, kept = randn(grad=True), []

    def layer(x):
        hidden = x + 1
        kept.extend([hidden.cos()] if saved_on_both else [])
        return aside(side, torch.sin, hidden)

    y = Offloaded([layer], num_layers=1)(x)
    scribble()
    finish(y)
    assert_same(x.grad, (x + 1).cos())


@pytest.mark.parametrize("replayed_on", ["main", "side"])
def test_a_tensor_is_dropped_while_a_side_stream_reads_it(replayed_on, side):
    x, norm = randn(grad=True), te.LayerNorm(WIDTH)
    made = norm if replayed_on == "main" else lambda x: aside(side, norm, x)
    runner = Offloaded([lambda x: aside(side, torch.sin, made(x))], activation_budget=0)
    y = runner(x)
    scribble()
    finish(y)
    assert runner.report()["recomputed_bytes"] == x.nbytes


def test_two_streams_fill_and_save_their_own_parts_of_one_buffer(side):
    x = randn(grad=True)

    def layer(x):
        first, second = torch.empty(8, *x.shape, device="cuda")[:2]
        y = x * first.data.fill_(2)
        return y, aside(side, lambda: x * second.data.fill_(3))

    outputs = Offloaded([layer], num_layers=1)(x)
    torch.cuda.synchronize()
    finish(sum(outputs))
    assert_same(x.grad, torch.full_like(x, 5))


def test_a_fetched_tensor_is_freed_while_a_side_stream_reads_it(side):
    first, second = randn(grad=True), randn(grad=True)

    def layer(first):
        shared = torch.full_like(first, 2)
        return first * shared, aside(side, torch.mul, second, shared)

    outputs = Offloaded([layer], num_layers=1)(first)
    first.register_hook(scribble)
    torch.cuda.synchronize()
    finish(sum(outputs))
    assert_same([first.grad, second.grad], [torch.full_like(first, 2)] * 2)


def test_a_replays_source_is_freed_while_a_side_stream_reads_it(side):
    gain, last = randn(grad=True), randn(grad=True)
    other = last + 1
    last.register_hook(scribble)

    def layer(x):
        return aside(side, torch.mul, gain, (x + 1).repeat(ROWS, 1))

    runner = Offloaded([layer], activation_budget=0)
    y = runner(randn(1, WIDTH, grad=True))
    torch.cuda.synchronize()
    torch.autograd.backward([y, other], [torch.ones_like(y)] * 2, inputs=[gain, last])
    assert runner.report()["recomputed_bytes"] == y.nbytes


def test_the_samples_of_replays_on_a_side_stream(side):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.child = Lambda(lambda x: x.sin().sin())

        def forward(self, x):
            y = aside(side, self.child, x)
            torch.cuda.current_stream().wait_stream(side)
            return y + 1

    model = stack(Layer, 2)
    runner = Hooked(model, layers=list(model), activation_budget=0)
    runner(randn(grad=True)).sum().backward()
    with torch.cuda.stream(side):
        scribble()
    assert runner.report()["recomputed_bytes"] > 0


def test_a_source_is_freed_while_a_side_stream_takes_its_checksum(side):
    """The checksum is queued when the layer ends, which is after the user's own join."""

    def layer(x):
        te.mark_not_offload(x)  # sending it would tell the allocator
        y = aside(side, lambda: x.sin().sin())
        torch.cuda.current_stream().wait_stream(side)
        return y + 1

    runner = Offloaded([layer], activation_budget=0)
    runner(randn(grad=True) + 1)
    scribble()
    finish(runner(randn(grad=True)))
    assert runner.report()["recomputed_bytes"] > 0


def test_an_unsaved_intermediate_is_read_by_replays_on_two_streams(side):
    x = randn(grad=True)

    def layer(x):
        shared = x.tanh() + 1
        return aside(side, lambda: (shared * 2).sin()), (shared * 3).sin()

    runner = Offloaded([layer], activation_budget=0)
    outputs = runner(x.sin())
    gradients = [torch.ones_like(output) for output in outputs]
    torch.cuda.synchronize()
    torch.autograd.backward(outputs, gradients)
    assert runner.report()["recomputed_bytes"] == 2 * x.nbytes


@pytest.mark.usefixtures("slow_link")
def test_a_layer_ends_before_the_stream_that_made_its_products(side):
    def layer(x):
        return aside(side, lambda: (x.tanh() + 1).sin())

    runner = Offloaded([layer], model_layers=2, activation_budget=0)
    for _ in range(3):
        x = randn(grad=True)
        y = runner(x)
        with runner.context:
            z = (x.tanh() + 1).sin()
        torch.cuda.synchronize()
        finish(y + z)
    assert runner.report()["recomputed_bytes"] == x.nbytes


def test_a_product_is_sampled_on_one_stream_and_replayed_on_another(side):
    def layer(x):
        product = x.tanh() + 1
        kept.append(aside(side, torch.sin, product))
        return product.cos()

    kept = []
    runner = Offloaded([layer], activation_budget=0)
    runner(randn(grad=True)).sum().backward()
    assert runner.report()["recomputed_bytes"] == kept[0].nbytes


def test_a_replay_repeats_nothing_of_a_stream_that_it_does_not_need(side):
    def child(x):
        hidden = x + 1
        made = aside(side, torch.neg, hidden)
        y = x.sin().sin()
        torch.cuda.current_stream().wait_stream(side)
        return y + made

    model = stack(lambda: nn.Sequential(Lambda(child)), 2)
    runner = Hooked(model, layers=list(model), activation_budget=0)
    y = runner(randn(grad=True))
    scribble()
    finish(y)
    assert runner.report()["recomputed_bytes"] == 2 * y.nbytes


@pytest.mark.parametrize("what", ["replayed", "streamed"])
def test_a_backward_unpacks_on_a_side_stream_and_computes_on_its_own(what, side):
    class Scales(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.save_for_backward(factor)
            return x * factor

        @staticmethod
        def backward(ctx, grad):
            (factor,) = aside(side, lambda: ctx.saved_tensors)
            return grad * factor, None

    class Layer(nn.Linear):
        def forward(self, x):
            return Scales.apply(x, self.weight if what == "streamed" else norm(source))

    norm, source = te.LayerNorm(WIDE).requires_grad_(False), randn(WIDE, WIDE, grad=True)
    model = nn.Sequential(Layer(WIDE, WIDE), Layer(WIDE, WIDE)).requires_grad_(False)
    runner = Hooked(model, activation_budget=0, offload_weights=True, device="cuda")
    finish(runner(randn(WIDE, WIDE, grad=True)))
    key = "recomputed_bytes" if what == "replayed" else "streamed_weight_bytes"
    assert runner.report()[key] > 0


def test_a_weight_leaves_while_a_side_stream_reads_it(side):
    linear, x = nn.Linear(WIDE, WIDE).cuda(), randn(4, WIDE, grad=True)
    runner = Offloaded([lambda x: aside(side, linear, x)], num_layers=1, offload_weights=True)
    y = runner(x)
    scribble()
    finish(y)
    assert runner.report()["freed_bytes"] == linear.weight.nbytes


def test_a_weight_that_is_away_is_read_on_a_side_stream(side):
    linear = nn.Linear(WIDE, WIDE).cuda()
    expected = linear.weight.sum()
    y = Offloaded([linear], num_layers=1, offload_weights=True)(randn(4, WIDE, grad=True))
    total = aside(side, torch.sum, linear.weight)
    finish(y)
    assert_same(total, expected)


def test_a_checkpoint_on_a_side_stream_waits_for_weights_that_came_back_on_the_main(side):
    linear, (first, second) = (
        nn.Linear(WIDE, WIDE).cuda(),
        (randn(4, WIDE, grad=True) for _ in "12"),
    )

    def layer(x):
        early = aside(side, lambda: checkpoint(linear, second, use_reentrant=False))
        return early, x.sin()

    runner = Offloaded([layer], num_layers=1, offload_weights=True)
    outputs = runner(first)
    gradients = [torch.ones_like(output) for output in outputs]
    torch.cuda.synchronize()
    torch.autograd.backward(outputs, gradients)
    assert runner.report()["freed_bytes"] == linear.weight.nbytes


def test_a_streamed_weight_is_discarded_while_a_side_stream_reads_it(side):
    class Layer(nn.Linear):
        def forward(self, x):
            return aside(side, super().forward, x)

    model = nn.Sequential(Layer(WIDE, WIDE), Layer(WIDE, WIDE)).requires_grad_(False)
    x = randn(4, WIDE, grad=True)
    expected = torch.ones(4, WIDE) @ model[1].weight @ model[0].weight
    te.enable_offload(model, num_layers=0, offload_weights=True, device="cuda")
    y = model(x)
    scribble()
    finish(y)
    torch.testing.assert_close(x.grad.cpu(), expected)


@pytest.mark.usefixtures("slow_link")
def test_a_tensor_in_the_middle_of_a_chain_is_dropped_while_a_side_stream_reads_it(side):
    def chain(middle):
        return middle.sin() + (middle * 2).cos()

    runner = Offloaded([], model_layers=2, activation_budget=0)
    for _ in range(4):  # the first steps wait for the device, to verify their replays
        x, outputs = randn(1, WIDTH, grad=True), []
        for _ in range(2):
            with runner.context:
                outputs.append(aside(side, chain, x.repeat(ROWS, 1)))
            scribble()
        torch.cuda.synchronize()
        finish(sum(outputs))
    assert runner.report()["recomputed_bytes"] >= 2 * outputs[0].nbytes


@pytest.mark.usefixtures("slow_link")
def test_a_product_is_sampled_only_once_its_side_stream_has_made_it(side):
    runner = Offloaded([], model_layers=2, activation_budget=0)
    for _ in range(3):
        x, outputs = randn(1, WIDTH, grad=True), []
        for _ in range(2):
            with runner.context:
                outputs.append(aside(side, lambda x: x.repeat(ROWS, 1).sin(), x))
        torch.cuda.synchronize()
        finish(sum(outputs))
    assert runner.report()["recomputed_bytes"] >= outputs[0].nbytes
