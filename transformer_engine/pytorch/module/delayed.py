"""Implements ``delay_wgrad_compute``, which leaves the weights' GEMMs for ``backward_dw``.

Note [Delayed gradients]
A delayed call's graph does not lead to its weights or its biases. It leads to an ``_Enqueue`` node,
which runs just after the module's own, and puts the operands and the biases' gradients in the
store. ``backward_dw`` later runs a graph of one ``_Deliver`` node, which does lead to them. So
autograd accumulates each gradient as usual, and a parameter's hooks run once, when it is there.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._torch import module_calls, tensor_state
from .._torch.compiler import never_compiled
from ..compute.linear import WeightGradients
from ..cpu_offload import Parking
from ..quantization.casts import Operand
from .base import TransformerEngineBaseModule
from .function import fused_backward
from .projection import BoundProjection
from .wgrad_store import WeightGradStore

_Gradients = Sequence[Tensor | None]


class LinearMapsModule(TransformerEngineBaseModule):
    """This is the base of the modules with linear maps, whose weights' gradients can be delayed."""

    wgrad_store: Any = None  # Megatron may put an object of its own here
    wgrad_accumulation_and_reduce_hooks: Sequence[Callable[[], Any]] = ()
    _may_sit_out = False  # a backward may pass it by

    def need_backward_dw(self) -> bool:
        """Returns whether the module delays its weights' gradients."""
        return self.wgrad_store is not None and self.wgrad_store.delay_wgrad_compute()

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], Any]) -> None:
        """Has :meth:`backward_dw` call ``hook()`` once the gradients are there."""
        self.wgrad_accumulation_and_reduce_hooks = [*self.wgrad_accumulation_and_reduce_hooks, hook]

    @never_compiled
    def backward_dw(self) -> None:
        """Adds the gradients that the oldest waiting backward left out, if the module delays."""
        store = self.wgrad_store
        is_due = self.need_backward_dw() and not self._may_sit_out and self._trains_its_maps()
        if store is None or not (store.context or is_due):
            return
        results, _ = store.pop()
        if results is not None:  # a caller's own function has computed them
            dweight, dbias = None if self.fuse_wgrad_accumulation else results[0], results[1]
            first_map = self._delayed_parameters()[:: len(self._projections)]
            _deliver(first_map, lambda: (dweight, dbias))
        for hook in self.wgrad_accumulation_and_reduce_hooks:
            hook()

    def _add_wgrad_store(self, delays: bool) -> None:
        """Is called once the maps have been added. The tag moves Megatron's hooks to the module."""
        self.wgrad_store = WeightGradStore(delays)
        for name in (name for names in self._delayed_names() for name in names) if delays else ():
            spec = self._specs[name]
            tags = {**spec.tags, "skip_backward_post_hook": True}
            self._specs[name] = dataclasses.replace(spec, tags=tags)
            getattr(self, name).skip_backward_post_hook = True

    def _delayed_names(self) -> list[tuple[str, ...]]:
        """Returns the parts of each weight, and then of each bias that the module adds itself."""
        weights = [each.weight_names for each in self._projections]
        return weights + [
            () if each.returns_bias else each.bias_names for each in self._projections
        ]

    def _delayed_parameters(self) -> list[tuple[Tensor, ...]]:
        return [*map(self._named, self._delayed_names())]

    def _trains_its_maps(self) -> bool:
        return any(part.requires_grad for parts in self._delayed_parameters() for part in parts)

    def _plain_maps(self, x: Tensor) -> list[tuple[Tensor, Tensor | None]] | None:
        return None if self.need_backward_dw() else super()._plain_maps(x)

    def _bind(self, x: Tensor, *args: Any, **kwargs: Any) -> list[BoundProjection]:
        bound = super()._bind(x, *args, **kwargs)
        if not (self.need_backward_dw() and self._trains_its_maps()):
            return bound
        if self.training or torch.is_grad_enabled():  # a checkpoint's first run has no gradients
            _refuse_torchs_data_parallelism()
        if not torch.is_grad_enabled():
            return bound
        call = _DelayedCall(self.wgrad_store, self._delayed_parameters(), Parking.of_open_layer(x))
        anchor = torch.empty(0, device=x.device, requires_grad=True)
        values = [None if fc.bias is None else fc.bias.detach() for fc in bound]
        anchor, *biases = _Enqueue.apply(call, anchor, *values)
        ops = [fc.op._replace(delay=functools.partial(call.add, i)) for i, fc in enumerate(bound)]
        return [BoundProjection(op, anchor, fc.operand, b) for op, fc, b in zip(ops, bound, biases)]


def _refuse_torchs_data_parallelism() -> None:
    for module in module_calls.running_modules():
        is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)
        if is_ddp or module_calls.is_fully_sharded(module):
            raise RuntimeError(
                "delay_wgrad_compute=True does not work under torch's DDP or FSDP, which reduce "
                "gradients during backward. Leave it out, or use Megatron's DDP."
            )


