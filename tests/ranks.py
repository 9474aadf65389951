"""Runs a module's scenarios in real processes on loopback, and reports each as a test."""

import gc
import json
import os
import subprocess
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support import DEVICE, environment, python_command, simcuda


def skip_without_gpus(count):
    if DEVICE == "cuda" and not simcuda and torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")


def torchrun(count, *arguments):
    skip_without_gpus(count)
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*launcher, *loopback, "--no-python", *python_command(), *map(str, arguments)],
        env=environment(GLOO_SOCKET_IFNAME="lo"),
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done.stdout


def scenario_test(module, scenarios, count=2):
    """A test with a case for each scenario. The first starts the ranks, for all the selected."""
    outcomes = []

    @pytest.mark.parametrize("name", scenarios)
    def test(name, tmp_path, request):
        if not outcomes:
            skip_without_gpus(count)
            outcomes.append({})  # if the ranks die, the other cases must not start them again
            cases = [item for item in request.session.items if getattr(item, "obj", None) is test]
            torchrun(count, "-m", module, tmp_path, *(c.callspec.params["name"] for c in cases))
            files = (tmp_path / f"{rank}.json" for rank in range(count))
            outcomes[:] = [json.loads(file.read_text()) for file in files]
        failure = "".join(rank.get(name, "did not run") for rank in outcomes)
        assert not failure, failure

    return test


def serve(scenarios):
    """The other side of ``scenario_test``, in each rank."""
    from tests import conftest  # which also sets the threads and determinism

    warnings.simplefilter("ignore")
    # Or Gloo's thread preempts the holder of a lock on a busy machine, and then spins on that lock.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", timeout=timedelta(seconds=90))
    outcomes = {}
    for name in sys.argv[2:] or scenarios:
        conftest.freeze_new_modules()
        torch.manual_seed(0)
        try:
            scenarios[name]()
            outcomes[name] = "\n".join(simcuda.take_races()) if simcuda else ""
        except Exception:
            outcomes[name] = traceback.format_exc()
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    gc.collect()  # a DDP that is the last to hold the group can deadlock with Gloo's thread
    dist.barrier()
    dist.destroy_process_group()
