"""Defines how a placeholder refuses to be used: as a function, as an object, and as a module."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn


def refusing_function(name: str, instead: str) -> Callable[..., NoReturn]:
    """Returns a function that raises whenever it is called.

    ``instead`` is the sentence that tells the user what to do about it.
    """

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        """Raises ``NotImplementedError``, because this function is not supported."""
        raise NotImplementedError(f"{name} is not supported. {instead}")

    refuse.__name__ = refuse.__qualname__ = name
    return refuse


class _UnsupportedAttribute(NotImplementedError, AttributeError):
    """Explains itself as any refusal does, and lets ``hasattr`` answer False."""


def _refusal(placeholder: "Placeholder | PlaceholderModule") -> str:
    return f"{type(placeholder).__name__} is not supported. {placeholder._instead}"


class Placeholder:
    """Takes any arguments, and raises when it is called or an attribute is read."""

    _instead: str  # the sentence that says what to do

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(_refusal(self))

    def __getattr__(self, name: str) -> Any:
        raise _UnsupportedAttribute(_refusal(self))


class PlaceholderModule(nn.Module):
    """Takes any arguments, and raises when it is run or a missing attribute is read.

    It has no parameters, so it also refuses to be saved or loaded.
    """

    _instead: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(_refusal(self))

    def get_extra_state(self) -> NoReturn:
        raise NotImplementedError(_refusal(self))

    def set_extra_state(self, state: Any) -> NoReturn:
        raise NotImplementedError(_refusal(self))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise _UnsupportedAttribute(_refusal(self)) from None
