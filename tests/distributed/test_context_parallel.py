"""Context parallelism on four ranks: in pairs, in threes, all together, and on two levels."""

import collections
import contextlib
import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.utils.checkpoint

import transformer_engine.pytorch as te
from tests import ranks
from tests.distributed import context_cases
from tests.distributed.context import error, groups, setup
from tests.support import (
    DEVICE,
    KIB,
    MIB,
    Hooked,
    assert_same,
    gpt_layer,
    gradients,
    randn,
    recomputed,
    stack,
    train,
)
from transformer_engine.pytorch.attention import extra_masks
from transformer_engine.pytorch.attention.parallel import kernels, ring, ulysses
from transformer_engine.pytorch.distributed import collectives
from transformer_engine.pytorch.offload.plan.records import Bandwidth
from transformer_engine.pytorch.offload.profiling import profile

CASES = int(os.environ.get("TE_CONTEXT_CASES", 30))
# A GPU passes keys only in 16 bits.
DTYPE, TOLERANCE = (torch.float16, 5e-3) if DEVICE == "cuda" else (torch.float32, 1e-5)
METHODS = {"p2p": "keys", "all_gather": "keys", "a2a": "heads"}


@contextlib.contextmanager
def methods_used():
    used = collections.Counter()

    def counting(name, attend):
        return lambda *args, **options: used.update([name]) or attend(*args, **options)

    with (
        mock.patch.object(ring, "attend", counting("keys", ring.attend)),
        mock.patch.object(ulysses, "attend", counting("heads", ulysses.attend)),
    ):
        yield used


