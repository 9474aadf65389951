"""Layers that are compiled whole train under a budget as they do without one."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import transformer_engine.pytorch as te
from tests.offload.state import WIDE, Deep, all_away, batch, check_state, everything, on_host, train
from tests.support import (
    DEVICE,
    MIB,
    ROWS,
    WIDTH,
    Block,
    Hooked,
    Offloaded,
    assert_no_hooks,
    assert_same,
    check_offloading,
    check_program,
    loss_of,
    randn,
    recomputed,
    stack,
)
from transformer_engine.pytorch._torch import module_calls
from transformer_engine.pytorch._torch.compiled_graphs import CompiledGraph, _stand_ins
from transformer_engine.pytorch._torch.module_calls import FailureWatch
from transformer_engine.pytorch.offload.profiling.layer_memory import Evidence


class Backend:
    """Compiles with one of torch's backends, and counts the graphs that it is given."""

    def __init__(self, name="aot_eager"):
        torch.compiler.reset()
        self.graphs, self._compile = 0, torch._dynamo.lookup_backend(name)
        self.errors = []  # what its next runs raise, if anything
        self.options = {"backend": self, "fullgraph": True}

    def __call__(self, graph, inputs):
        self.graphs += 1
        compiled = self._compile(graph, inputs)

        def run(*args):
            if self.errors and (error := self.errors.pop(0)):
                raise error
            return compiled(*args)

        return run


def in_place(layers, index, **options):
    layers[index].compile(**options)


def wrapped(layers, index, **options):
    layers[index] = torch.compile(layers[index], **options)


def its_forward(layers, index, **options):
    layers[index].forward = torch.compile(layers[index].forward, **options)


def one_part(layers, index, **options):
    layers[index].mlp = torch.compile(layers[index].mlp, **options)


def checkpointed(layers, index, **options):
    layers[index] = torch.compile(checkpoint_wrapper(layers[index]), **options)


def compile_layers(model, how, backend):
    for index in range(len(model.layers)):
        how(model.layers, index, **backend.options)


def own_block():
    return Block(WIDE, WIDE)


def torchs_block():
    """The compiler traces the hooks of a module whose forward is torch's."""
    return nn.Sequential(nn.Linear(WIDE, WIDE), nn.GELU(), nn.Linear(WIDE, WIDE))


def steps(model, **options):
    torch.manual_seed(1)
    return on_host(train(model, torch.optim.AdamW(model.parameters(), foreach=False), **options))


def untouched(model, how, backend):
    twin = copy.deepcopy(model).to(DEVICE)
    compile_layers(twin, how, backend)
    return twin


# Training


@pytest.mark.parametrize(
    ("make", "how"),
    [
        *((own_block, how) for how in (in_place, wrapped, its_forward, one_part, checkpointed)),
        (torchs_block, wrapped),
    ],
)
def test_layers_that_stream_share_one_graph_and_its_bits_with_the_untouched_model(make, how):
    original, backend = Deep(make, depth=4), Backend()
    expected = steps(untouched(original, how, backend))
    for is_compiled_first in (True, False):
        model = copy.deepcopy(original)
        if is_compiled_first:
            compile_layers(model, how, backend)
        with all_away(model) as handle:
            if not is_compiled_first:
                compile_layers(model, how, backend)
            assert_same(steps(model), expected)
            report = handle.report().to_dict()
        assert report["streamed_weight_bytes"] and report["memory"]["streamed_gradients_bytes"]
    assert backend.graphs == 1


@pytest.mark.cpu
def test_inductor_gives_its_own_bits_while_state_streams_and_layers_are_recomputed():
    model, backend = Deep(lambda: Block(WIDE, WIDE, dropout=0.1), depth=4), Backend("inductor")
    expected = steps(untouched(model, in_place, backend), rows=256)
    with all_away(model) as handle:
        compile_layers(model, in_place, backend)
        model(batch(256)).backward()
        assert recomputed(handle.report().to_dict()), "a measuring pass drops all that it can"
        assert_same(steps(model, rows=256), expected)
    assert backend.graphs == 1


def quantised_by_torchao():
    quantization = pytest.importorskip("torchao.quantization")
    block = Block(WIDE, 4 * WIDE).requires_grad_(False)
    quantization.quantize_(block, quantization.Int8WeightOnlyConfig())
    return block


def quantised_by_bitsandbytes():
    """Its blocks are short, so that the scales of a small weight are worth moving."""
    bnb = pytest.importorskip("bitsandbytes")
    block, options = Block(WIDE, 32 * WIDE), {"compress_statistics": False, "quant_type": "nf4"}
    linear = block.mlp[0] = bnb.nn.Linear4bit(WIDE, 32 * WIDE, False, torch.float32, **options)
    values = 0.05 * torch.randn(32 * WIDE, WIDE)
    linear.weight = bnb.nn.Params4bit(values, False, blocksize=32, module=linear, **options)
    linear.weight._quantize("cpu")
    return block


