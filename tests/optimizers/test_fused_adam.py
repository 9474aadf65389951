"""``FusedAdam`` against Adam in float64, in every dtype, with Triton's kernel and with its twin."""

import copy
import importlib.util
import io
import itertools
import math
import warnings

import pytest
import torch
from torch import nn

import transformer_engine.pytorch as te
from tests.support import DEVICE, assert_same, randn, simcuda
from transformer_engine.pytorch import kernels
from transformer_engine.pytorch.kernels import adam as adam_kernel
from transformer_engine.pytorch.optimizers import FusedAdam

F32, BF16, F16, FP8 = torch.float32, torch.bfloat16, torch.float16, torch.uint8
ROUNDING = {F32: 2.0**-24, F16: 2.0**-11, BF16: 2.0**-8, FP8: 2.0**-4}
RATES = {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1}
MASTERS = {
    "none": {},
    "float32": {"master_weights": True},
    "float16": {"master_weights": True, "master_weight_dtype": F16},
    "remainders": {"master_weights": True, "store_param_remainders": True},
}
SHAPES = (7, 5), (), (0, 3), (33,)


@pytest.fixture(params=["twin", pytest.param("triton", marks=pytest.mark.cuda)])
def kernel(request, monkeypatch):
    if request.param == "triton" and importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton")
    monkeypatch.setenv("NVTE_TRITON", str(int(request.param == "triton")))
    monkeypatch.setattr(kernels, "_failed", set())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Triton")
        yield


def weights(dtype=F32, shapes=SHAPES):
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(shape).to(DEVICE, dtype)) for shape in shapes]


def moments(first, second=None):
    return {"exp_avg_dtype": first, "exp_avg_sq_dtype": second or first}


def gradient(param, step):
    return torch.randn(param.shape, generator=torch.Generator().manual_seed(step)) + 0.3


def run(optimizer, steps, scale=1.0):
    params = [p for group in optimizer.param_groups for p in group["params"]]
    for step in steps:
        for param in params:
            param.grad = (gradient(param, step) * scale).to(DEVICE, param.dtype)
        optimizer.step()
    return params


def master_of(optimizer, param):
    if not optimizer.master_weights or param.dtype == F32:
        return param.detach().float()
    master = optimizer.get_unscaled_state(param, "master_param")
    if master.dtype != torch.int16:
        return master
    return ((param.detach().view(torch.int16).int() << 16) + master.int()).view(F32)


def in_float64(param, steps, adam_w_mode=True, bias_correction=True):
    (beta1, beta2), lr, decay = RATES["betas"], RATES["lr"], RATES["weight_decay"]
    value, first, second = param.detach().cpu().double(), 0, 0
    for step in range(steps):
        slope = gradient(param, step).to(param.dtype).double() + decay * value * (not adam_w_mode)
        first, second = beta1 * first + (1 - beta1) * slope, beta2 * second + (1 - beta2) * slope**2
        a, b = (1 - beta ** (step + 1) if bias_correction else 1 for beta in (beta1, beta2))
        value = value - lr * (
            first / a / ((second / b).sqrt() + 1e-8) + decay * value * adam_w_mode
        )
    return value


def check_against_float64(dtype, masters, first, second, steps=100, shapes=SHAPES[:1], **options):
    """The errors of each step add up as a random walk does."""
    params = weights(dtype, shapes)
    expected = [in_float64(param, steps, **options) for param in params]
    optimizer = FusedAdam(params, **RATES, **MASTERS[masters], **moments(first, second), **options)
    run(optimizer, range(steps))
    held = F32 if dtype == F32 else {"none": dtype, "float16": F16}.get(masters, F32)
    of_moments = RATES["lr"] * (ROUNDING[first] + ROUNDING[second])
    for param, values in zip(params, expected):
        allowed = 2.5 * math.sqrt(steps) * (ROUNDING[held] * (values.abs() + 1) + 2 * of_moments)
        master = master_of(optimizer, param)
        assert ((master.cpu() - values).abs() <= allowed).all()
        gap = (param.detach().float() - master).abs()
        assert (gap <= (ROUNDING[dtype] + ROUNDING[held]) * master.abs() + 1e-7).all()
        state = optimizer.state[param]
        for name, wanted in (("exp_avg", first), ("exp_avg_sq", second)):
            assert getattr(state[name], "_data", state[name]).dtype == wanted


@pytest.mark.anywhere
@pytest.mark.parametrize("masters", MASTERS)
@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_a_hundred_steps_in_each_combination_of_dtypes(dtype, masters):
    for first, second in itertools.product(ROUNDING, repeat=2):
        check_against_float64(dtype, masters, first, second)


