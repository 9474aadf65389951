"""Implements rotary position embeddings."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import kernels
from .._torch import callers
from .._torch.compiler import never_compiled
from ..kernels import reference
from ..module.parameters import real_device
from ..module.saved import replayable
from ..options import check_choice
from ..uploads import upload
from .packing import locate
from .parallel import chunks

__all__ = ["RotaryPositionEmbedding", "apply_rotary_pos_emb"]


class RotaryPositionEmbedding(nn.Module):
    """Makes the angles that :func:`apply_rotary_pos_emb` and ``rotary_pos_emb=`` take.

    Args:
        dim: The size of a head.
        rotary_percent: The share of each head that is rotated.
        seq_len_interpolation_factor: Divides the positions, to stretch a pretrained context.
        pretrained_max_position_embeddings: That context. Interpolation needs both.
        rotary_base: The base of the wavelengths.
        interleaved: Whether pairs are neighbours, or half a head apart.

    The buffer ``inv_freq`` stays float32 when the module is cast, and has values even if the module
    is built on the meta device. Assign to it for other frequencies.
    """

    inv_freq: Tensor
    _given: Tensor  # what was computed or last assigned, kept where torch does not touch it

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        turned = int(dim * min(1.0, rotary_percent))
        steps = torch.arange(0, turned, 2, dtype=torch.float32, device=real_device())
        self.register_buffer("inv_freq", 1.0 / rotary_base ** (steps / turned))
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self.interleaved = interleaved

    def reset_parameters(self) -> None:
        """Restores the frequencies that were computed, or last assigned to ``inv_freq``."""
        if self.inv_freq.is_meta:
            self.to_empty(device=real_device(), recurse=False)
        self.inv_freq.data = self._given.to(self.inv_freq.device, copy=True)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Registers a buffer, and remembers new frequencies.

        Assigning to a buffer comes here too.
        """
        if name == "inv_freq" and tensor is not None and not tensor.is_meta:
            if callers.is_filling_gaps():
                tensor = self._given.to(tensor.device, copy=True)
            elif hasattr(self, "_given"):
                tensor = self._unrounded(tensor)
            self._given = tensor.detach().clone()
        super().register_buffer(name, tensor, persistent)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_given" not in state:  # a module that release 0.1 pickled
            self._given = self.inv_freq.detach().float().clone()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Lets ``to``, ``to_empty`` and their kin choose only the buffer's device."""
        before = self._buffers.get("inv_freq")
        super()._apply(fn, recurse)
        if before is not None and not self.inv_freq.is_meta:
            values = self._given.clone() if before.is_meta else self._unrounded(before)
            self._buffers["inv_freq"] = values.to(self.inv_freq.device)
            self._given = self._given.to(self.inv_freq.device)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if isinstance(stored := state_dict.get(f"{prefix}inv_freq"), Tensor):
            state_dict[f"{prefix}inv_freq"] = self._unrounded(stored)  # this dict is a copy
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _unrounded(self, values: Tensor) -> Tensor:
        """Returns ``values`` in float32.

        Loaders cast buffers too, so the given frequencies are recognised even when rounded.
        """
        if values.dtype is torch.float32 or values.is_meta or values.shape != self._given.shape:
            return values.float()
        given = self._given.to(values.device)
        return torch.where((given.to(values.dtype) == values).all(), given, values.float())

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """Returns float32 angles, ``[max_seq_len, 1, 1, rotated size]``."""
        inv_freq = self._unrounded(self.inv_freq)
        positions = torch.arange(max_seq_len, device=inv_freq.device).float() + offset
        factor, context = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        if factor is not None and context is not None:
            positions = positions / max(factor, max_seq_len / context)
        half = positions[:, None] * inv_freq
        angles = torch.stack((half, half), -1 if self.interleaved else -2)
        return angles.view(max_seq_len, 1, 1, -1)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, angles: Tensor, interleaved: bool, backward: bool) -> Tensor:
        ctx.save_for_backward(angles)
        ctx.options = interleaved, not backward
        return kernels.rope(x, angles, interleaved, backward)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Rotate.apply(grad, *ctx.saved_tensors, *ctx.options), None, None, None


