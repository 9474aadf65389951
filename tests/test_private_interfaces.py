"""Each private interface of torch that the package uses, so that an upgrade fails here first."""

import copy
import functools
import inspect
import types
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from tests.support import DEVICE, randn, run_python
from transformer_engine.pytorch import Float8Tensor
from transformer_engine.pytorch._torch import (
    autograd_state,
    backward_calls,
    callers,
    compiler,
    dispatch,
    kernel_calls,
    module_calls,
    optimizer_calls,
    patches,
    private,
    saved_hooks,
    subclasses,
    tensor_state,
    transforms,
)
from transformer_engine.pytorch.kernels.gemm import has_fp8_hardware


def test_never_compiled_is_neither_traced_nor_compiled_from_the_top():
    seen = []

    def inner(x):
        seen.append(torch.compiler.is_compiling())
        return x + 1

    opaque = compiler.never_compiled(lambda x: inner(x))
    torch._dynamo.reset()
    assert torch.compile(lambda x: opaque(x * 2) * 3, backend="eager")(torch.ones(())) == 9
    assert seen == [False]


def test_node_count():
    before = private.node_count()
    randn(1, grad=True).sin()
    assert private.node_count() == before + 1


def test_backward_id_and_after_backward():
    events, x = [], randn(1, grad=True)

    def hook(grad):
        autograd_state.after_backward(lambda: events.append(x.grad is not None))
        events.append(autograd_state.backward_id())

    x.register_hook(hook)
    for _ in range(2):
        x.sin().backward()
    assert events[1::2] == [True, True] and len({None, *events[::2]}) == 3
    assert autograd_state.backward_id() is None


@pytest.mark.parametrize("call", [lambda y, x: y.backward(), torch.autograd.grad])
def test_calls_of_backward_are_heard(call):
    class Watcher:
        is_in_backward = False

        def before_backward_call(self, roots):
            return backward_calls.around_each_node(roots, first, lambda: heard.append("node"))

        def after_backward_call(self):
            heard.append("end")

        def backward_call_failed(self, error):
            heard.append(type(error))

    heard, watcher, x = [], Watcher(), randn(1, grad=True)
    y = x.sin()
    first = private.node_count()
    y = y.cos()
    backward_calls.watch(watcher)
    call(y, x)
    assert heard == ["node", "node", "end"]
    with pytest.raises(RuntimeError, match="a second time"):
        call(y, x)
    assert heard[3:] == ["node", RuntimeError]


def test_active_pack_hook_and_inside_checkpoint():
    def pack(tensor):
        return tensor

    assert saved_hooks.active_pack_hook() is None
    with torch.autograd.graph.saved_tensors_hooks(pack, pack):
        assert saved_hooks.active_pack_hook() is pack and not saved_hooks.inside_checkpoint()
        assert checkpoint(saved_hooks.inside_checkpoint, use_reentrant=False)


@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_builds_graph(create_graph):
    class Recomputes(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 1)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                seen.append(autograd_state.backward_builds_graph())
            return grad

    seen, x = [], randn(1, grad=True)
    y = Recomputes.apply(x).sin()
    y.register_hook(lambda _: seen.append(autograd_state.backward_builds_graph()))
    torch.autograd.grad(y, x, create_graph=create_graph)
    assert seen == [create_graph] * 2


def test_hooks_are_removed_from_anywhere_in_the_stack():
    lower, upper = (saved_hooks.PackHook(torch.Tensor.detach) for _ in range(2))
    for hook in (lower, upper):
        saved_hooks.push_hooks(hook, hook)
    for _ in range(2):
        saved_hooks.remove_hooks(lower)
        assert saved_hooks.active_pack_hook() is upper
    saved_hooks.remove_hooks(upper)
    assert saved_hooks.active_pack_hook() is None


def test_hooks_that_a_node_pushes_last_until_it_ends():
    seen, x = [], randn(1, grad=True)
    y = x.sin()
    z = y.cos()
    z.grad_fn.register_prehook(lambda _: private.push_hooks(repr, repr))
    for node in (z.grad_fn, y.grad_fn):
        node.register_hook(lambda *_: seen.append(saved_hooks.active_pack_hook()))
    z.backward()
    assert seen == [repr, None] and saved_hooks.active_pack_hook() is None


