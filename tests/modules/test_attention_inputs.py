"""Masks, bounds and lengths are obeyed or refused, and cost memory only by the token."""

import copy
import math
import pickle

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import transformer_engine.pytorch as te
from tests.modules import reference
from tests.modules.reference import assert_matches, band, randomized
from tests.modules.test_attention import HEADS, SIZE, core, cumulative, padding, qkv
from tests.modules.test_attention_properties import blocks_of
from tests.support import DEVICE, assert_same, gpt_layer, randn

pytestmark = pytest.mark.filterwarnings("ignore:.*writes its scores to memory")
DTYPES = [torch.float32, torch.bfloat16]

NEEDS_JIT_TRACE = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch has dropped it")


def saved_bytes(module, *inputs, **call):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        module(*inputs, **call)
    return sum(storage.nbytes() for storage in storages.values())


def both_sides(bounds):
    return {"cu_seqlens_q": bounds, "cu_seqlens_kv": bounds}


# Stacked inputs


@pytest.mark.parametrize("dim", [-3, -2])
@pytest.mark.parametrize("layout", ["sbhd", "bshd", "thd"])
def test_inputs_may_come_stacked_in_one_tensor(layout, dim):
    inputs, call = qkv(groups=HEADS), {}
    q, k, v = inputs
    if layout == "thd":
        (q, k, v), call = (x[0] for x in inputs), both_sides(cumulative([3, 4]))
    module = core(HEADS, qkv_format=layout)
    for stacked in (
        {"qkv_layer": torch.stack((q, k, v), dim)},
        {"query_layer": q, "kv_layer": torch.stack((k, v), dim)},
    ):
        found = module(**stacked, qkv_interleave_dim=dim, **call)
        assert_matches(found, module(q, k, v, **call), inputs)


