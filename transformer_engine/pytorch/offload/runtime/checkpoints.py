"""Says which of a model's activation checkpoints the plan takes the place of.

A checkpoint hides what its function saves, and runs all of it twice however much room there is.
Under a memory budget the plan can do the same, and does it only as far as it has to. So a
checkpoint around a layer, or in one, is bypassed. One elsewhere, as around a chunk of the loss, is
kept, since no plan covers what it saves. So are all, once the layers turn out to save more than
there is room for in tensors that no plan can drop, such as the many small ones of a scan.
"""

import threading

from ..._torch import saved_hooks
from ..._torch.checkpoint_bypass import Call, LayerJudge, keeps_statistics
from ..params.offloader import LayeredModel
from ..plan.step_text import size_text
from ..platform.notices import log as logger
from ..policy.fitting import Fitting
from ..tensors.log import LayerState, Role
from .other_holders import is_ours
from .passes import Pass

_INPUTS_LEFT = 3  # copies of a layer's input: a plan that leaves no more is as good as a checkpoint


class CheckpointRule:
    """Owns the judge of the layer that is running. The engine says where each begins and ends."""

    def __init__(self, model: LayeredModel) -> None:
        self._model = model.module
        self._layers = set(map(id, model.layers))
        self._running: tuple[int, LayerJudge] | None = None  # with its thread
        self._has_bypassed = False
        self._needed_by: Fitting | None = None  # whose plan has been found unable to do without

    def enter_layer(self) -> None:
        self._running = threading.get_ident(), LayerJudge()

    def leave_layer(self) -> None:
        self._running = None

    def review_layer(self, pass_: Pass, fitting: Fitting) -> None:
        """Takes a layer that has ended, and keeps the checkpoints if others like it cannot fit."""
        latest = pass_.log.layers[-2:]  # the first also has what all of them share
        if not self._has_bypassed or self._needed_by is not None or len(latest) < 2:
            return
        room, count = max(0, fitting.plan.available), len(self._layers)
        left = min(layer.small_bytes for layer in latest)
        if (
            pass_.policy.is_measuring
            and pass_.resources.device.is_accelerator
            and count * left <= room
        ):
            left = min(map(_bytes_not_dropped, latest))
            room += pool.room if (pool := pass_.resources.stores.pool) else 0
        if count * left > room and left > _INPUTS_LEFT * fitting.input.nbytes:
            self._needed_by = fitting
            logger.info(
                f"The checkpoints are kept unless the layers run in tiles, because a layer saves "
                f"{size_text(left)} that cannot be recomputed, and {size_text(room)} is available."
            )

    @property
    def _keeps_all(self) -> bool:
        """Makes an exception for tiles, which lower a layer's peak as no checkpoint can."""
        return self._needed_by is not None and not self._needed_by.plan.tiles_layers

    def has_layer(self, module: object) -> bool:
        return id(module) in self._layers

    def bypasses(self, call: Call) -> bool:
        is_bypassed = not self._keeps_all and self._is_for_a_layer(call)
        self._has_bypassed |= is_bypassed
        return is_bypassed

    def _is_for_a_layer(self, call: Call) -> bool:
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


def _bytes_not_dropped(layer: LayerState) -> int:
    handles = [saved.handle() for saved in layer.storages if saved.role is not Role.WEIGHT]
    return layer.small_bytes + sum(each.nbytes for each in handles if each and not each.replay)
