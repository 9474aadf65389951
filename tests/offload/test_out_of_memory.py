"""The note on an out-of-memory error: where it arose, what held the memory, and what to try."""

import gc
import re
import traceback

import pytest
import torch

import transformer_engine.pytorch as te
from tests.offload.shapes import GIB, LanguageModel
from tests.support import Hooked, Offloaded, randn, stack
from transformer_engine.pytorch.offload.platform.device import CudaDevice

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.filterwarnings("ignore:Offloading is on", "ignore:The room on the device"),
]


def notes_of(call, kind=torch.OutOfMemoryError):
    """As the user reads them."""
    with pytest.raises(kind) as caught:
        call()
    text = "".join(traceback.format_exception_only(caught.value))
    return text.split("transformer_engine: memory ran out ")[1:]


def run_out(*_):
    raise torch.OutOfMemoryError("out of memory")


@pytest.mark.parametrize("via", [Offloaded, Hooked])
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("goal", "remedy"),
    [
        ({"num_layers": 1}, "num_layers"),
        ({"activation_budget": "1GiB"}, "Lower activation_budget"),
        ({"max_slowdown": 0.1}, "Raise max_slowdown"),
        ({"activation_budget": "auto"}, "Run the step again"),
    ],
)
def test_one_note_names_the_layer_and_the_goal_s_remedy(via, direction, goal, remedy):
    model = stack()
    runner, linear = via(model, **goal), model[2].mlp[0]
    add = linear.register_forward_hook if direction == "forward" else linear.weight.register_hook
    hook = add(run_out)
    (note,) = notes_of(lambda: runner(randn()).sum().backward())
    assert note.startswith(f"in the {direction} of layer 2.") and remedy in note
    hook.remove()
    runner(randn()).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_other_errors_and_other_models_get_no_note():
    gc.collect()  # earlier tests' graphs
    model, other = stack(), stack()
    te.enable_offload(model)
    (kept := model(randn()).sum()).backward(retain_graph=True)
    other[0].norm.weight.register_hook(run_out)
    assert notes_of(lambda: other(randn()).sum().backward()) == []
    assert notes_of(lambda: kept + model(randn(4, 3)), RuntimeError) == []


@pytest.mark.parametrize("failing", [0, 1])
def test_of_two_models_the_one_that_failed_writes_the_note(failing):
    models = stack(), stack()
    goals = {"activation_budget": "1GiB"}, {"max_slowdown": 0.1}
    for model, goal in zip(models, goals):
        te.enable_offload(model, **goal)
    models[failing][1].mlp[0].weight.register_hook(run_out)
    (note,) = notes_of(lambda: models[failing](models[1 - failing](randn())).sum().backward())
    assert "of layer 1." in note and ("Raise max_slowdown" in note) == bool(failing)


