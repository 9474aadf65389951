"""Random training programs, each run on two copies of a model: offloading off and on."""

import copy
import functools
import gc
import os
import threading
import time
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import transformer_engine.pytorch as te
from tests.offload import writers
from tests.support import (
    DEVICE,
    MIB,
    Block,
    Hooked,
    Interrupter,
    Lambda,
    Offloaded,
    assert_no_hooks,
    assert_same,
    gradients,
    live_bytes,
    loss_of,
    on_side_stream,
    randn,
    simcuda,
)

hypothesis = pytest.importorskip("hypothesis")
stateful = pytest.importorskip("hypothesis.stateful")
st = hypothesis.strategies
WIDE, WORDS = 192, 2048
LARGEST_LAYER = 7 * MIB  # what any kind below saves at the most rows, weights included


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block(WIDE, WIDE, dropout=0.1)

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False)


class TwoStreams(nn.Module):
    def __init__(self):
        super().__init__()
        self.aside, self.linear = (
            nn.Sequential(nn.Linear(WIDE, WIDE), nn.GELU()),
            nn.Linear(WIDE, WIDE),
        )

    def forward(self, x):
        aside, join = on_side_stream(self.aside, x)
        try:
            y = self.linear(x)
        finally:
            join()
        return y * aside


def aliasing(x):
    packed = torch.cat([x, x * 2, x + 1], 1)
    a, b, c = packed.chunk(3, 1)
    top, bottom = packed.chunk(2)
    return a * b.sigmoid() + c.t().sin().t() + (top * bottom).mean()


class Writer(writers.Writing):
    """It writes nothing until a rule tells it what to write, and how."""

    def __init__(self):
        super().__init__(None, None)


def start_writing(model, write, target):
    for layer in model.modules():
        if isinstance(layer, Writer):
            layer.write, layer.target = write, target


KINDS = {
    "plain": lambda: Block(WIDE, WIDE, dropout=0.1),
    "fused": lambda: te.LayerNormMLP(WIDE, WIDE, activation="swiglu", normalization="RMSNorm"),
    "aliasing": lambda: nn.Sequential(nn.Linear(WIDE, WIDE), Lambda(aliasing)),
    "saves its output": lambda: nn.Sequential(nn.Linear(WIDE, WIDE), nn.ReLU(inplace=True)),
    "statistics": lambda: nn.Sequential(nn.BatchNorm1d(WIDE), nn.RReLU(), nn.Linear(WIDE, WIDE)),
    "checkpointed": Checkpointed,
    "frozen": lambda: te.LayerNormLinear(WIDE, WIDE).requires_grad_(False),
    "writing": Writer,
    "side stream": TwoStreams,
    "side stream in a child": lambda: nn.Sequential(nn.LayerNorm(WIDE), TwoStreams()),
}
TWICE_DIFFERENTIABLE = sorted(KINDS.keys() - {"fused", "frozen"})
GOALS = [
    *({"num_layers": count} for count in (1, 2)),
    *({"activation_budget": budget} for budget in (0, 2 * MIB, LARGEST_LAYER, "50%", "auto")),
    {"max_slowdown": 0.3},
    *({"memory_budget": budget} for budget in (MIB, "auto")),
]
# Shrinking a failure takes many minutes, so only the long run does it.
PHASES = [
    hypothesis.Phase.generate,
    *[hypothesis.Phase.shrink] * ("TE_RANDOM_PROGRAMS" in os.environ),
]
# A GPU raises if a write that torch cannot see begins after the first step.
WRITES = st.sampled_from(writers.SEEN + writers.UNSEEN * (DEVICE == "cpu"))
TARGETS = st.sampled_from(writers.Writing.OF_ONE_CALL)
ROWS = st.sampled_from([8, 176, 256, 400])
MOST_ROWS, LEAST_ROOM = 1500, 44 * MIB  # no untouched model fits that many in that little
LONG_ROWS = st.sampled_from([100, 700, 1100, MOST_ROWS])


class Failure(Exception):
    pass


def fail(*_):
    raise Failure


def state_on_the_host(model):
    """Streamed weights are there already."""
    return {name: each.to("cpu", copy=True) for name, each in model.state_dict().items()}