@pytest.mark.parametrize(
    "dtypes",
    [
        (F32, "none", F32, F32),
        (F32, "float32", BF16, F32),
        (BF16, "remainders", BF16, BF16),
        (BF16, "float32", F32, F32),
        (F16, "none", F32, BF16),
        (F16, "float16", FP8, F16),
    ],
    ids=str,
)
@pytest.mark.parametrize("options", [{}, {"adam_w_mode": False, "bias_correction": False}], ids=str)
def test_tensors_of_any_size_and_the_other_forms_of_adam(kernel, dtypes, options):
    check_against_float64(*dtypes, steps=4, shapes=(*SHAPES, (3, 3000)), **options)


def test_remainders_give_the_bits_of_float32_masters(kernel, monkeypatch):
    monkeypatch.setattr(adam_kernel, "_MOST_COPIED", 2**14)  # which cuts the two differently
    shapes = *SHAPES, (5000,)
    whole, split = (
        FusedAdam(weights(BF16, shapes), **RATES, **MASTERS[name], **moments(BF16))
        for name in ("float32", "remainders")
    )
    for ours, theirs in zip(run(split, range(8)), run(whole, range(8))):
        assert_same(master_of(split, ours), master_of(whole, theirs))
        assert sum(t.nbytes for t in (ours, *split.state[ours].values())) == 8 * ours.numel()


def test_remainders_at_ties_zeros_and_nan(kernel):
    bits = [0x3F808000, 0x3F807FFF, 0xBF808000, 0x0000FFFF, 0x8000FFFF, 0x3F800000]
    bits = torch.tensor(bits).int().to(DEVICE)
    param = nn.Parameter(((bits + 0x8000) >> 16).short().view(BF16))
    optimizer = FusedAdam([param], lr=0, **MASTERS["remainders"])
    optimizer.set_scaled_state(param, "master_param", bits.short())
    param.data[3], param.data[4] = 0.0, -0.0  # as pruning does, under negative remainders
    param.grad = torch.zeros_like(param)
    param.grad[5:] = torch.tensor([0x7FFF], dtype=torch.int16).view(BF16)
    optimizer.step()
    assert param[:5].tolist() == [1 + 2**-7, 1, -1 - 2**-7, 0, 0] and param[5].isnan()
    assert_same(master_of(optimizer, param)[:3].view(torch.int32), bits[:3])


def test_a_weight_that_is_not_contiguous(kernel):
    plain, (turned,) = weights(BF16, [(7, 5)]), weights(BF16, [(7, 5)])
    turned.data = turned.data.t().contiguous().t()
    for params in (plain, [turned]):
        run(FusedAdam(params, **MASTERS["remainders"], **RATES), range(3))
    assert_same(turned, plain[0])


@pytest.mark.parametrize("dtype", [F16, FP8])
def test_a_second_moment_far_below_the_largest_does_not_blow_up_the_step(dtype):
    param = nn.Parameter(torch.zeros(2, device=DEVICE))
    optimizer = FusedAdam([param], lr=0.01, eps=1e-12, **moments(F32, dtype))
    for small in (1e-7, 0):
        param.grad = torch.tensor([1.0, small], device=DEVICE)
        optimizer.step()
    assert param.abs().max() < 0.03


def test_groups_count_every_step_and_frozen_weights_get_no_state():
    used, unused, frozen, _ = weights()
    frozen.requires_grad_(False)
    groups = [{"params": [used, unused, frozen], "fused": True}, {"params": []}]
    optimizer, before = FusedAdam(groups), unused.detach().clone()

    def closure():
        (loss := used.sum()).backward()
        return loss

    assert optimizer.step(closure).shape == () and optimizer.step() is None
    assert [group["step"] for group in optimizer.param_groups] == [2, 2]
    assert list(map(id, optimizer.state)) == [id(used), id(unused)]
    assert_same(unused.detach(), before)


def test_decoupled_gradients_are_read_and_cleared_in_place_of_the_others():
    (ours,), (wide,) = weights(BF16, [(9,)]), weights(BF16, [(9,)])
    wide = nn.Parameter(wide.detach().float())
    optimizer = FusedAdam([ours], use_decoupled_grad=True, master_weights=True)
    ours.grad, ours.decoupled_grad = torch.ones_like(ours), randn(9)
    wide.grad = ours.decoupled_grad.clone()
    optimizer.step()
    FusedAdam([wide]).step()
    torch.testing.assert_close(master_of(optimizer, ours), wide.detach())
    optimizer.zero_grad(set_to_none=False)
    assert not ours.decoupled_grad.any()
    optimizer.zero_grad()
    assert ours.decoupled_grad is None and ours.grad.all()


