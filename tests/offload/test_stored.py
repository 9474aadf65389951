"""What a release pickled of the engine still loads, wherever its classes live now."""

import pytest
import torch

import transformer_engine.pytorch as te
from tests.support import ROOT, run_python

pytestmark = pytest.mark.anywhere
DATA = ROOT / "tests/data"


def test_a_model_a_context_and_a_report_load_in_a_process_that_has_not_imported_us():
    run_python(
        "-c",
        f"""
import torch
stored = torch.load({str(DATA / "offloaded_model_0.1.pt")!r}, weights_only=False)
with stored["context"]:
    y = stored["sync"](stored["model"](stored["x"]))
torch.testing.assert_close(y, stored["y"])
assert stored["report"].to_dict() == stored["figures"] and "small tensors" in str(stored["report"])
""",
    )


def test_a_model_with_the_hooks_of_memory_budget_loads_moves_and_trains():
    run_python(
        "-c",
        f"""
import torch
stored = torch.load({str(DATA / "offloaded_model_format_2.pt")!r}, weights_only=False)
model, x = stored["model"], stored["x"]
torch.testing.assert_close(model(x), stored["y"])
model.double()(x.double()).sum().backward()
assert all(each.grad.dtype == torch.float64 for each in model.parameters())
""",
    )


def test_allowing_the_context_class_allows_its_released_name():
    with torch.serialization.safe_globals([te.cpu_offload.OffloadContext]):
        stored = torch.load(DATA / "offload_context_0.1.pt", weights_only=True)
    assert isinstance(stored["context"], te.cpu_offload.OffloadContext)
