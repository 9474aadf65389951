"""Chooses how many rows a tile has, and how many columns a sum takes at once.

Both can change the rounding. So the usual size goes by the shapes and the limit, and free memory
only chooses among sizes that keep the bits. So a run repeats itself, and resumes to the same bits.
"""

from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from ....common.sizes import GIB
from ..._torch import kernel_settings
from . import sums, trials
from .graph import ALIGNMENT, Op
from .host import Host
from .program import Program

TILE_SHARE = 1 / 16  # of the limit, for a tile and for one piece of a sum
_LONGEST_SHARE = 1 / 4  # the same, if only longer ones keep the bits
_LARGEST_TILE = 2 * GIB  # more would save no time
_LEAST_TILES = 16


class Tiling(NamedTuple):
    rows: int
    settings: list[Any]  # the kernels'


def choose_tiling(
    program: Program, host: Host, result_bytes: int, with_gradients: Container[Op] = ()
) -> Tiling:
    """Returns the usual tiling under the current settings, unless only another keeps the bits."""
    row_bytes, total = program.row_bytes, program.total_rows
    most = min(min(TILE_SHARE * host.limit, _LARGEST_TILE) / row_bytes, total / _LEAST_TILES)
    usual = Tiling(1 << int(max(ALIGNMENT, most)).bit_length() - 1, kernel_settings.current())
    if not host.is_exact:
        host.trials.record_inexact(None)
        return usual
    reasons = []
    for rows in _lengths_to_try(usual.rows, usual.rows / 4, total, row_bytes, host, result_bytes):
        tiles, wanted = list(program.tiles(rows)), []
        for op in program.ops:
            spans = [op.rows.span(tile) for tile in tiles]
            lengths = [span.stop - span.start for span in spans]
            wanted += trials.of_rows(op, lengths, op in with_gradients)
        for settings in kernel_settings.steadier(usual.settings, host.device.is_accelerator):
            try:
                reasons.append(host.trials.first_failure(wanted, settings, host))
            except trials.MixesRows:
                return Tiling(total, usual.settings)
            if reasons[-1] is None:
                return Tiling(rows, settings)
    host.trials.record_inexact(reasons[0])
    return usual


def choose_parts(ops: Sequence[Op], host: Host, result_bytes: int) -> list[sums.SumPart]:
    """Cuts the sums of ``ops`` by columns, as far as the limit asks and their bits allow.

    The earliest come first, since only the first round has to take gradients back that far anyway.
    """
    least = sums.whole_bytes(ops) / sums.MOST_ROUNDS
    return [part for op in ops for part in _parts_of(op, least, host, result_bytes)]


def _parts_of(op: Op, least_bytes: float, host: Host, result_bytes: int) -> list[sums.SumPart]:
    width, column_bytes = op.results[0][0], sums.column_bytes(op)
    if not sums.can_be_cut(op):
        return sums.cut(op, width)
    # The CPU's limit is for the whole process, so a share of it may be more than all that is free.
    share = TILE_SHARE * host.limit * host.device.is_accelerator
    nbytes, shortest = max(share, least_bytes), least_bytes / column_bytes
    usual, reasons = max(1, int(nbytes / column_bytes / ALIGNMENT)) * ALIGNMENT, []
    for columns in _lengths_to_try(usual, shortest, width, column_bytes, host, result_bytes):
        parts = sums.cut(op, columns)
        wanted = [sums.trial_of(parts)] if len(parts) > 1 else []
        reasons.append(host.trials.first_failure(wanted, kernel_settings.current(), host))
        if reasons[-1] is None:
            return parts
    host.trials.record_inexact(reasons[0])
    return sums.cut(op, usual)


def _lengths_to_try(
    usual: int, shortest: float, total: int, unit_bytes: int, host: Host, result_bytes: int
) -> Iterator[int]:
    """Yields shorter lengths if only those fit, then the usual, then the longer ones that fit.

    The usual one may not fit where weights, or the rest of the process, fill most of the limit.
    A trial takes a few times a piece's memory, so the longest that fits may have no room for one.
    Going below ``shortest`` would take too long.
    """
    room, length = host.room() - result_bytes, min(usual, total)
    if length * unit_bytes > room:
        halves = [length >> n for n in range(1, length.bit_length())]
        halves = [half for half in halves if half >= max(shortest, ALIGNMENT)]
        fitting = [half for half in halves if half * unit_bytes <= room] or halves[-1:]
        yield from (half // ALIGNMENT * ALIGNMENT for half in fitting)
    yield usual
    most = min(_LONGEST_SHARE * host.limit, room)
    while length < total and min(length := 2 * length, total) * unit_bytes <= most:
        yield length
