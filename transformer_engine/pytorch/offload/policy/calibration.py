"""What a budget has learnt of the model, and when it has to learn it again.

A *calibration* comes from one measuring pass. It serves later passes that save the same tensors,
at up to a few times the size. There may be several: for a model that changes back and forth, say.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..profiling.prediction import Forecast, LayerObservation, bucket_of
from ..profiling.profile import Profile
from ..profiling.working_memory import WorkingMemory
from ..tensors.log import LayerState, PassLog, SavedStorage
from ..tensors.roles import Role
from .planning import PlanBook

_MOST_KEPT = 8
_ALERT_FOR = 8  # passes


@dataclass(eq=False)
class Measurement:
    """What the measuring passes in flight share."""

    # By layer: the seconds that each replay took, or None if it gave other bits.
    verified: defaultdict[int, dict[str, float | None]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    needs: WorkingMemory = field(default_factory=WorkingMemory)
    is_submitted: bool = False


@dataclass(eq=False)
class Calibration:
    plans: PlanBook  # with the profile
    proven: frozenset[tuple[int, str]]  # the replays that passed their trials, by layer and name
    needs: WorkingMemory
    is_retimed: bool = False  # by a second pass, since the first paid for warming up


class Batch(NamedTuple):
    """What a pass is taken to be."""

    calibration: Calibration
    forecast: Forecast


class FirstActivation(NamedTuple):
    """The first activation that a pass saves: all that is known of it while that layer runs."""

    layer: int
    name: str
    bucket: int  # of its size


class Calibrator:
    """Owns the calibrations, and what each opening has led to.

    The budget calls ``advance`` before each pass. The pass asks for a ``guess`` at its first
    activation, and has that layer recognised when it ends. If it is not, the pass measures. When
    its backward has ended, it calls ``submit``, ``confirm`` or ``doubt``.
    """

    def __init__(self, make_plans: Callable[[Profile], PlanBook], largest_scale: float) -> None:
        self.known: list[Calibration] = []  # the latest first
        self._make_plans = make_plans
        self._largest_scale = largest_scale  # of a batch, to the one that was measured
        self._guesses: dict[FirstActivation, Batch | None] = {}
        self._measurement: tuple[FirstActivation | None, Measurement] | None = None
        self._measured: tuple[PassLog, Measurement] | None = None
        self._retimed: tuple[PassLog, Calibration, Sequence[float]] | None = None
        self._alert = 0  # for so many passes, since one found out too late that it had to measure

    @property
    def expects_to_measure(self) -> bool:
        return not self.known or self._alert > 0

    def advance(self) -> None:
        """Reads the passes that were submitted. That is left until now because it waits."""
        self._alert = max(0, self._alert - 1)
        if self._retimed is not None:
            log, calibration, ratios = self._retimed
            calibration.plans.retime(log, ratios)
            calibration.is_retimed, self._retimed = True, None
        if self._measured is not None:
            log, measurement = self._measured
            proven = frozenset(
                (layer, name)
                for layer, verified in measurement.verified.items()
                for name, seconds in verified.items()
                if seconds is not None
            )
            new = Calibration(self._make_plans(Profile.of(log)), proven, measurement.needs)
            self._alert = 0
            known = [new, *self.known[: _MOST_KEPT - 1]]
            self.known, self._measured, self._measurement = known, None, None

    # While a pass begins

    def begins_at(self, layer: int) -> bool:
        """Whether a pass may be recognised by this layer."""
        return any(each.plans.profile.first_layer == layer for each in self.known)

    def first_activation(self, layer: int, saved: SavedStorage) -> FirstActivation | None:
        """None for a weight, whose size tells nothing."""
        is_copy = any((layer, saved.name) in each.plans.profile.weights for each in self.known)
        if saved.role is Role.WEIGHT or is_copy:
            return None
        return FirstActivation(layer, saved.name, bucket_of(saved.nbytes))

    def guess(self, first_activation: FirstActivation) -> Batch | None:
        batch = self._guesses.get(first_activation)
        return batch if batch is not None and batch.calibration in self.known else None

    def recognise(self, layer: LayerState) -> Batch | None:
        """Goes by the first layer of a pass that saved something large."""
        found = []
        for calibration in self.known:
            profile = calibration.plans.profile
            if profile.first_layer == layer.index:
                observation = LayerObservation(profile, layer)
                if observation.scale <= self._largest_scale and observation.is_alike:
                    found.append((calibration, observation))
        if not found:
            return None
        calibration, observation = min(found, key=lambda pair: abs(math.log(pair[1].scale)))
        return Batch(calibration, Forecast(calibration.plans.profile, [observation]))

    def record_outcome(self, first_activation: FirstActivation, batch: Batch | None) -> None:
        self._guesses[first_activation] = batch

    def measurement(self, first_activation: FirstActivation | None, is_late: bool) -> Measurement:
        """Passes that open alike try each replay only once between them."""
        if is_late:
            self._alert = _ALERT_FOR
        if self._measurement is None or self._measurement[0] != first_activation:
            self._measurement = first_activation, Measurement()
        return self._measurement[1]

    # When its backward has ended

    def submit(self, log: PassLog, measurement: Measurement) -> bool:
        """Returns whether the measuring pass is taken. The first of those in flight is."""
        is_taken = self._measured is None and not measurement.is_submitted
        if is_taken:
            self._measured = log, measurement
            measurement.is_submitted = True
        return is_taken

    def confirm(self, log: PassLog, batch: Batch, is_timed: bool) -> None:
        if is_timed and not batch.calibration.is_retimed and self._retimed is None:
            self._retimed = log, batch.calibration, batch.forecast.ratios

    def doubt(self, *calibrations: Calibration) -> None:
        """The model has changed past its first layer, as when later ones are unfrozen."""
        self.known = [each for each in self.known if each not in calibrations]
