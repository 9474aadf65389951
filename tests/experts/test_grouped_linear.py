"""``GroupedLinear`` against one ``Linear`` for each expert."""

import contextlib
import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import transformer_engine.pytorch as te
from tests.support import DEVICE, assert_same, give_main_grads, randn, simcuda
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling
from transformer_engine.pytorch.compute import grouped

SPLITS = [5, 0, 19, 1]
RECIPES = {"delayed": DelayedScaling(amax_history_len=3), "current": Float8CurrentScaling()}


class Separate(nn.ModuleList):
    def forward(self, x, splits, **options):
        return torch.cat([fc(run, **options) for fc, run in zip(self, x.split(splits))])


def pair(sizes=(32, 48), fp8_weights=False, **options):
    """A grouped module, and separate ones with the same values."""
    models = []
    for make in (
        lambda: te.GroupedLinear(len(SPLITS), *sizes, device=DEVICE, **options),
        lambda: Separate(te.Linear(*sizes, device=DEVICE, **options) for _ in SPLITS),
    ):
        torch.manual_seed(0)
        with te.fp8_model_init(fp8_weights):
            models.append(make())
        for bias in (p for p in models[-1].parameters() if p.dim() == 1):
            nn.init.normal_(bias)
    return models


def step(model, splits=SPLITS, context=contextlib.nullcontext, dtype=None, **options):
    torch.manual_seed(sum(splits))
    weight = next(model.parameters())
    x = randn(sum(splits), weight.size(1), dtype=dtype or weight.dtype, grad=True)
    model.zero_grad()
    with context():
        y = model(x, splits, **options)
    y.backward(torch.randn_like(y))
    return y, x.grad, [p.grad for p in model.parameters()]


