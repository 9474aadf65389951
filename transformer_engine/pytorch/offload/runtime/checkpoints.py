"""Says which of a model's activation checkpoints the plan takes the place of.

A checkpoint hides what its function saves, and runs all of it twice however much room there is.
Under a memory budget the plan can do the same, and does it only as far as it has to. So a
checkpoint around a layer, or in one, is bypassed. One elsewhere, as around a chunk of the loss, is
kept, since no plan covers what it saves.
"""

import threading

from ..._torch import saved_hooks
from ..._torch.checkpoint_bypass import Call, LayerJudge, keeps_statistics
from ..params.offloader import LayeredModel
from .other_holders import is_ours


class CheckpointRule:
    """Owns the judge of the layer that is running. The engine says where each begins and ends."""

    def __init__(self, model: LayeredModel) -> None:
        self._model = model.module
        self._layers = set(map(id, model.layers))
        self._running: tuple[int, LayerJudge] | None = None  # with its thread

    def enter_layer(self) -> None:
        self._running = threading.get_ident(), LayerJudge()

    def leave_layer(self) -> None:
        self._running = None

    def has_layer(self, module: object) -> bool:
        return id(module) in self._layers

    def bypasses(self, call: Call) -> bool:
        hook = saved_hooks.active_pack_hook()
        if hook is not None and not is_ours(hook):  # which expects only the checkpoint's inputs
            return False
        if (running := self._running) is not None and running[0] == threading.get_ident():
            return running[1].bypasses(call)
        called = [
            part
            for module in call.modules
            for part in (not self.has_layer(module) and call.children_named(module)) or [module]
        ]
        # A checkpoint around the whole model saves one input for all of a pass, as no plan could.
        parts = (
            part for module in called if module is not self._model for part in module.modules()
        )
        return any(map(self.has_layer, parts)) and not keeps_statistics(called)
