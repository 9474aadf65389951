"""What clients ask about recipes and devices, and when an unsupported option raises."""

import copy
import pickle

import pytest
import torch

import transformer_engine.pytorch as te
from tests.support import DEVICE, randn, run_python
from transformer_engine.common import recipe as recipes
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling, Format

CONTEXTS = [
    lambda recipe: te.fp8_autocast(fp8_recipe=recipe),
    lambda recipe: te.autocast(False, calibrating=True, recipe=recipe),
    lambda recipe: te.quantized_model_init(recipe=recipe),
]


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (DelayedScaling, "override_linear_precision", (False, False, True)),
        (DelayedScaling, "interval", 2),
        (DelayedScaling, "fp8_dpa", True),
        (DelayedScaling, "backward_override", "dequantized"),
        (Float8CurrentScaling, "fp8_mha", True),
        (Float8CurrentScaling, "backward_override", "high_precision"),
    ],
)
def test_an_unsupported_option_raises_when_the_recipe_is_used(kind, name, value):
    built, assigned = kind(**{name: value}), kind()
    setattr(assigned, name, value)
    for recipe in (built, copy.deepcopy(built), assigned):
        with te.fp8_autocast(enabled=False, fp8_recipe=recipe):
            assert not te.fp8.FP8GlobalStateManager.is_fp8_enabled()
        for context in CONTEXTS:
            with pytest.raises(NotImplementedError, match=name), context(recipe):
                pass


@pytest.mark.parametrize("context", CONTEXTS)
def test_a_block_scaled_recipe_is_refused_and_anything_else_is_no_recipe(context):
    with pytest.raises(NotImplementedError, match="MXFP8"), context(recipes.MXFP8BlockScaling()):
        pass
    for other in (recipes.Recipe(), "delayed"):
        with pytest.raises(TypeError, match="must be a DelayedScaling"), context(other):
            pass


@pytest.mark.parametrize("name", ["fp8_quant_fwd_inp", "fp8_quant_bwd_grad", "fp8_gemm_fprop"])
def test_upstreams_settings_for_one_operand_or_gemm_are_refused(name):
    setattr(recipe := Float8CurrentScaling(), name, object())
    with pytest.raises(NotImplementedError, match=name), te.autocast(recipe=recipe):
        pass


def test_fp8_weights_refuse_scales_that_are_powers_of_two():
    context = te.quantized_model_init(recipe=Float8CurrentScaling(use_power_2_scales=True))
    with pytest.raises(NotImplementedError, match="use_power_2_scales"), context:
        pass


@pytest.mark.anywhere
def test_the_environment_sets_the_recipes_defaults():
    program = """
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling
assert Float8CurrentScaling().use_power_2_scales
for kind in (DelayedScaling, Float8CurrentScaling):
    assert kind().backward_override == "dequantized"
"""
    variables = {"NVTE_FP8_CURRENT_SCALING_POWER_2_SCALES": "1"}
    run_python("-c", program, NVTE_BACKWARD_OVERRIDE="dequantized", **variables)


def test_the_manager_knows_whether_initial_values_are_kept():
    manager = te.fp8.FP8GlobalStateManager
    with te.quantized_model_init(preserve_high_precision_init_val=True):
        assert manager.with_high_precision_init_val()
    assert not manager.with_high_precision_init_val()


def test_open_contexts_are_counted():
    manager = te.fp8.FP8GlobalStateManager
    with te.fp8_autocast(), te.fp8_autocast(enabled=False):
        assert manager.FP8_AUTOCAST_DEPTH == manager.AUTOCAST_DEPTH == 2
    with pytest.raises(KeyError), te.fp8_autocast():
        raise KeyError
    assert manager.FP8_AUTOCAST_DEPTH == 0


def test_those_options_may_be_given_as_off():
    recipe = DelayedScaling(0, 1, Format.E4M3, override_linear_precision=(False, False, False))
    linear = te.Linear(16, 16, device=DEVICE)
    with te.fp8_autocast(fp8_recipe=recipe):
        linear(randn(16, 16))
    assert (linear.fp8_meta["scaling_fwd"].scale != 1).any()


@pytest.mark.parametrize(
    ("name", "true_of_it"),
    [
        ("DelayedScaling", {"delayed", "float8_per_tensor_scaling"}),
        ("Float8CurrentScaling", {"float8_current_scaling", "float8_per_tensor_scaling"}),
        ("Float8BlockScaling", {"float8_block_scaling"}),
        ("MXFP8BlockScaling", {"mxfp8"}),
        ("NVFP4BlockScaling", {"nvfp4"}),
    ],
)
def test_a_recipe_says_what_it_is(name, true_of_it):
    recipe = getattr(recipes, name)(fp8_format=Format.HYBRID)
    per_tensor = "delayed", "float8_current_scaling", "float8_per_tensor_scaling"
    questions = *per_tensor, "float8_block_scaling", "mxfp8", "nvfp4", "custom"
    assert {question for question in questions if getattr(recipe, question)()} == true_of_it
    assert recipe.backward_override is None and recipe.fp8_format is Format.HYBRID
    assert isinstance(recipe, recipes.Recipe)


def test_availability_is_a_bool_or_a_pair():
    assert te.is_fp8_available() is True and te.is_fp8_available(return_reason=True) == (True, "")
    for ask in (te.is_mxfp8_available, te.is_fp8_block_scaling_available, te.is_nvfp4_available):
        answer, reason = ask(return_reason=True)
        assert ask() is False and answer is False and "DelayedScaling" in reason


def test_changing_the_default_recipe_changes_no_other():
    te.get_default_recipe().margin = 3
    with te.autocast():
        assert te.get_default_recipe() == te.fp8.FP8GlobalStateManager.get_fp8_recipe()
    assert te.get_default_recipe() == DelayedScaling()


@pytest.mark.parametrize(("kind", "largest"), [(Format.E4M3, 448), (Format.HYBRID, 57344)])
def test_the_largest_values(kind, largest):
    recipe = DelayedScaling(fp8_format=kind)
    assert te.fp8.get_fp8_max(recipe) == 448
    assert te.fp8.get_fp8_max(recipe, fprop_tensor=False) == largest


def test_upstreams_rule_for_shapes():
    shapes = (8, 16), (4, 16), (8, 8), (8, 16, 16)
    answers = [te.utils.check_dim_for_fp8_exec(torch.empty(shape)) for shape in shapes]
    assert answers == [True, False, False, False]


@pytest.mark.parametrize(
    ("capability", "has_bf16"), [(None, True), ((7, 5), False), ((8, 0), True)]
)
def test_the_device(monkeypatch, capability, has_bf16):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    answer, reason = te.is_bf16_available(return_reason=True)
    assert te.is_bf16_available() is answer is has_bf16 and bool(reason) != has_bf16
    assert te.get_device_compute_capability() == (capability or (0, 0))


@pytest.mark.parametrize(
    ("number", "version"), [(None, (0, 0, 0)), (8907, (8, 9, 7)), (91002, (9, 10, 2))]
)
def test_cudnns_version(monkeypatch, number, version):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: number)
    assert te.get_cudnn_version() == version


def test_recipes_pickle_under_the_paths_that_other_readers_know():
    """Upstream has no ``recipe_base``, and its readers look for all these in ``recipe``."""
    stored = [DelayedScaling(), recipes.MXFP8BlockScaling(), recipes.Recipe, Format.HYBRID.value]
    data = pickle.dumps(stored)
    assert b"recipe_base" not in data
    assert list(map(type, pickle.loads(data))) == list(map(type, stored))