def rotate(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """Rotates ``x`` by ``angles``, which are as ``angles_for`` gives them."""
    if x.dim() == 3:
        return rotate(x[:, None], angles, interleaved).squeeze(1)
    if angles.requires_grad:
        return reference.rope(x, angles, interleaved, backward=False)
    return _Rotate.apply(x, angles, interleaved, False)


class SequenceShard(NamedTuple):
    """Says whose tokens a tensor holds under context parallelism: see Note [Chunks]."""

    rank: int
    ranks: int


WHOLE = SequenceShard(0, 1)


def angles_for(
    x: Tensor,
    freqs: Tensor,
    tensor_format: str,
    starts: Tensor | int | None = None,
    cu_seqlens: Tensor | None = None,
    shard: SequenceShard = WHOLE,
) -> Tensor:
    """Picks each token's row of ``freqs``. Only the leading dimensions of ``x`` matter."""
    check_choice("tensor_format", tensor_format, ("sbhd", "bshd", "thd"))
    table = freqs.reshape(len(freqs), -1).to(x.device, torch.float32)
    if tensor_format == "thd":
        if cu_seqlens is None:
            raise ValueError("Rotary embeddings need cu_seqlens in the 'thd' format.")
        bounds = upload(cu_seqlens, x)
        if shard.ranks > 1:
            chunks.check_edges("cu_seqlens", cu_seqlens, len(x), shard.ranks)
            bounds = bounds // shard.ranks
        sequence, position = locate(bounds, len(x))
        if shard.ranks > 1:
            position = chunks.positions(position, bounds.diff()[sequence], *shard)
        shift = starts.to(x.device)[sequence] if isinstance(starts, Tensor) else starts or 0
        is_inside = torch.arange(len(x), device=x.device) < bounds[-1]
        return table[(position + shift).where(is_inside, 0)][:, None, None]
    length, batch = x.shape[:2] if tensor_format == "sbhd" else (x.size(1), x.size(0))
    if cu_seqlens is not None and len(cu_seqlens) != batch + 1:
        raise ValueError(
            f"cu_seqlens describes {len(cu_seqlens) - 1} sequences, for a batch of {batch}. In "
            f"{tensor_format!r} each row is one sequence. To pack several, use 'thd'."
        )
    angles = _dense_angles(table, length, starts, shard)
    return (angles if tensor_format == "sbhd" else angles.transpose(0, 1))[:, :, None]


def _dense_angles(
    table: Tensor, length: int, starts: Tensor | int | None, shard: SequenceShard
) -> Tensor:
    """Returns the angles of a dense batch, as ``[length, batch or 1, width]``."""
    first = starts.to(table.device) if isinstance(starts, Tensor) else starts or 0
    if not isinstance(first, Tensor):
        end = first + length * shard.ranks
        if end > len(table):
            whole = "" if shard.ranks == 1 else ", that of all context-parallel ranks together"
            raise ValueError(
                f"The rotary embedding covers {len(table)} positions, but {end} are needed. Make "
                f"it for a larger max_seq_len{whole}."
            )
        if shard.ranks == 1:
            return table[first:end, None]
    positions = torch.arange(length, device=table.device)
    if shard.ranks > 1:
        chunks.check_shard("the rotated tensor", length, shard.ranks)
        positions = chunks.positions(positions, length, *shard)
    return table[positions[:, None] + first]


def check_width(angles: Tensor, head_size: int) -> None:
    if angles.size(-1) > head_size or angles.size(-1) % 2:
        raise ValueError(
            f"The rotary embedding turns {angles.size(-1)} features, which must be even and "
            f"at most the size of a head, {head_size}."
        )


@never_compiled
def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor:
    """Rotates queries or keys.

    Args:
        t: ``[s, b, h, d]``, ``[b, s, h, d]`` or ``[t, h, d]``, as ``tensor_format`` says.
        freqs: Angles, ``[positions, 1, 1, d or fewer]``.
        tensor_format: ``"sbhd"``, ``"bshd"`` or ``"thd"``.
        start_positions: Each sequence's first position, if not 0.
        interleaved: Whether pairs are neighbours, or half a head apart.
        fused: A speed hint. The fused kernel is used wherever there is one.
        cu_seqlens: Where each sequence starts, for ``"thd"``.
        cp_size: The context-parallel ranks. With several, ``t`` is one rank's two chunks of each
            sequence, while ``freqs`` and ``cu_seqlens`` are for the whole, padded sequences.
        cp_rank: That rank.
    """
    if not 0 <= cp_rank < cp_size:
        raise ValueError(f"cp_rank must be from 0 to cp_size - 1: got {cp_rank} of {cp_size}.")
    shard = SequenceShard(cp_rank, cp_size)
    angles = angles_for(t, freqs, tensor_format, start_positions, cu_seqlens, shard)
    check_width(angles, t.size(-1))
    if torch.compiler.is_compiling():
        return rotate(t, angles, interleaved)
    return replayable("rope", functools.partial(rotate, interleaved=interleaved), t, angles)
