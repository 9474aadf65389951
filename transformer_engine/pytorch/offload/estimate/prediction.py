"""Asks the planners about a traced pass, in the order in which a training run asks them."""

import math
from typing import NamedTuple

from ..plan import saved_tensors, step
from ..plan.goals import AUTO
from ..plan.placement import ByKind, OffloadableBytes, place
from ..plan.records import Bandwidth, LayerRecord, Plan
from ..plan.step_records import (
    BYTES_FOR_A_LOGIT,
    LEAST_MARGIN,
    MemoryEstimate,
    StepLimits,
    StepProfile,
)
from ..plan.step_time import Speeds, StepLayout, StepTime, step_time
from ..policy.tile_room import GATHER_SHARE
from ..profiling.layer_memory import MEASURING_ALLOWANCE
from ..tiling.sizes import TILE_SHARE
from ..tiling.sums import MOST_ROUNDS
from .fake_model import TracedPass
from .gpus import Gpu
from .layers import least_saved

_ADDING_PASSES = 3  # over the gradients, to accumulate a microbatch's
_A_LATER_ROUND = 1.5  # forwards: its own, and a backward that goes about half of the way
_LOSS_COPIES = 3  # of the hidden state, that a loss has beside its tile
_BYTES_OF_A_LOGIT = 2  # whose gradient a trained head's sum gathers
_STEPPING_PASSES = 10  # over as many bytes, to clip them and for AdamW's reads and writes


class Machine(NamedTuple):
    gpu: Gpu
    ram: int  # that may be pinned
    disk: int
    disk_read: float
    disk_write: float


class Weights(NamedTuple):
    """What the planner is told of a model's parameters, whatever the batch."""

    memory: MemoryEstimate  # with no device
    offloadable: OffloadableBytes
    largest_trained: int
    largest_inside: int  # the layers
    largest_outside: int
    vocabulary: int
    matrix_elements: int  # in the layers
    is_quantised: bool  # so that frozen weights cannot be read from their checkpoint


class Needs(NamedTuple):
    """The least that a job needs, and what the machine has."""

    device: float
    usable: float
    elsewhere: float  # in RAM and on the disk together
    room: float

    @property
    def are_met(self) -> bool:
        return self.device <= self.usable and self.elsewhere <= self.room


class Prediction(NamedTuple):
    """A step of a job that fits, once its plan has settled."""

    time: StepTime
    device_bytes: float
    in_ram: ByKind
    on_disk: ByKind
    host_bytes: float
    disk_bytes: float  # of offload files
    disk_read_bytes: float
    disk_written_bytes: float
    layers: int