def resources():
    # A backward that failed leaves its ready nodes in a thread's queue, until the next one.
    for device in {"cpu", DEVICE}:
        torch.ones((), device=device, requires_grad=True).sin().backward()
    gc.collect()
    workers = [thread for thread in threading.enumerate() if thread.name.startswith("te-offload")]
    return set(workers), len(os.listdir("/proc/self/fd")), live_bytes()


def left_since(baseline):
    threads, descriptors, nbytes = resources()
    gained = {
        "threads": len(threads - baseline[0]),
        "descriptors": descriptors - baseline[1],
        "bytes": nbytes - baseline[2],
    }
    return {kind: count for kind, count in gained.items() if count > 0}


class Training(stateful.RuleBasedStateMachine):
    runners = ()

    @stateful.initialize(
        kinds=st.sampled_from([sorted(KINDS), TWICE_DIFFERENTIABLE]).flatmap(
            lambda kinds: st.lists(st.sampled_from(kinds), min_size=2, max_size=5)
        ),
        goal=st.sampled_from(GOALS),
        via=st.sampled_from(["context", "context of unknown depth", "enable_offload"]),
        weights=st.booleans(),
        host_budget=st.sampled_from([None, 0, MIB]),
    )
    def build(self, kinds, goal, via, weights, host_budget):
        self.baseline, self.goal, self.seed = resources(), goal, 0
        model = nn.Sequential(*(KINDS[kind]() for kind in kinds)).to(DEVICE)
        self.has_a_writer = "writing" in kinds
        off = Offloaded(copy.deepcopy(model))
        options = goal | {"offload_weights": weights, "host_budget": host_budget}
        if via == "enable_offload" or "memory_budget" in goal:
            on = Hooked(model, layers=list(model), **options)
        else:
            on = Offloaded(model, model_layers=None if "unknown" in via else len(model), **options)
        self.runners = off, on
        self.losses = [], []
        self.has_second_derivative = set(kinds) <= set(TWICE_DIFFERENTIABLE)

    def on_both(self, action, compare=assert_same):
        self.seed += 1
        results = []
        for runner, losses in zip(self.runners, self.losses):
            torch.manual_seed(self.seed)
            results.append(action(runner, losses))
        compare(results[1], results[0])

    @stateful.precondition(lambda self: len(self.losses[0]) < 3)
    @stateful.rule(rows=ROWS)
    def forward(self, rows):
        def action(runner, losses):
            losses.append(loss_of(runner(randn(rows, WIDE, grad=True))))
            return losses[-1].detach()

        self.on_both(action)

    @stateful.precondition(lambda self: self.losses[0])
    @stateful.rule(index=st.integers(0, 2), retain=st.booleans())
    def backward(self, index, retain):
        def action(runner, losses):
            (losses.__getitem__ if retain else losses.pop)(index % len(losses)).backward(
                retain_graph=retain
            )
            return gradients(runner.layers)

        self.on_both(action)

    @stateful.rule(rows=ROWS, count=st.integers(1, 3))
    def steps(self, rows, count):
        for _ in range(count):
            self.forward(rows)
            self.backward(-1, retain=False)

    @stateful.precondition(lambda self: self.losses[0])
    @stateful.rule(index=st.integers(0, 2))
    def drop_a_graph(self, index):
        self.on_both(lambda runner, losses: losses.pop(index % len(losses)).detach())

    @stateful.rule(rows=ROWS, mode=st.sampled_from([torch.no_grad, torch.inference_mode]))
    def evaluate(self, rows, mode):
        def action(runner, losses):
            with mode():
                return runner(randn(rows, WIDE))

        self.on_both(action)

    @stateful.precondition(lambda self: self.has_a_writer)
    @stateful.rule(write=WRITES, what=TARGETS, rows=ROWS)
    def write_with_no_version(self, write, what, rows):
        self.on_both(lambda runner, losses: start_writing(runner.layers, write, what))
        self.steps(rows, count=1)

    @stateful.rule(rows=ROWS, index=st.integers(0, 4), in_backward=st.booleans())
    def raise_an_error(self, rows, index, in_backward):
        def action(runner, losses):
            layer = runner.layers[index % len(runner.layers)]
            hook = layer.register_forward_hook(
                (lambda m, a, y: y.register_hook(fail) and None) if in_backward else fail
            )
            with pytest.raises(Failure):
                loss_of(runner(randn(rows, WIDE, grad=True))).backward()
            hook.remove()
            runner.layers.zero_grad()

        self.on_both(action)

    @stateful.precondition(lambda self: self.has_second_derivative)
    @stateful.rule(rows=ROWS, follows_through=st.booleans())
    def gradient_penalty(self, rows, follows_through):
        def action(runner, losses):
            x = randn(rows, WIDE, grad=True)
            # With a thread for backward, torch itself sums second derivatives in no fixed order.
            with torch.autograd.set_multithreading_enabled(False):
                loss = loss_of(runner(x))
                (slope,) = torch.autograd.grad(loss, x, create_graph=True)
                if follows_through:
                    (loss + loss_of(slope)).backward()
            return slope.detach(), gradients(runner.layers)

        if follows_through and self.goal.get("memory_budget") == MIB:  # tiles round it otherwise
            self.on_both(
                action, functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-7)
            )
            self.on_both(lambda runner, losses: runner.layers.zero_grad())
        else:
            self.on_both(action)

    @stateful.rule(rows=ROWS, point=st.integers(0, 4000), in_backward=st.booleans())
    def interrupt(self, rows, point, in_backward):
        """Only the offloaded copy runs, so what a step changes on purpose is put back."""
        plain, offloaded = (runner.layers for runner in self.runners)
        x = randn(rows, WIDE, grad=True)
        loss = loss_of(self.runners[1](x)) if in_backward else None
        with torch.autograd.set_multithreading_enabled(False), Interrupter(point):
            loss.backward() if in_backward else self.runners[1](x)
        assert_no_hooks()
        for buffer, before in zip(offloaded.buffers(), plain.buffers()):
            buffer.data.copy_(before)
        plain.zero_grad()
        offloaded.zero_grad()
        if point % 2:  # reading them brings them back, which the next rule should not always find
            assert_same(state_on_the_host(offloaded), state_on_the_host(plain))

    @stateful.rule()
    def update(self):
        def action(runner, losses):
            losses.clear()
            torch.optim.SGD(runner.layers.parameters(), lr=0.1).step()
            runner.layers.zero_grad()
            return state_on_the_host(runner.layers)

        self.on_both(action)

    @stateful.invariant()
    def no_race_and_within_budget(self):
        assert not (simcuda and simcuda.take_races())
        if self.runners and self.goal.get("activation_budget") == LARGEST_LAYER:
            runner = self.runners[1]
            engine = (
                runner.handle._driver.engine
                if isinstance(runner, Hooked)
                else runner.context._engine
            )
            assert (
                engine.resources.ledger.peak <= LARGEST_LAYER
            )  # report() would wait, and hide races

    def teardown(self):
        if not self.runners:
            return
        self.runners = self.losses = ()
        # Our threads end, and autograd's lets go of a failed backward, in their own time.
        give_up_at = time.monotonic() + 20
        while left := left_since(self.baseline):
            assert time.monotonic() < give_up_at, left
            time.sleep(0.01)


