"""Warnings that are given once for each context, however many steps repeat their cause."""

import warnings


class Notices:
    def __init__(self) -> None:
        self._given: dict[str, str] = {}

    @property
    def messages(self) -> tuple[str, ...]:
        return tuple(self._given.values())

    def was_given(self, topic: str) -> bool:
        return topic in self._given

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._given:
            self._given[topic] = message
            warnings.warn(message, stacklevel=2)
