"""One of four context-parallel ranks, over NCCL's front end: its kernels, waits and memory."""

import warnings

import pytest
import torch
import torch.distributed as dist

from tests.nullcuda.test_attention import bounds, kinds, measure

RANKS, SHARD = 4, 4096


@pytest.fixture(scope="module")
def group():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=RANKS)
    dist.all_reduce(torch.empty(1, device="cuda"))  # connecting waits for the device
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def packed():
    real, edges = bounds(SHARD * 3 - 5, 1000, 3000), bounds(SHARD * 3, 1024, 3072)
    call = {}
    for side in ("q", "kv"):
        call |= {f"cu_seqlens_{side}": real, f"cu_seqlens_{side}_padded": edges}
        call[f"max_seqlen_{side}"] = SHARD * 3
    return call


FORMS = {
    "causal": {},
    "unmasked": {"attn_mask_type": "no_mask"},
    "window": {"window_size": (1024, 0)},
    "dropout and sinks": {"attention_dropout": 0.1, "softmax_type": "learnable"},
    "smaller values": {"sizes": (192, 128)},
    "packed": {"queries": (SHARD,), "call": packed},
    "packed window": {"queries": (SHARD,), "call": packed, "window_size": (128, 0)},
    "float32": {"dtype": torch.float32},
}


@pytest.mark.parametrize("comm_type", ["p2p", "a2a"])
@pytest.mark.parametrize("form", FORMS)
def test_a_rank_runs_fused_kernels_with_no_wait_in_less_memory(group, form, comm_type):
    options = {"queries": (1, SHARD)} | FORMS[form]
    seen, peak = measure(**options, cp_group=group, cp_comm_type=comm_type)
    assert kinds(seen) and "scores" not in kinds(seen)
    assert any("nccl" in name for name in seen.kernels)
    assert not seen.waits and not [each for each in seen.copies if each.direction != "on_device"]
    whole = *options["queries"][:-1], SHARD * RANKS
    assert peak < 0.5 * measure(**options | {"queries": whole})[1]


def test_each_send_is_launched_before_the_kernels_that_hide_it(group):
    seen, _ = measure((1, SHARD), cp_group=group)
    marks = {"ncclSend": "s", "flash_fwd": "f", "flash_bwd_dq_dk_dv": "b"}
    order = "".join(mark for name in seen.kernels for part, mark in marks.items() if part in name)
    assert order == "sfffsffsffff" + "sbsbbssbbsbbsbb"
