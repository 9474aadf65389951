"""Launches a kernel, and skips Triton's search for the right binary when a call repeats."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton.runtime import driver

_ALIGNMENT = 16  # the one thing about an address that Triton compiles into a kernel for NVIDIA
_MOST_REMEMBERED = 4096


class Launcher:
    """Launches one kernel, whose parameters are pointers, then numbers, then constants.

    Triton compiles a binary for each combination of dtypes, alignments and kinds of number, and
    finding it takes longer than launching it. So a call that equals an earlier one in all but
    its addresses goes straight to the binary that Triton chose then.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._launches: dict[tuple[Any, ...], Callable[..., None]] = {}

    def __call__(
        self,
        grid: tuple[int, int],
        pointers: tuple[Tensor | None, ...],
        values: tuple[Any, ...],
        warps: int = 4,
    ) -> None:
        """Runs on the first pointer's device. Each of ``values`` has to keep its type."""
        device = pointers[0].get_device()  # type: ignore[union-attr]
        if device >= 0 and device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(grid, pointers, values, warps)
        kinds = [None if p is None else (p.dtype, p.data_ptr() % _ALIGNMENT) for p in pointers]
        call = device, grid, values, warps, *kinds
        launch = self._launches.get(call)
        if launch is not None:
            return launch(*pointers, *values, stream=driver.active.get_current_stream(device))
        # The compiler would contract multiplies and adds differently in each binary, and a
        # replay, which may run another one, has to give the forward's bits.
        binary = self._kernel[grid](*pointers, *values, num_warps=warps, enable_fp_fusion=False)
        # The interpreter has no binary, and AMD's depend on the sizes of storages too.
        if binary is not None and torch.version.hip is None:
            if len(self._launches) >= _MOST_REMEMBERED:
                self._launches.clear()
            self._launches[call] = binary[(*grid, 1)]
        return None


def grid(rows: int, columns: int, tile: tuple[int, int]) -> tuple[int, int]:
    """Returns a grid with one program for each tile.

    Rows go on the first axis, which alone may exceed 65,535.
    """
    return -(-rows // tile[0]), -(-columns // tile[1])


def power_of_two_from(size: int) -> int:
    """Returns the least power of two that is ``size`` or more."""
    return 1 << (size - 1).bit_length()