@pytest.mark.parametrize(
    "make", [quantised_by_torchao, pytest.param(quantised_by_bitsandbytes, marks=pytest.mark.cpu)]
)
def test_quantised_weights_stream_through_the_same_graph_and_its_replays(make):
    def program(model):
        compile_layers(model, in_place, backend)
        torch.manual_seed(1)
        model(batch(256)).backward()
        return on_host(model.embed.weight.grad)

    model, backend = Deep(make, depth=4), Backend()
    expected, graphs = program(copy.deepcopy(model).to(DEVICE)), backend.graphs
    with all_away(model) as handle:
        assert_same(program(model), expected)
        report = handle.report().to_dict()
    assert report["streamed_weight_bytes"] and recomputed(report) and backend.graphs == graphs


def test_a_compiled_layer_may_give_a_weight_other_data():
    @torch.compiler.disable
    def shrink(layer, args):
        layer.mlp[0].weight.data = 0.9 * layer.mlp[0].weight.data

    def program(model):
        backend = Backend()
        for layer in model.layers:
            layer.register_forward_pre_hook(shrink)
            layer.compile(backend=backend)
        return steps(model)

    check_state(program)


def test_a_new_length_is_compiled_while_the_gradients_are_away():
    def program(model):
        backend = Backend()
        compile_layers(model, in_place, backend)
        for rows in (16, 24, 32):
            model(batch(rows)).backward()
        return everything(model), backend.graphs

    check_state(program)


def test_layers_may_be_named_by_their_class_inside_their_wrappers():
    model, backend = Deep(torchs_block), Backend()
    layers = list(model.layers)
    expected = steps(untouched(model, wrapped, backend))
    compile_layers(model, wrapped, backend)
    with all_away(model, layers=layers):
        assert_same(steps(model), expected)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_around_a_compiled_layer_runs_the_same_graph_again(reentrant):
    """With no recomputation of its own, the plan leaves the checkpoints as they are."""

    class Checkpointed(Deep):
        def forward(self, ids):
            x = self.embed(ids)
            for layer in self.layers:
                x = checkpoint(layer, x, use_reentrant=reentrant)
            return loss_of(x)

    def program(model):
        backend = Backend()
        compile_layers(model, in_place, backend)
        return steps(model), backend.graphs

    check_state(program, Checkpointed(), recompute=False)


def test_saved_weights_leave_while_two_passes_are_in_flight():
    def program(runner):
        compile_layers(runner.layers, in_place, backend)
        for _ in range(2):
            sum(runner(batch(256)) for _ in range(2)).backward()

    backend = Backend()
    options = {"num_layers": 3, "offload_weights": True}
    check_program(program, Deep().to(DEVICE), via=Hooked, **options)
    assert backend.graphs == 1


@pytest.mark.parametrize("how", [in_place, wrapped])
@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_error_in_a_compiled_layer_leaves_the_next_step_whole(how, error):
    def program(model):
        backend = Backend()
        compile_layers(model, how, backend)
        backend.errors = [None, None, error]
        with pytest.raises(error):
            model(batch())
        assert_no_hooks()
        return steps(model)

    check_state(program)


@pytest.mark.parametrize("how", [in_place, wrapped])
def test_nothing_is_left_on_the_layers_or_in_torch(how):
    def state():
        hooks = nn.modules.module._global_module_registration_hooks
        graphs = [
            vars(each).get("compiled_fw") for each in torch.autograd.Function.__subclasses__()
        ]
        stand_ins = [each for each in graphs if isinstance(each, CompiledGraph)]
        return nn.Module.compile, len(hooks), type(torch.autograd.Function).__init__, stand_ins

    for patch in (module_calls._compile_method, module_calls._new_wrappers, _stand_ins):
        patch.users.clear()  # earlier tests have not removed their handles
        patch.undo()
    before, model, backend = state(), Deep(), Backend()
    with all_away(model):
        compile_layers(model, how, backend)
        model(batch()).backward()
        with pytest.raises(RuntimeError, match="already on"):
            te.enable_offload(model)
    assert state() == before
    for module in model.modules():
        assert not (module._forward_hooks or module._forward_pre_hooks)
        assert not any(isinstance(each, FailureWatch) for each in vars(module).values())
    model.to(DEVICE)(batch()).backward()
    assert backend.graphs == 1


# Recomputing


def check_recomputing(make, how=wrapped, **options):
    """Returns the titles of what the last of three steps has recomputed."""

    def prepare(layers):
        for index in range(len(layers)):
            how(layers, index, **backend.options)

    backend = Backend()
    options = {"via": Hooked, "activation_budget": "30%"} | options
    report = check_offloading(stack(make), randn(grad=True), prepare=prepare, **options)
    assert backend.graphs == 1
    return {name.split("#")[0] for name in recomputed(report)}


