"""Implements ``manual_synchronization``, under which a layer moves only when the user says so."""

from ..tensors.log import LayerState, PassLog
from .base import Move, Orders, PassPolicy, Policy, orders


class Manual(Policy):
    """Turns the controller's commands into orders."""

    is_manual = True

    def __init__(self) -> None:
        self.layers: dict[int, LayerState] = {}  # the latest finished layer of each index
        self.started: set[int] = set()  # the indices whose offload has been started

    def begin_pass(self, log: PassLog, streamed_bytes: int) -> PassPolicy:
        return _ManualPass(log, self)

    def command(self, move: Move, index: int) -> Orders:
        """Returns the orders that make ``move`` with all the storages of layer ``index``."""
        if index not in self.layers:
            raise ValueError(
                f"Layer {index!r} has not finished a forward pass with gradients. Those that have "
                f"are {sorted(self.layers)}."
            )
        storages = self.layers[index].storages
        if move is Move.PREFETCH:
            storages = sorted(storages, key=lambda saved: -saved.last)
        elif move is Move.OFFLOAD:
            self.started.add(index)
        elif index not in self.started:
            raise RuntimeError(f"Call start_offload_layer({index}) before releasing its memory.")
        return orders(move, storages)


class _ManualPass(PassPolicy):
    def __init__(self, log: PassLog, policy: Manual) -> None:
        super().__init__(log)
        self._policy = policy

    def end_layer(self) -> Orders:
        layer = self._log.layers[-1]
        self._policy.layers[layer.index] = layer
        self._policy.started.discard(layer.index)
        return ()
