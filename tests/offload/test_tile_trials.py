"""Tiles are tried against the whole, and the report says whether the bits are the usual ones."""

import contextlib
import copy
import functools
import warnings

import pytest
import torch
from torch import nn

import transformer_engine.pytorch as te
from tests.offload.tiles import Gated, Tiny, cross_entropy, one_step, tokens
from tests.support import DEVICE, MIB, WIDTH, assert_same, gradients, live_bytes, loss_of, randn
from transformer_engine.pytorch.offload.policy import tile_room
from transformer_engine.pytorch.offload.tiling.program import Program

CLASSES, TOKENS = 2048, 1024
ROOM = 24 * MIB  # in which the loss runs in tiles, and the layers whole
close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-6)


def step(model):
    ids = tokens(1, TOKENS if model.head.out_features == CLASSES else 512)
    loss = cross_entropy(model(ids), ids)
    loss.backward()
    return loss.detach()


def run(model, program=step, room=None, **options):
    """Returns two steps' results, the report's ``exact``, and the warnings about bits."""
    model = copy.deepcopy(model)
    torch.manual_seed(1)
    if room is None and not options:
        return [[program(model), gradients(model)] for _ in range(2)]
    options.setdefault("memory_budget", live_bytes() + (room or 0))
    with warnings.catch_warnings(record=True) as caught, te.enable_offload(model, **options) as on:
        warnings.simplefilter("always")
        results = [[program(model), gradients(model)] for _ in range(2)]
        report = on.report()
    told = [str(each.message) for each in caught if "last bits" in str(each.message)]
    assert ("tiles may have changed" in str(report)) != report.to_dict()["exact"]
    return results, report.to_dict()["exact"], told


def check_exact(model, **options):
    results, is_exact, told = run(model, **options)
    assert_same(results, run(model))
    assert is_exact and not told


@contextlib.contextmanager
def splitting_sums(is_split):
    """Gives ``mm`` cuBLAS's habit of cutting the sum over the classes when the result is small."""

    def mm(left, right):
        pieces = 2 if left.size(1) == CLASSES and 0 < len(left) < TOKENS and is_split(left) else 1
        pairs = zip(left.tensor_split(pieces, 1), right.tensor_split(pieces))
        return functools.reduce(torch.add, [a[None].bmm(b[None])[0] for a, b in pairs])

    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("mm", mm, DEVICE.upper())
        yield


@pytest.fixture
def tile_lengths(monkeypatch):
    """Lists the length of each tile that has run."""
    lengths, run = [], Program.run

    def noting(program, matrices, tile, *rest):
        lengths.append(len(tile))
        return run(program, matrices, tile, *rest)

    monkeypatch.setattr(Program, "run", noting)
    return lengths


@pytest.mark.parametrize(
    "goal",
    [{"memory_budget": MIB}, {"memory_budget": "auto"}, {"memory_budget": None, "num_layers": 1}],
)
def test_the_report_says_exact_if_it_is(goal):
    model = Tiny(Gated)
    check_exact(model, **goal)


@pytest.mark.simulated
class TestALibraryThatSplitsSums:
    def test_no_tile_agrees(self):
        model = Tiny(words=CLASSES)
        with splitting_sums(lambda left: True):
            expected, (results, is_exact, told) = run(model), run(model, room=ROOM)
        close(results, expected)
        assert not torch.equal(*(each[0][1]["embed.weight.grad"] for each in (results, expected)))
        assert not is_exact and len(told) == 1 and "gradient of a matrix product" in told[0]

    def test_a_longer_tile_agrees(self, tile_lengths):
        model = Tiny(words=CLASSES)
        run(model, room=ROOM)
        usual = max(tile_lengths)
        with splitting_sums(lambda left: len(left) <= usual):
            check_exact(model, room=ROOM)
        assert max(tile_lengths) == 2 * usual

    def test_another_setting_agrees(self):
        def may_split(_=None):
            return torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction_split_k

        model = Tiny(words=CLASSES)
        with splitting_sums(may_split):
            check_exact(model, room=ROOM)
        assert may_split()


def test_tiles_that_there_is_no_room_to_try(monkeypatch):
    monkeypatch.setattr(tile_room, "_SLIGHT_TRIAL", 0)
    model = Tiny(words=2000)
    results, is_exact, told = run(model, memory_budget=MIB)
    close(results, run(model))
    assert not is_exact and len(told) == 1 and "no room to try" in told[0]


def test_exact_false_is_reported_with_no_warning():
    assert run(Tiny(), memory_budget=MIB, exact=False)[1:] == (False, [])


def test_a_second_derivative_through_tiles_is_not_called_exact():
    def penalised(model):
        x = randn(256, WIDTH, grad=True)
        loss = loss_of(model(x))
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + 1e3 * slope.square().sum()).backward()
        return slope.detach()

    model = nn.Sequential(*Tiny().layers)
    results, is_exact, told = run(model, penalised, memory_budget=MIB)
    close(results, run(model, penalised))
    assert not is_exact and len(told) == 1 and "second derivative" in told[0]


@pytest.mark.cpu
@pytest.mark.parametrize("threads", [2, 3, 6])
@pytest.mark.parametrize("autocast", [False, True])
def test_on_several_threads_the_bits_are_equal_or_the_report_says_not(threads, autocast, request):
    """Threads share out a GEMM or a sum by its size, so the answer depends on the machine."""
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    model, program = Tiny(Gated), torch.autocast(DEVICE, enabled=autocast)(step)
    expected, (results, is_exact, told) = (
        run(model, program),
        run(model, program, memory_budget=MIB),
    )
    rounded = functools.partial(close, rtol=2e-2, atol=1e-4) if autocast else close
    (assert_same if is_exact else rounded)(results, expected)
    assert len(told) == (not is_exact)


@pytest.mark.cuda
@pytest.mark.parametrize("exact", [True, False])
def test_tiles_do_not_depend_on_what_else_is_in_memory(exact, tile_lengths):
    model, runs, budget = Tiny(words=CLASSES), [], live_bytes() + ROOM
    for ballast in (0, ROOM // 2):
        _held = torch.ones(ballast, dtype=torch.uint8, device=DEVICE)
        tile_lengths.clear()
        runs.append([run(model, memory_budget=budget, exact=exact)[0], sorted({*tile_lengths})])
    assert_same(runs[1], runs[0])
    assert runs[0][1]


def test_a_hook_that_splits_a_gradient_in_two_is_said_to_change_the_rounding():
    def body(self, x):
        gate = self.a(y := self.n(x))
        gate.register_hook(lambda gradient: None)
        return x + self.c(gate.sigmoid() * self.b(y))

    model = Tiny(lambda: Gated(body))
    with pytest.warns(UserWarning) as caught, te.enable_offload(model, memory_budget=MIB) as handle:
        one_step(model)
    assert not handle.report().to_dict()["exact"]
    assert any("a hook on a tiled tensor" in str(each.message) for each in caught)
