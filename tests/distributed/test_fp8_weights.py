"""FP8 weights under FSDP2 and DDP, and their checkpoints, on two ranks."""

import copy
import functools
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

import transformer_engine.pytorch as te
from tests import ranks
from tests.fp8.stored_weights import bits, is_fp8, mlp, values, weights
from tests.support import DEVICE, assert_same, randn, run_python
from transformer_engine.common.recipe import Float8CurrentScaling

SCENARIOS = {}


def scenario(*cases):
    def add(function):
        for case in cases or [{}]:
            name = " ".join([function.__name__, *map(str, case.values())])
            SCENARIOS[name] = functools.partial(function, **case)

    return add


@functools.cache
def mesh(kind):
    if kind == "two shards":
        return init_device_mesh(DEVICE, (2,))
    return init_device_mesh(DEVICE, (2, 1), mesh_dim_names=("replicas", "shards"))


def model(fp8=True, **options):
    """Its last two weights have an odd number of rows, and only one."""
    with te.fp8_model_init(fp8):
        first = mlp(fp8, **options)
        return nn.Sequential(first, te.Linear(16, 33, **options), te.Linear(33, 1, **options))


def sharded(module, over="two shards", **options):
    for each in (*module, module):
        fully_shard(each, mesh=mesh(over), **options)
    return module


def shared_folder():
    folder = [tempfile.mkdtemp(dir=sys.argv[1])]
    dist.broadcast_object_list(folder)
    return Path(folder[0])


def train(module, optimizer, x, fp8=False, steps=2):
    """All ranks take the same batch, so the mean of their gradients is exact."""

    def closure():
        optimizer.zero_grad()
        with te.fp8_autocast(fp8, fp8_recipe=Float8CurrentScaling()):
            loss = module(x).float().square().mean()
        loss.backward()
        return loss.detach()

    return [optimizer.step(closure) for _ in range(steps)]


def adam(module, **options):
    return torch.optim.AdamW(module.parameters(), lr=0.01, **options)


OPTIONS = {
    "plain": {},
    "kept after forward": {"reshard_after_forward": False},
    "replicas": {"over": "replicas"},
    "by columns": {"shard_placement_fn": lambda p: Shard(1) if p.shape == (48, 16) else None},
    **({"on the host": {"offload_policy": CPUOffloadPolicy()}} if DEVICE == "cuda" else {}),
}


@scenario(*({"name": name, "foreach": name == "plain"} for name in OPTIONS))
def sharding_changes_no_bit_of_training(name, foreach):
    whole, x = model(), randn(16, 16)
    shards = sharded(copy.deepcopy(whole), **OPTIONS[name])
    before = weights(whole)
    losses = [train(each, adam(each, foreach=foreach), x) for each in (shards, whole)]
    assert_same(*losses)
    assert all(is_fp8(p) for name, p in shards.named_parameters() if p.dim() == 2)
    assert_same(weights(shards), weights(whole))
    assert not torch.equal(values(whole[0].fc1_weight), before["0.fc1_weight"])


@scenario()
def the_gemms_get_the_gathered_bytes():
    whole, x, seen = nn.Sequential(mlp(), mlp()), randn(16, 16), []
    policy = MixedPrecisionPolicy(torch.bfloat16)
    shards = sharded(copy.deepcopy(whole), mp_policy=policy)
    shards[1].register_forward_pre_hook(lambda module, _: seen.append(bits(module.fc1_weight)))
    (loss,) = train(shards, adam(shards), x, fp8=True, steps=1)
    assert_same(seen, [bits(whole[1].fc1_weight)])
    assert_same([loss], train(whole.bfloat16(), adam(whole), x.bfloat16(), fp8=True, steps=1))


@scenario()
def offloading_changes_no_bit_of_it():
    whole, x = nn.Sequential(*(mlp(hidden=256) for _ in range(4))), randn(1024, 16)
    plain, offloaded = (sharded(copy.deepcopy(whole)) for _ in range(2))
    handle = te.enable_offload(offloaded, num_layers=2, offload_weights=True)
    assert_same(*(train(each, adam(each), x, fp8=True) for each in (offloaded, plain)))
    assert_same(weights(offloaded), weights(plain))
    assert handle.report().to_dict()["freed_bytes"] > 0


