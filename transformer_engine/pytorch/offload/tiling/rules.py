"""Decides which of torch's operators treat each row alone, and records what they do to a tile."""

import functools
import math
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from ..._torch import dispatch, private, subclasses
from ..._torch.compiler import never_compiled
from ..opaque.trial import is_rows
from ..platform.views import has_plain_storage, tensors_in
from ..recompute.operators import results_of
from .graph import Form, Input, Op, Rows, RowValue

_RESHAPES = {"alias", "expand", "squeeze", "unsqueeze", "view", "_reshape_alias", "_unsafe_view"}
_CUTS = {"select", "slice", "split", "split_with_sizes", "unbind"}
_UNTAGGED_ELEMENTWISE = {"_to_copy", "hardswish", "masked_fill", "rsub"}
_ALONG_A_DIMENSION = {
    *("amax", "amin", "argmax", "argmin", "linalg_vector_norm", "logsumexp", "max", "mean", "min"),
    *("std", "sum", "var", "var_mean", "cat", "gather", "glu", "topk", "_log_softmax", "_softmax"),
}
_NORMS = {"native_layer_norm", "_fused_rms_norm"}
_SAVING_NOTHING = {"_to_copy", "add", "clone", "neg", "sub"}


class NotByRows(Exception):
    """The operator mixes rows, or is not known not to."""


class Tracer(Tensor):
    """Stands in for a tensor during one call. It has no memory, and records what is done to it."""

    content: RowValue | Tensor  # a lazy tensor's value, or a marked tensor
    rows: Rows
    is_made_of_rows: bool  # its last dimension is a row, unlike a sum's without ``keepdim``
    rules: "Rules"
    may_be_written = True  # no other tensor is a view of the same memory

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, overload: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tracers = [leaf for leaf in tensors_in((args, kwargs)) if isinstance(leaf, Tracer)]
        result = dispatch.decomposed(overload, tracers[0].device.type, args, kwargs)
        if result is not NotImplemented:
            return result  # in inference mode, autograd has not decomposed it already
        rules = tracers[0].rules
        if (functional := dispatch.out_of_place(overload)) is not None:
            target = args[0]
            if not (isinstance(target, Tracer) and target.may_be_written):
                raise NotByRows
            (new,) = rules.record(functional, args, kwargs)
            assert isinstance(new.content, RowValue)
            is_alike = new.shape == target.shape and new.dtype == target.dtype
            if new.content.op.form is not Form.ELEMENTWISE or not is_alike:
                raise NotByRows
            target.content = new.content
            return target
        results = rules.record(overload, args, kwargs)
        if (schema := dispatch.schema_of(overload)) is not None and schema.is_view:
            for tracer in (*tracers, *results):
                tracer.may_be_written = False
        return dispatch.as_returned(overload, [*results])


