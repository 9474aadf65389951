#!/usr/bin/env bash
# The tests on two releases of Megatron-Core, which needs CUDA, real or simulated.
source "$(dirname "$0")/../suite.sh"

newest=0.21.0
folder="$root/.venv-megatron/$newest"
# It asks for Python 3.12, and older_python supplies what it uses of that.
[ -d "$folder/megatron_core-$newest.dist-info" ] ||
    install --no-deps --ignore-requires-python --upgrade --target "$folder" "megatron-core==$newest"

status=0
echo "== megatron-core $oldest_megatron"
TE_MEGATRON_VERSION=$oldest_megatron on_cuda tests/megatron $sample "$@" || status=1
echo "== megatron-core $newest"
PYTHONPATH="$folder:$root/qa/L1_pytorch_mcore_integration/older_python" \
    TE_MEGATRON_VERSION=$newest on_cuda tests/megatron "$@" || status=1
exit $status
