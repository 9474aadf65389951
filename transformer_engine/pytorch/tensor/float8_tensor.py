"""Defines a tensor that is stored in FP8 and behaves as one of higher precision."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...placeholders.quantizers import Float8Quantizer
from .._torch import checks, data_assignments, private, subclasses
from ..kernels import Quantize
from ..quantization.casts import Cast, CurrentScale, KnownScale
from . import operators, rounding, shards
from .base import Float8Base, QuantizedTensor

__all__ = ["Float8Quantizer", "Float8Tensor", "QuantizedTensor"]

_FP8_DTYPES = torch.float8_e4m3fn, torch.float8_e5m2
_CONTENTS = "_data", "_scale_inv", "_fp8_dtype", "_span"
_INTERNAL = {*_CONTENTS, "_loads_into", "_pieces", "_is_param", "_transpose", "_transpose_invalid"}
_INITIAL_VALUE = "_high_precision_init_val"  # Megatron assigns to it


class Float8Tensor(Float8Base):
    """Holds FP8 bytes and one scale, and presents them as a tensor of ``dtype``.

    Views, clones and moves between devices stay in FP8. In-place operators choose a new scale
    and round their result back. Every other operator, a change of dtype included, gives an
    ordinary tensor. Make one with :meth:`to_float8`.
    """

    def __new__(
        cls,
        values: Tensor | None = None,
        /,
        *,
        data: Tensor | None = None,
        fp8_scale_inv: Tensor | None = None,
        fp8_dtype: torch.dtype = torch.float8_e4m3fn,
        dtype: torch.dtype = torch.float32,
        requires_grad: bool = False,
        **attributes: Any,
    ) -> "Float8Tensor":
        """Wraps ``data`` and ``fp8_scale_inv``, or makes a Parameter that holds ``values``.

        The second form is how accelerate makes a parameter of the same class as another.
        """
        _check_fp8_dtype(fp8_dtype)
        if values is not None and data is None and fp8_scale_inv is None:
            fp8 = values if isinstance(values, Float8Tensor) else _rounded(values, fp8_dtype)
            parameter: Any = nn.Parameter(fp8, requires_grad)
            vars(parameter).update({k: v for k, v in attributes.items() if k not in _INTERNAL})
            return parameter
        if values is not None or data is None or fp8_scale_inv is None or attributes:
            raise TypeError(
                "Float8Tensor takes data= and fp8_scale_inv=, and optionally fp8_dtype, dtype and "
                "requires_grad. To round a tensor, use Float8Tensor.to_float8."
            )
        if data.itemsize != 1 or fp8_scale_inv.numel() != 1:
            raise ValueError("data needs one byte per element, and fp8_scale_inv a single value.")
        checks.FP8_WEIGHTS.require()
        data_assignments.refuse_as_data(Float8Tensor, data.device.type)
        self = subclasses.make_hollow(
            cls, data.shape, data.stride(), dtype, data.device, data.storage_offset(), requires_grad
        )
        private.forbid_data_pointer(self)
        vars(self).update(
            _data=data if data.dtype == torch.uint8 else data.view(torch.uint8),
            _scale_inv=fp8_scale_inv.to(data.device, torch.float32),
            _fp8_dtype=fp8_dtype,
            _span=None,
        )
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
        """Returns an ordinary tensor with the same values, of ``dtype`` or else this one's own."""
        return _Dequantize.apply(self, dtype or self.dtype)

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        """Does the same as :meth:`from_float8`."""
        return self.from_float8(dtype)

    # What a Parameter can do

    @property
    def data(self) -> Tensor:
        return private.tensor_data.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        """Shares the memory of a Float8Tensor. Other values are rounded into new memory."""
        if not isinstance(value, Float8Tensor):
            value = _rounded(value, self._fp8_dtype)
        private.tensor_data.__set__(self, value)
        vars(self).update({name: getattr(value, name) for name in _CONTENTS})

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__dict__":  # Module.to() swaps it for that of the converted tensor
            value = attributes_of(self) | value
        super().__setattr__(name, value)

    @property
    def get_high_precision_init_val(self) -> Callable[[], Tensor | None]:
        """Returns a function that gives the unrounded initial value.

        This and ``clear_high_precision_init_val`` exist only if the value was preserved, and
        Megatron goes by that.
        """
        getattr(self, _INITIAL_VALUE)
        return lambda: getattr(self, _INITIAL_VALUE)

    @property
    def clear_high_precision_init_val(self) -> Callable[[], None]:
        getattr(self, _INITIAL_VALUE)
        return lambda: setattr(self, _INITIAL_VALUE, None)

    def share_memory_(self) -> "Float8Tensor":
        self._data.share_memory_()
        self._scale_inv.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self._data.is_shared()

    def data_ptr(self) -> int:
        """Returns zero, which tells torch to copy the tensors inside.

        A view would otherwise give its offset.
        """
        return 0

    def tolist(self) -> Any:
        return self._values().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Float8Tensor({self._fp8_dtype}, {self._values()})"

    def _like(
        self, data: Tensor, scale_inv: Tensor, dtype: torch.dtype | None = None
    ) -> "Float8Tensor":
        return Float8Tensor(
            data=data, fp8_scale_inv=scale_inv, fp8_dtype=self._fp8_dtype, dtype=dtype or self.dtype
        )

    # Torch's protocols

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return operators.run(operator, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["_data", "_scale_inv"], (self._fp8_dtype, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: Any, dtypes: Any, size: Any, stride: Any) -> "Float8Tensor":
        data, scale_inv = inner["_data"], inner["_scale_inv"]
        return Float8Tensor(
            data=data, fp8_scale_inv=scale_inv, fp8_dtype=dtypes[0], dtype=dtypes[1]
        )

    def __deepcopy__(self, memo: Any) -> "Float8Tensor":
        """Returns a copy with its own memory, which is on the host if the bytes are offloaded."""
        if not self.is_leaf:
            return super().__deepcopy__(memo)  # which raises
        data = self._data.clone() if type(self._data) is Tensor else copy.deepcopy(self._data)
        twin = self._like(data, self._scale_inv.clone())
        memo[id(self)] = twin.requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy(attributes_of(self), memo))
        if isinstance(self, nn.Parameter):
            vars(twin)["_is_param"] = True
        elif self.grad is not None:
            twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        flags = self.requires_grad, isinstance(self, nn.Parameter)
        state = attributes_of(self) | {"_span": self._span}
        return _rebuild, (self._data, self._scale_inv, self._fp8_dtype, self.dtype, *flags, state)

    def __get_tensor_shard__(self, index: Any) -> Float8Base:
        """Returns what ``torch.distributed.checkpoint`` reads from, or copies into."""
        shard = self._view(self._data)
        shard._loads_into = self
        return shard

    @property
    def fsdp_pre_all_gather(self) -> Callable[..., Any]:
        """Returns FSDP2's hook, and starts to watch optimizers.

        FSDP2 first looks for this as it shards the weight, and so before any step.
        """
        shards.watch_optimizers()
        return functools.partial(shards.before_gather, self)

    @property
    def fsdp_post_all_gather(self) -> Callable[..., Any]:
        return functools.partial(shards.after_gather, self)

    # Megatron-FSDP drops and rebuilds a cached transpose. None is kept: backward makes its own.

    _transpose_invalid = True

    def _create_transpose(self) -> None:
        pass


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    """Returns the attributes that others have set on a tensor of any class."""
    return {name: value for name, value in vars(tensor).items() if name not in _INTERNAL}


