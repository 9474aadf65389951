"""Under DDP and FSDP2 too, the plan takes the place of checkpoints and no bit changes."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import transformer_engine.pytorch as te
from tests import ranks
from tests.offload.stock import local_gradients
from tests.support import DEVICE, MIB, Block, assert_same, loss_of, randn, stack

pytestmark = pytest.mark.long


def run(wrapper, kind):
    original, outcomes, runs = stack(lambda: Block(dropout=0.1)), [], []
    for budget in (None, "auto", MIB):
        model = copy.deepcopy(original)
        model[0].norm.register_forward_pre_hook(lambda *_, budget=budget: runs.append(budget))
        wrap = functools.partial(wrappers.checkpoint_wrapper, checkpoint_impl=kind)
        wrappers.apply_activation_checkpointing(model, wrap, lambda each: type(each) is Block)
        if wrapper == "fsdp2":
            mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
            for part in (*model, model):
                fully_shard(part, mesh=mesh)
        with te.enable_offload(model, memory_budget=budget) if budget else contextlib.nullcontext():
            trained = model if wrapper == "fsdp2" else nn.parallel.DistributedDataParallel(model)
            torch.manual_seed(dist.get_rank())
            for _ in range(3):
                loss_of(trained(randn(grad=True))).backward()
            outcomes.append(local_gradients(model))
    assert_same(outcomes[1:], outcomes[:1] * 2)
    assert runs == [None] * 6 + ["auto"] * 3 + [MIB] * 3


SCENARIOS = {
    f"{wrapper}, {kind.name}": functools.partial(run, wrapper, kind)
    for wrapper in ("ddp", "fsdp2")
    for kind in wrappers.CheckpointImpl
}
test_scenario = ranks.scenario_test(__name__, SCENARIOS)


if __name__ == "__main__":
    ranks.serve(SCENARIOS)
