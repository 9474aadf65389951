"""Joins tiling to the engine: hooks open and close its scopes, and a host gives them memory."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..._torch import autograd_state, function_calls, module_calls, patches
from ..._torch.compiler import never_compiled
from ..._torch.transforms import unobserved
from ..platform.views import first_hidden_state
from ..policy.fitting import Fitting
from ..runtime.engine import Engine
from ..tiling import boundaries, edits
from ..tiling.kept import KeptTensors
from ..tiling.lazy import mark, record_opaque
from ..tiling.scope import Scope
from .module_hooks import PartHook
from .tile_host import TileHost

_WIDE_COPIES = 2  # of the hidden state's width


class TileHooks:
    """Owns the scope that is open, if any, and the hooks that mark the tensors in it.

    A layer that runs in tiles has a scope to itself. Another covers what follows the layers, up to
    the end of the model's forward. The ``Driver`` calls it around each layer and each pass.
    """

    def __init__(self, engine: Engine, outside: Sequence[nn.Module]) -> None:
        self._engine = engine
        self._outside = outside  # the modules that have weights and are in no layer
        self._scope: Scope | None = None
        self._kept = KeptTensors()
        self._marking: list[RemovableHandle] = []  # the hooks inside the layer that has the scope
        self._has_run_a_layer = False  # in this forward
        self._tiled: dict[tuple[int, Any], bool] = {}  # by layer and shape, in this step
        self._hidden_width = 0  # as the layers left it

    def attach(self) -> Iterator[RemovableHandle]:
        for module in self._outside if self._fitting.may_tile else ():
            yield module.register_forward_pre_hook(PartHook(self._enter_outside), with_kwargs=True)
            yield module.register_forward_hook(PartHook(self._exit_outside), prepend=True)

    @property
    def _fitting(self) -> Fitting:
        assert self._engine.fitting is not None
        return self._engine.fitting

    # Passes

    def begin_pass(self) -> None:
        self._has_run_a_layer = False
        if not self._fitting.live.waiting():
            self._tiled.clear()

    def end_pass(self, output: Any) -> Any:
        """Returns the model's output, in which only the logits may be lazy."""
        self._has_run_a_layer = False
        return output if self._scope is None else self.close(output, self._wide)

    def _open(self, is_in_a_layer: bool) -> None:
        self._scope = Scope(TileHost(self._engine, is_in_a_layer))
        self._kept.add(self._scope)
        self._scope.open()
        if is_in_a_layer:
            function_calls.watch(self)

    def around_function(
        self, function: type, args: Any, kwargs: Any, apply: function_calls.Apply
    ) -> Any:
        result = NotImplemented if self._scope is None else record_opaque(function, args, kwargs)
        return apply() if result is NotImplemented else result

    def detach(self) -> None:
        """Closes any scope, and leaves torch as it was. Lazy tensors stay readable."""
        self.abandon()
        self._kept.keep_all()
        patches.release(self._kept)
        patches.release(self)

    def abandon(self) -> None:
        """Closes the scope, if one is open, and materializes nothing."""
        for removable in self._marking:
            removable.remove()
        if self._scope is not None:
            boundaries.close(self._scope)
        self._scope, self._marking = None, []

    def close(self, output: Any = None, wide: float = math.inf) -> Any:
        if (scope := self._scope) is None:
            return output
        output = boundaries.finish(scope, output, wide)
        self.abandon()
        edits.settle_all()
        return output

    # Layers

    def enter_layer(self, layer: nn.Module, index: int, arguments: Any) -> None:
        """Opens a scope if the layer is tiled. A checkpoint's second run does as its first did."""
        hidden = first_hidden_state(arguments)
        key = index, None if hidden is None else hidden.shape
        self._has_run_a_layer |= autograd_state.backward_id() is None
        if key not in self._tiled:
            self._tiled[key] = self._fitting.plan.tiles_layers and _can_be_tiled(layer)
        if self._tiled[key] and not autograd_state.inside_autograd_function():
            self.abandon()
            self._open(is_in_a_layer=True)
            hook = PartHook(self._mark_input)
            for part in list(layer.modules())[1:]:
                if next(part.parameters(), None) is not None:
                    self._marking.append(part.register_forward_pre_hook(hook, with_kwargs=True))
            self._mark(hidden)

    def exit_layer(self, output: Any) -> Any:
        """Returns the layer's output, materialized."""
        if (scope := self._scope) is None:
            return output
        output = self.close(output)
        self._fitting.spared_bytes = max(self._fitting.spared_bytes, scope.spared_bytes)
        return output

    @never_compiled
    def _mark_input(self, part: nn.Module, args: Any, kwargs: Any) -> None:
        self._mark(next(iter((*args, *kwargs.values())), None))

    def _mark(self, tensor: Any) -> None:
        if self._scope is not None:
            mark(tensor, self._scope)

    # What follows them

    @property
    def vocabulary(self) -> int:
        """Guesses the width of the logits, as the most that any weight outside the layers has."""
        parameters = (each for module in self._outside for each in module.parameters())
        sizes = (each.shape for each in parameters if not nn.parameter.is_lazy(each))
        return max((size for shape in sizes for size in shape), default=0)

    @property
    def _wide(self) -> float:
        """Returns the width above which a product is logits. The guess may be the positions'."""
        return min(self.vocabulary / 2, _WIDE_COPIES * self._hidden_width)

    def follow_the_layers(self, result: Any) -> None:
        """Takes what a layer or a later module has returned, or what such a module is given."""
        hidden = first_hidden_state(result)
        if hidden is None or not (self._has_run_a_layer and self._fitting.may_tile):
            return
        if self._scope is None and self._tiles_loss(hidden):
            self._hidden_width = hidden.size(-1)
            self._open(is_in_a_layer=False)
        self._mark(hidden)

    @unobserved
    def _tiles_loss(self, hidden: Tensor) -> bool:
        return self._fitting.decide_on_the_loss(math.prod(hidden.shape[:-1]) * self.vocabulary)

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


def _can_be_tiled(layer: nn.Module) -> bool:
    return not any(map(module_calls.is_compiled, layer.modules()))