def test_inputs_that_are_missing_or_given_twice_are_refused():
    q, k, v = qkv(groups=HEADS)
    all_three, module = torch.stack((q, k, v), -3), core(HEADS)
    for call, message in (
        (lambda: module(q, k), "or qkv_layer alone"),
        (lambda: module(q, qkv_layer=all_three), "or qkv_layer alone"),
        (lambda: module(q, k, v, kv_layer=all_three[:, :, 1:]), "or qkv_layer alone"),
        (lambda: module(q, kv_layer=all_three), "must end in \\(2, heads, size"),
        (lambda: module(qkv_layer=all_three, qkv_interleave_dim=-2), "must end in \\(heads, 3"),
        (lambda: module(qkv_layer=all_three, qkv_interleave_dim=2), "must be one of"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


# Bounds


@pytest.mark.parametrize("layout", ["sbhd", "bshd"])
@pytest.mark.parametrize("mask_type", ["causal", "padding_causal", "no_mask"])
def test_several_documents_in_one_row_are_sent_to_thd(layout, mask_type):
    inputs = [x.transpose(0, 1) if layout == "sbhd" else x for x in qkv(12, 12, batch=1)]
    bounds = cumulative([3, 4, 5])
    with pytest.raises(ValueError, match="3 sequences, for a batch of 1.*'thd'"):
        core(qkv_format=layout, attn_mask_type=mask_type)(*inputs, **both_sides(bounds))
    with pytest.raises(ValueError, match="'thd'"):
        angles = te.RotaryPositionEmbedding(SIZE)(12)
        te.attention.apply_rotary_pos_emb(inputs[0], angles, layout, cu_seqlens=bounds)


@pytest.mark.parametrize("dtype", DTYPES)
def test_packed_queries_past_their_keys_see_only_real_keys(dtype):
    q, k = randn(8, HEADS, SIZE, dtype=dtype), randn(6, 2, SIZE, dtype=dtype)
    bounds = {"cu_seqlens_q": cumulative([4, 4]), "cu_seqlens_kv": cumulative([2, 4])}
    out = core(qkv_format="thd", attn_mask_type="padding_causal")(
        q, k, torch.ones_like(k), **bounds
    )
    torch.testing.assert_close(out, torch.ones_like(out))


@pytest.mark.parametrize(
    ("bounds", "more", "message"),
    [
        ([1, 4, 9], {}, "must rise from 0"),
        ([0, 6, 4], {}, "must rise from 0"),
        ([0, 4, 10], {}, "fit in the 9 tokens"),
        ([0, 4, 9], {"max_seqlen_q": 4}, "at most max_seqlen_q"),
        ([0, 4, 8], {"cu_seqlens_q_padded": torch.tensor([0, 3, 9])}, "between the starts"),
        ([0, 4, 9], {"cu_seqlens_kv": torch.tensor([0, 9])}, "has 2 sequences"),
        ([0.0, 9.0], {}, "vector of integers"),
        ([0, 4, 9], {"cu_seqlens_kv": None}, "needs cu_seqlens_q and cu_seqlens_kv"),
    ],
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_bad_packed_bounds_are_named(bounds, more, message, dtype):
    inputs = [x[0].to(dtype) for x in qkv(9, 9)]
    with pytest.raises(ValueError, match=message):
        core(qkv_format="thd")(*inputs, **both_sides(torch.tensor(bounds)) | more)


@pytest.mark.simulated  # on a GPU, the failed check would end the process's use of it
def test_the_device_checks_bounds_that_the_host_never_reads():
    inputs = [x[0].bfloat16() for x in qkv(9, 9)]
    with pytest.raises(RuntimeError, match="at most max_seqlen_q"):
        call = both_sides(cumulative([4, 5])) | {"max_seqlen_q": 4, "max_seqlen_kv": 4}
        core(qkv_format="thd")(*inputs, **call)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"cu_seqlens_q": torch.tensor([0, 8, 9, 10])}, "rows' length, 7"),
        ({"max_seqlen_kv": 5}, "a sequence is longer"),
        ({"cu_seqlens_q_padded": torch.tensor([0, 7, 14, 21])}, "needs a cu_seqlens_q"),
        ({"attention_mask": torch.tensor([[1, 1, 1, 2, 2, 0, 0]] * 3)}, "tokenizer's"),
        ({"attention_mask": torch.tensor([[1.0] * 6 + [0.0]] * 3)}, "tokenizer's"),
        ({"attention_mask": torch.arange(7) < torch.tensor([[7], [3], [4]])}, "every key of a"),
        ({"attention_mask": torch.eye(5).bool()}, "must broadcast"),
        ({"attention_mask": torch.eye(7).bool()}, "pass ~mask"),
        ({"core_attention_bias_type": "alibi", "alibi_slopes": torch.ones(5)}, "alibi_slopes"),
        ({"softcap": -1.0}, "softcap must be"),
    ],
)
def test_what_cannot_be_obeyed_in_a_batch_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        core()(*qkv(), **call)


@pytest.mark.parametrize("layout", ["sbhd", "bshd"])
@pytest.mark.parametrize("device", ["cpu", DEVICE])
def test_padded_bounds_of_a_batch_are_its_rows_starts_or_its_bounds_again(layout, device):
    inputs = [x.transpose(0, 1) if layout == "sbhd" else x for x in qkv(5, 7)]
    module = core(qkv_format=layout, attn_mask_type="padding", attention_type="cross")
    call = {"cu_seqlens_q": cumulative([5, 2, 4]), "cu_seqlens_kv": cumulative([3, 7, 1])}
    for starts in (call.values(), (cumulative([5] * 3), cumulative([7] * 3))):
        padded = {f"{name}_padded": x.to(device, copy=True) for name, x in zip(call, starts)}
        assert_same(module(*inputs, **call, **padded), module(*inputs, **call))
    with pytest.raises(ValueError, match="must equal cu_seqlens_q, or rise"):
        bounds = {"cu_seqlens_q": torch.tensor([0, 5, 7, 11])}
        module(*inputs, **bounds, cu_seqlens_q_padded=torch.tensor([0, 5, 8, 12]))


