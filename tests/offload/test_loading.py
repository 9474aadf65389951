"""``torch.load`` straight onto a device that has no room for the file."""

import io

import pytest
import torch
from torch import nn

import transformer_engine.pytorch as te
from tests.offload.state import WEIGHT, WIDE, Deep, all_away, on_host
from tests.offload.stock import start_measuring
from tests.support import DEVICE, assert_same

pytestmark = pytest.mark.cuda


def saved(contents):
    torch.save(contents, file := io.BytesIO())
    file.seek(0)
    return file


def matrices(count):
    return [torch.randn(WIDE, WIDE) for _ in range(count)]


def test_a_file_that_is_larger_than_the_budget_is_offloaded_as_it_is_read():
    contents, budget = matrices(100), start_measuring() + 40 * WEIGHT
    with te.enable_offload(Deep(), device=DEVICE, memory_budget=budget):
        loaded = torch.load(saved(contents), map_location=DEVICE)
        assert all(each.is_cuda for each in loaded)
        assert_same(on_host(loaded), contents)
        assert torch.cuda.max_memory_allocated() <= budget


def test_a_file_that_fits_gives_ordinary_tensors():
    with te.enable_offload(Deep(), device=DEVICE):
        loaded = torch.load(saved(matrices(2)), map_location=DEVICE)
    assert [type(each) for each in loaded] == [torch.Tensor] * 2


class Tagged(torch.Tensor):
    pass


def test_ties_parameters_subclasses_and_storages_load_as_usual():
    tied, weight, tagged, noted, stored = matrices(5)
    noted.note = "kept"
    contents = [tied, tied[1:].t(), nn.Parameter(weight), tagged.as_subclass(Tagged), noted, stored]
    file = saved([*contents, stored._typed_storage(), torch.randn(WIDE, WIDE).cfloat().conj()])
    with all_away(Deep()):
        *loaded, storage, conjugate = torch.load(file, map_location=DEVICE, weights_only=False)
        assert_same(on_host(loaded), on_host(contents))
        assert isinstance(loaded[2], nn.Parameter) and loaded[2].requires_grad
        assert type(loaded[3]) is Tagged and loaded[4].note == "kept" and conjugate.is_conj()
        loaded[0].zero_()
        assert not loaded[1].any()
        assert_same(torch.empty(0, device=DEVICE).set_(storage).cpu(), stored.view(-1))