def assert_near(actual, expected):
    """The grouped kernel's result is rounded before a bias is added."""
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("splits", [SPLITS, [0, 0, 0, 0], [0, 0, 0, 7]])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("sizes", [(32, 48), (13, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_values_and_gradients(dtype, sizes, bias, splits):
    ours, separate = pair(sizes, params_dtype=dtype, bias=bias)
    compare = torch.testing.assert_close if dtype == torch.float32 else assert_near
    compare(step(ours, splits), step(separate, splits))


def test_under_autocast():
    autocast = functools.partial(torch.autocast, DEVICE, torch.bfloat16)
    ours, separate = (step(model, context=autocast) for model in pair())
    assert ours[0].dtype == torch.bfloat16
    assert_near(ours, separate)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("frozen", [{0, 3}, {0, 2, 4, 6}, {*range(8)}])
def test_frozen_parameters_get_no_gradient(frozen, dtype):
    models = pair(params_dtype=dtype)
    for model in models:
        for index, parameter in enumerate(model.parameters()):
            parameter.requires_grad_(index not in frozen)
    assert_near(*map(step, models))


def test_an_input_that_needs_no_gradient_saves_no_weight():
    model, saved = pair()[0], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(randn(25, 32), SPLITS).sum().backward()
    assert [t.shape for t in saved] == [(25, 32)] and model.weight2.grad.any()


@pytest.mark.parametrize("recipe", [None, "delayed"])
def test_fused_gradients_go_to_each_experts_main_grad(recipe):
    context = functools.partial(te.fp8_autocast, bool(recipe), fp8_recipe=RECIPES.get(recipe))
    totals = []
    for model in pair(params_dtype=torch.bfloat16, fuse_wgrad_accumulation=True):
        totals.append(give_main_grads(model).fill_(torch.nan))
        step(model, context=context, is_first_microbatch=True)
        step(model, [4, 0, 0, 9], context=context, is_first_microbatch=False)
        assert all(p.grad_added_to_main_grad for p in model.parameters() if p.dim() == 2)
    assert_same(*totals)
    assert [each.any().item() for each in totals[0].chunk(4)] == [True, False, True, True]


@pytest.mark.parametrize("fp8_weights", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_in_fp8_each_expert_has_its_own_scales(recipe, fp8_weights):
    context = functools.partial(te.fp8_autocast, fp8_recipe=RECIPES[recipe])
    ours, separate = pair(params_dtype=torch.bfloat16, fp8_weights=fp8_weights)
    for splits in (SPLITS, [0, 16, 3, 0], [0, 0, 0, 0], SPLITS):
        assert_same(step(ours, splits, context), step(separate, splits, context))
    for way in ("scaling_fwd", "scaling_bwd") if recipe == "delayed" else ():
        expected = torch.cat([fc.fp8_meta[way].amax_history for fc in separate], 1)
        assert_same(ours.fp8_meta[way].amax_history, expected)


@pytest.mark.parametrize("recipe", RECIPES)
def test_saving_the_original_input_changes_no_bit(recipe):
    context = functools.partial(te.fp8_autocast, fp8_recipe=RECIPES[recipe])
    casts, originals, saved = pair()[0], pair()[0], set()
    originals.save_original_input = True
    for _ in range(2):
        expected = step(casts, context=context)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved.add(t.dtype) or t, lambda t: t
        ):
            assert_same(step(originals, context=context), expected)
    assert saved == {torch.float32}


def test_calibration_records_amaxes_and_changes_no_result():
    calibrating = functools.partial(te.fp8_autocast, False, True, RECIPES["delayed"])
    ours, separate = pair(params_dtype=torch.bfloat16)
    assert_same(step(ours, context=calibrating), step(ours))
    step(separate, context=calibrating)
    expected = torch.cat([fc.fp8_meta["scaling_fwd"].scale for fc in separate])
    assert_same(ours.fp8_meta["scaling_fwd"].scale, expected)
    assert expected[0] != 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_fp8_under_a_checkpoint(reentrant):
    class Checkpointed(te.GroupedLinear):
        def forward(self, *arguments):
            return checkpoint(super().forward, *arguments, use_reentrant=reentrant)

    plain = pair()[0]
    again = Checkpointed(4, 32, 48, device=DEVICE)
    again.load_state_dict(plain.state_dict())
    context = functools.partial(te.fp8_autocast, fp8_recipe=RECIPES["delayed"])
    for _ in range(3):
        assert_same(step(again, context=context), step(plain, context=context))


def test_keys_and_resuming():
    context = functools.partial(te.fp8_autocast, fp8_recipe=RECIPES["delayed"])
    model = pair()[0]
    names = [f"{kind}{i}" for i in range(4) for kind in ("weight", "bias")]
    assert list(model.state_dict()) == [*names, "_extra_state"]
    assert not model.fp8_meta["fp8_checkpoint"]
    step(model, context=context)
    stored = pickle.loads(bytes(model.state_dict()["_extra_state"].tolist()))
    assert stored["extra_fp8_variables"]["num_gemms"] == 4 and len(stored["scale_fwd"]) == 12
    loaded = te.GroupedLinear(4, 32, 48, device=DEVICE)
    loaded.load_state_dict(model.state_dict())
    assert loaded.fp8_meta["fp8_checkpoint"] and loaded.fp8_meta["recipe"].amax_history_len == 3
    copies = loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert_same(
        [step(each, context=context) for each in copies], [step(model, context=context)] * 3
    )


def test_returned_biases_leading_dimensions_and_splits_as_a_tensor():
    model = pair(return_bias=True)[0]
    x = randn(5, 5, 32)
    y, biases = model(x, torch.tensor(SPLITS, device=DEVICE))
    assert y.shape == (5, 5, 48) and all(a is b for a, b in zip(biases, [model.bias0, model.bias1]))
    torch.testing.assert_close(y[0], x[0] @ model.weight0.T)
    _, biases = te.GroupedLinear(4, 32, 8, bias=False, return_bias=True, device=DEVICE)(x, SPLITS)
    assert [bias.numel() for bias in biases] == [0] * 4


@pytest.mark.parametrize(("mode", "shape"), [("column", (24, 32)), ("row", (48, 16))])
def test_tensor_parallelism_shards_the_weights_and_needs_no_group(mode, shape):
    model = te.GroupedLinear(4, 32, 48, tp_size=2, parallel_mode=mode, bias=False, device=DEVICE)
    assert model.weight3.shape == shape and model.weight3.partition_dim == (mode == "row")
    assert step(model)[0].shape == (25, shape[0])


def test_it_can_be_built_on_the_meta_device():
    model = te.GroupedLinear(4, 32, 48, device="meta")
    model.reset_parameters()
    assert model.weight3.std().item() == pytest.approx(0.023, rel=0.1) and not model.bias3.any()


@pytest.mark.simulated
class TestTheGroupedKernel:
    def kernels(self, model, **options):
        with simcuda.trace() as spans:
            results = step(model, **options)
        names = [span.name for span in spans]
        return results, names.count("aten::_grouped_mm"), names.count("aten::mm")

    def test_it_runs_all_three_gemms_in_bfloat16_alone(self):
        assert self.kernels(pair(params_dtype=torch.bfloat16, bias=False)[0])[1:] == (3, 0)
        assert self.kernels(pair(params_dtype=torch.float16, bias=False)[0])[1] == 0

    def test_large_weights_are_not_copied_for_it(self, monkeypatch):
        model = pair(params_dtype=torch.bfloat16, bias=False)[0]
        expected = step(model)
        monkeypatch.setattr(grouped, "_LARGEST_STACKED", model.weight0.nbytes - 1)
        results, *counts = self.kernels(model)
        assert counts == [1, 6]
        assert_same(results, expected)

    def test_it_takes_an_input_and_a_gradient_at_any_address(self):
        ours, separate = pair(params_dtype=torch.bfloat16, bias=False)
        buffer = randn(25 * 48 + 1, dtype=torch.bfloat16)[1:]
        x, dy = buffer[: 25 * 32].view(25, 32).requires_grad_(), buffer.view(25, 48)
        assert_same(
            *(torch.autograd.grad(m(x, SPLITS), [x, *m.parameters()], dy) for m in (ours, separate))
        )


@pytest.mark.parametrize(
    ("splits", "error", "message"),
    [
        ([5, 20], ValueError, r"each of num_gemms \(4\)"),
        ([26, -1, 0, 0], ValueError, "0 or more"),
        ([5, 0, 19, 0], ValueError, "adds up to 24 rows, but the input has 25"),
        ([5.0, 0, 19, 1], TypeError, "whole number"),
        (25, TypeError, "whole number"),
    ],
)
def test_bad_splits_are_explained(splits, error, message):
    with pytest.raises(error, match=message):
        pair()[0](randn(25, 32), splits)


@pytest.mark.simulated
@pytest.mark.parametrize("delays", [False, True])
def test_splits_on_the_device_give_the_same_bits_and_are_checked_there(delays):
    model = te.GroupedLinear(4, 32, 16, dtype=torch.bfloat16, delay_wgrad_compute=delays)
    x = randn(25, 32, dtype=torch.bfloat16, grad=True)

    def run(splits):
        y = model(x, splits)
        y.backward(y.detach())
        model.backward_dw()
        results = [y, x.grad, *(parameter.grad for parameter in model.parameters())]
        x.grad = None
        model.zero_grad()
        return results

    assert_same(run(torch.tensor([0, 5, 0, 20], device=DEVICE)), run([0, 5, 0, 20]))
    for wrong in ([5, 0, 19, 0], [26, -1, 0, 0]):
        with pytest.raises(RuntimeError, match="add up to the input's 25 rows"):
            run(torch.tensor(wrong, device=DEVICE))


def test_bad_options_are_explained():
    with pytest.raises(ValueError, match="1 or more"):
        te.GroupedLinear(0, 8, 8)
    with pytest.raises(ValueError, match="bias=False"):
        te.GroupedLinear(2, 8, 8, tp_size=2, parallel_mode="column")
    for name in ("single_grouped_weight", "single_grouped_bias"):
        with pytest.raises(NotImplementedError, match=name):
            te.GroupedLinear(2, 8, 8, **{name: True})
        assert te.GroupedLinear(2, 8, 8, use_grouped_tensor=True, **{name: False}).num_gemms == 2
    for name in ("out", "dgrad_out"):
        with pytest.raises(NotImplementedError, match=f"^{name} is not supported"):
            pair()[0](randn(25, 32), [25, 0, 0, 0], **{name: randn(25, 32)})