class WithAHead(nn.Module):
    def __init__(self, kinds):
        super().__init__()
        self.body = nn.Sequential(*(KINDS[kind]() for kind in kinds))
        self.head = nn.Linear(WIDE, WORDS)

    def forward(self, x):
        return self.head(self.body(x))


LOSSES = {
    "cross entropy": lambda y, labels: F.cross_entropy(y, labels),
    "capped, shifted": lambda y, labels: F.cross_entropy(y[:-1].div(9).tanh() * 9, labels[1:]),
    "gathered": lambda y, labels: -y.log_softmax(1).gather(1, labels[:, None]).mean(),
}


class WholeSteps(stateful.RuleBasedStateMachine):
    """Programs under ``memory_budget``. The untouched copy repeats them at the end.

    So until then the allocator's peak is that of the copy that has the budget.
    """

    model = None

    @stateful.initialize(
        kinds=st.lists(st.sampled_from(sorted(KINDS)), min_size=2, max_size=5),
        room=st.sampled_from([LEAST_ROOM, 64 * MIB, 128 * MIB]),
        is_frozen=st.booleans(),
    )
    def build(self, kinds, room, is_frozen):
        gc.collect()
        self.untouched = WithAHead(kinds).cpu()
        self.untouched.body[1:].requires_grad_(not is_frozen)
        self.room = room
        self.budget, self.actions, self.losses = live_bytes() + room, [], []
        self.model = copy.deepcopy(self.untouched)
        te.enable_offload(
            self.model, layers=list(self.model.body), device=DEVICE, memory_budget=self.budget
        )

    def run(self, action, model, losses, seed):
        """Returns its result on the host, and the allocator's peak."""
        torch.manual_seed(seed)
        torch.cuda.reset_peak_memory_stats()
        result = tree_map_only(torch.Tensor, lambda t: t.cpu().clone(), action(model, losses))
        return result, torch.cuda.max_memory_allocated()

    def do(self, action):
        result, peak = self.run(action, self.model, self.losses, len(self.actions))
        self.actions.append((action, result))
        assert peak <= self.budget and not (simcuda and simcuda.take_races())

    @stateful.precondition(lambda self: len(self.losses) < 2)
    @stateful.rule(rows=LONG_ROWS, loss=st.sampled_from(sorted(LOSSES)))
    def forward(self, rows, loss):
        def action(model, losses):
            logits = model(randn(rows, WIDE, grad=True))
            losses.append(LOSSES[loss](logits, torch.randint(WORDS, (rows,), device=DEVICE)))
            return losses[-1].detach(), logits[-1].detach().cpu()

        self.do(action)

    @stateful.precondition(lambda self: self.losses)
    @stateful.rule(index=st.integers(0, 1), retain=st.booleans())
    def backward(self, index, retain):
        def action(model, losses):
            take = losses.__getitem__ if retain else losses.pop
            take(index % len(losses)).backward(retain_graph=retain)
            return [each.grad for each in model.parameters()]

        self.do(action)

    @stateful.precondition(lambda self: len(self.losses) < 2)
    @stateful.rule(rows=LONG_ROWS, loss=st.sampled_from(sorted(LOSSES)), count=st.integers(1, 3))
    def steps(self, rows, loss, count):
        for _ in range(count):
            self.forward(rows, loss)
            self.backward(-1, retain=False)

    @stateful.precondition(lambda self: len(self.losses) < 2)
    @stateful.rule(write=WRITES, what=TARGETS, rows=LONG_ROWS)
    def write_with_no_version(self, write, what, rows):
        self.do(lambda model, losses: start_writing(model, write, what))
        self.steps(rows, "cross entropy", count=1)

    @stateful.rule(rows=LONG_ROWS, mode=st.sampled_from([torch.no_grad, torch.inference_mode]))
    def evaluate(self, rows, mode):
        self.do(mode()(lambda model, losses: model(randn(rows, WIDE)).logsumexp(1)))

    @stateful.rule()
    def update(self):
        def action(model, losses):
            losses.clear()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            model.zero_grad()
            return dict(model.state_dict())

        self.do(action)

    def teardown(self):
        if self.model is None:
            return
        self.update()
        self.steps(MOST_ROWS, "capped, shifted", count=1)
        self.model = self.losses = None
        gc.collect()
        model, losses, peaks = self.untouched.to(DEVICE), [], [0]
        for seed, (action, result) in enumerate(self.actions):
            expected, peak = self.run(action, model, losses, seed)
            assert_same(result, expected)
            peaks.append(peak)
        assert max(peaks) > self.budget or self.room > LEAST_ROOM
        self.untouched = self.actions = None


def run_machine(machine, examples, steps):
    for make in KINDS.values():  # libraries allocate on their first use
        loss_of(make().to(DEVICE)(randn(400, WIDE, grad=True))).backward()
    torch.optim.SGD([randn(1)]).step()
    settings = hypothesis.settings(
        max_examples=int(os.environ.get("TE_RANDOM_PROGRAMS", examples)),
        stateful_step_count=steps,
        deadline=None,
        database=None,
        phases=PHASES,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    seeded = hypothesis.seed(int(os.environ.get("TE_RANDOM_SEED", 0)))(machine)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        gc.freeze()
        stateful.run_state_machine_as_test(seeded, settings=settings)


@pytest.mark.long
def test_random_programs():
    run_machine(Training, examples=40, steps=14)


@pytest.mark.cuda
def test_random_programs_stay_within_memory_budget():
    run_machine(WholeSteps, examples=15, steps=8)
