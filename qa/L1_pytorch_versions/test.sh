#!/usr/bin/env bash
# Runs the CPU suite on the oldest and the newest torch, each in an environment of its own:
# test.sh [requirement ...]
source "$(dirname "$0")/../environment.sh"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
newest="$(python -m pip index versions torch 2>/dev/null | sed -nE '1s/.*\(([0-9.]+).*/\1/p')"
[ $# -gt 0 ] || set -- torch==2.11.0 "torch==$newest"
for requirement in "$@"; do
    echo "==== $requirement"
    python -m venv --clear "$work/venv"
    (
        source "$work/venv/bin/activate"
        # The CUDA build runs the CPU suite as well, where no CPU build can be had.
        install_cpu_torch "$requirement" 2>/dev/null || install "$requirement"
        install numpy pytest pytest-xdist hypothesis "$root[plot]"
        CUDA_VISIBLE_DEVICES="" python -m pytest -q -n 2 --ignore tests/manual --ignore tests/megatron
    )
done
