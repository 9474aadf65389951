"""Runs the samples in the README and the manual, as they are printed, and the examples.

No sample can be left out: a block or a command that no test here takes is itself a failure.
"""

import ast
import os
import re
import shutil

import pytest

from tests import ranks
from tests.manual import hub
from tests.manual.pages import PAGES, blocks_of, commands_of, programs_of
from tests.support import ROOT, run_python, simcuda, write_script

FIRST_PAGES = "README.md", "guide.md"
RUN_PAGE = ROOT / "tests/manual/run_page.py"
COMMANDS = [(page, words) for page in PAGES for words in commands_of(page)]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hub")
    hub.write_all(directory)
    return directory


@pytest.fixture
def run_offline(stand_ins, tmp_path):
    """Runs Python in a directory where the hub's names are local folders."""
    shutil.copytree(stand_ins, tmp_path, dirs_exist_ok=True)
    caches = {"HF_HOME": str(tmp_path / "cache")}
    return lambda *arguments: run_python(*arguments, cwd=tmp_path, **hub.OFFLINE, **caches)


def blocks_that_ran(output):
    return [int(line) for line in re.findall(r"^ran line (\d+)$", output, re.M)]


# Python


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[] if page.name in FIRST_PAGES else pytest.mark.long)
        for page in PAGES
        if programs_of(page)
    ],
)
def test_a_pages_python_runs_in_order(page, run_offline):
    ran = blocks_that_ran(run_offline(RUN_PAGE, page))
    assert ran == [block.line for block in programs_of(page)]


@pytest.mark.simulated
def test_the_readmes_sample_trains_a_model_that_is_larger_than_the_gpu(run_offline, tmp_path):
    folder = tmp_path / "Qwen/Qwen3-14B"
    hub.write_model(folder, layers=12, width=512)
    mib = 32
    assert (folder / "model.safetensors").stat().st_size > mib * 2**20
    assert blocks_that_ran(run_offline(RUN_PAGE, ROOT / "README.md", mib))
    assert list(tmp_path.glob("out/checkpoint-*/adapter_model.safetensors"))


# Commands


@pytest.mark.cpu  # the demo picks a model for a real GPU, which is too large for the simulator
def test_the_te_offload_commands_run(run_offline, tmp_path):
    """They share a process, since importing transformers takes longer than most of them."""
    commands = sorted({tuple(words[1:]) for _, words in COMMANDS if words[0] == "te-offload"})
    assert {words[0] for words in commands} >= {"demo", "doctor"}
    script = f"""
        from transformer_engine.cli.main import main
        if __name__ == "__main__":
            for words in {commands}:
                assert main(words) == 0, words
    """
    run_offline(write_script(tmp_path, script))


@pytest.mark.long
@pytest.mark.parametrize(
    ("page", "words"),
    [pytest.param(*each, id=each[1][-1]) for each in COMMANDS if each[1][0] == "torchrun"],
)
def test_a_program_for_several_ranks_runs(page, words, tmp_path):
    _, option, count, name = words
    assert option == "--nproc-per-node"
    (block,) = [block for block in blocks_of(page) if block.file_name == name]
    # Each simulated rank has a device of its own, and each of those is number 0.
    start = "import os; os.environ['LOCAL_RANK'] = '0'\n" if simcuda else ""
    (tmp_path / name).write_text(start + block.code)
    ranks.torchrun(int(count), tmp_path / name)


def fault_in_a_command(page, words):
    """Checks the commands that no test here can run, as far as that can be done without them.

    Those install the package, run the tests themselves, or are benchmarks that take minutes.
    """
    if words[0] in ("te-offload", "torchrun"):  # the two tests above run these
        return None
    if words[:2] in (["pip", "install"], ["pip", "uninstall"]):
        extras = re.findall(r"\.\[(\w+)\]", " ".join(words))
        known = (ROOT / "setup.py").read_text()
        return next((f"no extra {each}" for each in extras if f'"{each}": [' not in known), None)
    if words[0] == "export" or words == ["source", ".venv/bin/activate"]:
        return None
    folder = ROOT / "benchmarks" if page.name == "performance.md" else ROOT
    paths = [
        word for word in words if word.endswith(".py") or re.match(r"(\.\./)?(qa|tests)/", word)
    ]
    if words[0] not in ("python", "pytest", *paths) or not paths:
        return "no test knows this command"
    if missing := [path for path in paths if not (folder / path).exists()]:
        return f"no file {missing[0]}"
    if words[0] in paths and not os.access(folder / words[0], os.X_OK):
        return "not executable"
    if paths[-1].endswith(".py") and "pytest" not in words:
        source = (folder / paths[-1]).read_text()
        options = [word for word in words[words.index(paths[-1]) :] if word.startswith("--")]
        return next((f"no option {each}" for each in options if f'"{each}"' not in source), None)
    return None


def looks_like_code(text):
    if re.search(r"^(\$ |>>> )?(te-offload \w|pip |python |torchrun |qa/)", text, re.M):
        return True
    try:
        return any(isinstance(node, ast.Call | ast.Assign) for node in ast.walk(ast.parse(text)))
    except SyntaxError:
        return bool(re.search(r"^(>>> |import \w|from \S+ import )", text, re.M))


def faults_in(page):
    commands = commands_of(page)
    started = {words[-1] for words in commands if words[0] == "torchrun"}
    for block in blocks_of(page):
        if block.language not in ("python", "sh", "text", "{toctree}", "{eval-rst}"):
            yield f"line {block.line}: mark it python or sh to have it run, or text if it is output"
        elif block.language == "text" and looks_like_code(block.code):
            yield f"line {block.line}: code that is marked as text"
        elif block.language == "{eval-rst}" and re.search(r"code(-block)?::|::\n", block.code):
            yield f"line {block.line}: code inside reStructuredText"
        elif block.file_name and block.file_name not in started:
            yield f"line {block.line}: no command starts {block.file_name}"
    for words in commands:
        if fault := fault_in_a_command(page, words):
            yield f"{' '.join(words)}: {fault}"
    if "<pre" in page.read_text():
        yield "code inside HTML"


@pytest.mark.anywhere
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_sample_escapes_the_tests(page):
    assert list(faults_in(page)) == []


@pytest.mark.anywhere
@pytest.mark.parametrize(
    "text",
    [
        "```py\nx = 1\n```",
        "```\nx = 1\n```",
        "```bash\nte-offload doctor\n```",
        "Run:\n\n    x = 1",
        "- An item\n\n  ~~~python3\n  x = 1\n  ~~~",
        "```text\nmodel.train()\n```",
        "```text\n$ te-offload doctor\n```",
        "```python\n# never_started.py\nx = 1\n```",
        "```{eval-rst}\n.. code-block:: python\n\n   x = 1\n```",
        "```sh\naccelerate launch train.py\n```",
        "```sh\npython benchmarks/gone.py\n```",
        "```sh\npython benchmarks/desktop.py --gone\n```",
        "```sh\npip install '.[gone]'\n```",
    ],
)
def test_a_sample_that_would_be_skipped_is_found(text, tmp_path):
    (page := tmp_path / "page.md").write_text(text + "\n")
    assert list(faults_in(page))


# Examples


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
