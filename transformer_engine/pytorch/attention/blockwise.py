"""Computes attention that no fused kernel does whole, a block of queries at a time.

Each block's mask or scores are built, used and freed, and backward builds them again. So memory
follows the number of tokens, and a window skips the keys outside it.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._torch import autograd_state, transforms, user_frames
from ..distributed import rng
from ..module.function import without_autocast
from ..module.saved import replayable
from . import block, determinism, flash, sdpa
from .pattern import Band
from .scores import AttentionSettings, Terms

# In elements of a mask or of scores
_FEW = 2**18  # these may be kept for backward, whatever the inputs' size
_LEAST_BLOCK = {"cpu": 2**21, "cuda": 2**24}
_MASK_TO_QUERIES = 4  # a fused kernel makes no copies of a block's mask, so it may be larger
_LEAST_ROWS, _MOST_ROWS = 16, 512


def attend(
    q: Tensor, k: Tensor, v: Tensor, terms: Terms, band: Band, settings: AttentionSettings
) -> Tensor:
    """Returns the attention's result.

    All four tensors are ``[batch, length, heads, size]``. ``band`` must show each query some key.
    """
    if _needs_scores(q, terms, settings):
        planes, rows, most = len(q) * q.size(2), band.queries, q.numel()
    else:
        (planes, rows), most = _mask_size(terms, band), _MASK_TO_QUERIES * q.numel()
    inputs = q, k, v, *terms
    built = planes * rows * band.keys
    if (not built or _may_be_kept(built, inputs)) and not settings.forces_determinism:
        return block.attend(q, k, v, terms, band, settings)
    if not transforms.runs_functions_plainly():
        user_frames.warn(
            "Under torch.func or torch.jit.trace, this attention builds its whole mask or scores, "
            "so its memory grows with the square of the length."
        )
        return block.attend(q, k, v, terms, band, settings)
    blocks = _Blocks(_cut(band, max(1, planes), most, q), settings, q, v)
    return replayable(
        f"{settings.name}.blocks", functools.partial(_InBlocks.apply, blocks), *inputs
    )


def report_largest(
    q: Tensor, k: Tensor, terms: Terms, band: Band, settings: AttentionSettings
) -> Tensor:
    """Returns each query's report, as ``[batch, length, heads, 2]``: see Note [Largest scores]."""
    reports = [
        block.report_largest(q[:, rows], k[:, columns], terms.part(rows, columns), own, settings)
        for rows, columns, own in _cut(band, len(q) * q.size(2), q.numel(), q)
    ]
    return torch.cat(reports[::-1], 1)


