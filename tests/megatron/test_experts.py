"""Megatron's grouped experts and fused permutation, on two expert-parallel ranks."""

import functools
import re

import pytest
import torch
import torch.distributed as dist

import transformer_engine.pytorch as te
from tests import ranks
from tests.megatron.test_gpt import SWIGLU
from tests.megatron.test_training import CURRENT, DELAYED, FP8_PARAM
from tests.support import MIB, assert_same, live_bytes

pytestmark = pytest.mark.cuda
EXPERTS = 4
MIXTURE = SWIGLU | {
    "num_moe_experts": EXPERTS,
    "moe_router_topk": 2,
    "moe_grouped_gemm": True,
    "moe_permute_fusion": True,
    "moe_token_dispatcher_type": "alltoall",
    "moe_aux_loss_coeff": 0.01,
    "expert_model_parallel_size": 2,
    "add_bias_linear": False,
}
UNFUSED = {"moe_grouped_gemm": False, "moe_permute_fusion": False}


def start(**options):
    from tests.megatron.training import Training

    training = Training(**MIXTURE | options)
    experts = training.gpt.decoder.layers[0].mlp.experts
    is_grouped = isinstance(getattr(experts, "linear_fc1", None), te.GroupedLinear)
    assert is_grouped == options.get("moe_grouped_gemm", True)
    return training


def gradients(training, first_expert=0):
    """By names that are the same for grouped experts and separate ones, on any rank."""
    found = {}
    for name, parameter in training.gpt.named_parameters():
        if grouped := re.fullmatch(r"(.*)\.(linear_fc.\.[a-z]+)(\d+)", name):
            name = f"{grouped[1]}.local_experts.{int(grouped[3]) + first_expert}.{grouped[2]}"
        found[name] = parameter.main_grad.clone()
    return found


