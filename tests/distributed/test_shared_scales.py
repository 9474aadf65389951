"""Delayed scales stay equal on two ranks that run different modules, as routed experts do."""

import contextlib
import copy
import functools
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.utils.checkpoint
from torch import nn

import transformer_engine.pytorch as te
from tests import ranks
from tests.support import DEVICE, assert_same
from transformer_engine.common.recipe import DelayedScaling, Format

# For each step and rank, the experts that it runs, in order. The last expert never runs.
ROUTES = [([0], [1, 2]), ([2, 0], [0, 2]), ([1], [1]), ([0, 1, 2], [2])]


def experts():
    return nn.ModuleList([te.LayerNormMLP(16, 16), *(te.Linear(16, 16) for _ in range(3))])


def histories(model):
    pairs = [(module._scales, way) for module in model for way in ("fwd", "bwd")]
    found = [scales.adapted(way, torch.device(DEVICE), 4) for scales, way in pairs]
    return [[history.scale, history.amax_history] for history in found]


def loss_on(rank, step, model, route, call=nn.Module.__call__):
    x = torch.linspace(-1, 1 + step + 7 * rank, 256, device=DEVICE).view(16, 16).requires_grad_()
    return sum(call(model[index], x).square().sum() for index in route)


def train(model, routes=ROUTES, ranks_here=None, **options):
    """Without ``ranks_here``, each rank does its own part. With it, each does them all alone."""
    for step, route in enumerate(routes):
        recipe = DelayedScaling(amax_history_len=4, reduce_amax=ranks_here is None)
        with te.fp8_autocast(fp8_recipe=recipe):
            parts = ranks_here or [dist.get_rank()]
            loss = sum(loss_on(rank, step, model, route[rank], **options) for rank in parts)
        loss.backward()
    return histories(model)


def equal_to_one_process(routes=ROUTES, **options):
    model = experts()
    expected = train(copy.deepcopy(model), routes, ranks_here=[0, 1])
    assert_same(train(model, routes, **options), expected)
    assert (expected[0][0] != 1).any() and (expected[-1][0] == 1).all()


def one_rank_has_built_more():
    extra = te.Linear(8, 8) if dist.get_rank() else None
    torch.manual_seed(0)
    equal_to_one_process([([0, 1, 2], [2, 1, 0]), *ROUTES])
    assert extra is None or not extra.fp8_meta


def one_rank_keeps_a_copy():
    model = experts()
    expected = train(copy.deepcopy(model), ranks_here=[0, 1])
    average = copy.deepcopy(model) if dist.get_rank() else None
    assert_same(train(model), expected)
    assert average is None or not average[0].fp8_meta


def the_history_is_shortened():
    model, recipe = experts(), DelayedScaling(amax_history_len=9)
    with te.fp8_autocast(fp8_recipe=recipe):
        loss = loss_on(0, 50, model, [0, 1, 2])
    loss.backward()
    expected = train(copy.deepcopy(model), ROUTES * 2, ranks_here=[0, 1])
    assert_same(train(model, ROUTES * 2), expected)


def nested_recipes_are_reached_in_any_order_or_not_at_all():
    def run(ranks_here):
        model, options = copy.deepcopy(original), {"reduce_amax": len(ranks_here) == 1}
        outer = DelayedScaling(amax_history_len=4, **options)
        inner = DelayedScaling(2, Format.E4M3, 4, **options)
        for step in range(2):
            with te.fp8_autocast(fp8_recipe=outer):
                losses = [loss_on(0, step, model, [0])] if 0 in ranks_here else []
                with te.fp8_autocast(fp8_recipe=inner):
                    losses += [
                        loss_on(rank, step, model, [1]) for rank in ranks_here if rank >= step
                    ]
                losses += [loss_on(1, step, model, [2])] if 1 in ranks_here else []
            sum(losses).backward()
        return histories(model)

    original = experts()
    assert_same(run([dist.get_rank()]), run([0, 1]))


def a_rank_runs_nothing():
    model, group = experts(), dist.new_group()
    for step in (1, 2):
        with te.fp8_autocast(fp8_group=group):
            for expert in model[1 : 1 + dist.get_rank()]:
                expert(torch.full((16, 16), 2.0 * step, device=DEVICE))
        assert model[1].fp8_meta["scaling_fwd"].scale[0] == 224 / step


def two_recipes_keep_their_own_lengths():
    short, long = experts()[1:3], experts()[1:3]
    for value, scales in ((2.0, (224, 112)), (1.0, (224, 112)), (1.0, (448, 112))):
        x = torch.full((16, 16), value, device=DEVICE)
        with te.fp8_autocast(fp8_recipe=DelayedScaling(amax_history_len=2)):
            short[dist.get_rank()](x)
            with te.fp8_autocast(fp8_recipe=DelayedScaling(amax_history_len=8, margin=1)):
                long[dist.get_rank()](x)
        for model, scale in zip((short, long), scales):
            assert [module.fp8_meta["scaling_fwd"].scale[0] for module in model] == [scale] * 2


