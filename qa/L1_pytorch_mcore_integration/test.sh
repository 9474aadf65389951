#!/usr/bin/env bash
# The tests on two releases of Megatron-Core, which needs CUDA, real or simulated.
source "$(dirname "$0")/../suite.sh"

newest=0.21.0
folder="$root/.venv-megatron/$newest"
# It asks for Python 3.12, and older_python supplies what it uses of that.
[ -d "$folder/megatron_core-$newest.dist-info" ] ||
    install --no-deps --ignore-requires-python --upgrade --target "$folder" "megatron-core==$newest"

older=(tests/megatron)
[ -z "${TE_QA_SHORT:-}" ] || older=(
    "tests/megatron/test_training.py::test_the_release_is_the_one_that_the_suite_asked_for"
    "tests/megatron/test_training.py::test_scenario[resumes from torch's AdamW, distributed]"
    "tests/megatron/test_training.py::test_scenario[resumes precision-aware]"
    "tests/megatron/test_training.py::test_scenario[resumes fp8_param offloaded]"
    "tests/megatron/test_training.py::test_scenario[fp8_param initialised on the CPU]"
    "tests/megatron/test_gpt.py::test_scenario[tensor parallel]"
    "tests/megatron/test_experts.py::test_scenario[one process]"
    "tests/megatron/test_context_parallel.py::test_scenario[against one process]"
)

status=0
echo "== megatron-core $oldest_megatron"
TE_MEGATRON_VERSION=$oldest_megatron on_cuda "${older[@]}" "$@" || status=1
echo "== megatron-core $newest"
PYTHONPATH="$folder:$root/qa/L1_pytorch_mcore_integration/older_python" \
    TE_MEGATRON_VERSION=$newest on_cuda tests/megatron "$@" || status=1
exit $status
