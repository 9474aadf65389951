"""A tensor that is stored in FP8 and behaves as one of higher precision."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_internals
from ..kernels import Quantize
from ..quantization.casts import Cast, CurrentScale, KnownScale, Operand

aten = torch.ops.aten
_FP8_DTYPES = torch.float8_e4m3fn, torch.float8_e5m2


class QuantizedTensor(Tensor):
    """The base of tensors whose values are stored in fewer bits than their dtype."""

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        """An ordinary tensor with the same values."""
        raise NotImplementedError


class Float8Tensor(QuantizedTensor):
    """FP8 bytes and one scale, presented as a tensor of ``dtype``.

    Views, clones and moves between devices stay in FP8. In-place operators choose a new scale
    and round their result back. Every other operator, a change of dtype included, gives an
    ordinary tensor. Make one with :meth:`to_float8`.
    """

    _data: Tensor  # uint8, since few operators accept the FP8 dtypes
    _scale_inv: Tensor  # shared with views
    _fp8_dtype: torch.dtype

    def __new__(
        cls,
        *,
        data: Tensor,
        fp8_scale_inv: Tensor,
        fp8_dtype: torch.dtype = torch.float8_e4m3fn,
        dtype: torch.dtype = torch.float32,
        requires_grad: bool = False,
    ) -> "Float8Tensor":
        _check_fp8_dtype(fp8_dtype)
        if data.itemsize != 1 or fp8_scale_inv.numel() != 1:
            raise ValueError("data needs one byte per element, and fp8_scale_inv a single value.")
        self = torch_internals.make_wrapper(cls, data, dtype, requires_grad)
        self._data = data if data.dtype == torch.uint8 else data.view(torch.uint8)
        self._scale_inv = fp8_scale_inv.to(data.device, torch.float32)
        self._fp8_dtype = fp8_dtype
        return self

    @classmethod
    def to_float8(
        cls,
        tensor: Tensor,
        *,
        fp8_dtype: torch.dtype = torch.float8_e4m3fn,
        scale: Tensor | float | None = None,
        amax: Tensor | None = None,
        scale_inv: Tensor | None = None,
    ) -> "Float8Tensor":
        """Rounds a tensor to FP8. Gradients pass through unchanged.

        Args:
            tensor: The values.
            fp8_dtype: ``torch.float8_e4m3fn`` or ``torch.float8_e5m2``.
            scale: What to multiply by before rounding. By default the largest value just fits.
            amax: If given, receives the tensor's largest magnitude.
            scale_inv: If given, receives the reciprocal of the scale.
        """
        _check_fp8_dtype(fp8_dtype)
        cast: Cast = CurrentScale(fp8_dtype)
        if scale is not None:
            factor = torch.as_tensor(scale, dtype=torch.float32, device=tensor.device).reshape(())
            cast = KnownScale(Quantize(fp8_dtype, factor), factor.reciprocal())
        result = _Quantize.apply(tensor, cast)
        if amax is not None:
            amax.copy_(tensor.detach().abs().max())
        if scale_inv is not None:
            scale_inv.copy_(result._scale_inv)
        return result

    def from_float8(self, dtype: torch.dtype | None = None) -> Tensor:
        """An ordinary tensor with the same values, of ``dtype`` or else this tensor's own."""
        return _Dequantize.apply(self, dtype or self.dtype)

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        """The same as :meth:`from_float8`."""
        return self.from_float8(dtype)

    def _operand(self) -> Operand:
        return Operand(self._data.view(self._fp8_dtype), self._scale_inv)

    def _values(self, dtype: torch.dtype | None = None) -> Tensor:
        wide = self._data.view(self._fp8_dtype).float()
        return wide.mul_(self._scale_inv.reshape(())).to(dtype or self.dtype)

    def _like(self, data: Tensor, scale_inv: Tensor) -> "Float8Tensor":
        return Float8Tensor(
            data=data, fp8_scale_inv=scale_inv, fp8_dtype=self._fp8_dtype, dtype=self.dtype
        )

    def _assign(self, values: Tensor) -> None:
        data = self._data
        if not _fills_storage(data):  # the scale is shared, so the rest is rounded again too
            whole = data.as_strided((data.untyped_storage().nbytes(),), (1,), 0)
            everything = self._like(whole, self._scale_inv)._values(torch.float32)
            everything.as_strided(data.shape, data.stride(), data.storage_offset()).copy_(values)
            data, values = whole, everything
        self._overwrite(data, _cast_any_shape(values, CurrentScale(self._fp8_dtype)))

    def _overwrite(self, data: Tensor, source: Operand) -> None:
        assert source.scale_inv is not None
        data.copy_(source.data.view(torch.uint8))
        self._scale_inv.copy_(source.scale_inv.reshape(()))
        # Modules save these inner tensors, and below autograd nobody counts the change.
        torch.autograd.graph.increment_version((self._data, self._scale_inv))

    __torch_function__ = torch_internals.default_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = _within_fp8(operator, args, kwargs or {})
        return _in_high_precision(operator, args, kwargs or {}) if result is None else result

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["_data", "_scale_inv"], (self._fp8_dtype, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: Any, dtypes: Any, size: Any, stride: Any) -> "Float8Tensor":
        return _rebuild(inner["_data"], inner["_scale_inv"], dtypes[0], dtypes[1], False, False)

    def __reduce_ex__(self, protocol: Any) -> Any:
        flags = self.requires_grad, isinstance(self, nn.Parameter)
        return _rebuild, (self._data, self._scale_inv, self._fp8_dtype, self.dtype, *flags)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Float8Tensor({self._fp8_dtype}, {self._values()})"

    def tolist(self) -> Any:
        return self._values().tolist()


