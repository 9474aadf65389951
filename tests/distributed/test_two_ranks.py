"""Each parallel layout equals one process, and is unchanged by offloading."""

import copy
import functools
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._pytree import tree_map_only

import transformer_engine.pytorch as te
from tests import ranks
from tests.modules.reference import randomized
from tests.offload import state
from tests.offload.stock import (
    LENGTH,
    causal_model,
    check_less_room_than_the_logits,
    local_gradients,
)
from tests.offload.tiles import cross_entropy, tokens
from tests.support import (
    DEVICE,
    MIB,
    Block,
    Hooked,
    Lambda,
    Offloaded,
    assert_same,
    check_offloading,
    gpt_layer,
    gradients,
    live_bytes,
    loss_of,
    randn,
    recomputed,
    stack,
)
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling

pytestmark = pytest.mark.long
WIDE = 192
BY_COUNT, BY_BUDGET = {"num_layers": 2}, {"activation_budget": "45%"}
close = functools.partial(torch.testing.assert_close, atol=2e-4, rtol=1e-3)
SCENARIOS = {}


def scenario(*cases):
    def register(function):
        for case in cases or [{}]:
            SCENARIOS[f"{function.__name__} {case or ''}".strip()] = functools.partial(
                function, **case
            )

    return register


def own(tensor, dim=0):
    return tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def shard_of(whole, like):
    return (
        own(whole, like.partition_dim) if getattr(like, "tensor_model_parallel", False) else whole
    )


def sharded_copy(whole, make, **options):
    parallel = make(tp_size=2, **options)
    parallel.set_tensor_parallel_group(dist.group.WORLD)
    for mine, theirs in zip(parallel.parameters(), whole.parameters(), strict=True):
        mine.data.copy_(shard_of(theirs, mine))
    return parallel


def assert_gradients_match(parallel, whole):
    for mine, theirs in zip(parallel.parameters(), whole.parameters()):
        if getattr(mine, "sequence_parallel", False) and mine.numel() == 16:  # Megatron's part
            dist.all_reduce(mine.grad)
        close(mine.grad, shard_of(theirs.grad, mine))


BOTH = {"sequence_parallel": False}, {"sequence_parallel": True}


@scenario(
    *BOTH,
    {"sequence_parallel": True, "layer_type": "decoder", "qk_norm_type": "RMSNorm"},
    {"sequence_parallel": True, "softmax_type": "learnable", "softcap": 2.0},
)
def transformer_layer_equals_one_process(sequence_parallel, **options):
    make = functools.partial(gpt_layer, 16, num_gqa_groups=2, fuse_qkv_params=True, **options)
    whole = randomized(make())
    parallel = sharded_copy(
        whole, make, set_parallel_mode=True, sequence_parallel=sequence_parallel
    )
    part = own if sequence_parallel else lambda tensor: tensor
    x, memory, dy = randn(8, 2, 16, grad=True), randn(4, 2, 16), randn(8, 2, 16)
    mine = part(x).detach().requires_grad_()
    extra = {
        "core_attention_bias_type": "alibi",
        "rotary_pos_emb": te.RotaryPositionEmbedding(4)(8),
    }
    expected = whole(x, encoder_output=memory, **extra)
    y = parallel(mine, encoder_output=part(memory), **extra)
    expected.backward(dy)
    y.backward(part(dy))
    close([y, mine.grad], [part(expected), part(x.grad)])
    assert_gradients_match(parallel, whole)


@scenario()
def the_norms_output_may_be_returned_gathered():
    make = functools.partial(te.LayerNormLinear, 16, 8, return_layernorm_output=True)
    whole, x = randomized(make()), randn(4, 16, grad=True)
    options = {
        "parallel_mode": "column",
        "sequence_parallel": True,
        "return_layernorm_output_gathered": True,
    }
    parallel, mine = sharded_copy(whole, make, **options), own(x).detach().requires_grad_()
    (y, normed), (expected, expected_normed) = parallel(mine), whole(x)
    (y.sum() + normed.square().sum() / 2).backward()
    (expected.sum() + expected_normed.square().sum()).backward()
    close([y, normed, mine.grad], [own(expected, 1), expected_normed, own(x.grad)])


