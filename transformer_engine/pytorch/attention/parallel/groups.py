"""Finds the ranks that share a sequence, from ``cp_group`` and ``cp_comm_type``."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch.distributed as dist
from torch import Tensor

from ...common_types import ProcessGroup
from ...distributed import collectives, rng
from ...options import check_choice
from . import chunks

GivenGroups: TypeAlias = ProcessGroup | Sequence[ProcessGroup] | None
_COMM_TYPES = "p2p", "all_gather", "a2a", "a2a+p2p"


class Groups(NamedTuple):
    """Holds up to two levels of ranks, each of more than one.

    The ranks of an ``inner`` group are neighbours, and always trade heads. Together they hold one
    rank's shard of the ``outer`` group, whose ranks pass keys if they can.
    """

    inner: ProcessGroup | None
    outer: ProcessGroup | None

    @classmethod
    def checked(cls, given: GivenGroups, comm_type: str | None) -> "Groups | None":
        """Returns the groups for ``cp_group`` and ``cp_comm_type``, or None for this rank alone."""
        if given is None:
            return None
        check_choice("cp_comm_type", comm_type or "p2p", _COMM_TYPES)
        listed = list(given) if isinstance(given, Sequence) else [given]
        if not all(isinstance(each, dist.ProcessGroup) for each in listed):
            raise TypeError(f"cp_group must be a process group that has this rank: got {given!r}.")
        if len(listed) != 1 and (len(listed), comm_type) != (2, "a2a+p2p"):
            raise ValueError(
                "cp_group must be one group, or a list of two with cp_comm_type='a2a+p2p': got "
                f"{len(listed)} with {comm_type!r}."
            )
        levels = [each if each.size() > 1 else None for each in listed]
        if len(levels) == 1:
            levels.insert(1 if comm_type == "a2a" else 0, None)
        return None if levels == [None, None] else cls(*levels)

    @property
    def levels(self) -> list[ProcessGroup]:
        return [each for each in self if each is not None]

    @property
    def size(self) -> int:
        return _size(self.inner) * _size(self.outer)

    @property
    def rank(self) -> int:
        inner, outer = (0 if each is None else each.rank() for each in self)
        return outer * _size(self.inner) + inner

    def whole(self, shard: Tensor, dim: int) -> Tensor:
        """Joins the ranks' shards along a dimension, with no gradient."""
        x = shard.movedim(dim, 0)
        tokens = len(x)
        for group in self.levels:
            x = collectives.all_gather(x, group).wait()
        order = chunks.places(tokens, self.size, None, x.device).argsort()
        return x.movedim(0, dim).index_select(dim, order)

    def largest(self, x: Tensor) -> Tensor:
        """Overwrites each element with its maximum over the ranks."""
        for group in self.levels:
            dist.all_reduce(x, dist.ReduceOp.MAX, group)
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrites a tensor with the first rank's."""
        for group in self.levels:
            dist.broadcast(x, group=group, group_src=0)
        return x


def own_dropout(groups: Groups | None, x: Tensor) -> contextlib.AbstractContextManager[None]:
    """Gives each rank its own random numbers on the device of ``x``, since it has other tokens."""
    return contextlib.nullcontext() if groups is None else rng.branched(x.device, groups.rank)


def _size(group: ProcessGroup | None) -> int:
    return 1 if group is None else group.size()