@pytest.mark.simulated
@pytest.mark.usefixtures("small_device")
class TestOnAFullDevice:
    @staticmethod
    def gib(note, what):
        number, unit = re.search(rf"([\d.]+) ([GM])iB  {what}", note).groups()
        return float(number) / (1 if unit == "G" else 1024)

    def test_saved_tensors_are_told_from_what_was_there_before(self):
        model = LanguageModel()
        ballast = torch.empty(2 * GIB, dtype=torch.uint8, device="cuda")
        before = torch.cuda.memory_allocated() / GIB
        te.enable_offload(model, activation_budget="20GiB", recompute=False)
        (note,) = notes_of(lambda: model(16384))
        assert self.gib(note, "there before") == pytest.approx(before, abs=0.1)
        assert 5 < self.gib(note, "saved by the layers") < 8 - ballast.nbytes / GIB
        assert "less state" not in note

    @pytest.mark.parametrize(("tokens", "where"), [(65536, "in forward"), (45056, "in backward")])
    def test_a_loss_that_is_too_large(self, tokens, where):
        model = LanguageModel()
        te.enable_offload(model, activation_budget="auto")
        (note,) = notes_of(lambda: model(tokens).backward())
        assert note.startswith(where) and "memory_budget='auto'" in note
        assert self.gib(note, "allocated since") + self.gib(note, "left for") > 6.5
        (again,) = notes_of(lambda: model(tokens).backward())
        assert "Run the step again" in note and "Run the step again" not in again

    def test_state_that_fills_the_device(self):
        model = LanguageModel()
        model.head.register_forward_hook(lambda module, args, logits: logits.cumsum(0))
        state = torch.empty(7 * GIB, dtype=torch.uint8, device="cuda")
        te.enable_offload(model)
        (note,) = notes_of(lambda: model(65536))
        assert "optimizer with less state" in note
        assert self.gib(note, "there before") > state.nbytes / GIB

    def test_a_frozen_model_is_not_told_to_train_less(self):
        model = LanguageModel().requires_grad_(False)
        model.layers[3].register_forward_hook(run_out)
        _other = torch.empty(7 * GIB, dtype=torch.uint8, device="cuda")
        te.enable_offload(model)
        (note,) = notes_of(lambda: model(64))
        tries = note.partition("To try:")[2]
        assert "not this model's" in tries
        assert not re.search("less state|fewer parameters|exact=False|logits", tries)

    @pytest.mark.parametrize(
        ("options", "trains", "advised"),
        [
            ({}, True, {"exact=False", "all the logits"}),
            ({}, False, {"all the logits"}),
            ({"exact": False}, True, {"all the logits"}),
            ({"recompute": False}, True, {"recompute=False"}),
            ({"activation_budget": "auto"}, True, {"memory_budget='auto'"}),
        ],
    )
    def test_an_argument_is_advised_only_if_it_can_help(self, options, trains, advised):
        model = LanguageModel(depth=2, words=64000).requires_grad_(trains)
        model.head.register_forward_hook(lambda module, args, logits: logits.cumsum(0))
        te.enable_offload(model, **options)
        (note,) = notes_of(lambda: model(65536))
        pattern = "exact=False|recompute=False|memory_budget='auto'|all the logits|less state"
        assert set(re.findall(pattern, note)) == advised

    @pytest.mark.parametrize("variable", [None, "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
    def test_expandable_segments_are_advised_only_if_they_are_off(self, variable, monkeypatch):
        model = stack()
        model[1].register_forward_hook(run_out)
        te.enable_offload(model)
        usage = CudaDevice.usage
        monkeypatch.setattr(CudaDevice, "usage", lambda own: usage(own)._replace(stranded=GIB // 2))
        if variable:
            monkeypatch.setenv(variable, "max_split_size_mb:512, expandable_segments:True")
        (note,) = notes_of(lambda: model(randn()))
        assert "in pieces" in note and ("expandable_segments" in note) == (variable is None)


@pytest.mark.parametrize(
    "goal", [{"num_layers": 3}, {"num_layers": 4}, {"activation_budget": 0}], ids=str
)
def test_a_limit_that_cannot_be_tightened_is_left_out(goal):
    model = stack()
    model[2].mlp.register_forward_hook(run_out)
    te.enable_offload(model, **goal)
    (note,) = notes_of(lambda: model(randn()))
    assert not re.search("Raise|Lower", note) and "memory_budget='auto'" in note


@pytest.mark.parametrize(
    ("rows", "trains", "advice"),
    [
        (1, True, "Use a shorter sequence than this one, of 256 tokens."),
        (4, True, "Use fewer tokens in a batch, with gradient accumulation to make up for it."),
        (4, False, "Use fewer tokens in a batch."),
    ],
)
def test_accumulation_is_advised_only_for_a_batch_that_can_be_split(rows, trains, advice):
    model = stack()
    model[2].mlp.register_forward_hook(run_out)
    te.enable_offload(model)
    with torch.set_grad_enabled(trains):
        (note,) = notes_of(lambda: model(randn(rows, 256, 64)))
    assert note.rstrip().endswith(advice) and "all the logits" not in note
