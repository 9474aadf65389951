#!/usr/bin/env bash
# Megatron needs CUDA, real or simulated.
source "$(dirname "$0")/../suite.sh"
on_cuda tests/megatron