class Rules:
    """Records the operators of one call. It owns what they read, until the caller takes that."""

    def __init__(self, is_in_a_layer: bool) -> None:
        self.sources: dict[Input, Tensor] = {}
        self._is_in_a_layer = is_in_a_layer
        self._records_graph = torch.is_grad_enabled()

    def tracer(
        self, content: RowValue | Tensor, shape: torch.Size, stride: Sequence[int]
    ) -> Tracer:
        tracer = subclasses.make_hollow(Tracer, shape, stride, content.dtype, content.device)
        tracer.content, tracer.rules, count = content, self, math.prod(shape[:-1])
        if isinstance(content, RowValue):
            tracer.rows = content.op.rows
            tracer.is_made_of_rows = shape[-1:] == (content.width,) and count == tracer.rows.count
        else:
            tracer.rows, tracer.is_made_of_rows = Rows(count), True
        return tracer

    def record(self, overload: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tracer]:
        """Records an operator and returns its results. At least one argument is a tracer."""
        schema = dispatch.schema_of(overload)
        if schema is None or schema.namespace != "aten" or schema.written:
            raise NotByRows
        name = schema.name
        first = args[0]
        if name in ("mm", "addmm") and not kwargs:
            return self._gemm(*args[-2:], *args[:-2])
        if name == "detach":
            return [self._view(first, first.shape, first.stride(), is_detached=True)]
        if name in _RESHAPES:
            like = overload(_on_meta(first), *args[1:])
            if like.shape[-1:] != first.shape[-1:] or like.numel() != first.shape.numel():
                raise NotByRows
            return [self._view(first, like.shape, like.stride())]
        if name in _CUTS or name == "index":
            return self._cut(name, overload, args, kwargs)
        if name in _NORMS and len(args[1]) == 1:
            return self.apply(overload, args, kwargs, Form.OTHER)
        if name in _ALONG_A_DIMENSION:
            return self._along_rows(overload, args, kwargs)
        if _is_elementwise(name, overload, first, kwargs):
            results = self.apply(overload, args, kwargs, Form.ELEMENTWISE)
            is_scaling = name in ("mul", "div") and isinstance(args[1], (int, float))
            assert isinstance(results[0].content, RowValue)
            results[0].content.op.saves_nothing = name in _SAVING_NOTHING or is_scaling
            return results
        raise NotByRows

    def apply(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], form: Form
    ) -> list[Tracer]:
        """Records a function that is known to treat each row alone."""
        leaves, spec = private.tree_flatten((args, kwargs))
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        operands = [leaves[place] for place in places]
        template = [None if place in places else leaf for place, leaf in enumerate(leaves)]
        leading, rows = _common_rows(operands)
        inputs = [self._input(operand, leading) for operand in operands]

        def on_tiles(*tensors: Tensor) -> Any:
            filled = template.copy()
            for place, inp, tensor in zip(places, inputs, tensors):
                filled[place] = tensor if inp.by_rows or tensor.dim() < 3 else tensor.flatten()
            args, kwargs = private.tree_unflatten(filled, spec)
            return function(*args, **kwargs)

        op = Op(on_tiles, inputs, rows, form)
        op.name = function.__qualname__ if isinstance(function, FunctionType) else str(function)
        return self._add(op, leading)

    def apply_opaque(
        self, function: Callable[..., Any], operands: Sequence[Tensor]
    ) -> list[Tracer]:
        """Records a function of tiles, whose weights may have any shape."""
        leading, rows = _common_rows(operands)
        inputs = [
            self._input(each, leading) if is_rows(each, leading) else self._source(each, False)
            for each in operands
        ]
        return self._add(Op(function, inputs, rows, Form.OTHER), leading)

    def _gemm(self, left: Tracer, right: Tensor, bias: Tensor | None = None) -> list[Tracer]:
        """Records a GEMM. A tracer for ``right`` or ``bias`` is refused, as it has no storage."""
        if bias is not None and bias.shape != right.shape[1:]:
            raise NotByRows
        weights = [self._source(t, by_rows=False) for t in (right, bias) if t is not None]
        leading, rows = _common_rows([left])
        inputs = [self._input(left, leading), *weights]
        op = Op(_multiply, inputs, rows, Form.GEMM)
        op.name = "a matrix product"
        return self._add(op, leading)

    def _cut(self, name: str, overload: Any, args: Any, kwargs: dict[str, Any]) -> list[Tracer]:
        operand, *rest = args
        if not isinstance(operand, Tracer) or not operand.is_made_of_rows:
            raise NotByRows
        if name == "index":
            # In a layer it routes tokens, and an expert's few rows are no use cut into tiles.
            if self._is_in_a_layer or not isinstance(operand.content, RowValue):
                raise NotByRows
            (indices,) = rest
            used = sum(i.dim() if getattr(i, "dtype", None) == torch.bool else 1 for i in indices)
            if used >= len(operand.shape) or any(isinstance(i, Tracer) for i in indices):
                raise NotByRows
            on_cpu = tuple(slice(None) if index is None else index.cpu() for index in indices)
            return [self._selection(operand, _numbered(operand)[on_cpu], None)]
        shapes = results_of(overload(_on_meta(operand), *rest, **kwargs))
        dim = dispatch.argument(overload, args, kwargs, "dim")
        if dim % len(operand.shape) == len(operand.shape) - 1:
            pairs = zip(self._along_rows(overload, args, kwargs, Form.VIEW), shapes)
            return [self.tracer(cut.content, cut.shape, like.stride()) for cut, like in pairs]
        places = results_of(overload(_numbered(operand), *rest, **kwargs))
        return [self._selection(operand, *pair) for pair in zip(places, shapes)]

    def _along_rows(
        self, overload: Any, args: Any, kwargs: dict[str, Any], form: Form = Form.OTHER
    ) -> list[Tracer]:
        """Records an operator whose ``dim`` is the last. With no ``dim``, it raises KeyError."""
        shapes = [tensor.shape for tensor in tensors_in(args)]
        dims = dispatch.argument(overload, args, kwargs, "dim")
        listed = list(dims) if isinstance(dims, (list, tuple)) else [dims]
        is_last = listed in ([-1], [len(shapes[0]) - 1])
        if not is_last or any(shape[:-1] != shapes[0][:-1] for shape in shapes):
            raise NotByRows
        last = [-1] if isinstance(dims, (list, tuple)) else -1
        args, kwargs = dispatch.with_argument(overload, args, kwargs, "dim", last)
        return self.apply(overload, args, kwargs, form)

    def _selection(self, operand: Tracer, places: Tensor, like: Tensor | None) -> Tracer:
        """Records a choice of rows. ``places`` has their numbers, in the result's shape."""
        shape = torch.Size([*places.shape[:-1], operand.shape[-1]])
        stride = _dense(shape) if like is None else like.stride()
        places = places.flatten().contiguous()
        if not (len(places) and bool((places[1:] > places[:-1]).all())):
            raise NotByRows
        among = operand.rows
        if len(places) == among.count:
            return self._view(operand, shape, stride)
        if not isinstance(operand.content, RowValue):  # a real tensor costs nothing to cut
            raise NotByRows
        rows = Rows(among.total, places if among.chosen is None else among.chosen[places])
        where = operand.device
        places_on_device = functools.cache(lambda: places.to(where))

        def pick(tensor: Tensor, tile: range) -> Tensor:
            span, offset = rows.span(tile), among.span(tile).start
            inside = places[span]
            first = int(inside[0]) - offset if len(inside) else 0
            if not len(inside) or int(inside[-1] - inside[0]) == len(inside) - 1:
                return tensor[first : first + len(inside)]
            return tensor.index_select(0, places_on_device()[span] - offset)

        op = Op(pick, [self._input(operand, operand.shape[:-1])], rows, Form.SELECTION)
        op.saves_nothing = True
        return self.tracer(op.add_result(_no_rows(op.inputs[0], where)), shape, stride)

    def _view(
        self, operand: Tracer, shape: torch.Size, stride: Sequence[int], is_detached: bool = False
    ) -> Tracer:
        """Records a view. Even one that changes no tile counts, since gradients add up there."""
        leading, rows = _common_rows([operand])
        source = self._input(operand, leading)
        source.requires_grad &= not is_detached
        op = Op(Tensor.detach if is_detached else lambda t: t.view_as(t), [source], rows, Form.VIEW)
        op.saves_nothing, op.leading = True, leading
        return self.tracer(op.add_result(_no_rows(source, operand.device)), shape, stride)

    def _input(self, operand: Tensor, leading: torch.Size) -> Input:
        tensor = operand.content if isinstance(operand, Tracer) else operand
        if isinstance(tensor, RowValue):
            return Input(tensor, True, tensor.requires_grad and self._records_graph)
        by_rows = tensor.dim() > 0 and tensor.shape[:-1] == leading
        if by_rows and not is_in_order(tensor):
            raise NotByRows
        if not by_rows and (math.prod(tensor.shape[:-1]) != 1 or tensor.dim() > len(leading) + 1):
            raise NotByRows
        return self._source(tensor, by_rows)

    def _source(self, tensor: Tensor, by_rows: bool) -> Input:
        if not has_plain_storage(tensor):
            raise NotByRows
        source = Input(tensor, by_rows, tensor.requires_grad and self._records_graph)
        self.sources[source] = tensor
        return source

    def _add(self, op: Op, leading: torch.Size) -> list[Tracer]:
        """Returns the results of ``op``. A tile of no rows shows their widths and dtypes."""
        empties = [
            _no_rows(inp, op.device) if inp.by_rows else self.sources[inp] for inp in op.inputs
        ]
        function = op.function
        results = results_of(dispatch.as_kernels(function, *empties))
        flat = [result.dim() == 1 for result in results]

        def with_columns(outs: Sequence[Tensor]) -> list[Tensor]:
            return [out[..., None] if is_flat else out for out, is_flat in zip(outs, flat)]

        op.function, op.leading = lambda *t: with_columns(results_of(function(*t))), leading
        shapes = [leading + result.shape[1:] for result in results]
        values = map(op.add_result, with_columns(results))
        return [self.tracer(value, shape, _dense(shape)) for value, shape in zip(values, shapes)]