def test_a_layer_passes_on_the_lengths_of_its_own_keys():
    layer = randomized(gpt_layer(16, attn_input_format="bshd", self_attn_mask_type="no_mask"))
    x = randn(2, 6, 16)
    out = layer(x, cu_seqlens_kv=cumulative([6, 3]))
    torch.testing.assert_close(out[1:, :3], layer(x[1:, :3]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
def test_bounds_that_are_refilled_unseen_are_read_again_in_the_next_forward(dtype):
    modules = [core(qkv_format="thd") for _ in range(2)]
    inputs, bounds = [x[0].to(dtype) for x in qkv(9, 9)], cumulative([4, 5])
    for lengths in ([4, 5], [7, 2], [1, 8]):
        bounds.data.copy_(cumulative(lengths))
        for module in modules:
            out = module(*inputs, **both_sides(bounds))
            assert_same(out, core(qkv_format="thd")(*inputs, **both_sides(cumulative(lengths))))


# Masks beside a type that asks for none


def additive(mask):
    return torch.zeros(mask.shape, device=DEVICE).masked_fill(mask, torch.finfo(torch.float32).min)


@pytest.mark.parametrize(
    "make",
    [
        lambda: band(7, 7)[None, None],
        lambda: ~band(7, 7)[None, None],
        lambda: additive(band(7, 7)),
        lambda: torch.ones(3, 1, 7, 7, dtype=torch.bool, device=DEVICE),
        lambda: torch.ones(3, 7, dtype=torch.int64, device=DEVICE),
        lambda: padding([7] * 3, 7),
    ],
)
def test_a_mask_that_adds_nothing_to_the_type_costs_nothing(make):
    inputs = qkv()
    assert_same(core()(*inputs, make()), core()(*inputs))
    assert saved_bytes(core(), *inputs, attention_mask=make()) == saved_bytes(core(), *inputs)


@pytest.mark.parametrize("form", [lambda mask: mask, additive])
def test_a_mask_of_documents_is_obeyed_beside_causal(form):
    inputs, document = qkv(), torch.tensor([0, 0, 0, 1, 1, 2, 2], device=DEVICE)
    mask = band(7, 7) | (document != document[:, None])
    assert_matches(core()(*inputs, form(mask)), reference.attention(*inputs, mask), inputs)


def test_a_packed_batch_takes_only_a_mask_that_repeats_its_bounds():
    inputs, call = [x[0] for x in qkv()], both_sides(cumulative([3, 4]))
    module = core(qkv_format="thd", attn_mask_type="padding_causal")
    for mask in (band(7, 7)[None, None], padding([3, 4], 4)):
        assert_same(module(*inputs, mask, **call), module(*inputs, **call))
    for mask in (band(7, 7, left=1), padding([3, 2], 4)):
        with pytest.raises(ValueError, match="may hide some"):
            module(*inputs, mask, **call)


@pytest.mark.parametrize("kind", ["self", "cross"])
@pytest.mark.parametrize("has_gaps", [False, True])
def test_a_packed_batch_takes_only_a_pair_of_masks_that_repeats_its_bounds(kind, has_gaps):
    inputs = [x[0] for x in qkv(7, 9)]
    call = {"cu_seqlens_q": cumulative([2, 3]), "cu_seqlens_kv": cumulative([5, 1])}
    if has_gaps:
        call |= {
            "cu_seqlens_q_padded": cumulative([4, 3]),
            "cu_seqlens_kv_padded": cumulative([6, 3]),
        }
    module = core(qkv_format="thd", attn_mask_type="padding_causal", attention_type=kind)
    of_q, of_kv = padding([2, 3], 4), padding([5, 1], 8)
    for pair in ((of_q, of_kv), [of_q[:, 0, 0], of_kv.mT], (padding([7], 7), padding([7], 9))):
        assert_same(module(*inputs, pair, **call), module(*inputs, **call))
    for pair in (
        (padding([2, 2], 4), of_kv),
        (of_q, padding([4, 1], 8)),
        (of_q, padding([0, 0], 8)),
        (of_q, padding([4, 1], 4)),
        (of_q, None),
    ):
        with pytest.raises(ValueError, match="may hide some"):
            module(*inputs, pair, **call)


@pytest.mark.parametrize("mask_type", ["causal", "no_mask"])
@pytest.mark.parametrize(
    "form",
    [
        lambda mask: mask[:, 0, 0],
        lambda mask: (~mask[:, 0, 0]).long(),
        additive,
        lambda mask: torch.cat([mask, torch.ones_like(mask)], -1),
    ],
)
def test_each_form_of_a_mask_of_keys_marks_padding(mask_type, form):
    inputs, mask = qkv(), padding([7, 3, 5], 7).flip(-1)
    padded = core(attn_mask_type="padding_causal" if mask_type == "causal" else "padding")
    assert_same(core(attn_mask_type=mask_type)(*inputs, form(mask)), padded(*inputs, mask))
    assert_same(padded(*inputs, mask.mT), padded(*inputs, mask))


def test_a_mask_that_could_be_read_two_ways_is_refused():
    with pytest.raises(ValueError, match="could be"):
        core()(*qkv(3, 3), padding([3, 1, 2], 3)[:, 0, 0])


@pytest.mark.parametrize("more", [{"attention_type": "cross"}, {}])
def test_a_mask_that_hides_all_keys_is_no_placeholder_where_that_could_be_meant(more):
    call = {} if more else {"inference_params": te.InferenceParams(3, 7)}
    with pytest.raises(ValueError, match="use a padding attn_mask_type"):
        core(**more)(*qkv(), padding([0] * 3, 7), **call)


def test_a_full_mask_of_one_padded_token_is_not_taken_for_an_inverted_one():
    inputs, mask = qkv(), padding([6] * 3, 7).flip(-1).expand(3, 1, 7, 7)
    expected = reference.attention(*inputs, mask | band(7, 7))
    assert_matches(core()(*inputs, mask), expected, inputs)


@pytest.mark.parametrize("queries", [7, 2])
def test_a_mask_may_be_made_for_the_longest_sequence(queries):
    inputs, module = qkv(queries), core(attn_mask_type="causal_bottom_right")
    expected = reference.attention(*inputs, band(queries, 7, left=3, diagonal=7 - queries))
    assert_matches(module(*inputs, band(12, 12, left=3)), expected, inputs)


def test_padding_of_the_keys_alone_lets_no_query_see_ahead():
    inputs, keys = qkv(), padding([7, 3, 5], 7).flip(-1)
    out = core(attn_mask_type="padding_causal")(*inputs, (torch.zeros_like(keys), keys))
    assert_matches(out, reference.attention(*inputs, keys | band(7, 7)), inputs)


# Tensors that change, or have no values


@torch.inference_mode()
def test_bounds_are_read_afresh_in_inference_mode():
    inputs, bounds = [x[0] for x in qkv(9, 9)], cumulative([4, 5])
    first, second, third = (core(qkv_format="thd") for _ in range(3))
    first(*inputs, **both_sides(bounds))
    bounds.copy_(cumulative([7, 2]))
    assert_same(*(m(*inputs, **both_sides(b)) for m, b in ((second, bounds), (third, bounds + 0))))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_checkpointed", [True, False])
@pytest.mark.parametrize("layout", ["thd", "bshd"])
def test_bounds_and_masks_may_be_refilled_before_backward(layout, is_checkpointed, dtype):
    inputs, grads = [x.to(dtype) for x in qkv()], []
    module = core(qkv_format=layout, attn_mask_type="padding_causal")
    for is_refilled in (False, True):
        bounds, starts, mask = cumulative([3, 2]), cumulative([4, 3]), padding([7, 2, 4], 7)
        call = {"attention_mask": mask}
        if layout == "thd":
            call = both_sides(bounds) | {"max_seqlen_q": 4, "max_seqlen_kv": 4}
            call |= {"cu_seqlens_q_padded": starts, "cu_seqlens_kv_padded": starts}
        given = [x[0] for x in inputs] if layout == "thd" else inputs
        out = module(*given, **call, checkpoint_core_attention=is_checkpointed)
        for tensor in (bounds, starts, mask) if is_refilled else ():
            tensor.zero_()
        grads.append(torch.autograd.grad(out.square().sum(), inputs))
    assert_same(*grads)


class Calling(torch.nn.Module):
    def __init__(self, keywords, **options):
        super().__init__()
        self.attend, self.keywords = core(**options), keywords

    def forward(self, q, k, v, given):
        return self.attend(q, k, v, **self.keywords(given))


def with_longest(bounds):
    return both_sides(bounds) | {"max_seqlen_q": 6, "max_seqlen_kv": 6}


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*jit.trace.*deprecated")
@pytest.mark.parametrize("how", ["export", pytest.param("trace", marks=NEEDS_JIT_TRACE), "meta"])
@pytest.mark.parametrize("form", ["packed", "lengths", "extra mask"])
@torch.no_grad()
def test_no_value_of_a_mask_or_of_bounds_is_built_into_a_trace(form, how):
    inputs = qkv()
    if form == "packed":
        module, inputs = Calling(with_longest, qkv_format="thd"), [x[0] for x in inputs]
        first, second = cumulative([3, 4]), cumulative([5, 1])
    elif form == "lengths":
        module, first, second = Calling(both_sides), cumulative([7] * 3), cumulative([7, 2, 4])
    else:
        module = Calling(lambda mask: {"attention_mask": mask})
        first, second = band(7, 7), band(7, 7, left=2)
    expected = module(*inputs, second)
    if how == "meta":
        assert module(*(x.to("meta") for x in (*inputs, second))).shape == expected.shape
        return
    example = *inputs, first
    is_export = how == "export"
    fixed = (
        torch.export.export(module, example).module()
        if is_export
        else torch.jit.trace(module, example)
    )
    torch.testing.assert_close(fixed(*inputs, second), expected)


@pytest.mark.cpu
@torch.no_grad()
def test_causal_attention_is_exported_for_any_length():
    length = {1: torch.export.Dim("length", min=2, max=512)}
    exported = torch.export.export(core(), tuple(qkv()), dynamic_shapes=(length,) * 3).module()
    inputs = qkv(11, 11)
    torch.testing.assert_close(exported(*inputs), core()(*inputs))


# Memory


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{}, {"window_size": (40, 0)}, {"attn_mask_type": "padding"}])
def test_what_a_packed_batch_saves_follows_its_tokens(dtype, options):
    inputs = [randn(1024, HEADS, 32, dtype=dtype, grad=True) for _ in range(3)]
    module = te.DotProductAttention(HEADS, 32, qkv_format="thd", **options)
    skewed = saved_bytes(module, *inputs, **both_sides(cumulative([768] + [4] * 64)))
    assert skewed < 1.5 * sum(x.nbytes for x in inputs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({"window_size": (300, 0)}, {}),
        ({"attn_mask_type": "causal_bottom_right"}, {"keys": 900}),
        ({"attn_mask_type": "padding_causal"}, {"cu_seqlens_q": torch.tensor([0, 700])}),
        ({"attention_type": "cross"}, {"cu_seqlens_q": torch.tensor([0, 700])}),
        ({}, {"core_attention_bias_type": "alibi"}),
        ({"softcap": 20.0}, {}),
        ({"softmax_type": "learnable"}, {}),
        pytest.param({"attention_dropout": 0.1}, {}, marks=pytest.mark.cpu),
    ],
)
def test_no_form_saves_a_mask_or_scores(options, call, dtype):
    call = dict(call)
    lengths = 800, *[call.pop("keys", 800)] * 2
    inputs = [randn(1, length, 2, 16, dtype=dtype, grad=True) for length in lengths]
    module = te.DotProductAttention(2, 16, qkv_format="bshd", **options)
    assert saved_bytes(module, *inputs, **call) < 1.6 * sum(x.nbytes for x in inputs)