@scenario({"delayed": True}, {"delayed": False})
def fp8_with_sequence_parallelism_equals_one_process(delayed):
    recipe = DelayedScaling() if delayed else Float8CurrentScaling()
    make = functools.partial(
        te.Linear, 16, 32, init_method=lambda w: w.uniform_(-1, 1).fill_diagonal_(1)
    )
    whole = make()
    whole.weight.data[16, 0] = 1  # so that each shard has the same amax
    parallel = sharded_copy(whole, make, parallel_mode="column", sequence_parallel=True)
    x = randn(32, 16) * torch.arange(1, 33, device=DEVICE)[:, None]
    for _ in range(2):
        with te.fp8_autocast(fp8_recipe=recipe):
            expected, y = whole(x), parallel(own(x))
    close(y, own(expected, 1))


@scenario()
def sequence_parallelism_saves_only_the_shard_and_overlaps_its_collectives():
    module = te.LayerNormLinear(
        16, 8, tp_group=dist.group.WORLD, parallel_mode="column", sequence_parallel=True
    )
    rows, events = set(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: rows.add(len(t)) or t, lambda t: t):
        y = module(randn(5, 16, grad=True))
    assert len(y) == 10 and 10 not in rows
    collectives, gemm = te.distributed.collectives, te.module.base.wgrad.gemm
    spied = [
        (collectives, "all_gather"),
        (collectives, "reduce_scatter"),
        (collectives.Pending, "wait"),
    ]
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in (*spied, (gemm, "input_gradient"), (gemm, "weight_gradient")):
            real = getattr(owner, name)
            patch.setattr(owner, name, lambda *args, f=real, n=name: events.append(n) or f(*args))
        y.sum().backward()
    assert events == [
        "all_gather",
        "input_gradient",
        "reduce_scatter",
        "wait",
        "weight_gradient",
        "wait",
    ]


@scenario()
def a_checkpoint_shards_its_input_and_repeats_the_trackers_stream():
    tracker, sizes, results = te.CudaRNGStatesTracker(), [], []
    tracker.add("model-parallel-rng", 1 + dist.get_rank())
    options = {"tp_group": dist.group.WORLD, "get_rng_state_tracker": lambda: tracker}
    layer, x = (
        gpt_layer(16, attention_dropout=0.5, set_parallel_mode=True, **options),
        randn(8, 2, 16, grad=True),
    )
    weights = [torch.empty_like(layer.layernorm_mlp.fc1_weight) for _ in range(2)]
    dist.all_gather(weights, layer.layernorm_mlp.fc1_weight.detach())
    assert not torch.equal(*weights)
    states = tracker.get_states()
    sharded = functools.partial(te.checkpoint, layer, distribute_saved_activations=True, **options)
    for forward in (layer, sharded, functools.partial(sharded, use_reentrant=False)):
        tracker.set_states(states)
        sizes.clear()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.numel()) or t, lambda t: t
        ):
            y = forward(x)
        loss_of(y).backward()
        results.append([x.grad, [each.grad for each in layer.parameters()], tracker.get_states()])
        x.grad = None
        layer.zero_grad()
        assert_same(results[-1], results[0])
        assert forward is layer or sum(sizes) == x.numel() // 2


class WithoutCopy(nn.Module):
    """Process groups cannot be copied, so a copy is built again from the same seed."""

    def __init__(self, build):
        super().__init__()
        self.build = build

    def __deepcopy__(self, memo):
        torch.manual_seed(2)
        return self.build()


