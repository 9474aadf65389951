"""Megatron's checkpoints, ``fp8_param``, recomputation and fusions, on two ranks."""

import functools
import importlib.metadata
import os
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import transformer_engine.pytorch as te
from tests import ranks
from tests.megatron.test_gpt import SWIGLU
from tests.support import ROOT, assert_same

pytestmark = pytest.mark.cuda
DELAYED = {"fp8": "hybrid", "fp8_amax_history_len": 4, "fp8_amax_compute_algo": "max"}
CURRENT = {"fp8": "hybrid", "fp8_recipe": "tensorwise"}
FP8_PARAM = {"fp8_param": True, "sharded_optimizer": True}
OFFLOADED = {
    "cpu_offloading": True,
    "cpu_offloading_num_layers": 1,
    "cpu_offloading_weights": True,
    "batch": 64,  # large enough to move
}
PRECISION_AWARE = {"use_precision_aware_optimizer": True}
EIGHT_BYTES = PRECISION_AWARE | {
    "exp_avg_dtype": torch.bfloat16,
    "exp_avg_sq_dtype": torch.bfloat16,
}
SCALED_STATE = PRECISION_AWARE | {"exp_avg_dtype": torch.uint8, "exp_avg_sq_dtype": torch.float16}
SCALED_STATE |= {"main_params_dtype": torch.float16}
ON_THE_CPU = PRECISION_AWARE | {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 0.5}
GPT_OSS = {
    "gated_linear_unit": True,
    "softmax_type": "learnable",
    "window_size": (4, 0),
    "window_attn_skip_freq": 2,
    "num_query_groups": 2,
    "num_moe_experts": 4,
    "moe_grouped_gemm": True,
    "moe_token_dispatcher_type": "alltoall",
    "moe_permute_fusion": True,
    "moe_router_fusion": True,
    "moe_router_load_balancing_type": "none",
    "add_bias_linear": True,
    "bias_dropout_fusion": False,
    "activation_func_clamp_value": 7.0,
    "glu_linear_offset": 1.0,
}
OWN_FSDP = {
    "use_megatron_fsdp": True,
    "data_parallel_sharding_strategy": "optim_grads_params",
    "megatron_fsdp_main_grads_dtype": torch.float32,
    "overlap_param_gather": True,
    "overlap_grad_reduce": True,
    "gradient_reduce_div_fusion": False,  # the simulator has no PREMUL_SUM
}
TINY = {"num_layers": 1, "hidden_size": 16, "ffn_hidden_size": 16, "num_attention_heads": 2}


def start(**options):
    from tests.megatron.training import Training

    training = Training(**options)
    weight = training.gpt.decoder.layers[0].self_attention.linear_qkv.weight
    weight = getattr(weight, "orig_param", weight)  # Megatron's FSDP shows a shard in its place
    assert isinstance(weight, te.Float8Tensor) == options.get("fp8_param", False)
    return training


def resuming_gives_the_same_bits(**options):
    from tests.megatron.training import shared_folder

    with shared_folder() as folder:
        uninterrupted = start(**options)
        (first_loss, _), saved_weights = uninterrupted.steps([0, 1])
        uninterrupted.save(folder)
        expected = uninterrupted.steps([2, 3])
        resumed = start(seed=1, **options)
        resumed.load(folder)
    if not (options.get("fp8_param") and options.get("adam")):  # whose scales may double on loading
        assert_same(resumed.weights(), saved_weights)
    assert_same(resumed.steps([2, 3]), expected)
    assert expected[0][-1] < first_loss - 0.3
    if options.get("cpu_offloading"):
        assert resumed.gpt.decoder.offload_context.report().to_dict()["freed_bytes"] > 0


def checkpoints_of_torchs_adamw_train_on(sharded_optimizer):
    """A release with no FusedAdam saved these after two steps, and then took two more."""
    from tests.megatron.training import shared_folder

    release = importlib.metadata.version("megatron-core")
    name = "distributed" if sharded_optimizer else "plain"
    training = start(seed=1, sharded_optimizer=sharded_optimizer, **TINY)
    with shared_folder() as folder:
        if dist.get_rank() == 0:
            zipfile.ZipFile(ROOT / "tests/data/megatron_adamw_format_2.zip").extractall(folder)
        dist.barrier()
        training.load(f"{folder}/{release}/{name}")
        losses, weights = torch.load(Path(folder, release, f"{name}.pt"), map_location="cuda")
    before = training.weights()
    found, after = training.steps([2, 3])
    assert found == pytest.approx(losses[dist.get_rank()], abs=2e-3)
    moved, expected = (
        torch.cat([(each[key].float() - before[key]).flatten() for key in before])
        for each in (after, weights)
    )
    assert (moved - expected).norm() < 0.03 * expected.norm()


