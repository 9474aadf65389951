"""Defines what an FP8 tensor holds, and how its bytes are read and written.

``operators.py``, ``pieces.py`` and ``shards.py`` build on this, and ``Float8Tensor`` on them.
"""

import torch
from torch import Tensor

from ..quantization.casts import Operand
from . import rounding

Span = tuple[int, int]  # the start and the length of a run of bytes in a storage


class QuantizedTensor(Tensor):
    """This is the base of tensors whose values are stored in fewer bits than their dtype."""

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        """Returns an ordinary tensor with the same values."""
        raise NotImplementedError


class Float8Base(QuantizedTensor):
    """Holds FP8 bytes and their scale. Every instance is a ``Float8Tensor``."""

    _data: Tensor  # uint8, since few operators accept the FP8 dtypes
    _scale_inv: Tensor  # shared with views
    _fp8_dtype: torch.dtype
    # A view of a part has the span of the whole, all of which depends on the scale. That need not
    # be the whole storage: Megatron keeps many weights in one buffer.
    _span: Span | None
    _loads_into: "Float8Base | None" = None  # see pieces.py

    # Reading

    def _operand(self) -> Operand:
        return Operand(self._data.view(self._fp8_dtype), self._scale_inv)

    def _values(self, dtype: torch.dtype | None = None) -> Tensor:
        return self._decoded(self._data).to(dtype or self.dtype)

    def _decoded(self, data: Tensor) -> Tensor:
        return data.view(self._fp8_dtype).float().mul_(self._scale_inv.reshape(()))

    def _like(
        self, data: Tensor, scale_inv: Tensor, dtype: torch.dtype | None = None
    ) -> "Float8Base":
        """Returns a tensor of this FP8 format that wraps other bytes and another scale."""
        raise NotImplementedError

    def _view(self, data: Tensor) -> "Float8Base":
        # Autograd refuses a view that is an inference tensor if its base is not.
        with torch.inference_mode(self.is_inference()):
            view = self._like(data, self._scale_inv)
        if self._span is not None or data.numel() != self.numel():
            view._span = self._whole_span()
        if self._loads_into is not None:
            view._loads_into = self._loads_into
        return view

    def _whole_span(self) -> Span:
        if self._span is not None:
            return self._span
        data = self._data
        last = sum((size - 1) * step for size, step in zip(data.shape, data.stride()))
        return int(data.storage_offset()), last + 1 if data.numel() else 0

    def _all_bytes(self) -> Tensor:
        start, length = self._whole_span()
        return self._data.as_strided((length,), (1,), start)

    def _all_values(self) -> Tensor:
        """Returns everything that shares the scale, flat and in float32."""
        return self._decoded(self._all_bytes())

    def _part_of(self, all_values: Tensor, data: Tensor) -> Tensor:
        """Returns the view of ``all_values`` that the bytes ``data`` stand for."""
        offset = data.storage_offset() - self._whole_span()[0]
        return all_values.as_strided(data.shape, data.stride(), offset)

    # Writing

    def _assign(self, values: Tensor, scale: rounding.Scale) -> None:
        """Rounds values of this tensor's shape into it.

        A view of a part may end with another scale than ``scale``, since the rest shares it.
        """
        data, fp8_dtype = self._data, self._fp8_dtype
        if self._span is not None:
            present = rounding.Scale.of_inverse(self._scale_inv)
            everything = self._all_values()
            part = self._part_of(everything, data).zero_()
            largest = rounding.amax(values), rounding.amax(everything)
            scale = rounding.after_partial_write(present, scale, *largest, fp8_dtype)
            part.copy_(values)
            data, values = self._all_bytes(), everything
        self._overwrite(data, rounding.to_bytes(values, scale, fp8_dtype), scale.inverse)

    def _overwrite(self, data: Tensor, new_data: Tensor, scale_inv: Tensor) -> None:
        data.copy_(new_data)
        self._scale_inv.copy_(scale_inv.reshape(()))
        # Modules save these inner tensors, and below autograd nobody counts the change.
        torch.autograd.graph.increment_version((self._data, self._scale_inv))
