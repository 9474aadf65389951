"""Runs examples/distillation.py, examples/dpo.py and TRL's distillation on too small a device."""

import contextlib
import dataclasses
import importlib

import pytest
import torch

import transformer_engine.pytorch as te
from tests.offload.stock import start_measuring
from tests.support import MIB, simcuda

pytestmark = [pytest.mark.stock, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def trl(monkeypatch):
    package = pytest.importorskip("trl")
    if simcuda:  # Triton's interpreter lacks the functions of its loss kernel
        monkeypatch.setattr("trl.kernels.chunked_logprob._TRITON_AVAILABLE", False)
    yield package
    pytest.importorskip("accelerate").state.AcceleratorState._reset_state(reset_partial_state=True)


def leave_only(room):
    start_measuring()
    torch.cuda.empty_cache()
    room += torch.cuda.memory_reserved()
    simcuda.configure(dataclasses.replace(simcuda.PROFILES["h100"], memory_bytes=room))


@pytest.mark.simulated
@pytest.mark.parametrize(("name", "room"), [("distillation", 64 * MIB), ("dpo", 40 * MIB)])
def test_an_example_gives_the_untouched_losses(name, room):
    example = importlib.import_module(f"examples.{name}")
    expected = example.train(2, offload=False)
    leave_only(room)
    assert example.train(2) == expected and expected[0] != expected[1]
    leave_only(room)
    with pytest.raises(torch.OutOfMemoryError):
        example.train(2, offload=False)


@pytest.mark.simulated
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("teacher_is", ["another model", "the student with no adapters"])
def test_gkds_loss_fits_where_only_cross_entropy_would_fit_whole(teacher_is, order, small_device):
    """Its 160M logits take 26 bytes each in a KL divergence, and 65 in this loss."""
    transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
    loss_of = pytest.importorskip("trl.experimental.gkd").GKDTrainer.generalized_jsd_loss
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=65536, num_hidden_layers=2, **sizes)

    def load():
        with torch.device("meta"):
            return transformers.LlamaForCausalLM(config).bfloat16().to_empty(device="cuda")

    if teacher_is == "another model":
        models, as_teacher = [load(), load()], contextlib.nullcontext
    else:
        models = [peft.get_peft_model(load(), peft.LoraConfig())]
        as_teacher = models[0].disable_adapter

    def teach(ids):
        with torch.no_grad(), as_teacher():
            return models[-1](input_ids=ids).logits

    ids = torch.zeros(1, 2500, dtype=torch.long).cuda()
    optimizer = torch.optim.SGD(models[0].parameters())
    passes = [lambda ids: models[0](input_ids=ids).logits, teach][::order]
    with contextlib.ExitStack() as stack:
        for model in models:
            stack.enter_context(te.enable_offload(model))
        for _ in range(2):
            loss_of(*[run(ids)[:, :-1] for run in passes][::order], ids[:, 1:]).backward()
            optimizer.step()
        assert torch.cuda.max_memory_allocated() < 0.9 * torch.cuda.mem_get_info()[1]
