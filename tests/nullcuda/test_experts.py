"""What torch's CUDA build does with grouped experts and the permutations."""

import os

import nullcuda
import pytest
import torch

import transformer_engine.pytorch as te
from tests.support import give_main_grads
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling
from transformer_engine.pytorch import router

BFLOAT16 = {"dtype": torch.bfloat16, "device": "cuda"}
RECIPES = {None: None, "delayed": DelayedScaling(), "current": Float8CurrentScaling()}


def calls_of_a_step(experts, splits=None, recipe=None, **options):
    model = te.GroupedLinear(experts, 256, 512, **BFLOAT16 | options)
    if options.get("fuse_wgrad_accumulation"):
        give_main_grads(model)
    splits = [0, *range(101, 100 + experts)] if splits is None else splits
    x = torch.empty(sum(splits), 256, dtype=model.weight0.dtype, device="cuda", requires_grad=True)
    for _ in range(2):
        model.zero_grad()
        with nullcuda.calls() as seen, te.fp8_autocast(bool(recipe), fp8_recipe=RECIPES[recipe]):
            y = model(x, splits)
            y.backward(y.detach())
    return seen


@pytest.mark.filterwarnings("ignore:This GPU has no FP8")
@pytest.mark.parametrize("splits", [None, [0, 0, 0, 0], [0, 0, 1, 0]], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": torch.float16}, {"fuse_wgrad_accumulation": True}]
    + [{"recipe": name, "fuse_wgrad_accumulation": name == "delayed"} for name in RECIPES if name],
    ids=str,
)
def test_splits_on_the_host_cost_no_wait(options, splits):
    assert calls_of_a_step(4, splits, **options).waits == []


def test_on_hopper_splits_on_the_device_cost_no_wait():
    model = te.GroupedLinear(4, 256, 512, **BFLOAT16)
    x = torch.empty(100, 256, **BFLOAT16, requires_grad=True)
    if os.environ["NULLCUDA_SM"] != "90":
        pytest.skip("a loop needs the splits' values")
    splits = torch.empty(4, dtype=torch.int64, device="cuda")
    with nullcuda.calls() as seen:
        model(x, splits).sum().backward()
    assert seen.waits == []


@pytest.mark.parametrize("bias", [False, True])
def test_on_hopper_the_kernels_do_not_grow_with_the_experts(bias):
    few, many = (len(calls_of_a_step(count, bias=bias).kernels) for count in (4, 32))
    assert (many == few) == (os.environ["NULLCUDA_SM"] == "90")


@pytest.mark.parametrize("function", ["softmax", "sigmoid", "sqrtsoftplus"])
def test_the_router_costs_no_wait(function):
    logits = torch.empty(1000, 12, **BFLOAT16, requires_grad=True)
    bias = None if function == "softmax" else logits.detach()[0].float()
    with nullcuda.calls() as seen:
        probs, mask = router.fused_topk_with_score_function(
            logits, 4, False, 3, 2, 2.5, function, bias, "bitmap_u8"
        )
        mask, scores = router.fused_compute_score_for_moe_aux_loss(logits, 4, function)
        loss = router.fused_moe_aux_loss(scores, mask.sum(0), mask.sum() // 4, 12, 4, 0.1)
        (loss + probs.sum()).backward()
    assert seen.waits == []


@pytest.mark.parametrize("triton", ["0", "1"])
def test_permutations_cost_no_wait(triton, monkeypatch):
    monkeypatch.setenv("NVTE_TRITON", triton)
    x = torch.empty(1000, 320, **BFLOAT16, requires_grad=True)
    probs = torch.empty(1000, 12, device="cuda", requires_grad=True)
    mask, chunks = probs > 0, torch.arange(12, device="cuda")
    with nullcuda.calls() as seen:
        rows, each, row_id_map = te.moe_permute_with_probs(x, probs, mask, 2000)
        rows, each = te.moe_sort_chunks_by_index_with_probs(rows, each, chunks, chunks)
        te.moe_unpermute(rows, row_id_map.clone(), pad_offsets=chunks)
        te.moe_unpermute(te.moe_permute(x, mask.int(), 2000)[0], row_id_map.clone())
        te.moe_permute_and_pad_with_probs(x, probs, mask, torch.arange(12), 16)
        padded, _ = te.Fp8Padding(2)(rows, [1999, 1])
        y = te.moe_unpermute(te.Fp8Unpadding(2)(padded, [1999, 1]), row_id_map, probs)
        rows, row_id_map = te.moe_permute(y, mask[:, :2].int(), -1, map_type="index")
        (te.moe_unpermute(rows, row_id_map, map_type="index").sum() + each.sum()).backward()
    assert seen.waits == []
    assert any("sum_kernel" in str(name) for name in seen.kernels) == (triton == "1")
