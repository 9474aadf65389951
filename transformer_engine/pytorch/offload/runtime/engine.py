"""The engine, which divides a run into passes and layers, and is autograd's pair of hooks."""

import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..._torch import (
    autograd_state,
    backward_calls,
    checkpoint_bypass,
    checks,
    compiler,
    data_assignments,
    dispatch,
    module_calls,
    patches,
    plain_routines,
    private,
    saved_hooks,
    transforms,
)
from ..._torch.compiler import never_compiled
from ..._torch.transforms import unobserved
from ..params import offloaded_param
from ..params.offloader import LayeredModel
from ..params.saved_weights import PassWeights
from ..platform.device import is_capturing_a_graph
from ..platform.notices import Notices, Topic
from ..platform.settings import Settings
from ..platform.weak import WeakList
from ..policy.base import PolicyMaker
from ..report.report import OffloadReport, warn_if_nothing_freed
from ..tensors.log import PassLog
from ..tensors.packed import PackedActivation, PackedInPlace
from ..tensors.resources import warn_if_in_memory
from ..tensors.trace import Activity, Trace
from .backward import Backward
from .binding import DeviceBinding
from .checkpoints import CheckpointRule
from .names import ModulePaths, Names, Site, Titles
from .observer import Observer
from .other_holders import HolderSearch
from .passes import Pass, audit, carry_out, move_postponed, tidy
from .recorder import LayerRecorder
from .replays import LayerReplays
from .tickets import Reassignments, Ticket

_CPU = torch.device("cpu")


def _nothing() -> None:
    """Stands in for a weak reference that has died."""


