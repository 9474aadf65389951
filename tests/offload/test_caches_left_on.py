"""A cache of keys and values that is filled in training leaves the device, and stays readable."""

import copy
import gc
import io
import pickle

import pytest
import torch
from torch import nn

import transformer_engine.pytorch as te
from tests.support import (
    DEVICE,
    KIB,
    MIB,
    WIDTH,
    Block,
    assert_same,
    gradients,
    live_bytes,
    loss_of,
    randn,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*memory_budget", "ignore:Offloading is on", "ignore::FutureWarning"
)
DEPTH = 4


class Cache:
    def __init__(self):
        self.layers, self.kept = [], []


class Layer(Block):
    def __init__(self, store):
        super().__init__()
        self.store = store

    def forward(self, x, *, cache):
        keys = (super().forward(x).tanh() / 64).cumsum(0)
        shared = cache.layers[0]["keys"] if self.store is shared_by_all and cache.layers else keys
        cache.layers.append({"keys": self.store(keys, cache)})
        return x + keys.sin() * shared.mean(0)


def whole(keys, cache):
    return keys


def a_window(keys, cache):
    return keys[8:]


def shared_by_all(keys, cache):
    return keys


def with_an_alias(keys, cache):
    alias = keys.detach()
    cache.kept.append(lambda: alias)
    return keys


class Model(nn.Module):
    def __init__(self, store=whole):
        super().__init__()
        self.layers = nn.ModuleList(Layer(store) for _ in range(DEPTH))
        self.to(DEVICE)

    def forward(self, x):
        cache = Cache()
        for layer in self.layers:
            x = layer(x, cache=cache)
        return loss_of(x), cache


def keys_in(cache):
    return [layer["keys"] for layer in cache.layers]


def check(program, model):
    """Returns the bytes that the cache held after backward, without a budget and with one."""
    outcomes, held = [], []
    for twin in (copy.deepcopy(model), model):
        handle = te.enable_offload(model, memory_budget=MIB) if twin is model else None
        torch.manual_seed(1)
        outcomes.append([[program(twin), gradients(twin)] for _ in range(3)])
        loss, cache = twin(randn())
        loss.backward()
        gc.collect()
        before = live_bytes()
        del cache
        held.append(before - live_bytes())
    handle.remove()
    assert_same(outcomes[1], outcomes[0])
    return held


def read_after_a_step(model):
    loss, cache = model(randn())
    loss.backward()
    torch.optim.SGD(model.parameters(), 1e-4).step()
    return [(keys.shape, keys.detach().clone(), keys.stride()) for keys in keys_in(cache)]


@pytest.mark.parametrize("store", [whole, a_window, shared_by_all])
def test_it_takes_no_memory_and_keeps_its_values(store):
    untouched, ours = check(read_after_a_step, Model(store))
    assert untouched >= DEPTH * 256 * KIB and ours < (300 if store is shared_by_all else 44) * KIB


def used_in_the_loss(model):
    loss, cache = model(randn())
    (loss + sum(keys.square().mean() for keys in keys_in(cache))).backward()


def differentiated(model):
    loss, cache = model(randn())
    return torch.autograd.grad(loss, keys_in(cache))


def copied_and_saved(model):
    first, second, *_ = keys_in(model(randn())[1])
    torch.save(first, file := io.BytesIO())
    with torch.inference_mode():
        total = second.sum().item()
    file.seek(0)
    return torch.load(file), total, second.is_inference()


@pytest.mark.parametrize("store", [whole, a_window])
@pytest.mark.parametrize("program", [used_in_the_loss, copied_and_saved])
def test_it_behaves_as_the_tensor_that_it_was(program, store):
    check(program, Model(store))


def test_it_keeps_its_place_in_the_graph():
    check(differentiated, Model())


def test_a_write_through_an_alias_shows():
    def program(model):
        loss, cache = model(randn())
        loss.backward()
        for alias in cache.kept:
            alias().mul_(2)
        return [keys.detach() for keys in keys_in(cache)]

    check(program, Model(with_an_alias))


def assigned(keys):
    other = torch.empty(0, device=DEVICE)
    other.data = keys
    return other


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


@torch.library.custom_op("te_tests::doubled_cache", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


def with_no_torch_function(keys):
    with torch._C.DisableTorchFunction():
        return 2 * keys


READERS = (
    *(torch.tensor, torch.as_tensor, torch.vmap(torch.sin), nn.Parameter, copy.copy, assigned),
    *(Doubled.apply, doubled, with_no_torch_function, lambda keys: torch.from_dlpack(keys.data)),
    lambda keys: pickle.loads(pickle.dumps(keys)),
    lambda keys: torch.func.grad(lambda scale: (scale * keys).sum())(torch.ones((), device=DEVICE)),
)


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("store", [whole, a_window])
def test_any_reader_gets_its_values_even_after_removal(store):
    model, x = Model(store), randn()
    expected = [keys.detach() for keys in keys_in(model(x)[1])]
    with te.enable_offload(model, memory_budget=MIB):
        caches = [model(x)[1] for _ in range(len(READERS) // DEPTH)]
    cached = [keys for cache in caches for keys in keys_in(cache)]
    assert torch.Tensor not in map(type, cached)
    for read, keys, values in zip(READERS, cached, expected * len(caches), strict=True):
        assert_same(read(keys).detach(), read(values).detach())


def test_compiled_code_can_read_it():
    @torch.compile(backend="aot_eager")
    def total(cache):
        return sum(keys.square().sum() for keys in keys_in(cache))

    check(lambda model: total(model(randn())[1]).backward(), Model())


def test_it_is_left_alone_while_there_is_room():
    model = Model()
    with te.enable_offload(model):
        assert {type(keys) for keys in keys_in(model(randn(512, WIDTH))[1])} == {torch.Tensor}


@pytest.mark.parametrize("family", ["llama", "mistral", "bart"])
def test_a_stock_model_goes_on_from_its_cache(family):
    from tests.offload import families

    model, batch = families.model_of(family).to(DEVICE), families.batch_of(family, DEVICE)
    ids, outcomes = batch["input_ids"], []
    inputs = ["input_ids", "decoder_input_ids"] if family == "bart" else ["input_ids"]
    for twin in (copy.deepcopy(model), model):
        handle = te.enable_offload(model, memory_budget=MIB) if twin is model else None
        torch.manual_seed(1)
        first = twin(**dict.fromkeys(inputs, ids), use_cache=True)
        second = twin(**dict.fromkeys(inputs, ids), past_key_values=first.past_key_values)
        (loss_of(first.logits) + loss_of(second.logits)).backward()
        outcomes.append(gradients(twin))
    handle.remove()
    assert_same(*outcomes)


@pytest.mark.simulated
@pytest.mark.usefixtures("small_device")
def test_a_model_whose_cache_is_larger_than_the_device_trains():
    transformers = pytest.importorskip("transformers")
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_attention_heads": 8,
        "head_dim": 256,
    }
    config = transformers.LlamaConfig(vocab_size=512, num_hidden_layers=14, **sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tokens = torch.zeros(40, 2048, dtype=torch.long, device="cuda")
    with te.enable_offload(model.to_empty(device="cuda").train()):
        for _ in range(2):
            output = model(tokens, labels=tokens)
            output.loss.backward()
    cached = sum(each.keys.numel() + each.values.numel() for each in output.past_key_values.layers)
    assert 2 * cached > 8 * 2**30