def it_matches_one_process(**options):
    """That has Megatron's own permutation and a loop over the experts, and both ranks' batches."""
    from tests.megatron.training import shared_folder

    options |= {"moe_aux_loss_coeff": 0.0, "clip": 0.0}  # that loss depends on the batch's size
    with shared_folder() as folder:
        alone = start(**options | UNFUSED | {"expert_model_parallel_size": 1, "batch": 22})
        alone.save(folder)
        expected = [alone.step(0, replica=0)], gradients(alone)
        expected[0].extend(alone.step(number, replica=0) for number in (1, 2))
        spread = start(**options, seed=1, batch=11)
        spread.load_model(folder)
    spread.optimizer.reload_model_params()
    losses, found = [spread.step(0)], gradients(spread, dist.get_rank() * EXPERTS // 2)
    losses = torch.tensor([*losses, spread.step(1), spread.step(2)], device="cuda")
    dist.all_reduce(losses)
    assert (losses / 2).tolist() == pytest.approx(expected[0], abs=2e-3)
    for name, gradient in found.items():
        assert (gradient - expected[1][name]).norm() < 0.02 * gradient.norm(), name


def offloading_changes_nothing(**options):
    options |= {"num_layers": 4, "batch": 40}

    def run(budget=None, **more):
        training, held = start(**options, **more), []
        decoder = training.gpt.decoder
        handle = budget and te.enable_offload(training.gpt, activation_budget=budget)
        decoder.register_forward_pre_hook(lambda *_: held.append(-live_bytes()))
        decoder.register_forward_hook(lambda *_: held.append(held.pop() + live_bytes()))
        results = training.steps(range(3))
        reporter = handle or (decoder.offload_context if more else None)
        return results, max(held[-2:]), reporter and reporter.report().to_dict()

    expected, held_off, _ = run()
    assert expected[0][-1] < expected[0][0] - 0.2
    by_count = {"cpu_offloading": True, "cpu_offloading_num_layers": 2}
    # Each rank has a budget of its own, and so a plan of its own.
    for way in (by_count, {"budget": ("40%", "60%")[dist.get_rank()]}):
        results, held_on, report = run(**way)
        assert_same(results, expected)
        assert held_on < 0.7 * held_off and report["freed_bytes"] > MIB


def resuming_gives_the_same_bits(**options):
    from tests.megatron.training import shared_folder

    with shared_folder() as folder:
        uninterrupted = start(**options)
        uninterrupted.steps([0, 1])
        uninterrupted.save(folder)
        expected = uninterrupted.steps([2, 3])
        resumed = start(seed=1, **options)
        resumed.load(folder)
    assert_same(resumed.steps([2, 3]), expected)


def expert_scales(training):
    """By the expert's number over all ranks, whether it is in a group or alone."""
    mixture, found = training.gpt.decoder.layers[0].mlp, {}
    for name in ("linear_fc1", "linear_fc2"):
        modules = [each for key, each in mixture.experts.named_modules() if key.endswith(name)]
        for way in ("scaling_fwd", "scaling_bwd"):
            histories = [module.fp8_meta[way] for module in modules]
            rows = torch.cat([torch.vstack([h.scale, h.amax_history]).cpu() for h in histories], 1)
            numbers = mixture.local_expert_indices
            found |= {(n, name, way): own for n, own in zip(numbers, rows.chunk(len(numbers), 1))}
    return found


def experts_keep_their_scales_when_regrouped():
    from tests.megatron.training import shared_folder

    training, joined = start(**DELAYED), {"expert_model_parallel_size": 1}
    training.step(0)
    for module in training.gpt.modules():  # the ranks have shared their amaxes, so set them apart
        if isinstance(module, te.GroupedLinear):
            module.fp8_meta["scaling_fwd"].scale.mul_(1 + dist.get_rank())
    expected = expert_scales(training)
    for grouping in (joined, UNFUSED, joined, {}):
        with shared_folder() as folder:
            training.save(folder)
            training = start(**DELAYED, **grouping, seed=1)
            training.load_model(folder)
        found = expert_scales(training)
        assert_same({key: found[key] for key in expected}, expected)


def a_recomputed_router_counts_once():
    from megatron.core.transformer.moe import moe_utils

    def logged(**options):
        training = start(**CURRENT, **options)
        moe_utils.clear_aux_losses_tracker()
        results = training.steps([0])
        losses = moe_utils.get_moe_layer_wise_logging_tracker()["load_balancing_loss"]["values"]
        losses = losses[: training.gpt.config.num_layers]  # an earlier model may have had more
        assert losses.all()
        return results, losses.clone()

    how = {"recompute_granularity": "full", "recompute_method": "uniform"}
    assert_same(logged(**how, recompute_num_layers=1), logged())


def the_fused_permutation_changes_little(**options):
    expected, _ = start(**options, moe_permute_fusion=False).steps(range(2))
    assert start(**options).steps(range(2))[0] == pytest.approx(expected, abs=2e-3)


def recomputation_changes_nothing():
    how = {"recompute_granularity": "selective", "recompute_modules": ["moe_act", "layernorm"]}
    assert_same(start(**how).steps(range(2)), start().steps(range(2)))


SCENARIOS = {
    "one process": it_matches_one_process,
    "one process, by all-gather": functools.partial(
        it_matches_one_process, moe_token_dispatcher_type="allgather"
    ),
    "offloaded": offloading_changes_nothing,
    "offloaded in FP8": functools.partial(offloading_changes_nothing, **DELAYED),
    "offloaded, by all-gather": functools.partial(
        offloading_changes_nothing, moe_token_dispatcher_type="allgather"
    ),
    "regroups delayed scaling": experts_keep_their_scales_when_regrouped,
    "resumes with biases": functools.partial(resuming_gives_the_same_bits, add_bias_linear=True),
    "resumes delayed scaling": functools.partial(resuming_gives_the_same_bits, **DELAYED),
    "resumes fp8_param": functools.partial(resuming_gives_the_same_bits, **CURRENT, **FP8_PARAM),
    "dropped tokens": functools.partial(
        the_fused_permutation_changes_little, moe_expert_capacity_factor=0.7
    ),
    "sharded experts": functools.partial(
        the_fused_permutation_changes_little, size=2, expert_model_parallel_size=1
    ),
    "recomputes": recomputation_changes_nothing,
    "recomputes layers in FP8": a_recomputed_router_counts_once,
}

test_scenario = ranks.scenario_test(__name__, SCENARIOS)

if __name__ == "__main__":
    ranks.serve(SCENARIOS)
