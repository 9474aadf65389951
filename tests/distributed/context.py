"""What the tests of context parallelism share: groups of four ranks, shards, and comparisons."""

import functools
import itertools
from typing import NamedTuple

import torch
import torch.distributed as dist

from tests.support import DEVICE


class Setup(NamedTuple):
    """What to give a module, and this rank's place among all that share the sequence."""

    cp_group: object
    cp_comm_type: str
    everyone: object

    @property
    def options(self):
        return {"cp_group": self.cp_group, "cp_comm_type": self.cp_comm_type}

    @property
    def size(self):
        return self.everyone.size()

    def tokens(self, *edges):
        """This rank's, of sequences with those edges. It is written out, to test the product's."""
        rank, found = self.everyone.rank(), []
        for start, end in itertools.pairwise(edges):
            size = (end - start) // (2 * self.size)
            for chunk in (rank, 2 * self.size - 1 - rank):
                found += range(start + chunk * size, start + (chunk + 1) * size)
        return torch.tensor(found, dtype=torch.long, device=DEVICE)

    def shard(self, x, dim=0):
        return x.index_select(dim, self.tokens(0, x.size(dim)))

    def summed(self, x):
        x = x.float().clone()
        dist.all_reduce(x, group=self.everyone)
        return x


@functools.cache
def groups():
    """This rank's, by name. Rank 3 is alone in "three"."""
    members = {
        "pair": [[0, 1], [2, 3]],
        "across": [[0, 2], [1, 3]],
        "three": [[0, 1, 2], [3]],
        "four": [[0, 1, 2, 3]],
    }
    made = [(name, each, dist.new_group(each)) for name in members for each in members[name]]
    return {name: group for name, each, group in made if dist.get_rank() in each}


def setup(name, comm_type="p2p"):
    if name == "both":
        return Setup([groups()["pair"], groups()["across"]], "a2a+p2p", groups()["four"])
    return Setup(groups()[name], comm_type, groups()[name])


def error(actual, expected):
    """The largest, as a share of the largest value or of 1. NaN counts as infinite."""
    assert actual.shape == expected.shape
    if not expected.numel():
        return 0.0
    worst = (actual.float() - expected.float()).abs().nan_to_num(torch.inf).max().item()
    return worst / max(1.0, expected.abs().max().item())
