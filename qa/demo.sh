#!/usr/bin/env bash
# Installs into .venv and runs the demo. Arguments go to `te-offload demo`.
caller="$PWD"
source "$(dirname "$0")/environment.sh"
install_package
cd "$caller"
te-offload demo "$@"