def _rebuild(
    data: Tensor,
    scale_inv: Tensor,
    fp8_dtype: torch.dtype,
    dtype: torch.dtype,
    requires_grad: bool,
    is_parameter: bool,
) -> Any:
    """Stored checkpoints call this by name, so its path and arguments are fixed."""
    tensor = Float8Tensor(data=data, fp8_scale_inv=scale_inv, fp8_dtype=fp8_dtype, dtype=dtype)
    if is_parameter:
        return nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


torch.serialization.add_safe_globals([_rebuild])


def _check_fp8_dtype(dtype: Any) -> None:
    if dtype not in _FP8_DTYPES:
        raise TypeError(f"fp8_dtype must be one of {_FP8_DTYPES}: got {dtype!r}.")


def _fills_storage(data: Tensor) -> bool:
    return data.numel() == data.untyped_storage().nbytes()


def _cast_any_shape(values: Tensor, cast: Cast) -> Operand:
    rows = values.reshape(-1, values.size(-1)) if values.dim() and values.numel() else None
    result = cast(values.reshape(1, -1) if rows is None else rows)
    return result._replace(data=result.data.view(values.shape))


def _within_fp8(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs the operators that need no rounding, and gives None for the rest."""
    self = args[0] if args else None
    if not isinstance(self, Float8Tensor):
        return None
    if operator.is_view or operator is aten._unsafe_view.default:
        if operator is aten.view.dtype:
            raise TypeError("A Float8Tensor cannot be viewed as another dtype: dequantize() it.")
        views = operator(self._data, *args[1:], **kwargs)
        return torch_internals.tree_map_only(
            Tensor, lambda v: self._like(v, self._scale_inv), views
        )
    if operator in (aten.clone.default, aten._to_copy.default):
        if kwargs.get("dtype", self.dtype) != self.dtype:
            return None
        options = {name: value for name, value in kwargs.items() if name != "dtype"}
        return self._like(operator(self._data, **options), self._scale_inv.clone())
    if operator is aten.copy_.default and isinstance(args[1], Float8Tensor):
        if args[1]._fp8_dtype != self._fp8_dtype or not _fills_storage(self._data):
            return None
        self._overwrite(self._data, args[1]._operand())
        return self
    return None


def _in_high_precision(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.Tag.inplace_view in operator.tags:
        raise TypeError(f"A Float8Tensor cannot change shape in place ({operator}): use a view.")
    copies: dict[int, Tensor] = {}

    def plain(tensor: Float8Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor._values()
        return copies[id(tensor)]

    plain_args, plain_kwargs = torch_internals.tree_map_only(Float8Tensor, plain, (args, kwargs))
    result = operator(*plain_args, **plain_kwargs)
    for tensor in torch_internals.written_arguments(operator, args, kwargs):
        if isinstance(tensor, Float8Tensor):
            tensor._assign(plain(tensor))
            result = tensor if result is plain(tensor) else result
    return result


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cast: Cast) -> Float8Tensor:
        data, scale_inv, *_ = _cast_any_shape(
            x._values() if isinstance(x, Float8Tensor) else x, cast
        )
        assert scale_inv is not None
        return _rebuild(data, scale_inv, data.dtype, x.dtype, False, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Dequantize(_Quantize):
    @staticmethod
    def forward(ctx: Any, x: Float8Tensor, dtype: torch.dtype) -> Tensor:  # type: ignore[override]
        return x._values(dtype)
