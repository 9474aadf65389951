#!/usr/bin/env bash
source "$(dirname "$0")/../suite.sh"
PYTHONPATH=qa/simcuda python qa/L1_pytorch_stream_waits/remove_each.py "$@"
