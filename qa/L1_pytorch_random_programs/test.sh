#!/usr/bin/env bash
# The long run of the state machines: test.sh [programs] [seed]
source "$(dirname "$0")/../suite.sh"
export TE_RANDOM_PROGRAMS="${1:-1500}" TE_RANDOM_SEED="${2:-$RANDOM}"
echo "seed $TE_RANDOM_SEED"
on_each_device tests/offload/test_random_programs.py tests/offload/test_random_state.py
