"""The FP8 matrix product on each kind of device, against one in float64."""

import types
import warnings

import pytest
import torch

import transformer_engine.pytorch as te
from tests.support import DEVICE, assert_same, check_offloading, randn, stack
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling
from transformer_engine.pytorch import kernels
from transformer_engine.pytorch.kernels import gemm
from transformer_engine.pytorch.quantization.casts import Operand

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
pytestmark = pytest.mark.filterwarnings("ignore:.*FP8 is emulated")


@pytest.fixture
def no_fp8_hardware(monkeypatch):
    for module in (kernels, gemm):
        monkeypatch.setattr(module, "has_fp8_hardware", lambda device: False)
    gemm._warn_of_emulation.cache_clear()


def scales(*values):
    return tuple(torch.tensor(value, device=DEVICE) for value in values)


@pytest.mark.usefixtures("no_fp8_hardware")
class TestEmulation:
    @pytest.mark.parametrize("fp8", [E4M3, E5M2])
    def test_every_finite_code_is_multiplied_exactly(self, fp8):
        codes = torch.arange(256, dtype=torch.uint8).view(fp8)
        values = codes.float()[codes.float().isfinite()][:, None]
        column = values.to(fp8).to(DEVICE)
        product = gemm.fp8_matmul(column, column, scales(1.0, 1.0), torch.float32)
        assert_same(product.cpu(), values * values.T)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
    @pytest.mark.parametrize("has_bias", [False, True])
    def test_the_result_is_rounded_once(self, dtype, has_bias):
        """These sums are exact in float32, and would overflow float16 before they are scaled."""
        left, right = (torch.randint(-15, 16, (rows, 50)) * 16.0 for rows in (7, 21))
        bias = torch.randint(-99, 99, (21,)).to(dtype) * has_bias
        operands = (matrix.to(E4M3).to(DEVICE) for matrix in (left, right))
        shift = bias.to(DEVICE) if has_bias else None
        product = gemm.fp8_matmul(*operands, scales(0.75, 2.0**-6), dtype, shift)
        assert_same(product.cpu(), (left.double() @ right.double().T * 0.75 / 64 + bias).to(dtype))

    def test_only_a_gpu_warns_and_only_once(self):
        module = te.Linear(16, 16)
        with warnings.catch_warnings(record=True) as caught, te.fp8_autocast():
            warnings.simplefilter("always")
            module(module(randn(16, 16)))
        assert ["emulated" in str(each.message) for each in caught] == [True] * (DEVICE == "cuda")

    def test_autocast_changes_no_product(self):
        module, x = te.Linear(32, 32, params_dtype=torch.bfloat16), randn(16, 32).bfloat16()

        def run(autocast):
            with (
                torch.autocast(DEVICE, torch.bfloat16, enabled=autocast),
                te.fp8_autocast(fp8_recipe=Float8CurrentScaling()),
            ):
                y = module(x.requires_grad_())
                return y, torch.autograd.grad(y, [x, module.weight], y.detach())

        assert_same(run(True), run(False))

    @pytest.mark.cuda
    def test_offloading_changes_no_bit(self):
        def around(runner, x):
            with te.fp8_autocast():
                return runner(x)

        model = stack(lambda: te.LayerNormMLP(128, 256), 3)
        check_offloading(model, randn(1024, 128), steps=2, around=around, activation_budget="50%")


@pytest.mark.parametrize("emulated", [False, True])
@pytest.mark.parametrize("sizes", [(0, 16, 32), (8, 0, 32), (8, 16, 0)])
def test_empty_operands_give_the_bias(sizes, emulated, request):
    if emulated:
        request.getfixturevalue("no_fp8_hardware")
    rows, depth, columns = sizes
    left, right = (torch.ones(size, depth).to(E4M3).to(DEVICE) for size in (rows, columns))
    bias = torch.arange(columns, device=DEVICE).bfloat16()
    product = gemm.fp8_matmul(left, right, scales(2.0, 2.0), torch.bfloat16, bias)
    assert_same(product, bias.expand(rows, columns))


def test_delayed_scales_lie_where_the_gemm_can_read_them():
    modules, recipe = [te.LayerNormMLP(16, 16) for _ in range(2)], DelayedScaling()
    with te.fp8_autocast(fp8_recipe=recipe):
        y = modules[0](modules[1](randn(16, 16)))
    y.sum().backward()
    modules.append(te.LayerNormMLP(16, 16))
    modules[-1].load_state_dict(modules[0].state_dict())
    for module in modules:
        for history in (module.fp8_meta["scaling_fwd"], module.fp8_meta["scaling_bwd"]):
            assert (history.scale != 1).any()
            assert_same(history.scale_inv, history.scale.reciprocal())
            assert {inverse.storage_offset() % 4 for inverse in history.scale_inv} == {0}


def test_a_callers_scale_is_copied_only_if_it_is_misaligned():
    inverses = torch.arange(5.0, device=DEVICE)
    moved, kept = (Operand(randn(1, 1), inverses[index]).gemm_scale() for index in (1, 4))
    assert (moved.item(), moved.data_ptr() % 16) == (1, 0)
    assert kept.data_ptr() == inverses[4].data_ptr()


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("architecture", "capability", "has_fp8"),
    [
        ("gfx90a:sramecc+:xnack-", (9, 0), False),
        ("gfx942:sramecc+:xnack-", (9, 4), False),
        ("gfx1100", (11, 0), False),
        ("gfx950:sramecc+:xnack-", (9, 5), True),
        ("gfx1201", (12, 0), True),
    ],
)
def test_amds_gpus_go_by_their_architecture(architecture, capability, has_fp8, monkeypatch):
    properties = types.SimpleNamespace(gcnArchName=architecture)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    assert gemm.has_fp8_hardware.__wrapped__(torch.device("cuda", 0)) is has_fp8
