"""Builds a transformers model on the meta device from its config alone, ready to train."""

import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

_COUNTS = re.compile(r"layers?$|depth$|blocks$")  # the keys that say how many modules to make
_MOST_LAYERS = 1024
_OTHER_TASKS = {
    "ImageTextToText": "IMAGE_TEXT_TO_TEXT",
    "Seq2SeqLM": "SEQ_TO_SEQ_CAUSAL_LM",
    "MaskedLM": "MASKED_LM",
}


def build(
    name: str, method: str, rank: int, targets: list[str], dtype: str | None, trusts_code: bool
) -> tuple[nn.Module, str]:
    """Returns the model, and a line that says what it is."""
    transformers = _imported("transformers")
    config, is_in_4_bits = _config(transformers, name, trusts_code)
    if is_in_4_bits and method == "full":
        raise ValueError(
            f"{name} is stored in 4 bits, which cannot be trained. Use --method qlora."
        )
    kind = getattr(torch, dtype) if dtype else config.dtype or torch.bfloat16
    try:
        with torch.device("meta"):
            options = {"dtype": kind, "trust_remote_code": trusts_code}
            model = _auto_class(transformers, config).from_config(config, **options)
    except Exception as error:  # a model's constructor may raise anything for a bad config
        raise ValueError(f"no model can be built from {name}'s config: {brief(error)}") from None
    count, what = _count_text(model.parameters()), str(kind).removeprefix("torch.")
    if method == "full":
        return model, f"{name}: {count} parameters in {what}, all trained"
    if method == "qlora" or is_in_4_bits:
        _quantise(model, kind)
        what = "4 bits"
    peft = _imported("peft")
    lora = peft.LoraConfig(r=rank, target_modules=_checked_targets(targets, model))
    with torch.device("meta"):
        model = peft.get_peft_model(model, lora, low_cpu_mem_usage=True)
    trained = _count_text(each for each in model.parameters() if each.requires_grad)
    return model, f"{name}: {count} parameters in {what}, with {trained} in LoRA of rank {rank}"


def _checked_targets(targets: list[str], model: nn.Module) -> list[str] | str:
    """Refuses a name that no layer has, which peft would pass over if another is right."""
    if targets in ([], ["all-linear"]):
        return "all-linear"
    names = {f".{name}": module for name, module in model.named_modules()}
    for target in targets:
        if not any(name.endswith(f".{target}") for name in names):
            linear = {
                name.rpartition(".")[2] for name, m in names.items() if isinstance(m, nn.Linear)
            }
            raise ValueError(f"the model has no {target!r}. It has {', '.join(sorted(linear))}.")
    return targets


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ValueError(f"this needs {error.name}. Run: pip install {name}") from None


def _config(transformers: Any, name: str, trusts_code: bool) -> tuple[Any, bool]:
    """Also returns whether the weights are stored in bitsandbytes' 4 bits."""
    place = Path(name).expanduser()
    if place.is_dir() and not (place / "config.json").is_file():
        hint = " Give the base model's, with --method lora." * any(place.glob("adapter_config.*"))
        raise ValueError(f"{name} has no config.json, so it is not a model's folder.{hint}")
    if not place.exists() and (name.startswith((".", "/", "~")) or not name):
        raise ValueError(f"there is no folder {name!r}. Give a model's folder, or its hub name.")
    page = _imported("huggingface_hub").constants.ENDPOINT + "/"  # as in a pasted address
    source = str(place) if place.exists() else name.removeprefix(page).rstrip("/")
    try:
        raw = transformers.PretrainedConfig.get_config_dict(source)[0]
        _check(raw, name, transformers.CONFIG_MAPPING, trusts_code)
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trusts_code)
    except _Refused:
        raise
    except Exception as error:  # as huggingface_hub's and the config's own checks have many kinds
        fix = (
            "Mend the file, and save it as UTF-8 with no BOM"
            if place.exists()
            else "Check the name, or give the model's folder"
        )
        raise ValueError(f"cannot read the config of {name}: {brief(error)} {fix}.") from None
    return config, bool(vars(config).pop("quantization_config", None))


class _Refused(ValueError):
    """A config that is well formed, but that no estimate can be made from."""


def _check(raw: dict[str, Any], name: str, known: Any, trusts_code: bool) -> None:
    if "model_type" not in raw:
        raise _Refused(
            f"{name}'s config has no model_type, so it is no transformers model. For any other, "
            "build it on the meta device and call te.estimate_offload."
        )
    if raw.get("model_type") not in known and not (trusts_code and "auto_map" in raw):
        if "auto_map" in raw:
            raise _Refused(
                f"{name} comes with code of its own. If you trust it, add --trust-remote-code."
            )
        raise _Refused(
            f"transformers knows no model_type {raw.get('model_type')!r}, which {name}'s config "
            "gives. Upgrade transformers, or mend the config."
        )
    stored = raw.get("quantization_config") or {}
    if stored and not (stored.get("load_in_4bit") or stored.get("_load_in_4bit")):
        raise _Refused(
            f"{name} is quantised with {stored.get('quant_method', 'another method')}, and only "
            "bitsandbytes' 4 bits can be estimated. Name the model that it was made from."
        )
    for key, count in _numbers_in(raw):
        is_the_depth = key == "num_hidden_layers"  # other counts may be 0, or -1 for the last
        if _COUNTS.search(key) and (count > _MOST_LAYERS or (is_the_depth and count < 1)):
            raise _Refused(f"{name}'s config has {key}={count}. Give from 1 to {_MOST_LAYERS}.")


def _numbers_in(raw: dict[str, Any]) -> Iterator[tuple[str, float]]:
    for key, value in raw.items():
        if isinstance(value, dict):
            yield from _numbers_in(value)
        elif isinstance(value, int | float):
            yield key, value


def _auto_class(transformers: Any, config: Any) -> Any:
    """Returns the one for the task that the config was saved from, or else for causal text."""
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    for task, table in _OTHER_TASKS.items():
        kind = getattr(transformers, f"MODEL_FOR_{table}_MAPPING").get(type(config), None)
        if kind is not None and (kind.__name__ in (config.architectures or ()) or not is_causal):
            return getattr(transformers, f"AutoModelFor{task}")
    return transformers.AutoModelForCausalLM


def _quantise(model: Any, dtype: torch.dtype) -> None:
    """Gives it the NF4 layers that loading it with ``load_in_4bit`` would, with no values."""
    bnb, transformers = _imported("bitsandbytes"), _imported("transformers")
    options = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    head = [name for name, each in model.named_modules() if each is model.get_output_embeddings()]
    _imported("transformers.integrations").replace_with_bnb_linear(model, head, options)
    for module in model.modules():
        if isinstance(module, bnb.nn.Linear4bit):
            weight = module.weight.data.to(dtype)
            packed, module.quant_state = bnb.functional.quantize_4bit(weight, quant_type="nf4")
            module.weight = bnb.nn.Params4bit(
                packed,
                False,
                module.quant_state,
                quant_type="nf4",
                module=module,
                bnb_quantized=True,
            )
    model.is_loaded_in_4bit = True


def _count_text(parameters: Iterator[nn.Parameter]) -> str:
    count = sum(parameter.numel() for parameter in parameters)
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.3g}M"


def brief(error: Exception) -> str:
    first = " ".join(str(error).split("\n\n")[0].split())[:300] or type(error).__name__
    return first.rstrip(".") + "."
