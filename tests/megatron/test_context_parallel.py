"""Megatron's GPT on two context-parallel ranks."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from tests import ranks
from tests.megatron.test_gpt import SWIGLU
from tests.support import MIB, assert_same, live_bytes
from transformer_engine.pytorch.attention.parallel import ring, ulysses

pytestmark = pytest.mark.cuda
SHARED = {"context_parallel_size": 2}
GROUPED = SWIGLU | {"num_query_groups": 2}


def start(**options):
    from tests.megatron.training import Training

    return Training(**GROUPED | options)


def start_with_both_methods(**options):
    """The first layer passes keys. Megatron 0.16.1 cannot take a list of ``cp_comm_type``."""
    training = start(**SHARED, **options, cp_comm_type="a2a")
    training.gpt.decoder.layers[0].self_attention.core_attention.cp_comm_type = "p2p"
    return training


def mean_over_ranks(values):
    total = torch.tensor(values, device="cuda")
    dist.all_reduce(total)
    return (total / 2).tolist()


def assert_close_gradients(found, expected):
    for name, grad in expected.items():
        assert (found[name] - grad).norm() < 0.01 * grad.norm(), name


def it_trains_as_one_process_does():
    """Without context parallelism the two ranks are replicas, and get the same batch."""

    def run(training):
        losses = [training.step(0, replica=0)]
        grads = {name: p.main_grad.clone() for name, p in training.gpt.named_parameters()}
        losses += [training.step(number, replica=0) for number in (1, 2)]
        return mean_over_ranks(losses), grads

    expected_losses, expected_grads = run(start())
    assert expected_losses[-1] < expected_losses[0] - 0.3
    with (
        mock.patch.object(ring, "attend", wraps=ring.attend) as passed,
        mock.patch.object(ulysses, "attend", wraps=ulysses.attend) as traded,
    ):
        losses, grads = run(start_with_both_methods())
    assert passed.call_count == traded.call_count > 0
    assert losses == pytest.approx(expected_losses, abs=2e-3)
    assert_close_gradients(grads, expected_grads)


def offloading_changes_no_bit():
    """The two layers that a count of layers offloads have a method each."""

    def run(budget=None, **options):
        dropouts = {"attention_dropout": 0.1, "hidden_dropout": 0.1}
        size = {"batch": 8, "sequence": 128, "hidden_size": 128, "num_layers": 3}
        training = start_with_both_methods(**dropouts, **size, **options)
        decoder, held = training.gpt.decoder, []
        if budget:
            te.enable_offload(training.model, activation_budget=budget)
        decoder.register_forward_pre_hook(lambda *_: held.append(-live_bytes()))
        decoder.register_forward_hook(lambda *_: held.append(held.pop() + live_bytes()))
        gc.collect()
        return training.steps(range(2)), held[-1]

    expected, held_off = run()
    by_layers = {"cpu_offloading": True, "cpu_offloading_num_layers": 2}
    for way in (by_layers, {"budget": ("50%", "10%")[dist.get_rank()]}):
        results, held_on = run(**way)
        assert_same(results, expected)
        assert held_on < held_off - MIB / 2


def packed_sequences_equal_one_process():
    """With fused RoPE, and with the group given for each microbatch as well."""
    from megatron.core.packed_seq_params import PackedSeqParams

    bounds, edges = (torch.tensor(x, device="cuda").int() for x in ([0, 5, 16], [0, 8, 20]))
    packing = {"qkv_format": "thd", "max_seqlen_q": 12, "max_seqlen_kv": 12}
    for side in ("q", "kv"):
        packing |= {f"cu_seqlens_{side}": bounds, f"cu_seqlens_{side}_padded": edges}
    tokens = torch.arange(21, device="cuda")[None] * 7 % 128
    is_real = torch.tensor([1] * 5 + [0] * 3 + [1] * 11 + [0], device="cuda")

    def model(**options):
        return start(**options, apply_rope_fusion=True, gradient_accumulation_fusion=False).gpt

    def run(gpt, own, **more):
        packed = PackedSeqParams(**packing, **more)
        inputs, labels = tokens[:, :-1][:, own], tokens[:, 1:][:, own]
        losses = gpt(inputs, None, None, labels=labels, packed_seq_params=packed)[0] * is_real[own]
        weight = gpt.decoder.layers[0].self_attention.linear_qkv.weight
        return losses, torch.autograd.grad(losses.sum(), weight)[0].float()

    expected, expected_grad = run(model(), slice(None))
    shared = model(**SHARED)
    own = tex.thd_get_partitioned_indices(edges, 20, 2, dist.get_rank()).long()
    for more in ({}, {"local_cp_size": 2, "cp_group": dist.group.WORLD}):
        losses, grad = run(shared, own, **more)
        dist.all_reduce(grad)
        torch.testing.assert_close(losses, expected[own], atol=5e-3, rtol=0)
        assert_close_gradients({"qkv": grad}, {"qkv": expected_grad})


def it_sees_the_largest_scores_of_one_process():
    """They are what ``qk_clip`` goes by."""
    outcomes = []
    for make in (start, start_with_both_methods):
        training = make(log_max_attention_logit=True)
        training.step(0, replica=0)
        cores = [layer.self_attention.core_attention for layer in training.gpt.decoder.layers]
        outcomes.append(torch.stack([core.current_max_attn_logits for core in cores]))
    assert outcomes[0].shape == (2, 4) and outcomes[0].min() > 0
    torch.testing.assert_close(*outcomes, atol=0, rtol=0.03)


def its_checkpoint_repeats_the_first_runs_group_and_dropout():
    from megatron.core import tensor_parallel

    training = start(**SHARED, attention_dropout=0.5)
    core = training.gpt.decoder.layers[0].self_attention.core_attention
    group, tracker = core.cp_group, tensor_parallel.get_cuda_rng_tracker()
    (heads, size), (groups, _), _ = core._heads()
    shards = [torch.randn(8, 2, n, size, device="cuda").bfloat16() for n in (heads, groups, groups)]
    states, outcomes = tracker.get_states(), []

    def run(*inputs):
        return te.DotProductAttention.forward(core, *inputs)

    for way in (run, lambda *inputs: tensor_parallel.checkpoint(run, False, *inputs)):
        tracker.set_states(dict(states))
        core.cp_group, inputs = group, [x.clone().requires_grad_() for x in shards]
        out = way(*inputs)
        core.cp_group = None
        out.square().sum().backward()
        outcomes.append([x.grad for x in inputs])
    assert_same(*outcomes)


SCENARIOS = {
    "against one process": it_trains_as_one_process_does,
    "offloaded": offloading_changes_no_bit,
    "largest scores": it_sees_the_largest_scores_of_one_process,
    "checkpointed": its_checkpoint_repeats_the_first_runs_group_and_dropout,
    "packed": packed_sequences_equal_one_process,
}

test_scenario = ranks.scenario_test(__name__, SCENARIOS)

if __name__ == "__main__":
    ranks.serve(SCENARIOS)
