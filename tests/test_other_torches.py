"""On a torch that has changed, the package imports, and a feature raises before it can be wrong."""

import contextlib
import functools
import gc
import math
import re
import sys
import threading
import types

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.optim import Optimizer

import transformer_engine.pytorch as te
from tests.offload.state import Deep, all_away, batch, train
from tests.support import ROOT, Hooked, assert_no_hooks, loss_of, randn, run_python, stack
from transformer_engine.pytorch._torch import attention_calls, callers, checks, compiler, private
from transformer_engine.pytorch._torch.support import (
    NEWEST_TESTED,
    OLDEST_TESTED,
    UnsupportedTorchError,
)
from transformer_engine.pytorch.tensor import shards

pytestmark = pytest.mark.anywhere
aten = torch.ops.aten
FEATURES = {name: each for name, each in vars(checks).items() if isinstance(each, checks.Feature)}


def checkpointed(function, x):
    return torch.utils.checkpoint.checkpoint(function, x, use_reentrant=False)


def in_fp8(call=lambda layer, x: layer(x)):
    with te.fp8_autocast():
        call(te.Linear(64, 64), randn(grad=True))


def with_fp8_weights():
    with te.fp8_model_init():
        te.Linear(16, 16)


def under_memory_budget(program):
    model = Deep()
    with all_away(model):
        program(model)


USES = {
    "MODULES": lambda: te.Linear(64, 64)(randn()),
    "ATTENTION": lambda: attention_calls.cpu_attention([randn(1, 1, 2, 2)] * 3, False, 1),
    "FP8_TRAINING": in_fp8,
    "FP8_CHECKPOINTS": lambda: in_fp8(checkpointed),
    "FP8_WEIGHTS": with_fp8_weights,
    "FP8_SHARDS": shards.watch_optimizers.__wrapped__,
    "OFFLOADING": lambda: te.get_cpu_offload_context(True),
    "OFFLOADED_BACKWARD": lambda: Hooked(stack(), num_layers=1)(randn()),
    "OFFLOADED_CHECKPOINTS": lambda: checkpointed(Hooked(stack(), num_layers=1), randn()),
    "BYPASSED_CHECKPOINTS": lambda: checkpointed(Hooked(stack(), memory_budget="auto"), randn()),
    "OFFLOADED_WEIGHTS": lambda: Hooked(stack(), offload_weights=True),
    "OFFLOADED_OPTIMIZERS": lambda: Hooked(stack(), memory_budget="auto"),
    "COMPILED_OPTIMIZERS": checks.COMPILED_OPTIMIZERS.require,
    "OPTIMIZER_STATE": lambda: under_memory_budget(
        lambda model: train(model, torch.optim.AdamW(model.parameters()))
    ),
    "RECOMPUTATION": lambda: Hooked(stack(), activation_budget="50%"),
    "TILES": lambda: under_memory_budget(lambda model: model(batch(1024))),
}


def gives(owner, name, change):
    """A change to what one function returns."""

    def apply(patch):
        real = getattr(owner, name)
        patch.setattr(owner, name, lambda *args, **kwargs: change(real(*args, **kwargs)))

    return apply


def becomes(owner, name, value):
    return lambda patch: patch.setattr(owner, name, value, raising=False)


def does_nothing(*_):
    return contextlib.nullcontext()


def step_keeps_its_own_self(patch):
    real = Optimizer.profile_hook_step

    def profile_hook_step(step):
        @functools.wraps(step)
        def wrapper(self, *args, **kwargs):
            return real(lambda _, *args, **kwargs: step(self, *args, **kwargs))(
                self, *args, **kwargs
            )

        return wrapper

    patch.setattr(Optimizer, "profile_hook_step", staticmethod(profile_hook_step))


