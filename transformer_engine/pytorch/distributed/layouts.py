"""Describes how one linear map is spread over ranks, as the collectives around its GEMMs.

With sequence parallelism, tensors outside the pair of a column and a row map are sharded along
their first dimension. Without it they are the same on every rank.
"""

from dataclasses import dataclass

from torch import Tensor

from ..common_types import ProcessGroup
from . import collectives
from .collectives import Pending


class Layout:
    """Describes a linear map whose whole weight is on this rank. Its subclasses shard it."""

    communicates_in_forward = False
    adds_bias_after_reduction = False

    @property
    def input_gatherer(self) -> ProcessGroup | None:
        """Returns the group over which the input is gathered, or None if it is not gathered."""
        return None

    def output_rows(self, rows: int) -> int:
        return rows

    def gather_input(self, x: Tensor) -> Pending:
        group = self.input_gatherer
        return Pending(x) if group is None else collectives.all_gather(x, group)

    def reduce_output(self, y: Tensor) -> Tensor:
        return y

    def gather_grad_output(self, dy: Tensor) -> Tensor:
        return dy

    def reduce_grad_input(self, dx: Tensor) -> Pending:
        return Pending(dx)


LOCAL = Layout()


@dataclass(frozen=True)
class _Sharded(Layout):
    group: ProcessGroup
    sequence_parallel: bool

    def _sum(self, partial: Tensor) -> Pending:
        reduce = collectives.reduce_scatter if self.sequence_parallel else collectives.all_reduce
        return reduce(partial, self.group)


class ColumnParallel(_Sharded):
    """Gives each rank some of the output features: ``[out / ranks, in]``."""

    @property
    def communicates_in_forward(self) -> bool:  # type: ignore[override]
        return self.sequence_parallel

    @property
    def input_gatherer(self) -> ProcessGroup | None:
        return self.group if self.sequence_parallel else None

    def output_rows(self, rows: int) -> int:
        return rows * self.group.size() if self.sequence_parallel else rows

    def reduce_grad_input(self, dx: Tensor) -> Pending:
        return self._sum(dx)


class RowParallel(_Sharded):
    """Gives each rank some of the input features: ``[out, in / ranks]``."""

    communicates_in_forward = True
    adds_bias_after_reduction = True

    def output_rows(self, rows: int) -> int:
        return rows // self.group.size() if self.sequence_parallel else rows

    def reduce_output(self, y: Tensor) -> Tensor:
        return self._sum(y).wait()

    def gather_grad_output(self, dy: Tensor) -> Tensor:
        return collectives.all_gather(dy, self.group).wait() if self.sequence_parallel else dy
