"""``te-offload estimate`` reads a config and nothing else, and says what is wrong with one."""

import json

import pytest

from transformer_engine.cli.main import main

pytestmark = pytest.mark.anywhere

GIB = 2**30
CONFIG = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "vocab_size": 1024,
}
PARAMETERS = 8 * (4 * 2048**2 + 3 * 2048 * 8192)
IN_4_BITS = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}


@pytest.fixture
def estimate(tmp_path, capsys):
    """Returns the JSON, or else what is printed, or else the error's one line."""

    def run(*flags, model=tmp_path, text=None, **changes):
        (tmp_path / "config.json").write_text(
            json.dumps(CONFIG | changes) if text is None else text
        )
        status = main(["estimate", str(model), "--gpu", "RTX 4090", "--tokens", "16", *flags])
        output, errors = capsys.readouterr()
        if status:
            (line,) = (each for each in errors.splitlines() if each.startswith("te-offload"))
            assert status == 2 and not output and "Traceback" not in errors
            return line
        return json.loads(output) if "--json" in flags else output

    return run


@pytest.mark.parametrize(
    ("flags", "changes", "bytes_for_a_parameter"),
    [
        (["--method", "full"], {}, 8),
        (["--method", "full"], {"torch_dtype": "float32"}, 16),
        (["--method", "full", "--dtype", "bf16"], {"dtype": "float32"}, 8),
        (["--method", "LoRA", "--rank", "1"], {}, 2),
        (["--method", "qlora", "--rank", "1"], {}, 0.5 + 4 / 64),
        (["--rank", "1"], IN_4_BITS, 0.5 + 4 / 64),
    ],
)
def test_each_method_takes_its_own_memory(flags, changes, bytes_for_a_parameter, estimate):
    if bytes_for_a_parameter < 1:
        pytest.importorskip("bitsandbytes")
    said = estimate("--json", *flags, **changes)
    assert said["fits"] and said["host_bytes"] == said["disk_written_bytes"] == 0
    least = bytes_for_a_parameter * PARAMETERS
    assert least < said["device_bytes"] < 1.1 * least + GIB / 16 and said["step_seconds"] > 0


def test_it_answers_in_a_few_lines(estimate):
    flags = "--method", "full", "--gpu-memory", "2 GiB", "--host-budget", "2gib", "--tokens", "2k"
    lines = estimate(*flags, "--microbatches", "1,024").splitlines()
    assert "541M parameters" in lines[0] and "2,048 tokens in each of 1024" in lines[1]
    labels = [line.split()[0] for line in lines[2:] if line[0] != " "]
    assert labels == ["GPU", "RAM", "Disk", "Speed", "Faster", "Trust"] and len(lines) < 18


def test_adapters_go_where_they_are_asked_for(estimate):
    assert "with 1.05M in LoRA of rank 16" in estimate("--targets", "q_proj, v_proj")
    assert "no 'v_prj'. It has down_proj" in estimate("--targets", "q_proj", "v_prj")
    assert estimate("--targets", "all-linear") == estimate()


def test_a_models_own_code_runs_only_if_the_user_asks(estimate, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "cache")
    )
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    code = {"auto_map": {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}}
    assert "--trust-remote-code" in estimate(model_type="mine", **code)
    assert "It fits" in estimate(**code)  # by the class that transformers has
    assert not (tmp_path / "ran").exists()
    estimate("--trust-remote-code", model_type="mine", **code)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("flags", "changes", "message"),
    [
        ([], {"text": "{"}, "cannot read the config"),
        ([], {"text": "\ufeff{}"}, "no BOM"),
        ([], {"text": '{"_class_name": "Flux"}'}, "te.estimate_offload"),
        ([], {"text": "[]"}, "has no model_type"),
        ([], {"model_type": "lama"}, "no model_type 'lama'"),
        ([], {"hidden_size": "wide"}, "hidden_size"),
        ([], {"hidden_size": 2**40}, "no model can be built"),
        ([], {"num_hidden_layers": 10**9}, "num_hidden_layers=1000000000"),
        ([], {"num_hidden_layers": 0}, "num_hidden_layers=0"),
        ([], {"quantization_config": {"quant_method": "awq"}}, "quantised with awq"),
        (["--method", "full"], IN_4_BITS, "--method qlora"),
        ([], {"model": "./no such folder"}, "no folder './no such folder'"),
        ([], {"model": "not a name"}, "Check the name"),
        (["--tokens", "99999999999"], {}, "No GPU trains on"),
        (["--gpu", "RTX 9999"], {}, "--gpu-memory, such as 16GiB"),
        (["--host-budget", "52"], {}, "--host-budget=52 counts bytes"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(flags, changes, message, estimate):
    assert message in estimate(*flags, **changes)


def test_a_folder_of_adapters_is_told_from_a_models(estimate, tmp_path):
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora/adapter_config.json").write_text("{}")
    assert "base model" in estimate(model=tmp_path / "lora")
