"""Names a layer's tensors and replays for the plan, and gives them titles for reports."""

import re
import weakref
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..._torch import autograd_state, module_calls, tensor_state
from ..tensors.log import Role

_CAPITALS = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")

# One layer's titles, which last from pass to pass. They go by a tensor's name and its *age*: how
# many nodes lie between its maker and its first save. That tells when the saves have shifted.
Titles = dict[tuple[str, int], str]


class Label(weakref.ref[torch.UntypedStorage]):
    """Holds the name and role that a module gave a storage, before or after it was saved."""

    __slots__ = ("is_declared", "name", "role")
    name: str
    role: Role
    is_declared: bool  # the module has finished writing it


class Site(NamedTuple):
    """Says where a layer runs: ``enable_offload`` knows its module, and a context its caller."""

    layer: nn.Module | None = None
    caller: nn.Module | None = None
    first_node: int = 0  # the number of the first autograd node that it makes


class ModulePaths:
    """Finds the running module on Python's stack, with no hooks, and keeps no module alive."""

    def __init__(self) -> None:
        self._paths: dict[int, tuple[weakref.ref[nn.Module], str]] = {}

    def running(self, site: Site) -> str:
        """Returns the path of the running module within its layer."""
        module = module_calls.innermost_module()
        if module is None or module is site.caller:
            return ""
        known = self._paths.get(id(module))
        if known is not None and known[0]() is module:
            return known[1]
        stack = list(takewhile(lambda m: m is not site.caller, module_calls.running_modules()))
        root = stack[-1] if site.layer is None else site.layer  # the outermost stands in for it
        found = {
            id(inner): (weakref.ref(inner), path or type(root).__name__)
            for path, inner in root.named_modules()
        }
        # A module that is not part of the layer goes by the path of the one that called it.
        paths = [found[id(caller)][1] for caller in stack if id(caller) in found]
        found[id(module)] = weakref.ref(module), paths[0] if paths else type(module).__name__
        alive = {key: entry for key, entry in self._paths.items() if entry[0]() is not None}
        self._paths = found | alive
        return self._paths[id(module)][1]


class Names:
    """Gives out every name in one run of a layer, and owns the labels. The recorder calls it.

    A tensor's name is what its module declared, such as ``mlp.fc1_out``, or else the path of the
    module that saved it and the number of the save. An operator's is its module's path and its
    own, such as ``mlp.act_fn: silu``. A repeat gets ``#2``. No name depends on the plan, so the
    same thing has the same name in every step.

    Reports show an undeclared tensor under a *title*: the name of the operator that made it.
    """

    def __init__(self, paths: ModulePaths | None, titles: Titles, site: Site) -> None:
        self._titles = titles
        self._ages: dict[str, int] = {}  # of the tensors that have been given titles
        self.site = site
        self._labels: dict[int, Label] = {}  # by the id of the storage
        self.scope = "backward"  # the path of the module whose node is saving, if there are paths
        self._paths = paths
        self._node_count = 0  # how many autograd nodes had been made at the latest save
        self._scopes: dict[int, str] = {}  # of the nodes that saved something
        self._saves: dict[str, int] = {}
        self._tensors: dict[str, int] = {}
        self._replays: dict[str, int] = {}

    def begin_node(self, node_count: int) -> None:
        if self._paths is not None:
            self.scope = self._paths.running(self.site)
            self._node_count = node_count
            self._scopes[node_count - 1] = self.scope

    def next_save(self) -> str:
        """Returns a name for the next saved tensor, which is used if its storage has no label."""
        count = self._saves[self.scope] = self._saves.get(self.scope, 0) + 1
        return f"{self.scope}.saved_{count}"

    def unique(self, name: str) -> str:
        count = self._tensors[name] = self._tensors.get(name, 0) + 1
        return name if count == 1 else f"{name}#{count}"

    def next_replay(self, name: str) -> str:
        count = self._replays[name] = self._replays.get(name, 0) + 1
        return name if count == 1 else f"{name}#{count}"

    def label(
        self, storage: torch.UntypedStorage, name: str, role: Role, is_declared: bool
    ) -> None:
        """Labels ``storage``. An earlier label stays, unless only the new one is declared."""
        earlier = self._labels.get(id(storage))
        if earlier is None or earlier() is not storage or (is_declared and not earlier.is_declared):
            label = Label(storage)
            label.name, label.role, label.is_declared = name, role, is_declared
            self._labels[id(storage)] = label

    def label_of(self, storage: torch.UntypedStorage) -> Label | None:
        label = self._labels.get(id(storage))
        return label if label is not None and label() is storage else None

    # Titles

    def title_here(self, operator: str) -> str:
        assert self._paths is not None
        return _titled(self._paths.running(self.site), operator)

    def title_of_input(self) -> str:
        return self.title_here("input")

    def title_of(self, name: str, tensor: Tensor, is_saved: bool) -> str:
        """Returns the title of a tensor that no module has declared."""
        if self._paths is None:
            return ""
        node = tensor.grad_fn if is_saved else None
        age = 0 if node is None else self._node_count - autograd_state.node_number(node)
        self._ages[name] = age
        title = self._titles.get((name, age))
        if title is None:
            title = self._titles[name, age] = self._guess_title(tensor)
        return title

    def learn_title(self, name: str, title: str) -> str:
        """Replaces the guessed title of ``name`` with the observer's ``title``, if there is one."""
        if title:
            self._titles[name, self._ages.get(name, 0)] = title
        return title

    def _guess_title(self, tensor: Tensor) -> str:
        """Guesses from autograd's graph, which knows only operators that have a gradient."""
        node = tensor_state.view_base(tensor).grad_fn
        if node is not None and node.name() == "UnsafeViewBackward0":
            node = node.next_functions[0][0]
        if node is None:
            return _titled(self.scope, "input" if tensor.requires_grad else "constant")
        if (number := autograd_state.node_number(node)) < self.site.first_node:
            return _titled(self.scope, "input")
        operator = _CAPITALS.sub("_", node.name().partition("Backward")[0]).lower()
        return _titled(self._scopes.get(number, self.scope), operator.lstrip("_"))


def _titled(scope: str, operator: str) -> str:
    return f"{scope}: {operator}" if scope else operator
