"""Custom operators, autograd Functions and tensor subclasses, recomputed and run in tiles."""

import contextlib
import copy
import functools
import itertools
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import transformer_engine.pytorch as te
from tests.offload.quantised import import_bitsandbytes
from tests.offload.tiles import (
    BATCH,
    INNER,
    Gated,
    Tiny,
    check_tiles,
    most_rows,
    one_step,
    tight,
    tokens,
)
from tests.support import (
    DEVICE,
    KIB,
    MIB,
    WIDTH,
    Hooked,
    Lambda,
    assert_same,
    check_offloading,
    check_program,
    gradients,
    loss_of,
    randn,
    recomputed,
    stack,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:Offloading is on", "ignore:activation_budget", "ignore:Results may differ"
)
TOKENS = BATCH[0] * BATCH[1]


def unseen(function, *tensors):
    """Runs it as a hand-written kernel runs: with no operator, and no version."""
    with torch._C._DisableTorchDispatch():
        function(*(tensor.data for tensor in tensors))


def function_of(forward, backward=lambda gradient, x: gradient):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors)

    return Custom


class Gate(torch.autograd.Function):
    """Works as Liger's does: its backward leaves the gradients in the memory of its inputs."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        result = torch.empty_like(a)
        unseen(lambda out, a, b: out.copy_(a.relu() * b), result, a, b)
        return result

    @staticmethod
    def backward(ctx, gradient):
        def kernel(gradient, a, b):
            for_a = gradient * b * (a > 0)
            b.copy_(gradient * a.relu())
            a.copy_(for_a)
            gradient.zero_()

        a, b = ctx.saved_tensors
        unseen(kernel, gradient, a, b)
        return a, b


class Scaled(torch.autograd.Function):
    """Has a trained weight, and takes its context apart from its forward."""

    @staticmethod
    def forward(x, weight, factor=2.0):
        return x * weight * factor

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.factor = inputs[2]

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        gradient = gradient * ctx.factor
        return gradient * weight, (gradient * x).flatten(0, -2).sum(0), None


@torch.library.custom_op("te_tests::cubed", mutates_args=())
def cubed(x: torch.Tensor) -> torch.Tensor:
    return x * x * x


@torch.library.custom_op("te_tests::with_noise", mutates_args=())
def with_noise(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


cubed.register_autograd(
    lambda ctx, gradient: 3 * gradient * ctx.saved_tensors[0].square(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
with_noise.register_autograd(lambda ctx, gradient: gradient)


def around(function):
    return Gated(lambda self, x: x + self.c(function(self, self.a(self.n(x)), x)))


BY_ROWS = {
    "a kernel that reuses memory": lambda self, a, x: Gate.apply(a, self.b(x)),
    "a trained weight": lambda self, a, x: Scaled.apply(a, self.a.bias),
    "a custom operator": lambda self, a, x: cubed(a),
}


@pytest.mark.parametrize("function", BY_ROWS.values(), ids=BY_ROWS)
def test_what_treats_each_token_alone_runs_in_tiles(function):
    shapes = check_tiles(one_step, Tiny(lambda: around(function)), steps=2)
    assert most_rows(shapes, INNER) < TOKENS


def positions(x):
    return torch.arange(x.size(-2), device=x.device)[:, None]


NOT_BY_ROWS = {
    "a scan": (lambda x: x.cumsum(-2),),
    "a mean over the batch": (lambda x: x - x.mean(0, keepdim=True),),
    "a mean over the sequence": (lambda x: x - x.mean(1, keepdim=True),),
    "one scale for all": (lambda x: x / x.abs().amax(),),
    "outliers' columns": (lambda x: x.where((x.abs() > 6).flatten(0, -2).any(0), x.round()),),
    "a branch on values": (lambda x: x / 2 if x.abs().max() > 1e4 else x * 2,),
    "positions": (lambda x: x + positions(x) / 100,),
    "noise": (lambda x: x + torch.rand_like(x),),
    "a transposed result": (lambda x: x.mT.contiguous().mT,),
    "a scan in backward": (torch.sin, lambda gradient, x: gradient.cumsum(-2)),
    "a count in backward": (torch.sin, lambda gradient, x: gradient / x.numel()),
    "clipping in backward": (torch.sin, lambda gradient, x: gradient / gradient.norm()),
}


@pytest.mark.parametrize("parts", NOT_BY_ROWS.values(), ids=NOT_BY_ROWS)
def test_what_mixes_tokens_runs_whole(parts):
    function = function_of(*parts)
    shapes = check_tiles(one_step, Tiny(lambda: around(lambda self, a, x: function.apply(a))))
    assert most_rows(shapes, INNER) == TOKENS


def test_what_mixes_only_many_tokens_runs_as_one_tile():
    function = function_of(lambda x: x * (1 + (positions(x) > 140)))
    check_tiles(one_step, Tiny(lambda: around(lambda self, a, x: function.apply(a))))


def test_the_report_claims_tiles_only_if_a_layer_had_some():
    mixed = function_of(lambda x: x.cumsum(-2))
    for function, has_tiles in ((mixed, False), (function_of(torch.sin), True)):
        model = Tiny(lambda function=function: Gated(lambda self, x: function.apply(x)))
        with pytest.warns(UserWarning), te.enable_offload(model, memory_budget=MIB) as handle:
            one_step(model)
            assert handle.report().to_dict()["memory"]["tiles_layers"] == has_tiles


STATE = types.SimpleNamespace(calls=0, seen=[], total=None, factor=1.0)


def count(x):
    STATE.calls += 1
    return x * STATE.calls


def collect(x, *_):
    STATE.seen.append(x.detach().sum())
    return x * 2


def accumulate(x, *_):
    STATE.total.add_(x.detach().sum())
    return x * 2


@pytest.mark.parametrize(
    "parts", [(count,), (collect,), (accumulate,), (torch.sin, collect), (torch.sin, accumulate)]
)
def test_a_function_with_effects_has_them_once(parts):
    function = function_of(*parts)

    def program(model):
        vars(STATE).update(calls=0, seen=[], total=torch.zeros((), device=DEVICE))
        return one_step(model), STATE.calls, STATE.seen, STATE.total

    check_tiles(program, Tiny(lambda: around(lambda self, a, x: function.apply(a))))


def test_tiles_read_a_global_as_the_call_found_it():
    function, factors = function_of(lambda x: x * STATE.factor), itertools.cycle([2.0, 3.0])

    def scaled(self, a, x):
        STATE.factor = next(factors)
        a = function.apply(a)
        STATE.factor = 0.0
        return a

    assert most_rows(check_tiles(one_step, Tiny(lambda: around(scaled))), INNER) < TOKENS


def test_hidden_state_that_changes_before_backward_raises():
    table = torch.ones(INNER, device=DEVICE)
    function = function_of(lambda x: x * table)
    model = Tiny(lambda: around(lambda self, a, x: function.apply(a)))
    with tight(model):
        loss = model(torch.zeros(BATCH, dtype=torch.long, device=DEVICE)).sum()
        table.add_(1)
        with pytest.raises(RuntimeError, match="Could not recompute Custom"):
            loss.backward()


# Quantised layers


def four_bits(linear, **options):
    bnb = import_bitsandbytes()
    sizes = linear.in_features, linear.out_features, linear.bias is not None
    return bnb.nn.Linear4bit(*sizes, torch.float32, quant_type="nf4", **options)


def eight_bits(linear, threshold):
    sizes = linear.in_features, linear.out_features, linear.bias is not None
    return import_bitsandbytes().nn.Linear8bitLt(*sizes, False, threshold)


def subclass(linear):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(linear, quantization.Int8WeightOnlyConfig())
    return linear


QUANTISERS = {
    "4 bits": lambda linear: four_bits(linear, compress_statistics=False),
    "4 bits, with quantised scales": four_bits,
    "8 bits": lambda linear: eight_bits(linear, 0.0),
    "a subclass": subclass,
}


class Adapted(nn.Module):
    def __init__(self, linear, quantise):
        super().__init__()
        self.base = quantise(linear).requires_grad_(False)
        self.down = nn.Linear(linear.in_features, 4, bias=False)
        self.up = nn.Linear(4, linear.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def quantised_layer(quantise):
    layer = Gated()
    layer.a, layer.b, layer.c = (Adapted(each, quantise) for each in (layer.a, layer.b, layer.c))
    return layer


@pytest.mark.parametrize("has_autocast", [False, True])
@pytest.mark.parametrize("quantise", QUANTISERS.values(), ids=QUANTISERS)
@pytest.mark.filterwarnings("ignore")
def test_quantised_layers_run_in_tiles(quantise, has_autocast):
    def program(model):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=has_autocast):
            loss = model(torch.arange(TOKENS, device=DEVICE).view(BATCH)).float().square().mean()
        loss.backward()
        return loss.detach()

    shapes = check_tiles(program, Tiny(lambda: quantised_layer(quantise)), steps=2)
    assert most_rows([shape for shape in shapes if shape[-1] == INNER], INNER) < TOKENS


@pytest.mark.cpu
def test_backward_does_not_compute_a_last_product_for_each_tile():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.weight = weight
            return torch.addmm(weight[0], x.flatten(0, -2), weight).view(*x.shape[:-1], -1)

        @staticmethod
        def backward(ctx, gradient):
            return gradient @ ctx.weight.T, None

    def products_in_backward(model):
        loss = model(tokens(4, 256)).sum()
        with torch.profiler.profile(record_shapes=True) as profiler:
            loss.backward()
        calls = [each.input_shapes for each in profiler.events() if each.name == "aten::addmm"]
        counts.append(sum(shapes[1] == [64, INNER] for shapes in calls))

    weight, counts = randn(INNER, WIDTH) / 16, []
    layer = functools.partial(Gated, lambda self, x: x + Product.apply(self.inner(x), weight))
    model = Tiny(layer).requires_grad_(False)
    model.embed.requires_grad_()
    check_tiles(products_in_backward, model, steps=2)
    assert counts[-1] == 2  # of 16 tiles in each of two layers


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore")
def test_8_bit_layers_that_look_for_outliers_run_whole():
    """They choose the outliers' columns from all the tokens together."""
    model = Tiny(lambda: quantised_layer(lambda linear: eight_bits(linear, 6.0)))
    assert most_rows(check_tiles(one_step, model), INNER) == TOKENS


