"""Which of torch's kernels each form of attention gets, what it holds, and when the host waits."""

import warnings

import nullcuda
import pytest
import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import transformer_engine.pytorch as te
from transformer_engine.pytorch.attention import flash

GIB, TOKENS = 2**30, 8192
ON_GPU = {"device": "cuda", "dtype": torch.bfloat16}
IS_HOPPER = torch.cuda.get_device_capability() == (9, 0)


@pytest.fixture(autouse=True)
def strict():
    """Any warning is an error."""
    torch.use_deterministic_algorithms(False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def bounds(*lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int().cuda()


def measure(queries=(1, TOKENS), keys=None, sizes=(128, 128), call=dict, dtype=None, **options):
    """One forward and backward: what reached the driver, and the most that it allocated."""
    options = {"qkv_format": "bshd" if len(queries) == 2 else "thd"} | options
    module = te.DotProductAttention(32, sizes, 8, **options)
    shapes = (*queries, 32, sizes[0]), *((*(keys or queries), 8, size) for size in sizes)
    inputs = [torch.empty(shape, device="cuda", dtype=dtype or torch.bfloat16) for shape in shapes]
    keywords = call()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with nullcuda.calls() as seen:
        out = module(*(x.requires_grad_() for x in inputs), **keywords)
        out = out[0] if module.return_max_logit else out
        out.backward(torch.empty_like(out))
    return seen, torch.cuda.max_memory_allocated() - before


def kinds(seen):
    marks = {"flash": "flash_", "efficient": "fmha_cutlass", "scores": "emm", "cudnn": "cudnn"}
    return {kind for kind, mark in marks.items() if any(mark in name for name in seen.kernels)}


def skewed(**more):
    both = bounds(TOKENS // 2, *[64] * 63)
    lengths = {"max_seqlen_q": TOKENS // 2, "max_seqlen_kv": TOKENS // 2}
    return {"cu_seqlens_q": both, "cu_seqlens_kv": both} | lengths | more


def with_gaps():
    starts = bounds(TOKENS // 2 + 64, *[64] * 63)
    return skewed(cu_seqlens_q_padded=starts, cu_seqlens_kv_padded=starts)


def padding_mask():
    return {"attention_mask": torch.zeros(4, 1, 1, TOKENS // 4, dtype=torch.bool, device="cuda")}


FLASH_FORMS = {
    "window": {"window_size": (1024, 0)},
    "window on both sides": {"window_size": (512, 512), "attn_mask_type": "no_mask"},
    "window with dropout": {"window_size": (1024, 0), "attention_dropout": 0.1},
    "packed": {"queries": (TOKENS,), "call": skewed},
    "packed with gaps": {"queries": (TOKENS,), "call": with_gaps},
    "packed window": {"queries": (TOKENS,), "call": skewed, "window_size": (256, 0)},
    "padded": {"queries": (4, TOKENS // 4), "call": padding_mask, "attn_mask_type": "padding"},
    "lengths": {"queries": (2, TOKENS // 2), "call": lambda: {"cu_seqlens_q": bounds(9, 4000)}},
    "more keys": {
        "queries": (1, TOKENS // 2),
        "keys": (1, TOKENS),
        "attn_mask_type": "causal_bottom_right",
    },
    "smaller values": {"sizes": (192, 128)},
    "odd heads": {"sizes": (100, 100), "window_size": (1024, 0)},
    "sinks": {"softmax_type": "learnable", "window_size": (128, 0)},
}


@pytest.mark.parametrize("form", FLASH_FORMS)
def test_flash_attention_takes_it_with_no_mask_and_no_wait(form):
    _, causal = measure(window_size=(TOKENS - 2, 0))
    seen, peak = measure(**FLASH_FORMS[form])
    assert kinds(seen) == {"flash"} and not seen.waits
    assert peak < 2.2 * causal < 1.3 * GIB


def t5_bias():
    bias = torch.empty(2048, 2048, 32, **ON_GPU, requires_grad=True).permute(2, 0, 1)
    return {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": bias}


def arbitrary():
    return {"attention_mask": torch.empty(2048, 2048, dtype=torch.bool, device="cuda")}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"keys": (1, 4096)},
        {"keys": (1, 1024)},
        {"sizes": (224, 224)},
        {"sizes": (256, 256), "attention_dropout": 0.1},
        {"sizes": (512, 512)},
        {"dtype": torch.float32},
        {"dtype": torch.float32, "sizes": (30, 30), "window_size": (64, 0)},
        {"dtype": torch.float32, "queries": (TOKENS,), "call": skewed},
        {"call": t5_bias, "attn_mask_type": "no_mask"},
        {"call": t5_bias},
        {"call": arbitrary, "attn_mask_type": "arbitrary", "sizes": (100, 100)},
    ],
)
def test_a_fused_kernel_takes_it(options):
    seen, _ = measure(**{"queries": (1, 2048)} | options)
    assert kinds(seen) and "scores" not in kinds(seen)


@pytest.mark.parametrize(
    ("lengths", "dtype"), [([5 + n % 60 for n in range(1000)], torch.float32), ([1] * 70000, None)]
)
def test_many_short_sequences_take_few_launches(lengths, dtype):
    both = torch.tensor([0, *lengths]).cumsum(0)
    call = {"cu_seqlens_q": both, "cu_seqlens_kv": both}
    seen, _ = measure((sum(lengths),), sizes=(8, 8), call=lambda: call, dtype=dtype)
    assert len(seen.kernels) < 400 and "scores" not in kinds(seen)


def test_flash_attention_gets_a_copy_of_a_view_that_is_not_aligned():
    x = torch.empty(1, 512, 4, 72, **ON_GPU)
    module = te.DotProductAttention(4, 64, qkv_format="bshd", window_size=(64, 0))
    launches = []
    for view in (x[..., 8:], x[..., 1:65]):
        with nullcuda.calls() as seen:
            module(view, view, view)
        launches.append(len(seen.kernels))
    assert launches[1] == launches[0] + 3


def test_alibi_at_32k_tokens_takes_little_more_than_causal():
    _, causal = measure((1, 32768))
    seen, peak = measure((1, 32768), call=lambda: {"core_attention_bias_type": "alibi"})
    assert kinds(seen) == {"efficient"} and not seen.waits and not seen.cudnn_plans
    assert peak < 2.5 * causal


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"softcap": 50.0}, "has a softcap"), ({"dtype": torch.float64}, "float64")],
)
def test_scores_in_memory_are_announced_and_grow_only_with_the_tokens(options, cause):
    with pytest.warns(UserWarning, match=f"{cause}.*writes its scores to memory"):
        (seen, short), (_, long) = (measure((1, tokens), **options) for tokens in (4096, 8192))
    assert kinds(seen) == {"scores"} and long < 2.1 * short


def test_a_choice_of_the_quadratic_kernel_is_obeyed_and_announced():
    with sdpa_kernel(SDPBackend.MATH), pytest.warns(UserWarning, match="No fused kernel"):
        assert kinds(measure((1, 1024), window_size=(64, 0))[0]) == {"scores"}


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_we_give_flash_attention_the_heads_that_torch_would(dropout):
    for size in range(8, 280, 8):
        x = torch.empty(1, 2, 16, size, **ON_GPU, requires_grad=True)
        theirs = cuda.can_use_flash_attention(cuda.SDPAParams(x, x, x, None, dropout, False, False))
        assert flash.takes(x, x, dropout) == theirs, size


@pytest.mark.skipif(not IS_HOPPER, reason="only Hopper prefers cuDNN")
def test_only_round_lengths_ask_cudnn_for_plans_whatever_came_before():
    lengths = [512 * (1 + step // 2) + 16 * (step % 2) for step in range(12)]
    for order in (lengths, lengths[::-1]):
        found = {n: kinds(measure((1, n))[0]) for n in order}
        assert [found[n] for n in lengths] == [{"cudnn"}, {"flash"}] * 6
    assert cuda.cudnn_sdp_enabled()


def test_the_largest_scores_take_no_wait_and_no_more_memory_than_backward():
    _, plain = measure((1, 2 * TOKENS))
    seen, peak = measure((1, 2 * TOKENS), return_max_logit=True)
    assert not seen.waits and peak < 1.1 * plain


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": torch.float32},
        {"queries": (TOKENS,), "call": skewed},
        {"call": t5_bias, "attn_mask_type": "no_mask"},
    ],
)
@pytest.mark.parametrize("allowed", ["0", "1"])
def test_upstreams_variable_makes_backward_deterministic(options, allowed, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", allowed)
    modes = set()

    class Listener(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if "attention_backward" in operator.name():
                modes.add(torch.are_deterministic_algorithms_enabled())
            return operator(*args, **kwargs or {})

    with Listener():
        seen, _ = measure(**{"queries": (1, 2048)} | options)
    assert modes == {allowed == "0"} and not torch.are_deterministic_algorithms_enabled()
    assert allowed == "1" or kinds(seen) <= {"flash", "efficient"}


def test_layers_wait_once_between_them_for_what_the_host_must_know():
    modules = [te.DotProductAttention(4, 64, qkv_format="thd") for _ in range(4)]
    x, both = torch.empty(512, 4, 64, **ON_GPU), bounds(500, 12)
    for _ in range(2):
        with nullcuda.calls() as seen:
            for module in modules:
                module(x, x, x, cu_seqlens_q=both, cu_seqlens_kv=both)
        assert len(seen.waits) == 1


@pytest.mark.parametrize("layout", ["bshd", "thd"])
@torch.no_grad()
def test_ragged_decoding_never_waits_and_uploads_only_for_its_first_layer(layout):
    options = {"attn_input_format": layout, "params_dtype": torch.bfloat16, "num_gqa_groups": 2}
    layers = [te.TransformerLayer(256, 512, 4, **options).eval() for _ in range(2)]
    cache, angles = te.InferenceParams(2, 64), te.RotaryPositionEmbedding(64)(64)
    for counts in ([9, 4], [1, 1], [1, 1]):
        cache.pre_step(dict(enumerate(counts)))
        shape = (sum(counts),) if layout == "thd" else (2, max(counts))
        x = torch.empty(*shape, 256, **ON_GPU)
        with nullcuda.calls() as first:
            layers[0](x, rotary_pos_emb=angles, inference_params=cache)
        with nullcuda.calls() as second:
            layers[1](x, rotary_pos_emb=angles, inference_params=cache)
        assert not (first.waits or second.waits or first.cudnn_plans)
        assert not [copy for copy in second.copies if copy.direction != "on_device"]
        assert any("flash_" in name for name in second.kernels)


@pytest.mark.any_architecture
@pytest.mark.parametrize(
    ("options", "window"),
    [
        ({"attn_mask_type": "padding_causal"}, {}),
        ({"attn_mask_type": "padding"}, {}),
        (
            {"attn_mask_type": "padding_causal", "window_size": (128, 0)},
            {"window_size_left": 128, "window_size_right": 0},
        ),
    ],
)
def test_flash_attention_gets_a_window_only_where_there_is_one(options, window):
    """FlashAttention 4 takes over these operators, and on torch 2.11 its backward refuses any."""
    seen = []

    class Listener(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.name().startswith("aten::_flash_attention"):
                seen.append({name: value for name, value in kwargs.items() if "window" in name})
            return operator(*args, **kwargs or {})

    with Listener():
        measure((TOKENS,), call=skewed, **options)
    assert seen == [window] * 2