def test_the_hooks_of_a_node():
    x, before = randn(1, grad=True), private.node_count()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.clone):
        y = x * x
    assert autograd_state.node_number(y.grad_fn) == before
    assert saved_hooks.unpack_hooks_of(y.grad_fn) == [torch.clone] * 2
    y.backward()
    assert (
        saved_hooks.unpack_hooks_of(y.grad_fn) == saved_hooks.unpack_hooks_of(x.sin().grad_fn) == []
    )


@pytest.mark.parametrize("selective", [False, True])
@pytest.mark.parametrize("debug", [False, True])
def test_checkpoint_contents(selective, debug):
    contexts = functools.partial(create_selective_checkpoint_contexts, [])
    options = {"context_fn": contexts} if selective else {"debug": debug}
    x, other = randn(1, grad=True), randn(1)
    pack = saved_hooks.PackHook(torch.Tensor.detach)
    with torch.autograd.graph.saved_tensors_hooks(pack, torch.clone):
        y = checkpoint(torch.mul, x, other=other, use_reentrant=False, **options)
    (hook,) = saved_hooks.unpack_hooks_of(y.grad_fn)
    contents = saved_hooks.checkpoint_contents(hook)
    assert saved_hooks.is_checkpoint_hook(hook) and contents.is_selective == selective
    assert set(contents.input_hooks) == {torch.clone} and contents.keyword_inputs[0] is other


@pytest.mark.parametrize("transform", ["vmap", "is_grads_batched", "grad"])
def test_transforms_are_seen_and_suspended(transform):
    seen = []

    def probe(tensor):
        with transforms.outside_transforms():
            seen.extend([transforms.is_transformed(), private.has_storage(torch.rand(1))])
        seen.extend([transforms.is_transformed(), private.has_storage(tensor)])
        seen.append(private.hooks_are_allowed())
        return tensor

    x = torch.ones((), requires_grad=True)
    if transform == "is_grads_batched":
        (y := x + 1).register_hook(probe)
        torch.autograd.grad(y, x, torch.ones(2), is_grads_batched=True)
    else:
        torch.vmap(probe)(x.expand(2)) if transform == "vmap" else torch.func.grad(probe)(x)
    assert seen == [False, True, True, False, transform != "grad"]


def test_unobserved_and_dual_tensors():
    x = torch.ones(2, 2)
    with FlopCounterMode(display=False) as counter, torch.autograd.forward_ad.dual_level():
        assert private.dispatch_mode_count() == 1 and transforms.has_dual_tensors()
        transforms.unobserved(torch.mm)(x, x)
    assert counter.get_total_flops() == 0 and not transforms.has_dual_tensors()


@pytest.mark.parametrize("compiled", ["never", "before", "after"])
def test_a_failure_watch_hears_of_an_interrupt(compiled):
    def press(*_):
        raise KeyboardInterrupt

    module, heard = nn.Sequential(nn.Linear(1, 1)), []
    if compiled == "before":
        module.compile(backend="eager")
    before = dict(vars(module))
    module_calls.watch_failures(module, heard.append)
    twin = copy.deepcopy(module)
    nn.init.constant_(twin[0].bias, 7)
    if compiled == "after":
        module.compile(backend="eager")
    module.register_forward_hook(compiler.never_compiled(press))
    with pytest.raises(KeyboardInterrupt):
        module(torch.zeros(1))
    assert heard == [module] and twin(torch.zeros(1)) == 7
    module_calls.unwatch_failures(module, heard.append)
    assert compiled == "after" or vars(module) == before


def test_running_modules_and_global_hooks():
    seen, model = [], nn.Sequential(nn.Identity())

    def hook(module, args):
        seen.append(list(module_calls.running_modules()))
        assert module_calls.innermost_module() is module

    nn.modules.module.register_module_forward_pre_hook(hook)
    model(None)
    module_calls.remove_global_pre_hook(hook)
    model(None)
    assert seen == [[model], [model[0], model]]


