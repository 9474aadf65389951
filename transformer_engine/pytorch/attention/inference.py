"""The key-value cache for incremental decoding."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

__all__ = ["InferenceParams"]


class InferenceParams:
    """Pass it as ``inference_params`` on each step of decoding, with only the new tokens as input.

    Before each step, either set ``sequence_len_offset`` to the number of tokens that every
    sequence has had so far, or call :meth:`pre_step` if their lengths differ.

    Args:
        max_batch_size: The most sequences.
        max_sequence_length: The most tokens in each.
        num_heads_kv: A hint, as are ``head_dim_k``, ``dtype``, ``head_dim_v``, ``max_ctx_len`` and
            ``qkv_format``: the cache takes its shape from the first keys and values.
        is_paged: Must be False.
    """

    def __init__(
        self,
        max_batch_size: int,
        max_sequence_length: int,
        num_heads_kv: int | None = None,
        head_dim_k: int | None = None,
        dtype: torch.dtype | None = None,
        head_dim_v: int | None = None,
        is_paged: bool = False,
        *,
        max_ctx_len: int | None = None,
        qkv_format: str = "bshd",
    ) -> None:
        if is_paged:
            raise NotImplementedError("A paged cache is not supported. Leave is_paged False.")
        self.max_batch_size, self.max_sequence_length = max_batch_size, max_sequence_length
        self._cache: dict[Hashable, tuple[Tensor, Tensor]] = {}
        self.reset()

    def reset(self) -> None:
        """Forgets all sequences."""
        self.sequence_len_offset = self.batch_size_offset = 0
        self._sequences: dict[Any, tuple[int, int]] = {}  # id -> row of the cache, and length
        self._step: list[tuple[int, int]] | None = None  # the same, before this step

    def pre_step(self, step_dict: Mapping[Any, int]) -> None:
        """Says how many new tokens each sequence has, by any id, in the order of the batch.

        A sequence that is left out has finished. Shorter inputs are padded on the right.
        """
        if len(step_dict) > self.max_batch_size:
            raise ValueError(
                f"{len(step_dict)} sequences exceed max_batch_size={self.max_batch_size}."
            )
        known = {key: place for key, place in self._sequences.items() if key in step_dict}
        free = sorted(set(range(self.max_batch_size)) - {row for row, _ in known.values()})
        step = [known.get(key) or (free.pop(0), 0) for key in step_dict]
        grown = [(row, length + new) for (row, length), new in zip(step, step_dict.values())]
        self._check_length(max((length for _, length in grown), default=0))
        self._step, self._sequences = step, dict(zip(step_dict, grown))

    def _starts(self, device: torch.device) -> Tensor | int:
        """The position of each sequence's first new token."""
        if self._step is None:
            return self.sequence_len_offset
        return torch.tensor([length for _, length in self._step], device=device)

    def _extend(self, layer: Hashable, key: Tensor, value: Tensor) -> list[Tensor]:
        """Stores ``[batch, new, heads, d]``, and returns all keys and values so far."""
        batch, new = key.shape[:2]
        step = self._step or [
            (self.batch_size_offset + row, self.sequence_len_offset) for row in range(batch)
        ]
        if len(step) != batch or max(row for row, _ in step) >= self.max_batch_size:
            raise ValueError(
                f"The input has {batch} sequences, which does not fit max_batch_size="
                f"{self.max_batch_size} or the latest pre_step()."
            )
        if layer not in self._cache:
            size = self.max_batch_size, self.max_sequence_length
            self._cache[layer] = (
                key.new_zeros(size + key.shape[2:]),
                value.new_zeros(size + value.shape[2:]),
            )
        if self._step is not None:
            return self._extend_ragged(layer, (key, value), step)
        rows, end = slice(step[0][0], step[0][0] + batch), self.sequence_len_offset + new
        self._check_length(end)
        for cache, fresh in zip(self._cache[layer], (key, value)):
            cache[rows, end - new : end] = fresh
        return [cache[rows, :end] for cache in self._cache[layer]]

    def _extend_ragged(
        self, layer: Hashable, fresh: tuple[Tensor, Tensor], step: list[tuple[int, int]]
    ) -> list[Tensor]:
        ends = [length for _, length in self._sequences.values()]
        for cache, tokens in zip(self._cache[layer], fresh):
            for sequence, (row, start), end in zip(tokens, step, ends):
                cache[row, start:end] = sequence[: end - start]
        return [cache[[row for row, _ in step], : max(ends)] for cache in self._cache[layer]]

    def _lengths(self, device: torch.device) -> Tensor | None:
        """Each sequence's length after this step, if they may differ."""
        lengths = [length for _, length in self._sequences.values()]
        return None if self._step is None else torch.tensor(lengths, device=device)

    def _check_length(self, length: int) -> None:
        if length > self.max_sequence_length:
            raise ValueError(
                f"A sequence has reached {length} tokens, past max_sequence_length="
                f"{self.max_sequence_length}. Make InferenceParams larger."
            )
