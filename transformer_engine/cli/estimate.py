"""Implements ``te-offload estimate``, for a model that transformers knows."""

import argparse
import contextlib
import json
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from ..pytorch.cpu_offload import check_estimate, estimate_offload
from . import stock_models

_COUNT = re.compile(r"(\d{1,3}(?:,\d{3})+|\d[\d_]{0,30})\s*([km]?)", re.ASCII | re.IGNORECASE)
_SCALES = {"": 1, "k": 2**10, "m": 2**20}
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_MOST_RANK = 2**14
_MACHINE = {  # estimate_offload's arguments, each with its type and its help
    "gpu": (str, "NAME", "such as 'RTX 4090'; default: this machine's, measured"),
    "host_budget": (str, "SIZE", "RAM for offloading, such as 52GiB; default: what is free here"),
    "gpu_memory": (str, "SIZE", "with --tflops, this describes any GPU"),
    "tflops": (float, "N", "what the GPU sustains in bfloat16"),
    "memory_speed": (float, "GB/S", "of the GPU's memory"),
    "link_speed": (float, "GB/S", "of PCIe: 24 for Gen4 x16, and 50 for Gen5"),
    "disk_space": (str, "SIZE", "default: what is free here, or 1TB if a GPU is given"),
    "disk_read_speed": (float, "GB/S", "default: 6.5"),
    "disk_write_speed": (float, "GB/S", "sustained; default: 1.5"),
}
_NAMES = re.compile(rf"(?<![\w'])({'|'.join(_MACHINE)})\b")


def count(value: str) -> int:
    """Takes 2048, 2,048 or 2k, whose k is 1,024 as it is in the lengths of sequences."""
    match = _COUNT.fullmatch(value.strip())
    if match is None or not (number := int(re.sub("[,_]", "", match[1]))):
        raise argparse.ArgumentTypeError(f"{value!r} is not a whole number of 1 or more")
    return number * _SCALES[match[2].lower()]


def _dtype(value: str) -> str:
    return _DTYPES.get(value.lower(), value.lower())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    methods = "full", "lora", "qlora"
    add, usual = parser.add_argument, "default: %(default)s"
    add("--method", type=str.lower, choices=methods, default="lora", help=usual)
    add("--batch", type=count, default=1, metavar="N", help=f"sequences in a forward; {usual}")
    add("--tokens", type=count, default=2048, metavar="N", help=f"in a sequence; {usual}")
    add("--microbatches", type=count, default=1, metavar="N", help=f"in a step; {usual}")
    add("--rank", type=count, default=16, metavar="N", help=f"of the adapters; {usual}")
    add("--targets", nargs="+", default=[], metavar="NAME", help="default: all linear layers")
    add("--dtype", type=_dtype, choices=list(_DTYPES.values()), help="default: the config's")
    add("--trust-remote-code", action="store_true", help="run the code that the model comes with")
    add("--json", action="store_true", help="print the figures as JSON")
    machine = parser.add_argument_group("the machine")
    for name, (kind, metavar, text) in _MACHINE.items():
        machine.add_argument(_flag(name), type=kind, metavar=metavar, help=text)


def run(args: argparse.Namespace) -> str:
    if args.rank > _MOST_RANK:
        raise ValueError(f"--rank {args.rank} is wider than any layer. Give one such as 16.")
    job = {name: getattr(args, name) for name in ("batch", "tokens", "microbatches", *_MACHINE)}
    targets = [name for each in args.targets for name in each.replace(",", " ").split()]
    _check(job)
    with _quietly():
        model, title = stock_models.build(
            args.model.strip(), args.method, args.rank, targets, args.dtype, args.trust_remote_code
        )
        try:
            found = estimate_offload(model, **job)
        except (RuntimeError, TypeError, AttributeError, LookupError, ArithmeticError) as error:
            raise ValueError(
                f"{args.model} cannot run on fake tensors: {stock_models.brief(error)} Check its "
                "config, and the layers that --targets names. If it takes more than text, call "
                "te.estimate_offload with its inputs."
            ) from None
    return json.dumps(found.to_dict(), indent=2) if args.json else f"{title}\n{found}"


def _check(job: dict[str, Any]) -> None:
    """Has a mistake told before the slow imports and any download, and by its flag's name."""
    try:
        check_estimate(**job)
    except ValueError as error:
        raise ValueError(_NAMES.sub(lambda name: _flag(name[0]), str(error))) from None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Keeps libraries from warning about a model that never runs, or fetching kernels for it."""
    with warnings.catch_warnings(), contextlib.ExitStack() as undo:
        warnings.simplefilter("ignore")
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        if "kernels" not in sys.modules:
            sys.modules["kernels"] = None  # type: ignore[assignment]
            undo.callback(sys.modules.pop, "kernels")
        yield


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