@scenario(
    *(
        sequence | {"goal": goal, "fp8": fp8}
        for sequence in BOTH
        for goal, fp8 in ((BY_COUNT, False), (BY_BUDGET, False), (BY_BUDGET, True))
    )
)
def tensor_parallel_offloading(sequence_parallel, goal, fp8):
    def around(runner, x):
        with te.fp8_autocast(fp8):
            return runner(x)

    options = {
        "tp_group": dist.group.WORLD,
        "set_parallel_mode": True,
        "sequence_parallel": sequence_parallel,
    }
    model = WithoutCopy(lambda: stack(lambda: gpt_layer(128, **options), 3))
    check_offloading(model, randn(16, 32, 128, grad=True), around=around, **goal)


@scenario({"style": "ours"}, {"style": "by hand"}, {"style": "ring"}, {"style": "DTensor"})
def ranks_with_different_plans_do_not_deadlock(style):
    def summed(x):
        total = x.detach().clone()
        dist.all_reduce(total)
        return (x + total).sin()

    def passed_on(x):
        sent, received, other = x.detach() * 2, x.detach() + 1, 1 - dist.get_rank()
        requests = [dist.P2POp(dist.isend, sent, other), dist.P2POp(dist.irecv, received, other)]
        for request in dist.batch_isend_irecv(requests):
            request.wait()
        return (x + received).sin()

    def layer():
        if style == "ours":
            return te.LayerNormMLP(
                WIDE, 512, tp_group=dist.group.WORLD, set_parallel_mode=True, sequence_parallel=True
            )
        if style != "DTensor":
            talks = Lambda(passed_on if style == "ring" else summed)
            return nn.Sequential(nn.Linear(WIDE, WIDE), talks, nn.Linear(WIDE, WIDE))
        plan = {"mlp.0": ColwiseParallel(), "mlp.3": RowwiseParallel()}
        return parallelize_module(Block(WIDE, 512).to(DEVICE), init_device_mesh(DEVICE, (2,)), plan)

    def around(runner, x):
        time.sleep(0.02 * dist.get_rank())
        return runner(x)

    goal = (
        {"activation_budget": "30%"}
        if dist.get_rank()
        else {"activation_budget": "50%", "recompute": False}
    )
    check_offloading(
        WithoutCopy(lambda: stack(layer, 5)), randn(256, WIDE), via=Hooked, around=around, **goal
    )


@scenario({"via": Hooked}, {"via": Offloaded})
def dtensor_weights_in_compiled_layers_are_no_activations(via):
    def layer():
        plan = {"mlp.0": ColwiseParallel(), "mlp.3": RowwiseParallel()}
        block = parallelize_module(
            Block(WIDE, 640).to(DEVICE), init_device_mesh(DEVICE, (2,)), plan
        )
        block.compile(backend="aot_eager")
        return block

    torch._dynamo.reset()
    report = check_offloading(
        WithoutCopy(lambda: stack(layer, 3)), randn(256, WIDE, grad=True), via=via, num_layers=2
    )
    assert WIDE * 320 * 4 not in {row["bytes"] for row in report["tensors"]}


class Reducing(nn.Linear):
    """It all-reduces two tensors after their use, and autograd has saved one of them."""

    def forward(self, x):
        addend, factor = x.detach().flip(0), x.detach().roll(1, 0)
        y = (super().forward(x) + addend).tanh() * factor
        dist.all_reduce(addend)
        dist.all_reduce(factor)
        return x + y + addend


@scenario({"memory_budget": MIB}, {"activation_budget": 0}, BY_COUNT)
def a_collective_writes_a_tensor_after_its_use(**goal):
    def run(runner):
        torch.manual_seed(dist.get_rank())
        losses = [loss_of(runner(randn(256, WIDE, grad=True))) for _ in range(2)]
        sum(losses).backward()
        return losses, gradients(runner.layers)

    model = stack(lambda: Reducing(WIDE, WIDE), 3)
    expected = run(Hooked(copy.deepcopy(model)))
    assert_same(run(Hooked(model, layers=list(model), **goal)), expected)


class Looped(nn.Module):
    """A model that enters the context in its own forward, as a wrapper expects."""

    def __init__(self, layers, **options):
        super().__init__()
        self.layers, self.runner = layers, Offloaded(layers, **options)

    def forward(self, x):
        return self.runner(x)


