import copy
import io

import pytest
import torch
from torch import nn

import transformer_engine.pytorch as te
from tests.support import DEVICE, assert_same, randn
from transformer_engine.pytorch import Float8Tensor


def assert_rounded(actual, expected):
    torch.testing.assert_close(actual.dequantize(), expected, rtol=0.13, atol=0.01)


@pytest.mark.parametrize("fp8_dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 4), (0, 4)])
def test_round_trip_passes_gradients_through(fp8_dtype, shape):
    x = torch.randn(shape, device=DEVICE, requires_grad=True)
    tensor = Float8Tensor.to_float8(x, fp8_dtype=fp8_dtype)
    assert isinstance(tensor, te.QuantizedTensor) and tensor.dtype == torch.float32
    assert_rounded(tensor, x)
    (tensor.from_float8(torch.float16) * 3).sum().backward()
    assert (x.grad == 3).all()


def test_a_given_scale_saturates_and_is_reported():
    amax, scale_inv, x = randn(1), randn(1), torch.tensor([1.0, -1000.0], device=DEVICE)
    tensor = Float8Tensor.to_float8(x, scale=2.0, amax=amax, scale_inv=scale_inv)
    assert (tensor.tolist(), amax.item(), scale_inv.item()) == ([1, -224], 1000, 0.5)


def test_views_share_memory_and_clones_do_not():
    x = randn(4, 6)
    tensor = Float8Tensor.to_float8(x)
    views, clone = [tensor.t(), tensor.view(-1), tensor.chunk(2)[1]], tensor.clone()
    assert all(isinstance(each, Float8Tensor) for each in (*views, clone, tensor.cpu()))
    before = tensor.dequantize()
    tensor[2:].mul_(4)  # past the old scale, so the other half is rounded again
    assert_rounded(views[0], torch.cat([before[:2], before[2:] * 4]).t())
    assert_same(clone.dequantize(), before)


def test_other_operators_give_ordinary_tensors():
    tensor = Float8Tensor.to_float8(randn(4, 4))
    for operation in (lambda t: t @ t + 1, lambda t: t.double(), torch.zeros_like):
        assert type(operation(tensor)) is torch.Tensor
        assert_same(operation(tensor), operation(tensor.dequantize()))
    with pytest.raises(TypeError, match="in place"):
        tensor.t_()


@pytest.mark.parametrize(
    "options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str
)
def test_optimizers_update_it(options):
    ours = nn.Parameter(Float8Tensor.to_float8(randn(8, 8)))
    plain = nn.Parameter(ours.dequantize().detach())
    for parameter in (ours, plain):
        parameter.square().sum().backward()
        torch.optim.AdamW([parameter], lr=0.5, **options).step()
    assert isinstance(ours, Float8Tensor)
    assert_rounded(ours, plain)


@torch.no_grad()
def test_a_model_with_fp8_weights_is_copied_saved_and_loaded_exactly():
    def build():
        with te.fp8_model_init():
            return te.LayerNormMLP(16, 32)

    module, x, file = build(), randn(4, 16), io.BytesIO()
    torch.save(module.state_dict(), file)
    loaded = build()
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for twin in (loaded, copy.deepcopy(module), copy.deepcopy(module).cpu().to(DEVICE)):
        assert isinstance(twin.fc1_weight, Float8Tensor) and isinstance(
            twin.fc1_weight, nn.Parameter
        )
        assert_same(twin(x), module(x))


def test_changing_an_fp8_weight_before_backward_raises():
    with te.fp8_model_init(), te.fp8_autocast():
        module = te.Linear(16, 16)
        y = module(randn(16, 16, grad=True))
    with torch.no_grad():
        module.weight.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_the_initial_value_can_be_kept():
    with te.fp8_model_init(preserve_high_precision_init_val=True):
        weight = te.Linear(16, 16).weight
    assert_rounded(weight, weight.get_high_precision_init_val().to(DEVICE))
    weight.clear_high_precision_init_val()
    assert weight.get_high_precision_init_val() is None


@pytest.mark.parametrize("emptied", [False, True])
def test_fp8_weights_may_be_deferred(emptied):
    with te.fp8_model_init():
        module = te.Linear(16, 16, device="meta")
    (module.to_empty(device=DEVICE) if emptied else module).reset_parameters()
    assert isinstance(module.weight, Float8Tensor) and module.weight.device.type == DEVICE
