"""The parts of a layer that treat each token alone run in tiles, and give the usual bits."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import transformer_engine.pytorch as te
from tests.offload.tiles import (
    INNER,
    Gated,
    Tiny,
    check_tiles,
    cross_entropy,
    most_rows,
    one_step,
    tight,
    tokens,
)
from tests.support import DEVICE, WIDTH, Block, assert_same, give_main_grads, gradients
from transformer_engine.common.recipe import DelayedScaling


def step(autocast):
    return torch.autocast(DEVICE, torch.bfloat16, enabled=autocast)(one_step)


def gated(body):
    return functools.partial(Gated, body)


def in_place(self, x):
    y = F.relu(self.a(self.n(x)), inplace=True)
    y = self.c(y)
    y += x
    return y


def halves(self, x):
    first, second = self.a(self.n(x)).chunk(2, -1)
    return x + self.c(torch.cat([first * second.sigmoid(), second], -1))


def mixing_first(self, x):
    x = x + self.n(x).cumsum(1) / 100
    return x + self.c(self.inner(x))


def transposed(self, x):
    """The norm's gradient comes back in another order than its rows'."""
    y = (self.n(x) * self.gain).transpose(0, 1).contiguous().cumsum(0).transpose(0, 1)
    x = x + y / 100
    return x + self.c(self.inner(x))


def shared_expert(self, x):
    """A view of the norm's result goes to a tiled part, and to something that mixes tokens."""
    rows = self.n(x).view(-1, WIDTH)
    shared = self.c(self.a(rows) * self.b(rows))
    return x + (rows.flip(0) + shared).view_as(x)


def cast_for_each_call():
    """Its frozen weights are kept in FP8, as under diffusers' layerwise casting."""
    layer = Gated()
    for linear in (layer.a, layer.b, layer.c):
        linear.requires_grad_(False).to(torch.float8_e4m3fn)
        linear.register_forward_pre_hook(lambda module, _: module.float() and None)
        linear.register_forward_hook(lambda module, *_: module.to(torch.float8_e4m3fn) and None)
    return layer


def by_columns(self, x):
    y = self.c(self.inner(x))
    return x + (y.transpose(1, 2) @ x / 1e3).mean(1, keepdim=True)


