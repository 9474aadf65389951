import functools
import io

import pytest
import torch

import transformer_engine.pytorch as te
from tests.support import (
    DEVICE,
    assert_same,
    check_offloading,
    give_main_grads,
    gpt_layer,
    gradients,
    loss_of,
    randn,
    simcuda,
    stack,
)
from transformer_engine.cli import gpt, text
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling, Format

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
RECIPES = pytest.mark.parametrize(
    "recipe",
    [DelayedScaling(amax_history_len=4), Float8CurrentScaling()],
    ids=["delayed", "current"],
)


def in_fp8(recipe, module, *args, **kwargs):
    with te.fp8_autocast(fp8_recipe=recipe):
        return module(*args, **kwargs)


def rounded(x, dtype):
    scale = torch.finfo(dtype).max / x.abs().max()
    return (x.detach() * scale).to(dtype).float() / scale


@RECIPES
@pytest.mark.parametrize("sizes", [(32, 48, 16), (7, 21, 10)], ids=["aligned", "padded"])
def test_all_three_gemms_round_their_operands(recipe, sizes):
    rows, inputs, outputs = sizes
    module, x, dy = te.Linear(inputs, outputs), randn(rows, inputs, grad=True), randn(rows, outputs)
    module.bias.data.normal_()
    for _ in range(2):  # the first pass teaches delayed scaling these very tensors
        y = in_fp8(recipe, module, x)
        dx, dw, db = torch.autograd.grad(y, [x, module.weight, module.bias], dy)
    x8, w8, dy8 = rounded(x, E4M3), rounded(module.weight, E4M3), rounded(dy, E5M2)
    found = y - module.bias, dx, dw
    expected = x8 @ w8.T, dy8 @ w8, dy8.T @ x8
    unrounded = x @ module.weight.T, dy @ module.weight, dy.T @ x
    for ours, right, wrong in zip(found, expected, unrounded):
        # Tensor cores keep about 14 bits of a sum's largest term, however small the sum is.
        tolerance = 2e-3 * right.abs().max()
        assert (ours - right).abs().max() < tolerance < (wrong - right).abs().max() / 5
    torch.testing.assert_close(db, dy.sum(0))


@RECIPES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_stays_near_high_precision(recipe, dtype):
    layer, x = gpt_layer(32, params_dtype=dtype, activation="swiglu"), randn(16, 2, 32, dtype=dtype)
    loss_of(layer(x)).backward()
    exact = gradients(layer)
    for _ in range(5):  # a gradient that was flushed to zero teaches its scale nothing
        layer.zero_grad()
        loss_of(in_fp8(recipe, layer, x)).backward()
    for name, grad in gradients(layer).items():
        if "key_bias" not in name:  # its true gradient is zero
            assert 0 <= (grad - exact[name]).norm() < 0.25 * exact[name].norm(), name


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [8, 8, 8, 2]),
        ({"amax_compute_algo": "most_recent"}, [8, 2, 1, 1]),
        ({"margin": 1}, [16, 16, 16, 4]),
        ({"amax_compute_algo": lambda history: history.sum(0)}, [8, 10, 11, 4]),
        (
            {"scaling_factor_compute_algo": lambda amax, old, top, recipe: top / (amax + 1)},
            [9, 9, 9, 3],
        ),
    ],
)
def test_delayed_scales_follow_the_history(options, expected):
    module, recipe, seen = te.Linear(16, 16), DelayedScaling(amax_history_len=3, **options), []
    for amax in (8.0, 2.0, 1.0, 1.0):
        in_fp8(recipe, module, torch.full((16, 16), amax, device=DEVICE))
        seen.append(448 / module.fp8_meta["scaling_fwd"].scale[0].item())
    assert seen == pytest.approx(expected)


def test_zeros_infinities_and_nans_leave_the_scale_alone():
    module, recipe = te.Linear(16, 16), DelayedScaling(amax_history_len=1)
    for value in (2.0, 0.0, torch.inf, torch.nan):
        in_fp8(recipe, module, torch.full((16, 16), value, device=DEVICE))
        assert module.fp8_meta["scaling_fwd"].scale[0] == 224


def test_power_of_two_scales_are_exact_on_small_integers():
    module = te.Linear(16, 16, bias=False, init_method=lambda w: w.random_(-3, 4))
    x = torch.randint(-7, 8, (16, 16), device=DEVICE).float()
    assert_same(in_fp8(Float8CurrentScaling(use_power_2_scales=True), module, x), module(x))


@torch.no_grad()
def test_calibration_learns_scales_and_evaluation_does_not():
    module, x = te.Linear(16, 16), randn(16, 16)
    with te.fp8_autocast(enabled=False, calibrating=True):
        y = module(x)
    assert_same(y, module(x))
    in_fp8(None, module, x * 100)
    with te.autocast(enabled=False, calibrating=True):
        module(x)
    assert module.fp8_meta["scaling_fwd"].scale[0].item() == pytest.approx(
        448 / x.abs().max().item()
    )


