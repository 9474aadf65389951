"""An estimate says beforehand what training then does, and leaves the program as it was."""

import copy
import dataclasses
import gc
import json

import peft
import pytest
import torch
import transformers
from torch import nn

import transformer_engine.pytorch as te
from tests.support import MIB, Block, Lambda, simcuda
from transformer_engine.pytorch.offload.estimate import gpus

GIB = 2**30
DESKTOP = {"gpu": "RTX 4090", "host_budget": "52GiB"}
SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8}


def language_model(family="llama", lora=False, device="meta", **changes):
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128}
    options = SIZES | heads | {"vocab_size": 32000, "use_cache": False} | changes
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(family, **options)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device=device)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    return model.train()


def blocks(make=lambda: Block(1024, 4096), count=4):
    with torch.device("meta"):
        return nn.Sequential(*(make() for _ in range(count)))


def hidden_states(batch, tokens):
    return torch.randn(batch, tokens, 1024)


# Beside training


@pytest.fixture
def card():
    """Sets the size of a simulated RTX 4090, which then computes no values."""

    def resize(nbytes):
        simcuda.configure(
            dataclasses.replace(simcuda.PROFILES["rtx-4090"], memory_bytes=nbytes), compute=False
        )

    gc.collect()
    torch.cuda.empty_cache()
    yield resize
    simcuda.configure(simcuda.PROFILES["h100"], compute=True)


def train(model, batch, tokens, microbatches=1, steps=4, **options):
    """Returns the last step's seconds and report."""
    with te.enable_offload(model, device="cuda", **options) as handle:
        optimizer = torch.optim.AdamW(
            [p for p in model.parameters() if p.requires_grad], fused=True
        )
        ids = torch.zeros(batch, tokens, dtype=torch.long, device="cuda")
        for _ in range(steps):
            torch.cuda.synchronize()
            start = simcuda.now()
            for _ in range(microbatches):
                with torch.autocast("cuda", torch.bfloat16):
                    loss = model(input_ids=ids, labels=ids).loss
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        return simcuda.now() - start, handle.report().to_dict()


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("family", "lora", "gib", "microbatches"), [("llama", True, 2.25, 1), ("qwen3", False, 3.5, 2)]
)
def test_it_foresees_the_time_and_the_ram_of_a_step(family, lora, gib, microbatches, card):
    card(gib * GIB)
    job = {"batch": 2, "tokens": 2048, "microbatches": microbatches, "host_budget": "4GiB"}
    said = te.estimate_offload(
        language_model(family, lora), gpu="RTX 4090", gpu_memory=f"{gib}GiB", **job
    )
    seconds, report = train(language_model(family, lora, "cpu"), **job)
    assert said.fits and said.disk_written_bytes == 0 and report["pinned_bytes"] > GIB / 2
    assert said.step_seconds == pytest.approx(seconds, rel=0.15)
    assert said.host_bytes == pytest.approx(report["pinned_bytes"], rel=0.15)


@pytest.mark.simulated
@pytest.mark.parametrize("lora", [False, True])
def test_it_foresees_the_peak_of_a_job_that_needs_no_offloading(lora, card):
    card(23 * GIB)
    said = te.estimate_offload(language_model(lora=lora), batch=2, **DESKTOP)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    train(language_model(lora=lora, device="cpu"), 2, 2048, steps=2)
    peak = torch.cuda.max_memory_allocated() - before
    assert said.device_bytes == pytest.approx(peak, rel=0.03) and said.host_bytes == 0


@pytest.mark.simulated
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_the_longest_length_trains_and_twice_that_does_not(family, card):
    card(GIB)
    machine = DESKTOP | {"gpu_memory": "1GiB"}
    small = {"family": family, "lora": True, "num_hidden_layers": 3, "vocab_size": 1024}
    said = te.estimate_offload(language_model(**small), tokens=2**17, **machine)
    assert not said.fits and said.step_seconds is None
    assert f"{said.longest_tokens:,} tokens" in str(said)
    assert te.estimate_offload(language_model(**small), tokens=said.longest_tokens, **machine).fits
    train(language_model(device="cpu", **small), 1, said.longest_tokens, steps=1)
    with pytest.raises(torch.OutOfMemoryError):
        train(language_model(device="cpu", **small), 1, 2 * said.longest_tokens, steps=1)


@pytest.mark.simulated
def test_this_machines_gpu_is_measured(card):
    card(23 * GIB)
    measured, listed = (gpus.choose(name, *[None] * 4) for name in (None, "RTX 4090"))
    assert measured[1:] == pytest.approx(listed[1:], rel=0.05)


