"""The names of a layer's tensors and replays. Plans and reports go by them."""

from typing import NamedTuple

import torch

from ..platform.by_storage import ByStorage
from ..tensors.roles import Role


class Label(NamedTuple):
    """What a module has said of a storage, before or after it was saved."""

    name: str
    role: Role
    is_declared: bool  # by a module that has finished writing it


class Names:
    """Gives out every name in one run of a layer, and owns the labels. The recorder calls it.

    A name is the path of a module, and then either what the module declared or the number of the
    save: ``mlp.fc1_out``, ``attn.saved_3``. A repeat gets ``#2``. No name depends on the plan, so
    the same tensor has the same name in every step.
    """

    def __init__(self) -> None:
        self.scope = ""  # the path of the child that is running, with a dot
        self.labels: ByStorage[Label] = ByStorage()
        self._count = 0  # of the saves in this scope
        self._saves: dict[str, int] = {}  # the same, for the other scopes
        self._tensors: dict[str, int] = {}
        self._replays: dict[str, int] = {}

    def enter(self, scope: str) -> None:
        self._saves[self.scope] = self._count
        self.scope = scope
        self._count = self._saves.get(scope, 0)

    def next_save(self) -> str:
        """Serves if nobody labels the storage."""
        self._count += 1
        return f"{self.scope}saved_{self._count}"

    def unique(self, name: str) -> str:
        count = self._tensors[name] = self._tensors.get(name, 0) + 1
        return _numbered(name, count)

    def peek_replay(self, name: str) -> str:
        return _numbered(name, self._replays.get(name, 0) + 1)

    def next_replay(self, name: str) -> str:
        count = self._replays[name] = self._replays.get(name, 0) + 1
        return _numbered(name, count)

    def label(self, storage: torch.UntypedStorage, label: Label) -> bool:
        """Returns whether it took. The first stands, unless a declaration follows a suggestion."""
        earlier = self.labels.find(storage)
        if earlier is not None and (earlier.is_declared or not label.is_declared):
            return False
        self.labels.put(storage, label)
        return True


def _numbered(name: str, count: int) -> str:
    return name if count == 1 else f"{name}#{count}"
