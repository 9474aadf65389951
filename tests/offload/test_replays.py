"""Replays of operators: what they cover, what ends a chain, and that no user code runs twice."""

import contextlib
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import transformer_engine.pytorch as te
from tests.support import (
    DEVICE,
    KIB,
    ROWS,
    WIDTH,
    Block,
    Hooked,
    Lambda,
    Offloaded,
    check_offloading,
    check_program,
    gpt_layer,
    loss_of,
    randn,
    recomputed,
    stack,
)
from transformer_engine.pytorch._torch import kernel_settings

pytestmark = [
    pytest.mark.filterwarnings("ignore:Offloading is on", "ignore:activation_budget"),
    pytest.mark.usefixtures("slow_link"),
]
TIGHT = {"via": Hooked, "activation_budget": "30%"}


def around_linear(function):
    """Layers in which the function's result is saved by the second linear map."""
    return stack(
        lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), Lambda(function), nn.Linear(WIDTH, WIDTH))
    )


def operators_recomputed(report):
    return {name.split("#")[0] for name in recomputed(report)}


# What is covered


def with_a_shared_intermediate(x):
    shared = x + 1
    return (shared * 2).sin() + (shared + shared).cos()


def written_after_it_was_read(x):
    y = x + 1
    early = (y * 2).sin()
    return early + y.mul_(3).add_(x).relu_()


def written_in_parts(x):
    y = x * 2
    y[:, :8] += 1
    y[:, 8:16] = x[:, :8]
    return y


def through_views(x):
    left, right = (x + 1).t().chunk(2)
    return torch.cat((right, -left)).t().contiguous()


def filled(x):
    return x * torch.empty_like(x).uniform_().add_(torch.rand_like(x))


class Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return F.silu(x).mul_(x)

    @staticmethod
    def backward(ctx, grad):
        return grad


def long_chain(x):
    for _ in range(400):
        x = x + 1e-3
    return x


@pytest.mark.long
@pytest.mark.parametrize(
    ("function", "made"),
    [
        (with_a_shared_intermediate, {"1: mul", "1: add"}),
        (written_after_it_was_read, {"1: mul", "1: relu_", "1: add"}),
        (written_in_parts, {"1: copy_"}),
        (Gated.apply, {"1: mul_"}),
        (through_views, {"1: clone"}),
        (filled, {"1: add_", "1: mul"}),
        (lambda x: x.to(torch.float64).tanh().float(), {"1: tanh", "1: to_copy"}),
        (lambda x: x * torch.tensor(3.0), {"1: mul"}),
        (
            lambda x: torch.view_as_real(
                torch.view_as_complex(x.view(ROWS, -1, 2)).conj() * 2j
            ).view_as(x),
            {"1: mul"},
        ),
    ],
)
@pytest.mark.parametrize("via", [Hooked, Offloaded])
def test_chains_of_operators(function, made, via):
    report = check_offloading(around_linear(function), randn(), via=via, activation_budget="30%")
    assert operators_recomputed(report) >= made


@pytest.mark.cpu
def test_a_chain_longer_than_the_recursion_limit_allows():
    model = around_linear(long_chain)[:2]
    report = check_offloading(model, randn(), steps=1, **TIGHT)
    assert "1: add" in recomputed(report)


@pytest.mark.parametrize("function", [with_a_shared_intermediate, written_after_it_was_read])
def test_a_retained_graph_is_replayed_again(function):
    def program(runner):
        loss = loss_of(runner(randn()))
        for _ in range(3):
            loss.backward(retain_graph=True)

    check_program(program, around_linear(function), via=Hooked, activation_budget=0)


@pytest.mark.cpu
def test_a_shared_intermediate_is_made_once():
    model = around_linear(with_a_shared_intermediate)
    te.enable_offload(model, activation_budget=0)
    loss = loss_of(model(randn()))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        loss.backward()
    assert sum(event.name == "aten::addmm" for event in profiler.events()) == len(model)


def test_a_source_that_nobody_saved_is_held_for_its_replays():
    model = stack(lambda: Lambda(lambda x: x.repeat(1, 8).sin().view(-1, 8, WIDTH).sum(1)), 8)
    report = check_offloading(model, randn(grad=True), layers=Lambda, **TIGHT)
    first = {row["name"]: row["bytes"] for row in report["tensors"] if row["layer"] == 1}
    assert first == {"Lambda: repeat": 8 * 256 * KIB, "Lambda: input": 256 * KIB}
    assert report["saved_bytes"] == 8 * first["Lambda: repeat"]  # as under any other plan


