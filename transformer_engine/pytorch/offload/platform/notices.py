"""Tells the user things: by errors, notes, the log, and warnings that are given only once."""

import logging
from enum import Enum, auto

import torch

from ..._torch import user_frames
from . import terminal

log = logging.getLogger("transformer_engine.offload")


class JobTooLargeError(torch.OutOfMemoryError):
    """The device, the host's RAM and the disk together cannot hold a job, as its message shows."""


class Topic(Enum):
    NOTHING_FREED = auto()
    BUDGET_TOO_LOW = auto()
    STEP_OVER_BUDGET = auto()
    INEXACT = auto()
    FRAGMENTATION = auto()
    OTHER_HOLDER = auto()
    OTHER_DEVICE = auto()
    HOOKS_FORBIDDEN = auto()
    PINNING_FAILED = auto()
    ONE_WORK_QUEUE = auto()
    DISK_FAILED = auto()
    DISK_IS_MEMORY = auto()
    DISK_WEAR = auto()


class Notices:
    """Remembers the warnings that one engine has given, which the report lists."""

    def __init__(self) -> None:
        self._given: dict[tuple[Topic, str], str] = {}

    @property
    def messages(self) -> tuple[str, ...]:
        return tuple(self._given.values())

    def was_given(self, topic: Topic) -> bool:
        return any(given is topic for given, _ in self._given)

    def warn(self, topic: Topic, message: str, subject: str = "") -> None:
        """Warns at the user's own line, unless it has before on this topic and subject."""
        if (topic, subject) not in self._given:
            self._given[topic, subject] = message
            with terminal.bars_cleared():
                user_frames.warn(message)


def add_note(error: BaseException, note: str) -> None:
    """Adds a note, which is printed after the error's own message."""
    if hasattr(error, "add_note"):
        error.add_note(note)
    else:  # Python 3.10
        error.args = (f"{error}\n{note}",)
