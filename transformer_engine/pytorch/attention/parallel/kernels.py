"""Wraps the fused kernels that compute one piece, and the logs of its softmax's denominators.

Their tensors are ``[tokens, batch, heads, size]``, or ``[tokens, heads, size]`` if they are packed.
The logs lack the last dimension. Given the result and the logs over *all* keys, a kernel's backward
gives that piece's part of each gradient.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda

from ..._torch import attention_calls
from ..._torch.attention_calls import FlashCall
from .. import determinism, flash
from ..scores import AttentionSettings
from ..sdpa import widened
from .halves import Halves
from .schedule import RingPiece, has_window


def exists_for(q: Tensor, v: Tensor, settings: AttentionSettings) -> bool:
    """Returns whether a kernel here takes the call, given that it has no mask or bias."""
    if settings.needs_scores or settings.dropout == 1:
        return False
    if q.is_cpu:
        return cuda.flash_sdp_enabled() and not (settings.dropout or has_window(settings.pattern))
    return flash.takes(q, v, settings.dropout)


def kernel_for(q: Tensor, settings: AttentionSettings, rows: Halves, columns: Halves) -> "Kernel":
    return (_OnCpu if q.is_cpu else _OnGpu)(settings, rows, columns)


class Kernel:
    """Computes the pieces of one call, forward and backward, on one kind of device."""

    def __init__(self, settings: AttentionSettings, rows: Halves, columns: Halves) -> None:
        self._settings = settings
        self._rows = rows
        self._columns = columns

    def forward(self, piece: RingPiece, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        """Returns the result, the logs, and any random state.

        A query that sees no key gets zeros, and a log of plus infinity.
        """
        raise NotImplementedError

    def backward(
        self, piece: RingPiece, tensors: Sequence[Tensor], logs: Tensor, random_state: Sequence[Any]
    ) -> list[Tensor]:
        """Takes the result's gradient, the three inputs and the result. Returns three gradients."""
        raise NotImplementedError

    def _bounds(self, piece: RingPiece) -> tuple[Tensor, Tensor] | None:
        """Returns where the packed sequences lie in a piece's queries and keys.

        For a dense batch it returns None.
        """
        if self._rows.bounds is None or self._columns.bounds is None:
            return None
        return self._rows.bounds[piece.query_chunk], self._columns.bounds[piece.key_chunk]


class _OnGpu(Kernel):
    """Runs flash attention, which leaves unwritten the packed rows that are in no sequence."""

    def forward(self, piece: RingPiece, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        inputs = self._inputs((q, k, v), flash.head_size(q, v))
        out, logs, *random_state = attention_calls.flash_attention(inputs, *self._call(piece, q, k))
        return out.movedim(-3, 0)[..., : v.size(-1)], logs.movedim(-1, 0), *random_state

    def backward(
        self, piece: RingPiece, tensors: Sequence[Tensor], logs: Tensor, random_state: Sequence[Any]
    ) -> list[Tensor]:
        _, q, k, v, _ = tensors
        with determinism.mode(self._settings.forces_determinism):
            grads = attention_calls.flash_attention_backward(
                self._inputs(tensors, flash.head_size(q, v)),
                logs.movedim(0, -1).contiguous(),
                random_state,
                *self._call(piece, q, k),
            )
        return [grad.movedim(-3, 0)[..., : x.size(-1)] for grad, x in zip(grads, (q, k, v))]

    @staticmethod
    def _inputs(tensors: Sequence[Tensor], size: int) -> list[Tensor]:
        return [flash.as_input(x.movedim(0, -3), size) for x in tensors]

    def _call(
        self, piece: RingPiece, q: Tensor, k: Tensor
    ) -> tuple[Tensor | None, Tensor | None, FlashCall]:
        rest = self._settings.dropout, self._settings.scale, piece.left, piece.right
        bounds = self._bounds(piece)
        if bounds is None:
            return None, None, FlashCall(len(q), len(k), *rest)
        # Told of 1, the kernel takes every sequence to have just that many queries.
        return *bounds, FlashCall(max(2, self._rows.longest), max(2, self._columns.longest), *rest)


class _OnCpu(Kernel):
    """Runs torch's kernel for the CPU, which has no windows, on one packed sequence at a time."""

    def forward(self, piece: RingPiece, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        out = q.new_zeros(*q.shape[:-1], v.size(-1))
        logs = q.new_full(q.shape[:-1], math.inf, dtype=torch.promote_types(q.dtype, torch.float32))
        size = max(q.size(-1), v.size(-1))
        for rows, columns in self._sequences(piece):
            inputs = [_heads_first(x, size) for x in (q[rows], k[columns], v[columns])]
            found, totals = attention_calls.cpu_attention(
                inputs, piece.right == 0, self._settings.scale
            )
            _write(out[rows], found)
            _write(logs[rows, ..., None], totals[..., None])
        return out, logs

    def backward(
        self, piece: RingPiece, tensors: Sequence[Tensor], logs: Tensor, random_state: Sequence[Any]
    ) -> list[Tensor]:
        grad, q, k, v, out = tensors
        grads = [torch.zeros_like(x) for x in (q, k, v)]
        size = max(q.size(-1), v.size(-1))
        for rows, columns in self._sequences(piece):
            own = grad[rows], q[rows], k[columns], v[columns], out[rows]
            found = attention_calls.cpu_attention_backward(
                [_heads_first(x, size) for x in own],
                _heads_first(logs[rows, ..., None], 1)[..., 0],
                piece.right == 0,
                self._settings.scale,
            )
            for target, span, each in zip(grads, (rows, columns, columns), found):
                _write(target[span], each)
        return grads

    def _sequences(self, piece: RingPiece) -> Iterator[tuple[slice, slice]]:
        """Yields the queries and keys of each sequence that has both.

        A dense batch counts as one.
        """
        bounds = self._bounds(piece)
        if bounds is None:
            yield slice(None), slice(None)
            return
        for rows, columns in zip(*(itertools.pairwise(side.tolist()) for side in bounds)):
            if rows[0] < rows[1] and columns[0] < columns[1]:
                yield slice(*rows), slice(*columns)


def _heads_first(x: Tensor, size: int) -> Tensor:
    """Returns ``x`` as ``[batch, heads, tokens, size]``."""
    return widened(x if x.dim() == 4 else x[:, None], size).permute(1, 2, 0, 3)


def _write(target: Tensor, heads_first: Tensor) -> None:
    found = heads_first.permute(2, 0, 1, 3)[..., : target.size(-1)]
    target.copy_(found if target.dim() == 4 else found[:, 0])
