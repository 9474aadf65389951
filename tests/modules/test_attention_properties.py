"""Random combinations of every option of attention, against its formula on each sequence alone."""

import contextlib
import math
import os
import random
from typing import NamedTuple

import pytest
import torch

import transformer_engine.pytorch as te
from tests.modules.reference import assert_matches
from tests.support import DEVICE
from transformer_engine.pytorch.attention import blockwise, packed_backend_selection

CASES = int(os.environ.get("TE_ATTENTION_CASES", 400))
PER_TEST = 50
HEADS, LONGEST = 4, 9
PLAIN_TYPES = "no_mask", "causal", "causal_bottom_right"
PADDED_TYPES = "padding", "padding_causal", "padding_causal_bottom_right"
pytestmark = pytest.mark.filterwarnings("ignore:.*writes its scores to memory")


class Scoring(NamedTuple):
    """The options that do not depend on the layout."""

    mask_type: str
    window: tuple[int, int]
    bottom_right: bool | None
    softcap: float
    softmax_type: str
    bias_type: str
    groups: int
    sizes: tuple[int, int]
    dtype: torch.dtype
    return_max_logit: bool

    @classmethod
    def drawn(cls, draw, mask_types):
        # Half of them keep to what flash attention takes.
        is_simple = draw.random() < 0.5
        biases = "no_bias", "alibi", "pre_scale_bias", "post_scale_bias"
        limit = lambda: draw.choice([-1, -1, 0, 1, 2, 4, 12])  # noqa: E731
        return cls(
            draw.choice([each for each in mask_types if not (is_simple and each == "arbitrary")]),
            (limit(), limit()),
            draw.choice([None, True, False]),
            0 if is_simple else draw.choice([0, 0, 1.5]),
            draw.choice(["vanilla", "vanilla", "off-by-one", "learnable"]),
            "no_bias" if is_simple else draw.choice(biases),
            draw.choice([1, 2, HEADS]),
            draw.choice([(8, 8), (8, 8), (16, 8), (6, 10)]),
            torch.float16 if DEVICE == "cuda" and draw.random() < 0.7 else torch.float32,
            draw.random() < 0.4,
        )

    def module(self, layout, kind="self"):
        module = te.DotProductAttention(
            HEADS,
            self.sizes,
            self.groups,
            qkv_format=layout,
            attn_mask_type=self.mask_type,
            window_size=self.window,
            bottom_right_diagonal=self.bottom_right,
            attention_type=kind,
            softmax_scale=0.4,
            softmax_type=self.softmax_type,
            softcap=self.softcap,
            return_max_logit=self.return_max_logit,
        )
        for offset in module.parameters():
            torch.nn.init.normal_(offset)
        module.largest = {"found": [], "expected": []}
        if self.return_max_logit:
            module.register_forward_hook(set_largest_aside)
        return module

    def inputs(self, batch, queries, keys):
        shapes = (
            (queries, HEADS, self.sizes[0]),
            (keys, self.groups, self.sizes[0]),
            (keys, self.groups, self.sizes[1]),
        )
        return [torch.randn(batch, *shape, device=DEVICE, dtype=self.dtype) for shape in shapes]

    def terms(self, draw, shape):
        """Keywords for the call, whose tensors broadcast to the scores in some way."""

        def some_shape():
            return [size if draw.random() < 0.75 else 1 for size in shape]

        call = {"core_attention_bias_type": self.bias_type}
        if self.bias_type == "alibi":
            call["alibi_slopes"] = torch.rand(draw.choice([shape[1:2], shape[:2]]), device=DEVICE)
        elif self.bias_type != "no_bias":
            bias = torch.randn(some_shape(), device=DEVICE, dtype=self.dtype)
            call["core_attention_bias"] = bias.requires_grad_(draw.random() < 0.5)
        if self.mask_type == "arbitrary":
            call["attention_mask"] = torch.rand(some_shape(), device=DEVICE) < 0.4
        return call

    @property
    def tolerance(self):
        return 1e-2 if self.dtype == torch.float16 else 2e-4


def set_largest_aside(module, _, results):
    module.largest["found"].append(results[1])
    return results[0]


def check_largest(scoring, module):
    """The latest call's ``max_logit``, against the sequences that ``formula`` has had since."""
    if scoring.return_max_logit:
        found, expected = module.largest["found"].pop(), torch.stack(module.largest["expected"])
        assert found.dtype == scoring.dtype and not found.requires_grad
        limit = scoring.tolerance
        torch.testing.assert_close(found.float(), expected.amax(0), rtol=limit, atol=limit)
    module.largest["expected"].clear()


