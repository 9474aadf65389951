"""Finds the recorded operations that a tile can do without, with no change to its bits.

A cast to a wider type and back gives the values that it began with, and so does its gradient.
Float32 adapters under autocast make one before each of their matrix products, of the widest
tensors that a layer has. Torch has to run both casts, but a program can see that they cancel.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .graph import Form, Op, RowValue

_CAST = "aten._to_copy.default"
_ALIGNED = 256  # bytes. A library may choose its kernel by an operand's address.


def cancelling_casts(ops: Sequence[Op], targets: Sequence[RowValue]) -> set[Op]:
    """Returns each pair of casts that cancel, if only a matrix product reads what they give."""
    readers: dict[Op, list[Op | None]] = {op: [] for op in ops}
    for reader in ops:
        for inp in reader.inputs:
            if inp.value is not None:
                is_passed_on = not inp.value.is_watched and (
                    inp.requires_grad == inp.value.requires_grad
                )
                readers[inp.value.op].append(reader if is_passed_on else None)
    for target in targets:
        readers[target.op].append(None)

    def only_reader(op: Op) -> Op | None:
        reader = readers[op][0] if len(readers[op]) == 1 else None
        is_alias = reader is not None and reader.form is Form.VIEW and reader.saves_nothing
        return only_reader(reader) if reader is not None and is_alias else reader

    found: set[Op] = set()
    for up in filter(_widens, ops):
        down = only_reader(up)
        if down is None or down.name != _CAST or down.results[0][1] != up.inputs[0].dtype:
            continue
        if (product := only_reader(down)) is not None and product.form is Form.GEMM:
            found |= {up, down}
    return found


def _widens(op: Op) -> bool:
    is_half = op.inputs[0].dtype in (torch.bfloat16, torch.float16)
    return op.name == _CAST and is_half and op.results[0][1] == torch.float32


def uncast(tile: Tensor) -> Tensor:
    """Stands for either cast, with a node of its own and the layout that a cast would give."""
    is_as_new = tile.is_contiguous() and tile.storage_offset() * tile.itemsize % _ALIGNED == 0
    return tile.view_as(tile) if is_as_new else tile.clone()
