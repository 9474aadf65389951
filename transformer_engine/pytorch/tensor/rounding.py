"""Chooses the scale of a stored FP8 tensor, and rounds to it. Nothing here waits for the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ..kernels.reference import fitting_scale

_SLACK = 1 + 2**-5  # a value this far past the largest code would round to it anyway
_SAMPLES = 1024


class Scale(NamedTuple):
    """Holds a scale and its inverse, as float32 scalars.

    Each was rounded, so neither can be computed exactly from the other.
    """

    factor: Tensor  # takes values to codes
    inverse: Tensor  # takes codes to values

    @classmethod
    def of_inverse(cls, inverse: Tensor) -> "Scale":
        inverse = inverse.reshape(())
        return cls(inverse.reciprocal(), inverse)

    def unless(self, condition: Tensor, other: "Scale") -> "Scale":
        return Scale(*(torch.where(condition, b, a) for a, b in zip(self, other)))


def as_rows(values: Tensor) -> Tensor:
    """Returns ``values`` as a matrix, which is what the kernels take."""
    has_rows = values.dim() and values.numel()
    return values.reshape(-1, values.size(-1)) if has_rows else values.reshape(1, -1)


def amax(values: Tensor) -> Tensor:
    return kernels.amax(as_rows(values))


def to_bytes(values: Tensor, scale: Scale, fp8_dtype: torch.dtype) -> Tensor:
    """Returns the nearest codes, as uint8 in the shape of ``values``."""
    codes, _ = kernels.cast(as_rows(values), kernels.Quantize(fp8_dtype, scale.factor))
    return codes.view(torch.uint8).view(values.shape)


def fitted(largest_value: Tensor, fp8_dtype: torch.dtype) -> Scale:
    """Returns the scale under which ``largest_value`` is the largest code."""
    factor = fitting_scale(largest_value, torch.finfo(fp8_dtype).max, otherwise=1.0)
    return Scale(factor, factor.reciprocal())


def refitted(
    present: Scale, largest_value: Tensor, dtype: torch.dtype, fp8_dtype: torch.dtype
) -> Scale:
    """Returns the ``fitted`` scale, or ``present`` if the largest value has not changed.

    So an unchanged tensor keeps even the last bit of its scale. Torch's checkpointing creates an
    optimizer's state by a step that should change nothing.
    """
    is_unchanged = _limit(present, fp8_dtype).to(dtype) == largest_value
    return fitted(largest_value, fp8_dtype).unless(is_unchanged, present)


def preferred(values: Tensor, inverse: Tensor, fp8_dtype: torch.dtype) -> Scale:
    """Returns the scale with this inverse, or the fitted one if the values are too large for it."""
    largest, given = amax(values), Scale.of_inverse(inverse)
    fits = (given.inverse > 0) & ~(largest > _limit(given, fp8_dtype) * _SLACK)
    return fitted(largest, fp8_dtype).unless(fits, given)


def recovered(values: Tensor, fp8_dtype: torch.dtype) -> Scale:
    """Returns the scale that the values had, if they were FP8 before, or else the fitted one.

    Full state dicts and collectives carry FP8 weights in high precision. With any other scale
    they would be rounded a second time. Each candidate is tried on a sample.
    """
    largest = amax(values)
    default = fitted(largest, fp8_dtype)
    if not values.numel():
        return default
    top = torch.finfo(fp8_dtype).max
    inverses = torch.cat([default.inverse[None], _candidates(largest, values.dtype, fp8_dtype)])

    # An odd step does not keep to a few columns of a matrix of even width.
    sample = values.flatten()[:: values.numel() // _SAMPLES | 1].float()
    rounded = (sample / inverses[:, None]).clamp_(-top, top).to(fp8_dtype).float()
    errors = ((rounded * inverses[:, None]).to(values.dtype).float() - sample).abs_().sum(1)
    least, best = errors.nan_to_num(torch.inf).min(0, keepdim=True)
    precision = max(torch.finfo(values.dtype).eps, torch.finfo(torch.float32).eps)
    is_better = (least[0] < errors[0]) & (least[0] <= precision * sample.abs().sum())
    return default.unless(is_better, Scale.of_inverse(inverses[best]))


def _candidates(largest: Tensor, dtype: torch.dtype, fp8_dtype: torch.dtype) -> Tensor:
    """Returns the inverse scales under which ``largest`` is a code, up to a power of two.

    First come those that fit some value of ``dtype``, as that of a whole weight does.
    """
    top_byte = 0x7E if fp8_dtype is torch.float8_e4m3fn else 0x7B
    codes = torch.arange(top_byte, top_byte - 8, -1, device=largest.device).to(torch.uint8)
    inverses = largest / codes.view(fp8_dtype).float()
    tops = (inverses * torch.finfo(fp8_dtype).max).to(dtype if dtype.itemsize == 2 else torch.float)
    fitting = fitted(_with_neighbours(tops).float(), fp8_dtype).inverse
    return torch.cat([fitting, _with_neighbours(inverses)])


def _with_neighbours(values: Tensor) -> Tensor:
    bits = values.view(torch.int16 if values.itemsize == 2 else torch.int32)
    return torch.cat([bits, bits - 1, bits + 1]).view(values.dtype)


def after_partial_write(
    present: Scale, own: Scale, written: Tensor, rest: Tensor, fp8_dtype: torch.dtype
) -> Scale:
    """Returns the scale for a tensor of which a part is written.

    ``written`` and ``rest`` are the largest magnitudes of that part and of the others, and ``own``
    is the scale that the part would have alone. The others keep their values unless the part is
    too large for the present scale, since a scale that shrinks by a power of two rounds nothing.
    """
    limit = _limit(present, fp8_dtype)
    unused = (limit / torch.maximum(written, rest)).log2().floor().nan_to_num(0, 0, 0).clamp(min=0)
    shrunk = Scale.of_inverse((present.inverse / unused.exp2()).clamp(min=2.0**-126))
    has_outgrown = written.isfinite() & (written > limit * _SLACK)
    return shrunk.unless((rest == 0) | has_outgrown, own)


def inverse_in_use(data: Tensor, inverse: Tensor) -> Tensor:
    """Returns ``inverse``, or zero if every code is zero.

    Such a tensor's scale says nothing about its values.
    """
    return inverse.reshape(()) * (data & 0x7F).bool().any()


def _limit(scale: Scale, fp8_dtype: torch.dtype) -> Tensor:
    return scale.inverse * torch.finfo(fp8_dtype).max