def formula(scoring, module, call, inputs, row, queries, keys, excluded=None, case=None):
    """One sequence's result. ``queries`` and ``keys`` list its real tokens' places in its row."""
    shape = len(inputs[0]), HEADS, inputs[0].size(1), inputs[1].size(1)
    q, k, v = (x[row, places].float() for x, places in zip(inputs, (queries, keys, keys)))
    k, v = (x.repeat_interleave(HEADS // scoring.groups, 1) for x in (k, v))

    def own(term):
        return term.expand(shape)[row][:, queries][:, :, keys]

    is_causal = "causal" in scoring.mask_type
    at_end = "bottom" in scoring.mask_type if is_causal else scoring.bottom_right is not False
    diagonal = len(keys) - len(queries) if at_end or case == "cached" else 0
    places = [torch.arange(len(each), device=DEVICE) for each in (queries, keys)]
    if (
        case == "same tokens, other masks"
        and not at_end
        and (is_causal or max(scoring.window) >= 0)
    ):
        places = [torch.tensor(each, device=DEVICE) for each in (queries, keys)]
    distance = places[1] - places[0][:, None] - diagonal
    left, right = (math.inf if each < 0 else each for each in scoring.window)
    hidden = (distance < -left) | (distance > (0 if is_causal else right))
    if excluded is not None:
        hidden = hidden | own(excluded)
    scores = torch.einsum("qhd,khd->hqk", q, k)
    if scoring.bias_type == "pre_scale_bias":
        scores = scores + own(call["core_attention_bias"])
    scores = scores * 0.4
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    if scoring.bias_type == "post_scale_bias":
        scores = scores + own(call["core_attention_bias"])
    if scoring.bias_type == "alibi":
        scores = (
            scores - call["alibi_slopes"].expand(shape[:2])[row, :, None, None] * distance.abs()
        )
    shown = scores.detach().masked_fill(hidden, -math.inf).flatten(1)
    module.largest["expected"].append(
        torch.nn.functional.pad(shown, (0, 1), value=-math.inf).amax(1)
    )
    weights = scores.exp() * ~hidden
    total = weights.sum(-1, keepdim=True)
    if scoring.softmax_type == "learnable":
        total = total + module.softmax_offset.exp()[:, None, None]
    total = total + (scoring.softmax_type == "off-by-one")
    return torch.einsum("hqk,khd->qhd", weights / total.where(total > 0, 1), v).flatten(1)


def cumulative(lengths):
    return torch.tensor([0, *lengths], device=DEVICE).cumsum(0).int()


def as_mask(places, length):
    rows = [[place not in row for place in range(length)] for row in places]
    return torch.tensor(rows, device=DEVICE)[:, None, None]


def some_of(draw, length):
    """Padded on the right, on the left, or anywhere."""
    count = draw.randint(0, length)
    return draw.choice(
        [range(count), range(length - count, length), sorted(draw.sample(range(length), count))]
    )


def spoilt(x, places):
    """NaN in its padding, which must reach nothing."""
    return x.masked_fill(as_mask(places, x.size(1))[:, 0, 0, :, None, None], math.nan)


def is_in_doubt(scoring, call):
    """Beside a type that asks for no mask, one that hides a whole sequence may be inverted."""
    mask = call.get("attention_mask")
    is_extra = scoring.mask_type in PLAIN_TYPES and isinstance(mask, torch.Tensor)
    return is_extra and mask.all(-1).any()


def flipped(layout, x):
    return x.transpose(0, 1) if layout == "sbhd" else x


def check_batch(draw):
    layout, kind = draw.choice(["bshd", "sbhd"]), draw.choice(["self", "cross"])
    scoring = Scoring.drawn(draw, (*PLAIN_TYPES, *PADDED_TYPES, "arbitrary"))
    batch, queries = draw.randint(1, 3), draw.randint(1, LONGEST)
    keys = queries if draw.random() < 0.5 else draw.randint(1, LONGEST)
    is_same_side = kind == "self" and queries == keys
    call = scoring.terms(draw, (batch, HEADS, queries, keys))
    excluded = call.get("attention_mask")
    real = [[set(range(length)) for _ in range(batch)] for length in (queries, keys)]

    def keep(side, places):
        for row, own in zip(real[side], places):
            row &= set(own)

    ways = ["lengths", "lengths twice"] + ["mask", "pair", "both"] * (excluded is None)
    way = draw.choice(ways + ["none", "none", "full"] * (scoring.mask_type not in PADDED_TYPES))
    if way in ("lengths", "lengths twice", "both"):
        lengths = [[draw.randint(0, n) for _ in range(batch)] for n in (queries, keys)]
        call["cu_seqlens_q"], call["cu_seqlens_kv"] = map(cumulative, lengths)
        if way == "lengths twice" and queries == keys:
            lengths[1] = lengths[0]
            same = call["cu_seqlens_q"]
            call["cu_seqlens_kv"] = draw.choice([same, same.clone(), *[None] * is_same_side])
        for side in (0, 1):
            keep(side, map(range, lengths[side]))
    if way in ("mask", "pair", "both"):
        places = [[some_of(draw, n) for _ in range(batch)] for n in (queries, keys)]
        places[1][0] = places[1][0] or [0]  # a mask that hides all is a placeholder
        call["attention_mask"] = as_mask(places[1], keys)
        keep(1, places[1])
        if way == "pair":
            call["attention_mask"] = as_mask(places[0], queries), call["attention_mask"]
            keep(0, places[0])
        elif is_same_side:
            keep(0, places[1])
    if way == "full" and excluded is None and queries > 1 and keys > 1:
        excluded = torch.rand(batch, 1, queries, keys, device=DEVICE) < 0.3
        excluded[0, 0, 0, -1] = excluded[0, 0, -1, 0] = True  # so it does not look inverted
        excluded[0, 0, 0, 0] = False
        call["attention_mask"] = excluded
    real = [[sorted(row) for row in side] for side in real]

    inputs = [spoilt(x, real[i > 0]) for i, x in enumerate(scoring.inputs(batch, queries, keys))]
    inputs = [x.requires_grad_() for x in inputs]
    module = scoring.module(layout, kind)
    call["checkpoint_core_attention"] = draw.random() < 0.15
    try:
        out = flipped(layout, module(*(flipped(layout, x) for x in inputs), **call))
    except ValueError as error:
        assert "pass ~mask" in str(error) and (way == "full" or is_in_doubt(scoring, call))
        return
    is_unlike = way == "pair" and is_same_side and real[0] != real[1]
    case = "same tokens, other masks" if is_unlike else None
    expected = torch.zeros_like(out, dtype=torch.float32)
    for row, places in enumerate(zip(*real)):
        expected[row, places[0]] = formula(
            scoring, module, call, inputs, row, *places, excluded, case
        )
    leaves = [*inputs, *module.parameters(), call.get("core_attention_bias", torch.empty(0))]
    assert_matches(out, expected, leaves, scoring.tolerance)
    check_largest(scoring, module)


def packed(x, lengths, gaps):
    """Returns the tokens, with NaN in each gap."""
    filler = x.new_full((4, *x.shape[2:]), math.nan)
    pairs = [(row[:length], filler[:gap]) for row, length, gap in zip(x, lengths, gaps)]
    return torch.cat([piece for pair in pairs for piece in pair])


def some_packing(draw, side, lengths):
    """The gaps after the sequences, and the keywords that describe them."""
    has_gaps = draw.random() < 0.4
    gaps = [draw.randint(0, 2) * has_gaps for _ in lengths]
    call = {f"cu_seqlens_{side}": cumulative(lengths)}
    if has_gaps:
        call[f"cu_seqlens_{side}_padded"] = cumulative([a + b for a, b in zip(lengths, gaps)])
    gaps[-1] += draw.choice([0, 0, 2])
    if draw.random() < 0.2:
        call = {name: bounds.cpu().long() for name, bounds in call.items()}
    if draw.random() < 0.7:
        call[f"max_seqlen_{side}"] = max(lengths)
    return gaps, call


def check_packed(draw):
    scoring = Scoring.drawn(draw, (*PLAIN_TYPES, *PADDED_TYPES, "arbitrary"))
    batch = draw.randint(1, 4)
    choices = draw.choice([range(LONGEST), range(LONGEST), [3], [0, 1]])
    lengths = [[draw.choice(choices) for _ in range(batch)] for _ in "qk"]
    for side in lengths:
        side[0] = side[0] if any(side) else 1
    sharing = draw.choice(["none", "values", "tensors"])
    lengths[1] = lengths[1] if sharing == "none" else lengths[0]
    (query_gaps, call), (key_gaps, for_keys) = map(some_packing, [draw] * 2, ("q", "kv"), lengths)
    if sharing == "tensors":
        key_gaps, for_keys = query_gaps, {k.replace("_q", "_kv"): v for k, v in call.items()}
    longest = [max(side) for side in lengths]
    call |= for_keys | scoring.terms(draw, (batch, HEADS, *longest))
    call["checkpoint_core_attention"] = draw.random() < 0.15
    inputs = [x.requires_grad_() for x in scoring.inputs(batch, *longest)]
    module = scoring.module("thd", draw.choice(["self", "cross"]))
    sides = (lengths[0], query_gaps), (lengths[1], key_gaps), (lengths[1], key_gaps)
    out = module(*(packed(x, *side) for x, side in zip(inputs, sides)), **call)
    pieces = []
    for row, (queries, keys, gap) in enumerate(zip(*lengths, query_gaps)):
        places = list(range(queries)), list(range(keys))
        own = formula(scoring, module, call, inputs, row, *places, call.get("attention_mask"))
        pieces += own, own.new_zeros(gap, own.size(1))
    leaves = [*inputs, *module.parameters(), call.get("core_attention_bias", torch.empty(0))]
    assert_matches(out, torch.cat(pieces), leaves, scoring.tolerance)
    check_largest(scoring, module)


@torch.no_grad()
def check_decoding(draw):
    layout = draw.choice(["bshd", "sbhd", "thd"])
    is_ragged = layout == "thd" or draw.random() < 0.5
    scoring = Scoring.drawn(draw, (*PLAIN_TYPES, *PADDED_TYPES, "arbitrary"))
    module, batch, width = scoring.module(layout), draw.randint(1, 3), 4 * 4
    cache = te.InferenceParams(batch + 1, width)
    _, *history = scoring.inputs(batch, 0, width)
    ends, real = [0] * batch, [[] for _ in range(batch)]
    for _ in range(4):
        new = draw.randint(1, 4)
        counts = [draw.randint(row == 0, new) if is_ragged else new for row in range(batch)]
        order = draw.sample(range(batch), batch) if is_ragged else range(batch)
        counts = [counts[row] for row in order]
        new = max(counts) if layout == "thd" else new
        starts = [ends[row] for row in order]
        total = max(start + count for start, count in zip(starts, counts))
        if is_ragged:
            cache.pre_step(dict(zip(order, counts)))
        else:
            cache.sequence_len_offset = starts[0]
        fresh = scoring.inputs(batch, new, new)
        call = scoring.terms(draw, (batch, HEADS, new, total))
        excluded, kept = call.get("attention_mask"), [list(range(count)) for count in counts]
        way = draw.choice(["none", "lengths", *["new keys", "all keys"] * (excluded is None)])
        if layout == "thd":
            gaps, bounds = some_packing(draw, "q", counts)
            if way != "none" or any(gaps[:-1]):
                call |= bounds | {k.replace("_q", "_kv"): v for k, v in bounds.items()}
        elif way == "lengths":
            kept = [own[: draw.randint(0, len(own))] for own in kept]
            call["cu_seqlens_q"] = cumulative(map(len, kept))
        elif way != "none" and (way == "all keys" or new != total or not any(starts)):
            kept = [[own[place] for place in some_of(draw, len(own))] for own in kept]
            some = next(index for index, count in enumerate(counts) if count)
            kept[some] = kept[some] or [0]
            call["attention_mask"] = as_mask(kept, new)
        for index, row in enumerate(order):
            for whole, x in zip(history, fresh[1:]):
                whole[row, ends[row] : ends[row] + counts[index]] = x[index, : counts[index]]
            real[row] += [ends[row] + place for place in kept[index]]
            ends[row] += counts[index]
        if way == "all keys" and layout != "thd":
            call["attention_mask"] = as_mask([real[row] for row in order], total)

        if is_in_doubt(scoring, call):
            call["attn_mask_type"] = PADDED_TYPES[PLAIN_TYPES.index(scoring.mask_type)]
        if layout == "thd":
            out = module(*(packed(x, counts, gaps) for x in fresh), inference_params=cache, **call)
            out = out.split([a + b for a, b in zip(counts, gaps)])
        else:
            given = (flipped(layout, spoilt(x, kept)) for x in fresh)
            out = flipped(layout, module(*given, inference_params=cache, **call))
        inputs = [fresh[0], *(whole[list(order), :total] for whole in history)]
        for index, row in enumerate(order):
            expected = torch.zeros_like(out[index], dtype=torch.float32)
            expected[kept[index]] = formula(
                scoring, module, call, inputs, index, kept[index], real[row], excluded, "cached"
            )
            torch.testing.assert_close(
                out[index].float(), expected, rtol=0, atol=2 * scoring.tolerance
            )
        check_largest(scoring, module)


@contextlib.contextmanager
def blocks_of(rows):
    """Has every call that builds a mask or scores go in blocks, and short sequences together."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packed_backend_selection, "_SHORT", 3 * rows)
        patch.setattr(packed_backend_selection, "_MANY", 2)
        patch.setattr(blockwise, "_may_be_kept", lambda *_: False)
        patch.setattr(blockwise, "_LEAST_ROWS", rows)
        patch.setattr(blockwise, "_MOST_ROWS", rows)
        yield


@pytest.mark.parametrize("first", range(0, CASES, PER_TEST))
@pytest.mark.parametrize("check", [check_batch, check_packed, check_decoding])
def test_every_combination_equals_the_formula(check, first):
    for seed in range(first, first + PER_TEST):
        torch.manual_seed(seed)
        with blocks_of(1 + seed % 3) if seed % 2 else contextlib.nullcontext():
            try:
                check(random.Random(seed))
            except Exception as error:
                raise AssertionError(f"with the seed {seed}") from error
