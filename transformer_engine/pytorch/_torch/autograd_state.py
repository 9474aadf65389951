"""What autograd is doing at this moment, and what its nodes hold."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from . import autograd_threads, checks, private

_OURS = __name__.partition(".")[0]


def backward_id() -> int | None:
    """Identifies the backward pass that is running on this thread, if any."""
    task = private.backward_number()
    return None if task == -1 else task


def backward_builds_graph() -> bool:
    """Tells whether the running backward has ``create_graph=True``, as far as a node can tell.

    A Function written in Python may have turned gradients on by itself, to recompute something.
    """
    return torch.is_grad_enabled() and (
        private.keeps_graph() or not isinstance(private.current_node(), BackwardCFunction)
    )


def may_run_foreign_code() -> bool:
    """Tells whether what is unpacked now goes to anything but a formula of torch's or of ours."""
    node = private.current_node()
    if isinstance(node, BackwardCFunction):
        return not node._forward_cls.__module__.startswith(_OURS)  # type: ignore[attr-defined]
    return node is None or type(node).__name__ == "CppFunction"


def after_backward(callback: Callable[[], None]) -> None:
    """Calls back when the running backward pass ends, unless it raises."""
    once = [callback]  # so that what it holds is freed before backward returns

    def call() -> None:
        once.pop()()

    autograd_threads.lend(call)
    private.autograd_engine.queue_callback(call)


def gradients(
    outputs: Sequence[Any], given: Sequence[Tensor], inputs: Sequence[Any], graph: bool = False
) -> Any:
    """Returns the gradient of each input, or None for one that is unused.

    It calls autograd's engine directly, since ``autograd.grad`` would import a hundred modules.
    """
    return private.run_backward(
        tuple(outputs), tuple(given), graph, graph, tuple(inputs), True, accumulate_grad=False
    )


def pull_back(output: Any, given: Tensor, input: Any) -> Tensor:
    """Returns the gradient at one edge, given that at another, and keeps the graph."""
    return private.run_backward(
        (output,), (given,), True, False, (input,), False, accumulate_grad=False
    )[0]


def inside_autograd_function() -> bool:
    """Tells whether a Function's forward is running, which turns both modes of autograd off."""
    return not (private.is_forward_grad_on() or torch.is_inference_mode_enabled())


def is_recording(ctx: Any) -> bool:
    """Tells whether the autograd Function that owns ``ctx`` is becoming part of a graph."""
    checks.MODULES.require()
    return bool(ctx.next_functions)


def take_saved_tensors(ctx: Any) -> tuple[Tensor | None, ...]:
    """Returns the saved tensors, and lets go of them unless the graph is being retained."""
    tensors = ctx.saved_tensors
    ctx.maybe_clear_saved_tensors()
    return tensors


def node_number(node: Any) -> int:
    """Returns what ``private.node_count`` was before the node was made. A leaf's is largest."""
    return node._sequence_nr()


def parameter_cast_into(tensor: Tensor) -> Tensor | None:
    """The trainable Parameter of which ``tensor`` is a copy in another dtype, as autocast makes."""
    node: Any = tensor.grad_fn
    if type(node) is not private.CastNode:
        return None
    source = getattr(node.next_functions[0][0], "variable", None)
    return source if isinstance(source, nn.Parameter) else None


def is_stepped_in_backward(parameter: Tensor) -> bool:
    """Tells whether a hook, such as an optimizer's, runs as soon as its gradient is complete."""
    tables = parameter._post_accumulate_grad_hooks, parameter._backward_hooks
    hooks = [hook for table in tables if table for hook in table.values()]
    has_foreign_hook = any(not type(each).__module__.startswith(_OURS) for each in hooks)
    return has_foreign_hook or hasattr(parameter, "_in_backward_optimizers")


# Checks


def through_a_probe(
    x: Tensor, in_forward: Callable[[Any], Any], in_backward: Callable[[Any], Any] = id
) -> Tensor:
    """Passes ``x`` through a Function whose forward and backward call these with their ``ctx``."""

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            in_forward(ctx)
            return x + 1

        @staticmethod
        def backward(ctx: Any, gradient: Any) -> Any:
            in_backward(ctx)
            return gradient

    return Probe.apply(x)


@checks.behaviour(
    "an autograd Function's forward can tell whether it joins a graph",
    checks.MODULES,
    checks.FP8_TRAINING,
    checks.OFFLOADING,
)
def _check_functions() -> bool:
    seen = []
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            x = checks.tiny(requires_grad=True)
            through_a_probe(
                x, lambda ctx: seen.append((is_recording(ctx), inside_autograd_function()))
            )
            seen.append((False, inside_autograd_function()))
    return seen == [(True, True), (False, False), (False, True), (False, False)]


@checks.behaviour("autograd numbers its nodes in the order of their making", checks.OFFLOADING)
def _check_node_numbers() -> bool:
    x, first = checks.tiny(requires_grad=True), private.node_count()
    numbers = [node_number(x.sin().grad_fn) for _ in range(2)]
    return [*numbers, private.node_count()] == [first, first + 1, first + 2]


@checks.behaviour("a Parameter's cast and its hooks can be found", checks.OFFLOADING)
def _check_parameters() -> bool:
    plain, hooked = nn.Parameter(checks.tiny()), nn.Parameter(checks.tiny())
    hooked.register_post_accumulate_grad_hook(lambda _: None)
    is_found = parameter_cast_into(plain.half()) is plain
    return is_found and is_stepped_in_backward(hooked) and not is_stepped_in_backward(plain)


@checks.behaviour(
    "each backward has a number of its own, and calls back at its end",
    checks.FP8_TRAINING,
    checks.OFFLOADED_BACKWARD,
)
def _check_backward_passes() -> bool:
    x, numbers, ended = checks.tiny(requires_grad=True), {backward_id()}, []

    def note(ctx: Any) -> None:
        numbers.add(backward_id())
        after_backward(lambda: ended.append(x.grad is not None))

    for _ in range(2):
        x.grad = None
        through_a_probe(x, id, note).sum().backward()
    return None in numbers and len(numbers) == 3 and ended == [True, True]


@checks.behaviour("a node can tell whether its backward builds a graph", checks.OFFLOADED_BACKWARD)
def _check_higher_derivatives() -> bool:
    x, seen = checks.tiny(requires_grad=True), []

    def note(ctx: Any) -> None:
        with torch.enable_grad():
            seen.append(backward_builds_graph())

    for builds in (False, True):
        torch.autograd.grad(through_a_probe(x, id, note).sum(), x, create_graph=builds)
    return seen == [False, True]


@checks.behaviour("autograd's engine returns gradients without accumulating them", checks.TILES)
def _check_gradients() -> bool:
    x, unused = checks.tiny(requires_grad=True), checks.tiny(requires_grad=True)
    found, missing = gradients([x * 2], [checks.tiny()], [x, unused])
    return found.tolist() == [[2, 2], [2, 2]] and missing is None and x.grad is None