def test_is_recording_and_take_saved_tensors():
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(autograd_state.is_recording(ctx))
            ctx.save_for_backward(x + 1)
            return x + 2

        @staticmethod
        def backward(ctx, grad):
            storage = weakref.ref(autograd_state.take_saved_tensors(ctx)[0].untyped_storage())
            seen.append(storage() is None)
            return grad

    with torch.no_grad():
        Probe.apply(randn(1, grad=True))
    y = Probe.apply(randn(1, grad=True))
    y.backward(retain_graph=True)
    y.backward()
    assert seen == [False, True, False, True]


def test_parameter_cast_into():
    parameter = nn.Parameter(randn(2))
    assert autograd_state.parameter_cast_into(parameter.half()) is parameter
    assert not any(
        map(autograd_state.parameter_cast_into, (parameter, parameter + 1, (parameter + 1).half()))
    )


def test_versions():
    x = randn(2).add_(1)
    assert tensor_state.version(x) == 1
    tensor_state.set_version(x.detach(), 7)
    assert tensor_state.version(x) == 7
    with torch.inference_mode():
        assert tensor_state.version(randn(2).add_(1)) == 0


def test_lazy_zeros():
    assert private.is_lazy_zeros(torch._efficientzerotensor(2))
    assert not private.is_lazy_zeros(torch.zeros(2))


def test_views_and_sharing():
    x = randn(2, 2)
    assert tensor_state.tensors_sharing(x.untyped_storage()) == 1
    view = private.negated_view(x)
    assert tensor_state.view_base(view) is x is tensor_state.view_base(x) and torch.equal(view, -x)
    assert tensor_state.tensors_sharing(x.untyped_storage()) == 2


def test_wrappers_and_written_arguments():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
            raise KeyError(dispatch.written_arguments(operator, args, kwargs))

    wrapper = subclasses.make_hollow(Wrapper, (3, 2), (1, 3), torch.half, randn(1).device)
    assert (wrapper.stride(), wrapper.dtype) == ((1, 3), torch.half)
    with pytest.raises(KeyError) as caught:
        torch._foreach_add_([wrapper], [randn(3, 2)])
    assert [id(tensor) for tensor in caught.value.args[0]] == [id(wrapper)]


def test_compiled_code_cannot_have_a_wrappers_memory():
    wrapper = Float8Tensor.to_float8(torch.ones(2))
    with pytest.raises(RuntimeError, match="data pointer"):
        wrapper.apply_(abs)


@pytest.mark.parametrize("caller", callers.KNOWN, ids=lambda caller: caller.path)
def test_the_callers_that_are_known_by_name_exist(caller):
    pytest.importorskip(caller.path.split(".")[0])
    function = inspect.unwrap(private.find(caller.path, caller.purpose))
    assert caller.path.endswith(function.__code__.co_name)


def test_callers_are_recognised():
    seen, module = [], nn.Linear(1, 1, bias=False)
    questions = "is_remaking_weights", "is_loading_weights", "inside_optimizer_step"

    def ask(tensor=None, *_):
        seen.append([name for name in questions if getattr(callers, name)()])
        return tensor

    ask()
    module._apply(ask)
    module.register_load_state_dict_pre_hook(ask)
    module.load_state_dict(module.state_dict())
    torch.optim.SGD(module.parameters()).step(ask)
    assert seen == [[], *([name] for name in questions)]


def test_no_torch_function():
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *arguments, **keywords):
            raise KeyError

    with private.no_torch_function():
        assert torch.ones(2).as_subclass(Loud).sum() == 2


class Listener(dispatch.OperatorMode):
    def __init__(self):
        self.heard = []

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        self.heard.append(dispatch.schema_of(overload).name)
        self.alias = dispatch.alias_of(args[0]) if args and self.heard == ["neg"] else None
        return overload(*args, **kwargs or {})


