"""How much memory a model's layers need when they run whole, by the size of their input."""

import math
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._torch import private
from . import fake_pass

# The fallback takes a layer to need so many copies of each matrix's input and output. In their
# measuring pass, stock Llama layers need 2, and GPT-2's, whose GELU has many steps, 4.2.
_FALLBACK_COPIES = 4.5
_THIN = 32  # a matrix that is so many times longer than wide is an adapter, and adds little
_UNTILED_COPIES = 6  # of the layer's input, which attention and the residual stream work in
_CPU_ALLOWANCE = 1.4  # for memory that has been freed, and not yet given back
MEASURING_ALLOWANCE = 1.15  # for the tensors that a measuring pass holds to verify its replays
_TOLERANCE = 0.1  # inputs that are so close in size share a measurement
_LARGEST_SCALE = 2  # of a batch, to the known one from which it is still sure


class Evidence(Enum):
    """Where a figure comes from, the least trusted first. The values are the log's words."""

    SHAPES = "guessed from the weights' shapes"
    TILES = "worked out from a pass in tiles"
    FAKE_PASS = "from a pass over fake tensors"
    MEASURED = "measured"
    FAILURE = "since whole layers did not fit for an input of this size"


class LayerFigures(NamedTuple):
    """The bytes that the layers need for one size of input."""

    source: Evidence
    peak: float  # of the largest layer: what it saves, and what it works in
    saved: float  # by all the layers
    loss: float | None = None  # allocated after the layers, if that has been measured


class LayerMemory:
    """Owns the figures of one model for each size of input, and scales them to other sizes."""

    def __init__(self, layers: Sequence[nn.Module], where: torch.device) -> None:
        self.revision = 0
        self._layers = layers
        self._where = where
        self._allowance = _CPU_ALLOWANCE if where.type == "cpu" else 1
        self._known: dict[int, LayerFigures] = {}
        matrices = list(map(_matrices_in, layers))
        self._width = max(sum(map(sum, each)) for each in matrices)  # into and out of them all
        self.matrix_elements = sum(shape.numel() for each in matrices for shape in each)
        self._can_be_faked = True

    def at(self, input_bytes: int, input_width: int) -> LayerFigures:
        if not self._known:
            peak = input_bytes * max(_FALLBACK_COPIES * self._width / input_width, _UNTILED_COPIES)
            return LayerFigures(Evidence.SHAPES, peak, peak * len(self._layers))
        nearest = min(self._known, key=lambda size: abs(math.log(size / input_bytes)))
        source, peak, saved, loss = self._known[nearest]
        scale = input_bytes / nearest
        saved *= max(scale, min(scale, _LARGEST_SCALE) * scale)  # attention may be quadratic
        return LayerFigures(source, peak * scale, saved, loss and loss * scale)

    def has_measured(self, input_bytes: int) -> bool:
        sizes = [size for size, known in self._known.items() if known.source is Evidence.MEASURED]
        return any(abs(size - input_bytes) <= _TOLERANCE * size for size in sizes)

    def would_learn_from_fakes(self, input_bytes: int) -> bool:
        return self._can_be_faked and input_bytes > _LARGEST_SCALE * max(self._known, default=1)

    def run_fake_pass(self, input_bytes: int, arguments: Any) -> None:
        """Runs one layer of each kind on fakes of the first layer's arguments."""
        kinds = [(type(layer), *shapes_in(layer)) for layer in self._layers]
        found = {}
        for kind, layer in dict(zip(kinds[::-1], self._layers[::-1])).items():
            found[kind] = fake_pass.measure(layer, arguments, self._where)
        layers = [nbytes for kind in kinds if (nbytes := found[kind]) is not None]
        self._can_be_faked = len(layers) == len(kinds)
        if self._can_be_faked:
            peak = MEASURING_ALLOWANCE * self._allowance * max(layer.peak for layer in layers)
            saved = sum(layer.saved for layer in layers)
            self.record(input_bytes, LayerFigures(Evidence.FAKE_PASS, peak, saved))

    def record_tiled(self, input_bytes: int, layer_bytes: int) -> None:
        """Takes the bytes that one layer would have saved and made, had it not run in tiles."""
        peak = self._allowance * (layer_bytes + _UNTILED_COPIES * input_bytes)
        self.record(input_bytes, LayerFigures(Evidence.TILES, peak, peak * len(self._layers)))

    def record(self, input_bytes: int, figures: LayerFigures) -> None:
        """Keeps the more trusted of these figures and any earlier ones, or else the higher peak."""
        earlier, trust = self._known.get(input_bytes, figures), list(Evidence).index
        if earlier.source is figures.source:
            figures = figures._replace(peak=max(earlier.peak, figures.peak))
        if trust(figures.source) >= trust(earlier.source):
            self._known[input_bytes] = figures
            self.revision += 1


def shapes_in(module: nn.Module) -> list[tuple[torch.Size, bool]]:
    """Returns the shape of each of its parameters that has one, and whether that is trained."""
    with private.no_torch_function():
        parameters = [each for each in module.parameters() if not nn.parameter.is_lazy(each)]
        return [(parameter.shape, parameter.requires_grad) for parameter in parameters]


def _is_packed(linear: nn.Linear) -> bool:
    return not any(shape[-1:] == (linear.in_features,) for shape, _ in shapes_in(linear))


def _matrices_in(layer: nn.Module) -> list[torch.Size]:
    """Returns the shapes of the matrices that each token meets, but for adapters."""
    matrices = [shape[-2:] for shape, _ in shapes_in(layer) if len(shape) > 1]
    for part in layer.modules():  # a packed weight has another shape than its matrix
        if isinstance(part, nn.Linear) and _is_packed(part):
            matrices.append(torch.Size([part.out_features, part.in_features]))
    return [shape for shape in matrices if _THIN * min(shape) > max(shape)]