# What it says


@pytest.mark.anywhere
def test_what_ram_cannot_hold_goes_to_the_disk_and_more_ram_is_the_advice():
    model, job = language_model(), {"gpu": "RTX 4090", "gpu_memory": "2GiB", "batch": 2}
    roomy, tight = (te.estimate_offload(model, host_budget=n, **job) for n in ("8GiB", "2GiB"))
    assert roomy.disk_written_bytes == 0 and not any("RAM" in line for line in roomy.advice)
    assert tight.host_bytes <= 2 * GIB and tight.disk_written_bytes > GIB
    assert tight.limited_by == "disk" and any("more RAM" in line for line in tight.advice)
    assert "TB of wear a day" in str(tight) and "wear" not in str(roomy)
    slow = te.estimate_offload(model, host_budget="2GiB", disk_write_speed=0.5, **job)
    assert slow.step_seconds > 1.5 * tight.step_seconds > 1.5 * roomy.step_seconds
    refused = te.estimate_offload(model, host_budget="2GiB", disk_space="100MiB", **job)
    assert not refused.fits and refused.longest_tokens == 0 and "or disk" in refused.advice[-1]


@pytest.mark.anywhere
def test_streamed_weights_call_for_a_larger_batch_and_need_no_disk_space():
    said = te.estimate_offload(
        language_model(lora=True),
        tokens=512,
        microbatches=4,
        gpu="RTX 4090",
        gpu_memory="1GiB",
        host_budget="200MiB",
        disk_space=0,
    )
    assert said.fits and said.disk_read_bytes > GIB and said.disk_bytes == 0
    assert any("larger batch in place of accumulation" in line for line in said.advice)
    assert json.loads(json.dumps(said.to_dict()))["advice"] == list(said.advice)


@pytest.mark.anywhere
def test_a_head_or_a_mask_that_the_gpu_cannot_hold_does_not_fit():
    job = DESKTOP | {"gpu_memory": "3GiB", "tokens": 24576}
    assert te.estimate_offload(language_model("mistral", True, sliding_window=None), **job).fits
    assert not te.estimate_offload(language_model("mistral", True, sliding_window=64), **job).fits
    assert (
        te.estimate_offload(language_model(lora=True, vocab_size=2**20), **job).longest_tokens == 0
    )


# Any model


class Routed(nn.Module):
    """A mixture as people write one, which branches on values."""

    def __init__(self, count):
        super().__init__()
        self.router = nn.Linear(1024, count)
        self.experts = nn.ModuleList(Block(1024, 4096) for _ in range(count))
        self.scale = torch.ones(1024)  # no buffer

    def forward(self, x):
        rows = x.flatten(0, 1)
        weights, chosen = self.router(rows).softmax(-1).max(-1)
        result = torch.zeros_like(rows)
        for index in chosen.unique().tolist():
            (own,) = torch.where(chosen == index)
            result.index_add_(0, own, self.experts[index](rows[chosen == index]).to(rows.dtype))
        assert not result.isnan().any()
        return (result * weights[:, None] * self.scale).view_as(x)


@pytest.mark.anywhere
def test_each_token_meets_one_expert():
    options = {"inputs": hidden_states, "batch": 16, **DESKTOP}
    dense, routed = (
        te.estimate_offload(model, **options) for model in (blocks(), blocks(lambda: Routed(4)))
    )
    assert dense.step_seconds < routed.step_seconds < 2 * dense.step_seconds


@pytest.mark.anywhere
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerEncoderLayer(1024, 8, 4096, batch_first=True),
        lambda: te.TransformerLayer(1024, 4096, 8, attn_input_format="bshd", device="meta"),
    ],
    ids=["torch", "ours"],
)
def test_attention_with_dropout_needs_no_score_matrix(make):
    model = blocks(make)
    short, long = (
        te.estimate_offload(model, inputs=hidden_states, batch=batch, tokens=tokens, gpu="H200")
        for batch, tokens in [(16, 1024), (1, 16384)]
    )
    assert long.device_bytes == pytest.approx(short.device_bytes, rel=0.1)
    assert long.step_seconds > 1.5 * short.step_seconds


@pytest.mark.anywhere
def test_a_convolution_costs_what_the_same_product_does():
    def seconds(make, inputs):
        return te.estimate_offload(blocks(make), inputs=inputs, batch=64, **DESKTOP).step_seconds

    product = seconds(lambda: nn.Linear(1024, 1024), hidden_states)
    convolution = seconds(lambda: nn.Conv1d(1024, 1024, 1), lambda b, t: torch.empty(b, 1024, t))
    assert convolution == pytest.approx(product, rel=0.1)


