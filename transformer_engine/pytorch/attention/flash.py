"""Calls torch's flash attention for what SDPA cannot ask of it: windows, varying lengths, sinks."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda

from .._torch import attention_calls, autograd_state
from .._torch.attention_calls import FlashCall
from ..module.function import without_autocast
from . import determinism
from .packing import Packing
from .pattern import Band
from .scores import AttentionSettings
from .sdpa import HEAD_ALIGNMENT, widened

MOST_SEQUENCES = 65535  # each is a row of the launch's grid
_LARGEST_HEAD = 256
_capability = functools.cache(torch.cuda.get_device_capability)


def takes(q: Tensor, v: Tensor, dropout: float) -> bool:
    """Returns whether the kernel is there, is switched on, and has a backward for these heads."""
    if not (q.is_cuda and q.itemsize == 2 and cuda.flash_sdp_enabled()):
        return False
    if torch.version.hip or not cuda.is_flash_attention_available():
        return False
    size, capability = head_size(q, v), _capability(q.device)
    has_little_shared_memory = (8, 6) <= capability < (9, 0) or capability >= (12, 0)
    if has_little_shared_memory and size > 192 and (size <= 224 or dropout):
        return False
    return capability >= (8, 0) and size <= _LARGEST_HEAD


def takes_band(band: Band) -> bool:
    """Returns whether the kernel computes this band correctly.

    With more queries than keys, it shortens a window that is longer than the keys.
    """
    return band.queries <= band.keys or not (band.hides_earlier or band.hides_later)


class Sequences(NamedTuple):
    """Says where the sequences lie among a tensor's tokens. The kernel wants them end to end."""

    bounds: Tensor | None = None  # int32, once they are end to end
    padding: Tensor | None = None  # True for each token that is in none
    # Only if there may be gaps: the token for each place, and the place of each token.
    tokens: Tensor | None = None
    places: Tensor | None = None

    @classmethod
    def of_packing(cls, packing: Packing) -> "Sequences":
        padding = packing.padding()
        if padding is None or not packing.has_gaps:
            return cls(packing.bounds, padding)
        return cls._with_gaps(packing.bounds, padding, (~padding).cumsum(0, dtype=torch.int32))

    @classmethod
    def of_rows(cls, padding: Tensor | None, x: Tensor) -> "Sequences":
        """Returns the sequences of ``x``, ``[batch, length, ...]``, with those two flattened."""
        batch, length = x.shape[:2]
        if padding is None:
            end = batch * length + 1
            return cls(torch.arange(0, end, length, dtype=torch.int32, device=x.device))
        padding = padding.flatten()
        counts = (~padding).cumsum(0, dtype=torch.int32)
        bounds = torch.nn.functional.pad(counts[length - 1 :: length], (1, 0))
        return cls._with_gaps(bounds, padding, counts)

    @classmethod
    def _with_gaps(cls, bounds: Tensor, padding: Tensor, counts: Tensor) -> "Sequences":
        places = torch.arange(len(counts), dtype=torch.int32, device=counts.device)
        tokens = torch.searchsorted(counts, places, right=True, out_int32=True)
        return cls(bounds, padding, tokens.clamp(max=len(counts) - 1), (counts - 1).clamp(min=0))

    def closed_up(self, x: Tensor) -> Tensor:
        return x if self.tokens is None else x.index_select(0, self.tokens)

    def restored(self, x: Tensor) -> Tensor:
        """Undoes ``closed_up``.

        It zeroes what is in no sequence, which the kernel leaves unwritten.
        """
        x = x if self.places is None else x.index_select(0, self.places)
        if self.padding is None:
            return x
        return torch.where(self.padding.view(-1, *[1] * (x.dim() - 1)), 0, x)


def attend_rows(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, band: Band, settings: AttentionSettings
) -> Tensor:
    """Computes attention on ``[batch, length, heads, size]``.

    Every query must see a key, and every key must be seen.
    """
    call = FlashCall(band.queries, band.keys, settings.dropout, settings.scale, *band.window_at_end)
    return _Flash.apply(q, k, v, sinks, call, settings.forces_determinism, Sequences(), Sequences())


