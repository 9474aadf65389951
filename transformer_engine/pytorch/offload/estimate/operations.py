"""Lists the operators that a pass over fake tensors runs, each with the time it takes on a GPU."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from ..platform.views import tensors_in
from ..profiling.fake_pass import Allocations
from ..recompute.operators import operator_for
from .gpus import Gpu
from .stand_ins import TooLong

_MOST_OPERATIONS = 8000
_KERNEL_SECONDS = 2e-6  # on the device, besides its work
_LAUNCH_SECONDS = 8e-6  # on the host
# Each with the place of its left operand. One whose result has n columns does 2n sums an element.
_PRODUCTS = {"mm": 0, "bmm": 0, "grouped_mm": 0, "scaled_mm": 0, "addmm": 1, "baddbmm": 1}
_ATTENTION_BACKWARD = 2.5  # times its forward
_GATHERS = {"embedding", "index", "index_select", "gather"}  # which read no more than they write
_NORMS = {"mean", "native_layer_norm", "fused_rms_norm"}
_MIXING = "attention", "grouped_mm", "bmm", "convolution", "index", "scatter", "cumsum", "sort"


class Operation(NamedTuple):
    """One operator's call. The storages go by their numbers in the ``Operations``."""

    name: str
    position: int  # in the timeline
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    seconds: float
    is_repeatable: bool
    depth: int  # the length of its sums, if it is a product or a sum
    normed_rows: int  # if it is a norm, or takes the mean for one

    @property
    def mixes_tokens(self) -> bool:
        """Tells whether it needs all the tokens at once, and so cannot run in tiles."""
        return any(part in self.name for part in _MIXING)


class Operations(Allocations):
    """Charges each operator the longer of its arithmetic and its memory traffic."""

    def __init__(self, known: list[Tensor], gpu: Gpu) -> None:
        super().__init__(known)
        self.gpu = gpu
        self._all: list[Operation] = []

    @property
    def forward(self) -> list[Operation]:
        return [each for each in self._all if each.position < self.forward_length]

    @property
    def backward(self) -> list[Operation]:
        return [each for each in self._all if each.position >= self.forward_length]

    def call(self, overload: Any, args: Any, kwargs: Any) -> Any:
        result, operator = super().call(overload, args, kwargs), operator_for(overload)
        inputs, outputs = tensors_in((args, kwargs)), tensors_in(result)
        if operator.is_view or not outputs:
            return result
        if len(self._all) > _MOST_OPERATIONS:
            raise TooLong(
                f"A layer runs over {_MOST_OPERATIONS} operators, as when it loops over its tokens "
                "in Python, and that is too many to estimate. Give fewer tokens."
            )
        depth = 0
        is_fill = operator.is_fill or operator.reorders_into(args)
        takes_a_shape = operator.name.endswith("_like") or operator.name.startswith("new_")
        reads = inputs[is_fill or takes_a_shape :]
        moved = sum(
            map(_touched_bytes, outputs + (outputs if operator.name in _GATHERS else reads))
        )
        seconds = moved / self.gpu.memory_speed * (not operator.leaves_unfilled)
        if operator.name in _PRODUCTS or "gemm" in operator.name:
            left = args[_PRODUCTS.get(operator.name, 0)]
            depth = left.size(-1)
            seconds = max(seconds, 2 * left.numel() * result.size(-1) / self._rate(left))
        elif operator.name == "sum":
            depth = args[0].numel() // max(1, result.numel())
        elif "convolution" in operator.name:
            seconds = max(seconds, _convolution_flops(args, outputs) / self._rate(args[0]))
        elif "flash_attention" in operator.name:
            seconds = max(seconds, self._attention_seconds(operator.name, args, kwargs))
        rows = math.prod(args[0].shape[:-1]) if operator.name in _NORMS else 0
        read, written = (tuple(map(self.number_of, tensors)) for tensors in (reads, outputs))
        facts = seconds + _KERNEL_SECONDS, operator.can_repeat(args) or is_fill, depth, rows
        self._all.append(Operation(operator.name, len(self.timeline), read, written, *facts))
        return result

    def _rate(self, operand: Tensor) -> float:
        return self.gpu.flops if operand.itemsize <= 2 else self.gpu.fp32_flops

    def _attention_seconds(self, name: str, args: Any, kwargs: Any) -> float:
        is_backward = name.endswith("backward")
        query, key = args[is_backward : is_backward + 2]
        is_causal = kwargs.get("is_causal") or any(each is True for each in args)
        flops = 4 * query.numel() * key.size(-2) / (1 + bool(is_causal))
        rate = min(self.gpu.attention_flops, self._rate(query))
        return flops * (_ATTENTION_BACKWARD if is_backward else 1) / rate


def seconds_of(operations: list[Operation]) -> float:
    """Returns the device's time for them, or the host's if that cannot keep ahead."""
    return max(sum(each.seconds for each in operations), _LAUNCH_SECONDS * len(operations))


def _touched_bytes(tensor: Tensor) -> int:
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride()) if stride)
    return math.prod(sizes) * tensor.itemsize


def _convolution_flops(args: Any, outputs: list[Tensor]) -> float:
    """Takes a forward, or a backward with as many gradients as it has ``outputs``."""
    is_forward = len(args) < 10
    result, weight = (outputs[0], args[1]) if is_forward else (args[0], args[2])
    products = sum(each.dim() > 1 for each in outputs)
    return 2 * result.numel() * math.prod(weight.shape[1:]) * products