class Planning:
    """Owns the step plan for one batch on one machine."""

    def __init__(self, weights: Weights, traced: TracedPass, machine: Machine, passes: int) -> None:
        self._weights, self._traced, self._machine, self._passes = weights, traced, machine, passes
        usable = int((1 - LEAST_MARGIN) * machine.gpu.memory)
        other = traced.input_bytes + traced.shared_bytes
        self._memory = weights.memory._replace(usable=usable, other=other)
        self._stretch = int(saved_tensors.STRETCH_SHARE * machine.gpu.memory)  # into the margin
        self._limits = StepLimits(True, True, machine.ram)
        self._profile = self._first_profile()
        self._plan = step.plan_step(self._memory, self._profile, self._limits)
        kinds = {id(each): each for each in self._records}
        leanest = {key: least_saved(each) for key, each in kinds.items()}
        self._replan(least_saved=sum(leanest[id(each)] for each in self._records))

    def needs(self) -> Needs:
        profile, plan, traced = self._profile, self._plan, self._traced
        layer = max(each.least_peak for each in traced.layers)
        layer += sum(each.fixed_bytes for each in self._records)
        head = self._weights.largest_outside + _LOSS_COPIES * traced.input_bytes
        room = max(layer, head, profile.least_room_in_layers)
        static = self._static_bytes(self._memory.available + profile.offloadable.most_freed)
        away, machine = plan.off_the_device, self._machine
        return Needs(
            device=0 if plan.keeps_everything else static + room,
            usable=self._memory.usable + self._stretch,
            elsewhere=sum(away) - away.frozen * (not self._weights.is_quantised),
            room=machine.ram + machine.disk,
        )

    def predict(self) -> Prediction:
        saved = self._plan_saved()
        if (spilled := saved.offloaded_bytes - self._pool_room()) > 0:
            self._replan(spilled=spilled)
            saved = self._plan_saved()
        layout, passes = self._layout(), self._passes
        spilled = max(0, saved.offloaded_bytes - self._pool_room() / saved_tensors.HOST_SHARE)
        away = layout.off_the_device._replace(saved=saved.offloaded_bytes)
        on_disk = layout.on_disk._replace(saved=spilled)
        in_ram = away.less(on_disk)
        pool = max(in_ram.gradients, in_ram.saved + self._early_gradients())
        stepped, each_pass = on_disk.trained + on_disk.state, on_disk.gradients + on_disk.saved
        return Prediction(
            time=self._time(layout._replace(off_the_device=away, on_disk=on_disk), saved),
            device_bytes=self._device_bytes(saved),
            in_ram=in_ram,
            on_disk=on_disk,
            host_bytes=sum(in_ram._replace(gradients=0, saved=pool)),
            disk_bytes=sum(on_disk) - on_disk.frozen * (not self._weights.is_quantised),
            disk_read_bytes=stepped + passes * (each_pass + 2 * (on_disk.frozen + on_disk.trained)),
            disk_written_bytes=stepped + passes * each_pass,
            layers=self._profile.layers,
        )

    # The step

    def _first_profile(self) -> StepProfile:
        weights, traced, machine = self._weights, self._traced, self._machine
        whole = [each.whole for each in traced.layers]
        in_tiles = TILE_SHARE * machine.gpu.memory + _LOSS_COPIES * traced.input_bytes
        forward = sum(each.forward_seconds for each in whole)
        backward = sum(each.backward_seconds for each in whole)
        return StepProfile(
            offloadable=weights.offloadable,
            input_bytes=traced.input_bytes,
            layer_peak=MEASURING_ALLOWANCE * max(each.peak for each in traced.layers),
            saved=sum(each.saved_bytes for each in whole),
            loss=traced.outside_peak,
            largest_weight=weights.largest_trained,
            too_small=sum(each.fixed_bytes for each in whole),
            layers=len(whole),
            least_loss=min(traced.outside_peak, in_tiles),
            least_saved=len(whole) * traced.input_bytes,
            tokens=traced.tokens,
            flops=2 * traced.tokens * weights.matrix_elements,
            passes=self._passes,
            speeds=Speeds(forward, backward, machine.gpu.link_speed),
        )

    def _replan(self, **learnt: float) -> None:
        self._profile = self._profile._replace(**learnt)  # type: ignore[arg-type]
        self._plan = step.plan_step(self._memory, self._profile, self._limits)

    @property
    def _records(self) -> list[LayerRecord]:
        return [
            each.tiled if self._plan.tiles_layers else each.whole for each in self._traced.layers
        ]

    def _layout(self) -> StepLayout:
        plan, profile = self._plan, self._profile
        placed = plan.tiles_layers, *place(profile.offloadable, plan.lacking)
        layout = step.step_layout(self._memory.available, profile, self._limits, *placed)
        # The disk gets whole tensors, so a mixture's few large ones leave most layers with none.
        read = layout.on_disk.frozen + layout.on_disk.trained
        layers = plan.placement.frozen | plan.placement.trained
        one_each = len(layers) * self._weights.largest_inside
        return layout._replace(reading_share=read / one_each) if 0 < read < one_each else layout

    def _tiles_loss(self) -> bool:
        loss = BYTES_FOR_A_LOGIT * self._traced.tokens * self._weights.vocabulary
        return step.tiles_the_loss(self._plan, self._profile, loss, self._profile.saved)

    # The saved tensors

    def _early_gradients(self) -> float:
        plan = self._plan
        in_ram = plan.off_the_device.gradients - plan.on_disk.gradients
        if self._passes > 1:
            return in_ram
        return in_ram * step.early_gradients(plan, self._profile, self._unclaimed_ram())

    def _unclaimed_ram(self) -> float:
        in_ram = self._plan.off_the_device.less(self._plan.on_disk)
        return self._machine.ram - in_ram.frozen - in_ram.trained - in_ram.state

    def _pool_room(self) -> float:
        return saved_tensors.HOST_SHARE * max(0, self._unclaimed_ram() - self._early_gradients())

    def _working(self) -> tuple[float, float]:
        """Returns what a layer needs beside what it saves, and what the loss needs."""
        profile, plan = self._profile, self._plan
        working = max(each.working for each in self._traced.layers)
        if plan.tiles_layers:
            peak = min(profile.need(in_tiles=True), plan.available)
            working = max(0, peak - max(each.saved_bytes for each in self._records))
        return working, profile.least_loss if self._tiles_loss() else profile.loss

    def _plan_saved(self) -> Plan:
        plan, layers, gpu = self._plan, self._records, self._machine.gpu
        if plan.keeps_everything:
            return Plan((), int(self._profile.saved), 0, 0)
        stretched = plan.available + self._stretch
        working, loss = map(int, self._working())
        layer = max(each.saved_bytes for each in layers)
        limit = saved_tensors.limit_within(
            plan.available, stretched, working, loss, layer, gpu.memory
        )
        away = plan.off_the_device
        streamed = away.frozen + away.trained + away.gradients * (self._passes > 1)
        link = Bandwidth(gpu.link_speed, gpu.link_speed)
        link = saved_tensors.beside_the_weights(link, layers, streamed)
        disk = 0, self._machine.disk
        return saved_tensors.plan_saved(AUTO, layers, link, limit, self._pool_room(), lambda: disk)

    # What comes of them

    def _time(self, layout: StepLayout, saved: Plan) -> StepTime:
        traced, machine, sizes = self._traced, self._machine, self._profile.offloadable
        recomputing = sum(
            replay.seconds
            for record, layer in zip(self._records, saved.layers)
            for replay in record.replays
            if replay.name in layer.replays
        )
        if layout.in_tiles:
            recomputing += sum(
                part.rerun_seconds * self._reruns(part.gathered, layer.tiled_peak)
                for layer in traced.layers
                for part in layer.parts
            )
        assert self._profile.speeds is not None
        speeds = self._profile.speeds._replace(
            disk_read=machine.disk_read, disk_write=machine.disk_write
        )
        time = step_time(self._profile.work, layout, speeds, recomputing)
        outside = traced.outside_forward + traced.outside_backward
        sweeps = _STEPPING_PASSES + _ADDING_PASSES * (self._passes - 1)
        on_gradients = sweeps * self._memory.gradients / machine.gpu.memory_speed
        logits = _BYTES_OF_A_LOGIT * traced.tokens * self._weights.vocabulary
        reruns = self._tiles_loss() * self._reruns(logits * bool(sizes.outside_gradients), 0)
        return time._replace(
            computing=time.computing + self._passes * outside + on_gradients,
            recomputing=time.recomputing + self._passes * reruns * traced.outside_forward,
        )

    def _reruns(self, gathered: int, beside: float) -> float:
        """Returns how many forwards it costs to run tiles again, once for each round of sums."""
        room = self._plan.available - beside - TILE_SHARE * self._machine.gpu.memory
        if gathered <= room:
            return 1
        room = max(1, min(room, GATHER_SHARE * self._plan.tile_budget))
        return 1 + _A_LATER_ROUND * (min(MOST_ROUNDS, math.ceil(gathered / room)) - 1)

    def _static_bytes(self, available: float) -> float:
        """Leaves out the first layer's input, which is also among the saved tensors."""
        return self._memory.usable - available - self._traced.input_bytes

    def _device_bytes(self, saved: Plan) -> float:
        """A step's first backward makes the gradients as it frees the saved tensors."""
        memory, plan, (working, loss) = self._memory, self._plan, self._working()
        gradients = max(0, memory.gradients - plan.off_the_device.gradients)
        static = self._static_bytes(plan.available) - gradients
        layer = max(each.saved_bytes for each in self._records)
        kept = saved.peak_bytes + gradients * (self._passes > 1)
        peak = static + max(kept + max(working, loss), gradients + layer + working)
        return max(min(peak, memory.usable), self.needs().device)
