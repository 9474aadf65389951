"""Defines how a recipe and a group update delayed scales, so that like updates can be batched."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
import torch.distributed as dist

from ...common.recipe import DelayedScaling
from ..common_types import ProcessGroup
from .casts import FORWARD_DTYPE, gradient_dtype


class UpdateRule(NamedTuple):
    recipe: DelayedScaling
    dtype: torch.dtype
    peers: ProcessGroup | None  # the ranks that share their amaxes, if there are several

    def key(self) -> Hashable:
        """Returns a key that is equal for rules that give equal scales.

        Identity would not do, since clients make recipes anew.
        """
        recipe = self.recipe
        if callable(recipe.amax_compute_algo) or recipe.scaling_factor_compute_algo is not None:
            return id(recipe), self.peers
        algorithm = recipe.margin, recipe.amax_history_len, recipe.amax_compute_algo
        return algorithm, self.dtype, self.peers

    def turn(self) -> tuple[float, int, bool, int, str]:
        """Returns a key that orders the reductions alike on all ranks, as far as rules differ."""
        recipe, ranks = self.recipe, 1 if self.peers is None else self.peers.size()
        is_max = recipe.amax_compute_algo == "max"
        return recipe.margin, recipe.amax_history_len, is_max, ranks, str(self.dtype)


def rules_of(recipe: DelayedScaling, group: ProcessGroup | None) -> tuple[UpdateRule, UpdateRule]:
    """Returns the update rules for forward and for backward. A group of None is the world."""
    peers = None
    if recipe.reduce_amax and dist.is_initialized():
        group = dist.group.WORLD if group is None else group
        peers = group if group is not None and group.size() > 1 else None
    return UpdateRule(recipe, FORWARD_DTYPE, peers), UpdateRule(
        recipe, gradient_dtype(recipe), peers
    )
