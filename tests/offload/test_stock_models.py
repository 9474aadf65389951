"""Unedited transformers models under a budget: the same bits, in much less memory."""

import copy

import pytest
import torch

import transformer_engine.pytorch as te
from tests.offload import stock
from tests.offload.stock import causal_model, check_less_room_than_the_logits
from tests.offload.tiles import check_tiles, most_rows, tokens
from tests.support import DEVICE, Hooked, assert_same, randn, recomputed, train

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.stock

LAYERS = 6
DECODER = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}


def decoder(family, **options):
    config = getattr(transformers, f"{family}Config")(**DECODER | options)
    return transformers.AutoModelForCausalLM.from_config(config)


def experts(implementation):
    sizes = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 192}
    return decoder("Qwen3Moe", hidden_size=160, experts_implementation=implementation, **sizes)


def t5():
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_heads": 4, "num_layers": LAYERS // 2}
    config = transformers.T5Config(vocab_size=32, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def vit():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.ViTConfig(
        image_size=8, patch_size=1, num_hidden_layers=LAYERS, hidden_dropout_prob=0.1, **sizes
    )
    return transformers.ViTForImageClassification(config)


def lora(dtype=torch.float32, dropout=0.1):
    config = peft.LoraConfig(
        r=4, target_modules="all-linear", lora_dropout=dropout, init_lora_weights=False
    )
    return peft.get_peft_model(decoder("Llama", hidden_size=128).to(dtype), config)


MODELS = {
    "llama": lambda: decoder("Llama"),
    "qwen3": lambda: decoder("Qwen3", attention_bias=True, attn_implementation="eager"),
    "gemma3": lambda: decoder("Gemma3Text", sliding_window=8, sliding_window_pattern=2),
    "experts in a loop": lambda: experts("eager"),
    "grouped experts": lambda: experts("grouped_mm"),
    "t5": t5,
    "vit": vit,
    "lora": lora,
}


def trained(model, autocast=False, steps=3, **options):
    """New data in every step, so that a replay of the wrong step would show."""

    def logits(runner, _):
        if isinstance(runner.layers, transformers.ViTForImageClassification):
            inputs = {"pixel_values": randn(16, 3, 8, 8)}
        else:
            tokens = torch.randint(32, (32, 32), device=DEVICE)
            inputs = {"input_ids": tokens, "labels": tokens}
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            return runner.layers(**inputs).logits

    twin = copy.deepcopy(model).to(DEVICE).train()
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    return train(Hooked(twin, **options), torch.empty(0), steps, optimizer, logits)


@pytest.mark.long
@pytest.mark.usefixtures("slow_link")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("family", MODELS)
def test_a_30_percent_budget(family, autocast):
    model = MODELS[family]()
    off, on = trained(model, autocast), trained(model, autocast, activation_budget="30%")
    assert_same(on.results, off.results)
    report = on.runner.report()
    assert report["peak_resident_bytes"] <= report["budget_bytes"] <= 0.31 * report["saved_bytes"]
    assert report["recomputed_bytes"] > 2 * report["offloaded_bytes"]
    assert off.held_bytes - on.held_bytes >= 0.65 * report["saved_bytes"]


@pytest.mark.usefixtures("slow_link")
def test_the_report_names_the_module_and_the_operator():
    report = trained(decoder("Llama").bfloat16(), activation_budget="25%").runner.report()
    assert recomputed(report) >= {
        "input_layernorm: to_copy",
        "input_layernorm: mul",
        "self_attn: add",
        "mlp.gate_proj: mm",
        "mlp.act_fn: silu",
        "mlp: mul",
    }
    assert not any("saved_" in row["name"] for row in report["tensors"])


@pytest.mark.parametrize("goal", [{"num_layers": 2}, {"max_slowdown": 0.9, "recompute": False}])
def test_the_names_need_no_replays(goal):
    report = trained(decoder("Llama"), steps=1, **goal).runner.report()
    names = [row["name"] for row in report["tensors"] if row["layer"] == 1]
    assert {"mlp.gate_proj: mm", "mlp.act_fn: silu", "mlp: mul"} <= set(names)
    assert len(set(names)) == len(names) and not any("saved_" in name for name in names)


@pytest.mark.long
@pytest.mark.usefixtures("slow_link")
def test_the_float32_inputs_of_adapters_are_recomputed():
    model = lora(torch.bfloat16, dropout=0.0)
    off, on = trained(model), trained(model, activation_budget="30%")
    assert_same(on.results, off.results)
    copies = {
        f"{name}_proj: to_copy" for name in ("self_attn.q", "self_attn.o", "mlp.up", "mlp.down")
    }
    assert recomputed(on.runner.report()) >= copies


def with_adapters():
    targets = ["q_proj", "up_proj", "down_proj", "lm_head"]
    config = peft.LoraConfig(r=4, target_modules=targets, lora_dropout=0.1, init_lora_weights=False)
    return peft.get_peft_model(causal_model("Llama"), config)


CAUSAL_MODELS = {
    "llama": lambda: causal_model("Llama"),
    "qwen3, tied": lambda: causal_model("Qwen3", tie_word_embeddings=True),
    "gemma2's soft cap": lambda: causal_model(
        "Gemma2", final_logit_softcapping=3.0, attn_logit_softcapping=None
    ),
    "granite's scale": lambda: causal_model("Granite", logits_scaling=8.0),
    "cohere's scale": lambda: causal_model("Cohere"),
    "phi's bias": lambda: causal_model("Phi"),
    "gpt2's dropout": lambda: causal_model("GPT2", attn_pdrop=0.0, n_positions=2048),
    "adapters, also on the head": with_adapters,
}


@pytest.mark.long
@pytest.mark.parametrize("family", CAUSAL_MODELS)
def test_training_in_less_room_than_the_logits(family):
    check_less_room_than_the_logits(CAUSAL_MODELS[family])


@pytest.mark.long
def test_tiles_fit_when_other_memory_is_most_of_the_budget():
    other = torch.ones(2**29, device=DEVICE)
    check_less_room_than_the_logits(CAUSAL_MODELS["llama"])
    del other


TILED_MODELS = {
    **CAUSAL_MODELS,
    "opt": lambda: causal_model("OPT", ffn_dim=128),
    "eager attention": lambda: causal_model("Qwen3", attn_implementation="eager"),
    "experts": lambda: causal_model("Mixtral", num_local_experts=3, experts_implementation="eager"),
}


@pytest.mark.long
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("family", TILED_MODELS)
def test_every_layer_in_tiles(family, autocast, monkeypatch):
    monkeypatch.setattr(stock, "WORDS", 500)

    def program(model):
        ids = tokens(2, 100)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = model(input_ids=ids, labels=ids, num_items_in_batch=321).loss
        loss.backward()
        return loss.detach()

    assert most_rows(check_tiles(program, TILED_MODELS[family](), steps=2), 500) == 0


@pytest.mark.simulated
@pytest.mark.usefixtures("small_device")
@pytest.mark.filterwarnings("error:.*memory_budget")
@pytest.mark.parametrize("copies", [30, 55, 70, 100])
@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_no_budget_falls_between_tiling_and_not(family, copies):
    """The budget is in copies of the hidden state, of which a whole layer needs 41 or 67."""
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "head_dim": 256, "n_positions": 2**14}
    model = decoder(family, num_hidden_layers=3, attn_pdrop=0.0, use_cache=False, **sizes)
    model, ids = model.to(DEVICE, torch.bfloat16).train(), tokens(1, 2**14, words=32)
    gradients_and_state = 3 * sum(each.nbytes for each in model.parameters())
    budget = stock.start_measuring() + gradients_and_state + copies * 2**25
    te.enable_offload(model, memory_budget=budget)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(4):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert stock.peak_bytes() <= budget