def is_in_order(tensor: Tensor) -> bool:
    """Returns whether results computed from ``tensor`` are contiguous, as tiled ones are."""
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1 and stride]
    return strides == sorted(strides, reverse=True)


def _is_elementwise(name: str, overload: Any, first: Any, kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded in overload.tags:
        return False
    if name in ("_to_copy", "clone"):
        formats = None, torch.preserve_format, torch.contiguous_format
        is_same = kwargs.get("device") in (None, first.device, torch.device(first.device.type))
        return is_same and kwargs.get("memory_format") in formats
    return torch.Tag.pointwise in overload.tags or name in _UNTAGGED_ELEMENTWISE


def _common_rows(operands: Sequence[Any]) -> tuple[torch.Size, Rows]:
    """Returns the leading dimensions and the rows, on which all the tracers must agree."""
    traced = [operand for operand in operands if isinstance(operand, Tracer)]
    first = traced[0]
    for operand in traced:
        is_alike = operand.shape[:-1] == first.shape[:-1] and operand.rows.is_like(first.rows)
        if not (is_alike and operand.is_made_of_rows):
            raise NotByRows
    return first.shape[:-1], first.rows


def _numbered(operand: Tracer) -> Tensor:
    """Returns a tensor like ``operand`` with one column, which holds each row's number."""
    return torch.arange(operand.rows.count, device="cpu").view(*operand.shape[:-1], 1)


def _on_meta(operand: Tracer) -> Tensor:
    return torch.empty_strided(operand.shape, operand.stride(), device="meta")


def _no_rows(like: Input, where: torch.device) -> Tensor:
    return torch.empty(0, like.width, dtype=like.dtype, device=where)


def _dense(shape: torch.Size) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _multiply(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    return rows.mm(matrix) if bias is None else bias.addmm(rows, matrix)