def hooks_outlast_their_node(patch):
    core, left = torch._C._autograd, []
    push, top = core._push_saved_tensors_default_hooks, core._top_saved_tensors_default_hooks

    def push_for_good(*hooks):
        left.extend([hooks] * (torch._C._current_graph_task_id() >= 0))
        push(*hooks)

    patch.setattr(core, "_push_saved_tensors_default_hooks", push_for_good)
    patch.setattr(core, "_top_saved_tensors_default_hooks", lambda _: top(_) or [None, *left][-1])


def backward_goes_straight_to_the_engine(self):
    ones = (torch.ones_like(self),)
    torch.autograd.graph._engine_run_backward((self,), ones, False, False, (), True, True)


def calls_go_through_the_class(patch):
    def call(self, *args):
        return nn.Module._call_impl(self, *args)

    patch.setattr(nn.Module, "__call__", call)
    patch.setattr(nn.Module, "_wrapped_call_impl", call)


def conversions_loop_over_the_modules(patch):
    def apply(self, convert):
        for each in self.modules():
            real(each, convert, recurse=False)
        return self

    real = nn.Module._apply
    patch.setattr(nn.Module, "_apply", apply)


def loading_goes_another_way(patch):
    real = nn.Module._load_from_state_dict
    patch.setattr(nn.Module, "_load_from_state_dict", lambda *_: None)
    patch.setattr(
        nn.Module,
        "load_state_dict",
        lambda self, state, assign: real(
            self, state, "", {"assign_to_params_buffers": assign}, True, [], [], []
        ),
    )


def storage_objects_are_leaked(patch):
    kept = []
    gives(torch.Tensor, "untyped_storage", lambda storage: kept.append(storage) or storage)(patch)


def selective_checkpoints_use_any_hook(patch):
    def dispatch(self, operator, types, args=(), kwargs=None):
        result = real(self, operator, types, args, kwargs)
        torch._C._autograd._top_saved_tensors_default_hooks(True)[0]._user_hooks[0](result)
        return result

    mode = torch.utils.checkpoint._CachingTorchDispatchMode
    real = mode.__torch_dispatch__
    patch.setattr(mode, "__torch_dispatch__", dispatch)


def reentrant_checkpoints_go_another_way(patch):
    def checkpoint(function, x, use_reentrant, **_):
        if not use_reentrant:
            return real(function, x, use_reentrant=False)
        kind = torch.utils.checkpoint.CheckpointFunction
        return super(kind, kind).apply(function, False, x)

    real = torch.utils.checkpoint.checkpoint
    patch.setattr(torch.utils.checkpoint, "checkpoint", checkpoint)


checkpoints_have_moved = becomes(torch.utils.checkpoint, "__name__", "torch.utils._checkpoint")
CPU_FLASH = aten._scaled_dot_product_flash_attention_for_cpu