def a_resumed_run_continues():
    folder = f"{sys.argv[1]}/scales"
    first, resumed = experts(), experts()
    train(first, ROUTES[:2])
    dcp.async_save(
        first.state_dict(), checkpoint_id=folder, process_group=dist.new_group(backend="gloo")
    ).result()
    dcp.load(resumed.state_dict(), checkpoint_id=folder)
    assert_same(train(resumed), train(first))


def ranks_that_cannot_be_paired_all_say_so():
    modules = [te.Linear(16, 16) for _ in range(1 + dist.get_rank())]
    with pytest.raises(RuntimeError, match="cannot be paired"), te.fp8_autocast():
        for module in modules:
            module(torch.ones(16, 16, device=DEVICE))


def shared(**options):
    return te.fp8_autocast(fp8_recipe=DelayedScaling(amax_history_len=4, **options))


# Each runs a step's microbatches, which are functions from a hidden state to a loss or to nothing.


def dense_first(context, dense, microbatches):
    for run in microbatches:
        hidden = dense()
        with context():
            loss = run(hidden)
        (hidden.sum() + loss).backward()


def dense_last(context, dense, microbatches):
    for run in microbatches:
        with context():
            loss = run(dense().detach())  # the router's work goes unused on an idle rank
        (dense().sum() + loss).backward()


def all_in_flight(context, dense, microbatches):
    results = []
    for run in microbatches:
        hidden = dense()
        with context():
            results.append((hidden, run(hidden)))
    for loss in [hidden.sum() + loss for hidden, loss in results]:
        loss.backward()


def in_one_context(context, dense, microbatches):
    with context():
        losses = [(hidden := dense()).sum() + run(hidden) for run in microbatches]
    for loss in losses:
        loss.backward()


def backward_inside(context, dense, microbatches):
    with context():
        for run in microbatches:
            ((hidden := dense()).sum() + run(hidden)).backward()


def context_in_a_checkpoint(context, dense, microbatches):
    def block(run, hidden):
        with context():
            return hidden.sum() + run(hidden)

    for run in microbatches:
        te.checkpoint(block, run, dense()).backward()


def retained(context, dense, microbatches):
    for run in microbatches:
        with context():
            loss = (hidden := dense()).sum() + run(hidden)
        torch.autograd.grad(loss, hidden, retain_graph=True)
        loss.backward()


def idle_ranks_keep_step(schedule):
    """A rank is idle in the first microbatch, in the last and between, and once both are."""
    routes = [([], [1]), ([0], []), ([], []), ([2], [2]), ([0, 1], []), ([], [0])]
    weight = torch.linspace(-1, 1, 256, device=DEVICE).view(16, 16).requires_grad_()

    def run(model, ranks_here, number, hidden):
        pairs = [(rank, index) for rank in ranks_here for index in routes[number][rank]]
        return sum(model[i](hidden * (1 + number + 7 * rank)).square().sum() for rank, i in pairs)

    def trained(ranks_here):
        model, results = copy.deepcopy(original), []
        context = functools.partial(shared, reduce_amax=len(ranks_here) == 1)
        for first in range(0, len(routes), 2):
            runs = [functools.partial(run, model, ranks_here, first + n) for n in range(2)]
            schedule(context, weight.sin, runs)
            dist.all_reduce(count := torch.ones(1, device=DEVICE))  # as of the gradients
            assert count == 2
            results.append(copy.deepcopy(histories(model)))
        return results

    original = experts()
    assert_same(trained([dist.get_rank()]), trained([0, 1]))


def a_rank_runs_a_module_that_backward_does_not_reach():
    model, x = experts(), torch.ones(16, 16, device=DEVICE, requires_grad=True)
    with shared():
        hidden = x.sin()
        y = model[1](hidden)
    (2 * y if dist.get_rank() else hidden).sum().backward()
    assert model[1].fp8_meta["scaling_bwd"].scale[0] == 57344 / 2


def an_idle_rank_skips_backward():
    routes = [([], [1]), ([0], []), ([], []), ([1], []), ([2], [2])]
    original = experts()
    expected = copy.deepcopy(original)
    for model, ranks_here in ((original, [dist.get_rank()]), (expected, [0, 1])):
        for step, route in enumerate(routes):
            with shared(reduce_amax=model is original):
                loss = sum(loss_on(rank, step, model, route[rank]) for rank in ranks_here)
            if torch.is_tensor(loss):
                loss.backward()
    assert_same(histories(original), histories(expected))


