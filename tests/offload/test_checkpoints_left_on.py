"""Under a memory budget the plan takes the place of checkpoints, and no bit changes."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import transformer_engine.pytorch as te
from tests.offload.stock import start_measuring
from tests.support import (
    DEVICE,
    MIB,
    WIDTH,
    Block,
    assert_no_hooks,
    assert_same,
    gradients,
    loss_of,
    randn,
)
from transformer_engine.common.recipe import DelayedScaling

pytestmark = pytest.mark.filterwarnings("ignore:.*memory_budget", "ignore:Offloading is on")
DEPTH = 3
plain = functools.partial(checkpoint, use_reentrant=False)
reentrant = functools.partial(checkpoint, use_reentrant=True)
selective = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])


class Layer(Block):
    """Uses a second input twice, as cross-attention does, and has dropout."""

    def __init__(self):
        super().__init__(dropout=0.1)
        self.key, self.value = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.around = lambda function, *args: function(*args)

    def body(self, x, memory):
        return super().forward(x) + self.key(memory) * self.value(memory)

    def forward(self, x, memory):
        return self.around(functools.partial(Layer.body, self), x, memory)


class Model(nn.Module):
    def __init__(self, call=lambda self, i, *args: self.layers[i](*args), inside=None, layer=Layer):
        super().__init__()
        self.layers = nn.ModuleList(layer() for _ in range(DEPTH))
        self.head, self.call = nn.Linear(WIDTH, 4 * WIDTH), call
        for each in self.layers if inside else ():
            each.around = inside
        self.to(DEVICE)

    def one_layer(self, index, *args):
        return self.layers[index](*args)

    def loss(self, x):
        return loss_of(self.head(x))

    def forward(self, x):
        memory = x.sin()
        for index in range(DEPTH):
            x = self.call(self, index, x, memory)
        return self.loss(x)


def around(checkpoint, **options):
    return lambda: Model(lambda self, i, *args: checkpoint(self.layers[i], *args, **options))


def wrapped(kind, part=None):
    def make():
        model = Model(lambda self, i, x, memory: self.layers[i](x, memory=memory))
        check = lambda module: isinstance(module, part or Layer)  # noqa: E731
        wrap = functools.partial(wrappers.checkpoint_wrapper, checkpoint_impl=kind)
        wrappers.apply_activation_checkpointing(model, wrap, check)
        return model

    return make


def train(model, steps=3, needs_gradient=True):
    """Returns the results, and how often each kind of module has begun to run in a step."""
    calls, results = [], []
    for module in model.modules():
        if type(module) is nn.LayerNorm or module is model.head:
            module.register_forward_pre_hook(lambda module, _: calls.append(type(module)))
    torch.manual_seed(1)
    for _ in range(steps):
        x = randn(grad=needs_gradient)
        loss = model(x)
        loss.backward()  # which accumulates
        results += [loss.detach(), x.grad, gradients(model), randn(4)]
    results.append(dict(model.named_buffers()))
    return results, {kind: calls.count(kind) / steps for kind in calls}


def runs_under_a_budget(model, needs_gradient=True, **options):
    """Checks the bits against an untouched copy's, and returns the runs of each layer in a step."""
    expected, _ = train(copy.deepcopy(model), needs_gradient=needs_gradient)
    with te.enable_offload(model, **options):
        results, runs = train(model, needs_gradient=needs_gradient)
    assert_same(results, expected)
    assert_no_hooks()
    return runs[nn.LayerNorm] / DEPTH


BYPASSED = {
    "around": around(plain),
    "reentrant, around": around(reentrant),
    "selective": around(plain, context_fn=selective),
    "ours": around(te.checkpoint),
    "ours, not reentrant": around(te.checkpoint, use_reentrant=False),
    "around its call": lambda: Model(lambda self, i, *args: plain(self.layers[i].__call__, *args)),
    "a closure": lambda: Model(
        lambda self, i, x, m: reentrant(lambda *a: self.layers[i](*a), x, m)
    ),
    "the model's method": lambda: Model(lambda self, *args: plain(self.one_layer, *args)),
    "inside": lambda: Model(inside=plain),
    "reentrant, inside": lambda: Model(inside=reentrant),
    "both": lambda: Model(lambda self, i, *args: reentrant(self.layers[i], *args), inside=plain),
    "torch's wrapper": wrapped(wrappers.CheckpointImpl.NO_REENTRANT),
    "torch's reentrant wrapper": wrapped(wrappers.CheckpointImpl.REENTRANT),
    "torch's wrapper on a part": wrapped(wrappers.CheckpointImpl.NO_REENTRANT, nn.LayerNorm),
}