# By the first words of the behaviour that each breaks.
CHANGES = {
    "a transform": gives(torch._C, "_are_functorch_transforms_active", lambda _: False),
    "an autograd Function's forward can": gives(torch._C, "_is_fwd_grad_enabled", lambda _: True),
    "an autograd Function's forward and": gives(torch._C, "_current_autograd_node", lambda _: None),
    "autograd numbers": gives(torch.autograd, "_get_sequence_nr", lambda count: count - 1),
    "a Parameter's cast": becomes(torch._C._functions, "ToCopyBackward0", object),
    "each backward": gives(torch._C, "_current_graph_task_id", lambda task: min(task, 0)),
    "a node can tell": gives(torch._C._autograd, "_get_current_graph_task_keep_graph", id),
    "autograd's engine": gives(torch.autograd.graph, "_engine_run_backward", lambda x: x[::-1]),
    "backward and grad": becomes(torch.Tensor, "backward", backward_goes_straight_to_the_engine),
    "saved-tensor hooks": gives(
        torch._C._autograd, "_top_saved_tensors_default_hooks", lambda x: x and x[::-1]
    ),
    "hooks that a node": hooks_outlast_their_node,
    "a checkpoint's hooks": checkpoints_have_moved,
    "a checkpoint's two runs": checkpoints_have_moved,
    "a checkpoint can be": reentrant_checkpoints_go_another_way,
    "a selective checkpoint": selective_checkpoints_use_any_hook,
    "views share": becomes(torch._C._autograd, "_unsafe_set_version_counter", does_nothing),
    "a storage has one": storage_objects_are_leaked,
    "resizing": becomes(torch.UntypedStorage, "resize_", property(lambda _: does_nothing)),
    "a storage counts": gives(torch._C, "_storage_Use_Count", lambda count: count - 1),
    "a tensor counts": gives(torch.Tensor, "_use_count", lambda count: count + 1),
    "a dispatch mode": becomes(torch._C, "_SetExcludeDispatchKeyGuard", does_nothing),
    "an operator's schema": becomes(
        aten.add_.Tensor, "_schema", torch._C.parse_schema("aten::add_(Tensor a) -> Tensor")
    ),
    "an operator can be": becomes(torch._C, "_DisableAutocast", does_nothing),
    "compiled code": lambda patch: patch.setitem(sys.modules, compiler.AOT_WRAPPERS, None),
    "the dispatcher": gives(torch._C, "_dispatch_has_kernel_for_dispatch_key", lambda _: False),
    "a wrapper subclass": gives(torch.Tensor, "_make_wrapper_subclass", lambda _: torch.ones(2)),
    "an assignment": becomes(torch.Tensor, "data", property(torch.Tensor.detach, does_nothing)),
    "a wrapper that is lent": becomes(torch, "_functionalize_unsafe_set", does_nothing),
    "a placeholder": becomes(torch._C, "DispatchKeySet", lambda _: None),
    "a tensor whose class": becomes(torch._C, "DisableTorchFunctionSubclass", does_nothing),
    "optimizers and clipping": becomes(
        sys.modules["torch.optim.optimizer"], "_default_to_fused_or_foreach", does_nothing
    ),
    "the running modules": becomes(nn.Module, "__call__", lambda self, x: self._call_impl(x)),
    "a module's call": calls_go_through_the_class,
    "a module hears": conversions_loop_over_the_modules,
    "a module's moves": loading_goes_another_way,
    "a hook can take over": step_keeps_its_own_self,
    "an optimizer's state": becomes(torch.optim.AdamW, "load_state_dict", does_nothing),
    "a compiled function's": becomes(te._torch.compiled_calls, "_COMPILED", "run_compiled"),
    "an optimizer's step": becomes(Optimizer, "_patch_step_function", does_nothing),
    "the GPU's kernel": becomes(aten._flash_attention_forward, "default", CPU_FLASH.default),
    "the CPU's kernel": gives(CPU_FLASH, "default", lambda pair: (pair[0], pair[1] / math.log(2))),
    "the settings": gives(
        torch._C, "_get_cublas_allow_bf16_reduced_precision_reduction", lambda pair: pair[0]
    ),
}


def unbind():
    for paths in private.PATHS.values():
        for name in paths:
            vars(private).pop(name, None)


@contextlib.contextmanager
def another_torch(change):
    with pytest.MonkeyPatch.context() as patch:
        try:
            change(patch)
            unbind()
            yield
        finally:
            unbind()


def assert_names_the_versions(error):
    assert f"torch {torch.__version__}:" in str(error) and f"torch=={NEWEST_TESTED}" in str(error)


@pytest.mark.parametrize(
    ("name", "claim"), [(name, claim) for name, each in FEATURES.items() for claim in each.checks]
)
def test_a_changed_behaviour_stops_each_feature_that_relies_on_it(name, claim):
    for each in FEATURES.values():
        each.require()
    feature = FEATURES[name]
    (change,) = (each for start, each in CHANGES.items() if claim.startswith(start))
    feature.is_checked = False
    with another_torch(change), pytest.raises(UnsupportedTorchError) as caught:
        USES[name]()
    assert feature.name in str(caught.value) and claim in str(caught.value)
    assert_names_the_versions(caught.value)
    del caught  # torch 2.11's checkpoint keeps its hooks on for as long as the traceback lives
    gc.collect()
    assert_no_hooks()
    feature.require()