def attend_sequences(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    sequences: tuple[Sequences, Sequences],
    longest: tuple[int, int],
    settings: AttentionSettings,
) -> Tensor:
    """Computes attention on ``[tokens, heads, size]``.

    Each sequence's last query lines up with its last key.
    """
    _, left, right, _ = settings.pattern
    queries = max(2, longest[0])  # told of 1, the kernel takes every sequence to have just that
    keys = max(longest[1], queries if settings.pattern.is_banded else 1)  # see takes_band
    call = FlashCall(
        queries, keys, settings.dropout, settings.scale, min(left, keys), min(right, keys)
    )
    return _Flash.apply(q, k, v, sinks, call, settings.forces_determinism, *sequences)


def head_size(q: Tensor, v: Tensor) -> int:
    """Returns the one aligned head size that the kernel uses for queries, keys and values."""
    size = max(q.size(-1), v.size(-1))
    return size + -size % HEAD_ALIGNMENT


def as_input(x: Tensor, size: int) -> Tensor:
    """Returns ``x`` with heads of ``size``, aligned for the kernel.

    The kernel loads 16 bytes at a time, and does not check that they are aligned.
    """
    x = widened(x, size)
    if any(step % HEAD_ALIGNMENT for step in (x.storage_offset(), *x.stride()[:-1])):
        return x.clone(memory_format=torch.contiguous_format)
    return x


def sinks_gradient(sinks: Tensor, grad: Tensor, out: Tensor, logs: Tensor) -> Tensor:
    """Returns the gradient of the sinks.

    ``logs`` are the logs of the softmax's denominators with the sinks in them, as ``[..., heads]``.
    """
    shares = (sinks.flatten().to(logs.dtype) - logs).exp()
    total = -(shares * (grad.to(logs.dtype) * out).sum(-1)).flatten(0, -2).sum(0)
    return total.view(sinks.shape).to(sinks.dtype)


class _Flash(torch.autograd.Function):
    """Runs the flash kernel under autograd.

    It saves its tensors as the caller has them, so closing gaps and widening heads hold no memory.
    A sink scales each result down, and raises the log of its softmax's denominator. Given those
    two, the kernel's backward is right as it is.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        call: FlashCall,
        forces_determinism: bool,
        rows: Sequences,
        columns: Sequences,
    ) -> Tensor:
        size = head_size(q, v)
        inputs = [as_input(x, size) for x in (rows.closed_up(q), *map(columns.closed_up, (k, v)))]
        with without_autocast(q):
            out, totals, *seed = attention_calls.flash_attention(
                inputs, rows.bounds, columns.bounds, call
            )
            del inputs
            if size > v.size(-1):
                out = out[..., : v.size(-1)].contiguous()
            out = rows.restored(out)
            totals = rows.restored(totals.transpose(-1, -2))  # now [..., tokens, heads]
            if sinks is not None:
                logits = sinks.flatten().float()
                out = (out * (totals - logits).sigmoid()[..., None]).to(out.dtype)
                totals = torch.logaddexp(totals, logits)
        ctx.call = call
        ctx.forces_determinism = forces_determinism
        ctx.save_for_backward(q, k, v, sinks, out, totals, *seed, *rows, *columns)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "Flash attention has no second derivative. For create_graph=True, run the forward "
                "under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
            )
        q, k, v, sinks, out, totals, seed, unused, *rest = autograd_state.take_saved_tensors(ctx)
        assert q is not None and k is not None and v is not None
        assert out is not None and totals is not None
        rows, columns = Sequences(*rest[:4]), Sequences(*rest[4:])
        dsinks = None
        if sinks is not None and ctx.needs_input_grad[3]:
            dsinks = sinks_gradient(sinks, grad, out, totals)
        size, sides = head_size(q, v), (rows, columns, columns)
        with determinism.mode(ctx.forces_determinism):
            grads = attention_calls.flash_attention_backward(
                [
                    as_input(side.closed_up(x), size)
                    for side, x in zip((rows, *sides, rows), (grad, q, k, v, out))
                ],
                rows.closed_up(totals).transpose(-1, -2).contiguous(),
                (seed, unused),
                rows.bounds,
                columns.bounds,
                ctx.call,
            )
        dq, dk, dv = (s.restored(g[..., : x.size(-1)]) for s, g, x in zip(sides, grads, (q, k, v)))
        return dq, dk, dv, dsinks, None, None, None, None
