"""Estimates one job, and then the jobs near it, to find what would help or what would fit."""

import bisect
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn

from ....common.sizes import GIB
from ..._torch import private
from ..params import offloadable
from ..params.sliced_steps import MOMENTS
from ..params.weights import large_parts, nbytes_of
from ..plan.step_records import MemoryEstimate
from ..platform.views import tensors_of
from ..profiling.layer_memory import LayerMemory
from .fake_model import FakeModel
from .prediction import Machine, Planning, Prediction, Weights
from .stand_ins import CPU, TooLong

_LENGTH_STEPS = 16  # between one power of two and the next, in the search for the longest
_SHORTEST = 16
_WORTH_SAYING = 0.05  # more tokens a second
_HOST_BUDGETS = [gib * GIB for gib in (24, 52, 84, 116, 244)]  # of 32, 64, 96, 128 and 256
_MORE_MICROBATCHES = 4


class StepBatch(NamedTuple):
    """What one step of the optimizer trains on."""

    rows: int  # sequences in a microbatch
    tokens: int  # in a sequence
    microbatches: int

    @property
    def total_tokens(self) -> int:
        return self.rows * self.tokens * self.microbatches

    def __str__(self) -> str:
        several = f" in each of {self.microbatches} microbatches" * (self.microbatches > 1)
        return f"{self.rows} x {self.tokens:,} tokens{several}"


class Change(NamedTuple):
    """Something that the user could change, and the share of more tokens a second for it."""

    gain: float
    what: str


class Estimator:
    """Owns the passes that have been traced on one model, by the size of their batch."""

    def __init__(self, fake: FakeModel, weights: Weights, machine: Machine) -> None:
        self.machine, self._weights = machine, weights
        self._trace = functools.cache(fake.trace)

    def plan(self, batch: StepBatch, ram: int | None = None) -> Planning:
        machine = self.machine if ram is None else self.machine._replace(ram=ram)
        return Planning(self._weights, self._trace(*batch[:2]), machine, batch.microbatches)

    def longest(self, batch: StepBatch) -> int:
        """Returns the most tokens in a sequence that fit, given that this batch's do not, or 0."""

        def fits(tokens: int) -> bool:
            return self._fitting(batch._replace(tokens=tokens)) is not None

        if batch.tokens <= _SHORTEST or not fits(_SHORTEST):
            return 0
        powers = (
            1 << bits for bits in range(_SHORTEST.bit_length() - 1, batch.tokens.bit_length())
        )
        lengths = [n + n * i // _LENGTH_STEPS for n in powers for i in range(_LENGTH_STEPS)]
        lengths = [length for length in lengths if length < batch.tokens]
        return lengths[bisect.bisect(lengths, False, lo=1, key=lambda n: not fits(n)) - 1]

    def changes(self, batch: StepBatch, now: Prediction) -> list[Change]:
        """Returns those that are worth making, the best first. Of RAM, that is the least amount."""
        rate = batch.total_tokens / sum(now.time)

        def gain(other: StepBatch, ram: int | None = None) -> float:
            planning = self._fitting(other, ram)
            return other.total_tokens / sum(planning.predict().time) / rate - 1 if planning else 0

        found = [Change(gain(other), what) for what, other in _other_batches(batch)]
        budgets = [each for each in _HOST_BUDGETS if each > self.machine.ram]
        for ram in budgets or [2 * self.machine.ram]:
            what = f"more RAM, for a host budget of {ram // GIB} GiB"
            found.append(Change(gain(batch, ram), what))
            if found[-1].gain >= _WORTH_SAYING:
                break
        return sorted((each for each in found if each.gain >= _WORTH_SAYING), reverse=True)

    def _fitting(self, batch: StepBatch, ram: int | None = None) -> Planning | None:
        try:
            planning = self.plan(batch, ram)
        except TooLong:
            return None
        return planning if planning.needs().are_met else None


def _other_batches(batch: StepBatch) -> Iterator[tuple[str, StepBatch]]:
    rows, _, passes = batch
    if passes % 2 == 0:
        larger = batch._replace(rows=2 * rows, microbatches=passes // 2)
        yield f"a larger batch in place of accumulation, {larger}", larger
    else:
        yield f"a batch of {2 * rows} sequences", batch._replace(rows=2 * rows)
    if rows % 2 == 0:
        smaller = batch._replace(rows=rows // 2, microbatches=2 * passes)
        yield f"a smaller batch with more accumulation, {smaller}", smaller
    longer = batch._replace(microbatches=_MORE_MICROBATCHES * passes)
    yield f"a larger effective batch, of {longer.microbatches} microbatches", longer


def weights_of(model: nn.Module, layers: Sequence[nn.Module]) -> Weights:
    """Takes them as they will be once the model is loaded, and its optimizer has stepped."""
    parameters = list(model.parameters())
    with private.no_torch_function():
        trained = [each.nbytes for each in parameters if each.requires_grad]
    if not trained:
        raise ValueError("None of the model's parameters requires a gradient, so it cannot train.")
    where = parameters[0].device
    outside = offloadable.find_outside(model, layers, where, may_copy=True)
    sizes = offloadable.find(model, layers, where, may_copy=True).sizes(outside)
    whole = sum(map(nbytes_of, tensors_of(model))), sum(trained), MOMENTS * sum(trained)
    return Weights(
        memory=MemoryEstimate(0, *whole, other=0),
        offloadable=sizes._replace(state=MOMENTS * sizes.stepped, forward_only=[0] * len(layers)),
        largest_trained=max(trained),
        largest_inside=max((nbytes_of(p) for each in layers for p in each.parameters()), default=0),
        largest_outside=max(map(nbytes_of, outside), default=0),
        vocabulary=max((size for each in outside for size in each.shape), default=0),
        matrix_elements=LayerMemory(layers, CPU).matrix_elements,
        is_quantised=any(map(large_parts, parameters)),
    )