def _rebuild(
    data: Tensor,
    scale_inv: Tensor,
    fp8_dtype: torch.dtype,
    dtype: torch.dtype,
    requires_grad: bool,
    is_parameter: bool,
    state: dict[str, Any] | None = None,
) -> Any:
    """Rebuilds a pickled tensor.

    Stored checkpoints call this by name, so its path and arguments are fixed.
    """
    tensor: Any = Float8Tensor(data=data, fp8_scale_inv=scale_inv, fp8_dtype=fp8_dtype, dtype=dtype)
    if is_parameter:
        tensor = nn.Parameter(tensor, requires_grad)
    if state is not None:
        vars(tensor).update(state)
    elif data.numel() < (length := data.untyped_storage().nbytes()):
        tensor._span = 0, length  # in release 0.1, a scale always covered a whole storage
    return tensor.requires_grad_() if requires_grad else tensor


torch.serialization.add_safe_globals([_rebuild])


def _check_fp8_dtype(dtype: Any) -> None:
    if dtype not in _FP8_DTYPES:
        raise TypeError(f"fp8_dtype must be one of {_FP8_DTYPES}: got {dtype!r}.")


def _rounded(values: Any, fp8_dtype: torch.dtype) -> Float8Tensor:
    """Rounds ``values`` to FP8, outside autograd.

    Values that were FP8 before are not rounded a second time.
    """
    if not (isinstance(values, Tensor) and values.is_floating_point() and values.itemsize > 1):
        raise TypeError(
            "A Float8Tensor takes its values from a tensor of float16 or wider, or from another "
            f"Float8Tensor: got {getattr(values, 'dtype', type(values).__name__)}."
        )
    values = values.detach()
    scale = rounding.recovered(values, fp8_dtype)
    data = rounding.to_bytes(values, scale, fp8_dtype)
    return Float8Tensor(
        data=data, fp8_scale_inv=scale.inverse, fp8_dtype=fp8_dtype, dtype=values.dtype
    )


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cast: Cast) -> Float8Tensor:
        values = x._values() if isinstance(x, Float8Tensor) else x
        data, scale_inv, *_ = cast(rounding.as_rows(values))
        assert scale_inv is not None
        return Float8Tensor(
            data=data.view(x.shape), fp8_scale_inv=scale_inv, fp8_dtype=data.dtype, dtype=x.dtype
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Dequantize(_Quantize):
    @staticmethod
    def forward(ctx: Any, x: Float8Tensor, dtype: torch.dtype) -> Tensor:  # type: ignore[override]
        return x._values(dtype)