def test_a_mode_goes_beneath_others_and_is_removed_from_anywhere():
    mode, x = Listener(), torch.ones(2, 2)
    with FlopCounterMode(display=False) as counter:
        dispatch.push_mode_beneath_others(mode)
        assert not dispatch.pop_mode_if_on_top(mode)
        x @ x
    assert dispatch.pop_mode_if_on_top(mode)
    private.push_mode(mode)
    with FlopCounterMode(display=False):
        for _ in range(2):
            dispatch.remove_mode(mode)
            assert private.dispatch_mode_count() == 1
    assert mode.heard == ["mm"] and counter.get_total_flops() == 16


def test_an_alias_made_inside_a_mode_shares_the_version():
    x = torch.ones(2)
    with Listener() as mode:
        x.neg()
    x.add_(1)
    assert tensor_state.version(mode.alias) == 1 and mode.alias is not x


def test_a_mode_that_a_node_removes_is_back_for_the_next():
    seen, x = [], torch.ones(1, requires_grad=True)
    y = x.sin()
    z = y.cos()
    mode = Listener()
    z.grad_fn.register_prehook(lambda _: dispatch.remove_mode(mode))
    for node in (z.grad_fn, y.grad_fn):
        node.register_hook(lambda *_: seen.append(private.dispatch_mode_count()))
    with mode:
        z.backward()
    assert seen == [0, 1]


def test_inside_compiled_code():
    class Asks(Listener):
        def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
            self.heard.append(compiler.inside_compiled_code())
            return overload(*args, **kwargs or {})

    torch._dynamo.reset()
    compiled, x = torch.compile(lambda x: x.sin(), backend="aot_eager"), torch.ones(2)
    with Asks() as mode:
        compiled(x).cos()
    assert mode.heard[-2:] == [True, False]


def test_is_tracing():
    with torch._subclasses.FakeTensorMode():
        assert compiler.is_tracing()
    assert not compiler.is_tracing()


def test_schemas():
    aten = torch.ops.aten
    facts = [dispatch.schema_of(each) for each in (aten.t.default, aten.add_.Tensor, aten.mm.out)]
    assert [(each.name, each.written, each.is_view) for each in facts] == [
        ("t", (), True),
        ("add_", (0,), False),
        ("mm", (2,), False),
    ]
    assert facts[1].namespace == "aten" and facts[1].call(torch.ones(()), 2) == 3
    assert dispatch.schema_of(torch.ops.higher_order.cond) is None


def test_as_kernels():
    x = randn(2, 2, grad=True)
    with torch.autocast(DEVICE, torch.bfloat16):
        y = dispatch.as_kernels(torch.mm, x, x)
        assert y.dtype == torch.float32 != (x @ x).dtype and not y.requires_grad


@pytest.mark.cuda
def test_cuda_shortcuts():
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    assert private.cuda_device() == torch.cuda.current_device()
    for stream in (side, main):
        private.cuda_set_stream(stream.stream_id, stream.device_index, stream.device_type)
        assert torch.cuda.current_stream() == stream
        assert private.cuda_stream_key(0) == stream.cuda_stream
    start, end = private.cuda_event(True), private.cuda_event(True)
    start.record(side)
    start.wait(torch.cuda.current_stream())
    end.record(side)
    end.synchronize()
    assert start.elapsed_time(end) >= 0


def test_is_any_autocast_on():
    with torch.autocast(DEVICE, torch.bfloat16):
        assert private.is_any_autocast_on()
    assert not private.is_any_autocast_on()


def test_is_stepped_in_backward():
    plain, hooked, applied = (nn.Parameter(randn(1)) for _ in range(3))
    hooked.register_post_accumulate_grad_hook(print)
    optim = pytest.importorskip("torch.distributed.optim")
    optim._apply_optimizer_in_backward(torch.optim.SGD, [applied], {"lr": 1})
    assert [*map(autograd_state.is_stepped_in_backward, (plain, hooked, applied))] == [
        False,
        True,
        True,
    ]


def test_trees():
    assert private.tree_flatten(([1], {"a": "b"}))[0] == [1, "b"]
    assert private.tree_map_only(int, str, [1, 2.0]) == ["1", 2.0]


