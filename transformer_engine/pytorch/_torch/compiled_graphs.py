"""Hears of each run of a compiled forward graph, whichever backend has made it.

AOTAutograd wraps each graph that trains in an autograd Function. Its forward hands a flat list of
inputs to the graph, which returns the outputs and all that backward needs. Nothing is heard on a
torch that does otherwise, and what compiled code saves is then only offloaded.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch

from . import patches
from .compiler import AOT_WRAPPERS, never_compiled

_GRAPH = "compiled_fw"  # the attribute of such a Function's class


class GraphListener(Protocol):
    def run_graph(self, graph: "CompiledGraph", inputs: list[Any]) -> Sequence[Any]:
        """Returns the results of ``graph.run(inputs)``."""


class CompiledGraph:
    """Stands in for one forward graph, which has no Python of the user's left in it."""

    _boxed_call = True  # it takes its inputs in a list, which it may empty

    def __init__(self, function: Any) -> None:
        self.run, self.run_backward = vars(function)[_GRAPH], function.backward
        # A listener may set this. It takes the function that runs backward, and its arguments.
        self.around_backward: Callable[..., Any] | None = None
        self.written: list[int] = []  # the places of the inputs whose values it changes
        self.is_repeatable: bool | None = False  # None until a run has shown its operators
        try:
            inputs, has_effects = function.metadata.input_info, bool(function.metadata.tokens)
            self.written = [place for place, each in enumerate(inputs) if each.mutates_data]
            reshapes = any(
                each.mutates_metadata or each.mutates_storage_metadata for each in inputs
            )
        except AttributeError:
            return
        if not (has_effects or reshapes):
            self.is_repeatable = None

    @never_compiled
    def __call__(self, inputs: Sequence[Any]) -> Any:
        listener: Any = next(iter(_stand_ins.users), None)
        return self.run(inputs) if listener is None else listener.run_graph(self, list(inputs))

    @never_compiled
    def backward(self, *call: Any) -> Any:
        around = self.around_backward
        return self.run_backward(*call) if around is None else around(self.run_backward, *call)


def watch(listener: GraphListener) -> None:
    """Has any one of the listeners run each graph. See ``patches.release``."""
    _stand_ins.add_user(listener)


@patches.Patch
def _stand_ins() -> Iterator[None]:
    """Covers the graphs that there are, and each new one, which runs as soon as it is made."""
    metaclass: Any = type(torch.autograd.Function)
    original = metaclass.__init__

    def init(function: type, *args: Any, **kwargs: Any) -> None:
        original(function, *args, **kwargs)
        _stand_in_for(function)

    for function in torch.autograd.Function.__subclasses__():
        _stand_in_for(function)
    yield from patches.replaced(metaclass, "__init__", init)
    for function in torch.autograd.Function.__subclasses__():
        if isinstance(graph := vars(function).get(_GRAPH), CompiledGraph):
            _replace(function, graph.run, graph.run_backward)


def _stand_in_for(function: type) -> None:
    graph = vars(function).get(_GRAPH) if function.__module__ == AOT_WRAPPERS else None
    if graph is not None and not isinstance(graph, CompiledGraph):
        stand_in = CompiledGraph(function)
        _replace(function, stand_in, stand_in.backward)


def _replace(function: Any, graph: Callable[..., Any], backward: Callable[..., Any]) -> None:
    setattr(function, _GRAPH, graph)
    function.backward = staticmethod(backward)
