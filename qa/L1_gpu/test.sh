#!/usr/bin/env bash
# For a machine with a GPU. It needs only torch and pytest, installs nothing and uses no network.
set -euo pipefail
cd "$(dirname "$0")/../.."
python="${PYTHON:-python3}"
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
$python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "No GPU was found.")'

status=0
$python -m pytest -q tests/modules tests/fp8 tests/kernels tests/offload || status=1
$python -c 'from transformer_engine.cli import doctor; print(doctor.examine(None))' || status=1
$python benchmarks/tile_bits.py || status=1
$python benchmarks/kernel_speed.py || status=1
$python benchmarks/frontier.py llama8b-8k --layers 8 --run plain product || status=1
exit $status
