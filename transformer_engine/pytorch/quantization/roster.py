"""Gives each module the same place on all the ranks that share their amaxes.

Ranks may run different modules in a step, in any order, but they build the same ones in the same
order. So a reduction has a place for every module, whether it ran or not.
"""

import gc
import weakref
from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from ..common_types import ProcessGroup
from .module_scales import SLOTS, ModuleScales, built_on_this_thread


class Roster:
    """Lists the modules of one group.

    A dead one keeps its place, since ranks free it at different times.
    """

    def __init__(self) -> None:
        self._places: list[tuple[weakref.ref[ModuleScales], int]] = []  # with its count of GEMMs
        self._numbers: set[int] = set()
        self.device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")

    def largest(
        self, amaxes: Mapping[ModuleScales, Tensor], direction: str, group: ProcessGroup
    ) -> dict[ModuleScales, Tensor]:
        """Returns every module's largest amaxes over all ranks, given those that ran here.

        Those of a module that ran nowhere are negative.
        """
        self.device = next((amax.device for amax in amaxes.values()), self.device)
        if not self._places or any(scales.number not in self._numbers for scales in amaxes):
            self._extend(amaxes, group)
        if not self._places:
            return {}
        members = [member() for member, _ in self._places]
        sizes = [SLOTS[direction] * gemms for _, gemms in self._places]
        absent = {
            n: torch.full([n], -1.0, dtype=torch.float32, device=self.device) for n in {*sizes}
        }
        rows = [
            amaxes.get(each, absent[n]) if each else absent[n] for each, n in zip(members, sizes)
        ]
        return {each: row for each, row in zip(members, reduced(rows, group, self.device)) if each}

    def _extend(self, ran: Iterable[ModuleScales], group: ProcessGroup) -> None:
        """Adds the new modules that all ranks built, or failing that, those that ran.

        The host waits for the ranks here, and only here.
        """
        gc.collect()
        ran, built = self._new(ran), self._new([*ran, *built_on_this_thread()])
        if not built:
            return
        built = built[: self._extremes(len(built), group)[0]]  # a rank may have built more since
        shapes = tuple(tuple(scales.shapes) for scales in built)
        # Whole numbers hash alike in every process.
        least, most = self._extremes(abs(hash(shapes)) // 2 if {*ran} <= {*built} else -1, group)
        if not 0 <= least == most:
            built = ran
            least, most = self._extremes(sum(len(scales.shapes) for scales in ran), group)
        if least != most:
            raise RuntimeError(
                "The ranks of fp8_group built different modules and ran different numbers of "
                "them, so their FP8 scales cannot be paired. Pass fp8_autocast an fp8_group of "
                "ranks that build the same modules, or use DelayedScaling(reduce_amax=False)."
            )
        self._places += [(weakref.ref(scales), len(scales.shapes)) for scales in built]
        self._numbers.update(scales.number for scales in built)

    def _new(self, modules: Iterable[ModuleScales]) -> list[ModuleScales]:
        by_number = {each.number: each for each in modules if each.number not in self._numbers}
        return [by_number[number] for number in sorted(by_number)]

    def _extremes(self, value: int, group: ProcessGroup) -> tuple[int, int]:
        """Returns the least and the greatest ``value`` that any rank has given."""
        both = torch.tensor([-value, value], device=self.device)
        dist.all_reduce(both, dist.ReduceOp.MAX, group=group)
        negated, most = both.tolist()
        return -negated, most


_rosters: weakref.WeakKeyDictionary[ProcessGroup, Roster] = weakref.WeakKeyDictionary()


def roster_of(group: ProcessGroup) -> Roster:
    return _rosters.get(group) or _rosters.setdefault(group, Roster())


def reduced(rows: list[Tensor], group: ProcessGroup, device: torch.device) -> tuple[Tensor, ...]:
    """Returns each element's maximum over the ranks, in one collective."""
    joined = torch.cat([row.to(device) for row in rows])
    dist.all_reduce(joined, dist.ReduceOp.MAX, group=group)
    return joined.split([len(row) for row in rows])
