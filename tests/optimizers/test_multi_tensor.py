"""The functions on lists of tensors, as Megatron and NeMo Automodel call them."""

import itertools
import math

import pytest
import torch

from tests.optimizers.test_fused_adam import BF16, F16, F32, MASTERS, RATES, SHAPES, run, weights
from tests.support import DEVICE, assert_same
from transformer_engine.pytorch import optimizers
from transformer_engine.pytorch.optimizers import FusedAdam
from transformer_engine.pytorch.optimizers import multi_tensor_applier as apply


def tensors(dtype):
    return [each.detach() for each in weights(dtype)]


def new_flag():
    return torch.zeros(1, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
def test_norms_are_float32_and_do_not_overflow_the_dtype(dtype):
    given, flag = [*tensors(dtype), torch.full((9,), 3e4, dtype=dtype, device=DEVICE)], new_flag()
    expected = torch.stack([each.double().norm() for each in given if each.numel()]).float()
    total, each = apply(optimizers.multi_tensor_l2norm, flag, [given], True)
    torch.testing.assert_close((total, each), (expected.norm()[None], expected))
    half = torch.tensor([0.5], device=DEVICE)
    unscaled, none = apply(optimizers.multi_tensor_unscale_l2norm, flag, [given], half, False)
    assert unscaled == total / 2 and not len(none) and flag == 0


@pytest.mark.parametrize(("source", "target"), list(itertools.product([F32, F16, BF16], repeat=2)))
@pytest.mark.parametrize("scale", [1.0, 0.3, "0.3 on the device"])
def test_scaling_rounds_once(source, target, scale):
    given, flag, function = tensors(source), new_flag(), optimizers.multi_tensor_scale
    expected = [(each.float() * (1.0 if scale == 1 else 0.3)).to(target) for each in given]
    if isinstance(scale, str):
        function, scale = optimizers.multi_tensor_scale_tensor, torch.tensor([0.3], device=DEVICE)
    results = given if source == target else [torch.empty_like(t, dtype=target) for t in given]
    apply(function, flag, [given, results], scale)
    assert_same([results, flag], [expected, new_flag()])


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_value_that_is_not_finite_sets_the_flag(value):
    given, flags = tensors(F16), (new_flag(), new_flag())
    given[-1][5] = value
    apply(optimizers.multi_tensor_l2norm, flags[0], [given], False)
    apply(optimizers.multi_tensor_scale, flags[1], [given, given], 0.5)
    assert flags == (1, 1)


def test_the_applier_needs_even_lists_and_passes_over_empty_tensors():
    assert apply(pytest.fail, new_flag(), [[torch.empty(0)]]) is None
    with pytest.raises(RuntimeError, match="equally long"):
        apply(optimizers.multi_tensor_scale, new_flag(), [tensors(F32), []], 1.0)


@pytest.mark.parametrize("masters", ["none", "float32", "remainders"])
def test_a_client_may_take_the_step_itself(masters):
    ours, theirs = (FusedAdam(weights(BF16, SHAPES), **RATES, **MASTERS[masters]) for _ in range(2))
    params = run(theirs, [0])
    state = zip(*(theirs.state[param].values() for param in params))
    lists = [[p.grad for p in params], [p.data for p in params], *state]
    numbers = RATES["lr"], *RATES["betas"], 1e-8, 2, theirs.adam_w_mode, 1, RATES["weight_decay"]
    apply(theirs.multi_tensor_adam_param_remainder, theirs._dummy_overflow_buf, lists, *numbers)
    assert_same(params, run(ours, [0, 0]))