def test_a_changed_compiler_stops_no_optimizer_that_compiles_nothing():
    can_be_watched = te._torch.compiled_calls.can_be_watched
    checks.COMPILED_OPTIMIZERS.is_checked = False
    can_be_watched.cache_clear()
    with another_torch(CHANGES["a compiled function's"]):
        USES["OPTIMIZER_STATE"]()
        assert not can_be_watched()
    can_be_watched.cache_clear()


def test_a_refusal_leaves_the_model_as_it_was_and_is_repeated():
    model = stack()
    checks.OFFLOADED_OPTIMIZERS.is_checked = False
    with another_torch(step_keeps_its_own_self):
        for _ in range(2):
            with pytest.raises(UnsupportedTorchError):
                te.enable_offload(model, memory_budget="auto")
        assert not any(each._forward_pre_hooks for each in model.modules())
        loss_of(Hooked(model, num_layers=2)(randn())).backward()  # which does not rely on it


def test_checks_hold_in_any_state_of_the_calling_thread_and_leave_no_trace():
    heard = []
    module, optimizer = nn.modules.module, sys.modules["torch.optim.optimizer"]
    registrations = (
        module.register_module_forward_pre_hook,
        module.register_module_forward_hook,
        optimizer.register_optimizer_step_pre_hook,
        optimizer.register_optimizer_step_post_hook,
    )

    def check_all(x):
        for each in FEATURES.values():
            each.is_checked = False
            each.require()
        return x

    random_state, threads = torch.get_rng_state(), threading.active_count()
    with contextlib.ExitStack() as around:
        for register in registrations:
            around.enter_context(register(lambda *call: heard.append(call)))
        around.enter_context(torch.utils.checkpoint.set_checkpoint_debug_enabled(True))
        with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
            torch.vmap(check_all)(torch.ones(1))
        assert not heard
        torch.optim.SGD([nn.Parameter(nn.Identity()(torch.ones(1)))]).step()
        assert len(heard) == 4
    assert torch.equal(torch.get_rng_state(), random_state) and threading.active_count() <= threads


