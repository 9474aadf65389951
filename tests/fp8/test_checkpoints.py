"""FP8 under every kind of activation checkpoint gives the bits that it gives without one."""

import contextlib
import copy
import functools
import gc
import weakref

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import transformer_engine.pytorch as te
from tests.support import (
    Hooked,
    assert_same,
    gpt_layer,
    gradients,
    loss_of,
    randn,
    run_python,
    stack,
)
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling

DELAYED = DelayedScaling(amax_history_len=4)


class HomeMade(torch.autograd.Function):
    """A reentrant checkpoint, as other libraries write their own."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, dy):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(x).backward(dy)
        return None, x.grad


class WithoutContext(HomeMade):
    """Its forward gets no ``ctx`` to leave a tape on."""

    @staticmethod
    def forward(function, x):
        return function(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.function = inputs[0]
        ctx.save_for_backward(inputs[1])


def marked(function, x, checkpoint=WithoutContext.apply):
    """As Megatron uses a checkpoint of its own."""
    fp8 = te.fp8.FP8GlobalStateManager
    again = te.fp8_autocast(fp8.is_fp8_enabled(), fp8_recipe=fp8.get_fp8_recipe())
    runs = [(contextlib.nullcontext(), False), (again, True)]

    def run(x):
        context, is_second = runs.pop(0)
        with context, te.distributed.activation_recompute_forward(True, is_second):
            return function(x)

    return checkpoint(run, x)


def under_other_hooks(function, x):
    def run(x):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
            y = function(x)
        return y.clamp_min(-torch.inf)  # so that the checkpoint has something to make again

    return KINDS["non-reentrant"](run, x)


KINDS = {
    "ours": te.checkpoint,
    "ours, non-reentrant": functools.partial(te.checkpoint, use_reentrant=False),
    "reentrant": functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=True),
    "non-reentrant": functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False),
    "home-made": HomeMade.apply,
}
EACH_KIND = pytest.mark.parametrize("checkpoint", KINDS.values(), ids=KINDS)
RECIPES = pytest.mark.parametrize(
    "recipe", [DELAYED, Float8CurrentScaling()], ids=["delayed", "current"]
)


def directly(function, x):
    return function(x)


def scales_of(model):
    metas = (getattr(module, "fp8_meta", {}) for module in model.modules())
    return [vars(history) for meta in metas for key, history in meta.items() if key != "recipe"]


def trained(model, forward, checkpoint):
    """Two microbatches are in flight, so the scales move between a forward and its backward."""
    twin, results = copy.deepcopy(model), []
    torch.manual_seed(1)
    for step in range(3):
        inputs = [(randn(16, 2, 32) * (step + n)).requires_grad_() for n in (1, 5)]
        for loss in [loss_of(forward(twin, x, checkpoint)) for x in inputs]:
            loss.backward()
        results.append(copy.deepcopy([gradients(twin), scales_of(twin), [x.grad for x in inputs]]))
        twin.zero_grad()
    return results


def check(model, forward, checkpoint):
    assert_same(trained(model, forward, checkpoint), trained(model, forward, directly))


def layer_by_layer(model, x, checkpoint, recipe=DELAYED):
    with te.fp8_autocast(fp8_recipe=recipe):
        for layer in model:
            x = checkpoint(layer, x)
    return x


def perceptrons():
    return stack(lambda: te.LayerNormMLP(32, 32), 2)


@RECIPES
@pytest.mark.parametrize("checkpoint", [*KINDS.values(), marked], ids=[*KINDS, "marked"])
def test_the_context_is_outside(checkpoint, recipe):
    model = nn.Sequential(gpt_layer(32), te.Linear(32, 32).eval())
    check(model, functools.partial(layer_by_layer, recipe=recipe), checkpoint)


@RECIPES
@EACH_KIND
def test_the_context_is_inside(checkpoint, recipe):
    def forward(model, x, checkpoint):
        return checkpoint(lambda x: layer_by_layer(model, x, directly, recipe), x)

    check(perceptrons(), forward, checkpoint)


@EACH_KIND
@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("inner", [kind for kind in KINDS if "," not in kind])
def test_checkpoints_nest(checkpoint, inner):
    def forward(model, x, outer):
        chosen = directly if outer is directly else KINDS[inner]
        with te.fp8_autocast(fp8_recipe=DELAYED):
            return outer(lambda x: chosen(model[1], model[0](x)).sin(), x)

    check(perceptrons(), forward, checkpoint)


@EACH_KIND
def test_a_shared_module_has_its_scales_updated_once(checkpoint):
    frozen = te.Linear(32, 32).requires_grad_(False)  # or the order of sums would differ
    check(nn.Sequential(frozen, frozen), layer_by_layer, checkpoint)


@EACH_KIND
def test_each_call_keeps_its_own_precision_wherever_backward_is_called(checkpoint):
    def block(x):
        y = module(x)
        with te.fp8_autocast(fp8_recipe=Float8CurrentScaling()):
            return module(y)

    def gradient(checkpoint):
        y = checkpoint(block, x := start.clone().requires_grad_())
        with te.fp8_autocast():
            loss_of(y).backward()
        return x.grad

    module, start = te.Linear(32, 32), randn(16, 32)
    expected = gradient(directly)
    assert_same(gradient(checkpoint), expected)


@EACH_KIND
def test_a_retained_graph_runs_again(checkpoint):
    def gradient(checkpoint):
        x = start.clone().requires_grad_()
        loss = loss_of(layer_by_layer(copy.deepcopy(model), x, checkpoint))
        for retain in (True, False):
            loss.backward(retain_graph=retain)
        return x.grad

    model, start = perceptrons(), randn(16, 32)
    assert_same(gradient(checkpoint), gradient(directly))


@pytest.mark.parametrize("has_gradients", [False, True], ids=["evaluation", "skipped backward"])
def test_a_marked_first_run_that_gets_no_second_is_forgotten(has_gradients):
    def forward(model, x, checkpoint):
        with torch.set_grad_enabled(has_gradients):
            layer_by_layer(model, x * 9, checkpoint)
        return layer_by_layer(model, x, checkpoint)

    check(perceptrons(), forward, functools.partial(marked, checkpoint=HomeMade.apply))


@RECIPES
@EACH_KIND
def test_a_second_run_uses_the_cached_weight_of_its_first(checkpoint, recipe):
    def forward(model, x, checkpoint):
        def run(x, is_first):
            with te.fp8_autocast(fp8_recipe=recipe):
                return checkpoint(functools.partial(model, is_first_microbatch=is_first), x)

        return run(run(run(run(x, True), False), True), False)

    module = te.Linear(32, 32).requires_grad_(False)
    module.register_forward_hook(lambda *args: args[-1] * 9)
    check(module, forward, checkpoint)


@RECIPES
@pytest.mark.parametrize("kind", ["ours", "non-reentrant"])
def test_a_selective_checkpoint_keeps_the_products(recipe, kind):
    kept = [torch.ops.aten.mm.default, torch.ops.aten._scaled_mm.default]
    contexts = functools.partial(torch.utils.checkpoint.create_selective_checkpoint_contexts, kept)
    selective = functools.partial(KINDS[kind], context_fn=contexts)
    check(perceptrons(), functools.partial(layer_by_layer, recipe=recipe), selective)


def test_a_checkpoint_from_before_fp8_was_ever_on_is_repeated_without_it(tmp_path):
    program = """