# Dropout, derivatives and tracing


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.cuda)]
)
@pytest.mark.parametrize("options", [{"window_size": (5, 0)}, {"softmax_type": "off-by-one"}])
def test_backward_drops_the_scores_that_forward_dropped(dtype, options):
    """With the identity for values, the result is the weights."""
    q, k = (randn(2, 16, 1, 16, dtype=dtype) for _ in range(2))
    v = torch.eye(16, device=DEVICE, dtype=dtype)[None, :, None].repeat(2, 1, 1, 1).requires_grad_()
    module = te.DotProductAttention(1, 16, attention_dropout=0.5, qkv_format="bshd", **options)
    with blocks_of(3):
        weights, given = module(q, k, v), randn(2, 16, 16, dtype=dtype)
        state = torch.cuda.get_rng_state() if DEVICE == "cuda" else torch.get_rng_state()
        weights.backward(given)
    assert_same(torch.cuda.get_rng_state() if DEVICE == "cuda" else torch.get_rng_state(), state)
    torch.testing.assert_close(v.grad[:, :, 0], weights.mT @ given, atol=1e-2, rtol=1e-2)
    whole = module.eval()(q, k, v)
    kept = weights != 0
    assert 0.3 < kept.sum() / (whole != 0).sum() < 0.7
    torch.testing.assert_close(weights[kept], 2 * whole[kept], atol=1e-2, rtol=1e-2)


