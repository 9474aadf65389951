"""Computes one recorded value in full, a tile at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._torch import kernel_settings
from .graph import RowValue
from .host import Host, TileRequest
from .program import Program
from .sizes import choose_tiling


class Evaluation:
    """Materializes one value from its sources. Each call gives the same bits, as a replay must."""

    def __init__(self, value: RowValue, shape: torch.Size, host: Host) -> None:
        self.program = program = Program([value])
        nbytes = shape.numel() * value.dtype.itemsize
        self._tiling = kernel_settings.run_under(
            value.op.settings, choose_tiling, program, host, nbytes
        )
        host.make_room(TileRequest(program.tile_bytes(self._tiling.rows), nbytes))
        self._shape = shape
        self._host = host

    def __call__(self, *sources: Tensor) -> list[Tensor]:
        """Returns the value, given its program's sources. Call it through ``as_kernels``."""
        return [kernel_settings.run_under(self._tiling.settings, self._materialize, sources)]

    def _materialize(self, sources: Sequence[Tensor]) -> Tensor:
        program = self.program
        (value,) = program.targets
        matrices = program.as_matrices(dict(zip(program.sources, sources)))
        program.check(matrices)
        self._host.checks.submit_later()
        whole = torch.empty(self._shape, dtype=value.dtype, device=value.device)
        matrix = whole.view(value.op.rows.count, value.width)
        for tile in program.tiles(self._tiling.rows):
            matrix[value.op.rows.span(tile)] = program.run(matrices, tile)[0]
            self._host.after_tile()
        return whole
