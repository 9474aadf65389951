"""Trainers that move, save and resume a model, under a budget that is smaller than its weights."""

import contextlib
import copy

import pytest
import torch

import transformer_engine.pytorch as te
from tests.offload.state import Deep, batch, everything, on_host
from tests.offload.stock import start_measuring, wide_model
from tests.support import DEVICE, MIB, assert_same, simcuda

pytestmark = [pytest.mark.stock, pytest.mark.filterwarnings("ignore")]
WORDS = 64


@pytest.fixture(autouse=True)
def accelerate():
    package = pytest.importorskip("accelerate")
    yield package
    package.state.AcceleratorState._reset_state(reset_partial_state=True)


@contextlib.contextmanager
def less_room_than_the_weights(model, share=0.8):
    """On the CPU, the process's size cannot be held to so little, and all goes to the disk."""
    weights = sum(each.nbytes for each in model.parameters())
    budget = start_measuring() + int(share * weights) if DEVICE == "cuda" else MIB
    handle = te.enable_offload(model, device=DEVICE, memory_budget=budget)
    yield
    assert handle.report().to_dict()["streamed_weight_bytes"] > 0.2 * weights
    assert DEVICE == "cpu" or torch.cuda.max_memory_allocated() <= budget


def settings(folder, **options):
    return {
        "output_dir": folder,
        "max_steps": 3,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-3,
        "max_grad_norm": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "use_cpu": DEVICE == "cpu",
    } | options


def outcome(trainer):
    logs = [(each["loss"], each["grad_norm"]) for each in trainer.state.log_history[:-1]]
    return on_host(
        [logs, dict(trainer.model.state_dict()), trainer.optimizer.state_dict()["state"]]
    )


@pytest.mark.long
def test_trainer_accumulates_clips_saves_and_resumes(tmp_path):
    transformers = pytest.importorskip("transformers")
    original = wide_model(depth=16)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(WORDS, (8, 6))]

    def run(model, name, resume=None):
        options = settings(tmp_path / name, save_strategy="steps", save_steps=2)
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(**options),
            train_dataset=data,
            eval_dataset=data[:1],
        )
        trainer.train(resume and str(tmp_path / resume / "checkpoint-2"))
        result = outcome(trainer)
        prompt = data[0]["input_ids"][None].to(DEVICE)
        generated = model.generate(prompt, max_new_tokens=2, do_sample=False).cpu()
        return [result, trainer.evaluate()["eval_loss"], generated]

    expected = run(copy.deepcopy(original), "plain")
    for name, resume in (("streamed", None), ("resumed", "streamed")):
        model = copy.deepcopy(original)
        with less_room_than_the_weights(model):
            assert_same(run(model, name, resume), expected)
        del model
    assert_same(run(copy.deepcopy(original), "plain again", "streamed"), expected)


def tokenizer():
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    words = {f"w{number}": number for number in range(WORDS)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="w0", eos_token="w2"
    )


def sentences(count):
    return [
        "".join(f" w{each}" for each in row) for row in torch.randint(3, WORDS, (8, count)).tolist()
    ]


@pytest.mark.long
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trls_trainers(kind, tmp_path, monkeypatch):
    """Both turn on gradient checkpointing and bfloat16 autocast by themselves."""
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))
    if simcuda:  # Triton's interpreter lacks the functions of its loss kernel
        monkeypatch.setattr("trl.kernels.chunked_logprob._TRITON_AVAILABLE", False)
    original = wide_model(depth=16)
    columns = {"text": sentences(5)}
    if kind == "DPO":
        columns = {name: sentences(2) for name in ("prompt", "chosen", "rejected")}
    options = settings(tmp_path, max_steps=2)

    def run(model, **more):
        trainer = getattr(trl, f"{kind}Trainer")(
            model,
            args=getattr(trl, f"{kind}Config")(**options),
            train_dataset=datasets.Dataset.from_dict(columns),
            processing_class=tokenizer(),
            **more,
        )
        trainer.train()
        return outcome(trainer)

    more = {"ref_model": wide_model(depth=1).to(DEVICE)} if kind == "DPO" else {}
    expected, model = run(copy.deepcopy(original), **copy.deepcopy(more)), copy.deepcopy(original)
    with less_room_than_the_weights(model):
        assert_same(run(model, **more), expected)


@pytest.mark.long
def test_accelerate_prepares_saves_and_loads(accelerate, tmp_path):
    def run(model):
        torch.manual_seed(1)
        accelerator = accelerate.Accelerator(cpu=DEVICE == "cpu")
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        for step in range(3):
            optimizer.zero_grad()
            accelerator.backward(model(batch(4)))
            accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            (accelerator.load_state if step == 1 else accelerator.save_state)(tmp_path)
        return on_host(everything(model, optimizer))

    model = Deep(depth=32)
    expected = run(copy.deepcopy(model))
    with less_room_than_the_weights(model):
        assert_same(run(model), expected)


@pytest.mark.long
def test_lightning_fits_twice_with_its_closure_and_its_teardown(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, ids):
            return self.model(ids)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def run(model):
        for steps, path in ((2, None), (3, tmp_path / "last.ckpt")):
            trainer = lightning.Trainer(
                accelerator=DEVICE,
                devices=1,
                max_steps=steps,
                accumulate_grad_batches=2,
                gradient_clip_val=0.1,
                barebones=True,
            )
            trainer.fit(
                Module(model), torch.utils.data.DataLoader(data, batch_size=4), ckpt_path=path
            )
            trainer.save_checkpoint(tmp_path / "last.ckpt")
        return on_host(dict(model.to(DEVICE).state_dict()))

    model, data = Deep(depth=32), batch(32).cpu()
    expected = run(copy.deepcopy(model))
    with less_room_than_the_weights(model):
        assert_same(run(model), expected)
