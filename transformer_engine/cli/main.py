"""Parses the command line, and turns a user's mistakes into one-line messages."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from .._version import __version__
from ..pytorch import get_cpu_offload_context
from . import demo, doctor, estimate, text


def _path(value: str) -> Path:
    return Path(os.path.expanduser(value))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("te-offload", description="Plan and try offloading.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    estimate.add_arguments(
        commands.add_parser("estimate", help="say whether a job fits, and how fast it runs")
    )
    train = commands.add_parser("demo", help="train a small GPT with offloading off and on")
    train.add_argument("--text", type=_path, metavar="FILE", help="default: Python's own help")
    train.add_argument("--steps", type=estimate.count, default=10, help="default: %(default)s")
    train.add_argument("--budget", default="25%", help="activation_budget; default: %(default)s")
    train.add_argument("--fp8", action="store_true", help="train in FP8")
    train.add_argument(
        "--picture",
        type=_path,
        default=Path("offload-timeline.png"),
        metavar="FILE",
        help="where to draw the third run's last step; default: %(default)s",
    )
    check = commands.add_parser("doctor", help="measure the link, pinning and the disk")
    for command in (train, check):
        command.add_argument(
            "--offload-dir",
            type=_path,
            metavar="DIR",
            help="default: a temporary directory on a disk",
        )
    return parser


def _run(args: argparse.Namespace) -> int:
    if args.command == "estimate":
        print(estimate.run(args))
        return 0
    # Making a context checks the budget and the directory before any work is done.
    budget = getattr(args, "budget", None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # each command tells of a tmpfs itself
        get_cpu_offload_context(True, activation_budget=budget, offload_dir=args.offload_dir)
    directory = None if args.offload_dir is None else args.offload_dir.absolute()
    if args.command == "doctor":
        print(doctor.examine(directory))
        return 0
    demo.check_picture_path(args.picture)
    corpus = text.bundled() if args.text is None else text.read(args.text)
    job = demo.Job(corpus, args.steps, args.fp8, args.budget, directory, args.picture)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Training writes")  # its few steps wear no drive
        return demo.run(job)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return _run(args)
    except (OSError, ValueError) as error:
        print(f"te-offload: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
