"""``"auto"`` after many histories: it fits wherever checkpointing does, and it recovers."""

import gc
import os
import random
import warnings

import pytest
import torch

import transformer_engine.pytorch as te
from tests.offload.shapes import GIB, ON_DEVICE, LanguageModel, Step, fits, outcomes

pytestmark = [
    pytest.mark.simulated,
    pytest.mark.usefixtures("small_device"),
    pytest.mark.filterwarnings("ignore:The room on the device", "error:Offloading is on"),
]
LONG, TOO_LONG = Step(16384), Step(65536)


def with_checkpoints(history, **shape):
    found = outcomes(LanguageModel(checkpoints=True, **shape), history)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return found


def offloaded(**shape):
    model = LanguageModel(**shape)
    return model, te.enable_offload(model, activation_budget="auto")


def figure(handle, name):
    return handle.report().to_dict()[name]


def usual_budget():
    model, handle = offloaded()
    assert all(outcomes(model, [LONG] * 4))
    budget = figure(handle, "budget_bytes")
    del model, handle
    gc.collect()
    return budget


HISTORIES = {
    "a tiny first batch": ([Step(8), *[Step(24576)] * 3], {}),
    "short first batches": ([*[Step(512)] * 4, *[Step(24576)] * 3], {}),
    "lengths that creep up": ([Step(int(4096 * 1.25**n)) for n in range(9)], {}),
    "an earlier peak": ([LONG._replace(spike=7), LONG, LONG, LONG], {"words": 28000}),
    "more in flight": ([*[Step(8192)] * 3, *[Step(8192, in_flight=3)] * 3], {}),
    "state to come": ([LONG, LONG, LONG, *[LONG._replace(updates=True)] * 3], {"depth": 56}),
    "gradients to come": ([LONG._replace(updates=n % 3 == 2) for n in range(7)], {"depth": 44}),
    "quadratic attention": ([Step(n) for n in (1024, 1024, 8192, 8192)], {"heads": 8, "depth": 8}),
    "a retained graph": ([Step(12288, backwards=2, updates=True)] * 3, {"depth": 64}),
    "a neighbour arrives": ([LONG, LONG, LONG, *[LONG._replace(ballast=3)] * 2], {}),
}


@pytest.mark.parametrize(("history", "shape"), HISTORIES.values(), ids=HISTORIES)
def test_it_fits_where_checkpointing_does(history, shape):
    assert all(with_checkpoints(history, **shape))
    assert not all(outcomes(LanguageModel(**shape), history)), "it fits with no help"
    gc.collect()
    assert all(outcomes(offloaded(**shape)[0], history))
    gc.collect()
    te.enable_offload(model := LanguageModel(**shape))
    assert all(outcomes(model, history))


@pytest.mark.parametrize("seed", range(int(os.environ.get("TE_RANDOM_HISTORIES", 4))))
def test_random_histories(seed):
    chance = random.Random(seed)
    shape = {
        "words": chance.choice([64, 8000, 24000]),
        "heads": chance.choice([0, 0, 2]),
        "depth": 12,
    }
    history = []
    while len(history) < 12:
        step = Step(
            tokens=int(2 ** chance.uniform(12, 15.5)) if chance.random() < 0.85 else 8,
            in_flight=chance.choice([1, 1, 1, 2, 3]),
            ballast=chance.choice([0, 0, 0, 1, 3]),
            spike=chance.choice([0, 0, 0, 6]),
            backwards=chance.choice([1, 1, 1, 1, 2]),
        )
        history += [
            step._replace(updates=chance.random() < 0.5) for _ in range(chance.randint(1, 4))
        ]
    theirs, ours = with_checkpoints(history, **shape), outcomes(offloaded(**shape)[0], history)
    assert [step for step, they, we in zip(history, theirs, ours) if they and not we] == []


UPSETS = {
    "running out": [LONG, LONG, TOO_LONG],
    "a search for the batch size": [Step(4 * 65536), Step(2 * 65536), TOO_LONG],
    "short first batches": [Step(8), Step(256), Step(256), Step(256)],
    "a passing allocation": [LONG, LONG, LONG._replace(ballast=3)],
    "some that leave no room": [LONG, LONG, *[LONG._replace(ballast=6), LONG] * 3],
    "one during the first step": [LONG._replace(ballast=3)],
    "a peak between steps": [LONG, LONG._replace(spike=7)],
    "more in flight for a while": [Step(8192, in_flight=3)] * 2,
}


