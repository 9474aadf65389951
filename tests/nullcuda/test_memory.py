"""Budgets on torch's real allocator, which fragments as the simulator's does not."""

import random

import pytest
import torch

import transformer_engine.pytorch as te
from tests.nullcuda.models import GIB, llama_layers, start_measuring, step, stock_llama
from transformer_engine.pytorch._torch import private

pytestmark = [
    pytest.mark.usefixtures("replays_pass"),
    pytest.mark.filterwarnings("ignore:Up to .* was free but in pieces"),
]


@pytest.fixture(autouse=True)
def steady_clock(monkeypatch):
    """Events time the host here, so the plan and its fragmentation would vary with the load."""
    now = 0.0  # in milliseconds

    class CountedEvent(torch._C._CudaEventBase):
        def record(self, stream):
            nonlocal now
            now += 1.0 if stream == torch.cuda.default_stream() else 0.001  # copies still look free
            self.time = now
            super().record(stream)

        def elapsed_time(self, end):
            return end.time - self.time

    monkeypatch.setattr(private, "cuda_event", CountedEvent)


@pytest.fixture
def limit_the_process():
    """A function that takes bytes."""
    total = torch.cuda.mem_get_info()[1]
    yield lambda nbytes: torch.cuda.set_per_process_memory_fraction(nbytes / total)
    torch.cuda.set_per_process_memory_fraction(1.0)


def peaks(work):
    """Allocated and reserved, above what stood before."""
    standing = start_measuring()
    work()
    return torch.cuda.max_memory_allocated() - standing, torch.cuda.max_memory_reserved() - standing


@pytest.mark.parametrize("seed", range(2))
def test_auto_does_not_run_out_of_memory_when_lengths_vary(seed):
    model = llama_layers(16)
    with pytest.raises(torch.OutOfMemoryError):
        step(model, 40_000)
    with te.enable_offload(model, activation_budget="auto") as handle:
        draw = random.Random(seed)
        for _ in range(20):
            step(model, draw.randrange(24 * 1024, 48 * 1024, 16))
        assert handle.report().to_dict()["kept_bytes"] > 16 * GIB, "it gave up on the device"


def test_auto_keeps_within_the_processs_memory_fraction(limit_the_process):
    model = llama_layers(16)
    limit_the_process(40 * GIB)
    with te.enable_offload(model, activation_budget="auto"):
        for _ in range(5):
            step(model, 32 * 1024)
    assert 28 * GIB < torch.cuda.max_memory_allocated() <= 40 * GIB


def test_a_budget_bounds_allocated_and_reserved_bytes_from_the_first_step():
    model, budget = llama_layers(16).requires_grad_(False), 4 * GIB
    one_layer, _ = peaks(lambda: step(model[0], 8192))
    untouched, _ = peaks(lambda: step(model, 8192))
    with te.enable_offload(model, activation_budget=budget):
        for _ in range(4):
            allocated, reserved = peaks(lambda: step(model, 8192))
            assert allocated <= budget + one_layer < untouched / 2
            assert reserved <= 1.25 * (budget + one_layer)


def train(model, steps, tokens=16 * 1024):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ids = torch.zeros(1, tokens, dtype=torch.long, device="cuda")
    for _ in range(steps):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def test_memory_budget_holds_for_a_stock_model(limit_the_process, replays_pass):
    """Its weights, gradients and moments come to 14 GiB, and its logits in float32 to 8."""
    model = stock_llama(4)
    limit_the_process(13 * GIB)  # a budget does not limit the allocator's cache
    te.enable_offload(model, device="cuda", memory_budget="10GiB")
    train(model, steps=3)
    assert 7 * GIB < torch.cuda.max_memory_allocated() <= 10 * GIB


@pytest.mark.any_architecture
def test_a_stock_model_trains_within_a_memory_fraction(limit_the_process, replays_pass):
    model = stock_llama(4)
    limit_the_process(12 * GIB)
    handle = te.enable_offload(model, device="cuda", memory_budget="auto")
    train(model, steps=3)
    assert torch.cuda.max_memory_reserved() <= 12 * GIB
    assert handle.report().to_dict()["memory"]["streamed_optimizer_bytes"] > 0


@pytest.mark.any_architecture
def test_adapters_train_whole_layers_of_a_70b_once_the_embedding_and_head_have_left(
    limit_the_process, plenty_of_host_memory
):
    transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(num_hidden_layers=4, **sizes, **heads)
        )
    model = model.bfloat16().to_empty(device="cpu")
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    limit_the_process(start_measuring() + 23 * GIB)
    handle = te.enable_offload(model, device="cuda")
    ids, reports = torch.zeros(8, 2048, dtype=torch.long, device="cuda"), []
    for _ in range(4):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        reports.append(handle.report().to_dict())
    assert all(report["streamed_weight_bytes"] > 10 * GIB for report in reports)
    assert not reports[0]["memory"]["tiles_layers"]  # fragmentation may call for them later
