"""What a budget learns from the first steps, and how far it has got."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from ..tensors.log import PassLog
from .profile import Profile

_MOST_RESTARTS = 3


class Phase(Enum):
    MEASURE = auto()  # there is no plan: hold one layer, time everything, and try every replay
    RETIME = auto()  # run a plan and time it again, since the first step paid for warming up
    STEADY = auto()  # only look plans up


@dataclass(frozen=True)
class Calibration:
    """All that plans are made from. It is plain data."""

    profile: Profile  # the layers with their proven replays, and the link
    proven: frozenset[tuple[int, str]]  # the replays that passed their trials, by layer and name


class _TimedPass(NamedTuple):
    log: PassLog
    scale: float  # of its batch, against the measured one


class Calibrator:
    """Owns the ``Phase`` and the ``Calibration``.

    The budget policy calls ``advance`` before each pass. A pass calls ``note_trials`` for each
    layer that it measures, and ``submit`` or ``start_over`` when its backward has ended.
    """

    def __init__(self) -> None:
        self.phase = Phase.MEASURE
        self.calibration: Calibration | None = None
        self._trials: defaultdict[int, dict[str, float | None]] = defaultdict(dict)
        self._submitted: _TimedPass | None = None
        self._restarts = 0

    def trials_of(self, layer: int) -> Mapping[str, float | None]:
        """The seconds that each replay took, or None if it gave other bits."""
        return self._trials[layer]

    def note_trials(self, layer: int, trials: Mapping[str, float | None]) -> None:
        self._trials[layer].update(trials)

    def submit(self, phase: Phase, log: PassLog, scale: float) -> bool:
        """Returns whether the pass is taken. The first of each timed phase is."""
        if phase is not self.phase or phase is Phase.STEADY or self._submitted is not None:
            return False
        self._submitted = _TimedPass(log, scale)
        return True

    def advance(self) -> None:
        """Reads the submitted pass. That is left until now because it waits for the device."""
        if self._submitted is None:
            return
        log, scale = self._submitted
        if self.calibration is None:
            calibration = Calibration(Profile.of(log), self._passed_trials())
            phase = Phase.RETIME
        else:
            profile = self.calibration.profile.retimed(log, scale)
            calibration = replace(self.calibration, profile=profile)
            phase = Phase.STEADY
        self.calibration, self.phase, self._submitted = calibration, phase, None

    @property
    def may_start_over(self) -> bool:
        return self._restarts < _MOST_RESTARTS

    def start_over(self) -> None:
        self._restarts += 1
        self._trials.clear()
        self.calibration, self.phase, self._submitted = None, Phase.MEASURE, None

    def _passed_trials(self) -> frozenset[tuple[int, str]]:
        return frozenset(
            (layer, name)
            for layer, trials in self._trials.items()
            for name, seconds in trials.items()
            if seconds is not None
        )
