"""A stock Llama under a budget and under its own checkpointing, on the simulator's clock."""

import gc
import warnings
from bisect import bisect_left

import pytest
import torch

import transformer_engine.pytorch as te
from tests.offload.shapes import Step, outcomes
from tests.support import MIB, simcuda

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.simulated


def stock(words=512, **options):
    config = transformers.LlamaConfig(vocab_size=words, num_key_value_heads=8, **options)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.to_empty(device="cuda").train()


@pytest.fixture
def llama(plenty_of_host_memory):
    """With the layers of an 8B model."""
    simcuda.configure(compute=False)
    return stock(intermediate_size=14336, num_hidden_layers=6)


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


class Narrow(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
        self.llama = stock(**sizes, **options)

    def forward(self, length):
        tokens = torch.zeros(1, length, dtype=torch.long, device="cuda")
        return self.llama(tokens, labels=tokens, use_cache=False).loss


def longest_with_checkpoints(model):
    model.llama.activation_checkpointing_enable()
    lengths = range(2**12, 2**17, 2**7)
    index = bisect_left(lengths, True, key=lambda n: not all(outcomes(model, [Step(n)] * 2)))
    assert 0 < index < len(lengths)
    return lengths[index - 1]


@pytest.mark.usefixtures("small_device")
@pytest.mark.filterwarnings("ignore:The room on the device")
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_auto_trains_the_longest_batch_that_checkpointing_can(attention):
    """It holds few inputs for so few layers, so one layer is nearly all of the memory."""
    options = {"num_hidden_layers": 3, "attn_implementation": attention}
    length = longest_with_checkpoints(Narrow(**options))
    gc.collect()
    ours = Narrow(**options)
    te.enable_offload(ours)
    assert all(outcomes(ours, [Step(length)] * 4))


@pytest.mark.usefixtures("small_device")
def test_auto_leaves_room_for_the_loss_that_a_retained_graph_keeps():
    model = Narrow(num_hidden_layers=12, words=16000)
    te.enable_offload(model)
    assert all(outcomes(model, [Step(16384, backwards=2)] * 3))
