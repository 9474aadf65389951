"""Which of torch's operators treat each row alone, and what each then does to a tile."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch import dispatch, private
from ..platform.views import has_plain_storage
from ..recompute.operators import results_of
from .graph import Form, Input, Op, Rows, Value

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


class Operand(NamedTuple):
    """A tensor that is being followed, as an operator sees it."""

    content: Value | Tensor
    shape: torch.Size
    stride: tuple[int, ...]

    @property
    def rows(self) -> Rows:
        content = self.content
        return content.op.rows if isinstance(content, Value) else Rows(math.prod(self.shape[:-1]))

    @property
    def is_made_of_rows(self) -> bool:
        """One number for each row, with no dimension for it, is not."""
        content = self.content
        return not isinstance(content, Value) or (
            self.shape[-1:] == (content.width,) and math.prod(self.shape[:-1]) == self.rows.count
        )


class Rules:
    """Records the operators of one call. It owns what they read, until the caller takes that."""

    def __init__(self, is_in_a_layer: bool) -> None:
        self.sources: dict[Input, Tensor] = {}
        self._is_in_a_layer = is_in_a_layer
        self._records_graph = torch.is_grad_enabled()

    def record(self, overload: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Operand]:
        """The results. Any argument may be an ``Operand``, and at least one is."""
        schema = dispatch.schema_of(overload)
        if schema is None or schema.namespace != "aten" or schema.written:
            raise NotByRows
        name = schema.name
        first = args[0]
        if name in ("mm", "addmm") and not kwargs:
            return self._gemm(*args[-2:], *args[:-2])
        if name == "detach":
            return [self._view(first, Tensor.detach, first.shape, first.stride, is_detached=True)]
        if name in _RESHAPES:
            return self._reshape(overload, *args)
        if name in _CUTS or name == "index":
            return self._cut(name, overload, args, kwargs)
        if name in _NORMS and len(args[1]) == 1:
            return self.apply(overload, args, kwargs, Form.OTHER)
        if name in _ALONG_A_DIMENSION:
            return self._along_rows(overload, args, kwargs)
        if _is_elementwise(name, overload, first, kwargs):
            results = self.apply(overload, args, kwargs, Form.ELEMENTWISE)
            is_scaling = name in ("mul", "div") and isinstance(args[1], (int, float))
            _op_of(results).saves_nothing = name in _SAVING_NOTHING or is_scaling
            return results
        raise NotByRows

    def apply(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], form: Form
    ) -> list[Operand]:
        """Records a function that is known to treat each row alone."""
        leaves, spec = private.tree_flatten((args, kwargs), _is_operand)
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, (Operand, Tensor))]
        operands = [leaves[place] for place in places]
        template = [None if place in places else leaf for place, leaf in enumerate(leaves)]
        leading, rows = _common_rows(operands)
        inputs = [self._input(each, leading) for each in operands]

        def on_tiles(*tensors: Tensor) -> list[Tensor]:
            filled = template.copy()
            for place, each, tensor in zip(places, inputs, tensors):
                filled[place] = tensor if each.by_rows or tensor.dim() < 3 else tensor.flatten()
            args, kwargs = private.tree_unflatten(filled, spec)
            return list(results_of(function(*args, **kwargs)))

        return self._add(on_tiles, inputs, rows, form, leading)

    # Each kind of operator

    def _gemm(self, left: Any, right: Any, bias: Any = None) -> list[Operand]:
        is_plain = bias is None or (isinstance(bias, Tensor) and bias.shape == right.shape[1:])
        if not (isinstance(left, Operand) and isinstance(right, Tensor) and is_plain):
            raise NotByRows
        leading, rows = _common_rows([left])
        weights = [self._source(each, by_rows=False) for each in (right, bias) if each is not None]
        return self._add(
            _multiply, [self._input(left, leading), *weights], rows, Form.GEMM, leading
        )

    def _reshape(self, overload: Any, operand: Operand, *rest: Any) -> list[Operand]:
        result = overload(_hollow(operand), *rest)
        if result.shape[-1:] != operand.shape[-1:] or result.numel() != operand.shape.numel():
            raise NotByRows
        return [self._view(operand, _alias, result.shape, result.stride())]

    def _cut(self, name: str, overload: Any, args: Any, kwargs: dict[str, Any]) -> list[Operand]:
        operand, *rest = args
        if not isinstance(operand, Operand) or not operand.is_made_of_rows:
            raise NotByRows
        if name == "index":
            # In a layer it routes tokens, and an expert's few rows are no use cut into tiles.
            if self._is_in_a_layer or not isinstance(operand.content, Value):
                raise NotByRows
            return [self._selection(operand, _indexed(operand, *rest), None)]
        shapes = results_of(overload(_hollow(operand), *rest, **kwargs))
        dim = _dim_argument(overload, args, kwargs)
        if dim % len(operand.shape) == len(operand.shape) - 1:
            results = self._along_rows(overload, args, kwargs, Form.VIEW)
            return [each._replace(stride=like.stride()) for each, like in zip(results, shapes)]
        places = results_of(overload(_numbered(operand), *rest, **kwargs))
        return [self._selection(operand, *pair) for pair in zip(places, shapes)]

    def _along_rows(
        self, overload: Any, args: Any, kwargs: dict[str, Any], form: Form = Form.OTHER
    ) -> list[Operand]:
        leaves = private.tree_flatten(args, _is_operand)[0]
        shapes = [leaf.shape for leaf in leaves if isinstance(leaf, (Operand, Tensor))]
        dims = _dim_argument(overload, args, kwargs)
        listed = list(dims) if isinstance(dims, (list, tuple)) else [dims]
        is_last = listed in ([-1], [len(shapes[0]) - 1])
        if not is_last or any(shape[:-1] != shapes[0][:-1] for shape in shapes):
            raise NotByRows
        last = [-1] if isinstance(dims, (list, tuple)) else -1
        args, kwargs = dispatch.with_argument(overload, args, kwargs, "dim", last)
        return self.apply(overload, args, kwargs, form)

    def _selection(self, operand: Operand, places: Tensor, like: Tensor | None) -> Operand:
        """``places`` has the number of each row that is chosen, where that row is to be."""
        shape = torch.Size([*places.shape[:-1], operand.shape[-1]])
        stride = _dense(shape) if like is None else like.stride()
        places = places.flatten().contiguous()
        if not (len(places) and bool((places[1:] > places[:-1]).all())):
            raise NotByRows
        among = operand.rows
        if len(places) == among.count:
            return self._view(operand, _alias, shape, stride)
        if not isinstance(operand.content, Value):  # which costs nothing to cut
            raise NotByRows
        rows = among.choose(places)
        pick = _Picker(among, rows, places, operand.content.device)
        inputs = [self._input(operand, operand.shape[:-1])]
        op = Op(pick, inputs, rows, Form.SELECTION)
        op.results, op.saves_nothing = [(operand.shape[-1], operand.content.dtype)], True
        like = _no_rows(inputs[0], operand.content.device)
        return Operand(Value(op, 0, like, inputs[0].requires_grad), shape, stride)

    def _view(
        self,
        operand: Operand,
        function: Callable[[Tensor], Tensor],
        shape: torch.Size,
        stride: tuple[int, ...],
        is_detached: bool = False,
    ) -> Operand:
        """Even a view that changes no tile is an operation, since gradients add up there."""
        leading, rows = _common_rows([operand])
        source = self._input(operand, leading)
        source.requires_grad &= not is_detached
        (result,) = self._add(function, [source], rows, Form.VIEW, leading)
        _op_of([result]).saves_nothing = True
        return Operand(result.content, shape, stride)

    # What they share

    def _input(self, operand: Operand | Tensor, leading: torch.Size) -> Input:
        if isinstance(operand, Operand) and isinstance(operand.content, Value):
            value = operand.content
            return Input(value, True, value.requires_grad and self._records_graph)
        tensor = operand.content if isinstance(operand, Operand) else operand
        assert isinstance(tensor, Tensor)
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

    def _add(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Input],
        rows: Rows,
        form: Form,
        leading: torch.Size,
    ) -> list[Operand]:
        """Runs it on a tile of no rows, which gives its results' widths and dtypes for nothing."""
        where = next((each.value or self.sources[each]).device for each in inputs if each.by_rows)
        empties = [_no_rows(each, where) if each.by_rows else self.sources[each] for each in inputs]
        results = results_of(dispatch.as_kernels(function, *empties))
        flat = {place for place, result in enumerate(results) if result.dim() == 1}
        op = Op(functools.partial(_with_columns, function, flat), inputs, rows, form)
        op.leading = leading
        has_gradient = any(each.requires_grad for each in inputs)
        operands = []
        for place, result in enumerate(results):
            like = result[:, None] if place in flat else result
            op.results.append((like.size(1), like.dtype))
            value = Value(op, place, like, has_gradient and like.is_floating_point())
            shape = leading + result.shape[1:]
            operands.append(Operand(value, shape, _dense(shape)))
        return operands