def test_modules():
    module = nn.BatchNorm1d(2)
    module.register_forward_pre_hook(print)
    module.register_forward_hook(repr)
    assert module_calls.forward_hooks(module) == [print, repr]
    plain = nn.Identity()
    module_calls.convert_tensors(module, torch.Tensor.double)
    assert module.weight.dtype == module.running_mean.dtype == torch.float64
    assert module_calls.is_compiled(torch.compile(plain)) and not module_calls.is_compiled(module)
    module.compile()
    assert module_calls.is_compiled(module)


@pytest.mark.cpu
def test_assert_on_device():
    with pytest.raises(RuntimeError, match="the reason"):
        private.assert_on_device(torch.tensor(False), "the reason")


@pytest.mark.skipif(not has_fp8_hardware(torch.device(DEVICE)), reason="needs FP8 hardware")
def test_scaled_mm():
    ones, two = (
        torch.ones(16, 16, device=DEVICE).to(torch.float8_e4m3fn),
        torch.tensor(2.0, device=DEVICE),
    )
    assert (kernel_calls.scaled_mm(ones, ones.t(), (two, two), None, torch.float32) == 64).all()
    bias = torch.ones(16, device=DEVICE, dtype=torch.bfloat16)
    assert (kernel_calls.scaled_mm(ones, ones.t(), (two, two), bias, bias.dtype, True) == 65).all()


@pytest.mark.cuda
def test_fused_rms_norm():
    x, gain, dy = randn(4, 8, grad=True), randn(8, grad=True), randn(4, 8)
    expected = x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * gain
    y, rstd = kernel_calls.fused_rms_norm(x.detach(), gain.detach(), 1e-5)
    grads = kernel_calls.fused_rms_norm_backward(dy, x.detach(), rstd, gain.detach(), [True, True])
    torch.testing.assert_close(
        [y, *grads], [expected, *torch.autograd.grad(expected, [x, gain], dy)]
    )


def test_gradients_takes_edges_and_unused_inputs():
    x, unused = randn(3, grad=True), randn(3, grad=True)
    edge = torch.autograd.graph.get_gradient_edge(x * 2)
    found = autograd_state.gradients([edge], [torch.ones_like(x)], [x, unused])
    assert found[0].tolist() == [2, 2, 2] and found[1] is None and x.grad is None
    assert autograd_state.gradients([x.sin()], [torch.ones_like(x)], [x], graph=True)[
        0
    ].requires_grad


def test_inside_autograd_function_is_not_misled_by_other_modes():
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(autograd_state.inside_autograd_function())
            return x * 1

    Probe.apply(randn(1))
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            seen.append(autograd_state.inside_autograd_function())
    assert seen == [True, False, False, False]


def test_a_hollow_tensor_has_a_geometry_and_takes_no_memory():
    class Hollow(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: None)

    where = randn(1).device
    hollow = subclasses.make_hollow(
        Hollow, torch.Size([2**20, 2**20]), (1, 2**20), torch.half, where
    )
    assert (hollow.stride(), hollow.dtype, hollow.device) == ((1, 2**20), torch.half, where)


def test_the_arguments_and_the_forms_of_an_operator():
    aten, x = torch.ops.aten, randn(2, 3)
    assert dispatch.argument(aten.cat.default, ([x],), {}, "dim") == 0
    assert dispatch.with_argument(aten.cat.default, ([x], 1), {}, "dim", -1)[0][1] == -1
    assert dispatch.with_argument(aten.cat.default, ([x],), {}, "dim", -1)[1] == {"dim": -1}
    assert dispatch.out_of_place(aten.add_.Tensor) is aten.add.Tensor
    assert dispatch.out_of_place(aten.add.Tensor) is None
    forms = aten.sin.default, aten.max.dim, aten.split.Tensor
    assert [type(dispatch.as_returned(each, [x])) for each in forms] == [torch.Tensor, tuple, list]