@pytest.mark.filterwarnings("ignore:Please specify")
@pytest.mark.parametrize("budget", ["auto", MIB])
@pytest.mark.parametrize("form", BYPASSED)
def test_no_layer_runs_twice_and_no_bit_changes(form, budget):
    assert runs_under_a_budget(BYPASSED[form](), memory_budget=budget) == 1


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_loop_that_is_not_the_models_own(is_reentrant):
    outcomes, model, x = (
        [],
        nn.Sequential(*(Block() for _ in range(4))).to(DEVICE),
        randn(grad=True),
    )
    for twin in (copy.deepcopy(model), model):
        runs = []
        twin[0].register_forward_pre_hook(lambda *_, runs=runs: runs.append(1))
        with te.enable_offload(twin) if twin is model else contextlib.nullcontext():
            y = torch.utils.checkpoint.checkpoint_sequential(twin, 2, x, use_reentrant=is_reentrant)
            loss_of(y).backward()
        assert len(runs) == (1 if twin is model else 2)
        outcomes.append(gradients(twin))
    assert_same(*outcomes)


def test_fp8_scales_are_those_of_the_checkpointed_run():
    class InFp8(Layer):
        def __init__(self):
            super().__init__()
            self.key = te.Linear(WIDTH, WIDTH)

        def body(self, x, memory):
            with te.fp8_autocast(fp8_recipe=recipe):
                return super().body(x, memory)

        forward = body

    recipe = DelayedScaling(amax_history_len=4)
    model = Model(lambda self, i, *args: plain(self.layers[i], *args), layer=InFp8)
    assert runs_under_a_budget(model) == 1


# The checkpoints that are kept


def in_bfloat16():
    return torch.autocast(DEVICE, torch.bfloat16), torch.autocast(DEVICE, torch.bfloat16)


def with_inputs_on_the_host(function, *args):
    with torch.autograd.graph.save_on_cpu():
        return plain(function, *args)


class WithStatistics(Layer):
    def __init__(self):
        super().__init__()
        self.key = nn.BatchNorm1d(WIDTH)


KEPT = {
    "a context of its own": around(plain, context_fn=in_bfloat16),
    "another's hooks": lambda: Model(inside=with_inputs_on_the_host),
    "a batch norm": lambda: Model(inside=plain, layer=WithStatistics),
    "a batch norm, in ours": lambda: Model(inside=te.checkpoint, layer=WithStatistics),
}


@pytest.mark.filterwarnings("ignore:Some tensors are kept")
@pytest.mark.parametrize("form", KEPT)
def test_a_checkpoint_that_does_more_than_save_memory_is_kept(form):
    assert runs_under_a_budget(KEPT[form]()) == 2


@pytest.mark.parametrize("options", [{"recompute": False}, {"activation_budget": "50%"}])
def test_other_budgets_leave_checkpoints_alone(options):
    assert runs_under_a_budget(around(plain)(), **options) == 2


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint_with_frozen_inputs_still_trains_nothing():
    model = around(reentrant)()
    runs_under_a_budget(model, needs_gradient=False)
    assert set(gradients(model)) == {"head.weight.grad", "head.bias.grad"}


def test_a_function_that_leaves_its_graph_to_the_second_run_raises():
    model = Model(inside=lambda function, x, m: x + reentrant(lambda x: function(x, m).detach(), x))
    with te.enable_offload(model), pytest.raises(RuntimeError, match="recompute=False"):
        train(model)


def test_pieces_of_a_layer_stay_checkpointed():
    def in_pieces(function, *args):
        return torch.cat([plain(function, *piece) for piece in zip(*(a.chunk(4) for a in args))])

    assert runs_under_a_budget(Model(inside=in_pieces)) == 4 + 3


