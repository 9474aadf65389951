"""Forward-only models give up the device while another trains, and generation borrows its room."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import transformer_engine.pytorch as te
from tests.offload.state import WEIGHT, WIDE, Deep, all_away, batch, on_host, train
from tests.offload.stock import start_measuring, wide_model
from tests.support import DEVICE, Block, assert_same, simcuda
from transformer_engine.pytorch.offload.plan.placement import OffloadableBytes, keep, place

allocated = torch.cuda.memory_allocated


@contextlib.contextmanager
def crossings():
    """Yields a dict that ends up with the weights' worth that went each way over the link."""
    found = {}
    with simcuda.trace() as spans:
        yield found
    for way in ("to_device", "to_host"):
        found[way] = sum(span.bytes for span in spans if span.engine == way) // WEIGHT


# Forward-only models


class Teacher(nn.Module):
    """Has eight weights' worth outside its layers, and two in each."""

    def __init__(self, depth=12):
        super().__init__()
        self.embed = nn.Embedding(4 * WIDE, WIDE)
        self.layers = nn.ModuleList(Block(WIDE, WIDE) for _ in range(depth))
        self.head = nn.Linear(WIDE, 4 * WIDE, bias=False)

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class Distilling(nn.Module):
    def __init__(self, way="frozen", teacher_first=True):
        super().__init__()
        self.student = Deep(depth=8)
        self.teachers = [Teacher().requires_grad_(not way.startswith("frozen"))]
        self.way, self.teacher_first = way, teacher_first

    def ask(self, ids):
        casting = torch.autocast(DEVICE, torch.bfloat16, enabled=self.way == "autocast")
        with torch.set_grad_enabled(self.way == "frozen, with grad mode on"), casting:
            return self.teachers[0](ids).float().std()

    def forward(self, ids):
        if self.teacher_first:
            return self.ask(ids) * self.student(ids)
        return self.student(ids) * self.ask(ids)

    def train_for(self, steps, rows):
        torch.manual_seed(1)
        return train(self, torch.optim.AdamW(self.parameters()), steps, 1, rows=rows)

    def untouched(self, steps, rows):
        twin = copy.deepcopy(self).to(DEVICE)
        twin.teachers[0].to(DEVICE)
        return twin.train_for(steps, rows)


WAYS = "frozen", "frozen, with grad mode on", "only under no_grad", "autocast"


@pytest.mark.cuda
@pytest.mark.parametrize("teacher_first", [True, False])
@pytest.mark.parametrize("way", WAYS)
def test_an_idle_teacher_holds_nothing_and_the_student_keeps_its_state(way, teacher_first):
    pair = Distilling(way, teacher_first)
    expected = pair.untouched(3, rows=WIDE)
    before = start_measuring()
    budget = before + 110 * WEIGHT
    te.enable_offload(pair.teachers[0], device=DEVICE, memory_budget=budget)
    handle = te.enable_offload(pair.student, device=DEVICE, memory_budget=budget)
    assert_same(pair.train_for(3, rows=WIDE), expected)
    assert torch.cuda.max_memory_allocated() <= budget
    assert handle.report().to_dict()["memory"]["streamed_optimizer_bytes"] == 0
    pair.zero_grad()
    assert allocated() - before < sum(p.nbytes for p in pair.parameters()) + WEIGHT


@pytest.mark.cuda
def test_a_teacher_stays_while_there_is_room():
    pair = Distilling()
    handles = [te.enable_offload(m, device=DEVICE) for m in (*pair.teachers, pair.student)]
    pair.train_for(2, rows=WIDE)
    assert all(type(weight) is nn.Parameter for weight in pair.teachers[0].parameters()) and handles


@pytest.mark.simulated
def test_a_teachers_weights_cross_the_link_once_and_only_when_it_runs():
    pair = Distilling()
    budget = start_measuring() + 110 * WEIGHT
    for model in (*pair.teachers, pair.student):
        te.enable_offload(model, device=DEVICE, memory_budget=budget)
    pair.train_for(2, rows=WIDE)
    with crossings() as found:
        pair.ask(batch(WIDE))
    assert found == {"to_device": 32, "to_host": 0}


@pytest.mark.filterwarnings("ignore:.*memory_budget")
def test_an_idle_teacher_may_be_read_written_trained_and_removed():
    def program(pair, remove):
        (teacher,), seen = pair.teachers, [pair.train_for(1, 16)]
        with torch.no_grad():
            teacher.head.weight.mul_(2)
            seen += [F.linear(teacher.embed(batch()), teacher.head.weight), pair.ask(batch())]
        seen.append(on_host(teacher.state_dict()))
        teacher.requires_grad_(True)(batch()).square().mean().backward()
        seen.append([weight.grad for weight in teacher.parameters()])
        remove()
        return on_host([seen, pair.train_for(1, 16)])

    pair = Distilling()
    twin = copy.deepcopy(pair).to(DEVICE)
    twin.teachers[0].to(DEVICE)
    with all_away(pair.student), all_away(pair.teachers[0]) as handle:
        assert type(pair.teachers[0].head.weight) is not nn.Parameter
        assert_same(program(pair, handle.remove), program(twin, lambda: None))


