"""Decides how a step is made to fit ``memory_budget``, before the plan decides what it saves.

In turn, and only as far as it has to: frozen weights stream, and then the layers run in tiles. The
loss runs in tiles unless it fits beside all that the layers save, since no other way of freeing as
much costs so little. None of this goes by a clock, so two runs decide alike.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....common.sizes import GIB
from ..tensors.resources import DeviceResources
from ..tiling.host import Demand, Grant
from ..tiling.program import ALIGNMENT
from .headroom import Headroom
from .inventory import Inventory
from .layer_peaks import LayerPeaks

_SAFETY = 1.15  # on a layer's peak, which a plan needs some room beside
_TILED_COPIES = 24  # of its input, that a layer in tiles is taken to need
_BYTES_FOR_A_LOGIT = 24  # it, its copies in float32 and their gradients, with a soft cap
_TILE_SHARE = 1 / 8  # of the free memory
_GATHER_SHARE = 1 / 2
_LARGEST_TILE = 4 * GIB  # more would save no time
_LARGEST_INEXACT_TILE = 2 * GIB
INEXACT_TILE_SHARE = 1 / 16  # of the limit
_LEAST_INEXACT_TILES = 32
_FITTING_SHARE = 0.9  # of what is left at that moment


class Batch(NamedTuple):
    """The input of a pass's first layer."""

    nbytes: int
    guessed_copies: float  # see LayerPeaks.at


class Fitting:
    """Owns those decisions, and what is known of a layer's peak. The step's driver asks it."""

    def __init__(
        self, resources: DeviceResources, headroom: Headroom, inventory: Inventory, is_exact: bool
    ) -> None:
        self.is_exact = is_exact
        self.peaks = LayerPeaks(resources.device.is_accelerator)
        self.batch = Batch(1, 0)
        self.tiles_layers = False
        self.defers_loss = False
        self.spared_bytes = 0  # the most that tiles have spared one of the latest pass's layers
        self.highest_peak = 0  # of any run of tiles
        self.highest_inexact_peak = 0  # that any would have had with running sums, less its tile
        self._resources = resources
        self._headroom = headroom
        self._inventory = inventory
        self._free = 0  # when the step began, less what is still to come
        self._streams = (0, 0)  # the most bytes that any batch has asked, as of a revision
        self._failed_at = math.inf  # the smallest batch that ran out of memory

    def begin_pass(
        self, batch: Batch, streamed: int, frozen: Callable[[], Sequence[int]], may_tile: bool
    ) -> int:
        """Returns the bytes of weights that are to stream, in place of those that do.

        ``frozen`` finds the bytes that could, in each layer.
        """
        device = self._resources.device
        self._headroom.trim()
        standing = device.usage().used - self._resources.ledger.resident + streamed
        free = self._headroom.usable() - standing - self._inventory.to_come(device.where)
        whole = _SAFETY * self.peaks.at(*batch) if batch.nbytes < self._failed_at else math.inf
        earlier, revision = self._streams
        streams = earlier if revision == self.peaks.revision else 0
        tiles, uploads = False, 0
        if whole > free or streams:
            sizes = frozen()
            uploads = 2 * max(sizes, default=0)
            affordable = min(sum(sizes), streamed + self._resources.stores.host_room)
            tiles = may_tile and whole > free + max(0, affordable - uploads)
            lacking = (_TILED_COPIES * batch.nbytes if tiles else whole) - free
            wanted = max(lacking + uploads if lacking > 0 else 0, affordable if tiles else 0)
            if sum(sizes) > uploads:
                streams = max(streams, int(min(sum(sizes), wanted)))
        self._streams = streams, self.peaks.revision
        self._free = free + max(0, streams - uploads)
        self.batch, self.tiles_layers, self.defers_loss = batch, tiles, False
        self.spared_bytes = 0
        return streams

    def decide_on_the_loss(self, logits: int, saved_bytes: int) -> bool:
        """Whether so many logits are deferred, after layers that saved so much."""
        need = _BYTES_FOR_A_LOGIT * logits
        # The layers' own working memory is free by then.
        is_slight = 2 * need < min(self.peaks.at(*self.batch), self._free)
        is_tight = need + saved_bytes > self._free and not is_slight
        self.defers_loss |= is_tight or self.tiles_layers or self.batch.nbytes >= self._failed_at
        return self.defers_loss

    def note_out_of_memory(self) -> None:
        self._failed_at = min(self._failed_at, self.batch.nbytes)

    def grant(self, demand: Demand, staying: int) -> tuple[Grant, int]:
        """With the most resident bytes that leave room for it. So many of those cannot leave."""
        resources = self._resources
        self._headroom.trim()
        other = resources.device.usage().used - resources.ledger.resident
        room = self._headroom.usable() - other - demand.whole_bytes
        left = _FITTING_SHARE * (room - staying)
        tile_rows = 1 << int(max(ALIGNMENT, self._most_rows(demand, left))).bit_length() - 1
        tile_bytes = min(tile_rows, demand.rows) * demand.row_bytes
        wanted = min(demand.gathered_bytes, _GATHER_SHARE * self._free, left - tile_bytes)
        gathered = max(int(wanted), demand.least_gathered_bytes)
        fixed = other + staying + demand.whole_bytes
        self.highest_peak = max(self.highest_peak, fixed + tile_bytes + gathered)
        inexact = fixed + min(demand.summed_bytes, demand.gathered_bytes)
        self.highest_inexact_peak = max(self.highest_inexact_peak, inexact)
        return Grant(tile_rows, gathered), room - tile_bytes - gathered

    def _most_rows(self, demand: Demand, left: float) -> float:
        """Inexact sums depend on the tiles, so those depend only on the shapes and the limit."""
        if not self.is_exact:
            limit = min(self._headroom.limit, self._resources.device.total_bytes())
            nbytes = min(INEXACT_TILE_SHARE * limit, _LARGEST_INEXACT_TILE)
            return min(nbytes / demand.row_bytes, demand.rows / _LEAST_INEXACT_TILES)
        nbytes = min(_TILE_SHARE * self._free, _LARGEST_TILE, left - demand.least_gathered_bytes)
        # Smaller tiles would save next to nothing, and cost the host a great deal of time.
        return max(nbytes, self.batch.nbytes) / demand.row_bytes
