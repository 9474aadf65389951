"""Training loops that are not one forward followed by one backward."""

import gc
import os
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import transformer_engine.pytorch as te
from tests.cpu_memory import heap_bytes
from tests.support import (
    DEVICE,
    KIB,
    WIDTH,
    Block,
    Lambda,
    Offloaded,
    check_program,
    live_bytes,
    loss_of,
    randn,
    run_python,
    simcuda,
    stack,
    write_script,
)

pytestmark = pytest.mark.filterwarnings("ignore:Offloading is on", "ignore:activation_budget")
EVERY_WAY = pytest.mark.parametrize(
    "options",
    [
        {"num_layers": 3},
        {"num_layers": 2, "model_layers": None, "offload_weights": True},
        {"activation_budget": "40%", "offload_weights": True},
        {"max_slowdown": 9.0, "model_layers": None, "host_budget": "1MiB"},
    ],
    ids=["count", "count, weights", "budget, weights", "slowdown, disk"],
)
ROWS, WIDE = 256, 192  # both activations and weights are large enough to move


def inputs(rows=ROWS, grad=False):
    return randn(rows, WIDE, grad=grad)


def mixed_model():
    kinds = iter([lambda: Block(WIDE, WIDE), lambda: te.LayerNormMLP(WIDE, WIDE)] * 2)
    return stack(lambda: next(kinds)())


def step(runner, **options):
    loss_of(runner(inputs(**options))).backward()


def evaluation_between_steps(runner):
    for mode in (torch.no_grad, torch.inference_mode):
        pending = loss_of(runner(inputs()))
        with mode():
            yield runner(inputs()).clone()
        pending.backward()
        with mode():
            yield runner(inputs()).clone()


def two_forwards_one_backward(runner):
    yield (loss_of(runner(inputs())) + loss_of(runner(inputs()))).backward()


def backwards_in_either_order(runner):
    for order in (1, -1):
        for loss in [loss_of(runner(inputs())) for _ in range(3)][::order]:
            yield loss.backward()


def a_retained_graph(runner):
    loss = loss_of(runner(inputs()))
    for retain in (True, True, False):
        yield loss.backward(retain_graph=retain)


def one_middle_layer(runner):
    loss = loss_of(runner(inputs()))
    yield torch.autograd.grad(loss, list(runner.layers[2].parameters()), retain_graph=True)
    loss.backward()


def from_the_middle(runner):
    middle = runner(inputs(), runner.layers[:2])
    top = runner(middle, runner.layers[2:])
    yield loss_of(middle).backward(retain_graph=True)
    loss_of(top).backward()


def skipped_and_repeated_layers(runner):
    for order in ([3], [0, 1, 1, 2, 3], [0, 2, 3]):
        yield loss_of(runner(inputs(), [runner.layers[index] for index in order])).backward()


def frozen_then_thawed_layers(runner):
    for trained in (False, False, True):
        runner.layers[:2].requires_grad_(trained)
        yield step(runner)


def changing_lengths(runner):
    for rows in (400, 16, 700):
        yield step(runner, rows=rows)


def dropped_graphs(runner):
    runner(inputs())
    runner(inputs(), runner.layers[:2])
    yield step(runner)


def backward_inside_the_context(runner):
    x = runner(inputs(), runner.layers[:3])
    with runner.context:
        yield loss_of(runner.layers[3](x)).backward()


def errors_in_both_passes(runner):
    def fail(_):
        raise KeyError("the caller's")

    with pytest.raises(KeyError):
        runner(inputs(), [*runner.layers[:2], fail])
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    middle = runner(inputs(), runner.layers[:2])
    middle.register_hook(fail)
    with pytest.raises(KeyError):
        loss_of(runner(middle, runner.layers[2:])).backward()
    yield step(runner)


def checkpoints_inside_the_context(runner):
    for reentrant in (True, False):
        wrapped = [
            lambda x, f=f, r=reentrant: checkpoint(f, x, use_reentrant=r) for f in runner.layers
        ]
        yield loss_of(runner(inputs(grad=True), wrapped)).backward()


def the_context_inside_checkpoints(runner):
    for reentrant in (True, False):
        x = inputs(grad=True)
        for layer in runner.layers:
            x = checkpoint(lambda x, f=layer: runner(x, [f]).sin(), x, use_reentrant=reentrant)
        yield loss_of(x).backward()
    step(runner)


@pytest.mark.long
@EVERY_WAY
@pytest.mark.parametrize(
    "program",
    [
        evaluation_between_steps,
        two_forwards_one_backward,
        backwards_in_either_order,
        a_retained_graph,
        one_middle_layer,
        from_the_middle,
        skipped_and_repeated_layers,
        frozen_then_thawed_layers,
        changing_lengths,
        dropped_graphs,
        backward_inside_the_context,
        errors_in_both_passes,
        checkpoints_inside_the_context,
        the_context_inside_checkpoints,
    ],
)
def test_gradients_are_the_same(program, options):
    """Three times over, so that a budget runs it unplanned, being timed, and settled."""
    check_program(
        lambda runner: [list(program(runner)) for _ in range(3)], mixed_model(), **options
    )


