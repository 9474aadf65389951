"""Warnings name the user's own line, whatever library or thread they arise in."""

import inspect
import re
import threading
import warnings

import pytest
import torch

import transformer_engine.pytorch as te
from tests.offload.state import Deep, all_away, batch
from tests.support import ROOT, randn, stack
from transformer_engine.pytorch._torch import user_frames


def library(path="/env/lib/site-packages/trainer.py", name="trainer"):
    """Returns a function that warns, from a module that seems to be at this path."""
    names = {"__name__": name, "warn": user_frames.warn}
    exec(compile("def call(*_):\n    warn('careful')", path, "exec"), names)
    return names["call"]


def place(caught):
    (warning,) = caught
    return warning.filename, warning.lineno


def lines_back(count):
    return __file__, inspect.currentframe().f_back.f_lineno - count


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/env/lib/site-packages/anything/loop.py", "anything.loop"),
        ("/usr/lib/python3/dist-packages/other.py", "other"),
        ("/home/me/clone/src/transformers/trainer.py", "transformers.trainer"),
        ("<eval_with_key>.3", "graph"),
        (threading.__file__, "threading"),
    ],
)
def test_libraries_are_passed_over(path, name):
    with pytest.warns(UserWarning, match="careful") as caught:
        library(path, name)()
    assert place(caught) == lines_back(1)


@pytest.mark.parametrize(
    ("path", "name"), [("/home/me/torch_tools.py", "torch_tools"), ("<stdin>", "__main__")]
)
def test_the_users_own_modules_and_prompt_are_not(path, name):
    with pytest.warns(UserWarning, match="careful") as caught:
        library(path, name)()
    assert place(caught) == (path, 2)


def test_a_warning_in_backward_names_the_call_of_backward():
    x = randn(grad=True) * 2
    x.register_hook(library())
    with pytest.warns(UserWarning, match="careful") as caught:
        x.sum().backward()
    assert place(caught) == lines_back(1)


def test_even_if_that_call_is_not_on_the_main_thread():
    x = randn(grad=True) * 2
    x.register_hook(library())
    thread = threading.Thread(target=lambda: x.sum().backward())
    with pytest.warns(UserWarning, match="careful") as caught:
        thread.start()
        thread.join()
    assert place(caught) == lines_back(4)


def test_a_workers_warning_names_the_line_that_waits_for_it():
    thread = threading.Thread(target=library())
    with pytest.warns(UserWarning, match="careful") as caught:
        thread.start(), thread.join()
    assert place(caught) == lines_back(1)


def test_the_engines_warning_names_the_line_and_can_be_filtered_by_our_module():
    def train():
        model = stack()
        with te.enable_offload(model, num_layers=1):
            model(randn(4, 64)).sum().backward()

    with pytest.warns(UserWarning, match="frees nothing") as caught:
        train()
    assert place(caught) == lines_back(4)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", module="transformer_engine")
        train()


def test_a_warning_in_the_optimizers_step_names_that():
    model = Deep(depth=3)
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.warns(UserWarning, match="TB a day") as caught, all_away(model, host_budget=0):
        for _ in range(3):
            model(batch()).backward()
            optimizer.step()
    assert place([each for each in caught if "TB a day" in str(each.message)]) == lines_back(1)


@pytest.mark.anywhere
def test_no_file_warns_in_another_way():
    sources = (ROOT / "transformer_engine").rglob("*.py")
    warning = [path.name for path in sources if re.search(r"warnings\.warn", path.read_text())]
    assert warning == ["user_frames.py"]
