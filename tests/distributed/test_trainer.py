"""transformers' Trainer on two ranks, which trains, saves and resumes under a budget."""

import contextlib
import copy
import functools
import itertools
import os
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

import transformer_engine.pytorch as te
from tests import ranks
from tests.clients.test_trainers import WORDS, settings
from tests.offload.state import on_host
from tests.offload.stock import start_measuring
from tests.support import DEVICE, MIB, assert_same, simcuda

pytestmark = [pytest.mark.stock, pytest.mark.long]
transformers, peft, _ = map(pytest.importorskip, ("transformers", "peft", "accelerate"))
_folders = (Path(sys.argv[1], str(number)) for number in itertools.count())


def llama(adapters):
    """On the CPU. Half of each of its layers' weights is still large enough to move."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=WORDS, num_hidden_layers=12, **sizes)
    model = transformers.LlamaForCausalLM(config).train()
    if adapters:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    return model


@contextlib.contextmanager
def launched():
    """A trainer keeps its settings in the environment and in accelerate's global state."""
    from accelerate.state import AcceleratorState

    # Each simulated rank has a device of its own, and each of those is number 0.
    with mock.patch.dict(os.environ, {"LOCAL_RANK": "0"} if simcuda else {}):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)


@launched()
def train(model, folder, resume, options):
    """Returns the losses and norms, and this rank's weights and optimizer state."""
    rows = torch.randint(WORDS, (12, 6), generator=torch.Generator().manual_seed(0))
    options = settings(folder, save_strategy="steps", save_steps=2, **copy.deepcopy(options))
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(**options),
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    )
    trainer.train(resume and str(resume / "checkpoint-2"))
    logs = [(each["loss"], each["grad_norm"]) for each in trainer.state.log_history[:-1]]
    tensors = [dict(model.state_dict()), trainer.optimizer.state_dict()["state"]]
    local = tree_map_only(torch.Tensor, lambda t: getattr(t, "_local_tensor", t), tensors)
    return [logs, on_host(local)]


def races():
    return (
        {re.sub(r"stream \d+", "a stream", each) for each in simcuda.take_races()}
        if simcuda
        else set()
    )


def check(share, options, adapters=False, device=None):
    """The budget is a ``share`` of the whole model's weights. The CPU cannot be held to that."""
    original = llama(adapters)
    weights = sum(each.nbytes for each in original.parameters())
    plain, offloaded = next(_folders), next(_folders)
    expected = train(copy.deepcopy(original), plain, None, options)
    runs, its_own = [], races()  # FSDP frees a prefetch that it has not used, without a wait
    for folder, resume in ((offloaded, None), (next(_folders), offloaded)):
        model = copy.deepcopy(original)
        budget = start_measuring() + int(share * weights) if DEVICE == "cuda" else MIB
        with te.enable_offload(model, device=device, memory_budget=budget):
            outcome = train(model, folder, resume, options)
            peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else 0
            runs.append((outcome, peak, budget))
        dist.barrier()
    assert races() <= its_own
    for outcome, peak, budget in runs:  # only now, or a rank that failed would hang the other
        assert_same(outcome, expected)
        assert peak <= budget, f"{peak} against {budget}"


def fsdp2(**config):
    return {"fsdp": True, "fsdp_config": {"version": 2, **config}}


# Untouched, DDP needs more than 5 times the weights, and FSDP2 more than 2.5 times.
SCENARIOS = {"DDP": functools.partial(check, 1.7, {})}
if DEVICE == "cuda":  # Trainer has no FSDP on the CPU
    SCENARIOS |= {
        "FSDP2": functools.partial(check, 0.8, fsdp2()),
        "FSDP2 from the meta device, with adapters": functools.partial(
            check,
            0.9,
            fsdp2(state_dict_type="SHARDED_STATE_DICT", cpu_ram_efficient_loading=True),
            adapters=True,
            device=DEVICE,
        ),
    }
test_trains_saves_and_resumes = ranks.scenario_test(__name__, SCENARIOS)

if __name__ == "__main__":
    ranks.serve(SCENARIOS)