def test_masters_may_be_turned_off_after_construction():
    optimizer = FusedAdam(weights(BF16), master_weights=True)
    optimizer.master_weights = False
    assert list(optimizer.state[run(optimizer, [0])[0]]) == ["exp_avg", "exp_avg_sq"]


@pytest.mark.parametrize("masters", ["none", "float32", "remainders"])
def test_fp8_weights_are_cast_from_their_masters(masters):
    with te.fp8_model_init():
        weight = te.Linear(32, 16, params_dtype=BF16, device=DEVICE).weight
    wide = nn.Parameter(weight.dequantize(dtype=F32).detach())
    ours, plain = FusedAdam([weight], **RATES, **MASTERS[masters]), FusedAdam([wide], **RATES)
    for step in range(1 if masters == "none" else 5):
        weight.grad = gradient(wide, step).to(DEVICE, BF16)
        wide.grad = weight.grad.float()
        ours.step(), plain.step()
    torch.testing.assert_close(ours.state[weight].get("master_param", wide), wide)
    expected = te.Float8Tensor.to_float8(ours.state[weight].get("master_param", wide).to(BF16))
    assert_same(
        [weight._data, weight._scale_inv.item()], [expected._data, expected._scale_inv.item()]
    )


@pytest.mark.parametrize("is_unscaled_first", [False, True])
@pytest.mark.parametrize("capturable", [False, True])
def test_a_grad_scaler_unscales_once_and_skips_an_overflow(capturable, is_unscaled_first):
    expected = run(FusedAdam(weights(), **RATES, eps=1.0), [0, 2])
    optimizer = FusedAdam(params := weights(), **RATES, eps=1.0, capturable=capturable)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=64.0)
    for step in range(3):
        optimizer.zero_grad()
        loss = sum((p * gradient(p, step).to(DEVICE)).sum() for p in params)
        scaler.scale(loss * (math.inf if step == 1 else 1)).backward()
        if is_unscaled_first:
            scaler.unscale_(optimizer)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # of the argument that upstream has
            scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(params, expected)
    count = optimizer.param_groups[0]["step"]
    assert count == 2 and torch.is_tensor(count) == capturable and scaler.get_scale() == 32


@pytest.mark.parametrize("capturable", [False, True])
def test_a_scheduler_sets_each_groups_rate(capturable):
    found = []
    for make in (torch.optim.AdamW, lambda g, **o: FusedAdam(g, **o, capturable=capturable)):
        first, *rest = weights()
        optimizer = make([{"params": [first], "lr": 0.1}, {"params": rest}], **RATES)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for step in range(3):
            params = run(optimizer, [step])
            scheduler.step()
        found.append(params)
    torch.testing.assert_close(*found)


# Saving and loading


