"""Each kernel against its twin: in Triton's interpreter when simulated, and compiled on a GPU."""

import importlib.util
import warnings

import pytest
import torch

import transformer_engine.pytorch as te
from tests.support import DEVICE, assert_same, check_offloading, randn, run_python, stack
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling
from transformer_engine.pytorch import kernels
from transformer_engine.pytorch.compute.activation import ACTIVATIONS
from transformer_engine.pytorch.kernels import Norm, Quantize, reference
from transformer_engine.pytorch.kernels.gemm import has_fp8_hardware

pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
needs_fp8 = pytest.mark.skipif(
    not has_fp8_hardware(torch.device(DEVICE)), reason="needs FP8 hardware"
)
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def triton_without_fallback(monkeypatch):
    monkeypatch.setenv("NVTE_TRITON", "1")
    monkeypatch.setattr(kernels, "_failed", set())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Triton")
        yield


def quantizer(dtype=E4M3, scale=20.0):
    return Quantize(dtype, torch.tensor(scale, device=DEVICE), torch.zeros((), device=DEVICE))


def bits(tensor):
    return tensor.view(torch.uint8)


def assert_near(actual, expected):
    tolerance = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}[actual.dtype]
    torch.testing.assert_close(actual.float(), expected.float(), rtol=tolerance, atol=tolerance)


@pytest.mark.cuda
class TestValues:
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("choices", [1, 5])
    @pytest.mark.parametrize("is_weighted", [False, True])
    def test_moving_rows(self, dtype, choices, is_weighted):
        tokens, rows = randn(19, 300, dtype=dtype), randn(14, 300, dtype=dtype)
        places = torch.randperm(19 * choices).view(19, choices).sub(3).int().to(DEVICE)
        places.masked_fill_(places == 5, -1)
        rows[5] = torch.nan  # it belongs to no token
        index = reference.inverse_of(places, len(rows)) // choices
        weights = randn(len(rows)) if is_weighted else None
        gathered = kernels.gather_rows(tokens, index, weights)
        assert_same(gathered, reference.gather_rows(tokens, index, weights))
        assert_near(
            kernels.sum_rows(rows, places, weights), reference.sum_rows(rows, places, weights)
        )
        assert_near(kernels.row_dots(tokens, index, rows), reference.row_dots(tokens, index, rows))

    @needs_fp8
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize(("fp8", "scale"), [(E4M3, 200.0), (E5M2, 3e4)])
    def test_cast_saturates_records_and_transposes(self, dtype, fp8, scale):
        x, ours, twins = randn(70, 130, dtype=dtype), quantizer(fp8, scale), quantizer(fp8, scale)
        data, flipped = kernels.cast(x, ours, transposed=True)
        assert_same(bits(data), bits(reference.cast(x, twins)[0]))
        assert_same([bits(flipped), bits(kernels.transpose(data))], [bits(data).T] * 2)
        assert_same([ours.amax, kernels.amax(x)], [twins.amax] * 2)
        assert_same(bits(kernels.cast_transposed(x, quantizer(fp8, scale))), bits(flipped))

    @needs_fp8
    @pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, of an overflow
    @pytest.mark.parametrize("fp8", [E4M3, E5M2])
    @pytest.mark.parametrize("power_of_two", [False, True])
    def test_a_fitting_scale_has_the_twins_bits(self, fp8, power_of_two):
        extremes = [0.0, 1e-44, 1e-37, 3e38, torch.inf, torch.nan]
        for amax in torch.tensor([*extremes, *torch.randn(12).mul(8).exp()], device=DEVICE):
            x = randn(66, 70).clamp(-1, 1) * amax.nan_to_num(1.0, 1.0)
            ours, twins = (
                each.cast_to_fit(x, amax.clone(), fp8, power_of_two, True)
                for each in (kernels, reference)
            )
            assert_same([ours.scale, ours.scale_inv], [twins.scale, twins.scale_inv])
            assert_same([bits(ours.data), bits(ours.transposed).T], [bits(twins.data)] * 2)

    @needs_fp8
    @pytest.mark.filterwarnings("ignore::RuntimeWarning")
    @pytest.mark.parametrize("kernel", ["amax", "cast", "norm", "forward", "backward"])
    @pytest.mark.parametrize("nan", [torch.nan, -torch.nan], ids=["nan", "-nan"])
    def test_one_nan_makes_the_amax_nan(self, kernel, nan):
        x, kind = randn(70, 130), ACTIVATIONS["silu"]
        x[3, 5], x[69, 129] = nan, 1e4
        for each in (kernels, reference):
            quantize = quantizer()
            if kernel == "amax":
                quantize.amax.copy_(each.amax(x))
            elif kernel == "cast":
                each.cast(x, quantize)
            elif kernel == "norm":
                each.norm(x, randn(130), None, Norm(True, 1e-5, False), quantize)
            elif kernel == "forward":
                each.activation(x, kind, quantize)
            else:
                each.activation_backward(x, randn(70, 130), kind, quantize, False)
            each.cast(randn(4, 4), quantize)  # and a later, finite tensor does not hide it
            assert quantize.amax.isnan(), each.__name__

    @needs_fp8
    def test_cast_keeps_nan(self):
        x = torch.full((2, 2), torch.nan, device=DEVICE)
        assert kernels.cast(x, quantizer()._replace(amax=None))[0].float().isnan().all()

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("name", ACTIVATIONS)
    def test_activations(self, name, dtype):
        kind = ACTIVATIONS[name]
        x, dy = randn(37, 140 * (1 + kind.gated), dtype=dtype), randn(37, 140, dtype=dtype)
        y = kernels.activation(x, kind)
        dx, dbias, replayed = kernels.activation_backward_and_replay(dy, x, kind, None, True, None)
        assert_near(y, reference.activation(x.float(), kind, None))
        assert_near(dx, reference.activation_backward(dy.float(), x.float(), kind, None, False)[0])
        assert_near(dbias, dx.float().sum(0))
        assert_same(
            [replayed, dx, dbias], [y, *kernels.activation_backward(dy, x, kind, None, True)]
        )

    @needs_fp8
    @pytest.mark.parametrize("name", ["gelu", "swiglu"])
    def test_a_fused_cast_equals_a_separate_one(self, name):
        kind = ACTIVATIONS[name]
        x, dy = (randn(37, width, dtype=torch.bfloat16) for width in (140 * (1 + kind.gated), 140))
        forward, backward, separate = quantizer(), quantizer(E5M2), quantizer()
        y = kernels.activation(x, kind, forward)
        assert_same(bits(y), bits(reference.cast(kernels.activation(x, kind), separate)[0]))
        assert_same(forward.amax, separate.amax)
        dx, _, again = kernels.activation_backward_and_replay(dy, x, kind, backward, False, forward)
        plain, _ = kernels.activation_backward(dy, x, kind, None, False)
        assert_same(
            [bits(again), bits(dx)], [bits(y), bits(reference.cast(plain, quantizer(E5M2))[0])]
        )
        assert_same(backward.amax, reference.amax(plain))

    @needs_fp8
    @pytest.mark.parametrize("rms", [True, False])
    @pytest.mark.parametrize("centered", [True, False])
    def test_norm_with_cast(self, rms, centered):
        arguments = (
            randn(37, 200),
            randn(200),
            None if rms else randn(200),
            Norm(rms, 1e-5, centered),
        )
        ours, twins = quantizer(), quantizer()
        (y, *stats), (twin, *twin_stats) = (
            kernels.norm(*arguments, ours),
            reference.norm(*arguments, twins),
        )
        assert (
            bits(y) != bits(twin)
        ).float().mean() < 0.002  # values on the edge between two codes
        torch.testing.assert_close([*stats, ours.amax], [*twin_stats, twins.amax])

    @pytest.mark.parametrize("interleaved", [True, False])
    @pytest.mark.parametrize("backward", [True, False])
    @pytest.mark.parametrize("angle_shape", [(5, 1, 1, 12), (1, 2, 1, 8), (5, 2, 1, 12)])
    def test_rope(self, interleaved, backward, angle_shape):
        x = randn(2, 5, 3, 24, dtype=torch.bfloat16).transpose(0, 1)[..., 12:]
        arguments = x, randn(*angle_shape), interleaved, backward
        assert_near(kernels.rope(*arguments), reference.rope(*arguments))


