#!/usr/bin/env bash
# Builds the manual, and runs its code samples and the examples.
source "$(dirname "$0")/../suite.sh"
sphinx-build -q -W --keep-going docs docs/_build
on_each_device -n 2 --dist worksteal tests/manual
