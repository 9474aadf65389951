"""Implements ``te-offload demo``, which runs the same training three ways.

It shows their losses, memory and time side by side.
"""

import gc
import importlib.util
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from .. import pytorch as te
from ..common import system
from ..common.sizes import format_bytes
from . import gpt

_SETTLING_STEPS = 2
_SHARE_OF_THE_GROWTH = 0.5
_LOSSES_SHOWN = 8
_PICTURE_FORMATS = ".png", ".svg", ".pdf", ".jpg"


@dataclass(frozen=True)
class Job:
    corpus: bytes
    steps: int
    fp8: bool
    budget: str
    offload_dir: Path | None
    picture: Path


class Outcome(NamedTuple):
    losses: list[float]
    peak_bytes: int
    seconds: float
    report: str


def check_picture_path(path: Path) -> None:
    if path.suffix.lower() not in _PICTURE_FORMATS or path.is_dir():
        raise ValueError(f"--picture must name a file that ends in {', '.join(_PICTURE_FORMATS)}.")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise OSError(
            f"cannot write {path}. Give --picture a file in a directory you may write to."
        )


def run(job: Job) -> int:
    """Runs the demo, and returns the exit status, which is 1 if offloading changed a loss."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size = gpt.FOR_GPU if device == "cuda" else gpt.FOR_CPU
    print(
        f"Training a GPT of {size.layers} layers, hidden size {size.hidden}, on {size.batch} x "
        f"{size.sequence} bytes of text a step, on {device}{' in FP8' if job.fp8 else ''}.",
        flush=True,
    )
    train = _train if device == "cuda" else _train_in_fresh_process
    # With `disable=None`, there is a bar only on a terminal.
    with tqdm(total=job.steps * 3, unit="step", leave=False, disable=None) as bar:
        outcomes = {"off": train(job, size, device, {}, bar.update)}
        way: dict[str, Any] = {"activation_budget": job.budget}
        outcomes["activation_budget"] = train(job, size, device, way, bar.update)
        way = {"room": int(_SHARE_OF_THE_GROWTH * outcomes["off"].peak_bytes)}
        outcomes["memory_budget"] = train(job, size, device, way, bar.update)
    print(
        f"\nactivation_budget is {job.budget}. memory_budget allows the whole step "
        f"{_SHARE_OF_THE_GROWTH:.0%} of the first run's growth."
    )
    print(_table(outcomes, device))
    first, *_, last = outcomes.values()
    is_same = all(outcome.losses == first.losses for outcome in outcomes.values())
    print(f"\nAll {job.steps} losses are identical." if is_same else "\nTHE LOSSES DIFFER.")
    print(f"\nThe last step with memory_budget:\n{last.report}")
    return 0 if is_same else 1


def _train(
    job: Job, size: gpt.Size, device: str, way: dict[str, Any], tick: Callable[[], Any]
) -> Outcome:
    """Trains once, and returns the outcome.

    ``way`` has options of ``enable_offload``, or else the ``room`` that a step may grow by.
    """
    if device == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
    trainer = gpt.Trainer(job.corpus, size, device, job.fp8)
    before = torch.cuda.memory_allocated() if device == "cuda" else system.resident_bytes()
    options = {"memory_budget": before + way["room"]} if "room" in way else way
    handle = None
    if options:
        handle = te.enable_offload(trainer.model, offload_dir=job.offload_dir, **options)
    losses, seconds = [], []
    for index in range(job.steps):
        start = time.perf_counter()
        losses.append(trainer.step(index))
        seconds.append(time.perf_counter() - start)
        tick()
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else system.peak_resident_bytes()
    report = _describe(handle.report(), job.picture) if handle and "room" in way else ""
    return Outcome(
        losses, peak - before, statistics.median(seconds[_SETTLING_STEPS:] or seconds), report
    )


def _describe(report: Any, picture: Path) -> str:
    if importlib.util.find_spec("matplotlib") is None:
        return f"{report}\n\nFor a picture of it: pip install matplotlib"
    report.plot(picture)
    return f"{report}\n\nIts picture is in {picture}."


def _train_in_fresh_process(
    job: Job, size: gpt.Size, device: str, way: dict[str, Any], tick: Callable[[], Any]
) -> Outcome:
    """Runs ``_train`` in a new process, because a process's peak memory never goes down."""
    processes = multiprocessing.get_context("spawn")
    inbox, outbox = processes.Pipe(duplex=False)
    worker = processes.Process(target=_work, args=(outbox, job, size, device, way), daemon=True)
    worker.start()
    outbox.close()
    try:
        while (message := inbox.recv()) is None:
            tick()
    except EOFError:
        raise OSError("the training process died, perhaps for lack of memory.") from None
    if isinstance(message, OSError):
        raise message
    worker.join()
    return message


def _work(outbox: Any, job: Job, size: gpt.Size, device: str, way: dict[str, Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process, with no traceback
    os.environ["NVTE_OFFLOAD_PROGRESS"] = "0"  # it would draw over the parent's bar
    try:
        outbox.send(_train(job, size, device, way, lambda: outbox.send(None)))
    except OSError as error:
        outbox.send(error)


def _table(outcomes: dict[str, Outcome], device: str) -> str:
    runs = list(outcomes.values())
    off, steps = runs[0], len(runs[0].losses)
    shown = sorted({round(i * (steps - 1) / (_LOSSES_SHOWN - 1)) for i in range(_LOSSES_SHOWN)})
    rows = [["offloading", *outcomes]]
    rows += [[f"loss, step {i + 1}", *(f"{run.losses[i]:.7f}" for run in runs)] for i in shown]
    memory = "peak GPU memory growth" if device == "cuda" else "peak RSS growth"
    shares = [run.peak_bytes / max(1, off.peak_bytes) for run in runs]
    rows.append(
        [memory, *(f"{format_bytes(r.peak_bytes)} ({s:.0%})" for r, s in zip(runs, shares))]
    )
    rows.append(
        ["step time", *(f"{r.seconds:.3f} s ({r.seconds / off.seconds:.2f}x)" for r in runs)]
    )
    return "\n" + "\n".join(f"{row[0]:<24}" + "".join(f"{c:>20}" for c in row[1:]) for row in rows)
