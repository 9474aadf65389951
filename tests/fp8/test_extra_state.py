import collections
import copy
import dataclasses
import enum
import functools
import io
import os
import pathlib
import pickle
import sys
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp

import transformer_engine.pytorch as te
from tests.support import DEVICE, ROOT, assert_same, gpt_layer, randn
from transformer_engine.common.recipe import DelayedScaling


def as_tensor(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def as_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return file


def upstream_state(**changes):
    return {
        "scale_fwd": torch.tensor([2.0, 4.0, 1.0]),
        "amax_history_fwd": torch.arange(12.0).view(4, 3),
        "scale_bwd": torch.tensor([8.0, 1.0]),
        "amax_history_bwd": torch.ones(4, 2),
        "extra_fp8_variables": {"num_gemms": 1, "fp8_max_fwd": 448.0},
    } | changes


def test_what_is_written_is_upstreams_pickled_dict():
    module = te.LayerNormMLP(16, 16)
    assert_same(module.get_extra_state(), torch.empty(0, dtype=torch.uint8))
    with te.fp8_autocast(
        fp8_recipe=DelayedScaling(amax_history_len=5, amax_compute_algo=lambda h: h[0])
    ):
        module(randn(16, 16))
    state = pickle.loads(bytes(module.get_extra_state().tolist()))
    assert state.keys() == upstream_state(recipe=None).keys()
    assert state["recipe"].amax_history_len == 5
    assert (state["amax_history_fwd"].shape, state["scale_bwd"].shape) == ((5, 6), (4,))


@pytest.mark.parametrize(
    "payload",
    [
        as_file(
            upstream_state(scale_inv_fwd=torch.ones(3), global_fp8_buffer={"key": [torch.ones(3)]})
        ),
        as_tensor(pickle.dumps(upstream_state(recipe=DelayedScaling()))),
    ],
    ids=["1.x", "2.x"],
)
def test_upstreams_scales_load_and_adapt_to_the_recipe(payload):
    module = te.Linear(16, 16)
    module.load_state_dict(module.state_dict() | {"_extra_state": payload})
    assert module.fp8_meta["scaling_fwd"].scale.tolist() == [2, 4, 1]
    with te.fp8_autocast(fp8_recipe=DelayedScaling(amax_history_len=2)):
        module(torch.zeros(16, 16, device=DEVICE))
    assert module.fp8_meta["scaling_fwd"].scale[0].item() == pytest.approx(448 / 9)


@pytest.mark.parametrize(
    "payload",
    [None, as_file(None), as_tensor(pickle.dumps(None)), torch.empty(0, dtype=torch.uint8)],
)
def test_every_form_of_no_state_resets_the_scales(payload):
    module = te.Linear(16, 16)
    with te.fp8_autocast():
        module(randn(16, 16))
    module.set_extra_state(payload)
    assert module.fp8_meta == {}


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Cluttered(DelayedScaling):
    def __post_init__(self):
        self.things = [Colour.RED, torch.bfloat16, pathlib.Path("."), {1}, torch.device("cpu")]
        self.things += [collections.defaultdict(list, a=[1]), collections.deque([1]), Colour]
        self.things += [functools.partial(torch.amax, dim=0), torch.nn.Linear(2, 2).half()]


def remade(margin):
    return Remade(margin)


class Remade(DelayedScaling):
    def __reduce__(self):
        return remade, (self.margin,)


class RemadeInPart(DelayedScaling):
    def __reduce__(self):
        return functools.partial(RemadeInPart, self.margin), ()


@dataclasses.dataclass(slots=True)
class Slotted(DelayedScaling):
    pass


class Locked(DelayedScaling):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


def local_subclass():
    class Local(DelayedScaling):
        pass

    return Local()


def after_a_step(recipe=None, make=lambda: te.LayerNormMLP(16, 16)):
    module = make()
    with te.fp8_autocast(fp8_recipe=recipe):
        y = module(randn(16, 16))
    y.sum().backward()
    return module


def scales(module):
    histories = (module.fp8_meta.get(f"scaling_{way}") for way in ("fwd", "bwd"))
    return [[each.scale.cpu(), each.amax_history.cpu()] for each in histories if each]


@pytest.mark.parametrize(
    "make_recipe", [Cluttered, Remade, RemadeInPart, Slotted, Locked, local_subclass]
)
def test_state_written_under_any_subclass_loads(make_recipe):
    source, target = after_a_step(make_recipe()), te.LayerNormMLP(16, 16)
    target.load_state_dict(source.state_dict())
    assert_same(scales(target), scales(source))


def test_the_recipes_class_is_kept_but_need_not_exist_where_it_is_read():
    data = bytes(after_a_step(Cluttered()).get_extra_state().tolist())
    assert type(pickle.loads(data)["recipe"]) is Cluttered
    absent = b"z" * len(__name__)
    module = te.LayerNormMLP(16, 16)
    module.set_extra_state(as_tensor(data.replace(__name__.encode(), absent)))
    assert scales(module) and absent.decode() not in sys.modules


def replaced_loader(data):
    raise AssertionError("it ran")


def test_state_loads_though_a_client_has_replaced_torchs_loader(monkeypatch):
    """Megatron does so on import, and every tensor that is pickled afterwards names its loader."""
    monkeypatch.setattr(torch.storage, "_load_from_bytes", replaced_loader)
    source, target = after_a_step(), te.LayerNormMLP(16, 16)
    target.load_state_dict(source.state_dict())
    assert_same(scales(target), scales(source))


def test_nothing_inside_a_recipe_runs(tmp_path):
    class MakesADirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    recipe, module = DelayedScaling(), te.Linear(4, 4)
    recipe.surprise = MakesADirectory()
    module.set_extra_state(as_tensor(pickle.dumps(upstream_state(recipe=recipe))))
    assert scales(module)[0][0].tolist() == [2, 4, 1] and not (tmp_path / "made").exists()


def test_scales_that_were_loaded_for_inference_can_be_trained():
    module = te.LayerNormMLP(16, 16)
    state = after_a_step().get_extra_state()
    with torch.inference_mode():
        module.set_extra_state(state)
    assert scales(after_a_step(make=lambda: module))[0][1][-2:, 0].all()


STAGES = {
    "fresh": lambda: te.LayerNormMLP(16, 16),
    "trained": after_a_step,
    "shorter history": lambda: after_a_step(DelayedScaling(amax_history_len=3)),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("saved", STAGES)
@pytest.mark.parametrize("loaded", STAGES)
@pytest.mark.parametrize("in_place", [False, True])
def test_a_distributed_checkpoint_loads_into_a_model_at_any_stage(
    saved, loaded, in_place, tmp_path
):
    source, target = STAGES[saved](), STAGES[loaded]()
    dcp.save({"model": source.state_dict()}, checkpoint_id=tmp_path)
    state = {"model": target.state_dict() if in_place else copy.deepcopy(target.state_dict())}
    dcp.load(state, checkpoint_id=tmp_path)
    if not in_place:
        target.load_state_dict(state["model"])
    assert_same([scales(target), target.fc1_weight], [scales(source), source.fc1_weight])


def test_missing_and_surplus_keys_pass_a_strict_load():
    source, target = gpt_layer(16), gpt_layer(16)
    state = {key: value for key, value in source.state_dict().items() if "_extra" not in key}
    state["self_attention.core_attention.fused_attention._extra_state"] = as_file(None)
    state["self_attention._extra_state"] = None
    target.load_state_dict(state, strict=True)
    assert_same(target.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    "wrap", [lambda s: as_tensor(pickle.dumps(s)), as_file], ids=["2.x", "1.x"]
)
def test_a_payload_runs_no_code(wrap, tmp_path):
    class MakesADirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    class LoadsItFromBytes:
        def __reduce__(self):
            return torch.storage._load_from_bytes, (as_file(MakesADirectory()).getvalue(),)

    for value in (MakesADirectory(), LoadsItFromBytes()):
        with pytest.raises(ValueError, match="damaged"):
            te.Linear(4, 4).set_extra_state(wrap(upstream_state(recipe=value)))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "payload",
    [
        as_tensor(pickle.dumps(upstream_state())[:-40]),
        as_tensor(pickle.dumps(upstream_state(scale_fwd=torch.ones(6)))),
        as_tensor(pickle.dumps(upstream_state(scale_bwd=torch.zeros(2)))),
        as_tensor(pickle.dumps({"something": "else"})),
        torch.ones(4),
        "text",
    ],
)
def test_a_damaged_payload_is_named_and_loses_nothing(payload):
    module = te.Linear(4, 4)
    module.set_extra_state(as_file(upstream_state()))
    with pytest.raises(ValueError, match="delete the keys"):
        module.set_extra_state(payload)
    assert module.fp8_meta["scaling_fwd"].scale.tolist() == [2, 4, 1]


def test_a_checkpoint_from_release_0_1_keeps_loading():
    """Never regenerate this file: it stands for what users have stored."""
    stored = torch.load(ROOT / "tests/data/fp8_checkpoint_0.1.pt", map_location=DEVICE)
    with te.fp8_model_init():
        module = te.LayerNormMLP(16, 32)
    module.load_state_dict(stored["state_dict"])
    assert_same(module.fc1_weight.dequantize(), stored["fc1_weight"])
    for name, tensors in stored["scaling"].items():
        history = module.fp8_meta[name]
        assert_same([history.scale.to(DEVICE), history.amax_history.to(DEVICE)], tensors)
    with te.fp8_autocast(fp8_recipe=DelayedScaling(amax_history_len=4)):
        torch.testing.assert_close(module(stored["x"]), stored["y"], atol=1e-3, rtol=1e-2)


@pytest.mark.cpu
def test_a_whole_module_and_state_under_a_subclass_from_release_0_1_keep_loading():
    """Never regenerate this file either."""
    stored = torch.load(ROOT / "tests/data/fp8_module_0.1.pt", weights_only=False)
    module = stored["module"]
    with te.fp8_autocast(fp8_recipe=DelayedScaling(amax_history_len=4)):
        y = module(stored["x"])
    torch.testing.assert_close(y, stored["y"], atol=1e-4, rtol=1e-2)
    module.set_extra_state(None)
    after_a_step(make=lambda: module)
    module.set_extra_state(stored["under_a_subclass"])
    assert_same(scales(module), stored["its_scales"])


def dealt_out_and_joined(first, together, count):
    """What Megatron gives a module of ``count`` experts, from an earlier release's of ``together``.

    Each scale is a number that says whose it is.
    """
    state = {"extra_fp8_variables": {"num_gemms": count, "num_gemms_when_saved": together}}
    for way, slots in (("fwd", 3), ("bwd", 2)):
        modules = (1.0 + torch.arange(8 * slots)).view(-1, slots, together)
        shares = [modules[n // together, :, n % together] for n in range(first, first + count)]
        scale = state[f"scale_{way}"] = torch.stack(shares, 1).flatten()
        state[f"amax_history_{way}"] = torch.stack([scale, 2 * scale])
    return as_tensor(pickle.dumps(state))


@pytest.mark.parametrize(("together", "count"), [(1, 4), (2, 2), (2, 4), (4, 4)])
def test_stored_experts_keep_their_scales_in_a_module_that_has_their_whole_group(together, count):
    module = te.GroupedLinear(count, 16, 16)
    module.set_extra_state(dealt_out_and_joined(4, together, count))
    for way, slots in (("fwd", 3), ("bwd", 2)):
        history = module.fp8_meta[f"scaling_{way}"]
        expected = 1.0 + torch.arange(4 * slots, (4 + count) * slots)
        assert_same([history.scale, history.amax_history[1]], [expected, 2 * expected])


def test_stored_experts_start_afresh_in_a_module_that_has_part_of_their_group():
    module = te.GroupedLinear(2, 16, 16)
    with pytest.warns(UserWarning, match="for 4 experts"):
        module.set_extra_state(dealt_out_and_joined(2, 4, 2))
    assert "scaling_fwd" not in module.fp8_meta
