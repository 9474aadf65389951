"""Defines what torch's operators do to a ``Float8Tensor``.

Those with a rule here work on its bytes. Any other runs on its values in high precision, and what
it writes is rounded back.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._torch import callers, dispatch, private
from . import pieces, rounding, shards
from .base import Float8Base

aten: Any = torch.ops.aten
_WIDE_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64


def run(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    result: Any = NotImplemented
    if operator is aten._has_compatible_shallow_copy_type.default:  # in inference mode
        is_fp8 = isinstance(first, Float8Base)
        return is_fp8 and operator(args[0]._data, getattr(args[1], "_data", args[1]))
    if operator is aten._foreach_copy_.default:
        for target, source in zip(*args[:2], strict=True):
            target.copy_(source, *args[2:], **kwargs)
        return None
    if isinstance(first, Float8Base):
        if operator.is_view or operator is aten._unsafe_view.default:
            result = _view(operator, *args, **kwargs)
        elif rule := _rules().get(operator):
            result = rule(operator, *args, **kwargs)
    return _in_high_precision(operator, args, kwargs) if result is NotImplemented else result


# A rule gives NotImplemented for a call that has to run in high precision after all.


def _view(operator: Any, self: Float8Base, /, *args: Any, **kwargs: Any) -> Any:
    # Inference mode passes on operators such as `to`, which only sometimes give a view.
    result = dispatch.decomposed(operator, self.device.type, (self, *args), kwargs)
    if result is not NotImplemented:
        return result
    if operator is aten.split.Tensor and callers.is_scattering():
        return NotImplemented  # the dispatcher does not notice a subclass in a list of lists
    if operator is aten.view.dtype:
        if args[0] != self.dtype:
            raise TypeError("A Float8Tensor cannot be viewed as another dtype: dequantize() it.")
        operator, args = aten.alias.default, ()
    if operator is aten.as_strided.default and len(args) > 2 and args[2] is not None:
        # The bytes may have been moved into a larger buffer.
        args = (*args[:2], args[2] + self._data.storage_offset() - self.storage_offset())
    views = operator(self._data, *args, **kwargs)
    return private.tree_map_only(Tensor, self._view, views)


def _copied(operator: Any, self: Float8Base, /, *args: Any, **kwargs: Any) -> Any:
    dtype = kwargs.pop("dtype", None) or self.dtype
    if dtype != self.dtype and not (dtype in _WIDE_DTYPES and callers.is_remaking_weights()):
        return NotImplemented
    data = operator(self._data, *args, **kwargs)
    return self._like(data, self._scale_inv.to(data.device, copy=True), dtype)


def _blank(operator: Any, self: Float8Base, /, *args: Any, **kwargs: Any) -> Any:
    """Returns an ordinary tensor, fit for sums and optimizer state, unless it is to be a weight."""
    dtype = kwargs.pop("dtype", None) or self.dtype
    if dtype != self.dtype or not callers.is_remaking_weights() or shards.are_refused():
        return operator(self._data, *args, **kwargs, dtype=dtype)
    data = operator(self._data, *args, **kwargs).zero_()
    return self._like(data, data.new_ones((), dtype=torch.float32))


def _copy_into(operator: Any, self: Float8Base, source: Any, /, *args: Any, **kw: Any) -> Any:
    is_same_format = getattr(source, "_fp8_dtype", None) == self._fp8_dtype
    is_same_format &= isinstance(source, type(self))
    with pieces.collected(self, source):
        if is_same_format and self._span is None:
            self._overwrite(self._data, source._data, source._scale_inv)
        elif is_same_format:
            values = source._values(torch.float32).to(self.device).expand(self.shape)
            self._assign(values, rounding.Scale.of_inverse(source._scale_inv.to(self.device)))
        else:
            values = operator(self._data.new_empty(self.shape, dtype=self.dtype), source)
            if (amax := shards.agreed_amax(self, values)) is None:
                self._assign(values, rounding.recovered(values, self._fp8_dtype))
            else:
                self._assign(values, rounding.fitted(amax, self._fp8_dtype))
    return self


def _record_stream(operator: Any, self: Float8Base, /, stream: Any) -> Any:
    operator(self._data, stream)
    operator(self._scale_inv, stream)


def _ask_the_bytes(operator: Any, self: Float8Base, /, *args: Any, **kwargs: Any) -> Any:
    return operator(self._data, *args, **kwargs)


@functools.cache  # so that the private operators are not looked up at import
def _rules() -> dict[Any, Any]:
    return {
        aten.clone.default: _copied,
        aten._to_copy.default: _copied,
        aten._pin_memory.default: _copied,
        aten.empty_like.default: _blank,
        aten.zeros_like.default: _blank,
        aten.new_empty.default: _blank,
        aten.new_zeros.default: _blank,
        aten.copy_.default: _copy_into,
        aten.record_stream.default: _record_stream,
        aten.is_pinned.default: _ask_the_bytes,
    }


def _in_high_precision(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.Tag.inplace_view in operator.tags and _reshapes(operator, args):
        raise TypeError(
            f"A Float8Tensor cannot change its shape or share its memory in place ({operator}): "
            "use a view, or assign to .data."
        )
    copies: dict[int, Tensor] = {}

    def plain(tensor: Float8Base) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor._values()
        return copies[id(tensor)]

    plain_args, plain_kwargs = private.tree_map_only(Float8Base, plain, (args, kwargs))
    result = operator(*plain_args, **plain_kwargs)
    if operator.namespace == "c10d":
        for tensor in _received(operator, args, result):
            tensor.copy_(plain(tensor))
        return result
    for tensor in dispatch.written_arguments(operator, args, kwargs):
        if isinstance(tensor, Float8Base):
            if plain(tensor).shape != tensor.shape:
                raise ValueError(
                    f"{operator} gives a result of shape {tuple(plain(tensor).shape)}, and a "
                    f"Float8Tensor of {tuple(tensor.shape)} cannot be resized to take it."
                )
            _round_back(tensor, plain(tensor))
            result = tensor if result is plain(tensor) else result
    return result


def _round_back(tensor: Float8Base, values: Tensor) -> None:
    """Writes an in-place operator's result to its FP8 argument, with the scale that fits."""
    present = rounding.Scale.of_inverse(tensor._scale_inv)
    amax = shards.agreed_amax(tensor, values)
    amax = rounding.amax(values) if amax is None else amax
    tensor._assign(values, rounding.refitted(present, amax, values.dtype, tensor._fp8_dtype))


def _reshapes(operator: Any, args: Any) -> bool:
    return isinstance(args[0], Float8Base) or operator.overloadpacket is aten.set_


def _received(operator: Any, args: Any, result: Any) -> list[Any]:
    """Waits for a collective, and returns the FP8 tensors that it wrote.

    The schemas of collectives do not say what they write.
    """
    outputs = private.tree_flatten(args[0])[0] if operator.name().endswith("_") else []
    received = [each for each in outputs if isinstance(each, Float8Base)]
    work = result[-1] if isinstance(result, tuple) else result
    if received and work is not None and (work := dist.Work.unbox(work)) is not None:
        work.wait()
    return received