def data_parallel_run(wrap, layers, batches, hooked, **options):
    """Returns the whole weights after each step, the bytes held before backward, and the report."""
    model = Looped(copy.deepcopy(layers), **({} if hooked else options))
    wrapped, weights = wrap(model), []
    runner = Hooked(wrapped, **options) if hooked else model.runner
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        before = live_bytes()
        loss = loss_of(wrapped(batch))
        held = live_bytes() - before
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        whole = (
            p.to(DEVICE).full_tensor() if hasattr(p, "full_tensor") else p
            for p in model.parameters()
        )
        weights.append([p.detach().cpu().clone() for p in whole])
    return weights, held, runner.report() if options else None


def check_data_parallel(wrap, hooked, goal, make=None):
    kinds = iter([lambda: te.LayerNormMLP(WIDE, WIDE), lambda: Block(WIDE, WIDE)] * 2)
    layers, batches = stack(make or (lambda: next(kinds)())), [randn(512, WIDE) for _ in range(4)]
    single, *_ = data_parallel_run(lambda model: model, layers, batches, hooked)
    off, held_off, _ = data_parallel_run(wrap, layers, map(own, batches), hooked)
    on, held_on, report = data_parallel_run(wrap, layers, map(own, batches), hooked, **goal)
    close(off, single)
    assert_same(on, off)
    assert held_on < held_off - MIB
    return report


WAYS = [
    {"hooked": hooked, "goal": goal} for hooked in (False, True) for goal in (BY_COUNT, BY_BUDGET)
]


@scenario(*WAYS)
def ddp_with_weights_offloaded(hooked, goal):
    report = check_data_parallel(
        nn.parallel.DistributedDataParallel, hooked, goal | {"offload_weights": True}
    )
    assert any(row["role"] == "weight" and row["freed"] for row in report["tensors"])


@scenario(*WAYS, *([WAYS[3] | {"cpu_offload": True}] if DEVICE == "cuda" else []))
def fsdp2(hooked, goal, cpu_offload=False):
    def wrap(model):
        policy = {"offload_policy": CPUOffloadPolicy()} if cpu_offload else {}
        for module in (*model.layers, model):
            fully_shard(module, mesh=init_device_mesh(DEVICE, (2,)), **policy)
        return model

    report = check_data_parallel(wrap, hooked, goal | {"offload_weights": goal is BY_COUNT})
    notes = {
        row["note"] for row in report["tensors"] if row["role"] == "weight" and row["layer"] < 2
    }
    assert notes == ({"another system owns or shares its memory"} if goal is BY_COUNT else set())


def shard_layers(model, with_the_head=False):
    for module in (*model.model.layers, *[model.lm_head] * with_the_head, model):
        fully_shard(module, mesh=init_device_mesh(DEVICE, (2,)))
    return model


WRAPPERS = {
    "DDP": nn.parallel.DistributedDataParallel,
    "DDP, looking for unused weights": functools.partial(
        nn.parallel.DistributedDataParallel, find_unused_parameters=True
    ),
    "FSDP2": shard_layers,
    "FSDP2, the head apart": functools.partial(shard_layers, with_the_head=True),
}


@scenario(*({"wrapper": name} for name in WRAPPERS))
def a_stock_model_trains_in_less_room_than_its_logits(wrapper):
    """The ranks' batches differ in length, so they tile differently."""
    check_less_room_than_the_logits(
        lambda: causal_model("Llama"), WRAPPERS[wrapper], LENGTH + 192 * dist.get_rank()
    )


@scenario(*({"wrapper": name} for name in WRAPPERS))
def one_rank_tiles_its_layers_and_the_other_nothing(wrapper):
    model, ids, outcomes = causal_model("Qwen3", words=256), tokens(1, 300, words=256), []
    for budget in (None, "auto" if dist.get_rank() else MIB):
        wrapped = WRAPPERS[wrapper](copy.deepcopy(model))
        handle = budget and te.enable_offload(wrapped, memory_budget=budget)
        for _ in range(3):
            logits = wrapped(input_ids=ids.roll(dist.get_rank())).logits
            cross_entropy(logits, ids).backward()
        outcomes.append(local_gradients(wrapped))
    assert_same(outcomes[1], outcomes[0])
    assert handle.report().to_dict()["memory"]["tiles_layers"] == (dist.get_rank() == 0)