@scenario({"factor": 0}, {"factor": 5})
def a_shard_that_one_rank_wrote_is_gathered_at_one_scale(factor):
    shards, x = sharded(model()), randn(16, 16)

    def fail():
        raise KeyError

    with pytest.raises(KeyError):
        adam(shards).step(fail)
    if dist.get_rank():
        shards[1].weight.detach().to_local().mul_(factor)
    expected = values(shards[1].weight)
    shards(x)
    shards[1].unshard()
    torch.testing.assert_close(values(shards[1].weight), expected, rtol=0.07, atol=1e-5)


def save_in_the_background(state, checkpoint_id):
    group = dist.new_group(backend="gloo")
    dcp.async_save(state, checkpoint_id=checkpoint_id, process_group=group).result()


LAYOUTS = {"sharded": sharded, "whole": lambda module: module}
LAYOUTS["by columns"] = functools.partial(sharded, **OPTIONS["by columns"])


@scenario(
    {"source": "sharded", "target": "sharded", "blocking": False},
    {"source": "sharded", "target": "whole", "blocking": True},
    {"source": "whole", "target": "sharded", "blocking": True},
    {"source": "sharded", "target": "by columns", "blocking": False},
)
def training_resumes_from_a_distributed_checkpoint(source, target, blocking):
    saved, loaded = LAYOUTS[source](model()), LAYOUTS[target](model())
    optimizers, x, folder = [adam(saved), adam(loaded)], randn(16, 16), shared_folder()
    train(saved, optimizers[0], x)
    save = dcp.save if blocking else save_in_the_background
    save(dict(zip("mo", states.get_state_dict(saved, optimizers[0]))), checkpoint_id=folder)
    state = dict(zip("mo", states.get_state_dict(loaded, optimizers[1])))
    dcp.load(state, checkpoint_id=folder)
    states.set_state_dict(
        loaded, optimizers[1], model_state_dict=state["m"], optim_state_dict=state["o"]
    )
    assert_same(weights(loaded), weights(saved))
    assert_same(train(loaded, optimizers[1], x), train(saved, optimizers[0], x))
    assert_same(weights(loaded), weights(saved))


FUSED_ADAM = {
    "remainders": {"store_param_remainders": True, "exp_avg_dtype": torch.bfloat16},
    "scaled moments": {"exp_avg_dtype": torch.uint8, "exp_avg_sq_dtype": torch.float16},
}


@scenario(*({"name": name} for name in FUSED_ADAM))
def fused_adam_steps_and_resumes_shards(name):
    """A scaled moment has a scale for each shard, so only the others equal the whole's."""
    whole, x = model(params_dtype=torch.bfloat16), randn(16, 16, dtype=torch.bfloat16)
    saved, loaded = sharded(copy.deepcopy(whole)), sharded(model(params_dtype=torch.bfloat16))
    of_whole, of_saved, of_loaded = (
        te.optimizers.FusedAdam(each.parameters(), 0.01, master_weights=True, **FUSED_ADAM[name])
        for each in (whole, saved, loaded)
    )
    losses = train(saved, of_saved, x), train(whole, of_whole, x)
    if name == "remainders":
        assert_same((losses[0], weights(saved)), (losses[1], weights(whole)))
    assert all(t.placements == p.placements for p, s in of_saved.state.items() for t in s.values())
    folder = shared_folder()
    dcp.save(dict(zip("mo", states.get_state_dict(saved, of_saved))), checkpoint_id=folder)
    dcp.load(
        state := dict(zip("mo", states.get_state_dict(loaded, of_loaded))), checkpoint_id=folder
    )
    states.set_state_dict(
        loaded, of_loaded, model_state_dict=state["m"], optim_state_dict=state["o"]
    )
    assert_same(train(loaded, of_loaded, x), train(saved, of_saved, x))
    assert_same(weights(loaded), weights(saved))


