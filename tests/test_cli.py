import codecs
import re
import sys

import pytest

from transformer_engine.cli import gpt, text
from transformer_engine.cli.main import main

PROSE = "Déjà vu, señor.\nA second line.\n"


@pytest.fixture
def small(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("FOR_CPU", "FOR_GPU"):
        monkeypatch.setattr(gpt, name, gpt.Size(5, 64, 2, 64, 16, 1e-2))
    deterministic = gpt.torch.are_deterministic_algorithms_enabled()
    yield
    gpt.torch.use_deterministic_algorithms(deterministic)


@pytest.mark.parametrize(
    "flags",
    [[], pytest.param(["--fp8", "--text", "short text.txt"], marks=pytest.mark.long)],
    ids=["default", "fp8"],
)
def test_the_demos_losses_are_identical_and_fall(flags, small, tmp_path, capsys):
    (tmp_path / "short text.txt").write_text(PROSE, encoding="utf-16")
    assert main(["demo", "--steps", "4", *flags]) == 0
    output, errors = capsys.readouterr()
    assert "step/s" not in errors and "s/step" not in errors and "memory_budget:" in output
    rows = [line.split()[3:] for line in output.splitlines() if line.startswith("loss")]
    assert len(rows) == 4 and all(len(row) == 3 and len(set(row)) == 1 for row in rows)
    assert float(rows[-1][0]) < float(rows[0][0])
    assert (tmp_path / "offload-timeline.png").stat().st_size > 0


def test_the_doctor_measures_and_advises(capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"disk +[\d.]+ GB/s writing", output) and "can carry" in output
    assert ("GB/s to the host" in output) == gpt.torch.cuda.is_available()


@pytest.mark.anywhere
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "latin-1"]
)
def test_text_is_read_however_it_was_saved(encoding, newline, tmp_path):
    (tmp_path / "text").write_bytes(PROSE.replace("\n", newline).encode(encoding))
    assert text.read(tmp_path / "text") == PROSE.encode()


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("encoding", "prose"),
    [
        ("cp1251", "Модель не помещается в память видеокарты.\n"),
        ("gbk", "这是一个用于训练的小文本文件。\n"),
        ("big5", "這是一個用於訓練的小文字檔案。\n"),
        ("shift_jis", "これは学習に使う小さなテキストです。\n"),
        ("cp1250", "Zażółć gęślą jaźń, powiedział żółw.\n"),
    ],
)
def test_text_in_a_national_code_page_is_read_rightly(encoding, prose, tmp_path):
    (tmp_path / "text").write_bytes(prose.encode(encoding))
    assert text.read(tmp_path / "text") == prose.encode()


@pytest.mark.anywhere
def test_only_the_users_own_text_needs_chardet(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "chardet", None)
    assert text.bundled() and main(["demo", "--text", str(tmp_path / "text")]) == 2
    assert "pip install chardet" in capsys.readouterr().err


@pytest.mark.anywhere
def test_a_huge_file_is_read_only_as_far_as_needed(tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.write(b"a" + "é".encode() * 5 * 2**20)  # the limit falls inside a character
        file.truncate(2**40)
    assert text.read(tmp_path / "huge") == b"a" + "é".encode() * (4 * 2**20 - 1)


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "--text", "missing"], "cannot read missing"),
        (["demo", "--text", "."], "cannot read"),
        (["demo", "--text", "empty"], "is empty"),
        (["demo", "--text", "binary"], "is not text"),
        (["demo", "--budget", "12G"], "ambiguous"),
        (["demo", "--picture", "nowhere/step.png"], "cannot write"),
        (["demo", "--picture", "step.txt"], "ends in .png"),
        (["demo", "--text", "~nobody-of-that-name/text"], "cannot read"),
        (["doctor", "--offload-dir", "nowhere"], "cannot hold a file"),
    ],
)
def test_mistakes_get_one_line(arguments, message, small, tmp_path, capsys):
    (tmp_path / "empty").write_bytes(codecs.BOM_UTF8 + b"\r\n")
    (tmp_path / "binary").write_bytes(bytes(range(256)))
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.anywhere
def test_a_bad_number_of_steps_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--steps", "0"])
    assert "1 or more" in capsys.readouterr().err