def test_blocks_have_a_second_derivative():
    inputs = qkv()

    def penalty(attend):
        grads = torch.autograd.grad(attend(*inputs).square().sum(), inputs, create_graph=True)
        return sum(grad.square().sum() for grad in grads)

    with blocks_of(2), sdpa_kernel(SDPBackend.MATH):
        found = penalty(core(softcap=1e4, window_size=(3, 0)))
    expected = penalty(lambda *x: reference.attention(*x, band(7, 7, left=3)))
    assert_matches(found, expected, inputs, 1e-3)


@pytest.mark.cuda
def test_flash_attention_refuses_a_second_derivative():
    inputs = [x.bfloat16() for x in qkv()]
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(core(window_size=(2, 0))(*inputs).sum(), inputs, create_graph=True)


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*jit.trace.*deprecated")
@NEEDS_JIT_TRACE
@pytest.mark.parametrize("options", [{}, {"num_gqa_groups": 2}, {"window_size": (2, 0)}])
@torch.no_grad()
def test_a_layer_can_be_traced(options):
    layer = randomized(gpt_layer(32, **options)).eval()
    traced, x = torch.jit.trace(layer, randn(8, 2, 32)), randn(8, 2, 32)
    torch.testing.assert_close(traced(x), layer(x))


# Sinks and softcap