@RECIPES
def test_is_first_microbatch_caches_the_fp8_weight(recipe):
    module, x = te.Linear(16, 16), randn(16, 16)
    assert in_fp8(recipe, module, x, is_first_microbatch=True).any()
    module.weight.data.zero_()
    assert in_fp8(recipe, module, x, is_first_microbatch=False).any()
    assert not in_fp8(recipe, module, x).any()
    assert not in_fp8(recipe, module, x, is_first_microbatch=True).any()


@pytest.mark.simulated
@RECIPES
def test_the_host_never_waits_for_a_scale(recipe):
    module, x = te.LayerNormMLP(32, 32), randn(16, 32, grad=True)
    in_fp8(recipe, module, x).sum().backward()
    start = simcuda.now()
    torch.cuda._sleep(10**10)
    in_fp8(recipe, module, x).sum().backward()
    assert simcuda.now() - start < 1
    torch.cuda.synchronize()


@pytest.mark.long
@RECIPES
@pytest.mark.parametrize("fp8_weights", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("options", [{"num_layers": 2}, {"activation_budget": "50%"}], ids=str)
def test_offloading_changes_no_bit(recipe, fp8_weights, fused, options):
    with te.fp8_model_init(fp8_weights):
        model = stack(
            lambda: gpt_layer(128, fuse_wgrad_accumulation=fused, fuse_qkv_params=fused), 3
        )
    report = check_offloading(
        model,
        randn(32, 32, 128, grad=True),
        steps=3,
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1),
        prepare=give_main_grads if fused else None,
        around=functools.partial(in_fp8, recipe),
        **options,
    )
    sizes = {row["name"]: row["bytes"] for row in report["tensors"]}
    assert sizes["layernorm_mlp.ln_out"] * 4 == sizes["layernorm_mlp.x"]
    assert not any(row["role"] == "weight" for row in report["tensors"])


@RECIPES
def test_replays_of_fp8_tensors_are_accepted_as_exact(recipe):
    model = stack(lambda: te.LayerNormMLP(128, 256), 3)
    around = functools.partial(in_fp8, recipe)
    report = check_offloading(
        model, randn(1024, 128), steps=1, around=around, activation_budget="auto"
    )
    replayed = {
        row["name"].split(".")[1] for row in report["tensors"] if row["action"] == "recompute"
    }
    assert replayed == {"ln_out", "fc1_out", "act_out"}


def test_a_resumed_run_continues_bit_for_bit():
    def trainer():
        return gpt.Trainer(text.bundled(), gpt.Size(2, 32, 2, 32, 2, 1e-2), DEVICE, fp8=True)

    first, second, file = trainer(), trainer(), io.BytesIO()
    for index in range(4):
        first.step(index)
    torch.save([first.model.state_dict(), first.optimizer.state_dict()], file)
    for part, state in zip(
        (second.model, second.optimizer), torch.load(io.BytesIO(file.getvalue()))
    ):
        part.load_state_dict(state)
    assert [second.step(index) for index in range(4, 8)] == [
        first.step(index) for index in range(4, 8)
    ]


@pytest.mark.anywhere
class TestRecipes:
    def test_both_layouts_and_megatrons_keywords(self):
        newer = DelayedScaling(2, Format.E4M3, 16, params_dtype=torch.float32, device="cpu")
        assert DelayedScaling(2, 1, Format.E4M3, 16, "max", (False,) * 3) == newer
        assert (
            newer.delayed()
            and not newer.mxfp8()
            and Float8CurrentScaling().float8_current_scaling()
        )

    @pytest.mark.parametrize(
        "options",
        [
            {"interval": 2},
            {"fp8_dpa": True},
            {"override_linear_precision": (False, False, True)},
            {"fp8_format": Format.E5M2},
            {"fp8_format": "HYBRID"},
            {"amax_compute_algo": "mean"},
            {"amax_history_len": 0},
            {"margn": 1},
        ],
    )
    def test_what_is_not_implemented_raises(self, options):
        with pytest.raises((NotImplementedError, TypeError, ValueError)):
            te.fp8_autocast(fp8_recipe=DelayedScaling(**options)).__enter__()

    def test_support_is_reported(self):
        assert te.fp8.check_fp8_support() == (True, "")
        supported, reason = te.fp8.check_mxfp8_support()
        assert not supported and "DelayedScaling" in reason

    def test_the_state_nests_and_survives_an_error(self):
        manager = te.fp8.FP8GlobalStateManager
        with pytest.raises(ZeroDivisionError), te.fp8_autocast():
            with te.fp8_autocast(enabled=False):
                assert not manager.is_fp8_enabled()
            assert manager.is_fp8_enabled() and manager.get_fp8_recipe().delayed()
            raise ZeroDivisionError
        assert not manager.is_fp8_enabled()
