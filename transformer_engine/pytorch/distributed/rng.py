"""Keeps named random streams, so ranks can draw alike in one place and differently in another."""

import contextlib
import hashlib
from collections.abc import Iterator

import torch
from torch import Tensor

from .._torch.transforms import unobserved
from ..common_types import TrackerGetter


def _generator() -> torch.Generator:
    if not torch.cuda.is_available():
        return torch.default_generator
    index = torch.cuda.current_device()  # this initialises CUDA, which makes the generators
    return torch.cuda.default_generators[index]


def generator_of(device: torch.device) -> torch.Generator:
    """Returns the generator that operators on a tensor's device draw from."""
    is_cuda = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator


def set_rng_state(new_state: Tensor, device: int | str | torch.device = -1) -> None:
    """Sets the state of a GPU's generator (by default the current one), or else the CPU's."""
    if device == -1 or not torch.cuda.is_available():
        _generator().set_state(new_state)
    else:
        torch.cuda.set_rng_state(new_state, device)


class CudaRNGStatesTracker:
    """Keeps random states by name: the current GPU's, or the CPU's where there is no GPU."""

    def __init__(self) -> None:
        self.states_: dict[str, Tensor] = {}
        self.seeds_: set[int] = set()

    def reset(self) -> None:
        """Forgets every state."""
        self.states_, self.seeds_ = {}, set()

    def get_states(self) -> dict[str, Tensor]:
        """Returns a snapshot for :meth:`set_states`."""
        return dict(self.states_)

    def set_states(self, states: dict[str, Tensor]) -> None:
        """Goes back to a snapshot."""
        self.states_ = dict(states)

    def add(self, name: str, seed: int) -> None:
        """Starts a new stream."""
        if name in self.states_ or seed in self.seeds_:
            raise ValueError(f"The name {name!r} or the seed {seed} is in use: choose another.")
        self.seeds_.add(seed)
        generator = _generator()
        outer = generator.get_state()
        self.states_[name] = generator.manual_seed(seed).get_state()
        generator.set_state(outer)

    @contextlib.contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        """Draws from the named stream inside the context."""
        if name not in self.states_:
            raise KeyError(f"There is no random stream {name!r}: call add({name!r}, seed) first.")
        generator = _generator()
        outer = generator.get_state()
        generator.set_state(self.states_[name])
        try:
            yield
        finally:
            self.states_[name] = generator.get_state()
            generator.set_state(outer)


def forked(
    get_tracker: TrackerGetter | None, name: str | None = None
) -> contextlib.AbstractContextManager[None]:
    """Draws from the tracker's stream, if there is a tracker."""
    if get_tracker is None:
        return contextlib.nullcontext()
    return get_tracker().fork() if name is None else get_tracker().fork(name)


@contextlib.contextmanager
def branched(device: torch.device, branch: int) -> Iterator[None]:
    """Draws from a stream that follows from the generator's state and from ``branch`` alone.

    So ranks with one seed draw differently, and whatever rewinds the generator repeats the stream.
    The generator itself moves on by one draw, which keeps such ranks in step.
    """
    generator = generator_of(device)
    torch.rand((), device=device)
    outer = generator.get_state()
    try:
        generator.manual_seed(_seed_for(outer, branch))
        yield
    finally:
        generator.set_state(outer)


@unobserved
def _seed_for(state: Tensor, branch: int) -> int:
    digest = hashlib.blake2b(bytes(state.tolist()) + str(branch).encode(), digest_size=7)
    return int.from_bytes(digest.digest(), "little")
