"""That the null device shows what the other tests here rely on."""

import os

import nullcuda
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support import MIB

HALF = {"device": "cuda", "dtype": torch.bfloat16}


def test_it_is_torchs_cuda_build_on_the_chosen_architecture():
    assert torch.version.cuda
    assert torch.cuda.get_device_capability() == divmod(int(os.environ["NULLCUDA_SM"]), 10)


def test_kernels_are_listed_by_name():
    x = torch.empty(64, 64, **HALF)
    with nullcuda.calls() as seen:
        F.gelu(x @ x)
    gemm, gelu = seen.kernels
    assert "cublas" in gemm and "at::native::GeluCUDAKernelImpl" in gelu
    assert seen.waits == seen.copies == seen.events == []


def test_triton_kernels_are_compiled_and_listed():
    import triton
    import triton.language as tl

    @triton.jit
    def store_one(target):
        tl.store(target, 1)

    x = torch.empty(1, device="cuda")
    with nullcuda.calls() as seen:
        compiled = store_one[(1,)](x)
    assert seen.kernels == ["store_one"]
    assert f".target sm_{os.environ['NULLCUDA_SM']}" in compiled.asm["ptx"]


def test_waits_copies_and_events_are_listed():
    x, pinned = torch.empty(256, device="cuda"), torch.empty(256, pin_memory=True)
    with nullcuda.calls() as everything:
        with nullcuda.calls() as queued:
            pinned.copy_(x, non_blocking=True)
            event = torch.cuda.current_stream().record_event()
        event.synchronize()
        x.cpu()
    assert (queued.copies, queued.waits) == ([("to_host", 1024, False)], [])
    assert queued.events == ["untimed"]
    assert everything.copies[1:] == [("to_host", 1024, True)]
    assert everything.waits == ["event", "stream"]


def test_the_autograd_threads_kernels_are_listed():
    y = torch.empty(8, device="cuda", requires_grad=True).tanh()
    with nullcuda.calls() as seen:
        y.backward(y.detach())
    assert any("tanh_backward" in name for name in seen.kernels)


def test_small_copies_keep_their_values():
    assert torch.tensor([3, 1, 4], device="cuda").tolist() == [3, 1, 4]


def test_memory_runs_out_and_comes_back():
    free, _ = torch.cuda.mem_get_info()
    most = torch.empty(free - 64 * MIB, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(128 * MIB, dtype=torch.uint8, device="cuda")
    del most
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] == free


def test_a_launch_that_is_too_large_is_refused():
    q = torch.empty(70_000, 1, 8, 8, **HALF)  # flash has one row of the grid for each sequence
    call = torch.backends.cuda.SDPAParams(q, q, q, None, 0.0, False, False)
    if not torch.backends.cuda.can_use_flash_attention(call):
        pytest.skip("this torch refuses before it launches")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(RuntimeError, match="configur"):
        F.scaled_dot_product_attention(q, q, q)


def test_cudnn_builds_a_plan_for_each_new_shape():
    def plans(tokens):
        q = torch.empty(1, 3, tokens, 64, **HALF)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), nullcuda.calls() as seen:
            F.scaled_dot_product_attention(q, q, q)
        assert "cudnnBackendExecute" in seen.kernels
        return seen.cudnn_plans

    assert [plans(136), plans(136), plans(200)] == [1, 0, 1]


def test_letting_replays_pass_leaves_a_tests_own_comparisons_on(replays_pass):
    assert not torch.equal(torch.empty(2, device="cuda"), torch.empty(3, device="cuda"))