@pytest.mark.usefixtures("slow_link")
@pytest.mark.parametrize("via", [Hooked, Offloaded])
def test_a_layer_is_recomputed_whole_with_its_random_numbers_and_its_precision(via):
    def around(runner, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            y = runner(x)
        return y + torch.rand_like(y)

    assert check_recomputing(lambda: Block(dropout=0.3), via=via, around=around) == {"compiled"}


@pytest.mark.usefixtures("slow_link")
def test_a_batch_norm_counts_each_batch_once():
    def make():
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.GELU())

    assert check_recomputing(make) == {"compiled"}


@pytest.mark.usefixtures("slow_link")
def test_a_chain_of_replays_goes_through_a_compiled_part():
    assert check_recomputing(Block, one_part) == {"norm: native_layer_norm", "compiled"}


@pytest.mark.usefixtures("slow_link")
def test_what_the_compiler_leaves_out_of_a_layer_is_recomputed_too():
    def with_breaks(layers, index, backend, fullgraph):
        layers[index].norm.forward = torch.compiler.disable(layers[index].norm.forward)
        layers[index].compile(backend=backend)

    assert check_recomputing(Block, with_breaks) == {"norm: native_layer_norm", "compiled"}


class Applying(Block):
    """A layer that applies a function to its MLP's input."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return x + self.mlp(self.function(self.norm(x)))


@pytest.mark.usefixtures("slow_link")
def test_a_graph_that_does_not_repeat_its_bits_is_offloaded():
    """Its trial is the second run of a layer, and every second run is a little off."""

    def unsteady(graph, inputs):
        def run(*args):
            results = graph(*args)
            runs.append(0)
            return [
                each + len(runs) % 2 if each.numel() > ROWS * WIDTH else each for each in results
            ]

        return make_boxed_func(run)

    runs, model = [], stack()
    torch.compiler.reset()
    backend = aot_autograd(
        fw_compiler=unsteady, bw_compiler=lambda graph, _: make_boxed_func(graph)
    )
    for layer in model:
        layer.compile(backend=backend, fullgraph=True)
    with te.enable_offload(model, activation_budget="30%") as handle:
        for _ in range(2):
            loss_of(model(randn(grad=True))).backward()
            report = handle.report().to_dict()
            assert report["freed_bytes"] > 0 and not recomputed(report)


@torch.library.custom_op("te_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor, is_reduced: bool) -> torch.Tensor:
    y = 2 * x
    if is_reduced:
        torch.distributed.all_reduce(y)
    return y


doubled.register_fake(lambda x, _: torch.empty_like(x))


@pytest.mark.usefixtures("slow_link")
def test_a_graph_may_have_custom_operators():
    assert check_recomputing(lambda: Applying(lambda x: x + doubled(x.detach(), False)))


@pytest.mark.cpu
@pytest.mark.usefixtures("slow_link")
@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_graph_with_a_collective_is_never_run_again(is_hidden):
    def reduced(x):
        if is_hidden:
            return x + doubled(x.detach(), True)
        return x + all_reduce(x.detach(), "sum", torch.distributed.group.WORLD)

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        assert not check_recomputing(lambda: Applying(reduced))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.cuda
@pytest.mark.usefixtures("slow_link")
def test_a_graph_that_draws_on_the_host_is_never_run_again():
    assert not check_recomputing(lambda: Applying(lambda x: x * torch.rand((), device="cpu")))


@pytest.mark.simulated
def test_the_trial_of_a_layer_needs_no_room_for_a_second_one():
    def peak(**options):
        with te.enable_offload(model, activation_budget="1MiB", **options):
            torch.cuda.reset_peak_memory_stats()
            model(x)
            return torch.cuda.max_memory_allocated()

    model, x = stack(lambda: Block(inner=16 * WIDTH), 1), randn(grad=True)
    model[0].compile(**Backend().options)
    assert peak(layers=[model[0]]) < 1.1 * peak(layers=[model[0]], recompute=False)


@pytest.mark.simulated
def test_what_a_graph_frees_as_it_goes_does_not_count_as_working_memory():
    """The allocator's peak is an old and high one, as it is after a large loss."""

    def many_steps(x):
        for _ in range(24):
            x = 0.5 * x + 1
        return x

    model, backend, x = stack(lambda: Applying(many_steps)), Backend(), randn(grad=True)
    for layer in model:
        layer.compile(**backend.options)
    torch.empty(256 * MIB, dtype=torch.uint8, device=DEVICE)
    with te.enable_offload(model, memory_budget="1GiB") as handle:
        loss_of(model(x)).backward()
        figures = handle._driver.engine.fitting.layers.at(x.nbytes, WIDTH)
    assert figures.source is Evidence.MEASURED and figures.peak < 24 * x.nbytes