def precision_aware_fp8_weights_follow_their_masters():
    """A rank has all, part or none of each weight. The rate makes them outgrow their scales."""
    options = DELAYED | FP8_PARAM
    first = (training := start(**options, adam=PRECISION_AWARE | {"lr": 0.03})).weights()
    _, weights = training.steps(range(6))
    held = {name: value for name, value in weights.items() if isinstance(value, list)}
    dist.all_gather_object(everyones := [None, None], held)
    assert_same(*everyones)
    assert all(scale > 2 * first[name][1] for name, (_, scale) in held.items())
    assert all((data & 0x7F).max() < 0x7E for data, _ in held.values())
    adam = training.optimizer.chained_optimizers[0].optimizer
    for shard in (each for each in adam.state if isinstance(each, te.Float8Tensor)):
        values, master = shard.float(), adam.get_unscaled_state(shard, "master_param")
        torch.testing.assert_close(values, master, rtol=0.07, atol=1e-4)


def a_model_like_gpt_oss_trains_its_sinks():
    from tests.megatron.training import quick_gelu

    options = GPT_OSS | {"activation_func": quick_gelu}
    with torch.compiler.set_stance("force_eager"):  # the simulator has no Inductor
        resuming_gives_the_same_bits(sharded_optimizer=True, adam=EIGHT_BYTES, **options)
        before = (training := start(**options)).weights()
        _, after = training.steps([0])
    sinks = [name for name in before if name.endswith("softmax_offset")]
    assert len(sinks) == 2 and all((before[name] != after[name]).all() for name in sinks)


def fp8_weights_load_at_another_tensor_parallel_size():
    """Each rank's part has a scale of its own, so joined parts are rounded again."""
    from tests.megatron.training import shared_folder

    options = DELAYED | FP8_PARAM | SWIGLU
    with shared_folder() as folder:
        split = start(size=2, **options)
        split.steps([0, 1])
        split.save(folder)
        expected = split.step(2, replica=0)
        joined = start(size=1, seed=1, **options)
        joined.load_model(folder)
    assert joined.step(2, replica=0) == pytest.approx(expected, abs=0.01)


def fp8_param_changes_no_loss(**options):
    """Under current scaling, a weight is rounded the same way whether or not it is held in FP8.

    Clipping is off: Megatron sums the gradients' norm in an order that follows its buffers, and
    FP8 weights have a buffer of their own.
    """
    options |= CURRENT | {"clip": 0.0}
    expected, _ = start(sharded_optimizer=True, **options).steps(range(3))
    assert_same(start(**FP8_PARAM, **options).steps(range(3))[0], expected)


def fp8_param_starts_from_weights_made_on_the_cpu():
    options = CURRENT | {"use_cpu_initialization": True}
    if importlib.metadata.version("megatron-core") != "0.16.1":
        return fp8_param_changes_no_loss(**options)
    training = start(**FP8_PARAM, **options)
    training.optimizer.reload_model_params()  # as docs/distributed.md says
    losses, _ = training.steps(range(3))
    assert losses == pytest.approx(start(**options).steps(range(3))[0], abs=0.02)


def recomputation_changes_nothing(**options):
    expected = start(**options).steps(range(3))
    for how in (
        {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
        {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "mlp"]},
    ):
        assert_same(start(**options, **how).steps(range(3)), expected)


def megatrons_fsdp_follows_its_ddp(**options):
    sharded = start(ddp=OWN_FSDP, **options)
    losses = [sharded.step(number) for number in range(4)]
    assert losses == pytest.approx(start(**options).steps(range(4))[0], abs=0.002)


def fusions_change_little():
    expected, _ = start(size=2, **DELAYED).steps(range(3))
    for change in ({"gradient_accumulation_fusion": False}, {"apply_rope_fusion": True}):
        losses, _ = start(size=2, **DELAYED, **change).steps(range(3))
        assert losses == pytest.approx(expected, abs=0.02)


