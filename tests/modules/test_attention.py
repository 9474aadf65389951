import itertools

import pytest
import torch

import transformer_engine.pytorch as te
from tests.modules import reference
from tests.modules.reference import assert_matches, band, randomized
from tests.support import DEVICE, gpt_layer, randn

HEADS, SIZE = 6, 8


def qkv(queries=7, keys=7, groups=2, batch=3):
    shapes = (queries, HEADS), (keys, groups), (keys, groups)
    return [randn(batch, *shape, SIZE, grad=True) for shape in shapes]


def core(groups=2, **options):
    return te.DotProductAttention(HEADS, SIZE, groups, **{"qkv_format": "bshd"} | options)


def padding(lengths, longest):
    rows = [[position >= length for position in range(longest)] for length in lengths]
    return torch.tensor(rows, device=DEVICE)[:, None, None]


def cumulative(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize("layout", ["bshd", "sbhd"])
@pytest.mark.parametrize("groups", [1, 2, HEADS])
@pytest.mark.parametrize(
    ("options", "queries", "limits"),
    [
        ({"attn_mask_type": "no_mask"}, 5, None),
        ({}, 7, {}),
        ({}, 5, {}),
        ({"attn_mask_type": "causal_bottom_right"}, 5, {"diagonal": 2}),
        ({"attn_mask_type": "causal_bottom_right"}, 9, {"diagonal": -2}),
        ({"window_size": (2, 0)}, 7, {"left": 2}),
        ({"attn_mask_type": "no_mask", "window_size": (1, 2)}, 7, {"left": 1, "right": 2}),
    ],
)
def test_mask_types_and_windows(layout, groups, options, queries, limits):
    inputs = qkv(queries, groups=groups)
    flip = (lambda x: x.transpose(0, 1)) if layout == "sbhd" else (lambda x: x)
    out = flip(core(groups, qkv_format=layout, softmax_scale=0.2, **options)(*map(flip, inputs)))
    excluded = None if limits is None else band(queries, 7, **limits)
    assert_matches(out, reference.attention(*inputs, excluded, scale=0.2), inputs)


@pytest.mark.parametrize("scale", [0.0, -0.5])
@pytest.mark.parametrize("kind", ["no_bias", "pre_scale_bias", "post_scale_bias"])
def test_a_scale_that_is_not_positive_keeps_the_mask(scale, kind):
    inputs, bias = qkv(), None if kind == "no_bias" else randn(1, HEADS, 7, 7, grad=True)
    out = core(softmax_scale=scale)(
        *inputs, core_attention_bias_type=kind, core_attention_bias=bias
    )
    added = 0 if bias is None else bias * (scale if kind == "pre_scale_bias" else 1)
    expected = reference.attention(*inputs, band(7, 7), added, scale)
    assert_matches(out, expected, inputs if bias is None else [*inputs, bias])


@pytest.mark.parametrize("mask_type", ["padding", "padding_causal", "padding_causal_bottom_right"])
@pytest.mark.parametrize("given_as", ["masks", "cu_seqlens", "packed", "packed with gaps"])
def test_padded_and_packed_batches(mask_type, given_as):
    lengths = [5, 2, 4], [7, 3, 4]
    inputs = qkv(5, 7)
    module = core(attn_mask_type=mask_type, attention_type="cross")
    expected = []
    for index, (rows, columns) in enumerate(zip(*lengths)):
        diagonal = columns - rows if "bottom" in mask_type else 0
        excluded = band(rows, columns, diagonal=diagonal) if "causal" in mask_type else None
        own = (x[index : index + 1, :n] for x, n in zip(inputs, (rows, columns, columns)))
        expected.append(reference.attention(*own, excluded)[0])
    bounds = dict(zip(("cu_seqlens_q", "cu_seqlens_kv"), map(cumulative, lengths)))
    is_real = ~padding(lengths[0], 5)[:, 0, 0], ~padding(lengths[1], 7)[:, 0, 0]
    if given_as == "packed":
        packed = (x[real] for x, real in zip(inputs, (*is_real, is_real[1])))
        out = module(*packed, qkv_format="thd", **bounds)
    elif given_as == "packed with gaps":
        starts = {
            "cu_seqlens_q_padded": cumulative([5] * 3),
            "cu_seqlens_kv_padded": cumulative([7] * 3),
        }
        flat = (x.flatten(0, 1) for x in inputs)
        out = module(*flat, qkv_format="thd", max_seqlen_q=5, **bounds, **starts)[
            is_real[0].flatten()
        ]
    else:
        masks = padding(lengths[0], 5), padding(lengths[1], 7)
        whole = module(*inputs, masks) if given_as == "masks" else module(*inputs, **bounds)
        assert not whole[~is_real[0]].any()
        out = whole[is_real[0]]
    assert_matches(out, torch.cat(expected), inputs)


def test_an_arbitrary_mask_may_hide_every_key_from_a_query():
    inputs, mask = qkv(), randn(3, HEADS, 7, 7) > 0
    mask[:, :, 2] = True
    out = core(attn_mask_type="arbitrary")(*inputs, mask)
    assert_matches(out, reference.attention(*inputs, mask), inputs)


@pytest.mark.parametrize(
    ("kind", "factor"), [("post_scale_bias", 1), ("pre_scale_bias", SIZE**-0.5)]
)
def test_a_learned_bias(kind, factor):
    inputs, bias = qkv(), randn(1, HEADS, 7, 7, grad=True)
    out = core()(*inputs, core_attention_bias_type=kind, core_attention_bias=bias)
    assert_matches(out, reference.attention(*inputs, band(7, 7), bias * factor), [*inputs, bias])


def test_alibi():
    inputs, positions = qkv(), torch.arange(7, device=DEVICE)
    slopes = torch.tensor([2.0**-n for n in (2, 4, 6, 8, 1, 3)], device=DEVICE)
    bias = slopes[:, None, None] * (positions - positions[:, None])
    out = core()(*inputs, core_attention_bias_type="alibi")
    assert_matches(out, reference.attention(*inputs, band(7, 7), bias), inputs)


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("layout", ["bshd", "sbhd", "thd"])
def test_rope(interleaved, layout):
    x = randn(3, 7, HEADS, SIZE, grad=True)
    freqs = te.RotaryPositionEmbedding(SIZE, rotary_percent=0.5, interleaved=interleaved)(9)
    arrange = {
        "bshd": lambda t: t,
        "sbhd": lambda t: t.transpose(0, 1),
        "thd": lambda t: t.flatten(0, 1),
    }
    out = te.attention.rope.apply_rotary_pos_emb(
        arrange[layout](x), freqs, layout, interleaved=interleaved, cu_seqlens=cumulative([7] * 3)
    )
    assert_matches(out, arrange[layout](reference.rotated(x, freqs, interleaved)), [x])
    assert freqs[2, 0, 0].unique().tolist() == pytest.approx([0.02, 2])


def expected_attention(module, x, memory=None, freqs=None, excluded=None):
    """Picks the rows of each head from the weights, in either layout."""
    first = next(module.children())
    x = reference.input_norm(first, x) if module.input_layernorm else x
    heads, groups = module.core_attention.num_attention_heads, module.core_attention.num_gqa_groups

    def project(linear, x, per_group):
        if not hasattr(linear, "weight"):
            names = ("query_", "key_", "value_")[-len(per_group) :]
            return [reference.linear(linear, x, name) for name in names]
        grouped = reference.linear(linear, x).unflatten(-1, (groups, sum(per_group), -1))
        return [part.flatten(2) for part in grouped.split(per_group, 3)]

    if memory is None:
        parts = project(first, x, [heads // groups, 1, 1])
    else:
        parts = [reference.linear(first, x), *project(module.key_value, memory, [1, 1])]
    q, k, v = (part.unflatten(-1, (n, -1)) for part, n in zip(parts, (heads, groups, groups)))

    def qk_norm(norm, t):
        return reference.norm(t, getattr(norm, "weight", 1), getattr(norm, "bias", None), eps=1e-6)

    steps = [] if freqs is None else [lambda norm, t: reference.rotated(t, freqs)]
    if module.q_norm is not None:
        steps.insert(0 if module.qk_norm_before_rope else 1, qk_norm)
    for step in steps:
        q, k = step(module.q_norm, q), step(module.k_norm, k)
    return reference.linear(module.proj, reference.attention(q, k, v, excluded))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_gqa_groups": 2, "input_layernorm": True},
        {"qk_norm_type": "RMSNorm", "qk_norm_before_rope": True},
        {"qk_norm_type": "LayerNorm", "kv_channels": 4},
        {"qk_norm_type": "L2Normalization"},
        {"attention_type": "cross", "num_gqa_groups": 3},
    ],
)
def test_multihead_attention(fused, options):
    module = te.MultiheadAttention(
        48, HEADS, attention_dropout=0, qkv_format="bshd", fuse_qkv_params=fused, **options
    )
    x = randn(3, 7, 48, grad=True)
    memory = randn(3, 7, 48, grad=True) if "attention_type" in options else None
    freqs = te.RotaryPositionEmbedding(4)(7)
    out = randomized(module)(x, encoder_output=memory, rotary_pos_emb=freqs)
    expected = expected_attention(module, x, memory, freqs, band(7, 7))
    assert_matches(out, expected, [x, *module.parameters(), *([] if memory is None else [memory])])


@pytest.mark.parametrize(
    "option",
    [
        "bias",
        "output_layernorm",
        "parallel_attention_mlp",
        "apply_residual_connection_post_layernorm",
        "decoder",
    ],
)
def test_transformer_layer(option):
    options = {"layer_type": option} if option == "decoder" else {option: True}
    layer = randomized(gpt_layer(16, attn_input_format="bshd", **options))
    x, memory = randn(3, 7, 16, grad=True), randn(3, 5, 16)

    def residual(module, x):
        return reference.input_norm(module, x) if option.startswith("apply") else x

    attended = expected_attention(layer.self_attention, x, excluded=band(7, 7))
    hidden = residual(next(layer.self_attention.children()), x) + attended
    if option == "decoder":
        hidden = hidden + expected_attention(layer.inter_attention, hidden, memory)
    mlp = reference.mlp(layer.layernorm_mlp, x if option == "parallel_attention_mlp" else hidden)
    expected = residual(layer.layernorm_mlp, hidden) + mlp
    if option == "output_layernorm":
        expected = reference.norm(expected, layer.layernorm.weight, layer.layernorm.bias)
    assert_matches(layer(x, encoder_output=memory), expected, [x, *layer.parameters()])


def test_a_packed_layer_equals_its_sequences_one_by_one():
    packed = randomized(
        gpt_layer(16, attn_input_format="thd", self_attn_mask_type="padding_causal")
    )
    single = gpt_layer(16, attn_input_format="bshd")
    single.load_state_dict(packed.state_dict())
    x, freqs = randn(9, 16, grad=True), te.RotaryPositionEmbedding(4)(5)
    out = packed(x, cu_seqlens_q=cumulative([4, 5]), rotary_pos_emb=freqs)
    expected = torch.cat([single(part[None], rotary_pos_emb=freqs)[0] for part in x.split([4, 5])])
    assert_matches(out, expected, [x])


def test_drop_path_skips_whole_samples():
    layer, x = gpt_layer(16, drop_path_rate=0.5), randn(5, 64, 16)
    unchanged = (layer(x) == x).all(-1)
    assert (unchanged.all(0) == unchanged.any(0)).all() and 4 < unchanged[0].sum() < 32
    assert not (layer.eval()(x) == x).all(-1).any()


@pytest.mark.parametrize("options", [{}, {"window_size": (2, 0)}, {"num_gqa_groups": 2}])
@torch.no_grad()
def test_decoding_step_by_step_equals_one_pass(options):
    layers = [randomized(gpt_layer(16, **options)).eval() for _ in range(2)]
    x, freqs = randn(8, 2, 16), te.RotaryPositionEmbedding(4)(8)

    def forward(x, cache=None):
        for layer in layers:
            x = layer(x, rotary_pos_emb=freqs, inference_params=cache)
        return x

    cache, pieces = te.InferenceParams(3, 8), []
    for piece in x.split([4, 1, 2, 1]):
        pieces.append(forward(piece, cache))
        cache.sequence_len_offset += len(piece)
    torch.testing.assert_close(torch.cat(pieces), forward(x), atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="max_sequence_length"):
        layers[0](x[:1], inference_params=cache)


@torch.no_grad()
def test_decoding_sequences_of_different_lengths():
    layer = randomized(gpt_layer(16, attn_input_format="bshd")).eval()
    x, freqs, cache = randn(3, 6, 16), te.RotaryPositionEmbedding(4)(12), te.InferenceParams(2, 6)
    expected = layer(x, rotary_pos_emb=freqs)
    cache.pre_step({"a": 5, "b": 2})
    layer(x[:2, :5], rotary_pos_emb=freqs, inference_params=cache)
    cache.pre_step({"c": 1, "b": 1})  # "a" has finished, and "c" takes its row
    out = layer(x[[2, 1], [0, 2]][:, None], rotary_pos_emb=freqs, inference_params=cache)
    torch.testing.assert_close(out[:, 0], expected[[2, 1], [0, 2]], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attn_mask_type": "padding"}, "True marks padding"),
        ({"attn_mask_type": "arbitrary"}, "bool attention_mask"),
        ({"attn_mask_type": "casual"}, "attn_mask_type must be"),
        ({"core_attention_bias": torch.zeros(1)}, "core_attention_bias_type"),
        ({"qkv_format": "thd"}, "needs 3 dimensions"),
        ({"window_size": (-2, 0)}, "window_size"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        core()(*qkv(), **options)