@EVERY_WAY
def test_double_backward(options):
    def program(runner):
        for _ in range(3):
            x = inputs(grad=True)
            (grad,) = torch.autograd.grad(loss_of(runner(x)), x, create_graph=True)
            grad.square().sum().backward()

    check_program(program, stack(lambda: Block(WIDE, WIDE)), **options)


def test_evaluation_moves_nothing():
    runner = Offloaded(stack(), num_layers=3)
    with torch.no_grad():
        runner(randn())
    assert runner.report()["tensors"] == []


def test_outside_a_checkpoint_only_its_inputs_move():
    layers = [
        lambda x, f=f: checkpoint(f, x, use_reentrant=False)
        for f in stack(lambda: te.LayerNormMLP(WIDTH, 256))
    ]
    runner = Offloaded(layers, num_layers=3)
    runner(randn(grad=True) + 1).sum().backward()
    assert runner.report()["offloaded_bytes"] == 3 * 256 * KIB


def test_a_saved_tensor_can_be_read_outside_backward():
    x = randn(grad=True)
    y = Offloaded([lambda x: (x + 1).sin()], num_layers=1)(x)
    assert torch.equal(y.grad_fn._saved_self, x + 1)


@pytest.mark.long
@pytest.mark.parametrize("breaks", [False, True])
def test_a_compiled_layer_is_offloaded_without_recompiling(breaks):
    def layer(x):
        hidden = (x.t() + 1).sin()
        if breaks:
            torch._dynamo.graph_break()
        return hidden.exp().t()

    def program(runner):
        for index in range(3):
            with torch._dynamo.config.patch(error_on_recompile=index > 0):
                x = randn(grad=True)
                runner(x + 1).sum().backward()
        return x.grad

    torch._dynamo.reset()
    compiled = torch.compile(layer, backend="aot_eager" if simcuda else "inductor")
    report = check_program(program, stack(lambda: Lambda(compiled)), num_layers=3)
    assert report["freed_bytes"] >= 3 * 256 * KIB


def test_code_around_our_modules_and_the_context_compiles():
    graphs = []

    def program(runner):
        def forward(x):
            return runner(x.sin() * 2).cos() + 1

        torch._dynamo.reset()
        compiled = torch.compile(forward, backend=lambda graph, _: graphs.append(graph) or graph)
        return [loss_of(compiled(randn())).backward() for _ in range(3)]

    report = check_program(
        program, stack(lambda: te.LayerNormMLP(WIDTH, 128)), activation_budget="40%"
    )
    assert graphs and report["freed_bytes"] > 0


def descriptors_and_threads():
    return len(os.listdir("/proc/self/fd")), threading.active_count()


@pytest.mark.long
@EVERY_WAY
@pytest.mark.parametrize("loop", ["forward only", "unused branch", "retained, then dropped"])
def test_nothing_leaks_even_with_the_collector_off(loop, options):
    model = stack(lambda: torch.nn.Sequential(torch.nn.Linear(WIDE, WIDE), torch.nn.Softmax(-1)))
    runner = Offloaded(model, **options)

    def iterate(count):
        for _ in range(count):
            y = runner(
                inputs(),
                [lambda x, f=f: (f(x), f(x * 2))[0] for f in model] if "branch" in loop else None,
            )
            if loop != "forward only":
                loss_of(y).backward(retain_graph="retained" in loop)
        del y
        report = runner.report()  # this waits for the transfers
        held = heap_bytes() if DEVICE == "cpu" else live_bytes()  # the heap shows records too
        return held, report["disk_bytes"] + report["host_bytes"], *descriptors_and_threads()

    gc.disable()
    try:
        early, late = iterate(8), iterate(50)
    finally:
        gc.enable()
    # A write that is still running holds its range a moment longer, so the file may gain a little.
    assert late[0] < early[0] + 400 * KIB and late[1] <= 2 * early[1]
    assert late[2] <= early[2] and late[3] <= early[3] + 1


def test_contexts_leave_nothing_behind_and_the_interpreter_exits(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, threading, time
        model, descriptors = stack(count=2), None
        gc.disable()
        for _ in range(100):
            Offloaded(model, num_layers=2, host_budget=0)(randn()).sum().backward()
            descriptors = descriptors or len(os.listdir("/proc/self/fd"))
        for thread in threading.enumerate():
            if thread.name.startswith("te-offload"):
                thread.join(20)
                assert not thread.is_alive()
        assert len(os.listdir("/proc/self/fd")) <= descriptors
        left_open = Offloaded(model, num_layers=1, host_budget=0)(randn())
        """,
    )
    run_python(script)


@pytest.mark.cpu
def test_the_process_really_shrinks(tmp_path):
    script = write_script(
        tmp_path,
        """
        from transformer_engine.common import system
        options = {"num_layers": 15} if sys.argv[1] == "on" else {}
        runner = Offloaded(stack(count=16), **options)
        before = system.resident_bytes()
        for _ in range(4):
            runner(randn(8192, WIDTH)).sum().backward()
        print(system.peak_resident_bytes() - before, runner.report()["offloaded_bytes"])
        """,
    )
    (off, _), (on, offloaded) = (map(int, run_python(script, way).split()) for way in ("off", "on"))
    assert off - on > 0.6 * offloaded > 0
