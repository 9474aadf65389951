"""Provides the elementwise kernels.

Each call goes to Triton where it can, and otherwise to its plain PyTorch twin in ``reference``.
Inputs are ``[rows, columns]`` unless a function says otherwise.
"""

import functools
import importlib
import os
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._torch import fake_calls, user_frames
from . import reference
from .gemm import has_fp8_hardware
from .reference import fitting_scale, inverse_of, norm_backward
from .types import Activation, Fitted, Norm, Quantize

__all__ = ["Activation", "Norm", "Quantize", "fitting_scale", "inverse_of", "norm_backward"]

_failed: set[str] = set()


def amax(x: Tensor) -> Tensor:
    """Returns the largest magnitude, as a float32 scalar. It is NaN if any element is."""
    return _run("amax", x)


def cast(x: Tensor, quantize: Quantize, transposed: bool = False) -> tuple[Tensor, Tensor | None]:
    """Returns ``x`` in FP8 and, if asked, a contiguous transpose of that."""
    return _run("cast", x, quantize, transposed, makes_fp8=True)


def cast_transposed(x: Tensor, quantize: Quantize) -> Tensor:
    """Returns only the contiguous transpose of ``x`` in FP8."""
    return _run("cast_transposed", x, quantize, makes_fp8=True)


def cast_to_fit(
    x: Tensor, amax: Tensor, dtype: torch.dtype, power_of_two: bool, transposed: bool
) -> Fitted:
    """Casts as ``cast`` does, with the scale that takes ``amax`` to ``dtype``'s largest value.

    That is rounded down to a power of two if asked, and is 1 if ``amax`` is zero or not finite.
    """
    return _run("cast_to_fit", x, amax, dtype, power_of_two, transposed, makes_fp8=True)


def transpose(data: Tensor) -> Tensor:
    """Returns a contiguous transpose of FP8 data."""
    return _run("transpose", data)


def activation(x: Tensor, kind: Activation, quantize: Quantize | None = None) -> Tensor:
    """Applies the activation."""
    return _run("activation", x, kind, quantize, makes_fp8=quantize is not None)


def activation_backward(
    dy: Tensor, x: Tensor, kind: Activation, quantize: Quantize | None, bias_grad: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the gradient of ``x`` and, if asked, its sum over the rows."""
    makes_fp8 = quantize is not None
    return _run("activation_backward", dy, x, kind, quantize, bias_grad, makes_fp8=makes_fp8)


def activation_backward_and_replay(
    dy: Tensor,
    x: Tensor,
    kind: Activation,
    quantize: Quantize | None,
    bias_grad: bool,
    replay_quantize: Quantize | None,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Does what ``activation_backward`` does, and also recomputes the forward's result.

    Both come from one read of ``x``.
    """
    arguments = dy, x, kind, quantize, bias_grad
    makes_fp8 = quantize is not None or replay_quantize is not None
    result = try_triton("activation_backward_and_replay", (*arguments, replay_quantize), makes_fp8)
    return result or (*activation_backward(*arguments), activation(x, kind, replay_quantize))


def norm(
    x: Tensor, gamma: Tensor, beta: Tensor | None, kind: Norm, quantize: Quantize | None = None
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Returns the result, and each row's mean (None for RMSNorm) and reciprocal deviation."""
    if quantize is None:  # with nothing to fuse, torch's own kernel is as good
        return reference.norm(x, gamma, beta, kind, None)
    return _run("norm", x, gamma, beta, kind, quantize, makes_fp8=True)


def rope(x: Tensor, angles: Tensor, interleaved: bool, backward: bool = False) -> Tensor:
    """Rotates ``x``, ``[a, b, heads, d]``, by float32 ``angles``, ``[a or 1, b or 1, 1, <= d]``."""
    return _run("rope", x, angles, interleaved, backward)


def gather_rows(x: Tensor, index: Tensor, weights: Tensor | None = None) -> Tensor:
    """Returns a matrix whose row ``i`` is ``x[index[i]] * weights[i]``, or zeros for index -1."""
    if not (len(x) and len(index)):
        return x.new_zeros(len(index), x.size(1))
    return _run("gather_rows", x.contiguous(), index, weights)


def sum_rows(x: Tensor, places: Tensor, weights: Tensor | None = None) -> Tensor:
    """Returns a matrix whose row ``i`` sums ``x[p] * weights[p]`` over ``p`` in ``places[i]``.

    No place may occur twice, and those outside ``x`` are left out. The sum is taken in float32 at
    least, in the order of the rows of ``x``.
    """
    if not (x.numel() and places.numel()):
        return x.new_zeros(len(places), x.size(1))
    return _run("sum_rows", x.contiguous(), places, weights)


def row_dots(x: Tensor, index: Tensor, other: Tensor) -> Tensor:
    """Returns each ``x[index[i]] @ other[i]``, in float32 at least, or zero if the index is -1."""
    if not (len(x) and len(index)):
        return x.new_zeros(len(index), dtype=torch.float32)
    return _run("row_dots", x.contiguous(), index, other.contiguous())


def uses_triton(x: Tensor) -> bool:
    """Returns whether the kernels for this tensor are Triton's."""
    return (
        x.is_cuda
        and (type(x) is Tensor or not fake_calls.is_fake(x))
        and x.numel() > 0
        and x.dtype != torch.float64
        and os.environ.get("NVTE_TRITON", "1") != "0"
        and _launchers() is not None
    )


@functools.cache
def _launchers() -> ModuleType | None:
    try:
        return importlib.import_module(".triton", __name__)
    except Exception as error:  # a broken install raises more than ImportError
        _warn("Triton could not be imported", error)
        return None


def _run(name: str, *arguments: Any, makes_fp8: bool = False) -> Any:
    result = try_triton(name, arguments, makes_fp8)
    return getattr(reference, name)(*arguments) if result is None else result


def try_triton(name: str, arguments: tuple[Any, ...], makes_fp8: bool = False) -> Any:
    """Returns what the launcher does, or None if the twin has to run. A tensor comes first."""
    x = arguments[0]
    if name in _failed or not uses_triton(x) or (makes_fp8 and not has_fp8_hardware(x.device)):
        return None
    try:
        return getattr(_launchers(), name)(*arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the compiler, the linker and the driver each have their own
        if not _failed:
            _warn(f"The Triton kernel '{name}' failed", error)
        _failed.add(name)
        return None


def _warn(what: str, error: Exception) -> None:
    user_frames.warn(
        f"{what} ({type(error).__name__}: {error}), so slower PyTorch operators take its place. "
        "Install the Triton that matches your torch, or set NVTE_TRITON=0 to silence this."
    )
