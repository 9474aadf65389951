"""Random combinations of attention's options, on shards and in one process."""

import itertools
import random
from typing import NamedTuple

import torch

from tests.distributed.context import error
from tests.modules.test_attention_properties import (
    HEADS,
    PADDED_TYPES,
    PLAIN_TYPES,
    Scoring,
    cumulative,
)
from tests.support import DEVICE


class Case(NamedTuple):
    scoring: Scoring
    layout: str
    kind: str
    inputs: list  # whole, with the tokens first
    tokens: list  # this rank's queries and keys
    call: dict  # for one process
    own_call: dict  # what a rank is given instead
    padding: list  # the places of the queries and of the keys that are in no sequence


def _scoring(draw, mask_types):
    """Over half of them keep to what lets ranks pass keys."""
    if draw.random() < 0.4:
        return Scoring.drawn(draw, mask_types)
    scoring = Scoring.drawn(draw, [each for each in mask_types if each != "arbitrary"])
    window = scoring.window if draw.random() < 0.3 else (-1, -1)
    dtype = torch.float16 if DEVICE == "cuda" else torch.float32
    return scoring._replace(window=window, softcap=0, bias_type="no_bias", dtype=dtype)


def dense(draw, setup, ranks):
    """``ranks`` is the same in every process, so that all draw alike."""
    is_padded = draw.random() < 0.25
    scoring = _scoring(draw, PADDED_TYPES if is_padded else (*PLAIN_TYPES, "arbitrary"))
    kind = draw.choice(["self", "self", "self", "cross"])
    queries = keys = 2 * ranks * draw.choice([1, 2, 5])
    if kind == "cross":
        keys = 2 * ranks * draw.choice([1, 3, 5])
    batch = draw.choice([1, 3])
    call = scoring.terms(draw, (batch, HEADS, queries, keys))
    own = {}
    for name in ("core_attention_bias", "attention_mask"):
        if name in call and call[name].size(2) > 1 and draw.random() < 0.6:
            own[name] = lambda x: setup.shard(x, 2)
    if is_padded and draw.random() < 0.5:
        for side, length in (("q", queries), ("kv", keys))[: 1 + (kind == "cross")]:
            call[f"cu_seqlens_{side}"] = cumulative([draw.randint(0, length) for _ in range(batch)])
    elif is_padded:
        masks = [torch.rand(batch, 1, 1, n, device=DEVICE) < 0.3 for n in (queries, keys)]
        call["attention_mask"] = tuple(masks) if kind == "cross" else masks[0]
        if draw.random() < 0.6:
            pair = lambda both: tuple(setup.shard(x, 3) for x in both)  # noqa: E731
            own["attention_mask"] = pair if kind == "cross" else lambda x: setup.shard(x, 3)
    inputs = [x.transpose(0, 1) for x in scoring.inputs(batch, queries, keys)]
    tokens = [setup.tokens(0, n) for n in (queries, keys)]
    return Case(scoring, draw.choice(["sbhd", "bshd"]), kind, inputs, tokens, call, own, [[], []])


def packed(draw, setup, ranks):
    scoring = _scoring(draw, (*PADDED_TYPES, "causal", "arbitrary"))
    kind = draw.choice(["self", "self", "self", "cross"])
    count, has_gaps = draw.randint(1, 4), draw.random() < 0.6
    sides = [_packing(draw, ranks, count, has_gaps) for _ in range(1 + (kind == "cross"))]
    call, tokens, padding = {}, [], []
    for side, (lengths, edges, total) in zip(("q", "kv"), (sides[0], sides[-1])):
        call[f"cu_seqlens_{side}"] = cumulative(lengths)
        call[f"max_seqlen_{side}"] = max(1, *lengths)
        if has_gaps:
            call[f"cu_seqlens_{side}_padded"] = torch.tensor(edges, device=DEVICE).int()
        tokens.append(setup.tokens(*edges, total))
        real = {start + i for start, n in zip(edges, lengths) for i in range(n)}
        padding.append(sorted(set(range(total)) - real))
    if kind == "self" and draw.random() < 0.7:
        call |= {name.replace("_q", "_kv"): each for name, each in call.items() if "_q" in name}
    call |= scoring.terms(draw, (count, HEADS, call["max_seqlen_q"], call["max_seqlen_kv"]))
    inputs = [x[0] for x in scoring.inputs(1, sides[0][2], sides[-1][2])]
    return Case(scoring, "thd", kind, inputs, tokens, call, {}, padding)


def _packing(draw, ranks, count, has_gaps):
    """The lengths, the edges, and the tokens with any padding at the end."""
    slots = [2 * ranks * draw.choice([0, 1, 1, 2, 4]) for _ in range(count - 1)]
    slots.append(2 * ranks * draw.choice([2, 3]))
    lengths = [draw.choice([n, draw.randint(0, n)]) if has_gaps else n for n in slots]
    edges = [0, *itertools.accumulate(slots)]
    return lengths, edges, edges[-1] + 2 * ranks * draw.choice([0, 0, 1])


def _run(module, case, inputs, call, grad):
    """The result and the inputs' gradients with the tokens first, and then the other gradients."""
    dim = case.layout.find("s") if case.layout != "thd" else 0
    inputs = [x.movedim(0, dim).contiguous().requires_grad_() for x in inputs]
    out = module(*inputs, **call).movedim(dim, 0)
    bias = case.call.get("core_attention_bias")
    others = [*module.parameters(), *([bias] if bias is not None and bias.requires_grad else [])]
    grads = torch.autograd.grad(out, inputs + others, grad)
    return [out, *(x.movedim(dim, 0) for x in grads[:3])], grads[3:]


def worst_error(case, setup):
    """Against one process. Padding holds NaN, which must reach nothing."""
    module = case.scoring.module(case.layout, case.kind)
    rows, columns = case.tokens
    for x, padding in zip(case.inputs, (*case.padding, case.padding[1])):
        x[padding] = torch.nan
    q, _, v = case.inputs
    grad = torch.randn(*q.shape[:-2], HEADS * v.size(-1), device=DEVICE, dtype=q.dtype)
    whole, others = _run(module, case, case.inputs, case.call, grad)
    module.set_context_parallel_group(setup.cp_group, None, None, setup.cp_comm_type)
    call = case.call | {name: cut(case.call[name]) for name, cut in case.own_call.items()}
    shards = [x[own] for x, own in zip(case.inputs, (rows, columns, columns))]
    found, parts = _run(module, case, shards, call, grad[rows])
    expected = [x[own] for x, own in zip(whole, (rows, rows, columns, columns))]
    largest = [each.clamp(min=-1e4) for each in module.largest["found"]]  # it may be infinite
    found += [*map(setup.summed, parts), *largest[1:]]
    return max(map(error, found, [*expected, *others, *largest[:1]]))


def draw_case(seed, setup, ranks):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    return draw.choice([dense, packed])(draw, setup, ranks)
