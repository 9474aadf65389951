"""The saved-tensor hooks. They divide a run into passes and layers, and tell the schedule."""

import functools
import threading
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from .. import torch_internals
from ..torch_internals import never_compiled
from .by_storage import ByStorage
from .capture import Weights
from .depot import Depot
from .device import device_for, is_capturing_a_graph
from .diagnosis import NOTHING_FREED, warn_if_nothing_freed
from .layer import Layer
from .log import LayerLog, PassLog
from .notices import Notices
from .passes import Pass
from .saved import Attached, Holder, Kept, Saved
from .schedule import Schedule
from .settings import Settings
from .stores.tiers import warn_if_in_memory
from .trace import Activity
from .views import has_plain_storage, inner_tensors
from .weights import WeightIndex

_CPU = torch.device("cpu")


_Packed = tuple[Saved, Pass | None, int, int]  # with its pass, layer and position


class Engine:
    """Serves one device: the first GPU that it sees a tensor on, and until then the CPU."""

    def __init__(self, settings: Settings, make_schedule: Callable[[], Schedule]) -> None:
        self.settings, self._make_schedule = settings, make_schedule
        self.notices = Notices()
        self.layer: Layer | None = None
        self.latest: PassLog | None = None
        self.finished_steps = self.streamed_bytes = 0
        if settings.offload_dir is not None:
            warn_if_in_memory(settings.offload_dir, self.notices)
        self.streamed: ByStorage[Holder] = ByStorage()
        self.before_node: Callable[[LayerLog, int], None] | None = None
        self.lasting: ByStorage[bool] = ByStorage()
        self._passes: list[weakref.ref[Pass]] = []
        self._open: Callable[[], Pass | None] = lambda: None  # the pass that the next layer joins
        self._is_bound = False
        self._serve(_CPU)

    def _serve(self, where: torch.device) -> None:
        device = device_for(where)
        assert device is not None
        self.depot = Depot(device, self.settings, self.notices)
        self.schedule = self._make_schedule()
        self.weights = WeightIndex(self.depot) if self.settings.offload_weights else None

    def notice_device(self, tensor: Tensor) -> None:
        """Moves over to the tensor's GPU, carrying on with the layer that is open."""
        where = tensor.device
        if where == self.depot.device.where or where.type == "cpu":
            return
        is_real = has_plain_storage(tensor) or inner_tensors(tensor) is not None
        if not is_real or device_for(where) is None:
            return
        if self._is_bound:
            self.notices.warn(
                "devices",
                f"Tensors on {where} are not offloaded, since this context serves "
                f"{self.depot.device.where}. Use one context for each GPU.",
            )
            return
        layers_so_far = 0 if self.layer is None else len(self.layer.current.layers)
        self._is_bound, self._passes = True, []
        self._serve(where)
        self.end_pass()
        for _ in range(layers_so_far):
            self.begin_layer()

    # Forward

    def can_record(self) -> bool:
        """Whether a layer that starts now should be ours."""
        if not torch.is_grad_enabled():
            return False
        if is_capturing_a_graph():
            raise RuntimeError(
                "Offloading cannot be captured in a CUDA graph, because it allocates and waits on "
                "other streams. Capture with offloading disabled, or do without the graph."
            )
        # Taking a checkpoint's tensors would undo it, and would differ between its two runs.
        if torch_internals.backward_id() is not None or torch_internals.inside_checkpoint():
            self.notices.warn(
                NOTHING_FREED,
                "Offloading frees nothing here, because it runs inside a checkpoint. Put the "
                "checkpoint inside the offloading context, so that its inputs are offloaded.",
            )
            return False
        return True

    def begin_layer(self) -> None:
        current = self._open() or self._begin_pass()
        self.depot.trace = current.log.trace
        index = len(current.layers)
        current.layers.append(LayerLog(index, first_position=current.position + 1))
        current.log.trace.tick(Activity.FORWARD, index, current.position)
        if self.weights is not None:
            self.weights.prepare_for(index)
        self.schedule.begin_layer(current)
        self._tidy(current, index - 1)
        self.layer = Layer(
            current, self.schedule, Weights(self.weights, self.streamed, self.lasting)
        )

    def end_layer(self) -> None:
        layer, self.layer = self.layer, None
        if layer is None:
            return
        current = layer.current
        try:
            layer.close()
        except BaseException:
            self.end_pass()
            raise
        if len(current.layers) == self.settings.model_layers:
            self.end_pass()
        elif current.position >= 0 and self.schedule.backward_ends_pass:
            self._open = weakref.ref(current)  # so that dropping the graph ends the pass

    def discard_layer(self) -> None:
        """Forgets a layer that turned out to have nothing in it."""
        if self.layer is not None and self.layer.current.position < self.layer.log.first_position:
            current, self.layer = self.layer.current, None
            current.layers.pop()
            current.log.trace.tick(Activity.ELSEWHERE)
        self.end_layer()

    def end_forward(self) -> None:
        if (current := self._open()) is not None and current.layers:
            self.schedule.end_forward(current)
        self.end_pass()

    def end_pass(self) -> None:
        self.layer, self._open = None, lambda: None

    def _begin_pass(self) -> Pass:
        self.depot.replay_watch.raise_if_any_differed()
        others = [each for ref in self._passes if (each := ref()) is not None]
        if all(other.backward_id is not None for other in others):
            self.depot.gauge.peak = self.depot.gauge.resident
        current = Pass(self.depot)
        self._passes = [weakref.ref(each) for each in (*others, current)]
        self._open = lambda: current
        self.schedule.begin_pass(current, others)
        return current

    @never_compiled
    def pack(self, tensor: Tensor) -> _Packed:
        if self.layer is None or torch_internals.backward_id() is not None:
            return Kept(tensor), None, -1, -1
        if not tensor.is_cpu and tensor.device != self.depot.device.where:
            self.notice_device(tensor)
        layer, current = self.layer, self.layer.current
        self.latest = current.log
        return layer.pack(tensor), current, layer.log.index, current.position

    # Backward

    @never_compiled
    def unpack(self, packed: _Packed) -> Tensor:
        saved, current, layer, position = packed
        backward_id = torch_internals.backward_id()
        if current is None or backward_id is None or current.depot is not self.depot:
            return saved.load()
        if current.backward_id != backward_id:
            self._begin_backward(current, backward_id)
        if current.is_all_here and current.layer == layer:
            return saved.load()
        if current.position != position or self.depot.trace is not current.log.trace:
            self._begin_node(current, layer, position)
        if type(saved) is Attached and saved.is_left_to_backward:
            return torch.empty((), device=self.depot.device.where)
        return saved.load()

    def _begin_backward(self, current: Pass, backward_id: int) -> None:
        if self.layer is not None and self.layer.current is current:  # called inside the context
            self.discard_layer()
        if self._open() is current and self.schedule.backward_ends_pass:
            self.end_pass()
        if current.backward_id is None:
            self.schedule.note_backward(current)
            current.log.audit()
            current.log.is_audited = self.schedule.backward_ends_pass
            warn_if_nothing_freed(current, self.schedule, self.notices)
        current.backward_id, current.layer, current.position = backward_id, -1, -1
        current.is_all_here = not (
            current.is_timed or self.before_node or current.log.has_absences()
        )
        if not current.is_all_here:
            self.schedule.begin_backward(current)
        torch_internals.after_backward(functools.partial(self._end_backward, current))

    def _begin_node(self, current: Pass, layer: int, position: int) -> None:
        trace = current.log.trace
        if self.depot.trace is not trace:
            self.depot.trace.tick(Activity.ELSEWHERE)
            self.depot.trace, current.layer = trace, -1
        is_new_layer = layer != current.layer
        current.layer, current.position = layer, position
        if is_new_layer:
            self._tidy(current, layer)
            trace.tick(Activity.BACKWARD, layer)
        if self.before_node is not None:
            self.before_node(current.layers[layer], position)
        if not current.is_all_here:
            self.schedule.begin_node(current)
        if is_new_layer:
            current.bring_weights_home(layer)

    def _end_backward(self, current: Pass) -> None:
        current.bring_weights_home(0)
        current.log.trace.tick(Activity.ELSEWHERE)
        self.depot.replay_watch.submit()
        self.finished_steps += 1
        self.schedule.end_backward(current)

    def _tidy(self, current: Pass, layer: int) -> None:
        if layer >= 0 and current.log.trace.has_transfers and not self.depot.device.is_accelerator:
            with current.log.trace.during(Activity.SETUP):
                self.depot.device.tidy(current.layers[layer].nbytes)


