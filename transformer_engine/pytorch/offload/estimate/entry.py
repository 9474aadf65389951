"""Implements ``estimate_offload``, and checks its arguments."""

import inspect
import numbers
from typing import Any

import torch
from torch import nn

from ....common import system
from ....common.sizes import Share
from ..frontend import arguments, discovery
from ..plan.step_time import DISK_READ, DISK_WRITE
from ..platform.notices import add_note
from ..stores.disk import DiskSpace
from . import gpus
from .answer import OffloadEstimate, answer
from .fake_model import FakeModel, Inputs
from .jobs import Estimator, StepBatch, weights_of
from .prediction import Machine

_MOST_TOKENS = 2**26  # in a microbatch: its hidden state alone would take hundreds of GiB
_MOST_MICROBATCHES = 2**20
_ANOTHER_MACHINES_DISK = 10**12
_ON_FAKES = (
    "transformer_engine: this came from running the model on fake tensors, for an estimate. Check "
    "that inputs=lambda batch, tokens: ... returns the arguments of its forward."
)


def estimate_offload(
    model: nn.Module,
    *,
    layers: Any = None,
    batch: int = 1,
    tokens: int = 2048,
    microbatches: int = 1,
    inputs: Inputs | None = None,
    autocast: torch.dtype | None = torch.bfloat16,
    gpu: str | None = None,
    gpu_memory: int | str | None = None,
    tflops: float | None = None,
    memory_speed: float | None = None,
    link_speed: float | None = None,
    host_budget: int | float | str | None = None,
    disk_space: int | str | None = None,
    disk_read_speed: float | None = None,
    disk_write_speed: float | None = None,
) -> OffloadEstimate:
    """Says whether ``enable_offload(model)`` would train a job, in how much memory and how fast.

    It runs one layer of each kind on fake tensors, and gives what it finds to the planner that
    training uses. So it needs no weights and no GPU, and leaves the model as it was. The optimizer
    is taken to be AdamW, on the parameters that require a gradient.

    Args:
        model: Any module, which may be on the meta device.
        layers: Its repeated layers, or their class, if they are not found or you want others.
        batch: The sequences in one forward.
        tokens: The length of each.
        microbatches: The forwards and backwards in one step of the optimizer.
        inputs: A function of ``batch`` and ``tokens`` that returns the forward's arguments: a
            tensor, a tuple or a dict. By default they are a language model's ``input_ids`` and
            ``labels``. The loss is the output's ``loss``, or else its first tensor.
        autocast: The dtype that the forward runs under, or None.
        gpu: A name such as ``"RTX 4090"``. By default this machine's GPU is measured.
        gpu_memory: Its memory, such as ``"16GiB"``. With ``tflops`` this describes any GPU.
        tflops: What it sustains in bfloat16 products.
        memory_speed: That of its memory, in GB/s.
        link_speed: That of PCIe, each way, in GB/s.
        host_budget: The RAM that offloading may take, as for :func:`enable_offload`.
        disk_space: What offload files may take. It defaults to this machine's free space, or to
            1 TB if a GPU is named or described.
        disk_read_speed: In GB/s. It defaults to a Gen4 NVMe drive's 6.5.
        disk_write_speed: Likewise, once the drive's cache is full. It defaults to 1.5.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module: got {type(model).__name__}.")
    if autocast not in (None, torch.bfloat16, torch.float16):
        raise ValueError(
            f"autocast must be torch.bfloat16, torch.float16 or None: got {autocast!r}."
        )
    if not (inputs is None or callable(inputs)):
        raise TypeError(
            "inputs must be a function, such as lambda batch, tokens: torch.zeros(...)."
        )
    figures = gpu, gpu_memory, tflops, memory_speed, link_speed
    disk = disk_space, disk_read_speed, disk_write_speed
    job, machine = check_estimate(batch, tokens, microbatches, *figures, host_budget, *disk)
    found = discovery.layers_of(model, layers)
    weights = weights_of(model, found)
    try:
        fake = FakeModel(model, found, inputs or _token_ids(model), autocast, machine.gpu)
        return answer(Estimator(fake, weights, machine), job)
    except (RuntimeError, TypeError) as error:
        add_note(error, _ON_FAKES)
        raise


def check_estimate(
    batch: Any,
    tokens: Any,
    microbatches: Any,
    gpu: Any,
    gpu_memory: Any,
    tflops: Any,
    memory_speed: Any,
    link_speed: Any,
    host_budget: Any,
    disk_space: Any,
    disk_read_speed: Any,
    disk_write_speed: Any,
) -> tuple[StepBatch, Machine]:
    """Checks the arguments of ``estimate_offload`` that say nothing of the model."""
    job = _checked_batch(batch, tokens, microbatches)
    if disk_space is not None:
        disk = gpus.checked_size("disk_space", disk_space)
    elif gpu is None and tflops is None:
        disk = DiskSpace(system.spill_directory()).room()
    else:
        disk = _ANOTHER_MACHINES_DISK
    budget = arguments.make_settings(host_budget=host_budget).host_budget
    budget = system.AUTO_HOST_BUDGET if budget is None else budget
    return job, Machine(
        ram=system.pinnable_bytes(budget) if isinstance(budget, Share) else budget,
        disk=disk,
        disk_read=gpus.checked_speed("disk_read_speed", disk_read_speed) or DISK_READ,
        disk_write=gpus.checked_speed("disk_write_speed", disk_write_speed) or DISK_WRITE,
        gpu=gpus.choose(gpu, gpu_memory, tflops, memory_speed, link_speed),
    )


def _checked_batch(batch: Any, tokens: Any, microbatches: Any) -> StepBatch:
    for name, value in {"batch": batch, "tokens": tokens, "microbatches": microbatches}.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be a whole number: got {value!r}.")
        if int(value) < 1:
            raise ValueError(f"{name} must be 1 or more: got {value}.")
    job = StepBatch(int(batch), int(tokens), int(microbatches))
    if job.rows * job.tokens > _MOST_TOKENS or job.microbatches > _MOST_MICROBATCHES:
        raise ValueError(
            f"No GPU trains on {job}. Give at most {_MOST_TOKENS:,} tokens in a batch, and "
            f"{_MOST_MICROBATCHES:,} microbatches."
        )
    return job


def _token_ids(model: nn.Module) -> Inputs:
    """Returns a language model's inputs. A wrapper, such as peft's, passes them on by name."""
    forwards = (inspect.signature(module.forward).parameters for module in model.modules())
    names = next((each for each in forwards if "input_ids" in each), None)
    if names is None:
        raise ValueError(
            f"{type(model).__name__} takes no input_ids, so say what it does take, as in "
            "inputs=lambda batch, tokens: torch.zeros(batch, tokens, 1024)."
        )
    options = {"use_cache": False} if hasattr(getattr(model, "config", None), "use_cache") else {}
    has_labels = "labels" in names and getattr(model, "can_generate", lambda: True)()

    def inputs(batch: int, tokens: int) -> dict[str, Any]:
        ids = torch.zeros(batch, tokens, dtype=torch.long)
        return {"input_ids": ids, **({"labels": ids} if has_labels else {}), **options}

    return inputs