def random_calls_equal_one_process(name, comm_type, first_seed):
    """The two pairs share their seeds out. A rank goes on after a wrong value, lest others hang."""
    own, wrong = setup(name, comm_type), []
    seeds = range(first_seed, first_seed + CASES)
    with methods_used() as used:
        for seed in seeds[dist.get_rank() // 2 :: 2] if name == "pair" else seeds:
            case = context_cases.draw_case(seed, own, 3 if name == "three" else own.size)
            found = context_cases.worst_error(case, own)
            if found > (1e-2 if case.scoring.dtype == torch.float16 else 1e-5):
                wrong.append((seed, found, case.scoring, case.layout, case.kind))
    assert not wrong
    if own.size > 1:
        assert used["heads"] and bool(used["keys"]) == (comm_type != "a2a")


def attention(own, heads=4, groups=2, **options):
    options = (own.options if own else {}) | options
    return te.DotProductAttention(heads, 8, groups, **options)


def inputs(tokens, heads=4, groups=2, batch=2):
    return [randn(tokens, batch, n, 8, dtype=DTYPE, grad=True) for n in (heads, groups, groups)]


def results(module, tensors, grad, **call):
    tensors = [x.detach().requires_grad_() for x in tensors]
    out = module(*tensors, **call)
    return [out, *torch.autograd.grad(out, tensors, grad)]


def error_of(own, heads=4, groups=2, tokens=24, call=None, own_call=None, **options):
    whole, grad = inputs(tokens, heads, groups), randn(tokens, 2, heads * 8, dtype=DTYPE)
    expected = results(attention(None, heads, groups, **options), whole, grad, **call or {})
    module = attention(own, heads, groups, **options)
    found = results(module, map(own.shard, whole), own.shard(grad), **own_call or call or {})
    return max(map(error, found, map(own.shard, expected)))


def each_name_has_its_method():
    for comm_type, method in METHODS.items():
        with methods_used() as used:
            assert error_of(setup("four", comm_type)) < TOLERANCE
        assert used == {method: 1}
    with methods_used() as used:
        assert error_of(setup("both"), heads=8, groups=4) < TOLERANCE
    assert used == {"heads": 1, "keys": 2}


def any_number_of_heads_can_be_traded():
    shapes = (1, 1), (3, 3), (6, 2), (10, 5), (12, 3), (16, 1), (16, 16)
    assert max(error_of(setup("four", "a2a"), *shape) for shape in shapes) < TOLERANCE


def windows_send_only_what_they_cover():
    own, sent, swap = setup("four"), [], ring.Swap

    def watched(group, tensor, *rest):
        sent.append(0 if tensor is None else len(tensor))
        return swap(group, tensor, *rest)

    windows = (0, 0), (1, 0), (7, 0), (19, 0), (3, 9), (-1, 2), (5, -1)
    errors = [error_of(own, tokens=48, attn_mask_type="no_mask", window_size=w) for w in windows]
    with mock.patch.object(ring, "Swap", watched):
        errors.append(error_of(own, tokens=48, window_size=(2, 0)))
    assert max(errors) < TOLERANCE
    assert max(sent, default=0) == (2 if DEVICE == "cuda" else 0)  # the CPU trades heads


def a_mask_beside_the_causal_type():
    """Megatron gives each rank its rows of one. Here only one rank's rows hide more."""
    own = setup("four")
    future = torch.ones(1, 1, 24, 24, dtype=torch.bool, device=DEVICE).triu(1)
    more = future.clone()
    more[..., 10, 2] = True
    for mask, cut, method in (
        (future, own.shard(future, 2), "keys"),
        (future, future[..., :6, :6], "keys"),
        (future, future, "keys"),
        (future.new_ones(1, 1, 24, 24).long(), future.new_ones(1, 1, 6, 24).long(), "keys"),
        (more, own.shard(more, 2), "heads"),
    ):
        with methods_used() as used:
            found = error_of(own, call={"attention_mask": mask}, own_call={"attention_mask": cut})
        assert found < TOLERANCE and list(used) == [method]
    layers, rows = [attention(own) for _ in range(3)], own.shard(future, 2)
    with mock.patch.object(extra_masks, "hides_more", wraps=extra_masks.hides_more) as read:
        for each in layers:
            each(*inputs(6), rows)
    assert read.call_count == (1 if DEVICE == "cuda" else 3)  # a GPU's is surveyed once for all


def a_padding_mask_may_be_a_column_and_hide_everything():
    hidden = torch.ones(2, 1, 2, 1, dtype=torch.bool, device=DEVICE)
    assert not attention(setup("pair"), attn_mask_type="padding")(*inputs(2), hidden).any()


def a_mask_that_only_one_rank_can_fault_is_refused_by_all():
    """It is True where a query may look, and only the first rank's rows reach the padding."""
    own = setup("four")
    shown = torch.ones(1, 1, 24, 24, dtype=torch.bool, device=DEVICE).tril()
    shown[..., -1] = False
    with pytest.raises(ValueError, match="pass ~mask"):
        attention(own)(*inputs(6), own.shard(shown, 2))


def one_rank_may_keep_its_mask_while_the_others_change():
    """Two microbatches go through one layer, and then through another, as in a pipeline."""
    own, whole = setup("pair"), inputs(8)
    future = torch.ones(1, 1, 8, 8, dtype=torch.bool, device=DEVICE).triu(1)
    for plain, dim, mask_type in (
        (torch.zeros_like(future[:, :, :2]).view(2, 1, 1, 8), 3, "padding_causal"),
        (future, 2, "causal"),
    ):
        masks = [plain.clone(), plain]
        masks[0][..., 3 if dim == 2 else 0, 2] = True  # in the second rank's shard
        shards = [own.shard(each, dim) for each in masks]
        shards = shards if own.everyone.rank() else shards[:1] * 2
        for module in [attention(own, attn_mask_type=mask_type) for _ in range(2)]:
            for mask, shard in zip(masks, shards):
                found = module(*map(own.shard, whole), shard)
                expected = attention(None, attn_mask_type=mask_type)(*whole, mask)
                assert error(found, own.shard(expected)) < TOLERANCE


def one_rank_may_have_copies_where_the_others_have_one_tensor():
    """As in a checkpoint's second run, if only that rank offloads."""
    own = setup("four")
    future = torch.ones(1, 1, 8, 8, dtype=torch.bool, device=DEVICE).triu(1)
    padding = own.shard(future[:, :, 5:6].expand(2, -1, -1, -1), 3)
    bounds, tensors = torch.tensor([0, 8, 16], device=DEVICE).int(), inputs(2)
    packed = [x.flatten(0, 1) for x in tensors]
    rows = own.shard(future, 2)
    outcomes = []
    for again in (lambda x: x, torch.clone if dist.get_rank() == 0 else lambda x: x):
        first, second = attention(own), attention(own)
        names = "cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_q_padded"
        calls = (
            (tensors, lambda get: {"attention_mask": get(rows)}),
            (tensors, lambda get: {"attention_mask": get(padding)}),
            (tensors, lambda get: {"attention_mask": (get(padding), get(padding))}),
            (packed, lambda get, names=names: {n: get(bounds) for n in names}),
        )
        for given, call in calls:
            layout = "thd" if given is packed else "sbhd"
            first(*given, qkv_format=layout, **call(lambda x: x))
            outcomes.append(second(*given, qkv_format=layout, **call(again)))
    assert_same(outcomes[4:], outcomes[:4])


def dropout_has_the_gradients_of_its_own_mask():
    """With the identity for values, the result is the weights, and shows which were dropped."""
    for own in (setup("four"), setup("pair", "a2a"), setup("both")):
        whole = inputs(8, batch=8)
        whole[2] = torch.eye(8, device=DEVICE, dtype=DTYPE)[:, None, None].repeat(1, 8, 2, 1)
        grad = randn(8, 8, 32, dtype=DTYPE)
        module = attention(own, attention_dropout=0.25)
        found = results(module, map(own.shard, whole), own.shard(grad))
        kept = torch.zeros_like(grad).index_copy(0, own.tokens(0, 8), found[0].detach())
        kept = own.summed(kept).view(8, 8, 4, 8) != 0

        def formula(q, k, v, kept=kept):
            k, v = (x.float().repeat_interleave(2, 2) for x in (k, v))
            scores = torch.einsum("qbhd,kbhd->bhqk", q.float(), k) / 8**0.5
            future = torch.ones(8, 8, dtype=torch.bool, device=DEVICE).triu(1)
            weights = scores.masked_fill(future, -torch.inf).softmax(-1)
            weights = weights * kept.permute(1, 2, 0, 3) / 0.75
            return torch.einsum("bhqk,kbhd->qbhd", weights, v).flatten(2).to(DTYPE)

        expected = results(formula, whole, grad)
        assert max(map(error, found, map(own.shard, expected))) < TOLERANCE
        assert kept.sum().item() / (36 * 8 * 4) == pytest.approx(0.75, abs=0.08)


def ranks_with_one_seed_drop_other_places():
    """All inputs are alike, so only dropout sets one rank's results, or its heads', apart."""

    def of_each_rank(x):
        rows = x.new_zeros(4, x.numel())
        rows[dist.get_rank()] = x.flatten()
        return setup("four").summed(rows)

    def tracker_with_one_seed():
        tracker = te.CudaRNGStatesTracker()
        tracker.add("model-parallel-rng", 5)
        return lambda: tracker

    q = torch.zeros(2, 8, 4, 8, device=DEVICE, dtype=DTYPE)
    options = {"attention_dropout": 0.5, "attn_mask_type": "no_mask"}
    for own in (setup("four"), setup("four", "a2a"), setup("both")):
        for tracker in (None, tracker_with_one_seed()):
            torch.manual_seed(0)
            module = attention(own, 4, 4, **options, get_rng_state_tracker=tracker)
            first, second = (module(q, q, q + 1) for _ in range(2))
            by_head = of_each_rank(first.view(16, 4, 8)).view(64, 4, 8).transpose(0, 1)
            assert len(of_each_rank(first).unique(dim=0)) == len(by_head.unique(dim=0)) == 4
            assert not torch.equal(first, second)
        model = layer(hidden_dropout=0.5, **own.options)
        out = model(q.flatten(2) + torch.arange(32, device=DEVICE))
        assert len(of_each_rank(out).unique(dim=0)) == 4
        assert len(of_each_rank(torch.rand(8, device=DEVICE)).unique(dim=0)) == 1  # still in step


def saved_bytes(module, tensors):
    storages = {}

    def pack(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        out = module(*tensors)
    out.sum().backward()
    return sum(storages.values())


def a_rank_saves_only_its_share():
    whole = inputs(128, 8, 4)
    alone = saved_bytes(attention(None, 8, 4), whole)
    for own in (setup("four"), setup("four", "a2a"), setup("both")):
        found = saved_bytes(attention(own, 8, 4), [own.shard(x) for x in whole])
        assert alone / 4 <= found <= alone / 4 + KIB / 4  # and the kernels' random states


@contextlib.contextmanager
def timeline():
    """Lists "(" when a transfer starts, ")" when one is waited for, and "x" for a kernel."""
    events = []

    def noting(owner, name, mark):
        function = getattr(owner, name)
        return mock.patch.object(
            owner, name, lambda *args, **options: events.append(mark) or function(*args, **options)
        )

    kernel = kernels._OnGpu if DEVICE == "cuda" else kernels._OnCpu
    with (
        noting(dist, "batch_isend_irecv", "("),
        noting(collectives.Swap, "wait", ")"),
        noting(dist, "all_to_all_single", "("),
        noting(collectives.Pending, "wait", ")"),
        noting(kernel, "forward", "x"),
        noting(kernel, "backward", "x"),
    ):
        yield events


def transfers_are_under_way_during_kernels():
    own = setup("four")
    with timeline() as events:
        out = attention(own)(*inputs(8))
        forward = "".join(events)
        out.sum().backward()
    assert forward == "(xxx)(xx)(xx)xx"
    assert "".join(events) == forward + "(x)(xx()(xx)()xx)(xx)"

    attend = ulysses.attend

    def watched(*args, attend_whole, **options):
        def whole(*args, **options):
            events.append("x")
            out = attend_whole(*args, **options)
            out.register_hook(lambda _: events.append("x"))
            return out

        return attend(*args, attend_whole=whole, **options)

    with timeline() as events, mock.patch.object(ulysses, "attend", watched):
        attention(setup("pair", "a2a"), 4, 4)(*inputs(8, 4, 4)).sum().backward()
    assert "".join(events) == "(((((()))x()))x())" + "(()x((()x((())))))"


def layer(**options):
    torch.manual_seed(0)
    return gpt_layer(32, num_gqa_groups=2, params_dtype=DTYPE, **options)


def layer_error(own, model, whole, run, tokens, dim=0):
    """``run(model, *tensors)`` on whole tensors, and then on shards with the group set."""
    grad = torch.randn_like(whole[0])
    outcomes = []
    for cut in (lambda x: x, lambda x: x.index_select(dim, tokens)):
        tensors = [cut(x).detach().requires_grad_() for x in whole]
        out = run(model, *tensors)
        grads = torch.autograd.grad(out, [*tensors, *model.parameters()], cut(grad))
        outcomes.append(([out, *grads[: len(whole)]], grads[len(whole) :]))
        model.set_context_parallel_group(own.cp_group, None, None, own.cp_comm_type)
    (by_token, weights), (found, parts) = outcomes
    expected = [*(x.index_select(dim, tokens) for x in by_token), *weights]
    return max(map(error, [*found, *map(own.summed, parts)], expected))


def layers_with_rope_equal_one_process():
    angles = te.RotaryPositionEmbedding(8)(40).to(DEVICE)
    bounds, edges = (torch.tensor(x, device=DEVICE).int() for x in ([0, 13, 21], [0, 16, 24]))
    packing = {"cu_seqlens_q": bounds, "cu_seqlens_q_padded": edges}
    errors = []
    for own in (setup("four"), setup("pair", "a2a"), setup("both")):
        for layout, shape in (("sbhd", (24, 2)), ("bshd", (2, 24)), ("thd", (24,))):
            call = {"rotary_pos_emb": angles} | (packing if layout == "thd" else {})
            tokens = own.tokens(0, 16, 24) if layout == "thd" else own.tokens(0, 24)
            model = layer(attn_input_format=layout, qk_norm_type="RMSNorm")
            run = lambda model, x, call=call: model(x, **call)  # noqa: E731
            whole = [randn(*shape, 32, dtype=DTYPE)]
            errors.append(layer_error(own, model, whole, run, tokens, shape.index(24)))
        whole = [randn(24, 2, 32, dtype=DTYPE) for _ in range(2)]
        run = lambda model, x, memory: model(x, encoder_output=memory)  # noqa: E731
        errors.append(layer_error(own, layer(layer_type="decoder"), whole, run, own.tokens(0, 24)))
    assert max(errors) < TOLERANCE


class Wrapped(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **options):
        return self.inner(*args, **options)


def attention_may_be_wrapped():
    own, model = setup("pair"), layer(drop_path_rate=1e-9)
    model.self_attention.core_attention = Wrapped(model.self_attention.core_attention)
    model.self_attention = Wrapped(model.self_attention)
    angles = te.RotaryPositionEmbedding(8)(8).to(DEVICE)
    run = lambda model, x: model(x, rotary_pos_emb=angles)  # noqa: E731
    whole = [randn(8, 2, 32, dtype=DTYPE)]
    assert layer_error(own, model, whole, run, own.tokens(0, 8)) < TOLERANCE


def with_tensor_and_sequence_parallelism():
    pair, whole = groups()["pair"], layer(fuse_qkv_params=True)
    x, grad = randn(24, 2, 32, dtype=DTYPE, grad=True), randn(24, 2, 32, dtype=DTYPE)
    angles = te.RotaryPositionEmbedding(8)(24).to(DEVICE)
    expected = whole(x, rotary_pos_emb=angles)
    expected.backward(grad)
    errors = []
    for own in (setup("across"), setup("across", "a2a")):
        parallel = {"tp_group": pair, "set_parallel_mode": True, "sequence_parallel": True}
        split = layer(fuse_qkv_params=True, **parallel, **own.options)

        def part(full, like):
            dims = [dim for dim in range(full.dim()) if full.size(dim) != like.size(dim)]
            return full.chunk(2, dims[0])[pair.rank()] if dims else full

        for mine, full in zip(split.parameters(), whole.parameters()):
            mine.data.copy_(part(full, mine))
        shard = lambda x, own=own: own.shard(x).chunk(2)[pair.rank()]  # noqa: E731
        mine = shard(x).detach().requires_grad_()
        out = split(mine, rotary_pos_emb=angles)
        out.backward(shard(grad))
        errors += [error(out, shard(expected)), error(mine.grad, shard(x.grad))]
        for mine, full in zip(split.parameters(), whole.parameters()):
            over = setup("four") if mine.shape == full.shape else own
            errors.append(error(over.summed(mine.grad), part(full.grad, mine)))
    assert max(errors) < TOLERANCE


def the_group_may_change_before_backward():
    """As in Megatron, which binds a group for one microbatch's forward."""
    module, whole, pending = attention(None), inputs(16), []
    expected = results(module, whole, torch.ones(16, 2, 32, device=DEVICE, dtype=DTYPE))
    for own in (setup("four"), setup("pair", "a2a")):
        module.cp_group, module.cp_comm_type = own.cp_group, own.cp_comm_type
        shards = [own.shard(x) for x in whole]
        pending.append((own, shards, module(*shards, checkpoint_core_attention=True)))
        module.set_context_parallel_group(None, None, None, module.cp_comm_type)
    assert_same(module(*whole), expected[0])
    for own, shards, out in pending:
        found = [out, *torch.autograd.grad(out.sum(), shards)]
        assert max(map(error, found, map(own.shard, expected))) < TOLERANCE


def checkpoints_change_no_bit():
    """The ranks have one seed. Between the two runs, another microbatch has another group."""
    torchs = torch.utils.checkpoint.checkpoint
    ways = (
        lambda run, x: run(x),
        lambda run, x: run(x, checkpoint_core_attention=True),
        *(
            functools.partial(checkpoint, use_reentrant=is_reentrant)
            for checkpoint in (te.checkpoint, torchs)
            for is_reentrant in (True, False)
        ),
        lambda run, x: torchs(lambda x: te.checkpoint(run, x), x, use_reentrant=True),
    )
    angles, outcomes = te.RotaryPositionEmbedding(8)(16).to(DEVICE), []
    dropout = {"attention_dropout": 0.1, "hidden_dropout": 0.1, "drop_path_rate": 0.1}
    for way in ways:
        model, pending = layer(**dropout), []
        torch.manual_seed(0)
        for own in (setup("four"), None, setup("pair", "a2a"), setup("both")):
            model.set_context_parallel_group(**own.options if own else {"cp_group": None})
            x = (randn(4, 2, 32, dtype=DTYPE) + dist.get_rank()).requires_grad_()
            pending.append((x, way(functools.partial(model, rotary_pos_emb=angles), x)))
        model.set_context_parallel_group(groups()["across"])
        for _, out in pending:
            out.square().sum().backward()
        assert model.self_attention.core_attention.cp_group is groups()["across"]
        outcomes.append([[x.grad for x, _ in pending], gradients(model)])
    assert_same(outcomes[1:], outcomes[:1] * (len(ways) - 1))


def ranks_with_unlike_offloading_get_the_same_bits(name, comm_type):
    """Each rank has another way. One replays all that it can, and one runs in tiles."""
    own = setup(name, comm_type)
    ways = (
        {"num_layers": 1},
        {"activation_budget": 0},
        {"memory_budget": MIB},
        {"max_slowdown": 9.0},
    )
    way = ways[dist.get_rank()]
    make = functools.partial(gpt_layer, 128, params_dtype=DTYPE, num_gqa_groups=2, **own.options)
    torch.manual_seed(dist.get_rank())
    x, outcomes = randn(64, 32 // DTYPE.itemsize, 128, dtype=DTYPE, grad=True), []
    with mock.patch.object(profile, "_link", lambda *_: Bandwidth(1e5, 1e5)):
        for options, steps in (({}, 1), (way, 3)):
            torch.manual_seed(0)
            outcomes.append(train(Hooked(stack(make, 2), **options), x, steps))
    off, on = outcomes
    assert_same(on.results[:3], off.results[:1] * 3)  # no step changes the weights
    assert on.held_bytes < off.held_bytes - MIB / 2
    report = on.runner.report()
    assert "activation_budget" not in way or recomputed(report)
    assert "memory_budget" not in way or report["memory"]["tiles_layers"]


def a_sample_skips_a_branch_on_all_ranks_or_none():
    own = setup("both")
    model = layer(drop_path_rate=0.5, **own.options)
    torch.manual_seed(dist.get_rank())
    x = randn(2, 64, 32, dtype=DTYPE)
    skipped = (model(x) == x).all(2).all(0)
    assert set(own.summed(skipped).tolist()) == {0, 4}


def what_cannot_work_is_refused():
    own = setup("pair")
    module, shards = attention(own), inputs(4)
    packed = [x[:, 0] for x in shards]

    def thd(*bounds):
        both = torch.tensor(bounds)
        return module(*packed, qkv_format="thd", cu_seqlens_q=both, cu_seqlens_kv=both)

    def masked(*shape, **call):
        mask = torch.zeros(shape, dtype=torch.bool, device=DEVICE)
        mask[..., 1, 0] = True
        return module(*shards, mask, **call)

    bias = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": randn(4, 4)}
    short = te.RotaryPositionEmbedding(8)(4).to(DEVICE)
    x = randn(4, 2, 32, dtype=DTYPE)
    for call, kind, message in (
        (lambda: attention(own, cp_comm_type="ring"), ValueError, "cp_comm_type must be one of"),
        (lambda: attention(setup("both"), cp_comm_type="p2p"), ValueError, "a list of two"),
        (lambda: attention(None, cp_group=[0, 1]), TypeError, "must be a process group"),
        (lambda: module(*inputs(3)), ValueError, "multiple of 2 \\* cp_size \\(4\\)"),
        (lambda: thd(0, 2, 8), ValueError, "pad_thd_sequences_for_cp"),
        (lambda: thd(0, 4), ValueError, "whole batch of 8 tokens"),
        (lambda: thd(0, 12), ValueError, "whole batch of 8 tokens"),
        (lambda: masked(1, 1, 4, 4), ValueError, "other ranks' keys"),
        (lambda: masked(1, 1, 4, 4, attn_mask_type="arbitrary"), ValueError, "other ranks' keys"),
        (lambda: module(*shards, **bias), ValueError, "\\[2, 4, 4, 8\\]"),
        (lambda: layer(**own.options)(x, rotary_pos_emb=short), ValueError, "ranks together"),
        (
            lambda: module(*shards, inference_params=te.InferenceParams(2, 8)),
            NotImplementedError,
            "set_context_parallel_group\\(None",
        ),
    ):
        with pytest.raises(kind, match=message):
            call()
    for each in (module, attention(setup("pair", "a2a"))):
        with pytest.raises(RuntimeError, match="second derivative"):
            torch.autograd.grad(each(*shards).sum(), shards, create_graph=True)


def random_calls(*arguments):
    return functools.partial(random_calls_equal_one_process, *arguments)


def unlike_offloading(*arguments):
    return functools.partial(ranks_with_unlike_offloading_get_the_same_bits, *arguments)


SCENARIOS = {
    "random calls on two ranks": random_calls("pair", "p2p", 0),
    "random calls on three ranks": random_calls("three", "all_gather", 10_000),
    "random calls on four ranks": random_calls("four", "p2p", 20_000),
    "random calls that trade heads": random_calls("four", "a2a", 30_000),
    "random calls on two levels": random_calls("both", "a2a+p2p", 40_000),
    "unlike offloading, on two levels": unlike_offloading("both", "a2a+p2p"),
    "unlike offloading, trading heads": unlike_offloading("four", "a2a"),
} | {
    scenario.__name__.replace("_", " "): scenario
    for scenario in (
        each_name_has_its_method,
        any_number_of_heads_can_be_traded,
        windows_send_only_what_they_cover,
        a_mask_beside_the_causal_type,
        a_padding_mask_may_be_a_column_and_hide_everything,
        a_mask_that_only_one_rank_can_fault_is_refused_by_all,
        one_rank_may_keep_its_mask_while_the_others_change,
        one_rank_may_have_copies_where_the_others_have_one_tensor,
        dropout_has_the_gradients_of_its_own_mask,
        ranks_with_one_seed_drop_other_places,
        a_rank_saves_only_its_share,
        transfers_are_under_way_during_kernels,
        layers_with_rope_equal_one_process,
        attention_may_be_wrapped,
        with_tensor_and_sequence_parallelism,
        the_group_may_change_before_backward,
        checkpoints_change_no_bit,
        a_sample_skips_a_branch_on_all_ranks_or_none,
        what_cannot_work_is_refused,
    )
}

test_scenario = ranks.scenario_test(__name__, SCENARIOS, count=4)

if __name__ == "__main__":
    ranks.serve(SCENARIOS)
