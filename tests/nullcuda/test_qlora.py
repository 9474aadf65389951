"""QLoRA on bitsandbytes' own CUDA library, whose kernels take raw pointers to the weights."""

import nullcuda
import pytest
import torch
from torch import nn

import transformer_engine.pytorch as te
from tests.nullcuda.models import GIB, start_measuring, stock_llama

bnb = pytest.importorskip("bitsandbytes")
peft = pytest.importorskip("peft")

pytestmark = [pytest.mark.any_architecture, pytest.mark.usefixtures("replays_pass")]

# A part of the name of a kernel that only this kind of weight needs.
KERNELS = {
    "4-bit": "kDequantizeBlockwise<__nv_bfloat16",
    "4-bit with quantised scales": "kDequantizeBlockwise<float",
    "8-bit": "kInt8VectorQuant",
}


def quantised(linear, kind):
    """Returns a layer that quantises itself when it is moved to the device."""
    sizes = linear.in_features, linear.out_features
    values = torch.empty(linear.weight.shape, dtype=torch.float16)
    if kind == "8-bit":  # with a threshold for outliers, its sizes would depend on values
        layer = bnb.nn.Linear8bitLt(*sizes, False, has_fp16_weights=False, device="meta")
        layer.weight = bnb.nn.Int8Params(values, requires_grad=False)
    else:
        options = {"quant_type": "nf4", "compress_statistics": kind != "4-bit"}
        layer = bnb.nn.Linear4bit(*sizes, False, torch.bfloat16, device="meta", **options)
        layer.weight = bnb.nn.Params4bit(values, requires_grad=False, module=layer, **options)
    return layer


def qlora(kind, depth):
    """Llama 8B with fewer layers, on the device, as ``from_pretrained`` leaves it."""
    model = stock_llama(depth)
    for parent in list(model.model.layers.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear:
                setattr(parent, name, quantised(child, kind))
    setattr(model, f"is_loaded_in_{kind[0]}bit", True)
    return peft.get_peft_model(model.cuda(), peft.LoraConfig(r=16, target_modules="all-linear"))


def step(model, optimizer, tokens=4096):
    """Returns the names of its kernels."""
    ids = torch.zeros(1, tokens, dtype=torch.long, device="cuda")
    with nullcuda.calls() as seen:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return " ".join(set(seen.kernels))


@pytest.mark.filterwarnings("ignore:Results may differ in their last bits")
@pytest.mark.parametrize("kind", KERNELS)
def test_a_budget_holds_that_no_whole_layer_fits_in(kind):
    """The embedding and the head take 2 GiB of it, and a layer would take about as much again."""
    model, budget = qlora(kind, depth=4), 3.5 * GIB
    optimizer = bnb.optim.PagedAdamW8bit(each for each in model.parameters() if each.requires_grad)
    step(model, optimizer)
    assert torch.cuda.max_memory_allocated() > 3 * budget
    layers = [each for each in model.modules() if hasattr(each, "base_layer")]
    packed = sum(layer.base_layer.weight.nbytes for layer in layers)
    with te.enable_offload(model, memory_budget=int(budget)) as handle:
        start_measuring()
        step(model, optimizer)
        assert handle.report().to_dict()["recomputed_bytes"] > 0
        kernels = step(model, optimizer)
        assert torch.cuda.max_memory_allocated() <= budget
        assert handle.report().to_dict()["streamed_weight_bytes"] >= packed
    assert KERNELS[kind] in kernels and "kOptimizerStatic8bit" in kernels
