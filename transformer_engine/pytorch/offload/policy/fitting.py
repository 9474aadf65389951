"""Decides how a step is made to fit ``memory_budget``, before the plan decides what it saves.

In turn, and only as far as it has to: optimizer state, gradients and weights go to the host, the
layers run in tiles, and the disk takes what the host cannot. The loss runs in tiles unless it fits
beside all that the layers save, since no other way of freeing as much costs so little. None of this
goes by a clock, so two runs decide alike.
"""

import math
import os
from typing import NamedTuple

from ....common.sizes import GIB
from ..params.offloader import ParamOffloader
from ..plan.placement import OffloadableBytes, Placement, place
from ..profiling.layer_memory import LayerMemory
from ..tensors.resources import DeviceResources
from ..tiling.host import TileRequest, TileSize
from ..tiling.program import ALIGNMENT
from .activation_limit import ActivationLimiter
from .inventory import MOMENTS, Inventory

_ROOM_TO_START = 0.1  # of the room: the first batch has to get as far as the first layer
_SAFETY = 1.15  # on a layer's peak, which a plan needs some room beside
# Once state leaves anyway, more leaves to make room for so many more layers' saved tensors. With
# none, each layer waits for the link and recomputes nearly all.
_COMFORT = 2
_COPIES_OF_A_WEIGHT = 4  # of the largest, that its new gradient or its optimizer's step works in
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
        self,
        resources: DeviceResources,
        limiter: ActivationLimiter,
        inventory: Inventory,
        is_exact: bool,
    ) -> None:
        self.is_exact = is_exact
        self.peaks = LayerMemory(resources.device.is_accelerator)
        self.batch = Batch(1, 0)
        self.tiles_layers = False
        self.tiles_loss = False
        self.spared_bytes = 0  # the most that tiles have spared one of the latest pass's layers
        self.streamed = 0, 0  # the bytes of gradients and of optimizer state, in the latest pass
        self.highest_peak = 0  # of any run of tiles
        self.highest_inexact_peak = 0  # that any would have had with running sums, less its tile
        self._resources = resources
        self._limiter = limiter
        self._inventory = inventory
        self._free = 0  # when the step began, less what is still to come
        self._unplaced = 0  # all that the placement leaves free
        self._spare = 0.0  # for state that is yet to be made, if all else stays
        self._lacked: tuple[float, object] = 0, None  # the most for any batch, by what is known
        self._failed_at = math.inf  # the smallest batch that ran out of memory

    def place_weights(self, offloader: ParamOffloader, coming: int) -> Placement:
        """Before any batch is known. So many bytes of the model are still on the host.

        The weights that fit stay until a batch needs their room. A trainer may yet freeze some.
        """
        sizes = offloader.sizes()
        free = self._limiter.usable() - self._resources.device.usage().used - coming
        lacking = _ROOM_TO_START * max(0, free + sum(sizes.frozen) + sum(sizes.trained)) - free
        if lacking > 0 and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            lacking = math.inf  # DDP compares the ranks' strides, and so their placeholders
        offloader.optimizers.record_spare(free - sizes.stepped)
        return place(sizes._replace(gradients=(), state=0), lacking)[0]

    def begin_pass(self, batch: Batch, offloader: ParamOffloader, may_tile: bool) -> Placement:
        """Decides on tiles in the layers, and returns what is to live off the device."""
        inventory = self._inventory
        free, unmade_state = self._free_if_all_stayed(offloader)
        whole = _SAFETY * self.peaks.at(*batch) if batch.nbytes < self._failed_at else math.inf
        least = _COPIES_OF_A_WEIGHT * inventory.largest_trained()
        knowledge = self.peaks.revision, inventory.expects_state
        lacking = self._lacked[0] if self._lacked[1] == knowledge else 0
        placement, freed, tiles = Placement(), 0, False
        if max(whole, least) > free or lacking:
            sizes = offloader.sizes()
            if inventory.expects_state:
                sizes = sizes._replace(state=max(sizes.state, MOMENTS * sizes.stepped))
            tiles, wanted = self._choose(batch, whole, free, sizes, may_tile)
            lacking = max(lacking, wanted, least - free)
            if lacking > 0:
                lacking = max(lacking, least + offloader.optimizers.operand_bytes - free)
            placement, freed = place(sizes, lacking)
        # An optimizer's step that is not in slices works in twice as much.
        needed = max(_TILED_COPIES * batch.nbytes if tiles else whole, 2 * least)
        self._spare = unmade_state + free + freed - needed
        if placement.kept_state == math.inf and free + freed >= least:  # it has been allowed for
            self._spare = max(self._spare, unmade_state)
        self._lacked, self._unplaced = (lacking, knowledge), free + freed
        # The loss's tiles must not grow with the placement, since their needs have been measured.
        self._free = int(min(free + freed, math.inf if tiles else max(free, _COMFORT * whole)))
        self.batch, self.tiles_layers, self.tiles_loss = batch, tiles, False
        self.spared_bytes = 0
        return placement

    def surplus(self, saved_bytes: int) -> int:
        """How much of ``saved_bytes`` the device cannot hold, with the latest placement."""
        return max(0, saved_bytes - max(0, self._unplaced))

    def unsure_state_bytes(self, offloader: ParamOffloader) -> int:
        """The optimizer state that a placement allows for, though it may never be made."""
        if not self._inventory.expects_state:
            return 0
        sizes = offloader.sizes()
        return max(
            0, MOMENTS * sizes.stepped - max(sizes.state, self._inventory.adam_state_bytes())
        )

    def _free_if_all_stayed(self, offloader: ParamOffloader) -> tuple[int, int]:
        """Once the gradients and the optimizer's state are there. With the state still to come."""
        resources, where = self._resources, self._resources.device.where
        self._limiter.trim()
        static = resources.device.usage().used - resources.ledger.resident
        static += offloader.queue.away_bytes() + self._inventory.missing_gradients(where)
        if unmade_state := self._inventory.missing_state(where):
            unmade_state = max(0, unmade_state - offloader.optimizers.nbytes())
        return self._limiter.usable() - static - unmade_state, unmade_state

    def _choose(
        self, batch: Batch, whole: float, free: int, sizes: OffloadableBytes, may_tile: bool
    ) -> tuple[bool, float]:
        """Whether the layers run in tiles, and how much has to be freed. The disk comes last."""
        stores, tiled = self._resources.stores, _TILED_COPIES * batch.nbytes
        in_memory = stores.host_buffers.host_bytes + stores.host_room if stores.pinned else 0
        affordable = min(sizes.worth_freeing, in_memory)
        if whole <= free + affordable:
            is_full_training = sizes.stepped > sum(sizes.frozen)
            comfort = _COMFORT * whole if is_full_training and whole > free else 0
            return False, min(whole + comfort - free, affordable)
        tiles = may_tile and (tiled <= free + affordable or whole > free + sizes.most_freed)
        return tiles, max((tiled if tiles else whole) - free, affordable)

    def record_placed(self, offloader: ParamOffloader) -> None:
        """The keeper has done its part. To the allocator, what it moves looks like gradients."""
        offloader.optimizers.record_spare(self._spare)
        self.streamed = offloader.gradients.nbytes, offloader.state_bytes
        gradients = self._limiter.gradients
        if offloader.placement != Placement() or gradients.known_to_come is not None:
            where = self._resources.device.where
            gradients.known_to_come = self._inventory.missing_gradients(where, offloader.gradients)
            # A step's first backward is the one that is measured, and it fetches no gradients.
            gradients.known_to_come += 2 * offloader.gradients.slack

    def decide_on_the_loss(self, logits: int, saved_bytes: int) -> bool:
        """Whether so many logits are deferred, after layers that saved so much."""
        need = _BYTES_FOR_A_LOGIT * logits
        # The layers' own working memory is free by then.
        is_slight = 2 * need < min(self.peaks.at(*self.batch), self._free)
        is_tight = need + saved_bytes > self._free and not is_slight
        self.tiles_loss |= is_tight or self.tiles_layers or self.batch.nbytes >= self._failed_at
        return self.tiles_loss

    def record_out_of_memory(self) -> None:
        self._failed_at = min(self._failed_at, self.batch.nbytes)

    def size_tiles(self, request: TileRequest, staying: int) -> tuple[TileSize, int]:
        """With the most resident bytes that leave room for it. So many of those cannot leave."""
        resources = self._resources
        self._limiter.trim()
        other = resources.device.usage().used - resources.ledger.resident
        room = self._limiter.usable() - other - request.whole_bytes
        left = _FITTING_SHARE * (room - staying)
        tile_rows = 1 << int(max(ALIGNMENT, self._most_rows(request, left))).bit_length() - 1
        tile_bytes = min(tile_rows, request.rows) * request.row_bytes
        wanted = min(request.gathered_bytes, _GATHER_SHARE * self._free, left - tile_bytes)
        gathered = max(int(wanted), request.least_gathered_bytes)
        fixed = other + staying + request.whole_bytes
        self.highest_peak = max(self.highest_peak, fixed + tile_bytes + gathered)
        inexact = fixed + min(request.summed_bytes, request.gathered_bytes)
        self.highest_inexact_peak = max(self.highest_inexact_peak, inexact)
        return TileSize(tile_rows, gathered), room - tile_bytes - gathered

    def _most_rows(self, request: TileRequest, left: float) -> float:
        """Inexact sums depend on the tiles, so those depend only on the shapes and the limit."""
        if not self.is_exact:
            limit = min(self._limiter.limit, self._resources.device.total_bytes())
            nbytes = min(INEXACT_TILE_SHARE * limit, _LARGEST_INEXACT_TILE)
            return min(nbytes / request.row_bytes, request.rows / _LEAST_INEXACT_TILES)
        nbytes = min(_TILE_SHARE * self._free, _LARGEST_TILE, left - request.least_gathered_bytes)
        # Smaller tiles would save next to nothing, and cost the host a great deal of time.
        return max(nbytes, self.batch.nbytes) / request.row_bytes
