"""Runs the Python in the README and the manual, page by page, and the examples."""

import re

import pytest

from tests.support import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FIRST_PAGES = "README.md", "getting-started.md"
SAMPLES = {
    page.name: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S) for page in PAGES
}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(name, marks=[] if name in FIRST_PAGES else pytest.mark.long)
        for name, samples in SAMPLES.items()
        if samples
    ],
)
def test_a_pages_samples_run_in_order(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(SAMPLES[page]))
    run_python(tmp_path / "page.py", cwd=tmp_path)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("budget.py", "layernorm_mlp.fc1_out"),
        ("distilgpt2.py", "The best way to train a large model is to"),
        pytest.param("full_finetune.py --steps 2", "bitwise equal", marks=pytest.mark.cpu),
        pytest.param("finetune_smollm2.py", "bitwise equal", marks=pytest.mark.cuda),
        pytest.param("finetune_smollm2.py --lora", "bitwise equal", marks=pytest.mark.cpu),
    ],
)
def test_example(command, expected):
    name, *arguments = command.split()
    assert expected in run_python(ROOT / "examples" / name, *arguments)


@pytest.mark.anywhere
def test_the_other_examples_have_tests_of_their_own():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert [path.name for path in (ROOT / "examples").glob("*.py") if path.name not in tests] == []
