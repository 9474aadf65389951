"""Budgets: that they hold, from the first step on, and that the plan is a good one."""

import dataclasses
import json
import re
import warnings

import numpy as np
import pytest
import torch

import transformer_engine.pytorch as te
from tests.support import (
    DEVICE,
    MIB,
    WIDTH,
    Hooked,
    Offloaded,
    check_offloading,
    gpt_layer,
    live_bytes,
    loss_of,
    randn,
    simcuda,
    stack,
)
from transformer_engine.common import system
from transformer_engine.pytorch.offload.plan import goals, planner

pytestmark = pytest.mark.filterwarnings("ignore:Offloading is on")


def mlps(count=8):
    return stack(lambda: te.LayerNormMLP(WIDTH, 128), count)  # each saves 1.5 MiB


def actions(report):
    return [(row["layer"], row["name"], row["action"]) for row in report["tensors"]]


@pytest.mark.long
@pytest.mark.parametrize("via", [Offloaded, Hooked])
@pytest.mark.parametrize("in_flight", [1, 3, 5])
def test_bytes_hold_from_the_first_step_over_all_microbatches(via, in_flight):
    runner, budget = via(mlps(), activation_budget=5 * MIB), 5 * MIB
    loss_of(mlps(1)(randn())).backward()  # libraries allocate on their first use
    for _ in range(4):
        before = live_bytes()
        losses = [runner(randn()).sum() for _ in range(in_flight)]
        assert live_bytes() - before < budget + MIB
        losses[0].backward(retain_graph=True)
        assert live_bytes() - before < budget + 2 * MIB
        for loss in losses:
            loss.backward()
        assert runner.report()["peak_resident_bytes"] <= budget


def test_a_share_holds_as_the_length_changes_without_starting_over():
    runner = Offloaded(mlps(), activation_budget=0.4)
    for _ in range(2):
        loss_of(runner(randn())).backward()
    for rows in (1024, 3000, 700, 2000, 1024):
        loss_of(runner(randn(rows, WIDTH))).backward()
        report = runner.report()
        assert report["budget_bytes"] is not None, "this step measured the model again"
        assert 0.3 < report["peak_resident_bytes"] / report["saved_bytes"] <= 0.4001


def test_bytes_hold_when_tensors_do_not_grow_in_proportion():
    def layer(x):
        return x.sin() + (fixed + x.mean()).sin().mean()

    fixed, runner = randn(8192, WIDTH), Offloaded([layer] * 6, activation_budget=5 * MIB)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for rows in (512, 512, 512, 4096):
            runner(randn(rows, WIDTH, grad=True)).sum().backward()
            assert runner.report()["peak_resident_bytes"] <= 5 * MIB


def test_graphs_that_were_dropped_do_not_inflate_a_share():
    runner = Offloaded(mlps(), activation_budget="30%")
    for _ in range(3):
        assert len([runner(randn()) for _ in range(4)]) == 4
        loss_of(runner(randn())).backward()
    assert runner.report()["budget_bytes"] <= 0.3 * runner.report()["saved_bytes"]


def test_the_plan_settles_in_three_steps(monkeypatch):
    runner, seen = Offloaded(mlps(), activation_budget="30%"), []
    for step in range(6):
        loss_of(runner(randn())).backward()
        seen.append(actions(runner.report()))
        if step == 2:
            monkeypatch.setattr(planner, "fastest_within", None)
    assert seen[2:] == [seen[2]] * 4


def test_a_changed_model_is_profiled_again():
    model = mlps().requires_grad_(False)
    runner = Offloaded(model, activation_budget="50%")
    measured = []
    for trained in [False] * 3 + [True] * 4:
        model.requires_grad_(trained)
        loss_of(runner(randn(grad=True))).backward()
        measured.append(runner.report()["budget_bytes"] is None)
    # The first step after the change finds out when a layer has run, too late to measure that one.
    assert measured == [True, False, False, True, True, False, False]
    report = runner.report()
    assert report["budget_bytes"] == pytest.approx(report["saved_bytes"] / 2, rel=0.01)


@pytest.mark.parametrize("budget", [0, MIB, "2%"])
def test_a_budget_under_one_layer_warns_once_and_names_one_that_works(budget):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = check_offloading(mlps(4), randn(), steps=4, activation_budget=budget)
        assert len(caught) == 1 and report["peak_resident_bytes"] < 1.6 * MIB
        least = re.search(r"'(\d+MiB)'", str(caught[0].message))[1]
        check_offloading(mlps(4), randn(), activation_budget=least)
        assert len(caught) == 1 and least == "2MiB"


