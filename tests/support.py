"""What the tests share: the device, small models, and training with offloading off and on."""

import copy
import functools
import gc
import inspect
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import transformer_engine.pytorch as te
from tests import cpu_memory

simcuda = sys.modules.get("simcuda")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROOT = Path(__file__).parent.parent
KIB, MIB = 2**10, 2**20
WIDTH, ROWS = 64, 1024  # a float32 activation of 256 KiB: twice the smallest that moves


def live_bytes():
    """What torch's allocator has handed out. The engine's own counters would be no evidence."""
    return torch.cuda.memory_allocated() if DEVICE == "cuda" else cpu_memory.tensor_bytes()


def randn(*shape, grad=False, dtype=torch.float32):
    return torch.randn(shape or (ROWS, WIDTH), dtype=dtype, device=DEVICE).requires_grad_(grad)


class Block(nn.Module):
    """A plain layer."""

    def __init__(self, width=WIDTH, inner=2 * WIDTH, dropout=0.0):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, inner), nn.GELU(), nn.Dropout(dropout), nn.Linear(inner, width)
        )

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def stack(make=Block, count=4):
    return nn.Sequential(*(make() for _ in range(count))).to(DEVICE)


def gpt_layer(hidden=WIDTH, **options):
    defaults = {"attention_dropout": 0.0, "hidden_dropout": 0.0, "device": DEVICE}
    return te.TransformerLayer(hidden, 2 * hidden, 4, **defaults | options)


class Offloaded:
    """Calls layers in turn inside an offloading context, which is off if there are no options."""

    def __init__(self, layers, **options):
        self.layers = layers
        enabled = bool(options)
        options.setdefault("model_layers", len(layers))
        self.context, self.sync = te.get_cpu_offload_context(enabled, **options)

    def __call__(self, x, layers=None):
        for layer in self.layers if layers is None else layers:
            with self.context:
                x = layer(x)
            x = self.sync(x)
        return x

    @property
    def reporter(self):
        return self.context

    def report(self):
        return self.context.report().to_dict()


class Hooked:
    """The same, through ``enable_offload``."""

    def __init__(self, model, **options):
        self.layers = model
        self.handle = self.reporter = te.enable_offload(model, **options) if options else None

    def __call__(self, x):
        return self.layers(x)

    def report(self):
        return self.handle.report().to_dict()


@functools.cache
def _side_stream():
    return torch.cuda.Stream()


def on_side_stream(function, x):
    """Starts ``function(x)`` on a second stream. Returns its result, and a call that joins them."""
    if DEVICE == "cpu":
        return function(x), lambda: None
    main, side = torch.cuda.current_stream(), _side_stream()
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            y = function(x)
        x.record_stream(side)  # an operator like any other, so an interrupt may strike in it
    except BaseException:
        main.wait_stream(side)
        raise

    def join():
        main.wait_stream(side)
        y.record_stream(main)

    return y, join


def loss_of(y):
    return y.float().square().mean()


def gradients(model):
    found = {f"{name}.grad": p.grad for name, p in model.named_parameters()}
    found |= {f"{n}.main_grad": getattr(p, "main_grad", None) for n, p in model.named_parameters()}
    return {name: grad.clone() for name, grad in found.items() if grad is not None}