class _DelayedCall:
    """Collects the GEMMs that one call's backward leaves out, and then queues them."""

    def __init__(
        self, store: Any, parameters: Sequence[tuple[Tensor, ...]], parking: Parking | None
    ) -> None:
        self._store, self._parameters, self._parking = store, parameters, parking
        self._gemms: dict[int, tuple[WeightGradients, Sequence[Operand]]] = {}

    def add(self, first: int, function: WeightGradients, operands: Sequence[Operand]) -> None:
        """Takes a function that gives the gradients of the weights from number ``first`` on."""
        self._gemms[first] = function, operands

    def enqueue(self, dbiases: _Gradients) -> None:
        gemms, self._gemms = self._gemms, {}
        hold = functools.partial(_HeldOperand, parking=self._parking)
        work = [(first, run, [*map(hold, operands)]) for first, (run, operands) in gemms.items()]
        sums = [None if each is None else hold(Operand(each)) for each in dbiases]
        self._store.put([self._parameters, functools.partial(_gradients, work, sums)], _deliver)


class _HeldOperand:
    """Holds what a weight's GEMM reads of an operand, and checks that nothing has changed it."""

    def __init__(self, operand: Operand, parking: Parking | None) -> None:
        matrix = operand.data if operand.transposed is None else operand.transposed
        self._matrix: Any = matrix
        if parking is not None and (parked := parking.park(matrix)) is not None:
            self._matrix = parked
        self._scale_inv, self._is_transposed = operand.scale_inv, operand.transposed is not None
        self._expected_version = tensor_state.version(matrix)
        self._stream = torch.cuda.current_stream(matrix.device) if matrix.is_cuda else None

    def load(self) -> Operand:
        matrix = self._matrix
        if not isinstance(matrix, Tensor):
            matrix = matrix.load()
        elif tensor_state.version(matrix) != self._expected_version or _is_emptied(matrix):
            raise RuntimeError(
                "A module's input, or its output's gradient, was modified by an inplace operation "
                "or freed between backward and backward_dw(). Call that first, or pass a clone."
            )
        stream = torch.cuda.current_stream(matrix.device) if matrix.is_cuda else None
        if stream is not None and stream != self._stream:  # or its memory could be reused too soon
            for tensor in (matrix, self._scale_inv):
                if tensor is not None:
                    tensor.record_stream(stream)
        if self._is_transposed:
            return Operand(matrix.t(), self._scale_inv, transposed=matrix)
        return Operand(matrix, self._scale_inv)


def _is_emptied(matrix: Tensor) -> bool:
    return matrix.numel() > 0 and not matrix.untyped_storage().nbytes()


def _gradients(
    work: list[tuple[int, WeightGradients, list[_HeldOperand]]],
    dbiases: Sequence[_HeldOperand | None],
) -> _Gradients:
    """Runs the GEMMs, letting go of each one's operands as it does. The biases' come last."""
    dweights: list[Tensor | None] = [None] * len(dbiases)
    while work:
        first, function, operands = work.pop(0)
        results = function(*[operand.load() for operand in operands])
        dweights[first : first + len(results)] = results
    return [*dweights, *(None if each is None else each.load().data for each in dbiases)]


def _deliver(parameters: Sequence[tuple[Tensor, ...]], compute: Callable[[], _Gradients]) -> None:
    """Has autograd accumulate what ``compute`` returns: one gradient for each tuple of parts."""
    with torch.inference_mode(False), torch.enable_grad():
        parts = [part for each in parameters for part in each]
        root = _Deliver.apply(compute, [[*map(len, each)] for each in parameters], *parts)
        if root.requires_grad:
            root.backward(root.detach())


class _Enqueue(torch.autograd.Function):
    """Gives a call its stand-ins: an empty tensor for all the weights, and the biases' values."""

    @staticmethod
    def forward(ctx: Any, call: _DelayedCall, *stand_ins: Tensor | None) -> Any:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return stand_ins

    @staticmethod
    def backward(ctx: Any, _: None, *dbiases: Tensor | None) -> tuple[None, ...]:
        ctx.call.enqueue(dbiases)
        return (None,) * (2 + len(dbiases))


class _Deliver(torch.autograd.Function):
    """Has an empty result, whose backward gives each part its rows of a computed gradient."""

    @staticmethod
    def forward(
        ctx: Any, compute: Callable[[], _Gradients], rows: Sequence[list[int]], *parts: Tensor
    ) -> Tensor:
        ctx.compute, ctx.rows = compute, rows
        return torch.empty(0, device=parts[0].device)

    @fused_backward
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients: list[Tensor | None] = []
        for whole, rows in zip(ctx.compute(), ctx.rows):
            if whole is None or len(rows) < 2:
                gradients += [whole] * len(rows)
            else:
                gradients += whole.split(rows)
        return None, None, *gradients
