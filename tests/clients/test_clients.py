"""Released packages that import Transformer Engine, unedited."""

import copy

import pytest
import torch
from torch import nn

import transformer_engine.pytorch as te
from tests.offload.stock import causal_model
from tests.offload.tiles import check_tiles, most_rows, tokens
from tests.support import DEVICE, Hooked, assert_same, check_offloading, gpt_layer, randn, simcuda


def perceptron():
    return nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 16))


def assert_loss_falls(model, optimizer, backward, x):
    losses = []
    for _ in range(8):
        loss = (model(x).float() - 1).square().mean()
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.9 * losses[0]


def ran_in_fp8(model):
    linears = [module for module in model.modules() if isinstance(module, te.Linear)]
    return linears and all((module.fp8_meta["scaling_bwd"].scale != 1).any() for module in linears)


@pytest.fixture
def accelerate():
    package = pytest.importorskip("accelerate")
    yield package
    package.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_accelerate_in_fp8(accelerate):
    recipe = accelerate.utils.TERecipeKwargs(amax_history_len=8, amax_compute_algo="max")
    accelerator, model = (
        accelerate.Accelerator(mixed_precision="fp8", kwargs_handlers=[recipe]),
        perceptron(),
    )
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    assert_loss_falls(model, optimizer, accelerator.backward, randn(32, 32))
    assert ran_in_fp8(model)


@pytest.mark.parametrize("reentrant", [True, False])
def test_accelerate_in_fp8_with_gradient_checkpointing(accelerate, reentrant):
    def train(is_checkpointed):
        model, losses = copy.deepcopy(original), []
        if is_checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        recipe = accelerate.utils.TERecipeKwargs()
        accelerator = accelerate.Accelerator(mixed_precision="fp8", kwargs_handlers=[recipe])
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
        for _ in range(4):
            losses.append(model(ids, labels=ids, use_cache=False).loss)
            accelerator.backward(losses[-1])
            optimizer.step()
            optimizer.zero_grad()
        assert ran_in_fp8(model) and losses[-1] < 0.9 * losses[0]
        return losses, list(model.parameters())

    original, ids = llama(), torch.randint(64, (2, 16), device=DEVICE)
    assert_same(train(True), train(False))


@pytest.mark.parametrize("replaced", ["afterwards", "while building"])
def test_lightning_fabric(replaced):
    lightning = pytest.importorskip("lightning")
    precision = lightning.fabric.plugins.TransformerEnginePrecision
    options = {"precision": "transformer-engine"}
    if replaced == "while building":
        options = {"plugins": precision(weights_dtype=torch.bfloat16, replace_layers=True)}
    fabric = lightning.Fabric(accelerator=DEVICE, devices=1, **options)
    with fabric.init_module():
        model = perceptron()
    model = fabric.setup(model)
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=0.01))
    assert_loss_falls(model, optimizer, fabric.backward, randn(32, 32))
    assert ran_in_fp8(model)


def test_peft_lora_on_our_modules():
    peft = pytest.importorskip("peft")
    base = nn.Sequential(gpt_layer(32, fuse_qkv_params=True), te.Linear(32, 16))
    config = peft.LoraConfig(r=4, target_modules=["layernorm_qkv", "proj", "layernorm_mlp", "1"])
    model = peft.get_peft_model(base, config)
    trained = [name for name, p in model.named_parameters() if p.requires_grad]
    assert len(trained) == 8 and all("lora" in name for name in trained)
    assert_loss_falls(
        model,
        torch.optim.AdamW(model.parameters(), lr=0.02),
        torch.Tensor.backward,
        randn(8, 2, 32),
    )


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "vocab_size": 64}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config).to(DEVICE).train()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:activation_budget")
@pytest.mark.parametrize("mode", ["plain", "with a cache", "reentrant", "non-reentrant"])
def test_stock_transformers_models(mode):
    def prepare(model):
        if "reentrant" in mode:
            model.gradient_checkpointing_enable({"use_reentrant": mode == "reentrant"})

    def around(runner, tokens):
        return runner.layers(tokens, use_cache=mode == "with a cache").logits

    tokens = torch.randint(64, (16, 64), device=DEVICE)
    check_offloading(
        llama(), tokens, via=Hooked, prepare=prepare, around=around, activation_budget="35%"
    )


@pytest.mark.long
def test_transformers_trainer(accelerate, tmp_path):
    transformers = pytest.importorskip("transformers")
    data = [
        {"input_ids": row, "labels": row}
        for row in (torch.arange(64) + torch.arange(16)[:, None]) % 64
    ]
    arguments = {
        "max_steps": 5,
        "per_device_train_batch_size": 16,
        "learning_rate": 0.01,
        "logging_steps": 1,
    }
    original, runs = llama(), []
    for options in ({}, {"activation_budget": "40%"}):
        runner = Hooked(copy.deepcopy(original), **options)
        settings = transformers.TrainingArguments(
            tmp_path,
            report_to=[],
            disable_tqdm=True,
            dataloader_pin_memory=not simcuda,
            **arguments,
        )
        trainer = transformers.Trainer(runner.layers, settings, train_dataset=data)
        trainer.train()
        runs.append(
            [
                [entry["loss"] for entry in trainer.state.log_history[:-1]],
                runner.layers.state_dict(),
            ]
        )
    assert_same(*runs)
    assert runs[1][0][-1] < runs[1][0][0] and runner.report()["freed_bytes"] > 0


@pytest.mark.parametrize("options", [{"bf16": True}, {"label_smoothing_factor": 0.1}])
@pytest.mark.cpu
def test_a_trainer_accumulates_and_evaluates_in_tiles(options, accelerate, tmp_path):
    transformers = pytest.importorskip("transformers")
    data = [{"input_ids": row, "labels": row} for row in tokens(8, 150)]
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2}
    arguments = {"use_cpu": True, "save_strategy": "no", "report_to": []} | sizes | options

    def program(model):
        settings = transformers.TrainingArguments(tmp_path, **arguments)
        trainer = transformers.Trainer(model, settings, train_dataset=data, eval_dataset=data)
        trainer.train()
        return trainer.evaluate()["eval_loss"], dict(model.state_dict())

    assert most_rows(check_tiles(program, causal_model("Llama", words=500)), 500) == 0


def test_our_state_goes_through_safetensors(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    source, target, x = gpt_layer(32), gpt_layer(32), randn(16, 2, 32)
    with te.fp8_autocast():
        source(x)
    safetensors.save_file(source.state_dict(), tmp_path / "layer.safetensors")
    target.load_state_dict(safetensors.load_file(tmp_path / "layer.safetensors"))
    with te.fp8_autocast():
        assert_same(target(x), source(x))


@pytest.mark.anywhere
def test_the_apex_substitute_never_shadows_apex(tmp_path, monkeypatch):
    name = "fused_weight_gradient_mlp_cuda"
    (tmp_path / f"{name}.py").write_text("IS_APEX = True")
    monkeypatch.syspath_prepend(tmp_path)
    te.apex_substitute.install()
    assert __import__(name).IS_APEX