@scenario(
    {},
    {"find_unused_parameters": True},
    {"gradient_as_bucket_view": True},
    {"static_graph": True, "accumulates": False},
    {"is_wrapped_first": True},
)
def ddp_trains_with_all_its_state_away(accumulates=True, is_wrapped_first=False, **options):
    def program(model):
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        torch.manual_seed(dist.get_rank())
        for _ in range(3):
            optimizer.zero_grad()
            with model.no_sync():
                for _ in range(accumulates):
                    model(state.batch()).backward()
            model(state.batch()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        weight = model.module.weight()
        with torch.no_grad():
            dist.all_reduce(weight), dist.all_reduce(weight.grad, async_op=True).wait()
        model(state.batch())
        return state.on_host(state.everything(model, optimizer))

    torch.manual_seed(dist.get_rank())  # so that DDP has to broadcast the first rank's weights
    wrap, model = functools.partial(WRAPPERS["DDP"], **options), state.Deep()
    expected = program(wrap(copy.deepcopy(model).to(DEVICE)))
    wrapped = wrap(model.to(DEVICE)) if is_wrapped_first else None
    with state.all_away(model) as handle:
        assert_same(program(wrapped or wrap(model)), expected)
        assert handle.report().to_dict()["streamed_weight_bytes"] == 11 * state.WEIGHT


def train_shards(model, make_optimizer, **policies):
    """Two steps of two microbatches, of which FSDP reduces only the second's gradients."""
    for module in (*model.layers, model):
        fully_shard(module, mesh=init_device_mesh(DEVICE, (2,)), **policies)
    optimizer = make_optimizer(model.parameters())
    torch.manual_seed(dist.get_rank())
    for is_last in (False, True) * 2:
        model.set_requires_gradient_sync(is_last)
        model(state.batch()).backward()
        if is_last:
            if not policies.get("offload_policy"):  # which has no backend for the CPU's tensors
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    model(state.batch()).backward()
    return optimizer


def shards_of(model, optimizer):
    return state.on_host(
        tree_map_only(DTensor, DTensor.to_local, state.everything(model, optimizer))
    )


SHARDED_OPTIMIZERS = {"AdamW": torch.optim.AdamW, "FusedAdam": te.optimizers.FusedAdam}


@scenario(*({"name": name} for name in SHARDED_OPTIMIZERS))
def fsdp2s_shards_gradients_and_state_are_offloaded(name):
    """One weight of each layer is sharded unevenly, and its padded shard stays."""
    original = state.Deep(lambda: Block(state.WIDE, 2 * state.WIDE + 1))
    mixed = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    run = functools.partial(train_shards, make_optimizer=SHARDED_OPTIMIZERS[name], **mixed)
    model = copy.deepcopy(original)
    expected = shards_of(model, run(model))
    with state.all_away(original) as handle:
        optimizer, report = run(original), handle.report().to_dict()
        assert_same(shards_of(original, optimizer), expected)
    assert_same(shards_of(original, optimizer), expected)
    assert all(type(each._local_tensor) is torch.Tensor for each in original.parameters())
    assert "left_alone" not in report and report["streamed_weight_bytes"] > 5 * state.WEIGHT
    assert report["memory"]["streamed_gradients_bytes"] > 9 * state.WEIGHT
    assert report["memory"]["streamed_optimizer_bytes"] > 18 * state.WEIGHT


@scenario()
def what_fsdp2_offloads_itself_is_left_alone_and_the_report_says_so():
    original = state.Deep()
    run = functools.partial(
        train_shards, make_optimizer=torch.optim.AdamW, offload_policy=CPUOffloadPolicy(False)
    )
    model = copy.deepcopy(original)
    expected = shards_of(model, run(model))
    with state.all_away(original) as handle:
        assert_same(shards_of(original, run(original)), expected)
        report = handle.report()
    assert all(each.is_cpu for each in original.parameters())
    assert report.to_dict()["left_alone"] == ["FSDP"] and "FSDP owns" in str(report)
    assert report.to_dict()["streamed_weight_bytes"] == 0


@scenario({"hooked": False}, {"hooked": True})
def fsdp2_leaves_gemms_and_attention_replayable(hooked):
    layers = stack(lambda: gpt_layer(WIDE, attn_input_format="bshd"))
    batches = [randn(8, 64, WIDE)]

    def wrap(model):
        for module in (*model.layers, model):
            fully_shard(module, mesh=init_device_mesh(DEVICE, (2,)))
        return model

    off, *_ = data_parallel_run(wrap, layers, batches, hooked)
    on, _, report = data_parallel_run(wrap, layers, batches, hooked, **BY_BUDGET)
    assert_same(on, off)
    assert recomputed(report) >= {"layernorm_mlp.fc1_out", "self_attention.layernorm_qkv.y"}
    assert any("scaled_dot_product" in name for name in recomputed(report))


@scenario({"plain": False}, {"plain": True})
def fsdp2_around_each_part_of_a_layer(plain):
    def wrap(model):
        for module in (*(part for layer in model.layers for part in layer), model):
            fully_shard(module, mesh=init_device_mesh(DEVICE, (2,)))
        return model

    def layer():  # the second part saves the first's output, when the first's weights have gone
        if plain:
            return nn.Sequential(Block(WIDE, WIDE), Block(WIDE, WIDE))
        return nn.Sequential(te.LayerNormLinear(WIDE, WIDE), te.LayerNormMLP(WIDE, WIDE))

    check_data_parallel(wrap, plain, BY_BUDGET, layer)


@scenario(
    *(
        {"name": name, "goal": goal}
        for name in ("GPipe", "1F1B", "Interleaved1F1B")
        for goal in ("count", "budget")
    )
)
def pipeline(name, goal):
    per_rank = 2 if "Interleaved" in name else 1
    whole = stack(lambda: te.LayerNormMLP(64, 64), 12)
    x, depth = randn(8 * 512, 64), 6 // per_rank
    sum(loss_of(whole(part)) for part in x.chunk(8)).div(8).backward()
    indices = range(dist.get_rank(), 2 * per_rank, 2)
    expected = gradients(nn.ModuleList(nn.Sequential(*whole[i * depth :][:depth]) for i in indices))
    whole.zero_grad()

    def run(**options):
        parts = nn.ModuleList(
            nn.Sequential(*copy.deepcopy(whole[i * depth :][:depth])) for i in indices
        )
        runner, held = Hooked(parts, **options), []
        for part in parts:
            part.register_forward_hook(lambda *_: held.append(live_bytes()))
        stages = [
            pipelining.PipelineStage(part, i, 2 * per_rank, torch.device(DEVICE))
            for part, i in zip(parts, indices)
        ]
        kind = getattr(pipelining, f"Schedule{name}")
        schedule = kind(stages if per_rank > 1 else stages[0], 8, loss_fn=lambda y, _: loss_of(y))
        for _ in range(3):
            parts.zero_grad()
            held.clear()
            before = live_bytes()
            schedule.step(x) if dist.get_rank() == 0 else schedule.step(target=x)
        return gradients(parts), max(held) - before, runner.report() if options else None

    off, held_off, _ = run()
    _, _, unlimited = run(num_layers=0)
    budget = unlimited["peak_resident_bytes"] // 3
    on, held_on, report = run(
        **{"num_layers": depth - 1} if goal == "count" else {"activation_budget": budget}
    )
    close(off, expected)
    assert_same(on, off)
    assert held_on < held_off - MIB
    assert goal == "count" or report["peak_resident_bytes"] <= budget


test_scenario = ranks.scenario_test(__name__, SCENARIOS)


if __name__ == "__main__":
    ranks.serve(SCENARIOS)