def assert_same(actual, expected):
    """Bit for bit, through any nesting, and never NaN."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def recomputed(report):
    return {row["name"] for row in report["tensors"] if row["action"] == "recompute"}


class Run(NamedTuple):
    results: list
    held_bytes: int  # between the last forward and its backward
    runner: object


def train(runner, x, steps=1, optimizer=None, around=None):
    torch.manual_seed(1)
    model, results = runner.layers, []
    for _ in range(steps):
        inp = x.detach().clone().requires_grad_(x.requires_grad)
        gc.collect()
        before = live_bytes()
        loss = loss_of(runner(inp) if around is None else around(runner, inp))
        held = live_bytes() - before
        loss.backward()
        results.append([loss.detach(), gradients(model), inp.grad])
        if optimizer is not None:
            optimizer.step()
            results.append([p.detach().float() * 1 for p in model.parameters()])
        model.zero_grad()
    return Run([*results, dict(model.named_buffers())], held, runner)


def check_offloading(
    model, x, *, via=Offloaded, steps=None, optimizer=None, prepare=None, around=None, **options
):
    """Trains copies of the model with offloading off and on: same bits, and less memory."""
    steps = steps or (1 if "num_layers" in options else 3)

    def run(**chosen):
        twin = copy.deepcopy(model)
        if prepare is not None:
            prepare(twin)
        optimize = None if optimizer is None else optimizer(twin.parameters())
        return train(via(twin, **chosen), x, steps, optimize, around)

    off, on = run(), run(**options)
    assert_same(on.results, off.results)
    assert on.held_bytes <= off.held_bytes - 96 * KIB, "no memory was freed"
    return on.runner.report()


def check_program(program, model=None, *, via=Offloaded, only_sends=False, **options):
    """As above, for a function of the runner that returns anything to compare.

    Its last pass must have freed memory, or with ``only_sends`` have begun to copy some.
    """
    model = stack() if model is None else model
    outcomes = []
    for chosen in ({}, options):
        runner = via(copy.deepcopy(model), **chosen)
        torch.manual_seed(1)
        outcomes.append([program(runner), gradients(runner.layers)])
    assert_same(outcomes[1], outcomes[0])
    report = runner.report()
    if only_sends:
        assert report["send_bytes_per_second"], "the last pass sent nothing"
    else:
        assert report["freed_bytes"] > 0, "the last pass freed nothing"
    return report


class Interrupter:
    """Raises KeyboardInterrupt at one point in the package's code, and catches it again.

    The points are where Python delivers a signal: on entering a function, and after calling one
    that is written in C.
    """

    def __init__(self, point, where="", events=("call", "c_return")):
        self.left, self.events = point, events
        self.path = str(ROOT / "transformer_engine/pytorch" / where)
        self.struck_in, self.arrived = None, False

    def __enter__(self):
        # Pytest would keep the traceback of one that strikes in a finalizer, and so the model.
        self.pytest_hook, sys.unraisablehook = sys.unraisablehook, sys.__unraisablehook__
        sys.setprofile(self.watch)
        return self

    def __exit__(self, kind, error, traceback):
        sys.setprofile(None)
        sys.unraisablehook = self.pytest_hook
        self.arrived = kind is KeyboardInterrupt and self.struck_in is not None
        return self.arrived

    def watch(self, frame, event, argument):
        code = frame.f_code
        # Closing a generator counts as a call, but no signal is delivered there.
        is_closing = event == "call" and code.co_flags & inspect.CO_GENERATOR
        if event in self.events and code.co_filename.startswith(self.path) and not is_closing:
            self.left -= 1
            if self.left == -1:
                self.struck_in = f"{code.co_filename}:{frame.f_lineno}"
                raise KeyboardInterrupt


def assert_no_hooks():
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    assert torch._C._len_torch_dispatch_stack() == 0
    assert not nn.modules.module._global_forward_pre_hooks
    assert not te.cpu_offload.is_cpu_offload_enabled() and torch.is_grad_enabled()


def give_main_grads(model):
    """Views of one flat buffer, as Megatron makes them."""
    weights = [p for p in model.parameters() if p.dim() == 2]
    flat = torch.zeros(sum(p.numel() for p in weights), device=DEVICE)
    for weight, piece in zip(weights, flat.split([p.numel() for p in weights])):
        weight.main_grad, weight.grad_added_to_main_grad = piece.view(weight.shape), False
        weight.zero_out_wgrad = True
    return flat


def python_command():
    """Starts Python on the device that this process has."""
    return [sys.executable, *(["-m", "simcuda"] if simcuda else [])]


def environment(**variables):
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"} | variables


def run_python(*arguments, cwd=None, **variables):
    done = subprocess.run(
        [*python_command(), *map(str, arguments)],
        env=environment(**variables),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]
    return done.stdout


def write_script(folder, source):
    path = folder / "script.py"
    path.write_text("import torch\nfrom tests.support import *\n" + textwrap.dedent(source))
    return path