def test_a_layers_sinks_are_parameters_that_start_at_zero():
    options = {"softmax_type": "learnable", "params_dtype": torch.bfloat16}
    layer = gpt_layer(16, **options | {"device": "meta"})
    attention = layer.self_attention.core_attention
    assert attention.softmax_offset.is_meta
    attention.reset_parameters()
    offset = attention.state_dict()["softmax_offset"]
    assert_same(offset, torch.zeros(4, dtype=torch.bfloat16, device=DEVICE))
    assert attention.softmax_offset.partition_dim == 0
    assert not list(core(softmax_type="off-by-one").parameters())


def test_sinks_that_are_off_by_one_are_zeros_outside_the_state_dict():
    layer = gpt_layer(16, softmax_type="off-by-one", device="meta")
    attention = layer.to_empty(device=DEVICE).bfloat16().self_attention.core_attention
    assert_same(attention.softmax_offset, torch.zeros(4, device=DEVICE))
    assert "softmax_offset" not in attention.state_dict()
    assert attention.cpu().softmax_offset.is_cpu


@pytest.mark.parametrize("dtype", DTYPES)
def test_sinks_that_are_off_by_one_get_a_gradient_if_asked(dtype):
    inputs = [x.to(dtype) for x in qkv()]
    modules = [core(softmax_type=kind) for kind in ("off-by-one", "learnable")]
    for module in modules:
        module.softmax_offset.requires_grad = True
        module(*inputs).sum().backward()
    assert_same(*(module.softmax_offset.grad for module in modules))


def test_a_layer_passes_on_its_softcap_and_a_call_may_override_it():
    plain, x = randomized(gpt_layer(16)), randn(6, 2, 16) * 3
    capped = gpt_layer(16, softcap=0.5)
    capped.load_state_dict(plain.state_dict())
    assert not torch.allclose(capped(x), plain(x), atol=1e-2)
    assert_same(capped(x), plain(x, softcap=0.5))
    assert_same(capped(x, softcap=0), plain(x))


def test_a_bias_that_hides_every_key_gives_zeros_under_a_softcap():
    inputs, bias = qkv(), torch.zeros(7, 7, device=DEVICE)
    bias[3] = -math.inf
    out = core(softcap=5.0)(
        *inputs, core_attention_bias_type="post_scale_bias", core_attention_bias=bias
    )
    out.sum().backward()
    assert not out[:, 3].any() and all(x.grad.isfinite().all() for x in inputs)


