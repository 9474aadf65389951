"""The top of a report: what is where, what a step costs, and advice that fits the job."""

import pickle

import pytest
import torch

import transformer_engine.pytorch as te
from tests.offload.shapes import GIB, LanguageModel
from tests.offload.state import WEIGHT, Deep, all_away, train
from tests.support import Offloaded, live_bytes, randn, simcuda, stack
from transformer_engine.common import system
from transformer_engine.common.sizes import format_bytes
from transformer_engine.pytorch.offload.report.advice import JobFacts, advise
from transformer_engine.pytorch.offload.report.whereabouts import Places, Whereabouts
from transformer_engine.pytorch.offload.stores.host_buffers import HostBuffers

pytestmark = pytest.mark.filterwarnings("ignore:Training writes")


def row(report, kind):
    (line,) = [line for line in str(report).split("\n\n")[1].splitlines() if line.startswith(kind)]
    return [line[start : start + 12].strip() for start in (15, 27, 39)]


def test_a_report_has_the_summary_first_and_the_tensors_last():
    runner = Offloaded(stack(), num_layers=2)
    runner(randn()).sum().backward()
    report = runner.context.report()
    cost, where, advice, details, tensors = str(report).split("\n\n")
    assert cost.startswith("The latest forward and backward pass takes") and "saved  " in details
    assert format_bytes(report.to_dict()["offloaded_bytes"]) in where
    assert advice.startswith("Advice:") and report.to_dict()["advice"][0] in advice
    assert "kept in layers" in tensors and str(pickle.loads(pickle.dumps(report))) == str(report)


def test_a_job_that_fits_has_nothing_to_do():
    model = stack()
    with te.enable_offload(model) as handle:
        model(randn()).sum().backward()
    (advice,) = handle.report().to_dict()["advice"]
    assert advice.startswith("Nothing to do")


@pytest.mark.cuda
@pytest.mark.parametrize(("host_budget", "column"), [("1GiB", 1), (0, 2)])
def test_each_kind_is_counted_where_it_is_even_after_removal(host_budget, column):
    model = Deep(depth=4)
    optimizer = torch.optim.AdamW(model.parameters())
    with all_away(model, host_budget=host_budget) as handle:
        train(model, optimizer, 3)
        optimizer.zero_grad()
        during = handle.report()
    for report in (during, handle.report()):
        for kind, copies in (("weights", 1), ("gradients", 1), ("optimizer state", 2)):
            cells = row(report, kind)  # with the embedding, there are nine large weights
            assert cells[column] == format_bytes(9 * copies * WEIGHT) and cells[3 - column] == "-"
    assert ("Raise host_budget" in str(during)) == (host_budget == 0)


@pytest.mark.cuda
def test_state_that_overflows_to_the_disk_against_the_plan_is_warned_of(monkeypatch):
    model = Deep(depth=4)
    optimizer = torch.optim.AdamW(model.parameters())
    with all_away(model, host_budget="1GiB") as handle:
        monkeypatch.setattr(HostBuffers, "_pin", lambda *_: None)  # others have taken the RAM
        with pytest.warns(UserWarning, match="TB a day.* cannot hold all the optimizer state"):
            train(model, optimizer, 3)
        assert not any(handle._driver.engine.fitting.plan.on_disk)
        assert row(handle.report(), "optimizer state")[2] != "-"


@pytest.mark.simulated
@pytest.mark.usefixtures("small_device")
def test_a_larger_batch_is_advised_where_it_helps_and_the_time_is_the_devices():
    def job(tokens, microbatches):
        model = LanguageModel(words=1000, depth=16)
        model.layers[1:].requires_grad_(False)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
        with te.enable_offload(model, memory_budget=budget) as handle:
            for _ in range(4):
                torch.cuda.synchronize()
                start = simcuda.now()
                for _ in range(microbatches):
                    model(tokens).backward()
                optimizer.step()
                optimizer.zero_grad()
            torch.cuda.synchronize()
            seconds, report = simcuda.now() - start, handle.report().to_dict()
        assert report["step_seconds"] == pytest.approx(seconds, rel=0.05)
        return seconds, " ".join(report["advice"])

    budget = live_bytes() + GIB // 4
    simcuda.configure(simcuda.PROFILES["rtx-4090"], compute=False)
    (slow, advice), (fast, later) = job(128, 4), job(512, 1)
    assert "larger batch with fewer gradient accumulation" in advice and fast < slow / 2
    assert "accumulation" not in later and "Raise memory_budget" in later


@pytest.mark.cuda
def test_more_ram_is_advised_if_the_machine_has_none_to_spare(monkeypatch):
    model = Deep(depth=4)
    with all_away(model, host_budget=0) as handle:
        train(model, torch.optim.AdamW(model.parameters()), 3)
        monkeypatch.setattr(system, "available_bytes", lambda: WEIGHT)
        advice = " ".join(handle.report().to_dict()["advice"])
    assert "More RAM" in advice and "host_budget" not in advice


STREAMED = Whereabouts(weights=Places(GIB, 20 * GIB, 0))
ON_DISK = Whereabouts(weights=Places(GIB, 20 * GIB, 40 * GIB))
STATE = Whereabouts(optimizer_state=Places(0, 20 * GIB, 0))
DROPPED = Whereabouts(activations=Places(GIB, GIB, 0), recomputed=50 * GIB)


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("job", "beginnings"),
    [
        (JobFacts(STREAMED, waiting=0.01, microbatches=8), ["Nothing to do"]),
        (JobFacts(STREAMED, has_warnings=True), ["See the warnings"]),
        (JobFacts(STREAMED, is_settled=False), ["Run a few more steps"]),
        (JobFacts(STREAMED, waiting=0.4, microbatches=8), ["Use a larger batch with fewer"]),
        (JobFacts(ON_DISK, waiting=0.01), ["Nothing to do"]),
        (
            JobFacts(ON_DISK, waiting=0.4),
            ["More RAM would help, up to 40.0", "Use a larger batch."],
        ),
        (JobFacts(STATE, stepping=0.5), ["Train on more tokens"]),
        (JobFacts(DROPPED, stepping=0.5), ["Nothing to do"]),
        (JobFacts(DROPPED, recomputing=0.2), ["Use a smaller batch"]),
        (JobFacts(DROPPED, recomputing=0.2, is_one_sequence=True), ["Nothing to do"]),
        (JobFacts(DROPPED, waiting=0.3, may_recompute=False), ["Leave out recompute=False"]),
        (JobFacts(DROPPED, waiting=0.3, loosening="lower num_layers"), ["If memory allows"]),
        (JobFacts(DROPPED, in_tiles=True, has_exact_sums=True), ["exact=False"]),
    ],
)
def test_advice_is_for_what_costs_time(job, beginnings):
    found = advise(job)
    assert len(found) == len(beginnings) and all(map(str.startswith, found, beginnings)), found
