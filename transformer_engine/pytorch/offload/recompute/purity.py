"""Tells whether running a plain module a second time could have a side effect."""

import contextlib
import enum
import random
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ... import torch_internals
from ..platform.device import Device
from ..platform.views import has_plain_storage

_IMMUTABLE = type(None), bool, int, float, str, enum.Enum, torch.dtype, torch.device, slice


class NotRepeatable(RuntimeError):
    """A second run did something that rules out replaying it."""


def is_plain_argument(value: Any) -> bool:
    """Any other object, such as a key-value cache, might be changed by the call."""
    return has_plain_storage(value) if isinstance(value, Tensor) else isinstance(value, _IMMUTABLE)


def may_be_repeated(module: nn.Module, own_hook_type: type) -> bool:
    for inner in module.modules():
        if any(
            not isinstance(hook, own_hook_type) for hook in torch_internals.forward_hooks(inner)
        ):
            return False
        # Batch norm updates its buffers without counting a version.
        if inner.training and torch_internals.has_stored_buffers(inner):
            return False
        if any(isinstance(value, torch.Generator) for value in vars(inner).values()):
            return False
    return all(map(has_plain_storage, module.parameters()))  # a DTensor's operators communicate


def process_state() -> tuple[Any, ...]:
    """What a replay cannot put back. A repeated collective would deadlock unlike plans."""
    numpy_random = sys.modules.get("numpy.random")
    numpy_state = () if numpy_random is None else numpy_random.get_state()
    drawn = [part.tobytes() if hasattr(part, "tobytes") else part for part in numpy_state]
    return torch_internals.collective_count(), random.getstate(), drawn


def on_one_stream(device: Device) -> contextlib.AbstractContextManager[Any]:
    """Stops a trial before its first operator on another stream.

    A replay ends at its last saved tensor, and so could skip the wait that joins the streams.
    """
    return _OneStream(device) if device.is_accelerator else contextlib.nullcontext()


class _OneStream(TorchFunctionMode):
    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device
        self._stream = device.stream()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._device.stream() != self._stream:
            raise NotRepeatable("it works on another stream")
        return function(*args, **(kwargs or {}))
