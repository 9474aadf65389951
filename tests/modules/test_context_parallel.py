"""What of context parallelism needs only one process. tests/distributed has the rest."""

import itertools
import pickle

import pytest
import torch

import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from tests.modules.reference import assert_matches
from tests.support import DEVICE, assert_same, gpt_layer, randn
from transformer_engine.pytorch.attention.dot_product_attention.context_parallel import (
    pad_thd_sequences_for_cp,
)
from transformer_engine.pytorch.attention.parallel import schedule
from transformer_engine.pytorch.attention.pattern import Pattern
from transformer_engine.pytorch.attention.rope import apply_rotary_pos_emb

ATTRIBUTES = "cp_group", "cp_global_ranks", "cp_stream", "cp_comm_type"


@pytest.mark.parametrize("starts", [None, [3, 0]])
@pytest.mark.parametrize("layout", ["sbhd", "bshd", "thd"])
def test_rope_on_a_shard_is_that_shard_of_rope(layout, starts):
    shape = {"sbhd": (18, 2), "bshd": (2, 18), "thd": (18,)}[layout]
    x, dim = randn(*shape, 2, 8, grad=True), shape.index(18)
    edges = torch.tensor([0, 6, 18] if layout == "thd" else [0, 18], device=DEVICE)
    options = {
        "freqs": te.RotaryPositionEmbedding(8)(24).to(DEVICE),
        "tensor_format": layout,
        "start_positions": starts and torch.tensor(starts),
        "cu_seqlens": edges if layout == "thd" else None,
    }
    for rank in range(3):
        own = tex.thd_get_partitioned_indices(edges, 18, 3, rank)
        found = apply_rotary_pos_emb(x.index_select(dim, own), **options, cp_size=3, cp_rank=rank)
        assert_matches(found, apply_rotary_pos_emb(x, **options).index_select(dim, own), [x], 1e-6)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 1), {"cp_rank": 2}, "cp_rank must be from 0"),
        ((3, 1), {}, "two equal chunks"),
        ((6, 1), {}, "covers 8 positions, but 12 are needed"),
        ((4,), {"tensor_format": "thd", "cu_seqlens": torch.tensor([0, 4])}, "whole batch of 8"),
    ],
)
def test_rope_refuses_what_is_no_shard(shape, options, message):
    freqs = te.RotaryPositionEmbedding(8)(8)
    with pytest.raises(ValueError, match=message):
        apply_rotary_pos_emb(randn(*shape, 2, 8), freqs, cp_size=2, **options)


@pytest.mark.parametrize("shape", [(-1,), (1, -1)])
def test_each_packed_sequence_is_padded_at_its_end(shape):
    ids = torch.arange(1, 10, device=DEVICE).view(shape)
    bounds = torch.tensor([0, 3, 3, 7, 8], dtype=torch.int32)
    padded, labels, edges = pad_thd_sequences_for_cp(ids, -ids, bounds, 4, padding_token_id=99)
    assert padded.tolist() == [1, 2, 3, 99, 4, 5, 6, 7, 8, 99, 99, 99]
    assert labels.tolist() == [-1, -2, -3, -100, -4, -5, -6, -7, -8, -100, -100, -100]
    assert_same(edges, torch.tensor([0, 4, 4, 8, 12], dtype=torch.int32))


@pytest.mark.parametrize(
    ("shape", "bounds", "factor", "message"),
    [
        ((2, 2), [0, 4], 2, "must both be"),
        ((4,), [0, 5], 2, "at most the 4 tokens"),
        ((4,), [0, 3, 2], 2, "rises from 0"),
        ((4,), [0, 4], 0, "at least 1"),
    ],
)
def test_padding_refuses_a_bad_batch(shape, bounds, factor, message):
    ids = torch.zeros(shape, dtype=torch.long)
    with pytest.raises(ValueError, match=message):
        pad_thd_sequences_for_cp(ids, ids, torch.tensor(bounds), factor)


@pytest.mark.parametrize("ranks", [2, 3, 5, 8])
def test_under_any_window_each_send_meets_a_receive_in_the_same_hop(ranks):
    """NCCL would hang, or mix up keys and gradients. Gloo's transfers do not wait in one queue."""
    sides = -1, 0, 1, 3, 4, 7, 3 * ranks
    for window in itertools.product(sides, sides):
        pattern = Pattern.parse("no_mask", window, None)
        plans = [schedule.for_rank(pattern, 6, 6, rank, ranks).hops for rank in range(ranks)]
        for hops in zip(*plans, strict=True):
            for rank, hop in enumerate(hops):
                assert (hops[hop.target].source, hops[hop.target].wanted) == (rank, hop.given)


def test_a_layer_hands_the_settings_to_both_attentions():
    layer = gpt_layer(layer_type="decoder", cp_global_ranks=[0], cp_comm_type="a2a")
    cores = layer.self_attention.core_attention, layer.inter_attention.core_attention
    for expected in ([None, [0], None, "a2a"], [None, None, None, "p2p"]):
        assert [[getattr(core, name) for name in ATTRIBUTES] for core in cores] == [expected] * 2
        layer.set_context_parallel_group(None, None, None)


def test_a_layer_that_was_pickled_without_the_settings_runs():
    layer, x = gpt_layer(drop_path_rate=1e-9).cpu(), torch.randn(4, 2, 64)
    angles = te.RotaryPositionEmbedding(16)(4).cpu()
    expected = layer(x, rotary_pos_emb=angles)
    for name in ATTRIBUTES:
        delattr(layer.self_attention.core_attention, name)
    path = b"attention.dot_product_attention"
    stored = pickle.dumps(layer, protocol=2)
    assert path + b".dot_product_attention\n" in stored
    loaded = pickle.loads(stored.replace(path + b".dot_product_attention\n", path + b"\n"))
    assert_same(loaded(x, rotary_pos_emb=angles), expected)
    assert loaded.self_attention.core_attention.cp_group is None
