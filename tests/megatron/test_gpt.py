"""Megatron-Core's released GPT, DDP, optimizer and schedule, on two ranks."""

import functools

import pytest
import torch

import transformer_engine.pytorch as te
from tests import ranks
from tests.support import MIB, ROOT, assert_same, live_bytes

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
}


test_scenario = ranks.scenario_test(__name__, SCENARIOS)


def test_the_example():
    output = ranks.torchrun(
        2, ROOT / "examples/megatron_gpt.py", "--tensor-parallel=2", "--budget=40%"
    )
    assert output.count("in evaluation") == 4 and " 0 B freed" not in output


if __name__ == "__main__":
    ranks.serve(SCENARIOS)
