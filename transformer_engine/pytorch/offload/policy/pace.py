"""Tells the step plan how fast a model's passes run, and how many of them make a step."""

from ..plan.records import Action
from ..plan.step_time import Speeds
from ..tensors.log import PassLog
from .calibration import Calibrator


class Pace:
    """Owns what the latest measuring pass has shown, which it scales to other inputs."""

    def __init__(self, calibrator: Calibrator) -> None:
        self.passes = 1  # the most that any step of the optimizer has had
        self.spilled = 0.0  # of saved tensors, for which plans have had too little RAM
        self._calibrator = calibrator
        self._passes_so_far = 0
        self._input_bytes = 0  # of that pass
        self._held = 0  # the saved bytes that it could not drop
        self._speeds: Speeds | None = None

    def record_pass(self) -> None:
        self._passes_so_far += 1

    def record_step(self) -> None:
        self.passes, self._passes_so_far = max(self.passes, self._passes_so_far), 0

    def record_spill(self, nbytes: float) -> None:
        self.spilled += max(0, nbytes)

    def record_measured(self, input_bytes: int, log: PassLog) -> None:
        held = [each.nbytes for each in log.storages() if each.action is not Action.RECOMPUTE]
        self._input_bytes, self._held, self._speeds = input_bytes, sum(held), None
        self.spilled = 0

    def least_saved(self, input_bytes: int, layers: int) -> float:
        """Returns what no plan can recompute. Until it is measured, that is each layer's input."""
        if not self._input_bytes:
            return layers * input_bytes
        return self._held * input_bytes / self._input_bytes

    def speeds(self, input_bytes: int) -> Speeds | None:
        """Returns those of that pass. Later times are better, but would move the state again."""
        if self._input_bytes and self._speeds is None:
            self._calibrator.read_times()
            for calibration in self._calibrator.known[:1]:
                layers, link = calibration.plans.profile.layers, calibration.plans.profile.link
                forward = sum(layer.forward_seconds for layer in layers)
                backward = sum(layer.backward_seconds for layer in layers)
                self._speeds = Speeds(forward, backward, min(link.offload, link.prefetch))
        if self._speeds is None:
            return None
        scale, speeds = input_bytes / self._input_bytes, self._speeds
        return speeds._replace(forward=scale * speeds.forward, backward=scale * speeds.backward)
