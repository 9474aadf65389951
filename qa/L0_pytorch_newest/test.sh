#!/usr/bin/env bash
# The CPU suite and the nullcuda suite, on the release of torch that qa/newest/requirements.txt pins.
source "$(dirname "$0")/../suite.sh"

# nullcuda takes one core at most, so it runs beside the CPU suite, and prints afterwards.
log="$(mktemp)"
trap 'rm -f "$log"' EXIT
NULLCUDA_TORCH="$newest_torch" bash qa/L0_pytorch_nullcuda/test.sh >"$log" 2>&1 &
status=0
# The trainers and the stock models are what users bring, so their long tests are never left out.
TE_QA_SHORT="${TE_QA_SHORT:+$TE_QA_SHORT or not long or stock}" \
    bash qa/L1_pytorch_versions/test.sh "$newest_torch" || status=1
wait $! || status=1
cat "$log"
exit $status
