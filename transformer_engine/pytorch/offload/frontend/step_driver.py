"""The hooks of ``memory_budget``: they place the state, and open and close tiling's scopes."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..._torch import autograd_state, module_calls, private, saved_hooks
from ..._torch.compiler import never_compiled
from ..._torch.transforms import unobserved
from ..params.offloader import ParamOffloader
from ..platform.views import has_plain_storage, tensors_in
from ..policy.fitting import Batch
from ..policy.whole_step import StepBudget
from ..profiling import layer_memory
from ..runtime.engine import Engine
from ..runtime.tile_host import TileHost
from ..tiling import boundaries
from ..tiling.lazy import mark
from ..tiling.scope import Scope
from . import discovery
from .module_hooks import PartHook

_WIDE_COPIES = 2  # of the hidden state's width


class StepDriver:
    """Owns the scope that is open, if any, and the hooks that mark the tensors in it.

    A layer that runs in tiles has a scope to itself. Another covers what follows the layers, up to
    the end of the model's forward. The ``Driver`` calls it around each layer and each pass.
    """

    def __init__(
        self,
        engine: Engine,
        model: nn.Module,
        layers: Sequence[nn.Module],
        offloader: Callable[[], ParamOffloader],
    ) -> None:
        self._engine = engine
        self._offloader = offloader
        self._layers = layers
        self._outside = list(_outside(model, layers))
        self._width = layer_memory.width_of(layers)
        self._scope: Scope | None = None
        self._marking: list[RemovableHandle] = []  # the hooks inside the layer that has the scope
        self._has_run_a_layer = False  # in this forward
        self._tiled: dict[tuple[int, Any], bool] = {}  # by layer and shape, in this step
        self._hidden_width = 0  # as the layers left it

    def attach(self) -> Iterator[RemovableHandle]:
        for module in self._outside:
            yield module.register_forward_pre_hook(PartHook(self._enter_outside), with_kwargs=True)
            yield module.register_forward_hook(PartHook(self._exit_outside), prepend=True)

    @property
    def _policy(self) -> StepBudget:
        policy = self._engine.policy
        assert isinstance(policy, StepBudget)
        return policy

    # Passes

    def begin_pass(self, layer: nn.Module, arguments: Any) -> None:
        """Called before the first layer, which tells how large the batch is."""
        self._has_run_a_layer = False
        engine = self._engine
        for tensor in (*tensors_in(arguments), *layer.parameters()):
            engine.notice_device(tensor)
        policy, hidden = self._policy, _first_tensor(arguments)
        batch = Batch(1, 0)
        if hidden is not None and hidden.numel():
            batch = Batch(hidden.nbytes, self._width / hidden.size(-1))
        offloader = self._offloader()
        fitting = policy.fitting(engine.resources)
        placement = fitting.begin_pass(batch, offloader, policy.recompute)
        if not policy.has_waiting_passes:
            trains = torch.is_grad_enabled() or autograd_state.inside_autograd_function()
            if trains and not engine.finished_backwards:
                unsure = functools.partial(fitting.unsure_state_bytes, offloader)
                offloader.check_room(placement, fitting.surplus(self._least_saved(hidden)), unsure)
            self._tiled.clear()
            offloader.place(placement)
        fitting.record_placed(offloader)

    def _least_saved(self, hidden: Tensor | None) -> int:
        """The bytes that no plan can drop: a 16-bit input for each trained layer like the first.

        A checkpoint may cover several layers, so inside one nothing is sure.
        """
        if hidden is None or not torch.is_grad_enabled() or saved_hooks.inside_checkpoint():
            return 0
        with private.no_torch_function():
            shapes = [_shapes_in(layer) for layer in self._layers]
            trained = [any(p.requires_grad for p in layer.parameters()) for layer in self._layers]
            count = sum(is_trained and own == shapes[0] for own, is_trained in zip(shapes, trained))
            return count * hidden.numel() * min(2, hidden.itemsize)

    def end_pass(self, output: Any) -> Any:
        """Returns the model's output, in which only the logits may be deferred."""
        self._has_run_a_layer = False
        return output if self._scope is None else self._close(output, self._wide)

    def abandon(self) -> None:
        """It may be repeated."""
        for removable in self._marking:
            removable.remove()
        if self._scope is not None:
            boundaries.close(self._scope)
        self._scope, self._marking = None, []

    def _close(self, output: Any, wide: float) -> Any:
        if (scope := self._scope) is None:
            return output
        output = boundaries.finish(scope, output, wide)
        self.abandon()
        return output

    # Layers

    def leave_outside(self) -> None:
        """A layer is about to begin."""
        self._close(None, math.inf)

    def enter_layer(self, layer: nn.Module, index: int, arguments: Any) -> None:
        """A checkpoint's second run has to do as its first did, whatever has been learnt since."""
        hidden = _first_tensor(arguments)
        key = index, None if hidden is None else hidden.shape
        self._has_run_a_layer |= autograd_state.backward_id() is None
        if key not in self._tiled:
            tiles = self._policy.fitting(self._engine.resources).tiles_layers
            self._tiled[key] = tiles and _can_be_tiled(layer)
        if self._tiled[key] and not autograd_state.inside_autograd_function():
            self.abandon()
            self._scope = Scope(TileHost(self._engine, self._policy, is_in_a_layer=True))
            hook = PartHook(self._mark_input)
            for part in list(layer.modules())[1:]:
                if next(part.parameters(), None) is not None:
                    self._marking.append(part.register_forward_pre_hook(hook, with_kwargs=True))
            mark(hidden, self._scope)

    def exit_layer(self, output: Any) -> Any:
        """Returns the layer's output, built."""
        if (scope := self._scope) is None:
            return output
        output = self._close(output, math.inf)
        fitting = self._policy.fitting(self._engine.resources)
        fitting.spared_bytes = max(fitting.spared_bytes, scope.spared_bytes)
        return output

    @never_compiled
    def _mark_input(self, part: nn.Module, args: Any, kwargs: Any) -> None:
        if self._scope is not None:
            mark(next(iter((*args, *kwargs.values())), None), self._scope)

    # What follows them

    @property
    def _vocabulary(self) -> int:
        """A guess at the width of the logits: the most that any other weight has."""
        parameters = (each for module in self._outside for each in module.parameters())
        sizes = (each.shape for each in parameters if not nn.parameter.is_lazy(each))
        return max((size for shape in sizes for size in shape), default=1)

    @property
    def _wide(self) -> float:
        """A GEMM's result that is wider is taken for logits. The guess may be the positions'."""
        return min(self._vocabulary / 2, _WIDE_COPIES * self._hidden_width)

    def follow_the_layers(self, result: Any) -> None:
        """Takes what a layer or a later module has returned, or what such a module is given."""
        hidden = _first_tensor(result)
        if hidden is None or not (self._has_run_a_layer and self._policy.recompute):
            return
        if self._scope is None and self._tiles_loss(hidden):
            self._hidden_width = hidden.size(-1)
            self._scope = Scope(TileHost(self._engine, self._policy, is_in_a_layer=False))
        if self._scope is not None:
            mark(hidden, self._scope)

    @unobserved
    def _tiles_loss(self, hidden: Tensor) -> bool:
        logits = math.prod(hidden.shape[:-1]) * self._vocabulary
        fitting = self._policy.fitting(self._engine.resources)
        return fitting.decide_on_the_loss(logits, self._policy.saved_bytes)

    @never_compiled
    def _enter_outside(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._marking and autograd_state.backward_id() is None:
            self.follow_the_layers((args, kwargs))

    @never_compiled
    def _exit_outside(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self._scope is None or self._marking:
            return None
        output = boundaries.materialized_if_narrow(output, self._wide)
        self.follow_the_layers(output)
        return output


def _shapes_in(layer: nn.Module) -> list[torch.Size]:
    return [each.shape for each in layer.parameters() if not nn.parameter.is_lazy(each)]


def _first_tensor(structure: Any) -> Tensor | None:
    """The hidden state, as a rule."""
    with private.no_torch_function():
        tensors = (each for each in tensors_in(structure) if has_plain_storage(each))
        return next((each for each in tensors if each.is_floating_point() and each.dim()), None)


def _can_be_tiled(layer: nn.Module) -> bool:
    """A quantised weight is multiplied by a Function of its own, which would build every input."""
    is_plain = all(type(each).__module__.startswith("torch.") for each in layer.parameters())
    return is_plain and not any(map(module_calls.is_compiled, layer.modules()))


def _outside(model: nn.Module, layers: Sequence[nn.Module]) -> Iterator[nn.Module]:
    """The outermost modules that have weights, and that neither are layers nor hold any."""
    ancestors = discovery.ancestors(model, list(layers))
    seen = {id(each) for each in (*ancestors, *layers)}
    pending = [child for each in ancestors for child in each.children()]
    while pending:
        module = pending.pop()
        if id(module) in seen or next(module.parameters(), None) is None:
            continue
        seen.add(id(module))
        if isinstance(module, (nn.ModuleList, nn.ModuleDict)):
            pending += module.children()
        else:
            yield module