def test_chunks_of_the_loss_and_other_models_stay_checkpointed():
    class Chunked(Model):
        def loss(self, x):
            return sum(plain(lambda x: loss_of(self.head(x)), chunk) for chunk in x.chunk(4))

    model, other = Chunked(inside=plain), around(plain)()
    with te.enable_offload(model):
        assert train(model)[1] == {nn.LayerNorm: DEPTH, nn.Linear: 2 * 4}
        assert train(other)[1][nn.LayerNorm] == 2 * DEPTH


def test_an_error_in_a_layer_and_removal_leave_checkpoints_as_they_were():
    model, other = Model(inside=plain), Model(inside=reentrant)
    with te.enable_offload(model):
        with pytest.raises(RuntimeError, match="shape"):
            model(randn(8, 3, grad=True))
        assert train(other)[1][nn.LayerNorm] == 2 * DEPTH
    assert train(model)[1][nn.LayerNorm] == 2 * DEPTH


class Scan(Layer):
    """Saves 6 MiB, in tensors that are too small to move."""

    def body(self, x, memory):
        state = self.norm(x)[:256]
        for _ in range(96):
            state = state.sin()
        return x + state.mean(0)

    def forward(self, x, memory):
        return plain(self.body, x, memory)


class Unrepeatable(Scan):
    """Saves as much, in tensors that come from the host."""

    def body(self, x, memory):
        x = self.norm(x)
        for _ in range(24):
            x = x * (1 + torch.rand(x.shape) / 100).to(x.device)
        return x


@pytest.mark.cuda
@pytest.mark.parametrize(("layer", "host_budget"), [(Scan, "1GiB"), (Unrepeatable, "4MiB")])
def test_checkpoints_are_kept_if_they_free_what_no_plan_could(layer, host_budget):
    class Deep(Model):
        def forward(self, x):
            for each in self.layers:
                x = each(x, None)
            return loss_of(x)

    model = Deep()
    model.layers = nn.ModuleList(layer() for _ in range(16)).to(DEVICE)
    expected, _ = train(copy.deepcopy(model))
    budget = start_measuring() + 48 * MIB
    with te.enable_offload(model, memory_budget=budget, host_budget=host_budget) as handle:
        results, runs = train(model)
        assert torch.cuda.max_memory_allocated() <= budget
        assert handle.report().to_dict()["offloaded_bytes"] <= 4 * MIB
    assert_same(results, expected)
    assert runs[nn.LayerNorm] == 2 * 16 - 2 / 3, "all but two layers of the first step ran twice"


# Stock models


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("family", ["llama", "bart"])
def test_transformers_checkpointing(family, is_reentrant):
    from tests.offload import families

    model, batch = families.model_of(family).to(DEVICE), families.batch_of(family, DEVICE)
    model.activation_checkpointing_enable({"use_reentrant": is_reentrant})
    check_stock_model(model, lambda model: model(**batch).loss)


def test_diffusers_checkpointing():
    model = pytest.importorskip("diffusers").UNet2DConditionModel(
        block_out_channels=(32, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=32,
    )
    model.to(DEVICE).enable_gradient_checkpointing()
    image, text = randn(2, 4, 16, 16), randn(2, 8, 32)
    check_stock_model(model, lambda model: loss_of(model(image, 10, text).sample))


def check_stock_model(model, loss_of):
    outcomes = []
    for twin in (copy.deepcopy(model), model):
        runs = []
        with te.enable_offload(twin) if twin is model else contextlib.nullcontext() as handle:
            for layer in handle.layers if handle else ():
                for part in layer.modules():
                    part.register_forward_pre_hook(lambda *_, runs=runs: runs.append(1))
            torch.manual_seed(1)
            loss = loss_of(twin)
            in_forward = len(runs)
            loss.backward()
        outcomes.append([loss, gradients(twin)])
    assert_same(*outcomes)
    assert len(runs) == in_forward > 0


@pytest.mark.simulated
@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_layers_that_need_tiles_fit_in_every_step(is_reentrant):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 1024, "intermediate_size": 8192, "num_attention_heads": 8}
    config = transformers.LlamaConfig(vocab_size=512, num_hidden_layers=3, **sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.activation_checkpointing_enable({"use_reentrant": is_reentrant})
    model.to_empty(device="cuda").train().model.layers.requires_grad_(False)
    tokens = torch.zeros(1, 98304, dtype=torch.long, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        model(tokens, labels=tokens).loss.backward()
    with te.enable_offload(model):
        for _ in range(3):
            model(tokens, labels=tokens).loss.backward()
