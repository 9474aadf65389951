"""A stretch of a forward in which tensors may be lazy: one layer, or all that follows them.

Note [One stream for the tiles]
Tiles run later than the model asked for them, so its own waits between streams do not cover them.
They all run on the stream that opened the scope, and so does their backward. Any other stream that
records, materializes or writes takes turns with that one.
"""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._torch import addresses, checks, dispatch, patches, saved_hooks
from ..._torch.transforms import has_dual_tensors, is_transformed, unobserved
from .graph import Form, Op
from .host import Host
from .nodes import GradientRouter
from .sources import Source
from .writes import WriteWatch

_Result = TypeVar("_Result")
_TEMPORARIES = 3


class Scope:
    """Owns the table of its sources, and the router of gradients through what it recorded.

    Its lazy tensors and their nodes keep it alive, so it outlasts its stretch.
    """

    def __init__(self, host: Host) -> None:
        checks.TILES.require()
        self.host = host
        self.router = GradientRouter(host)
        self.is_open = True
        self.marked: list[weakref.ref[Tensor]] = []
        self.lazy_tensors: list[weakref.ref[Tensor]] = []
        self.ops: list[Op] = []
        self._saved: dict[tuple[int, int], int] = {}  # the bytes of values that autograd would keep
        self._widest = 0
        self._sources: weakref.WeakValueDictionary[int, Source] = weakref.WeakValueDictionary()
        self._hooks = saved_hooks.active_hooks()
        self.stream = host.device.stream()
        self._watch = WriteWatch()

    def open(self) -> None:
        addresses.watch(self._watch)
        # Under any dispatch mode, forward-mode derivatives take formulas that round differently.
        if not (has_dual_tensors() or is_transformed()):
            dispatch.push_mode_beneath_others(self._watch)

    def close(self) -> None:
        self.is_open, self._hooks = False, None
        dispatch.remove_mode(self._watch)
        patches.release(self._watch)

    def alive(self) -> list[Tensor]:
        """Returns its lazy tensors that the program still has."""
        return [tensor for ref in self.lazy_tensors if (tensor := ref()) is not None]

    def on_its_stream(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """Calls ``function`` on the scope's stream, after the current stream's work so far."""
        device = self.host.device
        caller = device.stream()
        with device.on(self.stream):
            device.follow(caller)
            result = function(*args)
        device.record_filled(self.stream)
        return result

    @unobserved
    def hand_over(self, values: Tensor) -> None:
        """Lets the current stream use what the tiles have computed."""
        self.host.device.hand_over(values, self.stream)

    def record_ops(self, ops: Sequence[Op]) -> None:
        self.ops += ops
        for op in ops:
            self._widest = max(self._widest, max(op.result_bytes) * op.rows.count)
            if not op.saves_nothing and (op.form is not Form.GEMM or op.inputs[1].requires_grad):
                values = [inp.value.base for inp in op.inputs if inp.value is not None]
                self._saved |= {value.key: value.row_bytes * op.rows.count for value in values}

    @property
    def spared_bytes(self) -> int:
        """Returns about how much higher the peak would have been, had no tensor been lazy."""
        return sum(self._saved.values()) + _TEMPORARIES * self._widest

    def source_for(self, tensor: Tensor, by_rows: bool) -> Source:
        source = self._sources.get(id(tensor))
        if source is None or source.tensor is not tensor or not source.is_as_recorded:
            source = self._sources[id(tensor)] = Source(tensor, by_rows, self.host, self.is_open)
        return source

    @property
    def is_inside_another_checkpoint(self) -> bool:
        """Returns whether a checkpoint began in the scope. It will run again with no scope."""
        hook = saved_hooks.active_pack_hook()
        return saved_hooks.is_checkpoint_hook(hook) and not (
            self._hooks is not None and self._hooks[0] is hook
        )

    def saving(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context that hides saves from such a checkpoint, whose two runs must agree."""
        if not self.is_inside_another_checkpoint:
            return contextlib.nullcontext()
        hooks = self._hooks or (saved_hooks.PackHook(Tensor.detach), lambda tensor: tensor)
        return torch.autograd.graph.saved_tensors_hooks(*hooks)