def test_the_warning_says_when_it_is_mostly_tensors_that_cannot_move():
    model = stack(lambda: te.LayerNormMLP(WIDTH, 256), 12)
    with pytest.warns(UserWarning, match="small or held tensors"):
        loss_of(Hooked(model, activation_budget=0)(randn(400, WIDTH))).backward()


def test_recompute_can_be_turned_off():
    report = check_offloading(mlps(), randn(), steps=1, activation_budget="30%", recompute=False)
    assert report["recomputed_bytes"] == 0


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_gqa_groups": 2, "fuse_qkv_params": True},
        {"qk_norm_type": "RMSNorm", "qk_norm_before_rope": True},
        {"output_layernorm": True},
    ],
    ids=str,
)
def test_nearly_all_of_a_transformer_layer_replays_bit_for_bit(options):
    class WithRope(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = gpt_layer(**options)

        def forward(self, x):
            return self.layer(x, rotary_pos_emb=te.RotaryPositionEmbedding(16)(32))

    report = check_offloading(
        stack(WithRope, 3), randn(32, 32, WIDTH), steps=1, activation_budget="auto"
    )
    assert report["recomputed_bytes"] > 0.8 * report["saved_bytes"]


@pytest.mark.cpu
def test_auto_fits_what_the_process_has_room_for(monkeypatch):
    monkeypatch.setattr(system, "available_bytes", lambda: 0)
    with pytest.warns(UserWarning, match="room on the device"):
        report = check_offloading(mlps(), randn(), activation_budget="auto")
    assert report["peak_resident_bytes"] < 2 * MIB


def full_size(count=12):
    simcuda.configure(compute=False)
    options = {
        "params_dtype": torch.bfloat16,
        "attn_input_format": "bshd",
        "hidden_dropout": 0,
        "attention_dropout": 0,
    }
    return stack(lambda: te.TransformerLayer(2048, 8192, 16, **options), count)


@pytest.mark.simulated
@pytest.mark.usefixtures("plenty_of_host_memory")
class TestAtFullSize:
    @pytest.mark.parametrize("stale_peak", [False, True])
    def test_auto_trains_what_does_not_fit_as_optimizer_state_appears(self, stale_peak):
        model, x = full_size(), randn(4, 2048, 2048, dtype=torch.bfloat16)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        room = torch.cuda.memory_reserved() + 5.5 * 2**30
        simcuda.configure(
            dataclasses.replace(simcuda.PROFILES["h100"], memory_bytes=room), compute=False
        )
        if stale_peak:
            with pytest.raises(torch.OutOfMemoryError):
                model(x)
        runner, optimizer = (
            Hooked(model, activation_budget="auto"),
            torch.optim.AdamW(model.parameters(), foreach=False),
        )
        budgets = []
        for step in range(6):
            runner(x).backward(x)
            if step >= 2:  # gradients accumulate first, so the state comes after the plan
                optimizer.step()
                optimizer.zero_grad()
            budgets.append(runner.report()["budget_bytes"])
        assert budgets[-1] < budgets[1]

    def test_more_slowdown_buys_less_memory_with_the_cheapest_replays_first(self):
        model, x, reports = full_size(), randn(4, 2048, 2048, dtype=torch.bfloat16), []
        for slowdown in (0, 0.01, 0.1):
            runner = Offloaded(model, max_slowdown=slowdown)
            for _ in range(3):
                runner(x).backward(x)
            reports.append(runner.report())
        replayed = [
            {name.split(".")[-1] for _, name, action in actions(r) if action == "recompute"}
            for r in reports
        ]
        assert replayed[0] == set() and replayed[1] <= {"ln_out", "act_out"} < replayed[2]
        peaks = [report["peak_resident_bytes"] for report in reports]
        assert reports[0]["saved_bytes"] > peaks[0] > peaks[1] > peaks[2]
        assert reports[0]["send_bytes_per_second"] == pytest.approx(52e9, rel=0.02)

    def test_a_link_too_slow_to_hide_anything_is_explained(self):
        model, x = full_size(2), randn(4, 2048, 2048, dtype=torch.bfloat16)
        simcuda.configure(
            dataclasses.replace(simcuda.PROFILES["h100"], link_bytes_per_second=1e6), compute=False
        )
        runner = Offloaded(model, max_slowdown=0.0)
        with pytest.warns(UserWarning, match="within max_slowdown=0"):
            for _ in range(2):
                runner(x).backward(x)


class TestReport:
    @pytest.fixture
    def report(self):
        runner = Offloaded(stack(gpt_layer), activation_budget="50%")
        for _ in range(2):
            loss_of(runner(randn(32, 32, WIDTH))).backward()
        return runner.context.report()

    def test_the_dict_adds_up(self, report):
        data = json.loads(json.dumps(report.to_dict()))
        assert data["schema_version"] == 1 and data["device"].startswith(DEVICE)
        moved = [row["bytes"] for row in data["tensors"] if row["action"] == "offload"]
        assert data["offloaded_bytes"] == sum(moved)
        assert (
            data["saved_bytes"]
            == data["kept_bytes"] + data["offloaded_bytes"] + data["recomputed_bytes"]
        )
        assert data["freed_bytes"] > 0 and data["stall_seconds"] >= 0

    def test_the_table_names_tensors_and_layers(self, report):
        assert re.search(r"layernorm_mlp.fc1_out +512.0 KiB +\S*3 ", str(report))

    def test_the_picture(self, report, tmp_path):
        pytest.importorskip("matplotlib")
        memory, lanes = report.plot(tmp_path / "step.png").axes
        assert "budget" in memory.get_legend_handles_labels()[1] and len(lanes.collections) >= 4
        assert (tmp_path / "step.png").read_bytes().startswith(b"\x89PNG")
        with pytest.raises(RuntimeError, match="nothing to draw"):
            te.get_cpu_offload_context()[0].report().plot()


@pytest.mark.anywhere
class TestAsPeopleTypeThem:
    @pytest.mark.parametrize(
        ("typed", "nbytes"),
        [
            ("12GiB", 12 * 2**30),
            ("12 gb", 12 * 10**9),
            (" 1.5\u00a0GIB\n", 3 * 2**29),
            (".5 tb", 5 * 10**11),
            ("2e3 MB", 2 * 10**9),
            ("2_000_000", 2 * 10**6),
            ("3000000 bytes", 3 * 10**6),
            ("20Gi", 20 * 2**30),
            ("512 mi", 2**29),
            ("0.125 GiB", 2**27),
            ("1.5000GiB", 3 * 2**29),
            (20e9, 20 * 10**9),
            ("2.5e10", 25 * 10**9),
            (0.9 * 24 * 2**30, 23192823398),
            (str(0.9 * 24 * 2**30), 23192823398),
            (np.float32(2**30), 2**30),
            (np.int64(2**30), 2**30),
            (2**20, 2**20),
            (0, 0),
        ],
    )
    def test_bytes(self, typed, nbytes):
        assert goals.parse_budget(typed) == goals.Goal(nbytes)
        assert goals.parse_memory_budget(typed).limit(0) == nbytes
        context, _ = te.get_cpu_offload_context(True, host_budget=typed)
        assert repr(context._engine.settings.host_budget) == repr(nbytes)

    def test_shares_and_auto(self):
        assert {goals.parse_budget(typed) for typed in ("40%", " 40 % ", 0.4, "0.4")} == {
            goals.Goal(share=0.4)
        }
        assert goals.parse_budget(" Auto ") == goals.AUTO
        assert {goals.parse_slowdown(typed).slowdown for typed in ("3%", 0.03, "0.03")} == {0.03}

    @pytest.mark.parametrize(
        ("typed", "message"),
        [
            ("12G", "ambiguous. Write '12GiB'"),
            ("1,5 GB", "ambiguous"),
            (12, "probably a mistake"),
            ("12", "probably a mistake"),
            (-1, "probably a mistake"),
            ("24.000 MB", "ambiguous.*Write 24000 for thousands, or 24.0000 for decimals"),
            ("1.500GiB", "ambiguous"),
            (12.0, "read as a share"),
            (-12e9, "read as a share"),
            (float("inf"), "more than any machine has"),
            ("1e308 TiB", "more than any machine has"),
            (10**400, "more than any machine has"),
            ("9" * 5000, "not an amount"),
            ("140%", "read as a share"),
            (float("nan"), "read as a share"),
            ("12 gigs", "known unit"),
            ("", "not an amount"),
            ("-1GB", "not an amount"),
            (True, "must be a number"),
        ],
        ids=lambda value: str(value)[:12],
    )
    @pytest.mark.parametrize("name", ["activation_budget", "memory_budget", "host_budget"])
    def test_budgets_that_are_refused(self, name, typed, message):
        with pytest.raises((TypeError, ValueError), match=f"{name}.*{message}"):
            te.enable_offload(stack(), **{name: typed})

    @pytest.mark.parametrize("typed", [3, -0.1, float("inf"), "3", "fast", True])
    def test_slowdowns_that_are_refused(self, typed):
        with pytest.raises((TypeError, ValueError), match="max_slowdown"):
            te.get_cpu_offload_context(True, max_slowdown=typed)
