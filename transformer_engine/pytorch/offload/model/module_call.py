"""One call of a plain module, recorded so that it can be made again."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import torch_internals
from ..device import Device
from ..layer import Layer
from . import purity
from .snapshot import Snapshot, are_identical


class _EnoughSaved(Exception):
    """Stops a replay at its last saved tensor, which usually comes before its last GEMM."""


class _Rerun:
    """Holds no input, so it may live as long as the graph."""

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
        hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda nothing: nothing)
        random_state = self._device.random_state()
        try:
            self._device.set_random_state(self._random_state)
            with self.snapshot.restored(), torch.enable_grad(), hooks:
                return self._module.forward(*args, **kwargs)
        finally:
            self._device.set_random_state(random_state)


def tensors_in(structure: Any) -> list[Tensor]:
    return [leaf for leaf in torch_internals.tree_flatten(structure)[0] if isinstance(leaf, Tensor)]


class ModuleCall:
    """Offers two replays when the call ends: of what the module saved, and of its outputs."""

    def __init__(
        self,
        layer: Layer,
        name: str,
        module: nn.Module,
        arguments: Any,
        prepare: Callable[[], None],
    ) -> None:
        self.module, self._layer, self._arguments = module, layer, arguments
        self._names = f"{name}.inside", f"{name}.output"
        self._rerun: _Rerun | None = None
        layer.scope = f"{name}."
        if not any(map(layer.wants, self._names)):
            return
        self._leaves, self._spec = torch_internals.tree_flatten(arguments)
        if all(map(purity.is_plain_argument, self._leaves)):
            self._versions = self._input_versions()
            self._process_state = purity.process_state()
            device = layer.current.depot.device
            self._rerun = _Rerun(module, self._leaves, self._spec, device, prepare)
            layer.collected = []

    def finish(self, output: Any, own_hook_type: type) -> None:
        layer, outputs = self._layer, tensors_in(output)
        saved, layer.collected, layer.scope = layer.collected or [], None, ""
        if self._rerun is None or not outputs or not self._was_pure(own_hook_type):
            layer.skip_offer(self._names[0], [])
            layer.skip_offer(self._names[1], outputs)
            return
        inputs = tensors_in(self._leaves)
        save_again = functools.partial(self._rerun.saved_tensors, len(saved))
        layer.offer(
            self._names[0], save_again, inputs, saved, names_results=False, is_trusted=False
        )
        layer.offer(self._names[1], self._rerun.outputs, inputs, outputs, is_trusted=False)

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