class Engine:
    """Owns which pass and layer are open, on the device of its ``DeviceBinding``.

    A frontend calls ``begin_layer`` and ``end_layer`` around each layer, and ``end_pass`` if
    anything fails. Around the layer's own code it calls ``observe`` and ``stop_observing``.
    Autograd calls ``pack`` and ``unpack``.
    """

    def __init__(
        self, settings: Settings, make_policy: PolicyMaker, model: LayeredModel | None = None
    ) -> None:
        """Takes the ``model`` if its hooks are to say what each layer and each pass is."""
        checks.OFFLOADING.require()
        self.settings, self.model = settings, model
        names = {} if model is None else {id(m): name for name, m in model.module.named_modules()}
        self.layer_names = () if model is None else tuple(names[id(m)] for m in model.layers)
        self.notices = Notices()
        self.recorder: LayerRecorder | None = None  # of the open layer
        self.observer: Observer | None = None
        self.finished_steps = 0  # each of which ends when no pass awaits its backward
        self._make_policy = make_policy
        self._holder_search = HolderSearch(self.notices)
        self._checkpoints = None if model is None else CheckpointRule(model)
        self._paths = ModulePaths()
        self._titles: defaultdict[int, Titles] = defaultdict(dict)  # by layer
        self._unchecked: tuple[PassLog, int] | None = None  # the last layer's pass and first node
        self._passes: WeakList[Pass] = WeakList()
        self._reassignments = Reassignments(self._passes.alive)
        self._open: Callable[[], Pass | None] = _nothing  # the pass that the next layer joins
        self._running: Callable[[], Backward | None] = _nothing
        self._layers_met = 0  # the most that a pass has had
        self._looks_for_modules = False
        self._first_node_outside = 0  # the number of the first that was made after the latest layer
        if settings.offload_dir is not None:
            warn_if_in_memory(settings.offload_dir, self.notices)
        self._bind(_CPU)

    # The device

    def _bind(self, where: torch.device) -> None:
        """Keeps the binding's parts at hand too, since they are needed for every tensor."""
        bound = DeviceBinding(where, self.settings, self._make_policy, self.model, self.notices)
        self.binding, self.manager, self.resources = bound, bound.manager, bound.resources
        self.policy, self.fitting = bound.policy, bound.fitting
        self.offloader, self.weights = bound.offloader, bound.weights
        self._failures, self._caches, self._narrator = bound.failures, bound.caches, bound.narrator
        if self.policy.recompute:
            plain_routines.keep(self, where.type)
            if self.policy.has_memory_budget and self._checkpoints is not None:
                checkpoint_bypass.watch(self._checkpoints)

    def notice_device(self, tensor: Tensor) -> None:
        """Moves over to the tensor's GPU if the binding says so, and reopens the open layer."""
        if not self.binding.gives_way_to(tensor):
            return
        layers_so_far = [] if self.recorder is None else self.recorder.pass_.log.layers
        site = Site() if self.recorder is None else self.recorder.site
        self.end_pass()
        self._passes.clear()
        self._layers_met = 0
        self.binding.release_weights()
        self.manager.leave(self.binding)
        self._bind(tensor.device)
        for layer in layers_so_far:
            self.end_layer()
            self._begin_layer(layer.module, site)

    def close(self) -> None:
        """Leaves the device. Graphs that are already built still work."""
        self.binding.close()
        for user in (self, self._reassignments, self._checkpoints):
            patches.release(user)

    @property
    def largest_layer_bytes(self) -> int:
        """Returns the most that one layer of the latest pass has saved."""
        latest = self.binding.latest
        return max((each.nbytes for each in latest.layers), default=0) if latest else 0

    def report(self) -> OffloadReport:
        return self.binding.report(self.layer_names, self.binding.whereabouts())

    # Forward

    def can_record(self) -> bool:
        """Returns whether a layer that starts now should be ours."""
        if not torch.is_grad_enabled():
            return False
        if is_capturing_a_graph():
            raise RuntimeError(
                "Offloading cannot be captured in a CUDA graph, because it allocates and waits on "
                "other streams. Capture with offloading disabled, or do without the graph."
            )
        # Taking a checkpoint's tensors would undo it, and would differ between its two runs.
        if autograd_state.backward_id() is not None or saved_hooks.inside_checkpoint():
            self.notices.warn(
                Topic.NOTHING_FREED,
                "Offloading frees nothing here, because it runs inside a checkpoint. Put the "
                "checkpoint inside the offloading context, so that its inputs are offloaded.",
            )
            return False
        if not private.hooks_are_allowed():
            self.notices.warn(
                Topic.HOOKS_FORBIDDEN,
                "Offloading frees nothing here, because torch.func.grad, vjp, jacrev and hessian "
                "forbid saved-tensor hooks. Use torch.autograd.grad to have it offload.",
            )
            return False
        return True

    @never_compiled
    def begin_layer(
        self, place: int | None = None, module: nn.Module | None = None, arguments: Any = None
    ) -> None:
        """Opens a layer. ``enable_offload`` gives its place, its module and that one's call."""
        caller = module_calls.innermost_module() if module is None else None
        self._begin_layer(place, Site(module, caller, private.node_count()))
        fitting = self.fitting
        is_tight = fitting and fitting.may_offload_state and not fitting.plan.keeps_everything
        if is_tight and module is not None and arguments and not module_calls.is_compiled(module):
            self._caches.begin_layer(*arguments)

    @unobserved
    def _begin_layer(self, place: int | None, site: Site) -> None:
        pass_ = self._open() or self._begin_pass()
        log = pass_.log
        self._switch_to(None, log.trace)
        index = len(log.layers)
        log.trace.tick(Activity.FORWARD, index, log.position)
        names = Names(self._paths, self._titles[index], site)
        recorder = LayerRecorder(pass_, self.weights, names, place)
        if (earlier := self.weights.index) is not None:
            if nbytes := earlier.bytes_to_prepare(index):
                carry_out(pass_.policy.admit(nbytes))
            earlier.prepare_for(index)
        recorder.open()
        if index:
            tidy(self.resources, log.layers[index - 1])
        self._looks_for_modules = index >= self._layers_met
        self._layers_met = max(self._layers_met, index + 1)
        self._unchecked = log, site.first_node
        self.recorder = recorder
        self._narrator.begin_layer(index, pass_.policy.is_measuring)
        if self._checkpoints is not None:
            self._checkpoints.enter_layer()

    @never_compiled
    def observe(self) -> None:
        """Records the open layer's operators, if its plan may replay some."""
        if self.recorder is None or not self.recorder.pass_.policy.wants_operators():
            return
        # Under any dispatch mode, forward-mode derivatives take formulas that round differently.
        if not (transforms.has_dual_tensors() or transforms.is_transformed()):
            self.observer = Observer(self._replays_for)
            dispatch.push_mode_beneath_others(self.observer)

    @never_compiled
    def stop_observing(self) -> None:
        """Stops recording, if it is. No ``unobserved`` function may call this."""
        if self.observer is not None:
            dispatch.remove_mode(self.observer)
            self.observer = None

    def stop_observing_if_needless(self) -> bool:
        """Stops recording if the pass, which has now seen a tensor, wants no operators."""
        observer, recorder = self.observer, self.recorder
        if observer is None or recorder is None or recorder.pass_.policy.wants_operators():
            return False
        # After a backward's node, autograd would put the mode back.
        is_nested = observer.is_paused or autograd_state.backward_id() is not None
        if is_nested or not dispatch.pop_mode_if_on_top(observer):
            return False
        self.observer = None
        return True

    def _replays_for(self, arguments: Sequence[Any]) -> LayerReplays | None:
        if not self.resources.device.is_accelerator and self.recorder is not None:
            for argument in arguments:
                if isinstance(argument, Tensor) and not argument.is_cpu:
                    self.notice_device(argument)
        return None if self.recorder is None else self.recorder.replays()

    @never_compiled
    def record_outputs(self, outputs: Any, module: nn.Module | None = None) -> None:
        """Takes what the latest layer returned, to see who else holds its tensors."""
        if self._checkpoints is not None:
            self._checkpoints.leave_layer()
        if self._unchecked is not None:
            log, first_node = self._unchecked
            self._unchecked = None
            self._holder_search.check(log, (outputs, module), first_node, self.unpack)
            if log.other_holders:
                self.binding.latest = log

    @unobserved
    def end_layer(self, may_be_last: bool = False) -> None:
        recorder = self.recorder
        self.recorder = None
        if recorder is None:
            move_postponed(self.resources)
            return
        pass_ = recorder.pass_
        pass_.log.trace.tick(Activity.ELSEWHERE)
        self._caches.end_layer()
        recorder.close()
        if self._checkpoints is not None and self.fitting is not None:
            self._checkpoints.review_layer(pass_, self.fitting)
        self._first_node_outside = private.node_count()
        is_last = len(pass_.log.layers) == self.settings.model_layers
        if is_last or may_be_last:
            carry_out(pass_.policy.leave_layers())
        if is_last:
            self._open = _nothing
        elif pass_.log.position >= 0 and not self.policy.is_manual:
            self._open = weakref.ref(pass_)  # so that dropping the graph ends the pass

    def end_or_discard_layer(self) -> None:
        """Forgets the open layer if it turned out to have nothing in it."""
        recorder = self.recorder
        if recorder is not None and recorder.pass_.log.position < recorder.layer.first_position:
            self.recorder = self._unchecked = None
            recorder.discard()
            recorder.pass_.log.trace.tick(Activity.ELSEWHERE)
        self.end_layer()

    @unobserved
    def end_forward(self) -> None:
        self._caches.end_forward()
        move_postponed(self.resources)
        if (pass_ := self._open()) is not None:
            carry_out(pass_.policy.end_forward())
        self.end_pass()

    @never_compiled
    def record_failure(self, error: BaseException | None, trains: bool) -> None:
        """Takes an error on its way out of a forward, whose pass has yet to be ended."""
        layer = None if self.recorder is None else self.recorder.layer.index
        where = "in forward" if layer is None else f"in the forward of layer {layer}"
        is_in_the_loss = layer is None and self._open() is not None
        self._failures.record(error, where, is_in_the_loss, trains)

    def end_pass(self) -> None:
        """Has the next layer begin a new pass. The tensors of an open layer stay as they are."""
        self.recorder, self._open, self._unchecked = None, _nothing, None
        self._caches.forget_layer()
        self._narrator.pause()
        if self._checkpoints is not None:
            self._checkpoints.leave_layer()

    def _in_flight(self) -> int:
        return sum(pass_.is_in_flight for pass_ in self._passes.alive())

    def _begin_pass(self) -> Pass:
        backward_calls.watch(self)
        data_assignments.watch(self._reassignments, self.resources.device.where.type)
        self.resources.checks.raise_if_any_differed()
        resources = self.resources
        if not self._in_flight():
            resources.ledger.begin_step()
            self.manager.meter.begin_pass()
        self._narrator.begin_pass(self.binding.latest)
        log = PassLog(Trace(resources.device, resources.ledger))
        self._failures.begin_pass()
        self._caches.begin_pass()
        policy = self.policy.begin_pass(
            log, self.offloader.backward_bytes() if self.offloader else 0
        )
        index = self.weights.index
        weights = None if index is None else PassWeights(resources, index)
        pass_ = Pass(resources, log, policy, weights)
        self._passes.add(pass_)
        self._open = lambda: pass_
        return pass_

    @never_compiled
    def pack(self, tensor: Tensor) -> Ticket:
        if self.observer is not None and not self.observer.is_paused:
            return self.observer.hide(self.pack, tensor)
        is_traced = private.dispatch_mode_count() and compiler.is_tracing()
        if self.recorder is None or is_traced:
            may_leave = not is_traced and self.offloader and self.offloader.prefetcher.outside
            packed = offloaded_param.pack(tensor) if may_leave else PackedInPlace(tensor)
            return Ticket((packed, None, None, -1))
        if not tensor.is_cpu and tensor.device != self.resources.device.where:
            self.notice_device(tensor)
        if self._looks_for_modules:  # a context is never told its layer, and FSDP swaps parameters
            for module in module_calls.running_modules():
                self.weights.learn(module)
        recorder = self.recorder
        pass_ = recorder.pass_
        log = self.binding.latest = pass_.log
        return pass_.tickets.issue(
            tensor, recorder.pack(tensor), pass_, recorder.layer, log.position
        )

    # Backward

    def before_backward_call(self, roots: Sequence[Any]) -> list[RemovableHandle]:
        hooks = []
        if (offloader := self.offloader) and offloader.is_active and self._in_flight() > 1:
            trained = itertools.chain(*offloader.found.with_gradients, offloader.trained_outside)
            hooks += offloader.gradients.offload_partial_sums(roots, trained)
        if offloader and self.policy.has_memory_budget:
            hooks += offloader.gradients.offload_unreduced(offloader.model.module)
        if (probe := self.resources.ledger.probe) is not None:
            hooks += backward_calls.around_each_node(roots, self._first_node_outside, probe)
        return hooks

    def after_backward_call(self) -> None:
        if autograd_state.backward_id() is None:
            self.resources.checks.raise_if_any_differed()

    @property
    def is_in_backward(self) -> bool:
        running = self._running()
        return running is not None and not running.has_failed

    def backward_call_failed(self, error: BaseException) -> None:
        """Takes the error of a backward, which may have been some other model's."""
        self._narrator.pause()
        layer = None
        if (running := self._running()) is not None and not running.has_failed:
            layer, running.has_failed = running.layer_index, True
        elif not self._in_flight():
            return
        where = "in backward" if layer is None else f"in the backward of layer {layer}"
        self._failures.record(error, where, is_in_the_loss=layer is None, trains=True)
        if self.weights.prefetcher is not None and self.recorder is None:
            self.weights.prefetcher.finish()  # or the model could never be collected

    @never_compiled
    def unpack(self, ticket: Ticket) -> Tensor:
        tensor, packed = self._unpack(ticket), ticket[0]
        has_left = type(packed) is PackedActivation and (
            packed.handle.stored or packed.handle.replay
        )
        if has_left and autograd_state.may_run_foreign_code():
            packed.handle.lend()
        return tensor

    def _unpack(self, ticket: Ticket) -> Tensor:
        packed, pass_, layer, position = ticket
        task = private.backward_number()
        if self.observer is not None and task >= 0:
            # A backward inside a layer must not see the mode. Autograd restores it after this node.
            dispatch.remove_mode(self.observer)
        backward: Any = None if pass_ is None else pass_.backward
        is_under_way = backward is not None and backward.task == task
        if is_under_way and not torch.is_grad_enabled():
            is_told = backward.position == position and type(packed) is PackedInPlace
            if is_told or backward.is_idle_in is layer:
                return packed.load()
        if transforms.is_transformed():
            with transforms.outside_transforms():
                return self._unpack(ticket)
        if pass_ is None or layer is None or task < 0 or pass_.resources is not self.resources:
            return packed.load()
        if not layer.is_closed:  # nothing of it has been evicted, and forward may go on
            return packed.load()
        if not is_under_way:
            backward = self._begin_backward(pass_, task)
        if self._running() is not backward:
            self._switch_to(backward, pass_.log.trace)
        if self._narrator.shows_layers and not backward.is_nested:
            self._narrator.reach_in_backward(layer.index, len(pass_.log.layers))
        return backward.load(packed, layer, position, self.unpack)

    def _begin_backward(self, pass_: Pass, task: int) -> Backward:
        is_open = self.recorder is not None and self.recorder.pass_ is pass_
        is_nested = is_open and (bool(self.layer_names) or autograd_state.backward_builds_graph())
        if not is_nested:
            if is_open:  # the training step's own backward, called inside the context
                self.end_or_discard_layer()
            if self._open() is pass_ and not self.policy.is_manual:
                self.end_pass()
            if not pass_.has_had_backward:
                self._before_first_backward(pass_)
        backward = pass_.backward = Backward(pass_, task, self.weights, is_nested)
        autograd_state.after_backward(functools.partial(self._end_backward, pass_, backward))
        return backward

    def _before_first_backward(self, pass_: Pass) -> None:
        pass_.has_had_backward = True
        move_postponed(self.resources)
        pass_.policy.record_backward()
        audit(pass_.log, is_final=not self.policy.is_manual)
        # With a second derivative, this pass is only part of the step, and others may free memory.
        is_part = autograd_state.backward_builds_graph() or any(
            each.log.derived for each in self._passes.alive()
        )
        is_intended = self.policy.is_manual or pass_.policy.may_keep_everything()
        if not (is_intended or pass_.is_derived or is_part):
            warn_if_nothing_freed(pass_.log, pass_.policy.why_nothing_moved, self.notices)

    @unobserved
    def _end_backward(self, pass_: Pass, backward: Backward) -> None:
        self._switch_to(backward, pass_.log.trace)
        backward.end()
        self._running = _nothing
        if not backward.is_nested:
            self._narrator.end_backward()
        self.finished_steps += not (backward.is_nested or self._in_flight())
        if self.recorder is not None:  # a layer's forward called it
            log = self.recorder.pass_.log
            self._switch_to(None, log.trace)
            log.trace.tick(Activity.FORWARD, self.recorder.layer.index, log.position)

    def _switch_to(self, backward: Backward | None, trace: Trace) -> None:
        """Makes this backward, or else a forward, the one whose work goes in the trace."""
        previous = self._running()
        self._running = _nothing if backward is None else weakref.ref(backward)
        if previous is not None and previous is not backward:
            previous.pause()
        self.resources.trace = trace
