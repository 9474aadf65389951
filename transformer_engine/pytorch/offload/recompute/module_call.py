"""One call of a plain module, recorded so that it can be made again."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import torch_internals
from ..platform.device import Device
from ..platform.views import tensors_in
from . import purity
from .candidates import Offer
from .snapshot import Snapshot, are_identical


class _EnoughSaved(Exception):
    """Stops a replay at its last saved tensor, which usually comes before its last GEMM."""


class _Rerun:
    """Calls the module again as it was called. It holds no input, so it may outlive the layer."""

    def __init__(
        self,
        module: nn.Module,
        leaves: list[Any],
        spec: Any,
        device: Device,
        prepare: Callable[[], None],
    ) -> None:
        self._module, self._spec, self._device, self._prepare = module, spec, device, prepare
        self._constants = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self._needs_grad = {
            index: leaf.requires_grad
            for index, leaf in enumerate(leaves)
            if isinstance(leaf, Tensor)
        }
        self._random_state = device.random_state()
        self.snapshot = Snapshot(module)

    def saved_tensors(self, count: int, *inputs: Tensor) -> list[Tensor]:
        saved: list[Tensor] = []

        def collect(tensor: Tensor) -> None:
            saved.append(tensor.detach())
            if len(saved) == count:
                raise _EnoughSaved

        with contextlib.suppress(_EnoughSaved):
            self._run(inputs, collect)
        return saved

    def outputs(self, *inputs: Tensor) -> list[Tensor]:
        return [output.detach() for output in tensors_in(self._run(inputs, lambda tensor: None))]

    def _run(self, inputs: Sequence[Tensor], pack: Callable[[Tensor], None]) -> Any:
        """With gradients on, as the first time: some operators pick their kernel by that."""
        self._prepare()
        leaves = list(self._constants)
        for (index, needs_grad), tensor in zip(self._needs_grad.items(), inputs):
            leaves[index] = tensor.detach().requires_grad_(needs_grad)
        args, kwargs = torch_internals.tree_unflatten(leaves, self._spec)
        random_state = self._device.random_state()
        try:
            self._device.set_random_state(self._random_state)
            torch_internals.push_hooks(pack, _refuse_to_unpack)
            with self.snapshot.restored(), torch.enable_grad():
                output = self._module.forward(*args, **kwargs)
            self._clean_up(pack, random_state)
        except BaseException:  # not `finally`, since the interrupt may have come in the line above
            self._clean_up(pack, random_state)
            raise
        return output

    def _clean_up(self, pack: Callable[[Tensor], None], random_state: list[Tensor]) -> None:
        torch_internals.remove_hooks(pack)
        self._device.set_random_state(random_state)


def _refuse_to_unpack(nothing: None) -> Tensor:
    raise purity.NotRepeatable("it reads what it has saved for backward")


class ModuleCall:
    """One call of a child of a plain layer, from its first hook to its last.

    The driver makes it, and passes its two ``offers`` on to the recorder: to replay what the module
    saved, and to replay its outputs.
    """

    def __init__(self, name: str, module: nn.Module, arguments: Any) -> None:
        self.module = module
        self.names = f"{name}.inside", f"{name}.output"
        self._arguments = arguments
        self._rerun: _Rerun | None = None

    def remember(self, device: Device, prepare: Callable[[], None]) -> bool:
        """Notes the state before the call. Returns whether it might be repeated."""
        self._leaves, self._spec = torch_internals.tree_flatten(self._arguments)
        if all(map(purity.is_plain_argument, self._leaves)):
            self._versions = self._input_versions()
            self._process_state = purity.process_state()
            self._rerun = _Rerun(self.module, self._leaves, self._spec, device, prepare)
        return self._rerun is not None

    def offers(self, output: Any, saved: list[Tensor] | None, own_hook_type: type) -> list[Offer]:
        """``saved`` is None if the recorder saw something that rules a replay out."""
        inside, of_output = self.names
        outputs = tensors_in(output)
        if self._rerun is None or saved is None or not outputs or not self._was_pure(own_hook_type):
            return [Offer(inside, None, (), ()), Offer(of_output, None, (), outputs)]
        inputs = tensors_in(self._leaves)
        save_again = functools.partial(self._rerun.saved_tensors, len(saved))
        return [
            Offer(inside, save_again, inputs, saved, names_results=False, is_trusted=False),
            Offer(of_output, self._rerun.outputs, inputs, outputs, is_trusted=False),
        ]

    def _input_versions(self) -> list[int]:
        return [torch_internals.version(tensor) for tensor in tensors_in(self._leaves)]

    def _was_pure(self, own_hook_type: type) -> bool:
        leaves, spec = torch_internals.tree_flatten(self._arguments)
        return (
            spec == self._spec
            and are_identical(leaves, self._leaves)
            and self._versions == self._input_versions()
            and self._process_state == purity.process_state()
            and self._rerun is not None
            and self._rerun.snapshot.is_unchanged()
            and purity.may_be_repeated(self.module, own_hook_type)
        )
