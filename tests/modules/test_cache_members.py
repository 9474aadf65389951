"""The members of ``InferenceParams`` that generation code reads and writes."""

import pickle

import pytest
import torch

import transformer_engine.pytorch as te
from tests.support import DEVICE, assert_same, randn
from transformer_engine.pytorch.attention.inference import PagedKVCacheManager

HEADS, SIZE = 2, 8


def attention(layout="bshd"):
    return te.DotProductAttention(
        HEADS, SIZE, qkv_format=layout, attn_mask_type="padding_causal", layer_number=1
    )


def decode(cache, new, layout="bshd"):
    """One step of self-attention. ``new`` maps ids to equally many tokens, ``[n, heads, d]``."""
    cache.pre_step({key: len(x) for key, x in new.items()})
    x = (torch.cat if layout == "thd" else torch.stack)(list(new.values()))
    return attention(layout)(x, x, x, inference_params=cache).view(len(new), -1, HEADS * SIZE)


def last_of(*pieces):
    x = torch.cat(pieces)[None]
    return te.DotProductAttention(HEADS, SIZE, qkv_format="bshd")(x, x, x)[0, -1]


def test_upstreams_arguments_in_upstreams_order():
    cache = te.InferenceParams(2, 256, HEADS, SIZE, torch.half, 4, False, 2, 128, 64, "thd", None)
    cache.allocate_memory(3)
    keys, values = cache.cache_manager.cache[3]
    assert keys.shape == (2, 256, HEADS, SIZE) and values.shape == (2, 256, HEADS, 4)
    assert keys.dtype == values.dtype == torch.half and keys.device.type == DEVICE
    assert cache.max_ctx_len == 64 and not cache.sequences and not cache.is_paged
    assert not isinstance(cache.cache_manager, PagedKVCacheManager)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_allocating_early_changes_no_result(dtype):
    early, late = te.InferenceParams(1, 8, HEADS, SIZE, dtype), te.InferenceParams(1, 8)
    early.allocate_memory(1)
    allocated, _ = early.cache_manager.cache[1]
    for count in (3, 1):
        new = {0: randn(count, HEADS, SIZE)}
        assert_same(decode(early, new), decode(late, new))
        early.allocate_memory(1)
    assert (early.cache_manager.cache[1][0] is allocated) == (dtype == torch.float32)


def test_sequences_are_the_lengths_in_the_batchs_order():
    cache = te.InferenceParams(3, 8)
    cache.pre_step({"a": 3, "b": 2})
    cache.pre_step({"c": 4, "b": 1})
    assert list(cache.sequences.items()) == [("c", 4), ("b", 3)]
    cache.reset()
    assert not cache.sequences


@pytest.mark.parametrize("layout", ["bshd", "thd"])
@pytest.mark.parametrize("one_has_finished", [False, True])
def test_beam_search_reorders_the_cache(layout, one_has_finished):
    cache, ids = te.InferenceParams(5, 8), "bcd"
    first, second, third = ({key: randn(n, HEADS, SIZE) for key in "abcd"} for n in (3, 1, 1))
    decode(cache, {key: first[key] for key in ("abcd" if one_has_finished else ids)}, layout)
    decode(cache, {key: second[key] for key in ids}, layout)

    parents = [2, 0, 0]
    beams = torch.tensor(parents, device=DEVICE)
    for layer, stores in cache.cache_manager.cache.items():
        cache.cache_manager.cache[layer] = tuple(x.index_select(0, beams) for x in stores)

    # A new sequence joins, in a row that the reordered tensors lack.
    results = decode(cache, {key: third[key] for key in ids} | {"e": third["a"]}, layout)
    expected = [last_of(first[ids[p]], second[ids[p]], third[key]) for p, key in zip(parents, ids)]
    torch.testing.assert_close(results[:, 0], torch.stack([*expected, last_of(third["a"])]))


def replaced(move):
    def reorder(cache, parents):
        manager = cache.cache_manager
        manager.cache = {
            n: tuple(move(x, parents) for x in both) for n, both in manager.cache.items()
        }
        return cache

    return reorder


def in_place(cache, parents):
    for store in cache.cache_manager.cache[1]:
        store.data[: len(parents)] = store[parents]
    return cache


