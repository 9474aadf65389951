"""Counts what is on the GPU, in RAM and on the disk, from the tensors and not from the plan."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ....common.sizes import format_bytes
from ..params.persistent import PersistentHandle
from ..params.transfer_queue import TransferQueue
from ..plan.records import Action
from ..policy.fitting import Fitting
from ..tensors.ledger import Kind
from ..tensors.log import PassLog

_SLIGHT = 0.01  # of what a place holds, which a sentence leaves out


class Places(NamedTuple):
    """The bytes of one kind of tensor, by where they are between their uses."""

    device: int = 0
    ram: int = 0
    disk: int = 0

    @property
    def offloaded(self) -> int:
        return self.ram + self.disk


class Whereabouts(NamedTuple):
    """All of a job's tensors. The activations are those of one microbatch."""

    weights: Places = Places()
    gradients: Places = Places()
    optimizer_state: Places = Places()
    activations: Places = Places()
    recomputed: int = 0  # the activations that are nowhere
    has_gpu: bool = True

    @property
    def kinds(self) -> dict[str, Places]:
        names = (name.replace("_", " ") for name in self._fields)
        return {name: places for name, places in zip(names, self[:4]) if any(places)}

    @property
    def total(self) -> Places:
        return Places(*map(sum, zip(*self[:4])))

    @property
    def state(self) -> Places:
        """Returns all but the activations, which change with the batch."""
        return Places(*map(sum, zip(*self[:3])))

    def held_by(self, place: str) -> str:
        """Returns what a field of ``Places`` holds, as in "3.0 GiB of weights and ..."."""
        sizes = {kind: getattr(places, place) for kind, places in self.kinds.items()}
        least = _SLIGHT * sum(sizes.values())
        return listed([f"{format_bytes(n)} of {kind}" for kind, n in sizes.items() if n > least])

    def sentence(self) -> str:
        subjects = {"device": "the GPU", "ram": "RAM"} if self.has_gpu else {"device": "RAM"}
        held = {name: self.held_by(key) for key, name in (subjects | {"disk": "the disk"}).items()}
        return "; ".join(f"{name} holds {what}" for name, what in held.items() if what) + "."

    def table(self) -> list[str]:
        columns = {"GPU": 0, "RAM": 1, "disk": 2} if self.has_gpu else {"RAM": 0, "disk": 2}
        rows = [["", *columns]]
        for kind, places in self.kinds.items():
            sizes = (places[index] for index in columns.values())
            rows.append([kind, *(format_bytes(nbytes) if nbytes else "-" for nbytes in sizes)])
        lines = [f"{kind:<15}" + "".join(f"{each:>12}" for each in rest) for kind, *rest in rows]
        if self.recomputed:
            lines[-1] += f"   and {format_bytes(self.recomputed)} recomputed"
        return lines if self.kinds else []


def listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def count(log: PassLog, fitting: Fitting | None, queue: TransferQueue) -> Whereabouts:
    """Takes an audited log. Under ``memory_budget`` it counts all the device's models."""
    activations, recomputed = _activations(log)
    found = Whereabouts(
        activations=activations, recomputed=recomputed, has_gpu=queue.device.is_accelerator
    )
    if fitting is None:
        return found
    handles, models = queue.handles(), list[Any]([fitting])
    if fitting.may_offload_state:
        models = fitting.inventory.optimizers.models.alive()
    else:
        handles = [each for each in handles if each.resources is fitting.offloader.resources]
    censuses = [each.inventory.census() for each in models]
    weights = sum(each.resident.weights for each in censuses)
    state = sum(each.resident.optimizer for each in censuses)
    gradients = sum(c.whole.gradients for c, m in zip(censuses, models) if m.has_had_backward)
    away = sum(each.offloader.gradients.nbytes for each in models)  # they may be gone by now
    spilled = min(away, sum(each.spilled[Kind.STREAMED_GRADIENT] for each in models))
    spilled = away if queue.device.shares_host_memory else spilled
    optimizer = _places(state, (h for h in handles if h.kind is Kind.STREAMED_STATE))
    if not any(optimizer) and log.step is not None:  # it has gone with its trainer
        streamed, on_disk = log.step.streamed_optimizer_bytes, fitting.spilled[Kind.STREAMED_STATE]
        optimizer = Places(log.step.optimizer_bytes, max(0, streamed - on_disk), on_disk)
    return found._replace(
        weights=_places(weights, (h for h in handles if h.kind is Kind.STREAMED_WEIGHT)),
        gradients=Places(max(0, gradients - away), away - spilled, spilled),
        optimizer_state=optimizer,
    )


def _places(resident: int, handles: Iterable[PersistentHandle]) -> Places:
    """One that is on the device only for its turn counts where it goes afterwards."""
    ram = disk = 0
    for handle in handles:
        if not handle.stays and (handle.is_in_ram or handle.is_on_disk):
            ram += handle.nbytes * handle.is_in_ram
            disk += handle.nbytes * handle.is_on_disk
            resident -= handle.nbytes * (handle.storage is not None)
    return Places(max(0, resident), ram, disk)


def _activations(log: PassLog) -> tuple[Places, int]:
    logs = log.with_derived()
    storages = [each for part in logs for each in part.storages() if not each.is_duplicate]
    small = sum(layer.small_bytes for part in logs for layer in part.layers)
    kept = small + sum(each.nbytes for each in storages if each.action is Action.KEEP)
    away = [each for each in storages if each.action is Action.OFFLOAD]
    disk = sum(each.nbytes for each in away if each.is_spilled)
    places = Places(kept, sum(each.nbytes for each in away) - disk, disk)
    saved = small + sum(each.nbytes for each in storages if each.is_saved)
    return places, max(0, saved - sum(places))
