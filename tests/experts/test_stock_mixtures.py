"""Mixtures of experts from transformers, whose weights stream under ``memory_budget``."""

import pytest
import torch

from tests.offload.state import all_away, check_state, everything
from tests.support import DEVICE, Hooked, check_program, recomputed, simcuda

transformers = pytest.importorskip("transformers")
SIZES = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2, "vocab_size": 64}
FAMILIES = {
    "Qwen3Moe": {"num_experts": 8, "moe_intermediate_size": 128},
    "Mixtral": {"num_local_experts": 8, "intermediate_size": 128},
    "GptOss": {"num_local_experts": 8, "intermediate_size": 128, "head_dim": 32},
    "Glm4Moe": {"n_routed_experts": 8, "moe_intermediate_size": 128, "intermediate_size": 128},
}


def mixture(family="Qwen3Moe", implementation="grouped_mm"):
    config = getattr(transformers, f"{family}Config")(
        **SIZES | FAMILIES[family],
        num_key_value_heads=2,
        num_experts_per_tok=2,
        output_router_logits=family != "Glm4Moe",
        use_cache=False,
        experts_implementation=implementation,
    )
    return transformers.AutoModelForCausalLM.from_config(config).train()


def training(model):
    """The routing differs in each microbatch, and with three tokens some experts get none."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, figures = torch.optim.AdamW(trained, lr=0.01), []
    for lengths in ([140, 3], [3, 130]):
        optimizer.zero_grad()
        for length in lengths:
            ids = torch.randint(64, (1, length), device=DEVICE)
            figures.append(model(input_ids=ids, labels=ids).loss)
            figures[-1].backward()
        figures.append(torch.nn.utils.clip_grad_norm_(trained, 0.1))
        optimizer.step()
    return figures, everything(model, optimizer)


def expert_bytes(model):
    return sum(p.nbytes for p in model.parameters() if p.dim() == 3)


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "implementation"),
    [(name, "eager" if name == "Mixtral" else "grouped_mm") for name in FAMILIES],
)
def test_a_full_fine_tune(family, implementation):
    model = mixture(family, implementation)
    report = check_state(training, model)
    assert report["streamed_weight_bytes"] >= expert_bytes(model) > 0
    assert report["memory"]["streamed_optimizer_bytes"] >= 2 * expert_bytes(model)


def with_adapters(on_experts=True):
    """Those on the experts are added to the whole weight in each forward."""
    peft = pytest.importorskip("peft")
    parameters = ["experts.gate_up_proj", "experts.down_proj"] if on_experts else []
    options = {"target_parameters": parameters, "init_lora_weights": False}
    return peft.get_peft_model(
        mixture(), peft.LoraConfig(r=8, target_modules=["q_proj"], **options)
    )


@pytest.mark.long
@pytest.mark.parametrize("on_experts", [False, True])
def test_adapters(on_experts):
    model = with_adapters(on_experts)
    assert check_state(training, model)["streamed_weight_bytes"] > 0.9 * expert_bytes(model) > 0


def two_forwards_for_each_backward(model):
    for _ in range(3):
        batches = torch.randint(64, (2, 1, 128), device=DEVICE)
        sum(model(input_ids=ids, labels=ids).loss for ids in batches).backward()
    return everything(model)


@pytest.mark.long
@pytest.mark.usefixtures("slow_link")
@pytest.mark.parametrize("streams", [False, True])
def test_weights_with_their_adapters_added_are_recomputed(streams):
    model, program = with_adapters(), two_forwards_for_each_backward
    if streams:
        report = check_state(program, model)
    else:
        budget = {"via": Hooked, "activation_budget": "50%"}
        report = check_program(lambda runner: program(runner.layers), model.to(DEVICE), **budget)
    assert "mlp.experts: baddbmm" in recomputed(report)


@pytest.mark.simulated
def test_adapters_on_the_experts_send_no_weight_back():
    model, ids = with_adapters(), torch.zeros(1, 8, dtype=torch.long, device=DEVICE)
    with all_away(model, recompute=False), torch.no_grad():
        model(input_ids=ids)
        with simcuda.trace() as spans:
            model(input_ids=ids)
    assert {each.engine for each in spans if each.bytes >= 2**18} == {"compute", "to_device"}


@pytest.mark.long
def test_an_experts_tokens_are_not_cut_into_tiles():
    """They happen to be in order when it is the first choice of them all."""
    model = mixture("Mixtral", "eager")
    model.config.output_router_logits = False
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(the_first_expert_gets_few_tokens)
    check_state(two_forwards_for_each_backward, model)


def the_first_expert_gets_few_tokens(router, inputs, results):
    chosen = results[-1].clamp(min=1)
    chosen[::30, 0] = 0
    return *results[:-1], chosen


@pytest.mark.usefixtures("slow_link")
def test_the_permutations_and_the_experts_are_recomputed():
    def program(runner):
        for _ in range(4):
            ids = torch.randint(64, (1, 512), device=DEVICE)
            runner.layers(input_ids=ids, labels=ids).loss.backward()

    report = check_program(program, mixture().to(DEVICE), via=Hooked, activation_budget="35%")
    wanted = {"index", "grouped_mm", "mul", "index_copy_"}
    assert {f"mlp.experts: {name}" for name in wanted} <= recomputed(report)
    assert report["peak_resident_bytes"] <= report["budget_bytes"]
