"""A replay runs the kernel that its forward ran, whichever torch chose."""

import collections
import functools

import nullcuda
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import transformer_engine.pytorch as te
from tests.nullcuda.models import HALF
from tests.support import recomputed

pytestmark = [
    pytest.mark.usefixtures("replays_pass", "slow_link"),
    pytest.mark.filterwarnings("ignore:activation_budget"),
]
TOKENS, HEADS, WIDTH = 512, 8, 512
FORWARD_KERNELS = "flash_fwd", "fmha_cutlassF", "cudnnBackendExecute"


class WithLearnedBias(nn.Module):
    """cuDNN refuses a bias that needs a gradient, and a replay's sources need none."""

    def __init__(self, layout):
        super().__init__()
        self.layer = te.TransformerLayer(
            WIDTH, WIDTH, HEADS, attn_input_format=layout, params_dtype=torch.bfloat16
        )
        self.bias = nn.Parameter(torch.empty(1, HEADS, TOKENS, TOKENS, **HALF))

    def forward(self, x):
        kind = "post_scale_bias"
        return self.layer(x, core_attention_bias_type=kind, core_attention_bias=self.bias)


class PlainAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, **HALF)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return attended.transpose(1, 2).flatten(2).sin()


def attention_kernels(seen):
    return collections.Counter(
        kind for name in seen.kernels for kind in FORWARD_KERNELS if kind in name
    )


def calls_of_a_step(model, shape):
    with nullcuda.calls() as seen:
        model(torch.empty(*shape, WIDTH, **HALF, requires_grad=True)).sum().backward()
    return seen


def check_replays_attention(model, shape):
    """Returns the calls of all the steps under a budget."""
    untouched = attention_kernels(calls_of_a_step(model, shape))
    handle = te.enable_offload(model, activation_budget=0)
    steps = [calls_of_a_step(model, shape) for _ in range(4)]
    assert any("attention" in name for name in recomputed(handle.report().to_dict()))
    assert len(untouched) == 1 and attention_kernels(steps[-1]).total() > untouched.total()
    assert all(attention_kernels(seen).keys() == untouched.keys() for seen in steps)
    return steps


@pytest.mark.parametrize(("layout", "shape"), [("sbhd", (TOKENS, 4)), ("bshd", (4, TOKENS))])
def test_attention_with_a_learned_bias_is_replayed_by_its_own_kernel(layout, shape):
    check_replays_attention(nn.Sequential(*(WithLearnedBias(layout) for _ in range(3))), shape)


def test_trials_and_replays_use_the_cudnn_graph_that_forward_built():
    """Without gradients SDPA would ask for another one, which leaves out the softmax's sums."""
    model, shape = nn.Sequential(*(PlainAttention() for _ in range(3))), (4, 520)
    # Each thread keeps its own plans. A checkpoint has both build the one that is for training.
    calls_of_a_step(functools.partial(checkpoint, model, use_reentrant=False), shape)
    steps = check_replays_attention(model, shape)
    assert sum(seen.cudnn_plans for seen in steps) == 0


@pytest.mark.any_architecture
def test_a_replay_uses_the_gemm_library_that_forward_preferred():
    def gemms(seen):
        return collections.Counter(name for name in seen.kernels if "cublas" in name)

    def layer():
        return nn.Sequential(
            nn.Linear(256, 1024, False, **HALF), nn.GELU(), nn.Linear(1024, 256, False, **HALF)
        )

    model, prefer = (
        nn.Sequential(*(layer() for _ in range(3))),
        torch.backends.cuda.preferred_blas_library,
    )
    default, handle = prefer(), te.enable_offload(model, activation_budget=0)
    try:
        for _ in range(3):
            prefer("cublaslt")
            loss = model(torch.empty(1024, 256, **HALF)).sum()
            prefer("cublas")
            with nullcuda.calls() as seen:
                loss.backward()
    finally:
        prefer(default)
    rows = handle.report().to_dict()["tensors"]
    replayed = sum(row["action"] == "recompute" and "mm" in row["name"] for row in rows)
    assert gemms(seen)["cublasLtMatmul"] == replayed > 0 and len(gemms(seen)) == 2
