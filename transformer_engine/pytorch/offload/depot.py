"""What all the handles of one device share."""

import functools

from .checksums import ReplayWatch
from .device import Device
from .notices import Notices
from .settings import Settings
from .stores.tiers import Tiers
from .trace import Gauge, Trace


class Depot:
    def __init__(self, device: Device, settings: Settings, notices: Notices) -> None:
        self.device, self.settings, self.notices = device, settings, notices
        self.replay_watch = ReplayWatch(device)
        self.gauge = Gauge()
        self.trace = Trace(device, self.gauge)  # replaced by that of whichever pass is running

    @functools.cached_property
    def stores(self) -> Tiers:
        return Tiers(self.device, self.settings, self.notices)