# Recomputation


def recomputed_in(layer):
    model = stack(lambda: copy.deepcopy(layer))
    report = check_offloading(model, randn(1024, WIDTH), via=Hooked, activation_budget="20%")
    return {name.rpartition(": ")[2].lower() for name in recomputed(report)}


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (BY_ROWS["a kernel that reuses memory"], "gate"),
        (lambda self, a, x: cubed(a), "cubed"),
        (lambda self, a, x: with_noise(a), "with_noise"),
    ],
)
@pytest.mark.usefixtures("slow_link")
def test_opaque_calls_are_recomputed(function, name):
    assert name in recomputed_in(around(function))


@pytest.mark.usefixtures("slow_link")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("quantise", "names"),
    [
        (four_bits, {"gemm_4bit"}),
        (subclass, {"add", "add_"}),
        pytest.param(
            lambda linear: eight_bits(linear, 6.0), {"int8_mixed_scaled_mm"}, marks=pytest.mark.cuda
        ),
    ],
)
def test_a_quantised_product_is_recomputed(quantise, names):
    layer = Gated(lambda self, x: x + self.c(F.gelu(self.a(self.n(x)))))
    layer.a = quantise(layer.a).requires_grad_(False)
    assert names & recomputed_in(layer)


class Keeping(torch.autograd.Function):
    """Keeps its input where no saved-tensor hook sees it, as bitsandbytes' 8-bit layers do."""

    @staticmethod
    def forward(ctx, x):
        ctx.x, ctx.tensors = x, (None, x.view(-1, x.size(-1)))
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        assert ctx.tensors[0] is None
        return gradient * (ctx.x + ctx.tensors[1].view_as(gradient)).cos()


