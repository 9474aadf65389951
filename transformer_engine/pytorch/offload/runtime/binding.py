"""Chooses the device that an engine serves, and builds all that the engine has for that device."""

import functools

import torch
from torch import Tensor

from ..._torch import checks, patches
from ..params.known import KnownWeights
from ..params.offloader import LayeredModel, ParamOffloader
from ..params.saved_weights import WeightIndex
from ..plan.records import Action
from ..platform.device import device_for
from ..platform.notices import Notices, Topic
from ..platform.settings import Settings
from ..platform.views import has_plain_storage, inner_tensors
from ..policy.base import PolicyMaker, Surroundings
from ..policy.budget import Budget
from ..report.report import OffloadReport, make_report
from ..report.summary import summarise
from ..report.whereabouts import Whereabouts, count
from ..tensors.log import PassLog
from ..tensors.resources import DeviceResources
from .caches import Caches
from .failures import Failures
from .manager import DeviceManager
from .narrator import Narrator
from .passes import audit


class DeviceBinding:
    """Owns an engine's place at one device's manager, with its policy, ledger and weights there.

    An engine begins on the CPU, and takes a new binding for the first GPU that it sees a tensor on.
    """

    def __init__(
        self,
        where: torch.device,
        settings: Settings,
        make_policy: PolicyMaker,
        model: LayeredModel | None,
        notices: Notices,
    ) -> None:
        manager = self.manager = DeviceManager.of(where)
        resources = DeviceResources(manager.device, manager.stores, settings, notices)
        offloader = model and ParamOffloader(model, manager.queue, resources)
        policy = make_policy(Surroundings(resources, manager.memory, manager.optimizers, offloader))
        if policy.recompute:
            checks.RECOMPUTATION.require()
        if policy.has_memory_budget:
            checks.OFFLOADED_OPTIMIZERS.require()
        if settings.offload_weights or policy.has_memory_budget:
            checks.OFFLOADED_WEIGHTS.require()
        self.settings, self.resources = settings, resources
        self.offloader, self.policy = offloader, policy
        self.fitting = policy.fitting if isinstance(policy, Budget) else None
        index = WeightIndex(resources, manager.queue) if settings.offload_weights else None
        self.weights = KnownWeights(index, offloader)
        resources.checks.follow(self.weights.parameters)
        self.failures = Failures(resources, policy, offloader, self.fitting)
        self.caches = Caches(resources)
        self.narrator = Narrator(model, self.fitting, manager.queue)
        self.latest: PassLog | None = None  # of the last pass that saved something
        manager.join(self)

    def gives_way_to(self, tensor: Tensor) -> bool:
        """Returns whether the tensor's GPU is to be served instead. A second GPU gets a warning."""
        where, served = tensor.device, self.resources.device
        if where == served.where or where.type == "cpu":
            return False
        is_real = has_plain_storage(tensor) or inner_tensors(tensor) is not None
        if not is_real or device_for(where) is None:
            return False
        if served.is_accelerator:
            self.resources.notices.warn(
                Topic.OTHER_DEVICE,
                f"Tensors on {where} are not offloaded, since this context serves {served.where}. "
                "Use one context for each GPU.",
            )
        return not served.is_accelerator

    def release_weights(self) -> None:
        """Makes the weights, gradients and optimizer state ordinary tensors again."""
        if self.weights.index is not None:
            self.weights.index.release_all()
        if self.offloader is not None:
            self.manager.planner.release(self.offloader)
            self.offloader.forget_origins()

    def close(self) -> None:
        """Leaves the device's manager."""
        self.manager.leave(self)
        self.caches.close()
        patches.release(self.resources.checks)

    def offloaded_bytes(self) -> int:
        storages = [] if self.latest is None else self.latest.storages()
        own = [h for h in self.manager.queue.handles() if h.resources is self.resources]
        saved = sum(each.nbytes for each in storages if each.action is Action.OFFLOAD)
        return saved + sum(handle.nbytes for handle in own if not handle.stays)

    def whereabouts(self) -> Whereabouts:
        """Returns what is on the device, in RAM and on the disk, once a pass has run."""
        if self.latest is None:
            return Whereabouts()
        for log in self.latest.with_derived():
            audit(log, is_final=False)
        return count(self.latest, self.fitting, self.manager.queue)

    def report(self, layer_names: tuple[str, ...], where: Whereabouts) -> OffloadReport:
        """Takes ``whereabouts``, which may be from before the weights were released."""
        is_exact = self.fitting is None or self.fitting.trials.are_exact
        if (log := self.latest) is None:
            return OffloadReport(_layers=layer_names, _is_exact=is_exact, _disk=(0, 0))
        share, shared = self.manager.share_of(self), self.manager.notices
        summary = functools.partial(summarise, where, log, self.resources, self.policy)
        return make_report(
            log, self.resources, self.offloader, layer_names, share, shared, is_exact, summary
        )
