#!/usr/bin/env bash
# The unit tests on each device, the simulator's own tests, and the engine's branch coverage.
source "$(dirname "$0")/../suite.sh"
has_gpu || PYTHONPATH=qa/simcuda python -m pytest -q -p simcuda qa/simcuda
coverage erase
options=(-n 2 --dist worksteal --cov --cov-append --cov-report=
    --ignore tests/distributed --ignore tests/megatron --ignore tests/manual)
status=0
on_cpu "${options[@]}" || status=1
on_cuda "${options[@]}" || status=1
coverage report --include='*/offload/*,*/cpu_offload.py' --skip-covered --fail-under=95 || status=1
exit $status
