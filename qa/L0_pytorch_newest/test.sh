#!/usr/bin/env bash
# The CPU suite and the nullcuda suite, on the release of torch that qa/newest/requirements.txt pins.
source "$(dirname "$0")/../suite.sh"
status=0
bash qa/L1_pytorch_versions/test.sh "$newest_torch" || status=1
NULLCUDA_TORCH="$newest_torch" bash qa/L0_pytorch_nullcuda/test.sh || status=1
exit $status
