"""Megatron-Core's released GPT, DDP, optimizer and schedule, on two ranks."""

import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import transformer_engine.pytorch as te
from tests import ranks
from tests.modules import test_delayed_gradients as delayed
from tests.support import MIB, ROOT, assert_same, give_main_grads, live_bytes, randn

pytestmark = pytest.mark.cuda
SWIGLU = {
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "activation_func": torch.nn.functional.silu,
}


def run(size, budget=None, kind="activation_budget", **options):
    from examples import megatron_gpt

    megatron_gpt.parallel_state.destroy_model_parallel()
    megatron_gpt.parallel_state.initialize_model_parallel(size)
    model, optimizer = megatron_gpt.build(size, **options)
    handle, held = budget and te.enable_offload(model, **{kind: budget}), []
    decoder = model.module.decoder
    decoder.register_forward_pre_hook(lambda *_: held.append(-live_bytes()))
    decoder.register_forward_hook(lambda *_: held.append(held.pop() + live_bytes()))
    losses = list(megatron_gpt.train(model, optimizer, steps=3))
    assert losses[-1][0] < losses[0][0] and losses[-1][1] < losses[0][1]
    assert isinstance(decoder.layers[0].mlp.linear_fc1, te.LayerNormLinear)
    reporter = handle or (decoder.offload_context if options.get("offload_layers") else None)
    results = [
        losses,
        [p.detach().clone() for p in model.parameters()],
        [p.main_grad for p in model.parameters()],
    ]
    return results, max(held[4:]), reporter and reporter.report().to_dict()


def offloading_changes_nothing(size, **options):
    expected, held_off, _ = run(size, **options)
    for way in ({"offload_layers": 2, "cpu_offloading_weights": True}, {"budget": "50%"}):
        results, held_on, report = run(size, **options, **way)
        assert_same(results, expected)
        assert held_on < held_off - MIB and report["freed_bytes"] > MIB


def its_state_is_left_alone():
    results, _, report = run(2, MIB, "memory_budget")
    assert_same(results, run(2)[0])
    assert report["left_alone"] == ["Megatron"] and not report["streamed_weight_bytes"]


def tensor_parallelism_equals_one_rank():
    options = {"use_cpu_initialization": True, "hidden_dropout": 0.0}
    torch.testing.assert_close(run(2, **options)[0][0], run(1, **options)[0][0], atol=1e-3, rtol=0)


MIXTURE = SWIGLU | {
    "num_moe_experts": 4,
    "moe_grouped_gemm": True,
    "moe_permute_fusion": True,
    "moe_token_dispatcher_type": "alltoall",
    "moe_shared_expert_intermediate_size": 128,
    "add_bias_linear": False,
    "num_layers": 1,
}


def the_router_is_megatrons():
    from megatron.core.transformer.moe import moe_utils

    from tests.megatron.training import Training

    def results(fused, logits, function, is_pre, groups, bias):
        x = logits.clone().requires_grad_()
        probs, mask = moe_utils.topk_routing_with_score_function(
            x, 4, is_pre, *groups, 2.5, function, bias, fused=fused
        )
        plain, scores = moe_utils.compute_routing_scores_for_aux_loss(x, 4, function, fused)
        loss = moe_utils.switch_load_balancing_loss_func(
            scores, plain.sum(0), 32, 4, 16, 0.1, fused
        )
        return probs, mask, plain, loss, torch.autograd.grad(loss + probs.square().sum(), x)

    kinds = ("softmax", False, None), ("softmax", True, None), ("sigmoid", False, randn(16))
    for (function, is_pre, bias), groups in itertools.product(kinds, [(None, None), (4, 2)]):
        arguments = randn(32, 16), function, is_pre, groups, bias
        torch.testing.assert_close(results(True, *arguments), results(False, *arguments))
    options = MIXTURE | {"moe_aux_loss_coeff": 0.1, "moe_router_dtype": "fp32"}
    fused, plain = (Training(**options, moe_router_fusion=on).steps([0, 1]) for on in (True, False))
    torch.testing.assert_close(fused[0], plain[0], atol=1e-3, rtol=0)


