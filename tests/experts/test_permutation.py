"""The permutation functions and the padding modules, against indexing by hand."""

import functools

import pytest
import torch

import transformer_engine.pytorch as te
from tests.support import DEVICE, assert_same, randn, simcuda

TOKENS, EXPERTS, FEATURES = 37, 6, 24


def random_mask(tokens=TOKENS):
    """Tokens have any number of experts. The first has none, and the third expert no tokens."""
    mask = torch.rand(tokens, EXPERTS) < 0.4
    mask[:1] = mask[:, 2] = False
    return mask.to(DEVICE)


def sorted_pairs(mask):
    experts, tokens = mask.t().nonzero().unbind(1)
    return tokens, experts


def with_gradients(function, *inputs):
    leaves = [each.detach().clone().requires_grad_() for each in inputs]
    results = function(*leaves)
    torch.manual_seed(2)
    return results, torch.autograd.grad(results, leaves, [randn(*y.shape).to(y) for y in results])


def assert_agree(ours, by_hand, *inputs):
    torch.testing.assert_close(with_gradients(ours, *inputs), with_gradients(by_hand, *inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("count", ["given", "a tensor", -1, None])
def test_a_mask_sorts_by_expert_and_then_by_token(count, dtype):
    mask = random_mask()
    tokens, experts = sorted_pairs(mask)
    count = {"given": len(tokens), "a tensor": mask.sum().cpu()}.get(count, count)
    x, probs = randn(TOKENS, FEATURES, dtype=dtype), randn(TOKENS, EXPERTS, dtype=dtype)
    assert_agree(lambda x: te.moe_permute(x, mask.int(), count)[:1], lambda x: [x[tokens]], x)
    assert_agree(
        lambda x, p: te.moe_permute_with_probs(x, p, mask, count)[:2],
        lambda x, p: [x[tokens], p[tokens, experts]],
        x,
        probs,
    )


@pytest.mark.parametrize("name", ["merging_probs", "probs", None])
def test_unpermute_sums_each_tokens_rows(name):
    mask = random_mask()
    tokens, experts = sorted_pairs(mask)
    x = randn(TOKENS, FEATURES)
    rows, row_id_map = te.moe_permute(x, mask, len(tokens))

    def ours(rows, probs=None):
        weights = {name: probs} if name else {}
        return [te.moe_unpermute(rows, row_id_map, restore_shape=x.shape, **weights)]

    def by_hand(rows, probs=None):
        weighted = rows * probs[tokens, experts, None] if name else rows
        return [torch.zeros_like(x).index_add(0, tokens, weighted)]

    assert_agree(ours, by_hand, randn(*rows.shape), *[randn(TOKENS, EXPERTS)] * bool(name))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_indices_give_the_bits_that_the_same_mask_does(dtype):
    chosen = torch.rand(TOKENS, EXPERTS).argsort(1)[:, :3].to(DEVICE)
    mask = torch.zeros(TOKENS, EXPERTS, dtype=torch.bool, device=DEVICE).scatter(1, chosen, True)

    def round_trip(x, routing, probs, kind):
        rows, row_id_map = te.moe_permute(x, routing, -1, map_type=kind)
        return rows, te.moe_unpermute(rows.sin(), row_id_map, probs, map_type=kind)

    inputs = randn(TOKENS, FEATURES), randn(TOKENS, EXPERTS)
    assert_same(
        with_gradients(
            lambda x, p: round_trip(x, chosen.to(dtype), p.gather(1, chosen), "index"), *inputs
        ),
        with_gradients(lambda x, p: round_trip(x, mask, p, "mask"), *inputs),
    )


def test_a_negative_index_is_no_choice_and_an_expert_may_be_chosen_twice():
    x, chosen = randn(3, 4), torch.tensor([[1, -1], [0, 0], [-1, -1]], device=DEVICE)
    rows, row_id_map = te.moe_permute(x, chosen, -1, map_type="index")
    assert_same(rows, torch.cat([x[[1, 1, 0]], x.new_zeros(3, 4)]))
    expected = x * torch.tensor([[1], [2], [0]], device=DEVICE)
    assert_same(te.moe_unpermute(rows, row_id_map, map_type="index"), expected)


@pytest.mark.parametrize(("kind", "surplus"), [("index", -9), ("index", 4), ("mask", 4)])
def test_an_index_drops_copies_beyond_the_count_and_rows_beyond_the_copies_are_zeros(kind, surplus):
    mask = random_mask()
    tokens, _ = sorted_pairs(mask)
    count = len(tokens) + surplus
    routing = mask if kind == "mask" else torch.arange(EXPERTS, device=DEVICE).where(mask, -1)

    def ours(x):
        rows, row_id_map = te.moe_permute(x, routing, count, map_type=kind)
        return rows, te.moe_unpermute(rows + 1, row_id_map.clone())

    def by_hand(x):
        kept = tokens[:count]
        rows = torch.cat([x[kept], x.new_zeros(max(0, surplus), FEATURES)])
        return rows, torch.zeros_like(x).index_add(0, kept, x[kept] + 1)

    assert_agree(ours, by_hand, randn(TOKENS, FEATURES))


@pytest.mark.parametrize("tokens", [0, 5])
@pytest.mark.parametrize("kind", ["mask", "index"])
def test_nothing_routed(tokens, kind):
    x, probs = randn(tokens, 8, grad=True), randn(tokens, 2, grad=True)
    routing = torch.full((tokens, 2), 0 if kind == "mask" else -1, device=DEVICE)
    rows, row_id_map = te.moe_permute(x, routing, -1, map_type=kind)
    y = te.moe_unpermute(rows, row_id_map, probs, map_type=kind)
    y.sum().backward()
    assert_same([y, x.grad, probs.grad], [*map(torch.zeros_like, (x, x, probs))])


@pytest.mark.parametrize("probs", [None, torch.float32])
def test_sixteen_bit_rows_are_summed_in_float32(probs):
    """Rounding after each addition would leave the sum at 256."""
    rows = torch.tensor([[256.0]] + [[1.0]] * 8, device=DEVICE).bfloat16().repeat(1, 16)
    mask = torch.ones(1, 9, dtype=torch.bool, device=DEVICE)
    _, row_id_map = te.moe_permute(rows[:1], mask, 9)
    y = te.moe_unpermute(rows, row_id_map, None if probs is None else mask.to(probs))
    assert y.dtype == torch.bfloat16 and y.eq(264).all()


def test_results_may_be_changed_in_place_and_inputs_need_not_be_contiguous():
    mask, x = random_mask(), randn(FEATURES, TOKENS, grad=True)
    rows, row_id_map = te.moe_permute(x.t(), mask.t().contiguous().t(), -1)
    te.moe_unpermute(rows.mul_(2), row_id_map).add_(1).sum().backward()
    assert_same(x.grad, 2.0 * mask.sum(1).expand_as(x))


def test_an_fp8_input_is_sorted_by_its_values():
    mask, x = random_mask(), te.Float8Tensor.to_float8(randn(TOKENS, FEATURES))
    assert_same(te.moe_permute(x, mask, -1)[0], x.dequantize()[sorted_pairs(mask)[0]])


@pytest.mark.parametrize("where", ["cpu", DEVICE])
def test_chunks_are_joined_in_the_given_order(where):
    sizes, order = [3, 0, 5, 1, 0, 4], [5, 1, 0, 3, 4, 2]
    arguments = torch.tensor(sizes, device=where), torch.tensor(order, device=where).int()

    def by_hand(*tensors):
        return [torch.cat([each.split(sizes)[i] for i in order]) for each in tensors]

    x, probs = randn(13, FEATURES), randn(13)
    assert_agree(lambda x: [te.moe_sort_chunks_by_index(x, *arguments)], by_hand, x)
    with_probs = te.moe_sort_chunks_by_index_with_probs
    assert_agree(lambda x, p: with_probs(x, p, *arguments), by_hand, x, probs)
    assert with_probs(x[:0], probs[:0], arguments[0] * 0, arguments[1])[0].shape == (0, FEATURES)


@pytest.mark.parametrize("where", ["cpu", DEVICE])
def test_permuting_and_padding_at_once_equals_one_after_the_other(where):
    mask = random_mask()
    counts = mask.sum(0).to(where)
    pad, unpad = te.Fp8Padding(EXPERTS, 8), te.Fp8Unpadding(EXPERTS, 8)

    def at_once(x, probs):
        *rows, row_id_map, offsets, padded = te.moe_permute_and_pad_with_probs(
            x, probs, mask, counts, 8
        )
        assert padded.tolist() == pad(x.new_zeros(counts.sum(), 1), counts)[1]
        assert offsets.tolist() == [0, *(padded - counts).cumsum(0).tolist()[:-1]]
        return *rows, te.moe_unpermute(rows[0] + 1, row_id_map, probs, pad_offsets=offsets)

    def in_turn(x, probs):
        rows, each, row_id_map = te.moe_permute_with_probs(x, probs, mask, -1)
        rows, each = pad(rows, counts)[0], pad(each, counts)[0]
        return rows, each, te.moe_unpermute(unpad(rows + 1, counts), row_id_map, probs)

    assert_agree(at_once, in_turn, randn(TOKENS, FEATURES), randn(TOKENS, EXPERTS))


@pytest.mark.parametrize("is_copied", [False, True])
@pytest.mark.parametrize("was_padded", [False, True])
@pytest.mark.parametrize("align", [1, 8, 5])
def test_unpermute_finds_the_rows_however_they_are_padded_by_now(align, was_padded, is_copied):
    mask, x = random_mask(), randn(TOKENS, FEATURES)
    (tokens, experts), counts = sorted_pairs(mask), mask.sum(0)
    if was_padded:
        row_id_map = te.moe_permute_and_pad_with_probs(x, mask.float(), mask, counts, 8)[2]
    else:
        row_id_map = te.moe_permute(x, mask, len(tokens))[1]
    row_id_map = row_id_map.clone() if is_copied else row_id_map
    padding = -counts % align
    offsets = padding.cumsum(0) - padding
    real = torch.arange(len(tokens), device=DEVICE) + offsets[experts]
    inputs = randn(len(tokens) + int(padding.sum()), FEATURES), randn(TOKENS, EXPERTS)

    def by_hand(rows, probs):
        return [torch.zeros_like(x).index_add(0, tokens, rows[real] * probs[tokens, experts, None])]

    needs_no_offsets = align == 1 or (align == 8 and was_padded)
    for given in [offsets, offsets.cpu().int(), *[None] * needs_no_offsets]:
        ours = functools.partial(te.moe_unpermute, row_id_map=row_id_map, pad_offsets=given)
        assert_agree(lambda rows, p, ours=ours: [ours(rows, merging_probs=p)], by_hand, *inputs)


def test_padding_adds_zeros_after_each_run():
    x = randn(20, 3, grad=True)
    padded, splits = te.Fp8Padding(3)(x, [17, 0, 3])
    assert splits == [32, 0, 16]
    assert_same(padded, torch.cat([x[:17], x.new_zeros(15, 3), x[17:], x.new_zeros(13, 3)]))
    back = te.Fp8Unpadding(3)(padded, [17, 0, 3])
    back.backward(x.detach())
    assert_same([back, x.grad], [x, x])
    assert te.Fp8Padding(2)(x[:16], [16, 0])[0].data_ptr() == x.data_ptr()


def misuses():
    x, mask = randn(4, 8), torch.eye(4, dtype=torch.bool, device=DEVICE)
    rows, ids = te.moe_permute(x, mask, 4)
    sizes, order = torch.tensor([1, 3]), torch.tensor([1, 0])
    return {
        "Flatten": lambda: te.moe_permute(x[None], mask, 4),
        "a row for each of the 4 tokens": lambda: te.moe_permute(x, mask[:3], 4),
        "bool or integer": lambda: te.moe_permute(x, mask.float(), 4),
        "For a mask": lambda: te.moe_permute(x, mask, 4, map_type="index"),
        "map_type='index'": lambda: te.moe_permute(x.cpu(), mask.cpu() * 3, 4),
        "map_type must be": lambda: te.moe_permute(x, mask, 4, map_type="dense"),
        r"probs must be \[4, 4\]": lambda: te.moe_permute_with_probs(x, x, mask, 4),
        "came with 4 rows": lambda: te.moe_unpermute(rows[:3], ids),
        "what moe_permute returned": lambda: te.moe_unpermute(rows, mask),
        "is for 4 tokens": lambda: te.moe_unpermute(rows, ids, restore_shape=(5, 8)),
        "only one of them": lambda: te.moe_unpermute(rows, ids, x[:, :4], probs=x[:, :4]),
        "adds up to 8": lambda: te.moe_sort_chunks_by_index(x, 2 * sizes, order),
        "each chunk once": lambda: te.moe_sort_chunks_by_index(x, sizes, 0 * order),
        r"both be \[chunks\]": lambda: te.moe_sort_chunks_by_index(x, sizes, order[:1]),
        "align_size of 1": lambda: te.moe_permute_and_pad_with_probs(x, x, mask, sizes, 4),
        "goes with a mask": lambda: te.moe_unpermute(
            rows, ids, None, None, "index", None, ids[0, 0]
        ),
        "an integer for each expert": lambda: te.moe_unpermute(rows, ids, pad_offsets=sizes),
        "adds up to 3": lambda: te.Fp8Padding(2)(x, [1, 2]),
        "once padded to 16": lambda: te.Fp8Unpadding(2)(x, [1, 3]),
        "1 or more: got 0": lambda: te.Fp8Padding(2, 0),
    }


def test_bad_arguments_are_explained():
    for message, misuse in misuses().items():
        with pytest.raises(ValueError, match=message):
            misuse()


@pytest.mark.skipif(DEVICE == "cuda" and not simcuda, reason="A GPU is lost once it has asserted")
def test_wrong_values_are_caught_wherever_they_are():
    x, mask = randn(4, 8), torch.eye(4, dtype=torch.bool, device=DEVICE)
    rows, ids = te.moe_permute(x, mask, 4)

    def ints(*values):
        return torch.tensor(values, dtype=torch.int32, device=DEVICE)

    def padded(routing, counts):
        return te.moe_permute_and_pad_with_probs(x, mask.float(), routing, counts, 4)

    wrong = [
        ("holds 0 and 1", lambda: te.moe_permute(x, ints(0, 1, 2, 3)[:, None], 4)),
        ("holds 0 and 1", lambda: te.moe_permute_with_probs(x, mask.float(), -mask.int(), -1)),
        ("holds 0 and 1", lambda: padded(2 * mask, ints(1, 1, 1, 1))),
        ("map_type='index'", lambda: te.moe_permute(x, ints(0, 1, 1, 0)[:, None], 4)),
        ("more copies than", lambda: te.moe_permute(x, mask, 3)),
        ("more copies than", lambda: te.moe_permute_with_probs(x, mask.float(), mask, 0)),
        ("before any padding", lambda: padded(mask, ints(2, 0, 1, 1))),
        ("before any padding", lambda: padded(mask, ints(4, 4, 4, 4).cpu())),
        ("not come with 8 rows", lambda: te.moe_unpermute(rows.repeat(2, 1), ids.clone())),
        ("not come with 3 rows", lambda: te.moe_unpermute(rows[:3], ids.clone())),
        ("never falls", lambda: te.moe_unpermute(rows, ids, pad_offsets=ints(0, 1, 0, 0))),
        ("never falls", lambda: te.moe_unpermute(rows, ids, pad_offsets=ints(-1, 0, 0, 0))),
        ("beyond the input's 4", lambda: te.moe_unpermute(rows, ids, pad_offsets=ints(0, 0, 0, 1))),
        ("adds? up to", lambda: te.moe_sort_chunks_by_index(x, ints(1, 2), ints(1, 0))),
        ("adds? up to", lambda: te.moe_sort_chunks_by_index(x, ints(3, 2), ints(1, 0))),
        ("0 or more", lambda: te.moe_sort_chunks_by_index(x, ints(5, -1), ints(1, 0))),
        ("each chunk once", lambda: te.moe_sort_chunks_by_index(x, ints(1, 3), ints(1, 1))),
        ("each chunk once", lambda: te.moe_sort_chunks_by_index(x, ints(1, 3), ints(-1, 0))),
    ]
    for message, misuse in wrong:
        with pytest.raises(RuntimeError if DEVICE == "cuda" else ValueError, match=message):
            misuse()