def _cut(band: Band, planes: int, most: int, q: Tensor) -> list[tuple[slice, slice, Band]]:
    """Returns the queries, keys and band of blocks that have about ``most`` elements each.

    ``planes`` is their batch times their heads. The last queries come first, since their blocks are
    the widest, so that the rest reuse their memory.
    """
    most = max(most, _LEAST_BLOCK.get(q.device.type, 0))
    width = min(band.keys, band.high - band.low + _MOST_ROWS)
    size = min(_MOST_ROWS, max(_LEAST_ROWS, most // (planes * width) // _LEAST_ROWS * _LEAST_ROWS))
    firsts = reversed(range(0, band.queries, size))
    spans = (slice(first, min(first + size, band.queries)) for first in firsts)
    return [(rows, *band.seen_by(rows)) for rows in spans]


def _may_be_kept(elements: int, inputs: Sequence[Tensor | None]) -> bool:
    """Returns whether a mask or scores of this size may be built once, and saved.

    They may as well be, if they are small or no larger than an input.
    """
    return elements <= max(_FEW, *(x.numel() for x in inputs if x is not None))


def _needs_scores(q: Tensor, terms: Terms, settings: AttentionSettings) -> bool:
    """Returns whether the scores must be built, because no fused kernel helps even with a mask."""
    if settings.softcap or terms.sinks is not None:
        if q.is_cuda:
            what = "has a softcap" if settings.softcap else "has sinks beside this dtype or mask"
            sdpa.warn_of_scores(f"None of torch's fused kernels {what}")
        return True
    if q.is_cuda:
        return q.dtype == torch.float64
    is_learned = any(x is not None and x.requires_grad for x in (terms.bias, terms.slopes))
    return bool(settings.dropout) or is_learned


def _mask_size(terms: Terms, band: Band) -> tuple[int, int]:
    """Returns the mask's batch times its heads, and its number of rows."""
    shapes = [x.shape for x in terms if x is not None]
    if not shapes:
        return (0, 0) if band.needs_no_mask else (1, band.queries)
    batch, heads, rows, _ = map(max, zip(*shapes))
    has_rows = band.hides_earlier or band.hides_later or terms.slopes is not None
    return batch * heads, band.queries if has_rows else rows


class _Blocks:
    """Holds one call's blocks, with the state that lets each run of them repeat the first."""

    def __init__(
        self,
        parts: list[tuple[slice, slice, Band]],
        settings: AttentionSettings,
        q: Tensor,
        v: Tensor,
    ) -> None:
        self.settings = settings
        self.parts = parts
        self._device = q.device
        self._backends = sdpa.backends_for_any_shape()
        # Without a gradient to compute, flash attention takes more heads, and drops other scores.
        if q.is_cuda and len(self._backends) > 1 and not flash.takes(q, v, settings.dropout):
            self._backends = [x for x in self._backends if x != SDPBackend.FLASH_ATTENTION]
        self._random_state: Tensor | None = None

    @contextlib.contextmanager
    def as_in_forward(self) -> Iterator[None]:
        """Makes the code inside use the same kernels and random numbers as the first run."""
        generator = rng.generator_of(self._device)
        with sdpa_kernel(self._backends):
            if not self.settings.dropout:
                yield
            elif self._random_state is None:
                self._random_state = generator.get_state()
                yield
            else:
                present = generator.get_state()
                try:
                    generator.set_state(self._random_state)
                    yield
                finally:
                    generator.set_state(present)


def _part(tensors: Sequence[Any], rows: slice, columns: slice) -> list[Any]:
    """Returns one block's views of the queries, keys, values and terms, or of their gradients."""
    own = zip(tensors[:3], (rows, columns, columns))
    terms = Terms(*tensors[3:]).part(rows, columns)
    return [*(None if x is None else x[:, span] for x, span in own), *terms]


def _attend_part(part: Sequence[Any], band: Band, settings: AttentionSettings) -> Tensor:
    q, k, v, *terms = part
    with without_autocast(q):
        return block.attend(q, k, v, Terms(*terms), band, settings)


class _InBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, blocks: _Blocks, *inputs: Any) -> Tensor:
        ctx.blocks = blocks
        ctx.save_for_backward(*inputs)
        # A replay has tensors that need no gradient, and torch picks its kernel by that.
        q, _, v, *_ = plain = [None if x is None else x.detach() for x in inputs]
        assert q is not None and v is not None
        out = q.new_empty(*q.shape[:3], v.size(3))
        with blocks.as_in_forward():
            for rows, columns, band in blocks.parts:
                out[:, rows] = _attend_part(_part(plain, rows, columns), band, blocks.settings)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, blocks = ctx.saved_tensors, ctx.blocks
        needs, builds_graph = ctx.needs_input_grad[1:], torch.is_grad_enabled()
        wanted = [index for index, is_needed in enumerate(needs) if is_needed]
        totals: list[Any] = [None] * len(inputs)
        for index in wanted:  # each query is in one block, but the rest are sums over many
            x = inputs[index]
            dtype = torch.promote_types(x.dtype, torch.float32) if index else x.dtype
            totals[index] = torch.zeros_like(x, dtype=dtype)
        if not builds_graph:
            inputs = [
                x if x is None else x.detach().requires_grad_(n) for x, n in zip(inputs, needs)
            ]
        with blocks.as_in_forward():
            for rows, columns, band in blocks.parts:
                with torch.enable_grad():
                    part = _part(inputs, rows, columns)
                    out = _attend_part(part, band, blocks.settings)
                sources = [part[index] for index in wanted]
                with determinism.mode(blocks.settings.forces_determinism):
                    found = autograd_state.gradients([out], [grad[:, rows]], sources, builds_graph)
                targets = _part(totals, rows, columns)
                for index, each in zip(wanted, found):
                    targets[index].add_(each)
                del out, found
        return None, *(x if x is None else x.to(like.dtype) for x, like in zip(totals, inputs))