class _Thread(threading.local):
    engines: tuple[Engine, ...] = ()


_active = _Thread()


class Activation:
    """An engine being on for this thread, with its hooks installed if it can record."""

    def __init__(self, engine: Engine) -> None:
        self.records = engine.can_record()
        self._hooks = torch.autograd.graph.saved_tensors_hooks(engine.pack, engine.unpack)
        if self.records:
            self._hooks.__enter__()
        _active.engines += (engine,)

    def end(self) -> None:
        _active.engines = _active.engines[:-1]
        if self.records:
            self._hooks.__exit__()


def is_active() -> bool:
    return bool(_active.engines)


def open_layer(tensor: Tensor | None = None) -> Layer | None:
    """Give a tensor that is about to be saved, since the first on a GPU starts a new object."""
    engine = _active.engines[-1] if _active.engines else None
    if engine is None or engine.layer is None or torch_internals.backward_id() is not None:
        return None
    if tensor is not None:
        engine.notice_device(tensor)
    return engine.layer


def current_layer(tensor: Tensor | None = None) -> Layer | None:
    """The open layer, if what is saved now reaches it: inside a checkpoint it does not."""
    if not _active.engines:
        return None
    receiver = getattr(torch_internals.active_pack_hook(), "__self__", None)
    return open_layer(tensor) if receiver is _active.engines[-1] else None