@pytest.mark.cuda
@pytest.mark.parametrize(
    "recipe", [None, DelayedScaling(), Float8CurrentScaling()], ids=["off", "delayed", "current"]
)
def test_a_replay_inside_the_backward_kernel_changes_no_bit(recipe, monkeypatch):
    def around(runner, x):
        with te.fp8_autocast(recipe is not None, fp8_recipe=recipe):
            return runner(x)

    calls, fused = [], kernels.activation_backward_and_replay
    monkeypatch.setattr(
        kernels, "activation_backward_and_replay", lambda *a: calls.append(0) or fused(*a)
    )
    model = stack(lambda: te.LayerNormMLP(16, 1024, activation="swiglu"), 2)
    check_offloading(
        model, randn(128, 16, grad=True), steps=1, around=around, activation_budget="1GiB"
    )
    assert calls


@pytest.mark.cuda
def test_a_kernel_that_fails_gives_way_to_its_twin_with_one_warning(monkeypatch):
    monkeypatch.setattr(kernels._launchers(), "activation", lambda *arguments: 1 / 0)
    x, kind = randn(4, 8), ACTIVATIONS["relu"]
    with pytest.warns(UserWarning, match="NVTE_TRITON=0") as caught:
        assert_same([kernels.activation(x, kind) for _ in range(2)], [x.relu()] * 2)
    assert len(caught) == 1


@pytest.mark.cuda
def test_a_missing_triton_warns_once(monkeypatch):
    def missing(*arguments):
        raise ModuleNotFoundError("No module named 'triton'")

    kernels._launchers.cache_clear()
    with (
        monkeypatch.context() as patch,
        pytest.warns(UserWarning, match="not be imported") as caught,
    ):
        patch.setattr(kernels.importlib, "import_module", missing)
        assert not any(kernels.uses_triton(randn(4, 8)) for _ in range(2))
    kernels._launchers.cache_clear()
    assert len(caught) == 1


@pytest.mark.anywhere
@pytest.mark.parametrize("capability", [80, 89, 90, 100])
def test_every_kernel_compiles(capability, tmp_path):
    output = run_python(
        "-m", "tests.kernels.compile_all", capability, TRITON_CACHE_DIR=str(tmp_path)
    )
    expected = {
        "adam_kernel",
        "amax_kernel",
        "forward_kernel",
        "backward_kernel",
        "rope_kernel",
        "gather_kernel",
        "sum_kernel",
        "dots_kernel",
        "transpose_kernel",
    }
    assert set(output.split()) == expected | (
        {"cast_kernel", "cast_to_fit_kernel", "norm_kernel"} if capability > 80 else set()
    )