@pytest.mark.parametrize("recompute", [True, False])
def test_a_context_finds_its_gpu_inside_the_first_layer_and_names_that_like_the_rest(recompute):
    runner = Offloaded(stack(), activation_budget="30%", recompute=recompute)
    loss_of(runner(randn(grad=True))).backward()
    first, second = (
        [r["name"] for r in runner.report()["tensors"] if r["layer"] == i] for i in (0, 1)
    )
    assert first == second and "mlp.1: gelu" in first


@pytest.mark.parametrize("trained", [True, False])
def test_autocasts_copies_of_weights(trained):
    def around(runner, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return runner(x)

    model = stack(lambda: nn.Linear(512, 512).requires_grad_(trained), 6)
    report = check_offloading(model, randn(16, 512, grad=True), around=around, **TIGHT)
    assert recomputed(report) == {"Linear: to_copy"} and report["freed_bytes"] >= 4 * 512 * KIB


def test_plain_operators_beside_our_modules():
    def layer():
        return nn.Sequential(te.LayerNormLinear(WIDTH, WIDTH), nn.SiLU(), te.Linear(WIDTH, WIDTH))

    report = check_offloading(stack(layer), randn(), **TIGHT)
    assert recomputed(report) >= {"LayerNormLinear.y", "Linear.x"}


def test_our_attention_and_its_dropout():
    model = stack(lambda: gpt_layer(attention_dropout=0.2, hidden_dropout=0.2))
    report = check_offloading(model, randn(64, 16, WIDTH), activation_budget="30%")
    assert report["recomputed_bytes"] > 0.6 * report["saved_bytes"]


@pytest.mark.parametrize("wrapper", ["peft", "checkpointed mlp"])
def test_our_gemms_and_attention_under_a_wrapper(wrapper):
    model = stack(lambda: gpt_layer(fuse_qkv_params=True))
    if wrapper == "peft":
        peft = pytest.importorskip("peft")
        targets = ["layernorm_qkv", "proj"]
        config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
        model = peft.inject_adapter_in_model(config, model)
    for layer in model if wrapper != "peft" else ():
        layer.layernorm_mlp = Checkpointed(layer.layernorm_mlp)
    report = check_offloading(model, randn(64, 16, WIDTH, grad=True), **TIGHT)
    last_but_one = [row for row in report["tensors"] if row["layer"] == 2 and row["freed"]]
    assert sum(row["bytes"] for row in last_but_one if row["action"] != "recompute") <= 256 * KIB
    assert any("scaled_dot_product" in name for name in recomputed(report))


class Checkpointed(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args):
        return checkpoint(self.inner, *args, use_reentrant=False)


def test_a_bias_that_thaws_changes_attentions_kernel():
    class Biased(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = gpt_layer()
            self.bias = nn.Parameter(randn(1, 4, 64, 64), requires_grad=False)

        def forward(self, x):
            kind = "post_scale_bias"
            return self.layer(x, core_attention_bias_type=kind, core_attention_bias=self.bias)

    def program(runner):
        for step in range(5):
            runner.layers.requires_grad_(True) if step == 3 else None
            loss_of(runner(randn(64, 16, WIDTH))).backward()

    check_program(program, stack(Biased, 3), via=Hooked, activation_budget=0)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    yield
    torch.set_default_dtype(torch.float32)


@contextlib.contextmanager
def matmul_precision(precision):
    torch.set_float32_matmul_precision(precision)
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.filterwarnings("ignore:TF32")
@pytest.mark.parametrize(
    "setting",
    [
        lambda: default_dtype(torch.float64),
        lambda: matmul_precision("medium"),
        lambda: torch.backends.mkldnn.flags(enabled=False),
    ],
)
def test_a_setting_that_holds_only_during_forward(setting):
    def around(runner, x):
        with setting():
            return runner(x)

    model = around_linear(lambda x: F.gelu(x * torch.rand(x.shape, device=DEVICE).float()).sin())
    before = kernel_settings.current()
    report = check_offloading(model, randn(), around=around, **TIGHT)
    assert "1: gelu" in recomputed(report)
    assert (
        kernel_settings.current()[:-4] == before[:-4]
    )  # "highest" does not undo "medium" in those


MATMUL = torch.backends.cuda.matmul


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:(?s).*[oO]verriding a previously registered kernel")
@pytest.mark.parametrize(
    ("name", "value", "read"),
    [
        ("allow_bf16_reduced_precision_reduction", False, ""),
        ("allow_fp16_reduced_precision_reduction", False, ""),
        ("allow_bf16_reduced_precision_reduction", (False, False), "_split_k"),
        ("allow_fp16_accumulation", True, ""),
    ],
)
@pytest.mark.parametrize("way", ["replays", "tiles"])
def test_a_setting_of_cublas_that_holds_only_during_forward(way, name, value, read):
    """A sine whose result shows the setting stands in for a GEMM whose low bits would."""
    default, model = getattr(MATMUL, name), around_linear(lambda x: F.gelu(x.sin()))
    options = TIGHT if way == "replays" else {"via": Hooked, "memory_budget": 2**20}

    def around(runner, x):
        try:
            setattr(MATMUL, name, value)
            return runner(x) * 1
        finally:
            setattr(MATMUL, name, default)

    def sine(x):
        return (x - 1.5).cos() + getattr(MATMUL, name + read)

    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*memory_budget")
        library.impl("sin", sine, "CPU")
        report = check_offloading(model, randn(), around=around, **options)
    if way == "replays":
        assert "1: sin" in recomputed(report)
    else:
        assert report["memory"]["tiles_layers"]
    assert getattr(MATMUL, name) == default


def test_a_grouped_gemm_whose_groups_stop_short():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(randn(2, WIDTH, WIDTH) / 8, requires_grad=False)

        def forward(self, x):
            offsets = torch.tensor([ROWS // 4, used[0]], dtype=torch.int32, device=DEVICE)
            rows = F.grouped_mm(x.detach(), self.weight, offs=offsets)
            return x.sin() + F.pad((x * rows)[: ROWS // 2] / 16, (0, 0, 0, ROWS // 2))

    def program(runner):
        for used[0] in (ROWS, ROWS, ROWS // 2, ROWS // 2):
            x = randn(grad=True)
            loss_of(runner(x)).backward()
        return x.grad[: ROWS // 2]

    used = [ROWS]
    report = check_program(program, stack(Experts, 8), via=Hooked, activation_budget="90%")
    assert "Experts: grouped_mm" in recomputed(report)


# No user code runs twice


class Stateful(nn.Module):
    """Has every side effect at once."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH)
        self.mean = nn.Parameter(torch.zeros(WIDTH), requires_grad=False)
        self.register_buffer("calls", torch.zeros(()))
        self.history = []
        self.linear.register_forward_hook(self.note)

    def note(self, *_):
        self.history.append(random.random())

    def forward(self, x):
        self.calls += 1
        self.mean.data.lerp_(x.detach().mean(0), 0.1)
        noise = torch.rand(x.shape, generator=self.generator, device=DEVICE)
        hidden = self.linear(x.tanh() - self.mean) * self.history[-1]
        return (self.norm(hidden.sin()) * noise).cos()


def test_state_and_generators_advance_once():
    def program(runner):
        random.seed(0)
        for layer in runner.layers:
            layer.generator = torch.Generator(DEVICE).manual_seed(2)
        for _ in range(3):  # with two microbatches in flight, so that the state moves on
            sum(loss_of(runner(randn() + shift)) for shift in (0, 5)).backward()
        return [random.random(), runner.layers.state_dict()] + [
            [layer.history, layer.generator.get_state()] for layer in runner.layers
        ]

    report = check_program(program, stack(Stateful), **TIGHT)
    assert recomputed(report) >= {"Stateful: sub", "Stateful: sin"}
    assert not any("rand" in name or "batch_norm" in name for name in recomputed(report))


def test_state_that_is_too_large_to_copy_ends_a_chain():
    class Centred(nn.Linear):
        def forward(self, x):
            self.mean.data.lerp_(x.detach(), 0.1)
            return super().forward((x.tanh() - self.mean).sin())

    def program(runner):
        for layer in runner.layers:
            layer.mean = torch.zeros(ROWS, WIDTH, device=DEVICE)
        for _ in range(3):
            sum(loss_of(runner(randn(grad=True))) for _ in range(2)).backward()

    report = check_program(program, stack(lambda: Centred(WIDTH, WIDTH)), **TIGHT)
    assert recomputed(report) & {"Centred: sub", "Centred: sin"} == {"Centred: sin"}


def test_what_a_module_reads_may_be_replaced_before_backward():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Block(dropout=0.1)

        def forward(self, x):
            return self.block(x * self.mask + self.shift)

    def program(runner):
        losses = []
        for length in (ROWS, ROWS - 1):
            for layer in runner.layers:
                layer.mask, layer.shift = torch.ones(ROWS, 1, device=DEVICE), length / ROWS
                layer.mask[length:] = 0
            losses.append(loss_of(runner(randn())))
        for layer in runner.layers:
            layer.block.mlp[2].p = 0.9
            layer.block.mlp[1] = nn.Identity()
        sum(losses).backward()

    report = check_program(program, stack(Masked), via=Hooked, activation_budget=0)
    assert recomputed(report) >= {"block.norm: native_layer_norm", "block.mlp.0: addmm"}


CALLS = []


class Unseen(torch.autograd.Function):
    """Changes its input as a hand-written kernel would: no operator, and no version."""

    @staticmethod
    def forward(ctx, x):
        CALLS.append(0)
        with torch._C._DisableTorchDispatch():
            x.data.add_(1)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad


@pytest.mark.parametrize(
    "function",
    [
        lambda x: Unseen.apply(x * 2).cos(),
        lambda x: (x + 1).sin() * Unseen.apply(x).cos(),
    ],
    ids=["writes a product", "writes a source"],
)
def test_a_kernel_that_cannot_be_seen_into_ends_a_chain(function):
    CALLS.clear()
    report = check_offloading(around_linear(function), randn(), **TIGHT)
    assert len(CALLS) == 2 * 3 * 4 and recomputed(report)  # off and on, steps, layers


# Living with others


def test_another_dispatch_mode_sees_only_the_models_operators():
    def program(runner):
        with FlopCounterMode(display=False) as counter:
            loss_of(runner(randn())).backward()
        return counter.get_total_flops()

    assert recomputed(check_program(program, **TIGHT))


@pytest.mark.cpu
def test_torch_cond_traces_its_branches_in_peace():
    def branched(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.tanh() + 1,)).exp()

    assert recomputed(check_offloading(around_linear(branched), randn(), **TIGHT))


def test_a_backward_inside_the_context_takes_its_usual_formulas():
    def program(runner):
        x = randn(grad=True)
        for layer in runner.layers[:-1]:
            with runner.context:
                x = layer(x)
        with runner.context:
            runner.layers[-1](x).tanh().mul(0.01).add(1).cumprod(1).prod(1).sum().backward()

    check_program(program, activation_budget="30%")


def test_only_the_parts_with_planned_replays_are_observed():
    def probe(x):
        modes.append(torch._C._len_torch_dispatch_stack())
        return x

    def layer():
        return nn.Sequential(nn.Sequential(Lambda(probe)), nn.Sequential(Block(), Lambda(probe)))

    modes = []
    report = check_offloading(stack(layer), randn(), **TIGHT)
    assert modes[-4:] == [0, 1, 0, 0] and recomputed(report)  # the last layer keeps everything


def test_without_recompute_no_operator_is_observed():
    modes = []
    model = around_linear(lambda x: modes.append(torch._C._len_torch_dispatch_stack()) or x.sin())
    for recompute in (True, False):
        with te.enable_offload(model, max_slowdown=0.1, recompute=recompute):
            model(randn())
    assert modes == [1] * 4 + [0] * 4


@pytest.mark.cpu
@pytest.mark.usefixtures("slow_link")
@pytest.mark.parametrize("name", ["svdvals", "eigvalsh", "eigvals"])
def test_a_function_whose_routine_depends_on_dispatch_modes_keeps_its_bits(name):
    def layer(x):
        square = x.detach()[:WIDTH].double()
        seen.append(getattr(torch.linalg, name)(square + square.t()))
        return x.sin().sin()

    def program(runner):
        seen.clear()
        loss_of(runner(randn(grad=True))).backward()
        return seen.copy()

    seen = []
    model = stack(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), Lambda(layer)))
    check_program(program, model, via=Hooked, activation_budget=0)
