#!/usr/bin/env bash
# Runs the CPU suite on the oldest and the newest torch, each in an environment of its own:
# test.sh [requirement ...]
source "$(dirname "$0")/../environment.sh"
newest="$(python -m pip index versions torch 2>/dev/null | sed -nE '1s/.*\(([0-9.]+).*/\1/p')"
[ $# -gt 0 ] || set -- torch==2.11.0 "torch==$newest"
status=0
for requirement in "$@"; do
    echo "==== $requirement"
    environment=".venv-${requirement//[^a-z0-9.]/}"
    [ -d "$environment" ] || python -m venv "$environment"
    (
        source "$environment/bin/activate"
        # The CUDA build runs the CPU suite as well, where no CPU build can be had.
        python -c 'import torch' 2>/dev/null || PIP_RETRIES=0 install_cpu_torch "$requirement" 2>/dev/null ||
            install "$requirement" || exit
        install numpy pytest hypothesis --editable '.[plot]' || exit
        CUDA_VISIBLE_DEVICES="" python -m pytest -q --ignore tests/manual --ignore tests/megatron
    ) || status=1
done
exit $status
