"""Runs collectives along the first dimension.

Each starts at once, and is waited for when needed.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..common_types import ProcessGroup
from ..options import divide

# Torch 2.13 renamed these two, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Pending(NamedTuple):
    """Holds a tensor that a collective may still be writing."""

    tensor: Tensor
    work: Any = None

    def wait(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
        return self.tensor


def all_reduce(x: Tensor, group: ProcessGroup) -> Pending:
    """Sums over the ranks, in place."""
    return Pending(x, dist.all_reduce(x, group=group, async_op=True))


def all_gather(x: Tensor, group: ProcessGroup) -> Pending:
    x = x.contiguous()
    whole = x.new_empty(len(x) * group.size(), *x.shape[1:])
    wire = torch.uint8 if x.itemsize == 1 else x.dtype  # Gloo refuses the FP8 dtypes
    return Pending(whole, _all_gather(whole.view(wire), x.view(wire), group=group, async_op=True))


def reduce_scatter(x: Tensor, group: ProcessGroup) -> Pending:
    shard = x.new_empty(
        divide("The first dimension", len(x), "tp_size", group.size()), *x.shape[1:]
    )
    return Pending(shard, _reduce_scatter(shard, x.contiguous(), group=group, async_op=True))


def all_to_all(x: Tensor, group: ProcessGroup) -> Pending:
    """Sends ``x[i]`` to rank ``i``. Row ``i`` of the result comes from that rank."""
    x = x.contiguous()
    received = torch.empty_like(x)
    return Pending(received, dist.all_to_all_single(received, x, group=group, async_op=True))


class Swap:
    """Sends a tensor to one rank of a group, and fills one from another. Either may be None.

    It holds both until ``wait``. A group's ranks must start their swaps in one order.
    """

    def __init__(
        self,
        group: ProcessGroup,
        sent: Tensor | None,
        target: int,
        received: Tensor | None,
        source: int,
    ) -> None:
        self._sent = sent
        self._received = received
        both = (dist.isend, sent, target), (dist.irecv, received, source)
        # In one batch, or NCCL would have each rank's send wait for a receive that is behind one.
        self._works = dist.batch_isend_irecv(
            [
                dist.P2POp(call, tensor, group=group, group_peer=peer)
                for call, tensor, peer in both
                if tensor is not None
            ]
        )

    def wait(self) -> Tensor | None:
        """Returns the tensor that was filled.

        On a GPU it is the stream that waits, not the host.
        """
        while self._works:
            self._works.pop().wait()
        self._sent = None
        return self._received


def _own_shard(x: Tensor, group: ProcessGroup) -> Tensor:
    return x.chunk(group.size())[group.rank()].clone()


class Shard(torch.autograd.Function):
    """Keeps this rank's part of a tensor that is the same on all ranks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return _own_shard(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_gather(grad, ctx.group).wait(), None


class SumGradient(torch.autograd.Function):
    """Passes a tensor through, and sums its gradient over the ranks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_reduce(grad.clone(), ctx.group).wait(), None


class Gather(torch.autograd.Function):
    """Joins the shards. The ranks' gradients are either parts of a sum, or all the same."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup, sums_gradients: bool) -> Tensor:
        ctx.group, ctx.sums_gradients = group, sums_gradients
        return all_gather(x, group).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if ctx.sums_gradients:
            return reduce_scatter(grad, ctx.group).wait(), None, None
        return _own_shard(grad, ctx.group), None, None
