"""Defines type aliases for the arguments that many signatures share."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

ProcessGroup: TypeAlias = torch.distributed.ProcessGroup
DeviceLike: TypeAlias = torch.device | str | int | None
InitMethod: TypeAlias = Callable[[torch.Tensor], Any]  # works in place
TrackerGetter: TypeAlias = Callable[[], Any]  # returns a CudaRNGStatesTracker, or Megatron's