@pytest.mark.anywhere
def test_checkpointing_that_is_left_on_changes_nothing():
    plain, checkpointed = language_model(), language_model()
    checkpointed.gradient_checkpointing_enable()
    first, second = (te.estimate_offload(each, **DESKTOP) for each in (plain, checkpointed))
    assert second.step_seconds == pytest.approx(first.step_seconds, rel=0.01)


@pytest.mark.anywhere
def test_the_model_and_the_program_are_left_as_they_were():
    model, calls = nn.Sequential(*(Block(1024, 1024, dropout=0.1) for _ in range(2))).eval(), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        said = te.estimate_offload(model, inputs=hidden_states, **DESKTOP)
    assert said.device_bytes > 50 * MIB and not calls and not model.training
    assert torch.equal(torch.get_rng_state(), random_state) and not torch.is_autocast_enabled()
    assert all(map(torch.equal, model.state_dict().values(), before.values()))
    assert all(each.grad is None for each in model.parameters())
    assert type(model(torch.ones(1, 1024))) is torch.Tensor


# Bad input


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 0}, "batch must be 1 or more"),
        ({"tokens": "2k"}, "tokens must be a whole number"),
        ({"tokens": 10**12}, "No GPU trains on"),
        ({"gpu": "RTX 4080"}, "'RTX 4080' is not known.*gpu_memory"),
        ({"gpu": None}, "has no GPU.*RTX 4090"),
        ({"gpu_memory": 24}, "must be a size"),
        ({"gpu": "RTX 4090 Laptop GPU"}, "is not known"),
        ({"gpu": None, "tflops": 90}, "only one of its two figures"),
        ({"gpu_memory": "80%"}, "must be a size"),
        ({"tflops": 160e12}, "is in TFLOP/s"),
        ({"link_speed": float("nan")}, "is in GB/s"),
        ({"autocast": "bf16"}, "autocast must be"),
        ({"inputs": torch.ones(1)}, "must be a function"),
        ({"inputs": None}, "takes no input_ids"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        te.estimate_offload(blocks(), **DESKTOP | {"inputs": hidden_states} | options)


@pytest.mark.anywhere
def test_a_model_that_cannot_train_so_is_refused():
    with pytest.raises(ValueError, match="requires a gradient"):
        te.estimate_offload(blocks().requires_grad_(False), inputs=hidden_states, **DESKTOP)
    with torch.device("meta"):
        gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2))
    with pytest.raises(ValueError, match="only 1024 positions"):
        te.estimate_offload(gpt2, tokens=1025, **DESKTOP)


@pytest.mark.anywhere
def test_a_loop_over_the_tokens_is_given_up_on(monkeypatch):
    monkeypatch.setattr(
        "transformer_engine.pytorch.offload.estimate.operations._MOST_OPERATIONS", 99
    )
    scan = Lambda(lambda x: torch.stack([row.sin() for row in x.unbind(1)], 1))
    model = blocks(lambda: nn.Sequential(nn.Linear(1024, 1024), scan))
    for tokens in (64, 2048):  # in its backward, and in its forward
        with pytest.raises(ValueError, match="loops over its tokens"):
            te.estimate_offload(model, inputs=hidden_states, tokens=tokens, **DESKTOP)


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("name", "known", "gib"),
    [
        ("rtx4090", "RTX 4090", 23),
        ("NVIDIA GeForce RTX 4090", "RTX 4090", 23),
        (" 3090", "RTX 3090", 23),
        ("RTX 5060 Ti (8 GB)", "RTX 5060 Ti", 7),
        ("NVIDIA H100 80GB HBM3", "H100", 78),
        ("NVIDIA A100-SXM4-40GB", "A100", 39),
    ],
)
def test_a_gpu_is_known_however_it_is_written(name, known, gib):
    assert gpus.choose(name, *[None] * 4)[:2] == (known, gib * GIB)


@pytest.mark.anywhere
def test_another_gpu_is_given_by_its_figures():
    def seconds(**gpu):
        return te.estimate_offload(blocks(), inputs=hidden_states, batch=8, **gpu).step_seconds

    like_a_4090 = seconds(gpu="mine", gpu_memory="23GiB", tflops=160, memory_speed=900)
    assert like_a_4090 == pytest.approx(seconds(gpu="RTX 4090"))
    assert seconds(gpu_memory="23GiB", tflops=80) > 1.7 * like_a_4090