def one_rank_has_backwards_of_its_own():
    model, weight = experts(), torch.ones(16, device=DEVICE, requires_grad=True)
    with shared():
        y = model[1](torch.ones(16, 16, device=DEVICE)) * weight
    if dist.get_rank():
        torch.autograd.grad(y.sum(), weight, retain_graph=True)
        weight.sin().sum().backward()
    (y.sum() * (1 + dist.get_rank())).backward()
    assert model[1].fp8_meta["scaling_bwd"].scale[0] == 57344 / 2


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.expert = nn.Linear(16, 16, device=DEVICE), te.Linear(16, 16)

    def forward(self, x, has_tokens):
        hidden = self.dense(x)
        return hidden + self.expert(hidden) if has_tokens else hidden


def ddp_idles_and_only_the_first_step_reads_the_device():
    model = Routed()
    ddp = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    for step in range(4):
        with mock.patch.object(torch.Tensor, "tolist", None) if step else contextlib.nullcontext():
            with shared():
                y = ddp(torch.ones(16, 16, device=DEVICE), (step + dist.get_rank()) % 2)
            (y.sum() * 2**step).backward()
        assert model.expert.fp8_meta["scaling_bwd"].scale[0] == 57344 / 2**step


def input_scales(modules, here):
    """Each rank runs its own module, or the only one, on 2 or on 100."""
    with shared():
        modules[here](torch.full((16, 16), (2.0, 100.0)[dist.get_rank()], device=DEVICE))
    return [round(module.fp8_meta["scaling_fwd"].scale[0].item(), 2) for module in modules]


def probes_do_not_shift_the_experts():
    for width in (16, 32):
        before = None if dist.get_rank() else te.Linear(16, width)
        modules = [te.Linear(16, 16) for _ in range(2)]
        after = te.Linear(16, width) if dist.get_rank() else None
        assert input_scales(modules, dist.get_rank()) == [224, 4.48]
        assert not (before or after).fp8_meta


def names_pair_modules_in_any_order():
    modules = {name: te.Linear(16, 16, name=name) for name in ("ab", "ba")[dist.get_rank()]}
    assert input_scales([modules["a"], modules["b"]], dist.get_rank()) == [224, 4.48]


def each_rank_builds_by_its_own_code():
    module = te.Linear(16, 16) if dist.get_rank() else copy.deepcopy(te.Linear(16, 16))
    assert input_scales([module], 0) == [4.48]


def modules_come_later():
    first = [te.Linear(16, 16)]
    assert input_scales(first, 0) == [4.48]
    own = None if dist.get_rank() else te.Linear(16, 16)
    with pytest.warns(match="no counterpart") if own else contextlib.nullcontext():
        assert input_scales([own or first[0]], 0) == [224 if own else 4.48]
    later = te.Linear(16, 16)
    input_scales([later] if dist.get_rank() else first, 0)
    assert later.fp8_meta["scaling_fwd"].scale[0].item() == pytest.approx(4.48)


def unpaired_shards_still_agree():
    options = {"parallel_mode": "column", "sequence_parallel": True, "tp_group": dist.group.WORLD}
    shard = te.Linear(16, 32, name=f"shard {dist.get_rank()}", **options)
    with pytest.warns(match="no counterpart"):
        assert input_scales([shard], 0) == [4.48]


SCHEDULES = dense_first, dense_last, all_in_flight, in_one_context, backward_inside, retained
SCENARIOS = {
    "routed": equal_to_one_process,
    "under reentrant checkpoints": functools.partial(
        equal_to_one_process,
        call=functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=True),
    ),
    "one rank has built more": one_rank_has_built_more,
    "one rank keeps a copy": one_rank_keeps_a_copy,
    "a shorter history": the_history_is_shortened,
    "nested recipes": nested_recipes_are_reached_in_any_order_or_not_at_all,
    "a rank runs nothing": a_rank_runs_nothing,
    "two recipes": two_recipes_keep_their_own_lengths,
    "resumed": a_resumed_run_continues,
    **{
        f"idle, {schedule.__name__}": functools.partial(idle_ranks_keep_step, schedule)
        for schedule in (*SCHEDULES, context_in_a_checkpoint)
    },
    "unreached": a_rank_runs_a_module_that_backward_does_not_reach,
    "no backward": an_idle_rank_skips_backward,
    "other backwards": one_rank_has_backwards_of_its_own,
    "DDP": ddp_idles_and_only_the_first_step_reads_the_device,
    "probes": probes_do_not_shift_the_experts,
    "names": names_pair_modules_in_any_order,
    "other code": each_rank_builds_by_its_own_code,
    "later modules": modules_come_later,
    "unpaired shards": unpaired_shards_still_agree,
    "unpaired": ranks_that_cannot_be_paired_all_say_so,
}

test_scenario = ranks.scenario_test(__name__, SCENARIOS)

if __name__ == "__main__":
    ranks.serve(SCENARIOS)
