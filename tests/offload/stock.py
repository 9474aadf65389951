"""Tiny stock language models with many words, and training them under ``memory_budget``."""

import copy
import gc
from pathlib import Path

import pytest
import torch

import transformer_engine.pytorch as te
from tests.support import DEVICE, assert_same
from transformer_engine.common import system

WORDS = 32768
LENGTH = 1024 if DEVICE == "cpu" else 768  # a process's size is a rougher measure than a device's


def causal_model(family, words=None, **options):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(
        vocab_size=words or WORDS,
        hidden_size=32,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=16,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        use_cache=False,
        **options,
    )
    return transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).train()


def wide_model(depth):
    """A Llama on the CPU, with few words, whose layers' weights are just large enough to move."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 192, "intermediate_size": 192, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=64, num_hidden_layers=depth, use_cache=False, **sizes
    )
    return transformers.LlamaForCausalLM(config).train()


def local_gradients(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: getattr(grad, "to_local", grad.detach)().cpu() for name, grad in found.items()}


def start_measuring():
    """Returns the bytes in use, as ``memory_budget`` counts them."""
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    system.return_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")
    return system.resident_bytes()


def peak_bytes():
    return torch.cuda.max_memory_allocated() if DEVICE == "cuda" else system.peak_resident_bytes()


def check_less_room_than_the_logits(make, wrap=lambda model: model, length=LENGTH):
    """Two microbatches, of which the first has to measure and the second finds gradients there."""
    model, outcomes = make(), []
    ids = torch.randint(3, WORDS, (1, length), device=DEVICE)
    for has_budget in (False, True):
        twin = wrap(copy.deepcopy(model))
        budget = start_measuring() + int(0.9 * length * WORDS * 4)
        if has_budget:
            te.enable_offload(twin, memory_budget=budget)
        torch.manual_seed(1)
        losses = []
        for _ in range(2):
            losses.append(twin(input_ids=ids, labels=ids).loss)
            losses[-1].backward()
        assert (peak_bytes() <= budget) == has_budget, f"{peak_bytes()} against {budget}"
        outcomes.append([[loss.item() for loss in losses], local_gradients(twin)])
    assert_same(outcomes[1], outcomes[0])