def the_fused_loss_equals_megatrons_own():
    expected, _ = start(size=2).steps(range(3))
    fused = start(size=2, cross_entropy_loss_fusion=True, cross_entropy_fusion_impl="te")
    name = "megatron.core.extensions.transformer_engine.parallel_cross_entropy"
    with mock.patch(name, wraps=te.parallel_cross_entropy) as ours:
        losses, _ = fused.steps(range(3))
    assert ours.called and losses == pytest.approx(expected, abs=1e-3)


def resumes(**options):
    return functools.partial(resuming_gives_the_same_bits, **options)


SCENARIOS = {
    "resumes dense": resumes(size=2, **SWIGLU),
    "resumes offloaded": resumes(sharded_optimizer=True, **OFFLOADED),
    "resumes offloaded with the plain optimizer": resumes(**OFFLOADED),
    "resumes with the distributed optimizer": resumes(sharded_optimizer=True),
    "resumes precision-aware": resumes(sharded_optimizer=True, adam=EIGHT_BYTES),
    "resumes with scaled state": resumes(sharded_optimizer=True, adam=SCALED_STATE),
    "resumes precision-aware fp8_param": resumes(**DELAYED, **FP8_PARAM, adam=PRECISION_AWARE),
    "resumes precision-aware with current scaling": resumes(
        **CURRENT, **FP8_PARAM, adam=EIGHT_BYTES
    ),
    "precision-aware fp8_param": precision_aware_fp8_weights_follow_their_masters,
    "resumes from torch's AdamW": functools.partial(checkpoints_of_torchs_adamw_train_on, False),
    "resumes from torch's AdamW, distributed": functools.partial(
        checkpoints_of_torchs_adamw_train_on, True
    ),
    "sinks": a_model_like_gpt_oss_trains_its_sinks,
    "resumes delayed scaling": resumes(size=2, **DELAYED),
    "resumes current scaling": resumes(**CURRENT),
    "resumes fp8_param with delayed scaling": resumes(**DELAYED, **FP8_PARAM, **SWIGLU),
    "resumes fp8_param with current scaling": resumes(**CURRENT, **FP8_PARAM),
    "resumes fp8_param offloaded": resumes(size=2, **DELAYED, **FP8_PARAM, **OFFLOADED),
    "resumes fp8_param with the plain optimizer": resumes(fp8_param=True, **CURRENT),
    "reshards fp8_param": fp8_weights_load_at_another_tensor_parallel_size,
    "fp8_param": fp8_param_changes_no_loss,
    "fp8_param gathered during forward": functools.partial(
        fp8_param_changes_no_loss,
        ddp={"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 5000},
    ),
    "fp8_param initialised on the CPU": fp8_param_starts_from_weights_made_on_the_cpu,
    "recomputes delayed scaling": functools.partial(
        recomputation_changes_nothing, size=2, hidden_dropout=0.1, **DELAYED
    ),
    "recomputes fp8_param": functools.partial(
        recomputation_changes_nothing, **CURRENT, **FP8_PARAM
    ),
    "fused gradients and RoPE": fusions_change_little,
    "fused loss": the_fused_loss_equals_megatrons_own,
}
if os.environ.get("TE_MEGATRON_VERSION", "0.16.1") != "0.16.1":  # see docs/distributed.md
    SCENARIOS["resumes with state on the CPU"] = resumes(sharded_optimizer=True, adam=ON_THE_CPU)
    SCENARIOS["own FSDP"] = functools.partial(
        megatrons_fsdp_follows_its_ddp, sharded_optimizer=True
    )
    SCENARIOS["own FSDP with fp8_param"] = functools.partial(
        megatrons_fsdp_follows_its_ddp, **CURRENT, **FP8_PARAM
    )

test_scenario = ranks.scenario_test(__name__, SCENARIOS)


def test_the_release_is_the_one_that_the_suite_asked_for():
    wanted = os.environ.get("TE_MEGATRON_VERSION") or pytest.skip("none was asked for")
    assert importlib.metadata.version("megatron-core") == wanted


if __name__ == "__main__":
    ranks.serve(SCENARIOS)
