"""Estimates one job, and then the jobs near it, to find what would help or what would fit."""

import bisect
import functools
import math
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
_SPARE_RAM = 1.125  # times all that is offloaded, so that none of it is left for the disk
_MORE_MICROBATCHES = 4


class Batch(NamedTuple):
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

    def plan(self, batch: Batch, ram: int | None = None) -> Planning:
        machine = self.machine if ram is None else self.machine._replace(ram=ram)
        return Planning(self._weights, self._trace(*batch[:2]), machine, batch.microbatches)

    def longest(self, batch: Batch) -> int:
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

    def changes(self, batch: Batch, now: Prediction) -> list[Change]:
        """Returns those that are worth making, the best first."""
        rate, found = batch.total_tokens / sum(now.time), []
        for what, other, ram in self._alternatives(batch, now):
            if (planning := self._fitting(other, ram)) is not None:
                step = planning.predict()
                gain = other.total_tokens / sum(step.time) / rate - 1
                what = what.format(gib=math.ceil(step.host_bytes / GIB))
                found += [Change(gain, what)] * (gain >= _WORTH_SAYING)
        return sorted(found, reverse=True)

    def _alternatives(self, batch: Batch, now: Prediction) -> Iterator[tuple[str, Batch, int]]:
        """Yields each change in words, with its batch and its host budget."""
        (rows, _, passes), ram = batch, self.machine.ram
        more = max(2 * ram, _SPARE_RAM * (sum(now.in_ram) + sum(now.on_disk)))
        yield "more RAM, for a host budget of {gib} GiB", batch, int(more)
        if passes % 2 == 0:
            larger = batch._replace(rows=2 * rows, microbatches=passes // 2)
            yield f"a larger batch in place of accumulation, {larger}", larger, ram
        if rows % 2 == 0:
            smaller = batch._replace(rows=rows // 2, microbatches=2 * passes)
            yield f"a smaller batch with more accumulation, {smaller}", smaller, ram
        if now.in_ram.state + now.on_disk.state:
            longer = batch._replace(microbatches=_MORE_MICROBATCHES * passes)
            yield f"a larger effective batch, of {longer.microbatches} microbatches", longer, ram
        elif passes % 2:
            yield f"a batch of {2 * rows} sequences", batch._replace(rows=2 * rows), ram

    def _fitting(self, batch: Batch, ram: int | None = None) -> Planning | None:
        try:
            planning = self.plan(batch, ram)
        except TooLong:
            return None
        return planning if planning.needs().are_met else None


def weights_of(model: nn.Module, layers: Sequence[nn.Module]) -> Weights:
    """Takes them as they will be once the model is loaded, and its optimizer has stepped."""
    parameters = list(model.parameters())
    with private.no_torch_function():
        trained = [each.nbytes for each in parameters if each.requires_grad]
        where = parameters[0].device
    if not trained:
        raise ValueError("None of the model's parameters requires a gradient, so it cannot train.")
    outside = offloadable.find_outside(model, layers, where, may_copy=True)
    sizes = offloadable.find(model, layers, where, may_copy=True).sizes(outside)
    whole = sum(map(nbytes_of, tensors_of(model))), sum(trained), MOMENTS * sum(trained)
    return Weights(
        memory=MemoryEstimate(0, *whole, other=0),
        offloadable=sizes._replace(state=MOMENTS * sizes.stepped, forward_only=[0] * len(layers)),
        largest_trained=max(trained),
        largest_inside=max(nbytes_of(each) for layer in layers for each in layer.parameters()),
        vocabulary=max((size for each in outside for size in each.shape), default=0),
        matrix_elements=LayerMemory(layers, CPU).matrix_elements,
        is_quantised=any(map(large_parts, parameters)),
    )
