import copy
import itertools
import pickle

import numpy
import pytest
import torch

import transformer_engine.pytorch as te
from tests.modules import reference
from tests.modules.reference import assert_matches, randomized
from tests.support import DEVICE, assert_same, give_main_grads, gpt_layer, gradients, randn

NORMS = ["LayerNorm", "RMSNorm"]


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(24,), (5, 24), (3, 5, 24)])
def test_linear(bias, shape):
    module, x = randomized(te.Linear(24, 10, bias=bias)), randn(*shape, grad=True)
    assert_matches(module(x), reference.linear(module, x), [x, *module.parameters()])


@pytest.mark.parametrize("kind", [te.LayerNorm, te.RMSNorm])
@pytest.mark.parametrize("centered", [True, False])
@pytest.mark.parametrize("shape", [24, (5, 24)])
def test_norms(kind, centered, shape):
    module, x = randomized(kind(shape, zero_centered_gamma=centered)), randn(3, 5, 24, grad=True)
    beta = module.bias.flatten() if kind is te.LayerNorm else None
    flat = x.flatten(-module.weight.dim())
    expected = reference.norm(flat, module.weight.flatten(), beta, centered).view(x.shape)
    assert_matches(module(x), expected, [x, *module.parameters()])


@pytest.mark.parametrize("normalization", NORMS)
@pytest.mark.parametrize("centered", [True, False])
def test_layernorm_linear_returns_its_bias_and_norm_output(normalization, centered):
    options = {"normalization": normalization, "zero_centered_gamma": centered}
    module = te.LayerNormLinear(24, 10, return_bias=True, return_layernorm_output=True, **options)
    x = randn(3, 5, 24, grad=True)
    normed = reference.input_norm(randomized(module), x)
    expected = normed @ module.weight.T, module.bias, normed
    assert_matches(module(x), expected, [x, *module.parameters()])


@pytest.mark.parametrize("activation", [*reference.FUNCTIONS, *reference.GATED])
@pytest.mark.parametrize("normalization", NORMS)
def test_mlp(activation, normalization):
    module = randomized(te.LayerNormMLP(24, 40, activation=activation, normalization=normalization))
    x = randn(3, 5, 24, grad=True)
    assert_matches(module(x), reference.mlp(module, x), [x, *module.parameters()])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("normalization", NORMS)
def test_sixteen_bits(dtype, autocast, normalization):
    stored = torch.float32 if autocast else dtype
    options = {"normalization": normalization, "zero_centered_gamma": normalization == "RMSNorm"}
    module = randomized(
        te.LayerNormMLP(32, 48, activation="swiglu", params_dtype=stored, **options)
    )
    x = randn(15, 32, grad=True, dtype=stored)
    with torch.autocast(DEVICE, dtype, enabled=autocast):
        y = module(x)
    assert y.dtype == dtype
    assert_matches(y, reference.mlp(module, x), [x, *module.parameters()], tolerance=0.04)


@pytest.mark.parametrize(
    "split", [("a", "b_"), {"a": 2, "b": 8}], ids=["equal pieces", "given sizes"]
)
def test_parameters_split(split):
    module, x = randomized(te.Linear(24, 10, parameters_split=split)), randn(5, 24, grad=True)
    assert [*dict(module.named_parameters())] == ["a_weight", "b_weight", "a_bias", "b_bias"]
    expected = torch.cat([reference.linear(module, x, prefix) for prefix in ("a_", "b_")], -1)
    assert_matches(module(x), expected, [x, *module.parameters()])


def test_any_subset_of_parameters_may_be_frozen():
    module = randomized(te.LayerNormMLP(8, 12))
    tensors = [randn(5, 8), *module.parameters()]
    for trained in itertools.product([False, True], repeat=len(tensors)):
        for tensor, flag in zip(tensors, trained):
            tensor.requires_grad_(flag)
        if any(trained):
            assert_matches(module(tensors[0]), reference.mlp(module, tensors[0]), tensors)