def norms_and_activations_are_recomputed_in_fp8():
    from tests.megatron.training import Training

    def run(*modules):
        recomputes = {"recompute_granularity": "selective", "recompute_modules": [*modules]}
        options = MIXTURE | {"fp8": "hybrid", "fp8_recipe": "tensorwise"}
        training, held = Training(**options, **recomputes if modules else {}), []
        decoder = training.gpt.decoder
        decoder.register_forward_pre_hook(lambda *_: held.append(-live_bytes()))
        decoder.register_forward_hook(lambda *_: held.append(held.pop() + live_bytes()))
        return training.steps([0, 1]), held[-1]

    (expected, held_off), (results, held_on) = run(), run("layernorm", "moe_act")
    assert_same(results, expected)
    assert held_on < held_off


def delayed_gradients_with_overlapped_reduction():
    from tests.megatron import training

    forward = training._forward

    def planned(batches, model, return_schedule_plan=False):
        """Megatron's schedule runs a layer's backward and its ``backward_dw`` from such a plan."""
        return forward(batches, model.build_schedule_plan if return_schedule_plan else model)

    def run(delays, option, **options):
        ddp = {"overlap_grad_reduce": True, "delay_wgrad_compute": delays}
        options |= MIXTURE | {option: delays, "expert_model_parallel_size": 2}
        one = training.Training(ddp=ddp, **options)
        one.gpt.config.no_sync_func = one.model.no_sync
        assert one.gpt.decoder.layers[0].mlp.experts.linear_fc1.need_backward_dw() == delays
        with mock.patch.object(training, "_forward", planned):
            return one.steps([0, 1])

    ways = {"delay_wgrad_compute": {"overlap_moe_expert_parallel_comm": True}}
    if hasattr(
        training.TransformerConfig, own_stream := "overlap_dispatch_backward_with_experts_wgrad"
    ):
        ways[own_stream] = {"gradient_accumulation_fusion": False}
    for option, options in ways.items():
        assert_same(run(True, option, **options), run(False, option, **options))


def delayed_gradients_with_tensor_parallelism():
    kinds = [
        functools.partial(te.LayerNormLinear, parallel_mode="column"),
        functools.partial(te.Linear, parallel_mode="row"),
        functools.partial(te.Linear, parallel_mode="column"),
        functools.partial(te.Linear, parallel_mode="row"),
        functools.partial(te.LayerNormMLP, set_parallel_mode=True),
    ]

    def run(delays, how, shards_tokens):
        options = {"sequence_parallel": shards_tokens, "fuse_wgrad_accumulation": shards_tokens}
        model = delayed.chain(kinds, delays, tp_group=dist.group.WORLD, **options)
        model[2].save_original_input = model[1].save_original_input = delays
        give_main_grads(model)
        torch.manual_seed(dist.get_rank() * shards_tokens)
        return delayed.microbatches(model, how)

    for settings in [(None, False), ("delayed", True), ("current", True)]:
        assert_same(run(True, *settings), run(False, *settings))


def torchs_data_parallelism_refuses_delayed_gradients():
    from torch.distributed.fsdp import fully_shard

    for wrap in (torch.nn.parallel.DistributedDataParallel, fully_shard):
        with pytest.raises(RuntimeError, match="under torch's DDP or FSDP"):
            wrap(delayed.chain([te.Linear], True))(randn(8, 32))


SCENARIOS = {
    "data parallel": functools.partial(offloading_changes_nothing, 1, hidden_size=192),
    "tensor parallel": functools.partial(
        offloading_changes_nothing, 2, num_query_groups=2, **SWIGLU
    ),
    "tensor parallel in FP8": functools.partial(offloading_changes_nothing, 2, fp8=True),
    "current scaling": functools.partial(
        offloading_changes_nothing, 1, fp8=True, fp8_recipe="tensorwise"
    ),
    "against one rank": tensor_parallelism_equals_one_rank,
    "memory_budget": its_state_is_left_alone,
    "router": the_router_is_megatrons,
    "recomputed in FP8": norms_and_activations_are_recomputed_in_fp8,
    "delayed, overlapped": delayed_gradients_with_overlapped_reduction,
    "delayed, tensor parallel": delayed_gradients_with_tensor_parallelism,
    "delayed, refused": torchs_data_parallelism_refuses_delayed_gradients,
}


test_scenario = ranks.scenario_test(__name__, SCENARIOS)


def test_the_example():
    output = ranks.torchrun(
        2, ROOT / "examples/megatron_gpt.py", "--tensor-parallel=2", "--budget=40%"
    )
    assert output.count("in evaluation") == 4 and " 0 B freed" not in output


if __name__ == "__main__":
    te.apex_substitute.install()
    ranks.serve(SCENARIOS)