def test_a_module_that_was_pickled_without_the_newer_options_still_runs():
    module, inputs = core(), qkv()
    older = copy.copy(module)
    for name in ("softcap", "softmax_type", "softmax_offset", "return_max_logit", "deterministic"):
        del vars(older)[name]
    assert_same(pickle.loads(pickle.dumps(older))(*inputs), module(*inputs))


def test_a_module_that_was_pickled_without_its_zero_sinks_still_runs():
    module, inputs = core(softmax_type="off-by-one"), qkv()
    older = copy.copy(module)
    older.softmax_offset = None
    assert_same(pickle.loads(pickle.dumps(older)).to(DEVICE)(*inputs), module(*inputs))


# Decoding


@pytest.mark.parametrize("gives_bounds", [True, False])
@torch.no_grad()
def test_a_layer_decodes_packed_sequences(gives_bounds):
    layer = randomized(gpt_layer(16, attn_input_format="thd", num_gqa_groups=2)).eval()
    x, freqs, cache = randn(2, 6, 16), te.RotaryPositionEmbedding(4)(6), te.InferenceParams(2, 6)
    whole = layer(x.flatten(0, 1), rotary_pos_emb=freqs, cu_seqlens_q=cumulative([6, 6]))
    expected, ends = whole.unflatten(0, (2, 6)), [0, 0]
    for counts in ({0: 4, 1: 2}, {1: 3, 0: 1}, {1: 1}):
        spans = [(row, slice(ends[row], ends[row] + count)) for row, count in counts.items()]
        cache.pre_step(counts)
        call = {"cu_seqlens_q": cumulative(counts.values())} if gives_bounds else {}
        tokens = torch.cat([x[span] for span in spans])
        out = layer(tokens, rotary_pos_emb=freqs, inference_params=cache, **call)
        wanted = torch.cat([expected[span] for span in spans])
        torch.testing.assert_close(out, wanted, atol=1e-4, rtol=1e-4)
        for row, span in spans:
            ends[row] = span.stop


@torch.no_grad()
def test_a_step_that_disagrees_with_its_cache_is_refused():
    module, cache = core(qkv_format="thd"), te.InferenceParams(2, 9)
    inputs = [x[0] for x in qkv()]
    with pytest.raises(ValueError, match="call inference_params.pre_step"):
        module(*inputs, inference_params=cache)
    cache.pre_step({"a": 3, "b": 4})
    with pytest.raises(ValueError, match="does not agree"):
        module(*inputs, inference_params=cache, **both_sides(torch.tensor([0, 4, 7])))
    with pytest.raises(ValueError, match="does not fit"):
        core()(*qkv(3, 3, batch=2), inference_params=cache)
    with pytest.raises(ValueError, match="from 0 up"):
        cache.pre_step({"a": -1})


@torch.no_grad()
def test_the_keys_lengths_may_count_the_cached_ones_and_layouts_may_alternate():
    q, k, v = qkv(6, 6, batch=2)
    module, cache, expected = core(), te.InferenceParams(2, 6), core()(q, k, v)
    cache.pre_step({0: 4, 1: 2})
    module(q[:, :4], k[:, :4], v[:, :4], inference_params=cache, **both_sides(cumulative([4, 2])))
    cache.pre_step({0: 0, 1: 0})
    assert not module(q[:, :0], k[:, :0], v[:, :0], inference_params=cache).numel()
    for step, layout in enumerate(["thd", "bshd"]):
        cache.pre_step({0: 1, 1: 1})
        at = [0, 1], [4 + step, 2 + step]
        call = {
            "cu_seqlens_q": cumulative([1, 1]),
            "cu_seqlens_kv": cumulative([5 + step, 3 + step]),
        }
        fresh = (x[at] if layout == "thd" else x[at][:, None] for x in (q, k, v))
        out = module(*fresh, qkv_format=layout, inference_params=cache, **call)
        torch.testing.assert_close(out.view(2, -1), expected[at], atol=1e-4, rtol=1e-4)