class Ours(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.mlp = te.LayerNormMLP(WIDTH, INNER, device=DEVICE, **options)

    def forward(self, x):
        y = self.mlp(x)
        return x + (sum(y) if isinstance(y, tuple) else y)


def our_parts():
    return nn.Sequential(
        te.RMSNorm(WIDTH, device=DEVICE),
        te.Linear(WIDTH, INNER, device=DEVICE),
        te.LayerNorm(INNER, device=DEVICE),
        nn.GELU(),
        te.LayerNormLinear(INNER, WIDTH, device=DEVICE),
    )


LAYERS = {
    "plain": lambda: Block(inner=INNER),
    "dropout": lambda: Block(inner=INNER, dropout=0.1),
    "gated": Gated,
    "frozen": lambda: Gated().requires_grad_(False),
    "a layer scale": gated(lambda self, x: x + self.gain * self.c(self.inner(x))),
    "one weight twice": gated(lambda self, x: x + self.c(self.a(x).tanh() * self.a(self.n(x)))),
    "detached": gated(lambda self, x: x + self.c(self.inner(x) * self.a(x).detach())),
    "in place": gated(in_place),
    "halves": gated(halves),
    "mixing first": gated(mixing_first),
    "transposed": gated(transposed),
    "by columns": gated(by_columns),
    "a shared expert": gated(shared_expert),
    "weights cast for each call": cast_for_each_call,
    "our MLP": Ours,
    "our gated MLP": lambda: Ours(activation="swiglu", normalization="RMSNorm", bias=False),
    "all that ours returns": lambda: Ours(return_bias=True, return_layernorm_output=True),
    "our parts": our_parts,
}


@pytest.mark.long
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
def test_the_inner_tensors_never_exist_whole(layer, autocast):
    assert most_rows(check_tiles(step(autocast), Tiny(LAYERS[layer]), steps=3), INNER) == 0


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_our_transformer_layer(dropout):
    def layer():
        options = {"attention_dropout": dropout, "hidden_dropout": dropout, "device": DEVICE}
        return te.TransformerLayer(WIDTH, 300, 4, attn_input_format="bshd", **options)

    assert most_rows(check_tiles(one_step, Tiny(layer), steps=3), 300) == 0


@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_own_transformer_layer(norm_first):
    def layer():
        return nn.TransformerEncoderLayer(WIDTH, 4, 300, batch_first=True, norm_first=norm_first)

    assert most_rows(check_tiles(one_step, Tiny(layer), steps=3), 300) == 0


@pytest.mark.cuda
@pytest.mark.parametrize("autocast", [False, True])
def test_tiles_read_weights_that_stream(autocast):
    def program(model):
        loss = step(autocast)(model)
        places.append(type(model.state_dict()["layers.1.mlp.0.weight"]) is torch.Tensor)
        return loss

    model, places = Tiny(lambda: Block(inner=1024), depth=4), []
    for layer in model.layers:
        layer.mlp.requires_grad_(False)
    assert most_rows(check_tiles(program, model, steps=3), 1024) == 0
    assert places == [True] * 3 + [False] * 3


@pytest.mark.cuda
def test_our_modules_on_tritons_kernels(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("NVTE_TRITON", "1")
    model = Tiny(lambda: Ours(activation="swiglu"))
    assert most_rows(check_tiles(one_step, model), INNER) == 0


def test_fp8_and_fused_weight_gradients_run_whole():
    def program(model):
        flat = give_main_grads(model.layers[0])
        with te.fp8_autocast(fp8_recipe=DelayedScaling()):
            ids = tokens(2, 160)
            loss = cross_entropy(model(ids), ids)
        loss.backward()
        return flat

    kinds = iter([Ours(fuse_wgrad_accumulation=True), Ours()])
    check_tiles(program, Tiny(lambda: next(kinds)), steps=2)


def input_written_later(self, x):
    x = x.flip(1)
    y = F.linear(x, self.a.weight.detach()).tanh()
    x.mul_(2).clamp_(-1, 1)
    return x + self.c(y)


UNTILED = {
    "mixing inside": lambda self, x: x + self.c(self.inner(x).cumsum(1) / 100),
    "noise": lambda self, x: x + self.c(F.rrelu(self.inner(x), training=True)),
    "dropout in place": lambda self, x: x + self.c(F.dropout(self.inner(x), 0.1, inplace=True)),
    "one gain a sequence": lambda self, x: x + self.c(self.inner(x) * x[:, :1, :1]),
    "a branch on the values": lambda self, x: x + self.c(y if (y := self.inner(x)).any() else -y),
    "a checkpoint": lambda self, x: x + self.c(checkpoint(self.inner, x, use_reentrant=False)),
    "a reentrant one": lambda self, x: x + self.c(checkpoint(self.inner, x, use_reentrant=True)),
    "an input that is written later": input_written_later,
}


@pytest.mark.long
@pytest.mark.parametrize("body", UNTILED)
def test_what_cannot_be_tiled_is_still_right(body):
    check_tiles(one_step, Tiny(gated(UNTILED[body])), steps=3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_gradient_checkpointing(reentrant):
    class Checkpointed(Tiny):
        def forward(self, tokens):
            x = self.embed(tokens)
            for layer in self.layers:
                x = checkpoint(layer, x, use_reentrant=reentrant)
            return self.head(self.norm(x))

    assert most_rows(check_tiles(one_step, Checkpointed(LAYERS["dropout"]), steps=3), INNER) == 0


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", ["each layer", "the model", "the loss"])
def test_beside_the_compiler(part):
    def program(model):
        torch.compiler.reset()
        compiled = functools.partial(torch.compile, backend="aot_eager")
        for layer in model.layers if part == "each layer" else ():
            layer.compile(backend="aot_eager")
        ids = tokens()
        logits = (compiled(model) if part == "the model" else model)(ids)
        loss = (compiled(cross_entropy) if part == "the loss" else cross_entropy)(logits, ids)
        loss.backward()
        return loss.detach()

    check_tiles(program, steps=2, compare=torch.testing.assert_close)


def test_each_hook_runs_once_and_sees_whole_tensors():
    def program(model):
        seen, layer = [], model.layers[0]
        layer.a.register_forward_hook(lambda module, args, y: seen.append(y.detach()))
        layer.b.register_forward_hook(lambda module, args, y: y * 2)
        layer.c.register_forward_pre_hook(lambda module, args: seen.append(args[0].mean().item()))
        layer.n.register_full_backward_hook(lambda module, dx, dy: seen.append((dx, dy)))
        layer.c.weight.register_hook(lambda gradient: seen.append(gradient.clone()))
        layer.a.bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        one_step(model)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return seen

    check_tiles(program, Tiny(Gated))


@pytest.mark.parametrize("layer", ["mixing first", "one weight twice"])
def test_an_optimizer_that_steps_inside_backward(layer):
    def update(parameter):
        parameter.data -= parameter.grad
        parameter.grad = None

    def program(model):
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(update)
        return [one_step(model) for _ in range(3)], dict(model.state_dict())

    check_tiles(program, Tiny(LAYERS[layer]))


def test_a_hook_may_replace_an_inner_gradient():
    def body(self, x):
        y = self.inner(x)
        y.register_hook(lambda gradient: gradient.clamp(-1e-5, 1e-5))
        return x + self.c(y)

    assert most_rows(check_tiles(one_step, Tiny(gated(body))), INNER) == 0


def test_an_error_in_a_layer_leaves_nothing_marked():
    inputs = []

    def body(self, x):
        inputs.append(x)
        return self.c(self.inner(x)[..., 1:])

    model = Tiny(gated(body))
    with tight(model), pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(tokens())
    assert type(inputs[0]) is torch.Tensor


@pytest.mark.parametrize("inner", [INNER, 1024])
def test_a_weight_that_changes_before_backward(inner):
    """A small one has a copy, but only the CPU can tell in time that it is needed."""

    def program(model):
        ids = tokens()
        loss = cross_entropy(model(ids), ids)
        model.layers[0].mlp[0].weight.data.mul_(2)
        loss.backward()

    is_in_time = DEVICE == "cpu" and inner == INNER
    with contextlib.nullcontext() if is_in_time else pytest.raises(RuntimeError, match="too late"):
        check_tiles(program, Tiny(lambda: Block(inner=inner)))


def test_recompute_false_defers_nothing():
    model = Tiny()
    with tight(model, recompute=False) as shapes:
        assert type(model(tokens())) is torch.Tensor
    assert not shapes


@pytest.mark.long
@pytest.mark.parametrize("layer", ["dropout", "a layer scale", "transposed", "our MLP"])
def test_inexact_runs_are_close_to_the_untouched_and_equal_to_each_other(layer):
    model = Tiny(LAYERS[layer])
    check_tiles(one_step, model, compare=torch.testing.assert_close, exact=False)
    runs = []
    for ballast in (0, 2**24):
        _held = torch.ones(ballast, device=DEVICE)
        torch.manual_seed(1)
        with tight(twin := copy.deepcopy(model), exact=False):
            runs.append([[one_step(twin), gradients(twin)] for _ in range(3)])
    assert_same(runs[1], runs[0])


def test_inexact_sums_of_bfloat16_are_kept_in_float32():
    """Sums in bfloat16 over these 32 tiles would be several times as far from the truth."""

    def head_gradient(model):
        ids = torch.arange(2048, device=DEVICE).view(1, -1) % 7
        cross_entropy(model(ids).float(), ids).backward()
        return model.head.weight.grad.float()

    model = Tiny().bfloat16()
    whole = head_gradient(copy.deepcopy(model))
    with tight(model, exact=False):
        assert (head_gradient(model) - whole).norm() < 3e-4 * whole.norm()