def test_checks_in_the_middle_of_a_forward_leave_autocasts_cache_alone():
    """A weight that was cast twice would have its two gradients rounded apart."""
    weight, x = nn.Parameter(randn(4, 4)), randn(4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        before = x @ weight
        for each in FEATURES.values():
            each.is_checked = False
            each.require()
        after = x @ weight
    assert before.grad_fn.next_functions[1][0] is after.grad_fn.next_functions[1][0]


def test_each_private_name_exists():
    for purpose, paths in private.PATHS.items():
        if torch.version.cuda or "GPU" not in purpose:
            assert all(getattr(private, name) is not None for name in paths)


def test_a_name_that_is_gone_is_named():
    with (
        another_torch(lambda patch: patch.delattr(torch._C, "_is_any_autocast_enabled")),
        pytest.raises(
            UnsupportedTorchError, match="no torch._C._is_any_autocast_enabled"
        ) as caught,
    ):
        te.Linear(64, 64)(randn())
    assert_names_the_versions(caught.value)


def test_the_package_imports_with_no_private_name_and_then_binds_only_what_it_uses():
    run_python(
        "-c",
        f"""
import sys, torch
from unittest import mock

class Without:
    def __init__(self, real): self.real = real
    def __getattr__(self, name):
        if name[0] == "_" and "transformer_engine" in sys._getframe(1).f_globals["__name__"]:
            raise SystemExit(f"the import looked up {{name}}")
        return getattr(self.real, name)

with (
    mock.patch("pkgutil.resolve_name", side_effect=AttributeError),
    mock.patch.object(torch, "_C", Without(torch._C)),
    mock.patch.object(torch.ops, "aten", Without(torch.ops.aten)),
):
    import transformer_engine.pytorch as te
del torch._C._storage_Use_Count
layer = te.LayerNormMLP(16, 16)
layer(torch.ones(2, 16)).sum().backward()
try:
    te.enable_offload(torch.nn.Sequential(layer, layer), layers=[layer])
except RuntimeError as error:
    assert "offloading on torch" in str(error) and {NEWEST_TESTED!r} in str(error)
else:
    raise SystemExit("no error")
assert "torch._dynamo" not in sys.modules

# The modules are still opaque to the compiler, in its public way.
seen, x = [], torch.ones(2, 16)
with mock.patch.object(te.module.saved, "_declare"), mock.patch.object(
    te.cpu_offload, "current_recorder", lambda _: seen.append(torch.compiler.is_compiling())
):
    assert torch.equal(torch.compile(layer, backend="eager")(x), layer(x))
assert seen == [False, False]
""",
    )


def test_no_check_imports_the_compiler_before_torch_has():
    run_python(
        "-c",
        """
import sys, torch, transformer_engine.pytorch as te
with te.fp8_model_init():
    model = torch.nn.Sequential(*(te.Linear(512, 512) for _ in range(3)))
te.enable_offload(model, memory_budget="auto", recompute=False)
with te.fp8_autocast():
    model(torch.ones(128, 512)).sum().backward()
te.get_cpu_offload_context(True, activation_budget="50%")
te._torch.checks.TILES.require()
assert "torch._dynamo" not in sys.modules
""",
    )


def called_from(module, function):
    """Calls it from a frame that belongs to that module."""
    return types.FunctionType((lambda f: f()).__code__, {"__name__": module})(function)


@pytest.mark.parametrize(
    "caller", [each for each in callers.KNOWN if "remade" not in each.path], ids=lambda c: c.path
)
def test_a_caller_that_is_gone_raises_only_while_its_library_is_calling(caller, monkeypatch):
    pytest.importorskip(caller.path.split(".")[0])
    module, _, attributes = caller.path.partition(":")
    owner, _, name = attributes.rpartition(".")
    owner = private.find(f"{module}:{owner}", "")
    ask = functools.partial(callers._frame_of, [caller])
    assert called_from(caller.library, ask) is None
    for holder in getattr(owner, "__mro__", [owner]):
        if name in vars(holder):
            monkeypatch.delattr(holder, name)
    assert ask() is None
    with pytest.raises(UnsupportedTorchError, match=re.escape(caller.purpose)):
        called_from(caller.library, ask)


def test_a_caller_is_still_known_when_it_is_renamed_or_wrapped(monkeypatch):
    real = nn.Module._load_from_state_dict
    monkeypatch.setattr(real, "__code__", real.__code__.replace(co_name="_load_own_state"))
    monkeypatch.setattr(nn.Module, "_load_from_state_dict", lambda *call: real(*call))
    with te.fp8_model_init():
        layer = te.Linear(16, 16, bias=False, device="meta")
    layer.load_state_dict({"weight": randn(16, 16)}, strict=False, assign=True)
    assert isinstance(layer.weight, te.Float8Tensor)


def test_the_tested_releases_are_the_same_everywhere():
    oldest, newest = (each.removesuffix(".0") for each in (OLDEST_TESTED, NEWEST_TESTED))
    places = {
        "qa/newest/requirements.txt": f"torch=={NEWEST_TESTED}\n",
        "qa/environment.sh": f"oldest_torch={OLDEST_TESTED}\n",
        "setup.py": f'"torch>={oldest}"',
        "README.md": f"torch {oldest} to {newest}",
    }
    assert [name for name, text in places.items() if text not in (ROOT / name).read_text()] == []
