"""Keeps what a budget has measured of the model, and decides when to measure again.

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
from ..tensors.log import LayerState, PassLog, Role, SavedStorage
from .planning import PlanBook

_MOST_KEPT = 8
_FREE_TRIES = 3  # after so many calibrations that served no pass, each next one has to wait longer
_ALERT_FOR = 8  # how many passes expect to measure after one found out too late that it had to


@dataclass(eq=False)
class Measurement:
    """Holds the results that the measuring passes in flight share."""

    # By layer: the seconds that each replay took, or None if it gave other bits.
    verified: defaultdict[int, dict[str, float | None]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    needs: WorkingMemory = field(default_factory=WorkingMemory)
    is_submitted: bool = False


@dataclass(eq=False)
class Calibration:
    plans: PlanBook  # it also holds the profile
    proven: frozenset[tuple[int, str]]  # the replays that passed verification, by layer and name
    needs: WorkingMemory
    is_retimed: bool = False  # a second pass has timed it, since the first paid for warming up


class Batch(NamedTuple):
    """Holds the calibration that a pass is taken to match, and the forecast of its sizes."""

    calibration: Calibration
    forecast: Forecast


class FirstActivation(NamedTuple):
    """Describes a pass's first saved activation, which is all we know while that layer runs."""

    layer: int
    name: str
    bucket: int  # of its size


class Calibrator:
    """Owns the calibrations, and the batch that each first activation last turned out to be.

    The budget calls ``advance`` before each pass. The pass asks for a ``guess`` at its first
    activation, and has that layer recognised when it ends. If it is not, the pass measures. When
    its backward has ended, it calls ``submit``, ``confirm`` or ``doubt``.
    """

    def __init__(self, make_plans: Callable[[Profile], PlanBook], largest_scale: float) -> None:
        self.known: list[Calibration] = []  # the latest first
        self._make_plans = make_plans
        self._largest_scale = largest_scale  # how many times the measured size a batch may be
        self._guesses: dict[FirstActivation, Batch | None] = {}
        self._measurement: tuple[FirstActivation | None, Measurement] | None = None
        self._measured: tuple[PassLog, Measurement] | None = None
        self._retimed: tuple[PassLog, Calibration, Sequence[float]] | None = None
        self._futile = 0  # calibrations that were made, less passes that bore one out
        self._patience = 0  # for so many passes, any calibration that is large enough will do
        self._alert = 0  # what is left of _ALERT_FOR

    @property
    def expects_to_measure(self) -> bool:
        return not self.known or self._alert > 0

    def advance(self) -> None:
        self._alert, self._patience = max(0, self._alert - 1), max(0, self._patience - 1)
        self.read_times()

    def read_times(self) -> None:
        """Takes in the submitted passes, which is left until the next because it waits."""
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
            self._futile += 1
            self._alert, self._patience = 0, 2**self._futile * (self._futile > _FREE_TRIES)
            known = [new, *self.known[: _MOST_KEPT - 1]]
            self.known, self._measured, self._measurement = known, None, None

    # While a pass begins

    def begins_at(self, layer: int) -> bool:
        """Returns whether ``layer`` is the one by which some calibration recognises a pass."""
        return any(known.plans.profile.first_layer == layer for known in self.known)

    def first_activation(self, layer: int, saved: SavedStorage) -> FirstActivation | None:
        """Describes ``saved``, or returns None for a weight, whose size says nothing of a batch."""
        is_copy = any((layer, saved.name) in known.plans.profile.weights for known in self.known)
        if saved.role is Role.WEIGHT or is_copy:
            return None
        return FirstActivation(layer, saved.name, bucket_of(saved.nbytes))

    def guess(self, first_activation: FirstActivation) -> Batch | None:
        batch = self._guesses.get(first_activation)
        return batch if batch is not None and batch.calibration in self.known else None

    def recognise(self, layer: LayerState) -> Batch | None:
        """Returns the closest match for ``layer``, the first of its pass to save much, if any."""
        found = []
        for calibration in self.known:
            profile = calibration.plans.profile
            if profile.first_layer == layer.index:
                observation = LayerObservation(profile, layer)
                may_serve = observation.is_alike or self._patience
                if may_serve and observation.scale <= self._largest_scale:
                    found.append((calibration, observation))
        if not found:
            return None
        calibration, observation = min(
            found, key=lambda pair: (not pair[1].is_alike, abs(math.log(pair[1].scale)))
        )
        return Batch(calibration, Forecast(calibration.plans.profile, [observation]))

    def record_outcome(self, first_activation: FirstActivation, batch: Batch | None) -> None:
        self._guesses[first_activation] = batch

    def measurement(self, first_activation: FirstActivation | None, is_late: bool) -> Measurement:
        """Returns the measurement shared by passes that begin alike, to verify a replay once."""
        if is_late:
            self._alert = _ALERT_FOR
        if self._measurement is None or self._measurement[0] != first_activation:
            self._measurement = first_activation, Measurement()
        return self._measurement[1]

    # When its backward has ended

    def submit(self, log: PassLog, measurement: Measurement) -> bool:
        """Takes the first measuring pass in flight, and returns whether ``log`` is that one."""
        is_taken = self._measured is None and not measurement.is_submitted
        if is_taken:
            self._measured = log, measurement
            measurement.is_submitted = True
        return is_taken

    def confirm(self, log: PassLog, batch: Batch, is_timed: bool) -> None:
        if batch.forecast.observations[0].is_alike:
            self._futile = max(0, self._futile - 1)
            self._patience *= self._futile >= _FREE_TRIES
        if is_timed and not batch.calibration.is_retimed and self._retimed is None:
            self._retimed = log, batch.calibration, batch.forecast.ratios

    def doubt(self, *calibrations: Calibration) -> None:
        """Forgets ``calibrations``, since the model has changed past its first layer."""
        if not self._patience:
            self.known = [known for known in self.known if known not in calibrations]
