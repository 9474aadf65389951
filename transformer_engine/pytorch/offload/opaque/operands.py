"""Makes the random operands of trials, and compares their results."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


def random_like(like: Any, shape: Sequence[int], seed: int) -> Tensor:
    """Draws from a generator of its own. Whole numbers are zero, so that they may be indices."""
    tensor = torch.zeros(tuple(shape), dtype=like.dtype, device=like.device)
    generator = torch.Generator(like.device).manual_seed(seed)
    if like.dtype in (torch.bool, torch.int8, torch.uint8):  # a mask, or a packed weight
        return tensor.bernoulli_(generator=generator)
    if tensor.is_floating_point() and tensor.itemsize == 1:
        return tensor.half().normal_(generator=generator).to(like.dtype)
    return tensor.normal_(generator=generator) if tensor.is_floating_point() else tensor


def is_same(found: Tensor, expected: Tensor) -> bool:
    """Takes NaN, as from the root of a negative, to equal NaN."""
    return torch.equal(found, expected) or torch.equal(found.nan_to_num(), expected.nan_to_num())


def are_close(found: Tensor, expected: Tensor, dtypes: Iterable[torch.dtype]) -> bool:
    """Returns whether they differ only by the rounding of the least precise of ``dtypes``."""
    if found.shape != expected.shape or is_same(found, expected):
        return found.shape == expected.shape
    floats = [each for each in dtypes if each.is_floating_point and each.itemsize > 1]
    tolerance = math.sqrt(max((torch.finfo(each).eps for each in floats), default=0)) / 4
    found, expected = (each.float().nan_to_num(0, 0, 0) for each in (found, expected))
    return bool((found - expected).norm() <= tolerance * expected.norm())
