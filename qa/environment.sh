# Sourced by the scripts here: activates .venv, making it if need be, and defines their tools.
set -euo pipefail
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
cd "$root"
unset PYTHONDONTWRITEBYTECODE # the tests start hundreds of processes
export OMP_WAIT_POLICY=passive # and a thread that spins takes its core from one of them

# Python compiles the few modules that are imported far sooner than pip would compile them all.
install() { python -m pip install --quiet --disable-pip-version-check --no-compile "$@"; }
has_gpu() { nvidia-smi -L >/dev/null 2>&1; }

# On Linux the default build is usually the CUDA one: gigabytes, and the simulator refuses it.
install_cpu_torch() {
    if [ "$(uname)" != Linux ]; then
        install "$1"
    elif python -m pip install --dry-run --no-deps --ignore-installed "$1" 2>/dev/null |
        grep 'Would install.*+cpu' >/dev/null; then
        install "$1"
    else
        install "$1+cpu" --extra-index-url https://download.pytorch.org/whl/cpu
    fi
}

activate() {
    [ -f "$1/bin/activate" ] || "${PYTHON:-python3}" -m venv "$1"
    source "$1/bin/activate"
}
activate .venv

oldest_torch=2.11.0
newest_torch="$(sed -n 's/^torch==//p' qa/newest/requirements.txt)"

# Whether this environment has a tested release, in a build that can use a GPU.
has_supported_torch() {
    local found
    found="$(python -m pip list --format freeze 2>/dev/null |
        sed -nE '/\+cpu$/d; s/^torch==([0-9]+\.[0-9]+).*/\1/p')"
    printf '%s\n' "${oldest_torch%.*}" "$found" "${newest_torch%.*}" | sort --version-sort --check=quiet
}

install_package() {
    if has_gpu; then
        has_supported_torch || install --requirement qa/newest/requirements.txt
    elif ! python -m pip freeze 2>/dev/null | grep -E '^torch==2\.13\.0\+cpu$' >/dev/null; then
        echo "Installing the CPU build of torch..."
        install_cpu_torch torch==2.13.0
    fi
    install --editable '.[demo]'
}

# Their own requirements would bring in CUDA's libraries, which nothing here needs.
install_quantizers() { install --no-deps bitsandbytes==0.51.0 torchao==0.18.0; }

oldest_megatron=0.16.1
install_test_tools() {
    install_package
    install --requirement qa/requirements.txt
    install_quantizers
    has_gpu || install --no-deps triton==3.9.0
    install --no-deps "megatron-core==$oldest_megatron"
}

# Activates an environment with this release of torch, in the build that pip gives a user.
install_torch() {
    activate ".venv-torch-$1"
    [ -z "${TE_QA_READY:-}" ] || return 0
    install "torch==$1" --requirement qa/requirements-tests.txt
    install_quantizers
}

use_torch() {
    install_torch "$1"
    [ -n "${TE_QA_READY:-}" ] || install --editable '.[demo]'
}

# Runs pytest on a real GPU if there is one, and otherwise on the simulator.
on_cuda() {
    if has_gpu; then
        echo "== GPU"
        python -m pytest -q "$@"
    else
        echo "== simulated CUDA"
        PYTHONPATH="$root/qa/simcuda${PYTHONPATH:+:$PYTHONPATH}" python -m pytest -q -p simcuda "$@"
    fi
}

on_cpu() {
    echo "== CPU, $(python -m pip list --format freeze 2>/dev/null | grep '^torch==')"
    CUDA_VISIBLE_DEVICES="" python -m pytest -q -m "${TE_QA_SHORT:-}" "$@"
}

# A short run leaves the CPU to L0_pytorch_newest.
on_each_device() {
    local status=0
    [ -n "${TE_QA_SHORT:-}" ] || on_cpu "$@" || status=1
    on_cuda "$@" || status=1
    return $status
}
