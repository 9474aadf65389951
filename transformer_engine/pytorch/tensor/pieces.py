"""Puts a weight together from the pieces that a resharded checkpoint holds of it.

``torch.distributed.checkpoint`` copies each piece into a view. A piece is then rounded to a scale
that also has to suit the old values around it. So the pieces are kept until the last has come, and
the weight is written once more from all of them.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch import tensor_state
from . import rounding
from .base import Float8Base


class Piece(NamedTuple):
    place: Tensor  # the bytes that it was copied to
    source: Tensor
    version: int  # of the weight's bytes, after the copy


@contextlib.contextmanager
def collected(view: Float8Base, source: Tensor) -> Iterator[None]:
    """Surrounds ``view.copy_(source)``, and rewrites the weight once its last piece has come."""
    weight = view._loads_into
    if weight is None or view.numel() == weight.numel():
        yield
        return
    pieces: list[Piece] = vars(weight).pop("_pieces", [])
    if pieces and pieces[-1].version != tensor_state.version(weight._data):
        pieces = []  # they are from a load that failed, and have been written over since
    yield
    pieces.append(Piece(view._data, source.clone(), tensor_state.version(weight._data)))
    if sum(piece.place.numel() for piece in pieces) < weight.numel():
        vars(weight)["_pieces"] = pieces
    else:
        _write_together(weight, pieces)


def _write_together(weight: Float8Base, pieces: list[Piece]) -> None:
    everything = weight._all_values()
    inverses = []
    for place, source, _ in pieces:
        if isinstance(source, type(weight)) and source._fp8_dtype == weight._fp8_dtype:
            inverses.append(rounding.inverse_in_use(source._data, source._scale_inv))
            source = source._values(torch.float32)
        weight._part_of(everything, place).copy_(source)
    values = weight._part_of(everything, weight._data)
    if len(inverses) == len(pieces):
        largest = torch.stack(inverses).max().to(weight.device)
        weight._assign(values, rounding.preferred(values, largest, weight._fp8_dtype))
    else:
        values = values.to(weight.dtype)
        weight._assign(values, rounding.recovered(values, weight._fp8_dtype))
