"""Defines the calls that only make upstream faster or smaller. Here they do nothing."""

from enum import Enum
from typing import Any

from torch import nn


class UserBufferQuantizationMode(Enum):
    """Names the values of ``quantization_modes`` in :func:`initialize_ub`."""

    NONE = "none"
    FP8 = "fp8"


def initialize_ub(
    shape: Any,
    tp_size: int,
    use_fp8: bool = False,
    quantization_modes: Any = None,
    dtype: Any = None,
    ub_cfgs: Any = None,
    bootstrap_backend: Any = None,
    with_cublasmp: bool = False,
) -> None:
    """Does nothing. Collectives go through ``torch.distributed``, and need no buffers set up."""


def destroy_ub() -> None:
    """Does nothing, as :func:`initialize_ub` did."""


def prepare_te_modules_for_fsdp(fsdp_root: nn.Module) -> None:
    """Does nothing. Upstream shards FP8 copies of the weights between forward and backward."""