@scenario(
    {"dtype": torch.float32, "broadcast": False},
    {"dtype": torch.bfloat16, "broadcast": True},
)
def a_full_state_dict_loads_into_shards(dtype, broadcast):
    saved, loaded = (sharded(model(params_dtype=dtype)) for _ in range(2))
    x = randn(16, 16).to(dtype)
    train(saved, adam(saved), x)
    options = states.StateDictOptions(full_state_dict=True, cpu_offload=broadcast)
    state = states.get_model_state_dict(saved, options=options)
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    states.set_model_state_dict(loaded, state, options=options)
    assert is_fp8(loaded[1].weight)
    assert_same(loaded(x), saved(x))
    assert_same(weights(loaded), weights(saved))


def reset(module):
    for each in module.modules():
        getattr(each, "reset_parameters", lambda: None)()


@scenario(*({"fp8": fp8, "emptied": emptied} for fp8 in (True, False) for emptied in (True, False)))
def a_deferred_model_is_initialised_in_shards(fp8, emptied):
    whole, x = model(fp8), randn(16, 16)
    with torch.device("meta"):
        shards = model(fp8)
    sharded(shards)
    torch.manual_seed(0)
    reset(shards.to_empty(device=DEVICE) if emptied else shards)
    assert is_fp8(shards[1].weight) == fp8 and shards[1].weight.to_local().shape[0] < 33
    assert_same(weights(shards), weights(whole))
    assert_same(train(shards, adam(shards), x), train(whole, adam(whole), x))


@scenario({"emptied": True}, {"emptied": False})
def a_deferred_model_is_loaded_in_shards(emptied):
    saved, x, folder = sharded(model()), randn(16, 16), shared_folder()
    dcp.save(saved.state_dict(), checkpoint_id=folder)
    loaded = sharded(model(device="meta"))
    state = (loaded.to_empty(device=DEVICE) if emptied else loaded).state_dict()
    dcp.load(state, checkpoint_id=folder)
    loaded.load_state_dict(state, assign=not emptied)
    assert is_fp8(loaded[1].weight)
    assert_same(train(loaded, adam(loaded), x), train(saved, adam(saved), x))


@scenario(
    *({"fp8_source": each, "device": on} for each in (True, False) for on in ("meta", DEVICE))
)
def shards_take_the_state_of_a_whole_model(fp8_source, device):
    whole, x = model(), randn(16, 16)
    state = whole.state_dict() | ({} if fp8_source else weights(whole))
    loaded = sharded(model(device=device))
    states.set_model_state_dict(
        loaded, state, options=states.StateDictOptions(full_state_dict=True)
    )
    assert is_fp8(loaded[1].weight)
    assert_same(train(loaded, adam(loaded), x), train(whole, adam(whole), x))


@scenario({"alone": False}, {"alone": True})
def ddp_gives_every_rank_the_first_ones_weights(alone):
    def build(seed):
        torch.manual_seed(seed)
        with te.fp8_model_init():
            return te.Linear(16, 16, bias=False) if alone else model()

    module = build(dist.get_rank())
    nn.parallel.DistributedDataParallel(module)
    assert_same(weights(module), weights(build(0)))


@scenario()
def collectives_write_to_it():
    tensor = te.Float8Tensor.to_float8(torch.full((4,), 1.0 + dist.get_rank(), device=DEVICE))
    dist.all_reduce(tensor, async_op=True).wait()
    assert tensor.tolist() == pytest.approx([3] * 4)


@pytest.mark.cpu
def test_resharding_to_fewer_ranks_warns_and_runs_in_high_precision():
    run_python(
        "-c",
        """
import pytest, torch, transformer_engine.pytorch as te
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
with te.fp8_model_init():
    model = torch.nn.Sequential(te.Linear(16, 16), te.Linear(16, 16))
with pytest.warns(UserWarning, match="reshard_after_forward"):
    fully_shard(model[0], reshard_after_forward=2)
fully_shard(model, reshard_after_forward=True)(torch.ones(4, 16)).sum().backward()
assert [type(each.weight.to_local()) for each in model] == [torch.Tensor, te.Float8Tensor]
""",
    )


test_on_two_ranks = pytest.mark.long(ranks.scenario_test(__name__, SCENARIOS))

if __name__ == "__main__":
    ranks.serve(SCENARIOS)
