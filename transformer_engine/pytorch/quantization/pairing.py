"""Finds out which of a rank's new modules are the same as which of its peers'.

A module has no identity that another process could know. So two count as the same if they have the
same name and shapes, and were built from the same call stack, each in the same turn. Those that
remain count as the same only if they fill the same places in every rank's list.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Sequence

import torch
import torch.distributed as dist

from ..common_types import ProcessGroup
from .module_scales import ModuleScales


def paired(
    new: Sequence[ModuleScales],
    ran: Collection[ModuleScales],
    group: ProcessGroup,
    device: torch.device,
) -> list[ModuleScales]:
    """Returns the modules that all ranks have, in one order for all. The host waits for them.

    If one that ``ran`` could be any of several on another rank, all ranks raise.
    """

    def extremes(values: Sequence[int]) -> list[tuple[int, int]]:
        both = torch.tensor([[-value, value] for value in values], dtype=torch.int64, device=device)
        dist.all_reduce(both, dist.ReduceOp.MAX, group=group)
        return [(-negated, most) for negated, most in both.tolist()]

    kinds = defaultdict(list)
    for scales in new:
        kinds[_digest(scales.site, scales.name, scales.shapes)].append(scales)
    # A kind that all have is among the first rank's. The 0 keeps the lists from being empty.
    offered = [0, *kinds] if group.rank() == 0 else []
    ((_, count),) = extremes([len(offered)])
    keys = [most for _, most in extremes(offered or [0] * count)]
    counts = dict(zip(keys, extremes([len(kinds[key]) for key in keys])))

    shared = [each for key, (least, most) in counts.items() if least == most for each in kinds[key]]
    unsure = {
        each for key, (least, most) in counts.items() if 0 < least < most for each in kinds[key]
    }
    settled = {*shared}
    rest = {each: place for place, each in enumerate(new) if each not in settled}
    layout = _digest([(place, each.name, each.shapes) for each, place in rest.items()])
    (least, most), (_, has_run_unsure) = extremes([layout, int(not unsure.isdisjoint(ran))])
    if least == most:
        return [*shared, *rest]
    if has_run_unsure:
        raise RuntimeError(
            "The ranks of fp8_group built different numbers of like modules in one place, so their "
            "FP8 scales cannot be paired. Tell the modules apart with name=, pass fp8_autocast an "
            "fp8_group of ranks that build the same ones, or use DelayedScaling(reduce_amax=False)."
        )
    return shared


def _digest(*values: object) -> int:
    """Returns a positive number that depends on the values alone, in any process."""
    return 1 + int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=7).digest(), "big")