def test_frozen_weights_do_not_save_what_only_their_gradient_needs():
    def saved_widths(module):
        widths = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: widths.append(t.shape), id):
            module(randn(7, 8, grad=True))
        return sorted(shape[1] for shape in widths if shape[0] == 7 and shape[1] > 1)

    module = te.LayerNormMLP(8, 12, activation="swiglu")
    assert saved_widths(module) == [8, 8, 12, 24]
    assert saved_widths(module.requires_grad_(False)) == [8, 24]


def test_an_empty_batch():
    module = te.LayerNormMLP(8, 12)
    module(randn(0, 3, 8)).sum().backward()
    assert_same(module.fc1_weight.grad, torch.zeros_like(module.fc1_weight))


def test_an_output_may_be_changed_in_place():
    module, x = randomized(te.Linear(8, 8)), randn(2, 3, 8, grad=True)
    assert_matches(module(x).relu_(), reference.linear(module, x).relu(), [x, module.weight])


def test_a_second_derivative_is_refused():
    x = randn(4, 8, grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(te.Linear(8, 8)(x).sum(), x, create_graph=True)


class TestMainGrad:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_accumulates_in_place_in_float32(self, dtype):
        module = te.Linear(16, 8, fuse_wgrad_accumulation=True, params_dtype=dtype)
        flat = give_main_grads(module).fill_(torch.nan)
        expected = 0
        for index in range(3):
            x, dy = randn(32, 16, dtype=dtype), randn(32, 8, dtype=dtype)
            module(x, is_first_microbatch=numpy.int64(index) == 0).backward(dy)
            expected += dy.float().T @ x.float()
        torch.testing.assert_close(flat.view(8, 16), expected)
        assert module.weight.grad_added_to_main_grad
        assert not module.weight.grad.any()

    def test_gives_autograd_nothing_unless_megatron_asks(self):
        module = te.Linear(4, 4, fuse_wgrad_accumulation=True)
        y = module(torch.ones(2, 4, device=DEVICE))
        module.weight.main_grad = torch.ones(4, 4, device=DEVICE)  # it is looked up in backward
        y.sum().backward()
        assert module.weight.grad is None and module.bias.grad is not None
        assert (module.weight.main_grad == 3).all()

    def test_megatron_fsdp_supplies_the_buffer_and_may_overwrite(self):
        module, buffer = te.Linear(4, 4, fuse_wgrad_accumulation=True), randn(4, 4)
        vars(module.weight).update(
            __fsdp_param__=True, get_main_grad=lambda: buffer, overwrite_main_grad=True
        )
        module(torch.ones(2, 4, device=DEVICE)).sum().backward()
        assert module.weight.main_grad is buffer and (buffer == 2).all()

    def test_a_missing_buffer_is_named(self):
        with pytest.raises(RuntimeError, match="weight.main_grad"):
            te.Linear(4, 4, fuse_wgrad_accumulation=True)(randn(2, 4)).sum().backward()

    def test_a_dtype_cast_is_never_cached(self):
        module, x = te.Linear(4, 4), randn(2, 4)
        with torch.autocast(DEVICE, torch.bfloat16):
            module(x, is_first_microbatch=True)
            module.weight.data.zero_()
            assert not module(x, is_first_microbatch=False).any()


@pytest.mark.parametrize("how", ["ours", "1.4 form", "reentrant", "non-reentrant", "option"])
def test_checkpointing_changes_nothing(how):
    layer, x = gpt_layer(16, hidden_dropout=0.2, attention_dropout=0.2), randn(8, 2, 16, grad=True)

    def with_options():
        layer.layernorm_mlp.checkpoint = True
        return layer(x, checkpoint_core_attention=True)

    torchs = torch.utils.checkpoint.checkpoint
    ways = {
        "ours": lambda: te.checkpoint(layer, x, attention_mask=None),
        "1.4 form": lambda: te.checkpoint(layer, False, None, None, x),
        "reentrant": lambda: torchs(layer, x, use_reentrant=True),
        "non-reentrant": lambda: torchs(layer, x, use_reentrant=False),
        "option": with_options,
    }
    results = []
    for forward in (lambda: layer(x), ways[how]):
        torch.manual_seed(1)
        forward().square().sum().backward()
        results.append(gradients(layer))
        layer.zero_grad()
    assert_same(*results)


def test_meta_construction_and_reset():
    module = te.LayerNormLinear(64, 64, device="meta", parallel_mode="column")
    assert module.weight.is_meta and module(torch.empty(3, 64, device="meta")).is_meta
    module.reset_parameters()
    assert module.weight.device.type == DEVICE and module.weight.tensor_model_parallel
    assert module.weight.std().item() == pytest.approx(0.023, rel=0.1)
    assert (module.layer_norm_weight == 1).all() and not module.bias.any()


def test_modules_can_be_copied_and_pickled():
    layer, x = gpt_layer(16), randn(8, 2, 16)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_same(twin(x), layer(x))


def test_state_dict_keys_are_upstreams():
    def keys(prefix, *names):
        return {f"{prefix}.{name}" for name in (*names, "_extra_state")}

    norm = "layer_norm_weight", "layer_norm_bias"
    q, k, v = ((f"{name}_weight", f"{name}_bias") for name in ("query", "key", "value"))
    expected = keys("layernorm_mlp", *norm, "fc1_weight", "fc1_bias", "fc2_weight", "fc2_bias")
    expected |= keys("self_attention.layernorm_qkv", *norm, *q, *k, *v)
    expected |= keys("inter_attention.layernorm_query", *norm, "weight", "bias")
    expected |= keys("inter_attention.key_value", *k, *v)
    for name in ("self_attention", "inter_attention"):
        expected |= keys(f"{name}.proj", "weight", "bias") | keys(f"{name}.core_attention")
    assert set(gpt_layer(layer_type="decoder").state_dict()) == expected
    lean = te.LayerNormLinear(4, 4, bias=False, normalization="RMSNorm")
    assert set(lean.state_dict()) == {"layer_norm_weight", "weight", "_extra_state"}
    assert lean.bias.numel() == 0


def test_speed_hints_are_accepted():
    module = te.Linear(4, 4, ub_overlap_ag=True, ub_name="qkv", delay_wgrad_compute=False)
    assert module.ub_name == "qkv" and te.RMSNorm(4, sm_margin=8).eps == 1e-5


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: te.TransformerLayer(4, 4, 1, delay_wgrad_compute=True),
            NotImplementedError,
            "delay",
        ),
        (lambda: te.Linear(4, 4, bais=False), TypeError, "'bais'"),
        (lambda: te.Linear(4, 4, parallel_mode="rows"), ValueError, "parallel_mode"),
        (lambda: te.Linear(4, 5, parameters_split=["a", "b"]), ValueError, "multiple"),
        (lambda: te.Linear(4, 4, parameters_split={"a": 1}), ValueError, "add up"),
        (lambda: te.Linear(4, 4)(randn(2, 5)), ValueError, "takes 4 features"),
        (lambda: te.Linear(4, 4)(randn(2, 4).half()), TypeError, "autocast"),
        (
            lambda: te.Linear(4, 4, tp_size=2, parallel_mode="column")(randn(2, 4)),
            RuntimeError,
            "no group",
        ),
        (lambda: te.LayerNormMLP(4, 4, activation="tanh"), ValueError, "'swiglu'"),
        (lambda: te.LayerNorm(), TypeError, "normalized_shape"),
        (lambda: te.RMSNorm(4)(randn(2, 5)), ValueError, "ends in"),
        (lambda: gpt_layer(fuse_wgrad_accumulation=True), ValueError, "fuse_qkv_params"),
        (lambda: gpt_layer(num_gqa_groups=3), ValueError, "num_gqa_groups"),
        (lambda: gpt_layer(return_max_logit=True), NotImplementedError, "return_max_logit"),
        (lambda: te.ops.Sequential()(randn(2, 4)), NotImplementedError, "nn.Sequential"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