def into_another_cache(cache, parents):
    other = te.InferenceParams(len(parents), 8, HEADS, SIZE)
    other.allocate_memory(1)
    other.sequence_len_offset = cache.sequence_len_offset
    if cache.sequences:
        other.pre_step(dict.fromkeys(range(len(parents)), 4))
    for target, store in zip(other.cache_manager.cache[1], cache.cache_manager.cache[1]):
        target.copy_(store[parents])
    return other


REORDERINGS = {
    "indexed": replaced(lambda x, parents: x[parents]),
    "selected": replaced(lambda x, parents: x.index_select(0, parents)),
    "row by row": replaced(lambda x, parents: torch.stack([x[n] for n in parents.tolist()])),
    "through the host": replaced(lambda x, rows: x.cpu().double()[rows.cpu()].to(x)),
    "in place": in_place,
    "into another cache": into_another_cache,
}


def padded_prompts():
    """Three prompts and their padding. A real key of negative zeros must not pass for padding."""
    prompts = randn(3, 4, HEADS, SIZE)
    prompts[:, 2] = -0.0
    hidden = torch.tensor([[0, 0, 0, 0], [1, 1, 0, 0], [0, 1, 0, 1]], device=DEVICE).bool()
    return prompts, hidden


def assert_continues(cache, prompts, hidden):
    new = randn(len(prompts), 1, HEADS, SIZE)
    found = attention()(new, new, new, inference_params=cache)[:, 0]
    expected = [last_of(x[~mask], last) for x, mask, last in zip(prompts, hidden, new)]
    torch.testing.assert_close(found, torch.stack(expected))


@pytest.mark.parametrize("uses_pre_step", [False, True])
@pytest.mark.parametrize("parents", [[1, 2, 0], [2, 2, 1], [1, 0]], ids=str)
@pytest.mark.parametrize("how", REORDERINGS)
def test_each_row_takes_its_padding_along(how, parents, uses_pre_step):
    (prompts, hidden), cache = padded_prompts(), te.InferenceParams(4, 8)
    if uses_pre_step:
        cache.pre_step(dict.fromkeys(range(3), 4))
    attention()(prompts, prompts, prompts, hidden[:, None, None], inference_params=cache)
    cache.sequence_len_offset = 4
    cache = REORDERINGS[how](cache, torch.tensor(parents, device=DEVICE))
    if uses_pre_step:
        cache.pre_step(dict.fromkeys(range(len(parents)), 1))
    assert_continues(cache, prompts[parents], hidden[parents])


def test_prompts_are_repeated_for_their_beams_with_padding_that_came_late():
    (prompts, hidden), cache = padded_prompts(), te.InferenceParams(6, 8)
    hidden[:, :3] = False
    for span, mask in ((slice(3), None), (slice(3, 4), hidden[:, None, None, 3:])):
        attention()(*[prompts[:, span]] * 3, mask, inference_params=cache)
        cache.sequence_len_offset = span.stop
    replaced(lambda x, _: x[:3].repeat_interleave(2, 0))(cache, None)
    assert_continues(cache, prompts.repeat_interleave(2, 0), hidden.repeat_interleave(2, 0))


def test_a_cache_that_was_pickled_with_its_padding_beside_it_keeps_that():
    (prompts, hidden), cache = padded_prompts(), te.InferenceParams(3, 8)
    attention()(prompts, prompts, prompts, inference_params=cache)
    cache.sequence_len_offset = 4
    del cache._is_padded
    cache._padding = {1: torch.cat([hidden, torch.zeros_like(hidden)], 1)}
    assert_continues(pickle.loads(pickle.dumps(cache)), prompts, hidden)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="num_heads_kv and head_dim_k"):
        te.InferenceParams(2, 8).allocate_memory(1)
    with pytest.raises(NotImplementedError, match="is_paged"):
        te.InferenceParams(2, 8, is_paged=True, total_num_pages=2, page_size=8)
    with pytest.raises(NotImplementedError, match="custom_cache_manager"):
        te.InferenceParams(2, 8, custom_cache_manager=dict)
    cache = te.InferenceParams(2, 8, 2 * HEADS, SIZE)
    cache.allocate_memory(1)
    with pytest.raises(ValueError, match="Check num_heads_kv"):
        decode(cache, {0: randn(3, HEADS, SIZE)})
