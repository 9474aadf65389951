"""Gives each module the same place on all the ranks that share their amaxes.

Ranks may run different modules in a step, in any order, or none. So a reduction has a place for
every module in both directions, and its size never depends on what a rank has done.

Note [Listening]: two flags travel with the amaxes. Reading them makes the host wait, so only a rank
with a reason listens. One that has new modules asks whether all ranks have some, and only then do
they pair them. One that may have skipped a backward asks whether its peers are still in that.
"""

import functools
import gc
import weakref
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from .._torch import user_frames
from ..common_types import ProcessGroup
from .module_scales import SLOTS, ModuleScales, built_beside
from .pairing import paired

Amaxes = dict[ModuleScales, Tensor]


class Roster:
    """Lists the modules of one group.

    A dead one keeps its place, since ranks free it at different times.
    """

    def __init__(self) -> None:
        self._places: list[tuple[weakref.ref[ModuleScales], int]] = []  # with its count of GEMMs
        self._known: set[int] = set()  # the numbers of the modules that are not new
        self._unpaired: set[int] = set()  # of those that have no place, until they first run
        self._device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")

    def largest(
        self,
        amaxes: Mapping[ModuleScales, Tensor],
        direction: str,
        group: ProcessGroup,
        may_be_ahead: bool = False,
    ) -> dict[str, Amaxes]:
        """Returns the paired modules' largest amaxes over all ranks, given those that ran here.

        Those of a module that ran nowhere are negative. They come under their direction, which is
        the one given unless the rank ``may_be_ahead`` and finds its peers in backward.
        """
        self._device = next((amax.device for amax in amaxes.values()), self._device)
        has_new = bool(self._new(amaxes))
        flags, regions = self._reduce(amaxes, direction, group, has_new)
        if has_new or may_be_ahead:  # see [Listening]
            one_has_none, one_is_in_backward = (flag > 0 for flag in flags.tolist())
            if has_new:
                self._extend(amaxes, None if one_has_none else group)
            if not one_has_none:
                _, regions = self._reduce(amaxes, direction, group, has_new=False)
            direction = "bwd" if may_be_ahead and one_is_in_backward else direction
        self._warn_of_unpaired(amaxes)
        rows = regions[direction].split([SLOTS[direction] * gemms for _, gemms in self._places])
        members = (member() for member, _ in self._places)
        return {direction: {each: row for each, row in zip(members, rows) if each}}

    def _reduce(
        self,
        amaxes: Mapping[ModuleScales, Tensor],
        direction: str,
        group: ProcessGroup,
        has_new: bool,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the flags, and each direction's amaxes, as their maxima over the ranks."""
        total = sum(gemms for _, gemms in self._places)
        # Ones for a flag that is set, and minus ones for all that this rank has nothing to say on.
        yes = torch.ones(1, dtype=torch.float32, device=self._device)
        blank = yes.new_full([1 + SLOTS["fwd"] * total], -1)
        absent = functools.cache(lambda size: blank[:size])
        rows = [yes if flag else absent(1) for flag in (not has_new, direction == "bwd")]
        for way, slots in SLOTS.items():
            if way != direction:
                rows.append(absent(slots * total))
                continue
            for member, gemms in self._places:
                row = amaxes.get(scales) if (scales := member()) else None
                rows.append(absent(slots * gemms) if row is None else row)
        joined = _maximum(rows, group, self._device)
        flags, *regions = joined.split([2, *(slots * total for slots in SLOTS.values())])
        return flags, dict(zip(SLOTS, regions))

    def _new(self, ran: Mapping[ModuleScales, Tensor]) -> list[ModuleScales]:
        return [scales for scales in built_beside(ran) if scales.number not in self._known]

    def _extend(self, ran: Mapping[ModuleScales, Tensor], group: ProcessGroup | None) -> None:
        """Gives places to the new modules that all ranks have. With no group, one rank has none."""
        if group is not None:
            gc.collect()
        new = self._new(ran)
        shared = [] if group is None else paired(new, ran, group, self._device)
        self._places += [(weakref.ref(scales), len(scales.shapes)) for scales in shared]
        self._known.update(scales.number for scales in new)
        self._unpaired.update(scales.number for scales in {*new} - {*shared})

    def _warn_of_unpaired(self, ran: Mapping[ModuleScales, Tensor]) -> None:
        if found := self._unpaired.intersection(scales.number for scales in ran):
            self._unpaired -= found
            user_frames.warn(
                f"{len(found)} FP8 modules on this rank have no counterpart on some other rank of "
                "fp8_group, so their scales are this rank's own. To share them, build the modules "
                "on all ranks by the same code, between the same two FP8 contexts. If they are "
                "meant for this rank alone, use DelayedScaling(reduce_amax=False) for them."
            )


_rosters: weakref.WeakKeyDictionary[ProcessGroup, Roster] = weakref.WeakKeyDictionary()


def roster_of(group: ProcessGroup) -> Roster:
    return _rosters.get(group) or _rosters.setdefault(group, Roster())


def reduced(rows: list[Tensor], group: ProcessGroup, device: torch.device) -> tuple[Tensor, ...]:
    """Returns each element's maximum over the ranks, in one collective."""
    return _maximum(rows, group, device).split([len(row) for row in rows])


def _maximum(rows: list[Tensor], group: ProcessGroup, device: torch.device) -> Tensor:
    joined = torch.cat([row.to(device) for row in rows])
    dist.all_reduce(joined, dist.ReduceOp.MAX, group=group)
    return joined