def is_in_order(tensor: Tensor) -> bool:
    """Whether what is computed from it comes out contiguous, as a built tensor is."""
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1 and stride]
    return strides == sorted(strides, reverse=True)


class _Picker:
    """The function of a selection."""

    def __init__(self, among: Rows, rows: Rows, places: Tensor, where: torch.device) -> None:
        self._among, self._rows, self._places, self._where = among, rows, places, where

    @functools.cached_property
    def _places_on_device(self) -> Tensor:
        return self._places.to(self._where)

    def __call__(self, tensor: Tensor, tile: range) -> Tensor:
        span, offset = self._rows.span(tile), self._among.span(tile).start
        places = self._places[span]
        first = int(places[0]) - offset if len(places) else 0
        if not len(places) or int(places[-1] - places[0]) == len(places) - 1:
            return tensor[first : first + len(places)]
        return tensor.index_select(0, self._places_on_device[span] - offset)


def _is_operand(leaf: Any) -> bool:
    return isinstance(leaf, Operand)


def _op_of(results: Sequence[Operand]) -> Op:
    assert isinstance(results[0].content, Value)
    return results[0].content.op


def _is_elementwise(name: str, overload: Any, first: Any, kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded in overload.tags:
        return False
    if name in ("_to_copy", "clone"):
        where = first.content.device
        formats = None, torch.preserve_format, torch.contiguous_format
        is_same = kwargs.get("device") in (None, where, torch.device(where.type))
        return is_same and kwargs.get("memory_format") in formats
    return torch.Tag.pointwise in overload.tags or name in _UNTAGGED_ELEMENTWISE


def _common_rows(operands: Sequence[Any]) -> tuple[torch.Size, Rows]:
    """The leading dimensions and the rows, which all that is being followed must agree on."""
    followed = [each for each in operands if isinstance(each, Operand)]
    first = followed[0]
    for each in followed:
        is_alike = each.shape[:-1] == first.shape[:-1] and each.rows.is_like(first.rows)
        if not (is_alike and each.is_made_of_rows):
            raise NotByRows
    return first.shape[:-1], first.rows


def _dim_argument(overload: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        return dispatch.argument(overload, args, kwargs, "dim")
    except KeyError:
        raise NotByRows from None


def _numbered(operand: Operand) -> Tensor:
    """A stand-in with one column, which holds the number of each row."""
    return torch.arange(operand.rows.count, device="cpu").view(*operand.shape[:-1], 1)


def _indexed(operand: Operand, indices: Sequence[Any]) -> Tensor:
    used = sum(each.dim() if getattr(each, "dtype", None) == torch.bool else 1 for each in indices)
    if used >= len(operand.shape) or any(isinstance(each, Operand) for each in indices):
        raise NotByRows
    return _numbered(operand)[tuple(slice(None) if i is None else i.cpu() for i in indices)]


def _hollow(operand: Operand) -> Tensor:
    return torch.empty_strided(operand.shape, operand.stride, device="meta")


def _no_rows(like: Input, where: torch.device) -> Tensor:
    return torch.empty(0, like.width, dtype=like.dtype, device=where)


def _dense(shape: torch.Size) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _with_columns(function: Callable[..., Any], flat: set[int], *tensors: Tensor) -> list[Tensor]:
    """The ``flat`` results are one number for each row, and get a dimension for it."""
    results = results_of(function(*tensors))
    return [each[..., None] if place in flat else each for place, each in enumerate(results)]


def _alias(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor)


def _multiply(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    return rows.mm(matrix) if bias is None else bias.addmm(rows, matrix)
