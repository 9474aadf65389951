#!/usr/bin/env bash
# Installs into .venv and runs every suite that CI runs: test.sh [--all]
# Without --all, tests are repeated on fewer devices and releases. See docs/testing.md.
case "$*" in
"") export TE_QA_SHORT="cpu or anywhere" ;; # the marks of the tests that the CPU runs in .venv
--all) unset TE_QA_SHORT ;;
*)
    echo "Usage: qa/test.sh [--all]" >&2
    exit 2
    ;;
esac
source "$(dirname "$0")/environment.sh"
install_torch "$newest_torch" &
install_test_tools
wait $!
(use_torch "$newest_torch") # only now, since two installs from one checkout must not overlap
export TE_QA_READY=1

run_suites() {
    local failed=()
    for suite in "$@"; do
        echo "==== $suite (at $SECONDS s)"
        bash "qa/$suite/test.sh" || failed+=("$suite")
    done
    echo "==== ended at $SECONDS s; failed: ${failed[*]:-none}"
    [ ${#failed[@]} -eq 0 ]
}

# These often leave a core idle, so they run beside the unit tests, and print afterwards.
others=(L0_pytorch_lint L0_pytorch_nullcuda L0_pytorch_wheel L1_pytorch_mcore_integration
    L1_pytorch_distributed_unittest L0_pytorch_docs)
if has_gpu; then # where tests that measure its memory must have it to themselves
    run_suites L0_pytorch_unittest L0_pytorch_newest "${others[@]}"
    exit
fi
log="$(mktemp)"
trap 'rm -f "$log"' EXIT
run_suites "${others[@]}" >"$log" 2>&1 &
status=0
run_suites L0_pytorch_unittest L0_pytorch_newest || status=1
wait $! || status=1
cat "$log"
exit $status