def stored(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize(
    "options",
    [
        MASTERS["float32"] | {"capturable": True},
        MASTERS["remainders"] | moments(BF16),
        MASTERS["float16"] | moments(F16, FP8),
        moments(FP8, F16),
    ],
    ids=["capturable", "8 bytes", "scaled", "no masters"],
)
def test_a_saved_or_copied_optimizer_goes_on_with_the_same_bits(options):
    shapes = *SHAPES, *[(3,)] * 20  # each has scales, whose last bits must survive
    optimizer = FusedAdam(weights(BF16, shapes), **RATES, **options)
    params = copy.deepcopy(run(optimizer, range(3), scale=1e-3))
    saved = stored(optimizer.state_dict(), map_location="cpu")
    held = {t.dtype for state in saved["state"].values() for t in state.values()}
    assert held == ({F32, torch.int16} if "store_param_remainders" in options else {F32})
    (loaded := FusedAdam(params, **options)).load_state_dict(saved)
    others = loaded, copy.deepcopy(optimizer), stored(optimizer, weights_only=False)
    expected = run(optimizer, range(3, 5), scale=1e-3), optimizer.state_dict()["state"]
    for other in others:
        assert_same((run(other, range(3, 5), scale=1e-3), other.state_dict()["state"]), expected)


@pytest.mark.parametrize(
    ("saver", "loader"), [("float32", "remainders"), ("remainders", "float32")]
)
def test_masters_load_in_the_form_that_they_were_saved_in(saver, loader):
    optimizer = FusedAdam(weights(BF16), **RATES, **MASTERS[saver])
    other = FusedAdam(copy.deepcopy(run(optimizer, range(3))), **MASTERS[loader])
    other.load_state_dict(optimizer.state_dict())
    assert_same(run(other, range(3, 6)), run(optimizer, range(3, 6)))


@pytest.mark.parametrize("masters", ["none", "float32"])
def test_it_goes_on_from_torchs_adamw(masters):
    optimizer = torch.optim.AdamW([{"params": weights()}, {"params": []}], **RATES)
    params = copy.deepcopy(run(optimizer, range(3)))
    ours = FusedAdam([{"params": params}, {"params": []}], **MASTERS[masters])
    ours.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(run(ours, range(3, 5)), run(optimizer, range(3, 5)))
    assert [group["step"] for group in ours.param_groups] == [5, 5]


def test_loading_its_own_tensors_takes_no_memory_and_hooks_see_the_whole_state():
    optimizer, seen = FusedAdam(weights(), **moments(F32, BF16)), []
    param = run(optimizer, [0])[0]
    before = dict(optimizer.state[param])
    optimizer.register_state_dict_post_hook(lambda _, s: seen.append(s["state"][0]["exp_avg_sq"]))
    optimizer.register_load_state_dict_pre_hook(lambda _, s: seen.append(s["state"][0]["exp_avg"]))
    optimizer.register_load_state_dict_post_hook(
        lambda o: seen.append(o.state[param]["exp_avg_sq"])
    )
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[param]["exp_avg"] is before["exp_avg"]
    assert [tensor.dtype for tensor in seen] == [F32, F32, BF16]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: torch.optim.AdamW(p[::-1]), "saved order"),
        (lambda p: torch.optim.AdamW(p[:2]), "size"),
        (lambda p: torch.optim.AdamW(p, amsgrad=True), "max_exp_avg_sq"),
        (lambda p: torch.optim.AdamW(p, maximize=True), "maximize"),
        (lambda p: torch.optim.SGD(p, momentum=0.9), "momentum_buffer"),
    ],
)
def test_a_state_that_it_cannot_use_is_refused_and_nothing_is_lost(make, message):
    optimizer, other = FusedAdam(weights()), make(weights())
    run(optimizer, [0]), run(other, [1, 2])
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises((ValueError, NotImplementedError), match=message):
        optimizer.load_state_dict(other.state_dict())
    assert_same(optimizer.state_dict(), before)


# What it refuses


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"amsgrad": True}, "amsgrad"),
        ({"lr": -1}, "lr must be"),
        ({"eps": math.nan}, "eps must be"),
        ({"betas": (0.9, 1.0)}, "betas"),
        ({"exp_avg_dtype": torch.float64}, "exp_avg_dtype"),
        ({"master_weights": True, "master_weight_dtype": BF16}, "master_weight_dtype"),
        ({"capturable": True, **MASTERS["remainders"]}, "capturable"),
        ({"capturable": True, **MASTERS["float16"]}, "capturable"),
        ({"capturable": True, **moments(BF16, F32)}, "capturable"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        FusedAdam(weights(), **options)


@pytest.mark.anywhere
@pytest.mark.parametrize("fault", ["sparse", "separate groups", "float64"])
def test_a_step_that_is_refused_changes_nothing(fault):
    good, other = weights(F16, [(4,)])[0], weights(BF16, [(4,)])[0]
    bad = nn.Parameter(torch.ones(4, dtype=torch.float64 if fault == "float64" else F16))
    optimizer = FusedAdam([{"params": [good]}, {"params": [other, bad]}])
    for param in (good, other, bad):
        param.grad = torch.ones_like(param)
    bad.grad = bad.grad.to_sparse() if fault == "sparse" else bad.grad
    with pytest.raises(RuntimeError, match=fault):
        optimizer.step()
    assert not optimizer.state and "step" not in optimizer.param_groups[0]


@pytest.mark.simulated
@pytest.mark.parametrize(("dtype", "masters"), [(F32, "none"), (BF16, "float32")])
def test_more_tensors_take_no_more_launches(kernel, dtype, masters):
    counts = []
    for count in (2, 20):
        optimizer = FusedAdam(weights(dtype, [(8,)] * count), **MASTERS[masters])
        params = run(optimizer, [0])
        with simcuda.trace() as spans:
            optimizer.step()
        counts.append(len(spans))
        assert sum(span.bytes for span in spans) >= 16 * sum(p.numel() for p in params)
    assert counts[0] == counts[1]