@pytest.mark.parametrize("builds_graph", [False, True])
@pytest.mark.parametrize("options", [{"num_layers": 3}, {"activation_budget": "30%"}])
def test_an_input_that_is_kept_on_the_context_leaves_too(options, builds_graph):
    inputs = []

    def body(x):
        inputs.append(weakref.ref((x := x + 1).untyped_storage()))
        return Keeping.apply(x)

    def program(runner):
        inputs.clear()
        loss = loss_of(runner(x := randn(grad=True)))
        assert (inputs[0]() is None) == (runner.handle is not None)
        (slope,) = torch.autograd.grad(loss, x, retain_graph=True, create_graph=builds_graph)
        with torch.autograd.set_multithreading_enabled(False):
            (loss + loss_of(slope)).backward()
        return x.grad

    check_program(program, stack(lambda: Lambda(body), 8), via=Hooked, layers=Lambda, **options)


# Streaming


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["4 bits", "8 bits"])
@pytest.mark.filterwarnings("ignore")
def test_all_of_a_quantised_weight_is_offloaded(name):
    """A 4-bit weight has its scales in an attribute, and an 8-bit one has a second name."""

    def layer():
        frozen = QUANTISERS[name](nn.Linear(2048, 1024, bias=False)).requires_grad_(False)
        return nn.Sequential(nn.Linear(4, 2048), frozen, nn.Linear(1024, 4))

    def run(place):
        torch.manual_seed(0)
        model, before = nn.Sequential(*(layer() for _ in range(3))), torch.cuda.memory_allocated()
        with place(model):
            for _ in range(2):
                model(randn(8, 4)).sum().backward()
            held = torch.cuda.memory_allocated() - before
            state = {key: each.cpu() for key, each in model.state_dict().items() if each.dim()}
        return held, [state, gradients(model), model(randn(8, 4)).cpu()]

    whole, expected = run(lambda model: contextlib.nullcontext(model.to(DEVICE)))
    held, found = run(lambda model: te.enable_offload(model, device=DEVICE, memory_budget=MIB))
    assert_same(found, expected)
    frozen = 3 * 2048 * 1024 * {"4 bits": 1 / 2 + 4 / 64, "8 bits": 1}[name]
    assert held < whole - frozen + 64 * KIB
