#!/usr/bin/env bash
# Runs the CPU suite on releases of torch, each in an environment of its own: test.sh [release ...]
# "latest" is the newest that pip offers. The default is the last patch of each from the oldest on.
source "$(dirname "$0")/../environment.sh"

releases_on_offer() {
    python -m pip index versions torch 2>/dev/null | sed -n 's/^Available versions: //p' |
        tr -d ' ' | tr , '\n' | grep -v + | sed "/^${oldest_torch//./\\.}\$/q" | awk -F. '!seen[$1 "." $2]++'
}

[ $# -gt 0 ] || set -- $(releases_on_offer)
status=0
for release in "$@"; do
    [ "$release" != latest ] || release="$(releases_on_offer | sed -n 1p)"
    # In a shell of its own, where an install that fails still ends the run.
    bash -c 'source qa/environment.sh; use_torch "$1"; on_cpu "${@:2}"' - "${release#torch==}" \
        -n 2 --dist worksteal --ignore tests/megatron || status=1
done
exit $status
