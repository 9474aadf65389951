"""The most memory that one layer takes if it runs whole: what it saves, and what it works in."""

import math
from collections.abc import Sequence

from torch import nn

# A layer is taken to need so many copies of each matrix's input and output, until more is known.
# In their measuring pass, stock Llama layers need 2, and GPT-2's, whose GELU has many steps, 4.2.
_COPIES = 4.5
_THIN = 32  # a matrix that is so many times longer than wide is an adapter, and adds little
_CPU_ALLOWANCE = 1.4  # for memory that has been freed, and not yet given back
_UNTILED_COPIES = 6  # of the layer's input, which attention and the residual stream work in


def width_of(layers: Sequence[nn.Module]) -> int:
    """The most elements, for one token, that go into and come out of one layer's matrices."""

    def width(layer: nn.Module) -> int:
        shapes = [each.shape[-2:] for each in layer.parameters() if not nn.parameter.is_lazy(each)]
        return sum(sum(each) for each in shapes if len(each) > 1 and _THIN * min(each) > max(each))

    return max(map(width, layers))


class LayerMemory:
    """Owns what is known of that, by the size of the layers' input in bytes.

    The first step goes by a guess from the weights' shapes. A pass that tiles improves on it, from
    what it recorded. A pass that does not tile measures it.
    """

    def __init__(self, is_accelerator: bool) -> None:
        self.revision = 0
        self._allowance = 1 if is_accelerator else _CPU_ALLOWANCE
        self._reckoned: dict[int, int] = {}
        self._measured: dict[int, int] = {}

    def at(self, input_bytes: int, guessed_copies: float) -> float:
        """``guessed_copies`` is the width of the matrices, over that of the input."""
        known = self._reckoned | self._measured
        if not known:
            return input_bytes * max(_COPIES * guessed_copies, _UNTILED_COPIES)
        nearest = min(known, key=lambda size: abs(math.log(size / input_bytes)))
        return known[nearest] * input_bytes / nearest

    def record_tiled(self, input_bytes: int, saved: int, spared: int) -> None:
        """A layer saved so much, and its tiles spared it so much more."""
        peak = saved + spared + _UNTILED_COPIES * input_bytes
        self._reckoned[input_bytes] = math.ceil(self._allowance * peak)
        self.revision += 1

    def record_whole(self, input_bytes: int, peak: float) -> None:
        self._measured[input_bytes] = max(self._measured.get(input_bytes, 0), math.ceil(peak))
        self.revision += 1