def test_only_an_operator_with_no_kernel_for_the_device_is_decomposed():
    aten, x = torch.ops.aten, randn(2, 3)
    assert dispatch.decomposed(aten.linear.default, DEVICE, (x, x), {}).shape == (2, 2)
    assert dispatch.decomposed(aten.sin.default, DEVICE, (x,), {}) is NotImplemented
    norm = dispatch.decomposed(aten._fused_rms_norm.default, DEVICE, (x, [3], None, None), {})
    assert (norm is NotImplemented) == (DEVICE == "cuda")


def test_is_autocast_and_without_autocast():
    with torch.autocast(DEVICE, torch.bfloat16):
        assert dispatch.is_autocast("mm", DEVICE) and not dispatch.is_autocast("sin", DEVICE)
        with private.without_autocast():
            assert (randn(2, 2) @ randn(2, 2)).dtype == torch.float32
    assert not dispatch.is_autocast("mm", DEVICE)


@pytest.mark.anywhere
def test_the_first_cosine_of_a_process_equals_the_second():
    """Where MKL has its race, a few in a hundred of these processes would lose it."""
    run_python(
        "-c",
        """
import os, torch, transformer_engine
for _ in range(200):
    if not os.fork():
        torch.set_num_threads(2)
        angles = torch.arange(8192.0) / 32
        (torch.ones(512, 512) @ torch.ones(512, 512)).add(1)  # starts the threads
        os._exit(not torch.equal(angles.cos(), angles.cos()))
    assert os.wait()[1] == 0
""",
    )


def test_a_steps_pre_hook_can_swap_the_optimizer_for_a_twin():
    weight = nn.Parameter(randn(2))
    weight.grad, before = randn(2), weight.detach().clone()
    optimizer = torch.optim.AdamW([weight])
    twin = optimizer_calls.twin_of(optimizer, [])
    optimizer.register_step_pre_hook(lambda *_: ((twin,), {}))
    optimizer.step()
    assert (
        torch.equal(weight, before) and optimizer_calls.bare_step(twin).__qualname__ == "Adam.step"
    )
    optimizer_calls.bare_step(optimizer)(optimizer)
    assert not torch.equal(weight, before) and twin.state is optimizer.state


def test_a_patch_lasts_until_its_last_user_is_released():
    @patches.Patch
    def patch():
        yield from patches.replaced(target, "value", 2)

    target, users = types.SimpleNamespace(value=1), [nn.Identity(), nn.Identity()]
    for user in users:
        patch.add_user(user)
    values = [patches.release(user) or target.value for user in users]
    assert values == [2, 1]


def test_a_patch_that_another_library_has_wrapped_stays():
    @patches.Patch
    def patch():
        yield from patches.replaced(target, "value", 2)

    target, user = types.SimpleNamespace(value=1), nn.Identity()
    patch.add_user(user)
    target.value = 3
    patches.release(user)
    assert target.value == 3


def test_references_to():
    x = randn(2)
    assert tensor_state.references_to(x) == 0
    y = randn(2, grad=True) * x
    assert tensor_state.references_to(x) == 1 and y.grad_fn


def test_watch_conversions_hears_of_a_parents_to():
    model, heard = nn.Sequential(nn.Linear(1, 1)), []
    module_calls.watch_conversions(model[0], lambda convert, run: heard.append(run()))
    assert model.double()[0].weight.dtype == torch.float64 and len(heard) == 1
    assert copy.deepcopy(model).float()[0].weight.dtype == torch.float32 and len(heard) == 1
    module_calls.unwatch_conversions(model[0])
    assert model.float() is model and len(heard) == 1


def test_runs_functions_plainly():
    seen = []

    def note(x):
        seen.append(transforms.runs_functions_plainly())
        return x + 1

    note(torch.ones(1))
    torch.func.vmap(note)(torch.ones(1))
    with torch.autograd.forward_ad.dual_level():
        note(torch.ones(1))
    if hasattr(torch.jit, "trace"):
        torch.jit.trace(note, torch.ones(1), check_trace=False)
    assert seen[0] and len(seen) >= 3 and not any(seen[1:])
