"""Works out the room that a loss needs even if it is asked to run in tiles.

A trainer's fused loss takes the hidden state and the head's weight, and cuts the logits into chunks
by itself. Tiles cannot shrink those, nothing shows them before they are allocated, and by then it
is too late to move the weights. So the first step leaves room for any usual chunk, and later steps
for what was measured.
"""

from ..profiling.working_memory import Bounds

_LARGEST_CHUNK = 2**27  # logits
_BYTES_FOR_A_LOGIT = 32  # in a chunk that torch's own operators work on
_HIDDEN_COPIES = 6  # it, its gradient in float32 and in its own type, and those of a norm
_SAFETY = 1.1
_TOLERANCE = 0.1  # inputs that are so close in size share a measurement


class LossRoom:
    """Owns what the loss took for the largest input that has been measured."""

    def __init__(self) -> None:
        self._input_bytes = 0
        self._measured = 0.0

    def at(self, input_bytes: int, logits: int) -> float:
        guess = _guess(input_bytes, logits)
        if not self._input_bytes:
            return guess
        scaled = self._measured * input_bytes / self._input_bytes
        return _SAFETY * max(self._measured, min(scaled, guess))

    def record(self, input_bytes: int, logits: int, seen: Bounds, was_in_tiles: bool) -> None:
        """Takes a pass's loss. One that ran whole only shows that no more is needed."""
        if input_bytes >= (1 - _TOLERANCE) * self._input_bytes:
            at_most = min(seen.high, _guess(input_bytes, logits))
            self._input_bytes, self._measured = input_bytes, max(seen.low * was_in_tiles, at_most)


def _guess(input_bytes: int, logits: int) -> float:
    chunk = _BYTES_FOR_A_LOGIT * min(logits, _LARGEST_CHUNK)
    return chunk + _HIDDEN_COPIES * input_bytes if logits else 0
