"""A stock Llama with the layers of an 8B model, on the simulator's clock."""

import gc
import warnings

import pytest
import torch

import transformer_engine.pytorch as te
from tests.support import MIB, simcuda

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.simulated


@pytest.fixture
def llama(monkeypatch):
    monkeypatch.setenv("NVTE_OFFLOAD_HOST_BUDGET", "1024GiB")
    simcuda.configure(compute=False)
    config = transformers.LlamaConfig(
        vocab_size=512, intermediate_size=14336, num_hidden_layers=6, num_key_value_heads=8
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    yield model.to_empty(device="cuda").train()
    gc.collect()


def seconds_of_last(model, steps):
    tokens = torch.zeros(1, 8192, dtype=torch.long, device="cuda")
    for _ in range(steps):
        torch.cuda.synchronize()
        start = simcuda.now()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        torch.cuda.synchronize()
        model.zero_grad()
    return simcuda.now() - start


@pytest.mark.filterwarnings("ignore:activation_budget")
def test_no_budget_is_slower_than_checkpointing_or_than_a_smaller_one(llama):
    times = []
    for budget in (0, "2GiB", "4GiB"):
        with te.enable_offload(llama, activation_budget=budget) as handle:
            times.append(seconds_of_last(llama, 3))
            assert handle.report().to_dict()["recomputed_bytes"] > 0
    llama.activation_checkpointing_enable()
    assert seconds_of_last(llama, 1) > times[0] >= times[1] >= times[2]


def test_adapters_that_fit_pin_nothing_and_get_no_warning(llama):
    model = peft.get_peft_model(llama, peft.LoraConfig(r=16, target_modules="all-linear"))
    handle = te.enable_offload(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="transformer_engine|tests")
        seconds_of_last(model, 1)
        assert handle.report().to_dict()["pinned_bytes"] <= 7 * 64 * MIB, "the layers' inputs"
        seconds_of_last(model, 3)
    report = handle.report().to_dict()
    assert report["pinned_bytes"] == 0 and report["kept_bytes"] == report["saved_bytes"] > 0
    assert report["warnings"] == []
