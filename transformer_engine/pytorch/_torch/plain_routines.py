"""Keeps three functions of ``torch.linalg`` from changing their routine under our dispatch modes.

Under any mode they compute vectors too, in case a gradient is wanted, and their values then have
other low bits. So while something watches, they run outside our modes.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from . import patches, private
from .compiler import never_compiled
from .dispatch import OperatorMode

_NAMES = "linalg_svdvals", "linalg_eigvalsh", "linalg_eigvals"


def keep(user: object, device_type: str) -> None:
    """Does so until ``user`` is given to ``patches.release``."""
    _kernels(device_type).add_user(user)


@functools.cache
def _kernels(device_type: str) -> patches.Patch:
    @patches.Patch
    def patch() -> Iterator[None]:
        library = torch.library.Library("aten", "IMPL")
        for operator in (getattr(torch.ops.aten, name).default for name in _NAMES):
            kernel = functools.partial(_outside_our_modes, operator)
            library.impl(operator, kernel, f"Autograd{device_type.upper()}")
        yield
        library._destroy()

    return patch


@never_compiled
def _outside_our_modes(operator: Any, *args: Any, **kwargs: Any) -> Any:
    modes = map(private.dispatch_mode_at, range(private.dispatch_mode_count()))
    if not (private.dispatch_mode_count() and all(isinstance(m, OperatorMode) for m in modes)):
        return operator._op_dk(private.COMPOSITE_KEY, *args, **kwargs)
    with private.no_dispatch_modes():
        return operator._op_dk(private.COMPOSITE_KEY, *args, **kwargs)
