"""The one owner of all that a device's models and contexts share."""

import gc
import os
import weakref
from typing import Protocol

import torch

from ....common import system
from ....common.sizes import Share
from ..._torch import optimizer_calls, patches
from ..params.guard import TorchSupport
from ..params.optimizers import OptimizerState
from ..params.transfer_queue import TransferQueue
from ..platform.device import device_for
from ..platform.notices import Notices
from ..platform.settings import Settings
from ..platform.threads import exclusive
from ..platform.weak import WeakList
from ..policy.fitting import Fitting
from ..policy.memory import MemoryModel
from ..stores.disk_meter import DiskMeter
from ..stores.tiers import Stores
from .arrivals import Arrivals
from .step_planner import StepPlanner


class DeviceUser(Protocol):
    """An engine's binding, as its device's manager sees it."""

    settings: Settings
    fitting: Fitting | None

    def offloaded_bytes(self) -> int:
        """Returns how much of the stores it has lately needed."""


class DeviceManager:
    """Owns a device's limit, host budget, stores and transfers, and the list of its users.

    The lowest limit and the lowest host budget that any user has named hold for all of them. It
    lives for as long as a user does.
    """

    def __init__(self, where: torch.device) -> None:
        device = device_for(where)
        assert device is not None
        self.device, self.notices, self.memory = device, Notices(), MemoryModel(device)
        self._support = TorchSupport(where)
        self.queue = TransferQueue(device, self.memory.available, self._support.install)
        self.optimizers = OptimizerState(self.queue)
        self.planner = StepPlanner(self.memory, self.queue, self.optimizers)
        self.meter = DiskMeter(device)
        self.arrivals = Arrivals()
        self._users: WeakList[DeviceUser] = WeakList()
        self._stores: Stores | None = None

    @staticmethod
    def of(where: torch.device) -> "DeviceManager":
        """Returns the device's manager, for a user that is about to ``join`` it."""
        key = where, os.getpid()
        if key in _managers and _managers[key]._constrains_others():
            gc.collect()  # a model that has been dropped must not count
        manager = _managers.get(key)
        if manager is None or not manager._users.alive():
            manager = _managers[key] = DeviceManager(where)
        return manager

    def _constrains_others(self) -> bool:
        return self._stores is not None or bool(self.optimizers.models.alive())

    def stores(self) -> Stores:
        """Makes them at first need, so that a share of the free RAM is of what is free by then."""
        if self._stores is None:
            self._stores = Stores(self.device, self._host_budget(), self.notices, self.meter)
        return self._stores

    def share_of(self, user: DeviceUser) -> float:
        """Returns the part of the stores that is put down to one user in its report."""
        users = self._users.alive()
        total = sum(other.offloaded_bytes() for other in users) if len(users) > 1 else 0
        return user.offloaded_bytes() / total if total else 1 / max(1, len(users))

    def join(self, user: DeviceUser) -> None:
        self._users.add(user)
        self.device.open()
        if user.fitting is not None and user.fitting.may_offload_state:
            optimizer_calls.watch(self.optimizers)
            optimizer_calls.watch(self.planner.lender)
            self.optimizers.models.add(user.fitting)
            self.memory.limits[user] = user.fitting.limit
        self._apply_host_budget()

    @exclusive
    def leave(self, user: DeviceUser) -> None:
        """Gives back what only this user needed. After the last, torch is as it was found."""
        self._users.remove(user)
        self.memory.limits.pop(user, None)
        self.arrivals.forget(user)
        if user.fitting is not None:
            self.optimizers.models.remove(user.fitting)
        if self._users.alive() or self.queue.handles():
            gc.collect()
        is_last, copies = not self._users.alive(), self.queue.handles()
        if is_last and (not copies or self.queue.would_fit(copies)):  # such as averaged weights
            for handle in copies:
                handle.release()
            patches.release(self._support)
            patches.release(self.queue)
            self.device.close()
        if not self.optimizers.models.alive():
            patches.release(self.optimizers)
            patches.release(self.planner.lender)
            self.planner.start_afresh()
        self._apply_host_budget()
        if self._stores is not None:
            self._stores.shrink(closes_files=is_last)

    def _apply_host_budget(self) -> None:
        if self._stores is not None:
            self._stores.set_budget(self._host_budget())

    def _host_budget(self) -> int | Share:
        def nbytes(budget: int | Share) -> float:
            return system.pinnable_bytes(budget) if isinstance(budget, Share) else budget

        budgets = [user.settings.host_budget for user in self._users.alive()]
        named = [budget for budget in budgets if budget is not None]
        return min(named, key=nbytes, default=system.AUTO_HOST_BUDGET)


_managers: weakref.WeakValueDictionary[tuple[torch.device, int], DeviceManager]
_managers = weakref.WeakValueDictionary()
