#!/usr/bin/env bash
source "$(dirname "$0")/../suite.sh"
ruff check .
ruff format --check .
mypy