import torch, transformer_engine.pytorch as te
from torch.utils.checkpoint import checkpoint
module = te.Linear(32, 32)
x = torch.randn(16, 32, device=module.weight.device, requires_grad=True)
expected = torch.autograd.grad(module(x).square().sum(), x)[0]
losses = [checkpoint(module, x, use_reentrant=mode).square().sum() for mode in (True, False)]
for loss in losses:
    with te.fp8_autocast():
        loss.backward()
    assert torch.equal(x.grad, expected)
    x.grad = None
"""
    (tmp_path / "program.py").write_text(program)
    run_python(tmp_path / "program.py")


def test_no_grad_that_a_reentrant_checkpoint_hid_is_reported():
    def block(x):
        with torch.no_grad():
            layer_by_layer(model, x * 8, directly)
        return layer_by_layer(model, x, directly)

    model = perceptrons()
    y = KINDS["reentrant"](block, randn(16, 32, grad=True))
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        y.sum().backward()


def test_other_saved_tensor_hooks_do_not_hide_a_checkpoint():
    check(perceptrons(), layer_by_layer, under_other_hooks)


def test_the_checkpoint_that_works_through_module_hooks():
    from torch.distributed._composable import checkpoint

    model = perceptrons()
    expected = trained(model, layer_by_layer, directly)

    def forward(twin, x, _):
        for layer in (layer for layer in twin if not layer._forward_hooks):
            checkpoint(layer)
        return layer_by_layer(twin, x, directly)

    assert_same(trained(model, forward, None), expected)


@pytest.mark.filterwarnings("ignore:activation_budget")
@pytest.mark.parametrize("kind", ["ours", "reentrant", "non-reentrant"])
def test_beside_offloading(kind):
    def run(**options):
        layers = copy.deepcopy(model)
        runner = Hooked(layers, **options)
        for _ in range(3):
            with te.fp8_autocast():
                loss = loss_of(runner(x))
            loss.backward()
        return gradients(layers)

    class Layer(te.LayerNormMLP):
        def forward(self, x):
            return KINDS[kind](super().forward, x).sin()

    model, x = stack(lambda: Layer(64, 64), 4), randn(grad=True)
    assert_same(run(activation_budget="50%"), run())


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_evaluation_inside_a_reentrant_checkpoint_leaves_the_scales_alone():
    model = perceptrons()
    with torch.no_grad():
        KINDS["reentrant"](lambda x: layer_by_layer(model, x, directly), randn(16, 32, grad=True))
    assert all((history["scale"] == 1).all() for history in scales_of(model))


@EACH_KIND
def test_a_tape_dies_with_its_graph(checkpoint):
    model = perceptrons()
    layer_by_layer(model, randn(16, 32), directly)
    scales = weakref.ref(model[0].fp8_meta["scaling_fwd"].scale._base)
    y = layer_by_layer(model, randn(16, 32, grad=True), checkpoint)
    assert scales() is not None
    del y
    gc.collect()
    assert scales() is None


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_checkpoint_that_cannot_be_followed_is_refused(is_inside):
    model, x = perceptrons().eval(), randn(16, 32, grad=True)
    if is_inside:
        y = WithoutContext.apply(lambda x: layer_by_layer(model, x, directly), x)
    else:
        y = layer_by_layer(model, x, WithoutContext.apply)
    with pytest.raises(RuntimeError, match="pytorch.checkpoint"):
        y.sum().backward()


def test_a_second_run_with_more_calls_is_refused():
    module, counts = te.Linear(32, 32), [2, 1]
    with te.fp8_autocast():
        y = HomeMade.apply(
            lambda x: nn.Sequential(*[module] * counts.pop())(x), randn(16, 32, grad=True)
        )
    with pytest.raises(RuntimeError, match="more often"):
        y.sum().backward()
