"""Defines module hooks that do nothing, and hold no engine, in a copy of the model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..._torch.compiler import compiled_only_inline


class Hook:
    def __init__(self, action: Callable[..., Any] | None = None, *context: Any) -> None:
        self._action, self._context = action, context
        self.is_live = action is not None

    @compiled_only_inline
    def __call__(self, module: nn.Module, *call: Any) -> Any:
        return None if self._action is None else self._action(module, *self._context, *call)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


class PartHook(Hook):
    """Does nothing in compiled code, where it would break the graph."""

    @compiled_only_inline
    def __call__(self, module: nn.Module, *call: Any) -> Any:
        return None if torch.compiler.is_compiling() else super().__call__(module, *call)