@pytest.mark.anywhere
def test_what_crosses_the_link_least_goes_first():
    own, none = [4] * 4 + [0] * 4, [0] * 4
    sizes = OffloadableBytes(
        [0] * 8, own, own, 32, 16, forward_only=none + [10] * 4, idle_outside=20
    )
    some, all_of_it, more = (place(sizes, lacking)[0] for lacking in (15, 50, 70))
    assert (len(some.frozen), some.idle_outside, some.state) == (2, False, 0)
    assert (all_of_it.frozen, all_of_it.idle_outside, all_of_it.state) == ({4, 5, 6, 7}, True, 0)
    assert (more.state, more.gradients) == (10, set())


# Generation


@pytest.mark.anywhere
def test_kept_layers_leave_room_for_two_on_their_way_unless_all_stay():
    kept = [keep([10] * 8 + [0], room) for room in (-5, 29, 30, 79, 80)]
    assert list(map(len, kept)) == [0, 0, 1, 5, 8] and kept[2] < kept[3]


class Sampler:
    """A Llama of 56 weights' worth, of which training leaves room for few."""

    def __init__(self, room=None):
        self.model = model = wide_model(8).requires_grad_(False)
        model.model.layers[0].mlp.up_proj.requires_grad_(True)
        self.optimizer = torch.optim.AdamW(model.model.layers[0].mlp.up_proj.parameters())
        if room is not None:
            self.budget = start_measuring() + room * WEIGHT
            te.enable_offload(model, device=DEVICE, memory_budget=self.budget)
        model.to(DEVICE)

    def step(self):
        ids = torch.randint(64, (1, 256), device=DEVICE)
        loss = self.model(input_ids=ids, labels=ids).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def settled(self):
        """Trains until its plan goes by what was measured."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "A step took")
            self.step(), self.step()
        torch.cuda.reset_peak_memory_stats()
        return self

    def generate(self, tokens, rows=1, use_cache=True):
        prompt = torch.randint(3, 64, (rows, 2), device=DEVICE)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        return self.model.generate(prompt, do_sample=True, use_cache=use_cache, **lengths).cpu()

    def streamed_for_each_token(self, *args, **kwargs):
        found, tracing = [], contextlib.ExitStack()
        with (
            self.model.register_forward_pre_hook(
                lambda *_: found.append(tracing.enter_context(crossings())), prepend=True
            ),
            self.model.register_forward_hook(lambda *_: tracing.close()),
        ):
            self.generate(*args, **kwargs)
        return [sum(each.values()) for each in found]


@pytest.mark.simulated
@pytest.mark.parametrize("use_cache", [True, False])
def test_generation_keeps_weights_in_trainings_room_and_gives_it_back(use_cache):
    sampler = Sampler(room=70).settled()
    between_steps = allocated()
    first, _, *later = sampler.streamed_for_each_token(4, use_cache=use_cache)
    assert first >= 21 and later == [0, 0]
    if use_cache:  # what follows may be no model of ours
        assert allocated() < between_steps + WEIGHT
    sampler.step()
    assert (
        allocated() < between_steps + WEIGHT and torch.cuda.max_memory_allocated() <= sampler.budget
    )


@pytest.mark.simulated
def test_the_weights_make_way_as_the_cache_grows():
    sampler = Sampler(room=70).settled()
    streamed = sampler.streamed_for_each_token(8, rows=16)[2:]
    assert streamed == sorted(streamed) and streamed[0] < streamed[-1]
    sampler.step()
    assert torch.cuda.max_memory_allocated() <= sampler.budget


@pytest.mark.filterwarnings("ignore:.*memory_budget")
def test_generation_between_steps_changes_no_result():
    def program(room):
        torch.manual_seed(0)
        sampler, seen = Sampler(room), []
        for use_cache in (False, True):
            seen += [sampler.step(), sampler.generate(3, use_cache=use_cache)]
            with torch.no_grad():  # as merging an adapter does, while the weight may be kept
                for layer in sampler.model.model.layers:
                    layer.mlp.down_proj.weight.mul_(1.5)
        return [*seen, sampler.step()]

    assert_same(program(70), program(None))


@pytest.mark.cuda
@pytest.mark.parametrize("ending", ["another model", "an optimizer's step", "a move to the CPU"])
def test_a_loan_with_no_cache_ends_when_anything_else_needs_the_device(ending):
    sampler, other = Sampler(room=70), Deep(lambda: Block(WIDE, 1), depth=2)
    te.enable_offload(other, device=DEVICE)
    sampler.settled()
    between_steps = allocated()
    sampler.generate(3, use_cache=False)
    assert allocated() > between_steps + 7 * WEIGHT
    with torch.no_grad():
        {
            "another model": lambda: other(batch()),
            "an optimizer's step": sampler.optimizer.step,
            "a move to the CPU": sampler.model.cpu,
        }[ending]()
    assert allocated() < between_steps + WEIGHT
