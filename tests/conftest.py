"""One suite for three devices: the CPU, simulated CUDA (``-p simcuda``), and a real GPU.

A fourth, nullcuda, computes no values. It runs tests/nullcuda, and nothing else does.
"""

import dataclasses
import gc
import itertools
import os
import sys
import zlib

import pytest
import torch

from tests import cpu_memory
from tests.support import DEVICE, ROOT, simcuda
from transformer_engine.pytorch.offload.plan.records import Bandwidth
from transformer_engine.pytorch.offload.profiling import profile

_ON_NULLCUDA = "NULLCUDA_SM" in os.environ

torch.set_num_threads(1)
if simcuda:  # Triton's interpreter is too slow for more than the tests that ask for it
    os.environ["NVTE_TRITON"] = "0"
elif DEVICE == "cpu":
    cpu_memory.start_counting()
elif not _ON_NULLCUDA:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.allow_tf32 = False

_APPLIES = {
    "cuda": DEVICE == "cuda",
    "simulated": simcuda is not None,
    "cpu": DEVICE == "cpu",
    "anywhere": DEVICE == "cpu",
    "any_architecture": os.environ.get("NULLCUDA_SM") == "90",
}


def _is_for_this_device(path):
    return path.is_relative_to(ROOT / "tests/nullcuda") == _ON_NULLCUDA


def _counts_for_coverage(item):
    """Measuring makes a test a third slower, so the engine's own are measured, on one device."""
    is_random = item.path.name.startswith(("test_interrupts", "test_random"))
    if item.path.parent.name != "offload" or is_random:
        return False
    if item.get_closest_marker("long"):  # a fixed quarter of their cases is enough
        return DEVICE == "cuda" and zlib.crc32(item.nodeid.encode()) % 4 == 0
    return DEVICE == "cuda" or any(item.get_closest_marker(name) for name in ("cpu", "anywhere"))


def pytest_ignore_collect(collection_path):
    return None if _is_for_this_device(collection_path) else True


def pytest_collection_modifyitems(config, items):
    def applies(item):
        marks_apply = all(_APPLIES.get(mark.name, True) for mark in item.iter_markers())
        return marks_apply and _is_for_this_device(item.path)

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)
    if config.pluginmanager.hasplugin("_cov"):
        for item in itertools.filterfalse(_counts_for_coverage, items):
            item.add_marker(pytest.mark.no_cover)


def pytest_unconfigure():
    gc.unfreeze()


_modules_frozen = 0


def freeze_new_modules():
    """Tests collect garbage often, and the modules that have been imported so far are none."""
    global _modules_frozen
    if len(sys.modules) > _modules_frozen + 50:
        for _ in range(8):  # a failed graph takes several rounds, and would be frozen for good
            if not gc.collect():
                break
        gc.freeze()
        _modules_frozen = len(sys.modules)


def pytest_runtest_setup():
    freeze_new_modules()


@pytest.fixture(autouse=True)
def seeded_and_free_of_races():
    torch.manual_seed(0)
    yield
    if simcuda:
        simcuda.configure(simcuda.PROFILES["h100"], compute=True)
        assert simcuda.take_races() == []


@pytest.fixture
def slow_link(monkeypatch):
    """Has the planner believe so, which makes it recompute all that it can on any machine."""
    monkeypatch.setattr(profile, "_link", lambda *_: Bandwidth(1e5, 1e5))


@pytest.fixture
def plenty_of_host_memory(monkeypatch):
    monkeypatch.setenv("NVTE_OFFLOAD_HOST_BUDGET", "1024GiB")
    yield
    gc.collect()


@pytest.fixture
def small_device(plenty_of_host_memory):
    """Leaves 8 GiB free, and computes nothing large."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    room = torch.cuda.memory_reserved() + 8 * 2**30
    simcuda.configure(
        dataclasses.replace(simcuda.PROFILES["h100"], memory_bytes=room), compute=False
    )
