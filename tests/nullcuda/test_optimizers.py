"""Torch's CUDA kernels take what the fused optimizers give them, and the host never waits."""

import nullcuda
import pytest
import torch

from transformer_engine.pytorch import optimizers

BF16 = torch.bfloat16
MOMENTS = {"exp_avg_dtype": BF16, "exp_avg_sq_dtype": BF16}
pytestmark = pytest.mark.filterwarnings("error:.*Triton")


def weights(count, dtype):
    params = [torch.empty(1000, dtype=dtype, device="cuda").requires_grad_() for _ in range(count)]
    for param in params:
        param.grad = torch.empty_like(param)
    return params


def second_step(optimizer):
    optimizer.step()
    with nullcuda.calls() as seen:
        optimizer.step()
    assert seen.waits == []
    return seen


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float32, {"capturable": True, "bias_correction": False}),
        (torch.float16, {"master_weights": True}),
        (BF16, {"master_weights": True, "store_param_remainders": True, **MOMENTS}),
    ],
    ids=str,
)
def test_more_tensors_add_no_more_kernels_than_in_torchs_fused_adamw(dtype, options):
    def added(make):
        few, many = (len(second_step(make(weights(n, dtype))).kernels) for n in (1, 200))
        return many - few

    torchs = added(lambda params: torch.optim.AdamW(params, fused=True))
    assert added(lambda params: optimizers.FusedAdam(params, **options)) <= torchs


@pytest.mark.any_architecture
def test_a_capturable_step_copies_nothing_from_the_host():
    adam = optimizers.FusedAdam(weights(3, BF16), capturable=True, master_weights=True, **MOMENTS)
    assert [copy for copy in second_step(adam).copies if copy.direction != "on_device"] == []


@pytest.mark.any_architecture
@pytest.mark.parametrize(
    "options",
    [
        {"store_param_remainders": True},
        {"exp_avg_dtype": torch.uint8, "exp_avg_sq_dtype": torch.half},
    ],
    ids=["remainders", "scaled"],
)
def test_the_twin_does_not_wait_either(options, monkeypatch):
    monkeypatch.setenv("NVTE_TRITON", "0")
    assert second_step(
        optimizers.FusedAdam(weights(3, BF16), master_weights=True, **options)
    ).kernels


@pytest.mark.any_architecture
def test_clipping_takes_a_few_kernels_and_no_wait():
    gradients = [param.grad for param in weights(100, torch.float32)]
    flag, apply = torch.zeros(1, dtype=torch.int32, device="cuda"), optimizers.multi_tensor_applier
    with nullcuda.calls() as seen:
        norm, _ = apply(optimizers.multi_tensor_l2norm, flag, [gradients], False)
        apply(optimizers.multi_tensor_scale_tensor, flag, [gradients, gradients], 1 / norm)
    assert seen.waits == [] and len(seen.kernels) < 40
