"""Implements the key-value cache for incremental decoding.

Note [Padding in the cache]
Clients move the cache's rows about in any way they like, in place or not, so only what is in a row
stays with it. The key of a padded token is therefore stored as negative zeros, which every copy and
cast keeps. Real keys get 0 added to them, which turns negative zeros positive and changes no score.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...placeholders.paging import PagedKVCacheManager
from .. import host_reads
from ..uploads import upload
from .padding import beyond, either

__all__ = ["InferenceParams", "PagedKVCacheManager"]

Cache = dict[Hashable, tuple[Tensor, Tensor]]  # layer -> keys and values


class InferenceParams:
    """Holds the keys and values of earlier tokens during decoding.

    Pass it as ``inference_params`` on each step, with only the new tokens as input. Before each
    step, either set ``sequence_len_offset`` to the number of tokens that every sequence has had so
    far, or call :meth:`pre_step` if their lengths differ, as ``"thd"`` must. Tokens that a step's
    mask or ``cu_seqlens`` marks as padding stay hidden in later steps.

    Args:
        max_batch_size: The most sequences.
        max_sequence_length: The most tokens in each.
        num_heads_kv: Only for :meth:`allocate_memory`, as are ``head_dim_k``, ``dtype`` and
            ``head_dim_v``. Otherwise the cache takes its shape from the first keys and values.
        is_paged: Must be False, under which ``total_num_pages`` and ``page_size`` mean nothing.
        max_ctx_len: A hint, as is ``qkv_format``.
        custom_cache_manager: Must be None.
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
        total_num_pages: int | None = None,
        page_size: int | None = None,
        max_ctx_len: int | None = None,
        qkv_format: str = "bshd",
        custom_cache_manager: type | None = None,
    ) -> None:
        if is_paged:
            raise NotImplementedError("A paged cache is not supported. Leave is_paged False.")
        if custom_cache_manager is not None:
            raise NotImplementedError(
                "custom_cache_manager is not supported. Leave it None, and read or replace the "
                "keys and values through cache_manager.cache."
            )
        self.max_batch_size = max_batch_size
        self.max_sequence_length = max_sequence_length
        self.num_heads_kv = num_heads_kv
        self.head_dim_k = head_dim_k
        self.head_dim_v = head_dim_k if head_dim_v is None else head_dim_v
        self.dtype = dtype
        self.is_paged = False
        self.max_ctx_len = max_sequence_length if max_ctx_len is None else max_ctx_len
        self._cache: Cache = {}
        self._unused: set[Hashable] = set()  # layers that have had only allocate_memory()
        self.reset()

    @property
    def sequences(self) -> OrderedDict[Any, int]:
        """Returns each sequence's length after the latest :meth:`pre_step`, in batch order."""
        return OrderedDict((key, length) for key, (_, length) in self._sequences.items())

    @property
    def cache_manager(self) -> "CacheManager":
        """Returns an object whose ``cache`` maps each layer's number to its keys and values.

        They are ``[batch, max_sequence_length, heads, d]``, in the order of :attr:`sequences`.
        Between steps their rows may be reordered, as beam search does, and keep their padding.
        """
        return CacheManager(self)

    def allocate_memory(self, layer_number: int) -> None:
        """Makes a layer's cache now, on the GPU if there is one. The first step would do it too."""
        if layer_number in self._cache:
            return
        heads, key_size, value_size = self.num_heads_kv, self.head_dim_k, self.head_dim_v
        if heads is None or key_size is None or value_size is None:
            raise ValueError(
                "allocate_memory() needs the cache's shape. Give InferenceParams num_heads_kv and "
                "head_dim_k, or leave it to the first step to allocate."
            )
        size = self.max_batch_size, self.max_sequence_length, heads
        device = "cuda" if torch.cuda.is_available() else None
        keys = torch.zeros(*size, key_size, dtype=self.dtype, device=device)
        self._cache[layer_number] = keys, keys.new_zeros(*size, value_size)
        self._unused.add(layer_number)

    def reset(self) -> None:
        """Forgets all sequences."""
        self.sequence_len_offset = self.batch_size_offset = 0
        self._sequences: dict[Any, tuple[int, int]] = {}  # id -> row of the cache, and length
        self._step: RaggedStep | None = None
        self._is_padded: dict[Hashable, bool] = {}  # whether each layer so far may hold padding

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_is_padded" not in state:  # an earlier release kept the padding beside the keys
            masks = vars(self).pop("_padding", {})
            self._is_padded = {layer: layer in masks for layer in self._cache}
            for layer, mask in masks.items():
                keys, values = self._cache[layer]
                self._cache[layer] = _marked(keys, mask[: len(keys)]), values

    def pre_step(self, step_dict: Mapping[Any, int]) -> None:
        """Says how many new tokens each sequence has, by any id, in the order of the batch.

        A sequence that is left out has finished. Shorter inputs are padded on the right, or in
        ``"thd"`` packed.
        """
        if len(step_dict) > self.max_batch_size:
            raise ValueError(
                f"{len(step_dict)} sequences exceed max_batch_size={self.max_batch_size}."
            )
        counts = [int(count) for count in step_dict.values()]
        if any(count < 0 for count in counts):
            raise ValueError(f"pre_step() takes counts of new tokens, from 0 up: got {counts}.")
        known = {key: place for key, place in self._sequences.items() if key in step_dict}
        free = sorted(set(range(self.max_batch_size)) - {row for row, _ in known.values()})
        places = [known.get(key) or (free.pop(0), 0) for key in step_dict]
        rows, starts = [row for row, _ in places], [start for _, start in places]
        step = RaggedStep(rows, starts, counts, self.max_sequence_length)
        self._check_length(step.longest)
        self._step, self._sequences = step, dict(zip(step_dict, zip(rows, step.ends)))

    def _order_rows(self) -> None:
        """Gives the batch's n-th sequence the n-th row.

        Steps leave each sequence in the row where it began, so that finishing one copies nothing.
        """
        rows = [row for row, _ in self._sequences.values()]
        if self._step is None or rows == list(range(len(rows))):
            return
        order = _vector(rows + sorted(set(range(self.max_batch_size)) - set(rows)))

        def ordered(store: Tensor) -> Tensor:
            return self._with_all_rows(store).index_select(0, upload(order, store))

        for layer, (keys, values) in self._cache.items():
            self._cache[layer] = ordered(keys), ordered(values)
        self._sequences = dict(zip(self._sequences, enumerate(self._step.ends)))
        self._step = self._step.in_first_rows()

    def _with_all_rows(self, store: Tensor) -> Tensor:
        """Returns ``store`` with ``max_batch_size`` rows.

        A client may have put in a tensor with rows for only the current batch.
        """
        missing = self.max_batch_size - len(store)
        if missing > 0:
            return torch.cat([store, store.new_zeros(missing, *store.shape[1:])])
        return store.contiguous()

    def _starts(self, like: Tensor) -> Tensor | int:
        """Returns the position of each sequence's first new token."""
        return self.sequence_len_offset if self._step is None else self._step.starts_on(like)

    def _length_after(self, new: int) -> int:
        """Returns the length of the longest sequence, once it has this step's tokens."""
        return self.sequence_len_offset + new if self._step is None else self._step.longest

    def _lengths_after(self, key: Tensor) -> Tensor | int:
        """Returns the length of each sequence, once it has the new keys."""
        return self._length_after(key.size(1)) if self._step is None else self._step.ends_on(key)

    def _extend(
        self, layer: Hashable, key: Tensor, value: Tensor, padding: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Stores ``[batch, new, heads, d]`` and their padding, and returns all of them so far."""
        batch, new = key.shape[:2]
        step, first_row = self._step, self.batch_size_offset
        if first_row + batch > self.max_batch_size if step is None else not step.fits(batch, new):
            raise ValueError(
                f"The input has {batch} sequences of {new} tokens, which does not fit "
                f"max_batch_size={self.max_batch_size} or the latest pre_step()."
            )
        end = self._length_after(new)
        self._check_length(end)
        stores = self._stores(layer, key, value, padding is not None)
        is_padded = self._is_padded[layer]
        fresh = [_marked(key.to(stores[0].dtype), padding) if is_padded else key, value]
        if step is None:
            rows = slice(first_row, first_row + batch)
            for store, tokens in zip(stores, fresh):
                store[rows, end - new : end] = tokens
            keys, values = (store[rows, :end] for store in stores)
            return keys, values, _padding_of(keys) if is_padded else None
        step.write(
            stores, [x.flatten(0, 1) for x in fresh], tuple(row * new for row in range(batch))
        )
        keys, values = (x[:, :end].index_select(0, step.rows_on(key)) for x in stores)
        held = _padding_of(keys) if is_padded else None
        return keys, values, either(step.past_the_ends(key), held)

    def _extend_packed(
        self, layer: Hashable, key: Tensor, value: Tensor, firsts: tuple[int, ...]
    ) -> list[Tensor]:
        """Stores ``[tokens, heads, d]``, and returns all the keys and values so far.

        ``firsts`` says where each sequence has its first new token.
        """
        step = self._packed_step()
        stores = self._stores(layer, key, value, has_padding=False)
        is_padded = self._is_padded[layer]
        key = _marked(key.to(stores[0].dtype), None) if is_padded else key
        step.write(stores, [key, value], firsts)
        keys, values = (x.flatten(0, 1).index_select(0, step.held_on(key)) for x in stores)
        if is_padded:
            host_reads.require(
                ~_padding_of(keys).any(),
                "This cache holds tokens that a mask or cu_seqlens marked as padding, which 'thd' "
                "cannot hide. Give pre_step() the real lengths, or decode in 'bshd' or 'sbhd'.",
            )
        return [keys, values]

    def _packed_step(self) -> "RaggedStep":
        if self._step is None:
            raise ValueError(
                "To decode in 'thd', call inference_params.pre_step() with each sequence's count "
                "of new tokens before each step."
            )
        return self._step

    def _stores(
        self, layer: Hashable, key: Tensor, value: Tensor, has_padding: bool
    ) -> list[Tensor]:
        """Returns a layer's keys and values by row and position, and notes if it has padding."""
        size = self.max_batch_size, self.max_sequence_length
        if layer not in self._cache:
            self._cache[layer] = (
                key.new_zeros(size + key.shape[-2:]),
                value.new_zeros(size + value.shape[-2:]),
            )
        keys, values = self._cache[layer]
        if keys.shape[1:] != (size[1], *key.shape[-2:]) or values.shape[2:] != value.shape[-2:]:
            raise ValueError(
                f"This layer's cache has keys of {list(keys.shape)} and values of "
                f"{list(values.shape)}, but the new ones end in {list(key.shape[-2:])} and "
                f"{list(value.shape[-2:])}. Check num_heads_kv (on this rank), head_dim_k and "
                "head_dim_v, and give each layer its own layer_number."
            )
        if layer in self._unused:  # its device was a guess, and its dtype a hint
            self._unused.remove(layer)
            keys, values = keys.to(key), values.to(value)
        self._cache[layer] = self._with_all_rows(keys), self._with_all_rows(values)
        if layer not in self._is_padded:  # any earlier tokens are another cache's, with its padding
            self._is_padded[layer] = not self._is_first_step()
        if has_padding and not self._is_padded[layer]:
            self._is_padded[layer] = True
            self._cache[layer][0].add_(0.0)
        return list(self._cache[layer])

    def _is_first_step(self) -> bool:
        step = self._step
        return self.sequence_len_offset == 0 if step is None else step.counts == step.ends

    def _check_length(self, length: int) -> None:
        if length > self.max_sequence_length:
            raise ValueError(
                f"A sequence has reached {length} tokens, past max_sequence_length="
                f"{self.max_sequence_length}. Make InferenceParams larger."
            )


class CacheManager:
    """Shows the keys and values of an :class:`InferenceParams`, where upstream's clients look."""

    def __init__(self, owner: InferenceParams) -> None:
        self._owner = owner

    @property
    def cache(self) -> Cache:
        self._owner._order_rows()
        return self._owner._cache

    @cache.setter
    def cache(self, cache: Cache) -> None:
        self._owner._order_rows()
        self._owner._cache = cache


class RaggedStep:
    """Holds what one ``pre_step`` said of each sequence, and the indices that follow from it.

    Each is uploaded when the first layer asks for it, and the host never waits.
    """

    def __init__(self, rows: list[int], starts: list[int], counts: list[int], width: int) -> None:
        self.counts = counts  # of new tokens
        self.ends = [start + count for start, count in zip(starts, counts)]
        self.longest = max(self.ends, default=0)
        self._rows = rows
        self._starts = starts
        self._width = width  # of a row of the cache
        self._uploaded: dict[Hashable, Tensor] = {}

    def in_first_rows(self) -> "RaggedStep":
        return RaggedStep(list(range(len(self._rows))), self._starts, self.counts, self._width)

    def fits(self, batch: int, new: int) -> bool:
        return batch == len(self.counts) and max(self.counts, default=0) <= new

    def starts_on(self, like: Tensor) -> Tensor:
        return self._on(like, "starts", lambda: _vector(self._starts))

    def ends_on(self, like: Tensor) -> Tensor:
        return self._on(like, "ends", lambda: _vector(self.ends))

    def rows_on(self, like: Tensor) -> Tensor:
        return self._on(like, "rows", lambda: _vector(self._rows))

    def new_bounds_on(self, like: Tensor) -> Tensor:
        return self._on(like, "new bounds", lambda: _vector(running_total(self.counts)).int())

    def bounds_on(self, like: Tensor) -> Tensor:
        return self._on(like, "bounds", lambda: _vector(running_total(self.ends)).int())

    def held_on(self, like: Tensor) -> Tensor:
        """Returns the place of every token so far in a flattened cache."""
        firsts = [row * self._width for row in self._rows]
        return self._on(like, "held", lambda: _ranges(firsts, self.ends))

    def past_the_ends(self, like: Tensor) -> Tensor | None:
        """Returns the padding of all the keys, in rows as long as the longest."""
        return self._past(like, "ends", self.ends, self.longest)

    def past_the_counts(self, like: Tensor, new: int) -> Tensor | None:
        """Returns the padding of the new tokens."""
        return self._past(like, "counts", self.counts, new)

    def write(self, stores: list[Tensor], fresh: list[Tensor], firsts: tuple[int, ...]) -> None:
        """Adds each sequence's new tokens to its row. ``firsts`` says where ``fresh`` has them."""
        places = [row * self._width + start for row, start in zip(self._rows, self._starts)]
        targets = self._on(fresh[0], "targets", lambda: _ranges(places, self.counts))
        sources = self._on(fresh[0], firsts, lambda: _ranges(list(firsts), self.counts))
        for store, tokens in zip(stores, fresh):
            chosen = tokens.index_select(0, sources).to(store.dtype)
            store.flatten(0, 1).index_copy_(0, targets, chosen)

    def _past(self, like: Tensor, name: str, lengths: list[int], width: int) -> Tensor | None:
        if all(length == width for length in lengths):
            return None
        return self._on(like, (name, width), lambda: beyond(_vector(lengths), width))

    def _on(self, like: Tensor, name: Hashable, make: Callable[[], Tensor]) -> Tensor:
        key = name, like.device
        if key not in self._uploaded:
            self._uploaded[key] = upload(make(), like)
        return self._uploaded[key]


def _marked(keys: Tensor, padding: Tensor | None) -> Tensor:
    """Returns keys as a layer with padding stores them: see Note [Padding in the cache]."""
    keys = keys + 0.0
    return keys if padding is None else keys.masked_fill(padding[..., None, None], -0.0)


def _padding_of(keys: Tensor) -> Tensor:
    head = keys[..., 0, :]
    return ((head == 0) & head.signbit()).all(-1)


def running_total(lengths: list[int]) -> list[int]:
    return [0, *itertools.accumulate(lengths)]


def _vector(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def _ranges(firsts: list[int], lengths: list[int]) -> Tensor:
    """Returns the ranges of integers with these starts and lengths, one after the other."""
    shifts = [first - before for first, before in zip(firsts, running_total(lengths))]
    return _vector(shifts).repeat_interleave(_vector(lengths)) + torch.arange(
        sum(lengths), device="cpu"
    )
