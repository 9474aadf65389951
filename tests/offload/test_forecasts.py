"""A share of the memory stays that share when batches and models differ from what was measured."""

import pytest
import torch
from torch import nn

from tests.support import WIDTH, Block, Hooked, assert_same, loss_of, randn, stack, train
from transformer_engine.pytorch.offload.recompute.verification import Verifier

pytestmark = pytest.mark.filterwarnings("ignore:Offloading is on", "ignore:activation_budget")


class Quadratic(Block):
    def forward(self, x):
        y = self.norm(x)
        return super().forward(x) + torch.softmax(y @ y.mT, -1) @ y


class Experts(nn.Module):
    """Its first expert gets ``share`` of the tokens, and the second the rest."""

    share = 0.5

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(Block(inner=4 * WIDTH) for _ in range(2))

    def forward(self, x):
        parts = x.tensor_split([int(self.share * len(x))])
        return torch.cat([expert(part.sin()) for expert, part in zip(self.experts, parts)])


def step(runner, rows):
    loss_of(runner(randn(rows, WIDTH, grad=True))).backward()
    return runner.report()


def assert_half(report):
    assert report["budget_bytes"] == pytest.approx(report["saved_bytes"] / 2, rel=0.05)
    assert 0.35 < report["peak_resident_bytes"] / report["saved_bytes"] < 0.525


def test_attention_that_grows_with_the_square_of_the_length():
    runner = Hooked(stack(Quadratic, 8), activation_budget="50%")
    for _ in range(2):
        step(runner, 1024)
    for rows in (1900, 600, 1400):
        assert_half(step(runner, rows))


def test_experts_whose_routing_changes(monkeypatch):
    runner = Hooked(stack(Experts, 8), activation_budget="50%")
    for _ in range(2):
        step(runner, 4096)
    for share in (0.2, 0.8, 0.35):
        monkeypatch.setattr(Experts, "share", share)
        assert_half(step(runner, 4096))


@pytest.mark.parametrize("first", [1, 8, 300])
def test_a_tiny_first_batch(first):
    runner = Hooked(stack(count=8), activation_budget="50%")
    for rows in (first, first, 4096, 4096):
        report = step(runner, rows)
        assert rows == first or report["peak_resident_bytes"] < 0.525 * report["saved_bytes"]
    assert_half(step(runner, 4096))


def test_layers_whose_lengths_differ_from_each_other():
    class Doubles(Block):
        times = 1

        def forward(self, x):
            return super().forward(x).repeat(self.times, 1)

    model = stack(Doubles, 8)
    runner = Hooked(model, activation_budget="50%")
    for _ in range(2):
        step(runner, 1024)
    model[1].times = 2
    assert_half(step(runner, 1024))


def test_the_model_may_change_any_number_of_times():
    model = stack(count=8)
    runner = Hooked(model, activation_budget="50%")
    for change in range(1, 8):
        for block in model:  # each change saves other tensors than any before it
            block.mlp[1] = nn.Sequential(*[nn.Identity()] * 3 * change, nn.GELU(), nn.Tanh())
        for _ in range(3):
            step(runner, 1024)
        assert_half(step(runner, 1024))


def test_a_model_that_changes_back_and_forth_is_not_measured_again():
    model = stack(count=8)
    runner = Hooked(model, activation_budget="50%")
    for number in range(14):
        model.requires_grad_(number % 2 == 0)
        report = step(runner, 1024)
        if number >= 6:
            assert_half(report)


def test_a_model_that_never_repeats_itself_still_trains_within_its_bytes():
    class Restless(Block):
        calls = 0

        def forward(self, x):
            self.calls += 1
            self.mlp[1] = nn.Sequential(*[nn.Identity()] * self.calls, nn.GELU(), nn.Tanh())
            return super().forward(x)

    model, x = stack(Restless, 6), randn()
    expected = train(Hooked(model), x, 10).results
    runner = Hooked(model, activation_budget="4MiB")
    assert_same(train(runner, x, 10).results, expected)
    assert runner.report()["peak_resident_bytes"] <= 4 * 2**20


def test_replays_that_were_slow_only_while_the_device_was_cold(monkeypatch, slow_link):
    def recomputed_after(cold_steps):
        runner = Hooked(stack(count=8), activation_budget="50%")
        for number in range(4):
            delay = 1e3 * (number < cold_steps)
            monkeypatch.setattr(Verifier, "_seconds", lambda *a, d=delay: seconds(*a) + d)
            report = step(runner, 1024)
        return report["recomputed_bytes"] / report["saved_bytes"]

    seconds = Verifier._seconds
    assert recomputed_after(cold_steps=4) == 0 and recomputed_after(cold_steps=1) > 0.4