@pytest.mark.parametrize("upset", UPSETS.values(), ids=UPSETS)
def test_the_budget_comes_back(upset):
    usual = usual_budget()
    model, handle = offloaded()
    can_fit = [step.tokens < TOO_LONG.tokens and step.ballast < 6 for step in upset]
    assert outcomes(model, upset) == can_fit
    assert all(outcomes(model, [LONG] * 4))
    assert figure(handle, "budget_bytes") == pytest.approx(usual, rel=0.05)
    assert figure(handle, "peak_resident_bytes") > 0.8 * usual


@pytest.mark.parametrize("where", ["a layer", "the loss", "backward"])
def test_after_running_out_it_plans_for_what_it_did_not_know_of(where):
    def take(*_):
        torch.empty(3 * GIB, dtype=torch.uint8, device="cuda")

    model, handle = offloaded(words=64)
    assert all(outcomes(model, [LONG] * 4))
    before = figure(handle, "peak_resident_bytes")
    if where == "backward":
        model.layers[-1].up.weight.register_hook(take)
    else:
        (model.head if where == "the loss" else model.layers[-1].up).register_forward_hook(take)
    assert outcomes(model, [LONG] * 6) == [False] + [True] * 5
    assert 2 * GIB < figure(handle, "peak_resident_bytes") < before - GIB


def test_failures_that_no_plan_could_prevent_do_not_widen_the_margin():
    usual = usual_budget()
    model, handle = offloaded()
    for _ in range(3):
        assert all(outcomes(model, [LONG] * 2))
        with model.head.register_forward_hook(lambda *_: torch.empty(9 * GIB, **ON_DEVICE)):
            assert outcomes(model, [LONG] * 2) == [False] * 2
    assert all(outcomes(model, [LONG] * 2))
    assert figure(handle, "budget_bytes") == pytest.approx(usual, rel=0.05)


def test_it_keeps_to_the_process_s_fraction(monkeypatch):
    total = torch.cuda.mem_get_info()[1]
    allowed = total - 3 * GIB
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: allowed / total)
    assert all(outcomes(offloaded()[0], [LONG] * 4))
    assert 0.75 * allowed < torch.cuda.max_memory_allocated() < allowed


def report_fragmentation(monkeypatch, gib):
    def in_pieces(device):
        stats = read(device)
        stats["inactive_split_bytes"]["all"]["current"] = int(gib * GIB)
        return stats

    read = torch.cuda.memory_stats_as_nested_dict
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", in_pieces)


@pytest.mark.filterwarnings("ignore:Up to")
@pytest.mark.parametrize(
    ("gib", "microbatches", "words", "times"),
    [(1.5, 2, 16000, 2), (0.1, 2, 16000, 0), (1.5, 1, 16000, 0), (1.5, 2, 64, 0)],
)
def test_the_cache_is_emptied_only_if_gradients_could_split_the_loss_s_blocks(
    monkeypatch, gib, microbatches, words, times
):
    report_fragmentation(monkeypatch, gib)
    model, calls = offloaded(words=words)[0], []
    optimizer = torch.optim.SGD(model.parameters())
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: calls.append(None))
    for _ in range(3):
        calls.clear()
        for left in reversed(range(microbatches)):
            assert fits(model, LONG._replace(updates=not left), optimizer)
    assert len(calls) == times


def test_fragmentation_lowers_the_budget_and_gets_one_piece_of_advice(monkeypatch):
    usual = usual_budget()
    report_fragmentation(monkeypatch, 1.5)
    model, handle = offloaded()
    with pytest.warns(UserWarning, match=r"1\.50? GiB .*expandable_segments") as caught:
        assert all(outcomes(model, [LONG] * 5))
    assert len(caught) == 1 and 0 < figure(handle, "budget_bytes") < usual - GIB


@pytest.mark.parametrize("in_flight", [1, 2])
def test_when_everything_fits_it_is_quiet_and_does_nothing(in_flight):
    model, handle = offloaded()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert fits(model, Step(2048, in_flight))
        assert figure(handle, "pinned_bytes") == figure(handle, "recomputed_bytes") == 0
        assert all(outcomes(model, [Step(2048, in_flight)] * 2))
    assert figure(handle, "pinned_bytes") == 0
    assert figure(handle, "kept_bytes") == figure(handle, "saved_bytes") > GIB / 2
