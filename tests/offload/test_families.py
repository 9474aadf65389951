"""Each family of transformers trains under the least budget that it names, with the usual bits."""

import copy
import gc
import re
import warnings

import pytest
import torch

import transformer_engine.pytorch as te
from tests.offload.families import FAMILIES, batch_of, model_of
from tests.offload.state import on_host
from tests.support import DEVICE, MIB, assert_same

pytestmark = [pytest.mark.cuda, pytest.mark.long]  # a process's size is too rough a measure


def train(family, model):
    """Returns the losses and the weights, and the allocator's peak."""
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for step in range(2):
        torch.manual_seed(step)
        loss = model(**batch_of(family, DEVICE)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    peak = torch.cuda.max_memory_allocated()
    return [losses, on_host(dict(model.state_dict()))], peak


def train_within(family, model, budget):
    """Returns the same, and the report."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    model = copy.deepcopy(model)
    with (
        warnings.catch_warnings(),
        te.enable_offload(model, device=DEVICE, memory_budget=budget) as handle,
    ):
        warnings.simplefilter("ignore")
        return *train(family, model), handle.report().to_dict()


@pytest.mark.parametrize("family", FAMILIES)
def test_under_the_least_budget_that_it_names(family):
    model = model_of(family)
    expected, _ = train(family, copy.deepcopy(model).to(DEVICE))
    results, _, report = train_within(family, model, MIB)
    assert_same(results, expected)
    assert report["memory"]["tiles_layers"]
    least = int(re.search(r"can be met is '(\d+)MiB'", str(report["warnings"]))[1]) * MIB

    results, peak, report = train_within(family, model, least)
    assert_same(results, expected)
    assert peak <= least and report["warnings"] == [] and report["exact"]
